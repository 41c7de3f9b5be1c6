//! The system calls, as the testbed plays them.

use std::cell::RefCell;
use std::net::Ipv4Addr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use ibal_abi::{DEVICE_PATH, ntstatus};
use testbed::{Account, Handle, Machine, Mode, Status};

use super::{FOREVER, exit};
use crate::hosted::{Hosted, Plan};
use crate::{Error, attach};

fn failure(status: Status) -> i32 {
    exit::hold_if_exiting();
    status.0
}

fn checked<T>(status: Status, value: T) -> Result<T, i32> {
    if status.is_success() { Ok(value) } else { Err(failure(status)) }
}

/// The process that calls the driver.
#[derive(Clone)]
pub enum Process {
    /// Its machine is inside this program.
    Local {
        inner: testbed::Process,
        /// The machine that the library booted, which runs as long as anything uses it.
        _machine: Option<Arc<Machine>>,
    },
    Attached(Arc<attach::Client>),
}

impl From<testbed::Process> for Process {
    fn from(inner: testbed::Process) -> Self {
        Self::Local { inner, _machine: None }
    }
}

impl Process {
    /// A process on the one machine that runs `$IBBUS_SYS`, which is booted if it is not running.
    pub fn current() -> Result<Self, Error> {
        if Hosted::get().is_some() || Plan::has_address_in_environment() {
            let hosted = Hosted::get_or_boot(|| Plan::from_environment(None))?;
            return Ok(hosted.program().0);
        }
        let mut running = exit::running();
        let machine = match running.upgrade() {
            Some(machine) => machine,
            None => {
                let plan = Plan::from_environment(None)?;
                testbed::make_room_for_signal_handlers();
                Arc::new(plan.boot_alone()?)
            }
        };
        *running = Arc::downgrade(&machine);
        Ok(Self::Local { inner: machine.spawn(Account::Administrator), _machine: Some(machine) })
    }

    pub fn attach(address: Ipv4Addr) -> Result<Self, Error> {
        Ok(Self::Attached(attach::Client::connect(address)?.into()))
    }

    #[inline]
    pub(super) fn local(&self) -> Result<&testbed::Process, i32> {
        match self {
            Self::Local { inner, .. } => Ok(inner),
            Self::Attached(_) => Err(ntstatus::INVALID_DEVICE_REQUEST),
        }
    }

    pub fn open_device(&self) -> Result<File, i32> {
        let handle = match self {
            Self::Local { inner, .. } => {
                inner.open(DEVICE_PATH, Mode::Overlapped).map_err(failure)?
            }
            Self::Attached(client) => Handle(client.open()?),
        };
        Ok(File(Owned { process: self.clone(), handle }))
    }

    /// Lets the packets that have arrived interrupt a thread that spins, as they would on Windows. The host would
    /// otherwise have to find a processor for the testbed's receive thread.
    #[inline]
    pub(crate) fn take_interrupts(&self) {
        _ = self.local().map(testbed::Process::poll_network);
    }

    /// Follows that, in a thread that is about to block.
    pub(crate) fn stop_taking_interrupts(&self) {
        _ = self.local().map(testbed::Process::stop_polling_network);
    }

    pub fn create_event(&self) -> Result<Event, i32> {
        Ok(Event(Owned { process: self.clone(), handle: self.local()?.create_event(false) }))
    }
}

struct Owned {
    process: Process,
    handle: Handle,
}

impl Drop for Owned {
    fn drop(&mut self) {
        match &self.process {
            // This fails only after the process has exited, which closed the handle.
            Process::Local { inner, .. } => _ = inner.close(self.handle),
            Process::Attached(client) => client.close(self.handle.0),
        }
    }
}

/// The device, open for overlapped requests.
pub struct File(Owned);

impl File {
    pub fn handle(&self) -> u64 {
        self.0.handle.0
    }

    /// Leaves the file open, and gives its handle.
    pub fn give_away(mut self) -> Result<u64, i32> {
        self.0.process.local()?;
        // No handle is null, so the drop closes nothing.
        Ok(std::mem::replace(&mut self.0.handle, Handle(0)).0)
    }

    /// Sends a request, waits for it, and gives the size of its output.
    pub fn ioctl(&self, code: u32, input: &[u8], output: &mut [u8]) -> Result<usize, i32> {
        let process = match &self.0.process {
            Process::Local { inner, .. } => inner,
            Process::Attached(client) => return client.ioctl(self.handle(), code, input, output),
        };
        let done = process.ioctl(self.0.handle, code, input, output);
        if done.status == Status::PROCESS_IS_TERMINATING {
            // Waits for the exit that has begun, so that the caller may free the memory that the driver had locked.
            process.exit();
        }
        checked(done.status, done.returned)
    }

    /// Sends a request, and returns once the driver has seen it. The end of this thread cancels a local one.
    pub fn start(&self, code: u32, input: &[u8], output_size: usize) -> Result<Pending, i32> {
        let process = match &self.0.process {
            Process::Local { inner, .. } => inner,
            Process::Attached(client) => {
                return client
                    .start(self.handle(), code, input, output_size)
                    .map(Pending::Attached);
            }
        };
        let request = process.start_ioctl(self.0.handle, code, input, output_size);
        Ok(Pending::Local(until_thread_ends(request)))
    }

    /// Cancels every request that is waiting on this file. There may be none.
    pub fn cancel(&self) {
        match &self.0.process {
            Process::Local { inner, .. } => _ = inner.cancel_io(self.0.handle),
            Process::Attached(client) => client.cancel(self.handle()),
        }
    }
}

/// Has the end of this thread cancel `request`, as Windows does.
pub(super) fn until_thread_ends(request: testbed::Pending) -> Arc<testbed::Pending> {
    thread_local!(static STARTED: RefCell<Started> = RefCell::default());
    let request = Arc::new(request);
    // A thread-local value's destructor may get here after the list's.
    let _ = STARTED.try_with(|started| started.borrow_mut().add(&request));
    request
}

/// The requests that one thread has started.
#[derive(Default)]
struct Started(Vec<Weak<testbed::Pending>>);

impl Started {
    fn add(&mut self, request: &Arc<testbed::Pending>) {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|request| request.strong_count() > 0);
            self.0.reserve(self.0.len());
        }
        self.0.push(Arc::downgrade(request));
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        for request in self.0.iter().filter_map(Weak::upgrade) {
            drop(Pending::Local(request));
        }
    }
}

/// A request that may still be waiting. Dropping it cancels it.
pub enum Pending {
    Local(Arc<testbed::Pending>),
    Attached(attach::Request),
}

impl Pending {
    /// The output, or `None` if the time ran out.
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Vec<u8>>, i32> {
        match self {
            Self::Local(request) => (request.wait_timeout(timeout.min(FOREVER)))
                .map(|done| checked(done.status, done.output))
                .transpose(),
            Self::Attached(request) => request.wait(timeout),
        }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if let Self::Local(request) = self
            && !request.is_done()
        {
            request.cancel();
        }
    }
}

/// An event that resets when a wait for it ends.
pub struct Event(Owned);

impl Event {
    pub fn handle(&self) -> u64 {
        self.0.handle.0
    }

    /// Whether the event was set in time.
    pub fn wait(&self, timeout: Duration) -> Result<bool, i32> {
        self.0
            .process
            .local()?
            .wait_event(self.0.handle, Some(timeout.min(FOREVER)))
            .map_err(failure)
    }
}

/// Waits until a library's own thread has ended.
pub fn join_thread(thread: std::thread::JoinHandle<()>) {
    // A panic has been reported.
    let _ = thread.join();
}
