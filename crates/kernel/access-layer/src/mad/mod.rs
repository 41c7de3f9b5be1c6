//! Management datagrams: each port's QP0 and QP1, and the services that share them.
//!
//! | Part | Job | In Linux's `ib_mad` |
//! |---|---|---|
//! | [`Port`] | A port's two special QPs | `ib_mad_port_private` |
//! | `SpecialQp` | One QP: polls it, dispatches what arrives, and restarts it after an error | `ib_mad_qp_info` |
//! | `Queues` | The adapter's objects behind it, which a restart replaces | |
//! | `ClientQp` | A client's own QP of the MAD type, which a `SpecialQp` serves too | |
//! | `Registry` | Its agents and their claims, and the order in which they send | |
//! | [`Agent`] | One service: its sends, their retries and responses, and RMPP | `ib_mad_agent` |
//! | `SendWr`, `Transaction` | One send, and its state machine | `ib_mad_send_wr_private` |
//! | `RmppRecv` | One long message that is being received | `mad_rmpp_recv` |
//! | [`Alias`], [`Service`], [`PoolKey`] | The objects by which a client owns agents | |
//!
//! Deferred routines move one datagram per step. What may block or copy much runs on the `AL_MAD` thread: calls
//! to the adapter's own agents, and the reassembly, report and release of long messages.
//!
//! Spin locks are taken in the order agent, send, registry, and no callback runs under one. [`Agent::close`] runs
//! the callbacks of the sends that it cancels under a mutex that only `close` takes. A callback may run at dispatch
//! level and so cannot call `close`, which rules out a deadlock.

mod agent;
mod allowance;
mod client_qp;
mod dispatch;
mod local;
mod message;
mod objects;
mod port;
mod queues;
mod reassembly;
mod receive;
mod registry;
mod rmpp_recv;
mod route;
mod send;
mod special_qp;
mod transaction;
mod transmit;

use complib_kmode::mem::Tag;

pub use self::agent::Agent;
pub(crate) use self::agent::Owner;
pub use self::allowance::{Allotment, Allowance};
pub use self::message::{Destination, Finished, Incoming, MAX_MESSAGE, Outgoing, Retry, SendId};
pub use self::objects::{Alias, PoolKey, Service};
pub use self::port::Port;
pub(crate) use self::port::Ports;
pub use self::send::{Identified, Prepared, SEND_BYTES};
pub use iba::mad::{Address, Claim, DropCause, Interface, Mode};

const TAG: Tag = Tag::new(b"IbMd");
