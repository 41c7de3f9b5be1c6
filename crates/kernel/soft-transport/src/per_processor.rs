//! State that processors do not share.

use complib_kmode::mem::{AllocError, Box, Vec};
use complib_kmode::{OrBug, thread};

use crate::TAG;

/// Further processors share a value.
const MAX_VALUES: usize = 64;

/// Two cache lines, since processors fetch them in pairs.
#[repr(align(128))]
struct Padded<T>(T);

/// A `T` for each processor. A thread may move to another processor at any time, so `T` still needs a lock or atomics.
pub struct PerProcessor<T> {
    others: Vec<Padded<T>>,
    /// That of the last processor, and of any that is added later.
    last: Box<Padded<T>>,
}

impl<T> PerProcessor<T> {
    /// Calls `make` for each value.
    #[inline(never)]
    pub fn new(make: impl Fn() -> Result<T, AllocError>) -> Result<Self, AllocError> {
        let count = thread::processor_count().min(MAX_VALUES).saturating_sub(1);
        let mut others = Vec::try_with_capacity(TAG, count)?;
        for _ in 0..count {
            let pushed = others.push_within_capacity(Padded(make()?));
            pushed.or_bug("reserved room is missing").map_err(|_| AllocError)?;
        }
        Ok(Self { others, last: Box::try_new(TAG, Padded(make()?))? })
    }

    /// The calling processor's value.
    #[inline]
    pub fn current(&self) -> &T {
        &self.others.get(thread::processor() % MAX_VALUES).unwrap_or(&self.last).0
    }

    /// Every value.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.others.iter().chain([&*self.last]).map(|padded| &padded.0)
    }
}
