//! Bursts, whole and taken apart.

use complib_kmode::host::passive;
use iba::packet::{self, parse};
use soft_transport::Transmitted::Taken;
use verbs::CompletionStatus::Success;
use verbs::QpType::ReliableConnected;
use verbs::{CaptureHeader, Faults, Operation, ToRts};
use zerocopy::FromBytes;

use crate::scripted::{Bench, MTU, connect, connect_without_retries};
use crate::{filled, pattern, remote};

const SIZE: usize = 1000 * MTU;

/// Writes a pattern and reads it back, and checks that both went in bursts.
fn write_and_read(bench: &Bench, rts: ToRts) {
    let ([a, b], data) = (bench.hosts(), pattern(SIZE));
    let (source, copy, target) = (filled(&a, &data), a.buffer(SIZE), b.buffer(SIZE));
    let (requester, _responder) = connect(ReliableConnected, &a, &b, rts);
    assert_eq!(requester.run(target.rdma_write(), &[source.whole()]), Success);
    let read = Operation::RdmaRead { remote: remote(&target) };
    assert_eq!(requester.run(read, &[copy.whole()]), Success);
    assert!(copy.read(0, SIZE) == data);
    let sent = bench.take_sent();
    for middle in [packet::Operation::WRITE_MIDDLE, packet::Operation::READ_RESPONSE_MIDDLE] {
        assert!(sent.iter().any(|sent| sent.operation == middle && sent.count > 100), "{middle:?}");
    }
}

#[test]
fn a_burst_whose_start_has_come_before_is_taken_from_there_on() {
    let bench = Bench::start();
    bench.script(|call| {
        let burst = call.packet;
        burst.with_part(0..burst.count / 2, |start| assert_eq!(call.send(start), Taken));
        call.forward()
    });
    write_and_read(&bench, ToRts::default());
}

#[test]
fn bursts_survive_faults() {
    let bench = Bench::start();
    let [host, _] = bench.hosts();
    let percent = Faults::ALWAYS / 100;
    for (seed, [loss, duplication, reordering]) in
        (0..).zip([[1, 0, 0], [0, 20, 0], [0, 0, 1], [1; 3]])
    {
        let [loss, duplication, reordering] =
            [loss, duplication, reordering].map(|it| it * percent);
        let faults = Faults { seed, loss, duplication, reordering, ..Faults::default() };
        host.adapter.fabric().unwrap().set_faults(passive(), faults).unwrap();
        write_and_read(&bench, ToRts { retry_cnt: 7, local_ack_timeout: 12, ..ToRts::default() });
    }
}

#[test]
fn a_capture_has_each_packet_of_a_burst() {
    let bench = Bench::start();
    let ([a, b], data) = (bench.hosts(), pattern(SIZE));
    let (source, target) = (filled(&a, &data), b.buffer(SIZE));
    let (requester, _responder) = connect_without_retries(ReliableConnected, &a, &b);
    let capture = a.adapter.fabric().unwrap().capture(passive()).unwrap();
    assert_eq!(requester.run(target.rdma_write(), &[source.whole()]), Success);
    assert!(bench.take_sent().iter().any(|sent| sent.count > 100));

    let mut records = vec![0; 2 * SIZE];
    let length = capture.read(passive(), &mut records);
    let (mut rest, mut captured) = (&records[..length], Vec::new());
    while let Ok((header, after)) = CaptureHeader::ref_from_prefix(rest) {
        let bytes;
        (bytes, rest) = after.split_at(header.length.get().into());
        let (headers, payload) = parse(bytes).unwrap();
        if headers.bth.opcode.operation().is_write() {
            assert_eq!(headers.bth.psn().get() as usize * MTU, captured.len());
            captured.extend_from_slice(payload);
        }
    }
    assert!(captured == data);
}
