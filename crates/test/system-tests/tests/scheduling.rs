//! The loaded driver under Windows' coarse clock, and beside programs that spin.

#![cfg(not(windows))]

use std::time::Duration;

use ibal::{CompletionStatus, Connection, QpType, Work};
use system_tests::{ALL_ACCESS, Bed, Node, connect, connect_with};

#[test]
fn short_deadlines_do_not_wait_for_the_clocks_tick() {
    let bed = Bed::boot();
    let (a, b) = bed.nodes();
    bed.set_clock_tick(Duration::from_secs(3600));
    let pair = |adjust: fn(Connection) -> Connection| {
        let (near, far) = (a.qp(QpType::ReliableConnected), b.qp(QpType::ReliableConnected));
        connect_with((&a, &near), (&b, &far), adjust);
        (near, far)
    };

    // The default wait for a receive is 0.64 ms.
    let (near, _far) = pair(|connection| Connection { rnr_retries: 3, ..connection });
    near.post(Work::send(1, &[])).unwrap();
    a.expect(1, CompletionStatus::RnrRetryErr);

    // An acknowledgement is awaited for 4 ms.
    let (near, far) = pair(|connection| Connection { ack_timeout: 10, ..connection });
    drop(far);
    near.post(Work::send(2, &[])).unwrap();
    a.expect(2, CompletionStatus::TimeoutRetryErr);
}

/// Posts `count` writes, each far larger than a post or a DPC will move, and waits for them.
fn stream((a, b): &(Node, Node), count: u64) {
    let (near, _far) = connect(a, b);
    let [from, to] = [a, b].map(|node| node.pd.register(64 << 20, ALL_ACCESS).unwrap());
    let writes: Vec<_> =
        (0..count).map(|id| Work::write(id, from.segment(..), to.remote(0))).collect();
    near.post_all(&writes).unwrap();
    (0..count).for_each(|id| _ = a.success(id));
}

#[test]
fn spinning_programs_do_not_stop_a_transfer() {
    let bed = Bed::boot();
    let nodes = bed.nodes();
    bed.with_spinning_programs(|| stream(&nodes, 1));
}

#[test]
fn a_long_transfer_pauses_for_programs() {
    // Two gibibytes take longer than this limit, which also holds for a real-time thread.
    let bed =
        Bed::with(|config| config.watchdog(Duration::from_millis(60), Duration::from_secs(3)));
    stream(&bed.nodes(), 32);
    assert_eq!(bed.violations(), []);
}
