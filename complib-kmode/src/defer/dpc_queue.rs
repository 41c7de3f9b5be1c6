//! Each processor's two queues of budgeted routines: short work, and the bulk work of [shares](super::Share).
//!
//! One system DPC serves both, short work first, so the budget bounds the sum of all routines, including those that
//! schedule each other. When it is spent, each queue that has work left passes to its own thread, and the DPC does not
//! serve it again until that has emptied it. So neither watchdog limit can be reached, and short work still runs at once
//! beside a long transfer.
//!
//! The threads have a real-time priority, since programs spin while they wait for their work. They pause now and then,
//! so that a long transfer does not freeze those in turn.

#![allow(unsafe_code)]

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use core::time::Duration;

use super::job::{Queue, Ticket};
use super::{budget, woken};
use crate::Passive;
use crate::mem::{AllocError, table};
use crate::os::{self, PROCESSOR_SLOTS};
use crate::sync::{Event, Mutex, SpinLock};
use crate::thread::{self, Thread};
use crate::trace::{AL_DBG_MGR, trace_verbose, trace_warn};

/// The thread pauses after this much work. A pause lasts up to a millisecond more than is asked.
const BURST_NANOS: u64 = 8_000_000;
const PAUSE_NANOS: u64 = 1_000_000;

/// The queues of a processor, in the order in which its DPC serves them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    Short,
    Bulk,
}

const CLASSES: [Class; 2] = [Class::Short, Class::Bulk];

/// Who serves a queue.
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
    /// By [`Class`].
    queues: [(Queue, Server); 2],
    /// The DPC is queued or running, and will look at the queues again.
    is_dpc_due: bool,
    stopping: bool,
}

impl State {
    fn queue(&mut self, class: Class) -> &mut (Queue, Server) {
        let [short, bulk] = &mut self.queues;
        if class == Class::Short { short } else { bulk }
    }
}

/// The thread that takes over one queue.
struct Overflow {
    /// Tells the thread to look at the state.
    wake: Event,
    thread: Mutex<Option<Thread>>,
    /// Open whenever there is a thread. A timed wait would last until the next clock tick.
    pause: os::Timer,
    pause_is_over: Event,
}

#[repr(align(128))]
struct Processor {
    state: SpinLock<State>,
    /// Initialised whenever a queue is open.
    dpc: os::Dpc,
    /// By [`Class`].
    overflows: [Overflow; 2],
    /// The end of the short queue's last pause. Bulk work must not fill it.
    rests_until: AtomicU64,
}

static PROCESSORS: [Processor; PROCESSOR_SLOTS] = [const {
    Processor {
        state: SpinLock::new(State {
            queues: [const { (Queue::new(), Server::Closed) }; 2],
            is_dpc_due: false,
            stopping: false,
        }),
        dpc: os::Dpc::new(),
        overflows: [const {
            Overflow {
                wake: Event::new(),
                thread: Mutex::new(None),
                pause: os::Timer::new(),
                pause_is_over: Event::new(),
            }
        }; 2],
        rests_until: AtomicU64::new(0),
    }
}; PROCESSOR_SLOTS];

fn processor_at(index: usize) -> &'static Processor {
    table::entry(&PROCESSORS, index)
}

/// Queues a job on the caller's processor. After the library has stopped it cancels the job, and gives `false`.
pub(super) fn submit(class: Class, ticket: Ticket) -> bool {
    // A processor that was added after the start has no queue of its own.
    let submitted = processor_at(os::processor_slot()).push(class, ticket);
    submitted.or_else(|ticket| processor_at(0).push(class, ticket)).map_err(Ticket::cancel).is_ok()
}

impl Processor {
    fn overflow(&self, class: Class) -> &Overflow {
        table::entry(&self.overflows, class as usize)
    }

    fn push(&'static self, class: Class, ticket: Ticket) -> Result<(), Ticket> {
        self.state.with(|state| {
            let (jobs, server) = state.queue(class);
            if *server == Server::Closed {
                return Err(ticket);
            }
            jobs.push(ticket);
            if *server == Server::Nobody {
                *server = Server::Dpc;
                if !core::mem::replace(&mut state.is_dpc_due, true) {
                    // SAFETY: The queue is open. Its lock keeps it so until the DPC is queued.
                    unsafe { self.dpc.queue() };
                }
            }
            Ok(())
        })
    }

    /// Takes the next job of a queue. If there is none, its service ends.
    fn pop(&self, state: &mut State, class: Class) -> Option<Ticket> {
        let (jobs, server) = state.queue(class);
        let next = jobs.pop();
        if next.is_none() {
            *server = Server::Nobody;
            if state.stopping {
                self.overflow(class).wake.set();
            }
        }
        next
    }

    fn next_for_dpc(&self) -> Option<(Class, Ticket)> {
        self.state.with(|state| {
            let next = CLASSES.into_iter().find_map(|class| {
                let is_ours = state.queue(class).1 == Server::Dpc;
                Some((class, is_ours.then(|| self.pop(state, class))??))
            });
            state.is_dpc_due = next.is_some();
            next
        })
    }

    /// Ends a DPC whose budget is spent.
    fn hand_over(&self, unfinished: Option<(Class, Ticket)>) {
        self.state.with(|state| {
            if let Some((class, ticket)) = unfinished {
                state.queue(class).0.push_front(ticket);
            }
            state.is_dpc_due = false;
            for class in CLASSES {
                let (stopping, (jobs, server)) = (state.stopping, state.queue(class));
                if *server == Server::Dpc {
                    *server = if jobs.is_empty() { Server::Nobody } else { Server::Thread };
                    if class == Class::Short && *server == Server::Thread {
                        woken::note_wake_up();
                    }
                    if *server == Server::Thread || stopping {
                        self.overflow(class).wake.set();
                    }
                }
            }
        });
    }

    fn serve_on_thread(&'static self, passive: Passive, class: Class) {
        os::raise_priority(passive);
        let overflow = self.overflow(class);
        // Nanoseconds of work since the last pause, less what idle time has made up for.
        let mut worked: u64 = 0;
        loop {
            let idle_since = os::now();
            overflow.wake.wait(passive);
            overflow.wake.reset();
            if class == Class::Short {
                woken::note_running();
            }
            let idle = os::now().saturating_sub(idle_since);
            worked = worked.saturating_sub(idle.saturating_mul(BURST_NANOS / PAUSE_NANOS));
            let server = self.state.with(|state| {
                let (stopping, (_, server)) = (state.stopping, state.queue(class));
                if stopping && *server == Server::Nobody {
                    *server = Server::Closed;
                }
                *server
            });
            if server == Server::Closed {
                return;
            }
            let next = |unfinished: Option<Ticket>| {
                self.state.with(|state| {
                    if let Some(ticket) = unfinished {
                        state.queue(class).0.push(ticket);
                    }
                    self.pop(state, class)
                })
            };
            let mut unfinished = None;
            while server == Server::Thread
                && let Some(ticket) = next(unfinished)
            {
                // Taking turns keeps a long job from starving the others.
                let began = os::now();
                let (left, ended) = run_turn(ticket, began + budget::turn());
                unfinished = left;
                worked += ended.saturating_sub(began);
                let gives_way = class == Class::Bulk
                    && (ended < self.rests_until.load(Relaxed) || woken::take_overdue(ended));
                if worked >= BURST_NANOS || gives_way {
                    if class == Class::Short {
                        self.rests_until.store(ended + PAUSE_NANOS, Relaxed);
                    }
                    overflow.pause(passive);
                    worked = 0;
                }
            }
        }
    }
}

impl Overflow {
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
    let processor = processor_at(index);
    let mut began = os::now();
    let deadline = began + budget::window();
    while let Some((class, ticket)) = processor.next_for_dpc() {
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
            return processor.hand_over(unfinished.map(|ticket| (class, ticket)));
        }
    }
}

/// `context` counts through the overflow threads of all processors.
fn end_pause(context: usize) {
    let overflows = &processor_at(context / CLASSES.len()).overflows;
    table::entry(overflows, context % CLASSES.len()).pause_is_over.set();
}

pub(super) fn start(passive: Passive) -> Result<(), AllocError> {
    for (index, processor) in PROCESSORS.iter().enumerate().take(thread::processor_count()) {
        // SAFETY: The queues are closed, and the last `stop` has flushed their DPC.
        unsafe { processor.dpc.init(os::Callback { function: serve_in_dpc, context: index }) };
        processor.state.with(|state| (state.is_dpc_due, state.stopping) = (false, false));
        for (class, name) in CLASSES.into_iter().zip(["dpc overflow", "bulk work"]) {
            let (overflow, context) =
                (processor.overflow(class), index * CLASSES.len() + class as usize);
            overflow.wake.reset();
            // SAFETY: The queue is closed, and the last `stop` has flushed the timer's DPC.
            unsafe { overflow.pause.open(os::Callback { function: end_pause, context }) }?;
            let thread = Thread::spawn(passive, name, move |passive| {
                processor.serve_on_thread(passive, class)
            });
            // SAFETY: There is no thread that could set the timer.
            let thread = thread.inspect_err(|_| unsafe { overflow.pause.close(passive) })?;
            *overflow.thread.lock(passive) = Some(thread);
            processor.state.with(|state| state.queue(class).1 = Server::Nobody);
        }
    }
    Ok(())
}

/// Finishes all queued work. Processor 0 closes last, because it takes what the others refuse.
pub(super) fn stop(passive: Passive) {
    for processor in PROCESSORS.iter().rev() {
        processor.state.with(|state| state.stopping = true);
        for overflow in processor.overflows.iter().rev() {
            if let Some(thread) = overflow.thread.lock(passive).take() {
                overflow.wake.set();
                thread.join(passive);
                // SAFETY: The thread has ended.
                unsafe { overflow.pause.close(passive) };
            }
        }
    }
}
