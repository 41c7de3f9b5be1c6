//! An event sink that records what it gets.

use std::sync::{Arc as StdArc, Mutex};

use complib_kmode::mem::{Arc, unsize};
use verbs::{AsyncEvent, EventCode, EventSink};

use super::TAG;

/// The asynchronous events of an adapter or an object.
#[derive(Clone, Default)]
pub struct Events(StdArc<Mutex<Vec<AsyncEvent>>>);

impl EventSink for Events {
    fn event(&self, event: AsyncEvent) {
        self.0.lock().unwrap().push(event);
    }
}

impl Events {
    /// A sink that records here.
    pub fn sink(&self) -> Arc<dyn EventSink> {
        unsize!(Arc::try_new(TAG, self.clone()).unwrap() => dyn EventSink)
    }

    /// The events since the last call.
    pub fn take(&self) -> Vec<AsyncEvent> {
        std::mem::take(&mut self.0.lock().unwrap())
    }

    /// The codes of the events since the last call.
    pub fn take_codes(&self) -> Vec<EventCode> {
        self.take().iter().map(|event| event.code).collect()
    }

    /// Whether every sink has been dropped.
    pub fn is_released(&self) -> bool {
        StdArc::strong_count(&self.0) == 1
    }
}
