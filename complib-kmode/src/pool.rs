//! The quick pool: objects that are made once, in slabs, and then reused.

#![allow(unsafe_code)]

use core::alloc::Layout;
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use core::ptr::{self, NonNull};

use crate::mem::{AllocError, Tag, block};

#[repr(C)]
struct PoolItem<T> {
    /// In the pool, the next free item. Outside it, the pool's identity.
    link: *mut (),
    value: T,
}

/// A block's header, which `count` items follow.
#[repr(C)]
struct Slab<T> {
    next: *mut Slab<T>,
    count: usize,
    items: [PoolItem<T>; 0],
}

/// The sizes of a [`QPool`], in objects.
#[derive(Clone, Copy, Debug)]
pub struct PoolSize {
    /// How many to make at the start. No more than `max` are made.
    pub min: usize,
    /// The most that may ever exist.
    pub max: usize,
    /// How many to add when none is free; 0 for a pool of fixed size.
    pub grow: usize,
}

/// A pool that gives out the most recently returned object first. An object keeps its contents
/// between uses, and memory goes back only when the pool is dropped.
///
/// If an object has not been returned by then, all the pool's memory stays allocated, so that the
/// object remains valid, and the tracker reports the leak.
pub struct QPool<T> {
    free: *mut PoolItem<T>,
    free_count: usize,
    total: usize,
    /// The oldest slab, whose address is the pool's identity. Later ones follow it.
    slabs: *mut Slab<T>,
    size: PoolSize,
    tag: Tag,
    make: fn() -> T,
    _owns: PhantomData<T>,
}

// SAFETY: The pool owns its free objects, and never touches the others.
unsafe impl<T: Send> Send for QPool<T> {}

/// An object taken from a [`QPool`].
#[must_use = "an object that is not put back leaks its pool"]
pub struct Pooled<T>(NonNull<PoolItem<T>>, PhantomData<*mut T>);

// SAFETY: It is the object's only owner.
unsafe impl<T: Send> Send for Pooled<T> {}
// SAFETY: Sharing it only shares the object.
unsafe impl<T: Sync> Sync for Pooled<T> {}

impl<T> QPool<T> {
    /// A pool whose objects `make` builds, once each.
    #[track_caller]
    pub fn try_new(tag: Tag, size: PoolSize, make: fn() -> T) -> Result<Self, AllocError> {
        let (free, slabs) = (ptr::null_mut(), ptr::null_mut());
        let mut pool =
            Self { free, free_count: 0, total: 0, slabs, size, tag, make, _owns: PhantomData };
        if size.min.min(size.max) > 0 {
            pool.grow(size.min)?;
        }
        Ok(pool)
    }

    /// The number of free objects.
    pub fn count(&self) -> usize {
        self.free_count
    }

    /// Adds `count` objects, or as many as the maximum allows. Fails if that is none.
    #[cold]
    #[track_caller]
    pub fn grow(&mut self, count: usize) -> Result<(), AllocError> {
        let count = count.min(self.size.max - self.total);
        let items = Layout::array::<PoolItem<T>>(count).ok().filter(|_| count > 0);
        let layout = items.and_then(|items| Layout::new::<Slab<T>>().extend(items).ok());
        let slab =
            block::allocate(self.tag, layout.ok_or(AllocError)?.0)?.cast::<Slab<T>>().as_ptr();
        // SAFETY: The block has room for the header and the items, and existing slabs are ours.
        unsafe {
            let link = if self.slabs.is_null() { &mut self.slabs } else { &mut (*self.slabs).next };
            slab.write(Slab { next: *link, count: 0, items: [] });
            *link = slab;
            for index in 0..count {
                let item = (&raw mut (*slab).items).cast::<PoolItem<T>>().add(index);
                item.write(PoolItem { link: self.free.cast(), value: (self.make)() });
                (*slab).count += 1;
                (self.free, self.free_count, self.total) =
                    (item, self.free_count + 1, self.total + 1);
            }
        }
        Ok(())
    }

    /// Takes an object, growing the pool if none is free and its size allows.
    #[inline]
    #[track_caller]
    pub fn get(&mut self) -> Result<Pooled<T>, AllocError> {
        if self.free.is_null() {
            self.grow(self.size.grow)?;
        }
        let item = self.free;
        self.free_count -= 1;
        // SAFETY: The free chain is not empty, and its items are ours.
        unsafe {
            self.free = (&raw mut (*item).link).replace(self.slabs.cast()).cast();
            Ok(Pooled(NonNull::new_unchecked(item), PhantomData))
        }
    }

    /// Returns an object, or hands it back if it belongs to another pool.
    #[inline]
    pub fn put(&mut self, object: Pooled<T>) -> Result<(), Pooled<T>> {
        // SAFETY: An object's slab is not freed while the object is out.
        let link = unsafe { &mut (*object.0.as_ptr()).link };
        if *link != self.slabs.cast() {
            return Err(object);
        }
        *link = self.free.cast();
        (self.free, self.free_count) = (object.0.as_ptr(), self.free_count + 1);
        Ok(())
    }
}

impl<T> Drop for QPool<T> {
    fn drop(&mut self) {
        while let Some(slab) = NonNull::new(self.slabs).filter(|_| self.free_count == self.total) {
            // SAFETY: Every object is back, so the slab and its items are ours alone.
            unsafe {
                let items = (&raw mut (*slab.as_ptr()).items).cast::<PoolItem<T>>();
                self.slabs = slab.as_ref().next;
                ptr::slice_from_raw_parts_mut(items, slab.as_ref().count).drop_in_place();
                block::free(slab.cast());
            }
        }
    }
}

impl<T> Deref for Pooled<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: An object's slab is not freed while the object is out.
        unsafe { &(*self.0.as_ptr()).value }
    }
}

impl<T> DerefMut for Pooled<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: As in `deref`, and this is the only handle.
        unsafe { &mut (*self.0.as_ptr()).value }
    }
}
