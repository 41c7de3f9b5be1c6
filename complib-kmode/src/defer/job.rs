//! What work items, DPCs and timers share: a request that coalesces, and a queue of them.

#![allow(unsafe_code)]

use core::cell::Cell;
use core::ptr::NonNull;

use super::Progress;
use crate::OrBug;
use crate::mem::{Arc, RawArc};
use crate::sync::atomic::AtomicU32;
use crate::sync::atomic::Ordering::{AcqRel, Relaxed};

const REQUESTED: u32 = 1;
const RUNNING: u32 = 2;

/// How to treat an owner whose type has been erased.
pub(crate) struct Routine {
    pub(crate) name: &'static str,
    pub(crate) step: unsafe fn(RawArc) -> Progress,
    pub(crate) release: unsafe fn(RawArc),
}

/// # Safety
///
/// `owner` is an `Arc<T>`'s, and is still held.
#[inline]
pub(crate) unsafe fn borrow<T>(owner: RawArc) -> core::mem::ManuallyDrop<Arc<T>> {
    // SAFETY: As the caller promises; the result is never dropped.
    core::mem::ManuallyDrop::new(unsafe { Arc::from_raw(owner) })
}

/// # Safety
///
/// `owner` is an `Arc<T>`'s, and is given up.
pub(crate) unsafe fn release<T>(owner: RawArc) {
    // SAFETY: As the caller promises.
    drop(unsafe { Arc::<T>::from_raw(owner) });
}

/// A reference to an owner that is `Send + Sync`, with the routine to run on it.
pub(crate) struct Task {
    owner: RawArc,
    routine: &'static Routine,
}

impl Task {
    /// # Safety
    ///
    /// `routine` is for this owner, which is `Send + Sync`. The task takes over the reference.
    pub(crate) unsafe fn new(owner: RawArc, routine: &'static Routine) -> Self {
        Self { owner, routine }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        // SAFETY: The routine is for this owner, and the task has its reference.
        unsafe { (self.routine.release)(self.owner) }
    }
}

pub(crate) struct Job {
    /// Whoever raises this from zero gets the [`Ticket`], and with it the other fields.
    state: AtomicU32,
    /// Where the budget's statistics for this job are kept, plus one; zero until known.
    statistics: Cell<u8>,
    next: Cell<Option<Ticket>>,
    task: Cell<Option<Task>>,
}

// SAFETY: Only the holder of the one ticket uses the cells, and a task's owner is `Send + Sync`.
unsafe impl Send for Job {}
// SAFETY: As for `Send`.
unsafe impl Sync for Job {}

impl Job {
    pub(crate) const fn new() -> Self {
        Self {
            state: AtomicU32::new(0),
            statistics: Cell::new(0),
            next: Cell::new(None),
            task: Cell::new(None),
        }
    }

    /// Asks for a run. Returns the ticket to queue, unless the job is already queued or running.
    ///
    /// # Safety
    ///
    /// The job stays valid and in place for as long as the task exists.
    #[inline]
    pub(crate) unsafe fn request(&self, task: impl FnOnce() -> Task) -> Option<Ticket> {
        if self.state.fetch_or(REQUESTED, AcqRel) != 0 {
            return None;
        }
        self.task.set(Some(task()));
        Some(Ticket(NonNull::from(self)))
    }
}

/// The duty to run a job until it is idle, or to [`cancel`](Self::cancel) it.
pub(crate) struct Ticket(NonNull<Job>);

// SAFETY: A job is `Sync`.
unsafe impl Send for Ticket {}

impl Ticket {
    fn job(&self) -> &Job {
        // SAFETY: The job's task, which exists as long as the ticket, keeps it valid.
        unsafe { self.0.as_ref() }
    }

    pub(crate) fn name(&self) -> &'static str {
        let task = self.job().task.take();
        let name =
            task.as_ref().or_bug("a queued job has no task").map_or("", |task| task.routine.name);
        self.job().task.set(task);
        name
    }

    /// The place of the job's statistics, which `look_up` finds from its name the first time.
    pub(crate) fn statistics(&self, look_up: impl FnOnce(&'static str) -> u8) -> usize {
        let statistics = &self.job().statistics;
        if statistics.get() == 0 {
            statistics.set(look_up(self.name()) + 1);
        }
        usize::from(statistics.get() - 1)
    }

    /// Runs one step. Returns the ticket if there is more to do, or a new request has come.
    pub(crate) fn step(self) -> Option<Self> {
        let job = self.job();
        job.state.swap(RUNNING, AcqRel);
        let task = job.task.take().or_bug("a queued job has no task")?;
        // SAFETY: The routine is for this owner, and the task has its reference.
        let progress = unsafe { (task.routine.step)(task.owner) };
        if progress == Progress::Done
            && job.state.compare_exchange(RUNNING, 0, AcqRel, Relaxed).is_ok()
        {
            // Dropping the task may free the job.
            return None;
        }
        job.task.set(Some(task));
        Some(self)
    }

    /// Makes the job idle without running it.
    pub(crate) fn cancel(self) {
        let task = self.job().task.take();
        self.job().state.swap(0, AcqRel);
        drop(task);
    }
}

/// Tickets in order of arrival, chained through their jobs.
pub(crate) struct Queue {
    first: Option<Ticket>,
    last: Option<NonNull<Job>>,
}

// SAFETY: It holds only tickets.
unsafe impl Send for Queue {}

impl Queue {
    pub(crate) const fn new() -> Self {
        Self { first: None, last: None }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    pub(crate) fn push(&mut self, ticket: Ticket) {
        match self.last.replace(ticket.0) {
            // SAFETY: The queue holds the ticket of its last job.
            Some(last) => unsafe { last.as_ref() }.next.set(Some(ticket)),
            None => self.first = Some(ticket),
        }
    }

    pub(crate) fn push_front(&mut self, ticket: Ticket) {
        self.last.get_or_insert(ticket.0);
        ticket.job().next.set(self.first.take());
        self.first = Some(ticket);
    }

    pub(crate) fn pop(&mut self) -> Option<Ticket> {
        let ticket = self.first.take()?;
        self.first = ticket.job().next.take();
        if self.first.is_none() {
            self.last = None;
        }
        Some(ticket)
    }
}
