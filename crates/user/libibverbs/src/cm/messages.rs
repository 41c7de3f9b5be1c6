//! What a peer's message does to an ID, and the event that the program gets for it.

use std::sync::Arc;

use iba::mad::cm::ip::{IpHeader, UDP_QKEY};
use iba::mad::cm::sidr::{SidrRep, SidrReq, SidrStatus};
use iba::mad::cm::{Message, PathStatus, Rej, RejectReason, Rep, Req};
use iba::mad::sa::{PathRecord, Selected, Selector};
use iba::mad::{Attribute, overlay};
use iba::packet::Grh;
use iba::verbs::Mtu;
use ibal_abi::request::{CepDataIn, CepDrep, CepPollOut, CepPreApr, CepPreAprIn, CepSendApr};
use zerocopy::transmute;

use super::attributes::{fail_qp, take_through};
use super::connection::{confirm, reject, send_request};
use super::event::{Details, Report};
use super::id::{Id, Stage, State};
use super::inbox;
use crate::abi::*;
use crate::call::{self, Failure, Result, given};
use crate::pointer::Handle;
use crate::verbs::address::ah_attr_of;

const NAME: &str = "rdma_get_cm_event";

/// The path back to the sender of a request.
fn reverse_path(req: &Req) -> PathRecord {
    let (wire, exactly) = (&req.primary, |value| Selected::new(Selector::Exactly, value));
    let mut path = PathRecord::default();
    (path.sgid, path.dgid, path.slid, path.dlid) =
        (wire.ends.remote_gid, wire.ends.local_gid, wire.ends.remote_lid, wire.ends.local_lid);
    (path.traffic_class, path.pkey) = (wire.traffic_class, req.pkey);
    (path.mtu, path.rate, path.packet_life) =
        (exactly(req.mtu()), exactly(wire.rate()), exactly(wire.ack_timeout().saturating_sub(1)));
    path.set_flow_label(wire.flow_label());
    path.set_hop_limit(wire.hop_limit);
    path.set_service_level(wire.service_level());
    path
}

/// Gives a listen's new ID its request. `None` if that names addresses that are not its own.
fn take_request(child: Handle<Id>, port: u16, message: &CepPollOut) -> Result<Option<Report>> {
    let (data, grh): (_, Grh) = (&message.mad_buf.data, transmute!(message.grh));
    let (req, question): (&Req, &SidrReq) = (overlay(data), overlay(data));
    let private_data: &[u8] =
        if child.is_datagram() { &question.private_data } else { &req.private_data };
    let Some((peer, local)) = IpHeader::ends_of_request(private_data, &grh) else {
        return Ok(None);
    };
    let Some(own) = child.file()?.ip_to_port(local)? else { return Ok(None) };
    let state = &mut *child.state.lock();
    child.set_port(state, own)?;
    child.set_addresses(state, (local, port).into(), Some(peer));
    let details = if child.is_datagram() {
        (state.path.sgid, state.path.dgid) = (grh.dgid, grh.sgid);
        Details::Datagram(Default::default())
    } else {
        (state.path, state.offered_depth) = (reverse_path(req), req.responder_resources());
        Details::Connection(rdma_conn_param {
            responder_resources: req.initiator_depth(),
            initiator_depth: req.responder_resources(),
            flow_control: req.flow_control(),
            retry_count: req.retry_count(),
            rnr_retry_count: req.rnr_retry_count(),
            srq: req.srq(),
            qp_num: req.qp(),
            ..Default::default()
        })
    };
    child.publish_path(&state.path);
    state.stage = Stage::Requested;
    inbox::fetch(child, state)?;
    let report = Report::new(RDMA_CM_EVENT_CONNECT_REQUEST, 0)
        .with(private_data.get(size_of::<IpHeader>()..).ok_or_else(Failure::bug)?, details);
    Ok(Some(Report { request: Some(child), ..report }))
}

/// A request that cannot be taken is rejected, and the listen goes on.
fn requested(
    listen: Handle<Id>,
    state: &mut State,
    message: &CepPollOut,
) -> Result<Option<Report>> {
    let (file, port) = (listen.file()?, given(state.local, "the address")?.port());
    let take = || {
        let child = listen.child(state).inspect_err(|_| inbox::close(file, message.new_cid))?;
        inbox::adopt(child, &mut child.state.lock(), message.new_cid);
        let taken = take_request(child, port, message);
        if !matches!(taken, Ok(Some(_))) {
            Id::destroy(child)?;
        }
        taken
    };
    let report = call::run(NAME, take).ok().flatten();
    state.backlog += 1;
    _ = call::run(NAME, || inbox::fetch(listen, state));
    Ok(report)
}

fn replied(id: &Id, state: &mut State, rep: &Rep) -> Report {
    let details = Details::Connection(rdma_conn_param {
        responder_resources: rep.initiator_depth,
        initiator_depth: rep.responder_resources,
        flow_control: rep.flow_control(),
        rnr_retry_count: rep.rnr_retry_count(),
        srq: rep.srq(),
        qp_num: rep.qp(),
        ..Default::default()
    });
    state.stage = Stage::Responded;
    let Some(qp) = id.c.qp.get() else {
        return Report::new(RDMA_CM_EVENT_CONNECT_RESPONSE, 0).with(&rep.private_data, details);
    };
    match call::run(NAME, || {
        take_through(id, state, &qp, &[IBV_QPS_RTR, IBV_QPS_RTS]).and_then(|()| confirm(id, state))
    }) {
        Ok(()) => Report::new(RDMA_CM_EVENT_ESTABLISHED, 0).with(&rep.private_data, details),
        Err(errno) => {
            // The peer may have given up first.
            _ = (reject(id, state, 0, 0), fail_qp(id));
            state.stage = Stage::Closed;
            Report::new(RDMA_CM_EVENT_CONNECT_ERROR, -errno)
        }
    }
}

/// Linux's programs cannot choose a path's MTU, so the library finds one that the server's link has.
fn retries_with_smaller_mtu(id: &Id, state: &mut State) -> bool {
    let Some(mut request) =
        state.outgoing.take().filter(|_| state.path.mtu.value() > Mtu::Bytes256.to_raw())
    else {
        return false;
    };
    state.path.mtu = Selected::new(Selector::Exactly, state.path.mtu.value() - 1);
    request.paths[0] = state.path;
    id.publish_path(&state.path);
    send_request(id, state, request).is_ok()
}

/// The driver makes up a REJ when the QP is destroyed, or its adapter leaves.
fn rejected(id: &Id, state: &mut State, rej: &Rej, is_from_peer: bool) -> Option<Report> {
    if rej.reason == RejectReason::INVALID_MTU
        && state.stage == Stage::Connecting
        && retries_with_smaller_mtu(id, state)
    {
        return None;
    }
    let before = std::mem::replace(&mut state.stage, Stage::Closed);
    // The program may have destroyed the QP behind the ID's back.
    if is_from_peer || rej.reason != RejectReason::NO_QP {
        _ = fail_qp(id);
    }
    Some(match before {
        _ if !is_from_peer && rej.reason == RejectReason::NO_RESOURCES => {
            Report::new(RDMA_CM_EVENT_DEVICE_REMOVAL, 0)
        }
        Stage::PeerLeft | Stage::Closed => return None,
        Stage::Connected | Stage::Disconnecting => Report::new(RDMA_CM_EVENT_DISCONNECTED, 0),
        _ => Report::new(RDMA_CM_EVENT_REJECTED, rej.reason.0.get().into())
            .with(&rej.private_data, Details::Connection(Default::default())),
    })
}

fn resolved(id: &Id, state: &State, rep: &SidrRep) -> Result<Report> {
    let (event, status) = match rep.status {
        SidrStatus::SUCCESS if rep.qkey.get() == UDP_QKEY => (RDMA_CM_EVENT_ESTABLISHED, 0),
        SidrStatus::SUCCESS => (RDMA_CM_EVENT_ADDR_ERROR, -libc::EINVAL),
        refusal => (RDMA_CM_EVENT_UNREACHABLE, refusal.0.into()),
    };
    let ah_attr = ah_attr_of(id.context()?.get(), &state.path.av(state.bound_port()?.number))?;
    let details =
        rdma_ud_param { ah_attr, qp_num: rep.qp(), qkey: rep.qkey.get(), ..Default::default() };
    Ok(Report::new(event, status).with(&rep.private_data, Details::Datagram(details)))
}

/// `rdma_cm` has no alternate paths.
fn refuse_path(id: &Id, state: &State) -> Result<()> {
    let (file, endpoint) = (id.file()?, state.endpoint()?);
    let mut answer = CepPreAprIn { cid: endpoint.cid, ..Default::default() };
    answer.cm_apr.apr_status = PathStatus::UNSUPPORTED;
    answer.cm_apr.h_qp = state.connected_qp;
    file.verb::<CepPreApr>(&answer)?;
    Ok(file.verb::<CepSendApr>(&endpoint).map(drop)?)
}

/// Deals with a message that makes no event, so that the channel does not become readable for it. Says whether it was one.
pub fn absorb(id: &Id, state: &mut State, message: &CepPollOut) -> bool {
    match (Message::of(&message.mad_buf), state.stage) {
        (Some(Message::Mra(_)), _) | (Some(Message::Rtu(_)), Stage::Connected) => {}
        // If this fails the peer's own retries end its attempt.
        (Some(Message::Lap(_)), _) => _ = refuse_path(id, state),
        // As on Linux, the program learns of it when its accept fails.
        (Some(Message::Rej(_)), Stage::Requested) => state.stage = Stage::Closed,
        _ => return false,
    }
    true
}

pub fn apply(id: &Arc<Id>, message: &CepPollOut) -> Result<Option<Report>> {
    use Stage::*;
    let (state, mad) = (&mut *id.state.lock(), &message.mad_buf);
    let (is_unanswered, is_from_peer) =
        (message.element.status != 0, message.element.remote_qp.get() != 0);
    let (stage, event, status) = match (Message::of(mad), state.stage) {
        (_, Destroyed) => {
            inbox::close(id.file()?, message.new_cid);
            return Ok(None);
        }
        (_, Listening) => return requested(Handle::of(id), state, message),
        (Some(Message::Dreq(_)), _) if is_unanswered => {
            (Closed, RDMA_CM_EVENT_DISCONNECTED, -libc::ETIMEDOUT)
        }
        _ if is_unanswered => (Closed, RDMA_CM_EVENT_UNREACHABLE, -libc::ETIMEDOUT),
        (None, Connecting) if mad.header.attribute_id.get() == SidrRep::ID => {
            state.stage = Closed;
            return resolved(id, state, overlay(&mad.data)).map(Some);
        }
        (Some(Message::Rep(rep)), Connecting) => return Ok(Some(replied(id, state, rep))),
        (Some(Message::Rej(rej)), _) => return Ok(rejected(id, state, rej, is_from_peer)),
        (Some(Message::Rtu(_)), Accepted) => (Connected, RDMA_CM_EVENT_ESTABLISHED, 0),
        (Some(Message::Dreq(_)), Disconnecting) => {
            // Two have crossed, and the program has done its part.
            _ = id
                .file()?
                .verb::<CepDrep>(&CepDataIn { cid: state.endpoint()?.cid, ..Default::default() });
            (Closed, RDMA_CM_EVENT_DISCONNECTED, 0)
        }
        (Some(Message::Dreq(_)), _) => (PeerLeft, RDMA_CM_EVENT_DISCONNECTED, 0),
        (Some(Message::Drep(_)), _) => (Closed, RDMA_CM_EVENT_DISCONNECTED, 0),
        _ => return Ok(None),
    };
    state.stage = stage;
    Ok(Some(Report::new(event, status)))
}
