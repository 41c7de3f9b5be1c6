//! Ports that say that they are busy.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use complib_kmode::host::{eventually, passive};
use host_rig::direct::SEND;
use soft_transport::Packet;
use soft_transport::Transmitted::{Busy, Taken};
use verbs::CompletionStatus::{Success, WrFlushedErr};
use verbs::QpType::{ReliableConnected, UnreliableConnected};
use verbs::{Operation, QpModify, ToRts};

use crate::scripted::{Bench, MTU, Sent, connect, connect_without_retries, reconnect};
use crate::{filled, pattern, remote};

/// A write, a read, an atomic and a send, and then a UC send. Gives the packets with data that were sent.
fn run_each_operation(bench: &Bench) -> Vec<Sent> {
    const SIZE: usize = 300 * MTU + 1;
    let ([a, b], data) = (bench.hosts(), pattern(SIZE));
    let (source, copy, target, word) =
        (filled(&a, &data), a.buffer(SIZE), b.buffer(SIZE), b.buffer(8));
    for qp_type in [ReliableConnected, UnreliableConnected] {
        let (requester, responder) = connect_without_retries(qp_type, &a, &b);
        if qp_type == ReliableConnected {
            assert_eq!(requester.run(target.rdma_write(), &[source.whole()]), Success);
            let read = Operation::RdmaRead { remote: remote(&target) };
            assert_eq!(requester.run(read, &[copy.whole()]), Success);
            assert!(copy.read(0, SIZE) == data);
            let add = Operation::FetchAdd { remote: remote(&word), add: 1 };
            assert_eq!(requester.run(add, &[copy.part(0, 8)]), Success);
            assert_eq!(word.read(0, 8), 1_u64.to_ne_bytes());
        }
        let received = b.buffer(SIZE);
        responder.receive(7, &[received.whole()]);
        assert_eq!(requester.run(SEND, &[source.whole()]), Success);
        responder.receives.expect(7, Success);
        assert!(received.read(0, SIZE) == data);
    }
    let packets = bench.take_sent().into_iter().flat_map(|sent| {
        (0..sent.count).map(move |index| Sent { psn: sent.psn.plus(index), count: 1, ..sent })
    });
    // How many ACKs there are depends on their timing.
    packets.filter(|sent| sent.operation != iba::packet::Operation::ACKNOWLEDGE).collect()
}

#[test]
fn a_busy_port_changes_no_packet() {
    let bench = Bench::start();
    let undisturbed = run_each_operation(&bench);
    assert_eq!(undisturbed.len(), 4 * 301 + 3);
    for seed in 0..20 {
        let random = Mutex::new(fastrand::Rng::with_seed(seed));
        // The wake-up overtakes the answer, which is the hardest order.
        bench.script(move |call| {
            if random.lock().unwrap().bool() {
                return call.forward();
            }
            call.wake();
            Busy
        });
        assert!(run_each_operation(&bench) == undisturbed, "seed {seed}");
    }
}

/// Makes the ports busy, and gives the count of their refusals.
fn refuse_all(bench: &Bench) -> Arc<AtomicUsize> {
    let refusals = Arc::new(AtomicUsize::new(0));
    let counter = refusals.clone();
    bench.script(move |_| {
        counter.fetch_add(1, SeqCst);
        Busy
    });
    refusals
}

#[test]
fn qps_wait_until_they_are_woken_and_then_try_one_at_a_time() {
    let bench = Bench::start();
    let [a, b] = bench.hosts();
    let target = b.buffer(8);
    let pairs: Vec<_> =
        (0..10).map(|_| connect_without_retries(ReliableConnected, &a, &b)).collect();
    let refusals = refuse_all(&bench);
    for (requester, _) in &pairs {
        requester.post(1, target.rdma_write(), &[]);
        requester.post(2, target.rdma_write(), &[]);
    }
    assert_eq!(refusals.load(SeqCst), pairs.len());

    bench.wake();
    eventually("one QP has tried again", || refusals.load(SeqCst) > pairs.len());
    bench.forward_all();
    bench.wake();
    for (requester, _) in &pairs {
        requester.sends.expect(1, Success);
        requester.sends.expect(2, Success);
    }
    assert_eq!(refusals.load(SeqCst), pairs.len() + 1);
}

#[test]
fn a_waiting_qp_can_be_flushed_and_destroyed() {
    let bench = Bench::start();
    let [a, b] = bench.hosts();
    let (flushed, destroyed) = connect_without_retries(ReliableConnected, &a, &b);
    let refusals = refuse_all(&bench);
    flushed.post(1, SEND, &[]);
    destroyed.post(2, SEND, &[]);
    assert_eq!(refusals.load(SeqCst), 2);

    flushed.qp.modify(passive(), &QpModify::Error, None).unwrap();
    flushed.post(3, SEND, &[]);
    flushed.sends.expect(1, WrFlushedErr);
    flushed.sends.expect(3, WrFlushedErr);
    // No wake-up ever comes, and the bench still finds every block freed.
}

#[test]
fn a_qp_that_is_reset_does_not_wait_for_its_old_port() {
    let bench = Bench::start();
    let [a, b] = bench.hosts();
    let (qp, _old_peer) = connect_without_retries(ReliableConnected, &a, &b);
    refuse_all(&bench);
    qp.post(1, SEND, &[]);
    bench.forward_all();

    qp.qp.modify(passive(), &QpModify::Reset, None).unwrap();
    let ends = (qp, a.qp(ReliableConnected));
    reconnect(&ends, &b, &a, ToRts::default());
    assert_eq!(ends.0.run(a.buffer(8).rdma_write(), &[]), Success);
}

#[test]
fn a_refused_response_does_not_undo_a_request_to_repeat_the_read() {
    let bench = Bench::start();
    let ([a, b], data) = (bench.hosts(), pattern(3 * MTU));
    let (copy, source) = (a.buffer(data.len()), filled(&b, &data));
    let rts = ToRts { retry_cnt: 1, ..ToRts::default() };
    let (requester, _responder) = connect(ReliableConnected, &a, &b, rts);
    // The first response is lost. The second draws the request again, which arrives while the third is refused.
    let (responses, repeated) = (AtomicUsize::new(0), Mutex::new(None));
    bench.script(move |call| {
        if call.packet.is_request() {
            if responses.load(SeqCst) == 0 {
                return call.forward();
            }
            *repeated.lock().unwrap() = Some(*call.packet.headers);
            return Taken;
        }
        match responses.fetch_add(1, SeqCst) {
            0 => Taken,
            2 => {
                let request = repeated.lock().unwrap().take().expect("the requester has retried");
                call.receive(&Packet::single(&request, Default::default()));
                call.wake();
                Busy
            }
            _ => call.forward(),
        }
    });
    let read = Operation::RdmaRead { remote: remote(&source) };
    assert_eq!(requester.run(read, &[copy.whole()]), Success);
    assert!(copy.read(0, data.len()) == data);
}
