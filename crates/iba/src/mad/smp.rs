//! Subnet management packets and their attributes (chapter 14).

use super::{Class, Header, Method, attributes};
use crate::wire::{Be16, Be32, Be64, bit_fields, layouts, open_enum};

/// The class version.
pub const CLASS_VERSION: u8 = 1;
/// The direction bit, in the status of a directed-route SMP that is on its way back.
pub const RETURNING: u16 = 0x8000;
/// The longest directed route.
pub const MAX_HOPS: u8 = 63;
/// The LID that every port answers to on QP0.
pub const PERMISSIVE_LID: u16 = 0xffff;
/// The trap with which a switch reports that a link came or went.
pub const LINK_STATE_TRAP: u16 = 128;

/// The bits of [`PortInfo::capability_mask`].
pub mod capability {
    pub const IS_SM: u32 = 1 << 1;
    pub const TRAP: u32 = 1 << 3;
    pub const AUTOMATIC_MIGRATION: u32 = 1 << 5;
    pub const SM_DISABLED: u32 = 1 << 10;
    pub const SYSTEM_IMAGE_GUID: u32 = 1 << 11;
    pub const CONNECTION_MANAGEMENT: u32 = 1 << 16;
    pub const SNMP_TUNNELING: u32 = 1 << 17;
    pub const DEVICE_MANAGEMENT: u32 = 1 << 19;
    pub const VENDOR_CLASS: u32 = 1 << 20;
    pub const CLIENT_REREGISTRATION: u32 = 1 << 25;
}

open_enum! {
    /// The kind of a node.
    pub struct NodeType(u8) {
        CHANNEL_ADAPTER = 1,
        SWITCH = 2,
        ROUTER = 3,
    }
}

layouts! {
    /// A subnet management packet. In a LID-routed one the route fields are reserved.
    pub struct Smp: 256 {
        pub header: Header,
        pub m_key: Be64,
        pub route_slid: Be16,
        pub route_dlid: Be16,
        pub reserved: [u8; 28],
        pub data: [u8; 64],
        /// The port to leave by at each hop, from index 1.
        pub initial_path: [u8; 64],
        /// The port of arrival at each hop, from index 1.
        pub return_path: [u8; 64],
    }

    /// A generic trap, as far as an SMP carries it.
    pub struct Notice: 64 {
        /// The top bit says that the notice is generic. The rest is its severity.
        pub generic_type: u8,
        pub producer: [u8; 3],
        pub trap_number: Be16,
        pub issuer_lid: Be16,
        pub toggle_count: Be16,
        pub details: [u8; 54],
    }

    /// A node's name in UTF-8, padded with zeros.
    pub struct NodeDescription: 64 {
        pub text: [u8; 64],
    }

    /// A node's identity, as seen through one port.
    pub struct NodeInfo: 40 {
        pub base_version: u8,
        pub class_version: u8,
        pub node_type: NodeType,
        pub port_count: u8,
        pub system_image_guid: Be64,
        pub node_guid: Be64,
        pub port_guid: Be64,
        pub partition_capacity: Be16,
        pub device_id: Be16,
        pub revision: Be32,
        port_vendor: Be32,
    }

    /// A switch's capacities and settings.
    pub struct SwitchInfo: 20 {
        pub linear_capacity: Be16,
        pub random_capacity: Be16,
        pub multicast_capacity: Be16,
        /// The highest LID that the switch forwards.
        pub linear_top: Be16,
        pub default_port: u8,
        pub default_multicast_primary_port: u8,
        pub default_multicast_other_port: u8,
        life_state: u8,
        pub lids_per_port: Be16,
        pub partition_enforcement_capacity: Be16,
        pub capabilities: u8,
        pub reserved: u8,
        pub multicast_top: Be16,
    }

    /// A block of a port's GUIDs. The modifier is the block number.
    pub struct GuidInfo: 64 {
        pub guids: [Be64; 8],
    }

    /// A port's addresses, state and capacities. The modifier is the port number.
    pub struct PortInfo: 64 {
        pub m_key: Be64,
        pub gid_prefix: Be64,
        pub lid: Be16,
        pub sm_lid: Be16,
        pub capability_mask: Be32,
        pub diagnostic_code: Be16,
        pub m_key_lease_seconds: Be16,
        /// The port that the request came in by.
        pub local_port: u8,
        pub width_enabled: u8,
        pub width_supported: u8,
        pub width_active: u8,
        speed_state: u8,
        physical_states: u8,
        protect_lmc: u8,
        speeds: u8,
        mtu_sm_level: u8,
        lanes_init_type: u8,
        pub high_priority_limit: u8,
        pub high_arbitration_capacity: u8,
        pub low_arbitration_capacity: u8,
        init_reply_mtu: u8,
        pub stall_count_queue_life: u8,
        lanes_enforcement: u8,
        pub m_key_violations: Be16,
        pub pkey_violations: Be16,
        pub qkey_violations: Be16,
        pub guid_capacity: u8,
        reregister_timeout: u8,
        response: u8,
        pub error_thresholds: u8,
        pub max_credit_hint: Be16,
        pub round_trip_latency: Be32,
        pub capability_mask2: Be16,
        pub extended_speeds: [u8; 2],
    }

    /// A block of a port's partition keys. The modifier's low half is the block number.
    pub struct PkeyTable: 64 {
        pub pkeys: [Be16; 32],
    }

    /// The exit port for each of 64 LIDs. The modifier is the block number.
    pub struct LinearForwardingTable: 64 {
        pub ports: [u8; 64],
    }

    /// For each of 32 multicast LIDs, a mask of 16 exit ports.
    /// The modifier holds the block number in its low nine bits and says which 16 ports in its top four.
    pub struct MulticastForwardingTable: 64 {
        pub port_masks: [Be16; 32],
    }

    /// What one subnet manager tells another about itself.
    pub struct SmInfo: 21 {
        pub guid: Be64,
        pub sm_key: Be64,
        pub activity_count: Be32,
        priority_state: u8,
    }
}

attributes! {
    Notice = 0x0002,
    NodeDescription = 0x0010,
    NodeInfo = 0x0011,
    SwitchInfo = 0x0012,
    GuidInfo = 0x0014,
    PortInfo = 0x0015,
    PkeyTable = 0x0016,
    LinearForwardingTable = 0x0019,
    MulticastForwardingTable = 0x001b,
    SmInfo = 0x0020,
}

impl Smp {
    /// A LID-routed request.
    pub fn new(method: Method, attribute_id: u16, modifier: u32) -> Self {
        let mut header = Header::new(Class::SUBNET, CLASS_VERSION, method, attribute_id);
        header.attribute_modifier.set(modifier);
        Self { header, ..Self::default() }
    }

    /// Makes this a directed-route request that leaves by each of `ports` in turn, of which [`MAX_HOPS`] count.
    #[must_use]
    pub fn directed(mut self, ports: &[u8]) -> Self {
        self.header.class = Class::SUBNET_DIRECTED;
        self.header.class_specific = [0, ports.len().min(MAX_HOPS.into()) as u8];
        (self.route_slid, self.route_dlid) = (PERMISSIVE_LID.into(), PERMISSIVE_LID.into());
        self.initial_path.iter_mut().skip(1).zip(ports).for_each(|(hop, port)| *hop = *port);
        self
    }

    /// The index in the paths of the hop that a directed-route SMP is making.
    pub fn hop_pointer(&self) -> u8 {
        self.header.class_specific[0]
    }

    /// Sets [`Self::hop_pointer`].
    pub fn set_hop_pointer(&mut self, pointer: u8) {
        self.header.class_specific[0] = pointer;
    }

    /// The length of the directed route.
    pub fn hop_count(&self) -> u8 {
        self.header.class_specific[1]
    }

    /// Whether a directed-route SMP is on its way back.
    pub fn is_returning(&self) -> bool {
        self.header.status.get() & RETURNING != 0
    }
}

impl NodeInfo {
    bit_fields! {
        /// The port that the request came in by.
        local_port, set_local_port: u8 = port_vendor[31:24];
        /// The vendor's OUI.
        vendor_id, set_vendor_id: u32 = port_vendor[23:0];
    }
}

impl SwitchInfo {
    bit_fields! {
        /// A packet lives in the switch for 4.096 microseconds times two to this power.
        life_time, set_life_time: u8 = life_state[7:3];
        /// 1 once a link has come or gone. Setting 1 clears it.
        port_state_change, set_port_state_change: u8 = life_state[2:2];
    }
}

impl PortInfo {
    bit_fields! {
        /// A mask of 1 (2.5 Gb/s), 2 (5 Gb/s) and 4 (10 Gb/s) per lane.
        speed_supported, set_speed_supported: u8 = speed_state[7:4];
        /// 1 down, 2 init, 3 armed, 4 active. In a Set, 0 leaves it.
        state, set_state: u8 = speed_state[3:0];
        /// 1 sleep, 2 polling, 3 disabled, 5 link up. In a Set, 0 leaves it.
        physical_state, set_physical_state: u8 = physical_states[7:4];
        /// The physical state to enter when the link goes down.
        link_down_default, set_link_down_default: u8 = physical_states[3:0];
        /// What a Get with a wrong M_Key sees: 0 everything, 1 all but the key, 2 and 3 nothing.
        m_key_protection, set_m_key_protection: u8 = protect_lmc[7:6];
        /// The number of low LID bits that select a path.
        lmc, set_lmc: u8 = protect_lmc[2:0];
        /// One bit of [`Self::speed_supported`].
        speed_active, set_speed_active: u8 = speeds[7:4];
        /// Some bits of [`Self::speed_supported`]. In a Set, 0 leaves it and 15 enables all.
        speed_enabled, set_speed_enabled: u8 = speeds[3:0];
        /// The code of the link's MTU, 1 (256 bytes) to 5 (4096).
        neighbor_mtu, set_neighbor_mtu: u8 = mtu_sm_level[7:4];
        /// The service level that reaches the subnet manager.
        sm_service_level, set_sm_service_level: u8 = mtu_sm_level[3:0];
        /// The code of the number of data lanes, 1 (one) to 5 (fifteen).
        lane_capacity, set_lane_capacity: u8 = lanes_init_type[7:4];
        /// What the port asks of the subnet manager when it is initialised.
        init_type, set_init_type: u8 = lanes_init_type[3:0];
        /// The subnet manager's answer to [`Self::init_type`].
        init_type_reply, set_init_type_reply: u8 = init_reply_mtu[7:4];
        /// The code of the largest MTU.
        mtu_capacity, set_mtu_capacity: u8 = init_reply_mtu[3:0];
        /// The code of the number of data lanes in use. In a Set, 0 leaves it.
        operational_lanes, set_operational_lanes: u8 = lanes_enforcement[7:4];
        /// Setting 1 asks the port's clients to register with the SA again.
        client_reregister, set_client_reregister: u8 = reregister_timeout[7:7];
        /// A packet crosses the subnet within 4.096 microseconds times two to this power.
        subnet_timeout, set_subnet_timeout: u8 = reregister_timeout[4:0];
        /// The agent answers within 4.096 microseconds times two to this power.
        response_time, set_response_time: u8 = response[4:0];
    }
}

impl SmInfo {
    bit_fields! {
        /// Of two managers, the one with the higher priority becomes the master.
        priority, set_priority: u8 = priority_state[7:4];
        /// 0 not active, 1 discovering, 2 standby, 3 master.
        state, set_state: u8 = priority_state[3:0];
    }
}
