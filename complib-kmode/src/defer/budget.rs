//! The time that a DPC may take, and what each routine has taken.

#![allow(unsafe_code)]

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use crate::mem::table;
use crate::os::PROCESSOR_SLOTS;
use crate::sync::SpinLock;
use crate::time::nanos;

/// Microsoft's guideline for one DPC.
pub const DEFAULT: Duration = Duration::from_micros(100);
/// The longest budget that can be set, far below the watchdog's limits.
pub const MAX: Duration = Duration::from_millis(10);

/// The number of buckets in a histogram.
pub const BUCKETS: usize = 16;

const ROUTINES: usize = 32;

#[repr(C)]
pub(super) struct Statistics {
    histogram: [AtomicU64; BUCKETS],
    max_ns: AtomicU64,
    overruns: AtomicU64,
    deferrals: AtomicU64,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Name {
    text: *const u8,
    len: usize,
}

// SAFETY: These are the parts of a `&'static str`, spelled out for the debugger.
unsafe impl Send for Name {}

impl Name {
    fn get(self) -> Option<&'static str> {
        // SAFETY: A name that is not null was made from a `&'static str`.
        (!self.text.is_null()).then(|| unsafe {
            str::from_utf8_unchecked(core::slice::from_raw_parts(self.text, self.len))
        })
    }
}

#[repr(C)]
struct Budget {
    /// Zero stands for the default, until the library starts.
    budget_ns: AtomicU64,
    names: SpinLock<[Name; ROUTINES]>,
    /// By DPC queue, then by routine. Only the DPC of a queue writes to its row.
    statistics: [[Statistics; ROUTINES]; PROCESSOR_SLOTS],
}

#[unsafe(no_mangle)]
static g_cl_budget: Budget = Budget {
    budget_ns: AtomicU64::new(0),
    names: SpinLock::new([Name { text: core::ptr::null(), len: 0 }; ROUTINES]),
    statistics: [const {
        [const {
            Statistics {
                histogram: [const { AtomicU64::new(0) }; BUCKETS],
                max_ns: AtomicU64::new(0),
                overruns: AtomicU64::new(0),
                deferrals: AtomicU64::new(0),
            }
        }; ROUTINES]
    }; PROCESSOR_SLOTS],
};

/// The current budget.
pub fn get() -> Duration {
    Duration::from_nanos(budget_ns())
}

pub(crate) fn set(budget: Duration) {
    g_cl_budget.budget_ns.store(nanos(budget.clamp(Duration::from_micros(1), MAX)), Relaxed);
}

fn budget_ns() -> u64 {
    match g_cl_budget.budget_ns.load(Relaxed) {
        0 => nanos(DEFAULT),
        budget => budget,
    }
}

/// The nanoseconds after which a DPC begins no further step. The step in progress may take a quarter of the budget.
/// The rest is for waking a thread, for interrupts, and for a slower machine.
pub(super) fn window() -> u64 {
    budget_ns() / 8
}

/// The nanoseconds after which a thread passes on to its next routine.
pub(super) fn turn() -> u64 {
    budget_ns() / 4
}

/// Finds or makes the entry for a routine. The last is for all that find no room.
pub(super) fn register(name: &'static str) -> u8 {
    g_cl_budget.names.with(|names| {
        let [own @ .., other] = names;
        let suits = |(_, known): &(usize, &mut Name)| known.get().is_none_or(|known| known == name);
        let ((index, place), name) = match own.iter_mut().enumerate().find(suits) {
            Some(found) => (found, name),
            None => ((ROUTINES - 1, other), "(other)"),
        };
        *place = Name { text: name.as_ptr(), len: name.len() };
        index as u8
    })
}

pub(super) fn statistics(queue: usize, routine: usize) -> &'static Statistics {
    table::entry(table::entry(&g_cl_budget.statistics, queue), routine)
}

impl Statistics {
    /// Returns whether the run was an overrun.
    pub(super) fn record(&self, nanos: u64, unfinished: bool) -> bool {
        let overran = nanos > budget_ns();
        let count = |counter: &AtomicU64, happened: bool| {
            counter.store(counter.load(Relaxed) + u64::from(happened), Relaxed);
        };
        let bucket = (u64::BITS - (nanos / 1000).leading_zeros()) as usize;
        count(table::entry(&self.histogram, bucket.min(BUCKETS - 1)), true);
        count(&self.overruns, overran);
        count(&self.deferrals, unfinished);
        self.max_ns.store(self.max_ns.load(Relaxed).max(nanos), Relaxed);
        overran
    }
}

/// The time that one routine has spent at dispatch level, on all processors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RoutineReport {
    /// The routine's `NAME`.
    pub name: &'static str,
    /// Runs by length. Bucket `i` counts those under 2^`i` µs that no earlier bucket counts, and
    /// the last counts all the rest.
    pub histogram: [u64; BUCKETS],
    /// The longest run.
    pub max: Duration,
    /// Runs that took longer than the budget.
    pub overruns: u64,
    /// Runs that left work to a thread.
    pub deferrals: u64,
}

/// Every DPC and timer routine that has run at dispatch level.
pub fn routines() -> impl Iterator<Item = RoutineReport> {
    (0..ROUTINES).map_while(|routine| {
        let name = g_cl_budget.names.with(|names| names.get(routine)?.get())?;
        let mut report = RoutineReport { name, ..RoutineReport::default() };
        for part in (0..PROCESSOR_SLOTS).map(|queue| statistics(queue, routine)) {
            for (sum, count) in report.histogram.iter_mut().zip(&part.histogram) {
                *sum += count.load(Relaxed);
            }
            report.max = report.max.max(Duration::from_nanos(part.max_ns.load(Relaxed)));
            report.overruns += part.overruns.load(Relaxed);
            report.deferrals += part.deferrals.load(Relaxed);
        }
        Some(report)
    })
}
