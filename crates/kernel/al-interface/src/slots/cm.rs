//! The client's side of the connection protocol, on the access layer's [`Connector`](access_layer::cm::Connector).

use access_layer::cm::{Accept, QpInit, RtrChanges};
use access_layer::object::Ref;
use access_layer::resource::Qp;
use al_abi::{CmDrep, CmDreq, CmHandle, CmRej, CmRtu, FLAGS_SYNC};
use complib_kmode::Passive;
use iba::mad::cm::RejectReason;
use ibal_abi::raw::{CmApr, CmLap, CmMra, CmRep, CmReq};
use verbs::{Access, QpType, Result, Status};

use super::connection::{Callbacks, Connection};
use super::{access, post};
use crate::edge::Edge;
use crate::foreign::{In, Snapshot, passive};

/// Datagram services are resolved by SIDR, which the original lacks too.
pub(super) fn check_connected(qp_type: u32) -> Result<()> {
    match QpType::from_raw(qp_type) {
        Some(QpType::ReliableConnected | QpType::UnreliableConnected) => Ok(()),
        Some(QpType::UnreliableDatagram) => Err(Status::Unsupported),
        _ => Err(Status::InvalidSetting),
    }
}

fn check_type(qp: &Ref<Qp>, qp_type: u32) -> Result<()> {
    check_connected(qp_type)?;
    if qp.hold()?.info.qp_type.to_raw() == qp_type { Ok(()) } else { Err(Status::InvalidQpHandle) }
}

pub(crate) fn req(edge: &Edge, req: In<CmReq>) -> Result<()> {
    let (passive, req) = (passive()?, req.snapshot()?);
    if req.flags & FLAGS_SYNC != 0 {
        return Err(Status::Unsupported);
    }
    check_connected(req.qp_type)?;
    let (qp, node) = edge.find::<Qp>(req.h_qp)?;
    check_type(&qp, req.qp_type)?;
    let rep = req.pfn_cm_rep_cb().ok_or(Status::InvalidSetting)?;
    let (primary, alternate) =
        (req.p_primary_path().get().ok_or(Status::InvalidSetting)?, req.p_alt_path().get());
    let param = req.to_param(&primary, alternate.as_ref(), req.p_req_pdata());
    let connection = Connection::open(&node.client, &primary, |instance, owner| {
        instance.create_endpoint(owner)
    })?;
    let (rej, mra) = (req.pfn_cm_rej_cb(), req.pfn_cm_mra_cb());
    connection.set_callbacks(|callbacks| {
        *callbacks = Callbacks { rep: Some(rep), rej, mra, ..*callbacks }
    });
    // A request names no rights. The peer gets all, until `cm_rtu` names them.
    let init = QpInit::Forced(
        Access::LOCAL_WRITE | Access::RDMA_READ | Access::RDMA_WRITE | Access::ATOMIC,
    );
    let sent =
        connection.connector()?.connect(passive, &qp, &param, init, || connection.set_qp(node));
    if sent.is_err() {
        connection.dispose(passive);
    }
    sent
}

/// In `cm_rep` and `cm_rtu`, zero leaves each of these as it is.
fn rtr_changes(access_ctrl: u32, sq_depth: u32, rq_depth: u32) -> Result<RtrChanges> {
    let given = |value: u32| (value != 0).then_some(value);
    let access = given(access_ctrl).map(access).transpose()?;
    Ok(RtrChanges { access, sq_depth: given(sq_depth), rq_depth: given(rq_depth) })
}

/// Ends a connection whose `cm_rep` or `cm_rtu` has failed. The peer is told, unless the connector has done that.
fn end_on_error(passive: Passive, connection: &Connection, result: Result<()>) -> Result<()> {
    if result.is_err() {
        connection.connector()?.reject(passive, RejectReason::NO_QP);
        connection.finish(passive);
    }
    result
}

pub(crate) fn rep(edge: &Edge, handle: CmHandle, rep: In<CmRep>) -> Result<()> {
    let (passive, rep, connection) =
        (passive()?, rep.snapshot()?, Connection::of_handle(edge, handle)?);
    // A call out of turn must not end a connection that is in use.
    connection.connector()?.check_accept()?;
    end_on_error(passive, &connection, accept(edge, passive, &connection, &rep))
}

fn accept(
    edge: &Edge,
    passive: Passive,
    connection: &Connection,
    rep: &Snapshot<CmRep>,
) -> Result<()> {
    let (qp, node) = edge.find::<Qp>(rep.h_qp)?;
    if !connection.is_of(&node.client) {
        return Err(Status::InvalidQpHandle);
    }
    check_type(&qp, rep.qp_type)?;
    let accept = Accept {
        param: rep.to_param(rep.p_rep_pdata()),
        init: QpInit::Forced(access(rep.access_ctrl)?),
        changes: rtr_changes(rep.access_ctrl, rep.sq_depth, rep.rq_depth)?,
        refusal: RejectReason::NO_RESOURCES,
        patience: None,
    };
    let (rej, mra, rtu) = (rep.pfn_cm_rej_cb(), rep.pfn_cm_mra_cb(), rep.pfn_cm_rtu_cb());
    let (lap, dreq) = (rep.pfn_cm_lap_cb(), rep.pfn_cm_dreq_cb());
    connection.set_callbacks(|callbacks| {
        *callbacks = Callbacks { rej, mra, rtu, lap, dreq, ..*callbacks }
    });
    connection.connector()?.accept(passive, &qp, &accept, || {
        connection.set_qp(node);
        if rep.p_recv_wr != 0 {
            post::recv(edge, rep.h_qp, rep.p_recv_wr(), rep.pp_recv_failure())?;
        }
        Ok(())
    })
}

pub(crate) fn rtu(edge: &Edge, handle: CmHandle, rtu: In<CmRtu>) -> Result<()> {
    let (passive, rtu, connection) =
        (passive()?, rtu.snapshot()?, Connection::of_handle(edge, handle)?);
    let connector = connection.connector()?;
    connector.check_establish()?;
    let (apr, dreq) = (rtu.pfn_cm_apr_cb(), rtu.pfn_cm_dreq_cb());
    connection.set_callbacks(|callbacks| *callbacks = Callbacks { apr, dreq, ..*callbacks });
    let data = rtu.p_rtu_pdata();
    let sent = rtr_changes(rtu.access_ctrl, rtu.sq_depth, rtu.rq_depth)
        .and_then(|changes| connector.establish(passive, &changes, data));
    end_on_error(passive, &connection, sent)
}

pub(crate) fn rej(edge: &Edge, handle: CmHandle, rej: In<CmRej>) -> Result<()> {
    let (rej, connection) = (rej.snapshot()?, Connection::of_handle(edge, handle)?);
    let (info, data) = (rej.p_ari(), rej.p_rej_pdata());
    connection.endpoint()?.send_rej(rej.rej_status, info, data)?;
    connection.end();
    Ok(())
}

pub(crate) fn mra(edge: &Edge, handle: CmHandle, mra: In<CmMra>) -> Result<()> {
    let (mra, connection) = (mra.snapshot()?, Connection::of_handle(edge, handle)?);
    connection.endpoint()?.send_mra(mra.svc_timeout, mra.p_mra_pdata())
}

pub(crate) fn lap(edge: &Edge, lap: In<CmLap>) -> Result<()> {
    let lap = lap.snapshot()?;
    let connection = Connection::of_qp(&edge.find::<Qp>(lap.h_qp)?.1)?;
    let path = lap.p_alt_path().get().ok_or(Status::InvalidSetting)?;
    let on_apr = lap.pfn_cm_apr_cb();
    connection.set_callbacks(|callbacks| callbacks.apr = on_apr.or(callbacks.apr));
    let data = lap.p_lap_pdata();
    connection.endpoint()?.send_lap(&path, lap.remote_resp_timeout, data)
}

pub(crate) fn apr(edge: &Edge, handle: CmHandle, apr: In<CmApr>) -> Result<()> {
    let (passive, apr, connection) =
        (passive()?, apr.snapshot()?, Connection::of_handle(edge, handle)?);
    let (info, data) = (apr.p_info(), apr.p_apr_pdata());
    connection.connector()?.answer_lap(passive, apr.apr_status, info, data)
}

pub(crate) fn dreq(edge: &Edge, dreq: In<CmDreq>) -> Result<()> {
    let dreq = dreq.snapshot()?;
    let connection = Connection::of_qp(&edge.find::<Qp>(dreq.h_qp)?.1)?;
    let on_drep = dreq.pfn_cm_drep_cb();
    connection.set_callbacks(|callbacks| callbacks.drep = on_drep.or(callbacks.drep));
    connection.endpoint()?.send_dreq(dreq.p_dreq_pdata())
}

pub(crate) fn drep(edge: &Edge, handle: CmHandle, drep: In<CmDrep>) -> Result<()> {
    let (drep, connection) = (drep.snapshot()?, Connection::of_handle(edge, handle)?);
    connection.endpoint()?.send_drep(drep.p_drep_pdata())?;
    connection.end();
    Ok(())
}
