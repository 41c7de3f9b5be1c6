//! Where a ring's entries lie.

use core::ops::Range;

use iba::verbs::QpCreate;

use crate::work::SEGMENT_WORDS;
use crate::{ALIGNMENT, Completion, ReceiveHead, SendEntry, WORD, header};

/// The place, the number and the size of a ring's entries, in words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    start: u32,
    /// A power of two, so that the counts can wrap.
    capacity: u32,
    stride: u32,
}

impl Geometry {
    fn new(start: usize, depth: u32, stride: usize) -> Self {
        let capacity = depth.checked_next_power_of_two().unwrap_or(1 << 31);
        Self { start: start as u32, capacity, stride: stride as u32 }
    }

    /// The smallest ring for a CQ of `size` entries.
    pub fn of_cq(size: u32) -> Self {
        Self::new(header::WORDS, size, Completion::STAMP + 1)
    }

    /// The smallest ring for an SRQ of `depth` receives.
    pub fn of_srq(depth: u32, max_segments: u32) -> Self {
        Self::new(header::WORDS, depth, ReceiveHead::WORDS + SEGMENT_WORDS * max_segments as usize)
    }

    /// The send ring and the receive ring of a QP, given its actual sizes. With an SRQ the second is not used.
    pub fn of_qp(create: &QpCreate) -> (Self, Self) {
        let inline = (create.sq_max_inline as usize).div_ceil(WORD);
        let payload = inline.max(SEGMENT_WORDS * create.sq_sge as usize);
        let stride = (SendEntry::WORDS + payload).next_multiple_of(ALIGNMENT / WORD);
        let sends = Self::new(header::WORDS, create.sq_depth, stride);
        (sends, Self { start: sends.end() as u32, ..Self::of_srq(create.rq_depth, create.rq_sge) })
    }

    /// The largest ring of such entries in `words`. `None` if that would be smaller than this one.
    pub fn grown_to(self, words: usize) -> Option<Self> {
        let entries = words.checked_sub(self.start as usize)?.checked_div(self.stride as usize)?;
        let capacity = 1 << entries.checked_ilog2()?.min(31);
        (capacity >= self.capacity).then_some(Self { capacity, ..self })
    }

    /// How many entries it has room for.
    #[inline]
    pub const fn capacity(self) -> u32 {
        self.capacity
    }

    /// The word after its last entry.
    pub const fn end(self) -> usize {
        self.start as usize + self.capacity as usize * self.stride as usize
    }

    /// The words of the entry that follows `count` others.
    #[inline]
    pub const fn entry(self, count: u32) -> Range<usize> {
        let start =
            self.start as usize + (count & (self.capacity - 1)) as usize * self.stride as usize;
        start..start + self.stride as usize
    }
}
