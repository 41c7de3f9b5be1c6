//! The packets themselves, as a capture shows them.

use iba::packet::{Aeth, Bth, Nak, Syndrome, write_crcs};
use zerocopy::FromBytes;

use crate::rig::*;

/// Every packet so far, with how many were lost just before it.
fn drain(capture: &dyn Capture) -> Vec<(u32, Vec<u8>)> {
    let (mut buffer, mut packets) = (vec![0xee; 10_000], Vec::new());
    loop {
        let size = capture.read(passive(), &mut buffer);
        let mut records = &buffer[..size];
        if records.is_empty() {
            return packets;
        }
        while let Ok((header, rest)) = CaptureHeader::read_from_prefix(records) {
            let packet;
            (packet, records) = rest.split_at(header.length.get().into());
            packets.push((header.lost.get(), packet.to_vec()));
        }
    }
}

fn bth(packet: &[u8]) -> Bth {
    Bth::read_from_prefix(&packet[8..]).unwrap().0
}

#[test]
fn a_message_is_cut_at_the_mtu_and_its_psns_wrap() {
    let pair = Pair::reliable();
    let (source, target) = (pair.near.filled(&pattern(1, 1025)), pair.far.buffer(1025));
    let capture = pair.rig.control().capture(passive()).unwrap();
    assert_eq!(pair.rig.control().capture(passive()).err(), Some(Status::ResourceBusy));
    assert_eq!(pair.client.run(write_to(target.remote(0)), &[source.whole()]), Success);
    assert_eq!(pair.client.run(read_from(target.remote(0)), &[source.part(0, 600)]), Success);
    assert_eq!(capture.read(passive(), &mut [0; 20]), 0);
    let packets = drain(&*capture);
    let seen: Vec<_> = packets
        .iter()
        .map(|(_, packet)| (bth(packet).opcode.0, bth(packet).psn().get(), packet.len()))
        .collect();
    let write = [
        (6, 0xff_fffd, 298),
        (7, 0xff_fffe, 282),
        (7, 0xff_ffff, 282),
        (7, 0, 282),
        (8, 1, 30),
        (0x11, 1, 30),
    ];
    let read = [(0xc, 2, 42), (0xd, 2, 286), (0xe, 3, 282), (0xf, 4, 118)];
    assert_eq!(seen, [&write[..], &read].concat());
    assert_eq!(
        (&packets[4].1[20..24], bth(&packets[4].1).pad_count()),
        (&[source.read(1024, 1)[0], 0, 0, 0][..], 3)
    );
    for (_, packet) in &packets {
        let mut resealed = packet.clone();
        write_crcs(&mut resealed).unwrap();
        assert!(resealed == *packet && usize::from(packet[5]) * 4 + 2 == packet.len());
    }
    drop(capture);
    pair.rig.control().capture(passive()).unwrap();
}

#[test]
fn retries_are_as_many_as_the_qp_was_given() {
    let pair = Pair::reliable_on(Terms { rnr_retries: 2, retries: 3, ..Terms::default() });
    let capture = pair.rig.control().capture(passive()).unwrap();
    assert_eq!(pair.client.run(SEND, &[]), RnrRetryErr);
    let packets = drain(&*capture);
    assert_eq!(
        packets.iter().map(|(_, packet)| bth(packet).opcode.0).collect::<Vec<_>>(),
        [4, 0x11].repeat(3)
    );
    assert_eq!(
        Aeth::read_from_prefix(&packets[1].1[20..]).unwrap().0.syndrome(),
        Some(Syndrome::ReceiverNotReady(1))
    );
    assert_eq!(pair.server.run(SEND, &[]), TimeoutRetryErr);
    assert_eq!(drain(&*capture).len(), 4);
}

#[test]
fn a_gap_draws_one_nak_and_is_repaired_without_a_timeout() {
    let pair = Pair::reliable_on(Terms { timeout: 0, ..Terms::default() });
    let (source, target) = (pair.near.filled(&pattern(2, 16)), pair.far.buffer(16));
    pair.rig.set_faults(0, [100, 0, 0]);
    pair.client.post(1, write_to(target.remote(0)), &[source.part(0, 8)]);
    pair.rig.set_faults(0, [0, 0, 0]);
    let capture = pair.rig.control().capture(passive()).unwrap();
    pair.client.post(2, write_to(target.remote(8)), &[source.part(8, 8)]);
    (1..=2).for_each(|wr_id| _ = pair.client.sends.expect(wr_id, Success));
    let packets = drain(&*capture);
    assert_eq!(
        packets.iter().map(|(_, packet)| bth(packet).psn().get() & 0xf).collect::<Vec<_>>(),
        [14, 13, 13, 13, 14, 14]
    );
    assert_eq!(
        Aeth::read_from_prefix(&packets[1].1[20..]).unwrap().0.syndrome(),
        Some(Syndrome::Nak(Nak::Sequence))
    );
    assert_eq!(target.contents(), source.contents());
}

#[test]
fn a_full_buffer_counts_what_it_misses_and_slows_nothing() {
    let pair =
        Pair::new(QpType::UnreliableConnected, Terms { mtu: Mtu::Bytes4096, ..Terms::default() });
    let source = pair.near.buffer(1 << 20);
    let capture = pair.rig.control().capture(passive()).unwrap();
    (0..17).for_each(|_| assert_eq!(pair.client.run(SEND, &[source.whole()]), Success));
    let kept = drain(&*capture).len() as u64;
    assert!(kept > 4000 && kept + capture.lost() == 17 * 256);
    assert_eq!(pair.client.run(SEND, &[source.whole()]), Success);
    let after = drain(&*capture);
    assert_eq!((after.len(), after[0].0.into(), after[1].0), (256, capture.lost(), 0));
}
