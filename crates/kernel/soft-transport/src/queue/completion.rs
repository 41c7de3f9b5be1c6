//! Completion queues.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use complib_kmode::Passive;
use complib_kmode::mem::Arc;
use complib_kmode::sync::{Mutex, SpinLock};
use complib_kmode::trace::{AL_DBG_CQ, trace_error};
use verbs::{
    CompletionStatus, Cq, EventCode, EventSink, Notify, OrNoMemory, Resource, Result, Status,
    Vendor, WorkCompletion,
};

use super::resizable::{self, ResizableRing};
use crate::TAG;
use crate::device::{Counted, Device, Owned, kind};
use crate::limits::MAX_CQ_ENTRIES;
use crate::notifier::Notifier;

#[repr(C, align(64))]
pub struct CompletionQueue {
    /// Whether a poll would find a completion or an overflow. It is written under the lock and read without, so
    /// that a thread that polls an empty queue does not hold up the one that fills it.
    is_ready: AtomicBool,
    state: SpinLock<State>,
    notifier: Notifier,
}

struct State {
    entries: ResizableRing<WorkCompletion>,
    armed: Option<Notify>,
    /// A completion was lost, so the queue takes no more.
    overflowed: bool,
}

impl CompletionQueue {
    /// Adds a completion, and says whether there was room for it.
    #[inline]
    pub fn push(&self, completion: WorkCompletion, solicited: bool) -> bool {
        self.state.with(|state| {
            self.is_ready.store(true, Relaxed);
            if state.overflowed || !state.entries.push(completion) {
                if !core::mem::replace(&mut state.overflowed, true) {
                    trace_error!(
                        AL_DBG_CQ,
                        "a CQ of {} entries has overflowed",
                        state.entries.capacity()
                    );
                    self.notifier.raise(EventCode::CqOverflow);
                }
                return false;
            }
            let due = |armed: &mut Notify| match *armed {
                Notify::Next => true,
                Notify::Solicited => solicited || completion.status != CompletionStatus::Success,
                // The queue may have shrunk since it was armed.
                Notify::Count(count) => {
                    state.entries.len() >= state.entries.capacity().min(count as usize)
                }
            };
            if state.armed.take_if(due).is_some() {
                self.notifier.raise_completion();
            }
            true
        })
    }
}

pub struct CqHandle {
    device: Counted<{ kind::CQ }>,
    pub queue: Arc<CompletionQueue>,
    resizing: Mutex<()>,
}

fn check_size(size: u32) -> Result<u32> {
    (1..=MAX_CQ_ENTRIES).contains(&size).then_some(size).ok_or(Status::InvalidCqSize)
}

impl CqHandle {
    pub fn new(device: &Arc<Device>, size: u32, events: Arc<dyn EventSink>) -> Result<Self> {
        let device = Counted::new(device)?;
        let state = State {
            entries: ResizableRing::new(check_size(size)?)?,
            armed: None,
            overflowed: false,
        };
        let queue = CompletionQueue {
            is_ready: AtomicBool::new(false),
            state: SpinLock::new(state),
            notifier: Notifier::new(events)?,
        };
        Ok(Self {
            device,
            queue: Arc::try_new(TAG, queue).or_no_memory()?,
            resizing: Mutex::new(()),
        })
    }
}

impl Owned for CqHandle {
    const FOREIGN: Status = Status::InvalidCqHandle;

    fn device(&self) -> &Device {
        &self.device
    }
}

impl Resource for CqHandle {
    fn destroy(&self, passive: Passive) {
        self.queue.notifier.close(passive);
    }
}

impl Cq for CqHandle {
    fn size(&self, _: Passive, _: Vendor<'_>) -> Result<u32> {
        Ok(self.queue.state.with(|state| state.entries.capacity() as u32))
    }

    fn resize(&self, passive: Passive, size: u32, _: Vendor<'_>) -> Result<u32> {
        let successor = resizable::ring(check_size(size)?)?;
        let _resizing = self.resizing.lock(passive);
        // A ring that is refused comes back, to be freed outside the lock.
        let begun = self.queue.state.with(|state| {
            if state.overflowed || state.entries.len() > size as usize {
                return Err(successor);
            }
            state.entries.begin_resize(successor);
            Ok(())
        });
        begun.map_err(|_| Status::Overflow)?;
        while self.queue.state.with(|state| state.entries.continue_resize()).is_none() {}
        Ok(size)
    }

    fn peek(&self) -> Result<u32> {
        Ok(self.queue.state.with(|state| state.entries.len() as u32))
    }

    fn poll(&self) -> Result<Option<WorkCompletion>> {
        let queue = &self.queue;
        if !queue.is_ready.load(Relaxed) {
            return Ok(None);
        }
        queue.state.with(|state| match state.entries.pop() {
            None if state.overflowed => Err(Status::Overflow),
            completion => {
                queue.is_ready.store(state.overflowed || state.entries.len() != 0, Relaxed);
                Ok(completion)
            }
        })
    }

    fn arm(&self, notify: Notify) -> Result<()> {
        let queue = &self.queue;
        queue.state.with(|state| {
            match notify {
                Notify::Count(count)
                    if !(1..=state.entries.capacity()).contains(&(count as usize)) =>
                {
                    return Err(Status::InvalidParameter);
                }
                Notify::Count(count) if state.entries.len() >= count as usize => {
                    queue.notifier.raise_completion()
                }
                // A request for any completion is not narrowed by a later one.
                _ if state.armed == Some(Notify::Next) => {}
                _ => state.armed = Some(notify),
            }
            Ok(())
        })
    }
}
