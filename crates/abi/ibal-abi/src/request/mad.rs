//! Management datagrams and subnet administration.

use super::StatusOut;
use crate::{Be64, has_status, layout, raw, requests};

requests! {
    /// Asks the subnet administrator, writes the status and a cancel handle through the two pointers, and
    /// waits for the answer. It is sent on the first file or the SA file.
    SendSaReq = 0x003B_00E8, "SEND_SA_REQ", SendSaReqIn => SendSaReqOut;
    /// Ends a [`SendSaReq`], which then completes with `Canceled`.
    CancelSaReq = 0x003B_00EC, "CANCEL_SA_REQ", CancelSaReqIn => ();
    /// Sends a message and writes a cancel token through `ph_proxy`. A [`raw::MadSendRec`] reports its end.
    MadSend = 0x003B_00F0, "MAD_SEND", MadSendIn => StatusOut;
    /// Registers a MAD service on an alias.
    RegMadSvc = 0x003B_00FC, "REG_MAD_SVC", RegMadSvcIn => RegMadSvcOut;
    /// Ends a MAD service. No further record names it.
    DeregMadSvc = 0x003B_0100, "DEREG_MAD_SVC", DeregMadSvcIn => StatusOut;
    /// Gives the key that [`MadSend`] needs.
    RegMadPool = 0x003B_0104, "REG_MAD_POOL", RegMadPoolIn => RegMadPoolOut;
    /// Ends a pool key.
    DeregMadPool = 0x003B_0108, "DEREG_MAD_POOL", DeregMadPoolIn => StatusOut;
    /// Ends a send early.
    CancelMad = 0x003B_010C, "CANCEL_MAD", CancelMadIn => StatusOut;
    /// Copies out a message of the size that was announced with its handle, which ends even if this fails.
    MadRecvComp = 0x003B_0110, "MAD_RECV_COMP", MadRecvCompIn => StatusOut;
}

layout! {
    /// Input of [`SendSaReq`].
    pub struct SendSaReqIn[256] {
        0 port_guid: Be64,
        8 timeout_ms: u32,
        12 retry_cnt: u32,
        16 sa_req: raw::UserQuery,
        40 attr: [u8; 200],
        240 ph_sa_req: u64,
        248 p_status: u64,
    }

    /// Output of [`SendSaReq`]. With `RemoteError` there is a response too.
    pub struct SendSaReqOut[24] {
        0 status: u32,
        4 _pad4: [u8; 4],
        8 h_resp: u64,
        16 resp_size: u32,
        20 _pad20: [u8; 4],
    }

    /// Input of [`CancelSaReq`].
    pub struct CancelSaReqIn[8] {
        0 h_sa_req: u64,
    }

    /// Input of [`MadSend`]. `size` and `h_av` count, not those in the element.
    pub struct MadSendIn[48] {
        0 h_mad_svc: u64,
        8 pool_key: u64,
        16 h_av: u64,
        24 p_mad_element: u64,
        32 size: u32,
        36 _pad36: [u8; 4],
        40 ph_proxy: u64,
    }

    /// Input of [`RegMadSvc`].
    pub struct RegMadSvcIn[560] {
        0 h_qp: u64,
        8 mad_svc: raw::MadSvc,
    }

    /// Output of [`RegMadSvc`].
    pub struct RegMadSvcOut[16] {
        0 status: u32,
        4 _pad4: [u8; 4],
        8 h_mad_svc: u64,
    }

    /// Input of [`DeregMadSvc`].
    pub struct DeregMadSvcIn[8] {
        0 h_mad_svc: u64,
    }

    /// Input of [`RegMadPool`].
    pub struct RegMadPoolIn[8] {
        0 h_pd: u64,
    }

    /// Output of [`RegMadPool`].
    pub struct RegMadPoolOut[16] {
        0 status: u32,
        4 _pad4: [u8; 4],
        8 pool_key: u64,
    }

    /// Input of [`DeregMadPool`].
    pub struct DeregMadPoolIn[8] {
        0 pool_key: u64,
    }

    /// Input of [`CancelMad`].
    pub struct CancelMadIn[16] {
        0 h_mad_svc: u64,
        8 h_proxy_element: u64,
    }

    /// Input of [`MadRecvComp`].
    pub struct MadRecvCompIn[32] {
        0 h_mad: u64,
        8 p_user_mad: u64,
        16 p_mad_buf: u64,
        24 p_grh: u64,
    }
}

has_status!(SendSaReqOut, RegMadSvcOut, RegMadPoolOut);
