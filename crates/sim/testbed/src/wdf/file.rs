//! Files: create, cleanup and close, from the I/O manager down to the driver's callbacks.

use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, MutexGuard};

use super::init::{CANNOT_USE_FS_CONTEXTS, FileConfig};
use super::object::{Body, Object, look_up};
use super::{irp, queue, request};
use crate::flow::{Exit, Flow, Ptr, bug_check, require};
use crate::host::guarded;
use crate::nt::object::{self as nt, Kind};
use crate::nt::text::CountedString;
use crate::nt::{Thread, security};
use crate::routine::{Routine, routines};
use crate::{Mode, Status, UNINITIALIZED};

pub(super) const FUNCTIONS: &[Routine] = routines! {
    WdfDeviceGetFileObject: DISPATCH => from_wdm,
    WdfFileObjectGetDevice: DISPATCH => device_of,
    WdfFileObjectWdmGetFileObject: DISPATCH => to_wdm,
};

const IO_TYPE_FILE: u64 = 5;
/// Of `FILE_OBJECT::Waiters`.
const WAITERS_OFFSET: u64 = 0x70;
/// Another driver's device, for tests that hand the driver a file that is not its own.
const FOREIGN_DEVICE: &str = r"\\.\nul";

/// What the I/O manager and the framework keep behind a `FILE_OBJECT`.
pub(crate) struct File {
    pub(super) device: Arc<Object>,
    /// The `WDFFILEOBJECT`, if the device wants them. Set once the create has succeeded.
    object: OnceLock<Option<Arc<Object>>>,
    /// Held throughout each request on a synchronous file.
    serializer: Option<Mutex<()>>,
    /// How many threads wait for that.
    waiters: Mutex<u32>,
}

/// Opens `path` in the thread's process, and returns the handle. `pause` runs once the I/O manager
/// has let the open in, before the framework hears of it.
pub(crate) fn open(thread: &Thread<'_>, path: &str, mode: Mode, pause: impl FnOnce()) -> Flow<u64> {
    let kernel = thread.kernel;
    let wdm = if path.eq_ignore_ascii_case(FOREIGN_DEVICE) {
        let wdm = kernel.objects.create(kernel, Kind::ForeignFile)?;
        let foreign = u64::from_ne_bytes([UNINITIALIZED; 8]);
        Ptr::at(wdm.body).write([IO_TYPE_FILE, foreign, 0, foreign, foreign])?;
        wdm
    } else {
        create(thread, kernel.namespace.resolve(path)?, mode, pause)?
    };
    let handle = thread.process.handles.insert(&wdm, 0);
    wdm.release(thread).map(|()| handle)
}

/// `IoGetDeviceObjectPointer`. It closes its handle, so the file is cleaned up but stays open.
pub(crate) fn open_for_driver(
    thread: &Thread<'_>,
    name: Ptr<CountedString>,
    _access: u32,
    file: Ptr<u64>,
    device: Ptr<u64>,
) -> Flow<Status> {
    let target = thread.kernel.namespace.resolve(&name.text()?)?;
    device.write(target.device()?.wdm.body)?;
    let wdm = create(thread, target, Mode::Overlapped, || ())?;
    wdm.lend();
    let handles = &thread.kernel.processes.system.handles;
    handles.close(thread, handles.insert(&wdm, 0))?;
    file.write(wdm.body)?;
    wdm.release(thread).map(|()| Status::SUCCESS)
}

fn create(
    thread: &Thread<'_>,
    device_object: Arc<Object>,
    mode: Mode,
    pause: impl FnOnce(),
) -> Flow<Arc<nt::Object>> {
    let (kernel, device) = (thread.kernel, device_object.device()?);
    let mut state = device.state.lock();
    require(state.ready && !state.deleted, Status::NO_SUCH_DEVICE)?;
    // KMDF always sets FILE_DEVICE_SECURE_OPEN, so a trailing name does not escape this check.
    security::check_open(thread, device.wdm.dacl.lock().as_ref().ok_or(Status::ACCESS_DENIED)?)?;
    device.count_references(&mut state, 1)?;
    device.wdm.retain();
    MutexGuard::unlocked(&mut state, pause);
    if state.deleted && state.open_files == 0 {
        bug_check!(Exception, "an open reaches a control device that the framework has destroyed")
    }
    state.open_files += 1;
    drop(state);

    let serializer = (mode == Mode::Synchronous).then(Mutex::default);
    let file = File {
        device: Arc::clone(&device_object),
        object: OnceLock::new(),
        serializer,
        waiters: Mutex::default(),
    };
    let wdm = kernel.objects.create(kernel, Kind::File(file))?;
    Ptr::at(wdm.body).write([IO_TYPE_FILE, device.wdm.body])?;
    Ptr::at(wdm.body + WAITERS_OFFSET).write(0_u32)?;
    let mut created = None;
    if let Some((config, attributes)) = device.init.files {
        let object =
            Object::create(kernel, Body::File { wdm: wdm.body }, attributes, device_object.handle)?;
        let status = request::create_file(thread, config.create, &device_object, &object)?;
        if !status.is_success() {
            object.delete(thread)?;
            wdm.release(thread)?;
            return Err(Exit::Failed(status));
        }
        created = Some(object);
    }
    if let Kind::File(file) = &wdm.kind {
        file.object.get_or_init(|| created);
    }
    Ok(wdm)
}

impl File {
    pub(super) fn object(&self) -> Option<&Arc<Object>> {
        self.object.get()?.as_ref()
    }

    /// Waits for the turn of a request, on a synchronous file whose `FILE_OBJECT` is at `wdm`.
    pub(super) fn take_turn(&self, wdm: u64) -> Option<MutexGuard<'_, ()>> {
        let serializer = self.serializer.as_ref()?;
        let count = |change| {
            let mut waiters = self.waiters.lock();
            *waiters = waiters.wrapping_add_signed(change);
            guarded::write(wdm + WAITERS_OFFSET, &waiters.to_ne_bytes());
        };
        serializer.try_lock().or_else(|| {
            count(1);
            let turn = serializer.lock();
            count(-1);
            Some(turn)
        })
    }

    fn notify(&self, thread: &Thread<'_>, name: &str, callback: fn(&FileConfig) -> u64) -> Flow {
        if let Some((object, (config, _))) = self.object().zip(self.device.device()?.init.files) {
            thread.optional_callback(name, callback(&config), &[object.handle])?;
        }
        Ok(())
    }

    /// The last handle is closing.
    pub fn clean_up(&self, thread: &Thread<'_>) -> Flow {
        let limit = thread.kernel.config.hang_limit;
        let turn = self.serializer.as_ref().map(|serializer| serializer.try_lock_for(limit));
        if let Some(None) = turn {
            bug_check!(Hang, "a synchronous file is closed while a request on it is pended")
        }
        self.notify(thread, "EvtFileCleanup", |config| config.cleanup)?;
        queue::flush_file(thread, crate::nt::key(self))
    }

    /// The last reference has gone. After a failed create the driver hears nothing.
    pub fn close(&self, thread: &Thread<'_>) -> Flow {
        self.notify(thread, "EvtFileClose", |config| config.close)?;
        self.object().map_or(Ok(()), |object| object.delete(thread))?;
        let device = self.device.device()?;
        let mut state = device.state.lock();
        state.open_files -= 1;
        let device_is_done = state.deleted && state.open_files == 0;
        drop(state);
        if device_is_done {
            self.device.delete(thread)?;
        }
        device.count_references(&mut device.state.lock(), -1)?;
        device.wdm.release(thread)
    }
}

fn device_of(thread: &Thread<'_>, handle: u64) -> Flow<u64> {
    let object = look_up(thread, handle)?;
    match object.body {
        Body::File { .. } => Ok(object.parent()),
        _ => object.wrong_type("WDFFILEOBJECT"),
    }
}

fn to_wdm(thread: &Thread<'_>, handle: u64) -> Flow<u64> {
    let object = look_up(thread, handle)?;
    match object.body {
        Body::File { wdm } => Ok(wdm),
        _ => object.wrong_type("WDFFILEOBJECT"),
    }
}

/// The framework believes a file's `FsContext`, whichever driver put it there.
fn from_wdm(thread: &Thread<'_>, handle: u64, wdm: u64) -> Flow<u64> {
    // The usual case needs no shared table.
    if let Some(object) = irp::file_object(thread, handle, wdm) {
        return Ok(object);
    }
    let (device, wdm) = (look_up(thread, handle)?, thread.kernel.objects.at(wdm)?);
    let trusting = device
        .device()?
        .init
        .files
        .is_some_and(|(config, _)| config.class != CANNOT_USE_FS_CONTEXTS);
    match &wdm.kind {
        Kind::File(file) if trusting || file.device.handle == handle => {
            Ok(file.object().map_or(0, |object| object.handle))
        }
        _ if trusting => bug_check!(WdfHandle, "the file belongs to another driver"),
        _ => Ok(0),
    }
}
