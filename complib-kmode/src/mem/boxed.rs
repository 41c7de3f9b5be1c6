//! An owned value in the pool.

#![allow(unsafe_code)]

use core::alloc::Layout;
use core::fmt;
use core::marker::PhantomData;
use core::mem::{ManuallyDrop, MaybeUninit};
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

use super::{AllocError, Tag, Unsize, block};

/// An owned value in non-paged pool.
pub struct Box<T: ?Sized> {
    pointer: NonNull<T>,
    _owns: PhantomData<T>,
}

// SAFETY: A box is its value's only owner.
unsafe impl<T: ?Sized + Send> Send for Box<T> {}
// SAFETY: A shared box only shares its value.
unsafe impl<T: ?Sized + Sync> Sync for Box<T> {}

impl<T> Box<T> {
    /// Moves `value` to the pool. It passes over the stack, so keep large arrays in a
    /// [`Vec`](super::Vec).
    #[inline]
    #[track_caller]
    pub fn try_new(tag: Tag, value: T) -> Result<Self, AllocError> {
        let pointer = block::allocate(tag, Layout::new::<T>())?.cast::<T>();
        // SAFETY: The block is new and fits a `T`.
        unsafe { pointer.write(value) };
        Ok(Self { pointer, _owns: PhantomData })
    }

    /// Moves the value out and frees its memory.
    pub fn into_inner(this: Self) -> T {
        let pointer = ManuallyDrop::new(this).pointer;
        // SAFETY: The box is forgotten, so the value is moved and the block freed only here.
        unsafe {
            let value = pointer.read();
            block::free(pointer.cast());
            value
        }
    }
}

impl<T> Box<MaybeUninit<T>> {
    /// Room for a value that cannot simply be dropped if there turns out to be none.
    #[track_caller]
    pub fn try_new_uninit(tag: Tag) -> Result<Self, AllocError> {
        Ok(Self { pointer: block::allocate(tag, Layout::new::<T>())?.cast(), _owns: PhantomData })
    }

    /// Fills the room.
    pub fn write(mut this: Self, value: T) -> Box<T> {
        this.write(value);
        // SAFETY: The block has the layout of a `T`, and now holds one.
        unsafe { Box::from_raw(Self::into_raw(this).cast()) }
    }
}

impl<T: ?Sized> Box<T> {
    /// Gives up ownership, which [`from_raw`](Self::from_raw) takes back.
    pub fn into_raw(this: Self) -> *mut T {
        ManuallyDrop::new(this).pointer.as_ptr()
    }

    /// Takes ownership back.
    ///
    /// # Safety
    ///
    /// `pointer` came from [`into_raw`](Self::into_raw), and is taken back once.
    pub unsafe fn from_raw(pointer: *mut T) -> Self {
        // SAFETY: `into_raw` never gives null.
        Self { pointer: unsafe { NonNull::new_unchecked(pointer) }, _owns: PhantomData }
    }
}

impl<T: ?Sized> Unsize for Box<T> {
    type Pointee = T;
    type To<U: ?Sized> = Box<U>;

    unsafe fn unsize<U: ?Sized>(self, coerce: impl FnOnce(*mut T) -> *mut U) -> Box<U> {
        // SAFETY: A coercion gives the same value at the same address.
        unsafe { Box::from_raw(coerce(Self::into_raw(self))) }
    }
}

impl<T: ?Sized> Deref for Box<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: The box owns a live value.
        unsafe { self.pointer.as_ref() }
    }
}

impl<T: ?Sized> DerefMut for Box<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: The box owns a live value, and is borrowed exclusively.
        unsafe { self.pointer.as_mut() }
    }
}

impl<T: ?Sized> Drop for Box<T> {
    fn drop(&mut self) {
        // SAFETY: The box owns the value and its block.
        unsafe {
            self.pointer.drop_in_place();
            block::free(self.pointer.cast());
        }
    }
}

impl<T: ?Sized + fmt::Debug> fmt::Debug for Box<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, formatter)
    }
}
