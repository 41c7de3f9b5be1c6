//! Queues that lie in a process's memory. Only the software adapter has them.

use complib_kmode::{Passive, unsize};
use verbs::{Access, Memory, Result, Rings, Status};

use super::memory::Pinned;
use super::{Cq, Lock, Qp, Range, Srq};
use crate::object::{Handle, Instance, ObjectType, Ref};

impl Ref<Instance> {
    /// Runs `verb` on the rings of the CQ, QP or SRQ behind `handle`, under a hold.
    #[inline]
    fn with_rings<T>(&self, handle: u64, verb: impl FnOnce(&dyn Rings) -> T) -> Result<T> {
        let result = match Handle::from_raw(handle).object_type() {
            Some(ObjectType::Qp) => {
                self.lookup::<Qp>(handle)?.hold_ordinary()?.hardware.rings().map(verb)
            }
            Some(ObjectType::Cq) => self.lookup::<Cq>(handle)?.hold()?.hardware.rings().map(verb),
            Some(ObjectType::Srq) => self.lookup::<Srq>(handle)?.hold()?.hardware.rings().map(verb),
            _ => return Err(Status::InvalidHandle),
        };
        result.ok_or(Status::Unsupported)
    }

    /// Moves a queue into the process's memory, which stays locked under its quota for as long as the queue uses it.
    pub fn map_ring(
        &self,
        passive: Passive,
        handle: u64,
        lock: Lock<'_>,
        range: Range,
    ) -> Result<()> {
        // Nothing is locked for an adapter that has no rings.
        self.with_rings(handle, |_| ())?;
        let pinned = Pinned::new(self.quotas(), lock, range, Access::LOCAL_WRITE)?;
        self.with_rings(handle, |rings| rings.map(passive, unsize!(pinned => dyn Memory)))?
    }

    /// See [`Rings::doorbell`].
    #[inline]
    pub fn ring_doorbell(&self, handle: u64) -> Result<bool> {
        self.with_rings(handle, |rings| rings.doorbell())
    }
}
