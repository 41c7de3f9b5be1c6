//! Timers, and the thread that expires them.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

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

pub(super) fn initialize(thread: &Thread<'_>, timer: Ptr<Header>) -> Flow {
    if thread.kernel.timers.table.lock().settings.contains_key(&timer.0) {
        bug_check!(DispatcherObject, "the timer at {:#x} is initialised while it is set", timer.0)
    }
    // The rest of the 64-byte KTIMER.
    timer.field(size_of::<Header>() as u64).write([0u64; 5])?;
    dispatcher::initialize(timer, Kind::Timer, 0, false)
}

fn set(thread: &Thread<'_>, timer: Ptr<Header>, due: i64, dpc: Ptr<Dpc>) -> Flow<bool> {
    set_for(thread, timer, thread.kernel.clock.expiry(due), dpc)
}

/// Returns whether it was set before.
pub(super) fn set_for(
    thread: &Thread<'_>,
    timer: Ptr<Header>,
    due: Instant,
    dpc: Ptr<Dpc>,
) -> Flow<bool> {
    if !dpc.is_null() {
        dpc.checked()?;
    }
    let timers = &thread.kernel.timers;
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

pub(super) fn cancel(thread: &Thread<'_>, timer: Ptr<Header>) -> Flow<bool> {
    timer.checked(Some(Kind::Timer))?;
    Ok(thread.kernel.timers.table.lock().remove(timer.0).is_some())
}
