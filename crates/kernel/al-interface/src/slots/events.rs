//! Carries an object's events from the adapter to its client.

use access_layer::resource::MakeSink;
use complib_kmode::mem::{Arc, Ring, Weak, unsize};
use complib_kmode::sync::SpinLock;
use complib_kmode::trace::AL_DBG_ERROR;
use complib_kmode::{Passive, Work, WorkItem, trace_error};
use ibal_abi::raw::AsyncEventRec;
use verbs::{AsyncEvent, EventSink, OrNoMemory, Result};

use super::connection::Connection;
use crate::client::CallbackThread;
use crate::foreign::{Callback, ClientEvent, Words};
use crate::node::Node;
use crate::{Host, TAG};

/// More than the kinds of event that a queue has.
pub(super) const QUEUE_BACKLOG: usize = 16;
/// An adapter's events repeat with every change of a link.
pub(super) const ADAPTER_BACKLOG: usize = 256;

/// How an armed CQ tells its client.
pub(super) enum Completions {
    Callback(Callback<Words<2>>),
    Event(&'static dyn Host, ClientEvent),
}

pub(super) struct Events {
    this: Weak<Self>,
    node: Arc<Node>,
    callback: Option<Callback<AsyncEventRec>>,
    completions: Option<Completions>,
    waiting: SpinLock<Ring<AsyncEvent>>,
    item: WorkItem,
}

impl Events {
    /// The sink of `node`'s object. Up to `backlog` events wait for `callback`.
    pub(super) fn sink(
        node: &Arc<Node>,
        callback: Option<Callback<AsyncEventRec>>,
        backlog: usize,
        completions: Option<Completions>,
    ) -> impl MakeSink {
        move |_| -> Result<Arc<dyn EventSink>> {
            let waiting = match callback {
                Some(_) => Ring::try_with_capacity(TAG, backlog).or_no_memory()?,
                None => Ring::empty(),
            };
            let sink = Arc::try_new_cyclic(TAG, |this| Self {
                this: this.clone(),
                node: node.clone(),
                callback,
                completions,
                waiting: SpinLock::new(waiting),
                item: WorkItem::new(),
            });
            Ok(unsize!(sink.or_no_memory()? => dyn EventSink))
        }
    }
}

impl Drop for Events {
    /// A sink goes with its object, so this is where a QP that is destroyed through its parent ends its connection.
    fn drop(&mut self) {
        // A QP that has only lost its adapter is live, and its client is still to be told of the end.
        if let Ok(connection) = Connection::of_qp(&self.node)
            && !self.node.is_live()
        {
            connection.end_soon();
        }
    }
}

impl EventSink for Events {
    fn event(&self, event: AsyncEvent) {
        let (Some(_), Some(this)) = (self.callback, self.this.upgrade()) else { return };
        if self.waiting.with(|waiting| waiting.push(event)).is_err() {
            trace_error!(
                AL_DBG_ERROR,
                "{} of {:#x} is lost: its client is too slow",
                event.code.name(),
                self.node.handle()
            );
        }
        self.node.client.queue(CallbackThread::Events, &this);
    }

    fn completion(&self) {
        match self.completions.as_ref().filter(|_| self.node.is_live()) {
            Some(Completions::Callback(callback)) => {
                callback.call_at_dispatch([self.node.handle(), self.node.context]);
            }
            Some(Completions::Event(host, event)) => host.set_event(event),
            None => {}
        }
    }
}

impl Work for Events {
    fn work_item(&self) -> &WorkItem {
        &self.item
    }

    fn run(this: &Arc<Self>, passive: Passive) {
        let node = &this.node;
        while let Some(event) = this.waiting.with(Ring::pop) {
            if let (Some(callback), Some(_pending)) =
                (this.callback, Node::begin_callback(node, CallbackThread::Events))
            {
                let (context, handle) = (node.context, node.handle());
                callback.report(passive, &mut AsyncEventRec { context, handle, ..(&event).into() });
            }
        }
    }
}
