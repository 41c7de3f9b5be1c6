//! What a device and its ports say of themselves.

use std::mem::offset_of;

use iba::Guid;
use iba::verbs::{CaFeatures, PortCapabilities, Transport};
use ibal_sys::{Attributes, PortInfo};

use super::Context;
use crate::abi::*;
use crate::call::{self, Failure, Result, given};
use crate::pointer::{Handle, Out};

/// The OUIs of the software adapters, in memory and on RoCE.
const SOFTWARE_VENDORS: [u32; 2] = [0x02_1b00, 0x02_1b01];

fn flags<T>(has: impl Fn(T) -> bool, table: impl IntoIterator<Item = (T, u32)>) -> u32 {
    table.into_iter().map(|(ours, theirs)| if has(ours) { theirs } else { 0 }).sum()
}

fn capped(count: impl TryInto<i32>) -> i32 {
    count.try_into().unwrap_or(i32::MAX)
}

fn device_attr(Attributes { ca, page_sizes, ports, .. }: Attributes) -> ibv_device_attr {
    let features = [
        (CaFeatures::MODIFY_WR_DEPTH, IBV_DEVICE_RESIZE_MAX_WR),
        (CaFeatures::BAD_PKEY_COUNTER, IBV_DEVICE_BAD_PKEY_CNTR),
        (CaFeatures::BAD_QKEY_COUNTER, IBV_DEVICE_BAD_QKEY_CNTR),
        (CaFeatures::APM, IBV_DEVICE_AUTO_PATH_MIG),
        (CaFeatures::CHANGE_PRIMARY_PORT, IBV_DEVICE_CHANGE_PHY_PORT),
        (CaFeatures::AV_PORT_CHECK, IBV_DEVICE_UD_AV_PORT_ENFORCE),
        (CaFeatures::CURRENT_QP_STATE, IBV_DEVICE_CURR_QP_STATE_MOD),
        (CaFeatures::PORT_ACTIVE_EVENT, IBV_DEVICE_PORT_ACTIVE_EVENT),
        (CaFeatures::SYSTEM_IMAGE_GUID, IBV_DEVICE_SYS_IMAGE_GUID),
        (CaFeatures::MODIFY_SRQ_DEPTH, IBV_DEVICE_SRQ_RESIZE),
    ];
    let others = [
        (true, IBV_DEVICE_RC_RNR_NAK_GEN),
        (ca.init_windows != 0, IBV_DEVICE_MEM_WINDOW),
        (SOFTWARE_VENDORS.contains(&ca.vend_id), IBV_DEVICE_MEM_WINDOW_TYPE_2B),
    ];
    let version = [32, 16, 0].map(|shift| ((ca.fw_ver >> shift) as u16).to_string()).join(".");
    ibv_device_attr {
        fw_ver: version.as_str().into(),
        node_guid: ca.guid.get().to_be(),
        sys_image_guid: ca.system_image_guid.map_or(0, Guid::get).to_be(),
        max_mr_size: ca.init_region_size,
        page_size_cap: page_sizes.iter().fold(0, |all, &size| all | u64::from(size)),
        vendor_id: ca.vend_id,
        vendor_part_id: ca.dev_id.into(),
        hw_ver: ca.revision.into(),
        max_qp: capped(ca.max_qps),
        max_qp_wr: capped(ca.max_wrs),
        device_cap_flags: flags(|it| ca.features.contains(it), features) | flags(|it| it, others),
        max_sge: capped(ca.max_sges),
        // Linux means the segments of a read, and WinOFED those of the RD service.
        max_sge_rd: capped(ca.max_sges),
        max_cq: capped(ca.max_cqs),
        max_cqe: capped(ca.max_cqes),
        max_mr: capped(ca.init_regions),
        max_pd: capped(ca.max_pds),
        max_qp_rd_atom: ca.max_qp_resp_res.into(),
        max_res_rd_atom: capped(u64::from(ca.max_qps) * u64::from(ca.max_qp_resp_res)),
        max_qp_init_rd_atom: ca.max_qp_init_depth.into(),
        atomic_cap: ca.atomicity.to_raw(),
        max_mw: capped(ca.init_windows),
        max_mcast_grp: capped(ca.max_mcast_grps),
        max_mcast_qp_attach: capped(ca.max_qps_per_mcast_grp),
        max_total_mcast_qp_attach: capped(ca.max_mcast_qps),
        max_ah: capped(ca.max_addr_handles),
        max_srq: capped(ca.max_srq),
        max_srq_wr: capped(ca.max_srq_wrs),
        max_srq_sge: capped(ca.max_srq_sges),
        max_pkeys: ca.max_partitions.try_into().unwrap_or(u16::MAX),
        local_ca_ack_delay: ca.local_ack_delay,
        phys_port_cnt: ports.len() as u8,
        ..Default::default()
    }
}

fn port_attr(PortInfo { attr, gids, pkeys }: PortInfo) -> ibv_port_attr {
    let capabilities = [
        (PortCapabilities::SM, IBV_PORT_SM),
        (PortCapabilities::NOTICE, IBV_PORT_NOTICE_SUP),
        (PortCapabilities::TRAP, IBV_PORT_TRAP_SUP),
        (PortCapabilities::APM, IBV_PORT_AUTO_MIGR_SUP),
        (PortCapabilities::SLMAP, IBV_PORT_SL_MAP_SUP),
        (PortCapabilities::SYSGUID, IBV_PORT_SYS_IMAGE_GUID_SUP),
        (PortCapabilities::CM, IBV_PORT_CM_SUP),
        (PortCapabilities::DEV_MGMT, IBV_PORT_DEVICE_MGMT_SUP),
        (PortCapabilities::VEND, IBV_PORT_VENDOR_CLASS_SUP),
        (PortCapabilities::CLIENT_REREGISTER, IBV_PORT_CLIENT_REG_SUP),
    ];
    let (link_layer, grh, ip_gids) = match attr.transport {
        Transport::Ethernet => {
            (IBV_LINK_LAYER_ETHERNET, IBV_QPF_GRH_REQUIRED, IBV_PORT_IP_BASED_GIDS)
        }
        _ => (IBV_LINK_LAYER_INFINIBAND, 0, 0),
    };
    ibv_port_attr {
        state: attr.link_state.to_raw().into(),
        max_mtu: attr.mtu.to_raw().into(),
        active_mtu: attr.mtu.to_raw().into(),
        gid_tbl_len: capped(gids.len()),
        port_cap_flags: flags(|it| attr.capabilities.contains(it), capabilities) | ip_gids,
        max_msg_sz: attr.max_msg_size.try_into().unwrap_or(u32::MAX),
        bad_pkey_cntr: attr.pkey_ctr.into(),
        qkey_viol_cntr: attr.qkey_ctr.into(),
        pkey_tbl_len: pkeys.len() as u16,
        lid: attr.lid,
        sm_lid: attr.sm_lid,
        lmc: attr.lmc,
        // The code of 1, 2, 4, 8 or 15 lanes.
        max_vl_num: attr.max_vls.clamp(1, 15).next_power_of_two().trailing_zeros() as u8 + 1,
        sm_sl: attr.sm_sl,
        subnet_timeout: attr.subnet_timeout,
        init_type_reply: attr.init_type_reply,
        active_width: attr.active_width,
        active_speed: attr.active_speed,
        phys_state: attr.phys_state,
        link_layer,
        flags: grh,
        ..Default::default()
    }
}

pub extern "C" fn ibv_query_device(
    context: Option<Handle<Context>>,
    attr: Out<ibv_device_attr>,
) -> i32 {
    call::errno("ibv_query_device", || attr.set(device_attr(given(context, "context")?.query()?)))
}

pub extern "C" fn query_device_ex(
    context: Handle<Context>,
    _: usize,
    attr: Out<ibv_device_attr_ex>,
    size: usize,
) -> i32 {
    call::errno("ibv_query_device_ex", || {
        let orig_attr = device_attr(context.query()?);
        let (device_cap_flags_ex, phys_port_cnt_ex) =
            (orig_attr.device_cap_flags.into(), orig_attr.phys_port_cnt.into());
        attr.set_sized(
            0,
            size,
            ibv_device_attr_ex {
                orig_attr,
                device_cap_flags_ex,
                phys_port_cnt_ex,
                ..Default::default()
            },
        )
    })
}

pub extern "C" fn query_port(
    context: Option<Handle<Context>>,
    port: u8,
    attr: Out<ibv_port_attr>,
    size: usize,
) -> i32 {
    call::errno("ibv_query_port", || {
        attr.set_sized(0, size, port_attr(given(context, "context")?.port(port.into())?))
    })
}

/// For programs from before the structure grew.
pub extern "C" fn ibv_query_port(
    context: Option<Handle<Context>>,
    port: u8,
    attr: Out<ibv_port_attr>,
) -> i32 {
    query_port(context, port, attr, offset_of!(ibv_port_attr, port_cap_flags2))
}

fn entry<T: Copy>(table: &[T], index: i64, what: &str) -> Result<T> {
    let found = usize::try_from(index).ok().and_then(|index| table.get(index));
    found.copied().ok_or_else(|| {
        Failure::invalid(format_args!(
            "the {what} index is {index}, and the port's table has only {}",
            table.len()
        ))
    })
}

pub fn gid_entry(port: &PortInfo, index: i64) -> Result<ibv_gid_entry> {
    let gid = entry(&port.gids, index, "GID")?;
    let gid_type = match port.attr.transport {
        Transport::Ethernet if gid.ipv4().is_some() => IBV_GID_TYPE_ROCE_V2,
        Transport::Ethernet => IBV_GID_TYPE_ROCE_V1,
        _ => IBV_GID_TYPE_IB,
    };
    let port_num = port.attr.number.get().into();
    Ok(ibv_gid_entry {
        gid: ibv_gid(gid.0),
        gid_index: index as u32,
        port_num,
        gid_type,
        ndev_ifindex: 0,
    })
}

fn query_gid(context: Option<Handle<Context>>, port: u32, index: i64) -> Result<ibv_gid_entry> {
    gid_entry(&given(context, "context")?.port(port)?, index)
}

fn check_extension(flags: u32, size: usize) -> Result<()> {
    let is_known = flags == 0 && size >= size_of::<ibv_gid_entry>();
    is_known
        .then_some(())
        .ok_or_else(|| Failure::invalid("the flags are not 0, or the entry is too small"))
}

pub extern "C" fn ibv_query_gid(
    context: Option<Handle<Context>>,
    port: u8,
    index: i32,
    gid: Out<ibv_gid>,
) -> i32 {
    call::minus_one("ibv_query_gid", || gid.set(query_gid(context, port.into(), index.into())?.gid))
}

/// It gives 1 for RoCEv2, and 0 for the others.
pub extern "C" fn ibv_query_gid_type(
    context: Option<Handle<Context>>,
    port: u8,
    index: u32,
    kind: Out<u32>,
) -> i32 {
    call::minus_one("ibv_query_gid_type", || {
        kind.set(
            (query_gid(context, port.into(), index.into())?.gid_type == IBV_GID_TYPE_ROCE_V2)
                .into(),
        )
    })
}

pub extern "C" fn _ibv_query_gid_ex(
    context: Option<Handle<Context>>,
    port: u32,
    index: u32,
    entry: Out<ibv_gid_entry>,
    flags: u32,
    size: usize,
) -> i32 {
    call::errno("ibv_query_gid_ex", || {
        check_extension(flags, size)?;
        let found =
            Some(query_gid(context, port, index.into())?).filter(|it| it.gid != ibv_gid::default());
        entry.set_sized(0, size, found.ok_or(Failure::quiet(libc::ENODATA))?)
    })
}

/// It gives the number of entries, or the error's negative.
pub extern "C" fn _ibv_query_gid_table(
    context: Option<Handle<Context>>,
    entries: Out<ibv_gid_entry>,
    most: usize,
    flags: u32,
    size: usize,
) -> isize {
    let list = || {
        check_extension(flags, size)?;
        let ports = given(context, "context")?.query()?.ports;
        let all = ports
            .iter()
            .flat_map(|port| (0..port.gids.len() as i64).map(move |index| gid_entry(port, index)));
        let mut all = all.collect::<Result<Vec<_>>>()?;
        all.retain(|it| it.gid != ibv_gid::default());
        if all.len() > most {
            return Err(Failure::invalid(format_args!(
                "there is room for {most} of {} entries",
                all.len()
            )));
        }
        all.iter().enumerate().try_for_each(|(index, &it)| entries.set_sized(index, size, it))?;
        Ok(all.len() as isize)
    };
    call::run("ibv_query_gid_table", list).unwrap_or_else(|errno| -errno as isize)
}

pub extern "C" fn ibv_query_pkey(
    context: Option<Handle<Context>>,
    port: u8,
    index: i32,
    pkey: Out<u16>,
) -> i32 {
    call::minus_one("ibv_query_pkey", || {
        pkey.set(
            entry(&given(context, "context")?.port(port.into())?.pkeys, index.into(), "P_Key")?
                .to_be(),
        )
    })
}

pub extern "C" fn ibv_get_pkey_index(context: Option<Handle<Context>>, port: u8, pkey: u16) -> i32 {
    let find = || {
        let pkeys = given(context, "context")?.port(port.into())?.pkeys;
        pkeys.iter().position(|it| it.to_be() == pkey).ok_or(Failure::quiet(libc::ENOENT))
    };
    call::run("ibv_get_pkey_index", find).map_or(-1, capped)
}
