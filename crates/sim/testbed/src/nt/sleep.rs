//! The ways in which a thread of the model blocks. A halt ends every one of them.

use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Kernel;
use crate::flow::{Flow, bug_check};

/// How long a wait may last.
#[derive(Clone, Copy)]
pub(crate) enum Patience<'a> {
    Forever,
    Until(Instant),
    /// Outlasting the hang limit is a bug check, which names what was waited for.
    MustEnd(&'a str),
}

impl Patience<'_> {
    pub fn from_timeout(timeout: Option<Duration>) -> Self {
        timeout.and_then(|time| Instant::now().checked_add(time)).map_or(Self::Forever, Self::Until)
    }
}

/// The key under which threads wait for a change of `state`.
pub(crate) fn key<T>(state: &T) -> u64 {
    std::ptr::from_ref(state) as u64
}

/// The threads that are blocked on dispatcher objects: the object's address, and a ticket.
pub(super) type WaitBlocks = Vec<(u64, u64)>;

#[derive(Default)]
pub(super) struct Bucket {
    pub blocks: Mutex<WaitBlocks>,
    pub changed: Condvar,
}

/// Sleeping threads, hashed by the address that they wait on.
pub(crate) struct Sleepers(Vec<Bucket>);

impl Default for Sleepers {
    /// A wake-up disturbs a whole bucket, and a thousand processes have some thousands of threads.
    fn default() -> Self {
        Self(std::iter::repeat_with(Bucket::default).take(2048).collect())
    }
}

impl Sleepers {
    pub(super) fn bucket(&self, key: u64) -> &Bucket {
        &self.0[(key.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) as usize % self.0.len()]
    }

    /// Makes the threads that wait under `key` test their conditions again.
    pub fn wake(&self, key: u64) {
        self.bucket(key).wake();
    }

    pub(super) fn wake_all(&self) {
        self.0.iter().for_each(|bucket| bucket.wake());
    }
}

impl Bucket {
    fn wake(&self) {
        drop(self.blocks.lock());
        self.changed.notify_all();
    }
}

impl Kernel {
    /// Sleeps until `done`, which must not wait or wake. Returns false if the time ran out.
    pub fn wait(
        &self,
        key: u64,
        patience: Patience<'_>,
        mut done: impl FnMut() -> Flow<bool>,
    ) -> Flow<bool> {
        let bucket = self.sleepers.bucket(key);
        self.wait_locked(bucket, &mut bucket.blocks.lock(), patience, |_| done())
    }

    pub(super) fn wait_locked(
        &self,
        bucket: &Bucket,
        blocks: &mut MutexGuard<'_, WaitBlocks>,
        patience: Patience<'_>,
        mut done: impl FnMut(&WaitBlocks) -> Flow<bool>,
    ) -> Flow<bool> {
        let deadline = match patience {
            Patience::Forever => None,
            Patience::Until(deadline) => Some(deadline),
            Patience::MustEnd(_) => Instant::now().checked_add(self.config.hang_limit),
        };
        while !done(blocks)? {
            self.check_running()?;
            match (deadline, patience) {
                (None, _) => bucket.changed.wait(blocks),
                (Some(deadline), _) if Instant::now() < deadline => {
                    bucket.changed.wait_until(blocks, deadline);
                }
                (_, Patience::MustEnd(what)) => return self.hang(what),
                _ => return Ok(false),
            }
        }
        Ok(true)
    }

    pub fn sleep(&self, time: Duration) -> Flow {
        self.wait(0, Patience::from_timeout(Some(time)), || Ok(false)).map(drop)
    }

    fn hang<T>(&self, what: &str) -> Flow<T> {
        bug_check!(Hang, "waited {:?} for {what}{}", self.config.hang_limit, self.lock_holders())
    }
}

/// Stands in for spinning. The thread that is waited for may have lost its host processor, which
/// cannot happen at dispatch level on Windows, so waiting must cost little CPU time.
#[derive(Default)]
pub(crate) struct Backoff {
    rounds: u32,
    since: Option<Instant>,
}

impl Backoff {
    const SPINS: u32 = 64;
    const YIELDS: u32 = Self::SPINS + 16;

    /// Whether the next pause is too short to be a sleep.
    pub fn spins(&self) -> bool {
        self.rounds < Self::YIELDS
    }

    pub fn pause(&mut self, kernel: &Kernel, what: &str) -> Flow {
        kernel.check_running()?;
        self.rounds = self.rounds.saturating_add(1);
        if self.rounds <= Self::SPINS {
            std::hint::spin_loop();
        } else if self.rounds <= Self::YIELDS {
            std::thread::yield_now();
        } else {
            let waited = self.since.get_or_insert_with(Instant::now).elapsed();
            if waited > kernel.config.hang_limit {
                return kernel.hang(what);
            }
            std::thread::sleep((waited / 4).min(Duration::from_millis(20)));
        }
        Ok(())
    }
}
