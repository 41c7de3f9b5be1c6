//! The completion callbacks of `ibal`.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};

use ibal::{CompletionQueue, Notify, QpModify, QpType, QueuePair};
use system_tests::{Bed, Node, PATIENCE};

use crate::{MOMENT, elsewhere};

/// A queue whose callback is due.
fn notified(
    node: &Node,
    callback: impl Fn() + Send + Sync + 'static,
) -> (CompletionQueue, QueuePair) {
    let cq = node.adapter.create_cq_with_callback(8, callback).unwrap();
    let qp = node.pd.qp(QpType::UnreliableDatagram, &cq).create().unwrap();
    qp.activate(node.port.attr.number, 1).unwrap();
    qp.modify(&QpModify::Error).unwrap();
    cq.arm(Notify::Next).unwrap();
    qp.post_recv(1, &[]).unwrap();
    (cq, qp)
}

/// A queue whose callback has begun, and goes on to `rest` once the sender is dropped.
fn in_callback(
    node: &Node,
    rest: impl Fn() + Send + Sync + 'static,
) -> (CompletionQueue, Sender<()>) {
    let ((release, released), (begin, begun)) = (channel(), channel());
    let released = Mutex::new(released);
    let (cq, _qp) = notified(node, move || {
        begin.send(()).unwrap();
        released.lock().unwrap().recv().ok();
        rest();
    });
    begun.recv_timeout(PATIENCE).unwrap();
    (cq, release)
}

#[test]
fn a_queue_ends_after_its_callback() {
    let bed = Bed::boot();
    let ways: [fn(Node, CompletionQueue) -> Option<CompletionQueue>; 3] = [
        |_, _dropped| None,
        |_, cq| cq.destroy().map(|()| None).unwrap(),
        |node, cq| node.adapter.close().map(|()| Some(cq)).unwrap(),
    ];
    for end in ways {
        let node = Node::first(bed.instance());
        // The callback destroys an object too, and so must not be waited for under the instance's lock.
        let other = Mutex::new(Some(node.adapter.alloc_pd().unwrap()));
        let (cq, release) = in_callback(&node, move || drop(other.lock().unwrap().take()));
        let ending = elsewhere(move || end(node, cq));
        ending.assert_waits(MOMENT);
        drop(release);
        ending.result();
    }
}

#[test]
fn a_callback_may_drop_its_own_queue() {
    let bed = Bed::boot();
    let node = Node::first(bed.instance());
    let (slot, (report, reports)) = (Arc::new(Mutex::new(None)), channel());
    let own = slot.clone();
    let (cq, release) = in_callback(&node, move || {
        drop::<Option<CompletionQueue>>(own.lock().unwrap().take());
        report.send(()).unwrap();
    });
    *slot.lock().unwrap() = Some(cq);
    drop(release);
    reports.recv_timeout(PATIENCE).unwrap();
}

#[test]
fn a_queue_does_not_wait_for_another_queues_callback_and_loses_its_own() {
    let bed = Bed::boot();
    let node = Node::first(bed.instance());
    let (_blocked, release) = in_callback(&node, || ());
    let (report, reports) = channel();
    let waiting = notified(&node, move || report.send(()).unwrap());
    assert!(reports.recv_timeout(MOMENT).is_err());
    elsewhere(move || drop(waiting)).result();
    drop(release);
    assert!(reports.recv().is_err());
}
