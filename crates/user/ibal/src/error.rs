//! Why a call failed.

use std::fmt;

use iba::verbs::Status;
use ibal_abi::ntstatus;

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. `Debug` prints the same sentence as `Display`, for the sake of `fn main() -> Result`.
#[non_exhaustive]
pub enum Error {
    /// The driver is not running, or has no adapter.
    NotLoaded,
    /// The process runs as neither SYSTEM nor an elevated administrator.
    AccessDenied,
    /// The driver speaks another version of the interface.
    WrongVersion,
    /// `$IBBUS_SYS` is not set.
    #[cfg(not(windows))]
    NoDriverFile,
    /// The testbed could not load or start the driver.
    #[cfg(not(windows))]
    Boot(std::path::PathBuf, testbed::BootError),
    /// A verb failed.
    Verb {
        /// The name of its ioctl.
        request: &'static str,
        /// The reason.
        status: Status,
    },
    /// A work request was refused. Those before it in the list were posted, and those after it were not.
    Post {
        /// How many requests were posted.
        posted: usize,
        /// Why the next one was not.
        status: Status,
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
    /// A management agent refused a query, with this status.
    MadStatus(u16),
    /// A management request got no response, for this reason.
    Mad(iba::verbs::CompletionStatus),
    /// A connection could not be made, or has ended.
    Connection(crate::cm::End),
    /// The peer has not taken an alternate path.
    PathRefused(crate::cm::PathStatus),
    /// No active port of the queue pair's adapter has a path to this port.
    NoPath(iba::Guid),
    /// Another listener takes some of the requests for this service ID.
    ServiceInUse(u64),
    /// An argument is unusable, for this reason.
    InvalidArgument(&'static str),
    /// A buffer of this many bytes could not be allocated.
    OutOfMemory(usize),
    /// A thread of the library, such as the one that receives the driver's callbacks, could not be started.
    Thread(std::io::Error),
}

impl Error {
    /// The status of a verb or post that failed.
    pub fn status(&self) -> Option<Status> {
        match self {
            Self::Verb { status, .. } | Self::Post { status, .. } => Some(*status),
            _ => None,
        }
    }

    pub(crate) fn request(request: &'static str, ntstatus: i32) -> Self {
        match ntstatus {
            ntstatus::ACCESS_DENIED => Self::AccessDenied,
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
            Self::AccessDenied => {
                f.write_str("only administrators may use the ibbus driver; run this from an elevated prompt")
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
            Self::Verb { request, status } => write!(f, "{request} failed with {status}{}", hint(*status)),
            Self::Post { posted, status } => {
                write!(f, "work request {posted} of the list was refused with {status}{}", hint(*status))
            }
            Self::Request { request, ntstatus } => match ntstatus::name(*ntstatus) {
                Some(name) => write!(f, "{request} failed with {name}"),
                None => write!(f, "{request} failed with NTSTATUS {ntstatus:#010x}"),
            },
            Self::BadAnswer(request) => write!(f, "the driver's answer to {request} is malformed"),
            Self::MadStatus(status) => write!(f, "the management agent answered with status {status:#06x}"),
            Self::Mad(status) => write!(f, "the management request ended with {status}"),
            Self::Connection(end) => end.fmt(f),
            Self::PathRefused(status) => write!(f, "the peer refused the alternate path with {status:?}"),
            Self::NoPath(port) => write!(f, "no active port of the adapter has a path to port {port}"),
            Self::ServiceInUse(id) => write!(f, "another listener takes requests for service {id:#x}"),
            Self::InvalidArgument(reason) => f.write_str(reason),
            Self::OutOfMemory(bytes) => write!(f, "no memory for a buffer of {bytes} bytes"),
            Self::Thread(cause) => write!(f, "cannot start a thread of the library: {cause}"),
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

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}
