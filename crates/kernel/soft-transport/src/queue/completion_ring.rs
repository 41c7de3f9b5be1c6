//! The entries of a CQ, in its process's memory.

use ring_abi::{Completion, Flags, Geometry, header};
use verbs::Cause;

use crate::ring::RingMemory;

pub struct CompletionRing {
    pub memory: RingMemory,
    pub geometry: Geometry,
    /// How many entries the CQ may hold: at most the ring's capacity.
    pub size: u32,
    written: u32,
    /// The process's count when it was last read and checked.
    polled: u32,
}

impl CompletionRing {
    pub fn new(memory: RingMemory, geometry: Geometry, size: u32) -> Self {
        Self { memory, geometry, size, written: 0, polled: 0 }
    }

    /// How many entries the process has not polled.
    pub fn len(&mut self) -> Result<u32, Cause> {
        let polled = self.memory.words().load(header::COMPLETIONS_POLLED) as u32;
        let entries = self.written.wrapping_sub(polled);
        if entries > self.written.wrapping_sub(self.polled) {
            return Err(Cause::RingIndex { entries, depth: self.size });
        }
        self.polled = polled;
        Ok(entries)
    }

    /// The process's count is read only when the queue seems full, so its cache line stays with the process.
    #[inline]
    pub fn push(&mut self, completion: &Completion) -> Result<(), Cause> {
        if self.written.wrapping_sub(self.polled) >= self.size && self.len()? >= self.size {
            return Err(Cause::CqFull { size: self.size });
        }
        let entry = self.memory.words().part(self.geometry.entry(self.written));
        for (index, word) in completion.to_words().into_iter().enumerate() {
            entry.store(index, word);
        }
        entry.store(Completion::STAMP, Completion::stamp(self.written));
        self.written = self.written.wrapping_add(1);
        Ok(())
    }

    pub fn mark_overflowed(&self) {
        self.memory.words().store(header::FLAGS, Flags::OVERFLOWED);
    }
}
