//! Objects that packets name by number, and each processor's cache of them.

use complib_kmode::list::ListArc;
use complib_kmode::map::{MapAdapter, QMap};
use complib_kmode::mem::{AllocError, Arc, Vec};
use complib_kmode::sync::SpinLock;
use complib_kmode::{OrBug, random};
use verbs::{Result, Status};

use crate::TAG;

/// The objects of one kind in a whole transport.
pub struct Table<A: MapAdapter> {
    map: SpinLock<QMap<A>>,
}

impl<A: MapAdapter<Value: Send + Sync>> Table<A> {
    pub fn new() -> Result<Self, AllocError> {
        Ok(Self { map: SpinLock::new(QMap::try_new(TAG)?) })
    }

    /// An unused key, made by `key_of` from a random number, so that a peer cannot guess it. The search ends because
    /// every kind's limit is far below the number of its keys.
    pub fn fresh_key(&self, key_of: impl Fn(u32) -> u64) -> u64 {
        loop {
            let key = key_of(random::draw() as u32);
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

    /// Caches still hold the object, until it is [evicted](Cache::evict) from each.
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
    sets: Vec<Set<A::Value>>,
}

/// The newer entry first. With only one, two random keys would now and then evict each other at every packet.
type Set<T> = [Option<(u32, Arc<T>)>; 2];

fn has_key<T>(entry: &Option<(u32, T)>, key: u32) -> bool {
    entry.as_ref().is_some_and(|(cached, _)| *cached == key)
}

impl<A: MapAdapter<Value: Send + Sync>> Cache<A> {
    const INDEX_BITS: u32 = 8;

    pub fn new() -> Result<Self, AllocError> {
        Ok(Self { sets: Vec::try_filled(TAG, 1 << Self::INDEX_BITS, [None, None])? })
    }

    /// Fibonacci hashing, since some bits of each kind of key are fixed.
    fn set(&mut self, key: u32) -> Option<&mut Set<A::Value>> {
        let index = key.wrapping_mul(0x9e37_79b9) >> (u32::BITS - Self::INDEX_BITS);
        self.sets.get_mut(index as usize).or_bug("a hash is beyond its cache")
    }

    #[inline]
    pub fn get(&mut self, table: &Table<A>, key: u32) -> Option<&Arc<A::Value>> {
        let [newer, older] = self.set(key)?;
        let entry = if has_key(older, key) {
            older
        } else {
            if !has_key(newer, key) {
                *older = newer.replace((key, table.get(key.into())?));
            }
            newer
        };
        entry.as_ref().map(|(_, value)| value)
    }

    pub fn evict(&mut self, key: u32) {
        for entry in self.set(key).into_iter().flatten().filter(|entry| has_key(entry, key)) {
            *entry = None;
        }
    }
}
