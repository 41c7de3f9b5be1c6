//! A callback queue: records on one side, and the requests that wait for them on the other.

use access_layer::object::{Charge, Handle, Instance, Ref, Resource};
use complib_kmode::mem::{Box, Fifo};
use complib_kmode::sync::SpinLock;
use complib_kmode::thread::ThreadId;
use complib_kmode::trace::AL_DBG_ERROR;
use complib_kmode::trace_error;
use ibal_abi::{Plain, ntstatus};
use verbs::Result;

use super::running::{Obstacle, Running, Ticket};
use super::{NtStatus, PendedRequest, TAG};

const MAX_RECORDS: usize = 1 << 18;
const MAX_WAITERS: usize = 256;

/// What a queue carries.
pub(super) trait Record: Plain + Send + Sync {
    /// Whether the process needs it even when it destroys the record's object, which then waits for it.
    fn is_owed(&self) -> bool {
        false
    }

    /// An owed record, as it is delivered once its object's destroy has begun.
    fn cut_short(self) -> Self {
        self
    }
}

/// Delivers one record per request, in order. Where records were lost, one request fails with `DATA_OVERRUN`.
pub(super) struct Mailbox<R> {
    instance: Ref<Instance>,
    state: SpinLock<State<R>>,
}

struct State<R> {
    records: Fifo<Letter<R>>,
    charge: Charge,
    /// Records were lost after the newest one in the queue.
    gap: bool,
    /// Each with the thread that sent it.
    waiters: Fifo<(Box<dyn PendedRequest>, ThreadId)>,
    running: Running,
    closed: bool,
}

struct Letter<R> {
    source: Option<Handle>,
    after_gap: bool,
    record: R,
}

/// What one turn of the lock has found to do outside it.
enum Step<R> {
    Deliver(Box<dyn PendedRequest>, Result<R, NtStatus>),
    DropWaiter(Box<dyn PendedRequest>),
    DroppedRecord,
}

impl<R: Record> Mailbox<R> {
    pub(super) fn new(instance: &Ref<Instance>) -> Result<Self> {
        let charge = Charge::new(instance.quotas(), Resource::QueueBytes, 0)?;
        let state = State {
            records: Fifo::new(TAG),
            charge,
            gap: false,
            waiters: Fifo::new(TAG),
            running: Running::new(),
            closed: false,
        };
        Ok(Self { instance: instance.clone(), state: SpinLock::new(state) })
    }

    /// Queues a record, at any IRQL. It is withheld if `source` is destroyed before its turn, unless it is owed.
    pub(super) fn post(&self, source: Option<Handle>, record: R) {
        if !self.state.with(|state| state.closed || state.push(source, record)) {
            trace_error!(
                AL_DBG_ERROR,
                "a callback record of {:#x} is lost: its queue is full",
                self.instance.handle().to_raw()
            );
        }
        // A request meets withheld records only while its `wait` is dropping them, and that goes on to the end.
        self.deliver(1);
    }

    /// Notes that `thread` is back from a callback.
    pub(super) fn callback_returned(&self, thread: ThreadId, has_completion_port: bool) {
        self.state.with(|state| state.running.asked(thread, has_completion_port));
    }

    /// Lets no destroy wait for this queue, until the next [`callback_returned`](Self::callback_returned).
    pub(super) fn forget_reader(&self) {
        self.state.with(|state| state.running.forget_reader());
    }

    /// Gives the next record to `request`, which `thread` has sent, now or later.
    pub(super) fn wait(&self, request: Box<dyn PendedRequest>, thread: ThreadId) {
        if self.state.with(|state| state.waiters.len() >= MAX_WAITERS) {
            self.forget_cancelled();
        }
        let mut request = Some((request, thread));
        let refusal = self.state.with(|state| {
            if state.closed {
                return Some(ntstatus::CANCELLED);
            }
            let waiters = state.waiters.len() + 1;
            if waiters > MAX_WAITERS
                || state.running.reserve(waiters).is_err()
                || state.waiters.try_reserve_one().is_err()
            {
                return Some(ntstatus::INSUFFICIENT_RESOURCES);
            }
            request = state.waiters.push_within_capacity(request.take()?).err();
            request.as_ref().map(|_| ntstatus::INSUFFICIENT_RESOURCES)
        });
        if let (Some(status), Some((mut request, _))) = (refusal, request) {
            request.complete(status, &[]);
        }
        self.deliver(usize::MAX);
    }

    fn forget_cancelled(&self) {
        for _ in 0..MAX_WAITERS {
            let cancelled = self.state.with(|state| {
                state.waiters.try_reserve_one().ok()?;
                let waiter = state.waiters.pop()?;
                if waiter.0.is_cancelled() {
                    return Some(waiter);
                }
                state.waiters.push_within_capacity(waiter).err()
            });
            drop(cancelled);
        }
    }

    fn deliver(&self, mut drops: usize) {
        while let Some(step) = self.state.with(|state| self.next_step(state)) {
            match step {
                Step::Deliver(mut request, Ok(record)) => {
                    request.complete(ntstatus::SUCCESS, record.as_bytes())
                }
                Step::Deliver(mut request, Err(status)) => request.complete(status, &[]),
                Step::DropWaiter(request) => drop(request),
                Step::DroppedRecord if drops == 0 => break,
                Step::DroppedRecord => drops -= 1,
            }
        }
    }

    fn next_step(&self, state: &mut State<R>) -> Option<Step<R>> {
        let (waiter, asker) = state.waiters.front_mut()?;
        let (asker, next) = (*asker, state.records.front_mut());
        let gap = next.as_ref().map_or(state.gap, |letter| letter.after_gap);
        let mut is_late = false;
        if !gap {
            let Letter { source, record, .. } = next.as_ref()?;
            if let Some(source) = source.filter(|source| !self.instance.owns(*source)) {
                if !record.is_owed() || !state.running.owes(source) {
                    return state.pop().map(|_| Step::DroppedRecord);
                }
                is_late = true;
            }
        }
        if !waiter.claim() {
            return state.waiters.pop().map(|(request, _)| Step::DropWaiter(request));
        }
        let answer = if gap {
            *next.map_or(&mut state.gap, |letter| &mut letter.after_gap) = false;
            state.running.delivered(None, asker, None);
            Err(ntstatus::DATA_OVERRUN)
        } else {
            let Letter { source, record, .. } = state.pop()?;
            let owed = source.filter(|_| record.is_owed());
            let awaited = owed.and_then(|source| state.running.repay(source));
            state.running.delivered(source, asker, awaited);
            Ok(if is_late { record.cut_short() } else { record })
        };
        Some(Step::Deliver(state.waiters.pop()?.0, answer))
    }

    /// Has a destroy wait for the callbacks and the owed records of the objects that it has just ended.
    pub(super) fn claim(&self, ticket: Ticket) {
        self.state.with(|state| state.running.claim(ticket, |source| !self.instance.owns(source)));
    }

    /// What still holds up a destroy that `thread` has sent, and how many records that concerns.
    pub(super) fn obstacle(&self, ticket: Ticket, thread: ThreadId) -> (Option<Obstacle>, usize) {
        self.state.with(|state| state.running.obstacle(ticket, thread))
    }

    /// Withholds the records that a destroy has waited for in vain.
    pub(super) fn give_up(&self, ticket: Ticket) {
        self.state.with(|state| state.running.give_up(ticket));
    }

    /// Cancels the waiting requests and all later ones.
    pub(super) fn close(&self) {
        let (records, waiters) = self.state.with(|state| {
            state.closed = true;
            state.running.forget_reader();
            let records = state.records.take();
            state.settle();
            (records, state.waiters.take())
        });
        drop((records, waiters));
    }
}

impl<R: Record> State<R> {
    fn push(&mut self, source: Option<Handle>, record: R) -> bool {
        let owed = source.filter(|_| record.is_owed());
        let queued = self.records.len() < MAX_RECORDS
            && self.charge.set(Self::bytes(self.records.len() + 1)).is_ok()
            && self.records.try_reserve_one().is_ok()
            && owed.is_none_or(|source| self.running.owe(source).is_ok())
            && self
                .records
                .push_within_capacity(Letter { source, after_gap: self.gap, record })
                .is_ok();
        self.gap = !queued;
        self.settle();
        queued
    }

    fn pop(&mut self) -> Option<Letter<R>> {
        self.records.pop().inspect(|_| self.settle())
    }

    fn settle(&mut self) {
        self.charge.lower_to(Self::bytes(self.records.len()));
    }

    const fn bytes(records: usize) -> u64 {
        (records * size_of::<Letter<R>>()) as u64
    }
}
