//! What the end-to-end tests share. Each test boots its own copy of the driver that `$IBBUS_SYS` names.
//!
//! - [`Bed`] is the machine. Dropping it unloads the driver, and fails the test unless that is clean.
//! - [`Client`] sends raw ioctls as the original `ibal.dll` does, and checks every output for leaks.
//! - [`posting`] posts work requests and polls through a [`Client`].
//! - [`kernel_client`] calls the C interface as another driver would.
//! - [`ipoib`] is such a driver with a network interface, for the lookup of IP addresses.
//! - [`storage`] offers an I/O controller, and hears of those that the driver finds.
//! - [`Node`] is a port with a PD, a CQ and an MR, for tests of data transfer through `ibal`.
//! - [`Task`] polls a future step by step, with no runtime.

mod bed;
mod capture;
mod client;
pub mod inf;
pub mod ipoib;
pub mod kernel_client;
mod node;
pub mod posting;
pub mod source;
pub mod storage;
mod task;
pub mod wireshark;

use std::time::Duration;

pub use bed::{
    Bed, address, driver_path, on_each_adapter, on_in_memory_fabric, on_infiniband, scratch,
};
pub use capture::{Capture, Packet};
pub use client::{Client, Objects, Waiting, assert_no_leak, leak_in};
pub use complib_kmode::host::{PATIENCE, eventually};
pub use node::{ALL_ACCESS, MEMORY_SIZE, Node, QKEY, connect, connect_with, pattern};
pub use task::{Task, block_on};

/// How long a test watches for something that must not happen.
pub const GLANCE: Duration = Duration::from_millis(30);

/// The result of a verb, with its status in place of the library's error.
#[track_caller]
pub fn status_of<T>(result: ibal::Result<T>) -> Result<T, ibal::Status> {
    result.map_err(|error| {
        error.status().unwrap_or_else(|| panic!("the call has no status: {error}"))
    })
}

/// The status of a verb that must have failed.
#[track_caller]
pub fn refusal<T>(result: ibal::Result<T>) -> ibal::Status {
    status_of(result).err().expect("the call succeeded")
}
