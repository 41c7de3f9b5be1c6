//! The opcode of the base transport header.

use crate::wire::open_enum;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// A transport service and an operation.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
    Unaligned,
)]
#[repr(transparent)]
pub struct Opcode(pub u8);

impl Opcode {
    /// Joins the two parts.
    pub const fn new(transport: Transport, operation: Operation) -> Self {
        Self(transport.0 | operation.0)
    }

    /// The top three bits.
    pub const fn transport(self) -> Transport {
        Transport(self.0 & 0xe0)
    }

    /// The low five bits.
    pub const fn operation(self) -> Operation {
        Operation(self.0 & 0x1f)
    }
}

open_enum! {
    /// A transport service.
    pub struct Transport(u8) {
        RC = 0x00,
        UC = 0x20,
        UD = 0x60,
    }
}

open_enum! {
    /// What a packet asks for or answers.
    pub struct Operation(u8) {
        SEND_FIRST = 0x00,
        SEND_MIDDLE = 0x01,
        SEND_LAST = 0x02,
        SEND_LAST_IMMEDIATE = 0x03,
        SEND_ONLY = 0x04,
        SEND_ONLY_IMMEDIATE = 0x05,
        WRITE_FIRST = 0x06,
        WRITE_MIDDLE = 0x07,
        WRITE_LAST = 0x08,
        WRITE_LAST_IMMEDIATE = 0x09,
        WRITE_ONLY = 0x0a,
        WRITE_ONLY_IMMEDIATE = 0x0b,
        READ_REQUEST = 0x0c,
        READ_RESPONSE_FIRST = 0x0d,
        READ_RESPONSE_MIDDLE = 0x0e,
        READ_RESPONSE_LAST = 0x0f,
        READ_RESPONSE_ONLY = 0x10,
        ACKNOWLEDGE = 0x11,
        ATOMIC_ACKNOWLEDGE = 0x12,
        COMPARE_SWAP = 0x13,
        FETCH_ADD = 0x14,
    }
}

/// Where a packet stands in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    pub first: bool,
    pub last: bool,
}

impl Operation {
    /// The operation for one packet of a send. Immediate data travels in the last.
    pub const fn send(position: Position, immediate: bool) -> Self {
        Self(match (position.first, position.last) {
            (true, false) => Self::SEND_FIRST.0,
            (false, false) => Self::SEND_MIDDLE.0,
            (false, true) => Self::SEND_LAST.0 + immediate as u8,
            (true, true) => Self::SEND_ONLY.0 + immediate as u8,
        })
    }

    /// The operation for one packet of an RDMA write.
    pub const fn write(position: Position, immediate: bool) -> Self {
        Self(Self::WRITE_FIRST.0 + Self::send(position, immediate).0)
    }

    /// The operation for one packet of the answer to an RDMA read.
    pub const fn read_response(position: Position) -> Self {
        match (position.first, position.last) {
            (true, false) => Self::READ_RESPONSE_FIRST,
            (false, false) => Self::READ_RESPONSE_MIDDLE,
            (false, true) => Self::READ_RESPONSE_LAST,
            (true, true) => Self::READ_RESPONSE_ONLY,
        }
    }

    /// Where a packet with this operation stands in its message.
    pub const fn position(self) -> Position {
        let (first, last) = match self {
            Self::SEND_FIRST | Self::WRITE_FIRST | Self::READ_RESPONSE_FIRST => (true, false),
            Self::SEND_MIDDLE | Self::WRITE_MIDDLE | Self::READ_RESPONSE_MIDDLE => (false, false),
            Self::SEND_LAST | Self::SEND_LAST_IMMEDIATE | Self::READ_RESPONSE_LAST => (false, true),
            Self::WRITE_LAST | Self::WRITE_LAST_IMMEDIATE => (false, true),
            _ => (true, true),
        };
        Position { first, last }
    }

    /// Whether this is part of a send.
    pub const fn is_send(self) -> bool {
        self.0 <= Self::SEND_ONLY_IMMEDIATE.0
    }

    /// Whether this is part of an RDMA write.
    pub const fn is_write(self) -> bool {
        self.0 >= Self::WRITE_FIRST.0 && self.0 <= Self::WRITE_ONLY_IMMEDIATE.0
    }

    /// Whether this is part of the answer to an RDMA read.
    pub const fn is_read_response(self) -> bool {
        self.0 >= Self::READ_RESPONSE_FIRST.0 && self.0 <= Self::READ_RESPONSE_ONLY.0
    }

    /// Whether this travels from the responder to the requester.
    pub const fn is_response(self) -> bool {
        self.0 >= Self::READ_RESPONSE_FIRST.0 && self.0 <= Self::ATOMIC_ACKNOWLEDGE.0
    }

    /// Whether this is an atomic request, which carries an AtomicETH.
    pub const fn is_atomic(self) -> bool {
        matches!(self, Self::COMPARE_SWAP | Self::FETCH_ADD)
    }

    /// Whether the packet carries a RETH.
    pub const fn has_reth(self) -> bool {
        matches!(
            self,
            Self::WRITE_FIRST | Self::WRITE_ONLY | Self::WRITE_ONLY_IMMEDIATE | Self::READ_REQUEST
        )
    }

    /// Whether the packet carries an AETH.
    pub const fn has_aeth(self) -> bool {
        self.is_response() && !matches!(self, Self::READ_RESPONSE_MIDDLE)
    }

    /// Whether the packet carries immediate data.
    pub const fn has_immediate(self) -> bool {
        matches!(
            self,
            Self::SEND_LAST_IMMEDIATE
                | Self::SEND_ONLY_IMMEDIATE
                | Self::WRITE_LAST_IMMEDIATE
                | Self::WRITE_ONLY_IMMEDIATE
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_operation_gives_back_what_it_was_made_from() {
        for bits in 0..8 {
            let position = Position { first: bits & 1 != 0, last: bits & 2 != 0 };
            let immediate = bits & 4 != 0;
            let (send, write) =
                (Operation::send(position, immediate), Operation::write(position, immediate));
            assert!(send.is_send() && !send.is_write() && write.is_write() && !write.is_send());
            for operation in [send, write] {
                assert_eq!(
                    (operation.position(), operation.has_immediate()),
                    (position, immediate && position.last)
                );
            }
            assert_eq!(write.has_reth(), position.first);
            assert_eq!(Operation::read_response(position).position(), position);
        }
    }
}
