//! Memory that a program shares with an adapter.

mod owned;
#[allow(unsafe_code)]
mod raw;

use std::ops::{Bound, Range, RangeBounds};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

pub use self::owned::OwnedBuffer;
use self::raw::Raw;
use crate::object::Dependency;
use crate::{Error, Result};

const WORD: usize = size_of::<AtomicU64>();
const CACHE_LINE: usize = 64;

/// Bytes that can be registered. A clone is another name for the same bytes.
///
/// An adapter or a peer may write registered memory at any time, so safe code copies in and out. A copy that races
/// with a transfer gets a mix of old and new bytes; one made after the transfer's completion was polled gets the new
/// ones. To avoid the copies, lend your own memory with [`OwnedBuffer`], or work in place with [`Self::slice`].
///
/// As with a slice, a range that lies outside the buffer panics.
#[derive(Clone)]
pub struct Buffer(Raw);

/// A buffer's aligned words, and the bytes before and after them.
struct Parts<'a> {
    head: &'a [AtomicU8],
    words: &'a [AtomicU64],
    tail: &'a [AtomicU8],
}

impl Buffer {
    /// `length` zero bytes, aligned to 64.
    pub fn new(length: usize) -> Result<Self> {
        let (mut bytes, room) = (Vec::new(), length.saturating_add(CACHE_LINE));
        bytes.try_reserve_exact(room).map_err(|_| Error::OutOfMemory(length))?;
        bytes.resize(room, 0);
        let first = bytes.as_ptr().addr().wrapping_neg() % CACHE_LINE;
        Ok(Self(Raw::new(bytes, |bytes| &mut bytes[first..][..length])))
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.as_ptr().len()
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The address of the first byte.
    pub fn address(&self) -> u64 {
        ibal_sys::address_of(self.as_ptr())
    }

    /// Copies `bytes` in, from `offset` on.
    #[track_caller]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let (parts, skip, in_words) = self.locate(offset, bytes.len());
        let (head, rest) = bytes.split_at(parts.head.len());
        let (middle, tail) = rest.split_at(in_words);
        for (place, byte) in parts.head.iter().zip(head).chain(parts.tail.iter().zip(tail)) {
            place.store(*byte, Relaxed);
        }
        write_words(parts.words, skip, middle);
    }

    /// Fills `bytes` with a copy of what lies from `offset` on.
    #[track_caller]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        let (parts, skip, in_words) = self.locate(offset, bytes.len());
        let (head, rest) = bytes.split_at_mut(parts.head.len());
        let (middle, tail) = rest.split_at_mut(in_words);
        for (place, byte) in parts.head.iter().zip(head).chain(parts.tail.iter().zip(tail)) {
            *byte = place.load(Relaxed);
        }
        read_words(parts.words, skip, middle);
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
            Bound::Unbounded => self.len(),
        };
        assert!(
            start <= end && end <= self.len(),
            "{start}..{end} lies outside a buffer of {} bytes",
            self.len()
        );
        start..end
    }

    pub(crate) fn as_ptr(&self) -> *const [u8] {
        self.0.memory()
    }

    /// Keeps the memory allocated.
    pub(crate) fn dependency(&self) -> Dependency {
        self.0.owner().clone()
    }

    /// The parts that a range touches, how far into its first word it starts, and how many of its bytes lie in words.
    #[track_caller]
    fn locate(&self, offset: usize, length: usize) -> (Parts<'_>, usize, usize) {
        let range = self.checked(offset..offset.saturating_add(length));
        let within = |start: usize, length: usize| {
            range.start.saturating_sub(start).min(length)
                ..range.end.saturating_sub(start).min(length)
        };
        let Parts { head, words, tail } = self.0.parts();
        let middle = within(head.len(), size_of_val(words));
        let parts = Parts {
            head: &head[within(0, head.len())],
            words: &words[middle.start / WORD..],
            tail: &tail[within(head.len() + size_of_val(words), tail.len())],
        };
        (parts, middle.start % WORD, middle.len())
    }
}

fn write_words(words: &[AtomicU64], skip: usize, bytes: &[u8]) {
    let (head, rest) = bytes.split_at(head_length(skip, bytes.len()));
    let (whole, tail) = rest.as_chunks();
    let body = &words[usize::from(!head.is_empty())..];
    merge(words, skip, head);
    for (word, bytes) in body.iter().zip(whole) {
        word.store(u64::from_ne_bytes(*bytes), Relaxed);
    }
    merge(&body[whole.len()..], 0, tail);
}

fn read_words(words: &[AtomicU64], skip: usize, bytes: &mut [u8]) {
    let (head, rest) = bytes.split_at_mut(head_length(skip, bytes.len()));
    let (whole, tail) = rest.as_chunks_mut();
    let body = &words[usize::from(!head.is_empty())..];
    extract(words, skip, head);
    for (word, bytes) in body.iter().zip(&mut *whole) {
        *bytes = word.load(Relaxed).to_ne_bytes();
    }
    extract(&body[whole.len()..], 0, tail);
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
    fn every_range_is_copied_as_a_slice_would_be_at_every_alignment() {
        let mut stamps = (1..=251).cycle();
        for (first, length) in
            (0..WORD).flat_map(|first| [0, 3, 8, 27].map(|length| (first, length)))
        {
            let mut model = [0; 40];
            let buffer = Buffer(Raw::new(model, |bytes| &mut bytes[first..][..length]));
            for (start, end) in
                (0..=length).flat_map(|end| (0..=end).map(move |start| (start, end)))
            {
                let bytes = &mut model[first..][start..end];
                bytes.fill_with(|| stamps.next().unwrap());
                buffer.write(start, bytes);
                assert_eq!(buffer.to_vec(start..end), bytes);
                assert_eq!(buffer.to_vec(..), model[first..][..length]);
            }
            assert_eq!(buffer.0.into_owner().ok(), Some(model));
        }
    }

    #[test]
    fn a_new_buffer_is_aligned_and_zero() {
        let buffer = Buffer::new(35).unwrap();
        assert_eq!((buffer.address() % 64, buffer.to_vec(..)), (0, vec![0; 35]));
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
