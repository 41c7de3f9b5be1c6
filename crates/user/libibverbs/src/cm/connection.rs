//! What a program does to a connection, or to a question for a datagram service.

use std::sync::Arc;

use iba::mad::cm::ip::{IpHeader, UDP_QKEY};
use iba::mad::cm::{RejectReason, failover};
use ibal_abi::request::*;
use ibal_abi::{copy_prefix, raw};
use zerocopy::IntoBytes;

use super::attributes::{RNR_TIMEOUT, fail_qp, take_through};
use super::channel::{Notice, finish};
use super::event::Report;
use super::id::{Id, Stage, State};
use super::inbox;
use crate::abi::*;
use crate::call::{self, Failure, Result, given};
use crate::pointer::{Array, Handle};
use crate::verbs::Qp;

/// Linux's: a message is sent 16 times, 4.3 s apart.
const RESPONSE_TIMEOUT: u8 = 20;
const MESSAGE_RETRIES: u8 = 15;

/// A request that has been sent, and may have to be again.
pub type Outgoing = Box<CepPreReqIn>;

/// Linux's choices for a program that makes none.
fn param_or_default(param: Option<&rdma_conn_param>) -> rdma_conn_param {
    param.copied().unwrap_or(rdma_conn_param {
        responder_resources: RDMA_MAX_RESP_RES,
        initiator_depth: RDMA_MAX_INIT_DEPTH,
        retry_count: 7,
        rnr_retry_count: 7,
        ..Default::default()
    })
}

/// Fills a message's private data, and gives its length.
fn put(room: &mut [u8], header: &[u8], data: usize, length: u8) -> Result<u8> {
    let (most, data) = (
        room.len() - header.len(),
        Array::<u8>::at(data as u64).first(if data == 0 { 0 } else { length })?,
    );
    let place = room.get_mut(..header.len() + data.len());
    let place = place.ok_or_else(|| {
        Failure::invalid(format_args!("this message takes at most {most} bytes of private data"))
    })?;
    Ok(copy_prefix(place, &[header, data].concat()) as u8)
}

fn check_read_limits(id: &Id, param: &rdma_conn_param) -> Result<()> {
    let ca = id.context()?.query()?.ca;
    let is_over = |wanted: u8, most: u8| wanted > most && wanted != RDMA_MAX_RESP_RES;
    if is_over(param.responder_resources, ca.max_qp_resp_res)
        || is_over(param.initiator_depth, ca.max_qp_init_depth)
    {
        return Err(Failure::invalid(
            "responder_resources or initiator_depth is above the device's limit",
        ));
    }
    Ok(())
}

/// The ID's QP, or the program's own that `qp_num` names.
fn local_qp(id: &Id, state: &mut State, param: &rdma_conn_param) -> Result<Handle<Qp>> {
    let number = id.c.qp.get().map_or(param.qp_num, |qp| qp.queues.number);
    let found = id.driver.qps.lock().get(&(id.context()?.device.guid, number)).copied();
    let qp = found.ok_or_else(|| {
        Failure::invalid(format_args!("the ID has no QP, and qp_num {number} names none"))
    })?;
    id.c.qp_type.set(qp.init.qp_type);
    state.connected_qp = qp.queues.handle;
    Ok(qp)
}

pub fn send_request(id: &Id, state: &mut State, request: Outgoing) -> Result<()> {
    id.file()?.verb::<CepPreReq>(&request)?;
    id.file()?.verb::<CepSendReq>(&state.endpoint()?)?;
    state.outgoing = Some(request);
    Ok(())
}

pub fn send_question(
    id: Handle<Id>,
    state: &mut State,
    mut question: Box<CepSidrReqIn>,
) -> Result<()> {
    if state.refusals != 0 {
        // An endpoint asks only once.
        inbox::close(id.file()?, state.endpoint()?.cid);
        state.cid = None;
        question.cid = inbox::open(id, state)?;
    }
    id.file()?.verb::<CepSidrReq>(&question)?;
    state.question = Some(question);
    Ok(())
}

fn connect(id: Handle<Id>, state: &mut State, param: &rdma_conn_param) -> Result<()> {
    state.expect(&[Stage::RouteResolved], "has resolved its route")?;
    let (local, peer) = (given(state.local, "the address")?, given(state.peer, "the peer")?);
    let header = IpHeader::new(local, peer.ip())
        .ok_or_else(|| Failure::invalid("the two addresses are of two families"))?;
    let fill =
        |room: &mut [u8]| put(room, header.as_bytes(), param.private_data, param.private_data_len);
    let (cid, svc_id) = (inbox::open(id, state)?, id.service_id(peer.port()).into());
    if id.is_datagram() {
        let (ca_guid, path) = (state.bound_port()?.adapter.get().into(), state.path);
        let (resp_timeout, max_retries) = (RESPONSE_TIMEOUT, MESSAGE_RETRIES);
        let mut question = CepSidrReqIn {
            cid,
            resp_timeout,
            max_retries,
            ca_guid,
            svc_id,
            path,
            ..Default::default()
        };
        question.pdata_len = fill(&mut question.pdata)?;
        return send_question(id, state, Box::new(question));
    }
    check_read_limits(&id, param)?;
    let qp = &local_qp(&id, state, param)?.get().queues;
    let mut request = Box::new(CepPreReqIn { cid, paths: [state.path; 2], ..Default::default() });
    request.cm_req = raw::CmReq {
        svc_id,
        max_cm_retries: MESSAGE_RETRIES,
        p_req_pdata: 1,
        req_length: fill(&mut request.pdata)?,
        qp_type: qp.sizes.qp_type.to_raw(),
        h_qp: qp.handle,
        resp_res: param.responder_resources,
        init_depth: param.initiator_depth,
        remote_resp_timeout: RESPONSE_TIMEOUT,
        flow_ctrl: (param.flow_control != 0).into(),
        local_resp_timeout: RESPONSE_TIMEOUT,
        rnr_nak_timeout: RNR_TIMEOUT,
        rnr_retry_cnt: param.rnr_retry_count,
        retry_cnt: param.retry_count,
        ..Default::default()
    };
    send_request(&id, state, request)
}

pub extern "C-unwind" fn rdma_connect(
    id: Option<Handle<Id>>,
    param: Option<&rdma_conn_param>,
) -> i32 {
    finish("rdma_connect", id, |id| {
        let state = &mut *id.state.lock();
        connect(id, state, &param_or_default(param))?;
        state.stage = Stage::Connecting;
        Ok(true)
    })
}

pub fn confirm(id: &Id, state: &mut State) -> Result<()> {
    id.file()?.verb::<CepRtu>(&CepDataIn { cid: state.endpoint()?.cid, ..Default::default() })?;
    state.stage = Stage::Connected;
    Ok(())
}

pub extern "C" fn rdma_establish(id: Option<Handle<Id>>) -> i32 {
    call::minus_one("rdma_establish", || {
        let id = given(id, "id")?;
        let state = &mut *id.state.lock();
        state.expect(&[Stage::Responded], "has had RDMA_CM_EVENT_CONNECT_RESPONSE")?;
        confirm(&id, state)
    })
}

/// `None` refuses.
fn answer_question(
    id: &Id,
    state: &mut State,
    qp: Option<u32>,
    data: usize,
    length: u8,
) -> Result<()> {
    let (cid, accepts, qpn) = (state.endpoint()?.cid, qp.is_some().into(), qp.unwrap_or(0));
    let mut answer = CepSidrRepIn { cid, accepts, qpn, qkey: UDP_QKEY, ..Default::default() };
    answer.pdata_len = put(&mut answer.pdata, &[], data, length)?;
    id.file()?.verb::<CepSidrRep>(&answer)?;
    state.stage = Stage::Closed;
    Ok(())
}

fn accept(handle: Handle<Id>, state: &mut State, param: &rdma_conn_param) -> Result<()> {
    let id = handle.get();
    check_read_limits(id, param)?;
    let (qp, endpoint, file) = (local_qp(id, state, param)?, state.endpoint()?, id.file()?);
    let mut reply = CepPreRepIn { cid: endpoint.cid, ..Default::default() };
    reply.cm_rep = raw::CmRep {
        p_rep_pdata: 1,
        rep_length: put(&mut reply.pdata, &[], param.private_data, param.private_data_len)?,
        h_qp: qp.queues.handle,
        qp_type: qp.queues.sizes.qp_type.to_raw(),
        init_depth: if param.initiator_depth == RDMA_MAX_INIT_DEPTH {
            state.offered_depth
        } else {
            param.initiator_depth
        },
        failover_accepted: failover::UNSUPPORTED,
        flow_ctrl: (param.flow_control != 0).into(),
        rnr_nak_timeout: RNR_TIMEOUT,
        rnr_retry_cnt: param.rnr_retry_count,
        ..Default::default()
    };
    if param.responder_resources != RDMA_MAX_RESP_RES {
        let (cid, resp_res) = (endpoint.cid, param.responder_resources);
        file.verb::<CepOfferReads>(&CepOfferReadsIn { cid, resp_res, ..Default::default() })?;
    }
    file.verb::<CepPreRep>(&reply)?;
    id.c.qp
        .get()
        .map(|qp| take_through(id, state, &qp, &[IBV_QPS_RTR, IBV_QPS_RTS]))
        .transpose()?;
    // If the program leaves its own QP in RTR, the driver takes the first packet for the RTU, and ignores that.
    let accepting = Arc::downgrade(&handle.share());
    qp.source.at_first_packet(move || {
        accepting.upgrade().inspect(|id| _ = establish_early(Handle::of(id)));
    });
    file.verb::<CepSendRep>(&endpoint).inspect_err(|_| _ = fail_qp(id))?;
    state.stage = Stage::Accepted;
    Ok(())
}

pub extern "C-unwind" fn rdma_accept(
    id: Option<Handle<Id>>,
    param: Option<&rdma_conn_param>,
) -> i32 {
    finish("rdma_accept", id, |id| {
        let (state, param) = (&mut *id.state.lock(), param_or_default(param));
        state.expect(&[Stage::Requested], "has a request to answer")?;
        if id.is_datagram() {
            let qp = id.c.qp.get().map_or(param.qp_num, |qp| qp.queues.number);
            return answer_question(
                &id,
                state,
                Some(qp),
                param.private_data,
                param.private_data_len,
            )
            .map(|()| false);
        }
        accept(id, state, &param).map(|()| true)
    })
}

pub fn reject(id: &Id, state: &mut State, data: usize, length: u8) -> Result<()> {
    if id.is_datagram() {
        return answer_question(id, state, None, data, length);
    }
    let mut refusal = CepRejIn {
        cid: state.endpoint()?.cid,
        rej_status: RejectReason::CONSUMER,
        ..Default::default()
    };
    refusal.pdata_len = put(&mut refusal.pdata, &[], data, length)?;
    id.file()?.verb::<CepRej>(&refusal)?;
    state.stage = Stage::Closed;
    Ok(())
}

pub extern "C" fn rdma_reject(id: Option<Handle<Id>>, data: usize, length: u8) -> i32 {
    call::minus_one("rdma_reject", || {
        let id = given(id, "id")?;
        let state = &mut *id.state.lock();
        state.expect(
            &[Stage::Requested, Stage::Responded],
            "has a request or a response to answer",
        )?;
        reject(&id, state, data, length)
    })
}

/// A packet has shown that the client has the reply, though its confirmation has not come.
fn establish_early(id: Handle<Id>) -> Result<()> {
    let state = &mut *id.state.lock();
    if state.stage == Stage::Connected {
        return Err(Failure::quiet(libc::EISCONN));
    }
    state.expect(&[Stage::Accepted], "has accepted")?;
    state.stage = Stage::Connected;
    Id::notify(id, state, Notice::Report(Report::new(RDMA_CM_EVENT_ESTABLISHED, 0)));
    Ok(())
}

pub extern "C" fn rdma_notify(id: Option<Handle<Id>>, event: u32) -> i32 {
    call::minus_one("rdma_notify", || match event {
        IBV_EVENT_COMM_EST => establish_early(given(id, "id")?),
        _ => Err(Failure::invalid("the event is not IBV_EVENT_COMM_EST")),
    })
}

pub extern "C-unwind" fn rdma_disconnect(id: Option<Handle<Id>>) -> i32 {
    finish("rdma_disconnect", id, |id| {
        let (state, file) = (&mut *id.state.lock(), id.file()?);
        fail_qp(&id)?;
        let cid = state
            .cid
            .filter(|_| state.stage != Stage::Listening)
            .ok_or(Failure::quiet(libc::EINVAL))?;
        if id.is_datagram() {
            return Ok(false);
        }
        // The driver may know more than the events that the program has got. Whichever message fits its state is sent.
        if file.verb::<CepDreq>(&CepDreqIn { cid, ..Default::default() }).is_err() {
            _ = file.verb::<CepDrep>(&CepDataIn { cid, ..Default::default() });
        }
        state.stage = match state.stage {
            Stage::Connected => Stage::Disconnecting,
            Stage::PeerLeft => Stage::Closed,
            stage => stage,
        };
        Ok(state.stage == Stage::Disconnecting)
    })
}
