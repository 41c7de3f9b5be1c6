//! `\\.\ibal`, the one device through which programs reach all adapters, and its files.

use core::ptr::null_mut;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;

use access_layer::ioctl::File;
use complib_kmode::Passive;
use complib_kmode::mem::{Arc, Vec};
use complib_kmode::sync::Mutex;
use wdk_sys::_WDF_FILEOBJECT_CLASS::WdfFileObjectWdfCanUseFsContext;
use wdk_sys::_WDF_TRI_STATE::WdfFalse;
use wdk_sys::ntddk::{IoCreateSymbolicLink, IoDeleteSymbolicLink};
use wdk_sys::{
    FILE_OBJECT, PWDFDEVICE_INIT, STATUS_INSUFFICIENT_RESOURCES, UNICODE_STRING,
    WDF_FILEOBJECT_CONFIG, WDF_NO_OBJECT_ATTRIBUTES, WDFDEVICE, WDFDEVICE__, WDFFILEOBJECT,
    WDFOBJECT, WDFREQUEST,
};

use crate::entry::{self, Driver};
use crate::status::{Failure, Result, check, status_of};
use crate::wdf::{Context, Handle};
use crate::{TAG, process, request, wide};

static FILE: Context<Arc<File>> = Context::new(c"File");

fn device_name() -> UNICODE_STRING {
    wide::constant!(r"\Device\ibal")
}

fn link_name() -> UNICODE_STRING {
    wide::constant!(r"\DosDevices\Global\ibal")
}

/// The control device exists while any bus does. It keeps the driver loaded, so it outlasts them
/// only while a kernel client is attached.
pub struct ControlDevice {
    state: Mutex<State>,
    /// References to the AL interface, and instances opened through it.
    clients: AtomicUsize,
}

struct State {
    buses: Vec<Handle<WDFDEVICE__>>,
    device: Option<Handle<WDFDEVICE__>>,
}

impl ControlDevice {
    pub fn new() -> Self {
        let state = Mutex::new(State { buses: Vec::new(TAG), device: None });
        Self { state, clients: AtomicUsize::new(0) }
    }

    /// Counts `bus` in, and creates the device if there is none.
    pub fn attach(&self, passive: Passive, bus: WDFDEVICE) -> Result {
        let mut state = self.state.lock(passive);
        state.buses.try_push(Handle(bus))?;
        if state.device.is_none() {
            state.device = Some(Handle(create(passive)?));
        }
        Ok(())
    }

    /// Counts `bus` out, and deletes the device after the last. Files that are open stay usable:
    /// the framework keeps a deleted device until they are closed.
    pub fn detach(&self, passive: Passive, bus: WDFDEVICE) {
        let mut state = self.state.lock(passive);
        state.buses.retain(|attached| attached.0 != bus);
        self.delete_if_unused(passive, &mut state);
    }

    /// Counts a kernel client in, at any IRQL.
    pub fn add_client(&self) {
        self.clients.fetch_add(1, SeqCst);
    }

    /// Counts a kernel client out. Above passive level the device stays until another bus or client leaves.
    pub fn remove_client(&self, passive: Option<Passive>) {
        let mut locked = passive.map(|passive| (passive, self.state.lock(passive)));
        let _ = self.clients.try_update(SeqCst, SeqCst, |count| count.checked_sub(1));
        if let Some((passive, state)) = &mut locked {
            self.delete_if_unused(*passive, state);
        }
    }

    fn delete_if_unused(&self, _: Passive, state: &mut State) {
        let is_unused = state.buses.is_empty() && self.clients.load(SeqCst) == 0;
        if let Some(device) = state.device.take_if(|_| is_unused) {
            // SAFETY: this is passive level, and the device is live and is deleted once.
            unsafe {
                let _ = IoDeleteSymbolicLink(&mut link_name());
                wdf!(WdfObjectDelete(device.0.cast()));
            }
        }
    }
}

fn create(_: Passive) -> Result<WDFDEVICE> {
    let system_and_administrators = wide::constant!("D:P(A;;GA;;;SY)(A;;GA;;;BA)");
    let mut device = null_mut();
    // SAFETY: this is passive level. `init` is ours to free unless `WdfDeviceCreate` succeeds, and
    // the device is ours to delete. It gets no request before it has finished initialising.
    unsafe {
        let mut init =
            wdf!(WdfControlDeviceInitAllocate(entry::handle(), &system_and_administrators));
        if init.is_null() {
            return Err(Failure(STATUS_INSUFFICIENT_RESOURCES));
        }
        configure_files(init);
        request::configure(init);
        check(wdf!(WdfDeviceInitAssignName(init, &device_name())))
            .and_then(|()| {
                check(wdf!(WdfDeviceCreate(
                    &raw mut init,
                    WDF_NO_OBJECT_ATTRIBUTES,
                    &raw mut device
                )))
            })
            .inspect_err(|_| wdf!(WdfDeviceInitFree(init)))?;

        // A link that the framework made would last until a deleted device's last file closed,
        // and so would be in the way of the next device.
        request::create_queue(device)
            .and_then(|()| check(IoCreateSymbolicLink(&mut link_name(), &mut device_name())))
            .inspect_err(|_| wdf!(WdfObjectDelete(device.cast())))?;
        wdf!(WdfControlFinishInitializing(device));
    }
    Ok(device)
}

unsafe fn configure_files(init: PWDFDEVICE_INIT) {
    let mut config = sized!(WDF_FILEOBJECT_CONFIG {
        EvtDeviceFileCreate: Some(open),
        EvtFileCleanup: Some(last_handle_closed),
        AutoForwardCleanupClose: WdfFalse,
        FileObjectClass: WdfFileObjectWdfCanUseFsContext,
    });
    let mut attributes = FILE.attributes(Some(closed));
    // SAFETY: `init` is valid, and the framework copies both structures.
    unsafe { wdf!(WdfDeviceInitSetFileObjectConfig(init, &raw mut config, &raw mut attributes)) }
}

unsafe extern "C" fn open(_: WDFDEVICE, request: WDFREQUEST, object: WDFFILEOBJECT) {
    // SAFETY: the framework calls this at passive level, in the opener's thread. Nothing else can
    // reach the file before the request, which is ours, is completed.
    unsafe {
        let administrator = process::is_administrator(Passive::assume());
        let opened = Driver::get().and_then(|driver| {
            FILE.put(object, File::open(&driver.layer, process::current(), administrator)?);
            Ok(())
        });
        request::complete(request, status_of(opened), 0);
    }
}

unsafe extern "C" fn last_handle_closed(object: WDFFILEOBJECT) {
    // SAFETY: the framework calls this at passive level, before `closed`.
    unsafe {
        if let Some(file) = FILE.get(object) {
            file.cleanup(Passive::assume());
        }
    }
}

unsafe extern "C" fn closed(object: WDFOBJECT) {
    // SAFETY: this is the file's last callback, and no request or reference names it any more.
    drop(unsafe { FILE.take(object) });
}

/// The file on which `request` was sent.
///
/// # Safety
///
/// `request` is the control device's, and the result is not used once it is completed or pended.
pub unsafe fn file_of_request<'a>(request: WDFREQUEST) -> Option<&'a Arc<File>> {
    // SAFETY: a request keeps its file from being closed.
    unsafe {
        let object = wdf!(WdfRequestGetFileObject(request));
        if object.is_null() { None } else { FILE.get(object) }
    }
}

/// The file behind any file object, if it was opened on `device`.
///
/// # Safety
///
/// `device` is a live control device, and the caller holds a reference to `object`.
pub unsafe fn file_of_object(device: WDFDEVICE, object: *mut FILE_OBJECT) -> Option<Arc<File>> {
    // SAFETY: the reference keeps the file from being closed. The framework reads the object's
    // `FsContext` as its own, which is right only for this device's files.
    unsafe {
        if (*object).DeviceObject != wdf!(WdfDeviceWdmGetDeviceObject(device)) {
            return None;
        }
        let object = wdf!(WdfDeviceGetFileObject(device, object));
        if object.is_null() { None } else { FILE.get(object).cloned() }
    }
}
