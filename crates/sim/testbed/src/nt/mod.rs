//! The NT kernel of one machine.

pub(crate) mod clock;
pub(crate) mod debugger;
pub(crate) mod descriptor;
pub(crate) mod dispatcher;
pub(crate) mod dpc;
pub(crate) mod error_log;
pub(crate) mod etw;
mod ex_timer;
pub(crate) mod exception;
pub(crate) mod faults;
mod format;
mod held;
pub(crate) mod ioctl_meter;
pub(crate) mod irp;
pub(crate) mod loans;
mod lock;
mod lock_order;
pub(crate) mod mdl;
mod memory;
pub(crate) mod namespace;
pub(crate) mod object;
pub(crate) mod physical;
pub(crate) mod pool;
pub(crate) mod process;
pub(crate) mod processor;
pub(crate) mod random;
pub(crate) mod scheduler;
mod secured;
pub(crate) mod security;
mod sleep;
pub(crate) mod text;
mod thread;
pub(crate) mod timer;
mod unwind;
pub(crate) mod user_memory;
mod watchdog;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::JoinHandle;

use crossbeam_utils::CachePadded;
use parking_lot::{Mutex, RwLock};

use crate::flow::{Exit, Flow};
use crate::host::print_error;
use crate::image::Image;
use crate::native::NativeRoutine;
use crate::routine::Routine;
use crate::{Config, Rule, Violation, net, netio, pnp, wdf, wdm};
pub(crate) use clock::HAL_EXPORTS;
pub(crate) use sleep::{Backoff, Patience, key};
pub(crate) use thread::{Callout, Thread, shard};

pub(crate) type Irql = u8;
pub(crate) const PASSIVE: Irql = 0;
pub(crate) const APC: Irql = 1;
pub(crate) const DISPATCH: Irql = 2;
pub(crate) const HIGH: Irql = 15;

pub(crate) const KERNEL_MODE: u8 = 0;
pub(crate) const USER_MODE: u8 = 1;

pub(crate) const EXPORTS: &[&[Routine]] = &[
    debugger::EXPORTS,
    dispatcher::EXPORTS,
    dpc::EXPORTS,
    error_log::EXPORTS,
    etw::EXPORTS,
    ex_timer::EXPORTS,
    exception::EXPORTS,
    irp::EXPORTS,
    lock::EXPORTS,
    mdl::EXPORTS,
    memory::EXPORTS,
    namespace::EXPORTS,
    object::EXPORTS,
    physical::EXPORTS,
    pool::EXPORTS,
    process::EXPORTS,
    processor::EXPORTS,
    scheduler::EXPORTS,
    security::EXPORTS,
    text::EXPORTS,
    timer::EXPORTS,
    secured::EXPORTS,
    user_memory::EXPORTS,
    wdf::IRP_EXPORTS,
    HAL_EXPORTS,
];

/// State on a hot path is split this many ways, so that threads seldom share a cache line.
pub(crate) const SHARDS: usize = 16;
pub(crate) type Sharded<T> = [CachePadded<T>; SHARDS];

/// A flood of violations says no more than its beginning.
const MAX_VIOLATIONS: usize = 1000;

pub(crate) struct Kernel {
    pub config: Config,
    /// In the order of the configured drivers. A native driver has none.
    pub images: Vec<Option<Image>>,
    pub clock: clock::Clock,
    memory: memory::Memory,
    pub pool: pool::Pool,
    pub processors: Box<[CachePadded<processor::Processor>]>,
    pub sleepers: sleep::Sleepers,
    pub timers: timer::Timers,
    pub ex_timers: ex_timer::Allocated,
    pub scheduler: scheduler::Scheduler,
    pub debugger: debugger::Debugger,
    pub error_log: error_log::ErrorLog,
    pub etw: Mutex<etw::Etw>,
    pub objects: object::Objects,
    pub namespace: namespace::Namespace,
    pub locked_pages: mdl::LockedPages,
    pub secured: secured::SecuredRanges,
    pub loans: loans::Loans,
    pub physical: physical::PhysicalMemory,
    pub processes: process::Processes,
    pub faults: faults::Faults,
    pub lock_order: Option<lock_order::LockOrder>,
    pub spin_times: lock::SpinTimes,
    pub ioctls: ioctl_meter::IoctlMeter,
    pub framework: wdf::Framework,
    pub io: wdm::IoManager,
    pub pnp: pnp::Manager,
    random: random::Generator,
    pub net: net::Stack,
    pub netio: netio::Netio,
    /// Each with the driver that it belongs to.
    pub natives: RwLock<Vec<(usize, NativeRoutine)>>,
    halted: AtomicBool,
    violations: Mutex<Vec<Violation>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
    deferred: AtomicUsize,
}

impl Kernel {
    pub fn start(config: Config, images: Vec<Option<Image>>) -> Arc<Self> {
        let kernel = Arc::new(Self {
            images,
            clock: Default::default(),
            memory: memory::Memory::new(config.memory),
            pool: Default::default(),
            processors: (0..config.processors).map(|_| Default::default()).collect(),
            sleepers: Default::default(),
            timers: Default::default(),
            ex_timers: Default::default(),
            scheduler: Default::default(),
            debugger: Default::default(),
            error_log: Default::default(),
            etw: Default::default(),
            objects: Default::default(),
            namespace: Default::default(),
            locked_pages: Default::default(),
            secured: Default::default(),
            loans: Default::default(),
            physical: Default::default(),
            processes: Default::default(),
            faults: Default::default(),
            lock_order: config.check_lock_order.then(Default::default),
            spin_times: Default::default(),
            ioctls: Default::default(),
            framework: wdf::Framework::new(config.drivers.len()),
            io: Default::default(),
            pnp: Default::default(),
            random: random::Generator::new(config.random_seed),
            net: net::Stack::new(&config),
            netio: netio::Netio::new(&config),
            natives: Default::default(),
            halted: AtomicBool::new(false),
            violations: Default::default(),
            threads: Default::default(),
            deferred: AtomicUsize::new(0),
            config,
        });
        kernel.faults.arm(kernel.config.failing_call);
        net::plug_in(&kernel);
        kernel.spawn("clock", timer::run_clock);
        kernel
    }

    pub fn is_halted(&self) -> bool {
        self.halted.load(Ordering::Acquire)
    }

    pub fn check_running(&self) -> Flow {
        if self.is_halted() { Err(Exit::Halted) } else { Ok(()) }
    }

    /// Stops the machine for good. Each thread leaves the driver at its next call or wait.
    pub fn halt(&self) {
        if !self.halted.swap(true, Ordering::SeqCst) {
            self.sleepers.wake_all();
            self.net.listeners.ring();
            self.processors.iter().filter_map(|cpu| cpu.owner()).for_each(|owner| owner.evict());
        }
    }

    /// Records a violation. What threads run into after a halt is only its aftermath.
    pub fn record(&self, rule: Rule, detail: String) {
        let violation = Violation { rule, detail };
        let mut violations = self.violations.lock();
        if !self.is_halted()
            && violations.len() < MAX_VIOLATIONS
            && !violations.contains(&violation)
        {
            print_error(format_args!("testbed: {violation}\n"));
            violations.push(violation);
        }
    }

    pub fn violations(&self) -> Vec<Violation> {
        self.violations.lock().clone()
    }

    pub fn image_at(&self, address: u64) -> Option<&Image> {
        self.images.iter().flatten().find(|image| image.range().contains(&address))
    }

    /// Whether the machine has drivers for children, and the code at `address` is not the bus driver's.
    fn is_clients(&self, address: u64) -> bool {
        let is_there = |image: &Image| image.range().contains(&address);
        self.images.len() > 1 && !self.images[wdf::BUS_DRIVER].as_ref().is_some_and(is_there)
    }

    /// Names a code address as a debugger would.
    pub fn describe(&self, address: u64) -> String {
        let name = self.image_at(address).and_then(|image| image.describe(address));
        name.unwrap_or_else(|| format!("{address:#x}"))
    }

    /// Starts a thread of the System process.
    pub fn spawn(
        self: &Arc<Self>,
        name: &str,
        body: impl FnOnce(&Thread<'_>) -> Flow + Send + 'static,
    ) {
        let kernel = Arc::clone(self);
        let run = move || _ = kernel.enter_system(body);
        let thread = crate::spawn_without_signals(&format!("testbed {name}"), run)
            .expect("cannot start a thread");
        let mut threads = self.threads.lock();
        threads.extract_if(.., |thread| thread.is_finished()).for_each(|thread| _ = thread.join());
        threads.push(thread);
    }

    /// Runs `work` later at passive level, as a system worker thread would.
    pub fn defer(self: &Arc<Self>, work: impl FnOnce(&Thread<'_>) -> Flow + Send + 'static) {
        self.deferred.fetch_add(1, Ordering::SeqCst);
        self.spawn("worker", |thread| {
            work(thread)?;
            thread.kernel.deferred.fetch_sub(1, Ordering::SeqCst);
            thread.kernel.sleepers.wake(key(&thread.kernel.deferred));
            Ok(())
        });
    }

    /// Waits until all deferred work is done.
    pub fn settle(&self) -> Flow {
        let idle = || Ok(self.deferred.load(Ordering::SeqCst) == 0);
        self.wait(key(&self.deferred), Patience::MustEnd("deferred work"), idle).map(drop)
    }

    /// Records everything that the unloaded driver left behind in the kernel.
    pub fn check_unloaded(&self) {
        let leaks = [
            self.processes.leaks(self),
            self.timers.leaks(self),
            self.ex_timers.leaks(self),
            self.error_log.leaks(),
            netio::leaks(self),
            dpc::leaks(self),
            self.etw.lock().leaks(),
            self.namespace.leaks(),
            self.objects.leaks(self),
            self.pool.leaks(self),
        ];
        leaks.into_iter().flatten().for_each(|leak| self.record(Rule::Leak, leak));
        self.pool.check_guards(self);
    }

    /// Waits for the machine's own threads, after a halt that left none of them in the driver.
    pub fn join_threads(&self) {
        let threads = std::mem::take(&mut *self.threads.lock());
        threads.into_iter().for_each(|thread| _ = thread.join());
    }
}
