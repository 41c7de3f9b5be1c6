//! What all clients share.

use access_layer::AccessLayer;
use access_layer::object::{Instance, Kind, Quotas, Ref};
use complib_kmode::Passive;
use complib_kmode::mem::Arc;
use verbs::{Guid, Memory, PhysicalLayout, Result};

use crate::client::Client;
use crate::node::Node;
use crate::slots::element::Elements;

/// What only the driver can do.
pub trait Host: Sync {
    /// Keeps the driver loaded until [`release`](Self::release).
    fn hold(&self);

    /// Undoes one [`hold`](Self::hold).
    fn release(&self, passive: Passive);

    /// Locks kernel memory, given its address, its length and whether it will be written.
    fn lock(
        &self,
        passive: Passive,
        address: u64,
        length: u32,
        writable: bool,
    ) -> Result<Arc<dyn Memory>>;

    /// Maps physical memory, for an adapter that works through the processor.
    fn map(&self, passive: Passive, layout: &PhysicalLayout) -> Result<Arc<dyn Memory>>;

    /// The address of the adapter's `DEVICE_OBJECT`, with a reference that is the client's to give back.
    fn device_object(&self, passive: Passive, adapter: Guid) -> Option<u64>;

    /// Sets the `KEVENT` that a client has given a CQ, at up to dispatch level.
    fn set_event(&self, event: u64);
}

pub(crate) struct Edge {
    pub(crate) layer: Arc<AccessLayer>,
    pub(crate) host: &'static dyn Host,
    /// Contains every client's instance.
    pub(crate) root: Ref<Instance>,
    /// The instance of the one call that names none: a join without a QP.
    pub(crate) house: Arc<Node>,
    pub(crate) elements: Arc<Elements>,
}

impl Edge {
    /// [`close`](Self::close) must follow.
    pub(crate) fn open(
        passive: Passive,
        layer: &Arc<AccessLayer>,
        host: &'static dyn Host,
    ) -> Result<Self> {
        let elements = Elements::try_new()?;
        let limits = access_layer::Config { max_locked_bytes: u64::MAX, ..Default::default() };
        let root = Instance::open(layer, Quotas::try_new(&limits)?)?;
        let house = Client::open(passive, &root).inspect_err(|_| root.discard(passive))?;
        Ok(Self { layer: layer.clone(), host, root, house, elements })
    }

    pub(crate) fn close(&self, passive: Passive) {
        self.root.discard(passive);
        self.house.client.close(passive);
    }

    /// The object behind a handle.
    pub(crate) fn lookup<K: Kind>(&self, handle: u64) -> Result<Ref<K>> {
        self.root.lookup(handle)
    }

    /// The object behind a handle, and its node.
    pub(crate) fn find<K: Kind>(&self, handle: u64) -> Result<(Ref<K>, Arc<Node>)> {
        let object = self.lookup::<K>(handle)?;
        let node = object.annex().ok_or(K::INVALID)?;
        Ok((object, node))
    }
}
