//! Room for an array, with no knowledge of which elements exist.

#![allow(unsafe_code)]

use core::alloc::Layout;
use core::marker::PhantomData;
use core::ptr::NonNull;

use super::{AllocError, Tag, block};

pub(super) struct Buffer<T> {
    pointer: NonNull<T>,
    capacity: usize,
    _owns: PhantomData<T>,
}

// SAFETY: A buffer is the only owner of its elements.
unsafe impl<T: Send> Send for Buffer<T> {}
// SAFETY: A shared buffer only shares its elements.
unsafe impl<T: Sync> Sync for Buffer<T> {}

impl<T> Buffer<T> {
    pub(super) const fn empty() -> Self {
        Self { pointer: NonNull::dangling(), capacity: 0, _owns: PhantomData }
    }

    #[track_caller]
    pub(super) fn try_new(tag: Tag, capacity: usize) -> Result<Self, AllocError> {
        if capacity == 0 {
            return Ok(Self::empty());
        }
        let layout = Layout::array::<T>(capacity).map_err(|_| AllocError)?;
        Ok(Self { pointer: block::allocate(tag, layout)?.cast(), capacity, _owns: PhantomData })
    }

    pub(super) const fn capacity(&self) -> usize {
        self.capacity
    }

    /// The address of an element, which is valid if `index` is below the capacity.
    #[inline]
    pub(super) fn slot(&self, index: usize) -> *mut T {
        self.pointer.as_ptr().wrapping_add(index)
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        if self.capacity != 0 {
            // SAFETY: A buffer with capacity owns a block.
            unsafe { block::free(self.pointer.cast()) }
        }
    }
}
