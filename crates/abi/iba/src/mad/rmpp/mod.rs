//! The reliable multi-packet protocol, which carries a message longer than one datagram (section 13.6).

mod sender;

pub use sender::{Ack, Sender};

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
    /// The datagram is part of a transfer. Without it, the RMPP header means nothing.
    pub const ACTIVE: u8 = 1;
    /// Set in segment 1 and in no other.
    pub const FIRST: u8 = 2;
    /// Set in the final segment, which may also be the first.
    pub const LAST: u8 = 4;
}

open_enum! {
    /// What an RMPP datagram is.
    pub struct Kind(u8) {
        /// One segment of the message.
        DATA = 1,
        /// Confirms every segment up to the one that it names, and gives the window.
        ACK = 2,
        /// The receiver ends the transfer for want of resources.
        STOP = 3,
        /// Either end gives up the transfer. The [`Status`] says why.
        ABORT = 4,
    }
}

open_enum! {
    /// Why a transfer was stopped or aborted.
    pub struct Status(u8) {
        /// The only status that DATA or an ACK may carry.
        NORMAL = 0,
        /// The receiver has no room for the message. The status of a STOP.
        RESOURCES_EXHAUSTED = 1,
        /// The receiver has stopped waiting for the rest of the message.
        TOTAL_TIME_TOO_LONG = 118,
        /// The Last flag and the payload length disagree.
        BAD_LENGTH = 119,
        /// The First flag and the segment number disagree.
        BAD_SEGMENT = 120,
        /// The [`Kind`] is unknown or out of place.
        BAD_KIND = 121,
        /// An ACK's window ends before the segment that it confirms.
        WINDOW_TOO_SMALL = 122,
        /// An ACK confirms a segment that has not been sent.
        SEGMENT_TOO_BIG = 123,
        /// The status does not fit the datagram's [`Kind`].
        BAD_STATUS = 124,
        /// The version is not [`VERSION`].
        UNSUPPORTED_VERSION = 125,
        /// The sender has used up its retries with no ACK.
        TOO_MANY_RETRIES = 126,
        /// Any other cause, such as a cancelled send.
        UNSPECIFIED = 127,
    }
}

layouts! {
    /// The header that follows the common one in classes that use RMPP.
    pub struct RmppHeader: 12 {
        /// [`VERSION`] in an active header.
        pub version: u8,
        /// RMPPType: decides what `segment` and `length_or_window` mean.
        pub kind: Kind,
        time_flags: u8,
        /// [`Status::NORMAL`], except in a STOP or an ABORT.
        pub status: Status,
        /// Counts from 1.
        pub segment: Be32,
        /// In DATA, the payload length: of the message in the first segment, of this segment in the last.
        /// In an ACK, the last segment of the new window.
        pub length_or_window: Be32,
    }

    /// A datagram of any class that uses RMPP.
    pub struct RmppMad: 256 {
        /// Has the same transaction ID throughout a transfer.
        pub header: Header,
        /// Counts only if [`RmppHeader::is_active`].
        pub rmpp: RmppHeader,
        /// The class's own header, which every segment repeats, then a piece of the message.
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

    /// The header of a STOP or an ABORT.
    pub fn ending(kind: Kind, status: Status) -> Self {
        Self { status, ..Self::new(kind, 0, 0, 0) }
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
