//! Type 2 windows, and their local and remote invalidation. Only the software adapter has them.
//!
//! The expected results are those of google/rdma-unit-test's `mw_test.cc` and `rc_test.cc`.

use ibal::CompletionStatus::{self, MemWindowBindErr, RemAccessErr, RemInvalidReqErr, Success};
use ibal::{
    Access, Cause, CompletionType, MemoryWindow, QpState, QueuePair, RemoteAddress, Status, Work,
    WorkCompletion,
};
use system_tests::{Bed, Node, pattern, refusal};

use crate::connection::*;

/// `b` has bound a window to the first 64 bytes of its memory, through its end of a connection to `a`.
struct Lent {
    a: Node,
    b: Node,
    borrower: QueuePair,
    lender: QueuePair,
    window: MemoryWindow,
    remote: RemoteAddress,
}

fn with_lent_window(test: impl Fn(Lent)) {
    for bed in [Bed::boot, Bed::strict] {
        let bed = bed();
        let (a, b) = bed.nodes();
        let ((borrower, lender), window) = (pair(RC, &a, &b), b.pd.create_type2_mw().unwrap());
        let remote = lender.bind(1, &window, &b.memory, ..64, Access::RDMA_WRITE).unwrap();
        assert_eq!(b.success(1).kind, CompletionType::MwBind);
        test(Lent { a, b, borrower, lender, window, remote });
    }
}

impl Lent {
    fn write(&self, qp: &QueuePair, remote: RemoteAddress) -> WorkCompletion {
        qp.post(Work::write(2, self.a.memory.segment(..8), remote)).unwrap();
        self.a.completion()
    }
}

#[track_caller]
fn assert_failed(done: WorkCompletion, status: CompletionStatus, cause: Cause) {
    assert_eq!((done.status, done.cause), (status, Some(cause)));
}

#[test]
fn only_the_qp_that_bound_it_reaches_it() {
    with_lent_window(|it| {
        it.a.memory.write(0, b"borrowed");
        assert_eq!(it.write(&it.borrower, it.remote).status, Success);
        assert_eq!(it.b.memory.to_vec(..8), b"borrowed");
        let (stranger, _far) = pair(RC, &it.a, &it.b);
        assert_failed(
            it.write(&stranger, it.remote),
            RemAccessErr,
            Cause::WindowOfOtherQp { rkey: it.remote.rkey },
        );
    });
}

#[test]
fn a_local_invalidation_ends_the_key_and_allows_another_bind() {
    with_lent_window(|it| {
        it.lender.post(Work::invalidate(3, it.remote.rkey)).unwrap();
        assert_eq!(it.b.success(3).kind, CompletionType::LocalInvalidate);
        let again = it.lender.bind(4, &it.window, &it.b.memory, ..64, Access::RDMA_WRITE).unwrap();
        it.b.success(4);
        assert_eq!(it.write(&it.borrower, again).status, Success);
        assert_failed(
            it.write(&it.borrower, it.remote),
            RemAccessErr,
            Cause::StaleWindowKey { rkey: it.remote.rkey },
        );
    });
}

#[test]
fn a_send_of_any_size_invalidates_it_and_the_receive_says_so() {
    for length in [0, 8, 1000] {
        with_lent_window(|it| {
            let rkey = it.remote.rkey;
            it.a.memory.write(0, &pattern(1, length));
            it.lender.post_recv(3, it.b.memory.segment(1024..2048)).unwrap();
            assert_eq!(
                run(
                    &it.a,
                    &it.borrower,
                    Work::send_with_invalidate(4, it.a.memory.segment(..length), rkey)
                ),
                Success
            );
            let received = it.b.success(3);
            assert_eq!(
                (received.invalidated, received.immediate, received.length),
                (Some(rkey), None, length as u32)
            );
            assert_eq!(it.b.memory.to_vec(1024..1024 + length), pattern(1, length));
            assert_failed(
                it.write(&it.borrower, it.remote),
                RemAccessErr,
                Cause::WindowNotBound { rkey },
            );
        });
    }
}

#[test]
fn it_is_not_bound_twice_or_to_nothing() {
    with_lent_window(|it| {
        it.lender.bind(3, &it.window, &it.b.memory, ..8, Access::RDMA_READ).unwrap();
        assert_failed(
            it.b.completion(),
            MemWindowBindErr,
            Cause::WindowStillBound { rkey: it.remote.rkey },
        );
        let ((qp, _far), free) = (pair(RC, &it.b, &it.a), it.b.pd.create_type2_mw().unwrap());
        qp.bind(4, &free, &it.b.memory, ..0, Access::RDMA_READ).unwrap();
        assert_failed(it.b.completion(), MemWindowBindErr, Cause::EmptyBind);
    });
}

#[test]
fn nothing_else_can_be_invalidated_by_either_side() {
    with_lent_window(|it| {
        let (type1, free) = (it.b.pd.create_mw().unwrap(), it.b.pd.create_type2_mw().unwrap());
        let type1_key =
            it.lender.bind(3, &type1, &it.b.memory, ..8, Access::RDMA_READ).unwrap().rkey;
        it.b.success(3);
        let (region_key, free_key, lent_key) =
            (it.b.memory.keys().rkey, free.rkey().unwrap(), it.remote.rkey);
        for (rkey, cause) in [
            (type1_key, Cause::NotType2Window { rkey: type1_key }),
            (region_key, Cause::NotType2Window { rkey: region_key }),
            (free_key, Cause::WindowNotBound { rkey: free_key }),
            (lent_key, Cause::WindowOfOtherQp { rkey: lent_key }),
            (lent_key ^ 0x80, Cause::StaleWindowKey { rkey: lent_key ^ 0x80 }),
        ] {
            let (_near, far) = pair(RC, &it.a, &it.b);
            far.post(Work::invalidate(4, rkey)).unwrap();
            assert_failed(it.b.completion(), MemWindowBindErr, cause);

            let (near, far) = pair(RC, &it.a, &it.b);
            far.post_recv(5, &[]).unwrap();
            near.post(Work::send_with_invalidate(6, &[], rkey)).unwrap();
            assert_failed(it.a.completion(), RemAccessErr, cause);
            assert_failed(it.b.completion(), RemInvalidReqErr, cause);
            assert_eq!(state(&far), QpState::Error);
        }
        assert_eq!(it.write(&it.borrower, it.remote).status, Success);
    });
}

#[test]
fn only_rc_sends_with_invalidate_and_a_real_adapter_has_no_such_window() {
    let bed = Bed::boot();
    let (a, b) = bed.nodes();
    assert_eq!(
        refusal(pair(UC, &a, &b).0.post(Work::send_with_invalidate(1, &[], 0))),
        Status::InvalidWrType
    );

    let bed = Bed::filter();
    let (a, b) = bed.nodes();
    assert_eq!(refusal(a.pd.create_type2_mw()), Status::Unsupported);
    assert_eq!(refusal(pair(RC, &a, &b).0.post(Work::invalidate(1, 0))), Status::InvalidWrType);
}
