//! The attributes of the made-up adapter. What the connection manager does not read is zero.

use complib_kmode::mem::{Arc, Vec};
use iba::verbs::{Atomicity, CaAttr, CaFeatures, PortAttr};
use verbs::{Attributes, Guid, LinkState, Mtu, Port, PortCapabilities, PortNumber, Transport};

use super::stage::{CA, gid};
use crate::cm::TAG;

const CA_ATTR: CaAttr = CaAttr {
    guid: CA,
    max_qp_resp_res: 8,
    max_qp_init_depth: 8,
    local_ack_delay: 10,
    system_image_guid: None,
    atomicity: Atomicity::None,
    features: CaFeatures::empty(),
    vend_id: 0,
    dev_id: 0,
    revision: 0,
    fw_ver: 0,
    max_qps: 0,
    max_wrs: 0,
    max_sges: 0,
    max_rd_sges: 0,
    max_cqs: 0,
    max_cqes: 0,
    max_pds: 0,
    init_regions: 0,
    init_region_size: 0,
    init_windows: 0,
    max_addr_handles: 0,
    max_partitions: 0,
    max_resp_res: 0,
    max_ipv6_qps: 0,
    max_ether_qps: 0,
    max_mcast_grps: 0,
    max_mcast_qps: 0,
    max_qps_per_mcast_grp: 0,
    max_fmr: 0,
    max_map_per_fmr: 0,
    max_srq: 0,
    max_srq_wrs: 0,
    max_srq_sges: 0,
    bf_reg_size: 0,
    bf_regs_per_page: 0,
    max_sq_desc_sz: 0,
};

fn port_attr(number: u8) -> PortAttr {
    PortAttr {
        guid: Guid::new(CA.get() + u64::from(number)).unwrap(),
        number: PortNumber::new(number).unwrap(),
        lid: number.into(),
        mtu: Mtu::Bytes2048,
        transport: Transport::InfiniBand,
        link_state: LinkState::Active,
        capabilities: PortCapabilities::empty(),
        max_msg_size: 0,
        lmc: 0,
        active_width: 0,
        max_vls: 0,
        sm_lid: 0,
        sm_sl: 0,
        init_type_reply: 0,
        subnet_timeout: 0,
        active_speed: 0,
        phys_state: 0,
        ext_active_speed: 0,
        link_encoding: 0,
        pkey_ctr: 0,
        qkey_ctr: 0,
    }
}

/// An adapter with two ports.
pub fn attributes() -> Arc<Attributes> {
    let port = |attr: PortAttr| Port {
        attr,
        gids: Vec::try_from_slice(TAG, &[gid(attr.guid.get())]).unwrap(),
        pkeys: Vec::try_from_slice(TAG, &[0x8001, 0xFFFF]).unwrap(),
    };
    let attributes = Attributes {
        ca: CA_ATTR,
        page_sizes: Vec::new(TAG),
        ports: Vec::try_from_iter(TAG, (1..3).map(port_attr).map(port)).unwrap(),
        vendor_data: Vec::new(TAG),
    };
    Arc::try_new(TAG, attributes).unwrap()
}
