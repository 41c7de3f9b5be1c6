//! Time, timers, and the clock thread.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

use super::dispatcher::{self, Header, Kind};
use super::dpc::{self, Dpc};
use super::watchdog::Watchdog;
use super::{Kernel, Patience, Thread, key};
use crate::flow::{Flow, Ptr, bug_check};
use crate::routine::{Routine, routines};

pub(super) const EXPORTS: &[Routine] = routines! {
    KeInitializeTimer: DISPATCH => initialize,
    KeSetTimer: DISPATCH => set,
    KeCancelTimer: DISPATCH => cancel,
};

pub(crate) const HAL_EXPORTS: &[Routine] = routines! {
    KeQueryPerformanceCounter: HIGH => performance_counter,
};

/// Kernel times are in units of 100 ns, and so is the performance counter of most machines.
const TICKS_PER_SECOND: u64 = 10_000_000;
const SECONDS_FROM_1601_TO_1970: u64 = 11_644_473_600;
/// No driver loads at time zero.
const UPTIME_AT_BOOT: Duration = Duration::from_secs(10);

fn ticks(time: Duration) -> u64 {
    time.as_secs() * TICKS_PER_SECOND + u64::from(time.subsec_nanos() / 100)
}

fn system_time() -> u64 {
    let unix = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    ticks(unix + Duration::from_secs(SECONDS_FROM_1601_TO_1970))
}

/// How far off a due time is. A negative one is relative, and any other is a system time.
pub(super) fn time_until(due: i64) -> Duration {
    let ticks =
        u64::try_from(due).map_or(due.unsigned_abs(), |due| due.saturating_sub(system_time()));
    Duration::new(ticks / TICKS_PER_SECOND, (ticks % TICKS_PER_SECOND) as u32 * 100)
}

#[derive(Clone, Copy)]
struct Setting {
    due: Instant,
    dpc: Ptr<Dpc>,
    processor: usize,
}

#[derive(Default)]
struct Table {
    settings: HashMap<u64, Setting>,
    by_due_time: BTreeSet<(Instant, u64)>,
}

impl Table {
    fn insert(&mut self, timer: u64, setting: Setting) {
        self.settings.insert(timer, setting);
        self.by_due_time.insert((setting.due, timer));
    }

    fn remove(&mut self, timer: u64) -> Option<Setting> {
        let setting = self.settings.remove(&timer)?;
        self.by_due_time.remove(&(setting.due, timer));
        Some(setting)
    }
}

#[derive(Default)]
pub(crate) struct Timers {
    table: Mutex<Table>,
    /// The clock thread is sleeping past the first due time.
    rescheduled: AtomicBool,
}

impl Timers {
    pub(super) fn leaks(&self, kernel: &Kernel) -> Vec<String> {
        let describe = |(timer, setting): (&u64, &Setting)| {
            let routine = setting.dpc.read().map_or(0, |dpc| dpc.routine);
            format!("the timer at {timer:#x} is still set, for {}", kernel.describe(routine))
        };
        self.table.lock().settings.iter().map(describe).collect()
    }

    /// Returns the next due time. The lock is held throughout, so once `KeCancelTimer` has
    /// returned, an expired timer's DPC is in a queue where `KeFlushQueuedDpcs` finds it.
    fn expire(&self, thread: &Thread<'_>) -> Flow<Option<Instant>> {
        let (mut table, now) = (self.table.lock(), Instant::now());
        while let Some(&(due, timer)) = table.by_due_time.first() {
            if due > now {
                return Ok(Some(due));
            }
            let Some(setting) = table.remove(timer) else { break };
            dispatcher::signal(thread.kernel, Ptr::at(timer), Kind::Timer)?;
            if !setting.dpc.is_null()
                && let Some(index) =
                    dpc::enqueue(thread.kernel, setting.dpc, [0; 2], setting.processor)?
            {
                dpc::interrupt(thread.kernel, index);
            }
        }
        Ok(None)
    }
}

pub(super) fn run_clock(thread: &Thread<'_>) -> Flow {
    let (kernel, timers) = (thread.kernel, &thread.kernel.timers);
    let mut watchdog = Watchdog::new(kernel);
    let mut next_tick = Instant::now();
    loop {
        if Instant::now() >= next_tick {
            watchdog.tick(kernel)?;
            next_tick = Instant::now() + watchdog.period;
        }
        let until = timers.expire(thread)?.map_or(next_tick, |due| due.min(next_tick));
        let rescheduled = || Ok(timers.rescheduled.swap(false, Ordering::AcqRel));
        kernel.wait(key(timers), Patience::Until(until), rescheduled)?;
    }
}

fn initialize(thread: &Thread<'_>, timer: Ptr<Header>) -> Flow {
    if thread.kernel.timers.table.lock().settings.contains_key(&timer.0) {
        bug_check!(DispatcherObject, "the timer at {:#x} is initialised while it is set", timer.0)
    }
    // The rest of the 64-byte KTIMER.
    timer.field(size_of::<Header>() as u64).write([0u64; 5])?;
    dispatcher::initialize(timer, Kind::Timer, 0, false)
}

fn set(thread: &Thread<'_>, timer: Ptr<Header>, due: i64, dpc: Ptr<Dpc>) -> Flow<bool> {
    if !dpc.is_null() {
        dpc.checked()?;
    }
    let (timers, due) = (&thread.kernel.timers, Instant::now() + time_until(due));
    let mut table = timers.table.lock();
    dispatcher::reset(thread.kernel, timer, Kind::Timer)?;
    let is_first = table.by_due_time.first().is_none_or(|&(first, _)| due < first);
    let was_set = table.remove(timer.0).is_some();
    table.insert(timer.0, Setting { due, dpc, processor: thread.processor_index() });
    drop(table);
    if is_first {
        timers.rescheduled.store(true, Ordering::Release);
        thread.kernel.sleepers.wake(key(timers));
    }
    Ok(was_set)
}

fn cancel(thread: &Thread<'_>, timer: Ptr<Header>) -> Flow<bool> {
    timer.checked(Some(Kind::Timer))?;
    Ok(thread.kernel.timers.table.lock().remove(timer.0).is_some())
}

fn performance_counter(thread: &Thread<'_>, frequency: Ptr<u64>) -> Flow<u64> {
    frequency.write_optional(TICKS_PER_SECOND)?;
    Ok(ticks(thread.kernel.booted.elapsed() + UPTIME_AT_BOOT))
}
