//! The asynchronous events of each adapter and queue.

use std::sync::{Arc, Weak};
use std::time::Duration;

use iba::verbs::{AsyncEvent, EventCode};
use ibal_sys::MiscRecord;

use crate::callbacks::{Delivery, Subscription, new_context};
use crate::cm::Links;
use crate::monitor::{Monitor, Signal};
use crate::outlet::{Event, Outlet, Source};
use crate::session::Session;
use crate::unread::{Lost, Unread};

/// Where the driver's records about one object go.
pub struct Events {
    subscription: Subscription<MiscRecord>,
    mailbox: Arc<Mailbox>,
    /// The stream reports a notification only while this lives.
    _notification: Arc<Event>,
}

struct Mailbox {
    source: Source,
    unread: Monitor<Unread<AsyncEvent, 1024>>,
    /// Raised by the notifications of a completion queue.
    notified: Signal,
    notification: Weak<Event>,
    outlet: Outlet,
    links: Arc<Links>,
}

impl Events {
    pub fn new(session: &Session, kind: fn(u64) -> Source) -> Self {
        let context = new_context();
        let notification = Arc::new(Event::Notified(kind(context)));
        let mailbox = Arc::new(Mailbox {
            source: kind(context),
            unread: Monitor::default(),
            notified: Signal::default(),
            notification: Arc::downgrade(&notification),
            outlet: session.outlet.clone(),
            links: session.links.clone(),
        });
        let shared = mailbox.clone();
        let subscription = session.misc.subscribe(context, move |delivery| shared.take(delivery));
        Self { subscription, mailbox, _notification: notification }
    }

    /// The context to create the object with.
    pub fn context(&self) -> u64 {
        self.subscription.context
    }

    pub fn notified(&self) -> &Signal {
        &self.mailbox.notified
    }

    pub fn source(&self) -> Source {
        self.mailbox.source
    }

    pub fn next(&self, timeout: Duration) -> Option<AsyncEvent> {
        self.mailbox.unread.wait(timeout, pop)
    }

    pub async fn next_async(&self) -> AsyncEvent {
        self.mailbox.unread.until(pop).await
    }
}

impl Mailbox {
    fn take(&self, delivery: Delivery<MiscRecord>) {
        match delivery {
            Delivery::Record(MiscRecord::Event(event)) => {
                self.unread.update(|unread| unread.push(event));
                self.outlet.publish(self.source, event);
                self.links.suspect(self.source);
            }
            Delivery::Record(MiscRecord::CqNotified) => self.notify(),
            Delivery::Record(record) => {
                panic!("the driver gave {record:?} the context of an adapter or a queue")
            }
            Delivery::Overrun | Delivery::Closed => {
                self.unread.update(Unread::push_gap);
                self.links.suspect(self.source);
                // A notification too many does no harm, and a missing one would leave its reader asleep.
                if matches!(self.source, Source::Cq(_)) {
                    self.notify();
                }
            }
        }
    }

    fn notify(&self) {
        self.outlet.mark(self.notification.clone());
        self.notified.raise();
    }
}

fn pop<const MAX: usize>(unread: &mut Unread<AsyncEvent, MAX>) -> Option<AsyncEvent> {
    Some(unread.pop()?.unwrap_or_else(|Lost| EventCode::EventsLost.into()))
}

/// The public methods of an object that has a field `events`.
macro_rules! event_methods {
    ($about:literal) => {
        /// What the [event stream](crate::EventStream) calls it.
        pub fn source(&self) -> $crate::Source {
            self.events.source()
        }

        #[doc = concat!("The next event about ", $about, ", or `None` if there is none within `timeout`.")]
        ///
        /// It keeps its latest 1,024 unread events. [`EventsLost`](crate::EventCode::EventsLost) stands where any may
        /// be missing.
        pub fn next_event(&self, timeout: std::time::Duration) -> Option<$crate::AsyncEvent> {
            self.events.next(timeout)
        }

        /// Like [`Self::next_event`], as a future. Dropping that loses no event.
        pub async fn next_event_async(&self) -> $crate::AsyncEvent {
            self.events.next_async().await
        }
    };
}
pub(crate) use event_methods;
