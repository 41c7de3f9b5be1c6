//! The system calls, as Windows makes them.
//!
//! They are the native ones, because Win32 turns several statuses into one error code. Every file is
//! asynchronous, because Windows runs the requests on a synchronous file one at a time.

use std::os::windows::io::{AsRawHandle, FromRawHandle, IntoRawHandle, OwnedHandle};
use std::ptr::{self, NonNull, null, null_mut};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use ibal_abi::{DEVICE_PATH, ntstatus};
use windows_sys::Wdk::Foundation::OBJECT_ATTRIBUTES;
use windows_sys::Wdk::Storage::FileSystem::{
    FILE_NON_DIRECTORY_FILE, FileIoCompletionNotificationInformation, NtCancelIoFileEx,
    NtCreateEvent, NtOpenFile, NtSetInformationFile,
};
use windows_sys::Wdk::System::IO::NtDeviceIoControlFile;
use windows_sys::Wdk::System::Threading::NtWaitForSingleObject;
use windows_sys::Win32::Foundation::{
    GENERIC_READ, GENERIC_WRITE, OBJ_CASE_INSENSITIVE, STATUS_TIMEOUT, UNICODE_STRING,
};
use windows_sys::Win32::System::IO::IO_STATUS_BLOCK;
use windows_sys::Win32::System::Kernel::{EVENT_TYPE, NotificationEvent, SynchronizationEvent};
use windows_sys::Win32::System::Threading::EVENT_ALL_ACCESS;

use crate::{Error, Overlapped, lock};

const FILE_SHARE_READ_AND_WRITE: u32 = 3;

fn check(status: i32) -> Result<(), i32> {
    if status >= 0 { Ok(()) } else { Err(status) }
}

/// Waits until a library's own thread has done its work, or has been killed by the exit of the process.
///
/// A plain join would hang in `DllMain` and in the drop of a thread-local, whose loader lock a thread needs to end.
pub fn join_thread(thread: JoinHandle<()>) {
    // 100 ms from now.
    let mut slice = -1_000_000;
    // SAFETY: the handle is open, and the limit outlives the call.
    let mut wait = || unsafe { NtWaitForSingleObject(thread.as_raw_handle(), false, &mut slice) };
    while wait() == STATUS_TIMEOUT && !thread.is_finished() {}
}

/// The process that calls the driver.
#[derive(Clone)]
pub struct Process;

impl Process {
    pub fn current() -> Result<Self, Error> {
        Ok(Self)
    }

    pub fn open_device(&self) -> Result<File, i32> {
        let mut path: Vec<u16> = DEVICE_PATH.replace(r"\\.\", r"\??\").encode_utf16().collect();
        let bytes = size_of_val(&*path) as u16;
        let name =
            UNICODE_STRING { Length: bytes, MaximumLength: bytes, Buffer: path.as_mut_ptr() };
        let attributes = OBJECT_ATTRIBUTES {
            Length: size_of::<OBJECT_ATTRIBUTES>() as u32,
            ObjectName: &name,
            Attributes: OBJ_CASE_INSENSITIVE,
            ..Default::default()
        };
        let mut handle = null_mut();
        // SAFETY: an open has ended when the call returns, and its handle is new.
        unsafe {
            check(NtOpenFile(
                &mut handle,
                GENERIC_READ | GENERIC_WRITE,
                &attributes,
                &mut IO_STATUS_BLOCK::default(),
                FILE_SHARE_READ_AND_WRITE,
                FILE_NON_DIRECTORY_FILE,
            ))?;
            Ok(File::new(Arc::new(OwnedHandle::from_raw_handle(handle))))
        }
    }

    pub fn create_event(&self) -> Result<Event, i32> {
        Event::new(SynchronizationEvent)
    }

    /// # Safety
    ///
    /// `overlapped` is valid until the request has ended.
    pub unsafe fn start_overlapped(
        &self,
        file: u64,
        code: u32,
        input: &[u8],
        overlapped: *mut Overlapped,
    ) -> i32 {
        // SAFETY: an `OVERLAPPED` begins with a status block. The request is buffered, and has no output.
        unsafe {
            (*overlapped).status = ntstatus::PENDING as usize;
            let event = (*overlapped).event;
            let status = NtDeviceIoControlFile(
                ptr::without_provenance_mut(file as usize),
                ptr::without_provenance_mut(event & !1),
                None,
                // This is what a completion port gives back. Without it no packet is sent.
                if event & 1 == 0 { overlapped.cast() } else { null() },
                overlapped.cast(),
                code,
                input.as_ptr().cast(),
                input.len() as u32,
                null_mut(),
                0,
            );
            // A call that fails by itself does not fill in the block.
            if status != ntstatus::PENDING {
                (*overlapped).status = status as usize;
            }
            status
        }
    }
}

/// # Safety
///
/// As for [`Overlapped::status`].
pub unsafe fn overlapped_status(overlapped: *mut Overlapped, waits: bool) -> i32 {
    // SAFETY: Windows may write the status at any time, and nothing writes the event.
    let (status, event) =
        unsafe { (AtomicUsize::from_ptr(&raw mut (*overlapped).status), (*overlapped).event & !1) };
    if waits && status.load(Acquire) as i32 == ntstatus::PENDING {
        // SAFETY: the call checks the handle.
        let waited =
            unsafe { NtWaitForSingleObject(ptr::without_provenance_mut(event), false, null_mut()) };
        if waited < 0 {
            return waited;
        }
    }
    status.load(Acquire) as i32
}

/// The device, open for asynchronous requests.
pub struct File {
    handle: Arc<OwnedHandle>,
    /// For synchronous requests. A thread-local one would use the default heap, which a provider's caller may be inside.
    spare_events: Mutex<Vec<Event>>,
}

impl File {
    fn new(handle: Arc<OwnedHandle>) -> Self {
        Self { handle, spare_events: Mutex::default() }
    }

    pub fn handle(&self) -> u64 {
        self.handle.as_raw_handle().addr() as u64
    }

    /// Leaves the file open, and gives its handle. A request that ends at once signals neither it nor its port.
    pub fn give_away(self) -> Result<u64, i32> {
        /// `FILE_SKIP_COMPLETION_PORT_ON_SUCCESS` and `FILE_SKIP_SET_EVENT_ON_HANDLE`.
        const MODES: u32 = 1 | 2;
        let file = Arc::into_inner(self.handle).ok_or(ntstatus::DEVICE_BUSY)?;
        // SAFETY: the handle is open, and this class takes 32 bits of flags and never pends.
        check(unsafe {
            NtSetInformationFile(
                file.as_raw_handle(),
                &mut IO_STATUS_BLOCK::default(),
                ptr::from_ref(&MODES).cast(),
                size_of_val(&MODES) as u32,
                FileIoCompletionNotificationInformation,
            )
        })?;
        Ok(file.into_raw_handle().addr() as u64)
    }

    /// Sends a request, waits for it, and gives the size of its output.
    pub fn ioctl(&self, code: u32, input: &[u8], output: &mut [u8]) -> Result<usize, i32> {
        let spare = lock(&self.spare_events).pop();
        let event = spare.map_or_else(|| Event::new(NotificationEvent), Ok)?;
        let mut block = IO_STATUS_BLOCK::default();
        let block = &raw mut block;
        // SAFETY: `finish` returns only once the request has ended, and all that it uses lives until then.
        let result =
            unsafe { finish(self.send(code, input, output, &event, block), &event, block) };
        lock(&self.spare_events).push(event);
        result
    }

    /// Sends a request, and returns once the driver has seen it. The end of this thread cancels it.
    pub fn start(&self, code: u32, input: &[u8], output_size: usize) -> Result<Pending, i32> {
        let (event, mut output) = (Event::new(NotificationEvent)?, vec![0; output_size]);
        let block = NonNull::from(Box::leak(Box::default()));
        // SAFETY: both are on the heap, and `Pending` neither touches nor frees them until the request has ended.
        let sent = unsafe { self.send(code, input, &mut output, &event, block.as_ptr()) };
        Ok(Pending { file: Self::new(self.handle.clone()), event, block, output, sent })
    }

    /// Cancels every request that is waiting on this file.
    pub fn cancel(&self) {
        self.cancel_request(null());
    }

    /// Cancels the request that has this status block, or all if that is null. There may be none.
    fn cancel_request(&self, block: *const IO_STATUS_BLOCK) {
        // SAFETY: the handle is open, and `block` is only compared.
        unsafe {
            NtCancelIoFileEx(self.handle.as_raw_handle(), block, &mut IO_STATUS_BLOCK::default())
        };
    }

    /// Resets `event`, sends a request, and gives the status of the system call. That is
    /// `STATUS_PENDING` for every request that reaches KMDF, even one that has already ended.
    ///
    /// # Safety
    ///
    /// `output`, `event` and `block` must stay valid and unused until the request has ended.
    unsafe fn send(
        &self,
        code: u32,
        input: &[u8],
        output: &mut [u8],
        event: &Event,
        block: *mut IO_STATUS_BLOCK,
    ) -> i32 {
        let (Ok(input_size), Ok(output_size)) = (input.len().try_into(), output.len().try_into())
        else {
            return ntstatus::INVALID_PARAMETER;
        };
        // SAFETY: the requests are buffered, so the input is copied during the call. The caller keeps the rest.
        unsafe {
            NtDeviceIoControlFile(
                self.handle.as_raw_handle(),
                event.0.as_raw_handle(),
                None,
                null(),
                block,
                code,
                input.as_ptr().cast(),
                input_size,
                output.as_mut_ptr().cast(),
                output_size,
            )
        }
    }
}

/// Waits for a request to end, and gives the size of its output.
///
/// # Safety
///
/// [`File::send`] has returned `sent` for this event and this block.
unsafe fn finish(sent: i32, event: &Event, block: *const IO_STATUS_BLOCK) -> Result<usize, i32> {
    // A call that fails by itself neither sets the event nor fills in the block.
    check(sent)?;
    if sent == ntstatus::PENDING && event.wait(Duration::MAX) != Ok(true) {
        // Someone else has closed the event. Returning would free memory that Windows still writes to.
        std::process::abort();
    }
    // SAFETY: the request has ended, and has left its status in the block.
    unsafe { check((*block).Anonymous.Status).map(|()| (*block).Information) }
}

/// A request that may still be waiting. Dropping it cancels it.
pub struct Pending {
    file: File,
    event: Event,
    /// An owned `Box`, held as a pointer because Windows writes through its own copy.
    block: NonNull<IO_STATUS_BLOCK>,
    output: Vec<u8>,
    /// What [`File::send`] returned.
    sent: i32,
}

// SAFETY: `block` is owned, and any thread may wait for or cancel a request.
unsafe impl Send for Pending {}
// SAFETY: no method takes `&self`.
unsafe impl Sync for Pending {}

impl Pending {
    /// The output, or `None` if the time ran out.
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Vec<u8>>, i32> {
        if self.sent == ntstatus::PENDING && !self.event.wait(timeout)? {
            return Ok(None);
        }
        // SAFETY: these are the request's own.
        let returned = unsafe { finish(self.sent, &self.event, self.block.as_ptr())? };
        Ok(Some(self.output.get(..returned).ok_or(ntstatus::BUFFER_OVERFLOW)?.to_vec()))
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.file.cancel_request(self.block.as_ptr());
        // SAFETY: the request has ended when `finish` returns, so nothing else uses the box.
        unsafe {
            let _ = finish(self.sent, &self.event, self.block.as_ptr());
            drop(Box::from_raw(self.block.as_ptr()));
        }
    }
}

/// An event. Those of [`Process::create_event`] reset when a wait for them ends.
pub struct Event(OwnedHandle);

impl Event {
    fn new(kind: EVENT_TYPE) -> Result<Self, i32> {
        let mut handle = null_mut();
        // SAFETY: the attributes may be null, and the handle is new, so nothing else owns it.
        unsafe {
            check(NtCreateEvent(&mut handle, EVENT_ALL_ACCESS, null(), kind, false))?;
            Ok(Self(OwnedHandle::from_raw_handle(handle)))
        }
    }

    pub fn handle(&self) -> u64 {
        self.0.as_raw_handle().addr() as u64
    }

    /// Whether the event was set in time.
    pub fn wait(&self, timeout: Duration) -> Result<bool, i32> {
        // A negative time counts from now, in units of 100 ns.
        let mut limit =
            (timeout < super::FOREVER).then(|| -(timeout.as_nanos().div_ceil(100) as i64));
        let limit = limit.as_mut().map_or(null_mut(), ptr::from_mut);
        // SAFETY: the handle is open, and the limit is null or outlives the call.
        let status = unsafe { NtWaitForSingleObject(self.0.as_raw_handle(), false, limit) };
        check(status).map(|()| status != STATUS_TIMEOUT)
    }
}
