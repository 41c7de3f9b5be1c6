//! The calling process: its identity, its memory and its handles.
//!
//! The driver never follows a user address. It locks the pages and uses a mapping of its own, so a
//! process that frees or protects its memory meanwhile cannot cause a fault.

use core::ptr::{self, NonNull, null_mut};

use access_layer::ioctl::{ProcessId, UserEvent};
use complib_kmode::Passive;
use complib_kmode::mem::{Arc, Box, SharedBytes, unsize};
use verbs::{Memory, OrNoMemory, Status};
use wdk_sys::_LOCK_OPERATION::{IoReadAccess, IoWriteAccess};
use wdk_sys::_MEMORY_CACHING_TYPE::MmCached;
use wdk_sys::_MM_PAGE_PRIORITY::NormalPagePriority;
use wdk_sys::_MODE::{KernelMode, UserMode};
use wdk_sys::ntddk::{
    IoAllocateMdl, IoFreeMdl, IoGetCurrentProcess, KeSetEvent, KeStackAttachProcess,
    KeUnstackDetachProcess, MmMapLockedPagesSpecifyCache, MmUnlockPages, ObReferenceObjectByHandle,
    ObfDereferenceObject, ObfReferenceObject, PsGetCurrentProcessId, SeCaptureSubjectContext,
    SeReleaseSubjectContext, SeTokenIsAdmin,
};
use wdk_sys::{
    _KPROCESS, EVENT_MODIFY_STATE, FILE_OBJECT, KAPC_STATE, KEVENT, KPROCESSOR_MODE,
    LOCK_OPERATION, MDL, MdlMappingNoExecute, MdlMappingNoWrite, NTSTATUS, POBJECT_TYPE,
    SECURITY_SUBJECT_CONTEXT, STATUS_INSUFFICIENT_RESOURCES, STATUS_SUCCESS,
    STATUS_WORKING_SET_QUOTA,
};

use crate::TAG;
use crate::status::check;

/// The process that this thread runs in.
pub fn current() -> ProcessId {
    // SAFETY: the call has no requirements.
    ProcessId(unsafe { PsGetCurrentProcessId() }.addr() as u64)
}

/// Whether this thread acts for an elevated administrator or for the system.
pub fn is_administrator(_: Passive) -> bool {
    let mut subject = SECURITY_SUBJECT_CONTEXT::default();
    // SAFETY: this is passive level, and the tokens are referenced until the context is released.
    unsafe {
        SeCaptureSubjectContext(&raw mut subject);
        let impersonates = !subject.ClientToken.is_null();
        let token = if impersonates { subject.ClientToken } else { subject.PrimaryToken };
        let answer = SeTokenIsAdmin(token) != 0;
        SeReleaseSubjectContext(&raw mut subject);
        answer
    }
}

// `MmProbeAndLockPages` raises an exception on a bad range, and Rust cannot catch one. This is what
// a C compiler makes of `__try { MmProbeAndLockPages(..); return 0; } __except (1) { return code; }`.
// The handler resumes at the epilogue with the code in eax, and no Rust frame is unwound.
core::arch::global_asm!(
    ".text",
    ".def try_probe_and_lock; .scl 2; .type 32; .endef",
    ".globl try_probe_and_lock",
    "try_probe_and_lock:",
    ".seh_proc try_probe_and_lock",
    ".seh_handler __C_specific_handler, @except",
    "    sub rsp, 40",
    ".seh_stackalloc 40",
    ".seh_endprologue",
    ".Ltry:",
    "    call MmProbeAndLockPages",
    "    xor eax, eax",
    ".Lexcept:",
    "    add rsp, 40",
    "    ret",
    ".seh_handlerdata",
    // One scope: its start, its end, a filter that takes everything, and where to resume.
    ".long 1",
    ".long .Ltry@IMGREL, .Lexcept@IMGREL, 1, .Lexcept@IMGREL",
    ".text",
    ".seh_endproc",
);

unsafe extern "system" {
    fn try_probe_and_lock(mdl: *mut MDL, mode: KPROCESSOR_MODE, access: LOCK_OPERATION)
    -> NTSTATUS;
}

/// Pages that are locked and mapped in system space.
pub struct LockedPages {
    mdl: NonNull<MDL>,
    start: *mut u8,
    length: usize,
    /// Whether they are a process's, and not a kernel client's.
    pub is_user: bool,
}

// SAFETY: the mapping is valid in every process, and any thread may unlock the pages.
unsafe impl Send for LockedPages {}
// SAFETY: the bytes are reached only as `SharedBytes`.
unsafe impl Sync for LockedPages {}

/// Locks and maps a range of the current process.
pub fn lock(
    passive: Passive,
    address: u64,
    length: u32,
    writable: bool,
) -> Result<Arc<dyn Memory>, Status> {
    lock_as(passive, UserMode as KPROCESSOR_MODE, address, length, writable)
}

/// Locks and maps a range that a kernel client owns.
pub fn lock_kernel(
    passive: Passive,
    address: u64,
    length: u32,
    writable: bool,
) -> Result<Arc<dyn Memory>, Status> {
    lock_as(passive, KernelMode as KPROCESSOR_MODE, address, length, writable)
}

fn lock_as(
    _: Passive,
    mode: KPROCESSOR_MODE,
    address: u64,
    length: u32,
    writable: bool,
) -> Result<Arc<dyn Memory>, Status> {
    let (access, protection) = match writable {
        true => (IoWriteAccess, MdlMappingNoExecute),
        false => (IoReadAccess, MdlMappingNoExecute | MdlMappingNoWrite),
    };
    let address = ptr::without_provenance_mut(address as usize);
    // SAFETY: this is passive level. An MDL only describes the range; the probe is what checks
    // it. A kernel client answers for its own address.
    let pages = unsafe {
        let mdl = IoAllocateMdl(address, length, false.into(), false.into(), null_mut());
        let mdl = NonNull::new(mdl).ok_or(Status::InsufficientMemory)?;
        let probed = try_probe_and_lock(mdl.as_ptr(), mode, access);
        if probed != STATUS_SUCCESS {
            IoFreeMdl(mdl.as_ptr());
            return Err(match probed {
                STATUS_INSUFFICIENT_RESOURCES | STATUS_WORKING_SET_QUOTA => {
                    Status::InsufficientMemory
                }
                _ => Status::InvalidPermission,
            });
        }
        let start = MmMapLockedPagesSpecifyCache(
            mdl.as_ptr(),
            KernelMode as KPROCESSOR_MODE,
            MmCached,
            null_mut(),
            false.into(),
            NormalPagePriority as u32 | protection,
        );
        LockedPages {
            mdl,
            start: start.cast(),
            length: length as usize,
            is_user: mode == UserMode as KPROCESSOR_MODE,
        }
    };
    if pages.start.is_null() {
        return Err(Status::InsufficientMemory);
    }
    Ok(unsize!(Arc::try_new(TAG, pages).or_no_memory()? => dyn Memory))
}

impl Memory for LockedPages {
    fn bytes(&self) -> SharedBytes<'_> {
        // SAFETY: the mapping lasts as long as `self`, and is writable if that was asked for.
        unsafe { SharedBytes::from_raw_parts(self.start, self.length) }
    }
}

impl Drop for LockedPages {
    fn drop(&mut self) {
        // SAFETY: the pages are locked, and both calls work at dispatch level. Unlocking also
        // ends the mapping.
        unsafe {
            MmUnlockPages(self.mdl.as_ptr());
            IoFreeMdl(self.mdl.as_ptr());
        }
    }
}

/// A reference to a kernel object.
pub struct Object<T>(NonNull<T>);

// SAFETY: a referenced object is valid in every process, and has its own locks.
unsafe impl<T> Send for Object<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Object<T> {}

impl<T> Object<T> {
    /// The object behind a handle of the current process, if it has the type and grants `access`.
    ///
    /// # Safety
    ///
    /// `kind` is the object type of `T`.
    unsafe fn open(_: Passive, handle: u64, kind: POBJECT_TYPE, access: u32) -> Option<Self> {
        let (handle, mut object) = (ptr::without_provenance_mut(handle as usize), null_mut());
        let mode = UserMode as KPROCESSOR_MODE;
        // SAFETY: this is passive level, and for user mode the call checks any value.
        check(unsafe {
            ObReferenceObjectByHandle(handle, access, kind, mode, &raw mut object, null_mut())
        })
        .ok()?;
        NonNull::new(object.cast()).map(Self)
    }

    pub fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: this ends our reference, which is allowed at dispatch level.
        unsafe { ObfDereferenceObject(self.as_ptr().cast()) };
    }
}

/// The address space of a process.
pub struct AddressSpace(Object<_KPROCESS>);

impl AddressSpace {
    /// The one that this thread runs in.
    pub fn current() -> Self {
        // SAFETY: a thread always has a process, which is live while the thread runs in it.
        unsafe {
            let process = IoGetCurrentProcess();
            ObfReferenceObject(process.cast());
            Self(Object(NonNull::new_unchecked(process)))
        }
    }

    /// Runs `work` in this address space. It must not wait for I/O.
    pub fn enter<R>(&self, _: Passive, work: impl FnOnce() -> R) -> R {
        let mut previous = KAPC_STATE::default();
        // SAFETY: this is passive level, the process is referenced, and `previous` stays in place.
        unsafe { KeStackAttachProcess(self.0.as_ptr(), &raw mut previous) };
        let result = work();
        // SAFETY: this undoes the call above.
        unsafe { KeUnstackDetachProcess(&raw mut previous) };
        result
    }
}

/// The file object behind a handle of the current process.
pub fn file_object(passive: Passive, handle: u64) -> Option<Object<FILE_OBJECT>> {
    // SAFETY: the kernel sets the variable before any driver loads.
    unsafe { Object::open(passive, handle, *wdk_sys::IoFileObjectType, 0) }
}

/// The event behind a handle of the current process.
pub fn event(passive: Passive, handle: u64) -> Result<Box<dyn UserEvent>, Status> {
    // SAFETY: the kernel sets the variable before any driver loads.
    let event: Option<Object<KEVENT>> =
        unsafe { Object::open(passive, handle, *wdk_sys::ExEventObjectType, EVENT_MODIFY_STATE) };
    let event = Box::try_new(TAG, event.ok_or(Status::InvalidParameter)?).or_no_memory()?;
    Ok(unsize!(event => dyn UserEvent))
}

impl UserEvent for Object<KEVENT> {
    fn set(&self) {
        // SAFETY: the event is referenced, and without a wait this works at dispatch level.
        unsafe { KeSetEvent(self.as_ptr(), 0, false.into()) };
    }
}
