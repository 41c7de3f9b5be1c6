//! Why a call failed.

use std::fmt;

use iba::mad;
use iba::verbs::{Cause, Status};
use ibal_sys::Error as SysError;

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. `Debug` prints the same sentence as `Display`, for the sake of `fn main() -> Result`.
#[non_exhaustive]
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
    Boot(std::path::PathBuf, crate::testbed::BootError),
    /// A machine could not be booted as the environment asks, or attached to, for this reason.
    #[cfg(not(windows))]
    Machine(String),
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
        /// The field or the limit that it is about, if that is known.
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
    /// The adapter with this GUID has no active port.
    NoActivePort(iba::Guid),
    /// No port has this IP address.
    NoAddress(std::net::IpAddr),
    /// There is no route to this IP address, for this reason.
    Unreachable(std::net::IpAddr, crate::Unreachable),
    /// Another listener takes some of the requests for this service ID.
    ServiceInUse(u64),
    /// Another listener has this address and port.
    AddressInUse(std::net::SocketAddr),
    /// The port that has this address is not active.
    AddressDown(std::net::IpAddr),
    /// A datagram service has not given its queue pair.
    ServiceRefused {
        /// Why.
        status: crate::cm::SidrStatus,
        /// What its program has added, followed by zeros.
        private_data: Vec<u8>,
    },
    /// An argument is unusable, for this reason.
    InvalidArgument(&'static str),
    /// A buffer or a ring of this many bytes could not be allocated.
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
}

impl From<SysError> for Error {
    fn from(error: SysError) -> Self {
        match error {
            SysError::NotLoaded => Self::NotLoaded,
            SysError::AccessDenied => Self::AccessDenied,
            SysError::NeedsAdministrator(request) => Self::NeedsAdministrator(request),
            SysError::WrongVersion => Self::WrongVersion,
            #[cfg(not(windows))]
            SysError::NoDriverFile => Self::NoDriverFile,
            #[cfg(not(windows))]
            SysError::Boot(path, cause) => Self::Boot(path, cause),
            #[cfg(not(windows))]
            SysError::Machine(reason) | SysError::Setting(reason) => Self::Machine(reason),
            SysError::Verb { request, status, cause } => Self::Verb { request, status, cause },
            SysError::Post { posted, status, cause } => Self::Post { posted, status, cause },
            SysError::Request { request, ntstatus } => Self::Request { request, ntstatus },
            SysError::BadAnswer(request) => Self::BadAnswer(request),
            SysError::InvalidArgument(reason) => Self::InvalidArgument(reason),
            SysError::OutOfMemory(bytes) => Self::OutOfMemory(bytes),
        }
    }
}

/// The failure of the verb `R`.
pub(crate) fn failed<R: ibal_abi::Request>(status: Status) -> Error {
    SysError::verb::<R>(status).into()
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotLoaded => SysError::NotLoaded.fmt(f),
            Self::AccessDenied => SysError::AccessDenied.fmt(f),
            Self::NeedsAdministrator(request) => SysError::NeedsAdministrator(request).fmt(f),
            Self::WrongVersion => SysError::WrongVersion.fmt(f),
            #[cfg(not(windows))]
            Self::NoDriverFile => SysError::NoDriverFile.fmt(f),
            #[cfg(not(windows))]
            Self::Boot(path, cause) => write!(f, "cannot load {}: {cause}", path.display()),
            #[cfg(not(windows))]
            Self::Machine(reason) => f.write_str(reason),
            &Self::Verb { request, status, cause } => {
                SysError::Verb { request, status, cause }.fmt(f)
            }
            &Self::Post { posted, status, cause } => {
                SysError::Post { posted, status, cause }.fmt(f)
            }
            &Self::Request { request, ntstatus } => SysError::Request { request, ntstatus }.fmt(f),
            Self::BadAnswer(request) => SysError::BadAnswer(request).fmt(f),
            &Self::MadStatus(status) => describe_mad_status(f, status),
            Self::Mad(status) => write!(f, "the management request ended with {status}"),
            Self::Connection(end) => end.fmt(f),
            Self::PathRefused(status) => {
                write!(f, "the peer refused the alternate path with {status:?}")
            }
            Self::NoPath(port) => {
                write!(
                    f,
                    "no active port of the adapter has a path to port {port}, which may be down or absent"
                )
            }
            Self::NoActivePort(adapter) => {
                write!(
                    f,
                    "adapter {adapter} has no active port: check its cables and the subnet manager"
                )
            }
            Self::NoAddress(address) => write!(
                f,
                "no port has the address {address}; use one that `Instance::addresses` lists, or an \
                 unspecified one (see docs/reference/addresses.md)"
            ),
            &Self::Unreachable(remote, reason) => reason.describe(f, remote),
            Self::ServiceInUse(id) => {
                write!(f, "another listener takes requests for service {id:#x}")
            }
            Self::AddressInUse(address) => write!(f, "another listener has {address}"),
            Self::AddressDown(address) => {
                write!(f, "the port of {address} is down; `ibctl roce` says why a RoCE port is")
            }
            Self::ServiceRefused { status: crate::cm::SidrStatus::UNSUPPORTED, .. } => {
                f.write_str("nothing listens for that datagram service")
            }
            Self::ServiceRefused { status, .. } => {
                write!(f, "the datagram service answers with {status:?}")
            }
            Self::InvalidArgument(reason) => f.write_str(reason),
            &Self::OutOfMemory(bytes) => SysError::OutOfMemory(bytes).fmt(f),
            Self::Thread(cause) => write!(f, "cannot start a thread of the library: {cause}"),
        }
    }
}

/// Of the agents that the library asks, only the subnet administrator has statuses of its own.
fn describe_mad_status(f: &mut fmt::Formatter<'_>, status: u16) -> fmt::Result {
    if let Some((name, meaning)) = mad::sa::status::describe(status) {
        return write!(
            f,
            "the subnet administrator refused with {name} ({status:#06x}): {meaning}"
        );
    }
    write!(f, "the management agent answered with status {status:#06x}")?;
    mad::status::describe(status).map_or(Ok(()), |meaning| write!(f, ": {meaning}"))
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}
