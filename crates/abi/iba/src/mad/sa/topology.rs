//! The records of a subnet's links and of the tables in its nodes.

use super::Record;
use crate::mad::attributes;
use crate::mad::smp::{
    GuidInfo, LinearForwardingTable, MulticastForwardingTable, PkeyTable, SmInfo, SwitchInfo,
};
use crate::wire::{Be16, bit_fields, layouts};

layouts! {
    /// One direction of a link. The LID of a switch's port is the switch's.
    pub struct LinkRecord: 6 {
        /// The base LID at the near end.
        pub from_lid: Be16,
        /// The port's number at the near end.
        pub from_port: u8,
        /// The port's number at the far end.
        pub to_port: u8,
        /// The base LID at the far end.
        pub to_lid: Be16,
    }

    /// One switch.
    pub struct SwitchInfoRecord: 24 {
        /// The LID of the switch's port 0.
        pub lid: Be16,
        /// Send as zero.
        pub reserved: Be16,
        /// As an SMP reads it.
        pub info: SwitchInfo,
    }

    /// A block of a switch's linear forwarding table.
    pub struct LinearForwardingTableRecord: 72 {
        /// The LID of the switch's port 0.
        pub lid: Be16,
        /// Which 64 LIDs.
        pub block: Be16,
        /// Send as zero.
        pub reserved: [u8; 4],
        /// As an SMP reads it.
        pub table: LinearForwardingTable,
    }

    /// A block of a switch's multicast forwarding table.
    pub struct MulticastForwardingTableRecord: 72 {
        /// The LID of the switch's port 0.
        pub lid: Be16,
        position_block: Be16,
        /// Send as zero.
        pub reserved: [u8; 4],
        /// As an SMP reads it.
        pub table: MulticastForwardingTable,
    }

    /// One subnet manager.
    pub struct SmInfoRecord: 25 {
        /// The base LID of the manager's port.
        pub lid: Be16,
        /// Send as zero.
        pub reserved: Be16,
        /// The SA may hide its SM_Key, which then reads as 0.
        pub info: SmInfo,
    }

    /// A block of an end port's GUIDs.
    pub struct GuidInfoRecord: 72 {
        /// The port's base LID.
        pub lid: Be16,
        /// Which eight GUIDs.
        pub block: u8,
        /// Send as zero.
        pub reserved: [u8; 5],
        /// Each GUID is a component.
        pub info: GuidInfo,
    }

    /// P_KeyTableRecord: a block of a port's partition keys. Only a trusted request may ask for it.
    pub struct PkeyTableRecord: 72 {
        /// The base LID of the end port, or of the switch's port 0.
        pub lid: Be16,
        /// Which 32 keys.
        pub block: Be16,
        /// The port's number on its node.
        pub port: u8,
        /// Send as zero.
        pub reserved: [u8; 3],
        /// As an SMP reads it.
        pub table: PkeyTable,
    }
}

attributes! {
    SwitchInfoRecord = 0x0014,
    LinearForwardingTableRecord = 0x0015,
    MulticastForwardingTableRecord = 0x0017,
    SmInfoRecord = 0x0018,
    LinkRecord = 0x0020,
    GuidInfoRecord = 0x0030,
    PkeyTableRecord = 0x0033,
}

impl Record for LinkRecord {
    const COMPONENTS: &'static [u16] = &[16, 8, 8, 16];
}

impl Record for SwitchInfoRecord {
    const COMPONENTS: &'static [u16] =
        &[16, 16, 16, 16, 16, 16, 8, 8, 8, 5, 1, 2, 16, 16, 1, 1, 1, 1, 1, 11, 16];
}

impl Record for LinearForwardingTableRecord {
    const COMPONENTS: &'static [u16] = &[16, 16, 32, 512];
}

impl Record for MulticastForwardingTableRecord {
    const COMPONENTS: &'static [u16] = &[16, 4, 3, 9, 32, 512];
}

impl Record for SmInfoRecord {
    const COMPONENTS: &'static [u16] = &[16, 16, 64, 64, 32, 4, 4];
}

impl Record for GuidInfoRecord {
    const COMPONENTS: &'static [u16] = &[16, 8, 8, 32, 64, 64, 64, 64, 64, 64, 64, 64];
}

impl Record for PkeyTableRecord {
    const COMPONENTS: &'static [u16] = &[16, 16, 8, 24, 512];
}

impl LinkRecord {
    components! { FROM_LID = 0, FROM_PORT = 1, TO_PORT = 2, TO_LID = 3 }
}

impl SwitchInfoRecord {
    components! { LID = 0 }
}

impl LinearForwardingTableRecord {
    components! { LID = 0, BLOCK = 1 }
}

impl MulticastForwardingTableRecord {
    components! { LID = 0, POSITION = 1, BLOCK = 3 }

    bit_fields! {
        /// Which 16 ports.
        position, set_position: u8 = position_block[15:12];
        /// Which 32 multicast LIDs.
        block, set_block: u16 = position_block[8:0];
    }
}

impl SmInfoRecord {
    components! { LID = 0, GUID = 2, PRIORITY = 5, STATE = 6 }
}

impl GuidInfoRecord {
    components! { LID = 0, BLOCK = 1 }
}

impl PkeyTableRecord {
    components! { LID = 0, BLOCK = 1, PORT = 2 }
}
