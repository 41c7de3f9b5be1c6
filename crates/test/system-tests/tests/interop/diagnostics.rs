//! The programs of infiniband-diags, whose values must agree with `vstat`'s.

use serde_json::Value;
use system_tests::{PATIENCE, eventually};

use crate::subnet::{MANAGER, Subnet, field, guid, number};

/// Runs `test` on a subnet that OpenSM has configured, and on one of the built-in manager's.
fn under_each_manager(test: impl Fn(&Subnet, &[Value])) {
    for built_in in [false, true] {
        let subnet = Subnet::new(built_in);
        let mut opensm = (!built_in).then(|| subnet.start_opensm(MANAGER, ""));
        subnet.active_nodes();
        test(&subnet, &subnet.vstat());
        opensm.iter_mut().for_each(|opensm| opensm.assert_content());
    }
}

#[test]
#[ignore = "needs opensm and infiniband-diags"]
fn ibnetdiscover_finds_every_port_behind_the_switch() {
    under_each_manager(|subnet, ports| {
        let topology = subnet.run("1/1", "ibnetdiscover");
        assert!(
            topology.contains("Switch\t4 \"S-021b00000000ff00\"\t\t# \"ibbus software switch\"")
        );
        assert_eq!(topology.matches("\nCa\t2 ").count(), 2);
        for (port, cable) in ports.iter().zip(1..) {
            let (node, port_guid) = (guid(&port["node_guid"]), number(&guid(&port["port_guid"])));
            let start = format!("[{cable}]\t\"H-{}\"[{}]({port_guid:x})", &node[2..], port["port"]);
            let line = topology.lines().find(|line| line.starts_with(&start)).expect(&start);
            assert!(
                line.ends_with(&format!("lid {} 4xQDR", port["port_lid"])) && port["rate"] == 40.0,
                "{port}"
            );
        }
    });
}

#[test]
#[ignore = "needs opensm and infiniband-diags"]
fn smpquery_agrees_by_lid_and_by_directed_route() {
    under_each_manager(|subnet, ports| {
        let switch = field(&subnet.run("0/1", "smpquery -D portinfo 0,1 0"), "Lid").to_owned();
        for (index, target) in [
            (0, "-D 0".to_owned()),
            (2, "-D 0,1,3".to_owned()),
            (3, ports[3]["port_lid"].to_string()),
            (1, format!("-c {switch} 0,2")),
        ] {
            let port = &ports[index];
            let node = subnet.run("0/1", &format!("smpquery nodeinfo {target}"));
            assert_eq!(
                [field(&node, "Guid"), field(&node, "PortGuid")],
                [guid(&port["node_guid"]), guid(&port["port_guid"])]
            );
            for (theirs, ours) in [
                ("LocalPort", "port"),
                ("VendorId", "vendor_id"),
                ("DevId", "vendor_part_id"),
                ("PartCap", "pkey_tbl_len"),
            ] {
                assert_eq!(number(field(&node, theirs)), port[ours], "{theirs} in {port}");
            }
            let info = subnet.run("0/1", &format!("smpquery portinfo {target} {}", port["port"]));
            for (theirs, ours) in [
                ("Lid", "port_lid"),
                ("SMLid", "sm_lid"),
                ("LMC", "port_lmc"),
                ("MtuCap", "max_mtu"),
                ("SubnetTimeout", "subnet_timeout"),
            ] {
                assert_eq!(number(field(&info, theirs)), port[ours], "{theirs} in {port}");
            }
            assert_eq!(
                [field(&info, "LinkState"), field(&info, "PhysLinkState")],
                ["Active", "LinkUp"]
            );
        }
    });
}

#[test]
#[ignore = "needs opensm and infiniband-diags"]
fn perfquery_reads_and_clears_the_counters() {
    under_each_manager(|subnet, ports| {
        subnet.assert_traffic_flows();
        // A port's own query stays in the port, so it changes no counter.
        let (theirs, ours) = (subnet.run("1/2", "perfquery"), subnet.vstat().remove(3));
        for (name, key) in [
            ("PortXmitData", "port_xmit_data"),
            ("PortRcvData", "port_rcv_data"),
            ("PortXmitPkts", "port_xmit_pkts"),
            ("PortRcvPkts", "port_rcv_pkts"),
            ("LinkDownedCounter", "link_down_counter"),
            ("PortXmitDiscards", "port_xmit_discard"),
        ] {
            assert_eq!(number(field(&theirs, name)), ours[key], "{name}");
        }
        let received = number(field(&theirs, "PortRcvData"));
        assert!(received > 10_000 / 4);
        // From another port it takes two MADs of 72 words each.
        let lid = &ports[3]["port_lid"];
        assert_eq!(
            number(field(
                &subnet.run("0/1", &format!("perfquery --extended {lid} 2")),
                "PortRcvData"
            )),
            received + 2 * 72
        );
        subnet.run("1/2", "perfquery --Reset_only");
        assert_eq!(subnet.vstat()[3]["port_rcv_data"], 0);
    });
}

#[test]
#[ignore = "needs opensm and infiniband-diags"]
fn ibping_is_answered_by_its_own_server_on_another_adapter() {
    under_each_manager(|subnet, ports| {
        let mut server = subnet.spawn("1/2+0x32", "ibping --Server -d -d");
        // The simulator's library crashes on a MAD that comes before the program has registered its class.
        eventually("the server is ready", || server.output().contains("umad_recv"));
        let (lid, port_guid) = (&ports[3]["port_lid"], guid(&ports[3]["port_guid"]));
        eventually("the server answers", || {
            server.assert_running();
            subnet.try_run("0/1", &format!("ibping -c 1 {lid}")).1.contains(" 1 received")
        });
        let before = subnet.vstat()[3]["port_rcv_pkts"].as_u64().unwrap();
        // A GUID makes it ask the subnet administrator for the path first.
        let output = subnet.run("0/1", &format!("ibping --flood -c 20 --Guid {port_guid}"));
        assert!(
            output.contains(&format!("(Lid {lid}) ibping statistics"))
                && output.contains("20 packets transmitted, 20 received, 0% packet loss")
        );
        assert_eq!(subnet.vstat()[3]["port_rcv_pkts"], before + 20);
    });
}

#[test]
#[ignore = "needs infiniband-diags"]
fn saquery_reads_the_built_in_administrators_records() {
    let subnet = Subnet::new(true);
    let port = subnet.vstat().remove(3);
    let node = subnet.run("0/1", &format!("saquery NodeRecord {}", port["port_lid"]));
    assert_eq!(
        [field(&node, "port_guid"), field(&node, "NodeDescription")],
        [&guid(&port["port_guid"]), "ibbus software adapter 1"]
    );
    let path = subnet.run("0/1", &format!("saquery --src-to-dst 2:{}", port["port_lid"]));
    assert_eq!(
        ["dgid", "mtu", "rate"].map(|name| field(&path, name)),
        ["fe80::21b:0:0:202", "0x85", "0x87"]
    );
    assert_eq!(field(&subnet.run("0/1", "saquery -g"), "MGID"), "ff12:401b:ffff::ffff:ffff");
}

#[test]
#[ignore = "needs infiniband-diags"]
fn saquery_reads_the_built_in_administrators_tables() {
    let subnet = Subnet::new(true);
    for (table, count, name, value) in [
        ("NodeRecord", 5, "NodeDescription", "ibbus software switch"),
        ("LinkRecord", 8, "ToLID", "2"),
        ("SwitchInfoRecord", 1, "LinearFDBTop", "0x5"),
        ("SMInfoRecord", 1, "Priority", "15"),
        ("GUIDInfoRecord", 5, "GUID 0", "0x021b00000000ff00"),
        ("--smkey 1 PKeyTableRecord", 5, "LID", "1"),
        ("LFTRecord", 1, "LID", "1"),
        ("MFTRecord", 1, "LID", "1"),
    ] {
        let (succeeded, output) = subnet.try_run_with_tables(&format!("saquery {table}"));
        assert!(succeeded);
        assert_eq!((output.matches("Record dump:").count(), field(&output, name)), (count, value));
    }
}

#[test]
#[ignore = "needs infiniband-diags"]
fn what_the_bridge_cannot_carry_fails_with_a_reason() {
    let subnet = Subnet::new(true);
    for (host, words, problem) in [
        ("9/1", "ibstat", Some("there is no port 9/1")),
        ("0/1", "saquery NodeRecord", Some("longer than ibsim's one datagram")),
        ("0/1", "smpquery -D nodeinfo 0,2", None),
    ] {
        assert!(!subnet.try_run(host, words).0, "{words}");
        assert!(
            problem.is_none_or(|problem| subnet
                .bridge
                .next_problem(PATIENCE)
                .unwrap()
                .contains(problem))
        );
    }
    subnet.run("0/1", "ibstat");
}
