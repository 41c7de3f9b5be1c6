//! Which device answers which query.

use std::sync::atomic::Ordering::SeqCst;

use testbed::{Pnp, Status, UNINITIALIZED};
use zerocopy::IntoBytes;

use crate::abi::{BUS, CM, Kind, VERBS};
use crate::interface::Interface;
use crate::stage::*;

fn ask(stage: &Stage, kind: &Kind) -> Result<Interface, Status> {
    Interface::above(&stage.bed.system(), stage.device, kind)
}

fn ask_child(stage: &Stage, kind: &Kind) -> Result<Interface, Status> {
    let serial = stage.bed.children()[0].serial;
    Interface::ask(&stage.bed.system(), kind, |cpu, request| cpu.query_child(serial, request))
}

#[test]
fn another_version_or_too_little_room_is_refused_and_holds_nothing() {
    for (adapter, kind) in
        [(Adapter::Software, VERBS), (Adapter::Software, CM), (Adapter::Lower, CM)]
    {
        let stage = Stage::new(adapter);
        for version in [0, kind.version - 1, kind.version + 1, kind.version + 0x100] {
            // On this status WinVerbs and WinMad start without an adapter. Any other fails the whole stack.
            assert_eq!(ask(&stage, &Kind { version, ..kind }).err(), Some(Status::NOT_SUPPORTED));
        }
        for size in [0, 32, kind.size - 1] {
            assert!(ask(&stage, &Kind { size, ..kind }).is_err(), "{size}");
        }
        stage.remove();
        assert!(stage.bed.can_unload());
    }
}

#[test]
fn a_table_fills_its_own_size_and_keeps_the_driver_loaded() {
    for kind in [VERBS, CM] {
        let stage = Stage::new(Adapter::Software);
        let interface = ask(&stage, &Kind { size: 960, ..kind }).unwrap();
        assert_eq!(interface.size_and_version(), (kind.size, kind.version));
        let (table, rest) = interface.words.split_at(usize::from(kind.size) / 8);
        assert!(rest.as_bytes().iter().all(|&byte| byte == UNINITIALIZED));
        assert!(!table.contains(&u64::from_ne_bytes([UNINITIALIZED; 8])));
        // Nobody checks a member before calling it.
        let is_code = |address| stage.bed.image().contains(&address);
        for (name, _) in kind.members {
            assert!(is_code(interface.member(name)), "{name}");
        }
        stage.in_system(|cpu| cpu.callback(interface.words[2], &[interface.words[1]]).unwrap());
        stage.remove();
        for _ in 0..2 {
            assert!(!stage.bed.can_unload());
            stage.in_system(|cpu| interface.dereference(cpu));
        }
        assert!(stage.bed.can_unload());
    }
}

/// WinVerbs gives its reference back when its device goes, and keeps the table for its programs.
#[test]
fn a_cm_table_outlasts_its_reference_and_the_last_device() {
    for stage in EACH_ADAPTER.map(Stage::new) {
        let (system, device, mut id) = (stage.bed.system(), stage.device, 0_u64);
        let cm = Interface::only_ask(&system, &CM, |cpu, it| cpu.query_device(device, it)).unwrap();
        stage.in_system(|cpu| cm.dereference(cpu));
        stage.remove();
        assert!(!stage.bed.can_unload());
        stage.in_system(|cpu| {
            nt!(cpu, cm, create_id(cpu.routine(|_, _| Ok(0)), 0, &mut id)).unwrap();
            call!(cpu, cm, destroy_id(id));
        });
        stage.pnp(Pnp::Add);
        stage.await_ports();
        // No filter does this. It lets the machine unload.
        stage.in_system(|cpu| cm.dereference(cpu));
    }
}

#[test]
fn a_bus_that_sleeps_gives_no_interface() {
    let stage = Stage::new(Adapter::Software);
    stage.pnp(Pnp::Sleep);
    assert!(ask(&stage, &VERBS).is_err() && ask(&stage, &CM).is_err());
}

#[test]
fn over_a_lower_driver_the_verbs_are_that_drivers_own() {
    let stage = Stage::new(Adapter::Lower);
    let (verbs, (al, child)) = (stage.query(&VERBS), stage.query_child(0));
    assert!(!stage.bed.image().contains(&verbs.member("create_qp")));
    assert!(child.driver_id == verbs.head().driver_id && child.driver_id != [0; 16]);
    stage.in_system(|cpu| [verbs, al].map(|interface| interface.dereference(cpu)));
}

#[test]
fn a_child_passes_the_query_for_dma_to_the_adapters_stack() {
    let stage = Stage::new(Adapter::Lower);
    let references = || stage.card.as_ref().unwrap().references.load(SeqCst);
    let bus = ask_child(&stage, &BUS).unwrap();
    assert_eq!((bus.size_and_version(), references()), ((BUS.size, BUS.version), 1));
    stage.in_system(|cpu| {
        assert_eq!(call!(cpu, bus, get_dma_adapter(0, 0, 0)), DMA_ADAPTER);
        bus.dereference(cpu);
    });
    assert_eq!(
        ask_child(&stage, &Kind { version: 2, ..BUS }).err(),
        Some(Status::INVALID_PARAMETER)
    );
    assert_eq!(
        ask_child(&stage, &Kind { guid: [9; 16], ..BUS }).err(),
        Some(Status::NOT_SUPPORTED)
    );
    assert_eq!(references(), 0);

    let software = Stage::new(Adapter::Software);
    assert_eq!(ask_child(&software, &BUS).err(), Some(Status::NOT_SUPPORTED));
}

#[test]
fn a_child_keeps_the_queries_that_would_act_on_the_adapter() {
    let stage = Stage::new(Adapter::Lower);
    let reaches_the_card = |written: u128| {
        let guid = al_abi::guid(written);
        _ = ask_child(&stage, &Kind { guid, ..BUS }).map(|_| panic!("{written:x} is answered"));
        stage.card.as_ref().unwrap().asked.lock().unwrap().contains(&guid)
    };
    // From wdmguid.h: reset, D3cold, location, arbiter, translator, IOMMU and extended address. Then any other.
    for own in [
        0x649fdf26_3bc0_4813_ad24_7e0c1eda3fa3,
        0xb38290e5_3cd0_4f9d_9937_f5fe2b44d47a,
        0x70211b0e_0afb_47db_afc1_410bf842497a,
        0xe644f185_8c0e_11d0_becf_08002be2092f,
        0x6c154a92_aacf_11d0_8d2a_00a0c906b244,
        0x1efee0b2_d278_4ae4_bddc_1b34dd648043,
        0xb8e992ec_a797_4dc4_8846_84d041707446,
        0x1234,
    ] {
        assert!(!reaches_the_card(own), "{own:x}");
    }
    // GUID_DMA_CACHE_COHERENCY_INTERFACE
    assert!(reaches_the_card(0xb520f7fa_8a5a_4e40_a3f6_6be1e162d935));
}
