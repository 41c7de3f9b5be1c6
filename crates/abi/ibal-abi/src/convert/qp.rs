//! Queue pairs.

use iba::PortNumber;
use iba::verbs::{
    ApmState, AvAttr, QpAttr, QpCreate, QpHandles, QpModify, QpOptions, QpState, QpType, Status,
    ToInit, ToRtr, ToRts,
};

use super::{access, bit_if};
use crate::{raw, read_member, union_of};

// The bits of `opts` (`IB_MOD_QP_`).
const ALTERNATE_AV: u32 = 1 << 0;
const PKEY: u32 = 1 << 1;
const APM_STATE: u32 = 1 << 2;
const PRIMARY_AV: u32 = 1 << 3;
const RNR_NAK_TIMEOUT: u32 = 1 << 4;
const RESP_RES: u32 = 1 << 5;
const INIT_DEPTH: u32 = 1 << 6;
const PRIMARY_PORT: u32 = 1 << 7;
const ACCESS_CTRL: u32 = 1 << 8;
const QKEY: u32 = 1 << 9;
const SQ_DEPTH: u32 = 1 << 10;
const RQ_DEPTH: u32 = 1 << 11;
const CURRENT_STATE: u32 = 1 << 12;
const RETRY_CNT: u32 = 1 << 13;
const LOCAL_ACK_TIMEOUT: u32 = 1 << 14;
const RNR_RETRY_CNT: u32 = 1 << 15;

/// The options that a move to RTR has fields for. Programs also name its mandatory fields, to no effect.
const RTR_OPTIONS: u32 = ALTERNATE_AV | PKEY | ACCESS_CTRL | QKEY | SQ_DEPTH | RQ_DEPTH;

/// The options that mean nothing to a datagram QP, and whose fields can be invalid.
const CONNECTION_OPTIONS: u32 = ALTERNATE_AV | APM_STATE | PRIMARY_AV | ACCESS_CTRL;

impl From<&QpCreate> for raw::QpCreate {
    fn from(create: &QpCreate) -> Self {
        Self {
            qp_type: create.qp_type.to_raw(),
            sq_max_inline: create.sq_max_inline,
            sq_depth: create.sq_depth,
            rq_depth: create.rq_depth,
            sq_sge: create.sq_sge,
            rq_sge: create.rq_sge,
            sq_signaled: create.sq_signaled.into(),
            ..Self::default()
        }
    }
}

impl TryFrom<&raw::QpCreate> for QpCreate {
    type Error = Status;

    fn try_from(raw: &raw::QpCreate) -> Result<Self, Status> {
        Ok(Self {
            qp_type: QpType::from_raw(raw.qp_type).ok_or(Status::InvalidSetting)?,
            sq_max_inline: raw.sq_max_inline,
            sq_depth: raw.sq_depth,
            rq_depth: raw.rq_depth,
            sq_sge: raw.sq_sge,
            rq_sge: raw.rq_sge,
            sq_signaled: raw.sq_signaled != 0,
        })
    }
}

impl From<(QpAttr, QpHandles)> for raw::QpAttr {
    fn from((attr, QpHandles { pd, send_cq, recv_cq, srq }): (QpAttr, QpHandles)) -> Self {
        Self { h_pd: pd, h_sq_cq: send_cq, h_rq_cq: recv_cq, h_srq: srq, ..(&attr).into() }
    }
}

impl From<&QpAttr> for raw::QpAttr {
    fn from(attr: &QpAttr) -> Self {
        Self {
            qp_type: attr.create.qp_type.to_raw(),
            access_ctrl: attr.access.bits(),
            pkey_index: attr.pkey_index,
            sq_max_inline: attr.create.sq_max_inline,
            sq_depth: attr.create.sq_depth,
            rq_depth: attr.create.rq_depth,
            sq_sge: attr.create.sq_sge,
            rq_sge: attr.create.rq_sge,
            init_depth: attr.init_depth,
            resp_res: attr.resp_res,
            sq_signaled: attr.create.sq_signaled.into(),
            state: attr.state.to_raw(),
            num: attr.number.into(),
            dest_num: attr.dest_number.into(),
            qkey: attr.qkey.into(),
            sq_psn: attr.sq_psn.into(),
            rq_psn: attr.rq_psn.into(),
            primary_port: attr.primary_port.map_or(0, PortNumber::get),
            alternate_port: attr.alternate_av.map_or(0, |av| av.port.get()),
            primary_av: raw::AvAttr::from_optional(&attr.primary_av),
            alternate_av: raw::AvAttr::from_optional(&attr.alternate_av),
            apm_state: attr.apm_state.to_raw(),
            ..Self::default()
        }
    }
}

impl TryFrom<&raw::QpAttr> for QpAttr {
    type Error = Status;

    fn try_from(raw: &raw::QpAttr) -> Result<Self, Status> {
        Ok(Self {
            create: QpCreate {
                qp_type: QpType::from_raw(raw.qp_type).ok_or(Status::InvalidSetting)?,
                sq_max_inline: raw.sq_max_inline,
                sq_depth: raw.sq_depth,
                rq_depth: raw.rq_depth,
                sq_sge: raw.sq_sge,
                rq_sge: raw.rq_sge,
                sq_signaled: raw.sq_signaled != 0,
            },
            state: state(raw.state)?,
            number: raw.num.get(),
            dest_number: raw.dest_num.get(),
            access: access(raw.access_ctrl)?,
            pkey_index: raw.pkey_index,
            qkey: raw.qkey.get(),
            sq_psn: raw.sq_psn.get(),
            rq_psn: raw.rq_psn.get(),
            init_depth: raw.init_depth,
            resp_res: raw.resp_res,
            primary_port: PortNumber::new(raw.primary_port),
            primary_av: raw.primary_av.to_optional()?,
            alternate_av: raw.alternate_av.to_optional()?,
            // Adapters without path migration leave the field 0.
            apm_state: ApmState::from_raw(raw.apm_state).unwrap_or(ApmState::Migrated),
        })
    }
}

impl From<&QpModify> for raw::QpMod {
    fn from(modify: &QpModify) -> Self {
        let state = match modify {
            QpModify::Reset | QpModify::Error => union_of(&()),
            QpModify::Init(init) => union_of(&raw::QpModInit::from(init)),
            QpModify::Rtr(rtr) => union_of(&raw::QpModRtr::from(rtr)),
            QpModify::Rts(rts) => union_of(&raw::QpModRts::from(rts)),
            QpModify::Sqd { event } => union_of(&raw::QpModSqd { sqd_event: (*event).into() }),
        };
        Self { req_state: modify.target().to_raw(), state }
    }
}

impl TryFrom<&raw::QpMod> for QpModify {
    type Error = Status;

    fn try_from(raw: &raw::QpMod) -> Result<Self, Status> {
        match state(raw.req_state)? {
            QpState::Reset => Ok(Self::Reset),
            QpState::Init => ToInit::try_from(&read_member(&raw.state)).map(Self::Init),
            QpState::Rtr => ToRtr::try_from(&read_member(&raw.state)).map(Self::Rtr),
            QpState::Rts => ToRts::try_from(&read_member(&raw.state)).map(Self::Rts),
            QpState::Sqd | QpState::SqdDraining | QpState::SqdDrained => {
                let raw::QpModSqd { sqd_event } = read_member(&raw.state);
                Ok(Self::Sqd { event: sqd_event != 0 })
            }
            QpState::Error => Ok(Self::Error),
            QpState::SqError => Err(Status::InvalidQpState),
        }
    }
}

impl raw::QpMod {
    /// The transition for a QP of `qp_type`, whose port `own_port` gives.
    ///
    /// Programs leave unset what WinOFED's adapters never read: a connection's fields for a datagram QP, and the
    /// port of the primary path.
    pub fn to_transition(
        mut self,
        qp_type: QpType,
        own_port: impl FnOnce() -> Result<Option<PortNumber>, Status>,
    ) -> Result<QpModify, Status> {
        match (state(self.req_state)?, qp_type == QpType::UnreliableDatagram) {
            (QpState::Init, true) => {
                self.state =
                    union_of(&raw::QpModInit { access_ctrl: 0, ..read_member(&self.state) });
            }
            (QpState::Rtr, datagrams) => {
                let mut rtr: raw::QpModRtr = read_member(&self.state);
                let path = &mut rtr.primary_av;
                if datagrams {
                    *path = raw::AvAttr::default();
                    rtr.opts &= !CONNECTION_OPTIONS;
                } else if path.port_num == 0 && (path.dlid.get() != 0 || path.grh_valid != 0) {
                    path.port_num = own_port()?.map_or(0, PortNumber::get);
                }
                self.state = union_of(&rtr);
            }
            (QpState::Rts, true) => {
                let rts: raw::QpModRts = read_member(&self.state);
                self.state =
                    union_of(&raw::QpModRts { opts: rts.opts & !CONNECTION_OPTIONS, ..rts });
            }
            _ => {}
        }
        QpModify::try_from(&self)
    }
}

impl From<&ToInit> for raw::QpModInit {
    fn from(init: &ToInit) -> Self {
        Self {
            primary_port: init.port.get(),
            qkey: init.qkey.into(),
            pkey_index: init.pkey_index,
            access_ctrl: init.access.bits(),
            ..Self::default()
        }
    }
}

impl TryFrom<&raw::QpModInit> for ToInit {
    type Error = Status;

    fn try_from(raw: &raw::QpModInit) -> Result<Self, Status> {
        Ok(Self {
            port: port(raw.primary_port)?,
            qkey: raw.qkey.get(),
            pkey_index: raw.pkey_index,
            access: access(raw.access_ctrl)?,
        })
    }
}

impl From<&ToRtr> for raw::QpModRtr {
    /// The raw form has only these options: the alternate path, P_Key, Q_Key, access and depths.
    fn from(rtr: &ToRtr) -> Self {
        let options = &rtr.options;
        Self {
            rq_psn: rtr.rq_psn.into(),
            dest_qp: rtr.dest_qp.into(),
            primary_av: raw::AvAttr::from_optional(&rtr.primary_av),
            resp_res: rtr.resp_res,
            rnr_nak_timeout: rtr.rnr_nak_timeout,
            opts: option_bits(options) & RTR_OPTIONS,
            alternate_av: raw::AvAttr::from_optional(&options.alternate_av),
            qkey: options.qkey.unwrap_or(0).into(),
            pkey_index: options.pkey_index.unwrap_or(0),
            access_ctrl: options.access.unwrap_or_default().bits(),
            sq_depth: options.sq_depth.unwrap_or(0),
            rq_depth: options.rq_depth.unwrap_or(0),
            ..Self::default()
        }
    }
}

impl TryFrom<&raw::QpModRtr> for ToRtr {
    type Error = Status;

    fn try_from(raw: &raw::QpModRtr) -> Result<Self, Status> {
        let has = |bit| raw.opts & bit != 0;
        Ok(Self {
            rq_psn: raw.rq_psn.get(),
            dest_qp: raw.dest_qp.get(),
            primary_av: raw.primary_av.to_optional()?,
            resp_res: raw.resp_res,
            rnr_nak_timeout: raw.rnr_nak_timeout,
            options: QpOptions {
                alternate_av: has(ALTERNATE_AV)
                    .then(|| AvAttr::try_from(&raw.alternate_av))
                    .transpose()?,
                pkey_index: has(PKEY).then_some(raw.pkey_index),
                access: has(ACCESS_CTRL).then(|| access(raw.access_ctrl)).transpose()?,
                qkey: has(QKEY).then_some(raw.qkey.get()),
                sq_depth: has(SQ_DEPTH).then_some(raw.sq_depth),
                rq_depth: has(RQ_DEPTH).then_some(raw.rq_depth),
                ..QpOptions::default()
            },
        })
    }
}

impl From<&ToRts> for raw::QpModRts {
    /// An option that shares its field with a mandatory attribute takes the field.
    fn from(rts: &ToRts) -> Self {
        let options = &rts.options;
        Self {
            sq_psn: rts.sq_psn.into(),
            retry_cnt: options.retry_cnt.unwrap_or(rts.retry_cnt),
            rnr_retry_cnt: options.rnr_retry_cnt.unwrap_or(rts.rnr_retry_cnt),
            local_ack_timeout: options.local_ack_timeout.unwrap_or(rts.local_ack_timeout),
            init_depth: options.init_depth.unwrap_or(rts.init_depth),
            opts: option_bits(options),
            rnr_nak_timeout: options.rnr_nak_timeout.unwrap_or(0),
            current_state: options.current_state.map_or(0, QpState::to_raw),
            qkey: options.qkey.unwrap_or(0).into(),
            access_ctrl: options.access.unwrap_or_default().bits(),
            resp_res: options.resp_res.unwrap_or(0),
            primary_av: raw::AvAttr::from_optional(&options.primary_av),
            alternate_av: raw::AvAttr::from_optional(&options.alternate_av),
            sq_depth: options.sq_depth.unwrap_or(0),
            rq_depth: options.rq_depth.unwrap_or(0),
            apm_state: options.apm_state.map_or(0, ApmState::to_raw),
            primary_port: options.primary_port.map_or(0, PortNumber::get),
            pkey_index: options.pkey_index.unwrap_or(0),
            ..Self::default()
        }
    }
}

impl TryFrom<&raw::QpModRts> for ToRts {
    type Error = Status;

    fn try_from(raw: &raw::QpModRts) -> Result<Self, Status> {
        let has = |bit| raw.opts & bit != 0;
        let apm_state = || ApmState::from_raw(raw.apm_state).ok_or(Status::InvalidApmState);
        Ok(Self {
            sq_psn: raw.sq_psn.get(),
            retry_cnt: raw.retry_cnt,
            rnr_retry_cnt: raw.rnr_retry_cnt,
            local_ack_timeout: raw.local_ack_timeout,
            init_depth: raw.init_depth,
            options: QpOptions {
                alternate_av: has(ALTERNATE_AV)
                    .then(|| AvAttr::try_from(&raw.alternate_av))
                    .transpose()?,
                pkey_index: has(PKEY).then_some(raw.pkey_index),
                apm_state: has(APM_STATE).then(apm_state).transpose()?,
                primary_av: has(PRIMARY_AV)
                    .then(|| AvAttr::try_from(&raw.primary_av))
                    .transpose()?,
                rnr_nak_timeout: has(RNR_NAK_TIMEOUT).then_some(raw.rnr_nak_timeout),
                resp_res: has(RESP_RES).then_some(raw.resp_res),
                init_depth: has(INIT_DEPTH).then_some(raw.init_depth),
                primary_port: has(PRIMARY_PORT).then(|| port(raw.primary_port)).transpose()?,
                access: has(ACCESS_CTRL).then(|| access(raw.access_ctrl)).transpose()?,
                qkey: has(QKEY).then_some(raw.qkey.get()),
                sq_depth: has(SQ_DEPTH).then_some(raw.sq_depth),
                rq_depth: has(RQ_DEPTH).then_some(raw.rq_depth),
                current_state: has(CURRENT_STATE).then(|| state(raw.current_state)).transpose()?,
                retry_cnt: has(RETRY_CNT).then_some(raw.retry_cnt),
                local_ack_timeout: has(LOCAL_ACK_TIMEOUT).then_some(raw.local_ack_timeout),
                rnr_retry_cnt: has(RNR_RETRY_CNT).then_some(raw.rnr_retry_cnt),
            },
        })
    }
}

fn state(raw: u32) -> Result<QpState, Status> {
    QpState::from_raw(raw).ok_or(Status::InvalidQpState)
}

fn port(raw: u8) -> Result<PortNumber, Status> {
    PortNumber::new(raw).ok_or(Status::InvalidPort)
}

fn option_bits(options: &QpOptions) -> u32 {
    bit_if(&options.alternate_av, ALTERNATE_AV)
        | bit_if(&options.pkey_index, PKEY)
        | bit_if(&options.apm_state, APM_STATE)
        | bit_if(&options.primary_av, PRIMARY_AV)
        | bit_if(&options.rnr_nak_timeout, RNR_NAK_TIMEOUT)
        | bit_if(&options.resp_res, RESP_RES)
        | bit_if(&options.init_depth, INIT_DEPTH)
        | bit_if(&options.primary_port, PRIMARY_PORT)
        | bit_if(&options.access, ACCESS_CTRL)
        | bit_if(&options.qkey, QKEY)
        | bit_if(&options.sq_depth, SQ_DEPTH)
        | bit_if(&options.rq_depth, RQ_DEPTH)
        | bit_if(&options.current_state, CURRENT_STATE)
        | bit_if(&options.retry_cnt, RETRY_CNT)
        | bit_if(&options.local_ack_timeout, LOCAL_ACK_TIMEOUT)
        | bit_if(&options.rnr_retry_cnt, RNR_RETRY_CNT)
}
