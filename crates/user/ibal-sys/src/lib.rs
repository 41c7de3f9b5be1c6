//! A thin client of `ibbus.sys`, on which libraries such as `ibal` stand.
//!
//! It opens the driver's files and sends their ioctls: to the installed driver on Windows, and elsewhere to the same
//! binary in the testbed. It owns no registered memory, and starts no thread but those of a machine in the testbed.
//! Objects are handles, some with a ring beside them, which the caller destroys or leaves to end with their instance.
//! So the library above chooses who owns what, and how to wait.
//!
//! ```no_run
//! use iba::verbs::PdType;
//! use ibal_abi::request::CloseCa;
//! use ibal_sys::{File, Process};
//!
//! # let guid = iba::Guid::new(1).unwrap();
//! let file = File::open(&Process::current()?)?;
//! let ca = file.open_ca(guid, 0)?;
//! let pd = file.alloc_pd(ca, PdType::Normal)?;
//! // This takes the protection domain with it.
//! file.destroy::<CloseCa>(ca)?;
//! # Ok::<(), ibal_sys::Error>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Call a verb | The method of [`File`] that has its name. Those that register memory are `unsafe` |
//! | Send another ioctl | [`File::request`], [`File::verb`] or [`File::bytes`], if it is [`SelfContained`] |
//! | Wait in the driver | [`File::start`] and the other methods that give a [`Pending`] |
//!
//! A `context` is any number. The driver puts it in the object's [callback records](MiscRecord).

#![deny(missing_docs)]
// These macros panic when the stream's reader has left, which would end the user's program.
#![deny(clippy::print_stdout, clippy::print_stderr)]
// The C libraries stand on this, and on Windows a panic in them ends the user's program.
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
#[cfg(not(windows))]
mod attach;
mod callbacks;
#[cfg(not(windows))]
mod channel;
mod cq;
mod error;
mod file;
#[cfg(not(windows))]
pub mod hosted;
mod ibat;
mod ioctl;
mod mad;
#[allow(unsafe_code)]
mod memory;
#[allow(unsafe_code)]
mod network_direct;
mod os;
mod pnp;
mod post;
mod qp;
mod report;
mod ring;
mod route;
#[allow(unsafe_code)]
mod self_contained;
mod vendor;

pub use adapter::{Attributes, Av, PortInfo};
pub use callbacks::MiscRecord;
pub use cq::Cq;
pub use error::{Error, Result};
pub use file::{Event, File, Process};
pub use ioctl::Pending;
pub use mad::{IncomingMad, UnfetchedMad};
pub use memory::{Mr, MrChange, Mw};
pub use network_direct::Overlapped;
pub use os::join_thread;
pub use pnp::PnpNotice;
pub use post::{Payload, Receive, SendWr};
pub use qp::{Qp, QpQueues, Srq};
pub use report::report;
pub use ring::SendQueue;
pub use route::Route;
pub use self_contained::SelfContained;
#[cfg(not(windows))]
pub use testbed;

/// The address that the driver is given for memory that it reads or writes.
pub fn address_of<T: ?Sized>(memory: *const T) -> u64 {
    memory.cast::<u8>().expose_provenance() as u64
}

/// Locks a mutex whose data is whole between any two statements, so that a panic cannot spoil it.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
