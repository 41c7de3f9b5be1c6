//! Whole pages.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::{io, ptr};

use parking_lot::Mutex;

use crate::host::Access;

/// The file behind each aliasable allocation. `mremap` would need none, but valgrind refuses that.
static FILES: Mutex<BTreeMap<u64, File>> = Mutex::new(BTreeMap::new());

fn protection(access: Access) -> i32 {
    (i32::from(access.read) * libc::PROT_READ)
        | (i32::from(access.write) * libc::PROT_WRITE)
        | (i32::from(access.execute) * libc::PROT_EXEC)
}

fn checked(address: *mut libc::c_void) -> io::Result<u64> {
    if address == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(address as u64) }
}

pub fn allocate(length: usize, access: Access) -> io::Result<u64> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the kernel picks an unused address.
    checked(unsafe { libc::mmap(ptr::null_mut(), length, protection(access), flags, -1, 0) })
}

pub fn allocate_aliasable(length: usize) -> io::Result<u64> {
    // SAFETY: the name is terminated.
    let file = match unsafe { libc::memfd_create(c"testbed".as_ptr(), libc::MFD_CLOEXEC) } {
        -1 => return Err(io::Error::last_os_error()),
        // SAFETY: a new descriptor has no other owner.
        descriptor => unsafe { File::from_raw_fd(descriptor) },
    };
    file.set_len(length as u64)?;
    // SAFETY: the kernel picks an unused address.
    let address = unsafe { show(&file, 0, length, None) }?;
    FILES.lock().insert(address, file);
    Ok(address)
}

/// # Safety
///
/// The caller owns the pages at `to`.
unsafe fn show(file: &File, offset: u64, length: usize, to: Option<u64>) -> io::Result<u64> {
    let flags = libc::MAP_SHARED | to.map_or(0, |_| libc::MAP_FIXED);
    let (to, access) = (to.unwrap_or(0) as _, protection(Access::WRITE));
    // SAFETY: as the caller promises.
    checked(unsafe { libc::mmap(to, length, access, flags, file.as_raw_fd(), offset as _) })
}

/// Shows aliasable pages at an unused address, or at `to`.
///
/// # Safety
///
/// The caller owns the pages at `to`.
pub unsafe fn alias(from: u64, length: usize, to: Option<u64>) -> io::Result<u64> {
    let files = FILES.lock();
    let (start, file) = files.range(..=from).next_back().ok_or(io::ErrorKind::InvalidInput)?;
    // SAFETY: as the caller promises.
    unsafe { show(file, from - start, length, to) }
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
    FILES.lock().remove(&address);
    // SAFETY: as the caller promises.
    unsafe { libc::munmap(address as _, length) };
}
