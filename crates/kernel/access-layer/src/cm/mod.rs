//! The connection manager (chapter 12 of the specification).
//!
//! An [`Endpoint`] listens, or is one end of a connection. It exchanges the messages and works out the QP's
//! transitions, and its owner applies those. Every call on it works at dispatch level and none waits for a peer.
//! A [`Connector`] is such an owner, which front ends share. WinOFED's endpoint ioctls and its filters
//! take the steps singly:
//!
//! | Step | Active side | Passive side |
//! |---|---|---|
//! | 1 | | [`listen`](Endpoint::listen) |
//! | 2 | [`prepare_req`](Endpoint::prepare_req), QP to INIT, [`send_req`](Endpoint::send_req) | |
//! | 3 | | [`poll`](Endpoint::poll) gives the REQ and a new endpoint |
//! | 4 | | [`prepare_rep`](Endpoint::prepare_rep), QP to INIT, RTR and RTS, [`send_rep`](Endpoint::send_rep) |
//! | 5 | `poll` gives the REP; QP to RTR and RTS, [`send_rtu`](Endpoint::send_rtu) | |
//! | 6 | | `poll` gives the RTU |
//!
//! The protocol is the table in `machine.rs`, which `transition.rs` carries out. One lock, the manager's, is held for
//! each transition, and messages are sent and owners woken after it has been released.

mod agents;
mod by_number;
mod cep;
mod connection;
mod connector;
mod endpoint;
mod event;
mod inbound;
mod listen;
mod machine;
mod manager;
mod owner;
mod path;
mod peers;
mod qp;
mod sidr;
#[cfg(test)]
mod tests;
mod transition;

use complib_kmode::mem::Tag;

pub(crate) use self::agents::Agents;
pub use self::connector::{Accept, CmEvent, Connector, QpInit, RtrChanges};
pub use self::endpoint::Endpoint;
pub use self::event::{Event, PeerAddress, Wake};
pub use self::listen::{Compare, Service};
pub use self::machine::State;
pub(crate) use self::manager::Manager;
pub use self::qp::LocalQp;

const TAG: Tag = Tag::new(b"IbCm");
