//! The files of one instance, and typed requests on them.

use std::marker::PhantomData;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use iba::verbs::Status;
use ibal_abi::request::{self, BindFileIn, CepWaitAny, GetCompCbInfo, GetMiscCbInfo};
use ibal_abi::{HasStatus, Request, ntstatus};
use zerocopy::{FromBytes, IntoBytes};

use crate::callbacks::{self, Callbacks};
use crate::sender::Sender;
use crate::{Error, Result, lock, os};

/// The address that the driver is given for memory that it reads or writes during a request.
pub fn address_of<T: ?Sized>(memory: *const T) -> u64 {
    memory.cast::<u8>().expose_provenance() as u64
}

/// Names the request that a status came from.
pub fn failed<R: Request>(status: Status) -> Error {
    Error::Verb { request: R::NAME, status }
}

/// One open handle to the device.
pub struct File(os::File);

impl File {
    fn open(process: &os::Process) -> Result<Self> {
        process.open_device().map(Self).map_err(|status| match status {
            ntstatus::OBJECT_NAME_NOT_FOUND
            | ntstatus::NO_SUCH_DEVICE
            | ntstatus::DELETE_PENDING => Error::NotLoaded,
            _ => Error::request("opening the device", status),
        })
    }

    /// Opens another file, and gives it the role that `R` stands for.
    fn bind<R: Request<Input = BindFileIn>>(&self, process: &os::Process) -> Result<Self> {
        let file = Self::open(process)?;
        self.request::<R>(&BindFileIn { h_file: file.0.handle() })?;
        Ok(file)
    }

    /// Sends a request of variable length, and gives the size of its output.
    pub fn bytes<R: Request>(&self, input: &[u8], output: &mut [u8]) -> Result<usize> {
        self.0.ioctl(R::CODE, input, output).map_err(|status| Error::request(R::NAME, status))
    }

    /// Sends a request whose input has a variable length.
    pub fn request_with<R: Request>(&self, input: &[u8]) -> Result<R::Output> {
        let mut output = R::Output::default();
        if self.bytes::<R>(input, output.as_mut_bytes())? != size_of::<R::Output>() {
            return Err(Error::BadAnswer(R::NAME));
        }
        Ok(output)
    }

    /// Sends a request and waits for its output.
    pub fn request<R: Request>(&self, input: &R::Input) -> Result<R::Output> {
        self.request_with::<R>(input.as_bytes())
    }

    /// Like [`Self::request`], and a failure status in the output is an error too.
    pub fn verb<R: Request<Output: HasStatus>>(&self, input: &R::Input) -> Result<R::Output> {
        let output = self.request::<R>(input)?;
        output.status().map_err(failed::<R>)?;
        Ok(output)
    }

    /// Sends a request that waits in the driver for something to happen. The end of this thread cancels it.
    pub fn start<R: Request>(&self, input: &R::Input) -> Result<Pending<R::Output>> {
        self.start_with::<R>(input.as_bytes())
    }

    /// Like [`Self::start`], with any bytes as the input.
    pub fn start_with<R: Request>(&self, input: &[u8]) -> Result<Pending<R::Output>> {
        let inner = self.0.start(R::CODE, input, size_of::<R::Output>());
        let inner = inner.map_err(|status| Error::request(R::NAME, status))?;
        Ok(Pending { inner, name: R::NAME, output: PhantomData })
    }

    /// Cancels every request that is waiting on this file.
    pub fn cancel(&self) {
        self.0.cancel();
    }
}

/// A request that may still be waiting. Dropping it cancels it.
pub struct Pending<Output> {
    inner: os::Pending,
    name: &'static str,
    output: PhantomData<fn() -> Output>,
}

impl<Output: FromBytes> Pending<Output> {
    /// The output, or `None` if the time ran out.
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Output>> {
        let bytes = self.inner.wait(timeout).map_err(|status| Error::request(self.name, status))?;
        bytes
            .map(|bytes| Output::read_from_bytes(&bytes).map_err(|_| Error::BadAnswer(self.name)))
            .transpose()
    }
}

/// An instance in the driver. It ends when the last object that was made in it is dropped.
pub struct Session {
    /// Delivers asynchronous events.
    pub misc: Callbacks<GetMiscCbInfo>,
    completions: Mutex<Option<Arc<Callbacks<GetCompCbInfo>>>>,
    connections: Mutex<Option<Arc<Callbacks<CepWaitAny>>>>,
    sender: Mutex<Sender>,
    /// The file that carries PnP requests.
    pub pnp: File,
    /// The first file, which carries the verbs. It is declared after the others so that it closes last.
    pub main: File,
    pub process: os::Process,
    /// Held while an object is destroyed. Whoever finds an object already gone then knows that the
    /// cascade that took it has finished, and that the adapter has let go of its memory.
    pub destroying: Mutex<()>,
}

impl Session {
    pub fn open(process: os::Process) -> Result<Self> {
        let main = File::open(&process)?;
        main.request::<request::Bind>(&request::BindIn { version: ibal_abi::VERSION }).map_err(
            |error| match error {
                Error::Request { ntstatus: ntstatus::INVALID_PARAMETER, .. } => Error::WrongVersion,
                other => other,
            },
        )?;
        Ok(Self {
            misc: Callbacks::start(
                main.bind::<request::BindMisc>(&process)?,
                callbacks::misc_context,
            )?,
            completions: Mutex::default(),
            connections: Mutex::default(),
            sender: Mutex::new(Sender::new()),
            pnp: main.bind::<request::BindPnp>(&process)?,
            main,
            process,
            destroying: Mutex::default(),
        })
    }

    /// Starts a request on the first file that the end of the calling thread does not cancel.
    pub fn start_detached<R: Request<Input: Send> + 'static>(
        self: &Arc<Self>,
        input: R::Input,
    ) -> Result<Pending<R::Output>> {
        // The call consumes the clone before `run` returns, so the sender never drops the session.
        let session = self.clone();
        lock(&self.sender).run(move || session.main.start::<R>(&input))
    }

    /// Delivers completion callbacks, from a thread that starts when it is first needed.
    pub fn completions(&self) -> Result<Arc<Callbacks<GetCompCbInfo>>> {
        self.on_demand::<request::BindCq, _>(&self.completions, |record| Some(record.cq_context))
    }

    /// Ends the completion callbacks of an adapter's queues, and waits for one that is running.
    pub fn end_completions(&self, adapter: u64) {
        let callbacks = lock(&self.completions).clone();
        if let Some(callbacks) = callbacks {
            callbacks.end_routes_of(adapter);
        }
    }

    /// Delivers the events of connection endpoints, likewise.
    pub fn connections(&self) -> Result<Arc<Callbacks<CepWaitAny>>> {
        self.on_demand::<request::BindCm, _>(&self.connections, |record| Some(record.cid.into()))
    }

    fn on_demand<Role: Request<Input = BindFileIn>, R: Request<Input = ()> + 'static>(
        &self,
        slot: &Mutex<Option<Arc<Callbacks<R>>>>,
        context_of: fn(&R::Output) -> Option<u64>,
    ) -> Result<Arc<Callbacks<R>>> {
        let mut slot = lock(slot);
        if let Some(callbacks) = &*slot {
            return Ok(callbacks.clone());
        }
        let file = self.main.bind::<Role>(&self.process)?;
        Ok(slot.insert(Arc::new(Callbacks::start(file, context_of)?)).clone())
    }
}
