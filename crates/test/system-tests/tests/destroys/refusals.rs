//! An adapter's driver that refuses a destroy. The model reports whatever goes before an object that uses it.

use ibal::{Gid, QpModify, QpType, Status, Work};
use ibal_abi::raw::UmvBuf;
use ibal_abi::request::*;
use lower_hca::LowerHca;
use lower_hca::Misbehaviour::{Refuse, RefuseNth};
use system_tests::{Client, Node, Objects, connect, driver_path, eventually, refusal};
use testbed::{Account, Config, Machine, Pnp};

use crate::{MOMENT, elsewhere, stack};

const MEMBERS: [&str; 8] = [
    "destroy_qp",
    "destroy_cq",
    "destroy_srq",
    "destroy_av",
    "destroy_mw",
    "deregister_mr",
    "deallocate_pd",
    "detach_mcast",
];
const GROUP: [u8; 16] = [0xFF, 0x12, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1];

/// An object of each kind, and a UD QP on the SRQ. Gives that QP's attachment to a group too.
fn everything(client: &Client) -> (Objects, u64) {
    let objects = client.objects();
    let mut create = objects.qp_request(QpType::UnreliableDatagram);
    create.qp_create.h_srq = objects.h_srq;
    let h_qp = client.verb::<CreateQp>(&create).unwrap().h_qp;
    let attach = AttachMcastIn { h_qp, mgid: GROUP, mlid: 0xC001.into(), ..Default::default() };
    (objects, client.verb::<AttachMcast>(&attach).unwrap().h_attach)
}

#[test]
fn one_refusal_is_repeated_before_the_destroy_returns() {
    let (bed, hca, _) = stack();
    let before = hca.object_count();
    for member in MEMBERS {
        for exits in [false, true] {
            let client = bed.client();
            let (objects, _) = everything(&client);
            hca.misbehave(&[RefuseNth(member, 1, Status::Error)]);
            if exits {
                client.process.exit();
            } else {
                assert_eq!(client.end::<CloseCa>(objects.h_ca), Ok(()), "{member}");
            }
            assert_eq!((hca.object_count(), bed.violations()), (before, vec![]), "{member}");
        }
    }
}

#[test]
fn one_refusal_at_a_removal_leaves_nothing() {
    let (bed, hca, device) = stack();
    for member in MEMBERS.into_iter().chain(["close_ca"]) {
        // The first is a process's object, where there is one. The last QP and PD are the driver's own.
        for nth in [1, 3] {
            everything(&bed.client());
            hca.misbehave(&[RefuseNth(member, nth, Status::ResourceBusy)]);
            assert_eq!(bed.pnp_on(device, Pnp::Sleep), testbed::Status::SUCCESS);
            assert_eq!(bed.violations(), [], "{member}");
            hca.misbehave(&[]);
            assert_eq!(bed.pnp_on(device, Pnp::Resume), testbed::Status::SUCCESS);
        }
    }
}

#[test]
fn a_lasting_refusal_is_the_callers_to_know_and_to_repeat() {
    let (bed, hca, _) = stack();
    let (client, before) = (bed.client(), hca.object_count());
    for member in MEMBERS {
        let (o, h_attach) = everything(&client);
        let destroy = || match member {
            "destroy_qp" => client.end::<DestroyQp>(o.h_qp),
            "destroy_cq" => client.end::<DestroyCq>(o.h_cq),
            "destroy_srq" => client.end::<DestroySrq>(o.h_srq),
            "destroy_mw" => client.end::<DestroyMw>(o.h_mw),
            "detach_mcast" => client.end::<DetachMcast>(h_attach),
            "deregister_mr" => client.end::<CloseCa>(o.h_ca),
            _ => client.end::<DeallocPd>(o.h_pd),
        };
        hca.misbehave(&[Refuse(member, Status::Error)]);
        assert_eq!([destroy(), destroy()], [Err(Status::ResourceBusy); 2], "{member}");
        hca.misbehave(&[]);
        assert_eq!(destroy(), Ok(()), "{member}");
        assert!(destroy().is_err_and(|status| status != Status::ResourceBusy), "{member}");
        if member != "deregister_mr" {
            client.end::<CloseCa>(o.h_ca).unwrap();
        }
        assert_eq!((hca.object_count(), bed.violations()), (before, vec![]), "{member}");
    }
}

#[test]
fn a_qp_that_stays_writes_no_more() {
    let (bed, hca, _) = stack();
    let (a, b) = bed.nodes();
    let (sender, receiver) = connect(&a, &b);
    receiver.post_recv(1, b.memory.segment(..8)).unwrap();
    hca.misbehave(&[Refuse("destroy_qp", Status::Error)]);
    drop(receiver);
    a.memory.write(0, b"too late");
    sender.post(Work::send(2, a.memory.segment(..8))).unwrap();
    assert!(
        a.cq.wait(MOMENT).unwrap().is_none_or(|end| end.status != ibal::CompletionStatus::Success)
    );
    assert_eq!(b.memory.to_vec(..8), [0; 8]);
    sender.modify(&QpModify::Error).unwrap();
    hca.misbehave(&[]);
}

#[test]
fn the_library_reports_a_refusal_and_repeats_the_destroy_with_the_parent() {
    let (bed, hca, _) = stack();
    let before = hca.object_count();
    let Node { adapter, pd, cq, memory, .. } = Node::first(bed.instance());
    hca.misbehave(&[Refuse("deregister_mr", Status::Error)]);
    assert_eq!(refusal(pd.destroy()), Status::ResourceBusy);
    drop(memory);
    hca.misbehave(&[]);
    drop((cq, adapter));
    assert_eq!(hca.object_count(), before);
}

#[test]
fn what_an_ended_process_has_left_goes_when_the_adapter_gives_in() {
    let (bed, hca, _) = stack();
    let before = hca.object_count();
    for member in
        ["destroy_qp", "destroy_cq", "destroy_srq", "destroy_av", "destroy_mw", "deallocate_pd"]
    {
        let client = bed.client();
        everything(&client);
        hca.misbehave(&[Refuse(member, Status::Error)]);
        client.process.exit();
        assert!(hca.object_count() > before, "{member}");
        hca.misbehave(&[]);
        eventually("nothing is left", || hca.object_count() == before);
    }
}

#[test]
fn a_process_ends_only_when_the_adapter_has_let_go_of_its_pages() {
    let (bed, hca, _) = stack();
    let before = hca.object_count();
    for (member, closes_first) in
        [("deregister_mr", false), ("deregister_mr", true), ("destroy_cq", false)]
    {
        let client = bed.client();
        let memory = client.objects().memory;
        // A provider's queues lie in its process, and so does its user context.
        let umv_buf = UmvBuf {
            command: 1,
            input_size: 1,
            p_inout_buf: memory.address(),
            ..Default::default()
        };
        let open = OpenCaIn { umv_buf, guid: client.adapters[0], context: 0 };
        let h_ca = client.verb::<OpenCa>(&open).unwrap().h_ca;
        client
            .verb::<CreateCq>(&CreateCqIn { umv_buf, h_ca, size: 8, ..Default::default() })
            .unwrap();
        hca.misbehave(&[Refuse(member, Status::Error)]);
        if closes_first {
            client.process.close(client.main);
        }
        let exit = elsewhere(move || client.process.exit());
        eventually("the driver reports it", || bed.debugger_output().contains("cannot end until"));
        exit.assert_waits(2 * MOMENT);
        bed.process().exit();
        hca.misbehave(&[]);
        exit.result();
        eventually("nothing is left", || hca.object_count() == before);
        assert_eq!(bed.violations(), [], "{member}");
    }
}

#[test]
fn an_adapter_that_never_gives_in_holds_up_no_removal() {
    for member in MEMBERS.into_iter().chain(["close_ca"]) {
        let (bed, hca, device) = stack();
        let client = bed.client();
        let (objects, _) = everything(&client);
        hca.misbehave(&[Refuse(member, Status::ResourceBusy)]);
        assert_eq!(bed.pnp_on(device, Pnp::Remove), testbed::Status::SUCCESS);
        eventually("the driver reports it", || {
            bed.debugger_output().contains("driver below did not")
        });
        assert_eq!(client.end::<CloseCa>(objects.h_ca), Ok(()), "{member}");
    }
}

#[test]
fn a_qp_that_cannot_be_detached_is_destroyed_all_the_same() {
    let (bed, hca, device) = stack();
    let node = Node::first(bed.instance());
    let (cq, before) = (node.adapter.create_cq(8).unwrap(), hca.object_count());
    let attached = |cq| {
        let qp = node.pd.qp(QpType::UnreliableDatagram, cq).create().unwrap();
        qp.attach(Gid(GROUP), 0xC001).unwrap()
    };
    let _group = attached(&cq);
    let _until_the_card_is_gone = attached(&node.cq);
    hca.misbehave(&[Refuse("detach_mcast", Status::Error)]);
    cq.destroy().unwrap();
    assert_eq!(hca.object_count(), before + 1);
    hca.misbehave(&[]);
    assert_eq!(bed.pnp_on(device, Pnp::SurpriseRemove), testbed::Status::SUCCESS);
}

/// More passing refusals than the driver has tries stand in for a driver that does not repeat a detach.
#[test]
fn the_model_reports_a_membership_that_was_left() {
    let config = Config::new(driver_path()).without_device();
    let (machine, hca) = (Machine::boot(&config).unwrap(), LowerHca::new(1));
    assert!(machine.pnp_on(machine.device(hca.clone()), Pnp::Add).is_success());
    let client = Client::open(machine.spawn(Account::Administrator));
    let (objects, _) = everything(&client);
    hca.misbehave(&[RefuseNth("detach_mcast", 1, Status::Error); 8]);
    client.end::<CloseCa>(objects.h_ca).unwrap();
    let violations = machine.violations();
    assert!(
        matches!(&violations[..], [it] if it.detail.contains("still in a group")),
        "{violations:?}"
    );
}

#[test]
fn the_library_closes_an_adapter_whose_qp_and_pd_have_stayed() {
    let (bed, hca, _) = stack();
    let before = hca.object_count();
    let adapter = bed.instance().first_adapter().unwrap();
    let (pd, cq) = (adapter.alloc_pd().unwrap(), adapter.create_cq(8).unwrap());
    let qp = pd.qp(QpType::UnreliableDatagram, &cq).create().unwrap();
    hca.misbehave(&[Refuse("destroy_qp", Status::Error)]);
    drop((qp, pd, cq));
    hca.misbehave(&[]);
    drop(adapter);
    assert_eq!((hca.object_count(), bed.violations()), (before, vec![]));
}
