//! How a call ends: its result in C's form, `errno`, and the reason for a failure on standard error.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use iba::verbs::{Cause, Status};
use ibal_sys::Error;
pub use ibal_sys::report;
use libc::{EACCES, EBUSY, EFAULT, EINVAL, EIO, ENODEV, ENOENT, ENOMEM, ENOSYS, EOPNOTSUPP, EPERM};

use crate::os;
use crate::shortage::is_shortage;

pub type Result<T> = std::result::Result<T, Failure>;

pub struct Failure {
    pub errno: i32,
    /// `None` for an answer that is no mistake, such as `EAGAIN`.
    reason: Option<Box<str>>,
}

impl Failure {
    #[cold]
    pub fn new(errno: i32, reason: impl Display) -> Self {
        Self { errno, reason: Some(reason.to_string().into()) }
    }

    pub const fn quiet(errno: i32) -> Self {
        Self { errno, reason: None }
    }

    pub fn invalid(reason: impl Display) -> Self {
        Self::new(EINVAL, reason)
    }

    /// For a call to which Linux gives another number.
    pub fn replacing(self, ours: i32, linux: i32) -> Self {
        Self { errno: if self.errno == ours { linux } else { self.errno }, ..self }
    }

    /// For what the library's own code has ruled out.
    pub fn bug() -> Self {
        Self::new(EIO, "the library has a bug; please report it")
    }

    pub fn not_offered(what: impl Display) -> Self {
        Self::new(EOPNOTSUPP, format_args!("ibbus does not offer {what}"))
    }
}

/// An argument that must not be null.
#[inline]
pub fn given<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| Failure::invalid(format_args!("{name} is null")))
}

fn errno_of(status: Status, cause: Option<Cause>) -> i32 {
    match (status, cause) {
        (_, Some(Cause::MemoryNotAccessible)) => EFAULT,
        (_, Some(Cause::NeedsLocalWrite)) => EINVAL,
        (
            Status::InsufficientResources | Status::InsufficientMemory | Status::MaxMcastQpsReached,
            _,
        ) => ENOMEM,
        (Status::InvalidPermission, _) => EPERM,
        (Status::Unsupported, _) => EOPNOTSUPP,
        (Status::ResourceBusy, _) => EBUSY,
        (Status::NotFound, _) => ENOENT,
        (Status::InvalidGuid, _) => ENODEV,
        (Status::Error | Status::UnknownError | Status::Overflow | Status::InvalidCaHandle, _) => {
            EIO
        }
        _ => EINVAL,
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let errno = match error {
            Error::Verb { status, cause, .. } | Error::Post { status, cause, .. } => {
                errno_of(status, cause)
            }
            Error::AccessDenied | Error::NeedsAdministrator(_) => EACCES,
            Error::InvalidArgument(_) => EINVAL,
            Error::OutOfMemory(_) => ENOMEM,
            Error::Request { .. } if is_shortage(&error) => ENOMEM,
            Error::Request { .. } | Error::BadAnswer(_) => EIO,
            // As on a Linux that has no RDMA modules.
            _ => ENOSYS,
        };
        Self::new(errno, error)
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::new(os::errno_of(&error), error)
    }
}

/// Keeps a panic from crossing into C.
#[inline]
pub fn contained<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    let outcome = catch_unwind(AssertUnwindSafe(body));
    outcome.unwrap_or_else(|_| Err(Failure::bug()))
}

/// Runs the body of a C function. After a failure `errno` is set, and is the error.
#[inline]
pub fn run<T>(function: &str, body: impl FnOnce() -> Result<T>) -> std::result::Result<T, i32> {
    let _uncancellable = os::Uncancellable::begin();
    contained(body).map_err(|failure| {
        failure.reason.inspect(|reason| report(function, reason));
        os::set_errno(failure.errno);
        failure.errno
    })
}

/// For a function that returns 0 or the error.
#[inline]
pub fn errno(function: &str, body: impl FnOnce() -> Result<()>) -> i32 {
    run(function, body).err().unwrap_or(0)
}

/// For one that returns 0 or -1.
pub fn minus_one(function: &str, body: impl FnOnce() -> Result<()>) -> i32 {
    run(function, body).map_or(-1, |()| 0)
}

/// For one that returns an object or null.
pub fn or_null<T>(function: &str, body: impl FnOnce() -> Result<T>) -> Option<T> {
    run(function, body).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error() {
        assert_eq!(errno("ibv_planted", || panic!("planted")), EIO);
        assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(EIO));
    }
}
