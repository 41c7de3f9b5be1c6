//! Processes, their exit, and the driver's own threads.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock};

use super::dispatcher;
use super::object::{Handles, KERNEL_HANDLE, Kind, OBJ_KERNEL_HANDLE, Object};
use super::user_memory::Region;
use super::{Backoff, Kernel, Sharded, Thread, shard};
use crate::flow::{Exit, Flow, Ptr, bug_check, require};
use crate::remote::Twin;
use crate::routine::{Routine, routines};
use crate::{Account, Rule, Status, wdf};

pub(super) const EXPORTS: &[Routine] = routines! {
    PsGetCurrentProcessId: HIGH => current_process_id,
    IoGetCurrentProcess: HIGH => current_process,
    KeStackAttachProcess: APC => attach,
    KeUnstackDetachProcess: APC => detach,
    PsGetCurrentThreadId: HIGH => current_thread_id,
    PsSetCreateProcessNotifyRoutine: PASSIVE => set_notify_routine,
    PsCreateSystemThread: PASSIVE => create_thread [fallible],
    PsTerminateSystemThread: PASSIVE => terminate_thread,
};

const SYSTEM_ID: u64 = 4;
const ATTRIBUTES_OFFSET: u64 = 24;
/// `OBJ_PERMANENT`, `OBJ_EXCLUSIVE` and `OBJ_OPENIF`.
const NOT_FOR_THREADS: u32 = 0x10 | 0x20 | 0x80;

pub(crate) struct Process {
    pub id: u64,
    pub account: Account,
    /// Whom its threads impersonate, at a level that only identifies.
    pub identified: OnceLock<Account>,
    pub is_32_bit: AtomicBool,
    pub handles: Handles,
    pub regions: Mutex<Vec<Arc<Region>>>,
    /// Its `EPROCESS`, once a driver has asked for that.
    object: Mutex<Option<Arc<Object>>>,
    /// That object after the exit. The ID is taken for as long as it lasts.
    remains: OnceLock<std::sync::Weak<Object>>,
    /// Set if the memory and handles are those of another host process.
    pub twin: OnceLock<Twin>,
    /// Threads that are in a system call and not merely waiting.
    calls: Sharded<AtomicUsize>,
    exiting: AtomicBool,
    /// Held during the exit, so that a second caller returns only once it is over.
    exit: Mutex<()>,
}

/// A system call under way, which holds up the process's exit.
pub(crate) struct Call<'a>(&'a AtomicUsize);

impl Drop for Call<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

impl Process {
    fn new(id: u64, account: Account) -> Self {
        Self {
            id,
            account,
            identified: OnceLock::new(),
            is_32_bit: AtomicBool::new(false),
            handles: Handles::default(),
            regions: Mutex::default(),
            object: Mutex::default(),
            remains: OnceLock::new(),
            twin: OnceLock::new(),
            calls: Default::default(),
            exiting: AtomicBool::new(false),
            exit: Mutex::default(),
        }
    }

    pub fn is_system(&self) -> bool {
        self.id == SYSTEM_ID
    }

    pub fn begin_call(&self) -> Result<Call<'_>, Status> {
        let call = Call(&self.calls[shard()]);
        call.0.fetch_add(1, SeqCst);
        if self.exiting.load(SeqCst) { Err(Status::PROCESS_IS_TERMINATING) } else { Ok(call) }
    }

    pub(super) fn region_with(&self, address: u64, length: usize) -> Option<Arc<Region>> {
        let end = address.checked_add(length as u64)?;
        let holds =
            |region: &&Arc<Region>| region.range().contains(&address) && end <= region.range().end;
        self.regions.lock().iter().find(holds).cloned()
    }
}

pub(crate) struct Processes {
    pub system: Process,
    running: Mutex<BTreeMap<u64, Arc<Process>>>,
    count: AtomicU64,
    /// Read-locked around each call, because removing a routine waits for its calls.
    notify_routines: RwLock<Vec<u64>>,
    /// The driver's threads that it has not waited for, with their start routines.
    unjoined: Mutex<BTreeMap<u64, (Arc<Object>, u64)>>,
}

impl Default for Processes {
    fn default() -> Self {
        Self {
            system: Process::new(SYSTEM_ID, Account::Administrator),
            running: Mutex::default(),
            count: AtomicU64::new(0),
            notify_routines: RwLock::default(),
            unjoined: Mutex::default(),
        }
    }
}

impl Processes {
    /// The new process gets the ID of `ended`, if that is free.
    pub fn create(&self, account: Account, ended: Option<&Process>) -> Arc<Process> {
        let mut running = self.running.lock();
        let is_free = |ended: &&Process| {
            ended.remains.get().is_some_and(|object| object.strong_count() == 0)
                && !running.contains_key(&ended.id)
        };
        let fresh = || 1000 + 4 * self.count.fetch_add(1, SeqCst);
        let id = ended.filter(is_free).map_or_else(fresh, |ended| ended.id);
        let process = Arc::new(Process::new(id, account));
        running.insert(id, Arc::clone(&process));
        process
    }

    pub fn running(&self) -> Vec<Arc<Process>> {
        self.running.lock().values().cloned().collect()
    }

    /// Whether `address` lies in [`UserMemory`](crate::UserMemory) of any process.
    pub(super) fn own_memory(&self, address: u64) -> bool {
        self.running().iter().any(|process| process.region_with(address, 1).is_some())
    }

    pub fn notify(&self, thread: &Thread<'_>, id: u64, created: bool) -> Flow {
        for &routine in self.notify_routines.read().iter() {
            thread.callback(
                "the process notify routine",
                routine,
                &[SYSTEM_ID, id, created.into()],
            )?;
        }
        Ok(())
    }

    /// Ends the process that `thread` belongs to, in the order of `PspExitThread`.
    pub fn exit(&self, thread: &Thread<'_>) -> Flow {
        let (kernel, process) = (thread.kernel, thread.process);
        let _exit = process.exit.lock();
        if process.exiting.swap(true, SeqCst) {
            return Ok(());
        }
        let cancel = || wdf::cancel_requests(thread, |request| request.process == process.id);
        let mut backoff = Backoff::default();
        while process.calls.iter().any(|calls| calls.load(SeqCst) > 0) {
            cancel()?;
            backoff.pause(kernel, "the threads of an exiting process to leave the driver")?;
        }
        self.notify(thread, process.id, false)?;
        cancel()?.iter().try_for_each(|request| wdf::await_cancelled(kernel, request))?;
        for handle in process.handles.values() {
            process.handles.close(thread, handle)?;
        }
        self.running.lock().remove(&process.id);
        kernel.secured.end_process(process.id);
        let object = process.object.lock().take();
        process.remains.get_or_init(|| object.as_ref().map(Arc::downgrade).unwrap_or_default());
        object.map_or(Ok(()), |object| object.release(thread))?;
        match kernel.locked_pages.of_process(process.id) {
            0 => kernel.settle(),
            pages => {
                bug_check!(LockedPages, "bug check 0x76: a process exits with {pages} pages locked")
            }
        }
    }

    pub(super) fn note_joined(&self, thread: &Thread<'_>, body: u64) -> Flow {
        let joined = self.unjoined.lock().remove(&body);
        joined.map_or(Ok(()), |(object, _)| object.release(thread))
    }

    /// A thread that nobody waited for counts as alive: only luck could have ended it in time.
    pub(super) fn leaks(&self, kernel: &Kernel) -> Vec<String> {
        let (threads, routines) = (self.unjoined.lock(), self.notify_routines.read());
        let threads =
            threads.values().map(|&(_, start)| ("a thread that was not waited for", start));
        threads
            .chain(routines.iter().map(|&routine| ("a process notify routine", routine)))
            .map(|(what, address)| format!("{what}: {}", kernel.describe(address)))
            .collect()
    }
}

fn current_process_id(thread: &Thread<'_>) -> Flow<u64> {
    Ok(thread.process.id)
}

pub(super) fn current_process(thread: &Thread<'_>) -> Flow<u64> {
    if thread.attached.get() != 0 {
        return Ok(thread.attached.get());
    }
    let (kernel, mut object) = (thread.kernel, thread.process.object.lock());
    Ok(match &*object {
        Some(object) => object.body,
        None => object.insert(kernel.objects.create(kernel, Kind::Process)?).body,
    })
}

/// `KAPC_STATE`. Here it holds its own address, and the process that the thread was attached to.
type ApcState = [u64; 6];

fn attach(thread: &Thread<'_>, process: u64, state: Ptr<ApcState>) -> Flow {
    if !matches!(thread.kernel.objects.lent(process)?.kind, Kind::Process) {
        bug_check!(KernelObject, "{process:#x} is not a process")
    }
    state.write([state.0, thread.attached.replace(process), 0, 0, 0, 0])
}

fn detach(thread: &Thread<'_>, state: Ptr<ApcState>) -> Flow {
    let [address, previous, ..] = state.read()?;
    if address != state.0 || thread.attached.get() == 0 {
        bug_check!(KernelObject, "the state is not that of an attach, or has moved")
    }
    thread.attached.set(previous);
    Ok(())
}

fn current_thread_id(thread: &Thread<'_>) -> Flow<u64> {
    Ok(u64::from(thread.id().0) * 4)
}

fn set_notify_routine(thread: &Thread<'_>, routine: u64, remove: bool) -> Flow<Status> {
    let kernel = thread.kernel;
    let Some(mut routines) =
        kernel.processes.notify_routines.try_write_for(kernel.config.hang_limit)
    else {
        bug_check!(Hang, "a process notify routine does not return")
    };
    match (routines.iter().position(|&known| known == routine), remove) {
        (Some(index), true) => _ = routines.remove(index),
        (None, true) => return Ok(Status::PROCEDURE_NOT_FOUND),
        (Some(_), false) => return Ok(Status::INVALID_PARAMETER),
        (None, false) => {
            // The machine-wide table may be full.
            require(
                !thread.must_fail("PsSetCreateProcessNotifyRoutine"),
                Status::INVALID_PARAMETER,
            )?;
            routines.push(routine);
        }
    }
    Ok(Status::SUCCESS)
}

#[expect(clippy::too_many_arguments, reason = "the routine has seven")]
fn create_thread(
    thread: &Thread<'_>,
    result: Ptr<u64>,
    _access: u32,
    attributes: Ptr,
    process: u64,
    client_id: u64,
    start: u64,
    context: u64,
) -> Flow<Status> {
    if process != 0 || client_id != 0 {
        bug_check!(Parameter, "a driver must pass NULL for ProcessHandle and ClientId")
    }
    let flags: u32 =
        if attributes.is_null() { 0 } else { attributes.field(ATTRIBUTES_OFFSET).read()? };
    require(flags & NOT_FOR_THREADS == 0, Status::INVALID_PARAMETER)?;
    if flags & OBJ_KERNEL_HANDLE == 0 && !thread.process.is_system() {
        thread.report(Rule::KernelObject, "the thread's handle lands in a user's process");
    }
    let kernel = thread.kernel;
    let object = kernel.objects.create(kernel, Kind::Thread)?;
    dispatcher::initialize(Ptr::at(object.body), dispatcher::Kind::Thread, 0, false)?;
    result.write(kernel.processes.system.handles.insert(&object, KERNEL_HANDLE))?;
    object.retain();
    kernel.processes.unjoined.lock().insert(object.body, (Arc::clone(&object), start));
    kernel.spawn("driver", move |thread| {
        thread.object.set(Some(object.body));
        match thread.callback("a system thread", start, &[context]) {
            // While the machine runs, only `PsTerminateSystemThread` abandons the driver's frames.
            Ok(_) | Err(Exit::Halted) => thread.kernel.check_running()?,
            Err(exit) => return Err(exit),
        }
        dispatcher::signal(thread.kernel, Ptr::at(object.body), dispatcher::Kind::Thread)?;
        object.release(thread)
    });
    Ok(Status::SUCCESS)
}

fn terminate_thread(thread: &Thread<'_>) -> Flow {
    if thread.object.get().is_none() {
        bug_check!(Parameter, "the driver did not create this thread")
    }
    if thread.held().count() > 0 || thread.critical_regions.get() > 0 {
        bug_check!(Lock, "the thread ends holding a lock, or in a critical region")
    }
    if thread.attached.get() != 0 {
        bug_check!(KernelObject, "bug check 0x05: the thread ends attached to a process")
    }
    Err(Exit::Halted)
}
