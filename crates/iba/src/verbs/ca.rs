//! What an adapter and its ports report about themselves.

use crate::{Guid, PortNumber};

named_enum! {
    /// The logical state of a port.
    #[derive(PartialOrd, Ord)]
    pub enum LinkState: u8 {
        Down = 1 => "PORT_DOWN",
        Init = 2 => "PORT_INITIALIZE",
        Armed = 3 => "PORT_ARMED",
        Active = 4 => "PORT_ACTIVE",
        ActiveDefer = 5 => "PORT_ACTDEFER",
    }
}

named_enum! {
    /// The largest payload of one packet.
    #[derive(PartialOrd, Ord)]
    pub enum Mtu: u8 {
        Bytes256 = 1 => "256",
        Bytes512 = 2 => "512",
        Bytes1024 = 3 => "1024",
        Bytes2048 = 4 => "2048",
        Bytes4096 = 5 => "4096",
    }
}

impl Mtu {
    /// The size in bytes.
    pub const fn bytes(self) -> u32 {
        128 << self.to_raw()
    }
}

named_enum! {
    /// What a port's link carries.
    pub enum Transport: u32 {
        InfiniBand = 0 => "IB",
        Iwarp = 1 => "IWARP",
        Ethernet = 2 => "RoCE",
    }
}

named_enum! {
    /// How far atomic operations are atomic: not offered, within the adapter, or also against processors.
    pub enum Atomicity: u32 {
        None = 0 => "IB_ATOMIC_NONE",
        Local = 1 => "IB_ATOMIC_LOCAL",
        Global = 2 => "IB_ATOMIC_GLOBAL",
    }
}

named_enum! {
    /// `ib_pd_type_t`.
    pub enum PdType: u32 {
        Normal = 0 => "IB_PDT_NORMAL",
        Alias = 1 => "IB_PDT_ALIAS",
        SpecialQp = 2 => "IB_PDT_SQP",
        Datagram = 3 => "IB_PDT_UD",
    }
}

bitflags::bitflags! {
    /// Optional features of an adapter. Bit N is the Nth boolean of `ib_ca_attr_t`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct CaFeatures: u32 {
        const BAD_PKEY_COUNTER = 1 << 0;
        const BAD_QKEY_COUNTER = 1 << 1;
        const RAW_MULTICAST = 1 << 2;
        const APM = 1 << 3;
        const AV_PORT_CHECK = 1 << 4;
        const CHANGE_PRIMARY_PORT = 1 << 5;
        const MODIFY_WR_DEPTH = 1 << 6;
        const MODIFY_SRQ_DEPTH = 1 << 7;
        const CURRENT_QP_STATE = 1 << 8;
        const SHUTDOWN_PORT = 1 << 9;
        const INIT_TYPE = 1 << 10;
        const PORT_ACTIVE_EVENT = 1 << 11;
        const SYSTEM_IMAGE_GUID = 1 << 12;
        const HW_AGENTS = 1 << 13;
        const IPOIB_CHECKSUM = 1 << 14;
    }

    /// Capabilities of a port. Bit N is the Nth boolean of `ib_port_cap_t`, not of PortInfo's mask.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct PortCapabilities: u32 {
        const CM = 1 << 0;
        const SNMP = 1 << 1;
        const DEV_MGMT = 1 << 2;
        const VEND = 1 << 3;
        const SM = 1 << 4;
        const SM_DISABLE = 1 << 5;
        const QKEY_CTR = 1 << 6;
        const PKEY_CTR = 1 << 7;
        const NOTICE = 1 << 8;
        const TRAP = 1 << 9;
        const APM = 1 << 10;
        const SLMAP = 1 << 11;
        const PKEY_NVRAM = 1 << 12;
        const MKEY_NVRAM = 1 << 13;
        const SYSGUID = 1 << 14;
        const DR_NOTICE = 1 << 15;
        const BOOT_MGMT = 1 << 16;
        const CAPM_NOTICE = 1 << 17;
        const REINIT = 1 << 18;
        const LEDINFO = 1 << 19;
        const PORT_ACTIVE = 1 << 20;
        const IPD = 1 << 21;
        const PKEY_SWITCH_EXT_PORT = 1 << 22;
        const BM = 1 << 23;
        const LINK_RTL = 1 << 24;
        const CLIENT_REREGISTER = 1 << 25;
    }

    /// Which parts of a [`PortModify`] apply (`IB_CA_MOD_`).
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct PortModifyMask: u32 {
        const CM = 1 << 0;
        const SNMP = 1 << 1;
        const DEV_MGMT = 1 << 2;
        const VEND = 1 << 3;
        const SM = 1 << 4;
        const SM_DISABLED = 1 << 5;
        const QKEY_CTR = 1 << 6;
        const PKEY_CTR = 1 << 7;
        const NOTICE = 1 << 8;
        const TRAP = 1 << 9;
        const APM = 1 << 10;
        const SLMAP = 1 << 11;
        const PKEY_NVRAM = 1 << 12;
        const MKEY_NVRAM = 1 << 13;
        const SYSGUID = 1 << 14;
        const DR_NOTICE = 1 << 15;
        const BOOT_MGMT = 1 << 16;
        const CAPM_NOTICE = 1 << 17;
        const REINIT = 1 << 18;
        const LEDINFO = 1 << 19;
        const SHUTDOWN_PORT = 1 << 20;
        const INIT_TYPE_VALUE = 1 << 21;
        const SYSTEM_IMAGE_GUID = 1 << 22;
        const CLIENT_REREGISTER = 1 << 23;
    }
}

/// The identity and limits of an adapter: `ib_ca_attr_t` without its tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CaAttr {
    /// The node GUID.
    pub guid: Guid,
    /// The GUID shared by the nodes of one system.
    pub system_image_guid: Option<Guid>,
    /// The vendor's OUI.
    pub vend_id: u32,
    /// The vendor's part number.
    pub dev_id: u16,
    /// The hardware revision.
    pub revision: u16,
    /// The firmware version: major in the high 32 bits, then minor and build in 16 each.
    pub fw_ver: u64,
    /// Queue pairs.
    pub max_qps: u32,
    /// Work requests outstanding on one queue.
    pub max_wrs: u32,
    /// Segments in one work request.
    pub max_sges: u32,
    /// Segments in one reliable datagram request.
    pub max_rd_sges: u32,
    /// Completion queues.
    pub max_cqs: u32,
    /// Entries in one completion queue.
    pub max_cqes: u32,
    /// Protection domains.
    pub max_pds: u32,
    /// Memory regions.
    pub init_regions: u32,
    /// Bytes in one region.
    pub init_region_size: u64,
    /// Memory windows.
    pub init_windows: u32,
    /// Address vectors.
    pub max_addr_handles: u64,
    /// P_Keys of one port.
    pub max_partitions: u32,
    /// Support for atomic operations.
    pub atomicity: Atomicity,
    /// Reads and atomics that one QP can be serving.
    pub max_qp_resp_res: u8,
    /// Reads and atomics that the adapter can be serving.
    pub max_resp_res: u8,
    /// Reads and atomics that one QP can have outstanding.
    pub max_qp_init_depth: u8,
    /// Raw IPv6 QPs.
    pub max_ipv6_qps: u32,
    /// Raw Ethertype QPs.
    pub max_ether_qps: u32,
    /// Multicast groups.
    pub max_mcast_grps: u32,
    /// Multicast attachments in all.
    pub max_mcast_qps: u32,
    /// QPs attached to one group.
    pub max_qps_per_mcast_grp: u32,
    /// Fast memory regions.
    pub max_fmr: u32,
    /// Mappings of a fast region between unmaps.
    pub max_map_per_fmr: u32,
    /// Shared receive queues.
    pub max_srq: u32,
    /// Work requests outstanding on one shared queue.
    pub max_srq_wrs: u32,
    /// Segments in one request to a shared queue.
    pub max_srq_sges: u32,
    /// Bytes in a BlueFlame register, which ConnectX providers read.
    pub bf_reg_size: u32,
    /// BlueFlame registers in a page.
    pub bf_regs_per_page: u32,
    /// Bytes in a send descriptor.
    pub max_sq_desc_sz: u32,
    /// The time to acknowledge a packet, as 4.096 µs times 2 to this power.
    pub local_ack_delay: u8,
    /// Optional features.
    pub features: CaFeatures,
}

/// The state of a port: `ib_port_attr_t` without its tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortAttr {
    /// The port GUID.
    pub guid: Guid,
    /// The port's number on its adapter.
    pub number: PortNumber,
    /// The largest packet payload.
    pub mtu: Mtu,
    /// What the link carries.
    pub transport: Transport,
    /// Bytes in one message.
    pub max_msg_size: u64,
    /// The base LID, or 0 before a subnet manager has set one.
    pub lid: u16,
    /// How many low bits of the LID select a path.
    pub lmc: u8,
    /// PortInfo's LinkWidthActive.
    pub active_width: u8,
    /// PortInfo's VLCap.
    pub max_vls: u16,
    /// The subnet manager's LID.
    pub sm_lid: u16,
    /// The service level that reaches the subnet manager.
    pub sm_sl: u8,
    /// The logical state.
    pub link_state: LinkState,
    /// PortInfo's InitTypeReply.
    pub init_type_reply: u8,
    /// The subnet's propagation time, as 4.096 µs times 2 to this power.
    pub subnet_timeout: u8,
    /// PortInfo's LinkSpeedActive.
    pub active_speed: u8,
    /// PortInfo's PortPhysicalState.
    pub phys_state: u8,
    /// PortInfo's LinkSpeedExtActive.
    pub ext_active_speed: u8,
    /// The adapter's code for the line encoding.
    pub link_encoding: u8,
    /// What the port offers.
    pub capabilities: PortCapabilities,
    /// Packets refused for their P_Key.
    pub pkey_ctr: u16,
    /// Packets refused for their Q_Key.
    pub qkey_ctr: u16,
}

/// A port with its tables, in whichever vector type the holder uses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port<Gids, Pkeys> {
    /// Everything but the tables.
    pub attr: PortAttr,
    /// The port's [`Gid`](crate::Gid)s.
    pub gids: Gids,
    /// The port's P_Keys, as `u16`.
    pub pkeys: Pkeys,
}

/// A change to a port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PortModify {
    /// Which capabilities and fields to change.
    pub mask: PortModifyMask,
    /// The new values of the capabilities in `mask`.
    pub capabilities: PortCapabilities,
    /// The new P_Key violation count.
    pub pkey_ctr: u16,
    /// The new Q_Key violation count.
    pub qkey_ctr: u16,
    /// The new InitType.
    pub init_type: u8,
    /// The new system image GUID.
    pub system_image_guid: Option<Guid>,
}
