//! One stream of events for all of an instance's objects.

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use iba::verbs::AsyncEvent;
use ibal_sys::MiscRecord;

use crate::callbacks::{Subscription, new_context};
use crate::cm::End;
use crate::monitor::Monitor;
use crate::session::Session;
use crate::unread::{Lost, Unread};
use crate::{Instance, Result, Source, lock};

/// What an [`EventStream`] reports.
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

/// The events of all of an instance's adapters, queues, listeners and connections, from [`Instance::events`].
///
/// [`Event::Async`] events keep their order, and go before the others. Those never pile up: an object has at most one
/// that is unread, and none once it is dropped. Threads and clones can share the stream, and each event goes to one.
///
/// ```no_run
/// # use std::{collections::HashMap, time::Duration};
/// # use ibal::{Event, Notify, QpType, cm::{Listener, Options}};
/// # fn serve(instance: ibal::Instance, pd: ibal::ProtectionDomain, cq: ibal::CompletionQueue) -> ibal::Result<()> {
/// let events = instance.events()?;
/// let listener = Listener::bind(&instance, 0x1000_0000_0000_0001)?;
/// let mut clients = HashMap::new();
/// let poll_all = || -> ibal::Result<()> {
///     while let Some(completion) = cq.poll()? {
///         println!("{completion:?}");
///     }
///     Ok(())
/// };
/// cq.arm(Notify::Next)?;
/// while let Some(event) = events.next(Duration::MAX) {
///     match event {
///         Event::Requested(_) => {
///             while let Some(request) = listener.next(Duration::ZERO)? {
///                 let qp = pd.qp(QpType::ReliableConnected, &cq).create()?;
///                 match request.accept_now(qp, &Options::default()) {
///                     Ok(client) => drop(clients.insert(client.source(), client)),
///                     Err(error) => eprintln!("{error}"),
///                 }
///             }
///         }
///         Event::Notified(_) => {
///             cq.arm(Notify::Next)?;
///             poll_all()?;
///         }
///         Event::Ended(source, _) => {
///             // A queue pair takes its completions with it.
///             poll_all()?;
///             clients.remove(&source);
///         }
///         other => eprintln!("{other:?}"),
///     }
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct EventStream {
    shared: Arc<Shared>,
    _session: Arc<Session>,
}

struct Shared {
    queue: Arc<Monitor<Queue>>,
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
struct Queue {
    events: Unread<(Source, AsyncEvent), 65_536>,
    origins: VecDeque<Weak<dyn Origin>>,
    /// The addresses of `origins`.
    marked: HashSet<usize>,
}

enum Entry {
    Ready(Event),
    Ask(Weak<dyn Origin>),
}

impl Instance {
    /// Opens the instance's one event stream, which has what happens from now until its last handle is dropped.
    pub fn events(&self) -> Result<EventStream> {
        self.session.report_cq_events()?;
        let mut open = lock(&self.session.outlet.0);
        let shared = open.shared.upgrade().unwrap_or_else(|| {
            let queue = Arc::new(Monitor::<Queue>::default());
            let told = queue.clone();
            let on_loss = move |_| told.update(|queue| queue.events.push_gap());
            Arc::new(Shared { queue, _losses: self.session.misc.subscribe(new_context(), on_loss) })
        });
        *open = Open { shared: Arc::downgrade(&shared), queue: Arc::downgrade(&shared.queue) };
        Ok(EventStream { shared, _session: self.session.clone() })
    }
}

impl EventStream {
    /// The next event, or `None` if there is none within `timeout`.
    pub fn next(&self, timeout: Duration) -> Option<Event> {
        let start = Instant::now();
        loop {
            let entry =
                self.shared.queue.wait(timeout.saturating_sub(start.elapsed()), Queue::pop)?;
            if let Some(event) = entry.event() {
                return Some(event);
            }
        }
    }

    /// Like [`Self::next`], as a future. Dropping that loses no event.
    pub async fn next_async(&self) -> Event {
        loop {
            if let Some(event) = self.shared.queue.until(Queue::pop).await.event() {
                return event;
            }
        }
    }
}

impl Entry {
    fn event(self) -> Option<Event> {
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

    fn pop(&mut self) -> Option<Entry> {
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
