//! Software InfiniBand adapters, and the switch between their ports.
//!
//! A [`Fabric`] gives one [`verbs::Adapter`] for each adapter. Their QPs exchange real packets, whose
//! payloads are borrowed from registered memory, so a transfer is one copy.
//!
//! # Locks
//!
//! Spin locks are taken in this order, and at most one of each kind at a time:
//!
//! 1. the transmit lock of the QP that is sending, which keeps its packets in order;
//! 2. the processor's engine, which holds caches and counters;
//! 3. the fault injector;
//! 4. a QP's context;
//! 5. a memory window;
//! 6. a CQ, an SRQ, a table or the switch's inbox;
//! 7. the capture.
//!
//! The management mutex comes before them all. Event sinks are called with nothing held.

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
mod engine;
mod fabric;
pub mod limits;
mod management;
mod memory;
mod network;
mod notifier;
mod pd;
mod qp;
mod queue;
mod table;

pub use fabric::{Config, Fabric};
pub use limits::{MAX_ADAPTERS, MAX_PORTS};

/// The pool tag of everything that this crate allocates.
const TAG: complib_kmode::mem::Tag = complib_kmode::mem::Tag::new(b"SHca");
