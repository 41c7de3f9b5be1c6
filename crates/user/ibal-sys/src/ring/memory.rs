//! The memory of a ring.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use iba::verbs::Status;
use ibal_abi::ntstatus;
use ibal_abi::request::{MapRing, MapRingIn};
use ring_abi::{ALIGNMENT, Flags, Geometry, WORD, header};

use crate::{Error, File, Result, address_of};

/// Words that the driver reads and writes too. They are freed only if the driver has let go of them.
pub(super) struct RingMemory {
    allocation: Vec<AtomicU64>,
    /// The aligned part.
    range: Range<usize>,
    is_mapped: bool,
}

#[expect(
    clippy::indexing_slicing,
    reason = "each index comes from the ring's own geometry, with counts wrapped to it"
)]
impl RingMemory {
    /// Zeros, up to the end of `last`.
    pub fn new(last: Geometry) -> Result<Self> {
        let (mut allocation, count) = (Vec::new(), last.end() + ALIGNMENT / WORD);
        allocation.try_reserve_exact(count).map_err(|_| Error::OutOfMemory(count * WORD))?;
        allocation.resize_with(count, AtomicU64::default);
        let first = allocation.as_ptr().addr().wrapping_neg() % ALIGNMENT / WORD;
        Ok(Self { allocation, range: first..first + last.end(), is_mapped: false })
    }

    /// Gives it to the queue behind `handle`. `None` from a real adapter, or a driver that is older than rings.
    pub fn map(mut self, file: &File, handle: u64) -> Result<Option<Self>> {
        let words = self.words(0..self.range.len());
        let input =
            MapRingIn { handle, address: address_of(words), length: size_of_val(words) as u64 };
        match file.device.verb::<MapRing>(&input) {
            Ok(_) => self.is_mapped = true,
            Err(Error::Verb { status: Status::Unsupported, .. })
            | Err(Error::Request { ntstatus: ntstatus::INVALID_DEVICE_REQUEST, .. }) => {
                return Ok(None);
            }
            Err(error) => return Err(error),
        }
        Ok(Some(self))
    }

    /// As [`Self::map`], on an adapter that is known to have rings.
    pub fn map_again(self, file: &File, handle: u64) -> Result<Self> {
        self.map(file, handle)?.ok_or(Error::verb::<MapRing>(Status::Unsupported))
    }

    #[inline]
    pub fn words(&self, range: Range<usize>) -> &[AtomicU64] {
        &self.allocation[self.range.start + range.start..self.range.start + range.end]
    }

    #[inline]
    pub fn load(&self, index: usize) -> u64 {
        self.allocation[self.range.start + index].load(Acquire)
    }

    #[inline]
    pub fn store(&self, index: usize, value: u64) {
        self.allocation[self.range.start + index].store(value, Release);
    }

    #[inline]
    pub fn flags(&self) -> Flags {
        Flags(self.load(header::FLAGS))
    }

    /// Writes the count of posted entries, and gives the flags as they are after the driver can see that.
    #[inline]
    pub fn publish(&self, index: usize, posted: u32) -> Flags {
        self.store(index, posted.into());
        fence(SeqCst);
        self.flags()
    }
}

/// Writes `words` at the start of `entry`.
#[inline]
pub(super) fn fill(entry: &[AtomicU64], words: impl IntoIterator<Item = u64>) {
    entry.iter().zip(words).for_each(|(place, word)| place.store(word, Relaxed));
}

/// Copies one entry to another.
pub(super) fn copy(from: &[AtomicU64], to: &[AtomicU64]) {
    fill(to, from.iter().map(|word| word.load(Relaxed)));
}

impl Drop for RingMemory {
    fn drop(&mut self) {
        if self.is_mapped && !self.flags().has(Flags::CLOSED) {
            std::mem::forget(std::mem::take(&mut self.allocation));
        }
    }
}
