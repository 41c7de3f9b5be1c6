//! Whole pages, none of which can be shown at a second address.

use std::{io, ptr};

use windows_sys::Win32::System::Memory::{
    MEM_COMMIT, MEM_RELEASE, MEM_RESERVE, PAGE_EXECUTE_READ, PAGE_EXECUTE_READWRITE, PAGE_NOACCESS,
    PAGE_READONLY, PAGE_READWRITE, VirtualAlloc, VirtualFree, VirtualProtect,
};

use crate::host::Access;

fn protection(access: Access) -> u32 {
    match access {
        Access { execute: true, write: true, .. } => PAGE_EXECUTE_READWRITE,
        Access { execute: true, .. } => PAGE_EXECUTE_READ,
        Access { write: true, .. } => PAGE_READWRITE,
        Access { read: true, .. } => PAGE_READONLY,
        _ => PAGE_NOACCESS,
    }
}

pub fn allocate(length: usize, access: Access) -> io::Result<u64> {
    // SAFETY: the system picks an unused address.
    let address =
        unsafe { VirtualAlloc(ptr::null(), length, MEM_RESERVE | MEM_COMMIT, protection(access)) };
    if address.is_null() { Err(io::Error::last_os_error()) } else { Ok(address as u64) }
}

pub fn allocate_aliasable(_length: usize) -> io::Result<u64> {
    Err(io::ErrorKind::Unsupported.into())
}

/// # Safety
///
/// As on Linux.
pub unsafe fn alias(_from: u64, _length: usize, _to: Option<u64>) -> io::Result<u64> {
    Err(io::ErrorKind::Unsupported.into())
}

/// # Safety
///
/// The caller owns the pages.
pub unsafe fn protect(address: u64, length: usize, access: Access) -> io::Result<()> {
    // SAFETY: as the caller promises.
    match unsafe { VirtualProtect(address as _, length, protection(access), &mut 0) } {
        0 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// # Safety
///
/// The caller owns the pages, which are one whole allocation.
pub unsafe fn free(address: u64, _length: usize) {
    // SAFETY: as the caller promises.
    unsafe { VirtualFree(address as _, 0, MEM_RELEASE) };
}
