//! A process that uses the device.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc as StdArc, Mutex};

use access_layer::resource::Secured;
use al_ioctl::{
    Buffers, Caller, File, NtStatus, Outcome, PendedRequest, ProcessId, Server, UserEvent,
};
use complib_kmode::host::passive;
use complib_kmode::mem::{Arc, Box, Tag};
use complib_kmode::{Passive, unsize};
use ibal_abi::request::{Bind, BindFileIn, BindIn};
use ibal_abi::{HasStatus, Request, VERSION, ntstatus};
use verbs::{Memory, OrNoMemory, Status};
use zerocopy::IntoBytes;

use crate::memory::AddressSpace;
use crate::request::{Pended, Sent};

const TAG: Tag = Tag::new(b"Edge");

enum Object {
    File(Arc<File>, Vec<Sent>),
    Event(StdArc<AtomicU64>),
    Closed,
}

/// A process with its memory and handles. It exits when it is dropped.
pub struct Process {
    server: Arc<Server>,
    /// Its ID, which no other process has had.
    pub id: ProcessId,
    administrator: bool,
    /// Whether its requests are those of a 32-bit program.
    pub is_32_bit: bool,
    /// Its memory.
    pub memory: AddressSpace,
    /// Handle N is at index N - 1.
    objects: Mutex<Vec<Object>>,
}

impl Process {
    /// The handle of the first file opened.
    pub const MAIN: u64 = 1;

    /// A process with nothing open.
    pub fn new(server: &Arc<Server>, administrator: bool) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(4);
        let id = ProcessId(NEXT_ID.fetch_add(4, SeqCst));
        Self {
            server: server.clone(),
            id,
            administrator,
            is_32_bit: false,
            memory: AddressSpace::default(),
            objects: Mutex::default(),
        }
    }

    /// An administrator's process whose file [`MAIN`](Self::MAIN) is bound.
    pub fn bound(server: &Arc<Server>) -> Self {
        let process = Self::new(server, true);
        process
            .send::<Bind>(process.open().expect("open"), &BindIn { version: VERSION })
            .wait()
            .expect("BIND");
        process
    }

    /// Opens a file.
    pub fn open(&self) -> verbs::Result<u64> {
        Ok(self.insert(Object::File(
            File::open(passive(), &self.server, self.id, self.administrator)?,
            Vec::new(),
        )))
    }

    /// Opens a file, and gives it a role with the BIND_x request `R`.
    pub fn open_as<R: Request<Input = BindFileIn>>(&self) -> u64 {
        let h_file = self.open().expect("open");
        self.send::<R>(Self::MAIN, &BindFileIn { h_file }).wait().expect(R::NAME);
        h_file
    }

    /// Makes an event, and gives its handle and the count of how often it has been set.
    pub fn event(&self) -> (u64, StdArc<AtomicU64>) {
        let count = StdArc::<AtomicU64>::default();
        (self.insert(Object::Event(count.clone())), count)
    }

    /// Closes a handle. A file's pended requests are cancelled.
    pub fn close(&self, handle: u64) {
        if let Some(Object::File(file, requests)) =
            self.with(handle, |object| Some(std::mem::replace(object, Object::Closed)))
        {
            requests.iter().for_each(Sent::cancel);
            file.cleanup(passive());
        }
    }

    /// Maps zeroed memory, and gives its address.
    pub fn map(&self, length: usize, writable: bool) -> u64 {
        self.memory.map(length, writable)
    }

    /// Reads mapped memory.
    pub fn read(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.memory.find(address, length, false).expect("mapped").bytes().read(&mut bytes).unwrap();
        bytes
    }

    /// Writes mapped memory, even if the access layer may not.
    pub fn write(&self, address: u64, bytes: &[u8]) {
        self.memory
            .find(address, bytes.len(), false)
            .expect("mapped")
            .unprotected()
            .write(bytes)
            .unwrap();
    }

    /// Sends any bytes as a request, without waiting.
    pub fn ioctl(&self, file: u64, code: u32, input: &[u8], output_len: usize) -> Sent {
        let request = Sent::default();
        let Some(target) = self.file(file) else {
            request.finish_at_once(ntstatus::INVALID_HANDLE, &[]);
            return request;
        };
        let mut bytes = input.to_vec();
        bytes.resize(input.len().max(output_len), 0xCD);
        let mut thread = Thread {
            process: self,
            file,
            request: request.clone(),
            code,
            output_len,
            pended: false,
        };
        let outcome = target.ioctl(
            passive(),
            &mut thread,
            code,
            Buffers { bytes: &mut bytes, input_len: input.len(), output_len },
        );
        assert_eq!(
            outcome == Outcome::Pended,
            thread.pended,
            "ioctl {code:#x} misreports whether it pended"
        );
        if let Outcome::Done { status, length } = outcome {
            request.finish_at_once(status, &bytes[..output_len][..length]);
        }
        request
    }

    /// Sends a request of fixed size, without waiting.
    pub fn send<R: Request>(&self, file: u64, input: &R::Input) -> Sent {
        self.ioctl(file, R::CODE, input.as_bytes(), size_of::<R::Output>())
    }

    /// Runs a verb on [`MAIN`](Self::MAIN).
    #[track_caller]
    pub fn verb<R: Request<Output: HasStatus>>(
        &self,
        input: &R::Input,
    ) -> verbs::Result<R::Output> {
        let output: R::Output = self.send::<R>(Self::MAIN, input).output().expect(R::NAME);
        output.status().map(|()| output)
    }

    fn insert(&self, object: Object) -> u64 {
        let mut objects = self.objects.lock().unwrap();
        objects.push(object);
        objects.len() as u64
    }

    fn with<T>(&self, handle: u64, action: impl FnOnce(&mut Object) -> Option<T>) -> Option<T> {
        action(self.objects.lock().unwrap().get_mut(usize::try_from(handle.checked_sub(1)?).ok()?)?)
    }

    fn file(&self, handle: u64) -> Option<Arc<File>> {
        self.with(handle, |object| {
            if let Object::File(file, _) = object { Some(file.clone()) } else { None }
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.server.process_exited(passive(), self.id);
        assert!(
            self.memory.locks() == 0 || std::thread::panicking(),
            "a process exits with pages locked"
        );
        let handles = self.objects.lock().unwrap().len() as u64;
        (1..=handles).for_each(|handle| self.close(handle));
    }
}

struct SecuredRange {
    is_released: bool,
}

impl Secured for SecuredRange {
    fn release(&mut self, _: Passive) {
        assert!(!std::mem::replace(&mut self.is_released, true), "a range is released twice");
    }
}

impl Drop for SecuredRange {
    fn drop(&mut self) {
        assert!(self.is_released || std::thread::panicking(), "a range stays secured");
    }
}

/// A thread of the process, inside an ioctl.
struct Thread<'a> {
    process: &'a Process,
    file: u64,
    request: Sent,
    code: u32,
    output_len: usize,
    pended: bool,
}

impl Caller for Thread<'_> {
    fn process(&self) -> ProcessId {
        self.process.id
    }

    fn is_32_bit(&self) -> bool {
        assert!(!self.pended, "a pended request is used");
        self.process.is_32_bit
    }

    fn has_completion_port(&self) -> bool {
        false
    }

    fn read(&self, _: Passive, address: u64, buffer: &mut [u8]) -> verbs::Result<()> {
        let view = self.process.memory.find(address, buffer.len(), false);
        view.ok_or(Status::InvalidPermission)?.bytes().read(buffer).unwrap();
        Ok(())
    }

    fn write(&self, _: Passive, address: u64, bytes: &[u8]) -> verbs::Result<()> {
        assert!(!self.pended, "a write after the request may have completed");
        let view = self.process.memory.find(address, bytes.len(), true);
        view.ok_or(Status::InvalidPermission)?.unprotected().write(bytes).unwrap();
        Ok(())
    }

    fn lock(
        &self,
        _: Passive,
        address: u64,
        length: u32,
        writable: bool,
    ) -> verbs::Result<Arc<dyn Memory>> {
        self.process.memory.lock(address, length, writable)
    }

    fn secure(
        &self,
        _: Passive,
        address: u64,
        length: u64,
        writable: bool,
    ) -> verbs::Result<Box<dyn Secured>> {
        let view = self.process.memory.find(address, length as usize, writable);
        view.ok_or(Status::InvalidPermission)?;
        let room = Box::try_new_uninit(TAG).or_no_memory()?;
        Ok(unsize!(Box::write(room, SecuredRange { is_released: false }) => dyn Secured))
    }

    fn file(&self, _: Passive, handle: u64) -> Option<Arc<File>> {
        self.process.file(handle)
    }

    fn event(&self, _: Passive, handle: u64) -> verbs::Result<Box<dyn UserEvent>> {
        let count = self.process.with(handle, |object| {
            if let Object::Event(count) = object { Some(count.clone()) } else { None }
        });
        let event =
            Box::try_new(TAG, Event(count.ok_or(Status::InvalidParameter)?)).or_no_memory()?;
        Ok(unsize!(event => dyn UserEvent))
    }

    fn pend(&mut self, _: Passive) -> Result<Box<dyn PendedRequest>, NtStatus> {
        assert!(!self.pended, "a request is pended twice");
        let room = Box::try_new_uninit(TAG).map_err(|_| ntstatus::NO_MEMORY)?;
        let pended = Box::write(
            room,
            Pended {
                request: self.request.clone(),
                code: self.code,
                output_len: self.output_len,
                claimed: false,
            },
        );
        self.pended = true;
        let listed = self.process.with(self.file, |object| {
            let Object::File(_, requests) = object else { return None };
            requests.retain(|request| request.outcome().is_none());
            requests.push(self.request.clone());
            Some(())
        });
        if listed.is_none() {
            self.request.cancel();
        }
        Ok(unsize!(pended => dyn PendedRequest))
    }
}

struct Event(StdArc<AtomicU64>);

impl UserEvent for Event {
    fn set(&self) {
        self.0.fetch_add(1, SeqCst);
    }
}
