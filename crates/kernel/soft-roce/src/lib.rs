//! A software RoCEv2 adapter, with one port on one IPv4 address.
//!
//! Its verbs are [`soft_transport`]'s, with a transport of its own, so no packet can name an object of the in-memory
//! fabric. It has no QP0 and no agents. Its host lends it a [`Network`].
//!
//! | File | Its part |
//! |---|---|
//! | `adapter` | What the access layer and an administrator see |
//! | `network`, `port` | What the host lends it; what its parts share |
//! | `link` | Follows the address and the interface, on a thread |
//! | `groups` | Keeps the socket in the groups that QPs are attached to |
//! | `transmit` | The way out |
//! | `arrivals`, `receive` | The way in: the socket's callback copies, and a DPC does the rest |

#![no_std]
#![forbid(unsafe_code)]
#![warn(missing_docs)]
#![cfg_attr(
    not(test),
    deny(
        clippy::indexing_slicing,
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::panic,
        clippy::unreachable
    )
)]

mod adapter;
mod arrivals;
mod groups;
mod link;
mod network;
mod port;
mod receive;
mod transmit;

pub use adapter::RoceAdapter;
pub use network::{Interface, Listener, Network, OpenError, SendError};

/// The pool tag of everything that this crate allocates.
const TAG: complib_kmode::mem::Tag = complib_kmode::mem::Tag::new(b"SRoc");
