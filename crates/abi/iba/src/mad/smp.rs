//! Subnet management packets and their attributes (chapter 14).

use super::{Class, Header, Method, attributes};
use crate::wire::{Be16, Be32, Be64, bit_fields, layouts, open_enum};

/// The class version.
pub const CLASS_VERSION: u8 = 1;
/// The direction bit, in the status of a directed-route SMP that is on its way back.
pub const RETURNING: u16 = 0x8000;
/// The longest directed route.
pub const MAX_HOPS: u8 = 63;
/// Unicast LIDs are below it. Multicast LIDs run from here to just below [`PERMISSIVE_LID`].
pub const FIRST_MULTICAST_LID: u16 = 0xc000;
/// The LID that every port answers to on QP0.
pub const PERMISSIVE_LID: u16 = 0xffff;
/// The trap with which a switch reports that a link came or went.
pub const LINK_STATE_TRAP: u16 = 128;

/// The bits of [`PortInfo::capability_mask`].
pub mod capability {
    /// IsSM: a subnet manager runs behind this port.
    pub const IS_SM: u32 = 1 << 1;
    /// IsTrapSupported: the port's agent can send traps.
    pub const TRAP: u32 = 1 << 3;
    /// IsAutomaticMigrationSupported: a QP can fail over to its alternate path.
    pub const AUTOMATIC_MIGRATION: u32 = 1 << 5;
    /// IsSMdisabled: the subnet manager behind this port is switched off.
    pub const SM_DISABLED: u32 = 1 << 10;
    /// IsSystemImageGUIDSupported: [`NodeInfo::system_image_guid`](super::NodeInfo::system_image_guid) is valid.
    pub const SYSTEM_IMAGE_GUID: u32 = 1 << 11;
    /// IsCommunicationManagementSupported: a connection manager answers on QP1.
    pub const CONNECTION_MANAGEMENT: u32 = 1 << 16;
    /// IsSNMPTunnelingSupported: an SNMP agent answers on QP1.
    pub const SNMP_TUNNELING: u32 = 1 << 17;
    /// IsDeviceManagementSupported: a device management agent answers on QP1.
    pub const DEVICE_MANAGEMENT: u32 = 1 << 19;
    /// IsVendorClassSupported: an agent of a vendor class answers on QP1.
    pub const VENDOR_CLASS: u32 = 1 << 20;
    /// IsClientReregistrationSupported: the port acts on [`PortInfo::client_reregister`](super::PortInfo::client_reregister).
    pub const CLIENT_REREGISTRATION: u32 = 1 << 25;
}

open_enum! {
    /// The kind of a node.
    pub struct NodeType(u8) {
        /// An end node, host or target. Each port has its own LID.
        CHANNEL_ADAPTER = 1,
        /// Forwards by LID within a subnet. Only its port 0 has a LID.
        SWITCH = 2,
        /// Forwards by GID between subnets.
        ROUTER = 3,
    }
}

layouts! {
    /// A subnet management packet. In a LID-routed one the route fields are reserved.
    pub struct Smp: 256 {
        /// Its class is [`Class::SUBNET`] or [`Class::SUBNET_DIRECTED`].
        pub header: Header,
        /// Must equal the [`PortInfo::m_key`] of a port that is protected.
        pub m_key: Be64,
        /// DrSLID: the requester's LID, or [`PERMISSIVE_LID`] if the route is directed from its start.
        pub route_slid: Be16,
        /// DrDLID: the responder's LID, or [`PERMISSIVE_LID`] if the route is directed to its end.
        pub route_dlid: Be16,
        /// Send as zero.
        pub reserved: [u8; 28],
        /// The attribute, at byte 64 of the datagram.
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
        /// ProducerType, 24 bits big-endian: the issuer's [`NodeType`], or 4 for a class manager.
        pub producer: [u8; 3],
        /// Which event this is, such as [`LINK_STATE_TRAP`].
        pub trap_number: Be16,
        /// The LID of the port that raised the notice.
        pub issuer_lid: Be16,
        /// NoticeToggle in the top bit and NoticeCount below it. Zero in a trap.
        pub toggle_count: Be16,
        /// DataDetails, laid out by trap number. [`LINK_STATE_TRAP`] begins with the switch's LID.
        pub details: [u8; 54],
    }

    /// A node's name in UTF-8, padded with zeros.
    pub struct NodeDescription: 64 {
        /// NodeString. A name of all 64 bytes has no zero after it.
        pub text: [u8; 64],
    }

    /// A node's identity, as seen through one port.
    pub struct NodeInfo: 40 {
        /// The highest base version that the node supports.
        pub base_version: u8,
        /// The highest version of subnet management that the node supports.
        pub class_version: u8,
        /// Adapter, switch or router.
        pub node_type: NodeType,
        /// NumPorts: the physical ports, numbered from 1. A switch's port 0 is not counted.
        pub port_count: u8,
        /// Shared by the nodes of one system, or 0 if there is none.
        pub system_image_guid: Be64,
        /// The same through every port of the node.
        pub node_guid: Be64,
        /// The GUID of the port that the request came in by. On a switch, port 0's.
        pub port_guid: Be64,
        /// PartitionCap: the entries in an end port's P_Key table, at least 1.
        pub partition_capacity: Be16,
        /// The vendor's part number.
        pub device_id: Be16,
        /// The vendor's number for the hardware revision.
        pub revision: Be32,
        port_vendor: Be32,
    }

    /// A switch's capacities and settings.
    pub struct SwitchInfo: 20 {
        /// LinearFDBCap: the entries in the linear forwarding table, from LID 0.
        pub linear_capacity: Be16,
        /// RandomFDBCap: the entries in the random forwarding table, or 0 if there is none.
        pub random_capacity: Be16,
        /// MulticastFDBCap: the entries in the multicast table, from LID 0xC000.
        pub multicast_capacity: Be16,
        /// The highest LID that the switch forwards.
        pub linear_top: Be16,
        /// The exit for a LID that the random forwarding table lacks.
        pub default_port: u8,
        /// The exit for a multicast LID that the table lacks.
        pub default_multicast_primary_port: u8,
        /// DefaultMulticastNotPrimaryPort: the exit for such a packet that came in by the primary port.
        pub default_multicast_other_port: u8,
        life_state: u8,
        /// With a random forwarding table, the LID ranges that each external port can have.
        pub lids_per_port: Be16,
        /// The entries in each external port's P_Key table, or 0 if none is enforced.
        pub partition_enforcement_capacity: Be16,
        /// Bits 7 and 6: P_Key checks in and out. 5 and 4: raw-packet filters in and out. 3: enhanced port 0.
        pub capabilities: u8,
        /// Send as zero.
        pub reserved: u8,
        /// MulticastFDBTop: the highest multicast LID that the switch forwards, or 0 if unused.
        pub multicast_top: Be16,
    }

    /// A block of a port's GUIDs. The modifier is the block number.
    pub struct GuidInfo: 64 {
        /// Zero where none is assigned. The first of block 0 is the port's fixed GUID.
        pub guids: [Be64; 8],
    }

    /// A port's addresses, state and capacities. The modifier is the port number.
    pub struct PortInfo: 64 {
        /// The key that SMPs must carry. 0 turns the check off.
        pub m_key: Be64,
        /// The subnet prefix: the high 64 bits of the port's GIDs.
        pub gid_prefix: Be64,
        /// The base LID, 1 to 0xBFFF, or 0 before a subnet manager has set one.
        pub lid: Be16,
        /// MasterSMLID: where traps and SA requests go.
        pub sm_lid: Be16,
        /// The bits of [`capability`]. A Set does not change them.
        pub capability_mask: Be32,
        /// DiagCode: 0 if the node is in working order.
        pub diagnostic_code: Be16,
        /// How long protection lasts after a wrong M_Key, unless a right one follows. 0 is for ever.
        pub m_key_lease_seconds: Be16,
        /// The port that the request came in by.
        pub local_port: u8,
        /// Some bits of `width_supported`. In a Set, 0 leaves it and 255 enables all.
        pub width_enabled: u8,
        /// A mask of 1 (1x), 2 (4x), 4 (8x) and 8 (12x).
        pub width_supported: u8,
        /// One bit of `width_supported`, not a count of lanes.
        pub width_active: u8,
        speed_state: u8,
        physical_states: u8,
        protect_lmc: u8,
        speeds: u8,
        mtu_sm_level: u8,
        lanes_init_type: u8,
        /// VLHighLimit: high-priority data between low-priority turns, in units of 4 KiB. 255 is no limit.
        pub high_priority_limit: u8,
        /// VLArbitrationHighCap: the entries in the high-priority table, up to 64.
        pub high_arbitration_capacity: u8,
        /// VLArbitrationLowCap: the entries in the low-priority table, up to 64.
        pub low_arbitration_capacity: u8,
        init_reply_mtu: u8,
        /// VLStallCount in the top three bits, HOQLife in the low five.
        pub stall_count_queue_life: u8,
        lanes_enforcement: u8,
        /// SMPs that had a wrong M_Key. Stops at 0xFFFF, and a Set overwrites it.
        pub m_key_violations: Be16,
        /// Packets refused for their P_Key. Stops at 0xFFFF, and a Set overwrites it.
        pub pkey_violations: Be16,
        /// Packets refused for their Q_Key. Stops at 0xFFFF, and a Set overwrites it.
        pub qkey_violations: Be16,
        /// GUIDCap: the entries in the port's [`GuidInfo`] table.
        pub guid_capacity: u8,
        reregister_timeout: u8,
        response: u8,
        /// LocalPhyErrors in the high four bits, OverrunErrors in the low four.
        pub error_thresholds: u8,
        /// The most flow-control credits that the port can offer, in blocks of 64 bytes.
        pub max_credit_hint: Be16,
        /// LinkRoundTripLatency, in the low 24 bits.
        pub round_trip_latency: Be32,
        /// Capabilities of later releases. Valid if bit 15 of `capability_mask` is set.
        pub capability_mask2: Be16,
        /// LinkSpeedExtActive and LinkSpeedExtSupported in four bits each, then LinkSpeedExtEnabled.
        pub extended_speeds: [u8; 2],
    }

    /// A block of a port's partition keys. The modifier's low half is the block number.
    pub struct PkeyTable: 64 {
        /// The top bit marks full membership. An entry whose low 15 bits are zero is empty.
        pub pkeys: [Be16; 32],
    }

    /// The exit port for each of 64 LIDs. The modifier is the block number.
    pub struct LinearForwardingTable: 64 {
        /// Entry N is for LID 64 × block + N. Port 0 is the switch itself, and 255 discards.
        pub ports: [u8; 64],
    }

    /// For each of 32 multicast LIDs, a mask of 16 exit ports.
    /// The modifier holds the block number in its low nine bits and says which 16 ports in its top four.
    pub struct MulticastForwardingTable: 64 {
        /// Entry N is for LID 0xC000 + 32 × block + N. Bit 0 is the lowest of the 16 ports.
        pub port_masks: [Be16; 32],
    }

    /// What one subnet manager tells another about itself.
    pub struct SmInfo: 21 {
        /// The GUID of the port that the manager runs behind.
        pub guid: Be64,
        /// The key by which subnet managers recognise each other.
        pub sm_key: Be64,
        /// ActCount: a heartbeat, which rises while the manager works.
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
