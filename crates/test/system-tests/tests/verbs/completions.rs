//! Completion queues: polling, resizing, arming and overflow.

use std::sync::mpsc;

use ibal::{CompletionQueue, EventCode, Notify, QpType, QueuePair, Status, Work};
use system_tests::{GLANCE, Node, PATIENCE, connect_with, eventually, on_each_adapter, refusal};

/// Messages from one node that complete on a queue of the other's.
struct Stream<'a> {
    sender: &'a Node,
    near: QueuePair,
    far: QueuePair,
}

impl<'a> Stream<'a> {
    fn new(sender: &'a Node, receiver: &Node, cq: &CompletionQueue) -> Self {
        let near = sender.qp(QpType::ReliableConnected);
        let far =
            receiver.pd.qp(QpType::ReliableConnected, &receiver.cq).recv_cq(cq).create().unwrap();
        connect_with((sender, &near), (receiver, &far), |connection| connection);
        Self { sender, near, far }
    }

    fn deliver(&self, id: u64, work: Work<'_>) {
        self.far.post_recv(id, &[]).unwrap();
        self.near.post(work).unwrap();
        self.sender.completion();
    }

    fn send(&self, id: u64) {
        self.deliver(id, Work::send(0, &[]));
    }
}

#[test]
fn resizing_keeps_the_entries_in_order() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let cq = b.adapter.create_cq(7).unwrap();
        let stream = Stream::new(&a, &b, &cq);
        // The entries wrap around the end of the queue.
        (0..5).for_each(|id| stream.send(id));
        assert!((0..4).all(|id| cq.wait(PATIENCE).unwrap().unwrap().wr_id == id));
        (5..10).for_each(|id| stream.send(id));
        eventually("six entries wait", || cq.peek().unwrap() == 6);

        assert_eq!(refusal(cq.resize(1)), Status::Overflow);
        let size = cq.resize(100).unwrap();
        assert!(size >= 100 && cq.size().unwrap() == size);
        (10..50).for_each(|id| stream.send(id));
        let mut taken = Vec::new();
        eventually("all are taken", || cq.poll_into(&mut taken).unwrap() == 0 && taken.len() >= 46);
        assert!(taken.iter().map(|completion| completion.wr_id).eq(4..50));
    });
}

#[test]
fn a_queue_notifies_once_and_only_of_what_it_was_armed_for() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let cq = b.adapter.create_cq(64).unwrap();
        let stream = Stream::new(&a, &b, &cq);
        let drain = || while cq.poll().unwrap().is_some() {};
        cq.arm(Notify::Next).unwrap();
        assert!(!cq.notified(GLANCE).unwrap());
        stream.send(1);
        assert!(cq.notified(PATIENCE).unwrap());
        stream.send(2);
        assert!(!cq.notified(GLANCE).unwrap());

        drain();
        cq.arm(Notify::Solicited).unwrap();
        stream.send(3);
        assert!(!cq.notified(GLANCE).unwrap());
        stream.deliver(4, Work::send(0, &[]).solicited());
        assert!(cq.notified(PATIENCE).unwrap());

        drain();
        cq.arm(Notify::Count(3)).unwrap();
        (5..7).for_each(|id| stream.send(id));
        assert!(!cq.notified(GLANCE).unwrap());
        stream.send(7);
        assert!(cq.notified(PATIENCE).unwrap());

        // A failure counts as solicited.
        drain();
        cq.arm(Notify::Solicited).unwrap();
        stream.deliver(8, Work::send(0, a.memory.segment(..1)));
        assert!(cq.notified(PATIENCE).unwrap());
    });
}

#[test]
fn a_callback_is_called_for_its_own_queue() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (report, reports) = mpsc::channel();
        let queues = [0, 1].map(|index| {
            let report = report.clone();
            b.adapter.create_cq_with_callback(8, move || report.send(index).unwrap()).unwrap()
        });
        for index in [1, 0, 1] {
            queues[index].arm(Notify::Next).unwrap();
            Stream::new(&a, &b, &queues[index]).send(1);
            assert_eq!(reports.recv_timeout(PATIENCE), Ok(index));
            while queues[index].poll().unwrap().is_some() {}
        }
        assert!(reports.recv_timeout(GLANCE).is_err());
    });
}

#[test]
fn an_overflow_raises_an_event_on_the_queue() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let cq = b.adapter.create_cq(2).unwrap();
        let stream = Stream::new(&a, &b, &cq);
        (0..cq.size().unwrap()).for_each(|id| stream.send(id.into()));
        assert_eq!(cq.next_event(GLANCE), None);
        stream.far.post_recv(9, &[]).unwrap();
        stream.near.post(Work::send(0, &[])).unwrap();
        assert_eq!(cq.next_event(PATIENCE).unwrap().code, EventCode::CqOverflow);
    });
}

#[test]
fn only_the_receivers_completion_has_the_immediate_value() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (near, far) = system_tests::connect(&a, &b);
        far.post_recv(1, &[]).unwrap();
        near.post(Work::send_with_immediate(2, &[], 7)).unwrap();
        assert_eq!((a.success(2).immediate, b.success(1).immediate), (None, Some(7)));
    });
}

#[test]
fn a_waiting_thread_misses_no_completion() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (near, far) = system_tests::connect(&a, &b);
        let play = |node: &Node, qp: &QueuePair, serves: bool| {
            for _ in 0..2000 {
                qp.post_recv(1, &[]).unwrap();
                if serves {
                    qp.post(Work::send(2, &[])).unwrap();
                    assert_eq!(node.completion().wr_id + node.completion().wr_id, 3);
                } else {
                    node.success(1);
                    qp.post(Work::send(2, &[])).unwrap();
                    node.success(2);
                }
            }
        };
        std::thread::scope(|scope| {
            scope.spawn(|| play(&a, &near, true));
            play(&b, &far, false);
        });
    });
}
