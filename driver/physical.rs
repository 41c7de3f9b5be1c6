//! A view of pages that a kernel client has named by physical address, for the software adapter.

use core::ptr::{self, NonNull, null_mut};

use complib_kmode::Passive;
use complib_kmode::mem::{Arc, SharedBytes, unsize};
use verbs::{Memory, OrNoMemory, PhysicalLayout, Status};
use wdk_sys::_MEMORY_CACHING_TYPE::MmCached;
use wdk_sys::_MM_PAGE_PRIORITY::NormalPagePriority;
use wdk_sys::_MODE::KernelMode;
use wdk_sys::ntddk::{IoAllocateMdl, IoFreeMdl, MmMapLockedPagesSpecifyCache, MmUnmapLockedPages};
use wdk_sys::{KPROCESSOR_MODE, MDL, MDL_PAGES_LOCKED, MdlMappingNoExecute};

use crate::TAG;

const PAGE: u64 = 4096;
/// More than this is a region for all of memory, most of which must not be mapped.
const MAX_LENGTH: u64 = 1 << 30;

struct Mapping {
    mdl: NonNull<MDL>,
    start: *mut u8,
    length: usize,
}

// SAFETY: the mapping is valid in every process, and any thread may end it.
unsafe impl Send for Mapping {}
// SAFETY: the bytes are reached only as `SharedBytes`.
unsafe impl Sync for Mapping {}

/// Maps a sound layout in one piece. Its owner keeps the pages locked until the region is gone.
pub fn map(_: Passive, layout: &PhysicalLayout) -> Result<Arc<dyn Memory>, Status> {
    if layout.length > MAX_LENGTH {
        return Err(Status::Unsupported);
    }
    let (skipped, offset) = (u64::from(layout.offset) / PAGE, u64::from(layout.offset) % PAGE);
    let frames = (layout.ranges.iter())
        .flat_map(|range| range.base / PAGE..range.base / PAGE + range.size.div_ceil(PAGE))
        .skip(skipped as usize)
        .take((offset + layout.length).div_ceil(PAGE) as usize);
    let address = ptr::without_provenance_mut(offset as usize);
    // SAFETY: an MDL is followed by room for the frame of each page that its range touches, and the ranges of a
    // sound layout have that many. The flag is true of the pages.
    let mapping = unsafe {
        let mdl =
            IoAllocateMdl(address, layout.length as u32, false.into(), false.into(), null_mut());
        let mdl = NonNull::new(mdl).ok_or(Status::InsufficientMemory)?;
        for (index, frame) in frames.enumerate() {
            mdl.add(1).cast::<u64>().add(index).write(frame);
        }
        (*mdl.as_ptr()).MdlFlags |= MDL_PAGES_LOCKED as i16;
        let start = MmMapLockedPagesSpecifyCache(
            mdl.as_ptr(),
            KernelMode as KPROCESSOR_MODE,
            MmCached,
            null_mut(),
            false.into(),
            NormalPagePriority as u32 | MdlMappingNoExecute,
        );
        Mapping { mdl, start: start.cast(), length: layout.length as usize }
    };
    if mapping.start.is_null() {
        return Err(Status::InsufficientMemory);
    }
    Ok(unsize!(Arc::try_new(TAG, mapping).or_no_memory()? => dyn Memory))
}

impl Memory for Mapping {
    fn bytes(&self) -> SharedBytes<'_> {
        // SAFETY: the mapping is writable, and lasts as long as `self`.
        unsafe { SharedBytes::from_raw_parts(self.start, self.length) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let mdl = self.mdl.as_ptr();
        // SAFETY: this undoes `map`, and works at dispatch level. The pages stay under their owner's lock.
        unsafe {
            if !self.start.is_null() {
                MmUnmapLockedPages(self.start.cast(), mdl);
            }
            (*mdl).MdlFlags &= !(MDL_PAGES_LOCKED as i16);
            IoFreeMdl(mdl);
        }
    }
}
