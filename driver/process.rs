//! The calling process: its identity, its address space and its handles.

use core::ptr::{self, NonNull, null_mut};

use al_ioctl::{ProcessId, UserEvent};
use complib_kmode::Passive;
use complib_kmode::mem::{Box, unsize};
use verbs::{OrNoMemory, Status};
use wdk_sys::_MODE::UserMode;
use wdk_sys::_SECURITY_IMPERSONATION_LEVEL::SecurityImpersonation;
use wdk_sys::ntddk::{
    IoGetCurrentProcess, KeSetEvent, KeStackAttachProcess, KeUnstackDetachProcess,
    ObReferenceObjectByHandle, ObfDereferenceObject, ObfReferenceObject, PsGetCurrentProcessId,
    SeCaptureSubjectContext, SeReleaseSubjectContext, SeTokenIsAdmin,
};
use wdk_sys::{
    _KPROCESS, EVENT_MODIFY_STATE, FILE_OBJECT, KAPC_STATE, KEVENT, KPROCESSOR_MODE, POBJECT_TYPE,
    SECURITY_SUBJECT_CONTEXT,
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
        // Any process can get an administrator's token at a level that only identifies.
        let may_act = !impersonates || subject.ImpersonationLevel >= SecurityImpersonation;
        let answer = may_act && SeTokenIsAdmin(token) != 0;
        SeReleaseSubjectContext(&raw mut subject);
        answer
    }
}

/// A reference to a kernel object.
pub struct Object<T>(NonNull<T>);

// SAFETY: a referenced object is valid in every process, and has its own locks.
unsafe impl<T> Send for Object<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Object<T> {}

impl<T> Object<T> {
    /// Takes over a reference.
    ///
    /// # Safety
    ///
    /// `object` is a kernel object, and the caller owns a reference to it.
    pub unsafe fn adopt(object: *mut T) -> Self {
        // SAFETY: no object is at null.
        Self(unsafe { NonNull::new_unchecked(object) })
    }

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

/// A reference to a process.
pub struct Process(Object<_KPROCESS>);

impl Process {
    /// The one that this thread runs in.
    pub fn current() -> Self {
        // SAFETY: a thread always has a process, which is live while the thread runs in it.
        unsafe {
            let process = IoGetCurrentProcess();
            ObfReferenceObject(process.cast());
            Self(Object::adopt(process))
        }
    }
}

impl ci_adapter::AddressSpace for Process {
    fn enter(&self, _: Passive, work: &mut dyn FnMut()) {
        let mut previous = KAPC_STATE::default();
        // SAFETY: this is passive level, the process is referenced, and `previous` stays in place.
        unsafe { KeStackAttachProcess(self.0.as_ptr(), &raw mut previous) };
        work();
        // SAFETY: this undoes the call above.
        unsafe { KeUnstackDetachProcess(&raw mut previous) };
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
