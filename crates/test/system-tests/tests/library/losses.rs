//! Readers that fall behind.

use std::pin::pin;
use std::sync::{Arc, Barrier, mpsc};
use std::task::{Context, Wake};
use std::time::Duration;

use ibal::{Event, EventCode, Notify};
use system_tests::{Bed, Node, PATIENCE, Task, eventually};

use crate::{drain, flushing};

/// Holds up the thread that calls [`Self::stall`] between two meetings.
struct Stall(Barrier);

impl Stall {
    fn new() -> Arc<Self> {
        Arc::new(Self(Barrier::new(2)))
    }

    fn meet(&self) {
        self.0.wait();
    }

    fn stall(&self) {
        self.meet();
        self.meet();
    }
}

impl Wake for Stall {
    fn wake(self: Arc<Self>) {
        self.stall();
    }
}

fn with_a_small_quota() -> Bed {
    Bed::with(|config| config.dword("MaxQueueMegabytes", 2))
}

/// Repeats `cause` until the driver drops a record, and then does `last` while the process's quota is still used up.
fn overrun(bed: &Bed, node: &Node, cause: impl Fn(), last: impl FnOnce()) {
    let mut ballast = Vec::new();
    for size in [1024, 32, 1] {
        ballast.extend(std::iter::from_fn(|| node.adapter.create_cq(size).ok()));
    }
    eventually("the driver drops a record", || {
        (0..100).for_each(|_| cause());
        bed.debugger_output().contains("is lost: its queue is full")
    });
    last();
}

#[test]
fn an_object_says_that_it_has_dropped_its_oldest_events() {
    let bed = Bed::boot();
    let node = Node::first(bed.instance());
    let (qp, events) = (node.datagram_qp(), node.instance.events().unwrap());
    for _ in 0..1030 {
        drain(&qp);
        assert!(matches!(events.next(PATIENCE), Some(Event::Async(..))));
    }
    let codes = std::iter::from_fn(|| qp.next_event(Duration::ZERO)).map(|event| event.code);
    let expected = [EventCode::EventsLost].into_iter().chain([EventCode::SqDrained; 1024]);
    assert_eq!(Vec::from_iter(codes), Vec::from_iter(expected));
}

#[test]
fn an_overrun_in_the_driver_is_reported_everywhere_and_leaves_no_future_asleep() {
    let bed = with_a_small_quota();
    let node = Node::first(bed.instance());
    let (noisy, trigger) = (node.datagram_qp(), node.datagram_qp());
    let (quiet, events) = (flushing(&node, &node.cq), node.instance.events().unwrap());
    let completion = Task::pending(node.cq.wait_async());

    // The library's reader calls wakers, so this one stops it.
    let (reader, mut stalling) = (Stall::new(), pin!(trigger.next_event_async()));
    assert!(stalling.as_mut().poll(&mut Context::from_waker(&reader.clone().into())).is_pending());
    drain(&trigger);
    reader.meet();
    overrun(
        &bed,
        &node,
        || drain(&noisy),
        || {
            quiet.post_recv(7, &[]).unwrap();
            assert!(node.cq.notified(PATIENCE).unwrap());
        },
    );
    reader.meet();

    assert_eq!(completion.finish().unwrap().wr_id, 7);
    assert_eq!(quiet.next_event(PATIENCE).unwrap().code, EventCode::EventsLost);
    let mut missing = vec![Event::Lost, Event::Notified(node.cq.source())];
    while !missing.is_empty() {
        let event = events.next(PATIENCE).unwrap();
        missing.retain(|missing| *missing != event);
    }
}

#[test]
fn after_an_overrun_every_completion_callback_is_called() {
    let bed = with_a_small_quota();
    let node = Node::first(bed.instance());
    let (reader, (report, reports)) = (Stall::new(), mpsc::channel());
    let (inside, once) = (reader.clone(), std::sync::Once::new());
    let noisy =
        node.adapter.create_cq_with_callback(8, move || once.call_once(|| inside.stall())).unwrap();
    let _quiet = node.adapter.create_cq_with_callback(8, move || _ = report.send(())).unwrap();
    let qp = flushing(&node, &noisy);
    let notify = || {
        noisy.arm(Notify::Next).unwrap();
        qp.post_recv(1, &[]).unwrap();
        eventually("the receive is flushed", || noisy.poll().unwrap().is_some());
    };
    notify();
    reader.meet();
    overrun(&bed, &node, notify, || assert!(reports.try_recv().is_err()));
    reader.meet();
    reports.recv_timeout(PATIENCE).unwrap();
}
