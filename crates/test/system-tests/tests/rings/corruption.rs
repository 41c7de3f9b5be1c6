//! A corrupt ring fails its own queue, and nothing else.

use ibal::{
    Cause, CompletionStatus, Operation, PayloadSize, QpModify, QpState, RemoteAddress, SendFlags,
    SendRequest, Work,
};
use ibal_abi::request::{ModifyQp, ModifyQpIn};
use ring_abi::{Flags, Geometry, ReceiveHead, SendEntry, header};
use system_tests::posting::loop_back;
use system_tests::{Bed, connect, eventually};

use crate::raw::{CQ_SIZE, Ring, RingQp};

const SEND: Operation = Operation::Send { immediate: None };
const WRITE: Operation =
    Operation::RdmaWrite { remote: RemoteAddress { address: 0, rkey: 0 }, immediate: None };

fn entry(operation: Operation, payload: PayloadSize) -> [u64; SendEntry::WORDS] {
    let request = SendRequest { wr_id: 7, operation, flags: SendFlags::SIGNALED };
    SendEntry { request, payload, destination: None }.to_words()
}

fn empty(operation: Operation) -> [u64; SendEntry::WORDS] {
    entry(operation, PayloadSize::Segments(0))
}

/// `corrupt` must end the QP for `cause`, while another process's connection goes on.
#[track_caller]
fn assert_fails_alone(has_srq: bool, cause: Cause, corrupt: impl FnOnce(&RingQp)) {
    let bed = Bed::boot();
    let (a, b) = bed.nodes();
    let ((bystander, _far), qp) = (connect(&a, &b), RingQp::new(&bed, has_srq));
    corrupt(&qp);
    eventually("the QP has failed", || qp.outcome().0 == Some(QpState::Error));
    assert_eq!(qp.outcome().1, Some(cause));
    bed.await_line(&format!("has a fatal error: {cause}"));
    bystander.post(Work::write(1, a.memory.segment(..8), b.memory.remote(0))).unwrap();
    a.success(1);
}

#[test]
fn a_count_of_sends_that_is_too_high_or_goes_back() {
    assert_fails_alone(false, Cause::RingIndex { entries: 9, depth: 8 }, |qp| qp.claim_sends(9));
    assert_fails_alone(false, Cause::RingIndex { entries: u32::MAX, depth: 8 }, |qp| {
        qp.post(0, &empty(WRITE));
        qp.claim_sends(0);
    });
}

#[test]
fn a_send_that_the_library_would_have_refused() {
    let read = Operation::RdmaRead { remote: RemoteAddress { address: 0, rkey: 0 } };
    for words in [
        [0; SendEntry::WORDS],
        [u64::MAX; SendEntry::WORDS],
        entry(SEND, PayloadSize::Segments(4)),
        entry(SEND, PayloadSize::Inline(33)),
        entry(read, PayloadSize::Inline(8)),
    ] {
        assert_fails_alone(false, Cause::RingEntry { index: 1 }, |qp| {
            qp.post(0, &empty(WRITE));
            qp.post(1, &words);
            assert_eq!(
                (qp.completion(0).unwrap().status, qp.completion(1)),
                (CompletionStatus::Success, None)
            );
        });
    }
}

#[test]
fn a_receive_with_too_many_segments_or_a_count_that_is_too_high() {
    for (count, cause) in
        [(1, Cause::RingEntry { index: 0 }), (9, Cause::RingIndex { entries: 9, depth: 8 })]
    {
        let corrupt = |ring: &Ring, geometry: Geometry| {
            ring.write(geometry.entry(0).start, &ReceiveHead { wr_id: 1, segments: 4 }.to_words());
            ring.write(header::RECEIVES_POSTED, &[count]);
        };
        assert_fails_alone(false, cause, |qp| {
            corrupt(&qp.ring, qp.receives);
            qp.post(0, &empty(SEND));
        });
        assert_fails_alone(true, cause, |qp| {
            let geometry = Geometry::of_srq(8, 2);
            corrupt(&Ring::mapped(&qp.client, qp.objects.h_srq, geometry), geometry);
            qp.post(0, &empty(SEND));
        });
    }
}

#[test]
fn a_count_of_polls_beyond_the_completions() {
    assert_fails_alone(false, Cause::RingIndex { entries: u32::MAX, depth: CQ_SIZE }, |qp| {
        qp.cq_ring.write(header::COMPLETIONS_POLLED, &[u64::from(CQ_SIZE) + 1]);
        (0..=CQ_SIZE).for_each(|count| qp.post(count, &empty(WRITE)));
        assert!(qp.cq_ring.flags().has(Flags::OVERFLOWED));
    });
}

#[test]
fn a_reset_heals_the_ring_at_whatever_count_and_the_counts_wrap() {
    let bed = Bed::boot();
    let qp = RingQp::new(&bed, false);
    qp.claim_sends(u32::MAX - 1);
    assert_eq!(qp.outcome().0, Some(QpState::Error));
    let reset =
        ModifyQpIn { h_qp: qp.h_qp, modify_attr: (&QpModify::Reset).into(), ..Default::default() };
    qp.client.verb::<ModifyQp>(&reset).unwrap();
    assert_eq!(
        (qp.outcome(), qp.ring.word(header::DISCARDED)),
        ((Some(QpState::Reset), None), u64::from(u32::MAX - 1))
    );
    loop_back(&bed, &qp.client, qp.h_qp);
    for (index, count) in (0..).zip([u32::MAX - 1, u32::MAX, 0, 1]) {
        qp.post(count, &empty(WRITE));
        assert_eq!(qp.completion(index).unwrap().status, CompletionStatus::Success);
    }
}
