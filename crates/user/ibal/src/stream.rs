//! One stream of events for all of an instance's objects.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::outlet::{Event, Queue, Shared};
use crate::session::Session;
use crate::{Instance, Result};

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

impl Instance {
    /// Opens the instance's one event stream, which has what happens from now until its last handle is dropped.
    pub fn events(&self) -> Result<EventStream> {
        self.session.report_cq_events()?;
        let shared = self.session.outlet.open(&self.session.misc);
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
