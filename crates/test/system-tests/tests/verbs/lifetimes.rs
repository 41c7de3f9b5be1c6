//! Destruction in any order, with work outstanding.

use std::any::Any;

use ibal::diagnostics::ObjectType;
use ibal::{Access, Buffer, CompletionStatus, Payload, QpModify, QpType, Status, ToRts, Work};
use system_tests::{
    ALL_ACCESS, Node, QKEY, connect, connect_with, on_each_adapter, pattern, refusal,
};

#[test]
fn objects_can_be_dropped_in_any_order_with_work_outstanding() {
    on_each_adapter(|bed| {
        let peer = Node::last(bed.instance());
        for seed in 0..40 {
            let node = Node::first(bed.instance());
            let srq = node.pd.create_srq(4, 1).unwrap();
            let (near, far) = (
                node.pd.qp(QpType::ReliableConnected, &node.cq).srq(&srq).create().unwrap(),
                peer.qp(QpType::ReliableConnected),
            );
            connect_with((&node, &near), (&peer, &far), |connection| connection);
            let (window, route) = (node.pd.create_mw().unwrap(), node.route_to(&peer));
            srq.post_recv(1, node.memory.segment(..)).unwrap();
            near.bind(2, &window, &node.memory, .., Access::RDMA_READ).unwrap();
            near.post_all(&[
                Work::read(3, node.memory.segment(..), peer.memory.remote(0)),
                Work::send(4, node.memory.segment(..)),
            ])
            .unwrap();

            let Node { instance, adapter, pd, cq, memory, .. } = node;
            let objects: [Box<dyn Any>; 9] = [
                Box::new(instance),
                Box::new(adapter),
                Box::new(pd),
                Box::new(cq),
                Box::new(memory),
                Box::new(srq),
                Box::new(near),
                Box::new(window),
                Box::new(route),
            ];
            let mut shuffled: Vec<_> = pattern(seed, 9).into_iter().zip(objects).collect();
            shuffled.sort_by_key(|(key, _)| *key);
        }
        assert_eq!(
            [ObjectType::Ca, ObjectType::Pd, ObjectType::Mr, ObjectType::Qp]
                .map(|kind| bed.count(kind)),
            [1, 1, 1, 0]
        );
    });
}

#[test]
fn a_queue_pair_keeps_working_after_all_that_it_came_from_is_dropped() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (near, far) = connect(&a, &b);
        drop(a);
        far.post_recv(1, b.memory.segment(..)).unwrap();
        near.post(Work::send(2, Payload::Inline(b"alive"))).unwrap();
        assert_eq!(b.success(1).length, 5);
    });
}

#[test]
fn an_explicit_destroy_takes_its_dependants_and_their_handles_fail() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (near, _far) = connect(&a, &b);
        near.post(Work::send(1, a.memory.segment(..))).unwrap();
        a.cq.destroy().unwrap();
        assert_eq!(refusal(near.query()), Status::InvalidQpHandle);
        a.memory.query().unwrap();
        a.adapter.close().unwrap();
        assert_eq!(refusal(a.memory.query()), Status::InvalidMrHandle);
        a.pd.destroy().unwrap();
    });
}

#[test]
fn objects_of_two_instances_are_not_confused() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        assert!(matches!(
            a.pd.qp(QpType::ReliableConnected, &b.cq).create(),
            Err(ibal::Error::InvalidArgument(_))
        ));
    });
}

#[test]
fn a_posted_datagram_keeps_its_route() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (near, far) = (a.datagram_qp(), b.datagram_qp());
        far.post_recv(1, b.memory.segment(..)).unwrap();
        near.modify(&QpModify::Sqd { event: false }).unwrap();
        near.post(Work::send(2, &[]).to(&a.route_to(&b), far.number(), QKEY)).unwrap();
        let _in_its_place = a.route_to(&a);
        near.modify(&QpModify::Rts(ToRts::default())).unwrap();
        assert_eq!((a.success(2).wr_id, b.success(1).wr_id), (2, 1));
    });
}

#[test]
fn memory_is_not_touched_once_its_region_is_gone() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (source, target) =
            (a.pd.register(1 << 20, Access::empty()).unwrap(), Buffer::new(1 << 20).unwrap());
        source.write(0, &vec![1; 1 << 20]);
        for _ in 0..5 {
            let (near, _far) = connect(&a, &b);
            let region = b.pd.register_buffer(&target, ALL_ACCESS).unwrap();
            near.post_all(&[Work::write(1, source.segment(..), region.remote(0)); 32]).unwrap();
            drop(region);
            target.write(0, &[0; 8]);
            let statuses = [(); 32].map(|()| a.completion().status);
            assert!(
                statuses.iter().filter(|&&status| status == CompletionStatus::RemAccessErr).count()
                    <= 1
            );
            assert_eq!(target.to_vec(..8), [0; 8]);
        }

        let (near, far) = connect(&a, &b);
        let region = b.pd.register_buffer(&target, ALL_ACCESS).unwrap();
        far.post_recv(2, region.segment(..)).unwrap();
        drop(region);
        near.post(Work::send(3, source.segment(..8))).unwrap();
        b.expect(2, CompletionStatus::LocalProtectionErr);
        assert_eq!(target.to_vec(..8), [0; 8]);
    });
}

#[test]
fn a_process_can_exit_while_its_peer_writes_to_it() {
    on_each_adapter(|bed| {
        let process = bed.process();
        let (a, b) =
            (Node::first(bed.instance()), Node::last(ibal::Instance::open_in(&process).unwrap()));
        let (near, far) = (a.qp(QpType::ReliableConnected), b.qp(QpType::ReliableConnected));
        connect_with((&a, &near), (&b, &far), |connection| ibal::Connection {
            ack_timeout: 10,
            ..connection
        });
        let write = |id| Work::write(id, a.memory.segment(..), b.memory.remote(0));
        near.post_all(&(0..100).map(write).collect::<Vec<_>>()).unwrap();
        process.exit();
        near.post(write(100)).unwrap();
        assert!((0..100).all(|id| a.completion().wr_id == id));
        assert_ne!(a.completion().status, CompletionStatus::Success);
    });
}
