//! Tracked, aligned blocks on top of the system's pool.
//!
//! A block is laid out as: padding, an eight-byte header, the caller's bytes and, in checked
//! builds, guard bytes.

#![allow(unsafe_code)]

use core::alloc::Layout;
use core::panic::Location;
use core::ptr::NonNull;

#[cfg(debug_assertions)]
use super::checked;
use super::sites::{BYTE_BITS, SITE_BITS};
use super::tracker::TRACKER;
use super::{AllocError, Tag};
use crate::os::{self, POOL_ALIGN};

const MAX_ALIGN: usize = 4096;
const HEADER_BYTES: usize = size_of::<Header>();
pub(super) const GUARD_BYTES: usize = if cfg!(debug_assertions) { 16 } else { 0 };

/// From the top: the size (38 bits), the logarithm of the alignment (6), the distance from the
/// pool's address in units of eight bytes (10), and the site (10).
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(super) struct Header(u64);

const _: () = assert!(BYTE_BITS == 38 && SITE_BITS == 10);

impl Header {
    #[inline]
    fn new(layout: Layout, offset: usize, site: usize) -> Self {
        let (size, align) = (layout.size() as u64, u64::from(layout.align().trailing_zeros()));
        Self(size << 26 | align << 20 | (offset as u64 / 8) << 10 | site as u64)
    }

    pub(super) fn size(self) -> usize {
        (self.0 >> 26) as usize
    }

    fn align(self) -> usize {
        1 << (self.0 >> 20 & 0x3f)
    }

    fn offset(self) -> usize {
        (self.0 >> 10 & 0x3ff) as usize * 8
    }

    pub(super) fn site(self) -> usize {
        (self.0 & 0x3ff) as usize
    }

    /// # Safety
    ///
    /// `block` is live.
    #[inline]
    pub(super) unsafe fn of(block: NonNull<u8>) -> Self {
        // SAFETY: `allocate` wrote the header just before the block.
        unsafe { block.cast::<Self>().sub(1).read() }
    }
}

/// What to ask the pool for. Its addresses are multiples of 16, so the next multiple of `align`
/// that leaves room for the header is at most `align` bytes further.
#[inline]
fn pool_size(size: usize, align: usize) -> usize {
    align.max(HEADER_BYTES) + size + GUARD_BYTES
}

const _: () = assert!(HEADER_BYTES <= POOL_ALIGN);

/// Allocates a block, counted under the caller's source line. It may be empty.
#[inline]
#[track_caller]
pub(crate) fn allocate(tag: Tag, layout: Layout) -> Result<NonNull<u8>, AllocError> {
    if layout.align() > MAX_ALIGN || (layout.size() as u64) >> BYTE_BITS != 0 {
        return Err(AllocError);
    }
    allocate_at(tag, layout, Location::caller())
}

fn allocate_at(
    tag: Tag,
    layout: Layout,
    location: &'static Location<'static>,
) -> Result<NonNull<u8>, AllocError> {
    let site = TRACKER.sites.index_of(tag, location);
    let base = os::allocate(pool_size(layout.size(), layout.align())).ok_or(AllocError)?;
    let padding = (base.addr().get() + HEADER_BYTES).wrapping_neg() & (layout.align() - 1);
    let header = Header::new(layout, HEADER_BYTES + padding, site);
    // SAFETY: `pool_size` leaves room for the padding and the header, which is aligned to eight.
    let block = unsafe {
        let block = base.add(HEADER_BYTES + padding);
        block.cast::<Header>().sub(1).write(header);
        block
    };
    #[cfg(debug_assertions)]
    // SAFETY: The block is new, and is freed here only if the tracker has not taken it.
    unsafe {
        checked::insert(block, header).inspect_err(|_| release(block, header))?;
    }
    TRACKER.sites.get(site).add(layout.size());
    Ok(block)
}

/// # Safety
///
/// `block` came from [`allocate`] and is not used again. Checked builds panic if it did not.
pub(crate) unsafe fn free(block: NonNull<u8>) {
    #[cfg(debug_assertions)]
    checked::remove(block);
    // SAFETY: The block is live, and the caller gives it up.
    unsafe {
        let header = Header::of(block);
        TRACKER.sites.get(header.site()).remove(header.size());
        release(block, header);
    }
}

/// # Safety
///
/// `header` belongs to `block`, which is not used again.
#[inline]
unsafe fn release(block: NonNull<u8>, header: Header) {
    // SAFETY: This recomputes what the pool gave and was asked for.
    unsafe { os::free(block.sub(header.offset()), pool_size(header.size(), header.align())) }
}
