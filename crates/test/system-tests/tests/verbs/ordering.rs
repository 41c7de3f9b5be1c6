//! The order in which the requests of a send queue start and complete, and in which their bytes arrive.

use std::sync::atomic::AtomicU8;
use std::sync::mpsc;
use std::thread;
use std::time::Instant;

use ibal::CompletionStatus::{RemAccessErr, RemInvalidReqErr, Success};
use ibal::{Connection, Mtu, RemoteAddress, Work};
use system_tests::{MEMORY_SIZE, PATIENCE, on_each_adapter, on_in_memory_fabric, pattern};

use crate::connection::*;

#[test]
fn a_fenced_request_waits_for_the_reads_before_it() {
    on_each_adapter(|bed| {
        // One read, whose last bytes are sent at once unless the fence holds; and more than may be outstanding.
        for (reads, echoed) in [(1, 64), (16, MEMORY_SIZE / 2)] {
            let (a, b) = bed.nodes();
            let (requester, _responder) = pair(RC, &a, &b);
            let data = pattern(1, MEMORY_SIZE / 2);
            b.memory.write(0, &data);
            let (piece, tail) = (data.len() / reads, data.len() - echoed..data.len());
            let read = |index| {
                let start = index * piece;
                Work::read(
                    index as u64,
                    a.memory.segment(start..start + piece),
                    b.memory.remote(start),
                )
            };
            let mut list: Vec<_> = (0..reads).map(read).collect();
            let echo = b.memory.remote(data.len());
            list.push(Work::write(reads as u64, a.memory.segment(tail.clone()), echo).fenced());
            post_together(&requester, &list);
            for id in 0..=reads {
                a.success(id as u64);
            }
            assert!(b.memory.to_vec(data.len()..data.len() + echoed) == data[tail]);
        }
    });
}

#[test]
fn reads_beyond_the_initiator_depth_wait_and_complete_in_order_with_writes() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        // With no retry and no timeout, a read that is sent too early cannot be repaired.
        let (requester, _responder) = pair_with(RC, &a, &b, |connection| Connection {
            reads: 2,
            retries: 0,
            ack_timeout: 0,
            ..connection
        });
        let data = pattern(5, 40_000);
        b.memory.write(0, &data);
        let read_and_write = |index: usize| {
            let (id, start) = (2 * index as u64, index * 2000);
            [
                Work::read(id, a.memory.segment(start..start + 2000), b.memory.remote(start)),
                Work::write(id + 1, a.memory.segment(..8), b.memory.remote(data.len())),
            ]
        };
        post_together(&requester, &(0..20).flat_map(read_and_write).collect::<Vec<_>>());
        for id in 0..40 {
            a.success(id);
        }
        assert!(a.memory.to_vec(..data.len()) == data);
    });
}

#[test]
fn a_nak_waits_behind_the_response_to_an_earlier_read() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (requester, _responder) =
            pair_with(RC, &a, &b, |connection| Connection { ack_timeout: 0, ..connection });
        let data = pattern(1, 9000);
        b.memory.write(0, &data);
        let (into, good) = (a.memory.segment(..9000), b.memory.remote(0));
        let bad = RemoteAddress { rkey: !good.rkey, ..good };
        post_together(&requester, &[Work::read(1, into, good), Work::read(2, into, bad)]);
        a.success(1);
        a.expect(2, RemAccessErr);
        assert!(a.memory.to_vec(..9000) == data);
    });
}

/// Only the in-memory fabric is sure to deliver the second request while the first is still being answered. On a
/// wire it may come late enough to be legal.
#[test]
fn a_read_beyond_the_responder_resources_is_refused_after_the_one_before_it() {
    on_in_memory_fabric(|bed| {
        let (a, b) = bed.nodes();
        let (requester, _responder) = pair_with(RC, &a, &b, |connection| Connection {
            reads: if connection.local.lid == a.port.attr.lid { 2 } else { 1 },
            ack_timeout: 0,
            ..connection
        });
        let data = pattern(1, 9000);
        b.memory.write(0, &data);
        post_together(
            &requester,
            &[1, 2].map(|id| Work::read(id, a.memory.segment(..9000), b.memory.remote(0))),
        );
        a.success(1);
        a.expect(2, RemInvalidReqErr);
        assert!(a.memory.to_vec(..9000) == data);
    });
}

#[test]
fn an_unsignaled_request_gives_no_completion_and_frees_its_slot() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let selective = a.pd.qp(RC, &a.cq).depth(4, 1);
        let (from, to) = (a.memory.segment(..8), b.memory.remote(0));
        let list = [
            Work::write(1, from, to).unsignaled(),
            Work::send(2, from).unsignaled(),
            Work::write(3, from, to).unsignaled(),
            Work::write(4, from, to),
        ];
        for (requester, expected) in [(selective, 4..5), (selective.signal_all(), 1..5)] {
            let requester = requester.create().unwrap();
            let responder = responder_for(&a, &requester, &b);
            for round in 0..50 {
                responder.post_recv(round, b.memory.segment(8..16)).unwrap();
                requester.post_all(&list).unwrap();
                for id in expected.clone() {
                    a.success(id);
                }
                b.success(round);
            }
            a.assert_nothing_from(&b);
        }
    });
}

/// Spins for a while. The wrong order shows for a few nanoseconds, so the two loads must follow each other at once,
/// which they do not in unoptimised Rust.
#[allow(unsafe_code)]
fn first_once_last_is(value: u8, first: &AtomicU8, last: &AtomicU8) -> Option<u8> {
    let (seen, tries_left): (u8, u32);
    // SAFETY: it only loads the two bytes.
    unsafe {
        std::arch::asm!(
            "2: cmp byte ptr [{last}], {value}", "mov {seen}, byte ptr [{first}]", "je 3f", "dec {tries:e}", "jnz 2b", "3:",
            last = in(reg) last.as_ptr(), first = in(reg) first.as_ptr(), value = in(reg_byte) value,
            seen = out(reg_byte) seen, tries = inout(reg) 50_000_u32 => tries_left, options(nostack, readonly),
        );
    }
    (tries_left != 0).then_some(seen)
}

/// MPIs and `ib_write_lat` wait for a message by spinning on its last byte.
#[test]
#[allow(unsafe_code)]
fn the_last_byte_of_a_message_arrives_last() {
    const ROUNDS: u32 = 1000;
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (requester, responder) = pair_with(RC, &a, &b, with_mtu(Mtu::Bytes4096));
        for (size, is_send) in [(256, false), (4096, false), (4096, true)] {
            let (target, (ask, asked)) = (zeroed_region(&b, size), mpsc::channel::<u8>());
            thread::scope(|scope| {
                let (a, b, requester, responder, target) =
                    (&a, &b, &requester, &responder, &target);
                scope.spawn(move || {
                    for value in asked {
                        a.memory.write(0, &vec![value; size]);
                        let source = a.memory.segment(..size);
                        if is_send {
                            responder.post_recv(0, target.segment(..)).unwrap();
                            assert_eq!(run(a, requester, Work::send(0, source)), Success);
                            b.success(0);
                        } else {
                            let work = Work::write(0, source, target.remote(0));
                            assert_eq!(run(a, requester, work), Success);
                        }
                    }
                });
                let start =
                    std::ptr::with_exposed_provenance::<AtomicU8>(target.address() as usize);
                // SAFETY: the buffer outlives this, and the library too accesses its bytes as atomics.
                let bytes = unsafe { std::slice::from_raw_parts(start, size) };
                let (first, last) = (&bytes[0], &bytes[size - 1]);
                for round in 1..=ROUNDS {
                    let (value, asked_at) = (round as u8, Instant::now());
                    ask.send(value).unwrap();
                    let seen = loop {
                        if let Some(seen) = first_once_last_is(value, first, last) {
                            break seen;
                        }
                        assert!(asked_at.elapsed() < PATIENCE, "the message never came");
                        thread::yield_now();
                    };
                    assert_eq!(seen, value, "round {round} of {size} bytes");
                }
                drop(ask);
            });
        }
    });
}
