//! A ring that can be resized while it is in use, without holding its lock for long.

use complib_kmode::bug_on;
use complib_kmode::mem::Ring;
use verbs::{OrNoMemory, Result};

use crate::TAG;

/// How many items one hold of the lock moves.
const BATCH: usize = 256;

pub struct ResizableRing<T> {
    ring: Ring<T>,
    /// During a resize, the ring that the oldest items have moved to.
    successor: Option<Ring<T>>,
}

pub fn ring<T>(capacity: u32) -> Result<Ring<T>> {
    Ring::try_with_capacity(TAG, capacity as usize).or_no_memory()
}

impl<T> ResizableRing<T> {
    pub fn new(capacity: u32) -> Result<Self> {
        Ok(Self { ring: ring(capacity)?, successor: None })
    }

    pub fn len(&self) -> usize {
        self.ring.len() + self.successor.as_ref().map_or(0, Ring::len)
    }

    pub fn capacity(&self) -> usize {
        self.successor.as_ref().unwrap_or(&self.ring).capacity()
    }

    /// Says whether there was room.
    #[must_use]
    #[inline]
    pub fn push(&mut self, item: T) -> bool {
        if self.successor.is_some() {
            if self.len() >= self.capacity() {
                return false;
            }
            // Each push moves an item, so the old ring has room however much larger the new one is.
            self.migrate(1);
        }
        self.ring.push(item).is_ok()
    }

    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        self.successor.as_mut().and_then(Ring::pop).or_else(|| self.ring.pop())
    }

    /// The items, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.successor.iter().flat_map(Ring::iter).chain(self.ring.iter())
    }

    /// The items. No resize is under way.
    pub fn settled(&mut self) -> &mut Ring<T> {
        bug_on!(self.successor.is_some(), "a ring is rearranged during its resize");
        &mut self.ring
    }

    /// Drops every item. No resize is under way.
    pub fn clear(&mut self) {
        self.ring.clear();
    }

    /// Begins to move into `successor`, which has room for every item. No other resize is under way.
    pub fn begin_resize(&mut self, successor: Ring<T>) {
        self.successor = Some(successor);
    }

    /// Moves some items. Gives the old ring, to be freed outside the lock, once all have moved.
    pub fn continue_resize(&mut self) -> Option<Ring<T>> {
        self.migrate(BATCH);
        if !self.ring.is_empty() {
            return None;
        }
        Some(core::mem::replace(&mut self.ring, self.successor.take()?))
    }

    fn migrate(&mut self, most: usize) {
        let Some(successor) = &mut self.successor else { return };
        for item in core::iter::from_fn(|| self.ring.pop()).take(most) {
            let moved = successor.push(item).is_ok();
            bug_on!(!moved, "a resized queue has no room for its items");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_keep_their_order_through_a_resize_that_is_interrupted() {
        let mut queue = ResizableRing::new(600).unwrap();
        assert!((0..600).all(|item| queue.push(item)) && !queue.push(600));
        queue.begin_resize(ring(700).unwrap());
        assert!((600..700).all(|item| queue.push(item)) && !queue.push(700));
        assert!(queue.continue_resize().is_none());
        assert_eq!((queue.pop(), queue.len()), (Some(0), 699));
        while queue.continue_resize().is_none() {}
        assert!(queue.push(700) && core::iter::from_fn(|| queue.pop()).eq(1..=700));
    }
}
