//! The structures of the connection manager that no ioctl carries.

use iba::mad::ClassPortInfo;
use iba::mad::cm::{PathStatus, RejectReason};
use iba::mad::sa::PathRecord;
use ibal_abi::{Be16, Be32, Be64, Bool32, layout};

layout! {
    /// `ib_cm_handle_t`: one end of a connection.
    pub struct CmHandle[24] {
        0 h_al: u64,
        8 h_qp: u64,
        16 cid: u32,
        20 _pad20: [u8; 4],
    }

    /// `ib_cm_listen_t`.
    pub struct CmListen[72] {
        0 svc_id: Be64,
        8 ca_guid: Be64,
        16 port_guid: Be64,
        24 lid: Be16,
        26 pkey: Be16,
        28 _pad28: [u8; 4],
        32 p_compare_buffer: u64,
        40 compare_offset: u8,
        41 compare_length: u8,
        42 _pad42: [u8; 6],
        48 pfn_cm_req_cb: u64,
        56 qp_type: u32,
        60 _pad60: [u8; 4],
        64 sidr_context: u64,
    }

    /// `ib_cm_rtu_t`.
    pub struct CmRtu[48] {
        0 access_ctrl: u32,
        4 sq_depth: u32,
        8 rq_depth: u32,
        12 _pad12: [u8; 4],
        16 p_rtu_pdata: u64,
        24 rtu_length: u8,
        25 _pad25: [u8; 7],
        32 pfn_cm_apr_cb: u64,
        40 pfn_cm_dreq_cb: u64,
    }

    /// `ib_cm_rej_t`.
    pub struct CmRej[40] {
        0 rej_status: RejectReason,
        2 _pad2: [u8; 6],
        8 p_ari: u64,
        16 ari_length: u8,
        17 _pad17: [u8; 7],
        24 p_rej_pdata: u64,
        32 rej_length: u8,
        33 _pad33: [u8; 7],
    }

    /// `ib_cm_dreq_t`.
    pub struct CmDreq[40] {
        0 flags: u32,
        4 _pad4: [u8; 4],
        8 p_dreq_pdata: u64,
        16 dreq_length: u8,
        17 _pad17: [u8; 3],
        20 qp_type: u32,
        24 h_qp: u64,
        32 pfn_cm_drep_cb: u64,
    }

    /// `ib_cm_drep_t`.
    pub struct CmDrep[16] {
        0 p_drep_pdata: u64,
        8 drep_length: u8,
        9 _pad9: [u8; 7],
    }

    /// `ib_cm_req_rec_t`.
    pub struct CmReqRec[208] {
        0 context: u64,
        8 h_cm_req: CmHandle,
        32 h_cm_listen: u64,
        40 p_req_pdata: u64,
        48 qp_type: u32,
        52 resp_res: u8,
        53 _pad53: [u8; 3],
        56 flow_ctrl: Bool32,
        60 rnr_retry_cnt: u8,
        /// `ib_path_rec_t` is aligned to 8, unlike the other wire formats.
        61 _pad61: [u8; 3],
        64 primary_path: PathRecord,
        128 alt_path: PathRecord,
        192 pkey: Be16,
        194 _pad194: [u8; 6],
        200 sidr_context: u64,
    }

    /// `ib_cm_rep_rec_t`.
    pub struct CmRepRec[160] {
        0 p_rep_pdata: u64,
        8 qp_type: u32,
        12 _pad12: [u8; 4],
        16 h_cm_rep: CmHandle,
        40 qp_context: u64,
        48 resp_res: u8,
        49 _pad49: [u8; 3],
        52 flow_ctrl: Bool32,
        56 apr_status: u8,
        57 _pad57: [u8; 7],
        64 sidr_context: u64,
        72 status: u8,
        73 _pad73: [u8; 3],
        76 remote_qp: Be32,
        80 remote_qkey: Be32,
        84 class_info: ClassPortInfo,
        156 _pad156: [u8; 4],
    }

    /// `ib_cm_rtu_rec_t`.
    pub struct CmRtuRec[24] {
        0 p_rtu_pdata: u64,
        8 h_qp: u64,
        16 qp_context: u64,
    }

    /// `ib_cm_rej_rec_t`.
    pub struct CmRejRec[48] {
        0 rej_status: RejectReason,
        2 _pad2: [u8; 6],
        8 p_ari: u64,
        16 ari_length: u8,
        17 _pad17: [u8; 7],
        24 p_rej_pdata: u64,
        32 h_qp: u64,
        40 qp_context: u64,
    }

    /// `ib_cm_mra_rec_t`.
    pub struct CmMraRec[24] {
        0 p_mra_pdata: u64,
        8 h_qp: u64,
        16 qp_context: u64,
    }

    /// `ib_cm_lap_rec_t`.
    pub struct CmLapRec[104] {
        0 h_cm_lap: CmHandle,
        24 alt_path: PathRecord,
        88 p_lap_pdata: u64,
        96 qp_context: u64,
    }

    /// `ib_cm_apr_rec_t`.
    pub struct CmAprRec[48] {
        0 cm_status: u32,
        4 apr_status: PathStatus,
        5 _pad5: [u8; 3],
        8 p_info: u64,
        16 info_length: u8,
        17 _pad17: [u8; 7],
        24 p_apr_pdata: u64,
        32 h_qp: u64,
        40 qp_context: u64,
    }

    /// `ib_cm_dreq_rec_t`.
    pub struct CmDreqRec[40] {
        0 h_cm_dreq: CmHandle,
        24 p_dreq_pdata: u64,
        32 qp_context: u64,
    }

    /// `ib_cm_drep_rec_t`.
    pub struct CmDrepRec[32] {
        0 cm_status: u32,
        4 _pad4: [u8; 4],
        8 p_drep_pdata: u64,
        16 h_qp: u64,
        24 qp_context: u64,
    }
}
