//! Bytes that a process or a device may change at any time.

#![allow(unsafe_code)]

mod access;

use core::cell::UnsafeCell;
use core::marker::PhantomData;
use core::ops::Deref;
use core::ptr::NonNull;
use core::sync::atomic::AtomicU64;

use super::{AllocError, Tag, Vec};
use crate::bug_on;

/// A read-only view of bytes that others may change at any time, as with DMA.
///
/// No reference to the bytes is ever made: they are only copied. A copy that races a change may
/// get any mix of old and new bytes, so validate the copy and never read twice.
#[derive(Clone, Copy, Debug)]
pub struct SharedBytes<'a> {
    start: NonNull<u8>,
    len: usize,
    _borrows: PhantomData<&'a UnsafeCell<[u8]>>,
}

// SAFETY: The bytes are touched only through `access`, whose operations may race each other.
unsafe impl Send for SharedBytes<'_> {}
// SAFETY: As for `Send`.
unsafe impl Sync for SharedBytes<'_> {}

/// Copies `from` if it has exactly `room` bytes. Otherwise it reports a bug.
///
/// # Safety
///
/// `to` is as [`access::copy`] needs it, for `room` bytes.
#[inline]
#[track_caller]
unsafe fn copy_all(to: *mut u8, room: usize, from: SharedBytes<'_>) -> Option<()> {
    if bug_on!(room != from.len, "the two sides of a copy differ in length") {
        return None;
    }
    // SAFETY: As the caller promises.
    unsafe { access::copy(to, from.start.as_ptr(), room) };
    Some(())
}

impl<'a> SharedBytes<'a> {
    /// A view of `len` bytes at `start`, which may be null if `len` is 0.
    ///
    /// # Safety
    ///
    /// For `'a` the range stays resident and readable, and this program's Rust code writes it only
    /// through a [`SharedBytesMut`].
    #[inline]
    pub unsafe fn from_raw_parts(start: *const u8, len: usize) -> Self {
        let start = NonNull::new(start.cast_mut()).unwrap_or(NonNull::dangling());
        Self { start, len, _borrows: PhantomData }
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
        if offset.checked_add(len)? > self.len {
            return None;
        }
        // SAFETY: The offset is within the view.
        Some(Self { start: unsafe { self.start.add(offset) }, len, ..self })
    }

    /// Copies the bytes out. If `to` has another length, it reports a bug and copies nothing.
    #[inline]
    #[must_use]
    #[track_caller]
    pub fn read(self, to: &mut [u8]) -> Option<()> {
        // SAFETY: `to` is borrowed exclusively.
        unsafe { copy_all(to.as_mut_ptr(), to.len(), self) }
    }

    /// Copies the bytes to the start of `buffer` if they fit, and returns that part of it.
    #[inline]
    #[must_use]
    pub fn read_into(self, buffer: &mut [u8]) -> Option<&mut [u8]> {
        let filled = buffer.get_mut(..self.len)?;
        self.read(filled)?;
        Some(filled)
    }
}

impl<'a> From<&'a [u8]> for SharedBytes<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        // SAFETY: Nothing writes the bytes while they are borrowed.
        unsafe { Self::from_raw_parts(bytes.as_ptr(), bytes.len()) }
    }
}

impl Default for SharedBytes<'_> {
    #[inline]
    fn default() -> Self {
        Self::from(&[][..])
    }
}

/// A [`SharedBytes`] that may be written too. Any number of threads may do so at once.
#[derive(Clone, Copy, Debug, Default)]
pub struct SharedBytesMut<'a>(SharedBytes<'a>);

impl<'a> SharedBytesMut<'a> {
    /// A view of `len` bytes at `start`, which may be null if `len` is 0.
    ///
    /// # Safety
    ///
    /// For `'a` the range stays resident, readable and writable, and this program's Rust code
    /// touches it only through such views.
    #[inline]
    pub unsafe fn from_raw_parts(start: *mut u8, len: usize) -> Self {
        // SAFETY: The caller promises more than this needs.
        Self(unsafe { SharedBytes::from_raw_parts(start, len) })
    }

    /// The `len` bytes at `offset`, if all are within this view.
    #[inline]
    pub fn slice(self, offset: usize, len: usize) -> Option<Self> {
        self.0.slice(offset, len).map(Self)
    }

    /// Copies `from` in. If that has another length, it reports a bug and copies nothing.
    #[inline]
    #[must_use]
    #[track_caller]
    pub fn write(self, from: &[u8]) -> Option<()> {
        self.copy_from(from.into())
    }

    /// As [`write`](Self::write), from another view, which may overlap this one.
    #[inline]
    #[must_use]
    #[track_caller]
    pub fn copy_from(self, from: SharedBytes<'_>) -> Option<()> {
        // SAFETY: This view is writable.
        unsafe { copy_all(self.0.start.as_ptr(), self.0.len, from) }
    }

    /// The eight bytes at `offset`, if they are within this view and aligned.
    #[inline]
    pub fn atomic_u64(self, offset: usize) -> Option<SharedU64<'a>> {
        let word = SharedU64(self.slice(offset, size_of::<u64>())?);
        word.as_ptr().is_aligned().then_some(word)
    }
}

impl<'a> Deref for SharedBytesMut<'a> {
    type Target = SharedBytes<'a>;

    #[inline]
    fn deref(&self) -> &SharedBytes<'a> {
        &self.0
    }
}

impl<'a> From<&'a mut [u8]> for SharedBytesMut<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        // SAFETY: The exclusive borrow passes to the view.
        unsafe { Self::from_raw_parts(bytes.as_mut_ptr(), bytes.len()) }
    }
}

/// An aligned word of a [`SharedBytesMut`]. Its operations are atomic, also against a process's own.
/// Those that both read and write are full barriers. A copy that races one may see or overwrite any part of the word.
#[derive(Clone, Copy, Debug)]
pub struct SharedU64<'a>(SharedBytesMut<'a>);

impl SharedU64<'_> {
    #[inline]
    fn as_ptr(self) -> *mut u64 {
        self.0.start.as_ptr().cast()
    }

    /// Reads it, with acquire order.
    #[inline]
    pub fn load(self) -> u64 {
        // SAFETY: The word is aligned and writable.
        unsafe { access::load(self.as_ptr()) }
    }

    /// Writes it, with release order.
    #[inline]
    pub fn store(self, value: u64) {
        // SAFETY: The word is aligned and writable.
        unsafe { access::store(self.as_ptr(), value) }
    }

    /// Adds `value`, wrapping, and returns the old value.
    #[inline]
    pub fn fetch_add(self, value: u64) -> u64 {
        // SAFETY: The word is aligned and writable.
        unsafe { access::fetch_add(self.as_ptr(), value) }
    }

    /// Stores `new` if the word holds `expected`, and returns the old value.
    #[inline]
    pub fn compare_swap(self, expected: u64, new: u64) -> u64 {
        // SAFETY: The word is aligned and writable.
        unsafe { access::compare_swap(self.as_ptr(), expected, new) }
    }
}

/// Pool memory, aligned to eight bytes, that is used through shared views.
pub struct SharedBuffer {
    /// The type gives the alignment and the interior mutability. Its operations are never used.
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
    #[inline]
    pub fn view(&self) -> SharedBytesMut<'_> {
        // SAFETY: The words cover `len` bytes, and may be changed through a shared borrow.
        unsafe { SharedBytesMut::from_raw_parts(self.words.as_ptr().cast_mut().cast(), self.len) }
    }
}
