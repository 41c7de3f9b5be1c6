//! Managed connections, whose QP the driver takes through its states and whose peer it answers. These are ibbus's own.
//!
//! A request that can wait is always pended, and can be cancelled until it completes. A connection is named by its endpoint's
//! `cid`. [`DestroyCep`](super::DestroyCep) disconnects it without waiting, moves the QP to ERROR, and cancels its
//! requests. WinOFED's other endpoint requests give `InvalidState` for it.

use iba::mad::cm::{ConnParam, PathStatus, RejectReason, RepParam, ReqParam, failover};
use iba::mad::sa::PathRecord;
use iba::verbs::Status;

use super::{Cid, StatusOut};
use crate::{Be64, has_status, layout, requests};

requests! {
    /// Makes an endpoint, connects a QP, and completes once the RTU is sent. A failure leaves no
    /// endpoint. If it is cancelled, the attempt is given up at the peer's next message or with the last timeout.
    CepConnect = 0x003B_2084, "CEP_CONNECT", CepConnectIn => CepOutcomeOut;
    /// Answers the REQ of an endpoint that [`CepPoll`](super::CepPoll) has given, and completes with the RTU.
    /// However it ends, the endpoint is the caller's to destroy.
    CepAccept = 0x003B_2088, "CEP_ACCEPT", CepAcceptIn => CepOutcomeOut;
    /// Proposes an alternate path, and completes with the APR.
    CepLoadPath = 0x003B_208C, "CEP_LOAD_PATH", CepLoadPathIn => CepOutcomeOut;
    /// Sends a DREQ unless the connection is ending already, and then does as [`CepWaitEnd`].
    CepDisconnect = 0x003B_2090, "CEP_DISCONNECT", Cid => CepOutcomeOut;
    /// Completes once the connection has ended and its QP is in ERROR. Several can wait.
    CepWaitEnd = 0x003B_2094, "CEP_WAIT_END", Cid => CepOutcomeOut;
    /// Says how far the connection has come, without waiting. [`CepWaitAny`](super::CepWaitAny) names a connection
    /// when it ends, and when it is established while no request waits for that.
    CepQuery = 0x003B_2098, "CEP_QUERY", Cid => CepQueryOut;
    /// Keeps the QP of an accepted connection in SQD until the RTU, so that sends can be posted before the peer is
    /// ready for them. It does nothing once the handshake is over.
    CepHoldSends = 0x003B_209C, "CEP_HOLD_SENDS", Cid => StatusOut;
}

iba::named_enum! {
    /// What the peer has made of a request.
    pub enum CepOutcome: u32 {
        /// The connection is established, or the path is loaded.
        Done = 0 => "DONE",
        Disconnected = 1 => "DISCONNECTED",
        Rejected = 2 => "REJECTED",
        /// A REQ, REP or LAP got no answer.
        TimedOut = 3 => "TIMED_OUT",
        PathRefused = 4 => "PATH_REFUSED",
        /// This side has disconnected, and its DREQ got no answer.
        Unconfirmed = 5 => "UNCONFIRMED",
        /// It has not happened yet.
        NotYet = 6 => "NOT_YET",
    }
}

layout! {
    /// Input of [`CepConnect`]. Counts and times are as in [`raw::CmReq`](crate::raw::CmReq).
    pub struct CepConnectIn[256] {
        /// An RC or UC queue pair in RESET, INIT or ERROR.
        0 h_qp: u64,
        8 svc_id: Be64,
        16 primary_path: PathRecord,
        80 alt_path: PathRecord,
        /// The QP's rights.
        144 access_ctrl: u32,
        /// Any of [`CepConnectIn::HAS_ALT_PATH`] and [`CepConnectIn::NO_WAIT`].
        148 flags: u32,
        152 resp_res: u8,
        153 init_depth: u8,
        154 remote_resp_timeout: u8,
        155 local_resp_timeout: u8,
        156 max_cm_retries: u8,
        157 retry_cnt: u8,
        158 rnr_nak_timeout: u8,
        159 rnr_retry_cnt: u8,
        160 pdata_len: u8,
        161 _pad161: [u8; 3],
        164 pdata: [u8; 92],
    }

    /// Input of [`CepAccept`]. Counts and times are as in [`raw::CmRep`](crate::raw::CmRep).
    pub struct CepAcceptIn[216] {
        /// A queue pair of the REQ's adapter and transport, in RESET, INIT or ERROR.
        0 h_qp: u64,
        8 cid: u32,
        /// The QP's rights.
        12 access_ctrl: u32,
        16 init_depth: u8,
        17 rnr_nak_timeout: u8,
        18 rnr_retry_cnt: u8,
        19 pdata_len: u8,
        20 pdata: [u8; 196],
    }

    /// Input of [`CepLoadPath`].
    pub struct CepLoadPathIn[72] {
        0 cid: u32,
        4 remote_resp_timeout: u8,
        5 _pad5: [u8; 3],
        8 alt_path: PathRecord,
    }

    /// Output of the requests on a managed connection.
    pub struct CepOutcomeOut[212] {
        /// A failure on this side. The other fields are then zero.
        0 status: u32,
        /// A [`CepOutcome`].
        4 outcome: u32,
        /// The endpoint that [`CepConnect`] has connected.
        8 cid: u32,
        /// The reason for [`CepOutcome::Rejected`].
        12 rej_status: RejectReason,
        /// The reason for [`CepOutcome::PathRefused`].
        14 apr_status: PathStatus,
        /// The size of the private data: that of the REP for [`CepConnect`], or that of the REJ.
        15 pdata_len: u8,
        16 pdata: [u8; 196],
    }

    /// Output of [`CepQuery`].
    pub struct CepQueryOut[428] {
        0 status: u32,
        /// What a [`CepConnect`] or [`CepAccept`] that waits would have given.
        4 handshake: CepOutcomeOut,
        /// What [`CepWaitEnd`] would have given.
        216 end: CepOutcomeOut,
    }
}

has_status!(CepOutcomeOut);
has_status!(CepQueryOut);

impl CepConnectIn {
    /// The REQ is to carry `alt_path`.
    pub const HAS_ALT_PATH: u32 = 1;
    /// The request completes once the REQ is sent, with [`CepOutcome::NotYet`] and an endpoint for [`CepQuery`].
    pub const NO_WAIT: u32 = 2;

    /// The REQ that it asks for.
    pub fn to_param(&self) -> Result<ReqParam<'_>, Status> {
        if self.flags & !(Self::HAS_ALT_PATH | Self::NO_WAIT) != 0 {
            return Err(Status::InvalidParameter);
        }
        Ok(ReqParam {
            service_id: self.svc_id.get(),
            primary: &self.primary_path,
            alternate: (self.flags & Self::HAS_ALT_PATH != 0).then_some(&self.alt_path),
            responder_resources: self.resp_res,
            remote_response_timeout: self.remote_resp_timeout,
            local_response_timeout: self.local_resp_timeout,
            max_retries: self.max_cm_retries,
            retry_count: self.retry_cnt,
            common: ConnParam {
                initiator_depth: self.init_depth,
                flow_control: false,
                rnr_nak_timeout: self.rnr_nak_timeout,
                rnr_retry_count: self.rnr_retry_cnt,
                private_data: private_data(&self.pdata, self.pdata_len)?,
            },
        })
    }
}

impl CepAcceptIn {
    /// The REP that it asks for, which accepts an alternate path that can be used.
    pub fn to_param(&self) -> Result<RepParam<'_>, Status> {
        let common = ConnParam {
            initiator_depth: self.init_depth,
            flow_control: false,
            rnr_nak_timeout: self.rnr_nak_timeout,
            rnr_retry_count: self.rnr_retry_cnt,
            private_data: private_data(&self.pdata, self.pdata_len)?,
        };
        Ok(RepParam { failover: failover::ACCEPTED, common })
    }
}

fn private_data(array: &[u8], length: u8) -> Result<&[u8], Status> {
    array.get(..length.into()).ok_or(Status::InvalidSetting)
}

impl CepOutcomeOut {
    /// An outcome with the private data of a REP or REJ, or with none.
    pub fn new<const N: usize>(outcome: CepOutcome, private_data: &[u8; N]) -> Self {
        const { assert!(N <= 196) };
        let mut output = Self { outcome: outcome.to_raw(), pdata_len: N as u8, ..Self::default() };
        for (copy, byte) in output.pdata.iter_mut().zip(private_data) {
            *copy = *byte;
        }
        output
    }

    /// The peer's private data, unless its size is impossible.
    pub fn private_data(&self) -> Option<&[u8]> {
        self.pdata.get(..self.pdata_len.into())
    }
}
