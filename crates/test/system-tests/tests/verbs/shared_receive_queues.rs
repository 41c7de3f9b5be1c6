//! SRQs.

use ibal::{
    CaFeatures, EventCode, QpModify, QpType, QueuePair, SharedReceiveQueue, SrqAttr, SrqModify,
    Status, Work,
};
use system_tests::{ALL_ACCESS, GLANCE, Node, PATIENCE, on_each_adapter, pattern, refusal};

use crate::connection::*;

fn pair_on(
    qp_type: QpType,
    a: &Node,
    b: &Node,
    srq: &SharedReceiveQueue,
) -> (QueuePair, QueuePair) {
    let (requester, responder) =
        (a.qp(qp_type), b.pd.qp(qp_type, &b.cq).srq(srq).create().unwrap());
    connect_qps((a, &requester), (b, &responder), |connection| connection);
    (requester, responder)
}

#[test]
fn qps_take_receives_in_order_and_one_that_fails_leaves_the_rest() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        // The receives name memory of the SRQ's PD, not of the QPs'.
        let pd = b.adapter.alloc_pd().unwrap();
        let (srq, target) = (pd.create_srq(8, 2).unwrap(), pd.register(5000, ALL_ACCESS).unwrap());
        let pairs = [RC, UC, RC].map(|qp_type| pair_on(qp_type, &a, &b, &srq));
        assert_eq!(refusal(pairs[0].1.post_recv(0, &[])), Status::InvalidParameter);
        for slot in 0..5 {
            let start = slot * 1000;
            let segments = [target.segment(start..=start), target.segment(start + 1..start + 1000)];
            srq.post_recv(slot as u64, &segments).unwrap();
        }
        let data = pattern(1, 5000);
        a.memory.write(0, &data);
        let send = |pair: usize, slot: usize| {
            pairs[pair]
                .0
                .post(Work::send(9, a.memory.segment(slot * 1000..(slot + 1) * 1000)))
                .unwrap();
            a.success(9);
            assert_eq!(b.success(slot as u64).length, 1000);
        };
        send(2, 0);
        send(1, 1);
        send(0, 2);

        pairs[0].1.modify(&QpModify::Error).unwrap();
        expect_event(&pairs[0].1, EventCode::SrqQpLastWqeReached);
        send(1, 3);
        send(2, 4);
        b.assert_nothing_from(&a);
        assert_eq!(target.to_vec(..), data);
    });
}

#[test]
fn the_limit_raises_one_event_when_fewer_receives_remain() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let srq = b.pd.create_srq(8, 1).unwrap();
        let (requester, _responder) = pair_on(RC, &a, &b, &srq);
        for id in 0..4 {
            srq.post_recv(id, &[]).unwrap();
        }
        srq.modify(&SrqModify { srq_limit: Some(3), max_wr: None }).unwrap();
        assert_eq!(srq.query().unwrap().srq_limit, 3);
        for (id, event, limit) in
            [(0, None, 3), (1, Some(EventCode::SrqLimitReached), 0), (2, None, 0)]
        {
            requester.post(Work::send(id, &[])).unwrap();
            b.success(id);
            let raised = srq.next_event(if event.is_some() { PATIENCE } else { GLANCE });
            assert_eq!(
                (raised.map(|event| event.code), srq.query().unwrap().srq_limit),
                (event, limit)
            );
        }
    });
}

#[test]
fn an_srq_keeps_to_its_size_and_grows_without_loss() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        assert_eq!(refusal(b.pd.create_srq(u32::MAX, 1)), Status::InvalidMaxWrs);
        assert_eq!(refusal(b.pd.create_srq(1, u32::MAX)), Status::InvalidMaxSge);
        let srq = b.pd.create_srq(3, 2).unwrap();
        for id in 0..3 {
            srq.post_recv(id, &[]).unwrap();
        }
        assert_eq!(refusal(srq.post_recv(3, &[])), Status::InsufficientResources);
        let modify = |max_wr, srq_limit| srq.modify(&SrqModify { max_wr, srq_limit });
        assert_eq!(refusal(modify(Some(2), None)), Status::InvalidSrqSize);
        assert_eq!(refusal(modify(None, Some(4))), Status::InvalidSetting);
        assert_eq!(refusal(modify(Some(u32::MAX), None)), Status::InvalidMaxWrs);

        assert!(b.adapter.query().unwrap().ca.features.contains(CaFeatures::MODIFY_SRQ_DEPTH));
        modify(Some(4), Some(2)).unwrap();
        assert_eq!(srq.query().unwrap(), SrqAttr { max_wr: 4, max_sge: 2, srq_limit: 2 });
        srq.post_recv(3, &[]).unwrap();
        let (requester, _responder) = pair_on(RC, &a, &b, &srq);
        for id in 0..4 {
            requester.post(Work::send(id, &[])).unwrap();
            b.success(id);
        }
        assert_eq!(srq.next_event(PATIENCE).unwrap().code, EventCode::SrqLimitReached);
    });
}
