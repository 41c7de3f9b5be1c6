//! A machine with a loaded driver.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crate::config::{Driver, Source};
use crate::host::{self, guarded};
use crate::image::Image;
use crate::native::{LowerDevice, System};
use crate::nt::{Kernel, dpc};
use crate::pnp::RootDevice;
use crate::wdf::BUS_DRIVER;
use crate::{
    Account, Child, Config, DeviceId, EtwEvent, LogEntry, Pnp, Process, Report, Rule, Status,
    Violation, net, netio, wdf,
};

/// Why a machine did not boot.
#[derive(Debug)]
pub enum BootError {
    /// The file is missing, is no driver, or imports something that is not modelled.
    Load {
        /// What Windows would say.
        status: Status,
        /// The cause, in words.
        reason: String,
    },
    /// `DriverEntry`, `AddDevice` or the start failed. The driver has been unloaded.
    Start {
        /// The driver's status, or `STATUS_SYSTEM_SHUTDOWN` after a bug check.
        status: Status,
        /// What the driver did wrong on the way.
        report: Report,
        /// What the driver printed.
        debugger_output: String,
        /// What the driver wrote to the System event log.
        event_log: Vec<LogEntry>,
    },
}

impl BootError {
    /// The failure as an `NTSTATUS`.
    pub fn status(&self) -> Status {
        let (Self::Load { status, .. } | Self::Start { status, .. }) = self;
        *status
    }
}

impl fmt::Display for BootError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Load { reason, .. } => write!(f, "cannot load the driver: {reason}"),
            Self::Start { status, report, debugger_output, .. } => {
                write!(f, "the driver failed to start with {status}; {report}")?;
                debugger_output.lines().try_for_each(|line| write!(f, "\n{line}"))
            }
        }
    }
}

impl std::error::Error for BootError {}

/// The driver's use of pool, MDLs included, and the ioctls that it has been sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Allocations since boot.
    pub allocations: u64,
    /// Allocations that have not been freed.
    pub live_allocations: u64,
    /// Their total size.
    pub live_bytes: u64,
    /// The same with the header and the rounding that Windows' pool adds to each block.
    pub pool_bytes: u64,
    /// The ioctls of all processes since boot, those that failed included.
    pub ioctls: u64,
}

/// Something that the driver of a child was asked to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    /// `DriverEntry`, `AddDevice`, `start` or `resume`.
    pub name: &'static str,
    /// How it ended.
    pub status: Status,
}

/// One simulated Windows machine. Any number can run in a process, each with its own copy of the
/// driver. After a bug check every call fails with `STATUS_SYSTEM_SHUTDOWN`.
///
/// Dropping the machine shuts it down.
pub struct Machine {
    kernel: Arc<Kernel>,
    report: OnceLock<Report>,
}

impl Machine {
    /// Loads the driver, runs `DriverEntry`, and adds and starts the root device.
    pub fn boot(config: &Config) -> Result<Self, BootError> {
        host::install_fault_handler();
        let map = |(_, driver): &(_, Driver)| match &driver.0 {
            Source::File(path) => Image::load(path, None).map(Some),
            Source::Mapped(path, base) => Image::load(path, Some(*base)).map(Some),
            Source::Native(_) => Ok(None),
        };
        let images = config.drivers.iter().map(map).collect::<Result<_, _>>()?;
        let machine =
            Self { kernel: Kernel::start(config.clone(), images), report: OnceLock::new() };
        let status = match machine.kernel.enter_system(|thread| wdf::load(thread, BUS_DRIVER)) {
            Ok(()) if config.root_device => machine.pnp(Pnp::Add),
            Ok(()) => Status::SUCCESS,
            Err(status) => status,
        };
        if status.is_success() {
            return Ok(machine);
        }
        let report = machine.shutdown();
        let (debugger_output, event_log) = (machine.debugger_output(), machine.event_log());
        Err(BootError::Start { status, report, debugger_output, event_log })
    }

    /// Starts a process.
    pub fn spawn(&self, account: Account) -> Process {
        Process::spawn(&self.kernel, account, None)
    }

    /// Starts a process with the ID of one that has exited, unless a reference to that one keeps the ID taken.
    pub fn spawn_after(&self, ended: &Process, account: Account) -> Process {
        Process::spawn(&self.kernel, account, Some(ended))
    }

    /// The names that the driver has given devices under `\\.\`, in lower case.
    pub fn device_names(&self) -> Vec<String> {
        self.kernel.namespace.user_names()
    }

    /// Plays a PnP or power sequence on the root device, and returns when it has ended.
    pub fn pnp(&self, event: Pnp) -> Status {
        self.pnp_on(DeviceId::ROOT, event)
    }

    /// Plays a sequence on any device. An event that does not fit the device's state gives
    /// `STATUS_NO_SUCH_DEVICE` or `STATUS_INVALID_DEVICE_STATE`, and does not reach the driver.
    pub fn pnp_on(&self, device: DeviceId, event: Pnp) -> Status {
        let played = self.kernel.enter_system(|thread| self.kernel.pnp.play(thread, device, event));
        played.and(self.settle()).err().unwrap_or(Status::SUCCESS)
    }

    /// Makes a place for one more root-enumerated device. [`Pnp::Add`] brings it up.
    pub fn root_device(&self) -> DeviceId {
        self.device(Arc::new(RootDevice))
    }

    /// Makes a place for a stack with `lower` below the driver. [`Pnp::Add`] brings it up.
    pub fn device(&self, lower: Arc<dyn LowerDevice>) -> DeviceId {
        self.kernel.pnp.register(lower)
    }

    /// Whether the device has been added and not removed since.
    pub fn is_present(&self, device: DeviceId) -> bool {
        self.kernel.pnp.is_present(device)
    }

    /// Whether no device object of the driver is left. Windows asks this at the end of each removal,
    /// and at no other time, to decide whether to unload it.
    pub fn can_unload(&self) -> bool {
        self.settle().is_ok() && !self.kernel.objects.has_device_of(BUS_DRIVER)
    }

    /// Sends an ioctl without buffers to the top of a device's stack.
    pub fn stack_ioctl(&self, device: DeviceId, code: u32) -> Status {
        self.kernel.pnp.ioctl(device, code)
    }

    /// The children of all devices, once pending enumerations have run.
    pub fn children(&self) -> Vec<Child> {
        self.settle().ok().and_then(|()| self.kernel.pnp.children().ok()).unwrap_or_default()
    }

    /// How the drivers of children have fared so far. As on Windows, their failure is not their parent's.
    pub fn child_driver_steps(&self) -> Vec<Step> {
        self.kernel.framework.child_driver_steps.lock().clone()
    }

    fn settle(&self) -> Result<(), Status> {
        self.kernel.enter_system(|_| self.kernel.settle())
    }

    /// Fails the driver's `nth` fallible call from now, counted from 1. Zero fails none.
    pub fn fail_call(&self, nth: u64) {
        self.kernel.faults.arm(nth);
    }

    /// The routine that was made to fail, once that has happened.
    pub fn failed_call(&self) -> Option<&'static str> {
        self.kernel.faults.struck()
    }

    /// The machine's network settings and sockets.
    pub fn network(&self) -> net::Control<'_> {
        net::Control(&self.kernel)
    }

    /// A way to run native code in the kernel.
    pub fn system(&self) -> System {
        System(Arc::downgrade(&self.kernel))
    }

    /// The text of each call to `DbgPrint` or `DbgPrintEx`.
    pub fn debugger_prints(&self) -> Vec<String> {
        self.kernel.debugger.prints()
    }

    /// All that the driver has printed.
    pub fn debugger_output(&self) -> String {
        self.debugger_prints().concat()
    }

    /// The events of the [ETW session](Config::etw_session).
    pub fn etw_events(&self) -> Vec<EtwEvent> {
        self.kernel.etw.lock().events.clone()
    }

    /// What drivers have written to the System event log.
    pub fn event_log(&self) -> Vec<LogEntry> {
        self.kernel.error_log.entries.lock().clone()
    }

    /// Changes the clock's tick from 15.625 ms, for the timers and waits that begin from now on.
    /// The shortest is 1 ms. High-resolution timers do not depend on it.
    pub fn set_clock_tick(&self, tick: Duration) {
        self.kernel.clock.set_tick(tick);
    }

    /// Runs `work` as if programs were spinning on every processor at a high priority. A thread of
    /// the driver then returns from a wait only if it has a real-time priority.
    pub fn with_spinning_programs<R>(&self, work: impl FnOnce() -> R) -> R {
        self.kernel.occupy_processors(true);
        let result = work();
        self.kernel.occupy_processors(false);
        result
    }

    /// The violations so far.
    pub fn violations(&self) -> Vec<Violation> {
        self.kernel.violations()
    }

    /// The counters as they stand.
    pub fn counters(&self) -> Counters {
        Counters { ioctls: self.kernel.ioctls.count(), ..self.kernel.pool.counters() }
    }

    /// The thread CPU time of each DPC since the last call, with [`Config::measure_dpcs`].
    pub fn take_dpc_times(&self) -> Vec<Duration> {
        dpc::take_times(&self.kernel)
    }

    /// Runs `work`, and gives the thread CPU time of each stay under spin locks meanwhile.
    pub fn time_spin_locks(&self, work: impl FnOnce()) -> Vec<Duration> {
        self.kernel.spin_times.during(work)
    }

    /// Where the image is mapped. Empty for a native driver.
    pub fn image(&self) -> Range<u64> {
        self.kernel.images[BUS_DRIVER].as_ref().map_or(0..0, Image::range)
    }

    /// Every live block of pool, object contexts included. With the image, this is all the memory
    /// that a crash dump would hold, and all that a kernel address can point to.
    pub fn pool_blocks(&self) -> Vec<Range<u64>> {
        self.kernel.pool.blocks()
    }

    /// The address of a global symbol, from the PDB beside the driver.
    pub fn symbol(&self, name: &str) -> Option<u64> {
        Some(
            self.image().start
                + self.kernel.images[BUS_DRIVER].as_ref()?.symbols.offset_of(name)?,
        )
    }

    /// Reads the running driver's memory, as a debugger does.
    pub fn read_memory(&self, address: u64, bytes: &mut [u8]) -> Result<(), Status> {
        guarded::read_into(address, bytes).then_some(()).ok_or(Status::ACCESS_VIOLATION)
    }

    /// Writes the running driver's memory, as a debugger does.
    pub fn write_memory(&self, address: u64, bytes: &[u8]) -> Result<(), Status> {
        guarded::write(address, bytes).then_some(()).ok_or(Status::ACCESS_VIOLATION)
    }

    /// Ends every process, removes every device and unloads the driver. Later calls return the
    /// same report.
    pub fn shutdown(&self) -> Report {
        let kernel = &self.kernel;
        let shut_down = || {
            kernel.occupy_processors(false);
            for process in kernel.processes.running() {
                _ = kernel.enter(&process, &[], |thread| kernel.processes.exit(thread));
            }
            _ = kernel.enter_system(|thread| {
                kernel.pnp.remove_all(thread).and_then(|()| wdf::unload_all(thread))
            });
            self.power_off()
        };
        self.report.get_or_init(shut_down).clone()
    }

    fn power_off(&self) -> Report {
        let bugs = self.kernel.images[BUS_DRIVER].as_ref().map_or(0, Image::bug_count);
        if bugs != 0 {
            let detail = format!(
                "g_cl_bug_count is {bugs}; the driver's trace says where, after \"BUG at\""
            );
            self.kernel.record(Rule::Invariant, detail);
        }
        self.kernel.halt();
        netio::power_off(&self.kernel);
        let report = Report { violations: self.violations() };
        // After a violation, a thread may be stuck in the driver.
        if report.is_clean() {
            self.kernel.join_threads();
            self.kernel.pnp.clear();
            self.kernel.natives.write().clear();
        }
        report
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.shutdown();
    }
}

impl fmt::Debug for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Machine").field("image", &self.image()).finish_non_exhaustive()
    }
}
