//! A server whose clients die or dawdle during the handshake.

use std::sync::Arc;
use std::time::Duration;

use ibal::cm::{Connection, End, Listener, Options};
use ibal::mad::sa::Selected;
use ibal::{CompletionStatus, Error, Event, Payload, QpType, QueuePair, Work};
use ibal_abi::raw;
use ibal_abi::request::{CepPreReq, CepSendReq};
use system_tests::{Bed, Node, PATIENCE, Task, block_on};

use crate::raw_pair::{SLOW, Side};
use crate::{RC, SERVICE, both, path, transfer, two_adapters};

/// Sends a REQ from a client that never answers, which the server waits for 16 times with this timeout.
fn mute(bed: &Bed, (a, b): (&Node, &Node), local_resp_timeout: u8) -> Side {
    let mut paths = [1, 2].map(|port| path(a, b, port));
    paths.iter_mut().for_each(|path| path.packet_life = Selected(9));
    let client = Side::new(bed, 0);
    let mut req = client.req(paths);
    req.cm_req = raw::CmReq { local_resp_timeout, max_cm_retries: 15, ..req.cm_req };
    client.modify(client.verb::<CepPreReq>(&req));
    client.call::<CepSendReq>().unwrap();
    client
}

/// Has each queue pair's REQ reach the listener, and then pulls the clients' cable.
fn strand<'a>(
    bed: &Bed,
    (a, b): (&'a Node, &Node),
    qps: Vec<QueuePair>,
    response_timeout: u8,
) -> Vec<Task<impl Future<Output = ibal::Result<Connection>> + use<'a>>> {
    let path = path(a, b, 1);
    let (events, options) =
        (b.instance.events().unwrap(), Options { response_timeout, ..Options::default() });
    let start = |qp| {
        let task = Task::pending(async move {
            Connection::connect_with_async(qp, &path, SERVICE, &options).await
        });
        while !matches!(events.next(PATIENCE).unwrap(), Event::Requested(_)) {}
        task
    };
    let tasks = qps.into_iter().map(start).collect();
    bed.set_link(a, false);
    tasks
}

fn healthy(a: &Node, b: &Node) -> Connection {
    Connection::connect_with(a.qp(RC), &path(a, b, 2), SERVICE, &Options::default()).unwrap()
}

#[test]
fn dead_clients_do_not_keep_a_healthy_one_from_any_accept_loop() {
    const DEAD: usize = 200;
    let loops: [fn(&Listener, QueuePair) -> ibal::Result<Connection>; 3] = [
        |listener, qp| listener.accept(qp),
        |listener, qp| listener.next(PATIENCE)?.unwrap().accept(qp, &Options::default()),
        |listener, qp| block_on(listener.accept_async(qp)),
    ];
    for accept in loops {
        let bed = two_adapters();
        let (a, b) = bed.nodes();
        let listener = Listener::bind(&b.instance, SERVICE).unwrap();
        let _dead = strand(&bed, (&a, &b), (0..DEAD).map(|_| a.qp(RC)).collect(), SLOW);
        let (client, mut servers) = both(
            || healthy(&a, &b),
            || Vec::from_iter((0..=DEAD).map(|_| accept(&listener, b.qp(RC)).unwrap())),
        );
        let server = servers.pop().unwrap();
        transfer(1, (&b, &server), (&a, &client));
        assert!(server.confirmed(Duration::ZERO).unwrap());
        assert!(servers.iter().all(|server| !server.confirmed(Duration::ZERO).unwrap()));
    }
}

#[test]
fn a_client_of_another_transport_does_not_end_the_documented_loops() {
    let loops: [fn(&Listener, QueuePair) -> ibal::Result<Connection>; 2] =
        [|listener, qp| listener.accept(qp), |listener, qp| block_on(listener.accept_async(qp))];
    for accept in loops {
        let bed = two_adapters();
        let (a, b) = bed.nodes();
        let listener = Listener::bind(&b.instance, SERVICE).unwrap();
        let clients = || {
            let stranger = a.qp(QpType::UnreliableConnected);
            assert!(Connection::connect(stranger, b.port.attr.guid, SERVICE).is_err());
            healthy(&a, &b)
        };
        let (client, server) = both(clients, || {
            assert!(matches!(accept(&listener, b.qp(RC)), Err(Error::Connection(_))));
            accept(&listener, b.qp(RC)).unwrap()
        });
        transfer(1, (&b, &server), (&a, &client));
    }
}

#[test]
fn accept_passes_over_a_client_that_dies_while_no_other_waits() {
    let bed = two_adapters();
    let (a, b) = bed.nodes();
    let listener = Listener::bind(&b.instance, SERVICE).unwrap();
    let qp = Arc::new(b.qp(RC));
    let _dead = mute(&bed, (&a, &b), 10);
    let (client, server) = both(
        || {
            Node::await_state(&qp, ibal::QpState::Error);
            healthy(&a, &b)
        },
        || listener.accept(qp.clone()).unwrap(),
    );
    transfer(1, (&b, &server), (&a, &client));
}

#[test]
fn accept_reports_a_dead_client_that_has_cost_the_queue_pair_its_receives() {
    let bed = two_adapters();
    let (a, b) = bed.nodes();
    let (listener, qp) = (Listener::bind(&b.instance, SERVICE).unwrap(), b.qp(RC));
    let end = qp.endpoint(&b.port);
    qp.modify(&ibal::ConnectionSettings::new(end, end).transitions()[0]).unwrap();
    qp.post_recv(7, &[]).unwrap();
    let _dead = mute(&bed, (&a, &b), 10);
    assert!(matches!(listener.accept(qp), Err(Error::Connection(End::TimedOut))));
}

#[test]
fn a_connection_that_is_never_confirmed_ends_and_flushes_its_sends() {
    let bed = two_adapters();
    let (a, b) = bed.nodes();
    let listener = Listener::bind(&b.instance, SERVICE).unwrap();
    let _dead = mute(&bed, (&a, &b), 16);
    let server = block_on(listener.accept_async(b.qp(RC))).unwrap();
    server.post(Work::send(7, &[])).unwrap();
    assert!(matches!(block_on(server.confirmed_async()), Err(Error::Connection(End::TimedOut))));
    b.expect(7, CompletionStatus::WrFlushedErr);
    assert_eq!(server.ended(Duration::ZERO).unwrap(), Some(End::TimedOut));
    assert!(matches!(server.disconnect(), Err(Error::Connection(End::TimedOut))));
}

#[test]
fn what_is_sent_before_a_slow_client_has_confirmed_reaches_it_afterwards() {
    let bed = two_adapters();
    let (a, b) = bed.nodes();
    let listener = Listener::bind(&b.instance, SERVICE).unwrap();
    // UC repeats nothing, so a message that left too early would be lost.
    let [near, far] = [&a, &b].map(|node| node.qp(QpType::UnreliableConnected));
    let end = near.endpoint(&a.port);
    near.modify(&ibal::ConnectionSettings::new(end, end).transitions()[0]).unwrap();
    near.post_recv(1, a.memory.segment(..)).unwrap();
    let slow = strand(&bed, (&a, &b), vec![near], 18).remove(0);

    let request = listener.next(PATIENCE).unwrap().unwrap();
    let server = request.accept_now(far, &Options::default()).unwrap();
    server.post(Work::send(2, Payload::Inline(b"welcome"))).unwrap();
    b.assert_quiet();
    bed.set_link(&a, true);
    let _client = slow.finish().unwrap();
    assert_eq!((b.success(2).wr_id, a.success(1).length), (2, 7));
    server.disconnect().unwrap();
}
