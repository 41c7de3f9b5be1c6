//! Lets a group of ordinary users open the control device.

use core::ptr::null_mut;

use bus_config::GroupAccess;
use complib_kmode::Passive;
use wdk_sys::_MODE::KernelMode;
use wdk_sys::ntddk::{ObOpenObjectByPointer, ZwClose, ZwSetSecurityObject};
use wdk_sys::{
    DACL_SECURITY_INFORMATION, KPROCESSOR_MODE, OBJ_KERNEL_HANDLE, WDFDEVICE, WRITE_DAC,
};

use crate::status::{Result, check};

/// Replaces the DACL against which the I/O manager checks each open.
///
/// # Safety
///
/// `device` is live.
pub unsafe fn admit(_: Passive, device: WDFDEVICE, access: &GroupAccess) -> Result {
    let mut handle = null_mut();
    // SAFETY: this is passive level. The descriptor is whole and aligned, and is only copied.
    unsafe {
        check(ObOpenObjectByPointer(
            wdf!(WdfDeviceWdmGetDeviceObject(device)).cast(),
            OBJ_KERNEL_HANDLE,
            null_mut(),
            WRITE_DAC,
            null_mut(),
            KernelMode as KPROCESSOR_MODE,
            &raw mut handle,
        ))?;
        let descriptor = access.descriptor().as_ptr().cast_mut().cast();
        let status = ZwSetSecurityObject(handle, DACL_SECURITY_INFORMATION, descriptor);
        let _ = ZwClose(handle);
        check(status)
    }
}
