//! Bytes that a process or a device may change at any time.

#![allow(unsafe_code)]

use core::marker::PhantomData;
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicU8, AtomicU64, Ordering, compiler_fence};

use super::{AllocError, Tag, Vec};

/// A view of bytes that others may change at any time, as with DMA.
///
/// No reference to the bytes is ever made: they are only copied. A copy that races a change may
/// get any mix of old and new bytes, so validate the copy and never read twice.
#[derive(Clone, Copy, Debug)]
pub struct SharedBytes<'a> {
    start: NonNull<u8>,
    len: usize,
    _borrows: PhantomData<&'a [AtomicU8]>,
}

// SAFETY: Every value is valid for a byte, and nothing relies on the bytes staying the same.
unsafe impl Send for SharedBytes<'_> {}
// SAFETY: As for `Send`.
unsafe impl Sync for SharedBytes<'_> {}

/// # Safety
///
/// Both ranges are valid.
#[inline]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) -> usize {
    // The fences stop the compiler from repeating, merging or dropping the shared accesses.
    compiler_fence(Ordering::SeqCst);
    // SAFETY: As the caller promises.
    unsafe { ptr::copy(from, to, len) };
    compiler_fence(Ordering::SeqCst);
    len
}

impl<'a> SharedBytes<'a> {
    /// A view of `len` bytes at `start`, which may be null if `len` is 0.
    ///
    /// # Safety
    ///
    /// For `'a` the range stays resident and readable, writable too if it is written through this
    /// view, and no Rust reference covers it.
    pub unsafe fn from_raw_parts(start: *mut u8, len: usize) -> Self {
        Self {
            start: NonNull::new(start).unwrap_or(NonNull::dangling()),
            len,
            _borrows: PhantomData,
        }
    }

    /// Where the bytes are mapped, for a device driver that must be told.
    pub fn address(self) -> u64 {
        self.start.as_ptr().expose_provenance() as u64
    }

    /// The number of bytes.
    pub const fn len(self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub const fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The `len` bytes at `offset`, if all are within this view.
    #[inline]
    pub fn slice(self, offset: usize, len: usize) -> Option<Self> {
        // SAFETY: The range has been checked.
        (offset.checked_add(len)? <= self.len)
            .then(|| unsafe { Self::from_raw_parts(self.start.as_ptr().add(offset), len) })
    }

    /// Copies out as many bytes as both have, and returns that number.
    #[inline]
    pub fn read(self, to: &mut [u8]) -> usize {
        // SAFETY: The length is within both.
        unsafe { copy(self.start.as_ptr(), to.as_mut_ptr(), self.len.min(to.len())) }
    }

    /// Copies in as many bytes as both have, and returns that number.
    #[inline]
    pub fn write(self, from: &[u8]) -> usize {
        // SAFETY: The length is within both.
        unsafe { copy(from.as_ptr(), self.start.as_ptr(), self.len.min(from.len())) }
    }

    /// As [`write`](Self::write), from another view, which may overlap this one.
    #[inline]
    pub fn copy_from(self, from: SharedBytes<'_>) -> usize {
        // SAFETY: The length is within both.
        unsafe { copy(from.start.as_ptr(), self.start.as_ptr(), self.len.min(from.len)) }
    }

    /// The eight bytes at `offset`, if they are within this view and aligned.
    pub fn atomic_u64(self, offset: usize) -> Option<&'a AtomicU64> {
        let word = self.slice(offset, size_of::<AtomicU64>())?.start.cast::<AtomicU64>();
        // SAFETY: The word is in range and aligned.
        Some(word).filter(|word| word.is_aligned()).map(|word| unsafe { word.as_ref() })
    }
}

impl<'a> From<&'a mut [u8]> for SharedBytes<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        // SAFETY: The exclusive borrow passes to the view.
        unsafe { Self::from_raw_parts(bytes.as_mut_ptr(), bytes.len()) }
    }
}

/// Pool memory, aligned to eight bytes, that is used through [`SharedBytes`].
pub struct SharedBuffer {
    words: Vec<AtomicU64>,
    len: usize,
}

impl SharedBuffer {
    /// Allocates `len` zero bytes.
    #[track_caller]
    pub fn try_zeroed(tag: Tag, len: usize) -> Result<Self, AllocError> {
        let mut words = Vec::new(tag);
        words.try_resize_with(len.div_ceil(size_of::<AtomicU64>()), AtomicU64::default)?;
        Ok(Self { words, len })
    }

    /// All the bytes.
    pub fn bytes(&self) -> SharedBytes<'_> {
        // SAFETY: The words cover `len` bytes, and may be changed through a shared borrow.
        unsafe { SharedBytes::from_raw_parts(self.words.as_ptr().cast_mut().cast(), self.len) }
    }
}
