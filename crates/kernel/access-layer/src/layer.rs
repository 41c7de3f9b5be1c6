//! The access layer as a whole: its threads, adapters and clients.

use core::time::Duration;

use complib_kmode::mem::{Arc, Tag};
use complib_kmode::{Passive, Work, Worker};
use verbs::{Adapter, Guid, OrNoMemory, PortNumber, Result};

use crate::ibat::Ibat;
use crate::mad::{Port, Ports};
use crate::object::Accounts;
use crate::pnp::Pnp;
use crate::stable_list::StableList;
use crate::{Device, cm, ioc};

/// The settings that the registry can change.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// How often ports are checked for changes that raised no event. Zero turns that off.
    pub poll_interval: Duration,
    /// How much memory the regions of one process may lock.
    pub max_locked_bytes: u64,
    /// How much non-paged memory one process may take.
    pub max_queue_bytes: u64,
    /// How much memory all processes together may lock.
    pub max_total_locked_bytes: u64,
    /// How much non-paged memory they may take.
    pub max_total_queue_bytes: u64,
    /// How I/O units are found.
    pub discovery: ioc::Config,
}

impl Default for Config {
    /// With no bound for all processes together.
    fn default() -> Self {
        Self {
            poll_interval: Duration::from_secs(20),
            max_locked_bytes: 4 << 30,
            max_queue_bytes: 1 << 30,
            max_total_locked_bytes: u64::MAX,
            max_total_queue_bytes: u64::MAX,
            discovery: ioc::Config::default(),
        }
    }
}

impl Config {
    /// The defaults for a machine with so many bytes of memory. Processes can take half of them from Windows.
    pub fn for_machine(memory: u64) -> Self {
        Self {
            max_total_locked_bytes: memory / 8 * 3,
            max_total_queue_bytes: memory / 8,
            ..Self::default()
        }
    }
}

/// The access layer. A driver has one, for all its adapters.
pub struct AccessLayer {
    /// What each process has taken.
    pub accounts: Accounts,
    /// The network interfaces that are tied to ports.
    pub ibat: Ibat,
    pub(crate) pnp: Arc<Pnp>,
    pub(crate) ports: Ports,
    pub(crate) cm: Arc<cm::Manager>,
    /// Unlike PnP's list, this has an adapter until its last object has ended.
    attached: StableList<(Arc<Device>, Arc<dyn Adapter>)>,
    /// Finishes asynchronous destroys. It is not the PnP thread, since a destroy may wait for a PnP callback.
    pub(crate) destroyer: Worker,
    /// Takes the events of connectors whose front end has no thread of its own.
    cm_thread: Worker,
}

impl AccessLayer {
    /// Starts the threads. [`stop`](Self::stop) must follow.
    pub fn start(passive: Passive, config: Config) -> Result<Arc<Self>> {
        let thread = |name| Worker::start(passive, name, 1).or_no_memory();
        let sweeps = config.discovery.sweeps != ioc::Sweeps::Never;
        let sweeper = sweeps.then(|| thread("AL_IOC")).transpose()?;
        let discovery = ioc::Discovery::try_new(config.discovery, sweeper)?;
        let accounts = Accounts::try_new(config)?;
        let layer = Self {
            ports: Ports::try_new(thread("AL_MAD")?, accounts.for_peers()?)?,
            accounts,
            ibat: Ibat::new(),
            pnp: Pnp::try_new(thread("AL_PNP")?, config.poll_interval, discovery)?,
            cm: cm::Manager::try_new()?,
            attached: StableList::new(),
            destroyer: thread("AL_OBJ")?,
            cm_thread: thread("AL_CM")?,
        };
        let layer = Arc::try_new(Tag::new(b"IbAl"), layer).or_no_memory()?;
        Pnp::schedule_poll(&layer.pnp);
        layer.pnp.discovery.start(&layer);
        Ok(layer)
    }

    /// Ends the threads, once every adapter is removed and every file and instance is closed.
    pub fn stop(&self, passive: Passive) {
        self.pnp.discovery.stop(passive);
        self.ibat.stop(passive);
        self.destroyer.stop(passive);
        self.cm_thread.stop(passive);
        self.ports.thread.stop(passive);
        self.pnp.stop(passive);
    }

    /// Puts an adapter to use, and returns once the PnP registrations have been told.
    pub fn add_adapter(&self, passive: Passive, adapter: Arc<dyn Adapter>) -> Result<Arc<Device>> {
        let device = Device::attach(passive, &self.pnp, adapter.clone())?;
        (self.attached.add(passive, (device.clone(), adapter)))
            .and_then(|()| self.put_to_use(passive, &device))
            .inspect_err(|_| self.release(passive, &device))?;
        Ok(device)
    }

    fn put_to_use(&self, passive: Passive, device: &Arc<Device>) -> Result<()> {
        self.ports.add(passive, device)?;
        cm::Agents::start(passive, self, device)?;
        Pnp::announce(&self.pnp, passive, device)
            .inspect_err(|_| self.cm.remove_adapter(passive, device.guid()))
    }

    /// Tells the PnP registrations, and then ends every object on the adapter. It waits for no process.
    ///
    /// Verbs on the old handles fail from then on, even if the adapter is added again. Destroying them succeeds.
    pub fn remove_adapter(&self, passive: Passive, device: &Arc<Device>) {
        Pnp::withdraw(&self.pnp, passive, device);
        self.cm.remove_adapter(passive, device.guid());
        self.release(passive, device);
    }

    fn release(&self, passive: Passive, device: &Arc<Device>) {
        self.ports.remove(passive, device);
        device.detach(passive);
        self.attached.sweep(passive, |(other, _)| !Arc::ptr_eq(other, device));
    }

    /// Has `work` run on the connection manager's thread, at passive level. All processes share that thread, so
    /// `work` may wait for an adapter but never for a process or a peer. This works at dispatch level.
    pub fn queue_cm_work<W: Work>(&self, work: &Arc<W>) {
        self.cm_thread.queue(work);
    }

    /// Whether an adapter still locks pages of the process with this ID, for an object that it refused to destroy.
    pub fn locks_pages_of(&self, passive: Passive, process: u64) -> bool {
        let locks = |adapter: &dyn Adapter| adapter.locks_pages_of(passive, process);
        self.attached.find(passive, |(_, adapter)| locks(&**adapter).then_some(())).is_some()
    }

    /// The first answer that `test` gives, trying the adapters in the order that they were added.
    pub fn find_device<R>(
        &self,
        passive: Passive,
        test: impl FnMut(&Arc<Device>) -> Option<R>,
    ) -> Option<R> {
        self.pnp.devices.find(passive, test)
    }

    /// The adapter with this node GUID.
    pub fn device(&self, passive: Passive, guid: Guid) -> Option<Arc<Device>> {
        self.find_device(passive, |device| (device.guid() == guid).then(|| device.clone()))
    }

    /// The management of the port with this GUID. This works at dispatch level.
    pub fn mad_port(&self, guid: Guid) -> Option<Arc<Port>> {
        self.ports.find(guid)
    }

    /// The management of every port.
    pub fn mad_ports(&self) -> impl Iterator<Item = Arc<Port>> {
        self.ports.iter()
    }

    /// The adapter that has the port with this GUID, and the port's number.
    pub fn port(&self, passive: Passive, guid: Guid) -> Option<(Arc<Device>, PortNumber)> {
        self.find_device(passive, |device| {
            let number =
                device.attributes().ports.iter().find(|port| port.attr.guid == guid)?.attr.number;
            Some((device.clone(), number))
        })
    }
}
