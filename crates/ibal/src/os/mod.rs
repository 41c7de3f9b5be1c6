//! Files, ioctls and events, from Windows or from the testbed. Failures are `NTSTATUS` values.

#[cfg(not(windows))]
mod testbed;
#[cfg(windows)]
#[allow(unsafe_code)]
mod windows;

#[cfg(not(windows))]
pub use self::testbed::{Event, File, Pending, Process};
#[cfg(windows)]
pub use self::windows::{Event, File, Pending, Process};
