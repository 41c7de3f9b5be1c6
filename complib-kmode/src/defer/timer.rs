//! One-shot timers. Each processor keeps its own in a map by deadline, behind one system timer.

#![allow(unsafe_code)]

use core::cell::Cell;
use core::marker::PhantomData;
use core::ptr::NonNull;
use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use super::Progress;
use super::dpc_queue::{self, Class};
use super::job::{self, Job, Routine, Task};
use crate::Passive;
use crate::map::{MapItem, RawMap};
use crate::mem::{AllocError, Arc, Hold, RawArc, table};
use crate::os::{self, PROCESSOR_SLOTS};
use crate::sync::SpinLock;
use crate::time::Instant;

/// A routine that a [`Timer`] runs.
pub trait Timeout<Id = ()>: Send + Sync + Sized + 'static {
    /// The routine's name in the [budget's statistics](super::budget::routines).
    const NAME: &'static str;

    /// The timer embedded in `self`.
    fn timer(&self) -> &Timer<Id>;

    /// Runs when the timer expires, under the same rules as [`Deferred::step`](super::Deferred).
    ///
    /// An expiry may already be on its way when the timer is stopped or started again, so check
    /// the owner's own state to see what is due.
    fn step(this: &Arc<Self>) -> Progress;
}

/// A one-shot timer. While armed it keeps its owner alive, so stop or close it to let that go.
/// [`stop`](crate::stop) disarms all that are left.
pub struct Timer<Id = ()>(Entry, PhantomData<fn(Id)>);

#[repr(C)]
struct Entry {
    /// In the map of its home exactly while `armed` has a task.
    item: MapItem,
    armed: Cell<Option<Task>>,
    closed: Cell<bool>,
    /// One more than the index of the clock whose lock guards the cells. Set on first use.
    home: AtomicU8,
    job: Job,
}

// SAFETY: The cells are used under the home clock's lock, and a task's owner is `Send + Sync`.
unsafe impl Send for Entry {}
// SAFETY: As for `Send`.
unsafe impl Sync for Entry {}

impl<Id> Timer<Id> {
    /// A timer that is not armed.
    pub const fn new() -> Self {
        let entry = Entry {
            item: MapItem::new(),
            armed: Cell::new(None),
            closed: Cell::new(false),
            home: AtomicU8::new(0),
            job: Job::new(),
        };
        Self(entry, PhantomData)
    }

    /// Arms `owner`'s timer to expire after `delay`, in place of any earlier setting.
    #[track_caller]
    pub fn start<T: Timeout<Id>>(owner: &Arc<T>, delay: Duration) {
        Self::arm(owner, delay, false);
    }

    /// As [`start`](Self::start), unless the timer is armed to expire sooner.
    #[track_caller]
    pub fn trim<T: Timeout<Id>>(owner: &Arc<T>, delay: Duration) {
        Self::arm(owner, delay, true);
    }

    #[track_caller]
    fn arm<T: Timeout<Id>>(owner: &Arc<T>, delay: Duration, only_sooner: bool) {
        crate::runtime::start_on_demand();
        let routine = &const {
            Routine {
                name: T::NAME,
                // SAFETY: The task holds a `T`.
                step: |owner| T::step(&*unsafe { job::borrow(owner) }),
                release: job::release::<T>,
            }
        };
        // SAFETY: The routine is for a `T`, and the entry is borrowed from what the task holds.
        unsafe {
            let task = Task::new(Arc::into_raw(owner.clone()), routine);
            owner.timer().0.arm(task, delay, only_sooner);
        }
    }

    /// Disarms the timer without waiting for its routine. Returns whether it was armed.
    pub fn stop(&self) -> bool {
        self.0.home().state.with(|state| state.disarm(&self.0)).is_some()
    }

    /// Disarms the timer for good: later starts do nothing, even from its own routine.
    pub fn close(&self) {
        self.0.home().state.with(|_| self.0.closed.set(true));
        self.stop();
    }

    /// Whether the timer is armed just now.
    pub fn is_armed(&self) -> bool {
        self.0.item.is_linked()
    }
}

impl<Id> Default for Timer<Id> {
    fn default() -> Self {
        Self::new()
    }
}

impl Entry {
    fn home(&self) -> &'static Clock {
        if self.home.load(Relaxed) == 0 {
            // Another processor may win. Its choice is as good.
            _ = self.home.compare_exchange(0, os::processor_slot() as u8 + 1, Relaxed, Relaxed);
        }
        clock(usize::from(self.home.load(Relaxed) - 1))
    }

    /// # Safety
    ///
    /// The entry stays valid and in place for as long as the task exists.
    unsafe fn arm(&self, task: Task, delay: Duration, only_sooner: bool) {
        let (clock, item) = (self.home(), NonNull::from(self).cast());
        let now = Instant::now();
        let deadline = (now + delay).as_nanos().min(LATEST);
        let unused = clock.state.with_unchecked(|state| {
            // SAFETY: A linked entry is in this clock's map.
            let sooner = self.item.is_linked() && unsafe { RawMap::key(item) } <= deadline;
            if !state.open || self.closed.get() || (only_sooner && sooner) {
                return Some(task);
            }
            let replaced = state.disarm(self);
            // Keys must differ, so of timers with one deadline each expires a nanosecond later.
            let mut key = deadline;
            // SAFETY: The map of an open clock is initialised, and the task keeps the entry.
            while !unsafe { state.armed.insert(key, item) } {
                state.skew = (state.skew + 1) % MAX_SKEW;
                key += 1 + state.skew;
            }
            self.armed.set(Some(task));
            clock.fire_by(state, key, now);
            replaced
        });
        drop(unused);
    }
}

/// Later deadlines, centuries away, are taken as this one.
const LATEST: u64 = u64::MAX / 2;
/// The most nanoseconds by which one clash of deadlines delays a timer.
const MAX_SKEW: u64 = 1 << 16;

struct State {
    armed: RawMap,
    /// When the system timer will fire. It is not put off when the first timer is stopped, since
    /// firing once in vain costs less than reprogramming it each time.
    alarm: Option<u64>,
    skew: u64,
    open: bool,
}

impl State {
    fn disarm(&self, entry: &Entry) -> Option<Task> {
        let task = entry.armed.take()?;
        // SAFETY: The entry was armed, and callers pass only entries of this clock.
        unsafe { self.armed.remove(NonNull::from(entry).cast()) };
        Some(task)
    }

    /// The entry that expires first, with its deadline. Its task keeps it valid.
    fn first(&self) -> Option<(NonNull<Entry>, u64)> {
        // SAFETY: The item is in the map.
        self.armed.list().head().map(|item| (item.cast(), unsafe { RawMap::key(item.cast()) }))
    }

    fn disarm_first(&self) -> Option<(NonNull<Entry>, Task)> {
        let (entry, _) = self.first()?;
        // SAFETY: An armed entry is valid.
        Some((entry, self.disarm(unsafe { entry.as_ref() })?))
    }
}

#[repr(align(128))]
struct Clock {
    state: SpinLock<State>,
    /// Open whenever the clock is.
    timer: os::Timer,
    /// Expires timers one at a time, so that any number may be due together.
    expiry: Job,
}

static CLOCKS: [Clock; PROCESSOR_SLOTS] = [const {
    Clock {
        state: SpinLock::new(State { armed: RawMap::new(0), alarm: None, skew: 0, open: false }),
        timer: os::Timer::new(),
        expiry: Job::new(),
    }
}; PROCESSOR_SLOTS];

fn clock(index: usize) -> &'static Clock {
    table::entry(&CLOCKS, index)
}

impl Clock {
    fn fire_by(&'static self, state: &mut State, deadline: u64, now: Instant) {
        if state.open && state.alarm.is_none_or(|alarm| deadline < alarm) {
            state.alarm = Some(deadline);
            // SAFETY: The clock is open.
            unsafe { self.timer.set(Instant::from_nanos(deadline) - now) };
        }
    }

    fn expire_one(&'static self) -> Progress {
        let now = Instant::now();
        let due = self.state.with(|state| {
            let (_, deadline) = state.first()?;
            if deadline > now.as_nanos() {
                self.fire_by(state, deadline, now);
                return None;
            }
            state.disarm_first()
        });
        let Some((entry, task)) = due else { return Progress::Done };
        // If the job refuses the task, that must still outlive the borrow of the entry.
        let mut task = Some(task);
        // SAFETY: The task keeps the entry, and is taken at most once.
        let ticket = unsafe { entry.as_ref().job.request(|| task.take().unwrap_unchecked()) };
        if let Some(ticket) = ticket {
            dpc_queue::submit(Class::Short, ticket);
        }
        Progress::More
    }
}

fn fired(index: usize) {
    static EXPIRY: Routine = Routine {
        name: "timer expiry",
        // SAFETY: The task below points to a static clock.
        step: |clock| unsafe { clock.value.cast::<Clock>().as_ref() }.expire_one(),
        release: |_| {},
    };
    let clock = clock(index);
    clock.state.with(|state| state.alarm = None);
    let owner = RawArc { value: NonNull::from(clock).cast(), hold: Hold::NONE };
    // SAFETY: The routine is for a clock, which is static.
    if let Some(ticket) = unsafe { clock.expiry.request(|| Task::new(owner, &EXPIRY)) } {
        dpc_queue::submit(Class::Short, ticket);
    }
}

pub(super) fn start() -> Result<(), AllocError> {
    for (index, clock) in CLOCKS.iter().enumerate() {
        // SAFETY: The clock is closed, and the last `stop` has flushed its DPC.
        unsafe { clock.timer.open(os::Callback { function: fired, context: index }) }?;
        clock.state.with(|state| {
            // SAFETY: The map is in a static.
            unsafe { state.armed.init() };
            (state.open, state.alarm) = (true, None);
        });
    }
    Ok(())
}

pub(super) fn stop(passive: Passive) {
    for clock in &CLOCKS {
        if clock.state.with(|state| core::mem::take(&mut state.open)) {
            // SAFETY: The timer is set only under the lock of an open clock.
            unsafe { clock.timer.close(passive) };
            while clock.state.with(|state| state.disarm_first()).is_some() {}
        }
    }
}
