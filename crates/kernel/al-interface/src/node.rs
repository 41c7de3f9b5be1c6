//! What the edge adds to an object: its client, its context, and a count of the callbacks that concern it.
//!
//! The access layer ends an object without regard to those callbacks, so that a removal never waits for a
//! client. The client's own destroy then waits for them here, after which it may free its contexts.
//!
//! An asynchronous destroy waits without a thread, and meanwhile counts as work of the lane that it waits for. So a
//! callback, which never waits for its own lane, never waits for a destroy that is waiting for it.

use core::sync::atomic::AtomicU32;
use core::time::Duration;

use access_layer::object::{Doomed, Handle, Kind, Ref};
use al_abi::SYNC_DESTROY;
use complib_kmode::mem::Arc;
use complib_kmode::sync::{Event, Once, SpinLock};
use complib_kmode::{Passive, Work, WorkItem, thread};
use verbs::{OrNoMemory, Result};

use crate::TAG;
use crate::client::{Client, Lane};
use crate::edge::Edge;
use crate::foreign::{Callback, passive, try_passive};
use crate::slots::mad::MadCallbacks;

/// Between the tries of an asynchronous destroy that the adapter refuses.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Node {
    pub(crate) client: Arc<Client>,
    pub(crate) context: u64,
    /// For a QP, the ID of its last connection.
    pub(crate) connection: AtomicU32,
    /// For a MAD service.
    pub(crate) mad_callbacks: Once<MadCallbacks>,
    parent: Option<Arc<Self>>,
    /// For a QP, its CQs, whose destroy takes it along.
    queues: [Option<Arc<Self>>; 2],
    handle: Once<Handle>,
    /// By lane, the work that concerns this object or one below it.
    busy: SpinLock<[u32; 3]>,
    /// Set whenever a count reaches 0. Only the one destroy that succeeds waits for it.
    calmer: Event,
    ending: SpinLock<Option<Ending>>,
    item: WorkItem,
}

/// An asynchronous destroy.
struct Ending {
    /// Until the destroy thread has ended it.
    object: Option<Doomed>,
    callback: Option<Callback>,
    of_parent: Option<Busy>,
}

/// Keeps the destroy of an object, and of those above it, from being reported as over.
pub(crate) struct Busy(Arc<Node>, Lane);

impl Drop for Busy {
    fn drop(&mut self) {
        for node in Node::lineage(&self.0) {
            if node.count(self.1, -1) == 0 {
                node.calmer.set();
                Node::resume_destroy(node);
            }
        }
    }
}

impl Node {
    pub(crate) fn of_instance(client: Arc<Client>) -> Result<Arc<Self>> {
        Self::try_new(client, None, [None, None], 0)
    }

    /// The node for an object that is about to be made. [`bind`](Self::bind) follows.
    pub(crate) fn under(parent: &Arc<Self>, context: u64) -> Result<Arc<Self>> {
        Self::try_new(parent.client.clone(), Some(parent.clone()), [None, None], context)
    }

    /// The same for a QP. A CQ of another instance is left out, since its destroy cannot tell whether it runs in
    /// one of the QP's callbacks.
    pub(crate) fn of_qp(
        parent: &Arc<Self>,
        queues: [Arc<Self>; 2],
        context: u64,
    ) -> Result<Arc<Self>> {
        let queues = queues.map(|cq| Some(cq).filter(|cq| Arc::ptr_eq(&cq.client, &parent.client)));
        Self::try_new(parent.client.clone(), Some(parent.clone()), queues, context)
    }

    fn try_new(
        client: Arc<Client>,
        parent: Option<Arc<Self>>,
        queues: [Option<Arc<Self>>; 2],
        context: u64,
    ) -> Result<Arc<Self>> {
        let node = Self {
            client,
            context,
            connection: AtomicU32::new(0),
            mad_callbacks: Once::new(),
            parent,
            queues,
            handle: Once::new(),
            busy: SpinLock::default(),
            calmer: Event::new(),
            ending: SpinLock::new(None),
            item: WorkItem::new(),
        };
        Arc::try_new(TAG, node).or_no_memory()
    }

    /// Makes this the node of `object`, and gives the handle.
    pub(crate) fn bind<K: Kind>(this: &Arc<Self>, object: &Ref<K>) -> u64 {
        object.set_annex(this.clone());
        this.handle.set(object.handle()).ok();
        this.handle()
    }

    pub(crate) fn handle(&self) -> u64 {
        self.handle.get().map_or(0, |handle| handle.to_raw())
    }

    /// Whether the client has the object: it has been made, and no destroy has reached it.
    pub(crate) fn is_live(&self) -> bool {
        self.handle.get().is_some_and(|handle| self.client.root.owns(*handle))
    }

    /// The object, and all whose destroy would take it along.
    fn lineage(this: &Arc<Self>) -> impl Iterator<Item = &Arc<Self>> {
        let ancestors = core::iter::successors(Some(this), |node| node.parent.as_ref());
        ancestors.flat_map(|node| core::iter::once(node).chain(node.queues.iter().flatten()))
    }

    /// Changes the count of a lane, and gives the result.
    fn count(&self, lane: Lane, change: i32) -> u32 {
        self.busy.with(|busy| {
            let count = lane.pick(busy.each_mut());
            *count = count.wrapping_add_signed(change);
            *count
        })
    }

    /// The lanes that have work just now.
    fn busy_lanes(&self) -> impl Iterator<Item = Lane> {
        let busy = self.busy.with(|busy| *busy);
        Lane::ALL.into_iter().filter(move |lane| lane.pick(busy) != 0)
    }

    /// Counts work that has to be done even if the object is destroyed first.
    pub(crate) fn occupy(this: &Arc<Self>, lane: Lane) -> Busy {
        for node in Self::lineage(this) {
            node.count(lane, 1);
        }
        Busy(this.clone(), lane)
    }

    fn occupy_parent(&self, lane: Lane) -> Option<Busy> {
        self.parent.as_ref().map(|parent| Self::occupy(parent, lane))
    }

    /// Admits a callback, unless the object's destroy has begun.
    pub(crate) fn enter(this: &Arc<Self>, lane: Lane) -> Option<Busy> {
        Some(Self::occupy(this, lane)).filter(|_| this.is_live())
    }

    /// Waits for the work of every lane but the caller's own and the `spared` one.
    fn settle(&self, passive: Passive, spared: Option<Lane>) {
        loop {
            self.calmer.reset();
            if self.busy_lanes().all(|lane| self.client.is_on(lane) || Some(lane) == spared) {
                return;
            }
            self.calmer.wait(passive);
        }
    }

    /// Counts an asynchronous destroy under the lane that it waits for. Says whether there is one that waits for none.
    fn review_destroy(&self) -> bool {
        let reviewed = self.ending.with(|ending| {
            let (ending, awaited) = (ending.as_mut()?, self.busy_lanes().next());
            let anew = self.occupy_parent(awaited.unwrap_or(Lane::Destroy));
            Some((awaited, core::mem::replace(&mut ending.of_parent, anew)))
        });
        matches!(reviewed, Some((None, _)))
    }

    fn resume_destroy(this: &Arc<Self>) {
        // A callback that has closed its instance outlives the destroy thread, and takes its place.
        if this.review_destroy()
            && !this.client.queue(Lane::Destroy, this)
            && let Some(passive) = try_passive()
        {
            Self::run(this, passive);
        }
    }
}

/// Destroys an object as its `destroy_cb` argument asks: at once, or later with or without a callback.
pub(crate) fn destroy<K: Kind>(edge: &Edge, handle: u64, callback: u64) -> Result<()> {
    let (object, node) = edge.find::<K>(handle)?;
    if callback == SYNC_DESTROY {
        let passive = passive()?;
        let ended = object.begin_destroy()?.conclude(passive);
        // After a refusal, an asynchronous destroy may be waiting for the same adapter.
        node.settle(passive, ended.is_err().then_some(Lane::Destroy));
        ended?;
    } else {
        // Counted first, so that the thread cannot end between the doom and the queueing.
        let of_parent = node.occupy_parent(Lane::Destroy);
        let object = Some(object.begin_destroy()?);
        let ending = Ending { object, callback: Callback::at(callback), of_parent };
        node.ending.with(|slot| *slot = Some(ending));
        node.client.queue(Lane::Destroy, &node);
    }
    Ok(())
}

/// Destroys an object that has no destroy callback: at once if the caller can wait, and otherwise soon.
pub(crate) fn destroy_promptly<K: Kind>(edge: &Edge, handle: u64) -> Result<()> {
    destroy::<K>(edge, handle, try_passive().map_or(0, |_| SYNC_DESTROY))
}

impl Work for Node {
    fn work_item(&self) -> &WorkItem {
        &self.item
    }

    fn run(this: &Arc<Self>, passive: Passive) {
        if let Some(object) = this.ending.with(|ending| ending.as_mut()?.object.take()) {
            // The callback has no status, so it waits until the adapter gives in or is removed.
            while !object.attempt(passive) {
                thread::sleep(passive, RETRY_PAUSE);
            }
        }
        if this.review_destroy()
            && let Some(ending) = this.ending.with(Option::take)
            && let Some(callback) = ending.callback
        {
            callback.call(passive, [this.context, 0, 0]);
        }
    }
}
