//! `ibal::cm`, as a program uses it.

use std::sync::Arc;

use ibal::cm::{Connection, End, Listener, Options, RejectReason, Service};
use ibal::diagnostics::ObjectType;
use ibal::{Access, CompletionStatus, Error, Guid, PortCapabilities, QpState, QpType, Work};
use ibtools::ibctl::Script;
use system_tests::{Bed, GLANCE, Node, PATIENCE, eventually};

use crate::{RC, SERVICE, both, connected, path, transfer, two_adapters};

#[track_caller]
fn rejection(result: ibal::Result<Connection>) -> (RejectReason, Vec<u8>) {
    match result.map(drop) {
        Err(Error::Connection(End::Rejected { reason, private_data })) => (reason, private_data),
        other => panic!("{other:?}"),
    }
}

#[test]
fn listen_accept_and_connect_give_queue_pairs_that_work_both_ways() {
    for bed in [Bed::boot(), two_adapters()] {
        let (a, b) = bed.nodes();
        assert!(b.port.attr.capabilities.contains(PortCapabilities::CM));
        let listener = Listener::bind(&b.instance, SERVICE).unwrap();
        for qp_type in [RC, QpType::UnreliableConnected] {
            let (client, server) = both(
                || Connection::connect(a.qp(qp_type), b.port.attr.guid, SERVICE).unwrap(),
                || listener.accept(b.qp(qp_type)).unwrap(),
            );
            transfer(1, (&a, &client), (&b, &server));
            transfer(2, (&b, &server), (&a, &client));
        }
    }
}

#[test]
fn each_side_gets_the_others_private_data_and_grants_its_own_rights() {
    let bed = two_adapters();
    let (a, b) = bed.nodes();
    let listener = Listener::bind(&b.instance, SERVICE).unwrap();
    let asking =
        Options { private_data: b"may I?", access: Access::LOCAL_WRITE, ..Options::default() };
    let (client, server) = both(
        || Connection::connect_with(a.qp(RC), &path(&a, &b, 1), SERVICE, &asking).unwrap(),
        || {
            let request = listener.next(PATIENCE).unwrap().unwrap();
            assert_eq!((request.peer(), request.local()), (a.port.gids[0], path(&a, &b, 1).dgid));
            request.delay(20).unwrap();
            request
                .accept(b.qp(RC), &Options { private_data: b"yes", ..Options::default() })
                .unwrap()
        },
    );
    assert_eq!(
        (&client.private_data()[..4], &server.private_data()[..7]),
        (&b"yes\0"[..], &b"may I?\0"[..])
    );
    client.post(Work::read(1, a.memory.segment(..8), b.memory.remote(0))).unwrap();
    a.success(1);
    server.post(Work::read(2, b.memory.segment(..8), a.memory.remote(0))).unwrap();
    assert_ne!(b.completion().status, CompletionStatus::Success);
}

#[test]
fn a_disconnect_or_a_drop_flushes_a_peer_that_is_not_looking() {
    let bed = two_adapters();
    let (a, b) = bed.nodes();
    let endings: [fn(Connection); 2] = [|client| client.disconnect().unwrap(), drop];
    for end in endings {
        let (client, server) = connected(&a, &b, &Options::default());
        server.post_recv(7, b.memory.segment(..)).unwrap();
        assert_eq!(server.ended(GLANCE).unwrap(), None);
        end(client);
        b.expect(7, CompletionStatus::WrFlushedErr);
        assert_eq!(server.ended(PATIENCE).unwrap(), Some(End::Disconnected));
        server.disconnect().unwrap();
    }
    assert_eq!((bed.count(ObjectType::Endpoint), bed.count(ObjectType::Qp)), (0, 0));
}

#[test]
fn both_sides_can_disconnect_at_once() {
    let bed = two_adapters();
    let (a, b) = bed.nodes();
    for _ in 0..20 {
        let (client, server) = connected(&a, &b, &Options::default());
        both(|| client.disconnect().unwrap(), || server.disconnect().unwrap());
        assert_eq!([client, server].map(|side| side.query().unwrap().state), [QpState::Error; 2]);
    }
}

#[test]
fn a_refusal_says_why_and_the_queue_pair_can_try_again() {
    let bed = two_adapters();
    let (a, b) = bed.nodes();
    let qp = Arc::new(a.qp(RC));
    let connect = || Connection::connect(qp.clone(), b.port.attr.guid, SERVICE);
    let unheard = connect().map(drop).unwrap_err().to_string();
    assert!(unheard.ends_with("INVALID_SERVICE_ID: nothing listens for that service"), "{unheard}");

    let listener = Listener::bind(&b.instance, SERVICE).unwrap();
    let next = || listener.next(PATIENCE).unwrap().unwrap();
    let (reason, data) = rejection(both(connect, || next().reject(b"later").unwrap()).0);
    assert_eq!((reason, &data[..6]), (RejectReason::CONSUMER, &b"later\0"[..]));
    assert_eq!(rejection(both(connect, || drop(next())).0).0, RejectReason::CONSUMER);
    let (client, server) = both(connect, || listener.accept(b.qp(QpType::UnreliableConnected)));
    assert_eq!([client, server].map(|result| rejection(result).0), [RejectReason::NO_QP; 2]);

    for round in 0..2 {
        let (client, server) = both(|| connect().unwrap(), || listener.accept(b.qp(RC)).unwrap());
        transfer(round, (&a, &client), (&b, &server));
        assert!(connect().map(drop).unwrap_err().to_string().contains("in another connection"));
        transfer(round, (&b, &server), (&a, &client));
        client.disconnect().unwrap();
    }
}

#[test]
fn dropping_a_connection_that_has_ended_leaves_the_queue_pairs_next_one_alone() {
    let bed = two_adapters();
    let (a, b) = bed.nodes();
    let (qp, listener) = (Arc::new(a.qp(RC)), Listener::bind(&b.instance, SERVICE).unwrap());
    let connect = || {
        both(
            || Connection::connect(qp.clone(), b.port.attr.guid, SERVICE).unwrap(),
            || listener.accept(b.qp(RC)).unwrap(),
        )
    };
    let (old, server) = connect();
    server.disconnect().unwrap();
    let (client, server) = connect();
    drop(old);
    transfer(1, (&a, &client), (&b, &server));
}

#[test]
fn a_queue_pair_that_was_connected_without_the_manager_is_refused_and_goes_on() {
    let bed = two_adapters();
    let (a, b) = bed.nodes();
    let (near, _far) = system_tests::connect(&a, &b);
    let near = Arc::new(near);
    let result = Connection::connect(near.clone(), b.port.attr.guid, SERVICE);
    assert_eq!(system_tests::refusal(result), ibal::Status::InvalidQpState);
    assert_eq!(near.query().unwrap().state, QpState::Rts);
}

#[test]
fn bad_arguments_are_explained() {
    let bed = two_adapters();
    let (a, b) = bed.nodes();
    let _listener = Listener::bind(&b.instance, SERVICE).unwrap();
    let (there, back) = (path(&a, &b, 1), path(&b, &a, 1));
    let long = Options { private_data: &[0; 93], ..Options::default() };
    let beyond = Service { compare: Some((90, b"abc")), ..1.into() };
    for (result, words) in [
        (Listener::bind(&a.instance, SERVICE).map(drop), "service 0x1000000000000042"),
        (Listener::bind(&a.instance, beyond).map(drop), "92 bytes"),
        (
            Connection::connect(a.qp(RC), Guid::new(77).unwrap(), SERVICE).map(drop),
            "no active port",
        ),
        (Connection::connect_with(a.qp(RC), &there, SERVICE, &long).map(drop), "at most 92 bytes"),
        (
            Connection::connect_with(a.qp(RC), &back, SERVICE, &Options::default()).map(drop),
            "must start at",
        ),
    ] {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
    assert_eq!(bed.count(ObjectType::Endpoint), 1);
}

#[test]
fn listeners_share_a_service_by_port_and_private_data() {
    let bed = two_adapters();
    let (a, b) = bed.nodes();
    let guid = |port| path(&a, &b, port).dgid.guid();
    let services = [(1, b"a"), (1, b"b"), (2, b"a")];
    let listeners = services.map(|(port, data)| {
        Listener::bind(
            &b.instance,
            Service { id: SERVICE, port: guid(port), compare: Some((0, data)) },
        )
        .unwrap()
    });
    for ((port, private_data), listener) in services.into_iter().zip(&listeners) {
        let options = Options { private_data, ..Options::default() };
        both(
            || Connection::connect_with(a.qp(RC), &path(&a, &b, port), SERVICE, &options).unwrap(),
            || listener.accept(b.qp(RC)).unwrap(),
        );
    }
}

#[test]
fn a_server_that_never_accepts_lets_the_client_time_out_and_forgets_it() {
    let bed = two_adapters();
    let (a, b) = bed.nodes();
    let listener = Listener::bind(&b.instance, SERVICE).unwrap();
    let hasty = Options { response_timeout: 10, message_retries: 1, ..Options::default() };
    let result = Connection::connect_with(a.qp(RC), &path(&a, &b, 1), SERVICE, &hasty);
    assert!(matches!(result, Err(Error::Connection(End::TimedOut))));
    // A connection that follows shows that the REJ has arrived.
    let other = Listener::bind(&b.instance, 1).unwrap();
    let options = Options::default();
    both(
        || Connection::connect_with(a.qp(RC), &path(&a, &b, 1), 1, &options),
        || other.accept(b.qp(RC)),
    )
    .0
    .unwrap();
    assert!(listener.next(GLANCE).unwrap().is_none());
}

#[test]
fn a_connection_ends_with_its_adapter() {
    let bed = two_adapters();
    let (a, b) = bed.nodes();
    let (client, server) = connected(&a, &b, &Options::default());
    let Node { adapter, .. } = a;
    adapter.close().unwrap();
    assert!(matches!(
        client.ended(PATIENCE).unwrap(),
        Some(End::Rejected { reason: RejectReason::NO_QP, .. })
    ));
    eventually("the server's queue pair is flushed", || {
        server.query().unwrap().state == QpState::Error
    });
}

#[test]
fn pingpong_connects_through_the_manager() {
    let (bed, mut output) = (Bed::boot(), Vec::new());
    let script = Script::parse("pingpong --cm --iters 20".split(' ')).unwrap();
    script.run(&bed.instance(), &mut output).unwrap();
    let output = String::from_utf8(output).unwrap();
    assert!(
        output.contains("connection manager") && output.contains("every payload verified"),
        "{output}"
    );
    assert_eq!(bed.count(ObjectType::Endpoint), 0);
}
