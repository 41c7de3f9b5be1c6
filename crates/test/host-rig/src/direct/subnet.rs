//! Software adapters on one switch.

use complib_kmode::host::{Ledger, eventually, passive};
use complib_kmode::mem::Arc;
use soft_hca::{Config, Fabric};
use verbs::{Adapter, PortNumber};

use super::{Events, Host};

/// Starts complib's own threads, with no tracing. Call it before a ledger is opened: their memory is never freed.
pub fn start_complib() {
    let quiet = complib_kmode::Config { debug_level: 0, ..Default::default() };
    complib_kmode::start(passive(), quiet).expect("complib starts");
}

/// A fabric whose adapters are attached. Dropping it checks that no memory is left.
pub struct Subnet {
    fabric: Option<Fabric>,
    /// The adapters, in the order of their GUIDs.
    pub adapters: Vec<Arc<dyn Adapter>>,
    /// Each adapter's events.
    pub events: Vec<Events>,
    /// Counts what this thread and the fabric's allocate.
    pub ledger: Ledger,
}

impl Subnet {
    /// Starts two adapters of two ports, and the built-in subnet manager.
    pub fn start() -> Self {
        Self::with(Config { adapters: 2, ..Config::default() })
    }

    /// Starts any fabric.
    pub fn with(config: Config) -> Self {
        start_complib();
        let ledger = Ledger::open();
        let fabric = Fabric::start(passive(), config).unwrap();
        let adapters: Vec<_> = fabric.adapters().collect();
        let events: Vec<_> = adapters.iter().map(|_| Events::default()).collect();
        for (adapter, events) in adapters.iter().zip(&events) {
            adapter.attach(passive(), events.sink()).unwrap();
        }
        Self { fabric: Some(fabric), adapters, events, ledger }
    }

    /// A new client of a port.
    pub fn host(&self, adapter: usize, port: u8) -> Host {
        Host::open(self.adapters[adapter].clone(), PortNumber::new(port).unwrap())
    }

    /// Port 1 of each of the first two adapters.
    pub fn hosts(&self) -> (Host, Host) {
        (self.host(0, 1), self.host(1, 1))
    }
}

impl Drop for Subnet {
    fn drop(&mut self) {
        for adapter in self.adapters.drain(..) {
            adapter.detach(passive());
        }
        self.fabric.take().unwrap().stop(passive());
        if !std::thread::panicking() {
            eventually("every block is freed", || self.ledger.live_blocks() == 0);
        }
    }
}
