//! OpenSM as the manager of the software switch and its adapters.

use ibal::mad::smp::{LinearForwardingTable, Smp};
use ibal::mad::{Attribute, Method};
use ibal::{
    CompletionStatus, Connection, Guid, Interface, LinkState, MadAddress, MadMode, OutgoingMad,
    PnpClass, PnpEvent, PnpWatch, QpType, Work,
};
use system_tests::{PATIENCE, QKEY, connect_with, eventually};

use crate::subnet::{MANAGER, Subnet, errors_in};

/// The changes of state that `watch` reports for `port`, up to and including `last`.
fn states_until(watch: &mut PnpWatch, port: Guid, last: PnpEvent) -> Vec<PnpEvent> {
    use PnpEvent::*;
    let mut states = Vec::new();
    while states.last() != Some(&last) {
        let notice =
            watch.next(PATIENCE).unwrap().unwrap_or_else(|| panic!("no {last} after {states:?}"));
        if notice.guid == Some(port)
            && matches!(notice.event, PortDown | PortInit | PortArmed | PortActive)
        {
            states.push(notice.event);
        }
    }
    states
}

const COMING_UP: [PnpEvent; 3] = [PnpEvent::PortInit, PnpEvent::PortArmed, PnpEvent::PortActive];

#[test]
#[ignore = "needs opensm"]
fn opensm_brings_the_subnet_up_and_traffic_follows_its_lids_and_routes() {
    let subnet = Subnet::new(false);
    let (first, last) = subnet.bed.nodes();
    assert_eq!((last.port.attr.link_state, last.port.attr.lid), (LinkState::Init, 0));
    // LIDs that nothing in the driver would choose, as if OpenSM had given them out before.
    let lids = format!(
        "{:#018x} 0x0140 0x0140\n\n{:#018x} 0x0777 0x0777\n",
        first.port.attr.guid.get(),
        last.port.attr.guid.get()
    );
    std::fs::write(subnet.file("guid2lid"), lids).unwrap();
    let mut watches = [&first, &last]
        .map(|node| (subnet.instance.watch(PnpClass::Port).unwrap(), node.port.attr.guid));

    let mut opensm = subnet.start_opensm(MANAGER, "");
    for (watch, port) in &mut watches {
        assert_eq!(states_until(watch, *port, PnpEvent::PortActive), COMING_UP);
    }
    let (a, b) = subnet.active_nodes();
    assert_eq!((a.port.attr.lid, b.port.attr.lid), (0x140, 0x777));
    subnet.assert_traffic_flows();
    let route = subnet.run("0/1", "ibtracert 0x140 0x777");
    assert!(
        route.contains("[1] -> switch port {0x021b00000000ff00}[1]")
            && route.contains("[4] -> ca port {0x021b000000000202}[2]")
    );
    opensm.assert_content();

    // With the block of OpenSM's table that holds the route wiped, the same traffic stops.
    let mut wipe = Smp::new(Method::SET, LinearForwardingTable::ID, 0x777 / 64).directed(&[1]);
    wipe.data.fill(0xff);
    let service = a
        .adapter
        .mad_service(a.port.attr.number, Interface::Subnet, MadMode::Default, None)
        .unwrap();
    service.call(OutgoingMad::new(&wipe, MadAddress::DIRECTED).awaiting(PATIENCE, 0)).unwrap();
    let (near, far) = (a.qp(QpType::ReliableConnected), b.qp(QpType::ReliableConnected));
    connect_with((&a, &near), (&b, &far), |connection| Connection { ack_timeout: 8, ..connection });
    near.post(Work::write(1, a.memory.segment(..8), b.memory.remote(0))).unwrap();
    a.expect(1, CompletionStatus::TimeoutRetryErr);
}

#[test]
#[ignore = "needs opensm"]
fn multicast_follows_the_tree_that_opensm_builds() {
    let subnet = Subnet::new(false);
    let mut opensm = subnet.start_opensm(MANAGER, "");
    let (a, b) = subnet.active_nodes();
    let [first, second] =
        [&a, &b].map(|node| node.adapter.subnet_administrator(node.port.attr.number).unwrap());
    let mut group = ibal::mad::sa::McMemberRecord::default();
    (group.qkey, group.pkey) = (QKEY.into(), u16::MAX.into());
    let created = first.create_group(&group).unwrap();
    let (mgid, mlid) = (created.record.mgid, created.record.mlid.get());
    let (sender, receiver) = (a.datagram_qp(), b.datagram_qp());
    let _attachment = receiver.attach(mgid, mlid).unwrap();
    receiver.post_recv(2, b.memory.segment(..)).unwrap();
    let grh =
        Some(ibal::GlobalRoute { dest_gid: mgid, src_gid: a.port.gids[0], ..Default::default() });
    let route =
        a.pd.create_av(&ibal::AvAttr { grh, ..ibal::AvAttr::new(a.port.attr.number, mlid) })
            .unwrap();
    let arrives = || {
        sender.post(Work::send(1, a.memory.segment(..8)).to(&route, 0xff_ffff, QKEY)).unwrap();
        a.success(1);
        b.cq.wait(system_tests::GLANCE).unwrap().is_some()
    };
    assert!(!arrives());
    let _joined = second.join(mgid, 1).unwrap();
    eventually("OpenSM has routed the group", arrives);
    opensm.assert_content();
}

#[test]
#[ignore = "needs opensm"]
fn a_pulled_cable_is_recovered_from() {
    let subnet = Subnet::new(false);
    let mut opensm = subnet.start_opensm(MANAGER, "");
    let (a, b) = subnet.active_nodes();
    let (port, administrator) =
        (b.port.attr.guid, a.adapter.subnet_administrator(a.port.attr.number).unwrap());
    let mut watch = subnet.instance.watch(PnpClass::Port).unwrap();
    states_until(&mut watch, port, PnpEvent::PortActive);

    subnet.instance.set_link(port, false).unwrap();
    assert_eq!(states_until(&mut watch, port, PnpEvent::PortDown), [PnpEvent::PortDown]);
    eventually("OpenSM has dropped the port", || {
        opensm.log().contains("Removed port with GUID:0x021b000000000202")
    });
    assert_eq!(administrator.path_to_port(port).unwrap(), None);
    assert!(opensm.log().contains("Received Generic Notice type:1 num:128"));

    subnet.instance.set_link(port, true).unwrap();
    assert_eq!(states_until(&mut watch, port, PnpEvent::PortActive), COMING_UP);
    assert_eq!(administrator.path_to_port(port).unwrap().unwrap().dlid, b.port.attr.lid);
    subnet.assert_traffic_flows();
    opensm.assert_content();
}

#[test]
#[ignore = "needs opensm"]
fn a_killed_opensm_is_replaced_on_the_same_port_and_on_another() {
    let subnet = Subnet::new(false);
    let mut opensm = subnet.start_opensm(MANAGER, "");
    let (a, b) = subnet.active_nodes();
    let administrator = a.adapter.subnet_administrator(a.port.attr.number).unwrap();
    for (host, index) in [(MANAGER, 1), ("1/1", 2)] {
        opensm.assert_content();
        drop(opensm);
        subnet.assert_traffic_flows();
        let hasty =
            administrator.clone().patience(system_tests::GLANCE, 0).path_to_port(b.port.attr.guid);
        assert_eq!(system_tests::refusal(hasty), ibal::Status::Timeout);

        opensm = subnet.start_opensm(host, "");
        let ports = subnet.vstat();
        assert!(ports.iter().all(|port| port["sm_lid"] == ports[index]["port_lid"]));
        assert_eq!(
            administrator.path_to_port(b.port.attr.guid).unwrap().unwrap().dlid,
            b.port.attr.lid
        );
        subnet.assert_traffic_flows();
    }
    opensm.assert_content();
}

#[test]
#[ignore = "needs opensm"]
fn opensm_sets_partitions_and_path_bits() {
    let subnet = Subnet::new(false);
    let guid = subnet.bed.nodes().1.port.attr.guid.get();
    let partitions = format!("Default=0x7fff : ALL=full ;\nStorage=0x0042 : {guid:#018x}=full ;\n");
    std::fs::write(subnet.file("partitions.conf"), partitions).unwrap();
    let mut opensm = subnet.start_opensm(MANAGER, "--lmc 2 --Pconfig partitions.conf");
    let (a, b) = subnet.active_nodes();
    assert!(b.port.pkeys.contains(&0x8042) && !a.port.pkeys.contains(&0x8042));
    assert_eq!((b.port.attr.lmc, b.port.attr.lid % 4), (2, 0));
    let by_last_lid = subnet.run("0/1", &format!("smpquery nodeinfo {}", b.port.attr.lid + 3));
    assert!(by_last_lid.contains(&format!("{guid:#018x}")));
    subnet.assert_traffic_flows();
    opensm.assert_content();
}

#[test]
#[ignore = "needs opensm"]
fn opensm_stands_by_while_the_built_in_manager_runs() {
    let subnet = Subnet::new(true);
    let before = subnet.vstat();
    let opensm = subnet.start_opensm(MANAGER, "");
    let log = opensm.log();
    print!("{log}");
    assert!(log.contains("Entering STANDBY state") && errors_in(&log).is_empty());
    assert!(
        subnet
            .vstat()
            .iter()
            .zip(&before)
            .all(|(port, before)| port["sm_lid"] == 1 && port["port_lid"] == before["port_lid"])
    );
    assert!(subnet.run("0/1", "sminfo").contains("priority 15 state 3 SMINFO_MASTER"));
}

#[test]
#[ignore = "needs opensm"]
fn the_check_of_the_log_catches_an_error() {
    let subnet = Subnet::new(false);
    let opensm = subnet.start_opensm(MANAGER, "");
    let (a, _) = subnet.active_nodes();
    let administrator = a.adapter.subnet_administrator(a.port.attr.number).unwrap();
    assert!(administrator.join(ibal::Gid([0xff; 16]), 1).is_err());
    assert_eq!(errors_in(&opensm.log()).len(), 1, "{}", opensm.log());
}
