//! Locks, events and one-time hand-overs. All can be made in a `const` and moved while unused.

mod event;
mod lock;
mod once;
pub(crate) mod parking;
mod rundown;
mod thread_slots;

// The lock-free modules take their atomics from here, so that the model checker can supply its own.
pub(crate) use core::sync::atomic;

pub use event::Event;
pub use lock::{Mutex, MutexGuard, SpinLock};
pub use once::Once;
pub use rundown::{Rundown, RundownGuard};
pub use thread_slots::ThreadSlots;
