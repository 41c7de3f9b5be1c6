//! Threads and futures that wait on one queue.

use std::sync::mpsc;
use std::time::Duration;

use ibal::{EventCode, Status};
use system_tests::{Bed, GLANCE, Node, PATIENCE, Task, block_on, on_each_adapter, refusal};
use testbed::Pnp;

use crate::{drain, flushing};

#[test]
fn each_of_several_threads_on_one_queue_gets_a_completion() {
    on_each_adapter(|bed| {
        let node = Node::first(bed.instance());
        let qp = flushing(&node, &node.cq);
        let receives = [0, 1, 2, 3].map(|wr_id| ibal::Receive { wr_id, into: (&[]).into() });
        for _ in 0..5 {
            let (report, reports) = mpsc::channel();
            std::thread::scope(|scope| {
                for _ in receives {
                    scope.spawn(|| report.send(node.cq.wait(2 * PATIENCE).unwrap().unwrap().wr_id));
                }
                // This lets them fall asleep, and shows that a thread which gives up strands no other.
                assert_eq!(node.cq.wait(GLANCE).unwrap(), None);
                qp.post_recv_all(&receives).unwrap();
                let mut taken = receives.map(|_| reports.recv_timeout(PATIENCE).unwrap());
                taken.sort_unstable();
                assert_eq!(taken, [0, 1, 2, 3]);
            });
        }
    });
}

#[test]
fn a_future_that_is_dropped_takes_neither_a_completion_nor_anothers_wake_up() {
    on_each_adapter(|bed| {
        let node = Node::first(bed.instance());
        let qp = flushing(&node, &node.cq);
        for wr_id in 0..20 {
            let [dropped, kept] = [(); 2].map(|()| Task::pending(node.cq.wait_async()));
            qp.post_recv(wr_id, &[]).unwrap();
            dropped.await_wake();
            drop(dropped);
            assert_eq!(kept.finish().unwrap().wr_id, wr_id);
        }
    });
}

#[test]
fn threads_and_futures_share_a_queue() {
    let bed = Bed::boot();
    let node = Node::first(bed.instance());
    let qp = flushing(&node, &node.cq);
    let mut taken = std::thread::scope(|scope| {
        let ways: [fn(&Node) -> u64; 2] =
            [|node| node.completion().wr_id, |node| block_on(node.cq.wait_async()).unwrap().wr_id];
        let node = &node;
        let threads =
            ways.map(|take| scope.spawn(move || Vec::from_iter((0..500).map(|_| take(node)))));
        (0..1000).for_each(|wr_id| qp.post_recv(wr_id, &[]).unwrap());
        threads.map(|thread| thread.join().unwrap()).concat()
    });
    taken.sort_unstable();
    assert_eq!(taken, Vec::from_iter(0..1000));
}

#[test]
fn a_future_fails_when_its_adapter_is_closed_or_removed() {
    let bed = Bed::boot();
    let (Node { adapter, cq, .. }, other) = bed.nodes();
    let [closed, removed] = [&cq, &other.cq].map(|cq| Task::pending(cq.wait_async()));
    adapter.close().unwrap();
    assert_eq!(refusal(closed.finish()), Status::InvalidCqHandle);
    assert!(bed.pnp(Pnp::SurpriseRemove).is_success());
    assert_eq!(refusal(removed.finish()), Status::InvalidCqHandle);
}

#[test]
fn a_callback_that_blocks_holds_up_no_future() {
    let bed = Bed::boot();
    let node = Node::first(bed.instance());
    let meeting = std::sync::Arc::new(std::sync::Barrier::new(2));
    let inside = meeting.clone();
    let with_callback = node
        .adapter
        .create_cq_with_callback(8, move || _ = [inside.wait(), inside.wait()])
        .unwrap();
    assert!(matches!(block_on(with_callback.wait_async()), Err(ibal::Error::InvalidArgument(_))));
    with_callback.arm(ibal::Notify::Next).unwrap();
    let qps = [&with_callback, &node.cq].map(|cq| flushing(&node, cq));
    qps[0].post_recv(1, &[]).unwrap();
    meeting.wait();
    let task = Task::pending(node.cq.wait_async());
    qps[1].post_recv(2, &[]).unwrap();
    assert_eq!(task.finish().unwrap().wr_id, 2);
    meeting.wait();
}

#[test]
fn an_event_can_be_awaited_and_outlasts_a_dropped_future() {
    let bed = Bed::boot();
    let node = Node::first(bed.instance());
    let qp = node.datagram_qp();
    let [dropped, kept] = [(); 2].map(|()| Task::pending(qp.next_event_async()));
    drain(&qp);
    dropped.await_wake();
    drop(dropped);
    assert_eq!(kept.finish().code, EventCode::SqDrained);
    assert_eq!(qp.next_event(Duration::ZERO), None);
}
