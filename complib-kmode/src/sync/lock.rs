//! Locks that own their data.

#![allow(unsafe_code)]

use core::cell::UnsafeCell;
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};

use crate::{Passive, os};

/// A lock for data that dispatch-level code uses. It is not recursive.
#[repr(C)]
pub struct SpinLock<T> {
    lock: os::SpinLock,
    data: UnsafeCell<T>,
}

// SAFETY: The lock gives the data to one thread at a time.
unsafe impl<T: Send> Sync for SpinLock<T> {}

impl<T> SpinLock<T> {
    /// An unheld lock.
    pub const fn new(data: T) -> Self {
        Self { lock: os::SpinLock::new(), data: UnsafeCell::new(data) }
    }

    /// Runs `section` at dispatch level with the lock held. Keep it short and bounded.
    ///
    /// The `Send` bounds keep a [`Passive`] out of the section, so it cannot block or print.
    #[inline]
    pub fn with<R>(&self, section: impl FnOnce(&mut T) -> R + Send) -> R
    where
        T: Send,
    {
        self.with_unchecked(section)
    }

    /// For this crate's sections, which capture raw pointers but never a [`Passive`].
    #[inline]
    pub(crate) fn with_unchecked<R>(&self, section: impl FnOnce(&mut T) -> R) -> R {
        let _held = self.lock.lock();
        // SAFETY: The lock is held until the borrow ends.
        section(unsafe { &mut *self.data.get() })
    }

    /// The data, without locking.
    pub fn get_mut(&mut self) -> &mut T {
        self.data.get_mut()
    }
}

impl<T: Default> Default for SpinLock<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

/// A lock whose holder stays at passive level, and so may block. It is not recursive.
pub struct Mutex<T> {
    lock: os::PassiveLock,
    data: UnsafeCell<T>,
}

// SAFETY: The lock gives the data to one thread at a time.
unsafe impl<T: Send> Sync for Mutex<T> {}

impl<T> Mutex<T> {
    /// An unheld lock.
    pub const fn new(data: T) -> Self {
        Self { lock: os::PassiveLock::new(), data: UnsafeCell::new(data) }
    }

    /// Waits for the lock.
    pub fn lock(&self, passive: Passive) -> MutexGuard<'_, T> {
        MutexGuard { data: self.data.get(), _held: self.lock.lock(passive), _lifetime: PhantomData }
    }

    /// The data, without locking.
    pub fn get_mut(&mut self) -> &mut T {
        self.data.get_mut()
    }
}

impl<T: Default> Default for Mutex<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

/// Holds a [`Mutex`]. It stays on its thread and out of spin-lock sections.
#[must_use = "dropping the guard releases the lock"]
pub struct MutexGuard<'a, T> {
    // Not a reference, which would have to stay exclusive after the guard has released the lock.
    data: *mut T,
    _held: os::PassiveGuard<'a>,
    _lifetime: PhantomData<&'a mut T>,
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: The lock is held.
        unsafe { &*self.data }
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: The lock is held, and the guard is borrowed exclusively.
        unsafe { &mut *self.data }
    }
}
