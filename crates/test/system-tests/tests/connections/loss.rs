//! Many connections through a switch that misbehaves.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use ibal::cm::{Connection, End, Listener, Options};
use ibal::mad::sa::Selected;
use ibal::{Error, Faults, QpState, QpType};
use system_tests::{GLANCE, Node, PATIENCE, eventually};

use crate::{SERVICE, both, path, two_adapters};

const CONNECTIONS: u32 = 1000;
const THREADS: usize = 48;

/// The endpoints in the driver, with or without an owner.
fn endpoints(node: &Node) -> u64 {
    let sites = node.instance.allocation_sites().unwrap();
    sites.iter().filter(|site| site.tag == *b"IbCe").map(|site| site.blocks).sum()
}

/// Makes the connections, checks what became of each, and gives the number that are established on both sides.
fn connect_all(faults: Faults, response_timeout: u8, message_retries: u8) -> usize {
    let bed = two_adapters();
    let (a, b) = bed.nodes();
    let mut path = path(&a, &b, 1);
    path.packet_life = Selected(9);
    let options = Options { response_timeout, message_retries, ..Options::default() };
    let qp =
        |node: &Node| node.pd.qp(QpType::ReliableConnected, &node.cq).depth(1, 1).create().unwrap();
    let listener = Listener::bind(&b.instance, SERVICE).unwrap();
    a.adapter.set_faults(faults).unwrap();

    let (next, finished) = (AtomicU32::new(0), AtomicBool::new(false));
    let (clients, servers) = (Mutex::new(Vec::new()), Mutex::new(HashMap::new()));
    let start = Instant::now();
    let clean = |result: ibal::Result<Connection>| match result {
        Err(Error::Connection(end @ (End::TimedOut | End::Rejected { .. }))) => {
            println!("{:?}: {end}", start.elapsed());
            None
        }
        other => Some(other.unwrap()),
    };
    let client = || {
        while next.fetch_add(1, SeqCst) < CONNECTIONS {
            let connection = clean(Connection::connect_with(qp(&a), &path, SERVICE, &options));
            clients.lock().unwrap().extend(connection);
        }
    };
    let server = || {
        while !finished.load(SeqCst) {
            let Some(request) = listener.next(GLANCE).unwrap() else { continue };
            let accepted = request.accept(qp(&b), &Options::default());
            let connection = clean(accepted.and_then(|it| it.confirmed(Duration::MAX).map(|_| it)));
            servers
                .lock()
                .unwrap()
                .extend(connection.map(|connection| (connection.number(), connection)));
        }
    };
    let in_threads = |work: &(dyn Fn() + Sync)| {
        std::thread::scope(|scope| (0..THREADS).for_each(|_| _ = scope.spawn(work)));
    };
    both(
        || {
            let result =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| in_threads(&client)));
            finished.store(true, SeqCst);
            result.unwrap();
        },
        || in_threads(&server),
    );

    let (mut servers, mut established) = (servers.into_inner().unwrap(), Vec::new());
    for client in clients.into_inner().unwrap() {
        let near = client.query().unwrap();
        // The server gives up if every RTU is lost. Its REJ may be lost too, which no protocol can rule out.
        let Some(server) = servers.remove(&near.dest_number) else {
            let disconnected = client.disconnect();
            assert!(matches!(disconnected, Ok(()) | Err(Error::Connection(_))));
            continue;
        };
        let far = server.query().unwrap();
        assert_eq!(
            (near.state, far.state, far.dest_number),
            (QpState::Rts, QpState::Rts, near.number)
        );
        assert_eq!((near.sq_psn, near.rq_psn), (far.rq_psn, far.sq_psn));
        assert_eq!(client.ended(Duration::ZERO).unwrap(), None);
        established.push((client, server));
    }
    assert!(servers.is_empty(), "{} servers are connected to nobody", servers.len());
    let count = established.len();
    assert!(endpoints(&a) >= 2 * count as u64);

    let (clients, servers): (Vec<_>, Vec<_>) = established.into_iter().unzip();
    drop(clients);
    if message_retries == Options::default().message_retries {
        servers.iter().for_each(|server| {
            assert_eq!(server.ended(PATIENCE).unwrap(), Some(End::Disconnected))
        });
    }
    drop((servers, listener));
    eventually("the driver has forgotten every endpoint", || endpoints(&a) == 0);
    println!("{count} of {CONNECTIONS} are established");
    count
}

#[test]
fn with_a_tenth_of_the_messages_lost_a_thousand_connections_are_all_established() {
    let faults = Faults { seed: 7, loss: Faults::ALWAYS / 10, ..Faults::default() };
    // A REQ and its REP both arrive in 81% of attempts, as do a REP and its RTU. All 16 attempts at one of these
    // 2,000 exchanges fail in 2,000 × 0.19^16 of runs, which is 6 in a billion. The attempts span 4 s.
    assert_eq!(connect_all(faults, 16, 15), CONNECTIONS as usize);
}

#[test]
fn with_hardly_a_retry_and_messages_repeated_and_reordered_too_some_fail_and_all_cleanly() {
    let tenth = Faults::ALWAYS / 10;
    let faults =
        Faults { seed: 8, loss: tenth, duplication: tenth, reordering: tenth, ..Faults::default() };
    assert!((1..CONNECTIONS as usize).contains(&connect_all(faults, 15, 1)));
}
