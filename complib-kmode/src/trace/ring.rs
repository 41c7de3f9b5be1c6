//! A ring with many writers and any number of readers, none of which ever waits.
//!
//! Writers overwrite the oldest record, so that a crash dump has the newest. A reader copies a
//! record and then checks that it was not overwritten meanwhile.

use crate::mem::table;
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::sync::atomic::{AtomicU64, fence};

/// The stamp of a slot that is being written.
const WRITING: u64 = u64::MAX;

#[repr(C)]
pub(crate) struct Slot<const WORDS: usize> {
    /// How many records have been written here.
    stamp: AtomicU64,
    words: [AtomicU64; WORDS],
}

#[repr(C, align(128))]
pub(crate) struct Ring<const SLOTS: usize, const WORDS: usize> {
    slots: [Slot<WORDS>; SLOTS],
    /// The position of the next record.
    head: AtomicU64,
    /// Records dropped because their slot's previous writer, a lap behind, had not finished.
    refused: AtomicU64,
}

/// A record that is being written.
#[must_use = "the ring takes nothing beyond a record that is never committed"]
pub(crate) struct Reservation<'a, const WORDS: usize> {
    slot: &'a Slot<WORDS>,
    lap: u64,
}

impl<const WORDS: usize> Reservation<'_, WORDS> {
    #[inline]
    pub(crate) fn set(&self, word: usize, value: u64) {
        table::entry(&self.slot.words, word).store(value, Relaxed);
    }

    #[inline]
    pub(crate) fn commit(self) {
        self.slot.stamp.store(self.lap + 1, Release);
    }
}

/// Why a record could not be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Missing {
    Unfinished,
    Overwritten,
}

impl<const SLOTS: usize, const WORDS: usize> Ring<SLOTS, WORDS> {
    pub(crate) const fn new() -> Self {
        Self {
            slots: [const {
                Slot { stamp: AtomicU64::new(0), words: [const { AtomicU64::new(0) }; WORDS] }
            }; SLOTS],
            head: AtomicU64::new(0),
            refused: AtomicU64::new(0),
        }
    }

    #[inline]
    fn slot(&self, position: u64) -> &Slot<WORDS> {
        table::entry(&self.slots, position as usize)
    }

    /// The positions that may still be readable.
    pub(crate) fn positions(&self) -> core::ops::Range<u64> {
        let head = self.head.load(Acquire);
        head.saturating_sub(SLOTS as u64)..head
    }

    pub(crate) fn refused(&self) -> u64 {
        self.refused.load(Relaxed)
    }

    /// Begins a record. Word 0 is a reading of `clock`, which therefore ascends with the position.
    #[inline]
    pub(crate) fn reserve(&self, clock: impl Fn() -> u64) -> Option<Reservation<'_, WORDS>> {
        loop {
            let (position, time) = (self.head.load(Acquire), clock());
            let (slot, lap) = (self.slot(position), position / SLOTS as u64);
            // Moving the head wins the slot, but only once its last record is complete.
            if slot.stamp.load(Acquire) != lap {
                if self.head.load(Acquire) == position {
                    self.refused.fetch_add(1, Relaxed);
                    return None;
                }
            } else if self.head.compare_exchange(position, position + 1, AcqRel, Relaxed).is_ok() {
                slot.stamp.store(WRITING, Release);
                fence(Release);
                table::entry(&slot.words, 0).store(time, Relaxed);
                return Some(Reservation { slot, lap });
            }
        }
    }

    /// Copies the record at `position`, which is before the head. Words that its writer did not
    /// store are left over from earlier records.
    pub(crate) fn read(&self, position: u64) -> Result<[u64; WORDS], Missing> {
        let (slot, stamp) = (self.slot(position), position / SLOTS as u64 + 1);
        if slot.stamp.load(Acquire) == stamp {
            let words =
                core::array::from_fn(|index| table::entry(&slot.words, index).load(Relaxed));
            fence(Acquire);
            if slot.stamp.load(Acquire) == stamp {
                return Ok(words);
            }
        }
        Err(if position < self.positions().start {
            Missing::Overwritten
        } else {
            Missing::Unfinished
        })
    }
}
