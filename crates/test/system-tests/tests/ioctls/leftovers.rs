//! Strict mode's report of the objects that a process leaves at its exit.

use std::mem::forget;
use std::process::Command;

use ibal::{Access, Instance, QpType, Strict};
use lower_hca::LowerHca;
use system_tests::{Bed, Node};
use testbed::Pnp;

fn strict_bed() -> Bed {
    Bed::with(|config| config.dword("SoftStrict", 1))
}

/// The errors in the driver's output, without their prefix.
fn errors(output: &str) -> Vec<String> {
    output.lines().filter_map(|line| Some(line.split_once("!ERROR!: ")?.1.to_owned())).collect()
}

/// Runs `program` in a process that then exits, and gives what it is said to have left.
fn left_by(bed: &Bed, program: impl FnOnce(Instance)) -> Vec<String> {
    let process = bed.process();
    program(Instance::open_in(&process).unwrap());
    process.exit();
    let prefix = format!("strict mode: process {} left ", process.id());
    let errors = errors(&bed.debugger_output());
    errors.iter().filter_map(|line| Some(line.strip_prefix(&prefix)?.to_owned())).collect()
}

fn leak_three_regions(instance: Instance) {
    let pd = instance.first_adapter().unwrap().alloc_pd().unwrap();
    forget([(); 3].map(|()| pd.register(64, Access::empty()).unwrap()));
}

#[test]
fn three_leaked_regions_are_reported_only_in_strict_mode() {
    let bed = Bed::boot();
    assert_eq!(left_by(&bed, leak_three_regions), [""; 0]);
    bed.instance().first_adapter().unwrap().set_strict(Some(Strict::default())).unwrap();
    assert_eq!(left_by(&bed, leak_three_regions), ["3 MR, 1 PD"]);
}

#[test]
fn each_kind_of_object_is_counted() {
    let left = left_by(&strict_bed(), |instance| {
        let node = Node::first(instance);
        drop((node.qp(QpType::ReliableConnected), node.route_to(&node)));
        forget((node.datagram_qp(), node.datagram_qp(), node.route_to(&node)));
        forget((node.pd.create_mw().unwrap(), node.pd.create_srq(4, 1).unwrap()));
        forget(node);
    });
    assert_eq!(left, ["1 MR, 1 MW, 2 QP, 1 SRQ, 1 CQ, 1 AV, 1 PD"]);
}

#[test]
fn a_program_that_destroys_its_objects_gives_no_line() {
    let bed = strict_bed();
    left_by(&bed, |instance| drop(Node::first(instance).datagram_qp()));
    left_by(&bed, |instance| forget(instance.first_adapter().unwrap()));
    assert_eq!(errors(&bed.debugger_output()), [""; 0]);
}

#[test]
fn closing_the_device_is_reported_like_an_exit() {
    let bed = strict_bed();
    let client = bed.client();
    client.objects();
    assert!(client.process.close(client.main).is_success());
    let errors = errors(&bed.debugger_output());
    assert!(errors.len() == 1 && errors[0].contains(" 1 PD"), "{errors:?}");
}

#[test]
fn objects_of_a_real_adapter_are_not_reported() {
    let bed = strict_bed();
    assert!(bed.pnp_on(bed.device(LowerHca::new(1)), Pnp::Add).is_success());
    assert_eq!(left_by(&bed, |instance| forget(Node::last(instance))), [""; 0]);
}

#[test]
fn a_linux_program_is_reported_however_it_ends() {
    for (ending, code, left) in [
        ("drop", 0, None),
        ("forget", 0, Some("3 MR, 1 PD")),
        ("exit", 7, Some("3 MR, 1 CQ, 1 PD")),
    ] {
        let output =
            Command::new(env!("CARGO_BIN_EXE_three_regions")).arg(ending).output().unwrap();
        let printed = String::from_utf8(output.stderr).unwrap();
        let expected =
            Vec::from_iter(left.map(|it| format!("strict mode: process 1000 left {it}")));
        assert_eq!((output.status.code(), errors(&printed)), (Some(code), expected), "{printed}");
        assert_eq!(printed.lines().count(), left.iter().count(), "{printed}");
    }
}
