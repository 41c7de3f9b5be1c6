//! The values under `Parameters`.

use ibal::LinkState;
use system_tests::Bed;

use crate::{DEFAULT_CHILDREN, errors, paths, ports};

const REG_SZ: u32 = 1;
const REG_BINARY: u32 = 3;
const REG_DWORD: u32 = 4;
const REG_MULTI_SZ: u32 = 7;
const REG_QWORD: u32 = 11;

pub const NUMBERS: [&str; 14] = [
    "DpcBudgetMicroseconds",
    "IbalDebugFlags",
    "IbalDebugLevel",
    "MaxLockedMegabytes",
    "MaxQueueMegabytes",
    "MaxTotalLockedMegabytes",
    "MaxTotalQueueMegabytes",
    "ReportPortNIC",
    "SmiPollInterval",
    "SoftAdapters",
    "SoftPorts",
    "SoftStrict",
    "SoftSubnetManager",
    "SoftWinOfedIds",
];

#[track_caller]
fn assert_reported(bed: &Bed, names: &[&str]) {
    let errors = errors(bed);
    assert_eq!(errors.len(), names.len(), "{errors:#?}");
    for name in names {
        let sentence = format!("registry value {name} is ignored: ");
        assert!(errors.iter().any(|error| error.contains(&sentence)), "no {name} in {errors:#?}");
    }
}

#[test]
fn the_fabric_has_the_size_that_is_asked_for() {
    for (adapters, each) in [(1, 1), (3, 2), (16, 4)] {
        let bed =
            Bed::with(|config| config.dword("softadapters", adapters).dword("SOFTPORTS", each));
        assert_eq!(bed.instance().adapters().unwrap().len(), adapters as usize);
        assert_eq!([ports(&bed).len(), bed.children().len()], [(adapters * each) as usize; 2]);
        assert_reported(&bed, &[]);
    }
}

#[test]
fn without_the_built_in_manager_ports_wait_in_init() {
    let bed = Bed::with(|config| config.dword("SoftSubnetManager", 0));
    let attributes = bed.instance().first_adapter().unwrap().query().unwrap();
    assert!(attributes.ports.iter().all(|port| port.attr.link_state == LinkState::Init));
    assert_eq!(paths(&bed), DEFAULT_CHILDREN);
}

#[test]
fn the_trace_settings_apply() {
    let bed = Bed::with(|config| config.dword("IbalDebugLevel", 3).dword("IbalDebugFlags", 0x82));
    let state = bed.instance().control_trace(None, None).unwrap();
    assert_eq!((state.level, state.flags), (3, 0x82));
}

#[test]
fn a_number_of_any_other_type_or_length_is_reported_and_stops_nothing() {
    let huge = vec![1; 300_000];
    for (kind, data) in [
        (REG_SZ, &b"3\0\0\0"[..]),
        (REG_BINARY, &[3, 0, 0, 0]),
        (REG_QWORD, &[3, 0, 0, 0, 0, 0, 0, 0]),
        (REG_DWORD, &[3]),
        (REG_DWORD, &[]),
        (REG_DWORD, &huge),
    ] {
        let bed = Bed::with(|config| {
            NUMBERS.iter().fold(config, |config, name| config.value(name, kind, data))
        });
        assert_reported(&bed, &NUMBERS);
        assert_eq!(paths(&bed), DEFAULT_CHILDREN);
    }
}

#[test]
fn a_number_out_of_range_is_reported_with_its_range() {
    let bed = Bed::with(|config| {
        config
            .dword("SoftAdapters", 0)
            .dword("SoftPorts", 257)
            .dword("DpcBudgetMicroseconds", 10_001)
    });
    assert_reported(&bed, &["SoftAdapters", "SoftPorts", "DpcBudgetMicroseconds"]);
    assert!(bed.debugger_output().contains("SoftPorts is ignored: it is not from 1 to 4"));
    assert_eq!(paths(&bed), DEFAULT_CHILDREN);
}

#[test]
fn children_can_be_turned_off() {
    let bed = Bed::with(|config| config.dword("ReportPortNIC", 0));
    assert_eq!((ports(&bed).len(), bed.children().len()), (2, 0));
}

#[test]
fn partitions_come_from_the_registry_as_they_are_typed() {
    let typed = " 0X021B000000000101 : 8001-iBlue, 0x80aB-iRed ,; 021b:0000:0000:0102:1-I%s;";
    let bed =
        Bed::with(|config| config.string("PartitionKey", typed).multi_string("StaticChild", &[]));
    assert_reported(&bed, &[]);
    assert_eq!(
        paths(&bed),
        [
            r"IBA\SoftIPoIBP\0101000000001b02-8001-iBlue",
            r"IBA\SoftIPoIBP\0101000000001b02-80ab-iRed",
            r"IBA\SoftIPoIBP\0201000000001b02-0001-I%s",
        ]
    );
}

const PART_MAN: &str =
    r"\Registry\Machine\System\CurrentControlSet\Services\ibbus\Parameters\PartitionKey";

#[test]
fn the_partitions_that_part_man_stored_join_our_own() {
    // It writes the GUID's bytes in reverse, and no terminator.
    let stored = "0x101000000001B02:0x8001-iBlue,0x8002-iRed;0x201000000001B02:0x8001-iBlue;";
    let stored: Vec<_> = stored.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let bed = Bed::with(|config| {
        config
            .value(PART_MAN, REG_SZ, &stored)
            .string("PartitionKey", "0x101000000001B02:8001-iBlue,8003-iOurs")
            .multi_string("StaticChild", &[])
    });
    assert_reported(&bed, &[]);
    assert_eq!(
        paths(&bed),
        [
            r"IBA\SoftIPoIBP\0101000000001b02-8001-iBlue",
            r"IBA\SoftIPoIBP\0101000000001b02-8002-iRed",
            r"IBA\SoftIPoIBP\0101000000001b02-8003-iOurs",
            r"IBA\SoftIPoIBP\0201000000001b02-8001-iBlue",
        ]
    );
}

#[test]
fn a_wrong_entry_of_part_man_is_reported_with_its_key() {
    let bed = Bed::with(|config| config.string(PART_MAN, "0x101000000001B02:0x8001-eth;"));
    assert_reported(&bed, &[r"Services\ibbus\Parameters\PartitionKey"]);
    assert_eq!(paths(&bed), DEFAULT_CHILDREN);
}

#[test]
fn a_malformed_entry_is_quoted_and_costs_no_other_its_child() {
    let typed = format!("21b000000000101:8001-iBlue,%n%s-iBad;{}:8001-iLong", "f".repeat(5000));
    let bed = Bed::with(|config| config.string("PartitionKey", &typed));
    assert_reported(&bed, &["PartitionKey"; 2]);
    assert!(bed.debugger_output().contains("\"%n%s-iBad\" in registry value PartitionKey"));
    assert_eq!(bed.children().len(), 3);
}

#[test]
fn a_static_child_is_described_by_its_subkey() {
    let bed = Bed::with(|config| {
        config
            .dword("SoftPorts", 1)
            .multi_string("StaticChild", &["Xsigo"])
            .string(r"Xsigo\DeviceId", r"IBA\XsigoBus")
            .multi_string(r"Xsigo\HardwareId", &[r"IBA\XsigoBus&REV_1", r"IBA\XsigoBus"])
            .multi_string(r"Xsigo\CompatibleId", &[r"IBA\SID_0000000002139702"])
            .string(r"Xsigo\Description", "Bus für Xsigo 🚌")
            .string(r"Xsigo\PartitionKey", "0X8005")
    });
    assert_reported(&bed, &[]);
    assert_eq!(paths(&bed), [r"IBA\XsigoBus\0101000000001b02-8005-Xsigo"]);
    let child = &bed.children()[0];
    assert_eq!(child.hardware_ids, [r"IBA\XsigoBus&REV_1", r"IBA\XsigoBus"]);
    assert_eq!(child.compatible_ids, [r"IBA\SID_0000000002139702"]);
    assert_eq!(child.description, "Bus für Xsigo 🚌");
}

#[test]
fn a_wrong_subkey_is_reported_and_gives_no_child() {
    let bed = Bed::with(|config| {
        config
            .multi_string("StaticChild", &["Spaced", "Missing", r"\Odd", "Typed", "IPoIB"])
            .string(r"Spaced\DeviceId", r"IBA\Two words")
            .dword(r"Typed\DeviceId", 1)
            .dword("PartitionKey", 0x8001)
    });
    assert!(errors(&bed).len() >= 5);
    for name in [r"Spaced\DeviceId", r"Typed\DeviceId", "Missing", r"\Odd", "PartitionKey"] {
        assert!(errors(&bed).iter().any(|error| error.contains(name)), "{name}");
    }
    assert_eq!(paths(&bed), DEFAULT_CHILDREN);
}

#[test]
fn text_needs_no_terminator_and_may_have_an_odd_length() {
    let bed = Bed::with(|config| {
        config.value("StaticChild", REG_MULTI_SZ, b"I\0P\0o\0I\0B\0x").value(
            "PartitionKey",
            REG_SZ,
            &[],
        )
    });
    assert_reported(&bed, &[]);
    assert_eq!(paths(&bed), DEFAULT_CHILDREN);
}
