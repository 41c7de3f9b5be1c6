//! Queue pairs and shared receive queues.

use super::{Access, AvAttr};
use crate::PortNumber;

named_enum! {
    /// `ib_qp_type_t`.
    pub enum QpType: u32 {
        ReliableConnected = 0 => "RC",
        UnreliableConnected = 1 => "UC",
        ReliableDatagram = 2 => "RD",
        UnreliableDatagram = 3 => "UD",
        Qp0 = 4 => "QP0",
        Qp1 = 5 => "QP1",
        RawIpv6 = 6 => "RAW_IPV6",
        RawEther = 7 => "RAW_ETHER",
        Mad = 8 => "MAD",
        Qp0Alias = 9 => "QP0_ALIAS",
        Qp1Alias = 10 => "QP1_ALIAS",
    }
}

named_enum! {
    /// The state of a QP. A query refines `Sqd` into draining or drained.
    pub enum QpState: u32 {
        Reset = 0x1 => "RESET",
        Init = 0x2 => "INIT",
        Rtr = 0x4 => "RTR",
        Rts = 0x8 => "RTS",
        Sqd = 0x10 => "SQD",
        SqdDraining = 0x30 => "SQD_DRAINING",
        SqdDrained = 0x50 => "SQD_DRAINED",
        SqError = 0x80 => "SQERR",
        Error = 0x100 => "ERROR",
    }
}

named_enum! {
    /// The state of automatic path migration.
    pub enum ApmState: u32 {
        Migrated = 1 => "IB_APM_MIGRATED",
        Rearm = 2 => "IB_APM_REARM",
        Armed = 3 => "IB_APM_ARMED",
    }
}

/// The kind and size of a QP: `ib_qp_create_t` without its queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpCreate {
    /// The transport service.
    pub qp_type: QpType,
    /// Bytes in one inline send.
    pub sq_max_inline: u32,
    /// Sends outstanding.
    pub sq_depth: u32,
    /// Receives outstanding.
    pub rq_depth: u32,
    /// Segments in one send.
    pub sq_sge: u32,
    /// Segments in one receive.
    pub rq_sge: u32,
    /// Whether every send gives a completion, asked for or not.
    pub sq_signaled: bool,
}

/// The present attributes of a QP: `ib_qp_attr_t` without its handles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpAttr {
    /// The kind and actual size.
    pub create: QpCreate,
    /// The state.
    pub state: QpState,
    /// The QP number, 24 bits.
    pub number: u32,
    /// The QP number of the peer.
    pub dest_number: u32,
    /// What the peer may do.
    pub access: Access,
    /// The partition, as an index into the port's table.
    pub pkey_index: u16,
    /// The Q_Key of a datagram QP.
    pub qkey: u32,
    /// The next packet sequence number to send.
    pub sq_psn: u32,
    /// The next packet sequence number expected.
    pub rq_psn: u32,
    /// Reads and atomics that this QP may have outstanding.
    pub init_depth: u8,
    /// Reads and atomics that the peer may have outstanding.
    pub resp_res: u8,
    /// The port, from INIT on.
    pub primary_port: Option<PortNumber>,
    /// The route to the peer, from RTR on.
    pub primary_av: Option<AvAttr>,
    /// The route to migrate to.
    pub alternate_av: Option<AvAttr>,
    /// The state of path migration.
    pub apm_state: ApmState,
}

/// How many requests a QP has that are posted and not yet carried out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueFill {
    /// In its send queue.
    pub sends: u32,
    /// In its receive queue, or in the SRQ that it uses.
    pub receives: u32,
}

/// A state transition: `ib_qp_mod_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpModify {
    /// Drops all work requests and forgets the connection.
    Reset,
    /// Allows receives to be posted.
    Init(ToInit),
    /// Starts receiving.
    Rtr(ToRtr),
    /// Starts or resumes sending, or changes a QP that is sending.
    Rts(ToRts),
    /// Stops starting new sends.
    Sqd {
        /// Whether to raise `SqDrained` once the started sends have ended.
        event: bool,
    },
    /// Flushes all work requests.
    Error,
}

impl QpModify {
    /// The state that the transition leads to.
    pub const fn target(&self) -> QpState {
        match self {
            Self::Reset => QpState::Reset,
            Self::Init(_) => QpState::Init,
            Self::Rtr(_) => QpState::Rtr,
            Self::Rts(_) => QpState::Rts,
            Self::Sqd { .. } => QpState::Sqd,
            Self::Error => QpState::Error,
        }
    }
}

/// The attributes of a move to INIT.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ToInit {
    /// The port.
    pub port: PortNumber,
    /// The Q_Key of a datagram QP.
    pub qkey: u32,
    /// The partition, as an index into the port's table.
    pub pkey_index: u16,
    /// What the peer of a connected QP may do.
    pub access: Access,
}

/// The attributes of a move to RTR. A datagram QP reads only `options`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ToRtr {
    /// The first packet sequence number expected.
    pub rq_psn: u32,
    /// The QP number of the peer.
    pub dest_qp: u32,
    /// The route to the peer, which a connected QP must have. Port 0 in the raw form is `None`.
    pub primary_av: Option<AvAttr>,
    /// Reads and atomics that the peer may have outstanding.
    pub resp_res: u8,
    /// The encoded time that the peer waits when no receive is posted.
    pub rnr_nak_timeout: u8,
    /// Further changes.
    pub options: QpOptions,
}

/// The attributes of a move to RTS. Coming from RTR, all apply; otherwise only `options` do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ToRts {
    /// The first packet sequence number to send.
    pub sq_psn: u32,
    /// Retries after a timeout or a sequence error.
    pub retry_cnt: u8,
    /// Retries when the receiver is not ready; 7 means no limit.
    pub rnr_retry_cnt: u8,
    /// The retransmission timeout, as 4.096 µs times 2 to this power; 0 means none.
    pub local_ack_timeout: u8,
    /// Reads and atomics that this QP may have outstanding.
    pub init_depth: u8,
    /// Further changes.
    pub options: QpOptions,
}

/// The optional attributes of a transition: each `Some` is one `IB_MOD_QP_` bit with its value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QpOptions {
    /// The route to migrate to.
    pub alternate_av: Option<AvAttr>,
    /// The partition.
    pub pkey_index: Option<u16>,
    /// The state of path migration.
    pub apm_state: Option<ApmState>,
    /// The route to the peer.
    pub primary_av: Option<AvAttr>,
    /// See [`ToRtr::rnr_nak_timeout`].
    pub rnr_nak_timeout: Option<u8>,
    /// See [`ToRtr::resp_res`].
    pub resp_res: Option<u8>,
    /// See [`ToRts::init_depth`].
    pub init_depth: Option<u8>,
    /// The port.
    pub primary_port: Option<PortNumber>,
    /// What the peer may do.
    pub access: Option<Access>,
    /// The Q_Key.
    pub qkey: Option<u32>,
    /// Sends outstanding.
    pub sq_depth: Option<u32>,
    /// Receives outstanding.
    pub rq_depth: Option<u32>,
    /// The state that the caller believes the QP to be in.
    pub current_state: Option<QpState>,
    /// See [`ToRts::retry_cnt`].
    pub retry_cnt: Option<u8>,
    /// See [`ToRts::local_ack_timeout`].
    pub local_ack_timeout: Option<u8>,
    /// See [`ToRts::rnr_retry_cnt`].
    pub rnr_retry_cnt: Option<u8>,
}

/// The size of a shared receive queue: `ib_srq_attr_t`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SrqAttr {
    /// Receives outstanding.
    pub max_wr: u32,
    /// Segments in one receive.
    pub max_sge: u32,
    /// Raise `SrqLimitReached` once when fewer receives than this remain; 0 is off. Only a modify arms it.
    pub srq_limit: u32,
}

/// A change to a shared receive queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SrqModify {
    /// See [`SrqAttr::max_wr`].
    pub max_wr: Option<u32>,
    /// See [`SrqAttr::srq_limit`].
    pub srq_limit: Option<u32>,
}
