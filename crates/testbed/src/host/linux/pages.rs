//! Whole pages.

use std::{io, ptr};

use crate::host::Access;

fn protection(access: Access) -> i32 {
    (i32::from(access.read) * libc::PROT_READ)
        | (i32::from(access.write) * libc::PROT_WRITE)
        | (i32::from(access.execute) * libc::PROT_EXEC)
}

fn checked(address: *mut libc::c_void) -> io::Result<u64> {
    if address == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(address as u64) }
}

fn anonymous(length: usize, access: Access, sharing: i32) -> io::Result<u64> {
    let flags = sharing | libc::MAP_ANONYMOUS;
    // SAFETY: the kernel picks an unused address.
    checked(unsafe { libc::mmap(ptr::null_mut(), length, protection(access), flags, -1, 0) })
}

pub fn allocate(length: usize, access: Access) -> io::Result<u64> {
    anonymous(length, access, libc::MAP_PRIVATE)
}

pub fn allocate_aliasable(length: usize) -> io::Result<u64> {
    anonymous(length, Access::WRITE, libc::MAP_SHARED)
}

/// Shows aliasable pages at an unused address, or at `to`.
///
/// # Safety
///
/// The caller owns the pages at `to`.
pub unsafe fn alias(from: u64, length: usize, to: Option<u64>) -> io::Result<u64> {
    let flags = libc::MREMAP_MAYMOVE | to.map_or(0, |_| libc::MREMAP_FIXED);
    // SAFETY: with an old size of zero the call leaves the source alone.
    checked(unsafe { libc::mremap(from as _, 0, length, flags, to.unwrap_or(0)) })
}

/// # Safety
///
/// The caller owns the pages.
pub unsafe fn protect(address: u64, length: usize, access: Access) -> io::Result<()> {
    // SAFETY: as the caller promises.
    match unsafe { libc::mprotect(address as _, length, protection(access)) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// # Safety
///
/// The caller owns the pages, which are one whole allocation.
pub unsafe fn free(address: u64, length: usize) {
    // SAFETY: as the caller promises.
    unsafe { libc::munmap(address as _, length) };
}
