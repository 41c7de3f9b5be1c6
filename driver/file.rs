//! The files of the control device.

use al_ioctl::{File, HasWaiters};
use complib_kmode::mem::{Arc, Box, Vec, unsize};
use complib_kmode::sync::Mutex;
use complib_kmode::{OrBug, Passive};
use wdk_sys::_WDF_FILEOBJECT_CLASS::WdfFileObjectWdfCanUseFsContext;
use wdk_sys::_WDF_TRI_STATE::WdfFalse;
use wdk_sys::ntddk::{KeEnterCriticalRegion, KeLeaveCriticalRegion};
use wdk_sys::{
    FILE_OBJECT, PWDFDEVICE_INIT, WDF_FILEOBJECT_CONFIG, WDFDEVICE, WDFDEVICE__, WDFFILEOBJECT,
    WDFOBJECT, WDFREQUEST,
};

use crate::entry::Driver;
use crate::irp::Irp;
use crate::process::{self, Object, Process};
use crate::status::{Result, status_of};
use crate::wdf::{Context, Handle};
use crate::{TAG, pended};

static FILE: Context<Opened> = Context::new(c"File");

struct Opened {
    file: Arc<File>,
    /// The file knows its opener by ID, and a duplicate of its handle may outlive that. The reference
    /// keeps Windows from giving the ID to another process.
    _opener: Process,
}

/// Each control device that has files, and how many. A deleted one lasts until its last file closes,
/// so a program that outlives a restart of the bus has files on several.
pub struct OpenFiles(Mutex<Vec<(Handle<WDFDEVICE__>, usize)>>);

impl OpenFiles {
    pub fn new() -> Self {
        Self(Mutex::new(Vec::new(TAG)))
    }

    /// How many files of `device` the driver has accepted, and not yet seen closed.
    pub fn count(&self, passive: Passive, device: WDFDEVICE) -> usize {
        let devices = self.0.lock(passive);
        devices.iter().find(|(known, _)| known.0 == device).map_or(0, |&(_, count)| count)
    }

    /// The file behind any file object, if it was opened on a control device.
    pub fn find(&self, passive: Passive, object: &Object<FILE_OBJECT>) -> Option<Arc<File>> {
        let (devices, object) = (self.0.lock(passive), object.as_ptr());
        // SAFETY: a listed device is live, and the reference keeps the file from being closed. The
        // framework reads the object's `FsContext` as its own, which is right only for our files.
        unsafe {
            let device = (devices.iter().map(|(device, _)| device.0)).find(|&device| {
                wdf!(WdfDeviceWdmGetDeviceObject(device)) == (*object).DeviceObject
            })?;
            of_object(wdf!(WdfDeviceGetFileObject(device, object))).cloned()
        }
    }

    fn add(&self, passive: Passive, device: WDFDEVICE) -> Result {
        let mut devices = self.0.lock(passive);
        match devices.iter_mut().find(|(known, _)| known.0 == device) {
            Some((_, count)) => *count += 1,
            None => devices.try_push((Handle(device), 1))?,
        }
        Ok(())
    }

    fn remove(&self, passive: Passive, device: WDFDEVICE) {
        let mut devices = self.0.lock(passive);
        let entry = devices.iter_mut().find(|(known, _)| known.0 == device);
        if let Some((_, count)) = entry.or_bug("a file is closed that was not counted") {
            *count -= 1;
        }
        devices.retain(|&(_, count)| count > 0);
    }
}

/// Has files opened and closed here.
///
/// # Safety
///
/// `init` is the control device's, before `WdfDeviceCreate`.
pub unsafe fn configure(init: PWDFDEVICE_INIT) {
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

/// The file on which a process has sent `irp` to the control device.
///
/// # Safety
///
/// The result is not used once the driver has let go of the IRP.
pub unsafe fn of_irp<'a>(device: WDFDEVICE, irp: &Irp) -> Option<&'a Arc<File>> {
    // SAFETY: an IRP keeps its file from being closed.
    unsafe { of_object(wdf!(WdfDeviceGetFileObject(device, irp.location().FileObject))) }
}

unsafe fn of_object<'a>(object: WDFFILEOBJECT) -> Option<&'a Arc<File>> {
    // SAFETY: the caller keeps the file from being closed.
    if object.is_null() { None } else { unsafe { FILE.get(object) }.map(|it| &it.file) }
}

unsafe extern "C" fn open(device: WDFDEVICE, request: WDFREQUEST, object: WDFFILEOBJECT) {
    // SAFETY: the framework calls this at passive level, in the opener's thread. Nothing else can
    // reach the file before the request, which is ours, is completed.
    unsafe {
        let passive = Passive::assume();
        let administrator = process::is_administrator(passive);
        let opened = Driver::get().and_then(|driver| {
            let file = File::open(passive, &driver.server, process::current(), administrator)?;
            file.watch_waiters(waiters_of(object)?);
            driver.control.files.add(passive, device)?;
            FILE.put(object, Opened { file, _opener: Process::current() });
            Ok(())
        });
        pended::complete(request, status_of(opened), 0);
    }
}

/// # Safety
///
/// The result is not called after the cleanup of `object`.
unsafe fn waiters_of(object: WDFFILEOBJECT) -> Result<Box<HasWaiters>> {
    let handle = Handle(object);
    let test = move || {
        // The whole handle, which unlike its pointer can go to another thread.
        let handle = &handle;
        // SAFETY: the file is open, as the caller promises. The I/O manager changes the count at any time.
        unsafe {
            let file = wdf!(WdfFileObjectWdmGetFileObject(handle.0));
            (&raw const (*file).Waiters).read_volatile() != 0
        }
    };
    Ok(unsize!(Box::try_new(TAG, test)? => HasWaiters))
}

/// This comes outside a critical region. The access layer may count on one, since
/// a thread that was suspended while it holds an object would hold up that adapter's removal.
unsafe extern "C" fn last_handle_closed(object: WDFFILEOBJECT) {
    // SAFETY: the framework calls this at passive level, before `closed`.
    unsafe {
        if let Some(file) = of_object(object) {
            KeEnterCriticalRegion();
            file.cleanup(Passive::assume());
            KeLeaveCriticalRegion();
        }
    }
}

unsafe extern "C" fn closed(object: WDFOBJECT) {
    // SAFETY: this is the file's last callback, so no request or reference names it any more. For a
    // file that `open` accepted, it comes from the close, which is at passive level.
    unsafe {
        if let (Some(_file), Ok(driver)) = (FILE.take(object), Driver::get()) {
            driver
                .control
                .files
                .remove(Passive::assume(), wdf!(WdfFileObjectGetDevice(object.cast())));
        }
    }
}
