//! A request keeps its slot until its completion, or a later one of its queue, has been polled.
//!
//! The expected results are those of the mlx4 and mthca libraries, which move a queue's tail only in their poll.

use ibal::CompletionStatus::WrFlushedErr;
use ibal::{QpModify, QueuePair, SharedReceiveQueue, Status, Work};
use system_tests::{Node, eventually, on_each_adapter, refusal};

use crate::connection::*;

const DEPTH: u32 = 4;
const FULL: Status = Status::InsufficientResources;

fn shallow_pair(a: &Node, b: &Node) -> (QueuePair, QueuePair) {
    let [near, far] =
        [a, b].map(|node| node.pd.qp(RC, &node.cq).depth(DEPTH, DEPTH).create().unwrap());
    connect_qps((a, &near), (b, &far), |connection| connection);
    (near, far)
}

fn write(wr_id: u64) -> Work<'static> {
    Work::write(wr_id, &[], NOWHERE)
}

fn await_completions(node: &Node, count: u32) {
    eventually("the requests have completed", || node.cq.peek().unwrap() == count);
}

/// Posts with `post` until that is refused, and gives how many it took.
fn room(post: impl Fn() -> ibal::Result<()>) -> usize {
    let count = (0..100).take_while(|_| post().is_ok()).count();
    assert_eq!(refusal(post()), FULL);
    count
}

#[test]
fn unsignaled_sends_fill_the_queue_for_good() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (near, _far) = shallow_pair(&a, &b);
        assert_eq!(room(|| near.post(write(1).unsignaled())), 4);
        a.assert_nothing_from(&b);
        assert_eq!(refusal(near.post(write(2))), FULL);
    });
}

#[test]
fn a_completion_frees_its_slot_only_when_it_is_polled() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (near, _far) = shallow_pair(&a, &b);
        assert_eq!(room(|| near.post(write(1))), 4);
        await_completions(&a, DEPTH);
        assert_eq!(refusal(near.post(write(2))), FULL);
        a.success(1);
        assert_eq!(room(|| near.post(write(2))), 1);
    });
}

#[test]
fn a_list_that_is_longer_than_the_queue_is_cut_short() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (near, _far) = shallow_pair(&a, &b);
        let result = near.post_all(&[write(1); 5]);
        assert!(
            matches!(result, Err(ibal::Error::Post { posted: 4, status: FULL, .. })),
            "{result:?}"
        );
    });
}

#[test]
fn a_completion_frees_the_unsignaled_sends_before_it_and_none_after() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (near, _far) = shallow_pair(&a, &b);
        near.post_all(&[
            write(1).unsignaled(),
            write(2).unsignaled(),
            write(3),
            write(4).unsignaled(),
        ])
        .unwrap();
        a.success(3);
        assert_eq!(room(|| near.post(write(5).unsignaled())), 3);
    });
}

#[test]
fn a_receive_keeps_its_slot_until_it_is_polled() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (near, far) = shallow_pair(&a, &b);
        assert_eq!(room(|| far.post_recv(1, &[])), 4);
        near.post_all(&[Work::send(2, &[]); 2]).unwrap();
        await_completions(&b, 2);
        assert_eq!(refusal(far.post_recv(1, &[])), FULL);
        b.success(1);
        assert_eq!(room(|| far.post_recv(1, &[])), 1);
    });
}

/// A QP of `b` that has taken two receives from the full `srq`, and has not been polled.
fn take_two(a: &Node, b: &Node, srq: &SharedReceiveQueue) -> QueuePair {
    let (near, far) = (a.qp(RC), b.pd.qp(RC, &b.cq).srq(srq).create().unwrap());
    connect_qps((a, &near), (b, &far), |connection| connection);
    for _ in 0..2 {
        near.post(Work::send(2, &[])).unwrap();
        a.success(2);
    }
    assert_eq!(refusal(srq.post_recv(1, &[])), FULL);
    far
}

#[test]
fn an_srq_gets_a_slot_back_by_a_poll_a_reset_or_a_destroy() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let srq = b.pd.create_srq(DEPTH, 1).unwrap();
        let refill = || room(|| srq.post_recv(1, &[]));
        assert_eq!(refill(), 4);
        let far = take_two(&a, &b, &srq);
        b.success(1);
        assert_eq!(refill(), 1);
        far.modify(&QpModify::Reset).unwrap();
        assert_eq!(refill(), 1);
        drop(take_two(&a, &b, &srq));
        assert_eq!(refill(), 2);
        // The entries that were left free nothing a second time.
        assert_eq!((b.cq.poll().unwrap(), refill()), (None, 0));
    });
}

#[test]
fn a_reset_frees_every_slot_and_removes_the_qps_completions() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let ((near, far), (other, _other_far)) = (shallow_pair(&a, &b), shallow_pair(&a, &b));
        near.post_all(&[write(1), write(2), write(3).unsignaled()]).unwrap();
        near.post_recv(4, &[]).unwrap();
        other.post(write(5)).unwrap();
        await_completions(&a, 3);
        for qp in [&near, &far] {
            qp.modify(&QpModify::Reset).unwrap();
        }
        connect_qps((&a, &near), (&b, &far), |connection| connection);
        assert_eq!((room(|| near.post(write(6))), room(|| near.post_recv(7, &[]))), (4, 4));
        for wr_id in [5, 6, 6, 6, 6] {
            a.success(wr_id);
        }
    });
}

#[test]
fn a_destroy_removes_the_qps_completions() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (near, _far) = shallow_pair(&a, &b);
        (1..=2).for_each(|wr_id| near.post_recv(wr_id, &[]).unwrap());
        near.modify(&QpModify::Error).unwrap();
        a.expect(1, WrFlushedErr);
        drop(near);
        assert_eq!(a.cq.poll().unwrap(), None);
    });
}

#[test]
fn a_reset_and_a_destroy_free_the_room_of_completions_and_no_more() {
    on_each_adapter(|bed| {
        let (a, _) = bed.nodes();
        let cq = a.adapter.create_cq(3 * DEPTH).unwrap();
        let new_qp =
            || a.pd.qp(ibal::QpType::UnreliableDatagram, &cq).depth(1, DEPTH).create().unwrap();
        let fill = |qp: &QueuePair, wr_id| {
            qp.activate(a.port.attr.number, system_tests::QKEY).unwrap();
            assert_eq!(room(|| qp.post_recv(wr_id, &[])), DEPTH as usize);
            qp.modify(&QpModify::Error).unwrap();
        };
        let (first, reused, mut replaced) = (new_qp(), new_qp(), new_qp());
        fill(&first, 0);
        for round in 1..=5 {
            reused.modify(&QpModify::Reset).unwrap();
            fill(&reused, round);
            replaced = new_qp();
            fill(&replaced, 10 + round);
            assert_eq!(cq.peek().unwrap(), 3 * DEPTH);
        }
        let extra = new_qp();
        fill(&extra, 99);
        for wr_id in [0, 5, 15].into_iter().flat_map(|wr_id| [wr_id; DEPTH as usize]) {
            assert_eq!(cq.poll().unwrap().unwrap().wr_id, wr_id);
        }
        assert_eq!(refusal(cq.poll()), Status::Overflow);
        drop(replaced);
    });
}

#[test]
fn threads_that_poll_one_queue_lose_nothing() {
    const ROUNDS: usize = 50;
    const RECEIVES: u32 = 128;
    on_each_adapter(|bed| {
        let (a, _) = bed.nodes();
        let qp = a.datagram_qp();
        qp.modify(&QpModify::Error).unwrap();
        let drain = || std::iter::from_fn(|| a.cq.poll().unwrap()).count();
        for _ in 0..ROUNDS {
            (0..RECEIVES).for_each(|_| qp.post_recv(1, &[]).unwrap());
            await_completions(&a, RECEIVES);
            let (ours, theirs) = std::thread::scope(|scope| {
                let other = scope.spawn(drain);
                (drain(), other.join().unwrap())
            });
            assert_eq!(ours + theirs, RECEIVES as usize);
        }
    });
}
