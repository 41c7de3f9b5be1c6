//! What this interface keeps for each object: its client, its context, and its pending callbacks.
//!
//! The access layer destroys an object without waiting for a client's callbacks, so that a removal never waits for
//! a client. But a client frees its contexts once its own destroy has ended, so that destroy has to wait for them.
//! Nodes form a tree like the objects', which stays until the last callback has returned.

mod destroy;
mod pending;

use core::sync::atomic::AtomicU32;

use access_layer::object::{Handle, Kind, Ref};
use complib_kmode::mem::Arc;
use complib_kmode::sync::{Event, Once, SpinLock};
use complib_kmode::{WorkItem, bug_on};
pub(crate) use destroy::{destroy, destroy_promptly};
pub(crate) use pending::Pending;
use verbs::{OrNoMemory, Result};

use crate::TAG;
use crate::client::Client;
use crate::slots::mad::MadCallbacks;

pub(crate) struct Node {
    pub(crate) client: Arc<Client>,
    pub(crate) context: u64,
    /// For a QP, the ID of its last connection.
    pub(crate) connection: AtomicU32,
    /// For a MAD service.
    pub(crate) mad_callbacks: Once<MadCallbacks>,
    parent: Option<Arc<Self>>,
    /// For a QP, its CQs. Destroying one of them destroys the QP too.
    cqs: [Option<Arc<Self>>; 2],
    handle: Once<Handle>,
    /// For each callback thread, the number of [`Pending`] guards of this object and of its dependants.
    pending: SpinLock<[u32; 3]>,
    /// Set whenever one of those counts reaches 0. Only the synchronous destroy waits for it.
    idle: Event,
    async_destroy: SpinLock<Option<destroy::AsyncDestroy>>,
    /// Runs the asynchronous destroy.
    item: WorkItem,
}

impl Node {
    pub(crate) fn of_instance(client: Arc<Client>) -> Result<Arc<Self>> {
        Self::try_new(client, None, [None, None], 0)
    }

    /// The node for an object that is about to be made. [`bind`](Self::bind) follows.
    pub(crate) fn under(parent: &Arc<Self>, context: u64) -> Result<Arc<Self>> {
        Self::try_new(parent.client.clone(), Some(parent.clone()), [None, None], context)
    }

    /// The same for a QP. A CQ of another instance is left out: its destroy knows only its own client's threads,
    /// so it could wait for the callback that it was called from.
    pub(crate) fn of_qp(
        parent: &Arc<Self>,
        cqs: [Arc<Self>; 2],
        context: u64,
    ) -> Result<Arc<Self>> {
        let cqs = cqs.map(|cq| Arc::ptr_eq(&cq.client, &parent.client).then_some(cq));
        Self::try_new(parent.client.clone(), Some(parent.clone()), cqs, context)
    }

    fn try_new(
        client: Arc<Client>,
        parent: Option<Arc<Self>>,
        cqs: [Option<Arc<Self>>; 2],
        context: u64,
    ) -> Result<Arc<Self>> {
        let node = Self {
            client,
            context,
            connection: AtomicU32::new(0),
            mad_callbacks: Once::new(),
            parent,
            cqs,
            handle: Once::new(),
            pending: SpinLock::default(),
            idle: Event::new(),
            async_destroy: SpinLock::new(None),
            item: WorkItem::new(),
        };
        Arc::try_new(TAG, node).or_no_memory()
    }

    /// Makes this the node of `object`, and gives the handle. It may be repeated.
    pub(crate) fn bind<K: Kind>(this: &Arc<Self>, object: &Ref<K>) -> u64 {
        object.set_client_data(this.clone());
        let handle = object.handle();
        if this.handle.set(handle).is_err() {
            let first = this.handle.get();
            bug_on!(first.is_some_and(|first| *first != handle), "a node is bound to two objects");
        }
        handle.to_raw()
    }

    /// The object's handle, or 0 while it is being made.
    pub(crate) fn handle(&self) -> u64 {
        self.handle.get().map_or(0, |handle| handle.to_raw())
    }

    /// Whether the client has the object: it has been made, and no destroy has reached it.
    pub(crate) fn is_live(&self) -> bool {
        self.handle.get().is_some_and(|handle| self.client.root.owns(*handle))
    }

    /// This node, and those of all objects whose destroy would destroy this one too.
    fn self_and_owners(this: &Arc<Self>) -> impl Iterator<Item = &Arc<Self>> {
        let ancestors = core::iter::successors(Some(this), |node| node.parent.as_ref());
        ancestors.flat_map(|node| core::iter::once(node).chain(node.cqs.iter().flatten()))
    }
}
