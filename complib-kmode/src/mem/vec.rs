//! A growable array.

#![allow(unsafe_code)]

use core::ops::{Deref, DerefMut};
use core::{fmt, mem, ptr, slice};

use super::buffer::Buffer;
use super::{AllocError, Tag};

/// A growable array in non-paged pool. A call that fails leaves it as it was.
///
/// Growing copies every element, so a long one should not grow under a spin lock; see
/// [`Fifo`](super::Fifo).
pub struct Vec<T> {
    buffer: Buffer<T>,
    /// The elements before this index exist.
    len: usize,
    tag: Tag,
}

impl<T> Vec<T> {
    /// An empty array, which has allocated nothing.
    pub const fn new(tag: Tag) -> Self {
        Self { buffer: Buffer::empty(), len: 0, tag }
    }

    /// An empty array with room for exactly `capacity` elements.
    #[track_caller]
    pub fn try_with_capacity(tag: Tag, capacity: usize) -> Result<Self, AllocError> {
        Ok(Self { buffer: Buffer::try_new(tag, capacity)?, len: 0, tag })
    }

    /// An array of all that `items` yields.
    #[track_caller]
    pub fn try_from_iter(tag: Tag, items: impl IntoIterator<Item = T>) -> Result<Self, AllocError> {
        let items = items.into_iter();
        let mut vec = Self::try_with_capacity(tag, items.size_hint().0)?;
        for item in items {
            vec.try_push(item)?;
        }
        Ok(vec)
    }

    /// How many elements fit without allocating.
    pub const fn capacity(&self) -> usize {
        self.buffer.capacity()
    }

    /// Makes room for `additional` more elements, at least doubling if it has to grow.
    #[inline]
    #[track_caller]
    pub fn try_reserve(&mut self, additional: usize) -> Result<(), AllocError> {
        if additional <= self.capacity() - self.len { Ok(()) } else { self.grow(additional) }
    }

    #[cold]
    #[track_caller]
    fn grow(&mut self, additional: usize) -> Result<(), AllocError> {
        let needed = self.len.checked_add(additional).ok_or(AllocError)?;
        let larger = Buffer::try_new(self.tag, needed.max(self.capacity().saturating_mul(2)))?;
        // SAFETY: The elements move to a larger buffer, and the old one drops none of them.
        unsafe { ptr::copy_nonoverlapping(self.buffer.slot(0), larger.slot(0), self.len) };
        self.buffer = larger;
        Ok(())
    }

    /// Appends `value` without allocating, or hands it back.
    #[inline]
    pub fn push_within_capacity(&mut self, value: T) -> Result<(), T> {
        if self.len == self.capacity() {
            return Err(value);
        }
        // SAFETY: The slot is within the capacity, and empty.
        unsafe { self.buffer.slot(self.len).write(value) };
        self.len += 1;
        Ok(())
    }

    /// Appends `value`, which is dropped on failure.
    #[inline]
    #[track_caller]
    pub fn try_push(&mut self, value: T) -> Result<(), AllocError> {
        self.try_reserve(1)?;
        self.push_within_capacity(value).map_err(|_| AllocError)
    }

    /// Inserts `value` before `index`, or at the end if that is beyond it.
    #[track_caller]
    pub fn try_insert(&mut self, index: usize, value: T) -> Result<(), AllocError> {
        self.try_push(value)?;
        if index < self.len {
            // SAFETY: The last element is lifted out, and put in the gap that the shift opens.
            unsafe {
                let (gap, last) = (self.buffer.slot(index), self.buffer.slot(self.len - 1).read());
                gap.copy_to(gap.add(1), self.len - 1 - index);
                gap.write(last);
            }
        }
        Ok(())
    }

    /// Sets the length to `len`, filling new places from `make`.
    #[track_caller]
    pub fn try_resize_with(
        &mut self,
        len: usize,
        mut make: impl FnMut() -> T,
    ) -> Result<(), AllocError> {
        self.truncate(len);
        self.try_reserve(len - self.len)?;
        // SAFETY: The room has been reserved.
        unsafe { self.extend_reserved((self.len..len).map(|_| make())) };
        Ok(())
    }

    /// # Safety
    ///
    /// There is room for all that `items` yields.
    #[inline]
    unsafe fn extend_reserved(&mut self, items: impl Iterator<Item = T>) {
        // A local length lets the compiler turn the loop into a block copy or fill.
        let (first, mut len) = (self.buffer.slot(0), self.len);
        for item in items {
            // SAFETY: As the caller promises.
            unsafe { first.add(len).write(item) };
            len += 1;
        }
        self.len = len;
    }

    /// Removes the last element.
    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        self.len = self.len.checked_sub(1)?;
        // SAFETY: The element existed, and is now beyond the length.
        Some(unsafe { self.buffer.slot(self.len).read() })
    }

    /// Removes the element at `index`, if there is one, and closes the gap.
    pub fn remove(&mut self, index: usize) -> Option<T> {
        if index >= self.len {
            return None;
        }
        self.len -= 1;
        // SAFETY: The element exists. It is moved out, and those after it move down.
        unsafe {
            let gap = self.buffer.slot(index);
            let value = gap.read();
            gap.copy_from(gap.add(1), self.len - index);
            Some(value)
        }
    }

    /// Removes the element at `index`, if there is one, and puts the last in its place.
    pub fn swap_remove(&mut self, index: usize) -> Option<T> {
        self.get(index)?;
        let last = self.pop()?;
        Some(match self.get_mut(index) {
            Some(place) => mem::replace(place, last),
            None => last,
        })
    }

    /// Keeps, in order, the elements that `keep` accepts.
    pub fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        let mut kept = 0;
        for index in 0..self.len {
            // SAFETY: Both indexes are below the length.
            unsafe {
                if keep(&*self.buffer.slot(index)) {
                    ptr::swap(self.buffer.slot(kept), self.buffer.slot(index));
                    kept += 1;
                }
            }
        }
        self.truncate(kept);
    }

    /// Drops the elements from index `len` on.
    pub fn truncate(&mut self, len: usize) {
        if let Some(surplus) = self.len.checked_sub(len) {
            self.len = len;
            // SAFETY: The elements existed, and are now beyond the length.
            unsafe { ptr::slice_from_raw_parts_mut(self.buffer.slot(len), surplus).drop_in_place() }
        }
    }

    /// Drops all elements and keeps the memory.
    pub fn clear(&mut self) {
        self.truncate(0);
    }

    /// Moves everything to the result, leaving this array empty.
    pub fn take(&mut self) -> Self {
        mem::replace(self, Self::new(self.tag))
    }
}

impl<T: Clone> Vec<T> {
    /// A copy of `items`.
    #[track_caller]
    pub fn try_from_slice(tag: Tag, items: &[T]) -> Result<Self, AllocError> {
        let mut vec = Self::new(tag);
        vec.try_extend_from_slice(items)?;
        Ok(vec)
    }

    /// An array of `len` copies of `value`.
    #[track_caller]
    pub fn try_filled(tag: Tag, len: usize, value: T) -> Result<Self, AllocError> {
        let mut vec = Self::new(tag);
        vec.try_resize(len, value)?;
        Ok(vec)
    }

    /// A copy with the same tag.
    #[track_caller]
    pub fn try_clone(&self) -> Result<Self, AllocError> {
        Self::try_from_slice(self.tag, self)
    }

    /// Appends copies of `items`.
    #[track_caller]
    pub fn try_extend_from_slice(&mut self, items: &[T]) -> Result<(), AllocError> {
        self.try_reserve(items.len())?;
        // SAFETY: The room has been reserved.
        unsafe { self.extend_reserved(items.iter().cloned()) };
        Ok(())
    }

    /// Sets the length to `len`, filling new places with copies of `value`.
    #[track_caller]
    pub fn try_resize(&mut self, len: usize, value: T) -> Result<(), AllocError> {
        self.try_resize_with(len, || value.clone())
    }
}

impl<T> Deref for Vec<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: The first `len` elements exist.
        unsafe { slice::from_raw_parts(self.buffer.slot(0), self.len) }
    }
}

impl<T> DerefMut for Vec<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: The first `len` elements exist, and the array is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.buffer.slot(0), self.len) }
    }
}

impl<T> Drop for Vec<T> {
    fn drop(&mut self) {
        self.clear();
    }
}

impl<T: fmt::Debug> fmt::Debug for Vec<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        <[T]>::fmt(self, formatter)
    }
}

impl<T: PartialEq> PartialEq for Vec<T> {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl<T: Eq> Eq for Vec<T> {}

impl<'a, T> IntoIterator for &'a Vec<T> {
    type Item = &'a T;
    type IntoIter = slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<'a, T> IntoIterator for &'a mut Vec<T> {
    type Item = &'a mut T;
    type IntoIter = slice::IterMut<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter_mut()
    }
}

impl<T> IntoIterator for Vec<T> {
    type Item = T;
    type IntoIter = IntoIter<T>;

    fn into_iter(mut self) -> IntoIter<T> {
        let left = 0..mem::take(&mut self.len);
        IntoIter { buffer: mem::replace(&mut self.buffer, Buffer::empty()), left }
    }
}

/// Moves the elements out of a [`Vec`].
pub struct IntoIter<T> {
    buffer: Buffer<T>,
    /// The elements that still exist.
    left: core::ops::Range<usize>,
}

impl<T> Iterator for IntoIter<T> {
    type Item = T;

    fn next(&mut self) -> Option<T> {
        // SAFETY: The range gives each existing element once.
        self.left.next().map(|index| unsafe { self.buffer.slot(index).read() })
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.left.size_hint()
    }
}

impl<T> DoubleEndedIterator for IntoIter<T> {
    fn next_back(&mut self) -> Option<T> {
        // SAFETY: The range gives each existing element once.
        self.left.next_back().map(|index| unsafe { self.buffer.slot(index).read() })
    }
}

impl<T> ExactSizeIterator for IntoIter<T> {}

impl<T> Drop for IntoIter<T> {
    fn drop(&mut self) {
        self.for_each(drop);
    }
}
