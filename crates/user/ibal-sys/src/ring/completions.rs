//! Polling a CQ's ring.

use std::collections::BTreeMap;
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
    polled: u32,
    /// The QPs that complete here, by number.
    qps: BTreeMap<u32, Arc<QpRings>>,
}

impl Poller {
    /// The entry that follows `count` others, once the driver has written it.
    #[inline]
    fn entry(&self, count: u32) -> Option<&[AtomicU64]> {
        let entry = self.memory.words(self.geometry.entry(count));
        (entry[Completion::STAMP].load(Acquire) == Completion::stamp(count)).then_some(entry)
    }

    #[inline]
    fn take(&mut self) -> Option<Completion> {
        loop {
            let entry = self.entry(self.polled)?;
            let completion =
                Completion::from_words(std::array::from_fn(|index| entry[index].load(Relaxed)));
            self.polled = self.polled.wrapping_add(1);
            // The entry is free before its slot is, or the next post could overflow a CQ that is large enough.
            self.memory.store(header::COMPLETIONS_POLLED, self.polled.into());
            // The entries of a QP that has been reset or destroyed free no slot, and are dropped.
            if let Some(qp) = self.qps.get(&completion.qp) {
                qp.catch_up();
                if qp.slots.free(completion.is_receive(), completion.count) {
                    return Some(completion);
                }
            }
        }
    }
}

impl CqRing {
    /// `None` if the adapter has no rings.
    pub fn map(file: &File, h_cq: u64, size: u32) -> Result<Option<Self>> {
        let geometry = Geometry::of_cq(size);
        let memory = RingMemory::new(geometry)?.map(file, h_cq)?;
        Ok(memory.map(|memory| {
            Self(Mutex::new(Poller { memory, geometry, polled: 0, qps: BTreeMap::new() }))
        }))
    }

    pub fn add_qp(&self, number: u32, rings: &Arc<QpRings>) {
        lock(&self.0).qps.insert(number, rings.clone());
    }

    pub fn remove_qp(&self, number: u32) {
        lock(&self.0).qps.remove(&number);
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
        memory.store(header::COMPLETIONS_POLLED, poller.polled.into());
        let memory = memory.map_again(file, h_cq)?;
        // The driver goes on in the new ring, behind the places of those that it has written to the old one.
        let counts = (0..poller.geometry.capacity()).map(|ahead| poller.polled.wrapping_add(ahead));
        for (count, entry) in counts.map_while(|count| Some((count, poller.entry(count)?))) {
            copy(entry, memory.words(geometry.entry(count)));
        }
        (poller.memory, poller.geometry) = (memory, geometry);
        Ok(())
    }
}
