//! Every allocation that a program's calls make is failed once.

use ibal::diagnostics::ObjectType;
use ibal::{AvAttr, Connection, Gid, Instance, PnpClass, QpType, RegionChange, SrqModify, Work};
use system_tests::{ALL_ACCESS, Bed, PATIENCE};

fn use_every_verb(bed: &Bed) -> ibal::Result<()> {
    let instance = Instance::open_in(&bed.process())?;
    let _watch = instance.watch(PnpClass::Port)?;
    let adapter = instance.first_adapter()?;
    let port = adapter.query()?.ports.remove(0);
    let (pd, cq) = (adapter.alloc_pd()?, adapter.create_cq(8)?);
    let _with_callback = adapter.create_cq_with_callback(8, || ())?;
    let srq = pd.create_srq(4, 1)?;
    srq.modify(&SrqModify { max_wr: Some(8), srq_limit: None })?;
    cq.resize(16)?;
    let _route = pd.create_av(&AvAttr::new(port.attr.number, port.attr.lid))?;
    let datagram = pd.qp(QpType::UnreliableDatagram, &cq).create()?;
    let _attachment = datagram.attach(Gid([0xFF; 16]), 0xC001)?;

    let mut region = pd.register(64, ALL_ACCESS)?;
    region
        .reregister(RegionChange { buffer: Some(&ibal::Buffer::new(64)?), ..Default::default() })?;
    let (shared, window) = (pd.register_shared(&region, ALL_ACCESS)?, pd.create_mw()?);
    let qp = pd.qp(QpType::ReliableConnected, &cq).srq(&srq).create()?;
    qp.connect(&Connection::new(qp.endpoint(&port), qp.endpoint(&port)))?;
    let remote = qp.bind(1, &window, &shared, 32.., ibal::Access::RDMA_WRITE)?;
    qp.post(Work::write(2, ibal::Payload::Inline(b"done"), remote))?;
    assert!(cq.wait(PATIENCE)?.is_some() && cq.wait(PATIENCE)?.is_some());
    assert_eq!(region.to_vec(32..36), b"done");
    instance.objects().map(drop)
}

#[test]
fn a_failed_allocation_gives_an_error_and_leaves_nothing_behind() {
    let bed = Bed::boot();
    let mut failures = 0;
    for nth in 1.. {
        bed.fail_call(nth);
        let result = use_every_verb(&bed);
        let failed_call = bed.failed_call();
        bed.fail_call(0);
        assert_eq!(bed.count(ObjectType::Ca), 0, "after failing call {nth}, {failed_call:?}");
        match (failed_call, result) {
            (None, result) => {
                result.unwrap();
                break;
            }
            (Some(call), Err(error)) => {
                assert_ne!(
                    error.status(),
                    Some(ibal::Status::Timeout),
                    "failing call {nth}, {call}, left a request waiting"
                );
                failures += 1;
            }
            (Some(_), Ok(())) => {}
        }
    }
    assert!(failures > 50, "only {failures} calls could be failed");
}
