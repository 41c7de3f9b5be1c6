//! Controls that only the software adapter has.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// Faults that the switch injects. Each rate counts packets per million.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Faults {
    /// The same seed and packets, in the same order, give the same faults.
    pub seed: u64,
    /// Packets that are dropped.
    pub loss: u32,
    /// Packets that arrive twice.
    pub duplication: u32,
    /// Packets that arrive after a later one.
    pub reordering: u32,
}

impl Faults {
    /// The rate that affects every packet.
    pub const ALWAYS: u32 = 1_000_000;
}

/// What precedes each captured packet. The packet follows, from its LRH to its VCRC, with no padding.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct CaptureHeader {
    /// Nanoseconds since the capture began.
    pub time: U64,
    /// Packets just before this one that found the capture buffer full.
    pub lost: U32,
    /// Bytes in the packet.
    pub length: U16,
}
