//! Completion queues.

use std::sync::Arc;
use std::time::{Duration, Instant};

use iba::verbs::{CompletionStatus, Notify, WorkCompletion};
use ibal_abi::request::DestroyCq;
use ibal_sys::Cq;

use crate::events::{Events, event_methods};
use crate::notifier::Notifier;
use crate::object::Object;
use crate::{Adapter, Result, Source};

/// How many completions `poll_into` takes.
const POLL_BATCH: usize = 32;

/// Where work requests report their end.
pub struct CompletionQueue {
    pub(crate) object: Arc<Object>,
    pub(crate) queue: Arc<Cq>,
    notifier: Notifier,
    pub(crate) events: Events,
}

impl Adapter {
    /// Makes a queue for at least `size` completions, which threads can [wait](CompletionQueue::wait) on.
    pub fn create_cq(&self, size: u32) -> Result<CompletionQueue> {
        let events = Events::new(&self.object.session, Source::Cq);
        self.finish_cq(size, Notifier::with_event(&self.object)?, events)
    }

    /// Makes a queue that calls `notify` once for each time that it is [armed](CompletionQueue::arm).
    ///
    /// One thread makes these calls for the whole instance, and goes on after one that panics. Dropping the
    /// queue waits for a call that is running on another thread, so do not hold a lock then that `notify` takes.
    pub fn create_cq_with_callback(
        &self,
        size: u32,
        notify: impl Fn() + Send + Sync + 'static,
    ) -> Result<CompletionQueue> {
        let events = Events::new(&self.object.session, Source::Cq);
        self.finish_cq(size, Notifier::with_callback(&self.object, &events, notify)?, events)
    }

    fn finish_cq(&self, size: u32, notifier: Notifier, events: Events) -> Result<CompletionQueue> {
        let event = notifier.event();
        let queue = Arc::new(self.object.file().create_cq(
            self.object.handle,
            size,
            event,
            events.context(),
        )?);
        Ok(CompletionQueue {
            object: self.object.child::<DestroyCq>(queue.handle, vec![queue.clone()]),
            queue,
            notifier,
            events,
        })
    }
}

impl CompletionQueue {
    event_methods!("the queue, such as its overflow");

    /// How many completions the queue can hold.
    pub fn size(&self) -> Result<u32> {
        Ok(self.object.file().query_cq(self.object.handle)?)
    }

    /// Changes the size to at least `size`, keeping the completions, and gives the new size.
    pub fn resize(&self, size: u32) -> Result<u32> {
        Ok(self.object.file().resize_cq(&self.queue, size)?)
    }

    /// How many completions are waiting.
    pub fn peek(&self) -> Result<u32> {
        Ok(self.object.file().peek_cq(self.object.handle)?)
    }

    /// Takes the oldest completion, if there is one. That frees its slot, and those of unsignaled sends before it.
    #[inline]
    pub fn poll(&self) -> Result<Option<WorkCompletion>> {
        let mut taken = None;
        self.object.file().poll_cq::<1>(&self.queue, |completion| taken = Some(completion))?;
        Ok(taken.inspect(|completion| self.note(completion)))
    }

    /// Appends up to 32 completions to `completions`, and says how many.
    pub fn poll_into(&self, completions: &mut Vec<WorkCompletion>) -> Result<usize> {
        let first = completions.len();
        let count = self
            .object
            .file()
            .poll_cq::<POLL_BATCH>(&self.queue, |completion| completions.push(completion))?;
        completions[first..].iter().for_each(|completion| self.note(completion));
        Ok(count)
    }

    /// Asks for one notification.
    pub fn arm(&self, notify: Notify) -> Result<()> {
        Ok(self.object.file().arm_cq(self.object.handle, notify)?)
    }

    /// Takes the oldest completion, sleeping until there is one. Gives `None` if `timeout` passes first.
    ///
    /// Several threads and futures can wait on one queue, and each completion goes to one of them.
    pub fn wait(&self, timeout: Duration) -> Result<Option<WorkCompletion>> {
        let start = Instant::now();
        loop {
            let event = self.notifier.shared().map(|event| (event, event.count()));
            if let Some(completion) = self.poll_or_arm()? {
                return Ok(Some(completion));
            }
            let (event, seen) = event?;
            if !event.wait(seen, timeout.saturating_sub(start.elapsed()))? {
                return self.poll();
            }
        }
    }

    /// Like [`Self::wait`], as a future. Dropping that loses no completion. It fails if the adapter goes.
    pub async fn wait_async(&self) -> Result<WorkCompletion> {
        self.notifier.shared()?;
        self.object.session.report_cq_events()?;
        self.events.notified().until(|| self.poll_or_arm()).await
    }

    /// Waits for the notification that [`Self::arm`] asked for, and says whether it came within `timeout`.
    ///
    /// A notification wakes every thread that is waiting.
    pub fn notified(&self, timeout: Duration) -> Result<bool> {
        let event = self.notifier.shared()?;
        event.wait(event.count(), timeout)
    }

    fn poll_or_arm(&self) -> Result<Option<WorkCompletion>> {
        if let Some(completion) = self.poll()? {
            return Ok(Some(completion));
        }
        self.arm(Notify::Next)?;
        // A completion that came before the queue was armed raises no notification.
        self.poll()
    }

    /// Passes on a completion that has been polled. A failed one is the only sign that its queue pair has failed.
    fn note(&self, completion: &WorkCompletion) {
        if !matches!(completion.status, CompletionStatus::Success | CompletionStatus::WrFlushedErr)
        {
            self.object.session.links.suspect_number(completion.qp);
        }
    }

    /// Destroys the queue now, with every queue pair that uses it.
    pub fn destroy(self) -> Result<()> {
        self.object.destroy()
    }
}
