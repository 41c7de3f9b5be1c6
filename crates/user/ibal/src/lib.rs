//! Safe InfiniBand verbs over `ibbus.sys`.
//!
//! On Windows the library talks to the installed driver. Elsewhere it loads the same binary, named by
//! `$IBBUS_SYS`, into a model of the kernel inside the calling process. It stands on [`ibal_sys`], and adds
//! ownership, buffers and the threads that deliver callbacks.
//!
//! ```no_run
//! let instance = ibal::Instance::open()?;
//! for guid in instance.adapters()? {
//!     for port in instance.open_adapter(guid)?.query()?.ports {
//!         println!("{} is {} with LID {}", port.attr.guid, port.attr.link_state, port.attr.lid);
//!     }
//! }
//! # Ok::<(), ibal::Error>(())
//! ```
//!
//! # Lifetimes
//!
//! Every object is destroyed when it is dropped, and keeps alive what it was made from or uses, so they can
//! be dropped in any order. [`Adapter::close`] and the `destroy` methods end an object at once instead,
//! together with everything that depends on it. Calls on those dependants then fail.
//!
//! All objects can be shared between threads.
//!
//! # Waiting
//!
//! A method that waits takes a timeout, and most have a twin that ends in `_async`. Those futures are `Send`, need no
//! particular runtime and take no thread each. An [`EventStream`] lets one thread or task wait for everything at once.

#![deny(missing_docs)]
// These macros panic when the stream's reader has left, which would end the user's program.
#![deny(clippy::print_stdout, clippy::print_stderr)]

mod adapter;
mod administrator;
mod buffer;
mod callbacks;
pub mod cm;
mod connect;
mod cq;
pub mod diagnostics;
mod domain;
mod endpoint;
mod error;
mod events;
mod fabric;
mod ibat;
mod instance;
mod io_thread;
mod management;
#[allow(unsafe_code)]
mod memory;
mod monitor;
mod notifier;
mod object;
mod outlet;
mod pcap;
mod pnp;
mod qp;
pub mod roce;
mod session;
mod srq;
mod stream;
mod unread;
mod work;

pub use adapter::Adapter;
pub use administrator::{
    Enrolment, Membership, PendingQuery, ServiceRegistration, SubnetAdministrator,
};
pub use buffer::{Buffer, OwnedBuffer};
pub use connect::{Connection, ConnectionSettings};
pub use cq::CompletionQueue;
pub use domain::{AddressVector, ProtectionDomain};
pub use endpoint::Endpoint;
pub use error::{Error, Result};
pub use fabric::{Capture, CapturedPacket};
pub use iba::ibat::IpPort;
pub use iba::mad::sa::requests::{self as sa, Query};
pub use iba::mad::{Address as MadAddress, Claim, Interface, Mode as MadMode};
pub use iba::verbs::*;
pub use iba::{Gid, Guid, ParseIdError, PortNumber, mad};
#[cfg(not(windows))]
pub use ibal_sys::testbed;
pub use ibal_sys::{Attributes, IncomingMad, Payload, PnpNotice, PortInfo, Receive};
pub use ibat::{Route, Unreachable};
pub use instance::{Instance, Partition};
pub use management::{MadEvent, MadService, OutgoingMad, SendId};
pub use memory::{MemoryRegion, MemoryWindow, RegionChange};
pub use outlet::{Event, Source};
pub use pcap::PcapWriter;
pub use pnp::PnpWatch;
pub use qp::{MulticastAttachment, QpBuilder, QueuePair};
pub use srq::SharedReceiveQueue;
pub use stream::EventStream;
pub use work::Work;

/// Locks a mutex whose data is whole between any two statements, so that a panic cannot spoil it.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// A number that a peer cannot guess. The standard library keys its hashers from the system's generator.
fn random() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ())
}
