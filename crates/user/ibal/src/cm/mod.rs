//! Connections through the connection manager, in the manner of `std::net`.
//!
//! ```no_run
//! use ibal::cm::{Connection, Listener};
//! use ibal::{Instance, PortNumber, QpType, Work};
//!
//! const SERVICE: u64 = 0x1000_0000_0000_0001;
//! let instance = Instance::open()?;
//! let adapter = instance.first_adapter()?;
//! let (pd, cq) = (adapter.alloc_pd()?, adapter.create_cq(16)?);
//! let qp = || pd.qp(QpType::ReliableConnected, &cq).create();
//!
//! let (listener, server_qp) = (Listener::bind(&instance, SERVICE)?, qp()?);
//! let server = std::thread::spawn(move || listener.accept(server_qp));
//! let client = Connection::connect(qp()?, adapter.port(PortNumber::FIRST)?.attr.guid, SERVICE)?;
//! client.post(Work::send(1, ibal::Payload::Inline(b"hello")))?;
//! # Ok::<(), ibal::Error>(())
//! ```
//!
//! The driver answers the peer and moves the queue pair through its states, so a connection needs no polling.
//!
//! [`Listener::bind_address`] and [`Connection::connect_address`] name a service by IP address and port instead, and talk
//! to programs that use Linux's `rdma_cm`.

mod connection;
mod datagram;
mod endpoint;
mod ip;
mod link;
mod listen;
mod listener;
mod request;

pub use iba::mad::cm::ip::UDP_QKEY;
pub use iba::mad::cm::sidr::SidrStatus;
pub use iba::mad::cm::{PathStatus, RejectReason};
use iba::mad::sa::PathRecord;
use iba::verbs::Access;

pub use self::connection::Connection;
pub use self::datagram::{DatagramListener, DatagramRequest, DatagramService};
pub(crate) use self::link::Links;
pub use self::listen::Service;
pub use self::listener::Listener;
pub use self::request::Request;

/// The choices for one side of a connection. Those marked as the client's apply to both sides.
#[derive(Clone, Copy, Debug)]
pub struct Options<'a> {
    /// For the peer's program: up to 92 bytes from a client, or 56 by IP address, and 196 from a server.
    pub private_data: &'a [u8],
    /// What the peer may do to regions that also allow it. The default is everything.
    pub access: Access,
    /// Reads and atomic operations that may be outstanding in each direction, if both adapters can. The default is 4.
    pub reads: u8,
    /// The encoded time that the peer waits when no receive is posted here. The default is 12, or 0.64 ms.
    pub rnr_timeout: u8,
    /// How often the peer then tries again. The default is 7, which means no limit.
    pub rnr_retries: u8,
    /// The client's: retries of a packet, up to the default of 7.
    pub retries: u8,
    /// The client's: the time to answer a connection message, as 4.096 µs times 2 to this power. The default is
    /// 18, about a second.
    pub response_timeout: u8,
    /// The client's: retries of a connection message, up to the default of 15.
    pub message_retries: u8,
    /// The client's: the path to migrate to when the first one fails.
    pub alternate: Option<PathRecord>,
}

impl Default for Options<'_> {
    fn default() -> Self {
        Self {
            private_data: &[],
            access: Access::all().difference(Access::NOT_CACHABLE),
            reads: 4,
            rnr_timeout: 12,
            rnr_retries: 7,
            retries: 7,
            response_timeout: 18,
            message_retries: 15,
            alternate: None,
        }
    }
}

/// Why a connection has ended, or could not be made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum End {
    /// One side has disconnected, or has dropped its end.
    Disconnected,
    /// The peer, or one of the two connection managers, has refused it or given it up.
    Rejected {
        /// Why.
        reason: RejectReason,
        /// What the peer's program has added, followed by zeros.
        private_data: Vec<u8>,
    },
    /// The peer has not answered.
    TimedOut,
    /// The queue pair has failed, as its completions or its events say. The peer is told when the connection is
    /// disconnected or dropped.
    QpFailed,
}

impl std::fmt::Display for End {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let reason = match self {
            Self::Disconnected => return f.write_str("the connection is closed"),
            Self::TimedOut => return f.write_str("the peer does not answer"),
            Self::QpFailed => return f.write_str("the queue pair has failed"),
            Self::Rejected { reason, .. } => *reason,
        };
        let cause = match reason {
            RejectReason::NO_QP => ": a queue pair is unsuitable or has been destroyed",
            RejectReason::NO_RESOURCES => {
                ": the backlog is full, memory is short, or an adapter has left"
            }
            RejectReason::TIMEOUT => ": the peer has given up",
            RejectReason::INVALID_SERVICE_ID => ": nothing listens for that service",
            RejectReason::STALE_CONNECTION => ": a queue pair is in another connection",
            RejectReason::INVALID_MTU => ": the path's MTU is above that of the peer's link",
            RejectReason::CONSUMER => ": the peer's program has refused it",
            _ => "",
        };
        write!(f, "the connection is rejected with {reason:?}{cause}")
    }
}
