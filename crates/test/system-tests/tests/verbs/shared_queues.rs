//! Shared receive queues.

use ibal::{
    EventCode, Payload, QpModify, QpType, QueuePair, SharedReceiveQueue, SrqModify, Status, Work,
};
use system_tests::{GLANCE, Node, PATIENCE, connect_with, on_each_adapter, refusal};

fn connect_to(a: &Node, b: &Node, srq: &SharedReceiveQueue) -> (QueuePair, QueuePair) {
    let (near, far) = (
        a.qp(QpType::ReliableConnected),
        b.pd.qp(QpType::ReliableConnected, &b.cq).srq(srq).create().unwrap(),
    );
    connect_with((a, &near), (b, &far), |connection| connection);
    (near, far)
}

#[test]
fn queue_pairs_take_receives_in_turn_and_one_that_fails_leaves_the_rest() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let srq = b.pd.create_srq(8, 1).unwrap();
        let pairs = [(); 2].map(|()| connect_to(&a, &b, &srq));
        (0..4).for_each(|slot| srq.post_recv(slot as u64, b.memory.segment(slot..=slot)).unwrap());
        let send = |pair: usize, slot, byte| {
            pairs[pair].0.post(Work::send(9, Payload::Inline(&[byte]))).unwrap();
            assert_eq!((a.success(9).wr_id, b.success(slot).length), (9, 1));
        };
        send(1, 0, b'w');
        send(0, 1, b'x');

        pairs[0].1.modify(&QpModify::Error).unwrap();
        assert_eq!(pairs[0].1.next_event(PATIENCE).unwrap().code, EventCode::SrqQpLastWqeReached);
        send(1, 2, b'y');
        send(1, 3, b'z');
        assert_eq!(b.memory.to_vec(..4), b"wxyz");
    });
}

#[test]
fn the_limit_raises_one_event_when_fewer_receives_remain() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let srq = b.pd.create_srq(8, 1).unwrap();
        let (near, _far) = connect_to(&a, &b, &srq);
        (0..4).for_each(|id| srq.post_recv(id, &[]).unwrap());
        srq.modify(&SrqModify { srq_limit: Some(3), max_wr: None }).unwrap();
        assert_eq!(srq.query().unwrap().srq_limit, 3);
        for (id, is_reached) in [(0, false), (1, true), (2, false)] {
            near.post(Work::send(id, &[])).unwrap();
            b.success(id);
            let event = srq.next_event(if is_reached { PATIENCE } else { GLANCE });
            assert_eq!(
                event.map(|event| event.code),
                is_reached.then_some(EventCode::SrqLimitReached)
            );
        }
        assert_eq!(srq.query().unwrap().srq_limit, 0);
    });
}

#[test]
fn a_shared_queue_keeps_to_its_size_and_grows_without_loss() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        assert_eq!(refusal(b.pd.create_srq(u32::MAX, 1)), Status::InvalidMaxWrs);
        assert_eq!(refusal(b.pd.create_srq(1, u32::MAX)), Status::InvalidMaxSge);
        let srq = b.pd.create_srq(3, 1).unwrap();
        let size = srq.query().unwrap().max_wr;
        (0..size).for_each(|id| srq.post_recv(id.into(), &[]).unwrap());
        assert_eq!(refusal(srq.post_recv(99, &[])), Status::InsufficientResources);
        assert!(srq.modify(&SrqModify { srq_limit: Some(size + 1), max_wr: None }).is_err());

        let grown = srq.modify(&SrqModify { max_wr: Some(size + 5), srq_limit: None });
        assert_eq!(
            grown.is_ok(),
            b.adapter.query().unwrap().ca.features.contains(ibal::CaFeatures::MODIFY_SRQ_DEPTH)
        );
        assert_eq!(srq.post_recv(size.into(), &[]).is_ok(), grown.is_ok());
        let (near, _far) = connect_to(&a, &b, &srq);
        for id in 0..u64::from(size) + u64::from(grown.is_ok()) {
            near.post(Work::send(id, &[])).unwrap();
            b.success(id);
        }
    });
}
