//! CQs: polling, resizing, arming and overflow.

use std::ops::Range;
use std::sync::mpsc;

use ibal::CompletionStatus::{RemInvalidReqErr, RemOpErr, Success};
use ibal::{
    CompletionQueue, CompletionStatus, EventCode, Notify, QpModify, QpState, QueuePair, Status,
    Work,
};
use system_tests::{GLANCE, Node, PATIENCE, eventually, on_each_adapter, refusal};

use crate::connection::*;

/// An RC connection whose receives complete on a given CQ.
struct Feed<'a> {
    sender: &'a Node,
    requester: QueuePair,
    responder: QueuePair,
}

impl<'a> Feed<'a> {
    fn new(sender: &'a Node, receiver: &Node, cq: &CompletionQueue) -> Self {
        let requester = sender.qp(RC);
        let responder = receiver.pd.qp(RC, &receiver.cq).recv_cq(cq).create().unwrap();
        connect_qps((sender, &requester), (receiver, &responder), |connection| connection);
        Self { sender, requester, responder }
    }

    /// Gives the send's status. Its ACK or NAK shows that the receive has completed.
    fn deliver(&self, id: u64, work: Work<'_>) -> CompletionStatus {
        self.responder.post_recv(id, &[]).unwrap();
        run(self.sender, &self.requester, work)
    }

    fn send(&self, ids: Range<u64>) {
        for id in ids {
            assert_eq!(self.deliver(id, Work::send(0, &[])), Success);
        }
    }
}

#[test]
fn resizing_keeps_the_entries_in_order() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let cq = b.adapter.create_cq(7).unwrap();
        let feed = Feed::new(&a, &b, &cq);
        // The entries wrap around the end of the queue.
        feed.send(0..5);
        for id in 0..4 {
            expect_on(&cq, id, Success);
        }
        feed.send(5..10);
        eventually("six entries wait", || cq.peek().unwrap() == 6);

        let too_large = b.adapter.query().unwrap().ca.max_cqes + 1;
        for (size, status) in [
            (5, Status::Overflow),
            (1, Status::Overflow),
            (0, Status::InvalidCqSize),
            (too_large, Status::InvalidCqSize),
        ] {
            assert_eq!((refusal(cq.resize(size)), cq.size().unwrap()), (status, 7));
        }
        assert_eq!((cq.resize(100).unwrap(), cq.size().unwrap()), (100, 100));
        feed.send(10..50);
        let mut taken = Vec::new();
        eventually("all are taken", || cq.poll_into(&mut taken).unwrap() == 0 && taken.len() >= 46);
        assert!(taken.iter().map(|completion| completion.wr_id).eq(4..50));
    });
}

#[test]
fn a_cq_is_resized_while_its_entries_come_and_go() {
    const HELD: u32 = 600;
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let requester = a.pd.qp(RC, &a.cq).depth(HELD, 1).create().unwrap();
        let _responder = responder_for(&a, &requester, &b);
        let post = |id: u32| requester.post(Work::write(id.into(), &[], NOWHERE)).unwrap();
        let await_all =
            || eventually("every request has completed", || a.cq.peek().unwrap() == HELD);
        (0..HELD).for_each(post);
        await_all();
        assert_eq!(refusal(a.cq.resize(HELD - 1)), Status::Overflow);
        std::thread::scope(|scope| {
            let traffic = scope.spawn(|| {
                for id in 0..5000 {
                    a.success(id.into());
                    post(id + HELD);
                }
            });
            for size in [HELD, 2000].into_iter().cycle().take_while(|_| !traffic.is_finished()) {
                assert_eq!(a.cq.resize(size).unwrap(), size);
            }
        });
        await_all();
    });
}

#[test]
fn a_cq_notifies_once_and_only_of_what_it_was_armed_for() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let cq = b.adapter.create_cq(64).unwrap();
        let feed = Feed::new(&a, &b, &cq);
        let is_notified = || cq.notified(PATIENCE).unwrap();
        let is_silent = || !cq.notified(GLANCE).unwrap();
        let solicit = |id| assert_eq!(feed.deliver(id, Work::send(0, &[]).solicited()), Success);
        cq.arm(Notify::Next).unwrap();
        assert!(is_silent());
        feed.send(1..2);
        assert!(is_notified());
        feed.send(2..3);
        assert!(is_silent());

        cq.arm(Notify::Solicited).unwrap();
        feed.send(3..4);
        assert!(is_silent());
        solicit(4);
        assert!(is_notified());
        solicit(5);
        assert!(is_silent());

        // A count includes the entries that wait already, so it may be reached when the CQ is armed.
        cq.arm(Notify::Count(8)).unwrap();
        feed.send(6..8);
        assert!(is_silent());
        feed.send(8..9);
        assert!(is_notified());
        cq.arm(Notify::Count(8)).unwrap();
        assert!(is_notified());
        assert_eq!(refusal(cq.arm(Notify::Count(0))), Status::InvalidParameter);

        // A failure counts as solicited, and so does a flush.
        cq.arm(Notify::Solicited).unwrap();
        assert_eq!(feed.deliver(9, Work::send(0, a.memory.segment(..1))), RemInvalidReqErr);
        assert!(is_notified());
        let flushed = Feed::new(&a, &b, &cq).responder;
        cq.arm(Notify::Solicited).unwrap();
        flushed.post_recv(10, &[]).unwrap();
        assert!(is_silent());
        flushed.modify(&QpModify::Error).unwrap();
        assert!(is_notified() && is_silent());
    });
}

#[test]
fn a_cq_that_has_shrunk_below_its_armed_count_notifies_when_full() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let cq = b.adapter.create_cq(64).unwrap();
        cq.arm(Notify::Count(6)).unwrap();
        assert_eq!(cq.resize(2).unwrap(), 2);
        Feed::new(&a, &b, &cq).send(0..2);
        assert!(cq.notified(PATIENCE).unwrap());
    });
}

#[test]
fn a_callback_is_called_for_its_own_cq() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (report, reports) = mpsc::channel();
        let cqs = [0, 1].map(|index| {
            let report = report.clone();
            b.adapter.create_cq_with_callback(8, move || report.send(index).unwrap()).unwrap()
        });
        for index in [1, 0, 1] {
            cqs[index].arm(Notify::Next).unwrap();
            Feed::new(&a, &b, &cqs[index]).send(0..1);
            assert_eq!(reports.recv_timeout(PATIENCE), Ok(index));
            while cqs[index].poll().unwrap().is_some() {}
        }
        assert!(reports.recv_timeout(GLANCE).is_err());
    });
}

#[test]
fn an_overflow_raises_its_events_ends_the_qp_and_is_not_acknowledged() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let cq = b.adapter.create_cq(64).unwrap();
        assert_eq!(cq.resize(2).unwrap(), 2);
        let feed = Feed::new(&a, &b, &cq);
        feed.send(0..2);
        assert_eq!(cq.next_event(GLANCE), None);
        assert_eq!(feed.deliver(2, Work::send(0, &[])), RemOpErr);
        assert_eq!(cq.next_event(PATIENCE).unwrap().code, EventCode::CqOverflow);
        expect_event(&feed.responder, EventCode::QpFatal);
        expect_on(&cq, 0, Success);
        expect_on(&cq, 1, Success);
        assert_eq!(
            (refusal(cq.poll()), state(&feed.responder)),
            (Status::Overflow, QpState::Error)
        );
    });
}

#[test]
fn a_waiting_thread_misses_no_completion() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (client, server) = pair(RC, &a, &b);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..2000 {
                    client.post_recv(1, &[]).unwrap();
                    client.post(Work::send(2, &[])).unwrap();
                    assert_eq!(a.completion().wr_id + a.completion().wr_id, 3);
                }
            });
            for _ in 0..2000 {
                server.post_recv(1, &[]).unwrap();
                b.success(1);
                server.post(Work::send(2, &[])).unwrap();
                b.success(2);
            }
        });
    });
}
