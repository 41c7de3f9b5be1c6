//! What the library's lock-free files need from the rest of it, made of loom's parts.

use std::cell::{Cell, RefCell};
use std::ops::Range;

// Loom runs all of a model's threads on one real thread.
std::thread_local! {
    static WITHOUT_ORDERING: Cell<bool> = const { Cell::new(false) };
    /// Each block of this execution, and whether it has been freed.
    static BLOCKS: RefCell<Vec<(Range<usize>, bool)>> = const { RefCell::new(Vec::new()) };
}

/// Runs `body` in every interleaving that has up to two preemptions, or `LOOM_MAX_PREEMPTIONS`.
/// Each must free all that it allocates.
pub fn check(body: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.check(move || {
        assert!(BLOCKS.take().iter().all(|(_, freed)| *freed), "a block leaked");
        parking::reset();
        body();
    });
}

/// As [`check`], with a planted fault: every atomic is relaxed and every fence is left out.
pub fn check_without_ordering(body: fn()) {
    WITHOUT_ORDERING.set(true);
    check(body);
}

#[derive(Clone, Copy)]
pub struct Passive;

pub mod time {
    pub use complib_kmode::time::Instant;
}

pub mod atomic {
    use std::cell::OnceCell;
    pub use std::sync::atomic::Ordering;

    use super::{BLOCKS, WITHOUT_ORDERING};

    fn weaken(order: Ordering) -> Ordering {
        if WITHOUT_ORDERING.get() { Ordering::Relaxed } else { order }
    }

    pub fn fence(order: Ordering) {
        if !WITHOUT_ORDERING.get() {
            loom::sync::atomic::fence(order);
        }
    }

    macro_rules! atomic {
        ($name:ident, $int:ty, $($update:ident)*) => {
            /// Loom's atomics cannot be made in a `const`, so this makes one on first use. A model
            /// must therefore use each before it starts a second thread.
            #[derive(Default)]
            pub struct $name($int, OnceCell<loom::sync::atomic::$name>);

            impl $name {
                pub const fn new(value: $int) -> Self {
                    Self(value, OnceCell::new())
                }

                fn get(&self) -> &loom::sync::atomic::$name {
                    let address = std::ptr::from_ref(self).addr();
                    let freed = BLOCKS.with_borrow(|blocks| {
                        blocks.iter().any(|(block, freed)| *freed && block.contains(&address))
                    });
                    assert!(!freed, "an atomic was used after it was freed");
                    self.1.get_or_init(|| self.0.into())
                }

                pub fn load(&self, order: Ordering) -> $int {
                    self.get().load(weaken(order))
                }

                pub fn store(&self, value: $int, order: Ordering) {
                    self.get().store(value, weaken(order));
                }

                $(pub fn $update(&self, value: $int, order: Ordering) -> $int {
                    // Destructors run after a failed model has ended. No count reaches zero then.
                    if std::thread::panicking() {
                        return 2;
                    }
                    self.get().$update(value, weaken(order))
                })*

                pub fn compare_exchange(
                    &self,
                    old: $int,
                    new: $int,
                    success: Ordering,
                    failure: Ordering,
                ) -> Result<$int, $int> {
                    self.get().compare_exchange(old, new, weaken(success), weaken(failure))
                }

                pub fn fetch_update(
                    &self,
                    success: Ordering,
                    failure: Ordering,
                    update: impl FnMut($int) -> Option<$int>,
                ) -> Result<$int, $int> {
                    self.get().fetch_update(weaken(success), weaken(failure), update)
                }
            }
        };
    }

    atomic!(AtomicU32, u32, swap fetch_add fetch_sub fetch_and fetch_or);
    atomic!(AtomicU64, u64, fetch_add);
}

/// One bucket and no timeouts, so that a lost wake-up is a deadlock, which loom reports.
pub mod parking {
    use std::cell::RefCell;
    use std::rc::Rc;
    use std::time::Duration;

    use loom::sync::{Condvar, Mutex};

    type Bucket = (Mutex<()>, Condvar);

    std::thread_local! {
        static BUCKET: RefCell<Option<Rc<Bucket>>> = const { RefCell::new(None) };
    }

    pub(super) fn reset() {
        BUCKET.set(Some(Rc::default()));
    }

    pub fn park(
        _: super::Passive,
        _: usize,
        _: Option<Duration>,
        must_wait: impl FnOnce() -> bool,
    ) {
        let bucket = BUCKET.with_borrow(Clone::clone).unwrap();
        let lock = bucket.0.lock().unwrap();
        if must_wait() {
            drop(bucket.1.wait(lock));
        }
    }

    pub fn unpark(_: usize, _: usize) {
        let bucket = BUCKET.with_borrow(Clone::clone).unwrap();
        let _lock = bucket.0.lock().unwrap();
        bucket.1.notify_all();
    }
}

/// A pool that never reuses memory.
pub mod block {
    use std::alloc::Layout;
    use std::ptr::NonNull;

    use complib_kmode::mem::{AllocError, Tag};

    use super::BLOCKS;

    pub fn allocate(_: Tag, layout: Layout) -> Result<NonNull<u8>, AllocError> {
        // SAFETY: The counts make every layout non-empty.
        let block = NonNull::new(unsafe { std::alloc::alloc(layout) }).ok_or(AllocError)?;
        let start = block.addr().get();
        BLOCKS.with_borrow_mut(|blocks| blocks.push((start..start + layout.size(), false)));
        Ok(block)
    }

    /// # Safety
    ///
    /// None is needed; this matches the real pool's signature.
    pub unsafe fn free(block: NonNull<u8>) {
        BLOCKS.with_borrow_mut(|blocks| {
            let found = blocks.iter_mut().find(|(range, _)| range.start == block.addr().get());
            assert!(!std::mem::replace(&mut found.unwrap().1, true), "a block was freed twice");
        });
    }
}

#[path = "../../src/mem/holders"]
pub mod holders {
    pub(crate) use unrecorded::{Hold, Holders};

    mod unrecorded;

    /// # Safety
    ///
    /// None is needed; this matches the real tracker's signature.
    pub(crate) unsafe fn attach_holders(_: std::ptr::NonNull<u8>, _: &Holders) {}
}
