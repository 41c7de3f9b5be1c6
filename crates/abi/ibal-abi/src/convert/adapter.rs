//! Adapters, ports and asynchronous events.

use iba::verbs::{
    AsyncEvent, Atomicity, CaAttr, CaFeatures, EventCode, LinkState, Mtu, PortAttr,
    PortCapabilities, PortModify, PortModifyMask, Status, Transport,
};
use iba::{Guid, PortNumber};

use crate::{Bool32, raw};

fn booleans<const N: usize>(bits: u32) -> [Bool32; N] {
    core::array::from_fn(|index| bits >> index & 1)
}

fn bits(booleans: &[Bool32]) -> u32 {
    booleans.iter().rev().fold(0, |bits, &boolean| bits << 1 | u32::from(boolean != 0))
}

impl From<&CaAttr> for raw::CaAttr {
    fn from(attr: &CaAttr) -> Self {
        Self {
            ca_guid: attr.guid.get().into(),
            system_image_guid: attr.system_image_guid.map_or(0, Guid::get).into(),
            atomicity: attr.atomicity.to_raw(),
            features: booleans(attr.features.bits()),
            vend_id: attr.vend_id,
            dev_id: attr.dev_id,
            revision: attr.revision,
            fw_ver: attr.fw_ver,
            max_qps: attr.max_qps,
            max_wrs: attr.max_wrs,
            max_sges: attr.max_sges,
            max_rd_sges: attr.max_rd_sges,
            max_cqs: attr.max_cqs,
            max_cqes: attr.max_cqes,
            max_pds: attr.max_pds,
            init_regions: attr.init_regions,
            init_region_size: attr.init_region_size,
            init_windows: attr.init_windows,
            max_addr_handles: attr.max_addr_handles,
            max_partitions: attr.max_partitions,
            max_qp_resp_res: attr.max_qp_resp_res,
            max_resp_res: attr.max_resp_res,
            max_qp_init_depth: attr.max_qp_init_depth,
            max_ipv6_qps: attr.max_ipv6_qps,
            max_ether_qps: attr.max_ether_qps,
            max_mcast_grps: attr.max_mcast_grps,
            max_mcast_qps: attr.max_mcast_qps,
            max_qps_per_mcast_grp: attr.max_qps_per_mcast_grp,
            max_fmr: attr.max_fmr,
            max_map_per_fmr: attr.max_map_per_fmr,
            max_srq: attr.max_srq,
            max_srq_wrs: attr.max_srq_wrs,
            max_srq_sges: attr.max_srq_sges,
            bf_reg_size: attr.bf_reg_size,
            bf_regs_per_page: attr.bf_regs_per_page,
            max_sq_desc_sz: attr.max_sq_desc_sz,
            local_ack_delay: attr.local_ack_delay,
            ..Self::default()
        }
    }
}

impl TryFrom<&raw::CaAttr> for CaAttr {
    type Error = Status;

    fn try_from(raw: &raw::CaAttr) -> Result<Self, Status> {
        Ok(Self {
            guid: Guid::new(raw.ca_guid.get()).ok_or(Status::InvalidGuid)?,
            system_image_guid: Guid::new(raw.system_image_guid.get()),
            atomicity: Atomicity::from_raw(raw.atomicity).ok_or(Status::InvalidSetting)?,
            features: CaFeatures::from_bits_truncate(bits(&raw.features)),
            vend_id: raw.vend_id,
            dev_id: raw.dev_id,
            revision: raw.revision,
            fw_ver: raw.fw_ver,
            max_qps: raw.max_qps,
            max_wrs: raw.max_wrs,
            max_sges: raw.max_sges,
            max_rd_sges: raw.max_rd_sges,
            max_cqs: raw.max_cqs,
            max_cqes: raw.max_cqes,
            max_pds: raw.max_pds,
            init_regions: raw.init_regions,
            init_region_size: raw.init_region_size,
            init_windows: raw.init_windows,
            max_addr_handles: raw.max_addr_handles,
            max_partitions: raw.max_partitions,
            max_qp_resp_res: raw.max_qp_resp_res,
            max_resp_res: raw.max_resp_res,
            max_qp_init_depth: raw.max_qp_init_depth,
            max_ipv6_qps: raw.max_ipv6_qps,
            max_ether_qps: raw.max_ether_qps,
            max_mcast_grps: raw.max_mcast_grps,
            max_mcast_qps: raw.max_mcast_qps,
            max_qps_per_mcast_grp: raw.max_qps_per_mcast_grp,
            max_fmr: raw.max_fmr,
            max_map_per_fmr: raw.max_map_per_fmr,
            max_srq: raw.max_srq,
            max_srq_wrs: raw.max_srq_wrs,
            max_srq_sges: raw.max_srq_sges,
            bf_reg_size: raw.bf_reg_size,
            bf_regs_per_page: raw.bf_regs_per_page,
            max_sq_desc_sz: raw.max_sq_desc_sz,
            local_ack_delay: raw.local_ack_delay,
        })
    }
}

impl From<&PortAttr> for raw::PortAttr {
    fn from(attr: &PortAttr) -> Self {
        Self {
            port_guid: attr.guid.get().into(),
            port_num: attr.number.get(),
            mtu: attr.mtu.to_raw(),
            transport: attr.transport.to_raw(),
            lid: attr.lid.into(),
            sm_lid: attr.sm_lid.into(),
            link_state: attr.link_state.to_raw(),
            cap: booleans(attr.capabilities.bits()),
            max_msg_size: attr.max_msg_size,
            lmc: attr.lmc,
            active_width: attr.active_width,
            max_vls: attr.max_vls,
            sm_sl: attr.sm_sl,
            init_type_reply: attr.init_type_reply,
            subnet_timeout: attr.subnet_timeout,
            active_speed: attr.active_speed,
            phys_state: attr.phys_state,
            ext_active_speed: attr.ext_active_speed,
            link_encoding: attr.link_encoding,
            pkey_ctr: attr.pkey_ctr,
            qkey_ctr: attr.qkey_ctr,
            ..Self::default()
        }
    }
}

impl TryFrom<&raw::PortAttr> for PortAttr {
    type Error = Status;

    fn try_from(raw: &raw::PortAttr) -> Result<Self, Status> {
        Ok(Self {
            guid: Guid::new(raw.port_guid.get()).ok_or(Status::InvalidGuid)?,
            number: PortNumber::new(raw.port_num).ok_or(Status::InvalidPort)?,
            mtu: Mtu::from_raw(raw.mtu).ok_or(Status::InvalidSetting)?,
            transport: Transport::from_raw(raw.transport).ok_or(Status::InvalidSetting)?,
            lid: raw.lid.get(),
            sm_lid: raw.sm_lid.get(),
            link_state: LinkState::from_raw(raw.link_state).ok_or(Status::InvalidPortState)?,
            capabilities: PortCapabilities::from_bits_truncate(bits(&raw.cap)),
            max_msg_size: raw.max_msg_size,
            lmc: raw.lmc,
            active_width: raw.active_width,
            max_vls: raw.max_vls,
            sm_sl: raw.sm_sl,
            init_type_reply: raw.init_type_reply,
            subnet_timeout: raw.subnet_timeout,
            active_speed: raw.active_speed,
            phys_state: raw.phys_state,
            ext_active_speed: raw.ext_active_speed,
            link_encoding: raw.link_encoding,
            pkey_ctr: raw.pkey_ctr,
            qkey_ctr: raw.qkey_ctr,
        })
    }
}

impl From<&PortModify> for raw::PortAttrMod {
    /// The mask travels beside the structure, as `ca_mod`.
    fn from(change: &PortModify) -> Self {
        Self {
            cap: booleans(change.capabilities.bits()),
            pkey_ctr: change.pkey_ctr,
            qkey_ctr: change.qkey_ctr,
            init_type: change.init_type,
            system_image_guid: change.system_image_guid.map_or(0, Guid::get).into(),
            ..Self::default()
        }
    }
}

impl raw::PortAttrMod {
    /// The change that this structure and the mask `ca_mod` describe.
    pub fn with_mask(&self, ca_mod: u32) -> Result<PortModify, Status> {
        Ok(PortModify {
            mask: PortModifyMask::from_bits(ca_mod).ok_or(Status::InvalidParameter)?,
            capabilities: PortCapabilities::from_bits_truncate(bits(&self.cap)),
            pkey_ctr: self.pkey_ctr,
            qkey_ctr: self.qkey_ctr,
            init_type: self.init_type,
            system_image_guid: Guid::new(self.system_image_guid.get()),
        })
    }
}

impl From<&AsyncEvent> for raw::AsyncEventRec {
    fn from(event: &AsyncEvent) -> Self {
        Self {
            code: event.code.to_raw(),
            vendor_specific: event.vendor_specific,
            port_number: event.port.map_or(0, PortNumber::get),
            ..Self::default()
        }
    }
}

impl From<&raw::AsyncEventRec> for AsyncEvent {
    fn from(raw: &raw::AsyncEventRec) -> Self {
        Self {
            code: EventCode::from_raw(raw.code).unwrap_or(EventCode::Unknown),
            port: PortNumber::new(raw.port_number),
            vendor_specific: raw.vendor_specific,
        }
    }
}
