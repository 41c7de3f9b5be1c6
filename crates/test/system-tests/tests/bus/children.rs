//! Child devices.

use std::collections::BTreeSet;

use ibal_abi::ntstatus::{
    INVALID_PARAMETER, NO_SUCH_DEVICE, NOT_FOUND, OBJECT_NAME_COLLISION, QUOTA_EXCEEDED,
};
use ibal_abi::request::{PkeyArray, ReqCreatePdo, ReqRemovePdo};
use ibal_abi::{DEVICE_PATH, Request};
use lower_hca::LowerHca;
use system_tests::Bed;
use testbed::{Config, Mode, Pnp};
use zerocopy::IntoBytes;

use crate::{DEFAULT_CHILDREN, partition, paths, ports};

const BLUE: &str = r"IBA\SoftIPoIBP\0201000000001b02-8001-iBlue";

fn request(bed: &Bed, partitions: &[(u16, &str)]) -> PkeyArray {
    let mut request = PkeyArray { port_guid: ports(bed)[1].get().into(), ..Default::default() };
    request.pkey_num = partitions.len() as u16;
    for (index, (pkey, name)) in partitions.iter().enumerate() {
        request.pkey_array[index] = *pkey;
        request.name[index][..name.len()].copy_from_slice(name.as_bytes());
    }
    request
}

fn serials(bed: &Bed) -> Vec<u64> {
    bed.children().iter().map(|child| child.serial).collect()
}

#[test]
fn each_port_has_a_child() {
    let bed = Bed::boot();
    assert_eq!(paths(&bed), DEFAULT_CHILDREN);
    for (child, port) in bed.children().iter().zip(1..) {
        assert_eq!(child.hardware_ids, [r"IBA\SoftIPoIB"]);
        assert_eq!(child.compatible_ids, [r"IBA\SoftPort"]);
        assert_eq!(child.description, "OpenIB IPoIB Adapter");
        assert_eq!(child.location, format!("port {port}"));
        assert!(child.unique_id && child.silent_install && !child.removable);
    }
}

/// The device, hardware and compatible IDs of the first adapter's children, after a partition's
/// has joined them.
fn ids_with_a_partition(bed: &Bed) -> BTreeSet<String> {
    bed.instance().add_partitions(ports(bed)[0], &[partition(0x8001, "iBlue")]).unwrap();
    let children = bed.children().into_iter();
    children
        .flat_map(|it| [vec![it.device_id], it.hardware_ids, it.compatible_ids])
        .flatten()
        .collect()
}

const WINOFED_IDS: [&str; 3] = [r"IBA\IPoIB", r"IBA\IPoIBP", r"IBA\SID_1000066a00020000"];

/// Windows comes with an IPoIB driver, which such an ID would start.
#[test]
fn the_children_of_a_software_port_have_winofeds_ids_only_if_asked() {
    for is_asked in [false, true] {
        let bed = Bed::with(|config| {
            let config = if is_asked { config.dword("SoftWinOfedIds", 1) } else { config };
            config.multi_string("StaticChild", &["IPoIB"])
        });
        let ids = ids_with_a_partition(&bed);
        assert_eq!(WINOFED_IDS.map(|id| ids.contains(id)), [is_asked; 3], "{ids:?}");
    }
}

#[test]
fn the_children_of_a_real_adapter_have_winofeds_ids() {
    let bed = Bed::with(Config::without_device);
    assert!(bed.pnp_on(bed.device(LowerHca::new(1)), Pnp::Add).is_success());
    assert_eq!(ids_with_a_partition(&bed), WINOFED_IDS.map(String::from).into());
}

#[test]
fn an_unbound_file_adds_and_removes_a_partition_as_part_man_does() {
    let bed = Bed::boot();
    let (process, before) = (bed.process(), serials(&bed));
    let file = process.open(DEVICE_PATH, Mode::Synchronous).unwrap();
    let blue = request(&bed, &[(0x8001, "iBlue")]);

    assert!(process.ioctl(file, ReqCreatePdo::CODE, blue.as_bytes(), &mut []).status.is_success());
    assert_eq!(paths(&bed), [BLUE, DEFAULT_CHILDREN[0], DEFAULT_CHILDREN[1]]);
    let child = bed.children().into_iter().find(|child| !before.contains(&child.serial)).unwrap();
    assert_eq!(child.hardware_ids, [r"IBA\SoftIPoIBP"]);
    assert_eq!(child.compatible_ids, [r"IBA\SoftPort"]);
    assert_eq!((&*child.description, &*child.location), ("Mellanox IPoIB Adapter", "port 2"));

    assert!(process.ioctl(file, ReqRemovePdo::CODE, blue.as_bytes(), &mut []).status.is_success());
    assert_eq!(serials(&bed), before);
}

#[test]
fn a_request_that_fails_changes_no_child() {
    let bed = Bed::boot();
    let client = bed.client();
    let blue = request(&bed, &[(0x8001, "iBlue")]);
    client.call::<ReqCreatePdo>(&blue).unwrap();
    let before = serials(&bed);
    for (bad, status) in [
        (request(&bed, &[(0x8002, "iRed"), (0x8001, "IBLUE")]), OBJECT_NAME_COLLISION),
        (request(&bed, &[(0x8002, "iRed"), (0xFFFF, "IPoIB")]), OBJECT_NAME_COLLISION),
        (request(&bed, &[(0x8002, "iRed"), (0x8000, "iZero")]), INVALID_PARAMETER),
        (request(&bed, &[(0x8002, "i,Comma")]), INVALID_PARAMETER),
        (request(&bed, &[(0x8002, "iNoTerminatorHere")]), INVALID_PARAMETER),
        (PkeyArray { pkey_num: 17, ..blue }, INVALID_PARAMETER),
        (PkeyArray { port_guid: 7.into(), ..blue }, NO_SUCH_DEVICE),
    ] {
        assert_eq!(client.call::<ReqCreatePdo>(&bad), Err(status));
    }
    let one_missing = request(&bed, &[(0x8001, "iBlue"), (0x8002, "iRed")]);
    assert_eq!(client.call::<ReqRemovePdo>(&one_missing), Err(NOT_FOUND));
    assert_eq!(serials(&bed), before);
}

#[test]
fn a_request_that_runs_out_of_memory_can_be_repeated() {
    let bed = Bed::boot();
    let (client, before) = (bed.client(), serials(&bed));
    let two = request(&bed, &[(0x8001, "iBlue"), (0x8002, "iRed")]);
    let mut refusals = 0;
    for nth in 1.. {
        bed.fail_call(nth);
        if client.call::<ReqCreatePdo>(&two).is_ok() {
            break;
        }
        refusals += 1;
        assert_eq!(serials(&bed), before, "after {:?} failed", bed.failed_call());
    }
    assert!(refusals >= 4, "only {refusals} calls could fail");
}

#[test]
fn a_bus_has_at_most_256_partition_children() {
    let bed = Bed::boot();
    let client = bed.client();
    for batch in 0..16 {
        let partitions: Vec<_> = (1..=16).map(|index| (batch * 16 + index, "iMany")).collect();
        client.call::<ReqCreatePdo>(&request(&bed, &partitions)).unwrap();
    }
    assert_eq!(client.call::<ReqCreatePdo>(&request(&bed, &[(1, "iMore")])), Err(QUOTA_EXCEEDED));
    assert_eq!(bed.children().len(), 2 + 256);
}

#[test]
fn children_stay_through_sleep_a_restart_and_a_pulled_cable() {
    let bed = Bed::boot();
    let port = ports(&bed)[1];
    bed.instance().add_partitions(port, &[partition(0x8001, "iBlue")]).unwrap();
    let before = serials(&bed);
    bed.instance().set_link(port, false).unwrap();
    use Pnp::{CancelledRemove, Hibernate, Rebalance, Resume, Sleep};
    for event in [Sleep, Resume, Hibernate, Resume, Rebalance, CancelledRemove] {
        assert!(bed.pnp(event).is_success(), "{event:?}");
        assert_eq!(serials(&bed), before, "after {event:?}");
    }
    bed.instance().remove_partitions(port, &[partition(0x8001, "iBlue")]).unwrap();
    assert_eq!(paths(&bed), DEFAULT_CHILDREN);
}

#[test]
fn children_go_with_their_bus_and_only_the_registrys_return() {
    for removal in [Pnp::Remove, Pnp::SurpriseRemove] {
        let bed = Bed::boot();
        let (client, blue) = (bed.client(), request(&bed, &[(0x8001, "iBlue")]));
        client.call::<ReqCreatePdo>(&blue).unwrap();
        assert!(bed.pnp(removal).is_success());
        assert!(bed.children().is_empty());
        assert_eq!(client.call::<ReqCreatePdo>(&blue), Err(NO_SUCH_DEVICE));
        assert!(bed.pnp(Pnp::Add).is_success());
        assert_eq!(paths(&bed), DEFAULT_CHILDREN);
    }
}

#[test]
fn each_bus_has_children_of_its_own() {
    let bed = Bed::boot();
    let second = bed.root_device();
    assert!(bed.pnp_on(second, Pnp::Add).is_success());
    let ports = ports(&bed);
    bed.instance().add_partitions(ports[3], &[partition(0x8001, "iBlue")]).unwrap();
    let of_second = bed.children().iter().filter(|child| child.parent == second).count();
    assert_eq!((bed.children().len(), of_second), (5, 3));
    assert!(bed.pnp_on(second, Pnp::Remove).is_success());
    assert_eq!(paths(&bed), DEFAULT_CHILDREN);
}

#[test]
fn requests_may_race_each_other_and_the_removal_of_their_bus() {
    let bed = Bed::boot();
    let requests =
        ["iOne", "iTwo", "iThree"].map(|name| (bed.client(), request(&bed, &[(1, name)])));
    std::thread::scope(|scope| {
        for (client, request) in &requests {
            scope.spawn(move || {
                for _ in 0..100 {
                    let created = client.call::<ReqCreatePdo>(request);
                    assert!(matches!(
                        created,
                        Ok(()) | Err(NO_SUCH_DEVICE | OBJECT_NAME_COLLISION)
                    ));
                    let removed = client.call::<ReqRemovePdo>(request);
                    assert!(matches!(removed, Ok(()) | Err(NO_SUCH_DEVICE | NOT_FOUND)));
                }
            });
        }
        for event in [Pnp::Sleep, Pnp::Resume, Pnp::SurpriseRemove, Pnp::Add].repeat(5) {
            assert!(bed.pnp(event).is_success(), "{event:?}");
        }
    });
    assert!(bed.pnp(Pnp::Remove).is_success());
    assert!(bed.children().is_empty());
}

#[test]
fn a_child_whose_device_could_not_be_created_comes_with_the_next_wake() {
    let is_first = std::sync::atomic::AtomicBool::new(true);
    let bed = Bed::with(|config| {
        config.fail_when(move |call| {
            call.routine == "WdfPdoInitAssignDeviceID"
                && is_first.swap(false, std::sync::atomic::Ordering::SeqCst)
        })
    });
    assert_eq!(paths(&bed), DEFAULT_CHILDREN[1..]);
    assert!(bed.pnp(Pnp::Sleep).is_success() && bed.pnp(Pnp::Resume).is_success());
    assert_eq!(paths(&bed).len(), DEFAULT_CHILDREN.len());
}
