//! Shares an adapter's objects among processes.

use complib_kmode::OrBug;
use complib_kmode::mem::Arc;
use verbs::{CaAttr, Result, Status};

use crate::Device;
use crate::object::{Kind, ObjectType, Ref, Shared};

/// How many objects of each limited kind an adapter has room for.
pub(crate) struct Places([(ObjectType, Shared); 7]);

impl Places {
    pub(crate) fn new(limits: &CaAttr, is_software: bool) -> Self {
        // From a real adapter these three are no bounds, but first sizes or counts of QPs.
        let soft = |limit| if is_software { limit } else { 0 };
        let limits = [
            (ObjectType::Pd, limits.max_pds),
            (ObjectType::Cq, limits.max_cqs),
            (ObjectType::Qp, limits.max_qps),
            (ObjectType::Srq, limits.max_srq),
            (ObjectType::Mr, soft(limits.init_regions)),
            (ObjectType::Mw, soft(limits.init_windows)),
            (ObjectType::Attach, soft(limits.max_mcast_qps)),
        ];
        let shared = |limit: u32| Shared::new(if limit == 0 { u64::MAX } else { limit.into() });
        Self(limits.map(|(object_type, limit)| (object_type, shared(limit))))
    }

    fn of(&self, object_type: ObjectType) -> Option<&Shared> {
        let found = self.0.iter().find(|(known, _)| *known == object_type);
        found.map(|(_, shared)| shared).or_bug("a kind of object has no places")
    }
}

/// One of them, until this is dropped.
pub(super) struct Place(Arc<Device>, ObjectType);

impl Place {
    /// For `object`, which is being made.
    pub(super) fn take<K: Kind>(device: &Arc<Device>, object: &Ref<K>) -> Result<Self> {
        object.quotas().take_shared(device.places.of(K::TYPE).ok_or(Status::Error)?, K::TYPE)?;
        Ok(Self(device.clone(), K::TYPE))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        if let Some(shared) = self.0.places.of(self.1) {
            shared.give(1);
        }
    }
}
