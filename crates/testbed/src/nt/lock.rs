//! Spin locks, push locks and critical regions. A lock's state is in the driver's own word.

use super::{APC, Backoff, DISPATCH, Irql, Patience, Thread};
use crate::Rule;
use crate::flow::{Flow, Ptr, bug_check};
use crate::routine::{Routine, routines};

pub(super) const EXPORTS: &[Routine] = routines! {
    KeAcquireSpinLockRaiseToDpc: DISPATCH => acquire_spin_lock,
    KeReleaseSpinLock: DISPATCH => release_spin_lock,
    KeEnterCriticalRegion: APC => enter_critical_region,
    KeLeaveCriticalRegion: APC => leave_critical_region,
    ExAcquirePushLockExclusiveEx: APC => acquire_exclusive,
    ExAcquirePushLockSharedEx: APC => acquire_shared,
    ExReleasePushLockExclusiveEx: DISPATCH => release_exclusive,
    ExReleasePushLockSharedEx: DISPATCH => release_shared,
};

const LOCKED: u64 = 1;
const HAS_WAITERS: u64 = 2;
const ONE_SHARER: u64 = 0x10;
/// Any other bit shows that a push lock was never initialised, or has been freed.
const PUSH_LOCK_BITS: u64 = 0xFFFF_FFF3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    Spin,
    Exclusive,
    Shared,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Held {
    lock: u64,
    mode: Mode,
}

impl Thread<'_> {
    pub(super) fn holds_spin_lock(&self) -> bool {
        self.held().borrow().iter().any(|held| held.mode == Mode::Spin)
    }

    fn note_acquiring(&self, lock: Ptr<u64>, mode: Mode) -> Flow {
        let mut held = self.held().borrow_mut();
        if held.iter().any(|held| held.lock == lock.0) {
            bug_check!(Lock, "the thread already holds the lock at {:#x}", lock.0)
        }
        held.push(Held { lock: lock.0, mode });
        Ok(())
    }

    fn note_released(&self, lock: Ptr<u64>, mode: Mode) -> Flow {
        let mut held = self.held().borrow_mut();
        let Some(index) = held.iter().rposition(|&held| held == Held { lock: lock.0, mode }) else {
            bug_check!(Lock, "the thread does not hold the lock at {:#x} as {mode:?}", lock.0)
        };
        held.remove(index);
        Ok(())
    }
}

fn corrupt<T>(lock: Ptr<u64>) -> Flow<T> {
    bug_check!(Lock, "the lock at {:#x} is uninitialised, overwritten or freed", lock.0)
}

fn acquire_spin_lock(thread: &Thread<'_>, lock: Ptr<u64>) -> Flow<Irql> {
    let old = thread.raise(DISPATCH)?;
    thread.note_acquiring(lock, Mode::Spin)?;
    let mut backoff = Backoff::default();
    loop {
        match lock.compare_exchange(0, LOCKED)? {
            0 => return Ok(old),
            LOCKED => backoff.pause(thread.kernel, "a spin lock")?,
            _ => return corrupt(lock),
        }
    }
}

fn release_spin_lock(thread: &Thread<'_>, lock: Ptr<u64>, irql: Irql) -> Flow {
    thread.note_released(lock, Mode::Spin)?;
    // An aligned store has release order on x64.
    if lock.read()? == LOCKED {
        lock.write(0)?
    } else {
        corrupt(lock)?
    }
    thread.lower(irql)
}

fn enter_critical_region(thread: &Thread<'_>) -> Flow {
    thread.critical_regions.update(|depth| depth + 1);
    Ok(())
}

fn leave_critical_region(thread: &Thread<'_>) -> Flow {
    let Some(depth) = thread.critical_regions.get().checked_sub(1) else {
        bug_check!(Lock, "the thread is in no critical region")
    };
    thread.critical_regions.set(depth);
    Ok(())
}

/// Replaces a push lock's word with `change` of it, and returns the old word.
fn update(lock: Ptr<u64>, change: impl Fn(u64) -> Option<u64>) -> Flow<u64> {
    let mut word = lock.read()?;
    loop {
        let Some(new) = change(word).filter(|_| word & !PUSH_LOCK_BITS == 0) else {
            return corrupt(lock);
        };
        match lock.compare_exchange(word, new)? {
            found if found == word => return Ok(word),
            found => word = found,
        }
    }
}

fn acquire_push_lock(thread: &Thread<'_>, lock: Ptr<u64>, mode: Mode) -> Flow {
    thread.check_may_block();
    if thread.critical_regions.get() == 0 && thread.irql() < APC {
        thread.report(Rule::Lock, "a push lock is acquired outside a critical region");
    }
    thread.note_acquiring(lock, mode)?;
    // A sharer queues behind any waiter, as on Windows.
    let (obstacles, share) = match mode {
        Mode::Shared => (LOCKED | HAS_WAITERS, ONE_SHARER),
        _ => (!0, LOCKED),
    };
    let try_acquire = || {
        let take =
            |word| Some(if word & obstacles == 0 { word + share } else { word | HAS_WAITERS });
        Ok(update(lock, take)? & obstacles == 0)
    };
    if !try_acquire()? {
        thread.kernel.wait(lock.0, Patience::MustEnd("a push lock"), try_acquire)?;
    }
    Ok(())
}

fn release_push_lock(thread: &Thread<'_>, lock: Ptr<u64>, mode: Mode) -> Flow {
    thread.note_released(lock, mode)?;
    let share = if mode == Mode::Shared { ONE_SHARER } else { LOCKED };
    let give =
        |word: u64| word.checked_sub(share).map(|left| if left == HAS_WAITERS { 0 } else { left });
    if update(lock, give)? == share | HAS_WAITERS {
        thread.kernel.sleepers.wake(lock.0);
    }
    Ok(())
}

fn acquire_exclusive(thread: &Thread<'_>, lock: Ptr<u64>) -> Flow {
    acquire_push_lock(thread, lock, Mode::Exclusive)
}

fn acquire_shared(thread: &Thread<'_>, lock: Ptr<u64>) -> Flow {
    acquire_push_lock(thread, lock, Mode::Shared)
}

fn release_exclusive(thread: &Thread<'_>, lock: Ptr<u64>) -> Flow {
    release_push_lock(thread, lock, Mode::Exclusive)
}

fn release_shared(thread: &Thread<'_>, lock: Ptr<u64>) -> Flow {
    release_push_lock(thread, lock, Mode::Shared)
}
