//! A program's own traffic, for Wireshark.

use ibal::{ConnectionSettings, Endpoint, Payload, PcapWriter, QpType, Work};
use system_tests::Bed;
use system_tests::wireshark::tshark;

/// The file of one send, between queue pairs that have exchanged their endpoints as bytes.
fn one_send() -> Vec<u8> {
    let bed = Bed::boot();
    let (a, b) = bed.nodes();
    let qps = [&a, &b].map(|node| node.qp(QpType::UnreliableConnected));
    let ends = [qps[0].endpoint(&a.port), qps[1].endpoint(&b.port)];
    for side in [0, 1] {
        let theirs = Endpoint::from_bytes(&ends[1 - side].to_bytes()).unwrap();
        qps[side].connect(&ConnectionSettings::new(ends[side], theirs)).unwrap();
    }
    let (mut capture, mut file) = (a.adapter.capture().unwrap(), Vec::new());
    let mut pcap = PcapWriter::new(&mut file).unwrap();
    qps[1].post_recv(1, b.memory.segment(..)).unwrap();
    qps[0].post(Work::send(2, Payload::Inline(b"captured"))).unwrap();
    b.success(1);
    assert!(pcap.drain(&mut capture).unwrap() >= 1);
    file
}

#[test]
fn a_file_has_the_pcap_header_and_the_payload() {
    let file = one_send();
    assert_eq!((&file[..4], file[20]), (&[0x4D, 0x3C, 0xB2, 0xA1][..], 197));
    assert!(file.windows(8).any(|bytes| bytes == b"captured"));
}

#[test]
#[ignore = "needs tshark"]
fn tshark_reads_it() {
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("library.pcap");
    std::fs::write(&path, one_send()).unwrap();
    let opcodes = tshark(&path, "infiniband.bth.destqp > 1", ["infiniband.bth.opcode".to_owned()]);
    assert_eq!(opcodes, "36\n");
}
