//! Management datagrams and their services.

use crate::{Be16, Be32, Be64, Bool32, layout};

/// The bit of [`MadElement::send_opt`] that keeps a datagram in the sending port.
pub const SEND_OPT_LOCAL: u32 = 1 << 5;

layout! {
    /// `ib_mad_element_t`.
    pub struct MadElement[128] {
        0 p_next: u64,
        8 context1: u64,
        16 context2: u64,
        24 p_mad_buf: u64,
        32 size: u32,
        36 immediate_data: u32,
        40 remote_qp: Be32,
        44 _pad44: [u8; 4],
        48 h_av: u64,
        56 send_opt: u32,
        60 remote_qkey: Be32,
        64 resp_expected: Bool32,
        68 timeout_ms: u32,
        72 retry_cnt: u32,
        76 rmpp_version: u8,
        77 _pad77: [u8; 3],
        80 status: u32,
        84 grh_valid: Bool32,
        88 p_grh: u64,
        96 recv_opt: u32,
        100 remote_lid: Be16,
        102 remote_sl: u8,
        103 _pad103: u8,
        104 pkey_index: u16,
        106 path_bits: u8,
        107 _pad107: [u8; 5],
        112 send_context1: u64,
        120 send_context2: u64,
    }

    /// `ib_mad_svc_t`.
    pub struct MadSvc[552] {
        0 mad_svc_context: u64,
        8 pfn_mad_send_cb: u64,
        16 pfn_mad_recv_cb: u64,
        24 support_unsol: Bool32,
        28 mgmt_class: u8,
        29 mgmt_version: u8,
        30 _pad30: [u8; 2],
        32 method_array: [Bool32; 128],
        544 svc_type: u32,
        548 _pad548: [u8; 4],
    }

    /// `ib_user_query_t`.
    pub struct UserQuery[24] {
        0 method: u8,
        1 _pad1: u8,
        2 attr_id: Be16,
        4 attr_size: u32,
        8 comp_mask: Be64,
        16 p_attr: u64,
    }

    /// `mad_send_cb_ioctl_rec`: a send has ended.
    pub struct MadSendRec[24] {
        0 p_um_mad: u64,
        8 wc_status: u32,
        12 _pad12: [u8; 4],
        16 mad_svc_context: u64,
    }

    /// `mad_recv_cb_ioctl_rec`: a message waits to be fetched.
    pub struct MadRecvRec[32] {
        0 h_mad: u64,
        8 elem_size: u32,
        12 _pad12: [u8; 4],
        16 mad_svc_context: u64,
        /// The element of the send that it answers, or 0.
        24 p_send_mad: u64,
    }
}
