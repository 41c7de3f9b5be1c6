//! Shared ownership.

#![allow(unsafe_code)]

use core::alloc::Layout;
use core::any::{Any, TypeId};
use core::fmt;
use core::marker::PhantomData;
use core::mem::{ManuallyDrop, offset_of};
use core::ops::Deref;
use core::ptr::NonNull;

use super::holders::{Hold, Holders};
use super::{AllocError, Tag, Unsize, block};
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sync::atomic::{AtomicU32, fence};

/// A count that gets this far sticks, and its value leaks. That is safe, and wrapping is not.
const SATURATED: u32 = 1 << 31;
const STUCK: u32 = 3 << 30;

#[repr(C)]
struct Counts {
    strong: AtomicU32,
    /// The weak references, and one for all strong ones together.
    weak: AtomicU32,
    holders: Holders,
}

#[repr(C)]
struct ArcInner<T: ?Sized> {
    counts: Counts,
    value: T,
}

#[inline]
fn increment(count: &AtomicU32) {
    if count.fetch_add(1, Relaxed) >= SATURATED {
        count.store(STUCK, Relaxed);
    }
}

/// Returns whether that was the last reference, and then orders all earlier uses before the caller.
#[inline]
fn decrement(count: &AtomicU32) -> bool {
    let before = count.fetch_sub(1, Release);
    if before >= SATURATED {
        count.store(STUCK, Relaxed);
    } else if before == 1 {
        fence(Acquire);
    }
    before == 1
}

/// A counted reference to a value in non-paged pool. The last one drops the value, at whatever
/// IRQL it is dropped.
///
/// The value never moves, and is never borrowed mutably, until it is dropped. Lists,
/// DPCs, timers and work items rely on that: each keeps a pointer into the value beside a
/// reference to it. So there must be no `get_mut`.
///
/// Checked builds remember the source line that made each reference.
pub struct Arc<T: ?Sized> {
    inner: NonNull<ArcInner<T>>,
    hold: Hold,
    _owns: PhantomData<T>,
}

/// A reference that keeps the memory of an [`Arc`] but not its value.
pub struct Weak<T: ?Sized> {
    inner: NonNull<ArcInner<T>>,
}

// SAFETY: Any thread with a reference may share the value or be the one that drops it.
unsafe impl<T: ?Sized + Send + Sync> Send for Arc<T> {}
// SAFETY: As for `Send`, since a shared reference can be cloned.
unsafe impl<T: ?Sized + Send + Sync> Sync for Arc<T> {}
// SAFETY: As for `Arc`, which it can become.
unsafe impl<T: ?Sized + Send + Sync> Send for Weak<T> {}
// SAFETY: As for `Arc`, which it can become.
unsafe impl<T: ?Sized + Send + Sync> Sync for Weak<T> {}

impl<T> Arc<T> {
    /// Moves `value` to the pool.
    #[inline]
    #[track_caller]
    pub fn try_new(tag: Tag, value: T) -> Result<Self, AllocError> {
        Self::try_new_cyclic(tag, |_| value)
    }

    /// Makes a value that knows itself. The [`Weak`] cannot be upgraded until this returns.
    #[inline]
    #[track_caller]
    pub fn try_new_cyclic(tag: Tag, make: impl FnOnce(&Weak<T>) -> T) -> Result<Self, AllocError> {
        let inner = block::allocate(tag, Layout::new::<ArcInner<T>>())?.cast::<ArcInner<T>>();
        let counts =
            Counts { strong: AtomicU32::new(0), weak: AtomicU32::new(1), holders: Holders::new() };
        // SAFETY: The block is new and begins with the counts. Nobody reads the value while the
        // strong count is zero, and the holders last as long as the block.
        unsafe {
            inner.cast().write(counts);
            let weak = Weak { inner };
            #[cfg(debug_assertions)]
            super::checked::attach_holders(inner.cast(), &weak.counts().holders);
            (&raw mut (*inner.as_ptr()).value).write(make(&weak));
            ManuallyDrop::new(weak).counts().strong.store(1, Release);
            Ok(Self::adopt(inner))
        }
    }

    /// Gives up the reference in a form that has no type.
    #[inline]
    pub(crate) fn into_raw(this: Self) -> RawArc {
        let this = ManuallyDrop::new(this);
        // SAFETY: The value lies inside the block.
        let value = unsafe { this.inner.byte_add(offset_of!(ArcInner<T>, value)) };
        RawArc { value: value.cast(), hold: this.hold }
    }

    /// # Safety
    ///
    /// `raw` came from [`into_raw`](Self::into_raw) of this type. Only one result is dropped.
    #[inline]
    pub(crate) unsafe fn from_raw(raw: RawArc) -> Self {
        // SAFETY: This undoes `into_raw`.
        let inner = unsafe { raw.value.byte_sub(offset_of!(ArcInner<T>, value)) };
        Self { inner: inner.cast(), hold: raw.hold, _owns: PhantomData }
    }
}

impl<T: ?Sized> Arc<T> {
    /// # Safety
    ///
    /// The caller has added one to the strong count of a live value, and hands that over.
    #[inline]
    #[track_caller]
    unsafe fn adopt(inner: NonNull<ArcInner<T>>) -> Self {
        // SAFETY: The block is live.
        let hold = unsafe { inner.cast::<Counts>().as_ref() }.holders.add();
        Self { inner, hold, _owns: PhantomData }
    }

    fn counts(&self) -> &Counts {
        // SAFETY: This reference keeps the block, which begins with the counts.
        unsafe { self.inner.cast().as_ref() }
    }

    #[inline]
    fn release(&self) -> bool {
        self.counts().holders.remove(self.hold);
        decrement(&self.counts().strong)
    }

    #[inline(never)]
    fn drop_value(&mut self) {
        let _memory = Weak { inner: self.inner };
        // SAFETY: Called once, after the last strong reference has gone.
        unsafe { (&raw mut (*self.inner.as_ptr()).value).drop_in_place() }
    }

    /// Whether both refer to the same allocation, whatever their types.
    pub fn ptr_eq<U: ?Sized>(this: &Self, other: &Arc<U>) -> bool {
        this.inner.addr() == other.inner.addr()
    }

    /// The value's address.
    pub fn as_ptr(this: &Self) -> *const T {
        &raw const **this
    }

    /// The number of strong references just now.
    pub fn strong_count(this: &Self) -> usize {
        this.counts().strong.load(Acquire) as usize
    }

    /// Makes a weak reference.
    pub fn downgrade(this: &Self) -> Weak<T> {
        increment(&this.counts().weak);
        Weak { inner: this.inner }
    }
}

impl<T: ?Sized + Any> Arc<T> {
    /// Recovers the concrete type behind a `dyn Trait` where `Trait: Any`, or hands it back.
    pub fn downcast<U: Any>(self) -> Result<Arc<U>, Self> {
        if T::type_id(&self) != TypeId::of::<U>() {
            return Err(self);
        }
        let this = ManuallyDrop::new(self);
        Ok(Arc { inner: this.inner.cast(), hold: this.hold, _owns: PhantomData })
    }
}

impl<T: ?Sized> Clone for Arc<T> {
    #[inline]
    #[track_caller]
    fn clone(&self) -> Self {
        increment(&self.counts().strong);
        // SAFETY: Just counted.
        unsafe { Self::adopt(self.inner) }
    }
}

impl<T: ?Sized> Deref for Arc<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: This reference keeps the value.
        unsafe { &(*self.inner.as_ptr()).value }
    }
}

impl<T: ?Sized> Drop for Arc<T> {
    #[inline]
    fn drop(&mut self) {
        if self.release() {
            self.drop_value();
        }
    }
}

impl<T: ?Sized + fmt::Debug> fmt::Debug for Arc<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, formatter)
    }
}

impl<T: ?Sized> Weak<T> {
    fn counts(&self) -> &Counts {
        // SAFETY: This reference keeps the block, which begins with the counts.
        unsafe { self.inner.cast().as_ref() }
    }

    /// Makes a strong reference, unless the last one has gone.
    #[track_caller]
    pub fn upgrade(&self) -> Option<Arc<T>> {
        let add = |count: u32| (count != 0).then(|| count.min(STUCK) + 1);
        self.counts().strong.fetch_update(Acquire, Relaxed, add).ok()?;
        // SAFETY: Just counted, while the value was live.
        Some(unsafe { Arc::adopt(self.inner) })
    }
}

impl<T: ?Sized> Clone for Weak<T> {
    fn clone(&self) -> Self {
        increment(&self.counts().weak);
        Self { inner: self.inner }
    }
}

impl<T: ?Sized> Drop for Weak<T> {
    fn drop(&mut self) {
        if decrement(&self.counts().weak) {
            // SAFETY: No reference of either kind is left.
            unsafe { block::free(self.inner.cast()) }
        }
    }
}

/// # Safety
///
/// As for [`Unsize::unsize`].
unsafe fn coerce_inner<T: ?Sized, U: ?Sized>(
    inner: NonNull<ArcInner<T>>,
    coerce: impl FnOnce(*mut T) -> *mut U,
) -> NonNull<ArcInner<U>> {
    // SAFETY: The address is kept, and a structure has the same metadata as its last field.
    unsafe { NonNull::new_unchecked(coerce(inner.as_ptr() as *mut T) as *mut ArcInner<U>) }
}

impl<T: ?Sized> Unsize for Arc<T> {
    type Pointee = T;
    type To<U: ?Sized> = Arc<U>;

    unsafe fn unsize<U: ?Sized>(self, coerce: impl FnOnce(*mut T) -> *mut U) -> Arc<U> {
        let this = ManuallyDrop::new(self);
        // SAFETY: As the caller promises.
        let inner = unsafe { coerce_inner(this.inner, coerce) };
        Arc { inner, hold: this.hold, _owns: PhantomData }
    }
}

impl<T: ?Sized> Unsize for Weak<T> {
    type Pointee = T;
    type To<U: ?Sized> = Weak<U>;

    unsafe fn unsize<U: ?Sized>(self, coerce: impl FnOnce(*mut T) -> *mut U) -> Weak<U> {
        // SAFETY: As the caller promises.
        Weak { inner: unsafe { coerce_inner(ManuallyDrop::new(self).inner, coerce) } }
    }
}

/// A strong reference without its type, as containers and queues keep it.
#[derive(Clone, Copy)]
pub(crate) struct RawArc {
    pub(crate) value: NonNull<()>,
    pub(crate) hold: Hold,
}

/// A borrowed value that is known to be in an [`Arc`], as lists and maps lend theirs.
pub struct ArcRef<'a, T> {
    value: NonNull<T>,
    _borrows: PhantomData<&'a Arc<T>>,
}

// SAFETY: It stands for a `&Arc<T>`.
unsafe impl<T: Send + Sync> Send for ArcRef<'_, T> {}
// SAFETY: It stands for a `&Arc<T>`.
unsafe impl<T: Send + Sync> Sync for ArcRef<'_, T> {}

impl<T> ArcRef<'_, T> {
    /// # Safety
    ///
    /// `value` is from the [`RawArc`] of an `Arc<T>` that outlasts the result.
    #[inline]
    pub(crate) unsafe fn new(value: NonNull<T>) -> Self {
        Self { value, _borrows: PhantomData }
    }

    /// Makes a reference of one's own.
    #[track_caller]
    pub fn to_arc(self) -> Arc<T> {
        let raw = RawArc { value: self.value.cast(), hold: Hold::NONE };
        // SAFETY: The lender's reference is only cloned, never dropped.
        Arc::clone(&ManuallyDrop::new(unsafe { Arc::from_raw(raw) }))
    }
}

impl<T> Clone for ArcRef<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for ArcRef<'_, T> {}

impl<T> Deref for ArcRef<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: The lender's reference outlasts this one.
        unsafe { self.value.as_ref() }
    }
}
