//! A ring's memory, between two fences that the driver must never write.

use complib_kmode::mem::{Arc, SharedBuffer, SharedBytes, SharedBytesMut, Tag, unsize};
use ring_abi::{ALIGNMENT, Flags, Geometry, WORD, header};
use verbs::Memory;

const TAG: Tag = Tag::new(b"Test");
const FENCE_BYTES: usize = 2 * ALIGNMENT;

struct Fenced {
    buffer: SharedBuffer,
    start: usize,
    length: usize,
}

impl Memory for Fenced {
    fn bytes(&self) -> SharedBytes<'_> {
        *self.writable().unwrap()
    }

    fn writable(&self) -> Option<SharedBytesMut<'_>> {
        self.buffer.view().slice(self.start, self.length)
    }
}

#[derive(Clone)]
pub struct Ring(Arc<Fenced>);

impl Ring {
    pub fn new(last: Geometry) -> Self {
        let length = last.end() * WORD;
        let buffer = SharedBuffer::try_zeroed(TAG, length + 2 * FENCE_BYTES).unwrap();
        let start = FENCE_BYTES - buffer.view().address() as usize % ALIGNMENT;
        Self(Arc::try_new(TAG, Fenced { buffer, start, length }).unwrap())
    }

    pub fn memory(&self) -> Arc<dyn Memory> {
        let fenced = self.0.clone();
        unsize!(fenced => dyn Memory)
    }

    pub fn words(&self) -> usize {
        self.0.length / WORD
    }

    pub fn load(&self, index: usize) -> u64 {
        self.0.writable().unwrap().atomic_u64(index * WORD).unwrap().load()
    }

    /// The word after the last is the first of a fence.
    pub fn store(&self, index: usize, value: u64) {
        self.0.buffer.view().atomic_u64(self.0.start + index * WORD).unwrap().store(value);
    }

    /// Checks a ring that the driver is done with, and that nobody has written since.
    pub fn check_closed(&self) {
        assert!(Flags(self.load(header::FLAGS)).has(Flags::CLOSED), "a ring was never closed");
        let Fenced { ref buffer, start, length } = *self.0;
        let mut bytes = vec![0; buffer.view().len()];
        buffer.view().read(&mut bytes).unwrap();
        bytes.drain(start..start + length);
        assert!(bytes.iter().all(|&byte| byte == 0), "memory beside a ring has changed");
    }
}
