//! Connections whose queue pair or cable fails.

use std::time::Duration;

use ibal::cm::{Connection, End, Options};
use ibal::{CompletionStatus, Error, Event, QpState, RemoteAddress, Work};
use system_tests::{GLANCE, Node, PATIENCE, Task, block_on};

use crate::{RC, SERVICE, connected, two_adapters};

fn trespass(node: &Node, connection: &Connection) {
    let nowhere = RemoteAddress { address: 0, rkey: 1 };
    connection.post(Work::write(1, node.memory.segment(..8), nowhere)).unwrap();
}

#[test]
fn a_failed_queue_pair_ends_its_connection_on_both_sides_though_nobody_polls() {
    let bed = two_adapters();
    let (a, b) = bed.nodes();
    let (client, server) = connected(&a, &b, &Options::default());
    trespass(&a, &client);
    for side in [&client, &server] {
        assert_eq!(side.ended(PATIENCE).unwrap(), Some(End::QpFailed));
    }
    a.expect(1, CompletionStatus::RemAccessErr);
    client.disconnect().unwrap();
    assert_eq!(server.ended(Duration::ZERO).unwrap(), Some(End::QpFailed));
}

#[test]
fn a_failed_queue_pair_wakes_futures_and_is_reported_once_and_alone() {
    let bed = two_adapters();
    let (a, b) = bed.nodes();
    let _bystanders = connected(&a, &b, &Options::default());
    let (client, server) = connected(&a, &b, &Options::default());
    let events = a.instance.events().unwrap();
    let [requester, responder] = [&client, &server].map(|side| Task::pending(side.ended_async()));
    trespass(&a, &client);
    assert_eq!(responder.finish().unwrap(), End::QpFailed);
    Node::await_state(&client, QpState::Error);
    assert_eq!(a.cq.poll().unwrap().unwrap().status, CompletionStatus::RemAccessErr);
    assert_eq!(requester.finish().unwrap(), End::QpFailed);
    assert_eq!(events.next(PATIENCE), Some(Event::Ended(client.source(), End::QpFailed)));
    server.disconnect().unwrap();
    assert_eq!(events.next(GLANCE), None);
}

#[test]
fn a_pulled_cable_fails_the_sender_and_leaves_its_disconnect_unconfirmed() {
    let ways: [fn(&Connection) -> ibal::Result<()>; 2] =
        [Connection::disconnect, |client| block_on(client.disconnect_async())];
    for disconnect in ways {
        let bed = two_adapters();
        let (a, b) = bed.nodes();
        let options = Options { retries: 0, response_timeout: 16, ..Options::default() };
        let (client, server) = connected(&a, &b, &options);
        bed.set_link(&b.sibling(1), false);
        client.post(Work::send(1, &[])).unwrap();
        assert_eq!(client.ended(PATIENCE).unwrap(), Some(End::QpFailed));
        assert!(matches!(disconnect(&client), Err(Error::Connection(End::TimedOut))));
        assert_eq!(server.ended(Duration::ZERO).unwrap(), None);
    }
}

#[test]
fn a_connect_says_whose_cable_is_out() {
    let bed = two_adapters();
    let (a, b) = bed.nodes();
    let connect = || Connection::connect(a.qp(RC), b.port.attr.guid, SERVICE);
    bed.set_link(&b, false);
    system_tests::eventually("the path has gone", || matches!(connect(), Err(Error::NoPath(_))));
    [1, 2].into_iter().for_each(|port| bed.set_link(&a.sibling(port), false));
    assert!(matches!(connect(), Err(Error::NoActivePort(guid)) if guid == a.adapter.guid()));
}

#[test]
fn a_queue_pair_that_the_program_fails_wakes_futures() {
    let bed = two_adapters();
    let (a, b) = bed.nodes();
    let (client, _server) = connected(&a, &b, &Options::default());
    let ended = Task::pending(client.ended_async());
    client.modify(&ibal::QpModify::Error).unwrap();
    assert_eq!(ended.finish().unwrap(), End::QpFailed);
}

#[test]
fn a_failed_request_costs_nothing_for_other_connections() {
    let bed = two_adapters();
    let (a, b) = bed.nodes();
    let pairs = [(); 50].map(|()| connected(&a, &b, &Options::default()));
    let events = a.instance.events().unwrap();
    trespass(&a, &pairs[0].0);
    let before = bed.counters().ioctls;
    a.expect(1, CompletionStatus::RemAccessErr);
    while !matches!(events.next(PATIENCE).unwrap(), Event::Ended(..)) {}
    while events.next(Duration::ZERO).is_some() {}
    let ioctls = bed.counters().ioctls - before;
    assert!(ioctls < 50, "{ioctls}");
}

#[test]
fn a_disconnect_is_not_confirmed_by_the_loss_of_the_adapter() {
    let bed = two_adapters();
    let (a, b) = bed.nodes();
    let (client, _server) = connected(&a, &b, &Options::default());
    bed.set_link(&a, false);
    assert_eq!(bed.pnp(testbed::Pnp::SurpriseRemove), testbed::Status::SUCCESS);
    assert!(matches!(client.ended(PATIENCE), Ok(Some(End::Rejected { .. }))));
    assert!(matches!(client.disconnect(), Err(Error::Connection(End::Rejected { .. }))));
}
