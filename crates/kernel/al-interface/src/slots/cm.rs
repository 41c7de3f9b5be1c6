//! The client's side of the connection protocol. Each call also makes the QP's transitions that go with it.

use access_layer::cm::{Endpoint, LocalQp, State};
use access_layer::object::Ref;
use access_layer::resource::Qp;
use al_abi::{CmDrep, CmDreq, CmHandle, CmRej, CmRtu, FLAGS_SYNC};
use complib_kmode::Passive;
use complib_kmode::mem::Arc;
use iba::mad::cm::{PathStatus, RejectReason};
use ibal_abi::raw::{CmApr, CmLap, CmMra, CmRep, CmReq};
use verbs::{Access, QpModify, QpState, QpType, Result, Status, ToInit};

use super::connection::Connection;
use super::{access, post};
use crate::edge::Edge;
use crate::foreign::{In, passive};
use crate::node::Node;

/// Datagram services are resolved by SIDR, which the original lacks too.
pub(super) fn check_connected(qp_type: u32) -> Result<()> {
    match QpType::from_raw(qp_type) {
        Some(QpType::ReliableConnected | QpType::UnreliableConnected) => Ok(()),
        Some(QpType::UnreliableDatagram) => Err(Status::Unsupported),
        _ => Err(Status::InvalidSetting),
    }
}

fn local_qp(passive: Passive, qp: &Ref<Qp>, qp_type: u32) -> Result<LocalQp> {
    check_connected(qp_type)?;
    Some(LocalQp::of(passive, qp)?)
        .filter(|qp| qp.qp_type().to_raw() == qp_type)
        .ok_or(Status::InvalidQpHandle)
}

/// Takes a QP from any state to INIT. One that is there already keeps its rights and its receives.
#[inline(never)]
fn initialise(passive: Passive, qp: &Ref<Qp>, mut init: ToInit) -> Result<()> {
    let (attr, _) = qp.query(passive, None)?;
    match attr.state {
        QpState::Init => init.access = attr.access,
        QpState::Reset => {}
        _ => qp.modify(passive, &QpModify::Reset, None)?,
    }
    qp.modify(passive, &QpModify::Init(init), None)
}

pub(crate) fn req(edge: &Edge, req: In<CmReq>) -> Result<()> {
    let (passive, req) = (passive()?, req.snapshot()?);
    if req.flags & FLAGS_SYNC != 0 {
        return Err(Status::Unsupported);
    }
    check_connected(req.qp_type)?;
    let (qp, node) = edge.find::<Qp>(req.h_qp)?;
    let (local, rep) =
        (local_qp(passive, &qp, req.qp_type)?, req.pfn_cm_rep_cb().ok_or(Status::InvalidSetting)?);
    let (primary, alternate) =
        (req.p_primary_path().get().ok_or(Status::InvalidSetting)?, req.p_alt_path().get());
    let request = req.to_param(&primary, alternate.as_ref(), req.p_req_pdata());
    let connection = Connection::open(&node.client, &primary, |instance, owner| {
        instance.create_endpoint(owner)
    })?;
    let on_rej = req.pfn_cm_rej_cb();
    let on_mra = req.pfn_cm_mra_cb();
    connection.name(|callbacks| {
        callbacks.rep = Some(rep);
        callbacks.rej = on_rej;
        callbacks.mra = on_mra;
    });
    let sent = connection.with(|endpoint| {
        let mut init = endpoint.prepare_req(&local, &request)?;
        // A request names no rights. The peer gets all, until `cm_rtu` names them.
        init.access |= Access::RDMA_READ | Access::RDMA_WRITE | Access::ATOMIC;
        initialise(passive, &qp, init)?;
        connection.set_qp((qp, node));
        endpoint.send_req()
    });
    sent.inspect_err(|_| connection.dispose(passive))
}

/// What a client may change on the QP's way to RTS. Zero leaves each as it is.
struct Extras {
    access: u32,
    sq_depth: u32,
    rq_depth: u32,
}

#[inline(never)]
fn make_ready(passive: Passive, endpoint: &Endpoint, qp: &Ref<Qp>, extras: &Extras) -> Result<()> {
    let given = |value: u32| (value != 0).then_some(value);
    let mut rtr = endpoint.rtr()?;
    rtr.options.access = given(extras.access).map(access).transpose()?;
    (rtr.options.sq_depth, rtr.options.rq_depth) = (given(extras.sq_depth), given(extras.rq_depth));
    qp.modify(passive, &QpModify::Rtr(rtr), None)?;
    qp.modify(passive, &QpModify::Rts(endpoint.rts()?), None)
}

/// Rejects a connection that the client cannot go on with, since the peer would otherwise wait in vain.
fn give_up(connection: &Connection, reason: RejectReason) {
    connection.with(|endpoint| endpoint.send_rej(reason, &[], &[])).ok();
    connection.end();
}

/// A call out of turn must not end a connection that is in use.
fn check_turn(connection: &Connection, states: [State; 2]) -> Result<()> {
    let state = connection.with(|endpoint| Ok(endpoint.state()))?;
    if states.contains(&state) { Ok(()) } else { Err(Status::InvalidState) }
}

fn answering_qp(
    edge: &Edge,
    passive: Passive,
    connection: &Connection,
    rep: &CmRep,
) -> Result<(Ref<Qp>, Arc<Node>, LocalQp)> {
    let (qp, node) = edge.find::<Qp>(rep.h_qp)?;
    if !connection.is_of(&node.client) {
        return Err(Status::InvalidQpHandle);
    }
    let local = local_qp(passive, &qp, rep.qp_type)?;
    Ok((qp, node, local))
}

pub(crate) fn rep(edge: &Edge, handle: CmHandle, rep: In<CmRep>) -> Result<()> {
    let (passive, rep, connection) =
        (passive()?, rep.snapshot()?, Connection::of_handle(edge, handle)?);
    check_turn(&connection, [State::ReqRcvd, State::ReqMraSent])?;
    let (qp, node, local) = answering_qp(edge, passive, &connection, &rep)
        .inspect_err(|_| give_up(&connection, RejectReason::NO_QP))?;
    let reply = rep.to_param(rep.p_rep_pdata());
    let init = connection
        .with(|endpoint| endpoint.prepare_rep(&local, &reply))
        .inspect_err(|_| give_up(&connection, RejectReason::NO_RESOURCES))?;
    let on_rej = rep.pfn_cm_rej_cb();
    let on_mra = rep.pfn_cm_mra_cb();
    let on_rtu = rep.pfn_cm_rtu_cb();
    let on_lap = rep.pfn_cm_lap_cb();
    let on_dreq = rep.pfn_cm_dreq_cb();
    connection.name(|callbacks| {
        callbacks.rej = on_rej;
        callbacks.mra = on_mra;
        callbacks.rtu = on_rtu;
        callbacks.lap = on_lap;
        callbacks.dreq = on_dreq;
    });
    let extras = Extras { access: rep.access_ctrl, sq_depth: rep.sq_depth, rq_depth: rep.rq_depth };
    let sent = connection.with(|endpoint| {
        initialise(passive, &qp, ToInit { access: access(rep.access_ctrl)?, ..init })?;
        connection.set_qp((qp.clone(), node));
        if rep.p_recv_wr != 0 {
            post::recv(edge, rep.h_qp, rep.p_recv_wr(), rep.pp_recv_failure())?;
        }
        make_ready(passive, endpoint, &qp, &extras)?;
        endpoint.send_rep()
    });
    sent.inspect_err(|_| give_up(&connection, RejectReason::NO_QP))
}

pub(crate) fn rtu(edge: &Edge, handle: CmHandle, rtu: In<CmRtu>) -> Result<()> {
    let (passive, rtu, connection) =
        (passive()?, rtu.snapshot()?, Connection::of_handle(edge, handle)?);
    check_turn(&connection, [State::RepRcvd, State::RepMraSent])?;
    let on_apr = rtu.pfn_cm_apr_cb();
    let on_dreq = rtu.pfn_cm_dreq_cb();
    connection.name(|callbacks| {
        callbacks.apr = on_apr;
        callbacks.dreq = on_dreq;
    });
    let extras = Extras { access: rtu.access_ctrl, sq_depth: rtu.sq_depth, rq_depth: rtu.rq_depth };
    let sent = connection.with(|endpoint| {
        make_ready(passive, endpoint, &connection.qp()?.0, &extras)?;
        endpoint.send_rtu(rtu.p_rtu_pdata())
    });
    sent.inspect_err(|_| give_up(&connection, RejectReason::NO_QP))
}

pub(crate) fn rej(edge: &Edge, handle: CmHandle, rej: In<CmRej>) -> Result<()> {
    let (rej, connection) = (rej.snapshot()?, Connection::of_handle(edge, handle)?);
    let (info, data) = (rej.p_ari(), rej.p_rej_pdata());
    connection.with(|endpoint| endpoint.send_rej(rej.rej_status, info, data))?;
    connection.end();
    Ok(())
}

pub(crate) fn mra(edge: &Edge, handle: CmHandle, mra: In<CmMra>) -> Result<()> {
    let (mra, connection) = (mra.snapshot()?, Connection::of_handle(edge, handle)?);
    connection.with(|endpoint| endpoint.send_mra(mra.svc_timeout, mra.p_mra_pdata()))
}

pub(crate) fn lap(edge: &Edge, lap: In<CmLap>) -> Result<()> {
    let lap = lap.snapshot()?;
    let connection = Connection::of_qp(&edge.find::<Qp>(lap.h_qp)?.1)?;
    let path = lap.p_alt_path().get().ok_or(Status::InvalidSetting)?;
    let on_apr = lap.pfn_cm_apr_cb();
    connection.name(|callbacks| callbacks.apr = on_apr.or(callbacks.apr));
    let data = lap.p_lap_pdata();
    connection.with(|endpoint| endpoint.send_lap(&path, lap.remote_resp_timeout, data))
}

pub(crate) fn apr(edge: &Edge, handle: CmHandle, apr: In<CmApr>) -> Result<()> {
    let (passive, apr, connection) =
        (passive()?, apr.snapshot()?, Connection::of_handle(edge, handle)?);
    let (info, data) = (apr.p_info(), apr.p_apr_pdata());
    connection.with(|endpoint| {
        let load = QpModify::Rts(endpoint.prepare_apr(apr.apr_status, info, data)?);
        if apr.apr_status == PathStatus::LOADED {
            connection.qp()?.0.modify(passive, &load, None)?;
        }
        endpoint.send_apr()
    })
}

pub(crate) fn dreq(edge: &Edge, dreq: In<CmDreq>) -> Result<()> {
    let dreq = dreq.snapshot()?;
    let connection = Connection::of_qp(&edge.find::<Qp>(dreq.h_qp)?.1)?;
    let on_drep = dreq.pfn_cm_drep_cb();
    connection.name(|callbacks| callbacks.drep = on_drep.or(callbacks.drep));
    connection.with(|endpoint| endpoint.send_dreq(dreq.p_dreq_pdata()))
}

pub(crate) fn drep(edge: &Edge, handle: CmHandle, drep: In<CmDrep>) -> Result<()> {
    let (drep, connection) = (drep.snapshot()?, Connection::of_handle(edge, handle)?);
    connection.with(|endpoint| endpoint.send_drep(drep.p_drep_pdata()))?;
    connection.end();
    Ok(())
}
