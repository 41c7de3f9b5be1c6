//! Short-lived values that belong to a thread, in a kernel that has no thread-local storage.

use super::SpinLock;
use crate::thread::{self, ThreadId};

const SLOTS: usize = 64;

/// A value for each of the last 64 threads that stored one. It never allocates, so a thread may find its value gone.
pub struct ThreadSlots<T>(SpinLock<State<T>>);

struct State<T> {
    slots: [Option<(ThreadId, T)>; SLOTS],
    /// The slot that was last taken from another thread.
    next: usize,
}

impl<T: Copy + Send> ThreadSlots<T> {
    /// With no value.
    pub const fn new() -> Self {
        Self(SpinLock::new(State { slots: [None; SLOTS], next: 0 }))
    }

    /// Replaces the calling thread's value, and gives the old one.
    pub fn replace(&self, value: Option<T>) -> Option<T> {
        let thread = thread::current();
        self.0.with(move |state| {
            let old =
                state.slots.iter_mut().find_map(|slot| slot.take_if(|(owner, _)| *owner == thread));
            if let Some(value) = value {
                let index = state.slots.iter().position(Option::is_none).unwrap_or_else(|| {
                    state.next = (state.next + 1) % SLOTS;
                    state.next
                });
                *state.slots.get_mut(index)? = Some((thread, value));
            }
            old.map(|(_, value)| value)
        })
    }
}

impl<T: Copy + Send> Default for ThreadSlots<T> {
    fn default() -> Self {
        Self::new()
    }
}
