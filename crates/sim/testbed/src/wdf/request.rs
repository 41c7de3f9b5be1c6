//! Requests, from the system call that makes one to its completion.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::{Mutex, MutexGuard};

use super::file::File;
use super::irp::{self, Location, Work};
use super::object::{Body, Object, look_up, was_handle};
use super::queue;
use crate::flow::{Flow, Ptr, bug_check, require};
use crate::host::{Block, guarded, valgrind};
use crate::nt::object::{Kind, Use};
use crate::nt::pool::{FREED, GUARD, GUARD_SIZE};
use crate::nt::process::Process;
use crate::nt::{Kernel, Patience, Thread, USER_MODE, key};
use crate::routine::{Routine, routines};
use crate::{IoStatus, Rule, Status, UNINITIALIZED};

pub(super) const FUNCTIONS: &[Routine] = routines! {
    WdfRequestGetParameters: DISPATCH => parameters,
    WdfRequestGetRequestorMode: DISPATCH => requestor_mode,
    WdfRequestIsFrom32BitProcess: DISPATCH => is_from_32_bit_process,
    WdfRequestGetFileObject: DISPATCH => file_object,
    WdfRequestRetrieveInputBuffer: DISPATCH => input_buffer,
    WdfRequestRetrieveOutputBuffer: DISPATCH => output_buffer,
    WdfRequestComplete: DISPATCH => complete,
    WdfRequestCompleteWithInformation: DISPATCH => complete_with_information,
};

const TYPE_CREATE: u64 = 0;
const TYPE_DEVICE_CONTROL: u64 = 14;
const PARAMETERS_SIZE: u16 = 40;
const METHOD_NEITHER: u32 = 3;
const FACILITY_MASK: i32 = 0x0FFF_0000;
const FACILITY_FRAMEWORK: i32 = 0x0020_0000;
/// A larger system buffer exceeds the caller's pool quota.
const MAX_BUFFER: usize = 256 << 20;

/// The arguments of `DeviceIoControl`, whose input is known to be readable.
#[derive(Clone, Copy)]
pub(crate) struct Ioctl {
    pub code: u32,
    pub input: u64,
    pub input_length: usize,
    pub output_length: usize,
}

/// The system buffer, guard bytes, and then room for the output once the request is complete.
struct Buffer {
    block: Block,
    length: usize,
}

impl Buffer {
    fn new(ioctl: &Ioctl) -> Result<Self, Status> {
        let length = ioctl.input_length.max(ioctl.output_length);
        let block = (length <= MAX_BUFFER)
            .then(|| Block::new(length + GUARD_SIZE + ioctl.output_length, 16));
        let block = block.flatten().ok_or(Status::INSUFFICIENT_RESOURCES)?;
        if !guarded::copy(block.address(), ioctl.input, ioctl.input_length) {
            return Err(Status::ACCESS_VIOLATION);
        }
        block.fill(ioctl.input_length..length, UNINITIALIZED);
        block.fill(length..length + GUARD_SIZE, GUARD);
        let at = |offset: usize| block.address() + offset as u64;
        valgrind::mark_undefined(at(ioctl.input_length)..at(length));
        Ok(Self { block, length })
    }

    /// Under valgrind, checks the bytes that cross between the process and the driver.
    fn check_defined(&self, kernel: &Kernel, code: u32, direction: &str, length: usize) {
        if let Some(offset) = valgrind::first_undefined(self.block.address(), length) {
            let detail = format!("byte {offset} of the {direction} of ioctl {code:#x}");
            kernel.record(Rule::Undefined, detail);
        }
    }

    fn output(&self) -> u64 {
        self.block.address() + (self.length + GUARD_SIZE) as u64
    }

    /// Takes the output, and poisons what the driver saw.
    fn retire(&self, returned: usize) -> Flow {
        if !self.block.holds_only(self.length..self.length + GUARD_SIZE, GUARD) {
            bug_check!(Request, "the request's buffer was overrun")
        }
        guarded::copy(self.output(), self.block.address(), returned);
        self.block.fill(0..self.length, FREED);
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Place {
    /// The framework has not seen it yet.
    Irp,
    CallerContext,
    Queued(u64),
    Driver,
    /// Its cleanup callback is running, and its caller does not know yet.
    Completing,
    Completed(IoStatus),
}

pub(super) struct State {
    pub place: Place,
    pub cancelled: bool,
    /// Someone may be waiting for the completion.
    pended: bool,
    /// Holds off the file's close while the request is pended.
    file: Option<Use>,
    /// The last of the parameters in the framework's stack location.
    type3_input: u64,
    /// What the system call returned.
    start_status: Status,
}

pub(crate) struct Request {
    pub process: u64,
    pub(super) is_32_bit: bool,
    /// Identifies the [`File`].
    pub file: u64,
    pub(super) device: u64,
    pub(super) file_object: u64,
    /// `None` for a create request.
    ioctl: Option<(Ioctl, Buffer)>,
    pub(super) state: Mutex<State>,
}

impl Object {
    #[inline]
    pub(super) fn request(&self) -> Flow<&Request> {
        match &self.body {
            Body::Request(request) => Ok(request),
            _ => self.wrong_type("WDFREQUEST"),
        }
    }

    /// The result of a request, if it is complete.
    pub fn outcome(&self) -> Option<IoStatus> {
        match self.request().ok()?.state.lock().place {
            Place::Completed(outcome) => Some(outcome),
            _ => None,
        }
    }

    /// What the system call that made a request returned.
    pub fn start_status(&self) -> Option<Status> {
        Some(self.request().ok()?.state.lock().start_status)
    }

    /// Waits for a request. Gives `None` if the time runs out.
    pub fn await_outcome(&self, kernel: &Kernel, patience: Patience<'_>) -> Flow<Option<IoStatus>> {
        let mut state = self.request()?.state.lock();
        if let Place::Completed(outcome) = state.place {
            return Ok(Some(outcome));
        }
        state.pended = true;
        drop(state);
        kernel.wait(key(self), patience, || Ok(self.outcome().is_some()))?;
        Ok(self.outcome())
    }

    /// Copies the `returned` bytes of a completed ioctl to `output`.
    pub fn deliver(&self, kernel: &Kernel, output: u64, returned: usize) -> bool {
        let Body::Request(Request { ioctl: Some((ioctl, buffer)), .. }) = &self.body else {
            return false;
        };
        if !buffer.block.holds_only(0..buffer.length, FREED) {
            let detail =
                format!("the buffer of ioctl {:#x} was written after its completion", ioctl.code);
            kernel.record(Rule::Request, detail);
        }
        guarded::copy(output, buffer.output(), returned)
    }
}

#[inline]
fn new_request(kernel: &Kernel, device: &Object, request: Request) -> Flow<Arc<Object>> {
    Object::create(kernel, Body::Request(request), device.device()?.init.requests, 0)
}

fn new_state(place: Place) -> Mutex<State> {
    let start_status = Status::PENDING;
    Mutex::new(State {
        place,
        cancelled: false,
        pended: false,
        file: None,
        type3_input: 0,
        start_status,
    })
}

/// Runs `EvtDeviceFileCreate`, if there is one, and waits for its answer.
pub(super) fn create_file(
    thread: &Thread<'_>,
    callback: u64,
    device: &Object,
    file: &Object,
) -> Flow<Status> {
    if callback == 0 {
        return Ok(Status::SUCCESS);
    }
    let request = Request {
        process: thread.process.id,
        is_32_bit: thread.process.is_32_bit.load(SeqCst),
        file: 0,
        device: device.handle,
        file_object: file.handle,
        ioctl: None,
        state: new_state(Place::Driver),
    };
    let request = new_request(thread.kernel, device, request)?;
    let arguments = [device.handle, request.handle, file.handle];
    thread.in_critical_region(|| thread.callback("EvtDeviceFileCreate", callback, &arguments))?;
    await_cancelled(thread.kernel, &request)?;
    Ok(request.outcome().map_or(Status::UNSUCCESSFUL, |outcome| outcome.status))
}

impl Ioctl {
    /// Hands the ioctl to the driver. On a synchronous file it also waits for the completion.
    pub fn start(
        self,
        kernel: &Arc<Kernel>,
        process: &Process,
        handle: u64,
    ) -> Result<Arc<Object>, Status> {
        let _metered = kernel.ioctls.enter();
        let _call = process.begin_call()?;
        let shared = process.handles.get(handle)?;
        let result = match &shared.object().kind {
            Kind::File(file) => self.dispatch(kernel, process, file, &shared),
            Kind::ForeignFile => Err(Status::INVALID_DEVICE_REQUEST),
            _ => Err(Status::OBJECT_TYPE_MISMATCH),
        };
        if let Some(closed_meanwhile) = shared.end() {
            kernel.enter(process, &[], |thread| closed_meanwhile.release(thread))?;
        }
        result
    }

    fn dispatch(
        self,
        kernel: &Arc<Kernel>,
        process: &Process,
        file: &File,
        shared: &Use,
    ) -> Result<Arc<Object>, Status> {
        let turn = file.take_turn(shared.object().body);
        let (device, file_object) = (&file.device, file.object());
        let buffer = Buffer::new(&self)?;
        buffer.check_defined(kernel, self.code, "input", self.input_length);
        let has_buffer = buffer.length > 0 && self.code & 3 != METHOD_NEITHER;
        let system_buffer = if has_buffer { buffer.block.address() } else { 0 };
        let request = Request {
            process: process.id,
            is_32_bit: process.is_32_bit.load(SeqCst),
            file: key(file),
            device: device.handle,
            file_object: file_object.map_or(0, |object| object.handle),
            ioctl: Some((self, buffer)),
            state: new_state(Place::Irp),
        };
        let object =
            new_request(kernel, device, request).map_err(|_| Status::INSUFFICIENT_RESOURCES)?;
        kernel.enter(process, &[&object, file_object.unwrap_or(device), device], |thread| {
            let location = Location {
                major: irp::DEVICE_CONTROL,
                parameters: [
                    self.output_length as u64,
                    self.input_length as u64,
                    self.code.into(),
                    0,
                ],
                file: shared.object().body,
                ..Location::default()
            };
            let work = Work::Ioctl { request: Arc::clone(&object), system_buffer };
            let mut status = match irp::preprocess(thread, device, location, work)? {
                Some(status) => status,
                None => present(thread, device, &object, &location)?,
            };
            let state = &object.request()?.state;
            let mut locked = state.lock();
            if !matches!(locked.place, Place::Completed(_)) {
                locked.file = Some(shared.clone());
            }
            drop(locked);
            if turn.is_some()
                && let Some(outcome) = object.await_outcome(kernel, Patience::Forever)?
            {
                status = outcome.status;
            }
            state.lock().start_status = status;
            Ok(())
        })?;
        Ok(object)
    }
}

/// `FxPkgIo::Dispatch`. It marks the IRP as pending before the driver sees the request, so even one
/// that is refused at once gives `STATUS_PENDING`.
pub(super) fn present(
    thread: &Thread<'_>,
    device: &Object,
    object: &Arc<Object>,
    location: &Location,
) -> Flow<Status> {
    let mut state = object.request()?.state.lock();
    (state.place, state.type3_input) = (Place::CallerContext, location.parameters[3]);
    drop(state);
    let callback = device.device()?.init.in_caller_context;
    if callback != 0 {
        let arguments = [device.handle, object.handle];
        thread
            .in_critical_region(|| thread.callback("EvtIoInCallerContext", callback, &arguments))?;
    } else if queue::enqueue(thread, device.handle, object.handle).is_err() {
        let status = Status::INVALID_DEVICE_REQUEST;
        return complete(thread, object.handle, status).map(|()| status);
    }
    Ok(Status::PENDING)
}

pub(super) fn find(kernel: &Kernel, wanted: impl Fn(&Request) -> bool) -> Vec<Arc<Object>> {
    let is_wanted =
        |object: &Object| matches!(&object.body, Body::Request(request) if wanted(request));
    let mut requests = kernel.framework.objects.filter(is_wanted);
    requests.retain(|request| request.outcome().is_none());
    requests
}

/// `IoCancelIrp`. A request that the driver holds only gets a flag.
pub(crate) fn cancel(thread: &Thread<'_>, object: &Arc<Object>) -> Flow {
    object.request()?.state.lock().cancelled = true;
    queue::cancel_if_queued(thread, object)
}

/// Cancels the incomplete requests that are `wanted`, and returns them.
pub(crate) fn cancel_requests(
    thread: &Thread<'_>,
    wanted: impl Fn(&Request) -> bool,
) -> Flow<Vec<Arc<Object>>> {
    let requests = find(thread.kernel, wanted);
    requests.iter().try_for_each(|request| cancel(thread, request))?;
    Ok(requests)
}

/// Waits for a request that the driver has no excuse to keep.
pub(crate) fn await_cancelled(kernel: &Kernel, object: &Object) -> Flow {
    if object
        .await_outcome(kernel, Patience::from_timeout(Some(kernel.config.hang_limit)))?
        .is_some()
    {
        return Ok(());
    }
    match &object.request()?.ioctl {
        Some((ioctl, _)) => {
            bug_check!(RequestNeverCompleted, "ioctl {:#x} of an exiting process", ioctl.code)
        }
        None => bug_check!(RequestNeverCompleted, "a create request"),
    }
}

/// In KMDF's order: the cleanup callback, the IRP's completion, and then the object's release.
pub(super) fn finish<'a>(
    thread: &Thread<'_>,
    object: &'a Arc<Object>,
    mut state: MutexGuard<'a, State>,
    outcome: IoStatus,
) -> Flow {
    if object.has_cleanup() {
        state.place = Place::Completing;
        MutexGuard::unlocked(&mut state, || object.clean_up(thread))?;
    }
    if let Some((ioctl, buffer)) = &object.request()?.ioctl {
        buffer.check_defined(thread.kernel, ioctl.code, "output", outcome.returned);
        buffer.retire(outcome.returned)?;
    }
    state.place = Place::Completed(outcome);
    let pended = state.pended;
    // The I/O manager never closes a file from inside a completion.
    if let Some(file) = state.file.take().and_then(Use::end) {
        thread.kernel.defer(move |worker| file.release(worker));
    }
    drop(state);
    object.let_go(thread)?;
    if pended {
        thread.kernel.sleepers.wake(key::<Object>(object));
    }
    Ok(())
}

fn complete(thread: &Thread<'_>, handle: u64, status: Status) -> Flow {
    complete_with_information(thread, handle, status, 0)
}

fn complete_with_information(
    thread: &Thread<'_>,
    handle: u64,
    status: Status,
    information: usize,
) -> Flow {
    let object = match look_up(thread, handle) {
        Err(_) if was_handle(handle) => bug_check!(RequestCompletedTwice, "{handle:#x} is gone"),
        found => found?,
    };
    let request = object.request()?;
    let state = request.state.lock();
    match state.place {
        Place::Completing | Place::Completed(_) => {
            bug_check!(RequestCompletedTwice, "{handle:#x} is complete")
        }
        Place::Queued(_) => bug_check!(Request, "the request belongs to a queue"),
        _ if status == Status::PENDING => bug_check!(Request, "completed with STATUS_PENDING"),
        _ => {}
    }
    let status = if status.0 & FACILITY_MASK == FACILITY_FRAMEWORK {
        Status::INVALID_DEVICE_REQUEST
    } else {
        status
    };
    finish(thread, &object, state, outcome_of(request, status, information)?)
}

/// Completes an ioctl that never became a `WDFREQUEST`.
pub(super) fn complete_irp(
    thread: &Thread<'_>,
    object: &Arc<Object>,
    status: Status,
    information: usize,
) -> Flow {
    if object.has_cleanup() {
        bug_check!(Unmodelled, "the testbed would call a request's cleanup callback for an IRP")
    }
    let request = object.request()?;
    finish(thread, object, request.state.lock(), outcome_of(request, status, information)?)
}

fn outcome_of(request: &Request, status: Status, information: usize) -> Flow<IoStatus> {
    let mut returned = 0;
    if let Some((ioctl, _)) = request.ioctl.as_ref().filter(|_| !status.is_error()) {
        if information > ioctl.output_length {
            bug_check!(
                Request,
                "{information} bytes returned in a buffer of {}",
                ioctl.output_length
            )
        }
        returned = information;
    }
    Ok(IoStatus { status, returned })
}

/// Runs `read` on a request that the driver owns.
#[inline]
fn inspect<R>(thread: &Thread<'_>, handle: u64, read: impl FnOnce(&Request) -> Flow<R>) -> Flow<R> {
    let object = look_up(thread, handle)?;
    let request = object.request()?;
    if !matches!(request.state.lock().place, Place::CallerContext | Place::Driver) {
        bug_check!(Request, "the request is queued or complete, and so is not the driver's")
    }
    read(request)
}

fn parameters(thread: &Thread<'_>, handle: u64, result: Ptr<[u64; 5]>) -> Flow {
    if result.field::<u16>(0).read()? != PARAMETERS_SIZE {
        bug_check!(Parameter, "WDF_REQUEST_PARAMETERS has the wrong size")
    }
    let header = |kind: u64| u64::from(PARAMETERS_SIZE) | kind << 32;
    inspect(thread, handle, |request| match request.ioctl {
        Some((Ioctl { code, input_length, output_length, .. }, _)) => result.write([
            header(TYPE_DEVICE_CONTROL),
            output_length as u64,
            input_length as u64,
            code.into(),
            request.state.lock().type3_input,
        ]),
        None => result.write([header(TYPE_CREATE), 0, 0, 0, 0]),
    })
}

fn requestor_mode(thread: &Thread<'_>, handle: u64) -> Flow<u8> {
    inspect(thread, handle, |_| Ok(USER_MODE))
}

fn is_from_32_bit_process(thread: &Thread<'_>, handle: u64) -> Flow<u8> {
    inspect(thread, handle, |request| Ok(request.is_32_bit.into()))
}

fn file_object(thread: &Thread<'_>, handle: u64) -> Flow<u64> {
    inspect(thread, handle, |request| Ok(request.file_object))
}

#[inline]
fn retrieve_buffer(
    thread: &Thread<'_>,
    handle: u64,
    length_of: fn(&Ioctl) -> usize,
    (minimum, address, length): (usize, Ptr<u64>, Ptr<usize>),
) -> Flow<Status> {
    address.write(0)?;
    length.write_optional(0)?;
    inspect(thread, handle, |request| {
        let (ioctl, buffer) = request.ioctl.as_ref().ok_or(Status::INVALID_DEVICE_REQUEST)?;
        require(length_of(ioctl) > 0, Status::BUFFER_TOO_SMALL)?;
        require(ioctl.code & 3 != METHOD_NEITHER, Status::INVALID_DEVICE_REQUEST)?;
        require(length_of(ioctl) >= minimum, Status::BUFFER_TOO_SMALL)?;
        address.write(buffer.block.address())?;
        length.write_optional(length_of(ioctl)).map(|()| Status::SUCCESS)
    })
}

fn input_buffer(
    thread: &Thread<'_>,
    handle: u64,
    minimum: usize,
    address: Ptr<u64>,
    length: Ptr<usize>,
) -> Flow<Status> {
    retrieve_buffer(thread, handle, |ioctl| ioctl.input_length, (minimum, address, length))
}

fn output_buffer(
    thread: &Thread<'_>,
    handle: u64,
    minimum: usize,
    address: Ptr<u64>,
    length: Ptr<usize>,
) -> Flow<Status> {
    retrieve_buffer(thread, handle, |ioctl| ioctl.output_length, (minimum, address, length))
}
