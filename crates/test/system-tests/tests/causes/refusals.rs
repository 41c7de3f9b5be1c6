//! A refused verb names the field or the limit, and its bound.

use std::thread;

use ibal::{
    Access, AvAttr, Connection, Error, Payload, PortNumber, QpModify, SrqModify, ToRts, Work,
};
use system_tests::{Bed, Node, connect};

use crate::RC;

#[track_caller]
fn error_of<T>(result: ibal::Result<T>) -> Error {
    result.err().expect("the call succeeded")
}

/// The driver has refused it, so the trace has the same text.
#[track_caller]
fn assert_refused<T>(bed: &Bed, result: ibal::Result<T>, verb: &str, reason: &str) {
    assert_eq!(error_of(result).to_string(), format!("{verb} failed with {reason}"));
    assert_eq!(bed.await_line(&format!("!ERROR!: a verb is refused with {reason}")), 1);
}

fn connect_with(node: &Node, adjust: impl Fn(Connection) -> Connection) -> ibal::Result<()> {
    let qp = node.qp(RC);
    qp.connect(&adjust(Connection::new(qp.endpoint(&node.port), qp.endpoint(&node.port))))
}

#[test]
fn a_setting_of_a_connection() {
    let bed = Bed::boot();
    let node = Node::first(bed.instance());
    let refused = |result, reason| assert_refused(&bed, result, "MODIFY_QP", reason);
    refused(
        connect_with(&node, |it| Connection { reads: 17, ..it }),
        "IB_INVALID_SETTING: resp_res is 17, and can be at most 16",
    );
    refused(
        connect_with(&node, |it| Connection { retries: 8, ..it }),
        "IB_INVALID_SETTING: retry_cnt is 8, and can be at most 7",
    );
    refused(
        connect_with(&node, |it| Connection { pkey_index: 3, ..it }),
        "IB_INVALID_PKEY: entry 3 of the port's P_Key table is empty",
    );
    refused(
        node.qp(RC).modify(&QpModify::Rts(ToRts::default())),
        "IB_INVALID_QP_STATE: a QP cannot move from RESET to RTS",
    );
}

#[test]
fn a_size_or_a_route_also_on_a_real_adapter() {
    for bed in [Bed::boot, Bed::filter] {
        let bed = bed();
        let node = Node::first(bed.instance());
        let (qp, port) = (node.pd.qp(RC, &node.cq), PortNumber::new(3).unwrap());
        assert_refused(
            &bed,
            qp.depth(1, 20_000).create(),
            "CREATE_QP",
            "IB_INVALID_MAX_WRS: rq_depth is 20000, and can be at most 16384",
        );
        assert_refused(
            &bed,
            qp.segments(33, 1).create(),
            "CREATE_QP",
            "IB_INVALID_MAX_SGE: sq_sge is 33, and can be at most 32",
        );
        assert_refused(
            &bed,
            node.adapter.create_cq(0),
            "CREATE_CQ",
            "IB_INVALID_CQ_SIZE: the CQ's size is 0, and must be at least 1",
        );
        assert_refused(
            &bed,
            node.pd.create_av(&AvAttr::new(port, 1)),
            "CREATE_AV",
            "IB_INVALID_PORT: port is 3, and can be at most 2",
        );
    }
}

#[test]
fn rights_and_the_limit_of_an_srq() {
    let bed = Bed::boot();
    let node = Node::first(bed.instance());
    let reason = "IB_INVALID_PERMISSION: RDMA_WRITE and ATOMIC need LOCAL_WRITE too";
    assert_refused(&bed, node.pd.register(8, Access::RDMA_WRITE), "REG_MR", reason);
    let arm =
        node.pd.create_srq(4, 1).unwrap().modify(&SrqModify { srq_limit: Some(5), max_wr: None });
    assert_refused(
        &bed,
        arm,
        "MODIFY_SRQ",
        "IB_INVALID_SETTING: srq_limit is 5, and can be at most 4",
    );
}

#[test]
fn a_quota() {
    let bed = Bed::with(|config| config.dword("MaxLockedMegabytes", 1));
    let error =
        error_of(Node::first(bed.instance()).pd.register(2 << 20, Access::empty())).to_string();
    let end = "more bytes would exceed the process's quota of 1048576 bytes, which MaxLockedMegabytes sets";
    assert!(error.ends_with(end), "{error}");
    bed.await_line(end);
}

#[test]
fn a_work_request() {
    let bed = Bed::boot();
    let (a, b) = bed.nodes();
    let (near, _far) = connect(&a, &b);
    let text = |result| error_of(result).to_string();
    assert_eq!(
        text(near.post(Work::send(1, Payload::Inline(&[0; 65])))),
        "a work request was refused with IB_INVALID_PARAMETER: the number of inline bytes is 65, and can be at most 64"
    );
    assert_eq!(
        text(a.qp(RC).post_recv(1, &[])),
        "a work request was refused with IB_INVALID_QP_STATE: the QP is in RESET, where this queue takes no request"
    );
    assert_eq!(
        text(near.post_all(&[Work::write(1, &[], b.memory.remote(0)).unsignaled(); 129])),
        "work request 128 of the list was refused with IB_INSUFFICIENT_RESOURCES: all 128 slots of the send queue are \
         taken; a slot is free once its completion, or a later one, has been polled"
    );
}

#[test]
fn each_thread_gets_the_cause_of_its_own_call() {
    let bed = Bed::boot();
    let node = &Node::first(bed.instance());
    thread::scope(|scope| {
        for depth in 20_000..20_004 {
            scope.spawn(move || {
                for _ in 0..200 {
                    let error =
                        error_of(node.pd.qp(RC, &node.cq).depth(depth, 1).create()).to_string();
                    assert!(error.contains(&format!("sq_depth is {depth},")), "{error}");
                }
            });
        }
    });
}
