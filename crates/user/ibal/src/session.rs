//! The files and threads of one instance.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use ibal_abi::request::{
    BindCm, BindCq, BindFileIn, BindMisc, BindPnp, CepWaitAny, ReportCqEvents,
};
use ibal_sys::{File, MiscRecord, Process, SelfContained};

use crate::callbacks::Callbacks;
use crate::cm::Links;
use crate::io_thread::IoThread;
use crate::outlet::Outlet;
use crate::{Result, lock};

/// An instance in the driver. It ends when the last object that was made in it is dropped.
pub struct Session {
    /// Delivers asynchronous events.
    pub misc: Callbacks<MiscRecord>,
    completions: Mutex<Option<Arc<Callbacks<()>>>>,
    connections: Mutex<Option<Arc<Callbacks<()>>>>,
    io_thread: Mutex<IoThread>,
    /// Waits for the subnet administrator on behalf of futures.
    pub query_thread: Mutex<IoThread>,
    reports_cq_events: AtomicBool,
    /// The way into the instance's event stream.
    pub outlet: Outlet,
    /// The instance's connections.
    pub links: Arc<Links>,
    /// The file that carries PnP requests.
    pub pnp: File,
    /// The first file, which carries the verbs. It is declared after the others so that it closes last.
    pub main: File,
    /// Held while an object is destroyed. Whoever finds an object already gone then knows that the
    /// cascade that took it has finished, and that the adapter has let go of its memory.
    pub destroying: Mutex<()>,
}

impl Session {
    pub fn open(process: &Process) -> Result<Self> {
        let main = File::open(process)?;
        Ok(Self {
            misc: Callbacks::start(main.bind::<BindMisc>()?, File::next_misc_record, |record| {
                record
            })?,
            completions: Mutex::default(),
            connections: Mutex::default(),
            io_thread: Mutex::default(),
            query_thread: Mutex::default(),
            reports_cq_events: AtomicBool::new(false),
            outlet: Outlet::default(),
            links: Arc::default(),
            pnp: main.bind::<BindPnp>()?,
            main,
            destroying: Mutex::default(),
        })
    }

    /// Has `start` send a request on the first file, such that the end of the calling thread does not cancel it.
    pub fn start_detached<T: Send + 'static>(
        self: &Arc<Self>,
        start: impl FnOnce(&File) -> ibal_sys::Result<T> + Send + 'static,
    ) -> Result<T> {
        // The call consumes the clone before `run` returns, so the I/O thread never drops the session.
        let session = self.clone();
        lock(&self.io_thread).run(move || Ok(start(&session.main)?))
    }

    /// Has the notifications of completion queues reach `misc` too. A program that only blocks is spared that.
    pub fn report_cq_events(&self) -> Result<()> {
        if !self.reports_cq_events.load(Ordering::Acquire) {
            self.main.verb::<ReportCqEvents>(&())?;
            self.reports_cq_events.store(true, Ordering::Release);
        }
        Ok(())
    }

    /// Delivers completion callbacks, from a thread that starts when it is first needed.
    pub fn completions(&self) -> Result<Arc<Callbacks<()>>> {
        self.on_demand::<BindCq, _>(&self.completions, |file| {
            Callbacks::start(file, File::next_completion_record, |context| Some((context, ())))
        })
    }

    /// Ends the completion callbacks of an adapter's queues, and waits for one that is running.
    pub fn end_completions(&self, adapter: u64) {
        let callbacks = lock(&self.completions).clone();
        if let Some(callbacks) = callbacks {
            callbacks.unsubscribe_adapter(adapter);
        }
    }

    /// Delivers the events of connection endpoints, likewise.
    pub fn connections(&self) -> Result<Arc<Callbacks<()>>> {
        self.on_demand::<BindCm, _>(&self.connections, |file| {
            let next = |file: &File| file.start::<CepWaitAny>(&());
            Callbacks::start(file, next, |record| Some((record.cid.into(), ())))
        })
    }

    fn on_demand<Role: SelfContained<Input = BindFileIn>, Record>(
        &self,
        slot: &Mutex<Option<Arc<Callbacks<Record>>>>,
        start: impl FnOnce(File) -> Result<Callbacks<Record>>,
    ) -> Result<Arc<Callbacks<Record>>> {
        let mut slot = lock(slot);
        if let Some(callbacks) = &*slot {
            return Ok(callbacks.clone());
        }
        Ok(slot.insert(Arc::new(start(self.main.bind::<Role>()?)?)).clone())
    }
}
