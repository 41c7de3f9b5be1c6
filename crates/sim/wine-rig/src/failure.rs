//! An ioctl of the stand-in's own, by which a client has an ioctl end with any status.

use zerocopy::{Immutable, IntoBytes, TryFromBytes};

/// The code of that ioctl, whose input is a [`Failure`].
pub const ASK: u32 = 0x0022_2000;

/// Has the next ioctl with this code fail, without reaching the driver.
#[derive(Clone, Copy, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Failure {
    pub code: u32,
    pub status: i32,
    pub moment: Moment,
}

/// When an ioctl fails.
#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable)]
#[repr(u32)]
#[allow(dead_code, reason = "the stand-in gets its values from bytes")]
pub enum Moment {
    /// Before KMDF gets it. The system call returns the status.
    AtOnce,
    /// In a callback from KMDF. The system call returns `STATUS_PENDING` all the same.
    InCallback,
    /// After the system call has returned, on another thread.
    Later,
}
