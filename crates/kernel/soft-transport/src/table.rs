//! Objects that packets name by number, and each processor's cache of them.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use complib_kmode::OrBug;
use complib_kmode::list::ListArc;
use complib_kmode::map::{MapAdapter, QMap};
use complib_kmode::mem::{AllocError, Arc, Vec};
use complib_kmode::sync::SpinLock;
use verbs::{Result, Status};

use crate::TAG;

/// The objects of one kind in a whole transport.
pub struct Table<A: MapAdapter> {
    map: SpinLock<QMap<A>>,
    serial: AtomicU32,
}

impl<A: MapAdapter<Value: Send + Sync>> Table<A> {
    pub fn new() -> Result<Self, AllocError> {
        Ok(Self { map: SpinLock::new(QMap::try_new(TAG)?), serial: AtomicU32::new(0) })
    }

    /// An unused key, made by `key_of` from a serial number, so that a freed key returns as late as possible.
    /// The search ends because every kind's limit is below the number of its keys.
    pub fn fresh_key(&self, key_of: impl Fn(u32) -> u64) -> u64 {
        loop {
            let key = key_of(self.serial.fetch_add(1, Relaxed));
            if self.map.with(|map| map.get(key).is_none()) {
                return key;
            }
        }
    }

    /// Fails with `ResourceBusy` if the key is taken.
    pub fn insert(&self, key: u64, value: &Arc<A::Value>) -> Result<()> {
        let entry = ListArc::claim(value.clone()).map_err(|_| Status::ResourceBusy)?;
        self.map.with(|map| map.insert(key, entry)).map_err(|_| Status::ResourceBusy)
    }

    /// Caches may still hold the object: see [`SoftTransport::for_each_processor`](crate::SoftTransport).
    pub fn remove(&self, key: u64) {
        drop(self.map.with(|map| map.remove(key)));
    }

    pub fn get(&self, key: u64) -> Option<Arc<A::Value>> {
        self.map.with(|map| map.get(key).map(|value| value.to_arc()))
    }

    /// Runs `section` with the table locked.
    pub fn with<R>(&self, section: impl FnOnce(&mut QMap<A>) -> R + Send) -> R {
        self.map.with(section)
    }
}

/// Recently used entries of a [`Table`]. A hit takes no lock and changes no reference count.
pub struct Cache<A: MapAdapter> {
    slots: Vec<Slot<A::Value>>,
}

type Slot<T> = Option<(u32, Arc<T>)>;

impl<A: MapAdapter<Value: Send + Sync>> Cache<A> {
    const INDEX_BITS: u32 = 8;

    pub fn new() -> Result<Self, AllocError> {
        Ok(Self { slots: Vec::try_filled(TAG, 1 << Self::INDEX_BITS, None)? })
    }

    /// Fibonacci hashing, which keeps keys made in a row apart.
    fn slot(&mut self, key: u32) -> Option<&mut Slot<A::Value>> {
        let index = key.wrapping_mul(0x9e37_79b9) >> (u32::BITS - Self::INDEX_BITS);
        self.slots.get_mut(index as usize).or_bug("a hash is beyond its cache")
    }

    #[inline]
    pub fn get(&mut self, table: &Table<A>, key: u32) -> Option<&Arc<A::Value>> {
        let slot = self.slot(key)?;
        if slot.as_ref().is_none_or(|(cached, _)| *cached != key) {
            *slot = Some((key, table.get(key.into())?));
        }
        slot.as_ref().map(|(_, value)| value)
    }

    pub fn evict(&mut self, key: u32) {
        if let Some(slot) = self.slot(key)
            && slot.as_ref().is_some_and(|(cached, _)| *cached == key)
        {
            *slot = None;
        }
    }
}
