//! Subscriptions to events, and the notices that report them (sections 13.4.8 and 13.4.11).

use super::Record;
use crate::Gid;
use crate::mad::{attributes, smp};
use crate::wire::{Be16, Be32, bit_fields, layouts};

/// The numbers of the traps that a subnet manager raises itself. Each notice names a GID.
pub mod trap {
    /// A port has become reachable.
    pub const GID_IN_SERVICE: u16 = 64;
    /// A port cannot be reached any more.
    pub const GID_OUT_OF_SERVICE: u16 = 65;
    /// A multicast group has got its first full member.
    pub const GROUP_CREATED: u16 = 66;
    /// A multicast group has lost its last full member.
    pub const GROUP_DELETED: u16 = 67;
}

layouts! {
    /// A Set of this begins or ends a subscription. Of the filters, one that is all ones accepts anything.
    pub struct InformInfo: 36 {
        /// The issuer whose notices are wanted. If it is zero, the range of LIDs counts instead.
        pub gid: Gid,
        /// The lowest LID of an issuer whose notices are wanted.
        pub first_lid: Be16,
        /// The highest, or 0 for `first_lid` alone.
        pub last_lid: Be16,
        /// Send as zero.
        pub reserved: Be16,
        /// 1 for the traps of the specification, and 0 for a vendor's.
        pub is_generic: u8,
        /// 1 to begin, and 0 to end.
        pub subscribe: u8,
        /// Type: the severity of the notices that are wanted.
        pub severity: Be16,
        /// Which trap is wanted. For a vendor's traps, the device ID.
        pub trap_number: Be16,
        qp_response_time: Be32,
        producer_type: Be32,
    }

    /// One subscription.
    pub struct InformInfoRecord: 60 {
        /// The port that has subscribed.
        pub subscriber_gid: Gid,
        /// Enum: may tell the subscriptions of one port apart.
        pub index: Be16,
        /// Send as zero.
        pub reserved: [u8; 6],
        /// Its QP reads as 0 unless the request is trusted.
        pub info: InformInfo,
    }

    /// What a Report carries.
    pub struct Notice: 80 {
        /// The event.
        pub trap: smp::Notice,
        /// The GID of the port that raised it.
        pub issuer_gid: Gid,
    }

    /// The details of each of the notices in [`trap`].
    pub struct GidDetails: 22 {
        /// Send as zero.
        pub reserved: [u8; 6],
        /// The port or the group.
        pub gid: Gid,
    }
}

attributes! {
    Notice = 0x0002,
    InformInfo = 0x0003,
    InformInfoRecord = 0x00f3,
}

impl Record for InformInfoRecord {
    const COMPONENTS: &'static [u16] =
        &[128, 16, 48, 128, 16, 16, 16, 8, 8, 16, 16, 24, 3, 5, 8, 24];
}

impl InformInfoRecord {
    components! { SUBSCRIBER_GID = 0, TRAP_NUMBER = 10 }
}

impl InformInfo {
    /// The value of [`Self::producer`] that accepts any.
    pub const ANY_PRODUCER: u32 = 0xff_ffff;

    /// A subscription to the generic trap `number`, whoever raises it.
    pub fn for_trap(number: u16) -> Self {
        Self {
            first_lid: Be16::MAX_VALUE,
            is_generic: 1,
            subscribe: 1,
            severity: Be16::MAX_VALUE,
            trap_number: number.into(),
            producer_type: Self::ANY_PRODUCER.into(),
            ..Self::default()
        }
    }

    bit_fields! {
        /// To end a subscription, the QP that began it. Reports go to that QP.
        qp, set_qp: u32 = qp_response_time[31:8];
        /// The subscriber answers within 4.096 microseconds times two to this power.
        response_time, set_response_time: u8 = qp_response_time[4:0];
        /// The kind of issuer whose notices are wanted. For a vendor's traps, the vendor ID.
        producer, set_producer: u32 = producer_type[23:0];
    }
}
