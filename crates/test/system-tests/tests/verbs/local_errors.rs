//! Requests that the requester itself fails: the status, the error state, and the flush of what remains.

use ibal::CompletionStatus::{LocalLenErr, LocalOpErr, LocalProtectionErr};
use ibal::{Access, CompletionStatus, Connection, QpState, Segment, Work};
use system_tests::{ALL_ACCESS, MEMORY_SIZE, Node, on_each_adapter};

use crate::connection::*;

/// Checks that `work` fails on a new connection, and that the responder never sees a packet of it.
#[track_caller]
fn assert_fails_unsent(a: &Node, b: &Node, work: Work<'_>, status: CompletionStatus) {
    let (requester, responder) = pair(RC, a, b);
    assert_fails(a, &requester, work, status);
    a.await_delivery(b);
    let attr = responder.query().unwrap();
    // The good request before it took one PSN.
    assert_eq!((attr.state, attr.rq_psn), (QpState::Rts, FIRST_PSN + 1));
}

#[test]
fn a_segment_with_a_bad_key_range_or_pd_sends_nothing() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let good = a.memory.segment(..8);
        let other_pd = a.adapter.alloc_pd().unwrap().register(8, ALL_ACCESS).unwrap();
        let stale = a.pd.register_buffer(&a.memory, ALL_ACCESS).unwrap().segment(..8);
        let _successor = a.pd.register_buffer(&a.memory, ALL_ACCESS).unwrap();
        a.memory.write(0, &[1; 1000]);
        for bad in [
            Segment { lkey: 0, ..good },
            Segment { lkey: !good.lkey, ..good },
            Segment { address: good.address - 1, ..good },
            Segment { address: good.address + MEMORY_SIZE as u64 - 7, ..good },
            Segment { address: u64::MAX - 3, ..good },
            Segment { address: u64::MAX, ..good },
            other_pd.segment(..),
            stale,
        ] {
            // Alone, in the packet of a good segment, and in a later packet.
            for segments in [&[bad][..], &[good, bad], &[a.memory.segment(..1000), bad]] {
                assert_fails_unsent(
                    &a,
                    &b,
                    Work::write(1, segments, b.memory.remote(0)),
                    LocalProtectionErr,
                );
            }
        }
        assert!(is_zero(&b.memory));
    });
}

#[test]
fn reads_and_atomics_need_local_write_access() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let read_only = a.pd.register(8, Access::empty()).unwrap();
        let (into, from) = (read_only.segment(..), b.memory.remote(0));
        b.memory.write(0, &[1; 8]);
        for work in [Work::read(1, into, from), Work::fetch_add(1, into, from, 1)] {
            let (requester, _responder) = pair(RC, &a, &b);
            assert_fails(&a, &requester, work, LocalProtectionErr);
        }
        assert!(is_zero(&read_only));
    });
}

#[test]
fn an_atomic_needs_exactly_eight_local_bytes() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        for length in [4, 16] {
            let work = Work::fetch_add(1, a.memory.segment(..length), b.memory.remote(0), 1);
            assert_fails_unsent(&a, &b, work, LocalLenErr);
        }
    });
}

#[test]
fn segments_that_add_up_past_the_largest_message_fail() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let halves = [Segment { length: 1 << 31, ..Segment::default() }; 2];
        assert_fails_unsent(&a, &b, Work::send(1, &halves), LocalLenErr);
    });
}

#[test]
fn a_read_needs_an_initiator_depth() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (requester, _responder) = pair_with(RC, &a, &b, |connection| Connection {
            reads: (connection.local.lid != a.port.attr.lid).into(),
            ..connection
        });
        assert_fails(
            &a,
            &requester,
            Work::read(1, a.memory.segment(..8), b.memory.remote(0)),
            LocalOpErr,
        );
    });
}
