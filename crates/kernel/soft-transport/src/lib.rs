//! The InfiniBand transport in software: QPs, their queues, and the keys of their memory.
//!
//! It knows the world only through [`Port`]. Packets leave by [`Port::transmit`], called in `transmit.rs`, and
//! arrive by [`Ingress::receive`]. Nothing here relies on when, or whether, a packet arrives.
//!
//! Section numbers are those of the InfiniBand Architecture Specification, volume 1.
//!
//! # Locks
//!
//! Spin locks are taken in this order, and at most one of each kind at a time:
//!
//! 1. a processor's transmit state;
//! 2. a port's own locks;
//! 3. a processor's receive state;
//! 4. a QP's context;
//! 5. a memory window;
//! 6. a CQ, an SRQ, a table, strict mode's state or a port's wait queue.
//!
//! So no lock of a QP is held while a port runs. Event sinks are called with nothing held.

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

mod av;
mod device;
mod ingress;
pub mod limits;
mod memory;
mod multicast;
mod notifier;
mod packet;
mod pd;
mod per_processor;
mod pkey;
mod port;
mod qp;
mod queue;
mod ring;
mod strict;
mod table;
mod transmit;
mod transport;
mod wait_queue;

pub use device::Device;
pub use ingress::{Ingress, Recipient};
pub use packet::Packet;
pub use per_processor::PerProcessor;
pub use pkey::PkeyTable;
pub use port::{Origin, Port, PortId, Transmitted};
pub use strict::StrictMode;
pub use transport::SoftTransport;

/// The pool tag of everything that this crate allocates.
const TAG: complib_kmode::mem::Tag = complib_kmode::mem::Tag::new(b"SHca");
