//! A client's destroys.
//!
//! A synchronous destroy ends the object, and then waits for its pending callbacks.
//!
//! An asynchronous one ends the handle in the call, and the object on the destroy thread. It blocks no thread
//! while callbacks are pending: the last of them queues it again, and it then calls the destroy callback. Until
//! that has returned, it is itself a pending callback of the parent.
//!
//! The parent counts it under the thread that it is waiting for, and not always under the destroy thread. Take an
//! event callback that destroys its QP asynchronously, and then the PD synchronously. The QP's destroy waits for
//! that callback, so the PD's must not wait for the QP's. It does not, since it never waits for its own thread.

use core::time::Duration;

use access_layer::object::{Doomed, Kind};
use complib_kmode::mem::Arc;
use complib_kmode::{Passive, Work, WorkItem, thread};
use verbs::Result;

use super::{Node, Pending};
use crate::client::CallbackThread;
use crate::edge::Edge;
use crate::foreign::{Callback, DestroyMode, Words, passive, try_passive};

/// Between the tries of an asynchronous destroy that the adapter refuses.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub(super) struct AsyncDestroy {
    /// Until the destroy thread takes it to end it.
    object: Option<Doomed>,
    callback: Option<Callback<Words<1>>>,
    /// `None` for an instance, which has no parent.
    on_parent: Option<Pending>,
}

/// Destroys an object as its `destroy_cb` argument asks.
pub(crate) fn destroy<K: Kind>(edge: &Edge, handle: u64, mode: DestroyMode) -> Result<()> {
    let (object, node) = edge.find::<K>(handle)?;
    match mode {
        DestroyMode::Sync => {
            let passive = passive()?;
            let result = object.begin_destroy()?.conclude(passive);
            // If the adapter has refused, the destroy thread may be retrying with it for ever.
            node.wait_for_callbacks(passive, result.is_err().then_some(CallbackThread::Destroy));
            result
        }
        DestroyMode::Async(callback) => {
            // Counted first, so that closing the instance cannot stop the thread before this is queued.
            let on_parent = node.pend_on_parent(CallbackThread::Destroy);
            let destroy =
                AsyncDestroy { object: Some(object.begin_destroy()?), callback, on_parent };
            node.async_destroy.with(|slot| *slot = Some(destroy));
            node.client.queue(CallbackThread::Destroy, &node);
            Ok(())
        }
    }
}

/// Destroys an object that has no destroy callback: at once if the caller can wait, and otherwise soon.
pub(crate) fn destroy_promptly<K: Kind>(edge: &Edge, handle: u64) -> Result<()> {
    let mode = if try_passive().is_some() { DestroyMode::Sync } else { DestroyMode::Async(None) };
    destroy::<K>(edge, handle, mode)
}

impl Node {
    fn pend_on_parent(&self, thread: CallbackThread) -> Option<Pending> {
        Some(Pending::new(self.parent.as_ref()?, thread))
    }

    /// Has the parent count the asynchronous destroy under the thread that it now waits for. Says whether there is
    /// such a destroy, and it waits for none.
    fn recount_async_destroy(&self) -> bool {
        let recounted = self.async_destroy.with(|destroy| {
            let destroy = destroy.as_mut()?;
            let awaited = self.busy_threads().next();
            let new = self.pend_on_parent(awaited.unwrap_or(CallbackThread::Destroy));
            Some((awaited, core::mem::replace(&mut destroy.on_parent, new)))
        });
        let Some((awaited, old)) = recounted else { return false };
        // Outside the lock, since this may resume the parent's destroy.
        drop(old);
        awaited.is_none()
    }

    /// Goes on with the asynchronous destroy, if there is one and its last pending callback has returned.
    pub(super) fn resume_async_destroy(this: &Arc<Self>) {
        if !this.recount_async_destroy() {
            return;
        }
        let is_queued = this.client.queue(CallbackThread::Destroy, this);
        // The destroy thread has gone if a callback has closed the instance. That callback's thread does the rest.
        if !is_queued && let Some(passive) = try_passive() {
            Self::run(this, passive);
        }
    }
}

impl Work for Node {
    fn work_item(&self) -> &WorkItem {
        &self.item
    }

    fn run(this: &Arc<Self>, passive: Passive) {
        if let Some(object) = this.async_destroy.with(|destroy| destroy.as_mut()?.object.take()) {
            // The callback has no status, so it waits until the adapter gives in or is removed.
            while !object.attempt(passive) {
                thread::sleep(passive, RETRY_PAUSE);
            }
        }
        if !this.recount_async_destroy() {
            return;
        }
        let Some(destroy) = this.async_destroy.with(Option::take) else { return };
        if let Some(callback) = destroy.callback {
            callback.call(passive, [this.context]);
        }
        // Only now may the parent's destroy end.
        drop(destroy.on_parent);
    }
}
