//! Runs the kernel crates as ordinary host code, for tests and fuzzers that need no driver binary.
//!
//! A [`Process`] stands in for the driver's edge: it has memory, files and events, and sends ioctls to a
//! [`Rig`]. [`direct`] leaves out the access layer, and calls an adapter itself.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

pub mod direct;
mod logger;
mod memory;
mod process;
mod request;

use access_layer::{AccessLayer, Config, Device};
use al_ioctl::Server;
pub use complib_kmode::host::eventually;
use complib_kmode::host::{Ledger, PATIENCE, passive};
use complib_kmode::mem::Arc;
use verbs::Adapter;

pub use crate::logger::Logger;
pub use crate::memory::AddressSpace;
pub use crate::process::Process;
pub use crate::request::Sent;

/// An access layer and its adapters.
pub struct Rig {
    /// The access layer.
    pub layer: Arc<AccessLayer>,
    /// Its ioctls.
    pub server: Arc<Server>,
    devices: Vec<Arc<Device>>,
    /// Counts what this thread and the access layer's threads allocate.
    pub ledger: Ledger,
}

impl Rig {
    /// Starts an access layer with no adapter.
    pub fn start(config: Config) -> Self {
        let ledger = Ledger::open();
        let layer = AccessLayer::start(passive(), config).expect("start");
        let server = Server::try_new(&layer).expect("start");
        Self { layer, server, devices: Vec::new(), ledger }
    }

    /// Adds an adapter.
    pub fn add(&mut self, adapter: Arc<dyn Adapter>) -> verbs::Result<()> {
        self.devices.push(self.layer.add_adapter(passive(), adapter)?);
        Ok(())
    }

    /// Removes the adapter that was added last, and says whether there was one.
    pub fn remove(&mut self) -> bool {
        self.devices.pop().map(|device| self.layer.remove_adapter(passive(), &device)).is_some()
    }

    /// Removes the adapters and stops the access layer, and gives the ledger for what the caller still holds.
    pub fn stop(mut self) -> Ledger {
        while self.remove() {}
        self.layer.stop(passive());
        self.ledger
    }

    /// Stops, and checks that nothing is left.
    #[track_caller]
    pub fn finish(self) {
        let ledger = self.stop();
        eventually("every block is freed", || ledger.live_blocks() == 0);
    }
}
