//! The root of one client's objects.

use complib_kmode::debugger::Root;
use complib_kmode::mem::Arc;
use complib_kmode::trace::AL_DBG_HDL;
use complib_kmode::{Passive, trace_info};
use verbs::{OrNoMemory, Result, Status};

use super::handles::HandleTable;
use super::{Body, Handle, Kind, Object, ObjectType, Quotas, Ref, TAG};
use crate::AccessLayer;

/// One client's use of the access layer: the original's `H_AL`. Destroying it frees all that the client made.
pub struct Instance {
    pub(crate) layer: Arc<AccessLayer>,
    /// Lets `!ibobjects` find the tree.
    _root: Option<Root>,
}

impl Body for Instance {
    fn release(&self, _: Passive) {}
}

impl Kind for Instance {
    const TYPE: ObjectType = ObjectType::Instance;
    const INVALID: Status = Status::InvalidAlHandle;
    const QUOTA: u32 = 1024;
    const HAS_CHILDREN: bool = true;
}

impl Instance {
    /// Opens an instance whose objects count against `quotas`.
    pub fn open(layer: &Arc<AccessLayer>, quotas: Arc<Quotas>) -> Result<Ref<Self>> {
        Object::create(&Owner::try_new(quotas)?, None, |this| {
            Ok(Self {
                layer: layer.clone(),
                _root: Some(Root::try_new::<Object>(TAG, this).or_no_memory()?),
            })
        })
    }
}

impl Ref<Instance> {
    /// Opens an instance that shares this one's handles and quotas, so that either can look up the objects of both.
    pub fn open_within(&self) -> Result<Self> {
        let outer = self.hold()?;
        outer.create(|_| Ok(Instance { layer: outer.layer.clone(), _root: None }))
    }

    /// The object behind a handle. A stale, foreign or wrong-type one gives the kind's invalid-handle status.
    pub fn lookup<K: Kind>(&self, raw: u64) -> Result<Ref<K>> {
        let handle = Handle::from_raw(raw);
        let object = (handle.object_type() == Some(K::TYPE))
            .then(|| self.owner.handles.get(handle))
            .flatten();
        object.map(Ref::new).ok_or_else(|| {
            trace_info!(AL_DBG_HDL, "{:#x} is no {} of this instance", raw, K::TYPE.name());
            K::INVALID
        })
    }

    /// As [`lookup`](Self::lookup), for a handle that has been cut to 32 bits and so has lost its generation.
    pub fn lookup_truncated<K: Kind>(&self, low: u32) -> Result<Ref<K>> {
        self.lookup(self.owner.handles.widen(low).ok_or(K::INVALID)?.to_raw())
    }

    /// Whether the handle is still valid.
    pub fn owns(&self, handle: Handle) -> bool {
        self.owner.handles.get(handle).is_some()
    }

    /// The objects that have a handle, each with its position, from position `first` on.
    pub fn objects(&self, first: u32) -> impl Iterator<Item = (u32, Arc<Object>)> {
        self.owner.handles.objects(first)
    }
}

/// What all objects of an instance share.
pub(super) struct Owner {
    handles: HandleTable,
    pub(super) quotas: Arc<Quotas>,
}

impl Owner {
    pub(super) fn try_new(quotas: Arc<Quotas>) -> Result<Arc<Self>> {
        let handles = HandleTable::try_new(&quotas)?;
        Arc::try_new(TAG, Self { handles, quotas }).or_no_memory()
    }

    pub(super) fn reserve<K: Kind>(&self) -> Result<Reservation<'_>> {
        self.quotas.add_object(K::TYPE, K::QUOTA)?;
        let handle = self
            .handles
            .reserve(K::TYPE)
            .inspect_err(|_| self.quotas.remove_object(K::TYPE.to_raw()))?;
        Ok(Reservation { owner: self, handle })
    }

    /// Empties a handle that is still valid, and gives its object. `restore` or `retire` must follow.
    pub(super) fn withdraw(&self, handle: Handle) -> Option<Arc<Object>> {
        self.handles.withdraw(handle)
    }

    pub(super) fn restore(&self, object: Arc<Object>) {
        self.handles.publish(object);
    }

    /// Frees a handle that leads nowhere, with its share of the quota.
    pub(super) fn retire(&self, handle: Handle) {
        self.handles.free(handle);
        self.quotas.remove_object(handle.type_number());
    }
}

/// A handle that leads nowhere yet. Dropping it gives it back.
pub(super) struct Reservation<'a> {
    owner: &'a Owner,
    handle: Handle,
}

impl Reservation<'_> {
    pub(super) fn handle(&self) -> Handle {
        self.handle
    }

    pub(super) fn publish(self, object: Arc<Object>) {
        self.owner.handles.publish(object);
        core::mem::forget(self);
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.owner.retire(self.handle);
    }
}
