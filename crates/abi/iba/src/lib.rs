//! The InfiniBand Architecture (volume 1, release 1.2.1) as Rust types: identifiers, wire formats, and the
//! values that verbs take and give.
//!
//! [`packet::roce`] is the wire format of RoCEv2, and [`roce`] has the settings and counters of our port for it.

#![no_std]
#![deny(missing_docs)]
#![forbid(unsafe_code)]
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

#[macro_use]
mod named_enum;

pub mod ibat;
mod ids;
pub mod mad;
pub mod packet;
pub mod roce;
pub mod verbs;
pub mod wire;

pub use ids::{Gid, Guid, ParseIdError, PortNumber};
