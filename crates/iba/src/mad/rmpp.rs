//! The reliable multi-packet protocol, which carries a message longer than one datagram (section 13.6).

use super::{Class, Header};
use crate::wire::{Be32, bit_fields, layouts, open_enum};

/// The only protocol version.
pub const VERSION: u8 = 1;
/// The value of [`RmppHeader::response_time`] that gives no time.
pub const NO_RESPONSE_TIME: u8 = 0x1f;
/// The bytes of a segment that count towards the payload length: all that follow the RMPP header.
pub const SEGMENT_PAYLOAD: usize = 220;

/// The bits of [`RmppHeader::flags`].
pub mod flags {
    pub const ACTIVE: u8 = 1;
    pub const FIRST: u8 = 2;
    pub const LAST: u8 = 4;
}

open_enum! {
    /// What an RMPP datagram is.
    pub struct Kind(u8) {
        DATA = 1,
        ACK = 2,
        STOP = 3,
        ABORT = 4,
    }
}

open_enum! {
    /// Why a transfer was stopped or aborted.
    pub struct Status(u8) {
        NORMAL = 0,
        RESOURCES_EXHAUSTED = 1,
        TOTAL_TIME_TOO_LONG = 118,
        /// The Last flag and the payload length disagree.
        BAD_LENGTH = 119,
        /// The First flag and the segment number disagree.
        BAD_SEGMENT = 120,
        BAD_KIND = 121,
        WINDOW_TOO_SMALL = 122,
        SEGMENT_TOO_BIG = 123,
        BAD_STATUS = 124,
        UNSUPPORTED_VERSION = 125,
        TOO_MANY_RETRIES = 126,
        UNSPECIFIED = 127,
    }
}

layouts! {
    /// The header that follows the common one in classes that use RMPP.
    pub struct RmppHeader: 12 {
        pub version: u8,
        pub kind: Kind,
        time_flags: u8,
        pub status: Status,
        /// Counts from 1.
        pub segment: Be32,
        /// In DATA, the payload length: of the message in the first segment, of this segment in the last.
        /// In an ACK, the last segment of the new window.
        pub length_or_window: Be32,
    }

    /// A datagram of any class that uses RMPP.
    pub struct RmppMad: 256 {
        pub header: Header,
        pub rmpp: RmppHeader,
        pub data: [u8; SEGMENT_PAYLOAD],
    }
}

impl RmppHeader {
    /// An active header with normal status. `position` holds [`flags::FIRST`] and [`flags::LAST`] as they apply.
    pub fn new(kind: Kind, position: u8, segment: u32, length_or_window: u32) -> Self {
        let (segment, length_or_window) = (segment.into(), length_or_window.into());
        let mut header =
            Self { version: VERSION, kind, segment, length_or_window, ..Self::default() };
        header.set_response_time(NO_RESPONSE_TIME);
        header.set_flags(flags::ACTIVE | position);
        header
    }

    /// Whether the datagram is part of a transfer. If not, the other fields mean nothing.
    pub fn is_active(&self) -> bool {
        self.flags() & flags::ACTIVE != 0
    }

    bit_fields! {
        /// The sender answers within 4.096 microseconds times two to this power.
        response_time, set_response_time: u8 = time_flags[7:3];
        /// See [`flags`].
        flags, set_flags: u8 = time_flags[2:0];
    }
}

/// The size of the headers that every segment of `class` repeats.
pub const fn header_size(class: Class) -> usize {
    match class {
        Class::SUBNET_ADMINISTRATION => 56,
        Class::DEVICE => 64,
        _ if class.is_high_vendor() => 40,
        _ => 36,
    }
}
