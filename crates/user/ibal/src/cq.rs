//! Completion queues.

use std::sync::Arc;
use std::time::{Duration, Instant};

use iba::verbs::{AsyncEvent, Notify, WorkCompletion};
use ibal_abi::request::DestroyCq;
use ibal_sys::Event;

use crate::callbacks::{Events, Subscription};
use crate::object::Object;
use crate::{Adapter, Error, Result};

/// How many completions one request to the driver takes.
const POLL_BATCH: usize = 32;

/// Where work requests report their end.
pub struct CompletionQueue {
    pub(crate) object: Arc<Object>,
    notifier: Notifier,
    events: Events,
}

enum Notifier {
    Event(Event),
    Callback(#[expect(dead_code, reason = "held to keep the callback in place")] Subscription<()>),
}

impl Adapter {
    /// Makes a queue for at least `size` completions, which threads can [wait](CompletionQueue::wait) on.
    pub fn create_cq(&self, size: u32) -> Result<CompletionQueue> {
        let event = self.object.file().create_event()?;
        self.finish_cq(size, Notifier::Event(event), Events::new(&self.object.session))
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
        let events = Events::new(&self.object.session);
        // The driver puts one context in both kinds of record.
        let subscription = self.object.session.completions()?.subscribe_callback(
            events.context(),
            self.object.handle,
            move |_| notify(),
        );
        self.finish_cq(size, Notifier::Callback(subscription), events)
    }

    fn finish_cq(&self, size: u32, notifier: Notifier, events: Events) -> Result<CompletionQueue> {
        let event = match &notifier {
            Notifier::Event(event) => Some(event),
            Notifier::Callback(_) => None,
        };
        let handle =
            self.object.file().create_cq(self.object.handle, size, event, events.context())?;
        Ok(CompletionQueue {
            object: self.object.child::<DestroyCq>(handle, Vec::new()),
            notifier,
            events,
        })
    }
}

impl CompletionQueue {
    /// How many completions the queue can hold.
    pub fn size(&self) -> Result<u32> {
        Ok(self.object.file().query_cq(self.object.handle)?)
    }

    /// Changes the size to at least `size`, keeping the completions, and gives the new size.
    pub fn resize(&self, size: u32) -> Result<u32> {
        Ok(self.object.file().resize_cq(self.object.handle, size)?)
    }

    /// How many completions are waiting.
    pub fn peek(&self) -> Result<u32> {
        Ok(self.object.file().peek_cq(self.object.handle)?)
    }

    /// Takes the oldest completion, if there is one.
    pub fn poll(&self) -> Result<Option<WorkCompletion>> {
        let mut taken = None;
        self.object
            .file()
            .poll_cq::<1>(self.object.handle, |completion| taken = Some(completion))?;
        Ok(taken)
    }

    /// Appends up to 32 completions to `completions` with one call to the driver, and says how many.
    pub fn poll_into(&self, completions: &mut Vec<WorkCompletion>) -> Result<usize> {
        let push = |completion| completions.push(completion);
        Ok(self.object.file().poll_cq::<POLL_BATCH>(self.object.handle, push)?)
    }

    /// Takes the oldest completion, sleeping until there is one. Gives `None` if `timeout` passes first.
    ///
    /// A notification wakes one thread, so only one should wait on a queue at a time.
    pub fn wait(&self, timeout: Duration) -> Result<Option<WorkCompletion>> {
        let start = Instant::now();
        loop {
            if let Some(completion) = self.poll()? {
                return Ok(Some(completion));
            }
            self.arm(Notify::Next)?;
            // A completion that came before the queue was armed raises no notification.
            if let Some(completion) = self.poll()? {
                return Ok(Some(completion));
            }
            if !self.notified(timeout.saturating_sub(start.elapsed()))? {
                return self.poll();
            }
        }
    }

    /// Asks for one notification.
    pub fn arm(&self, notify: Notify) -> Result<()> {
        Ok(self.object.file().arm_cq(self.object.handle, notify)?)
    }

    /// Waits for the notification that [`Self::arm`] asked for, and says whether it came within `timeout`.
    pub fn notified(&self, timeout: Duration) -> Result<bool> {
        match &self.notifier {
            Notifier::Event(event) => Ok(event.wait(timeout)?),
            Notifier::Callback(_) => Err(Error::InvalidArgument(
                "a completion queue with a callback cannot be waited on",
            )),
        }
    }

    /// The next event about the queue, such as its overflow, or `None` if there is none within `timeout`.
    pub fn next_event(&self, timeout: Duration) -> Option<AsyncEvent> {
        self.events.next(timeout)
    }

    /// Destroys the queue now, with every queue pair that uses it.
    pub fn destroy(self) -> Result<()> {
        self.object.destroy()
    }
}
