//! Management traffic, as Wireshark's decoder reads it from a capture.

use std::path::Path;

use ibal::mad::sa::ServiceRecord;
use ibal::{Gid, Query};
use system_tests::wireshark::{capture, tshark};

use crate::subnet::{MANAGER, Subnet};

/// A line of `fields` for each packet that passes `filter`. In both, `ib.` stands for `infiniband.`.
fn decode(path: &Path, filter: &str, fields: &str) -> Vec<String> {
    let spell = |text: &str| text.replace("ib.", "infiniband.");
    let text = tshark(path, &spell(filter), fields.split(' ').map(spell)).replace('\t', " ");
    print!("\n$ tshark -Y '{filter}' -e {fields}\n{text}");
    text.lines().map(|line| line.trim().to_owned()).collect()
}

fn assert_well_formed(path: &Path) {
    // Wireshark reads each segment of a table as if a record began there, and warns of what it finds.
    let warned = "_ws.expert.severity >= warning && !(ib.rmpp.segmentnumber > 1)";
    assert_eq!(
        decode(path, &format!("_ws.malformed || !ib.mad || ({warned})"), "frame.number"),
        [""; 0]
    );
}

#[test]
#[ignore = "needs opensm and tshark"]
fn tshark_decodes_the_smps_of_a_sweep() {
    let subnet = Subnet::new(false);
    let path = subnet.file("sweep.pcap");
    capture(&subnet.instance, &path, || {
        let opensm = subnet.start_opensm(MANAGER, "");
        subnet.instance.set_link(subnet.active_nodes().0.port.attr.guid, false).unwrap();
        system_tests::eventually("OpenSM has the trap", || opensm.log().contains("num:128"));
    });
    assert_well_formed(&path);
    let answers = "ib.mad.method == 0x81 && ib.smpdirected.hoppointer == 1 && ib.lrh.vl == 15";
    let nodes = decode(
        &path,
        &format!("{answers} && ib.nodeinfo.portguid"),
        "ib.nodeinfo.portguid ib.nodeinfo.nodetype ib.nodeinfo.numports ib.nodeinfo.localportnum ib.smpdirected.hopcount",
    );
    for node in ["0x021b00000000ff00 0x02 0x04 0x02 0x01", "0x021b000000000201 0x01 0x02 0x01 0x02"]
    {
        assert!(nodes.contains(&node.to_owned()), "{node}");
    }
    let lid = subnet.vstat()[3]["port_lid"].as_u64().unwrap();
    let states = decode(
        &path,
        &format!("{answers} && ib.portinfo.lid == {lid}"),
        "ib.portinfo.portstate ib.portinfo.mtucap",
    );
    assert!(
        ["0x02 0x05", "0x03 0x05", "0x04 0x05"]
            .map(|state| states.iter().position(|seen| seen == state).unwrap())
            .is_sorted()
    );
    let trap = decode(
        &path,
        "ib.mad.method == 5",
        "ib.notice.trapnumberdeviceid ib.notice.producertypevendorid",
    );
    assert_eq!(trap, ["0x0080 0x000002"]);
}

#[test]
#[ignore = "needs tshark"]
fn tshark_decodes_sa_records_and_rmpp_segments() {
    let subnet = Subnet::new(true);
    let (path, (a, b)) = (subnet.file("sa.pcap"), subnet.active_nodes());
    let administrator = a.adapter.subnet_administrator(a.port.attr.number).unwrap();
    capture(&subnet.instance, &path, || {
        administrator.path_to(b.port.gids[0]).unwrap().unwrap();
        let broadcast = Gid(0xff12_401b_ffff_0000_0000_0000_ffff_ffff_u128.to_be_bytes());
        administrator.join(broadcast, 1).unwrap().end().unwrap();
        let service = ServiceRecord {
            id: 0x1234.into(),
            pkey: u16::MAX.into(),
            lease_seconds: 60.into(),
            ..Default::default()
        };
        administrator.register_service(&service).unwrap().end().unwrap();
        assert_eq!(administrator.nodes().unwrap().len(), 5);
        // Its answer follows the acknowledgement of the table's last segment.
        administrator.query::<ibal::mad::ClassPortInfo>(Query::ClassPortInfo).unwrap();
    });
    assert_well_formed(&path);
    let fields = "ib.pathrecord.dgid ib.pathrecord.dlid ib.pathrecord.slid ib.pathrecord.p_key ib.pathrecord.mtu ib.pathrecord.rate";
    assert_eq!(
        decode(&path, "ib.mad.method == 0x92 && ib.pathrecord.dgid", fields),
        ["fe80::21b:0:0:202 0x0005 0x0002 0xffff 0x05 0x07"]
    );
    let fields = "ib.mcmemberrecord.mgid ib.mcmemberrecord.mlid ib.mcmemberrecord.q_key ib.mcmemberrecord.joinstate";
    assert_eq!(
        decode(&path, "ib.mad.method == 0x81 && ib.mcmemberrecord.mgid", fields),
        ["ff12:401b:ffff::ffff:ffff 0xc000 0x00000b1b 0x01"]
    );
    let fields = "ib.linkrecord.serviceid ib.linkrecord.servicegid ib.linkrecord.servicelease";
    assert_eq!(
        decode(&path, "ib.mad.method == 0x81 && ib.mad.attributeid == 0x31", fields),
        ["0x0000000000001234 fe80::21b:0:0:101 0x0000003c"]
    );

    // Five records of 112 bytes make three segments, each of which counts its SA header of 20 bytes.
    // Wireshark shows the lowest bit of the response time, 8, among the flags.
    let fields = "ib.rmpp.segmentnumber ib.rmpp.rmppflags ib.rmpp.payloadlength";
    let mut segments = decode(&path, "ib.mad.attributeid == 0x11 && ib.rmpp.rmpptype == 1", fields);
    segments.sort();
    segments.dedup();
    assert_eq!(
        segments,
        ["0x00000001 0x0b 0x0000026c", "0x00000002 0x09 0x00000000", "0x00000003 0x0d 0x000000b4"]
    );
    let acknowledged = decode(
        &path,
        "ib.mad.attributeid == 0x11 && ib.rmpp.rmpptype == 2",
        "ib.rmpp.segmentnumber ib.lrh.dlid",
    );
    assert!(
        ["0x00000001 1", "0x00000003 1"]
            .iter()
            .all(|ack| acknowledged.iter().any(|seen| seen == ack))
    );
}
