//! What `ci-adapter` needs of Windows, to reach an adapter's own driver.

use core::ffi::c_void;
use core::fmt;
use core::ptr::null_mut;

use ci_adapter::{AddressSpace, Defect, DeviceStack, Processes};
use complib_kmode::Passive;
use complib_kmode::mem::{AllocError, Box, unsize};
use verbs::Memory;
use wdk_sys::{
    GUID, STATUS_DEVICE_CONFIGURATION_ERROR, STATUS_INVALID_BUFFER_SIZE, STATUS_NOT_SUPPORTED,
    STATUS_REVISION_MISMATCH, WDFDEVICE, WDFDEVICE__,
};

use crate::pages::{Owner, Pages};
use crate::status::{Failure, Result, check};
use crate::wdf::Handle;
use crate::{TAG, event_log, process};

/// The stack of a filter device.
pub struct FilterStack(Handle<WDFDEVICE__>);

impl FilterStack {
    /// # Safety
    ///
    /// `device` outlasts every use of the result.
    pub unsafe fn of(device: WDFDEVICE) -> Self {
        Self(Handle(device))
    }
}

// SAFETY: the interfaces come from the drivers of this stack, which are trusted as any driver is.
unsafe impl DeviceStack for FilterStack {
    type Error = Failure;

    unsafe fn query_interface(
        &self,
        _: Passive,
        guid: &[u8; 16],
        version: u16,
        interface: *mut c_void,
        size: u16,
    ) -> Result<bool> {
        // SAFETY: any 16 bytes are a GUID. The device is live, this is passive level, and the caller has the room.
        let queried = check(unsafe {
            let (guid, header) = (core::mem::transmute::<[u8; 16], GUID>(*guid), interface.cast());
            wdf!(WdfFdoQueryForInterface(self.0.0, &guid, header, size, version, null_mut()))
        });
        match queried {
            // The second is KMDF's answer for a driver whose interface is newer.
            Err(Failure(STATUS_NOT_SUPPORTED | STATUS_INVALID_BUFFER_SIZE)) => Ok(false),
            queried => queried.map(|()| true),
        }
    }

    fn device_object(&self) -> *mut c_void {
        // SAFETY: the device is live.
        unsafe { wdf!(WdfDeviceWdmGetDeviceObject(self.0.0)) }.cast()
    }

    fn reject(&self, defect: Defect, reason: fmt::Arguments<'_>) -> Failure {
        let failure = Failure(match defect {
            Defect::Version => STATUS_REVISION_MISMATCH,
            Defect::Contents => STATUS_DEVICE_CONFIGURATION_ERROR,
        });
        event_log::write(failure, reason);
        failure
    }
}

/// The processes of this machine.
pub struct NtProcesses;

impl Processes for NtProcesses {
    fn current_id(&self) -> u64 {
        process::current().0
    }

    fn current_space(&self) -> Result<Box<dyn AddressSpace>, AllocError> {
        Ok(unsize!(Box::try_new(TAG, process::Process::current())? => dyn AddressSpace))
    }

    fn own(&self, memory: &dyn Memory) -> bool {
        let pages = (memory as &dyn core::any::Any).downcast_ref::<Pages>();
        pages.is_some_and(|pages| pages.owner() == Some(Owner::Process))
    }
}
