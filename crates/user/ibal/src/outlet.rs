//! The events of an instance's objects, on their way to its stream.

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, Mutex, Weak};

use iba::verbs::AsyncEvent;
use ibal_sys::MiscRecord;

use crate::callbacks::{Callbacks, Subscription, new_context};
use crate::cm::End;
use crate::lock;
use crate::monitor::Monitor;
use crate::unread::{Lost, Unread};

/// Names an object in an [`Event`]. The object's `source` method gives it, and no other object ever has the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Source {
    /// An [`Adapter`](crate::Adapter).
    Adapter(u64),
    /// A [`CompletionQueue`](crate::CompletionQueue).
    Cq(u64),
    /// A [`QueuePair`](crate::QueuePair), or its [connection](crate::cm::Connection).
    Qp(u64),
    /// A [`SharedReceiveQueue`](crate::SharedReceiveQueue).
    Srq(u64),
    /// A [`Listener`](crate::cm::Listener).
    Listener(u64),
}

/// What an [`EventStream`](crate::EventStream) reports.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// An adapter or a queue has had an event, which its own `next_event` gives too. It may have been dropped since.
    Async(Source, AsyncEvent),
    /// A completion queue that was [armed](crate::CompletionQueue::arm) has fired, or has ended with its adapter.
    /// Arm it again, and then poll it until it is empty. A queue with a callback gets a call instead.
    Notified(Source),
    /// Requests have reached a listener. Take them with [`Listener::next`](crate::cm::Listener::next) and a timeout
    /// of zero, until it has none.
    Requested(Source),
    /// The connection of a queue pair has [ended](crate::cm::Connection::ended). Each is reported once.
    Ended(Source, End),
    /// Events are missing here, because the reader fell 65,536 behind or the driver had no room or has gone.
    /// Ask the objects for their states.
    Lost,
}

/// What the handles of an open stream share.
pub struct Shared {
    pub queue: Arc<Monitor<Queue>>,
    /// No record has its context, so it is told only of losses.
    _losses: Subscription<MiscRecord>,
}

/// An object that is asked for its event only when a reader gets to it. So the library's threads make no ioctl for it.
pub trait Origin: Send + Sync {
    fn event(&self) -> Option<Event>;
}

impl Origin for Event {
    fn event(&self) -> Option<Event> {
        Some(self.clone())
    }
}

#[derive(Default)]
pub struct Queue {
    events: Unread<(Source, AsyncEvent), 65_536>,
    origins: VecDeque<Weak<dyn Origin>>,
    /// The addresses of `origins`.
    marked: HashSet<usize>,
}

pub enum Entry {
    Ready(Event),
    Ask(Weak<dyn Origin>),
}

impl Entry {
    pub fn event(self) -> Option<Event> {
        match self {
            Self::Ready(event) => Some(event),
            Self::Ask(origin) => origin.upgrade()?.event(),
        }
    }
}

impl Queue {
    fn mark(&mut self, origin: Weak<dyn Origin>) {
        // Objects that are gone must not pile up in a stream that nobody reads.
        if self.origins.len() == self.origins.capacity() {
            self.origins.retain(|origin| origin.strong_count() > 0);
            self.origins.reserve(self.origins.len());
            self.marked = self.origins.iter().map(address).collect();
        }
        if self.marked.insert(address(&origin)) {
            self.origins.push_back(origin);
        }
    }

    pub fn pop(&mut self) -> Option<Entry> {
        Some(match self.events.pop() {
            Some(Ok((source, event))) => Entry::Ready(Event::Async(source, event)),
            Some(Err(Lost)) => Entry::Ready(Event::Lost),
            None => {
                let origin = self.origins.pop_front()?;
                self.marked.remove(&address(&origin));
                Entry::Ask(origin)
            }
        })
    }
}

fn address(origin: &Weak<dyn Origin>) -> usize {
    origin.as_ptr().addr()
}

/// The way into an instance's stream. What enters while that is not open is dropped.
#[derive(Clone, Default)]
pub struct Outlet(Arc<Mutex<Open>>);

#[derive(Default)]
struct Open {
    shared: Weak<Shared>,
    /// A writer holds only this, so it cannot keep a closed stream open.
    queue: Weak<Monitor<Queue>>,
}

impl Outlet {
    /// The stream's state, which is made if nobody holds it. `misc` tells it when the driver has lost records.
    pub fn open(&self, misc: &Callbacks<MiscRecord>) -> Arc<Shared> {
        let mut open = lock(&self.0);
        let shared = open.shared.upgrade().unwrap_or_else(|| {
            let queue = Arc::new(Monitor::<Queue>::default());
            let told = queue.clone();
            let on_loss = move |_| told.update(|queue| queue.events.push_gap());
            Arc::new(Shared { queue, _losses: misc.subscribe(new_context(), on_loss) })
        });
        *open = Open { shared: Arc::downgrade(&shared), queue: Arc::downgrade(&shared.queue) };
        shared
    }

    pub fn publish(&self, source: Source, event: AsyncEvent) {
        self.update(|queue| queue.events.push((source, event)));
    }

    /// Has a reader ask `origin` for its event.
    pub fn mark(&self, origin: Weak<impl Origin + 'static>) {
        self.update(|queue| queue.mark(origin));
    }

    fn update(&self, change: impl FnOnce(&mut Queue)) {
        let open = lock(&self.0).queue.upgrade();
        if let Some(queue) = open {
            queue.update(change);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unread_stream_keeps_one_entry_for_each_live_object() {
        let (mut queue, kept) = (Queue::default(), Arc::new(Event::Lost));
        for _ in 0..10_000 {
            queue.mark(Arc::downgrade(&kept) as _);
            queue.mark(Arc::downgrade(&Arc::new(Event::Lost)) as _);
        }
        assert!(queue.origins.len() < 10 && queue.marked.len() < 10);
        let events: Vec<_> = std::iter::from_fn(|| queue.pop()).filter_map(Entry::event).collect();
        assert_eq!(events, [Event::Lost]);
    }
}
