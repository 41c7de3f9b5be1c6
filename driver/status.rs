//! `NTSTATUS` as a `Result`.

use complib_kmode::mem::AllocError;
use verbs::Status;
use wdk_sys::{
    NTSTATUS, STATUS_DEVICE_CONFIGURATION_ERROR, STATUS_INSUFFICIENT_RESOURCES, STATUS_NO_MEMORY,
    STATUS_SUCCESS,
};

/// An `NTSTATUS` that is not a success.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Failure(pub NTSTATUS);

pub type Result<T = (), E = Failure> = core::result::Result<T, E>;

impl Failure {
    /// The status as documentation writes it, for traces.
    pub fn code(self) -> u32 {
        self.0.cast_unsigned()
    }

    pub fn is_shortage(self) -> bool {
        matches!(self.0, STATUS_INSUFFICIENT_RESOURCES | STATUS_NO_MEMORY)
    }
}

impl From<AllocError> for Failure {
    fn from(_: AllocError) -> Self {
        Self(STATUS_INSUFFICIENT_RESOURCES)
    }
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self(match status {
            Status::InsufficientMemory | Status::InsufficientResources => {
                STATUS_INSUFFICIENT_RESOURCES
            }
            _ => STATUS_DEVICE_CONFIGURATION_ERROR,
        })
    }
}

/// The status of a call, as a result.
pub fn check(status: NTSTATUS) -> Result {
    if wdk::nt_success(status) { Ok(()) } else { Err(Failure(status)) }
}

/// A result, as the status of a callback.
pub fn status_of(result: Result) -> NTSTATUS {
    result.map_or_else(|failure| failure.0, |()| STATUS_SUCCESS)
}
