//! The system calls of Windows, as far as the stand-in for KMDF under Wine needs them.

pub(super) mod faults;
pub(super) mod pages;
pub(super) mod thread;

/// Under Wine an ioctl has made real system calls on its way here.
pub(crate) fn null_system_call() {}
