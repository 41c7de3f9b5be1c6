//! Completion queues, queue pairs and shared receive queues.

use super::{StatusOut, VendorStatusOut};
use crate::{Be16, Be64, Bool32, has_status, layout, raw, requests};

requests! {
    /// Makes a completion queue, which sets the event `h_wait_obj` if there is one and otherwise
    /// queues a callback record.
    CreateCq = 0x003B_0080, "CREATE_CQ", CreateCqIn => CreateCqOut;
    /// Reads a completion queue's size.
    QueryCq = 0x003B_0084, "QUERY_CQ", QueryCqIn => QueryCqOut;
    /// Resizes a completion queue.
    ModifyCq = 0x003B_0088, "MODIFY_CQ", ModifyCqIn => ModifyCqOut;
    /// Destroys a completion queue and every queue pair that uses it.
    DestroyCq = 0x003B_008C, "DESTROY_CQ", DestroyCqIn => StatusOut;
    /// Makes a queue pair.
    CreateQp = 0x003B_0070, "CREATE_QP", CreateQpIn => CreateQpOut;
    /// Reads a queue pair's attributes.
    QueryQp = 0x003B_0074, "QUERY_QP", QueryQpIn => QueryQpOut;
    /// Moves a queue pair to another state.
    ModifyQp = 0x003B_0078, "MODIFY_QP", ModifyQpIn => VendorStatusOut;
    /// Destroys a queue pair.
    DestroyQp = 0x003B_007C, "DESTROY_QP", DestroyQpIn => StatusOut;
    /// Makes an alias of a port's QP0 or QP1.
    GetSplQpAlias = 0x003B_00D8, "GET_SPL_QP_ALIAS", GetSplQpAliasIn => GetSplQpAliasOut;
    /// Attaches a datagram queue pair to a multicast group.
    AttachMcast = 0x003B_00D0, "ATTACH_MCAST", AttachMcastIn => AttachMcastOut;
    /// Undoes [`AttachMcast`].
    DetachMcast = 0x003B_00D4, "DETACH_MCAST", DetachMcastIn => StatusOut;
    /// Makes a shared receive queue.
    CreateSrq = 0x003B_0060, "CREATE_SRQ", CreateSrqIn => CreateSrqOut;
    /// Reads a shared receive queue's attributes.
    QuerySrq = 0x003B_0064, "QUERY_SRQ", QuerySrqIn => QuerySrqOut;
    /// Resizes a shared receive queue or arms its limit.
    ModifySrq = 0x003B_0068, "MODIFY_SRQ", ModifySrqIn => VendorStatusOut;
    /// Destroys a shared receive queue and every queue pair that uses it.
    DestroySrq = 0x003B_006C, "DESTROY_SRQ", DestroySrqIn => StatusOut;
}

layout! {
    /// Input of [`CreateCq`].
    pub struct CreateCqIn[56] {
        0 umv_buf: raw::UmvBuf,
        24 h_ca: u64,
        32 h_wait_obj: u64,
        40 context: u64,
        48 size: u32,
        52 ev_notify: Bool32,
    }

    /// Output of [`CreateCq`].
    pub struct CreateCqOut[48] {
        0 umv_buf: raw::UmvBuf,
        24 status: u32,
        28 _pad28: [u8; 4],
        32 h_cq: u64,
        40 size: u32,
        44 _pad44: [u8; 4],
    }

    /// Input of [`QueryCq`].
    pub struct QueryCqIn[32] {
        0 umv_buf: raw::UmvBuf,
        24 h_cq: u64,
    }

    /// Output of [`QueryCq`].
    pub struct QueryCqOut[32] {
        0 umv_buf: raw::UmvBuf,
        24 status: u32,
        28 size: u32,
    }

    /// Input of [`ModifyCq`].
    pub struct ModifyCqIn[40] {
        0 umv_buf: raw::UmvBuf,
        24 h_cq: u64,
        32 size: u32,
        36 _pad36: [u8; 4],
    }

    /// Output of [`ModifyCq`].
    pub struct ModifyCqOut[32] {
        0 umv_buf: raw::UmvBuf,
        24 status: u32,
        28 size: u32,
    }

    /// Input of [`DestroyCq`].
    pub struct DestroyCqIn[8] {
        0 h_cq: u64,
    }

    /// Input of [`CreateQp`].
    pub struct CreateQpIn[104] {
        0 umv_buf: raw::UmvBuf,
        24 h_pd: u64,
        32 qp_create: raw::QpCreate,
        88 context: u64,
        96 ev_notify: Bool32,
        100 _pad100: [u8; 4],
    }

    /// Output of [`CreateQp`].
    pub struct CreateQpOut[264] {
        0 umv_buf: raw::UmvBuf,
        24 status: u32,
        28 _pad28: [u8; 4],
        32 attr: raw::QpAttr,
        256 h_qp: u64,
    }

    /// Input of [`QueryQp`].
    pub struct QueryQpIn[32] {
        0 umv_buf: raw::UmvBuf,
        24 h_qp: u64,
    }

    /// Output of [`QueryQp`].
    pub struct QueryQpOut[256] {
        0 umv_buf: raw::UmvBuf,
        24 status: u32,
        28 _pad28: [u8; 4],
        32 attr: raw::QpAttr,
    }

    /// Input of [`ModifyQp`].
    pub struct ModifyQpIn[200] {
        0 umv_buf: raw::UmvBuf,
        24 h_qp: u64,
        32 modify_attr: raw::QpMod,
        196 _pad196: [u8; 4],
    }

    /// Input of [`DestroyQp`].
    pub struct DestroyQpIn[8] {
        0 h_qp: u64,
    }

    /// Input of [`GetSplQpAlias`].
    pub struct GetSplQpAliasIn[104] {
        0 umv_buf: raw::UmvBuf,
        24 h_pd: u64,
        32 port_guid: Be64,
        40 qp_create: raw::QpCreate,
        96 context: u64,
    }

    /// Output of [`GetSplQpAlias`].
    pub struct GetSplQpAliasOut[40] {
        0 umv_buf: raw::UmvBuf,
        24 status: u32,
        28 _pad28: [u8; 4],
        32 h_qp: u64,
    }

    /// Input of [`AttachMcast`].
    pub struct AttachMcastIn[56] {
        0 umv_buf: raw::UmvBuf,
        24 h_qp: u64,
        32 mgid: [u8; 16],
        48 mlid: Be16,
        50 _pad50: [u8; 6],
    }

    /// Output of [`AttachMcast`].
    pub struct AttachMcastOut[40] {
        0 umv_buf: raw::UmvBuf,
        24 status: u32,
        28 _pad28: [u8; 4],
        32 h_attach: u64,
    }

    /// Input of [`DetachMcast`].
    pub struct DetachMcastIn[8] {
        0 h_attach: u64,
    }

    /// Input of [`CreateSrq`].
    pub struct CreateSrqIn[64] {
        0 umv_buf: raw::UmvBuf,
        24 h_pd: u64,
        32 srq_attr: raw::SrqAttr,
        44 _pad44: [u8; 4],
        48 context: u64,
        56 ev_notify: Bool32,
        60 _pad60: [u8; 4],
    }

    /// Output of [`CreateSrq`].
    pub struct CreateSrqOut[40] {
        0 umv_buf: raw::UmvBuf,
        24 status: u32,
        28 _pad28: [u8; 4],
        32 h_srq: u64,
    }

    /// Input of [`QuerySrq`].
    pub struct QuerySrqIn[32] {
        0 umv_buf: raw::UmvBuf,
        24 h_srq: u64,
    }

    /// Output of [`QuerySrq`].
    pub struct QuerySrqOut[40] {
        0 umv_buf: raw::UmvBuf,
        24 status: u32,
        28 srq_attr: raw::SrqAttr,
    }

    /// Input of [`ModifySrq`].
    pub struct ModifySrqIn[48] {
        0 umv_buf: raw::UmvBuf,
        24 h_srq: u64,
        32 srq_attr_mask: u32,
        36 srq_attr: raw::SrqAttr,
    }

    /// Input of [`DestroySrq`].
    pub struct DestroySrqIn[8] {
        0 h_srq: u64,
    }
}

has_status!(
    CreateCqOut,
    QueryCqOut,
    ModifyCqOut,
    CreateQpOut,
    QueryQpOut,
    GetSplQpAliasOut,
    AttachMcastOut,
    CreateSrqOut,
    QuerySrqOut,
);
