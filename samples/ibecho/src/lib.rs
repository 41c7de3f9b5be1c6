//! A sample client of `GUID_IB_AL_INTERFACE`, as the function driver of a port's child.
//!
//! While its port is active it is a member of one multicast group. It greets the group, and answers every datagram
//! that begins with `?` with the same bytes behind a `!`. This file has the KMDF part, and `echo` the InfiniBand.

#![cfg(windows)]
#![no_std]
#![cfg_attr(
    not(test),
    deny(
        clippy::indexing_slicing,
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::panic,
        clippy::unreachable
    )
)]
#![expect(unsafe_code, reason = "all that it does is to call two C interfaces")]

extern crate wdk_panic;

mod echo;

use core::ptr::{null, null_mut};

use al_abi::{IfcData, Interface, IpoibData};
use wdk_sys::_WDF_EXECUTION_LEVEL::WdfExecutionLevelInheritFromParent;
use wdk_sys::_WDF_SYNCHRONIZATION_SCOPE::WdfSynchronizationScopeInheritFromParent;
use wdk_sys::*;

use crate::echo::Echo;

struct ContextType(WDF_OBJECT_CONTEXT_TYPE_INFO);

// SAFETY: it is never written.
unsafe impl Sync for ContextType {}

static ECHO: ContextType = ContextType(WDF_OBJECT_CONTEXT_TYPE_INFO {
    Size: size_of::<WDF_OBJECT_CONTEXT_TYPE_INFO>() as u32,
    ContextName: c"Echo".as_ptr(),
    ContextSize: size_of::<Echo>(),
    UniqueType: null(),
    EvtDriverGetUniqueContextType: None,
});

#[unsafe(export_name = "DriverEntry")]
unsafe extern "system" fn driver_entry(object: PDRIVER_OBJECT, path: PCUNICODE_STRING) -> NTSTATUS {
    let mut config = WDF_DRIVER_CONFIG {
        Size: size_of::<WDF_DRIVER_CONFIG>() as u32,
        EvtDriverDeviceAdd: Some(add_device),
        ..Default::default()
    };
    // SAFETY: `object` and `path` are the kernel's.
    unsafe {
        call_unsafe_wdf_function_binding!(
            WdfDriverCreate,
            object,
            path,
            null_mut(),
            &raw mut config,
            null_mut()
        )
    }
}

unsafe extern "C" fn add_device(_: WDFDRIVER, mut init: PWDFDEVICE_INIT) -> NTSTATUS {
    // The interface is to be had only in D0, so this asks for it anew after every sleep.
    let mut callbacks = WDF_PNPPOWER_EVENT_CALLBACKS {
        Size: size_of::<WDF_PNPPOWER_EVENT_CALLBACKS>() as u32,
        EvtDeviceD0Entry: Some(enter_d0),
        EvtDeviceD0Exit: Some(leave_d0),
        ..Default::default()
    };
    let mut attributes = WDF_OBJECT_ATTRIBUTES {
        Size: size_of::<WDF_OBJECT_ATTRIBUTES>() as u32,
        ExecutionLevel: WdfExecutionLevelInheritFromParent,
        SynchronizationScope: WdfSynchronizationScopeInheritFromParent,
        ContextTypeInfo: &raw const ECHO.0,
        ..Default::default()
    };
    let mut device = null_mut();
    // SAFETY: `init` is ours to fill, and the framework copies the structures.
    unsafe {
        call_unsafe_wdf_function_binding!(
            WdfDeviceInitSetPnpPowerEventCallbacks,
            init,
            &raw mut callbacks
        );
        call_unsafe_wdf_function_binding!(
            WdfDeviceCreate,
            &raw mut init,
            &raw mut attributes,
            &raw mut device
        )
    }
}

/// The context of one of this driver's devices. The framework has allocated it as zeros.
unsafe fn context(device: WDFDEVICE) -> *mut Echo {
    // SAFETY: every device has this context.
    unsafe {
        call_unsafe_wdf_function_binding!(
            WdfObjectGetTypedContextWorker,
            device.cast(),
            &raw const ECHO.0
        )
    }
    .cast()
}

unsafe extern "C" fn enter_d0(device: WDFDEVICE, _: WDF_POWER_DEVICE_STATE) -> NTSTATUS {
    // SAFETY: this is passive level, and no callback uses the context outside D0. The query fills the two fields
    // for which zeros will not do, and each place has the size that is stated for it.
    unsafe {
        let (echo, guids) = (context(device), Guids([al_abi::GUID, al_abi::IPOIB_DATA_GUID]));
        let mut data = IfcData {
            r#type: &raw const guids.0[1] as u64,
            size: size_of::<IpoibData>() as u16,
            version: al_abi::IPOIB_DATA_VERSION,
            p_data: &raw mut (*echo).child as u64,
            ..Default::default()
        };
        let status = call_unsafe_wdf_function_binding!(
            WdfFdoQueryForInterface,
            device,
            (&raw const guids.0[0]).cast(),
            (&raw mut (*echo).al).cast(),
            size_of::<Interface>() as u16,
            al_abi::VERSION,
            (&raw mut data).cast()
        );
        if status < 0 {
            return status;
        }
        if (*echo).start().is_err() {
            (*echo).stop();
            return STATUS_UNSUCCESSFUL;
        }
    }
    STATUS_SUCCESS
}

#[repr(align(4))]
struct Guids([[u8; 16]; 2]);

unsafe extern "C" fn leave_d0(device: WDFDEVICE, _: WDF_POWER_DEVICE_STATE) -> NTSTATUS {
    // SAFETY: this is passive level, and follows an entry that succeeded.
    unsafe { (*context(device)).stop() };
    STATUS_SUCCESS
}
