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

    /// Whether the transport is one of [`Transport`]'s, and the operation one of [`Operation`]'s that it has.
    pub const fn is_supported(self) -> bool {
        let operation = self.operation();
        match self.transport() {
            Transport::RC => operation.0 <= Operation::FETCH_ADD.0 || operation.has_ieth(),
            Transport::UC => operation.0 <= Operation::WRITE_ONLY_IMMEDIATE.0,
            Transport::UD => {
                matches!(operation, Operation::SEND_ONLY | Operation::SEND_ONLY_IMMEDIATE)
            }
            _ => false,
        }
    }
}

open_enum! {
    /// A transport service.
    pub struct Transport(u8) {
        /// Reliable connection: acknowledged and retried.
        RC = 0x00,
        /// Unreliable connection: sends and RDMA writes, never acknowledged.
        UC = 0x20,
        /// Unreliable datagram: sends of one packet, each with a DETH.
        UD = 0x60,
    }
}

open_enum! {
    /// What a packet asks for or answers.
    pub struct Operation(u8) {
        /// Begins a send of several packets, with a full MTU of payload.
        SEND_FIRST = 0x00,
        /// Continues a send, with a full MTU of payload.
        SEND_MIDDLE = 0x01,
        /// Ends a send, with 1 byte to an MTU of payload.
        SEND_LAST = 0x02,
        /// [`Self::SEND_LAST`] with an ImmDt.
        SEND_LAST_IMMEDIATE = 0x03,
        /// A whole send, of 0 bytes to an MTU.
        SEND_ONLY = 0x04,
        /// [`Self::SEND_ONLY`] with an ImmDt.
        SEND_ONLY_IMMEDIATE = 0x05,
        /// Begins an RDMA write of several packets, with a RETH and a full MTU of payload.
        WRITE_FIRST = 0x06,
        /// Continues an RDMA write, with a full MTU of payload.
        WRITE_MIDDLE = 0x07,
        /// Ends an RDMA write, with 1 byte to an MTU of payload.
        WRITE_LAST = 0x08,
        /// [`Self::WRITE_LAST`] with an ImmDt. It consumes a receive.
        WRITE_LAST_IMMEDIATE = 0x09,
        /// A whole RDMA write, with a RETH and 0 bytes to an MTU of payload.
        WRITE_ONLY = 0x0a,
        /// [`Self::WRITE_ONLY`] with an ImmDt. It consumes a receive.
        WRITE_ONLY_IMMEDIATE = 0x0b,
        /// A RETH and no payload. It takes one PSN for each packet of its response.
        READ_REQUEST = 0x0c,
        /// Begins the data of an RDMA read, with an AETH and a full MTU of payload.
        READ_RESPONSE_FIRST = 0x0d,
        /// Continues the data, with a full MTU of payload and no AETH.
        READ_RESPONSE_MIDDLE = 0x0e,
        /// Ends the data, with an AETH and 1 byte to an MTU of payload.
        READ_RESPONSE_LAST = 0x0f,
        /// All the data, with an AETH and 0 bytes to an MTU of payload.
        READ_RESPONSE_ONLY = 0x10,
        /// An AETH alone: an ACK, an RNR NAK or a NAK.
        ACKNOWLEDGE = 0x11,
        /// An AETH and the value that the atomic operation found.
        ATOMIC_ACKNOWLEDGE = 0x12,
        /// CmpSwap: replaces 8 bytes if they equal the AtomicETH's compare value.
        COMPARE_SWAP = 0x13,
        /// FetchAdd: adds the AtomicETH's value to 8 bytes, wrapping around.
        FETCH_ADD = 0x14,
        /// [`Self::SEND_LAST`] with an IETH.
        SEND_LAST_INVALIDATE = 0x16,
        /// [`Self::SEND_ONLY`] with an IETH.
        SEND_ONLY_INVALIDATE = 0x17,
    }
}

/// Where a packet stands in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    /// No packet comes before it. A message of one packet is both first and last.
    pub first: bool,
    /// No packet comes after it.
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

    /// The operation for one packet of a send with invalidate. The key travels in the last.
    pub const fn send_with_invalidate(position: Position) -> Self {
        match (position.first, position.last) {
            (_, false) => Self::send(position, false),
            (false, true) => Self::SEND_LAST_INVALIDATE,
            (true, true) => Self::SEND_ONLY_INVALIDATE,
        }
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
            Self::WRITE_LAST | Self::WRITE_LAST_IMMEDIATE | Self::SEND_LAST_INVALIDATE => {
                (false, true)
            }
            _ => (true, true),
        };
        Position { first, last }
    }

    /// Whether this is part of a send.
    pub const fn is_send(self) -> bool {
        self.0 <= Self::SEND_ONLY_IMMEDIATE.0 || self.has_ieth()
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

    /// Whether the packet may carry a payload.
    pub const fn has_payload(self) -> bool {
        self.is_send() || self.is_write() || self.is_read_response()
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

    /// Whether the packet carries an IETH: an R_Key to invalidate.
    pub const fn has_ieth(self) -> bool {
        matches!(self, Self::SEND_LAST_INVALIDATE | Self::SEND_ONLY_INVALIDATE)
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
            let invalidate = Operation::send_with_invalidate(position);
            assert_eq!((invalidate.position(), invalidate.has_ieth()), (position, position.last));
            assert_eq!(Operation::read_response(position).position(), position);
        }
    }
}
