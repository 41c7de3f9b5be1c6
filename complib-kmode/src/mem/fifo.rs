//! A queue that grows without copying.

#![allow(unsafe_code)]

use core::ptr::NonNull;

use super::{AllocError, Box, Ring, Tag};

const CHUNK_BYTES: usize = 2048;

struct Chunk<T> {
    elements: Ring<T>,
    next: Option<NonNull<Chunk<T>>>,
}

/// A first-in, first-out queue of any length. Pushing and popping take constant time, so both may
/// be done under a spin lock. Memory goes back as the queue shrinks, except for one chunk.
pub struct Fifo<T> {
    /// A chain of boxes. Only the last may be empty.
    first: Option<NonNull<Chunk<T>>>,
    last: Option<NonNull<Chunk<T>>>,
    len: usize,
    tag: Tag,
}

// SAFETY: The queue is the only owner of its chunks.
unsafe impl<T: Send> Send for Fifo<T> {}
// SAFETY: A shared queue only shares its elements.
unsafe impl<T: Sync> Sync for Fifo<T> {}

impl<T> Fifo<T> {
    /// An empty queue, which has allocated nothing.
    pub const fn new(tag: Tag) -> Self {
        Self { first: None, last: None, len: 0, tag }
    }

    /// The number of elements.
    pub const fn len(&self) -> usize {
        self.len
    }

    /// Whether there is no element.
    pub const fn is_empty(&self) -> bool {
        self.len == 0
    }

    fn chunk(&mut self, chunk: Option<NonNull<Chunk<T>>>) -> Option<&mut Chunk<T>> {
        // SAFETY: Callers pass a chunk of this queue, which is borrowed exclusively.
        chunk.map(|mut chunk| unsafe { chunk.as_mut() })
    }

    /// Makes sure that the next push succeeds.
    #[track_caller]
    pub fn try_reserve_one(&mut self) -> Result<(), AllocError> {
        if self.chunk(self.last).is_some_and(|last| !last.elements.is_full()) {
            return Ok(());
        }
        let capacity = (CHUNK_BYTES / size_of::<T>().max(1)).clamp(4, 64);
        let chunk = Chunk { elements: Ring::try_with_capacity(self.tag, capacity)?, next: None };
        let chunk = NonNull::new(Box::into_raw(Box::try_new(self.tag, chunk)?));
        match self.chunk(self.last) {
            Some(last) => last.next = chunk,
            None => self.first = chunk,
        }
        self.last = chunk;
        Ok(())
    }

    /// Appends `value` without allocating, or hands it back.
    pub fn push_within_capacity(&mut self, value: T) -> Result<(), T> {
        let Some(last) = self.chunk(self.last) else { return Err(value) };
        last.elements.push(value)?;
        self.len += 1;
        Ok(())
    }

    /// Appends `value`, which is dropped on failure.
    #[track_caller]
    pub fn try_push(&mut self, value: T) -> Result<(), AllocError> {
        self.try_reserve_one()?;
        self.push_within_capacity(value).map_err(|_| AllocError)
    }

    /// Removes the oldest element.
    pub fn pop(&mut self) -> Option<T> {
        let first = self.chunk(self.first)?;
        let value = first.elements.pop()?;
        if first.elements.is_empty() && first.next.is_some() {
            self.free_first();
        }
        self.len -= 1;
        Some(value)
    }

    fn free_first(&mut self) {
        if let Some(first) = self.first {
            // SAFETY: The chunk is a box of ours, and leaves the chain here.
            self.first = unsafe { Box::from_raw(first.as_ptr()) }.next;
        }
    }

    /// The oldest element.
    pub fn front(&self) -> Option<&T> {
        self.iter().next()
    }

    /// The oldest element, to change it.
    pub fn front_mut(&mut self) -> Option<&mut T> {
        self.chunk(self.first)?.elements.front_mut()
    }

    /// The elements, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        // SAFETY: The chunks last while the queue is borrowed.
        let follow = |link: Option<NonNull<Chunk<T>>>| link.map(|chunk| unsafe { chunk.as_ref() });
        core::iter::successors(follow(self.first), move |chunk| follow(chunk.next))
            .flat_map(|chunk| chunk.elements.iter())
    }

    /// Moves everything to the result in constant time, leaving this queue empty.
    pub fn take(&mut self) -> Self {
        core::mem::replace(self, Self::new(self.tag))
    }
}

impl<T> Drop for Fifo<T> {
    fn drop(&mut self) {
        while self.first.is_some() {
            self.free_first();
        }
    }
}
