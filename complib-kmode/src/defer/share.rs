//! Shares the time for bulk work: first among shares, and then among the routines of each.

#![allow(unsafe_code)]

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use super::Progress;
use super::dpc_queue::{self, Class};
use super::job::{self, Job, Queue, Routine, Task, Ticket};
use crate::mem::{AllocError, Arc, Tag, Vec};
use crate::os::{self, PROCESSOR_SLOTS};
use crate::sync::SpinLock;
use crate::{OrBug, thread};

const TAG: Tag = Tag::new(b"ClSh");
/// A routine makes so many steps in a row, while its state is in the cache.
const STEPS_IN_A_ROW: u32 = 4;

/// One owner's claim on the time for bulk work, such as a process's. See [`Deferred::share`](super::Deferred::share).
pub struct Share {
    /// By processor.
    parts: Vec<Arc<Part>>,
}

/// The routines of a share that wait on one processor, whose bulk queue has this as a single job.
struct Part {
    routines: SpinLock<(Queue, u32)>,
    is_closed: AtomicBool,
    job: Job,
}

impl Share {
    /// A share with no work.
    #[track_caller]
    pub fn try_new() -> Result<Arc<Self>, AllocError> {
        let mut parts = Vec::new(TAG);
        for _ in 0..thread::processor_count().clamp(1, PROCESSOR_SLOTS) {
            let routines = SpinLock::new((Queue::new(), 0));
            let part = Part { routines, is_closed: AtomicBool::new(false), job: Job::new() };
            parts.try_push(Arc::try_new(TAG, part)?)?;
        }
        Arc::try_new(TAG, Self { parts })
    }

    /// Drops its requests, now and in future, without running them. It is for an owner that is ending.
    pub fn close(&self) {
        self.parts.iter().for_each(|part| part.is_closed.store(true, Relaxed));
    }

    pub(super) fn submit(&self, ticket: Ticket) {
        static ROUTINE: Routine = Routine {
            name: "bulk work",
            // SAFETY: The task below holds a `Part`.
            step: |part| unsafe { job::borrow::<Part>(part) }.step(),
            release: job::release::<Part>,
        };
        let part = self.parts.get(os::processor_slot()).or(self.parts.first());
        let Some(part) = part.or_bug("a share has no part") else { return ticket.cancel() };
        part.routines.with(|(routines, _)| routines.push(ticket));
        // SAFETY: The routine is for a `Part`, and the job is borrowed from what the task holds.
        let own = unsafe { part.job.request(|| Task::new(Arc::into_raw(part.clone()), &ROUTINE)) };
        if own.is_some_and(|own| !dpc_queue::submit(Class::Bulk, own)) {
            while let Some(ticket) = part.routines.with(|(routines, _)| routines.pop()) {
                ticket.cancel();
            }
        }
    }
}

impl Part {
    fn step(&self) -> Progress {
        let Some(ticket) = self.routines.with(|(routines, _)| routines.pop()) else {
            return Progress::Done;
        };
        if self.is_closed.load(Relaxed) {
            ticket.cancel();
        } else if let Some(ticket) = ticket.step() {
            self.routines.with(|(routines, steps)| {
                *steps = (*steps + 1) % STEPS_IN_A_ROW;
                if *steps == 0 { routines.push(ticket) } else { routines.push_front(ticket) }
            });
        }
        Progress::More
    }
}
