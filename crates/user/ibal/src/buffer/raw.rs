//! The pointer behind a [`Buffer`]: where it may come from, and the views of it.

use std::any::Any;
use std::ops::RangeBounds;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError};
use std::{ptr, slice};

use zerocopy::{FromBytes, IntoBytes};

use super::{Buffer, OwnedBuffer, Parts};
use crate::object::Dependency;

/// Memory, and what keeps it allocated.
///
/// Invariant: while `owner` lives, `memory` is initialised, and safe code reaches it only through [`Self::parts`].
#[derive(Clone)]
pub(super) struct Raw {
    memory: *mut [u8],
    owner: Dependency,
}

// SAFETY: the memory is accessed atomically, and the owner is `Send` and `Sync`.
unsafe impl Send for Raw {}
// SAFETY: as above.
unsafe impl Sync for Raw {}
// Any bytes are valid, and the owner is out of reach.
impl UnwindSafe for Raw {}
impl RefUnwindSafe for Raw {}

impl Raw {
    /// Holds `owner`, and with it the borrow that `lend` makes of it.
    pub(super) fn new<T: Send + 'static>(owner: T, lend: impl FnOnce(&mut T) -> &mut [u8]) -> Self {
        // The owner is in its last place before it is borrowed, since it may hold the bytes itself. The mutex is never
        // locked. It makes the owner `Sync`, and keeps references to the `Arc` from claiming that the bytes are constant.
        let mut owner = Arc::new(Mutex::new(owner));
        let place = Arc::get_mut(&mut owner).expect("the owner is not shared yet").get_mut();
        // INVARIANT: the borrow is exclusive, and the owner is not touched again until the last clone of the `Arc` goes.
        let memory = ptr::from_mut(lend(place.unwrap_or_else(PoisonError::into_inner)));
        Self { memory, owner }
    }

    /// The owner that [`Self::new`] was given, if nothing else can reach the memory.
    pub(super) fn into_owner<T: Send + 'static>(self) -> Result<T, Self> {
        let Self { memory, owner } = self;
        let owner = owner.downcast::<Mutex<T>>().map_err(|owner| Self { memory, owner })?;
        let owner = Arc::try_unwrap(owner).map_err(|owner| Self { memory, owner })?;
        Ok(owner.into_inner().unwrap_or_else(PoisonError::into_inner))
    }

    pub(super) fn memory(&self) -> *mut [u8] {
        self.memory
    }

    pub(super) fn owner(&self) -> &Dependency {
        &self.owner
    }

    /// The memory as atomics. The division is always the same, so no byte is accessed with two sizes.
    pub(super) fn parts(&self) -> Parts<'_> {
        let (start, length) = (self.memory.cast::<AtomicU8>(), self.memory.len());
        let head = (start.addr().wrapping_neg() % size_of::<AtomicU64>()).min(length);
        let words = (length - head) / size_of::<AtomicU64>();
        let tail = head + words * size_of::<AtomicU64>();
        // SAFETY: the three lie within the memory, which by the invariant is initialised, lives as long as `self` and is
        // accessed only atomically. The words are aligned if there are any.
        unsafe {
            Parts {
                head: slice::from_raw_parts(start, head),
                words: if words == 0 {
                    &[]
                } else {
                    slice::from_raw_parts(start.add(head).cast(), words)
                },
                tail: slice::from_raw_parts(start.add(tail), length - tail),
            }
        }
    }
}

impl<T: Send + 'static> OwnedBuffer<T> {
    /// Takes `owner`, such as a `Vec<u8>`, a `Box<[u64]>` or a writable mapping of a file, without copying its bytes.
    pub fn new<E: FromBytes + IntoBytes + 'static>(owner: T) -> Self
    where
        T: AsMut<[E]>,
    {
        Self::from_raw(Raw::new(owner, |owner| owner.as_mut().as_mut_bytes()))
    }
}

impl Buffer {
    /// Any memory of the process, such as part of an arena or a read-only mapping.
    ///
    /// `owner` is dropped once the buffer, its clones and its regions have gone and the adapter has let go of the
    /// memory. That can be later than their drops: a region lives on until each window that was bound to it is bound
    /// anew or dropped, and while an adapter refuses to destroy it. So let `owner` free the memory, or pass a clone of an `Arc` and watch its count.
    ///
    /// # Safety
    ///
    /// Until `owner` is dropped:
    ///
    /// - `memory` is not null, and stays allocated and initialised.
    /// - Other code uses it only as [`Self::slice`] and [`Self::slice_mut`] allow. That includes other buffers, unless
    ///   they are clones of this one.
    /// - If it must not be written, neither [`Self::write`] nor [`Self::slice_mut`] is called, and no region of it has a
    ///   right to write.
    pub unsafe fn from_raw_parts(memory: *mut [u8], owner: impl Any + Send + Sync) -> Self {
        // INVARIANT: the caller's promise.
        Self(Raw { memory, owner: Arc::new(owner) })
    }

    /// A range of the bytes themselves.
    ///
    /// # Safety
    ///
    /// Nothing writes the range while the slice lives: no other code, no receive, read or atomic operation that has been
    /// posted and whose completion has not been polled, and no peer. A peer that has a key which allows writing is held
    /// back only by the protocol between the two programs. [`Self::write`] and [`Self::read`] touch whole aligned words
    /// of 8 bytes, so their ranges count as that much wider.
    #[track_caller]
    pub unsafe fn slice(&self, range: impl RangeBounds<usize>) -> &[u8] {
        // SAFETY: the range is initialised and lives as long as `self`, and the caller rules out writes.
        unsafe { &*self.part(range) }
    }

    /// Like [`Self::slice`], for writing.
    ///
    /// # Safety
    ///
    /// As for [`Self::slice`], and nothing else reads the range either: no other slice, no copy, no send or write whose
    /// completion has not been polled, and no peer.
    #[track_caller]
    #[expect(
        clippy::mut_from_ref,
        reason = "the bytes are shared, and the caller makes the range exclusive"
    )]
    pub unsafe fn slice_mut(&self, range: impl RangeBounds<usize>) -> &mut [u8] {
        // SAFETY: as in `slice`, and the caller rules out every other access.
        unsafe { &mut *self.part(range) }
    }

    #[track_caller]
    fn part(&self, range: impl RangeBounds<usize>) -> *mut [u8] {
        let range = self.checked(range);
        ptr::slice_from_raw_parts_mut(
            self.0.memory.cast::<u8>().wrapping_add(range.start),
            range.len(),
        )
    }
}
