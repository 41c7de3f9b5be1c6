//! The locks that each thread holds, kept where the report of a hang can read them.

use std::fmt::Write;
use std::ops::Range;
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Kernel, key};
use crate::flow::{Flow, bug_check};
use crate::host::ThreadId;

const MAX_HELD: usize = 48;

/// The lists of all threads, whichever machines they are in.
static THREADS: Mutex<Vec<Weak<HeldLocks>>> = Mutex::new(Vec::new());

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Mode {
    Spin,
    Exclusive,
    Shared,
}

#[derive(Default)]
struct Entry {
    lock: AtomicU64,
    mode: AtomicU8,
    /// The ends of the driver's stack as it was when the lock was acquired.
    frames: [AtomicU64; 2],
}

impl Entry {
    fn set(&self, lock: u64, mode: u8, frames: Range<u64>) {
        self.lock.store(lock, Relaxed);
        self.mode.store(mode, Relaxed);
        self.frames[0].store(frames.start, Relaxed);
        self.frames[1].store(frames.end, Relaxed);
    }

    fn frames(&self) -> Range<u64> {
        self.frames[0].load(Relaxed)..self.frames[1].load(Relaxed)
    }
}

/// Only its own thread writes a list, so keeping it costs plain stores.
pub(super) struct HeldLocks {
    thread: ThreadId,
    machine: AtomicU64,
    count: AtomicUsize,
    entries: [Entry; MAX_HELD],
    /// The newest entry's lock while the thread is still waiting for it, and otherwise zero.
    awaited: AtomicU64,
}

impl HeldLocks {
    pub fn new(thread: ThreadId) -> Arc<Self> {
        let list = Arc::new(Self {
            thread,
            machine: AtomicU64::new(0),
            count: AtomicUsize::new(0),
            entries: std::array::from_fn(|_| Entry::default()),
            awaited: AtomicU64::new(0),
        });
        let mut threads = THREADS.lock();
        threads.retain(|known| known.strong_count() > 0);
        threads.push(Arc::downgrade(&list));
        list
    }

    fn entries(&self) -> &[Entry] {
        &self.entries[..self.count()]
    }

    pub fn count(&self) -> usize {
        self.count.load(Relaxed)
    }

    pub fn locks(&self) -> impl Iterator<Item = u64> {
        self.entries().iter().map(|entry| entry.lock.load(Relaxed))
    }

    #[inline]
    pub fn has_spin_lock(&self) -> bool {
        self.entries().iter().any(|entry| entry.mode.load(Relaxed) == Mode::Spin as u8)
    }

    #[inline]
    pub fn add(&self, kernel: &Kernel, lock: u64, mode: Mode, frames: Range<u64>) -> Flow {
        if self.locks().any(|held| held == lock) {
            bug_check!(Lock, "the thread already holds the lock at {lock:#x}")
        }
        let Some(entry) = self.entries.get(self.count()) else {
            bug_check!(Lock, "the thread holds more than {MAX_HELD} locks")
        };
        entry.set(lock, mode as u8, frames);
        self.machine.store(key(kernel), Relaxed);
        self.count.store(self.count() + 1, Relaxed);
        Ok(())
    }

    #[inline]
    pub fn remove(&self, lock: u64, mode: Mode) -> Flow {
        let entries = self.entries();
        let is_it = |entry: &Entry| {
            entry.lock.load(Relaxed) == lock && entry.mode.load(Relaxed) == mode as u8
        };
        let Some(index) = entries.iter().rposition(is_it) else {
            bug_check!(Lock, "the thread does not hold the lock at {lock:#x} as {mode:?}")
        };
        for [entry, next] in entries[index..].array_windows() {
            entry.set(next.lock.load(Relaxed), next.mode.load(Relaxed), next.frames());
        }
        self.count.store(entries.len() - 1, Relaxed);
        Ok(())
    }

    /// Shows `lock` as wanted, not held, for the length of `wait`.
    #[inline]
    pub fn awaiting<R>(&self, lock: u64, wait: impl FnOnce() -> R) -> R {
        self.awaited.store(lock, Relaxed);
        let result = wait();
        self.awaited.store(0, Relaxed);
        result
    }

    pub fn clear(&self) {
        self.count.store(0, Relaxed);
    }
}

impl Kernel {
    /// Who holds or awaits each lock of this machine, and from where.
    pub(super) fn lock_holders(&self) -> String {
        let threads = Vec::from_iter(THREADS.lock().iter().filter_map(Weak::upgrade));
        let mut text = String::new();
        for list in threads.iter().filter(|list| list.machine.load(Relaxed) == key(self)) {
            for entry in list.entries() {
                let (thread, lock) = (list.thread.0, entry.lock.load(Relaxed));
                let verb = if list.awaited.load(Relaxed) == lock { "awaits" } else { "holds" };
                let callers = self.backtrace(entry.frames());
                _ = write!(text, "\n  thread {thread} {verb} the lock at {lock:#x}{callers}");
            }
        }
        text
    }
}
