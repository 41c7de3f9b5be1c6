//! Each processor's queue of budgeted routines.
//!
//! One system DPC serves the whole queue, so the budget bounds the sum of all routines, including
//! those that schedule each other. When it is spent the queue passes, as it stands, to a thread,
//! and no DPC runs again until that has emptied it. So neither watchdog limit can be reached.
//!
//! The thread has a real-time priority, since programs spin while they wait for its work. It pauses
//! now and then, so that a long transfer does not freeze them in turn.

#![allow(unsafe_code)]

use core::time::Duration;

use super::budget;
use super::job::{Queue, Ticket};
use crate::Passive;
use crate::mem::{AllocError, table};
use crate::os::{self, PROCESSOR_SLOTS};
use crate::sync::{Event, Mutex, SpinLock};
use crate::thread::{self, Thread};
use crate::trace::{AL_DBG_MGR, trace_verbose, trace_warn};

/// The thread pauses after this much work. A pause lasts up to a millisecond more than is asked.
const BURST_NANOS: u64 = 8_000_000;
const PAUSE_NANOS: u64 = 1_000_000;

/// Who serves the queue.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Server {
    /// The queue is not in use, and refuses work.
    Closed,
    /// The queue is empty.
    Nobody,
    Dpc,
    Thread,
}

struct State {
    jobs: Queue,
    server: Server,
    stopping: bool,
}

#[repr(align(128))]
struct DpcQueue {
    state: SpinLock<State>,
    /// Initialised whenever the queue is open.
    dpc: os::Dpc,
    /// Tells the thread to look at the state.
    wake_thread: Event,
    thread: Mutex<Option<Thread>>,
    /// Open whenever there is a thread. A timed wait would last until the next clock tick.
    pause: os::Timer,
    pause_is_over: Event,
}

static QUEUES: [DpcQueue; PROCESSOR_SLOTS] = [const {
    DpcQueue {
        state: SpinLock::new(State { jobs: Queue::new(), server: Server::Closed, stopping: false }),
        dpc: os::Dpc::new(),
        wake_thread: Event::new(),
        thread: Mutex::new(None),
        pause: os::Timer::new(),
        pause_is_over: Event::new(),
    }
}; PROCESSOR_SLOTS];

fn queue_at(index: usize) -> &'static DpcQueue {
    table::entry(&QUEUES, index)
}

/// Queues a job on the caller's processor.
pub(super) fn submit(ticket: Ticket) {
    // A processor that was added after the start has no queue of its own.
    let submitted =
        queue_at(os::processor_slot()).push(ticket).or_else(|ticket| queue_at(0).push(ticket));
    if let Err(ticket) = submitted {
        // The library has stopped.
        ticket.cancel();
    }
}

impl DpcQueue {
    fn push(&'static self, ticket: Ticket) -> Result<(), Ticket> {
        self.state.with(|state| {
            if state.server == Server::Closed {
                return Err(ticket);
            }
            state.jobs.push(ticket);
            if state.server == Server::Nobody {
                state.server = Server::Dpc;
                // SAFETY: The queue is open. Its lock keeps it so until the DPC is queued.
                unsafe { self.dpc.queue() };
            }
            Ok(())
        })
    }

    /// Takes the next job after putting `unfinished` last. If there is none, service ends.
    fn next(&self, unfinished: Option<Ticket>) -> Option<Ticket> {
        self.state.with(|state| {
            if let Some(ticket) = unfinished {
                state.jobs.push(ticket);
            }
            let next = state.jobs.pop();
            if next.is_none() {
                state.server = Server::Nobody;
                if state.stopping {
                    self.wake_thread.set();
                }
            }
            next
        })
    }

    fn serve_on_thread(&'static self, passive: Passive) {
        os::raise_priority(passive);
        // Nanoseconds of work since the last pause, less what idle time has made up for.
        let mut worked: u64 = 0;
        loop {
            let idle_since = os::now();
            self.wake_thread.wait(passive);
            self.wake_thread.reset();
            let idle = os::now().saturating_sub(idle_since);
            worked = worked.saturating_sub(idle.saturating_mul(BURST_NANOS / PAUSE_NANOS));
            let server = self.state.with(|state| {
                if state.stopping && state.server == Server::Nobody {
                    state.server = Server::Closed;
                }
                state.server
            });
            if server == Server::Closed {
                return;
            }
            let mut unfinished = None;
            while server == Server::Thread
                && let Some(ticket) = self.next(unfinished)
            {
                // Taking turns keeps a long job from starving the others.
                let began = os::now();
                let (left, ended) = run_turn(ticket, began + budget::window());
                unfinished = left;
                worked += ended.saturating_sub(began);
                if worked >= BURST_NANOS {
                    self.pause(passive);
                    worked = 0;
                }
            }
        }
    }

    fn pause(&'static self, passive: Passive) {
        self.pause_is_over.reset();
        // SAFETY: Only the queue's thread calls this.
        unsafe { self.pause.set(Duration::from_nanos(PAUSE_NANOS)) };
        self.pause_is_over.wait(passive);
    }
}

/// Steps a job until it is idle or `deadline` has passed. Returns what is left, and the time.
fn run_turn(mut ticket: Ticket, deadline: u64) -> (Option<Ticket>, u64) {
    loop {
        match (ticket.step(), os::now()) {
            (Some(more), now) if now < deadline => ticket = more,
            outcome => return outcome,
        }
    }
}

fn serve_in_dpc(index: usize) {
    let queue = queue_at(index);
    let mut began = os::now();
    let deadline = began + budget::window();
    while let Some(ticket) = queue.next(None) {
        let statistics = budget::statistics(index, ticket.statistics(budget::register));
        let name = ticket.name();
        trace_verbose!(AL_DBG_MGR, "running {}", name);
        let (unfinished, ended) = run_turn(ticket, deadline);
        let nanos = ended.saturating_sub(began);
        if statistics.record(nanos, unfinished.is_some()) {
            trace_warn!(AL_DBG_MGR, "{} overran the budget: {} us", name, nanos / 1000);
        }
        began = ended;
        if ended >= deadline {
            return queue.state.with(|state| {
                if let Some(ticket) = unfinished {
                    state.jobs.push_front(ticket);
                }
                state.server = if state.jobs.is_empty() { Server::Nobody } else { Server::Thread };
                if state.server == Server::Thread || state.stopping {
                    queue.wake_thread.set();
                }
            });
        }
    }
}

fn end_pause(index: usize) {
    queue_at(index).pause_is_over.set();
}

pub(super) fn start(passive: Passive) -> Result<(), AllocError> {
    for (index, queue) in QUEUES.iter().enumerate().take(thread::processor_count()) {
        queue.wake_thread.reset();
        // SAFETY: The queue is closed, and the last `stop` has flushed the timer's DPC.
        unsafe { queue.pause.open(os::Callback { function: end_pause, context: index }) }?;
        let thread =
            Thread::spawn(passive, "dpc overflow", |passive| queue.serve_on_thread(passive));
        // SAFETY: There is no thread that could set the timer.
        let thread = thread.inspect_err(|_| unsafe { queue.pause.close(passive) })?;
        *queue.thread.lock(passive) = Some(thread);
        // SAFETY: The queue is closed, and the last `stop` has flushed its DPC.
        unsafe { queue.dpc.init(os::Callback { function: serve_in_dpc, context: index }) };
        queue.state.with(|state| (state.server, state.stopping) = (Server::Nobody, false));
    }
    Ok(())
}

/// Finishes all queued work. Queue 0 closes last, because it takes what the others refuse.
pub(super) fn stop(passive: Passive) {
    for queue in QUEUES.iter().rev() {
        if let Some(thread) = queue.thread.lock(passive).take() {
            queue.state.with(|state| state.stopping = true);
            queue.wake_thread.set();
            thread.join(passive);
            // SAFETY: The thread has ended.
            unsafe { queue.pause.close(passive) };
        }
    }
}
