//! Memory that a program shares with an adapter.

use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::object::Dependency;
use crate::{Error, Result};

const WORD: usize = size_of::<AtomicU64>();
const CACHE_LINE: usize = 64;

/// Bytes that can be registered. A clone is another name for the same bytes.
///
/// An adapter or a peer may write registered memory at any time, so no `&[u8]` can point into it. Programs
/// copy in and out instead. A copy that races with a transfer gets a mix of old and new bytes; one made
/// after the transfer's completion was polled gets the new ones.
///
/// As with a slice, a range that lies outside the buffer panics.
#[derive(Clone)]
pub struct Buffer {
    words: Arc<Vec<AtomicU64>>,
    /// The first word that starts a cache line, which holds byte 0.
    first: usize,
    length: usize,
}

impl Buffer {
    /// `length` zero bytes, aligned to 64.
    pub fn new(length: usize) -> Result<Self> {
        let count = length.div_ceil(WORD) + CACHE_LINE / WORD;
        let mut words = Vec::new();
        words.try_reserve_exact(count).map_err(|_| Error::OutOfMemory(length))?;
        words.resize_with(count, AtomicU64::default);
        let first = words.as_ptr().addr().wrapping_neg() % CACHE_LINE / WORD;
        Ok(Self { words: Arc::new(words), first, length })
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// The address of the first byte.
    pub fn address(&self) -> u64 {
        ibal_sys::address_of(self.as_ptr())
    }

    /// Copies `bytes` in, from `offset` on.
    #[track_caller]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let (skip, words) = self.words_from(offset, bytes.len());
        let (head, rest) = bytes.split_at(head_length(skip, bytes.len()));
        let (whole, tail) = rest.as_chunks();
        let body = &words[usize::from(!head.is_empty())..];
        merge(words, skip, head);
        for (word, bytes) in body.iter().zip(whole) {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
        merge(&body[whole.len()..], 0, tail);
    }

    /// Fills `bytes` with a copy of what lies from `offset` on.
    #[track_caller]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        let (skip, words) = self.words_from(offset, bytes.len());
        let (head, rest) = bytes.split_at_mut(head_length(skip, bytes.len()));
        let (whole, tail) = rest.as_chunks_mut();
        let body = &words[usize::from(!head.is_empty())..];
        extract(words, skip, head);
        for (word, bytes) in body.iter().zip(&mut *whole) {
            *bytes = word.load(Relaxed).to_ne_bytes();
        }
        extract(&body[whole.len()..], 0, tail);
    }

    /// A copy of a range.
    #[track_caller]
    pub fn to_vec(&self, range: impl RangeBounds<usize>) -> Vec<u8> {
        let range = self.checked(range);
        let mut bytes = vec![0; range.len()];
        self.read(range.start, &mut bytes);
        bytes
    }

    #[track_caller]
    pub(crate) fn checked(&self, range: impl RangeBounds<usize>) -> Range<usize> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.length,
        };
        assert!(
            start <= end && end <= self.length,
            "{start}..{end} lies outside a buffer of {} bytes",
            self.length
        );
        start..end
    }

    /// The bytes, which lie in atomic words.
    pub(crate) fn as_ptr(&self) -> *const [u8] {
        std::ptr::slice_from_raw_parts(self.words[self.first..].as_ptr().cast(), self.length)
    }

    /// Keeps the memory allocated.
    pub(crate) fn dependency(&self) -> Dependency {
        self.words.clone()
    }

    /// How far into its word `offset` lies, and the words from that one on.
    #[track_caller]
    fn words_from(&self, offset: usize, length: usize) -> (usize, &[AtomicU64]) {
        self.checked(offset..offset.saturating_add(length));
        (offset % WORD, &self.words[self.first + offset / WORD..])
    }
}

/// How many of `length` bytes come before a word boundary, starting `skip` bytes into a word.
fn head_length(skip: usize, length: usize) -> usize {
    ((WORD - skip) % WORD).min(length)
}

/// Copies out part of the first word.
fn extract(words: &[AtomicU64], skip: usize, bytes: &mut [u8]) {
    if !bytes.is_empty() {
        bytes.copy_from_slice(&words[0].load(Relaxed).to_ne_bytes()[skip..][..bytes.len()]);
    }
}

/// Replaces part of the first word, leaving the rest to whoever else may be writing it.
fn merge(words: &[AtomicU64], skip: usize, bytes: &[u8]) {
    if !bytes.is_empty() {
        words[0].update(Relaxed, Relaxed, |old| {
            let mut new = old.to_ne_bytes();
            new[skip..][..bytes.len()].copy_from_slice(bytes);
            u64::from_ne_bytes(new)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_range_is_copied_as_a_slice_would_be() {
        let (buffer, mut model) = (Buffer::new(35).unwrap(), [0; 35]);
        assert_eq!(buffer.address() % 64, 0);
        let mut stamps = (1..=251).cycle();
        for (start, end) in (0..=35).flat_map(|end| (0..=end).map(move |start| (start, end))) {
            model[start..end].fill_with(|| stamps.next().unwrap());
            buffer.write(start, &model[start..end]);
            assert_eq!(buffer.to_vec(..), model);
            assert_eq!(buffer.to_vec(start..end), model[start..end]);
        }
    }

    #[test]
    #[should_panic(expected = "30..36 lies outside a buffer of 35 bytes")]
    fn a_write_past_the_end_panics() {
        Buffer::new(35).unwrap().write(30, &[0; 6]);
    }

    #[test]
    fn an_impossible_size_is_an_error() {
        assert!(matches!(Buffer::new(usize::MAX), Err(Error::OutOfMemory(usize::MAX))));
    }
}
