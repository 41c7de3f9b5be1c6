//! Polling a CQ's ring.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Mutex};

use iba::verbs::WorkCompletion;
use ring_abi::{Completion, Flags, Geometry, header};

use super::memory::{RingMemory, copy};
use super::{HAS_HELD_SENDS, QpRings, ring_doorbell};
use crate::{File, Result, lock};

pub(crate) struct CqRing(Mutex<Poller>);

struct Poller {
    memory: RingMemory,
    geometry: Geometry,
    /// How many entries have left the ring.
    read: u32,
    /// The entries that a purge has moved out of the ring, oldest first. The driver still counts them as not polled.
    kept: BTreeMap<u64, Completion>,
    last_key: u64,
    /// The QPs that complete here, by number.
    qps: BTreeMap<u32, Member>,
}

struct Member {
    rings: Arc<QpRings>,
    /// The keys of its entries in [`Poller::kept`].
    kept: VecDeque<u64>,
}

#[expect(
    clippy::indexing_slicing,
    reason = "an entry has its words, and a QP lists only keys that are kept"
)]
impl Poller {
    /// The entry that follows `count` others, once the driver has written it.
    #[inline]
    fn entry(&self, count: u32) -> Option<&[AtomicU64]> {
        let entry = self.memory.words(self.geometry.entry(count));
        (entry[Completion::STAMP].load(Acquire) == Completion::stamp(count)).then_some(entry)
    }

    #[inline]
    fn read_next(&mut self) -> Option<Completion> {
        let entry = self.entry(self.read)?;
        let words = std::array::from_fn(|index| entry[index].load(Relaxed));
        self.read = self.read.wrapping_add(1);
        Some(Completion::from_words(words))
    }

    #[inline]
    fn publish_polled(&self, memory: &RingMemory) {
        let polled = self.read.wrapping_sub(self.kept.len() as u32);
        memory.store(header::COMPLETIONS_POLLED, polled.into());
    }

    #[inline]
    fn take(&mut self) -> Option<Completion> {
        loop {
            let completion =
                if self.kept.is_empty() { self.read_next() } else { self.take_kept() }?;
            // The entry is free before its slot is, or the next post could overflow a CQ that is large enough.
            self.publish_polled(&self.memory);
            // The entries of a QP that has been reset or destroyed free no slot, and are dropped.
            if let Some(Member { rings, .. }) = self.qps.get(&completion.qp) {
                rings.catch_up();
                if rings.slots.free(completion.is_receive(), completion.count) {
                    return Some(completion);
                }
            }
        }
    }

    #[cold]
    fn take_kept(&mut self) -> Option<Completion> {
        let (_, completion) = self.kept.pop_first()?;
        self.qps.get_mut(&completion.qp).map(|qp| qp.kept.pop_front());
        Some(completion)
    }

    /// Drops those entries of the QP `number` that `is_live` refuses. An entry leaves the ring only once, so ending many
    /// QPs takes time in proportion to their entries.
    fn purge(&mut self, number: u32, is_live: impl Fn(&Completion) -> bool) {
        while let Some(completion) = self.read_next() {
            if let Some(qp) = self.qps.get_mut(&completion.qp) {
                self.last_key += 1;
                qp.kept.push_back(self.last_key);
                self.kept.insert(self.last_key, completion);
            }
        }
        if let Some(qp) = self.qps.get_mut(&number) {
            qp.kept.retain(|key| is_live(&self.kept[key]) || self.kept.remove(key).is_none());
        }
        self.publish_polled(&self.memory);
    }
}

impl CqRing {
    /// `None` if the adapter has no rings.
    pub fn map(file: &File, h_cq: u64, size: u32) -> Result<Option<Self>> {
        let geometry = Geometry::of_cq(size);
        let memory = RingMemory::new(geometry)?.map(file, h_cq)?;
        Ok(memory.map(|memory| {
            let (kept, qps) = Default::default();
            Self(Mutex::new(Poller { memory, geometry, read: 0, kept, last_key: 0, qps }))
        }))
    }

    pub fn add_qp(&self, number: u32, rings: &Arc<QpRings>) {
        lock(&self.0).qps.insert(number, Member { rings: rings.clone(), kept: VecDeque::new() });
    }

    /// Frees the room of the entries that a QP had before its reset.
    pub fn purge(&self, number: u32, rings: &QpRings) {
        lock(&self.0).purge(number, |entry| rings.slots.is_taken(entry.is_receive(), entry.count));
    }

    pub fn remove_qp(&self, number: u32, rings: &Arc<QpRings>) {
        let mut poller = lock(&self.0);
        // A new QP may have got the number since the destroy.
        if poller.qps.get(&number).is_some_and(|member| Arc::ptr_eq(&member.rings, rings)) {
            poller.purge(number, |_| false);
            poller.qps.remove(&number);
        }
    }

    /// Gives `each` up to `most` completions, and says how many. `None` if the queue has ended or overflowed, of which
    /// the ioctl tells.
    #[inline]
    pub fn poll(
        &self,
        file: &File,
        h_cq: u64,
        most: usize,
        mut each: impl FnMut(WorkCompletion),
    ) -> Result<Option<usize>> {
        let mut poller = lock(&self.0);
        let flags = poller.memory.flags();
        if flags.has(Flags::CLOSED) {
            return Ok(None);
        }
        let count = std::iter::from_fn(|| poller.take())
            .take(most)
            .map(|entry| each((&entry).into()))
            .count();
        drop(poller);
        if count == 0 && flags.has(Flags::OVERFLOWED) {
            return Ok(None);
        }
        if count == 0 && HAS_HELD_SENDS.get() {
            ring_doorbell(file, h_cq)?;
        }
        Ok(Some(count))
    }

    /// Makes sure that the ring has room for `size` entries.
    pub fn reserve(&self, file: &File, h_cq: u64, size: u32) -> Result<()> {
        let (mut poller, geometry) = (lock(&self.0), Geometry::of_cq(size));
        if geometry.capacity() <= poller.geometry.capacity() {
            return Ok(());
        }
        let memory = RingMemory::new(geometry)?;
        poller.publish_polled(&memory);
        let memory = memory.map_again(file, h_cq)?;
        // The driver goes on in the new ring, behind the places of those that it has written to the old one.
        let counts = (0..poller.geometry.capacity()).map(|ahead| poller.read.wrapping_add(ahead));
        for (count, entry) in counts.map_while(|count| Some((count, poller.entry(count)?))) {
            copy(entry, memory.words(geometry.entry(count)));
        }
        (poller.memory, poller.geometry) = (memory, geometry);
        Ok(())
    }
}
