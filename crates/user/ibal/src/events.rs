//! The asynchronous events of each adapter and queue.

use std::sync::{Arc, Weak};
use std::time::Duration;

use iba::verbs::{AsyncEvent, EventCode};
use ibal_sys::MiscRecord;

use crate::callbacks::{Delivery, Subscription, new_context};
use crate::cm::Links;
use crate::monitor::{Monitor, Signal};
use crate::session::Session;
use crate::stream::Outlet;
use crate::unread::{Lost, Unread};
use crate::{Adapter, CompletionQueue, Event, QueuePair, SharedReceiveQueue};

/// Names an object in an [`Event`]. The object's `source` method gives it, and no other object ever has the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Source {
    /// An [`Adapter`].
    Adapter(u64),
    /// A [`CompletionQueue`].
    Cq(u64),
    /// A [`QueuePair`], or its [connection](crate::cm::Connection).
    Qp(u64),
    /// A [`SharedReceiveQueue`].
    Srq(u64),
    /// A [`Listener`](crate::cm::Listener).
    Listener(u64),
}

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

macro_rules! event_methods {
    ($($object:ident, $about:literal;)*) => {$(
        impl $object {
            /// What the [event stream](crate::EventStream) calls it.
            pub fn source(&self) -> Source {
                self.events.mailbox.source
            }

            #[doc = concat!("The next event about ", $about, ", or `None` if there is none within `timeout`.")]
            ///
            /// It keeps its latest 1,024 unread events. [`EventCode::EventsLost`] stands where any may be missing.
            pub fn next_event(&self, timeout: Duration) -> Option<AsyncEvent> {
                self.events.mailbox.unread.wait(timeout, pop)
            }

            /// Like [`Self::next_event`], as a future. Dropping that loses no event.
            pub async fn next_event_async(&self) -> AsyncEvent {
                self.events.mailbox.unread.until(pop).await
            }
        }
    )*};
}

event_methods! {
    Adapter, "the adapter or its ports";
    CompletionQueue, "the queue, such as its overflow";
    QueuePair, "the queue pair";
    SharedReceiveQueue, "the queue, such as reaching its limit";
}
