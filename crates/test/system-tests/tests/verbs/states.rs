//! The queue pair state machine.

use ibal::CompletionStatus::WrFlushedErr;
use ibal::QpState::{Error, Init, Reset, Rtr, Rts, Sqd, SqdDrained, SqdDraining};
use ibal::{
    Connection, EventCode, PortNumber, QpModify, QpOptions, QpState, QpType, QueuePair, Status,
    ToInit, ToRts, Work,
};
use system_tests::{Node, PATIENCE, connect, connect_with, on_each_adapter, refusal};

const STATES: [QpState; 6] = [Reset, Init, Rtr, Rts, Sqd, Error];

fn to_itself(node: &Node, qp: &QueuePair) -> Connection {
    Connection::new(qp.endpoint(&node.port), qp.endpoint(&node.port))
}

/// The move to each of [`STATES`].
fn moves(node: &Node, qp: &QueuePair) -> [QpModify; 6] {
    let [init, rtr, rts] = to_itself(node, qp).transitions();
    [QpModify::Reset, init, rtr, rts, QpModify::Sqd { event: false }, QpModify::Error]
}

fn state(qp: &QueuePair) -> QpState {
    match qp.query().unwrap().state {
        SqdDraining | SqdDrained => Sqd,
        other => other,
    }
}

#[test]
fn exactly_the_specified_transitions_are_allowed() {
    on_each_adapter(|bed| {
        let (node, _) = bed.nodes();
        for qp_type in
            [QpType::ReliableConnected, QpType::UnreliableConnected, QpType::UnreliableDatagram]
        {
            for (steps, from) in STATES.into_iter().enumerate() {
                for (target, to) in STATES.into_iter().enumerate() {
                    let qp = node.qp(qp_type);
                    let moves = moves(&node, &qp);
                    moves[..=steps].iter().for_each(|change| qp.modify(change).unwrap());
                    let before = qp.query().unwrap();
                    let result = qp.modify(&moves[target]);
                    match (from, to) {
                        // Releases of the specification differ on this one.
                        (Reset, Error) => {}
                        (_, Reset | Error)
                        | (Reset | Init, Init)
                        | (Init, Rtr)
                        | (Rtr | Rts | Sqd, Rts)
                        | (Rts | Sqd, Sqd) => {
                            assert_eq!(
                                (result.map_err(|error| error.to_string()), state(&qp)),
                                (Ok(()), to),
                                "{qp_type} from {from}"
                            );
                        }
                        _ => {
                            assert_eq!(
                                result.err().and_then(|error| error.status()),
                                Some(Status::InvalidQpState),
                                "{qp_type}: {from} to {to}"
                            );
                            assert_eq!(qp.query().unwrap(), before);
                        }
                    }
                }
            }
        }
    });
}

#[test]
fn a_bad_attribute_leaves_the_state_alone() {
    on_each_adapter(|bed| {
        let (node, _) = bed.nodes();
        let qp = node.qp(QpType::ReliableConnected);
        let [QpModify::Init(init), QpModify::Rtr(rtr), _] = to_itself(&node, &qp).transitions()
        else {
            unreachable!()
        };
        let no_port = PortNumber::new(3).unwrap();
        assert_eq!(
            refusal(qp.modify(&QpModify::Init(ToInit { port: no_port, ..init }))),
            Status::InvalidPort
        );
        assert_eq!(
            refusal(qp.modify(&QpModify::Init(ToInit { pkey_index: 0x7FFF, ..init }))),
            Status::InvalidPkey
        );
        assert_eq!(state(&qp), Reset);

        qp.modify(&QpModify::Init(init)).unwrap();
        let before = qp.query().unwrap();
        let route = rtr.primary_av.unwrap();
        for primary_av in [
            None,
            Some(ibal::AvAttr { port: no_port, ..route }),
            Some(ibal::AvAttr { path_mtu: 0, ..route }),
            Some(ibal::AvAttr { path_mtu: 6, ..route }),
        ] {
            assert!(
                qp.modify(&QpModify::Rtr(ibal::ToRtr { primary_av, ..rtr })).is_err(),
                "{primary_av:?}"
            );
            assert_eq!(qp.query().unwrap(), before);
        }
    });
}

#[test]
fn a_query_returns_what_the_transitions_set() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let qp = a.qp(QpType::ReliableConnected);
        let local = ibal::Endpoint { psn: 0x12_3456, ..qp.endpoint(&a.port) };
        let remote = ibal::Endpoint { psn: 0x65_4321, qp: 0xAB_CDEF, ..qp.endpoint(&b.port) };
        qp.connect(&Connection { reads: 2, ..Connection::new(local, remote) }).unwrap();
        let options = QpOptions { access: Some(ibal::Access::RDMA_READ), ..Default::default() };
        qp.modify(&QpModify::Rts(ToRts { options, ..Default::default() })).unwrap();
        let attr = qp.query().unwrap();
        assert_eq!(
            (attr.number, attr.dest_number, attr.sq_psn, attr.rq_psn),
            (qp.number(), 0xAB_CDEF, 0x12_3456, 0x65_4321)
        );
        assert_eq!(
            (attr.init_depth, attr.resp_res, attr.access, attr.primary_port),
            (2, 2, ibal::Access::RDMA_READ, Some(local.port))
        );
        assert_eq!(attr.primary_av.unwrap().dlid, b.port.attr.lid);
    });
}

#[test]
fn each_state_takes_only_the_requests_that_it_may() {
    on_each_adapter(|bed| {
        let (node, _) = bed.nodes();
        let qp = node.qp(QpType::ReliableConnected);
        let moves = moves(&node, &qp);
        assert_eq!(refusal(qp.post_recv(1, &[])), Status::InvalidQpState);
        for change in &moves[..3] {
            qp.modify(change).unwrap();
            assert_eq!(refusal(qp.post(Work::send(1, &[]))), Status::InvalidQpState);
        }
        qp.post_recv(2, &[]).unwrap();
        qp.modify(&QpModify::Error).unwrap();
        node.expect(2, WrFlushedErr);
        qp.post_recv(3, &[]).unwrap();
        node.expect(3, WrFlushedErr);
        qp.post(Work::send(4, &[]).unsignaled()).unwrap();
        node.expect(4, WrFlushedErr);
        node.assert_quiet();
    });
}

#[test]
fn a_full_queue_refuses_the_rest_of_a_list() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (near, far) = (
            a.pd.qp(QpType::ReliableConnected, &a.cq).depth(5, 5).create().unwrap(),
            b.qp(QpType::ReliableConnected),
        );
        connect_with((&a, &near), (&b, &far), |connection| connection);
        let size = near.query().unwrap().create;
        let sends = near.post_all(&vec![Work::send(1, &[]); size.sq_depth as usize + 2]);
        let receives = near.post_recv_all(&vec![
            ibal::Receive { wr_id: 2, into: (&[]).into() };
            size.rq_depth as usize + 2
        ]);
        for (result, depth) in [(sends, size.sq_depth), (receives, size.rq_depth)] {
            assert!(
                matches!(result, Err(ibal::Error::Post { posted, status: Status::InsufficientResources }) if posted == depth as usize),
                "{result:?}"
            );
        }
    });
}

#[test]
fn a_reset_forgets_all_work_and_allows_a_new_connection() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (near, far) = connect(&a, &b);
        near.post(Work::send(1, &[])).unwrap();
        near.post_recv(2, &[]).unwrap();
        near.modify(&QpModify::Reset).unwrap();
        far.modify(&QpModify::Reset).unwrap();
        a.assert_quiet();
        connect_with((&a, &near), (&b, &far), |connection| connection);
        near.post_recv(3, &[]).unwrap();
        far.post(Work::send(4, &[])).unwrap();
        assert_eq!((a.success(3).wr_id, b.success(4).wr_id), (3, 4));
    });
}

#[test]
fn a_drained_queue_holds_new_sends_until_it_resumes() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (near, _far) = connect(&a, &b);
        near.modify(&QpModify::Sqd { event: true }).unwrap();
        assert_eq!(near.next_event(PATIENCE).unwrap().code, EventCode::SqDrained);
        near.post(Work::write(1, a.memory.segment(..8), b.memory.remote(0))).unwrap();
        a.assert_quiet();
        near.modify(&QpModify::Rts(ToRts::default())).unwrap();
        a.success(1);
    });
}

#[test]
fn the_first_packet_in_rtr_announces_the_connection() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (near, far) = (a.qp(QpType::ReliableConnected), b.qp(QpType::ReliableConnected));
        let (here, there) = (near.endpoint(&a.port), far.endpoint(&b.port));
        near.connect(&Connection::new(here, there)).unwrap();
        Connection::new(there, here).transitions()[..2]
            .iter()
            .for_each(|change| far.modify(change).unwrap());
        near.post(Work::write(1, a.memory.segment(..8), b.memory.remote(0))).unwrap();
        a.success(1);
        assert_eq!(far.next_event(PATIENCE).unwrap().code, EventCode::QpComm);
    });
}
