//! OpenSM's own test of a subnet administrator, against the built-in one.

use std::fs;

use crate::subnet::Subnet;

/// Runs a flow. Gives whether it passed, and its log.
fn try_flow(subnet: &Subnet, flow: &str) -> (bool, String) {
    let words = format!("osmtest -t 2000 -d2 -l osmtest.log -i inventory -f {flow}");
    fs::write(subnet.file("osmtest.log"), "").unwrap();
    let (succeeded, output) = subnet.try_run_with_tables(&words);
    let log = fs::read_to_string(subnet.file("osmtest.log")).unwrap();
    (succeeded && output.contains(" PASS"), log)
}

/// The log holds errors even so, since the flows make bad requests.
#[track_caller]
fn pass(subnet: &Subnet, flow: &str) {
    let (passed, log) = try_flow(subnet, flow);
    assert!(passed, "{log}\nflow {flow} has failed");
}

#[test]
#[ignore = "needs opensm"]
fn osmtest_makes_an_inventory_of_the_whole_subnet_and_validates_it() {
    let subnet = Subnet::new(true);
    pass(&subnet, "c");
    let inventory = fs::read_to_string(subnet.file("inventory")).unwrap();
    let count = |kind| inventory.matches(&format!("DEFINE_{kind}\n")).count();
    assert_eq!(["NODE", "PORT", "LINK", "PATH"].map(count), [5, 9, 8, 25]);
    pass(&subnet, "v");
}

#[test]
#[ignore = "needs opensm"]
fn osmtest_notices_a_subnet_that_differs_from_its_inventory() {
    let subnet = Subnet::new(true);
    pass(&subnet, "c");
    subnet.instance.set_link(subnet.bed.nodes().1.port.attr.guid, false).unwrap();
    let (passed, log) = try_flow(&subnet, "v");
    assert!(!passed && log.contains("Missing node"), "{log}");
}

#[test]
#[ignore = "needs opensm"]
fn osmtest_passes_its_flow_of_services() {
    pass(&Subnet::new(true), "s");
}

/// Mode 3 also creates groups until it is refused.
#[test]
#[ignore = "needs opensm"]
fn osmtest_passes_its_flows_of_multicast_groups() {
    let subnet = Subnet::new(true);
    pass(&subnet, "m -M 1");
    pass(&subnet, "m -M 3");
}

/// This is flows v and s, and a request with a wrong SM_Key, which must get no answer. It ends at flow e, which
/// Debian's build leaves empty.
#[test]
#[ignore = "needs opensm"]
fn osmtest_passes_all_validations() {
    let subnet = Subnet::new(true);
    pass(&subnet, "c");
    pass(&subnet, "a");
}
