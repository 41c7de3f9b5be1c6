//! Why a call failed.

use std::fmt;

use iba::verbs::{Cause, Refusal, Status};
use ibal_abi::{Request, ntstatus};

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Debug)]
pub enum Error {
    /// The driver is not running, or has no adapter.
    NotLoaded,
    /// The process may not open the device: it is not elevated, and is in no group that has been let in.
    AccessDenied,
    /// The ioctl of this name is for SYSTEM and elevated administrators.
    NeedsAdministrator(&'static str),
    /// The driver speaks another version of the interface.
    WrongVersion,
    /// `$IBBUS_SYS` is not set.
    #[cfg(not(windows))]
    NoDriverFile,
    /// The testbed could not load or start the driver.
    #[cfg(not(windows))]
    Boot(std::path::PathBuf, testbed::BootError),
    /// A machine with a RoCE port could not be booted or attached to, for this reason.
    #[cfg(not(windows))]
    Machine(String),
    /// The driver would not take a registry value of its machine, for this reason.
    #[cfg(not(windows))]
    Setting(String),
    /// A verb failed.
    Verb {
        /// The name of its ioctl.
        request: &'static str,
        /// The reason.
        status: Status,
        /// The field or the limit that it is about, if the driver has said.
        cause: Option<Cause>,
    },
    /// A work request was refused. Those before it in the list were posted, and those after it were not.
    Post {
        /// How many requests were posted.
        posted: usize,
        /// Why the next one was not.
        status: Status,
        /// The field or the limit that it is about, if the driver has said.
        cause: Option<Cause>,
    },
    /// An ioctl or a system call failed as a whole.
    Request {
        /// Its name.
        request: &'static str,
        /// The `NTSTATUS`.
        ntstatus: i32,
    },
    /// The driver's answer to this ioctl does not have the form that the interface defines.
    BadAnswer(&'static str),
    /// An argument is unusable, for this reason.
    InvalidArgument(&'static str),
    /// A ring of this many bytes could not be allocated.
    OutOfMemory(usize),
}

impl Error {
    /// The status of a verb or post that failed.
    pub fn status(&self) -> Option<Status> {
        match self {
            Self::Verb { status, .. } | Self::Post { status, .. } => Some(*status),
            _ => None,
        }
    }

    /// The failure of the verb `R`.
    pub fn verb<R: Request>(status: Status) -> Self {
        Self::Verb { request: R::NAME, status, cause: None }
    }

    /// The refusal of a work request, after `posted` others of its list.
    pub fn post(posted: usize, Refusal { status, cause }: Refusal) -> Self {
        Self::Post { posted, status, cause: Some(cause) }
    }

    pub(crate) fn request(request: &'static str, ntstatus: i32) -> Self {
        match ntstatus {
            ntstatus::ACCESS_DENIED => Self::NeedsAdministrator(request),
            _ => Self::Request { request, ntstatus },
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotLoaded => f.write_str(
                "the ibbus driver is not loaded, or has no adapter; to install it, run \
                 `devcon install ibbus.inf root\\ibbus` as an administrator (see docs/install.md)",
            ),
            Self::AccessDenied => f.write_str(
                "this account may not use the ibbus driver; run this from an elevated prompt, or have an \
                 administrator admit one of your groups with `install.ps1 -AllowGroup NAME` (a new member \
                 must sign in again; see docs/reference/users.md)",
            ),
            Self::NeedsAdministrator(request) => {
                write!(f, "{request} is for administrators; run this from an elevated prompt")
            }
            Self::WrongVersion => write!(
                f,
                "the driver refused version {} of the ioctl interface; install the ibbus.sys that came with this program",
                ibal_abi::VERSION
            ),
            #[cfg(not(windows))]
            Self::NoDriverFile => f.write_str(
                "no driver to load; set IBBUS_SYS to the path of ibbus.sys, which `cargo xtask build` \
                 leaves in target/package",
            ),
            #[cfg(not(windows))]
            Self::Boot(path, cause) => write!(f, "cannot load {}: {cause}", path.display()),
            #[cfg(not(windows))]
            Self::Machine(reason) | Self::Setting(reason) => f.write_str(reason),
            &Self::Verb { request, status, cause } => write!(f, "{request} failed with {}", Reason(status, cause)),
            &Self::Post { posted: 0, status, cause } => write!(f, "a work request was refused with {}", Reason(status, cause)),
            &Self::Post { posted, status, cause } => {
                write!(f, "work request {posted} of the list was refused with {}", Reason(status, cause))
            }
            Self::Request { request, ntstatus } => match ntstatus::name(*ntstatus) {
                Some(name) => write!(f, "{request} failed with {name}{}", request_hint(*ntstatus)),
                None => write!(f, "{request} failed with NTSTATUS {ntstatus:#010x}"),
            },
            Self::BadAnswer(request) => write!(f, "the driver's answer to {request} is malformed"),
            Self::InvalidArgument(reason) => f.write_str(reason),
            Self::OutOfMemory(bytes) => write!(f, "no memory for a buffer of {bytes} bytes"),
        }
    }
}

struct Reason(Status, Option<Cause>);

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self(status, Some(cause)) => write!(f, "{status}: {cause}"),
            Self(status, None) => write!(f, "{status}{}", hint(status)),
        }
    }
}

/// The usual cause of a status whose name does not give it away.
fn hint(status: Status) -> &'static str {
    match status {
        Status::InsufficientResources => {
            " (a queue is full, or a quota or a limit of the adapter is reached)"
        }
        Status::InvalidQpState => " (the queue pair's state does not allow this)",
        Status::InvalidGuid => " (no adapter or port has this GUID)",
        Status::InvalidPort => " (the adapter has no such port)",
        _ => "",
    }
}

/// Explains how a driver refuses an ioctl or a field that it does not know.
fn request_hint(ntstatus: i32) -> &'static str {
    match ntstatus {
        ntstatus::NOT_SUPPORTED | ntstatus::INVALID_DEVICE_REQUEST => {
            " (the driver may be older than this program)"
        }
        ntstatus::INSUFFICIENT_RESOURCES => {
            " (MaxQueueMegabytes or MaxTotalQueueMegabytes may be used up; the driver's trace says which)"
        }
        _ => "",
    }
}

impl std::error::Error for Error {}
