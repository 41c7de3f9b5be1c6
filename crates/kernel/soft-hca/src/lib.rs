//! Software InfiniBand adapters, and the in-memory fabric between their ports.
//!
//! A [`Fabric`] gives one [`verbs::Adapter`] for each adapter. Their verbs are [`soft_transport`]'s, and this crate is
//! its [`Port`](soft_transport::Port): `network` carries packets as parsed headers with a borrowed payload, so a
//! transfer is one copy. `management` has the agents and the subnet manager.
//!
//! # Locks
//!
//! The management mutex comes before every spin lock. The fault injector's lock is held while a QP receives. The lock
//! of the switch's inbox comes before the capture's, and neither is held while the transport runs.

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
mod config;
mod fabric;
pub mod limits;
mod management;
mod network;
mod subnet;

pub use config::Config;
pub use fabric::Fabric;

/// The pool tag of everything that this crate allocates.
const TAG: complib_kmode::mem::Tag = complib_kmode::mem::Tag::new(b"SHca");
