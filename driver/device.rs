//! The driver's device in a PnP stack: the function driver of `root\ibbus`, or the upper filter of
//! a real adapter.
//!
//! Adapters exist only while the device is in D0. So start and resume are one path, and stop, sleep
//! and both kinds of removal are another, and the framework's state machines order them.

use core::ptr::null_mut;

use ci_adapter::LowerDriver;
use complib_kmode::Passive;
use complib_kmode::mem::Arc;
use complib_kmode::trace::{AL_DBG_PNP, trace_error, trace_scope};
use wdk_sys::_WDF_SPECIAL_FILE_TYPE::{
    WdfSpecialFileDump, WdfSpecialFileHibernation, WdfSpecialFilePaging,
};
use wdk_sys::DEVICE_REGISTRY_PROPERTY::DevicePropertyHardwareID;
use wdk_sys::{
    BOOLEAN, FILE_DEVICE_BUS_EXTENDER, NTSTATUS, PWDFDEVICE_INIT, STATUS_BUFFER_TOO_SMALL,
    STATUS_DEVICE_NOT_READY, STATUS_NOT_IMPLEMENTED, STATUS_OBJECT_NAME_NOT_FOUND, STATUS_SUCCESS,
    WDF_PNPPOWER_EVENT_CALLBACKS, WDF_POWER_DEVICE_STATE, WDF_SPECIAL_FILE_TYPE, WDFDEVICE,
    WDFDRIVER, WDFOBJECT,
};

use crate::TAG;
use crate::bus::{Bus, Source};
use crate::children::{self, ChildList};
use crate::clients::Place;
use crate::entry::Driver;
use crate::lower::{FilterStack, NtProcesses};
use crate::status::{Failure, Result, check, status_of};
use crate::wdf::Context;
use crate::{clients, event_log, queries};

const ROOT_ID: &[u8] = br"root\ibbus";

static BUS: Context<Arc<Bus>> = Context::new(c"Bus");

/// `EvtDriverDeviceAdd`.
pub unsafe extern "C" fn add(_: WDFDRIVER, init: PWDFDEVICE_INIT) -> NTSTATUS {
    // SAFETY: the framework calls this at passive level, with a structure that is ours to fill.
    logged("add a device", unsafe { create(init) })
}

unsafe fn create(mut init: PWDFDEVICE_INIT) -> Result {
    trace_scope!(AL_DBG_PNP);
    let mut callbacks = sized!(WDF_PNPPOWER_EVENT_CALLBACKS {
        EvtDeviceD0Entry: Some(enter_d0),
        EvtDeviceD0Exit: Some(leave_d0),
        EvtDeviceSelfManagedIoInit: Some(started),
        EvtDeviceUsageNotificationEx: Some(special_file),
    });
    let (mut attributes, mut device) = (BUS.attributes(Some(clean_up)), null_mut());
    // SAFETY: `init` is valid until `WdfDeviceCreate` takes it. If this function fails after that,
    // the framework deletes the device. No callback of the device runs before this one returns.
    unsafe {
        let is_root = is_root_device(init)?;
        if is_root {
            wdf!(WdfDeviceInitSetDeviceType(init, FILE_DEVICE_BUS_EXTENDER));
        } else {
            // With no queue, a filter passes every request down the stack.
            wdf!(WdfFdoInitSetFilter(init));
        }
        wdf!(WdfDeviceInitSetPnpPowerEventCallbacks(init, &raw mut callbacks));
        children::configure(init);
        let place = if is_root { Place::SoftwareBus } else { Place::Filter };
        queries::configure(init, place)?;
        check(wdf!(WdfDeviceCreate(&raw mut init, &raw mut attributes, &raw mut device)))?;

        let source = if is_root {
            Source::software()?
        } else {
            Source::Lower(LowerDriver::new(FilterStack::of(device), &NtProcesses))
        };
        BUS.put(device, Arc::try_new(TAG, Bus::new(source, ChildList::of(device)))?);
        clients::offer_on_bus(device, place)
    }
}

unsafe fn is_root_device(init: PWDFDEVICE_INIT) -> Result<bool> {
    let (mut ids, mut size) = ([0_u16; 256], 0);
    // SAFETY: `init` is valid, this is passive level, and the buffer has the stated size.
    let found = check(unsafe {
        wdf!(WdfFdoInitQueryProperty(
            init,
            DevicePropertyHardwareID,
            size_of_val(&ids) as u32,
            ids.as_mut_ptr().cast(),
            &raw mut size
        ))
    });
    let is_root = |id: &[u16]| {
        let lower_case =
            id.iter().map(|&unit| u8::try_from(unit).ok().map(|c| c.to_ascii_lowercase()));
        lower_case.eq(ROOT_ID.iter().copied().map(Some))
    };
    match found {
        Ok(()) => Ok(ids.split(|&unit| unit == 0).any(is_root)),
        // A PCI device has a long list of IDs.
        Err(Failure(STATUS_BUFFER_TOO_SMALL | STATUS_OBJECT_NAME_NOT_FOUND)) => Ok(false),
        Err(failure) => Err(failure),
    }
}

unsafe extern "C" fn enter_d0(device: WDFDEVICE, _from: WDF_POWER_DEVICE_STATE) -> NTSTATUS {
    trace_scope!(AL_DBG_PNP);
    // SAFETY: this is a PnP callback of `device`.
    let entered = unsafe { enter(device) };
    logged(
        "start a bus",
        entered.and_then(|(passive, driver, bus)| Bus::power_up(bus, passive, driver)),
    )
}

unsafe extern "C" fn leave_d0(device: WDFDEVICE, _to: WDF_POWER_DEVICE_STATE) -> NTSTATUS {
    trace_scope!(AL_DBG_PNP);
    // SAFETY: this is a PnP callback of `device`.
    let entered = unsafe { enter(device) };
    status_of(entered.map(|(passive, driver, bus)| Bus::power_down(bus, passive, driver)))
}

/// Follows the first entry to D0 only.
unsafe extern "C" fn started(device: WDFDEVICE) -> NTSTATUS {
    // SAFETY: this is a PnP callback of `device`.
    let entered = unsafe { enter(device) };
    let opened = entered.and_then(|(passive, driver, _)| {
        driver.control.attach(passive, device, driver.parameters.group_access.as_ref())
    });
    logged(r"create \\.\ibal", opened)
}

/// The framework accepts such files for a filter, and would then change its power while nothing can
/// be paged in. Adapters cannot come or go then: that takes pageable parts of the kernel, and the
/// address spaces of processes.
unsafe extern "C" fn special_file(
    _: WDFDEVICE,
    file: WDF_SPECIAL_FILE_TYPE,
    arrives: BOOLEAN,
) -> NTSTATUS {
    let forbids_paging = [WdfSpecialFilePaging, WdfSpecialFileHibernation, WdfSpecialFileDump];
    if arrives != 0 && forbids_paging.contains(&file) {
        // To PnP, `STATUS_NOT_SUPPORTED` would mean that no driver has seen the request.
        return traced(
            "carry a paging, hibernation or dump file",
            Err(Failure(STATUS_NOT_IMPLEMENTED)),
        );
    }
    STATUS_SUCCESS
}

unsafe extern "C" fn clean_up(device: WDFOBJECT) {
    // SAFETY: this is the device's last callback, and comes at passive level.
    unsafe {
        if let Ok((passive, driver, _)) = enter(device.cast()) {
            driver.control.detach(passive, device.cast());
        }
        drop(BUS.take(device));
    }
}

/// What a PnP or power callback of `device` may use until it returns.
unsafe fn enter<'a>(device: WDFDEVICE) -> Result<(Passive, &'a Driver, &'a Arc<Bus>)> {
    // SAFETY: the framework calls these at passive level, from `add` to `clean_up`.
    unsafe {
        let bus = BUS.get(device).ok_or(Failure(STATUS_DEVICE_NOT_READY))?;
        Ok((Passive::assume(), Driver::get()?, bus))
    }
}

/// The status of a step of the start. The event log hears of a failure.
fn logged(action: &'static str, result: Result) -> NTSTATUS {
    traced(action, result.inspect_err(|&failure| event_log::could_not(action, failure)))
}

fn traced(action: &'static str, result: Result) -> NTSTATUS {
    if let Err(failure) = result {
        trace_error!(AL_DBG_PNP, "cannot {}: status {:#x}", action, failure.code());
    }
    status_of(result)
}
