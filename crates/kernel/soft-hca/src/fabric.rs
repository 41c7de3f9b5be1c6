//! Starts and stops the adapters and their switch, as one whole.

use complib_kmode::mem::{Arc, Vec, unsize};
use complib_kmode::{OrBug, Passive};
use soft_transport::{Port, PortId, SoftTransport};
use verbs::{Adapter, OrNoMemory, Result, Status};

use crate::TAG;
use crate::adapter::Hca;
use crate::config::Config;
use crate::limits::{MAX_ADAPTERS, MAX_PORTS};
use crate::management::manage;
use crate::network::{FabricPort, LinkId};
use crate::subnet::Subnet;

/// Software adapters whose ports are cabled to one switch.
pub struct Fabric {
    subnet: Arc<Subnet>,
    transport: Arc<SoftTransport>,
    adapters: Vec<Arc<dyn Adapter>>,
}

impl Fabric {
    /// Makes the fabric. With the built-in manager, every port is ACTIVE on return.
    ///
    /// A count outside its limits gives [`Status::InvalidSetting`].
    pub fn start(passive: Passive, config: Config) -> Result<Self> {
        Self::start_with(passive, config, |_, port| port)
    }

    /// As [`Self::start`], but the transport gets what `interpose` puts in front of each of the fabric's ports.
    pub fn start_with(
        passive: Passive,
        config: Config,
        mut interpose: impl FnMut(PortId, Arc<dyn Port>) -> Arc<dyn Port>,
    ) -> Result<Self> {
        if !(1..=MAX_ADAPTERS).contains(&config.adapters)
            || !(1..=MAX_PORTS).contains(&config.ports)
        {
            return Err(Status::InvalidSetting);
        }
        let subnet = Subnet::new(config)?;
        subnet.injector.connect(&subnet);
        let mut ports = Vec::new(TAG);
        for id in (0..config.cables()).map(PortId) {
            let port = FabricPort { subnet: subnet.clone(), link: LinkId::of(id) };
            let port = unsize!(Arc::try_new(TAG, port).or_no_memory()? => dyn Port);
            ports.try_push(interpose(id, port)).or_no_memory()?;
        }
        let transport = SoftTransport::new(&ports).or_no_memory()?;
        let set = subnet.transport.set(Arc::downgrade(&transport));
        set.or_bug("a new subnet has a transport").map_err(|_| Status::Error)?;
        subnet.management.start(passive).or_no_memory()?;
        let mut fabric = Self { subnet, transport, adapters: Vec::new(TAG) };
        manage(&fabric.subnet, passive, |agents| agents.power_on());
        for index in 0..config.adapters {
            let added =
                Hca::new(fabric.subnet.clone(), fabric.transport.clone(), index).and_then(|hca| {
                    fabric.adapters.try_push(unsize!(hca => dyn Adapter)).or_no_memory()
                });
            if let Err(status) = added {
                fabric.stop(passive);
                return Err(status);
            }
        }
        Ok(fabric)
    }

    /// The adapters, in the order of their GUIDs.
    pub fn adapters(&self) -> impl Iterator<Item = Arc<dyn Adapter>> {
        self.adapters.iter().cloned()
    }

    /// The transport of all the adapters. Its ports are theirs, in order.
    pub fn transport(&self) -> &Arc<SoftTransport> {
        &self.transport
    }

    /// Ends the switch's thread and timers. Call it once the adapters are detached.
    pub fn stop(self, passive: Passive) {
        self.subnet.injector.stop();
        self.subnet.management.stop(passive);
    }
}
