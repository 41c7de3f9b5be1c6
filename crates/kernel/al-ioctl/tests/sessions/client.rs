//! The ioctls that several tests send.

use access_layer::Config;
use access_layer::object::{ObjectType, price};
use host_rig::{Logger, Process, Rig};
use ibal_abi::raw;
use ibal_abi::request::*;
use verbs::Result;

pub const GUID: u64 = 0x10;

pub fn rig() -> (Rig, Logger) {
    rig_with_quota(Config::default().max_queue_bytes)
}

/// A rig in which a process has `room` bytes beyond the price of its instance and four files.
pub fn rig_with_room(room: u64) -> (Rig, Logger) {
    let instance = price::of_object(ObjectType::Instance) + 2 * price::of_object(ObjectType::Pnp);
    rig_with_quota(room + instance + 4 * price::FILE)
}

fn rig_with_quota(max_queue_bytes: u64) -> (Rig, Logger) {
    let config = Config { max_queue_bytes, ..Config::default() };
    let (mut rig, logger) = (Rig::start(config), Logger::new(GUID));
    rig.add(logger.adapter()).unwrap();
    (rig, logger)
}

/// Opens a file and makes it the first of a session.
pub fn bind(process: &Process) -> Result<u64, i32> {
    let file = process.open().unwrap();
    let bound = process.send::<Bind>(file, &BindIn { version: ibal_abi::VERSION }).wait();
    // A file is charged too, so repeated attempts would use up the quota.
    bound.map(|_| file).inspect_err(|_| process.close(file))
}

pub fn open_ca(process: &Process) -> Result<u64> {
    Ok(process
        .verb::<OpenCa>(&OpenCaIn { guid: GUID.into(), context: 0xCA, ..Default::default() })?
        .h_ca)
}

pub fn alloc_pd(process: &Process, h_ca: u64) -> Result<u64> {
    Ok(process.verb::<AllocPd>(&AllocPdIn { h_ca, ..Default::default() })?.h_pd)
}

pub fn create_cq(process: &Process, h_ca: u64, context: u64) -> Result<u64> {
    Ok(process
        .verb::<CreateCq>(&CreateCqIn {
            h_ca,
            size: 1,
            context,
            ev_notify: 1,
            ..Default::default()
        })?
        .h_cq)
}

pub fn create_av(process: &Process, h_pd: u64) -> Result<u64> {
    let attr = raw::AvAttr { port_num: 1, dlid: 1.into(), ..Default::default() };
    Ok(process.verb::<CreateAv>(&CreateAvIn { h_pd, attr, ..Default::default() })?.h_av)
}

pub fn create_qp(process: &Process, h_pd: u64, h_sq_cq: u64, h_rq_cq: u64) -> Result<u64> {
    let qp_create =
        raw::QpCreate { h_sq_cq, h_rq_cq, sq_depth: 1, rq_depth: 1, ..Default::default() };
    Ok(process.verb::<CreateQp>(&CreateQpIn { h_pd, qp_create, ..Default::default() })?.h_qp)
}

pub fn query_av(process: &Process, h_av: u64) -> Result<()> {
    process.verb::<QueryAv>(&QueryAvIn { h_av, ..Default::default() }).map(drop)
}

pub fn close_ca(process: &Process, h_ca: u64) -> Result<()> {
    process.verb::<CloseCa>(&CloseCaIn { h_ca }).map(drop)
}

pub fn dealloc_pd(process: &Process, h_pd: u64) -> Result<()> {
    process.verb::<DeallocPd>(&DeallocPdIn { h_pd }).map(drop)
}

pub fn destroy_cq(process: &Process, h_cq: u64) -> Result<()> {
    process.verb::<DestroyCq>(&DestroyCqIn { h_cq }).map(drop)
}

pub fn destroy_qp(process: &Process, h_qp: u64) -> Result<()> {
    process.verb::<DestroyQp>(&DestroyQpIn { h_qp }).map(drop)
}
