//! Requests that wait. They lie in a manual queue, so the framework owns the race between
//! cancelling one and taking it out again.

use core::ptr::{self, null_mut};
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Release};

use al_ioctl::PendedRequest;
use complib_kmode::OrBug;
use ibal_abi::extension;
use wdk_sys::_WDF_IO_QUEUE_DISPATCH_TYPE::WdfIoQueueDispatchManual;
use wdk_sys::_WDF_REQUEST_TYPE::WdfRequestTypeDeviceControl;
use wdk_sys::_WDF_TRI_STATE::WdfFalse;
use wdk_sys::{
    NTSTATUS, PWDFDEVICE_INIT, STATUS_CANCELLED, STATUS_INVALID_DEVICE_REQUEST,
    WDF_IO_QUEUE_CONFIG, WDF_NO_OBJECT_ATTRIBUTES, WDF_REQUEST_PARAMETERS, WDFDEVICE, WDFDEVICE__,
    WDFQUEUE, WDFQUEUE__, WDFREQUEST, WDFREQUEST__,
};

use crate::irp::Irp;
use crate::status::{Result, check};
use crate::wdf::{Context, Handle};

/// Whether a pended request has been cancelled.
static CANCELLED: Context<AtomicBool> = Context::new(c"Cancelled");

/// Has the framework's requests delivered here.
///
/// # Safety
///
/// `init` is the control device's, before `WdfDeviceCreate`.
pub unsafe fn configure(init: PWDFDEVICE_INIT) {
    let mut attributes = CANCELLED.attributes(None);
    // SAFETY: as the caller promises.
    unsafe {
        wdf!(WdfDeviceInitSetRequestAttributes(init, &raw mut attributes));
        wdf!(WdfDeviceInitSetIoInCallerContextCallback(init, Some(arrived)));
    }
}

/// Creates the queue of pended requests.
///
/// # Safety
///
/// `device` is the control device, before it has finished initialising.
pub unsafe fn create_queue(device: WDFDEVICE) -> Result {
    let mut config = sized!(WDF_IO_QUEUE_CONFIG {
        DispatchType: WdfIoQueueDispatchManual,
        PowerManaged: WdfFalse,
        DefaultQueue: true.into(),
        EvtIoCanceledOnQueue: Some(cancelled),
    });
    // SAFETY: as the caller promises.
    check(unsafe {
        wdf!(WdfIoQueueCreate(device, &raw mut config, WDF_NO_OBJECT_ATTRIBUTES, null_mut()))
    })
}

/// Completes a request that has returned `length` bytes.
///
/// # Safety
///
/// The driver owns `request`, and does not use it again except through a reference.
pub unsafe fn complete(request: WDFREQUEST, status: NTSTATUS, length: usize) {
    // SAFETY: as the caller promises.
    unsafe { wdf!(WdfRequestCompleteWithInformation(request, status, length as u64)) }
}

/// Queues a buffered ioctl. Gives the status for its dispatch routine, and the request unless the
/// framework had no memory for one and has failed the IRP.
pub fn pend(irp: Irp) -> (NTSTATUS, Option<Pended>) {
    let mut pended = None;
    let place: *mut Option<Pended> = &raw mut pended;
    // The framework calls `arrived` before it returns. A buffered ioctl does not use this parameter.
    let status =
        irp.pass_changed(|next| next.Parameters.DeviceIoControl.Type3InputBuffer = place.cast());
    (status, pended)
}

unsafe extern "C" fn arrived(device: WDFDEVICE, request: WDFREQUEST) {
    let mut parameters = sized!(WDF_REQUEST_PARAMETERS {});
    // SAFETY: the request is ours until the queue accepts it, and the references in `pended` keep the
    // handles valid after that. An ioctl reaches the framework only through `pend`, which is below
    // us on this stack.
    unsafe {
        wdf!(WdfRequestGetParameters(request, &raw mut parameters));
        if parameters.Type != WdfRequestTypeDeviceControl {
            return complete(request, STATUS_INVALID_DEVICE_REQUEST, 0);
        }
        CANCELLED.put(request, AtomicBool::new(false));
        let ioctl = parameters.Parameters.DeviceIoControl;
        let mut pended = Pended {
            request: Reference::new(request),
            queue: Reference::new(wdf!(WdfDeviceGetDefaultQueue(device))),
            _device: Reference::new(device),
            place: Place::Gone,
            cut_to: extension::is_own(ioctl.IoControlCode).then_some(ioctl.OutputBufferLength),
        };
        // The IRP is marked as pending by now, so to its sender a failure is like a cancellation.
        match check(wdf!(WdfDeviceEnqueueRequest(device, request))) {
            Ok(()) => pended.place = Place::Queued,
            Err(failure) => abandon(request, failure.0),
        }
        *ioctl.Type3InputBuffer.cast() = Some(pended);
    }
}

/// The sender has cancelled a queued request, or has closed its file.
unsafe extern "C" fn cancelled(_: WDFQUEUE, request: WDFREQUEST) {
    // SAFETY: the framework has taken the request out of the queue and given it to us.
    unsafe { abandon(request, STATUS_CANCELLED) }
}

/// Completes a request of ours behind the back of its [`Pended`].
unsafe fn abandon(request: WDFREQUEST, status: NTSTATUS) {
    // SAFETY: as the caller promises.
    unsafe {
        if let Some(flag) = CANCELLED.get(request) {
            flag.store(true, Release);
        }
        complete(request, status, 0);
    }
}

/// The output buffer of a request that the driver owns, if it holds `length` bytes.
unsafe fn output_buffer(request: WDFREQUEST, length: usize) -> Result<*mut u8> {
    let mut start = null_mut();
    // SAFETY: the request is ours.
    check(unsafe {
        wdf!(WdfRequestRetrieveOutputBuffer(request, length, &raw mut start, null_mut()))
    })?;
    Ok(start.cast())
}

/// Keeps the handle and context of a framework object valid, even once it is deleted.
struct Reference<T>(Handle<T>);

impl<T> Reference<T> {
    unsafe fn new(object: *mut T) -> Self {
        // SAFETY: the caller's object is live.
        unsafe { wdf!(WdfObjectReferenceActual(object.cast(), null_mut(), 0, ptr::null())) };
        Self(Handle(object))
    }

    fn get(&self) -> *mut T {
        self.0.0
    }
}

impl<T> Drop for Reference<T> {
    fn drop(&mut self) {
        // SAFETY: this ends the reference that `new` took.
        unsafe { wdf!(WdfObjectDereferenceActual(self.get().cast(), null_mut(), 0, ptr::null())) }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    /// In the queue, unless it has been cancelled.
    Queued,
    /// Out of the queue, and ours to complete.
    Owned,
    /// Not ours to complete.
    Gone,
}

pub struct Pended {
    request: Reference<WDFREQUEST__>,
    queue: Reference<WDFQUEUE__>,
    /// Dropped last. The framework frees a request to a list in its device, yet keeps a deleted
    /// device only until its last file closes, which the request's completion allows.
    _device: Reference<WDFDEVICE__>,
    place: Place,
    /// The size of the output buffer, if that may be shorter than the output.
    cut_to: Option<usize>,
}

impl PendedRequest for Pended {
    fn is_cancelled(&self) -> bool {
        // SAFETY: the reference keeps the context, which was filled before the request was queued.
        unsafe { CANCELLED.get(self.request.get()) }.is_some_and(|flag| flag.load(Acquire))
    }

    fn unmark_cancelable(&mut self) -> bool {
        if self.place == Place::Queued {
            let (queue, request, mut owned) = (self.queue.get(), self.request.get(), null_mut());
            // SAFETY: both handles are referenced. A request that has left the queue is not found.
            let found =
                unsafe { wdf!(WdfIoQueueRetrieveFoundRequest(queue, request, &raw mut owned)) };
            self.place = if check(found).is_ok() { Place::Owned } else { Place::Gone };
        }
        self.place == Place::Owned
    }

    fn complete(&mut self, status: NTSTATUS, output: &[u8]) {
        if !self.unmark_cancelable() {
            return;
        }
        self.place = Place::Gone;
        let request = self.request.get();
        let output = self.cut_to.and_then(|size| output.get(..size)).unwrap_or(output);
        // SAFETY: the request is ours, and its buffer is checked to hold the output.
        unsafe {
            if !output.is_empty() {
                match output_buffer(request, output.len())
                    .or_bug("an answer does not fit its request")
                {
                    Ok(buffer) => buffer.copy_from_nonoverlapping(output.as_ptr(), output.len()),
                    Err(failure) => return complete(request, failure.0, 0),
                }
            }
            complete(request, status, output.len());
        }
    }
}

impl Drop for Pended {
    fn drop(&mut self) {
        self.complete(STATUS_CANCELLED, &[]);
    }
}
