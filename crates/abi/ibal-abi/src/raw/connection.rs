//! The arguments of the connection manager's calls.

use iba::mad::ClassPortInfo;
use iba::mad::cm::PathStatus;

use crate::{Be16, Be64, Bool32, layout};

layout! {
    /// `ib_cep_listen_t`.
    pub struct CepListen[32] {
        0 svc_id: Be64,
        /// Zero for all ports.
        8 port_guid: Be64,
        16 p_cmp_buf: u64,
        24 cmp_len: u8,
        /// For a service of the IP addressing annex, a mask of the header fields to compare.
        25 cmp_offset: u8,
        26 _pad26: [u8; 6],
    }

    /// `ib_cm_req_t`.
    pub struct CmReq[136] {
        0 svc_id: Be64,
        8 flags: u32,
        12 max_cm_retries: u8,
        13 _pad13: [u8; 3],
        16 p_primary_path: u64,
        24 pfn_cm_rep_cb: u64,
        32 p_req_pdata: u64,
        40 req_length: u8,
        41 _pad41: [u8; 3],
        44 qp_type: u32,
        48 h_qp: u64,
        56 p_compare_buffer: u64,
        64 compare_offset: u8,
        65 compare_length: u8,
        66 resp_res: u8,
        67 init_depth: u8,
        68 remote_resp_timeout: u8,
        69 _pad69: [u8; 3],
        72 flow_ctrl: Bool32,
        76 local_resp_timeout: u8,
        77 rnr_nak_timeout: u8,
        78 rnr_retry_cnt: u8,
        79 retry_cnt: u8,
        80 p_alt_path: u64,
        88 pfn_cm_req_cb: u64,
        96 pfn_cm_mra_cb: u64,
        104 pfn_cm_rej_cb: u64,
        112 h_al: u64,
        120 sidr_context: u64,
        128 timeout_ms: u32,
        132 pkey: Be16,
        134 _pad134: [u8; 2],
    }

    /// `ib_cm_rep_t`.
    pub struct CmRep[200] {
        0 flags: u32,
        4 _pad4: [u8; 4],
        8 p_rep_pdata: u64,
        16 rep_length: u8,
        17 _pad17: [u8; 7],
        24 h_qp: u64,
        32 qp_type: u32,
        36 access_ctrl: u32,
        40 sq_depth: u32,
        44 rq_depth: u32,
        48 init_depth: u8,
        49 target_ack_delay: u8,
        50 failover_accepted: u8,
        51 _pad51: [u8; 1],
        52 flow_ctrl: Bool32,
        56 rnr_nak_timeout: u8,
        57 rnr_retry_cnt: u8,
        58 _pad58: [u8; 6],
        64 pfn_cm_rej_cb: u64,
        72 pfn_cm_mra_cb: u64,
        80 pfn_cm_rtu_cb: u64,
        88 pfn_cm_lap_cb: u64,
        96 pfn_cm_dreq_cb: u64,
        104 p_recv_wr: u64,
        112 pp_recv_failure: u64,
        120 status: u8,
        121 class_info: ClassPortInfo,
        193 _pad193: [u8; 7],
    }

    /// `ib_cm_mra_t`.
    pub struct CmMra[24] {
        0 svc_timeout: u8,
        1 _pad1: [u8; 7],
        8 p_mra_pdata: u64,
        16 mra_length: u8,
        17 _pad17: [u8; 7],
    }

    /// `ib_cm_lap_t`.
    pub struct CmLap[56] {
        0 flags: u32,
        4 _pad4: [u8; 4],
        8 p_lap_pdata: u64,
        16 lap_length: u8,
        17 _pad17: [u8; 3],
        20 qp_type: u32,
        24 h_qp: u64,
        32 remote_resp_timeout: u8,
        33 _pad33: [u8; 7],
        40 p_alt_path: u64,
        48 pfn_cm_apr_cb: u64,
    }

    /// `ib_cm_apr_t`.
    pub struct CmApr[40] {
        0 p_apr_pdata: u64,
        8 apr_length: u8,
        9 _pad9: [u8; 3],
        12 qp_type: u32,
        16 h_qp: u64,
        24 apr_status: PathStatus,
        25 info_length: u8,
        26 _pad26: [u8; 6],
        32 p_info: u64,
    }
}
