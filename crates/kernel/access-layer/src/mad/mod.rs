//! Management datagrams: each port's QP0 and QP1, and the services that share them.
//!
//! | Part | Job |
//! |---|---|
//! | [`Agent`] | One service: its sends, their retries and responses, and RMPP |
//! | `Channel` | One special QP: takes turns among the agents, and routes what arrives |
//! | `Transaction` | One send |
//! | `Transfers` | The long messages that an agent is receiving |
//! | `Queues` | The adapter's objects behind a channel, which are replaced after an error |
//! | [`Port`] | The two channels |
//! | [`Alias`], [`Service`], [`PoolKey`] | The objects by which a client owns agents |
//!
//! Deferred routines move one datagram per step. What may block or copy much runs on the `AL_MAD` thread: calls
//! to the adapter's own agents, and the reassembly of long messages.
//!
//! Locks are taken in the order agent, send, channel. No callback runs under any of them.

mod agent;
mod channel;
mod local;
mod message;
mod objects;
mod port;
mod queues;
mod reassembly;
mod receive;
mod route;
mod send;
mod transaction;
mod transfers;

use complib_kmode::mem::Tag;

pub use self::agent::Agent;
pub use self::message::{Destination, Finished, Incoming, MAX_MESSAGE, Outgoing, Retry, SendId};
pub use self::objects::{Alias, PoolKey, Service};
pub use self::port::Port;
pub(crate) use self::port::Ports;
pub use self::send::{Identified, Prepared};
pub use iba::mad::{Address, Claim, Interface, Mode};

const TAG: Tag = Tag::new(b"IbMd");
