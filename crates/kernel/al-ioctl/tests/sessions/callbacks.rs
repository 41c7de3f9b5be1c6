//! The two callback queues.

use complib_kmode::host::fail_allocation;
use host_rig::{Process, Sent};
use ibal_abi::request::*;
use ibal_abi::{ntstatus, raw};
use verbs::{EventCode, PnpEvent};

use crate::client::*;

fn context(request: &Sent) -> Result<u64, i32> {
    request.output::<GetCompCbInfoOut>().map(|record| record.cq_context)
}

#[test]
fn records_come_in_order_and_never_for_a_destroyed_object() {
    let (rig, logger) = rig();
    let process = Process::bound(&rig.server);
    let file = process.open_as::<BindCq>();
    let ca = open_ca(&process).unwrap();
    let cqs = [1, 2, 3].map(|context| create_cq(&process, ca, context).unwrap());
    let next = || process.send::<GetCompCbInfo>(file, &());

    next().cancel();
    ["CQ 3", "CQ 2", "CQ 1", "CQ 3"].iter().for_each(|cq| logger.sink(cq).completion());
    destroy_cq(&process, cqs[1]).unwrap();

    assert_eq!([next(), next(), next()].each_ref().map(context), [Ok(3), Ok(1), Ok(3)]);
    let waiting = next();
    process.close(Process::MAIN);
    assert_eq!([context(&waiting), context(&next())], [Err(ntstatus::CANCELLED); 2]);
    drop(process);
    rig.finish();
}

#[test]
fn a_lost_record_fails_one_request_in_its_place() {
    let (rig, logger) = rig();
    let process = Process::bound(&rig.server);
    let file = process.open_as::<BindCq>();
    create_cq(&process, open_ca(&process).unwrap(), 7).unwrap();
    let cq = logger.sink("CQ 1");
    cq.completion();
    let failure = fail_allocation(0);
    let before =
        std::iter::repeat_with(|| cq.completion()).take_while(|()| !failure.happened()).count();
    cq.completion();

    let seen: Vec<_> =
        (0..before + 3).map(|_| context(&process.send::<GetCompCbInfo>(file, &()))).collect();

    assert_eq!(seen, [vec![Ok(7); 1 + before], vec![Err(ntstatus::DATA_OVERRUN), Ok(7)]].concat());
    drop((cq, process));
    rig.finish();
}

#[test]
fn cancelled_requests_do_not_use_up_the_queue() {
    let (rig, logger) = rig();
    let process = Process::bound(&rig.server);
    let file = process.open_as::<BindCq>();
    create_cq(&process, open_ca(&process).unwrap(), 7).unwrap();
    let next = || process.send::<GetCompCbInfo>(file, &());
    let first = next();
    (0..1000).for_each(|_| next().cancel());
    let last = next();

    (0..2).for_each(|_| logger.sink("CQ 1").completion());

    assert_eq!([context(&first), context(&last)], [Ok(7); 2]);
    let waiting: Vec<_> = (0..257).map(|_| next()).collect();
    assert_eq!(
        waiting.iter().filter_map(Sent::outcome).collect::<Vec<_>>(),
        [(ntstatus::INSUFFICIENT_RESOURCES, vec![])]
    );
    drop(process);
    rig.finish();
}

#[test]
fn a_destroy_that_may_come_from_the_callback_waits_for_a_second() {
    let (rig, logger) = rig();
    let process = Process::bound(&rig.server);
    let file = process.open_as::<BindCq>();
    let cq = create_cq(&process, open_ca(&process).unwrap(), 7).unwrap();
    logger.sink("CQ 1").completion();
    assert_eq!(context(&process.send::<GetCompCbInfo>(file, &())), Ok(7));

    let start = std::time::Instant::now();
    destroy_cq(&process, cq).unwrap();

    // This thread has asked for the record, so it may be the callback. Another has had time to take it.
    assert!(start.elapsed().as_millis() >= 900);
    drop(process);
    rig.finish();
}

#[test]
fn a_port_event_reaches_an_open_ca_after_the_pnp_records() {
    let (rig, logger) = rig();
    let process = Process::bound(&rig.server);
    let file = process.open_as::<BindMisc>();
    let next = || process.send::<GetMiscCbInfo>(file, &()).output::<GetMiscCbInfoOut>().unwrap();
    let pnp_event = || PnpEvent::from_raw(next().record::<raw::MiscPnpRec>().pnp_event);
    assert_eq!(pnp_event(), Some(PnpEvent::CaAdd));
    assert_eq!(
        std::iter::from_fn(pnp_event).take_while(|event| *event != PnpEvent::RegComplete).count(),
        6
    );
    let handle = open_ca(&process).unwrap();

    logger.state().ports[1].link_state = verbs::LinkState::Down;
    logger.raise(EventCode::PortDown, 2);

    assert_eq!(pnp_event(), Some(PnpEvent::PortDown));
    let record = raw::AsyncEventRec {
        code: EventCode::PortDown.to_raw(),
        context: 0xCA,
        handle,
        port_number: 2,
        ..Default::default()
    };
    assert_eq!(next(), GetMiscCbInfoOut::new(MiscRecordType::CaError, &record));
    drop(process);
    rig.finish();
}
