//! The system calls of Windows, as far as the stand-in for KMDF under Wine needs them.

pub(super) mod faults;
pub(super) mod pages;
pub(super) mod thread;
