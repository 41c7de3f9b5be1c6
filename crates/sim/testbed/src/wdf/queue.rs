//! The manual default queue of a control device. A request's own state says that it is queued.

use std::sync::Arc;

use zerocopy::FromBytes;

use super::object::{Allowed, Attributes, Body, Object, look_up};
use super::request::{self, Place};
use crate::Status;
use crate::flow::{Flow, Ptr, bug_check, require};
use crate::nt::{DISPATCH, Thread};
use crate::routine::{Routine, routines};

pub(super) const FUNCTIONS: &[Routine] = routines! {
    WdfIoQueueCreate: DISPATCH => create [fallible],
    WdfDeviceGetDefaultQueue: DISPATCH => default_queue,
    WdfDeviceEnqueueRequest: DISPATCH => enqueue [fallible],
    WdfIoQueueRetrieveFoundRequest: DISPATCH => retrieve,
};

const DISPATCH_MANUAL: u32 = 3;

/// `WDF_IO_QUEUE_CONFIG`.
#[derive(FromBytes)]
#[repr(C)]
struct QueueConfig {
    _size: u32,
    dispatch_type: u32,
    _power_managed: u32,
    _allow_empty: u8,
    is_default: u8,
    request_handlers: [u64; 5],
    _stop_and_resume: [u64; 2],
    cancelled_on_queue: u64,
    presented_limit: u32,
    _driver: u64,
}

fn create(
    thread: &Thread<'_>,
    handle: u64,
    config: Ptr<QueueConfig>,
    attributes: Ptr<Attributes>,
    result: Ptr<u64>,
) -> Flow<Status> {
    let (object, attributes) = (
        look_up(thread, handle)?,
        attributes.validated(Allowed { parent: true, constraints: true })?,
    );
    let (device, config) = (object.device()?, config.sized()?);
    require((1..=DISPATCH_MANUAL).contains(&config.dispatch_type), Status::INVALID_PARAMETER)?;
    if !device.is_control() || config.dispatch_type != DISPATCH_MANUAL || config.is_default == 0 {
        bug_check!(Unmodelled, "the testbed models only a control device's manual default queue")
    }
    require(
        config.request_handlers == [0; 5] && config.presented_limit == 0,
        Status::INVALID_PARAMETER,
    )?;
    require([0, handle].contains(&attributes.parent), Status::INVALID_DEVICE_REQUEST)?;
    let mut state = device.state.lock();
    require(!state.ready, Status::INVALID_DEVICE_STATE)?;
    require(state.default_queue == 0, Status::UNSUCCESSFUL)?;
    state.default_queue = Object::create(
        thread.kernel,
        Body::Queue { on_cancel: config.cancelled_on_queue },
        attributes,
        handle,
    )?
    .handle;
    result.write_optional(state.default_queue).map(|()| Status::SUCCESS)
}

fn default_queue(thread: &Thread<'_>, device: u64) -> Flow<u64> {
    Ok(look_up(thread, device)?.device()?.state.lock().default_queue)
}

pub(super) fn enqueue(thread: &Thread<'_>, device: u64, handle: u64) -> Flow<Status> {
    let (queue, object) = (default_queue(thread, device)?, look_up(thread, handle)?);
    let request = object.request()?;
    let mut state = request.state.lock();
    if state.place != Place::CallerContext || request.device != device {
        bug_check!(Request, "the request is not in this device's EvtIoInCallerContext")
    }
    require(queue != 0, Status::INVALID_DEVICE_REQUEST)?;
    state.place = Place::Queued(queue);
    let cancelled = state.cancelled;
    drop(state);
    if cancelled {
        request::cancel(thread, &object)?;
    }
    Ok(Status::SUCCESS)
}

/// Once the framework has cancelled a request, only a reference keeps its handle valid for this.
fn retrieve(thread: &Thread<'_>, queue: u64, handle: u64, result: Ptr<u64>) -> Flow<Status> {
    let (queue, object) = (look_up(thread, queue)?, look_up(thread, handle)?);
    if !matches!(queue.body, Body::Queue { .. }) {
        return queue.wrong_type("WDFQUEUE");
    }
    result.write(0)?;
    let mut state = object.request()?.state.lock();
    require(state.place == Place::Queued(queue.handle), Status::NOT_FOUND)?;
    state.place = Place::Driver;
    result.write(handle).map(|()| Status::SUCCESS)
}

/// The driver hears of it only if it has seen the request before. The callback may come at up to
/// dispatch level, so here it always does.
pub(super) fn cancel_if_queued(thread: &Thread<'_>, object: &Arc<Object>) -> Flow {
    let request = object.request()?;
    let mut state = request.state.lock();
    let Place::Queued(queue) = state.place else { return Ok(()) };
    let presented = look_up(thread, request.device)?.device()?.init.in_caller_context != 0;
    match look_up(thread, queue)?.body {
        Body::Queue { on_cancel } if on_cancel != 0 && presented => {
            state.place = Place::Driver;
            drop(state);
            let irql = thread.raise(DISPATCH)?;
            thread.callback("EvtIoCanceledOnQueue", on_cancel, &[queue, object.handle])?;
            thread.lower(irql)
        }
        _ => request::finish(thread, object, state, Status::CANCELLED.into()),
    }
}

/// Cancels a file's queued requests. Those that the driver holds are its own affair.
pub(super) fn flush_file(thread: &Thread<'_>, file: u64) -> Flow {
    let requests = request::find(thread.kernel, |request| request.file == file);
    requests.iter().try_for_each(|request| cancel_if_queued(thread, request))
}
