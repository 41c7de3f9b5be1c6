//! What this crate needs of Windows.

use core::ffi::c_void;
use core::fmt;

use complib_kmode::Passive;
use complib_kmode::mem::{AllocError, Box};
use verbs::Memory;

/// The device stack in which ibbus is the adapter's upper filter.
///
/// # Safety
///
/// An interface that [`query_interface`](Self::query_interface) reports comes from a driver that keeps
/// that interface's contract.
pub unsafe trait DeviceStack {
    /// Why the device does not start.
    type Error: From<AllocError>;

    /// Has the drivers below fill in `interface` and reference it. Says whether one has it in this version.
    ///
    /// # Safety
    ///
    /// `interface` is that of `guid`, and has `size` writable bytes.
    unsafe fn query_interface(
        &self,
        passive: Passive,
        guid: &[u8; 16],
        version: u16,
        interface: *mut c_void,
        size: u16,
    ) -> Result<bool, Self::Error>;

    /// The filter's own `DEVICE_OBJECT`.
    fn device_object(&self) -> *mut c_void;

    /// Writes to the event log why the driver below cannot be used, and gives the error for that.
    fn reject(&self, defect: Defect, reason: fmt::Arguments<'_>) -> Self::Error;
}

/// What is wrong with the interface of the driver below.
#[derive(Clone, Copy)]
pub enum Defect {
    /// It has another version than the one that was asked for.
    Version,
    /// It holds an impossible value.
    Contents,
}

/// The processes in which the driver below locks and maps memory.
pub trait Processes: Sync {
    /// The ID of the process that this thread runs in, as [`verbs::Adapter::locks_pages_of`] takes it.
    fn current_id(&self) -> u64;

    /// The address space of that process.
    fn current_space(&self) -> Result<Box<dyn AddressSpace>, AllocError>;

    /// Whether `memory` was locked at a process's address, and not at the kernel's.
    fn own(&self, memory: &dyn Memory) -> bool;
}

/// A reference to a process's address space. It may be dropped at dispatch level.
pub trait AddressSpace: Send + Sync {
    /// Runs `work` once in this address space. It must not wait for I/O.
    fn enter(&self, passive: Passive, work: &mut dyn FnMut());
}
