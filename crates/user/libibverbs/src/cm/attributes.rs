//! The attributes that take an ID's QP through its states.

use iba::mad::cm::ip::UDP_QKEY;
use iba::verbs::QpModify;
use ibal_abi::request::{CepGetRtr, CepGetRts, Cid, QpModOut};
use ibal_sys::{Error, SelfContained};

use super::id::{Id, State};
use crate::abi::*;
use crate::call::{Failure, Result};
use crate::verbs::Qp;
use crate::verbs::address::ah_attr_of;

/// 0.64 ms. Linux asks for 655 ms, which only makes a race with a receive slow.
pub const RNR_TIMEOUT: u8 = 12;

type Move = (ibv_qp_attr, u32);

fn agreed<R: SelfContained<Input = Cid, Output = QpModOut>>(
    id: &Id,
    state: &State,
) -> Result<QpModify> {
    let raw = id.file()?.verb::<R>(&state.endpoint()?)?.qp_mod;
    Ok(QpModify::try_from(&raw).map_err(Error::verb::<R>)?)
}

fn to_init(id: &Id, state: &State) -> Result<Move> {
    let port = state.bound_port()?;
    let pkeys = id.context()?.port(port.number.get().into())?.pkeys;
    // The top bit only says whether the port is a full member.
    let index = pkeys.iter().position(|pkey| (pkey ^ port.pkey) << 1 == 0);
    let pkey_index =
        index.ok_or_else(|| Failure::invalid("the port has left the address's partition"))? as u16;
    // A QP that serves no reads refuses them whatever its rights.
    let qp_access_flags =
        IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
    let attr = ibv_qp_attr {
        pkey_index,
        port_num: port.number.get(),
        qkey: UDP_QKEY,
        qp_access_flags,
        ..Default::default()
    };
    Ok((
        attr,
        IBV_QP_PKEY_INDEX
            | IBV_QP_PORT
            | if id.is_datagram() { IBV_QP_QKEY } else { IBV_QP_ACCESS_FLAGS },
    ))
}

fn of_connection(id: &Id, state: &State, change: QpModify) -> Result<Move> {
    let context = id.context()?;
    let (ca, if_reliable) =
        (context.query()?.ca, if id.c.qp_type.get() == IBV_QPT_RC { u32::MAX } else { 0 });
    Ok(match change {
        QpModify::Rtr(rtr) if let Some(path) = rtr.primary_av => (
            ibv_qp_attr {
                ah_attr: ah_attr_of(&context, &path)?,
                path_mtu: path.path_mtu.into(),
                dest_qp_num: rtr.dest_qp,
                rq_psn: rtr.rq_psn,
                max_dest_rd_atomic: rtr.resp_res.min(ca.max_qp_resp_res),
                min_rnr_timer: RNR_TIMEOUT,
                ..Default::default()
            },
            IBV_QP_AV
                | IBV_QP_PATH_MTU
                | IBV_QP_DEST_QPN
                | IBV_QP_RQ_PSN
                | if_reliable & (IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
        ),
        QpModify::Rts(rts) => (
            ibv_qp_attr {
                sq_psn: rts.sq_psn,
                timeout: state.options.ack_timeout.unwrap_or(rts.local_ack_timeout),
                retry_cnt: rts.retry_cnt,
                rnr_retry: rts.rnr_retry_cnt,
                max_rd_atomic: rts.init_depth.min(ca.max_qp_init_depth),
                ..Default::default()
            },
            IBV_QP_SQ_PSN
                | if_reliable
                    & (IBV_QP_TIMEOUT
                        | IBV_QP_RETRY_CNT
                        | IBV_QP_RNR_RETRY
                        | IBV_QP_MAX_QP_RD_ATOMIC),
        ),
        _ => return Err(Error::BadAnswer("a connection's attributes").into()),
    })
}

/// The move to `qp_state`.
pub fn move_to(id: &Id, state: &State, qp_state: u32) -> Result<Move> {
    let (attr, mask) = match qp_state {
        IBV_QPS_INIT => to_init(id, state)?,
        IBV_QPS_RTR if id.is_datagram() => Default::default(),
        IBV_QPS_RTS if id.is_datagram() => (Default::default(), IBV_QP_SQ_PSN),
        IBV_QPS_RTR => of_connection(id, state, agreed::<CepGetRtr>(id, state)?)?,
        IBV_QPS_RTS => of_connection(id, state, agreed::<CepGetRts>(id, state)?)?,
        _ => return Err(Failure::invalid("qp_state is not INIT, RTR or RTS")),
    };
    Ok((ibv_qp_attr { qp_state, ..attr }, mask | IBV_QP_STATE))
}

pub fn take_through(id: &Id, state: &State, qp: &Qp, qp_states: &[u32]) -> Result<()> {
    qp_states.iter().try_for_each(|&qp_state| {
        move_to(id, state, qp_state).and_then(|(attr, mask)| qp.modify(&attr, mask))
    })
}

/// Flushes the ID's QP, if it has one.
pub fn fail_qp(id: &Id) -> Result<()> {
    id.c.qp.get().map_or(Ok(()), |qp| {
        qp.modify(&ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() }, IBV_QP_STATE)
    })
}
