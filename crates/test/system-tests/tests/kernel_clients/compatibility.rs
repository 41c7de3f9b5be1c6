//! Keeps `docs/reference/compatibility.md` in step with the driver.

use std::collections::BTreeSet;

use ibal::Status;
use system_tests::storage::{offer, sweeping};
use system_tests::{Bed, eventually};
use testbed::Config;
use zerocopy::IntoBytes;

use crate::client::*;

const PAGE: &str = include_str!("../../../../../docs/reference/compatibility.md");

type Names = BTreeSet<String>;

/// The names in a section's table: all of them, and those that are not missing.
fn listed(page: &str, heading: &str) -> (Names, Names) {
    let section = page.split("\n## ").find(|section| section.starts_with(heading)).expect(heading);
    let (mut all, mut present) = (Names::new(), Names::new());
    for row in section.lines().filter(|line| line.starts_with("| `")) {
        let [_, names, state, notes, _] = row.split('|').map(str::trim).collect::<Vec<_>>()[..]
        else {
            panic!("{row} does not have three cells")
        };
        assert!(
            state == "supported"
                || (["different", "missing"].contains(&state) && !notes.is_empty()),
            "{row}"
        );
        for name in names.split(", ").map(|name| name.trim_matches('`')) {
            assert!(all.insert(name.into()), "{name} is listed twice");
            present.extend((state != "missing").then(|| name.into()));
        }
    }
    (all, present)
}

/// The names on which a section and the driver disagree. `served` is given all that are listed.
fn disputes(page: &str, heading: &str, served: impl FnOnce(Names) -> Names) -> Vec<String> {
    let (all, present) = listed(page, heading);
    served(all).symmetric_difference(&present).cloned().collect()
}

#[track_caller]
fn check(heading: &str, served: impl FnOnce(Names) -> Names) {
    assert_eq!(disputes(PAGE, heading, served), [""; 0], "under {heading:?}");
}

fn served_ioctls(_: Names) -> Names {
    let originals = al_ioctl::served().filter(|(code, _)| *code < 0x003B_2000);
    originals.map(|(_, name)| name.into()).collect()
}

#[test]
fn the_ioctls_are_those_of_the_dispatch_table() {
    check("Ioctls", served_ioctls);
    let added = al_ioctl::served().filter(|(code, _)| *code >= 0x003B_2000);
    check("Added ioctls", |_| added.map(|(_, name)| name.into()).collect());
}

#[test]
fn a_wrong_page_is_caught() {
    let page =
        PAGE.replace("`IOC_LIST` | missing", "`IOC_LIST` | supported").replace("`OPEN_CA`, ", "");
    assert_eq!(
        disputes(&page, "Ioctls", served_ioctls),
        ["IOC_DEVICE_CREATE", "IOC_LIST", "OPEN_CA"]
    );
}

#[test]
fn the_slots_are_those_of_the_loaded_table() {
    let bed = Bed::boot();
    let k = Client::of(&bed, 0);
    assert_eq!(al!(k, Via::Dispatch, subscribe()), Err(Status::Unsupported));
    check("Slots", |all| {
        assert_eq!(all, al_abi::SLOTS.iter().map(|(name, _)| (*name).into()).collect());
        all.into_iter().filter(|name| k.slot(name) != k.slot("subscribe")).collect()
    });
}

/// A machine with WinOFED's IDs, whose last child is an I/O unit.
fn with_unit(configure: impl FnOnce(Config) -> Config) -> (Client, Bed) {
    let bed = Bed::with(|config| configure(sweeping(config).dword("SoftWinOfedIds", 1)));
    let (k, ports) = (Client::of(&bed, 0), bed.children().len());
    offer(&k, k.h_ca, 1, 1).unwrap();
    eventually("the unit is a child", || bed.children().len() > ports);
    (k, bed)
}

#[test]
fn the_interfaces_are_those_that_a_query_finds() {
    let (_target, bed) = &with_unit(|config| config);
    let child = &bed.children()[0];
    let is_found = |name: &String| {
        let (written, version) = match name.as_str() {
            "GUID_IB_AL_INTERFACE" => (0x96234e89_496f_4dfb_aa90_fce82bcec8a8, 19),
            "GUID_IB_CI_INTERFACE" => (0x9b617d6b_65ab_4fe5_9601_555271f7534d, 5),
            "GUID_INFINIBAND_INTERFACE_CM" => (0x6a11d060_8957_49e6_be2a_01edf1bd22b3, 0x101),
            "GUID_RDMA_INTERFACE_VERBS" => (0xf0ebae86_edb5_4b40_a10a_44d5db3b964e, 0x207),
            "GUID_IBAT_INTERFACE" => (0x6497b483_e13e_4887_97ce_1f0ee1d5ff7b, 4),
            "GUID_IPOIB_INTERFACE_DATA" => (0xb40ddb48_5710_487a_b812_6daf56c7f423, 10),
            "GUID_IOU_INTERFACE_DATA" => (0xc78f0228_e564_4d46_8a4b_295030414c1a, 4),
            _ => panic!("the test does not know {name}"),
        };
        let guid = al_abi::guid(written);
        let table = if name.ends_with("_DATA") {
            let (index, size) = match name.contains("IOU") {
                true => (bed.children().len() - 1, size_of::<al_abi::IouData>()),
                false => (0, size_of::<al_abi::IpoibData>()),
            };
            let shape = ((&guid).word(), version, size as u16);
            query_child(bed, index, |data| (data.r#type, data.version, data.size) = shape)
                .inspect(|(_, data)| {
                    assert!(data.as_bytes().iter().any(|&it| it != 0), "{name} is empty")
                })
                .map(|(table, _)| table)
        } else {
            let adjust = |request: &mut testbed::native::InterfaceQuery| {
                (request.guid, request.version) = (guid, version)
            };
            query(&bed.system(), adjust, |cpu, request| cpu.query_device(child.parent, request))
        };
        // ibbus keeps a reference of its own for a CM table, and the machine has to unload.
        let references = if name.ends_with("_CM") { 2 } else { 1 };
        table.inspect(|table| (0..references).for_each(|_| table.release())).is_ok()
    };
    check("Interfaces", |all| all.into_iter().filter(is_found).collect());
}

#[test]
fn the_registry_values_are_those_that_the_driver_reads() {
    const REG_BINARY: u32 = 3;
    // A value that is read is reported for its wrong type.
    let is_read = |name: &String| {
        let bed = Bed::with(|config| config.without_device().value(name, REG_BINARY, &[1]));
        bed.debugger_output().contains(name.rsplit('\\').next().unwrap())
    };
    check("Registry values", |all| all.into_iter().filter(is_read).collect());
}

#[test]
fn the_ids_are_those_of_the_children_and_of_the_inf() {
    let port = Bed::boot().nodes().0.port.attr.guid.get();
    let partition = format!("{port:x}:8001-iP");
    let (_target, bed) = &with_unit(|config| config.string("PartitionKey", &partition));
    let ids = (bed.children().into_iter())
        .flat_map(|it| [vec![it.device_id], it.hardware_ids, it.compatible_ids]);
    // A unit's hardware IDs are made of its vendor's numbers, so no row can list them.
    check("Children's IDs", |_| ids.flatten().filter(|id| !id.starts_with(r"IBA\V")).collect());

    let models = include_str!("../../../../../inf/ibbus-filter.inx").lines();
    let ids = models.filter_map(|line| Some(line.strip_prefix("%Filter%")?.split_once(", ")?.1));
    check("Adapters' IDs", |_| {
        ids.map(|id| id.trim_start_matches(r"PCI\VEN_15B3&").into()).collect()
    });
}
