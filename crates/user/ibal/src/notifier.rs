//! Waiting for completions.

use std::time::{Duration, Instant};

use iba::verbs::{CompletionStatus, Notify, WorkCompletion};

use crate::callbacks::{Delivery, Subscription};
use crate::events::Events;
use crate::monitor::Monitor;
use crate::object::Object;
use crate::{CompletionQueue, Error, Result};

/// Where a completion queue's notifications go.
pub enum Notifier {
    Event(SharedEvent),
    Callback(#[expect(dead_code, reason = "held to keep the callback in place")] Subscription<()>),
}

impl Notifier {
    pub fn with_event(adapter: &Object) -> Result<Self> {
        let event = adapter.file().create_event()?;
        Ok(Self::Event(SharedEvent { event, watch: Monitor::default() }))
    }

    pub fn with_callback(
        adapter: &Object,
        events: &Events,
        notify: impl Fn() + Send + Sync + 'static,
    ) -> Result<Self> {
        // After an overrun every queue is called, since one that missed its call would never be armed again.
        let handler = move |delivery| match delivery {
            Delivery::Record(()) | Delivery::Overrun => notify(),
            Delivery::Closed => {}
        };
        // The driver puts one context in both kinds of record.
        let callbacks = adapter.session.completions()?;
        Ok(Self::Callback(callbacks.subscribe_callback(events.context(), adapter.handle, handler)))
    }

    /// The event for the driver to set.
    pub fn event(&self) -> Option<&ibal_sys::Event> {
        self.shared().ok().map(|shared| &shared.event)
    }

    fn shared(&self) -> Result<&SharedEvent> {
        match self {
            Self::Event(shared) => Ok(shared),
            Self::Callback(_) => Err(Error::InvalidArgument(
                "a completion queue with a callback cannot be waited on",
            )),
        }
    }
}

/// Setting an event wakes only one thread. So one thread watches it, and wakes the others.
pub struct SharedEvent {
    event: ibal_sys::Event,
    watch: Monitor<Watch>,
}

#[derive(Default)]
struct Watch {
    /// How often the event has been found set.
    count: u64,
    is_watched: bool,
}

impl SharedEvent {
    fn count(&self) -> u64 {
        self.watch.with(|watch| watch.count)
    }

    /// Whether the count has moved on from `seen` within `timeout`.
    fn wait(&self, seen: u64, timeout: Duration) -> Result<bool> {
        let start = Instant::now();
        let has_moved = self.watch.wait(timeout, |watch| {
            let has_moved = watch.count != seen;
            (has_moved || !std::mem::replace(&mut watch.is_watched, true)).then_some(has_moved)
        });
        if has_moved != Some(false) {
            return Ok(has_moved.is_some());
        }
        let was_set = self.event.wait(timeout.saturating_sub(start.elapsed()));
        self.watch.update(|watch| {
            watch.count += u64::from(matches!(was_set, Ok(true)));
            watch.is_watched = false;
        });
        Ok(was_set?)
    }
}

impl CompletionQueue {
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
    pub(crate) fn note(&self, completion: &WorkCompletion) {
        if !matches!(completion.status, CompletionStatus::Success | CompletionStatus::WrFlushedErr)
        {
            self.object.session.links.suspect_number(completion.qp);
        }
    }
}
