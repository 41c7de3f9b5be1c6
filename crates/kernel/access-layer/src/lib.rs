//! The InfiniBand access layer: objects and handles, PnP registration, management datagrams, connections,
//! I/O units and the lookup of IP addresses.
//!
//! Its front ends are `al-ioctl`, for processes, and `al-interface`, for other drivers. It knows adapters only
//! through [`verbs`], and the operating system only through complib, so it runs unchanged in the driver and in
//! host tests.

#![no_std]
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
#![warn(missing_docs)]

pub mod cm;
mod device;
pub mod ibat;
pub mod ioc;
mod layer;
pub mod mad;
pub mod object;
pub mod pnp;
pub mod resource;
pub mod sa;
mod stable_list;

pub use device::Device;
pub use layer::{AccessLayer, Config};
