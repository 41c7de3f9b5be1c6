//! Memory that is shared with the driver, and so is never borrowed for long.

use std::alloc::{self, Layout};
use std::ops::Range;
use std::{io, ptr, slice};

use super::PAGE;

/// A heap block with uninitialised contents.
pub(crate) struct Block {
    address: u64,
    layout: Layout,
}

impl Block {
    pub fn new(size: usize, alignment: usize) -> Option<Self> {
        let layout = Layout::from_size_align(size.max(1), alignment).ok()?;
        // SAFETY: the size is not zero.
        let address = unsafe { alloc::alloc(layout) } as u64;
        (address != 0).then(|| Self { address, layout })
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    fn start_of(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.layout.size());
        (self.address as usize + range.start) as *mut u8
    }

    pub fn fill(&self, range: Range<usize>, byte: u8) {
        // SAFETY: the range lies in the block, to which no reference exists.
        unsafe { self.start_of(&range).write_bytes(byte, range.len()) };
    }

    /// Whether a range that was filled with `byte` still holds nothing else.
    pub fn holds_only(&self, range: Range<usize>, byte: u8) -> bool {
        // SAFETY: the range lies in the block and was filled. The driver must not write it.
        let bytes = unsafe { slice::from_raw_parts(self.start_of(&range), range.len()) };
        bytes.first().is_none_or(|&first| first == byte && bytes[1..] == bytes[..bytes.len() - 1])
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: `new` allocated the block with this layout.
        unsafe { alloc::dealloc(self.address as *mut u8, self.layout) };
    }
}

/// What may be done to a page.
#[derive(Clone, Copy)]
pub(crate) struct Access {
    pub read: bool,
    pub write: bool,
    pub execute: bool,
}

impl Access {
    pub const NONE: Self = Self { read: false, write: false, execute: false };
    pub const READ: Self = Self { read: true, ..Self::NONE };
    pub const WRITE: Self = Self { write: true, ..Self::READ };

    fn protection(self) -> i32 {
        (i32::from(self.read) * libc::PROT_READ)
            | (i32::from(self.write) * libc::PROT_WRITE)
            | (i32::from(self.execute) * libc::PROT_EXEC)
    }
}

/// Whole pages, zero at first.
pub(crate) struct Mapping {
    address: u64,
    length: usize,
}

impl Mapping {
    pub fn new(length: usize, access: Access) -> io::Result<Self> {
        Self::anonymous(length, access, libc::MAP_PRIVATE)
    }

    /// Writable pages that [`Self::alias`] can show at a second address.
    pub fn aliasable(length: usize) -> io::Result<Self> {
        Self::anonymous(length, Access::WRITE, libc::MAP_SHARED)
    }

    fn anonymous(length: usize, access: Access, sharing: i32) -> io::Result<Self> {
        let length = length.max(1).next_multiple_of(PAGE);
        let flags = sharing | libc::MAP_ANONYMOUS;
        // SAFETY: the kernel picks an unused address.
        let address =
            unsafe { libc::mmap(ptr::null_mut(), length, access.protection(), flags, -1, 0) };
        Self::adopt(address, length)
    }

    pub fn alias(&self) -> io::Result<Self> {
        // SAFETY: with an old size of zero the call only adds a mapping, at an unused address.
        let address =
            unsafe { libc::mremap(self.address as _, 0, self.length, libc::MREMAP_MAYMOVE) };
        Self::adopt(address, self.length)
    }

    /// Shows single pages of aliasable mappings side by side, each given by its offset.
    pub fn gather(pages: &[(&Self, usize)]) -> io::Result<Self> {
        let whole = Self::new(pages.len() * PAGE, Access::NONE)?;
        for (index, &(source, offset)) in pages.iter().enumerate() {
            assert!(offset < source.length);
            let (from, to) =
                (source.address as usize + offset, whole.address as usize + index * PAGE);
            let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
            // SAFETY: the call leaves the source alone, and replaces a page that `whole` owns.
            if unsafe { libc::mremap(from as _, 0, PAGE, flags, to) } == libc::MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
        }
        Ok(whole)
    }

    fn adopt(address: *mut libc::c_void, length: usize) -> io::Result<Self> {
        if address == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { address: address as u64, length })
    }

    pub fn range(&self) -> Range<u64> {
        self.address..self.address + self.length as u64
    }

    pub fn protect(&self, offset: usize, length: usize, access: Access) -> io::Result<()> {
        if offset.checked_add(length).is_none_or(|end| end > self.length) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let start = self.address as usize + offset;
        // SAFETY: the pages belong to this mapping, to which no reference exists.
        match unsafe { libc::mprotect(start as _, length, access.protection()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the pages belong to this mapping.
        unsafe { libc::munmap(self.address as _, self.length) };
    }
}
