//! The notifications of a completion queue.

use std::time::{Duration, Instant};

use crate::callbacks::{Delivery, Subscription};
use crate::events::Events;
use crate::monitor::Monitor;
use crate::object::Object;
use crate::{Error, Result};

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

    pub fn shared(&self) -> Result<&SharedEvent> {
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
    pub fn count(&self) -> u64 {
        self.watch.with(|watch| watch.count)
    }

    /// Whether the count has moved on from `seen` within `timeout`.
    pub fn wait(&self, seen: u64, timeout: Duration) -> Result<bool> {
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
