//! Limits on what one process can take from the kernel.

use core::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use complib_kmode::mem::Arc;
use complib_kmode::{OrBug, bug_on};
use verbs::{Cause, Field, OrNoMemory, Result, Status, refuse};

use super::{ObjectType, TAG};
use crate::Config;

/// What is charged by amount. Objects are charged by kind, against [`Kind::QUOTA`](super::Kind::QUOTA).
#[derive(Clone, Copy)]
pub enum Resource {
    /// Bytes of non-paged memory in queues, handle tables, joins and messages that the process has not fetched.
    QueueBytes,
    /// Bytes of the process's pages that its regions and rings lock.
    LockedBytes,
}

/// What one process has taken, over all its instances.
pub struct Quotas {
    objects: [AtomicU32; 64],
    queue_bytes: AtomicU64,
    locked_bytes: AtomicU64,
    max_queue_bytes: u64,
    max_locked_bytes: u64,
}

impl Quotas {
    /// The quotas that `config` sets, with nothing charged.
    pub fn try_new(config: &Config) -> Result<Arc<Self>> {
        let quotas = Self {
            objects: [const { AtomicU32::new(0) }; 64],
            queue_bytes: AtomicU64::new(0),
            locked_bytes: AtomicU64::new(0),
            max_queue_bytes: config.max_queue_bytes,
            max_locked_bytes: config.max_locked_bytes,
        };
        Arc::try_new(TAG, quotas).or_no_memory()
    }

    fn count(&self, type_number: u8) -> Option<&AtomicU32> {
        self.objects.get(usize::from(type_number)).or_bug("a type of object has no quota")
    }

    pub(super) fn add_object(&self, object_type: ObjectType, limit: u32) -> Result<()> {
        let count = self.count(object_type.to_raw()).ok_or(Status::Error)?;
        count
            .fetch_update(Relaxed, Relaxed, |count| (count < limit).then(|| count + 1))
            .map(drop)
            .map_err(|_| {
                refuse(
                    Status::InsufficientResources,
                    Cause::ObjectQuota { most: limit, object_type },
                )
            })
    }

    pub(super) fn remove_object(&self, type_number: u8) {
        let Some(count) = self.count(type_number) else { return };
        let lowered = count.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1));
        bug_on!(lowered.is_err(), "an object ends that was not counted");
    }

    fn account(&self, resource: Resource) -> (&AtomicU64, u64, Field) {
        match resource {
            Resource::QueueBytes => {
                (&self.queue_bytes, self.max_queue_bytes, Field::MaxQueueMegabytes)
            }
            Resource::LockedBytes => {
                (&self.locked_bytes, self.max_locked_bytes, Field::MaxLockedMegabytes)
            }
        }
    }
}

/// An amount that counts against a quota until this is dropped.
pub struct Charge {
    quotas: Arc<Quotas>,
    resource: Resource,
    amount: u64,
}

impl Charge {
    /// Charges `amount`, or gives `InsufficientResources`.
    pub fn new(quotas: &Arc<Quotas>, resource: Resource, amount: u64) -> Result<Self> {
        let mut charge = Self { quotas: quotas.clone(), resource, amount: 0 };
        charge.set(amount)?;
        Ok(charge)
    }

    /// The amount charged.
    pub fn amount(&self) -> u64 {
        self.amount
    }

    /// Changes the amount.
    pub fn set(&mut self, amount: u64) -> Result<()> {
        let (used, limit, setting) = self.quotas.account(self.resource);
        let total =
            |used: u64| (used - self.amount).checked_add(amount).filter(|total| *total <= limit);
        used.fetch_update(Relaxed, Relaxed, total).map_err(|_| {
            let bytes = amount.saturating_sub(self.amount);
            refuse(Status::InsufficientResources, Cause::ByteQuota { bytes, most: limit, setting })
        })?;
        self.amount = amount;
        Ok(())
    }

    /// Gives back whatever exceeds `amount`.
    pub fn lower_to(&mut self, amount: u64) {
        let excess = self.amount.saturating_sub(amount);
        self.quotas.account(self.resource).0.fetch_sub(excess, Relaxed);
        self.amount -= excess;
    }

    /// Charges for `amount` while `resize` runs, and afterwards if it succeeds.
    pub fn resize<T>(&mut self, amount: u64, resize: impl FnOnce() -> Result<T>) -> Result<T> {
        let before = self.amount;
        self.set(amount.max(before))?;
        let result = resize();
        self.lower_to(if result.is_ok() { amount } else { before });
        result
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.lower_to(0);
    }
}
