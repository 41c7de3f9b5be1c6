//! Which listen takes a REQ, and how many it holds.

use super::std::vec::Vec;

use iba::mad::cm::{Rej, RejectReason};
use verbs::{Guid, Result, Status};

use super::stage::*;
use crate::cm::{Compare, Endpoint, Service};

/// An offset, and what must be there.
type Bytes<'a> = Option<(u8, &'a [u8])>;

fn listen(stage: &Stage, id: u64, port: u64, compare: Bytes<'_>) -> Result<Endpoint> {
    let (endpoint, port) = (stage.endpoint(), Guid::new(CA.get() + port).filter(|_| port != 0));
    let compare = compare.map(|(offset, data)| Compare { offset, data });
    endpoint.listen(&Service { id, port, compare }).map(|()| endpoint)
}

/// Which of the listens takes a REQ.
fn taker(stage: &Stage, listens: &[Endpoint], id: u64, port: u8, data: &[u8]) -> Option<usize> {
    let req = req(|req| {
        req.service_id.set(id);
        req.private_data[..data.len()].copy_from_slice(data);
    });
    stage.deliver_on(port, &req);
    let taker = listens.iter().position(|listen| listen.poll().is_some());
    let reason =
        if taker.is_some() { RejectReason::CONSUMER } else { RejectReason::INVALID_SERVICE_ID };
    assert_eq!(stage.only::<Rej>().reason, reason);
    taker
}

#[test]
fn a_req_goes_to_the_listen_for_its_service_port_and_data() {
    Stage::play(|stage| {
        let listens = [
            listen(stage, 1, 0, None),
            listen(stage, 2, 2, None),
            listen(stage, 2, 1, Some((1, b"b"))),
            listen(stage, 3, 0, Some((1, b"zz"))),
            listen(stage, 3, 1, Some((1, b"mm"))),
            listen(stage, 3, 0, Some((1, b"aa"))),
        ];
        let listens = listens.map(Result::unwrap);
        let cases: [(u64, u8, &[u8], _); 10] = [
            (1, 2, b"any", Some(0)),
            (2, 2, b"", Some(1)),
            (2, 1, b"abc", Some(2)),
            (2, 1, b"b", None),
            (3, 1, b"-zz", Some(3)),
            (3, 1, b"-mm", Some(4)),
            (3, 2, b"-mm", None),
            (3, 2, b"-aa-", Some(5)),
            (3, 1, b"-az", None),
            (4, 1, b"", None),
        ];
        for (id, port, data, expected) in cases {
            assert_eq!(taker(stage, &listens, id, port, data), expected, "{id} {port} {data:?}");
        }
    });
}

#[test]
fn a_listen_that_would_take_anothers_requests_is_refused_until_that_one_ends() {
    Stage::play(|stage| {
        let first = listen(stage, 1, 1, Some((4, b"ab"))).unwrap();
        let clashes: [(u64, Bytes<'_>); 5] = [
            (1, Some((4, b"ab"))),
            (0, Some((4, b"ab"))),
            (1, Some((5, b"cd"))),
            (1, Some((4, b"c"))),
            (0, None),
        ];
        for (port, compare) in clashes {
            assert_eq!(listen(stage, 1, port, compare).err(), Some(Status::InvalidSetting));
        }
        assert_eq!(listen(stage, 2, 0, Some((91, b"ab"))).err(), Some(Status::InvalidSetting));
        drop(first);
        assert!(listen(stage, 1, 0, None).is_ok());
    });
}

#[test]
fn an_ip_service_compares_the_chosen_fields_of_the_ip_header() {
    const TCP_PORT_80: u64 = 0x0106_0050;
    const DESTINATION: u8 = 4;
    let header = |version: u8, source: u8, destination: u8| {
        let mut header = [0; 36];
        (header[1], header[3], header[19], header[35]) =
            (version << 4, source, source, destination);
        header
    };
    Stage::play(|stage| {
        let on = |header: &[u8]| listen(stage, TCP_PORT_80, 0, Some((DESTINATION, header)));
        let listens = [on(&header(4, 0, 1)).unwrap(), on(&header(4, 0, 2)).unwrap()];
        assert_eq!(taker(stage, &listens, TCP_PORT_80, 1, &header(4, 9, 2)), Some(1));
        assert_eq!(taker(stage, &listens, TCP_PORT_80, 1, &header(4, 9, 3)), None);
        assert_eq!(taker(stage, &listens, TCP_PORT_80, 1, &header(6, 9, 1)), None);
        assert_eq!(on(&header(5, 0, 3)).err(), Some(Status::InvalidSetting));
        assert_eq!(on(&header(4, 0, 3)[..35]).err(), Some(Status::InvalidSetting));
    });
}

#[test]
fn past_the_backlog_requests_are_rejected_and_memory_stays_flat() {
    Stage::play(|stage| {
        let listener = stage.listener();
        let ask = |number: usize| {
            stage.deliver(&req(|req| {
                req.ids.local.set(number as u32 + 2);
                req.set_qp(number as u32 + 2);
            }));
        };
        (0..Endpoint::BACKLOG).for_each(ask);
        assert!(stage.sent().is_empty());
        let full = stage.ledger.live_blocks();
        for number in Endpoint::BACKLOG..3 * Endpoint::BACKLOG {
            ask(number);
            assert_eq!(stage.only::<Rej>().reason, RejectReason::NO_RESOURCES);
        }
        // A repetition is no new request.
        ask(5);
        assert!(stage.sent().is_empty());
        assert_eq!(stage.ledger.live_blocks(), full);

        let oldest = listener.poll().unwrap();
        assert_eq!(iba::mad::cm::CommIds::of(&oldest.mad).local, 2);
        ask(9999);
        assert!(stage.sent().is_empty());
        drop(listener);
        let reasons = Vec::from_iter(stage.sent().iter().map(|(_, mad)| mad.data[11]));
        assert_eq!(reasons, [28; Endpoint::BACKLOG]);
    });
}

#[test]
fn a_request_that_its_sender_gives_up_leaves_the_backlog() {
    Stage::play(|stage| {
        let listener = stage.listener();
        stage.deliver(&req(|_| ()));
        assert!(listener.has_events());
        stage.deliver(&message(&listener.cep, |rej: &mut Rej| {
            (rej.ids.remote, rej.reason) = (0.into(), RejectReason::TIMEOUT);
            rej.info[..8].copy_from_slice(&PEER_CA.to_be_bytes());
        }));
        assert!(!listener.has_events() && listener.poll().is_none());
    });
}
