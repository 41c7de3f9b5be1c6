//! What may happen to a QP while a port has its packet.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;

use complib_kmode::host::{eventually, passive};
use host_rig::direct::{Buffer, Endpoint, SEND};
use soft_transport::Packet;
use soft_transport::Transmitted::Taken;
use verbs::CompletionStatus::Success;
use verbs::QpType::ReliableConnected;
use verbs::{QpModify, ToRts};

use crate::scripted::{Bench, connect, connect_without_retries};

/// Runs `meanwhile` beside a port that has the first packet of a send, and keeps it until `release` is called.
/// `has_returned` says whether the port has let go of the payload.
fn while_a_port_reads(meanwhile: impl FnOnce(&Endpoint, &Buffer, &(dyn Fn() + Sync), &AtomicBool)) {
    let bench = Bench::start();
    let [a, b] = bench.hosts();
    let (source, target) = (a.buffer(8), b.buffer(8));
    let (requester, responder) = connect_without_retries(ReliableConnected, &a, &b);
    (1..=2).for_each(|id| responder.receive(id, &[target.whole()]));
    let shared = Arc::new((Barrier::new(2), AtomicBool::new(false)));
    let in_port = shared.clone();
    bench.script(move |call| {
        let (barrier, has_returned) = &*in_port;
        if call.packet.is_request() && !has_returned.load(SeqCst) {
            barrier.wait();
            barrier.wait();
            has_returned.store(true, SeqCst);
        }
        call.forward()
    });
    let (barrier, has_returned) = &*shared;
    std::thread::scope(|scope| {
        scope.spawn(|| requester.post(1, SEND, &[source.whole()]));
        barrier.wait();
        meanwhile(&requester, &source, &|| _ = barrier.wait(), has_returned);
    });
}

#[test]
fn no_lock_of_a_qp_is_held_while_its_port_runs_and_its_packets_keep_their_order() {
    while_a_port_reads(|qp, _, release, _| {
        std::thread::scope(|scope| {
            let verbs = scope.spawn(|| {
                qp.receive(9, &[]);
                qp.post(2, SEND, &[]);
                qp.number()
            });
            let waited = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                eventually("the verbs have returned", || verbs.is_finished());
            }));
            release();
            assert!(waited.is_ok(), "a verb waits for the port");
        });
        qp.sends.expect(1, Success);
        qp.sends.expect(2, Success);
    });
}

#[test]
fn whatever_gives_a_buffer_back_waits_for_the_port_that_reads_it() {
    let ways: [fn(&Endpoint, &Buffer); 3] = [
        |qp, _| qp.qp.modify(passive(), &QpModify::Reset, None).unwrap(),
        |qp, _| qp.qp.modify(passive(), &QpModify::Error, None).unwrap(),
        |_, source| source.mr.deregister(passive()).unwrap(),
    ];
    for (index, give_back) in ways.into_iter().enumerate() {
        while_a_port_reads(|qp, source, release, has_returned| {
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    give_back(qp, source);
                    assert!(has_returned.load(SeqCst), "way {index} did not wait");
                });
                // A verb that does not wait has this long to show it.
                std::thread::sleep(Duration::from_millis(50));
                release();
            });
        });
    }
}

#[test]
fn a_send_that_is_received_is_acknowledged_even_if_its_receiver_ends_at_once() {
    let bench = Bench::start();
    let [a, b] = bench.hosts();
    let rts = ToRts { retry_cnt: 1, ..ToRts::default() };
    let (requester, responder) = connect(ReliableConnected, &a, &b, rts);
    responder.receive(1, &[]);
    // The second send overtakes the first and draws a NAK. The receiver's program ends as soon as it has the first.
    let first = Mutex::new(None);
    let shared = Arc::new((Barrier::new(2), AtomicBool::new(false)));
    let in_port = shared.clone();
    bench.script(move |call| {
        let (barrier, has_arrived) = &*in_port;
        if !call.packet.is_request() || has_arrived.load(SeqCst) {
            return call.forward();
        }
        let Some(overtaken) = first.lock().unwrap().replace(*call.packet.headers) else {
            return Taken;
        };
        call.forward();
        call.send(&Packet::single(&overtaken, Default::default()));
        has_arrived.store(true, SeqCst);
        barrier.wait();
        barrier.wait();
        Taken
    });
    std::thread::scope(|scope| {
        scope.spawn(|| (1..=2).for_each(|id| requester.post(id, SEND, &[])));
        shared.0.wait();
        responder.qp.modify(passive(), &QpModify::Error, None).unwrap();
        shared.0.wait();
    });
    responder.receives.expect(1, Success);
    requester.sends.expect(1, Success);
}
