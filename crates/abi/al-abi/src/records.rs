//! The structures of the verbs, of PnP and of subnet administration that no ioctl carries.

use iba::mad::sa::{McMemberRecord, ServiceRecord};
use ibal_abi::{Be16, Be32, Be64, Bool32, layout};

/// A bit of `flags`: the call returns once its callback has.
pub const FLAGS_SYNC: u32 = 1;
/// A bit of [`PnpReq::pnp_class`]: the registration returns once what exists has been reported.
pub const PNP_FLAG_REG_SYNC: u32 = 0x4000_0000;
/// A bit of [`PnpReq::pnp_class`]: `IB_PNP_REG_COMPLETE` follows the report of what exists.
pub const PNP_FLAG_REG_COMPLETE: u32 = 0x8000_0000;

layout! {
    /// `ib_cq_create_t`. It has either a callback or a `KEVENT`.
    pub struct CqCreate[24] {
        0 size: u32,
        4 _pad4: [u8; 4],
        8 pfn_comp_cb: u64,
        16 h_wait_obj: u64,
    }

    /// `ib_dgrm_info_t`.
    pub struct DgrmInfo[16] {
        0 port_guid: Be64,
        8 qkey: Be32,
        12 pkey_index: u16,
        14 _pad14: [u8; 2],
    }

    /// `ib_phys_range_t`.
    pub struct PhysRange[16] {
        0 base_addr: u64,
        8 size: u64,
    }

    /// `ib_phys_create_t`.
    pub struct PhysCreate[40] {
        0 length: u64,
        8 num_ranges: u32,
        12 _pad12: [u8; 4],
        16 range_array: u64,
        24 buf_offset: u32,
        28 hca_page_size: u32,
        32 access_ctrl: u32,
        36 _pad36: [u8; 4],
    }

    /// `ib_pnp_req_t`.
    pub struct PnpReq[24] {
        0 pnp_class: u32,
        4 _pad4: [u8; 4],
        8 pnp_context: u64,
        16 pfn_pnp_cb: u64,
    }

    /// `ib_query_req_t`.
    pub struct QueryReq[56] {
        0 query_type: u32,
        4 _pad4: [u8; 4],
        8 p_query_input: u64,
        16 port_guid: Be64,
        24 timeout_ms: u32,
        28 retry_cnt: u32,
        32 flags: u32,
        36 _pad36: [u8; 4],
        40 query_context: u64,
        48 pfn_query_cb: u64,
    }

    /// `ib_query_rec_t`.
    pub struct QueryRec[32] {
        0 query_context: u64,
        8 status: u32,
        12 query_type: u32,
        16 result_cnt: u32,
        20 _pad20: [u8; 4],
        24 p_result_mad: u64,
    }

    /// `ib_reg_svc_req_t`.
    pub struct RegSvcReq[224] {
        0 svc_rec: ServiceRecord,
        176 port_guid: Be64,
        184 timeout_ms: u32,
        188 retry_cnt: u32,
        192 flags: u32,
        196 _pad196: [u8; 4],
        200 svc_context: u64,
        208 svc_data_mask: Be64,
        216 pfn_reg_svc_cb: u64,
    }

    /// `ib_reg_svc_rec_t`.
    pub struct RegSvcRec[200] {
        0 svc_context: u64,
        8 h_reg_svc: u64,
        16 req_status: u32,
        20 resp_status: Be16,
        22 svc_rec: ServiceRecord,
        198 _pad198: [u8; 2],
    }

    /// `ib_mcast_req_t`.
    pub struct McastReq[112] {
        0 create: Bool32,
        4 member_rec: McMemberRecord,
        56 _pad56: [u8; 4],
        60 _pad60: [u8; 4],
        64 mcast_context: u64,
        72 pfn_mcast_cb: u64,
        80 timeout_ms: u32,
        84 retry_cnt: u32,
        88 flags: u32,
        92 _pad92: [u8; 4],
        96 port_guid: Be64,
        104 pkey_index: u16,
        106 _pad106: [u8; 6],
    }

    /// `ib_mcast_rec_t`.
    pub struct McastRec[32] {
        0 mcast_context: u64,
        8 status: u32,
        12 error_status: Be16,
        14 _pad14: [u8; 2],
        16 h_mcast: u64,
        24 p_member_rec: u64,
    }
}
