//! The driver's side of a ring in a process's memory. The process may write any word of it at any time.

use core::ops::Range;

use complib_kmode::OrBug;
use complib_kmode::mem::{Arc, SharedBytesMut};
use ring_abi::{ALIGNMENT, Flags, Geometry, WORD, header};
use verbs::{Cause, Memory, Result, Status, refuse};

/// Locked memory that holds a header and rings.
#[derive(Clone)]
pub struct RingMemory(Arc<dyn Memory>);

/// Some words of a [`RingMemory`]. One that is out of their range is a bug, and reads as 0.
#[derive(Clone, Copy)]
pub struct Words<'a>(SharedBytesMut<'a>);

impl RingMemory {
    /// Gives the largest ring like `smallest` that `memory` has room for.
    pub fn new(memory: Arc<dyn Memory>, smallest: Geometry) -> Result<(Self, Geometry)> {
        let bytes = memory.writable().ok_or(Status::InvalidPermission)?;
        let is_aligned = bytes.address().is_multiple_of(ALIGNMENT as u64);
        let Some(geometry) = smallest.grown_to(bytes.len() / WORD).filter(|_| is_aligned) else {
            return Err(too_small(bytes.len() / WORD, smallest));
        };
        Ok((Self(memory), geometry))
    }

    #[inline]
    pub fn words(&self) -> Words<'_> {
        Words(self.0.writable().or_bug("a ring is read-only").unwrap_or_default())
    }

    /// The driver's last write. After it the process may free the memory.
    pub fn close(self) {
        self.words().store(header::FLAGS, Flags::CLOSED);
    }
}

/// Refuses a ring of so many words.
pub fn too_small(words: usize, needed: Geometry) -> Status {
    let [bytes, needed] = [words, needed.end()].map(|words| (words * WORD) as u64);
    refuse(Status::InvalidParameter, Cause::RingSize { bytes, needed })
}

impl<'a> Words<'a> {
    #[inline]
    pub fn part(self, range: Range<usize>) -> Self {
        let part = self.0.slice(range.start * WORD, range.len() * WORD);
        Self(part.or_bug("an entry is beyond its ring").unwrap_or_default())
    }

    #[inline]
    pub fn load(self, index: usize) -> u64 {
        self.0
            .atomic_u64(index * WORD)
            .or_bug("a word is beyond its ring")
            .map_or(0, |word| word.load())
    }

    #[inline]
    pub fn store(self, index: usize, value: u64) {
        if let Some(word) = self.0.atomic_u64(index * WORD).or_bug("a word is beyond its ring") {
            word.store(value);
        }
    }

    /// A copy of the `N` words from `first` on.
    #[inline]
    pub fn copy<const N: usize>(self, first: usize) -> [u64; N] {
        let words = self.part(first..first + N);
        core::array::from_fn(|index| words.load(index))
    }

    /// Fills `bytes` from word `first` on. `None` if the words are too few.
    #[inline]
    pub fn copy_bytes(self, first: usize, bytes: &mut [u8]) -> Option<()> {
        self.0.slice(first * WORD, bytes.len())?.read(bytes)
    }
}

/// A ring of work requests, which the process fills and the driver empties.
pub struct WorkRing {
    pub memory: RingMemory,
    pub geometry: Geometry,
    /// The header's word that holds the process's count.
    count_word: u8,
    taken: u32,
    /// The process's count when it was last read and checked.
    posted: u32,
}

impl WorkRing {
    /// A ring whose first `taken` entries are gone.
    pub fn new(memory: RingMemory, geometry: Geometry, count_word: usize, taken: u32) -> Self {
        Self { memory, geometry, count_word: count_word as u8, taken, posted: taken }
    }

    pub fn taken(&self) -> u32 {
        self.taken
    }

    /// How many entries were waiting at the last [`Self::refresh`].
    #[inline]
    pub fn waiting(&self) -> u32 {
        self.posted.wrapping_sub(self.taken)
    }

    #[inline]
    fn claimed(&self) -> u32 {
        self.memory.words().load(self.count_word.into()) as u32
    }

    /// How many entries the process says are waiting, as far as that is possible.
    pub fn claimed_waiting(&self) -> u32 {
        self.claimed().wrapping_sub(self.taken).min(self.geometry.capacity())
    }

    /// Reads the process's count, and gives [`Self::waiting`].
    #[inline]
    pub fn refresh(&mut self) -> Result<u32, Cause> {
        let (entries, depth) = (self.claimed().wrapping_sub(self.taken), self.geometry.capacity());
        if entries > depth {
            self.posted = self.taken;
            return Err(Cause::RingIndex { entries, depth });
        }
        self.posted = self.taken.wrapping_add(entries);
        Ok(entries)
    }

    /// Removes the oldest entry, if there is one, and has `read` copy and check it.
    #[inline]
    pub fn take(&mut self, read: impl FnOnce(Words<'_>) -> Option<()>) -> Result<bool, Cause> {
        if self.waiting() == 0 && self.refresh()? == 0 {
            return Ok(false);
        }
        let index = self.taken;
        self.taken = index.wrapping_add(1);
        read(self.memory.words().part(self.geometry.entry(index)))
            .ok_or(Cause::RingEntry { index })?;
        Ok(true)
    }

    /// The entries that were waiting at the last [`Self::refresh`], which stay in the ring.
    pub fn peek(&self) -> impl Iterator<Item = Words<'_>> {
        let entry = |ahead| self.geometry.entry(self.taken.wrapping_add(ahead));
        (0..self.waiting()).map(move |ahead| self.memory.words().part(entry(ahead)))
    }

    /// Drops every entry unread, and gives the process's count, from which the ring goes on.
    pub fn discard(&mut self) -> u32 {
        self.posted = self.claimed();
        self.taken = self.posted;
        self.taken
    }
}
