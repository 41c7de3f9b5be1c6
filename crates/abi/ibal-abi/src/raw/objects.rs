//! Attributes of address vectors, queue pairs, shared receive queues and memory regions.

use crate::{Be16, Be32, Bool32, layout};

layout! {
    /// `ib_grh_t`.
    pub struct Grh[40] {
        0 ver_class_flow: Be32,
        4 resv1: u16,
        6 resv2: u8,
        7 hop_limit: u8,
        8 src_gid: [u8; 16],
        24 dest_gid: [u8; 16],
    }

    /// `ib_av_attr_t`.
    pub struct AvAttr[56] {
        0 port_num: u8,
        1 sl: u8,
        2 dlid: Be16,
        4 grh_valid: Bool32,
        8 grh: Grh,
        48 static_rate: u8,
        49 path_bits: u8,
        50 path_mtu: u8,
        51 local_ack_timeout: u8,
        52 seq_err_retry_cnt: u8,
        53 rnr_retry_cnt: u8,
        54 _pad54: [u8; 2],
    }

    /// `ib_qp_create_t`.
    pub struct QpCreate[56] {
        0 qp_type: u32,
        4 sq_max_inline: u32,
        8 sq_depth: u32,
        12 rq_depth: u32,
        16 sq_sge: u32,
        20 rq_sge: u32,
        24 h_sq_cq: u64,
        32 h_rq_cq: u64,
        40 h_srq: u64,
        48 sq_signaled: Bool32,
        52 _pad52: [u8; 4],
    }

    /// `ib_qp_attr_t`.
    pub struct QpAttr[224] {
        0 h_pd: u64,
        8 qp_type: u32,
        12 access_ctrl: u32,
        16 pkey_index: u16,
        18 _pad18: [u8; 2],
        20 sq_max_inline: u32,
        24 sq_depth: u32,
        28 rq_depth: u32,
        32 sq_sge: u32,
        36 rq_sge: u32,
        40 init_depth: u8,
        41 resp_res: u8,
        42 _pad42: [u8; 6],
        48 h_sq_cq: u64,
        56 h_rq_cq: u64,
        64 h_srq: u64,
        72 sq_signaled: Bool32,
        76 state: u32,
        80 num: Be32,
        84 dest_num: Be32,
        88 qkey: Be32,
        92 sq_psn: Be32,
        96 rq_psn: Be32,
        100 primary_port: u8,
        101 alternate_port: u8,
        102 _pad102: [u8; 2],
        104 primary_av: AvAttr,
        160 alternate_av: AvAttr,
        216 apm_state: u32,
        220 _pad220: [u8; 4],
    }

    /// `ib_qp_mod_t`: `req_state` says which of [`QpModInit`], [`QpModRtr`], [`QpModRts`] and
    /// [`QpModSqd`] starts `state`.
    pub struct QpMod[164] {
        0 req_state: u32,
        4 state: [u8; 160],
    }

    /// [`QpMod::state`] for a move to INIT.
    pub struct QpModInit[16] {
        0 primary_port: u8,
        1 _pad1: [u8; 3],
        4 qkey: Be32,
        8 pkey_index: u16,
        10 _pad10: [u8; 2],
        12 access_ctrl: u32,
    }

    /// [`QpMod::state`] for a move to RTR.
    pub struct QpModRtr[148] {
        0 rq_psn: Be32,
        4 dest_qp: Be32,
        8 primary_av: AvAttr,
        64 resp_res: u8,
        65 rnr_nak_timeout: u8,
        66 _pad66: [u8; 2],
        68 opts: u32,
        72 alternate_av: AvAttr,
        128 qkey: Be32,
        132 pkey_index: u16,
        134 _pad134: [u8; 2],
        136 access_ctrl: u32,
        140 sq_depth: u32,
        144 rq_depth: u32,
    }

    /// [`QpMod::state`] for a move to RTS.
    pub struct QpModRts[160] {
        0 sq_psn: Be32,
        4 retry_cnt: u8,
        5 rnr_retry_cnt: u8,
        6 local_ack_timeout: u8,
        7 init_depth: u8,
        8 opts: u32,
        12 rnr_nak_timeout: u8,
        13 _pad13: [u8; 3],
        16 current_state: u32,
        20 qkey: Be32,
        24 access_ctrl: u32,
        28 resp_res: u8,
        29 _pad29: [u8; 3],
        32 primary_av: AvAttr,
        88 alternate_av: AvAttr,
        144 sq_depth: u32,
        148 rq_depth: u32,
        152 apm_state: u32,
        156 primary_port: u8,
        157 _pad157: [u8; 1],
        158 pkey_index: u16,
    }

    /// [`QpMod::state`] for a move to SQD.
    pub struct QpModSqd[4] {
        0 sqd_event: Bool32,
    }

    /// `ib_srq_attr_t`.
    pub struct SrqAttr[12] {
        0 max_wr: u32,
        4 max_sge: u32,
        8 srq_limit: u32,
    }

    /// `ib_mr_create_t`.
    pub struct MrCreate[24] {
        0 vaddr: u64,
        8 length: u64,
        16 access_ctrl: u32,
        20 _pad20: [u8; 4],
    }

    /// `ib_mr_attr_t`.
    pub struct MrAttr[56] {
        0 h_pd: u64,
        8 local_lb: u64,
        16 local_ub: u64,
        24 remote_lb: u64,
        32 remote_ub: u64,
        40 access_ctrl: u32,
        44 lkey: Be32,
        48 rkey: Be32,
        52 _pad52: [u8; 4],
    }
}

/// A bit of a region's `mem_mod_mask`: the range changes.
pub const MR_MOD_ADDR: u32 = 1 << 0;
/// A bit of a region's `mem_mod_mask`: the protection domain changes.
pub const MR_MOD_PD: u32 = 1 << 1;
/// A bit of a region's `mem_mod_mask`: the access rights change.
pub const MR_MOD_ACCESS: u32 = 1 << 2;
