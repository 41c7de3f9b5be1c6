//! Connected transfers that fail: the status, the error state, and the flush of what remains.

use ibal::CompletionStatus::{self, *};
use ibal::{
    Access, Connection, EventCode, QpState, QpType, QueuePair, RemoteAddress, Segment, Work,
};
use system_tests::{
    ALL_ACCESS, MEMORY_SIZE, Node, PATIENCE, connect, connect_with, on_each_adapter,
};

type Operation = fn(Segment, RemoteAddress) -> Work<'static>;

/// Posts `work` with id 1 before other requests. It must fail with `status`, and take them with it.
#[track_caller]
fn assert_fails(node: &Node, qp: &QueuePair, work: Work<'_>, status: CompletionStatus) {
    qp.post_recv(4, &[]).unwrap();
    qp.post_all(&[work.unsignaled(), Work::send(2, &[]), Work::send(3, &[]).unsignaled()]).unwrap();
    let mut outcomes =
        [(); 4].map(|()| node.completion()).map(|completion| (completion.wr_id, completion.status));
    // Only each queue's own completions are ordered.
    outcomes.sort_by_key(|&(id, _)| id == 4);
    assert_eq!(outcomes, [(1, status), (2, WrFlushedErr), (3, WrFlushedErr), (4, WrFlushedErr)]);
    assert_eq!(qp.query().unwrap().state, QpState::Error);
    assert_eq!(node.cq.poll().unwrap(), None);
}

#[test]
fn a_local_segment_is_checked_for_key_bounds_domain_and_rights() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let good = a.memory.segment(..8);
        let elsewhere = a.adapter.alloc_pd().unwrap().register(8, ALL_ACCESS).unwrap();
        let stale = a.pd.register_buffer(&a.memory, ALL_ACCESS).unwrap().segment(..8);
        let _successor = a.pd.register_buffer(&a.memory, ALL_ACCESS).unwrap();
        let read_only = a.pd.register(8, Access::empty()).unwrap();
        let bad = [
            Segment { lkey: !good.lkey, ..good },
            Segment { address: good.address - 1, ..good },
            Segment { address: good.address + MEMORY_SIZE as u64 - 7, ..good },
            Segment { address: u64::MAX - 3, ..good },
            elsewhere.segment(..),
            stale,
        ];
        a.memory.write(0, &[1; 8]);
        let writes = bad.map(|from| Work::write(1, from, b.memory.remote(0)));
        let into_read_only = [
            Work::read(1, read_only.segment(..), b.memory.remote(0)),
            Work::fetch_add(1, read_only.segment(..), b.memory.remote(8), 0),
        ];
        for work in writes.into_iter().chain(into_read_only) {
            let (near, _far) = connect(&a, &b);
            assert_fails(&a, &near, work, LocalProtectionErr);
        }
        assert_eq!(b.memory.to_vec(..8), [0; 8]);
    });
}

#[test]
fn a_remote_address_is_checked_for_key_bounds_domain_and_rights() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (local, good) = (a.memory.segment(..8), b.memory.remote(0));
        let elsewhere =
            b.adapter.alloc_pd().unwrap().register_buffer(&b.memory, ALL_ACCESS).unwrap();
        let stale = b.pd.register_buffer(&b.memory, ALL_ACCESS).unwrap().remote(0);
        let operations: [(Operation, _); 3] = [
            (|local, remote| Work::write(1, local, remote), Access::RDMA_WRITE),
            (|local, remote| Work::read(1, local, remote), Access::RDMA_READ),
            (|local, remote| Work::fetch_add(1, local, remote, 1), Access::ATOMIC),
        ];
        a.memory.write(0, &[1; 8]);
        for (operation, right) in operations {
            let forbidden = b.pd.register_buffer(&b.memory, ALL_ACCESS - right).unwrap();
            for remote in [
                RemoteAddress { rkey: !good.rkey, ..good },
                RemoteAddress { address: good.address - 8, ..good },
                b.memory.remote(MEMORY_SIZE),
                RemoteAddress { address: u64::MAX - 7, ..good },
                elsewhere.remote(0),
                forbidden.remote(0),
                stale,
            ] {
                let (near, far) = connect(&a, &b);
                assert_fails(&a, &near, operation(local, remote), RemAccessErr);
                assert_eq!(far.next_event(PATIENCE).unwrap().code, EventCode::WqAccessError);
                Node::await_state(&far, QpState::Error);
            }

            let (near, far) = (a.qp(QpType::ReliableConnected), b.qp(QpType::ReliableConnected));
            connect_with((&a, &near), (&b, &far), |connection| Connection {
                access: ALL_ACCESS - right,
                ..connection
            });
            near.post(operation(local, good)).unwrap();
            assert!(matches!(a.completion().status, RemAccessErr | RemInvalidReqErr));
        }
        assert_eq!((a.memory.to_vec(..8), b.memory.to_vec(..8)), (vec![1; 8], vec![0; 8]));
    });
}

#[test]
fn a_write_that_would_overrun_its_region_stays_inside_it() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (near, far) = connect(&a, &b);
        let window = b.pd.create_mw().unwrap();
        let remote = far.bind(7, &window, &b.memory, ..9000, Access::RDMA_WRITE).unwrap();
        b.success(7);
        a.memory.write(0, &[1; 9001]);
        assert_fails(&a, &near, Work::write(1, a.memory.segment(..9001), remote), RemAccessErr);
        assert_eq!(b.memory.to_vec(9000..9001), [0]);
    });
}

#[test]
fn an_unaligned_atomic_is_an_invalid_request() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (near, _far) = connect(&a, &b);
        assert_fails(
            &a,
            &near,
            Work::fetch_add(1, a.memory.segment(..8), b.memory.remote(4), 1),
            RemInvalidReqErr,
        );
    });
}

#[test]
fn a_bad_receive_fails_on_both_sides() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let read_only = b.pd.register(5000, Access::empty()).unwrap();
        a.memory.write(0, &[1; 5000]);
        for (into, here, there) in [
            (b.memory.segment(..4999), LocalLenErr, RemInvalidReqErr),
            (read_only.segment(..), LocalProtectionErr, RemOpErr),
        ] {
            let (near, far) = connect(&a, &b);
            far.post_recv(5, into).unwrap();
            far.post_recv(6, b.memory.segment(..)).unwrap();
            assert_fails(&a, &near, Work::send(1, a.memory.segment(..5000)), there);
            b.expect(5, here);
            b.expect(6, WrFlushedErr);
        }
        assert_eq!((b.memory.to_vec(4999..5000), read_only.to_vec(..1)), (vec![0], vec![0]));
    });
}

#[test]
fn a_send_waits_for_a_receive_as_long_as_it_was_told_to() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (near, far) = connect(&a, &b);
        near.post(Work::send(1, &[])).unwrap();
        a.assert_quiet();
        far.post_recv(2, &[]).unwrap();
        assert_eq!((a.success(1).wr_id, b.success(2).length), (1, 0));

        for rnr_retries in [0, 3] {
            let (near, far) = (a.qp(QpType::ReliableConnected), b.qp(QpType::ReliableConnected));
            connect_with((&a, &near), (&b, &far), |connection| Connection {
                rnr_retries,
                rnr_timeout: 1,
                ..connection
            });
            assert_fails(&a, &near, Work::send(1, &[]), RnrRetryErr);
            assert_eq!(far.query().unwrap().state, QpState::Rts);
        }
    });
}

#[test]
fn a_peer_that_does_not_answer_exhausts_the_retries() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let impatient = |connection| Connection { ack_timeout: 8, retries: 2, ..connection };
        let (near, far) = (a.qp(QpType::ReliableConnected), b.qp(QpType::ReliableConnected));
        connect_with((&a, &near), (&b, &far), impatient);
        drop(far);
        assert_fails(&a, &near, Work::send(1, &[]), TimeoutRetryErr);

        // No port has this LID.
        let (near, far) = (a.qp(QpType::ReliableConnected), b.qp(QpType::ReliableConnected));
        let unroutable = ibal::Endpoint { lid: 0x7777, ..far.endpoint(&b.port) };
        near.connect(&impatient(Connection::new(near.endpoint(&a.port), unroutable))).unwrap();
        assert_fails(&a, &near, Work::send(1, &[]), TimeoutRetryErr);
    });
}

#[test]
fn an_unreliable_connection_drops_what_it_cannot_place_and_goes_on() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (near, far) = (a.qp(QpType::UnreliableConnected), b.qp(QpType::UnreliableConnected));
        connect_with((&a, &near), (&b, &far), |connection| connection);
        assert!(near.post(Work::read(1, a.memory.segment(..8), b.memory.remote(0))).is_err());
        near.post(Work::send(2, a.memory.segment(..9000))).unwrap();
        near.post(Work::write(3, a.memory.segment(..8), RemoteAddress { address: 8, rkey: 0 }))
            .unwrap();
        assert_eq!((a.success(2).wr_id, a.success(3).wr_id), (2, 3));
        b.assert_quiet();
        far.post_recv(4, b.memory.segment(..)).unwrap();
        near.post(Work::send(5, a.memory.segment(..77))).unwrap();
        assert_eq!(b.success(4).length, 77);
    });
}
