//! The asynchronous processor: a queue served by threads at passive level.

#![allow(unsafe_code)]

use core::marker::PhantomData;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use super::job::{self, Job, Queue, Routine, Task, Ticket};
use super::{Progress, woken};
use crate::mem::{AllocError, Arc, Tag, Vec};
use crate::sync::{Mutex, SpinLock, parking};
use crate::thread::{self, Thread, ThreadId};
use crate::{Passive, bug_on};

const TAG: Tag = Tag::new(b"ClWk");

/// Something that a [`Worker`] can run.
pub trait Work<Id = ()>: Send + Sync + Sized + 'static {
    /// The item embedded in `self`.
    fn work_item(&self) -> &WorkItem<Id>;

    /// Does the work. It may block, which occupies one of the worker's threads.
    fn run(this: &Arc<Self>, passive: Passive);
}

/// The place of a [`Work`] in a worker's queue.
pub struct WorkItem<Id = ()>(Job, PhantomData<fn(Id)>);

impl<Id> WorkItem<Id> {
    /// An item that is not queued.
    pub const fn new() -> Self {
        Self(Job::new(), PhantomData)
    }
}

impl<Id> Default for WorkItem<Id> {
    fn default() -> Self {
        Self::new()
    }
}

struct State {
    queue: Queue,
    /// Threads that are running an item.
    busy: usize,
    /// Threads that have found nothing to do.
    idle: usize,
    stopping: bool,
}

impl State {
    fn is_stopped(&self) -> bool {
        self.stopping && self.busy == 0 && self.queue.is_empty()
    }
}

struct Shared {
    state: SpinLock<State>,
    /// Changes whenever idle threads should look again. They park on its address.
    wakes: AtomicU32,
    /// The threads that are serving. The system reuses the id of one that has ended.
    ids: SpinLock<Vec<ThreadId>>,
}

impl Shared {
    fn key(&self) -> usize {
        core::ptr::from_ref(&self.wakes).addr()
    }

    fn wake(&self, threads: usize) {
        self.wakes.fetch_add(1, Relaxed);
        parking::unpark(self.key(), threads);
    }

    fn push(&self, ticket: Ticket) -> bool {
        let accepted = self.state.with(|state| {
            if state.is_stopped() {
                return Err(ticket);
            }
            state.queue.push(ticket);
            Ok(state.idle > 0)
        });
        match accepted {
            Ok(has_idle_thread) => {
                if has_idle_thread {
                    woken::note_wake_up();
                    self.wake(1);
                }
                true
            }
            Err(ticket) => {
                ticket.cancel();
                false
            }
        }
    }

    fn serve(&self, passive: Passive) {
        let (mut again, mut busy, mut idle) = (None, false, false);
        loop {
            let (next, stopped, wakes) = self.state.with(|state| {
                if let Some(ticket) = again.take() {
                    state.queue.push(ticket);
                }
                let next = state.queue.pop();
                state.busy = state.busy + usize::from(next.is_some()) - usize::from(busy);
                state.idle = state.idle + usize::from(next.is_none()) - usize::from(idle);
                (next, state.is_stopped(), self.wakes.load(Relaxed))
            });
            (busy, idle) = (next.is_some(), next.is_none());
            match next {
                Some(ticket) => again = ticket.step(),
                None if stopped => return self.wake(usize::MAX),
                None => {
                    parking::park(passive, self.key(), None, || self.wakes.load(Relaxed) == wakes);
                    woken::note_running();
                }
            }
        }
    }

    fn begin_stop(&self) {
        self.state.with(|state| state.stopping = true);
        self.wake(usize::MAX);
    }
}

/// Threads that run [`Work`] in the order in which it was queued.
///
/// Dropping a worker stops it without waiting; [`stop`](crate::stop) then waits for its threads.
pub struct Worker {
    shared: Arc<Shared>,
    threads: SpinLock<Vec<Thread>>,
    /// Makes a second caller of `stop` wait for the first.
    joining: Mutex<()>,
}

impl Worker {
    /// Starts `threads` threads, or one for each processor if that is 0.
    #[track_caller]
    pub fn start(passive: Passive, name: &'static str, threads: usize) -> Result<Self, AllocError> {
        let count = if threads == 0 { thread::processor_count() } else { threads };
        let shared = Shared {
            state: SpinLock::new(State { queue: Queue::new(), busy: 0, idle: 0, stopping: false }),
            wakes: AtomicU32::new(0),
            ids: SpinLock::new(Vec::try_with_capacity(TAG, count)?),
        };
        let threads = SpinLock::new(Vec::try_with_capacity(TAG, count)?);
        let mut worker =
            Self { shared: Arc::try_new(TAG, shared)?, threads, joining: Mutex::new(()) };
        for _ in 0..count {
            let shared = worker.shared.clone();
            let thread = Thread::spawn(passive, name, move |passive| {
                let id = thread::current();
                let listed = shared.ids.with(|ids| ids.push_within_capacity(id).is_ok());
                bug_on!(!listed, "a worker has more threads than it has room for");
                shared.serve(passive);
                shared.ids.with(|ids| ids.retain(|&other| other != id));
            });
            if let Err(error) = thread.and_then(|thread| worker.threads.get_mut().try_push(thread))
            {
                worker.stop(passive);
                return Err(error);
            }
        }
        Ok(worker)
    }

    /// Has `owner` run. Returns `false` only if the worker has stopped.
    ///
    /// An item that is queued or running on another worker stays with that one.
    #[track_caller]
    pub fn queue<Id, W: Work<Id>>(&self, owner: &Arc<W>) -> bool {
        let routine = &const {
            Routine {
                name: "",
                step: |owner| {
                    // SAFETY: The task holds a `W`, and only workers' threads run work items.
                    unsafe { W::run(&job::borrow(owner), Passive::assume()) };
                    Progress::Done
                },
                release: job::release::<W>,
            }
        };
        let reference = owner.clone();
        // SAFETY: The routine is for a `W`, and the item is borrowed from what the task holds.
        let ticket =
            unsafe { owner.work_item().0.request(|| Task::new(Arc::into_raw(reference), routine)) };
        ticket.is_none_or(|ticket| self.shared.push(ticket))
    }

    /// Whether the caller is one of this worker's threads, and so must not wait for its work.
    pub fn is_current(&self) -> bool {
        let current = thread::current();
        self.shared.ids.with(|ids| ids.contains(&current))
    }

    /// Runs what is left, and what that queues, and then ends the threads. Called from one of
    /// those, it leaves the wait to the library's [`stop`](crate::stop).
    pub fn stop(&self, passive: Passive) {
        self.shared.begin_stop();
        if self.is_current() {
            // The caller's own work may keep this worker alive until the driver has gone.
            return drop(self.threads.with(Vec::take));
        }
        let _joining = self.joining.lock(passive);
        for thread in self.threads.with(Vec::take) {
            thread.join(passive);
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.shared.begin_stop();
    }
}
