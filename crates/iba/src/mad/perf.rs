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
        pub header: Header,
        pub reserved: [u8; 40],
        pub data: [u8; 192],
    }

    /// A port's counters. Each stops at its largest value. Data is counted in four-byte words.
    pub struct PortCounters: 44 {
        pub reserved: u8,
        pub port_select: u8,
        /// In a Set, the counters to clear: bit 0 for `symbol_errors` up to bit 15 for `receive_packets`.
        pub counter_select: Be16,
        pub symbol_errors: Be16,
        pub link_error_recoveries: u8,
        pub link_downed: u8,
        pub receive_errors: Be16,
        pub receive_remote_physical_errors: Be16,
        pub receive_switch_relay_errors: Be16,
        pub transmit_discards: Be16,
        pub transmit_constraint_errors: u8,
        pub receive_constraint_errors: u8,
        pub counter_select2: u8,
        /// Local link integrity errors in the high four bits, buffer overruns in the low four.
        pub integrity_and_overrun_errors: u8,
        pub reserved2: Be16,
        pub vl15_dropped: Be16,
        pub transmit_data: Be32,
        pub receive_data: Be32,
        pub transmit_packets: Be32,
        pub receive_packets: Be32,
        pub transmit_wait: Be32,
    }

    /// A port's traffic counters at 64 bits.
    pub struct PortCountersExtended: 72 {
        pub reserved: u8,
        pub port_select: u8,
        /// In a Set, the counters to clear: bit 0 for the first, and so on.
        pub counter_select: Be16,
        pub reserved2: Be32,
        pub transmit_data: Be64,
        pub receive_data: Be64,
        pub transmit_packets: Be64,
        pub receive_packets: Be64,
        pub unicast_transmit_packets: Be64,
        pub unicast_receive_packets: Be64,
        pub multicast_transmit_packets: Be64,
        pub multicast_receive_packets: Be64,
    }
}

attributes! {
    PortCounters = 0x0012,
    PortCountersExtended = 0x001d,
}
