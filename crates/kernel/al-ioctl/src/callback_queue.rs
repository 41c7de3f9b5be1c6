//! A callback queue: records on one side, and the requests that wait for them on the other.

use access_layer::object::{Charge, Handle, Instance, Ref, Resource};
use complib_kmode::mem::{Box, Fifo};
use complib_kmode::sync::SpinLock;
use complib_kmode::thread::ThreadId;
use complib_kmode::trace::AL_DBG_ERROR;
use complib_kmode::{OrBug, trace_error};
use ibal_abi::{Plain, ntstatus};
use verbs::{OrNoMemory, Result};

use super::in_flight::{Blocker, DestroyId, InFlight};
use super::{NtStatus, PendedRequest, TAG};

const MAX_RECORDS: usize = 1 << 18;
const MAX_WAITERS: usize = 256;

/// What a queue carries.
pub(super) trait Record: Plain + Send + Sync {
    /// Whether the process needs it even when it destroys the record's object, which then waits for it.
    fn is_mandatory(&self) -> bool {
        false
    }

    /// A mandatory record, as it is delivered once its object's destroy has begun.
    fn after_destroy(self) -> Self {
        self
    }
}

/// Delivers one record per request, in order. Where records were lost, one request fails with `DATA_OVERRUN`.
pub(super) struct CallbackQueue<R> {
    instance: Ref<Instance>,
    state: SpinLock<State<R>>,
}

struct State<R> {
    records: Fifo<Entry<R>>,
    charge: Charge,
    /// Records were lost after the newest one in the queue.
    gap: bool,
    /// Each with the thread that sent it.
    waiters: Fifo<(Box<dyn PendedRequest>, ThreadId)>,
    in_flight: InFlight,
    closed: bool,
}

struct Entry<R> {
    source: Option<Handle>,
    after_gap: bool,
    record: R,
}

/// What is to be done once the lock is released.
enum Step<R> {
    Deliver(Box<dyn PendedRequest>, Result<R, NtStatus>),
    DropWaiter(Box<dyn PendedRequest>),
    DroppedRecord,
}

impl<R: Record> CallbackQueue<R> {
    /// An empty queue. It is boxed and not inlined, to keep it off the stack that builds a session.
    #[inline(never)]
    pub(super) fn try_new(instance: &Ref<Instance>) -> Result<Box<Self>> {
        let charge = Charge::new(instance.quotas(), Resource::WaitingBytes, 0)?;
        let state = State {
            records: Fifo::new(TAG),
            charge,
            gap: false,
            waiters: Fifo::new(TAG),
            in_flight: InFlight::new(),
            closed: false,
        };
        let queue = Self { instance: instance.clone(), state: SpinLock::new(state) };
        Box::try_new(TAG, queue).or_no_memory()
    }

    /// Queues a record, at any IRQL. Unless it is mandatory, it is withheld if `source` is destroyed first.
    pub(super) fn post(&self, source: Option<Handle>, record: R) {
        if !self.state.with(|state| state.closed || state.push(source, record)) {
            trace_error!(
                AL_DBG_ERROR,
                "a callback record of {:#x} is lost: its queue is full",
                self.instance.handle().to_raw()
            );
        }
        // One drop bounds the time at dispatch level. Further withheld records can lie before a waiting request
        // only while that request's `wait` is still dropping them.
        self.deliver(1);
    }

    /// Notes that `thread` is back from a callback.
    pub(super) fn callback_returned(&self, thread: ThreadId, has_completion_port: bool) {
        self.state.with(|state| state.in_flight.request_arrived(thread, has_completion_port));
    }

    /// Lets no destroy wait for this queue, until the next [`callback_returned`](Self::callback_returned).
    pub(super) fn forget_reader(&self) {
        self.state.with(|state| state.in_flight.forget_reader());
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
                || state.in_flight.reserve(waiters).is_err()
                || state.waiters.try_reserve_one().is_err()
            {
                return Some(ntstatus::INSUFFICIENT_RESOURCES);
            }
            let pushed = state.waiters.push_within_capacity(request.take()?);
            request = pushed.or_bug("no room is reserved for a waiting request").err();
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
        let (waiter, reader) = state.waiters.front_mut()?;
        let (reader, next) = (*reader, state.records.front_mut());
        let gap = next.as_ref().map_or(state.gap, |entry| entry.after_gap);
        let mut is_late = false;
        if !gap {
            let Entry { source, record, .. } = next.as_ref()?;
            if let Some(source) = source.filter(|source| !self.instance.owns(*source)) {
                if !record.is_mandatory() || !state.in_flight.has_mandatory(source) {
                    return state.pop().map(|_| Step::DroppedRecord);
                }
                is_late = true;
            }
        }
        if !waiter.unmark_cancelable() {
            return state.waiters.pop().map(|(request, _)| Step::DropWaiter(request));
        }
        let answer = if gap {
            *next.map_or(&mut state.gap, |entry| &mut entry.after_gap) = false;
            state.in_flight.delivered(None, reader, None);
            Err(ntstatus::DATA_OVERRUN)
        } else {
            let Entry { source, record, .. } = state.pop()?;
            let mandatory = source.filter(|_| record.is_mandatory());
            let awaited = mandatory.and_then(|source| state.in_flight.remove_mandatory(source));
            state.in_flight.delivered(source, reader, awaited);
            Ok(if is_late { record.after_destroy() } else { record })
        };
        Some(Step::Deliver(state.waiters.pop()?.0, answer))
    }

    /// Has a destroy wait for the callbacks and the mandatory records of the objects that it has just ended.
    pub(super) fn assign(&self, destroy: DestroyId) {
        self.state
            .with(|state| state.in_flight.assign(destroy, |source| !self.instance.owns(source)));
    }

    /// What still holds up a destroy that `thread` has sent, and how many records that concerns.
    pub(super) fn blocker(&self, destroy: DestroyId, thread: ThreadId) -> (Option<Blocker>, usize) {
        self.state.with(|state| state.in_flight.blocker(destroy, thread))
    }

    /// Withholds the records that a destroy has waited for in vain.
    pub(super) fn give_up(&self, destroy: DestroyId) {
        self.state.with(|state| state.in_flight.give_up(destroy));
    }

    /// Cancels the waiting requests and all later ones.
    pub(super) fn close(&self) {
        let (records, waiters) = self.state.with(|state| {
            state.closed = true;
            state.in_flight.forget_reader();
            let records = state.records.take();
            state.update_charge();
            (records, state.waiters.take())
        });
        drop((records, waiters));
    }
}

impl<R: Record> State<R> {
    fn push(&mut self, source: Option<Handle>, record: R) -> bool {
        let queued = self.append(source, record).is_some();
        self.gap = !queued;
        self.update_charge();
        queued
    }

    fn append(&mut self, source: Option<Handle>, record: R) -> Option<()> {
        if self.records.len() >= MAX_RECORDS {
            return None;
        }
        self.charge.set(Self::bytes(self.records.len() + 1)).ok()?;
        self.records.try_reserve_one().ok()?;
        if let Some(source) = source.filter(|_| record.is_mandatory()) {
            self.in_flight.add_mandatory(source).ok()?;
        }
        let entry = Entry { source, after_gap: self.gap, record };
        self.records.push_within_capacity(entry).or_bug("no room is reserved for a record").ok()
    }

    fn pop(&mut self) -> Option<Entry<R>> {
        let entry = self.records.pop();
        self.update_charge();
        entry
    }

    fn update_charge(&mut self) {
        self.charge.lower_to(Self::bytes(self.records.len()));
    }

    const fn bytes(records: usize) -> u64 {
        (records * size_of::<Entry<R>>()) as u64
    }
}
