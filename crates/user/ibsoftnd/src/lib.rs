//! `ibsoftnd.dll`: the software adapter's provider for version 2 of NetworkDirect.
//!
//! Work requests and their results go through the rings. A call that waits is one ioctl on the client's own file, so
//! the provider has no thread. Away from Windows it runs on the testbed, for tests.
//!
//! | Module | Its part |
//! |---|---|
//! | [`abi`], [`com`] | Microsoft's constants, structures and interfaces |
//! | [`exports`], `catalog` | How a client finds the provider |
//! | `pointer`, `sockaddr`, `call` | What a client passes in, and what it gets back |
//! | `device` | The driver's instance, and an open adapter |
//! | `provider`, `adapter`, `cq`, `srq`, `qp`, `memory`, `connector`, `listener` | The object behind each interface |
//! | `heap` | Its memory on Windows |
//! | `requests` | What a result says of its request |
//! | [`client`] | The other side of the interfaces, for `ndcheck` and tests |

// A panic in a release build ends the client's program.
#![cfg_attr(
    not(test),
    deny(
        clippy::print_stdout,
        clippy::print_stderr,
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::panic,
        clippy::indexing_slicing,
        clippy::unreachable
    )
)]

pub mod abi;
mod adapter;
mod call;
#[cfg(windows)]
#[allow(unsafe_code)]
mod catalog;
#[allow(unsafe_code)]
pub mod client;
#[allow(unsafe_code)]
pub mod com;
mod connector;
mod cq;
mod device;
#[allow(unsafe_code)]
pub mod exports;
#[cfg(windows)]
#[allow(unsafe_code)]
mod heap;
mod listener;
mod memory;
#[allow(unsafe_code)]
mod pointer;
mod provider;
mod qp;
mod requests;
pub mod sockaddr;
mod srq;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex whose data is whole between any two statements, so that a panic cannot spoil it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
