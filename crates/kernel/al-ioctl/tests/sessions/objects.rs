use std::sync::Barrier;
use std::thread;

use host_rig::Process;
use ibal_abi::request::*;
use verbs::{Access, PortNumber, QpModify, QpOptions, QpType, Status, ToInit, ToRtr, ToRts};

use crate::client::*;

#[test]
fn a_cascade_ends_windows_first_and_then_the_newest_child() {
    let (rig, logger) = rig();
    let process = Process::bound(&rig.server);
    let ca = open_ca(&process).unwrap();
    let cq = create_cq(&process, ca, 0).unwrap();
    let pd = alloc_pd(&process, ca).unwrap();
    process.verb::<CreateMw>(&CreateMwIn { h_pd: pd, ..Default::default() }).unwrap();
    let av = create_av(&process, pd).unwrap();
    create_qp(&process, pd, cq, cq).unwrap();
    create_av(&process, pd).unwrap();
    logger.state().destroyed.clear();

    close_ca(&process, ca).unwrap();

    assert_eq!(logger.state().destroyed, ["MW 1", "AV 2", "QP 1", "AV 1", "PD 1", "CQ 1", "CA 1"]);
    assert_eq!(query_av(&process, av), Err(Status::InvalidAvHandle));
    drop(process);
    rig.finish();
}

#[test]
fn a_cq_takes_along_just_the_qps_that_use_it() {
    let (rig, logger) = rig();
    let process = Process::bound(&rig.server);
    let ca = open_ca(&process).unwrap();
    let pd = alloc_pd(&process, ca).unwrap();
    let [doomed, other] = [0, 1].map(|context| create_cq(&process, ca, context).unwrap());
    let qps = [(doomed, other), (other, other), (other, doomed)]
        .map(|(send, recv)| create_qp(&process, pd, send, recv).unwrap());
    logger.state().destroyed.clear();

    destroy_cq(&process, doomed).unwrap();

    assert_eq!(logger.state().destroyed, ["QP 3", "QP 1", "CQ 1"]);
    assert_eq!(qps.map(|qp| destroy_qp(&process, qp).is_ok()), [false, true, false]);
    drop(process);
    rig.finish();
}

#[test]
fn a_handle_is_void_in_a_reused_slot_and_in_another_instance() {
    let (rig, _) = rig();
    let processes = [Process::bound(&rig.server), Process::bound(&rig.server)];
    let pds =
        processes.each_ref().map(|process| alloc_pd(process, open_ca(process).unwrap()).unwrap());
    assert_eq!(pds[0] as u32, pds[1] as u32, "the two differ only in their generation");
    assert_eq!(dealloc_pd(&processes[0], pds[1]), Err(Status::InvalidPdHandle));

    let stale = create_av(&processes[0], pds[0]).unwrap();
    processes[0].verb::<DestroyAv>(&DestroyAvIn { h_av: stale }).unwrap();
    let fresh = create_av(&processes[0], pds[0]).unwrap();
    assert_eq!(stale as u32, fresh as u32);
    assert_eq!(
        [stale, fresh].map(|av| query_av(&processes[0], av)),
        [Err(Status::InvalidAvHandle), Ok(())]
    );
    drop(processes);
    rig.finish();
}

#[test]
fn a_removal_ends_the_adapters_objects_and_leaves_the_handles_to_their_owner() {
    let (mut rig, logger) = rig();
    let process = Process::bound(&rig.server);
    let ca = open_ca(&process).unwrap();
    let pd = alloc_pd(&process, ca).unwrap();
    let cq = create_cq(&process, ca, 0).unwrap();
    let (qp, av) = (create_qp(&process, pd, cq, cq).unwrap(), create_av(&process, pd).unwrap());

    rig.remove();
    assert_eq!(open_ca(&process), Err(Status::InvalidGuid));
    rig.add(logger.adapter()).unwrap();

    assert_eq!(query_av(&process, av), Err(Status::InvalidAvHandle));
    assert_eq!(alloc_pd(&process, ca), Err(Status::InvalidCaHandle));
    assert_eq!(destroy_qp(&process, qp), Ok(()));
    assert_eq!(close_ca(&process, ca), Ok(()));
    assert_eq!(
        dealloc_pd(&process, pd),
        Err(Status::InvalidPdHandle),
        "the cascade still reaches it"
    );
    assert!(open_ca(&process).is_ok());
    drop(process);
    rig.finish();
}

/// The logger panics if any of these orders lets the adapter see a destroyed or still needed object.
#[test]
fn creation_destruction_and_removal_may_all_race() {
    let (mut rig, logger) = rig();
    let process = Process::bound(&rig.server);
    for round in 0..200 {
        let ca = open_ca(&process).unwrap();
        let (pd, cq) = (alloc_pd(&process, ca).unwrap(), create_cq(&process, ca, 0).unwrap());
        let qp = create_qp(&process, pd, cq, cq).unwrap();
        let (start, ledger) = (Barrier::new(6), rig.ledger);
        let racers: [&(dyn Fn() -> bool + Sync); 5] = [
            &|| close_ca(&process, ca).is_ok(),
            &|| close_ca(&process, ca).is_ok(),
            &|| destroy_cq(&process, cq).is_ok() | dealloc_pd(&process, pd).is_ok(),
            &|| destroy_qp(&process, qp).is_ok(),
            &|| {
                (0..20)
                    .all(|_| create_qp(&process, pd, cq, cq).and(create_av(&process, pd)).is_ok())
            },
        ];
        let won = thread::scope(|scope| {
            let threads = racers.map(|racer| {
                scope.spawn(|| {
                    ledger.join();
                    start.wait();
                    racer()
                })
            });
            start.wait();
            if round % 2 == 0 {
                rig.remove();
                rig.add(logger.adapter()).unwrap();
            }
            threads.map(|thread| thread.join().unwrap())
        });
        assert_ne!(won[0], won[1], "exactly one close succeeds");
    }
    drop(process);
    rig.finish();
}

#[test]
fn only_an_administrator_may_give_a_datagram_qp_the_management_key() {
    let (rig, _) = rig();
    let (qkey, port) = (iba::mad::GSI_QKEY, PortNumber::FIRST);
    let options = QpOptions { qkey: Some(qkey), ..Default::default() };
    let changes = [
        QpModify::Init(ToInit { port, qkey, pkey_index: 0, access: Access::empty() }),
        QpModify::Rtr(ToRtr { options, ..Default::default() }),
        QpModify::Rts(ToRts { options, ..Default::default() }),
    ];
    // The logger's answer shows that a change has reached it.
    for (administrator, qp_type, answer) in [
        (false, QpType::UnreliableDatagram, Status::InvalidPermission),
        (false, QpType::ReliableConnected, Status::Unsupported),
        (true, QpType::UnreliableDatagram, Status::Unsupported),
    ] {
        let process = Process::new(&rig.server, administrator);
        bind(&process).unwrap();
        let ca = open_ca(&process).unwrap();
        let (h_pd, cq) = (alloc_pd(&process, ca).unwrap(), create_cq(&process, ca, 0).unwrap());
        let mut input = CreateQpIn { h_pd, ..Default::default() };
        let create = &mut input.qp_create;
        (create.qp_type, create.h_sq_cq, create.h_rq_cq) = (qp_type.to_raw(), cq, cq);
        let h_qp = process.verb::<CreateQp>(&input).unwrap().h_qp;
        for change in &changes {
            let input = ModifyQpIn { h_qp, modify_attr: change.into(), ..Default::default() };
            assert_eq!(process.verb::<ModifyQp>(&input), Err(answer));
        }
    }
    rig.finish();
}
