//! Performance management (section 16.1).

use super::{Header, attributes};
use crate::wire::{Be16, Be32, Be64, layouts};

/// The class version.
pub const CLASS_VERSION: u8 = 1;
/// The capability bit of an agent that has [`PortCountersExtended`].
pub const HAS_EXTENDED_COUNTERS: u16 = 1 << 9;

layouts! {
    /// A performance management datagram.
    pub struct PerfMad: 256 {
        /// Its class is [`Class::PERFORMANCE`](super::Class::PERFORMANCE).
        pub header: Header,
        /// Send as zero.
        pub reserved: [u8; 40],
        /// The attribute, at byte 64 of the datagram.
        pub data: [u8; 192],
    }

    /// A port's counters. Each stops at its largest value. Data is counted in four-byte words.
    pub struct PortCounters: 44 {
        /// Send as zero.
        pub reserved: u8,
        /// The number of the port to read or clear.
        pub port_select: u8,
        /// In a Set, the counters to clear: bit 0 for `symbol_errors` up to bit 15 for `receive_packets`.
        pub counter_select: Be16,
        /// SymbolErrorCounter: minor errors on the physical lanes.
        pub symbol_errors: Be16,
        /// LinkErrorRecoveryCounter: times that the link retrained and stayed up.
        pub link_error_recoveries: u8,
        /// LinkDownedCounter: times that the link went down.
        pub link_downed: u8,
        /// PortRcvErrors: packets that arrived damaged or malformed.
        pub receive_errors: Be16,
        /// PortRcvRemotePhysicalErrors: packets that an earlier hop had marked as bad.
        pub receive_remote_physical_errors: Be16,
        /// PortRcvSwitchRelayErrors: packets that a switch took in and could not forward.
        pub receive_switch_relay_errors: Be16,
        /// PortXmitDiscards: outbound packets dropped, as when the port is down or congested.
        pub transmit_discards: Be16,
        /// PortXmitConstraintErrors: outbound packets that a partition or raw-packet filter stopped.
        pub transmit_constraint_errors: u8,
        /// PortRcvConstraintErrors: inbound packets that a partition or raw-packet filter stopped.
        pub receive_constraint_errors: u8,
        /// In a Set, bit 0 clears `transmit_wait`.
        pub counter_select2: u8,
        /// Local link integrity errors in the high four bits, buffer overruns in the low four.
        pub integrity_and_overrun_errors: u8,
        /// Send as zero.
        pub reserved2: Be16,
        /// VL15Dropped: subnet management packets dropped for want of a buffer.
        pub vl15_dropped: Be16,
        /// PortXmitData, in four-byte words, headers included.
        pub transmit_data: Be32,
        /// PortRcvData, in four-byte words, headers included.
        pub receive_data: Be32,
        /// PortXmitPkts: packets on all virtual lanes, without link packets.
        pub transmit_packets: Be32,
        /// PortRcvPkts: packets on all virtual lanes, without link packets.
        pub receive_packets: Be32,
        /// PortXmitWait: ticks in which the port had data and could send none.
        pub transmit_wait: Be32,
    }

    /// A port's traffic counters at 64 bits.
    pub struct PortCountersExtended: 72 {
        /// Send as zero.
        pub reserved: u8,
        /// The number of the port to read or clear.
        pub port_select: u8,
        /// In a Set, the counters to clear: bit 0 for the first, and so on.
        pub counter_select: Be16,
        /// Send as zero.
        pub reserved2: Be32,
        /// PortXmitData, in four-byte words, headers included.
        pub transmit_data: Be64,
        /// PortRcvData, in four-byte words, headers included.
        pub receive_data: Be64,
        /// PortXmitPkts: unicast and multicast together.
        pub transmit_packets: Be64,
        /// PortRcvPkts: unicast and multicast together.
        pub receive_packets: Be64,
        /// PortUnicastXmitPkts: packets sent to a unicast LID.
        pub unicast_transmit_packets: Be64,
        /// PortUnicastRcvPkts: packets that arrived for a unicast LID.
        pub unicast_receive_packets: Be64,
        /// PortMulticastXmitPkts: packets sent to a multicast LID.
        pub multicast_transmit_packets: Be64,
        /// PortMulticastRcvPkts: packets that arrived for a multicast LID.
        pub multicast_receive_packets: Be64,
    }
}

attributes! {
    PortCounters = 0x0012,
    PortCountersExtended = 0x001d,
}
