//! A peer's messages as `iba_cm_event`.

use access_layer::cm::Event;
use al_abi::*;
use iba::mad::Attribute;
use iba::mad::cm::{Dreq, Lap, Message, Rep, Req};
use verbs::{Guid, ToInit};
use zerocopy::{Immutable, IntoBytes};

use crate::foreign::lend;
use crate::proposals::{alternate_path, path_back, primary_path, qp_type};

pub(super) fn bare(event_type: CmEventType) -> IbaCmEvent {
    IbaCmEvent { event_type: event_type as u32, ..IbaCmEvent::default() }
}

fn with(event_type: CmEventType, data: &(impl IntoBytes + Immutable)) -> IbaCmEvent {
    let mut event = bare(event_type);
    event.data.as_mut_bytes().iter_mut().zip(data.as_bytes()).for_each(|(to, from)| *to = *from);
    event
}

/// A REQ that has reached `adapter`, at the port and partition of `init`.
#[inline(never)]
pub(super) fn of_req(req: &Req, adapter: Guid, init: &ToInit) -> IbaCmEvent {
    let data = IbaCmReqEvent {
        service_id: req.service_id,
        primary_path: primary_path(req),
        alt_path: alternate_path(req),
        qpn: req.qp().into(),
        qp_type: qp_type(req).to_raw(),
        starting_psn: req.starting_psn().into(),
        pdata: req.private_data,
        max_cm_retries: req.max_retries(),
        resp_res: req.initiator_depth(),
        init_depth: req.responder_resources(),
        remote_resp_timeout: req.remote_response_timeout(),
        flow_ctrl: req.flow_control(),
        local_resp_timeout: req.local_response_timeout(),
        rnr_retry_cnt: req.rnr_retry_count(),
        retry_cnt: req.retry_count(),
        srq: req.srq(),
        local_ca_guid: adapter.get().into(),
        remote_ca_guid: req.ca_guid,
        pkey_index: init.pkey_index,
        port_num: init.port.get(),
        ..IbaCmReqEvent::default()
    };
    with(CmEventType::ReqReceived, &data)
}

fn of_rep(rep: &Rep) -> IbaCmRepEvent {
    IbaCmRepEvent {
        rep: IbaCmRep {
            qpn: rep.qp().into(),
            starting_psn: rep.starting_psn().into(),
            p_pdata: lend(&rep.private_data),
            pdata_len: rep.private_data.len() as u8,
            failover_accepted: rep.failover(),
            resp_res: rep.initiator_depth,
            init_depth: rep.responder_resources,
            flow_ctrl: rep.flow_control(),
            rnr_retry_cnt: rep.rnr_retry_count(),
            srq: rep.srq(),
            ..IbaCmRep::default()
        },
        ca_guid: rep.ca_guid,
        target_ack_delay: rep.target_ack_delay(),
        ..IbaCmRepEvent::default()
    }
}

/// Runs `callback` on an event of a connection. Its pointers last for that call.
#[inline(never)]
pub(super) fn show<R>(event: &Event, callback: impl FnOnce(&mut IbaCmEvent) -> R) -> Option<R> {
    use CmEventType::*;
    if event.timed_out {
        return Some(callback(&mut bare(match event.mad.header.attribute_id.get() {
            Req::ID => ReqError,
            Rep::ID => RepError,
            Dreq::ID => DreqError,
            Lap::ID => LapError,
            _ => return None,
        })));
    }
    let message = Message::of(&event.mad)?;
    let (p_pdata, pdata_len) = (lend(message.private_data()), message.private_data().len() as u8);
    let private = IbaCmPdata { p_pdata, pdata_len, ..IbaCmPdata::default() };
    let proposed;
    let mut shown = match message {
        // Only a listen has those.
        Message::Req(_) => return None,
        Message::Rep(rep) => with(RepReceived, &of_rep(rep)),
        Message::Rtu(_) => with(RtuReceived, &private),
        Message::Dreq(_) => with(DreqReceived, &private),
        Message::Drep(_) => with(DrepReceived, &private),
        Message::Mra(mra) => {
            with(MraReceived, &IbaCmPdata { service_timeout: mra.service_timeout(), ..private })
        }
        Message::Rej(rej) => {
            let (ari, reason) = (lend(&rej.info), rej.reason.0);
            let ari_length = rej.info_length().min(rej.info.len() as u8);
            let data =
                IbaCmRejEvent { ari, p_pdata, reason, ari_length, pdata_len, _pad20: [0; _] };
            with(RejReceived, &data)
        }
        Message::Lap(lap) => {
            // A LAP has no partition and no MTU: they are the connection's.
            proposed = path_back(&lap.path(), 0.into(), 0);
            let (p_alt_path, remote_resp_timeout) =
                (lend(&proposed), lap.remote_response_timeout());
            let data =
                IbaCmLap { p_alt_path, p_pdata, pdata_len, remote_resp_timeout, _pad18: [0; _] };
            with(LapReceived, &data)
        }
        Message::Apr(apr) => {
            let (p_info, status) = (lend(&apr.info), apr.status.0);
            let info_length = apr.info_length.min(apr.info.len() as u8);
            let data = IbaCmApr { p_pdata, p_info, pdata_len, info_length, status, _pad19: [0; _] };
            with(AprReceived, &data)
        }
    };
    Some(callback(&mut shown))
}
