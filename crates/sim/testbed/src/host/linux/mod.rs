//! The system calls of Linux.

pub(super) mod faults;
pub(super) mod pages;
pub(super) mod thread;
