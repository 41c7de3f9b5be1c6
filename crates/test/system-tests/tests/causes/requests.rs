//! Requests that one of the two QPs finds fault with.

use ibal::CompletionStatus::*;
use ibal::{Access, Connection, Endpoint, EventCode, Mtu, QpType, RemoteAddress, Segment, Work};
use system_tests::{ALL_ACCESS, PATIENCE, QKEY, connect_with};

use crate::{RC, Scene};

#[track_caller]
fn assert_write_is_refused(it: &Scene, remote: RemoteAddress, cause: &str) {
    it.assert_fails(
        "write",
        Work::write(7, it.a.memory.segment(..100), remote),
        RemAccessErr,
        cause,
    );
    it.assert_refused(cause);
}

#[test]
fn a_wrong_rkey() {
    let it = Scene::new();
    assert_write_is_refused(
        &it,
        RemoteAddress { rkey: 0x50504, ..it.b.memory.remote(0) },
        "rkey 0x50504 names no region",
    );
}

#[test]
fn a_range_that_ends_too_late_or_begins_too_early() {
    let it = Scene::new();
    let region = it.b.pd.register(64, ALL_ACCESS).unwrap();
    let cause =
        format!("the request ends 44 bytes after the 64 bytes of key {:#x}", region.keys().rkey);
    assert_write_is_refused(&it, region.remote(8), &cause);

    let it = Scene::new();
    let RemoteAddress { address, rkey } = it.b.memory.remote(0);
    let cause = format!("the request begins 3 bytes before the range of key {rkey:#x}");
    assert_write_is_refused(&it, RemoteAddress { address: address - 3, rkey }, &cause);
}

#[test]
fn a_missing_right() {
    let it = Scene::new();
    let remote = it.b.pd.register(100, Access::LOCAL_WRITE | Access::RDMA_READ).unwrap();
    let cause = format!("rkey {:#x} does not grant RDMA_WRITE", remote.keys().rkey);
    assert_write_is_refused(&it, remote.remote(0), &cause);

    let it =
        Scene::with(|near| near, |far| Some(Connection { access: Access::LOCAL_WRITE, ..far }));
    let read = Work::read(7, it.a.memory.segment(..8), it.b.memory.remote(0));
    it.assert_fails("read", read, RemInvalidReqErr, "the responding QP does not allow RDMA_READ");
}

#[test]
fn a_region_of_another_protection_domain() {
    let it = Scene::new();
    let foreign = it.b.adapter.alloc_pd().unwrap().register(100, ALL_ACCESS).unwrap();
    let cause = format!("rkey {:#x} belongs to another protection domain", foreign.keys().rkey);
    assert_write_is_refused(&it, foreign.remote(0), &cause);
}

#[test]
fn a_region_that_has_been_dropped_and_the_other_key() {
    let it = Scene::new();
    let gone = it.b.pd.register(100, ALL_ACCESS).unwrap().remote(0);
    assert_write_is_refused(
        &it,
        gone,
        &format!("rkey {:#x} names a region that has been deregistered", gone.rkey),
    );

    let it = Scene::new();
    let lkey = it.a.memory.keys().rkey;
    let send = Work::send(7, Segment { lkey, ..it.a.memory.segment(..8) });
    it.assert_fails(
        "send",
        send,
        LocalProtectionErr,
        &format!("lkey {lkey:#x} is its region's rkey"),
    );
}

#[test]
fn a_receive_that_is_too_short() {
    let it = Scene::new();
    it.far.post_recv(9, it.b.memory.segment(..64)).unwrap();
    let cause = "the message needs at least 100 bytes, and its receive has 64";
    it.assert_fails("send", Work::send(7, it.a.memory.segment(..100)), RemInvalidReqErr, cause);
    assert_eq!(it.b.expect(9, LocalLenErr).cause.unwrap().to_string(), cause);
    it.bed.await_line(&format!(
        "QP {}: receive 9 failed with {LocalLenErr}: {cause}",
        it.far.number()
    ));
}

#[test]
fn unequal_mtus() {
    let it = Scene::with(
        |near| near,
        |far| Some(Connection { local: Endpoint { mtu: Mtu::Bytes1024, ..far.local }, ..far }),
    );
    let write = Work::write(7, it.a.memory.segment(..8192), it.b.memory.remote(0));
    let cause = "a packet has 4096 bytes, and the responding QP's path MTU is 1024";
    it.assert_fails("write", write, RemInvalidReqErr, cause);
    it.assert_refused(cause);
}

#[test]
fn a_cq_that_overflows() {
    let it = Scene::new();
    let cq = it.a.adapter.create_cq(2).unwrap();
    let (near, far) = (it.a.pd.qp(RC, &cq).create().unwrap(), it.b.qp(RC));
    connect_with((&it.a, &near), (&it.b, &far), |connection| connection);
    near.post_all(&[Work::write(7, &[], it.b.memory.remote(0)); 3]).unwrap();
    assert_eq!(near.next_event(PATIENCE).unwrap().code, EventCode::QpFatal);
    let cause = "the CQ of 2 entries has overflowed";
    assert_eq!(near.cause().unwrap().unwrap().to_string(), cause);
    it.bed.await_line(&format!("QP {} has a fatal error: {cause}", near.number()));
}

#[test]
fn a_datagram_that_is_dropped() {
    let it = Scene::new();
    let (sender, receiver, route) = (it.a.datagram_qp(), it.b.datagram_qp(), it.a.route_to(&it.b));
    let send = |qp, qkey| {
        sender.post(Work::send(7, it.a.memory.segment(..100)).to(&route, qp, qkey)).unwrap();
        it.a.success(7);
    };
    let assert_dropped = |qkey, cause: &str| {
        send(receiver.number(), qkey);
        assert_eq!(receiver.cause().unwrap().unwrap().to_string(), cause);
        it.bed.await_line(&format!(
            "QP {} drops a message from LID {}: {cause}",
            receiver.number(),
            it.a.port.attr.lid
        ));
    };
    assert_dropped(QKEY, "no receive is posted");
    receiver.post_recv(9, it.b.memory.segment(..100)).unwrap();
    assert_dropped(5, "Q_Key 0x5 is not the receiving QP's");
    assert_dropped(QKEY, "the message needs at least 140 bytes, and its receive has 100");
    send(999, QKEY);
    it.bed.await_line(&format!(
        "QP {} has sent a message to nobody: no QP has the number 999",
        sender.number()
    ));
}

#[test]
fn a_completion_names_its_qp_also_from_an_srq() {
    let it = Scene::new();
    let srq = it.b.pd.create_srq(4, 1).unwrap();
    for qp_type in [RC, QpType::UnreliableConnected] {
        let (near, far) =
            (it.a.qp(qp_type), it.b.pd.qp(qp_type, &it.b.cq).srq(&srq).create().unwrap());
        connect_with((&it.a, &near), (&it.b, &far), |connection| connection);
        srq.post_recv(9, &[]).unwrap();
        near.post(Work::send(7, &[])).unwrap();
        assert_eq!(
            (it.a.success(7).qp, it.b.success(9).qp),
            (Some(near.number()), Some(far.number()))
        );
    }
}

#[test]
fn a_requester_learns_neither_a_receive_s_key_nor_a_distant_address() {
    let it = Scene::new();
    let lkey = it.b.memory.keys().lkey;
    it.far.post_recv(1, Segment { address: 0, ..it.b.memory.segment(..8) }).unwrap();
    let send = Work::send(7, it.a.memory.segment(..8));
    it.assert_fails("send", send, RemOpErr, "the peer could not complete the request");
    assert!(it.b.completion().cause.unwrap().to_string().ends_with(&format!("key {lkey:#x}")));

    let it = Scene::new();
    let RemoteAddress { address, rkey } = it.b.memory.remote(0);
    let write = Work::write(7, it.a.memory.segment(..8), RemoteAddress { address: 0, rkey });
    let cause = format!("the peer refuses 8 bytes at 0x0 under rkey {rkey:#x}");
    it.assert_fails("write", write, RemAccessErr, &cause);
    it.assert_refused(&format!(
        "the request begins {address} bytes before the range of key {rkey:#x}"
    ));
}
