//! A process exits, or the adapter is removed, in each state.

use ibal::Status;
use ibal::cm::RejectReason;
use ibal::diagnostics::ObjectType;
use ibal::mad::cm::Message;
use ibal_abi::ntstatus;
use ibal_abi::request::*;
use testbed::Pnp;

use crate::raw_pair::{LIFE, Pair, Side};
use crate::two_adapters;

#[derive(Clone, Copy, Debug, PartialEq)]
enum News {
    Nothing,
    Rej(RejectReason),
    Dreq,
    Drep,
}

const REFUSED: News = News::Rej(RejectReason::CONSUMER);
const GIVEN_UP: News = News::Rej(RejectReason::TIMEOUT);
/// Whether the endpoint or its QP goes first makes no difference.
const PASSIVE_HEARS: [News; 14] = {
    use News::{Dreq, Nothing};
    [
        Nothing, Nothing, Nothing, GIVEN_UP, GIVEN_UP, GIVEN_UP, REFUSED, REFUSED, Dreq, Dreq,
        Dreq, Dreq, Nothing, Nothing,
    ]
};
const ACTIVE_HEARS: [News; 14] = {
    use News::{Drep, Dreq, Nothing};
    [
        Nothing, Nothing, REFUSED, REFUSED, REFUSED, REFUSED, GIVEN_UP, GIVEN_UP, Dreq, Dreq, Dreq,
        Dreq, Drep, Nothing,
    ]
};

fn news(side: &Side) -> News {
    match Message::of(&side.event().mad_buf).unwrap() {
        Message::Rej(rej) => News::Rej(rej.reason),
        Message::Dreq(_) => News::Dreq,
        Message::Drep(_) => News::Drep,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_process_that_exits_in_any_state_takes_leave_of_its_peer() {
    let bed = two_adapters();
    for (index, (name, _)) in LIFE.iter().enumerate() {
        for (active_exits, heard) in [(true, PASSIVE_HEARS[index]), (false, ACTIVE_HEARS[index])] {
            println!("{name}: the active side exits: {active_exits}");
            let Pair { active, passive, .. } = Pair::at(&bed, name);
            let (leaver, survivor) =
                if active_exits { (active, passive) } else { (passive, active) };
            let _waiting =
                leaver.client.start::<CepGetEvent>(leaver.client.cm, &Cid { cid: leaver.cid });
            // The survivor answers nothing, so this would hang if it waited for the peer.
            leaver.client.process.exit();
            assert_eq!(bed.count(ObjectType::Endpoint), 1);
            if heard != News::Nothing {
                assert_eq!(news(&survivor), heard);
            }
            survivor.client.process.exit();
        }
    }
}

#[test]
fn an_adapter_that_is_removed_in_any_state_ends_its_connections_at_once() {
    let bed = two_adapters();
    for (index, (name, _)) in LIFE.iter().enumerate() {
        println!("{name}");
        let Pair { active, passive, .. } = Pair::at(&bed, name);
        assert!(bed.pnp(Pnp::SurpriseRemove).is_success());
        for (side, is_connecting) in
            [(active, (1..13).contains(&index)), (passive, (3..13).contains(&index))]
        {
            // Of two adapters that leave together, the second may still hear from the first.
            let events = std::iter::from_fn(|| side.call::<CepPoll>().ok());
            let last = events.last().map(|event| event.mad_buf);
            let ended = matches!(
                last.as_ref().and_then(Message::of),
                Some(Message::Rej(_) | Message::Drep(_))
            );
            assert_eq!(ended, is_connecting, "{last:?}");
            assert_eq!(side.call::<CepGetRts>().err(), Some(Status::InvalidState));
            let waiting = side.client.start::<CepGetEvent>(side.client.cm, &Cid { cid: side.cid });
            side.client.call::<DestroyCep>(&Cid { cid: side.cid }).unwrap();
            assert_eq!(waiting.finish(), Err(ntstatus::CANCELLED));
            side.client.process.exit();
        }
        assert!(bed.pnp(Pnp::Add).is_success());
    }
}

#[test]
fn destroying_a_connected_qp_disconnects_it() {
    let bed = two_adapters();
    let Pair { active, passive, .. } = Pair::at(&bed, "ESTABLISHED");
    active.client.end::<DestroyQp>(active.h_qp).unwrap();
    assert_eq!((news(&active), news(&passive)), (News::Rej(RejectReason::NO_QP), News::Dreq));
}
