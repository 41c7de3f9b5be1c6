//! The ports that carry management datagrams.

use complib_kmode::mem::{Arc, Vec};
use complib_kmode::sync::{Once, SpinLock};
use complib_kmode::{OrBug, Passive, Worker};
use verbs::{Guid, OrNoMemory, PortAttr, PortNumber, Result, Status, Transport};

use super::special_qp::SpecialQp;
use super::{Agent, Claim, DropCause, Incoming, Interface, Mode, Owner, TAG};
use crate::object::Quotas;
use crate::{Device, sa};

/// A port's management. It is there before PnP reports the port, and until PnP has reported its removal.
pub struct Port {
    /// The adapter.
    pub device: Arc<Device>,
    /// The port's number.
    pub number: PortNumber,
    /// The port's GUID.
    pub guid: Guid,
    subnet: Once<Arc<SpecialQp>>,
    general: Once<Arc<SpecialQp>>,
    pub(crate) sa: Once<Arc<sa::Client>>,
}

impl Port {
    /// Opens an agent, which gets the requests that `claim` names. [`Agent::close`] must follow.
    ///
    /// `receive` runs at up to dispatch level, possibly on several processors at once. A claim that overlaps
    /// another gives `ResourceBusy`.
    pub fn open(
        &self,
        interface: Interface,
        mode: Mode,
        claim: Option<Claim>,
        receive: impl Fn(&Arc<Agent>, Incoming) + Send + Sync + 'static,
    ) -> Result<Arc<Agent>> {
        self.open_for(Owner::Driver, interface, mode, claim, receive)
    }

    pub(crate) fn open_for(
        &self,
        owner: Owner,
        interface: Interface,
        mode: Mode,
        claim: Option<Claim>,
        receive: impl Fn(&Arc<Agent>, Incoming) + Send + Sync + 'static,
    ) -> Result<Arc<Agent>> {
        let special_qp = self.special_qp(interface).ok_or(Status::Unsupported)?;
        Agent::open(special_qp, owner, mode, claim, receive)
    }

    /// Whether the port has this QP. One that carries Ethernet has no QP0.
    pub fn has(&self, interface: Interface) -> bool {
        self.special_qp(interface).is_some()
    }

    /// How many datagrams have been dropped for `cause`. Only the software adapter tells of those that it drops.
    pub fn dropped(&self, cause: DropCause) -> u64 {
        let adapter = self.device.adapter().ok();
        let below = adapter.and_then(|it| it.fabric()?.dropped_mads(self.number, cause).ok());
        self.special_qps().map(|qp| qp.dropped(cause)).chain(below).sum()
    }

    pub(super) fn special_qp(&self, interface: Interface) -> Option<&Arc<SpecialQp>> {
        match interface {
            Interface::Subnet => self.subnet.get(),
            Interface::General => self.general.get(),
        }
    }

    fn special_qps(&self) -> impl Iterator<Item = &Arc<SpecialQp>> {
        self.general.get().into_iter().chain(self.subnet.get())
    }

    fn start(&self, passive: Passive, transport: Transport, ports: &Ports) -> Result<()> {
        let start = |interface, slot: &Once<_>| {
            let qp = SpecialQp::start(passive, &self.device, self.number, interface, None, ports);
            let qp = match qp {
                // The adapter still serves for verbs.
                Err(Status::Unsupported) => return Ok(()),
                started => started?,
            };
            if let Err(qp) = slot.set(qp).or_bug("a special QP is started twice") {
                SpecialQp::stop(&qp, passive);
                return Err(Status::Error);
            }
            Ok(())
        };
        start(Interface::General, &self.general)?;
        if transport == Transport::InfiniBand && self.has(Interface::General) {
            start(Interface::Subnet, &self.subnet)?;
            let client = sa::Client::open(self)?;
            self.sa.set(client).or_bug("a port has two SA clients").or(Err(Status::Error))?;
        }
        Ok(())
    }
}

/// The ports of all adapters.
pub(crate) struct Ports {
    /// The `AL_MAD` thread. Nothing that runs on it waits for a client.
    pub(crate) thread: Arc<Worker>,
    pub(super) peers: Arc<Quotas>,
    ports: SpinLock<Vec<Arc<Port>>>,
}

impl Ports {
    pub(crate) fn try_new(thread: Worker, peers: Arc<Quotas>) -> Result<Self> {
        let thread = Arc::try_new(TAG, thread).or_no_memory()?;
        Ok(Self { thread, peers, ports: SpinLock::new(Vec::new(TAG)) })
    }

    /// Starts the adapter's ports. [`remove`](Self::remove) must follow, even after a failure.
    pub(crate) fn add(&self, passive: Passive, device: &Arc<Device>) -> Result<()> {
        for port in device.attributes().ports.iter() {
            let PortAttr { number, guid, transport, .. } = port.attr;
            let (subnet, general, sa) = (Once::new(), Once::new(), Once::new());
            let port = Port { device: device.clone(), number, guid, subnet, general, sa };
            let port = Arc::try_new(TAG, port).or_no_memory()?;
            self.ports.with(|ports| ports.try_push(port.clone())).or_no_memory()?;
            port.start(passive, transport, self)?;
        }
        Ok(())
    }

    pub(crate) fn remove(&self, passive: Passive, device: &Arc<Device>) {
        let take = |ports: &mut Vec<Arc<Port>>| {
            ports.remove(ports.iter().rposition(|port| Arc::ptr_eq(&port.device, device))?)
        };
        while let Some(port) = self.ports.with(take) {
            for qp in port.special_qps() {
                SpecialQp::stop(qp, passive);
            }
        }
    }

    /// Every port. One that comes or goes meanwhile can make it miss another.
    pub(crate) fn iter(&self) -> impl Iterator<Item = Arc<Port>> {
        (0..).map_while(|index: usize| self.ports.with(|ports| ports.get(index).cloned()))
    }

    pub(crate) fn find(&self, guid: Guid) -> Option<Arc<Port>> {
        self.ports.with(|ports| ports.iter().find(|port| port.guid == guid).cloned())
    }
}
