//! The driver's callback queues: a thread reads each, and hands every record to the object that it names.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle, ThreadId};
use std::time::Duration;

use iba::verbs::AsyncEvent;
use ibal_abi::request::{CepWaitAny, GetMiscCbInfo, GetMiscCbInfoOut, MiscRecordType, READ_AHEAD};
use ibal_abi::{Request, ntstatus, raw};

use crate::session::{File, Session};
use crate::{Error, Result, lock};

/// How many unread events an object keeps. Beyond that the oldest goes.
const MAX_UNREAD_EVENTS: usize = 1024;

type Handler<Record> = Arc<dyn Fn(&Record) + Send + Sync>;

/// Whom a handler serves.
#[derive(Clone, Copy)]
struct Owner {
    context: u64,
    /// For a handler that runs the program's code, the handle of its adapter. Only those are waited for.
    adapter: Option<u64>,
}

struct Table<Record> {
    handlers: HashMap<u64, (Owner, Handler<Record>)>,
    /// The handler that is running, if it is one to wait for, and its thread.
    running: Option<(Owner, ThreadId)>,
    returned: Arc<Condvar>,
    stopped: bool,
}

/// Waits until no handler of such an owner runs on another thread.
fn await_handler<Record>(table: MutexGuard<'_, Table<Record>>, concerns: impl Fn(Owner) -> bool) {
    let returned = table.returned.clone();
    drop(returned.wait_while(table, |table| {
        table.running.is_some_and(|(owner, on)| concerns(owner) && on != thread::current().id())
    }));
}

/// The reader of one callback queue.
pub struct Callbacks<R: Request> {
    file: Arc<File>,
    table: Arc<Mutex<Table<R::Output>>>,
    thread: Option<JoinHandle<Result<()>>>,
}

impl<R: Request<Input = ()> + 'static> Callbacks<R> {
    /// Reads records from `file`. `context_of` says whom a record is for.
    pub fn start(file: File, context_of: fn(&R::Output) -> Option<u64>) -> Result<Self> {
        let file = Arc::new(file);
        let table = Arc::new(Mutex::new(Table {
            handlers: HashMap::new(),
            running: None,
            returned: Arc::default(),
            stopped: false,
        }));
        let (thread_file, thread_table) = (file.clone(), table.clone());
        let thread = thread::Builder::new()
            .name("ibal callbacks".into())
            .spawn(move || Self::deliver(&thread_file, &thread_table, context_of))
            .map_err(Error::Thread)?;
        Ok(Self { file, table, thread: Some(thread) })
    }

    fn deliver(
        file: &File,
        table: &Mutex<Table<R::Output>>,
        context_of: fn(&R::Output) -> Option<u64>,
    ) -> Result<()> {
        // A context is no pointer here, so the driver's destroys need not wait for this thread. They must not: a
        // handler may be waiting for the thread that destroys.
        let input = if R::CODE == CepWaitAny::CODE { &[] } else { READ_AHEAD };
        // Sending under the lock means that `drop` either stops a request or finds it to cancel.
        let ask = || loop {
            let sent = match lock(table) {
                table if table.stopped => Ok(None),
                _table => file.start_with::<R>(input).map(Some),
            };
            if !sent.as_ref().is_err_and(wait_out_shortage) {
                return sent;
            }
        };
        let mut next = ask()?;
        while let Some(mut pending) = next {
            let record = match pending.wait(Duration::MAX) {
                // After an overrun the driver has dropped some records, and goes on with newer ones.
                Err(Error::Request { ntstatus: ntstatus::DATA_OVERRUN, .. }) => None,
                Err(error) if wait_out_shortage(&error) => None,
                other => other?,
            };
            next = ask()?;
            if let Some(record) = record
                && let Some(context) = context_of(&record)
            {
                Self::handle(table, context, &record);
            }
        }
        Ok(())
    }

    fn handle(table: &Mutex<Table<R::Output>>, context: u64, record: &R::Output) {
        let mut locked = lock(table);
        let Some((owner, handler)) = locked.handlers.get(&context).cloned() else { return };
        locked.running = owner.adapter.map(|_| (owner, thread::current().id()));
        drop(locked);
        // The panic has been reported, and the other objects still need their records.
        drop(catch_unwind(AssertUnwindSafe(move || handler(record))));
        if owner.adapter.is_some() {
            let mut locked = lock(table);
            locked.running = None;
            locked.returned.notify_all();
        }
    }

    /// Calls `handler` with each record that carries the new route's context.
    pub fn route(&self, handler: impl Fn(&R::Output) + Send + Sync + 'static) -> Route<R> {
        static NEXT_CONTEXT: AtomicU64 = AtomicU64::new(1);
        self.route_as(NEXT_CONTEXT.fetch_add(1, Ordering::Relaxed), handler)
    }

    /// Like [`Self::route`], with the context of the same object's route on the other queue.
    pub fn route_as(
        &self,
        context: u64,
        handler: impl Fn(&R::Output) + Send + Sync + 'static,
    ) -> Route<R> {
        self.add(Owner { context, adapter: None }, Arc::new(handler))
    }

    /// Like [`Self::route_as`], for a callback of the program. Dropping the route waits for it to return.
    pub fn route_callback(
        &self,
        context: u64,
        adapter: u64,
        handler: impl Fn(&R::Output) + Send + Sync + 'static,
    ) -> Route<R> {
        self.add(Owner { context, adapter: Some(adapter) }, Arc::new(handler))
    }

    fn add(&self, owner: Owner, handler: Handler<R::Output>) -> Route<R> {
        lock(&self.table).handlers.insert(owner.context, (owner, handler));
        Route { table: self.table.clone(), context: owner.context }
    }

    /// Ends the program's callbacks for one adapter, and waits for one that is running.
    pub fn end_routes_of(&self, adapter: u64) {
        let concerns = |owner: Owner| owner.adapter == Some(adapter);
        let mut table = lock(&self.table);
        let ended: Vec<_> = table.handlers.extract_if(|_, (owner, _)| concerns(*owner)).collect();
        await_handler(table, concerns);
        drop(ended);
    }
}

/// Pauses if the driver had no memory for a request, and says whether that was the cause. The records are still
/// there, and a reader that gave up would leave every object of the instance without them.
fn wait_out_shortage(error: &Error) -> bool {
    use ntstatus::{INSUFFICIENT_RESOURCES, NO_MEMORY};
    matches!(error, Error::Request { ntstatus: INSUFFICIENT_RESOURCES | NO_MEMORY, .. })
        .then(|| thread::sleep(Duration::from_millis(10)))
        .is_some()
}

impl<R: Request> Drop for Callbacks<R> {
    fn drop(&mut self) {
        lock(&self.table).stopped = true;
        self.file.cancel();
        // A handler may hold the last object of its instance, and a thread cannot wait for itself.
        if let Some(thread) =
            self.thread.take().filter(|thread| thread.thread().id() != thread::current().id())
        {
            // It ends with the cancelled request's error.
            let _ = thread.join();
        }
    }
}

/// A handler's place in the table, until this is dropped.
pub struct Route<R: Request> {
    table: Arc<Mutex<Table<R::Output>>>,
    /// What the driver is given to put in its records.
    pub context: u64,
}

impl<R: Request> Drop for Route<R> {
    fn drop(&mut self) {
        let mut table = lock(&self.table);
        let handler = table.handlers.remove(&self.context);
        await_handler(table, |owner| owner.context == self.context);
        // The handler may own other routes, so it is dropped outside the lock.
        drop(handler);
    }
}

/// Whom a record of the miscellaneous queue is for.
pub fn misc_context(record: &GetMiscCbInfoOut) -> Option<u64> {
    use MiscRecordType::{CaError, CqError, QpError, SrqError};
    match MiscRecordType::from_raw(record.rec_type)? {
        CaError | CqError | QpError | SrqError => {
            Some(record.record::<raw::AsyncEventRec>().context)
        }
        MiscRecordType::MadSend => Some(record.record::<raw::MadSendRec>().mad_svc_context),
        MiscRecordType::MadRecv => Some(record.record::<raw::MadRecvRec>().mad_svc_context),
        MiscRecordType::Pnp => None,
    }
}

/// The asynchronous events of one object.
pub struct Events {
    unread: Arc<(Mutex<VecDeque<AsyncEvent>>, Condvar)>,
    route: Route<GetMiscCbInfo>,
}

impl Events {
    pub fn new(session: &Session) -> Self {
        let unread = Arc::new((Mutex::new(VecDeque::new()), Condvar::new()));
        let shared = unread.clone();
        let route = session.misc.route(move |record| {
            let mut events = lock(&shared.0);
            if events.len() == MAX_UNREAD_EVENTS {
                events.pop_front();
            }
            events.push_back(AsyncEvent::from(&record.record::<raw::AsyncEventRec>()));
            shared.1.notify_one();
        });
        Self { unread, route }
    }

    /// The context to create the object with.
    pub fn context(&self) -> u64 {
        self.route.context
    }

    pub fn next(&self, timeout: Duration) -> Option<AsyncEvent> {
        let (events, arrived) = &*self.unread;
        let waited = arrived.wait_timeout_while(lock(events), timeout, |events| events.is_empty());
        waited.unwrap_or_else(PoisonError::into_inner).0.pop_front()
    }
}
