//! `ibctl capture`, judged by Wireshark's decoder.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use ibal::{Access, AvAttr, Connection, Endpoint, GlobalRoute, Mtu, QpType, RemoteAddress, Work};
use system_tests::{Bed, Node, QKEY, connect_with, wireshark};

const FIRST_PSN: u32 = 0x12_3450;
const IMMEDIATE: u32 = 0x0A0B_0C0D;
/// A message of one packet that needs padding, and one of three packets.
const SIZES: [usize; 2] = [101, 600];

/// Every opcode of RC (0 to 20, 22 and 23), of UC (32 to 43) and of UD.
fn every_opcode() -> BTreeSet<u64> {
    (0..=20).chain(32..=43).chain([22, 23, 100, 101]).collect()
}

/// Gives the keys that it has invalidated.
fn send_everything(a: &Node, b: &Node) -> Vec<u32> {
    let (remote, mut invalidated) = (b.memory.remote(0), Vec::new());
    // Wireshark guesses what a payload is from its first bytes, and these resemble nothing.
    for node in [a, b] {
        node.memory.write(0, &[0xEE; 1000]);
    }
    for qp_type in [QpType::ReliableConnected, QpType::UnreliableConnected] {
        let (near, far) = (a.qp(qp_type), b.qp(qp_type));
        let small = |endpoint| Endpoint { mtu: Mtu::Bytes256, psn: FIRST_PSN, ..endpoint };
        connect_with((a, &near), (b, &far), |c| Connection {
            local: small(c.local),
            remote: small(c.remote),
            rnr_retries: 0,
            ..c
        });
        let run = |work| {
            near.post(work).unwrap();
            a.completion()
        };
        for local in SIZES.map(|size| a.memory.segment(..size)) {
            run(Work::write(1, local, remote));
            for work in [
                Work::send(1, local),
                Work::send_with_immediate(1, local, IMMEDIATE),
                Work::write_with_immediate(1, local, remote, IMMEDIATE),
            ] {
                far.post_recv(2, b.memory.segment(..)).unwrap();
                run(work);
                b.success(2);
            }
            if qp_type == QpType::ReliableConnected {
                run(Work::read(1, local, remote));
                let window = b.pd.create_type2_mw().unwrap();
                let rkey = far.bind(3, &window, &b.memory, ..8, Access::RDMA_WRITE).unwrap().rkey;
                b.success(3);
                far.post_recv(2, b.memory.segment(..)).unwrap();
                run(Work::send_with_invalidate(1, local, rkey));
                invalidated.extend(b.success(2).invalidated);
            }
        }
        if qp_type == QpType::ReliableConnected {
            run(Work::compare_swap(1, a.memory.segment(2000..2008), b.memory.remote(2000), 0, 22));
            run(Work::fetch_add(1, a.memory.segment(2000..2008), b.memory.remote(2000), 33));
            assert_eq!(
                run(Work::send(1, a.memory.segment(..101))).status,
                ibal::CompletionStatus::RnrRetryErr
            );
        }
    }

    let (near, far) = (a.datagram_qp(), b.datagram_qp());
    let grh = GlobalRoute {
        hop_limit: 9,
        src_gid: a.port.gids[0],
        dest_gid: b.port.gids[0],
        ..Default::default()
    };
    let global = a
        .pd
        .create_av(&AvAttr { grh: Some(grh), ..AvAttr::new(a.port.attr.number, b.port.attr.lid) })
        .unwrap();
    let local = a.memory.segment(..101);
    for (work, route) in [
        (Work::send(1, local), &a.route_to(b)),
        (Work::send_with_immediate(1, local, IMMEDIATE), &global),
    ] {
        far.post_recv(2, b.memory.segment(..)).unwrap();
        near.post(work.to(route, far.number(), QKEY)).unwrap();
        assert_eq!((a.success(1).wr_id, b.success(2).wr_id), (1, 2));
    }
    invalidated
}

fn capture(bed: &Bed, a: &Node, b: &Node, name: &str) -> (PathBuf, Vec<u32>) {
    let path =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}-{}.pcap", std::process::id()));
    let mut invalidated = Vec::new();
    wireshark::capture(&bed.instance(), &path, || invalidated = send_everything(a, b));
    (path, invalidated)
}

#[test]
fn the_file_holds_every_opcode_in_whole_records() {
    let bed = Bed::boot();
    let (a, b) = bed.nodes();
    let (path, _) = capture(&bed, &a, &b, "records");
    let file = std::fs::read(&path).unwrap();
    assert_eq!(file[20..24], 197_u32.to_le_bytes());
    let (mut rest, mut opcodes) = (&file[24..], BTreeSet::new());
    while !rest.is_empty() {
        let length = u32::from_le_bytes(rest[8..12].try_into().unwrap()) as usize;
        let packet = &rest[32..16 + length];
        assert_eq!(usize::from(u16::from_be_bytes([packet[4], packet[5]])) * 4 + 2, packet.len());
        opcodes.insert(packet[if packet[1] & 3 == 3 { 48 } else { 8 }].into());
        rest = &rest[16 + length..];
    }
    assert_eq!(opcodes, every_opcode());
    std::fs::remove_file(path).unwrap();
}

/// The numeric fields that tshark finds in each packet that passes a filter.
fn decode(path: &Path, filter: &str, fields: &[&'static str]) -> Vec<BTreeMap<&'static str, u64>> {
    let lines =
        wireshark::tshark(path, filter, fields.iter().map(|field| format!("infiniband.{field}")));
    let number = |field: &str, text: &str| match text.strip_prefix("0x").or(matches!(
        field,
        "immdt" | "ieth"
    )
    .then_some(text))
    {
        Some(digits) => u64::from_str_radix(digits, 16).unwrap(),
        None => text.parse().unwrap(),
    };
    let packet = |line: &str| {
        let present = fields.iter().zip(line.split('\t')).filter(|(_, text)| !text.is_empty());
        present.map(|(&field, text)| (field, number(field, text))).collect()
    };
    lines.lines().map(packet).collect()
}

#[test]
#[ignore = "needs tshark"]
fn tshark_decodes_every_opcode_with_the_fields_that_were_meant() {
    let bed = Bed::boot();
    let (a, b) = bed.nodes();
    let (path, invalidated) = capture(&bed, &a, &b, "decoded");
    let complaints = "_ws.malformed || _ws.expert.severity >= warning || !infiniband.bth";
    assert_eq!(decode(&path, complaints, &["bth.opcode"]), []);

    #[rustfmt::skip]
    let packets = decode(&path, "infiniband", &[
        "lrh.slid", "lrh.dlid", "grh.hoplmt", "bth.opcode", "bth.p_key", "bth.psn", "bth.padcnt", "reth.va", "reth.r_key",
        "reth.dmalen", "immdt", "ieth", "aeth.syndrome", "atomiceth.swapdt", "atomiceth.cmpdt", "atomicacketh.origremdt", "deth.q_key",
    ]);
    assert_eq!(
        packets.iter().map(|packet| packet["bth.opcode"]).collect::<BTreeSet<_>>(),
        every_opcode()
    );
    let RemoteAddress { address, rkey } = b.memory.remote(0);
    let lids = [&a, &b].map(|node| u64::from(node.port.attr.lid));
    for packet in &packets {
        let expect = |field, value: u64| {
            assert_eq!(packet.get(field), Some(&value), "{field} in {packet:x?}")
        };
        let (service, operation) = (packet["bth.opcode"] >> 5, packet["bth.opcode"] & 31);
        let is_response = usize::from((13..=18).contains(&operation));
        expect("lrh.slid", lids[is_response]);
        expect("lrh.dlid", lids[1 - is_response]);
        expect("bth.p_key", 0xFFFF);
        expect("bth.padcnt", if matches!(operation, 4 | 5 | 10 | 11 | 16 | 23) { 3 } else { 0 });
        match operation {
            6 | 10 | 11 | 12 => {
                expect("reth.va", address);
                expect("reth.r_key", rkey.into());
                assert!(SIZES.contains(&(packet["reth.dmalen"] as usize)));
            }
            19 => expect("atomiceth.swapdt", 22),
            20 => expect("atomiceth.swapdt", 33),
            _ => {}
        }
        assert_eq!(
            packet.get("immdt"),
            matches!(operation, 3 | 5 | 9 | 11).then_some(&IMMEDIATE.into())
        );
        assert_eq!(packet.get("deth.q_key"), (service == 3).then_some(&QKEY.into()));
        assert_eq!(packet.get("grh.hoplmt"), (packet["bth.opcode"] == 101).then_some(&9));
    }
    let values = |field, opcodes: std::ops::Range<u64>| {
        packets
            .iter()
            .filter(|packet| opcodes.contains(&packet["bth.opcode"]))
            .map(|packet| packet[field])
            .collect::<Vec<_>>()
    };
    assert_eq!(
        values("bth.psn", 32..64),
        (0..16).map(|index| u64::from(FIRST_PSN) + index).collect::<Vec<_>>()
    );
    assert_eq!(values("ieth", 22..24), Vec::from_iter(invalidated.into_iter().map(u64::from)));
    assert_eq!(values("atomicacketh.origremdt", 18..19), [0, 22]);
    // The last acknowledgement says "receiver not ready", with the connection's timer.
    assert_eq!(values("aeth.syndrome", 17..18).last(), Some(&(0x20 | 12)));

    // A planted fault: the first packet claims to end in the middle of its transport header.
    let mut file = std::fs::read(&path).unwrap();
    file[24 + 16 + 14..][..2].copy_from_slice(&12_u16.to_be_bytes());
    std::fs::write(&path, file).unwrap();
    assert_eq!(decode(&path, complaints, &["lrh.slid"]).len(), 1);
    std::fs::remove_file(path).unwrap();
}
