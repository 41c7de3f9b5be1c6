//! A queue of fixed capacity.

#![allow(unsafe_code)]

use super::buffer::Buffer;
use super::{AllocError, Tag};

/// A first-in, first-out queue that allocates once. Index 0 is the oldest element.
pub struct Ring<T> {
    buffer: Buffer<T>,
    /// The slot of the oldest element. From there, `len` elements exist, wrapping round.
    first: usize,
    len: usize,
}

impl<T> Ring<T> {
    /// A queue with no room, which has allocated nothing.
    pub const fn empty() -> Self {
        Self { buffer: Buffer::empty(), first: 0, len: 0 }
    }

    /// An empty queue with room for exactly `capacity` elements.
    #[track_caller]
    pub fn try_with_capacity(tag: Tag, capacity: usize) -> Result<Self, AllocError> {
        Ok(Self { buffer: Buffer::try_new(tag, capacity)?, first: 0, len: 0 })
    }

    /// How many elements fit.
    pub const fn capacity(&self) -> usize {
        self.buffer.capacity()
    }

    /// The number of elements.
    pub const fn len(&self) -> usize {
        self.len
    }

    /// Whether there is no element.
    pub const fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether there is no room.
    pub const fn is_full(&self) -> bool {
        self.len == self.capacity()
    }

    /// The slot that is `index` places after the oldest; `index` is at most the capacity.
    #[inline]
    fn position(&self, index: usize) -> usize {
        let before_wrap = self.capacity() - self.first;
        if index < before_wrap { self.first + index } else { index - before_wrap }
    }

    #[inline]
    fn element(&self, index: usize) -> Option<*mut T> {
        (index < self.len).then(|| self.buffer.slot(self.position(index)))
    }

    /// Appends `value`, or hands it back if the queue is full.
    #[inline]
    pub fn push(&mut self, value: T) -> Result<(), T> {
        if self.is_full() {
            return Err(value);
        }
        // SAFETY: The queue is not full, so the slot after its last element is empty.
        unsafe { self.buffer.slot(self.position(self.len)).write(value) };
        self.len += 1;
        Ok(())
    }

    /// Removes the oldest element.
    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        let oldest = self.element(0)?;
        self.first = self.position(1);
        self.len -= 1;
        // SAFETY: The element existed, and is no longer counted.
        Some(unsafe { oldest.read() })
    }

    /// Removes the newest element.
    pub fn pop_newest(&mut self) -> Option<T> {
        let newest = self.element(self.len.checked_sub(1)?)?;
        self.len -= 1;
        // SAFETY: The element existed, and is no longer counted.
        Some(unsafe { newest.read() })
    }

    /// The element that is `index` places after the oldest.
    #[inline]
    pub fn get(&self, index: usize) -> Option<&T> {
        // SAFETY: The element exists.
        self.element(index).map(|element| unsafe { &*element })
    }

    /// As [`get`](Self::get), to change it.
    #[inline]
    pub fn get_mut(&mut self, index: usize) -> Option<&mut T> {
        // SAFETY: The element exists, and the queue is borrowed exclusively.
        self.element(index).map(|element| unsafe { &mut *element })
    }

    /// The oldest element, to change it.
    pub fn front_mut(&mut self) -> Option<&mut T> {
        self.get_mut(0)
    }

    /// The elements, oldest first.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &T> {
        (0..self.len).filter_map(|index| self.get(index))
    }

    /// Drops all elements, in constant time if they have no destructor.
    pub fn clear(&mut self) {
        while core::mem::needs_drop::<T>() && self.pop().is_some() {}
        self.len = 0;
    }
}

impl<T> Drop for Ring<T> {
    fn drop(&mut self) {
        self.clear();
    }
}
