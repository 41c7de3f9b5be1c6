//! Controls that only the software adapter has.

use core::time::Duration;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::Guid;

/// Faults that the software switch or the RoCE port injects. Each rate counts packets per million.
///
/// `port`, `qp` and `nth` each narrow the packets that the rates and the delay apply to.
///
/// ```
/// # use iba::verbs::Faults;
/// # let qp_number = 7;
/// let lossy = Faults { loss: 5 * Faults::PERCENT, ..Faults::default() };
/// let drop_the_third = Faults { loss: Faults::ALWAYS, qp: Some(qp_number), nth: 3, ..Faults::default() };
/// ```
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
    /// How late packets arrive, up to [`Self::MAX_DELAY`]. They keep their order. New faults end their wait.
    pub delay: Duration,
    /// Only the packets that arrive at the port with this GUID.
    pub port: Option<Guid>,
    /// Only the packets that are addressed to this QP number.
    pub qp: Option<u32>,
    /// Only the nth of those packets, counting from 1 when the faults are set. 0 means all of them.
    pub nth: u64,
}

impl Faults {
    /// The rate that affects every packet.
    pub const ALWAYS: u32 = 1_000_000;
    /// The rate that affects one packet in a hundred.
    pub const PERCENT: u32 = Self::ALWAYS / 100;
    /// The longest [`delay`](Self::delay).
    pub const MAX_DELAY: Duration = Duration::from_secs(3600);
    /// The highest [`qp`](Self::qp), which is the one that multicast packets are addressed to.
    pub const MAX_QP: u32 = 0xff_ffff;
}

/// What precedes each captured packet. The packet follows, with no padding: from its LRH to its VCRC, or on a RoCE port
/// from its IP header to its ICRC.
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
