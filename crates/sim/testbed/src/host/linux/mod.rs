//! The system calls of Linux.

pub(super) mod faults;
pub(super) mod pages;
pub(super) mod thread;

/// Enters the host's kernel and leaves it again.
pub(crate) fn null_system_call() {
    // SAFETY: the call takes no argument and changes nothing.
    unsafe { libc::syscall(libc::SYS_getppid) };
}
