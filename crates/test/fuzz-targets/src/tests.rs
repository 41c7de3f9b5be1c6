//! A short seeded pass of each target, and the faults that their checks must catch.

use std::collections::BTreeSet;
use std::time::Duration;

use al_ioctl::Bus;
use complib_kmode::mem::{Arc, Box, Tag};
use complib_kmode::{Passive, unsize};
use ibal_abi::request::PkeyArray;

use crate::machine::Machine;
use crate::rings::with_process;
use crate::scale::Scale;
use crate::wire::infiniband::with_victim;
use crate::{Reached, ioctls, ioctls_on, packets, registry, rings, roce, wire};

const TAG: Tag = Tag::new(b"Test");

pub fn inputs(count: u64, length: usize) -> impl Iterator<Item = Vec<u8>> {
    (0..count).map(move |seed| {
        let mut bytes = vec![0; length];
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
        bytes
    })
}

/// Only requests that wait for no other thread are named, so that this holds on a busy machine.
#[track_caller]
pub fn assert_reached(reached: Reached, names: &[&str]) {
    println!("these requests have succeeded: {reached:?}");
    let missed: Vec<_> = names.iter().filter(|name| !reached.contains(*name)).collect();
    assert!(missed.is_empty(), "{missed:?} never succeeded");
}

#[test]
fn seeded_ioctls_go_deep_and_break_nothing() {
    let reached = inputs(40, 3000).flat_map(|input| ioctls(&input)).collect();
    assert_reached(
        reached,
        &[
            "POST_SEND",
            "BIND_MW",
            "MODIFY_MR",
            "MAD_SEND",
            "CEP_SEND_REQ",
            "READ_CAPTURE",
            "IBAT_IP_TO_PORT",
            "CEP_SIDR_REQ",
            "NDI_LISTEN_CM",
            "NDI_MODIFY_QP",
            "BIND_VENDOR",
            "SECURE_MR",
            "ND2_BIND",
            "ND2_CREATE_SRQ",
        ],
    );
}

#[test]
fn seeded_ioctls_break_nothing_at_full_scale() {
    let reached = inputs(4, 3000).flat_map(|it| ioctls_on(Machine::furnished(Scale::Full), &it));
    assert_reached(reached.collect(), &["POST_SEND", "MAD_SEND"]);
}

#[test]
fn seeded_packets_go_deep_and_break_nothing() {
    let reached = inputs(40, 3000).flat_map(|input| packets(&input)).collect();
    assert_reached(reached, &["POLL_CQ", "MAD_SEND", "CEP_SEND_REQ"]);
}

#[test]
fn seeded_bytes_on_each_link_go_deep_and_break_nothing() {
    for target in [wire, roce] {
        let reached = inputs(60, 6000).flat_map(|input| target(&input)).collect();
        let sends = ["IB_WC_SEND", "IB_WC_RDMA_WRITE", "IB_WC_RDMA_READ", "IB_WC_FETCH_ADD"];
        let others =
            ["IB_WC_RECV", "IB_WC_RECV_RDMA_WRITE", "a multicast", "a refusal by the parser"];
        assert_reached(reached, &[&sends[..], &others].concat());
    }
}

#[test]
#[should_panic(expected = "sends a malformed packet")]
fn a_planted_malformed_answer_is_found() {
    crate::wire::roce::check_answer([10, 0, 0, 2].into(), &[0; 44]);
}

#[test]
#[should_panic(expected = "guarded memory has changed")]
fn a_planted_write_past_a_key_is_found() {
    with_victim(|victim| victim.guarded[2].write(8191, &[1]));
}

#[test]
#[should_panic(expected = "requests never completed")]
fn a_planted_lost_request_is_found() {
    with_victim(|victim| assert!(victim.outstanding.insert(u64::MAX)));
}

#[test]
fn seeded_rings_go_deep_and_break_nothing_while_they_are_rewritten() {
    let reached = inputs(30, 6000).flat_map(|input| rings(&input)).collect();
    let work = ["IB_WC_SEND", "IB_WC_RECV", "IB_WC_RDMA_WRITE", "IB_WC_RDMA_READ", "IB_WC_MW_BIND"];
    assert_reached(reached, &[&work[..], &["an impossible count", "a malformed entry"]].concat());
}

#[test]
#[should_panic(expected = "memory beside a ring has changed")]
fn a_planted_write_past_a_ring_is_found() {
    with_process(|process| {
        let ring = &process.rings()[0];
        ring.store(ring.words(), 1);
    });
}

#[test]
#[should_panic(expected = "guarded memory has changed")]
fn a_planted_write_to_a_bystander_is_found() {
    with_process(|process| process.guarded.write(7, &[1]));
}

#[test]
fn seeded_registry_values_give_children_with_good_ids() {
    let most = inputs(300, 300).map(|input| registry(&input)).max();
    assert!(most > Some(16), "at most {most:?} children");
}

#[test]
#[should_panic(expected = "out of range")]
fn a_planted_unchecked_count_is_found() {
    struct Trusting;
    impl Bus for Trusting {
        fn create_children(&self, _: Passive, request: &PkeyArray) -> Result<(), i32> {
            std::hint::black_box(&request.pkey_array[..request.pkey_num.into()]);
            Ok(())
        }
        fn remove_children(&self, _: Passive, _: &PkeyArray) -> Result<(), i32> {
            Ok(())
        }
        fn set_roce(&self, _: Passive, _: Option<&iba::roce::Settings>) -> verbs::Result<()> {
            Ok(())
        }
        fn describe_roce(&self, _: Passive, _: &mut ibal_abi::request::QueryRoceOut) {}
    }
    for input in inputs(200, 3000) {
        let machine = Machine::furnished(Scale::Small);
        machine.rig.server.set_bus(unsize!(Arc::try_new(TAG, Trusting).unwrap() => dyn Bus));
        ioctls_on(machine, &input);
    }
}

#[test]
#[should_panic(expected = "blocks have leaked")]
fn a_planted_leak_is_found() {
    let mut machine = Machine::furnished(Scale::Small);
    machine.patience = Duration::ZERO;
    std::mem::forget(Box::try_new(TAG, 0_u64));
    machine.finish();
}

#[test]
#[should_panic(expected = "another process's memory has changed")]
fn a_planted_write_to_another_process_is_found() {
    let machine = Machine::furnished(Scale::Small);
    machine.bystander.process.write(machine.bystander.data + 100, &[1]);
    machine.finish();
}

#[test]
#[should_panic(expected = "read-only memory has changed")]
fn a_planted_write_to_read_only_memory_is_found() {
    let machine = Machine::furnished(Scale::Small);
    machine.client.process.write(machine.client.read_only, &[1]);
    machine.finish();
}

#[test]
#[should_panic(expected = "a repeated ID")]
fn ids_that_differ_only_in_case_are_found() {
    let mut paths = BTreeSet::new();
    for instance_id in ["8001-ipoib", "8001-IPoIB"] {
        crate::registry::check_path(&mut paths, r"IBA\IPoIB", instance_id);
    }
}
