//! The driver as an administrator meets it: its INFs, registry values, children and control device.

mod children;
mod control_device;
mod event_log;
mod inf;
mod registry;

use ibal::{Guid, Partition};
use system_tests::Bed;

/// The GUID of each port of the machine.
fn ports(bed: &Bed) -> Vec<Guid> {
    let instance = bed.instance();
    let adapters = instance.adapters().unwrap().into_iter();
    let ports =
        adapters.flat_map(|guid| instance.open_adapter(guid).unwrap().query().unwrap().ports);
    ports.map(|port| port.attr.guid).collect()
}

/// The device instance path of each child, in alphabetical order.
fn paths(bed: &Bed) -> Vec<String> {
    let children = bed.children().into_iter();
    let mut paths: Vec<_> =
        children.map(|c| format!(r"{}\{}", c.device_id, c.instance_id)).collect();
    paths.sort();
    paths
}

/// The errors that the driver has printed.
fn errors(bed: &Bed) -> Vec<String> {
    bed.debugger_output()
        .lines()
        .filter(|line| line.contains("!ERROR!"))
        .map(String::from)
        .collect()
}

fn partition(pkey: u16, name: &str) -> Partition {
    Partition { pkey, name: name.into() }
}

/// The paths of the children that the default settings give.
const DEFAULT_CHILDREN: [&str; 2] =
    [r"IBA\SoftIPoIB\0101000000001b02-ffff-IPoIB", r"IBA\SoftIPoIB\0201000000001b02-ffff-IPoIB"];
