//! The words at the start of a ring's memory. Each constant is a word's index. Those of different writers are two
//! cache lines apart, since processors fetch lines in pairs.

use iba::verbs::QpState;

/// The driver's [`Flags`].
pub const FLAGS: usize = 0;
/// The driver's counts of a QP's sends, in the low half, and receives, in the high half, up to its last reset.
pub const DISCARDED: usize = 1;
/// The process's count of the sends that it has posted.
pub const SENDS_POSTED: usize = 16;
/// The process's count of the completions that it has polled.
pub const COMPLETIONS_POLLED: usize = 16;
/// The process's count of the receives that it has posted.
pub const RECEIVES_POSTED: usize = 32;
/// The size of the header.
pub const WORDS: usize = 48;

/// What the driver tells the process about a queue. The high half is a QP's state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flags(pub u64);

impl Flags {
    /// The driver has let go of the memory, because the queue is destroyed or has another ring.
    pub const CLOSED: u64 = 1 << 0;
    /// The CQ has overflowed, so no entry will follow those that it has.
    pub const OVERFLOWED: u64 = 1 << 1;
    /// A posted send needs the doorbell. Otherwise the driver has earlier sends to make, and will come back.
    pub const SEND_DOORBELL: u64 = 1 << 2;
    /// A posted receive needs the doorbell: to be flushed, or because a sender has been waiting for it.
    pub const RECEIVE_DOORBELL: u64 = 1 << 3;

    /// The flags of a QP.
    #[inline]
    pub fn of_qp(state: QpState, needs_send_doorbell: bool, is_receive_awaited: bool) -> Self {
        let send = if needs_send_doorbell { Self::SEND_DOORBELL } else { 0 };
        let receive =
            if state == QpState::Error || is_receive_awaited { Self::RECEIVE_DOORBELL } else { 0 };
        Self(u64::from(state.to_raw()) << 32 | send | receive)
    }

    /// Whether `flag` is set.
    #[inline]
    pub const fn has(self, flag: u64) -> bool {
        self.0 & flag != 0
    }

    /// A QP's state, unless its ring is closed.
    #[inline]
    pub const fn state(self) -> Option<QpState> {
        QpState::from_raw((self.0 >> 32) as u32)
    }
}
