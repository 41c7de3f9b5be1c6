//! An adapter as an I/O unit: the controllers that its clients offer.

use complib_kmode::Passive;
use complib_kmode::mem::{Arc, Vec};
use complib_kmode::sync::{Mutex, SpinLock};
use complib_kmode::trace::{AL_DBG_PNP, trace_warn};
use iba::mad::dm::{self, IocProfile, ServiceEntry};
use iba::mad::{Class, Method};
use verbs::{OrNoMemory, PortCapabilities, PortModify, PortModifyMask, PortNumber, Result, Status};

use super::TAG;
use super::agent::{Entry, Table};
use crate::mad::{
    Agent, Allowance, Claim, Destination, DropCause, Incoming, Interface, Mode, Outgoing,
};
use crate::object::{Body, Handle, Instance, Kind, ObjectType, Ref};
use crate::resource::Ca;
use crate::{AccessLayer, Device};

/// How many answers may wait to leave a port.
const MAX_ANSWERS: u32 = 1024;

/// One adapter's part.
pub(crate) struct Target {
    table: SpinLock<Table>,
    /// Open only while a controller is registered, so that a client can otherwise be the agent itself.
    agents: Mutex<Vec<(PortNumber, Arc<Agent>)>>,
}

impl Target {
    pub(crate) const fn new() -> Self {
        Self { table: SpinLock::new(Table::new()), agents: Mutex::new(Vec::new(TAG)) }
    }
}

/// Where a controller is.
#[derive(Clone)]
struct Place {
    layer: Arc<AccessLayer>,
    device: Arc<Device>,
    ioc: Handle,
}

impl Place {
    fn change(&self, change: impl FnOnce(&mut Entry) -> Result<()> + Send) -> Result<()> {
        self.device.target.table.with(|table| {
            change(table.slot(self.ioc).and_then(Option::as_mut).ok_or(Ioc::INVALID)?)
        })?;
        self.layer.rescan_units();
        Ok(())
    }

    /// A port that carries Ethernet gets none: anyone could aim its answers at a forged source.
    fn open_agents(
        &self,
        passive: Passive,
        agents: &mut Vec<(PortNumber, Arc<Agent>)>,
    ) -> Result<()> {
        let claim = Claim::new(Class::DEVICE, dm::CLASS_VERSION, &[Method::GET, Method::SET]);
        for info in self.device.attributes().ports.iter() {
            let port = self.layer.mad_port(info.attr.guid).filter(|it| it.sa.get().is_some());
            let Some(port) = port else { continue };
            agents.try_reserve(1).or_no_memory()?;
            let room = Allowance::try_new(MAX_ANSWERS)?;
            let device = self.device.clone();
            let receive = move |agent: &_, request| answer(&device, agent, &room, &request);
            let agent = port.open(Interface::General, Mode::Default, Some(claim), receive)?;
            agents.push_within_capacity((port.number, agent)).or(Err(Status::Error))?;
            self.advertise(passive, port.number, PortCapabilities::DEV_MGMT)?;
        }
        if agents.is_empty() { Err(Status::Unsupported) } else { Ok(()) }
    }

    fn close_agents(&self, passive: Passive, agents: &mut Vec<(PortNumber, Arc<Agent>)>) {
        for (port, agent) in agents.take().iter() {
            agent.close(passive);
            if let Err(status) = self.advertise(passive, *port, PortCapabilities::empty()) {
                let (port, name) = (port.get(), status.name());
                trace_warn!(AL_DBG_PNP, "port {} still claims device management: {}", port, name);
            }
        }
    }

    fn advertise(
        &self,
        passive: Passive,
        port: PortNumber,
        capabilities: PortCapabilities,
    ) -> Result<()> {
        // An adapter that is leaving has no capabilities to change.
        let Ok(adapter) = self.device.adapter() else { return Ok(()) };
        let change =
            PortModify { mask: PortModifyMask::DEV_MGMT, capabilities, ..PortModify::default() };
        adapter.modify_port(passive, port, &change).map(|()| self.device.poll())
    }
}

fn answer(device: &Device, agent: &Arc<Agent>, room: &Allowance, request: &Incoming) {
    let send = |place| {
        let mut mad = *request.mad();
        device.target.table.with(|table| table.answer(mad.view_mut()));
        let outgoing = Outgoing::new(&mad, Destination::Port(request.reply_address()))?;
        Agent::send(agent, outgoing, move |_| drop(place))
    };
    if room.take(1).is_none_or(|place| send(place).is_err()) {
        agent.discard(DropCause::Unsent);
    }
}

/// A local controller.
pub struct Ioc(Place);

impl Body for Ioc {
    fn release(&self, passive: Passive) {
        let (place, target) = (&self.0, &self.0.device.target);
        let mut agents = target.agents.lock(passive);
        drop(target.table.with(|table| table.slot(place.ioc).map(Option::take)));
        if !target.table.with(|table| table.has_registered()) {
            place.close_agents(passive, &mut agents);
        }
        place.layer.rescan_units();
    }
}

impl Kind for Ioc {
    const TYPE: ObjectType = ObjectType::Ioc;
    const INVALID: Status = Status::InvalidHandle;
    const QUOTA: u32 = 16_384;
    const HAS_CHILDREN: bool = true;
}

/// A service entry of a local controller.
pub struct Service(Place, Handle);

impl Body for Service {
    fn release(&self, _: Passive) {
        // Its controller ends after it, so this finds that.
        _ = self.0.change(|entry| {
            entry.services.retain(|(handle, _)| *handle != self.1);
            Ok(())
        });
    }
}

impl Kind for Service {
    const TYPE: ObjectType = ObjectType::ServiceEntry;
    const INVALID: Status = Status::InvalidHandle;
    const QUOTA: u32 = 65_536;
}

impl Ref<Ca> {
    /// Gives a controller a slot. Peers see it once it is [registered](Ref::register_ioc).
    pub fn create_ioc(&self, profile: &IocProfile) -> Result<Ref<Ioc>> {
        let (ca, instance) = (self.hold()?, self.parent_as::<Instance>().ok_or(Ca::INVALID)?);
        let layer = instance.hold().or(Err(Ca::INVALID))?.layer.clone();
        if profile.ioc_guid == 0 {
            return Err(Status::InvalidGuid);
        }
        ca.create(|ioc| {
            let (ioc, device) = (ioc.handle(), ca.device.clone());
            device.target.table.with(|table| table.add(ioc, profile))?;
            Ok(Ioc(Place { layer, device, ioc }))
        })
    }
}

impl Ref<Ioc> {
    /// Shows the controller to peers. If a client is the device management agent of a port, this gives `ResourceBusy`.
    pub fn register_ioc(&self, passive: Passive) -> Result<()> {
        let ioc = self.hold()?;
        let (place, mut agents) = (&ioc.0, ioc.0.device.target.agents.lock(passive));
        if agents.is_empty() {
            let opened = place.open_agents(passive, &mut agents);
            opened.inspect_err(|_| place.close_agents(passive, &mut agents))?;
        }
        place.change(|entry| {
            entry.is_registered = true;
            Ok(())
        })
    }

    /// Adds a service entry after the others.
    pub fn add_service(&self, service: &ServiceEntry) -> Result<Ref<Service>> {
        let ioc = self.hold()?;
        ioc.create(|object| {
            let handle = object.handle();
            ioc.0.change(|entry| entry.add_service(handle, service))?;
            Ok(Service(ioc.0.clone(), handle))
        })
    }
}
