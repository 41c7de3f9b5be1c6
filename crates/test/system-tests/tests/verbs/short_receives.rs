//! UC and UD messages that are longer than their receive. Any sender can make one, so none may end the QP.
//!
//! The expected results are those of Soft-RoCE's responder, and of google/rdma-unit-test.

use ibal::CompletionStatus::{LocalLenErr, Success};
use ibal::{QpState, QpType, QueuePair, SharedReceiveQueue, Work};
use system_tests::{Node, QKEY, on_each_adapter, pattern};

use crate::connection::*;
use crate::unreliable_datagram::GRH_SIZE;

const ROOM: usize = 940;

/// Sends 1,000 bytes and then 10 to a new QP on `b`, after `post` has given it two receives.
fn send_long_then_short(
    (a, b): (&Node, &Node),
    qp_type: QpType,
    srq: Option<&SharedReceiveQueue>,
    post: impl Fn(&QueuePair, u64),
) -> QueuePair {
    let builder = b.pd.qp(qp_type, &b.cq);
    let receiver = if let Some(srq) = srq { builder.srq(srq) } else { builder }.create().unwrap();
    let (sender, av) = (if qp_type == UD { a.datagram_qp() } else { a.qp(UC) }, a.route_to(b));
    if qp_type == UD {
        receiver.activate(b.port.attr.number, QKEY).unwrap();
    } else {
        connect_qps((a, &sender), (b, &receiver), |connection| connection);
    }
    (1..=2).for_each(|wr_id| post(&receiver, wr_id));
    a.memory.write(0, &pattern(1, 1010));
    for range in [0..1000, 1000..1010] {
        let work = Work::send(0, a.memory.segment(range));
        let work = if qp_type == UD { work.to(&av, receiver.number(), QKEY) } else { work };
        assert_eq!(run(a, &sender, work), Success);
    }
    receiver
}

#[track_caller]
fn assert_short_message_arrives(b: &Node, receiver: &QueuePair, wr_id: u64, qp_type: QpType) {
    let start = if qp_type == UD { GRH_SIZE } else { 0 };
    assert_eq!(b.success(wr_id).length as usize, start + 10);
    assert_eq!(b.memory.to_vec(start..start + 10), pattern(1, 1010)[1000..]);
    assert_eq!((state(receiver), b.memory.to_vec(ROOM..ROOM + 100)), (QpState::Rts, vec![0; 100]));
}

#[test]
fn the_message_is_dropped_and_the_next_gets_its_receive() {
    on_each_adapter(|bed| {
        for qp_type in [UC, UD] {
            let (a, b) = bed.nodes();
            let receiver = send_long_then_short((&a, &b), qp_type, None, |qp, wr_id| {
                qp.post_recv(wr_id, b.memory.segment(..ROOM)).unwrap();
            });
            assert_short_message_arrives(&b, &receiver, 1, qp_type);
        }
    });
}

#[test]
fn a_receive_from_an_srq_fails_and_the_qp_goes_on() {
    on_each_adapter(|bed| {
        for qp_type in [UC, UD] {
            let (a, b) = bed.nodes();
            let srq = b.pd.create_srq(2, 1).unwrap();
            let receiver = send_long_then_short((&a, &b), qp_type, Some(&srq), |_, wr_id| {
                srq.post_recv(wr_id, b.memory.segment(..ROOM)).unwrap();
            });
            b.expect(1, LocalLenErr);
            assert_short_message_arrives(&b, &receiver, 2, qp_type);
        }
    });
}
