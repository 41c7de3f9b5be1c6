//! An adapter that is in use: the original's `CI_CA`.

use complib_kmode::mem::{Arc, Tag};
use complib_kmode::sync::{Rundown, RundownGuard, SpinLock};
use complib_kmode::trace::{AL_DBG_ERROR, AL_DBG_MGR};
use complib_kmode::{Passive, trace_error, trace_info, unsize};
use verbs::{
    Adapter, Attributes, CaAttr, EventSink, Field, Guid, OrNoMemory, OrRefuse, PortNumber, Result,
    Status,
};

use crate::ioc::{Findings, Target};
use crate::object::Ref;
use crate::pnp::{AsyncEvents, Pnp, PnpState};
use crate::resource::{Ca, Places};
use crate::stable_list::StableList;

const TAG: Tag = Tag::new(b"IbDv");

/// One adapter, from its addition to its removal. An adapter that returns is a new device.
pub struct Device {
    adapter: Rundown<Arc<dyn Adapter>>,
    limits: CaAttr,
    pub(crate) is_software: bool,
    pub(crate) places: Places,
    /// What PnP registrations were last told.
    snapshot: SpinLock<Arc<Attributes>>,
    pub(crate) opens: StableList<Ref<Ca>>,
    pub(crate) async_events: Arc<AsyncEvents>,
    pub(crate) pnp_state: PnpState,
    /// The I/O units that it reaches.
    pub(crate) findings: Findings,
    /// Its own controllers.
    pub(crate) target: Target,
}

impl Device {
    pub(crate) fn attach(
        passive: Passive,
        pnp: &Arc<Pnp>,
        adapter: Arc<dyn Adapter>,
    ) -> Result<Arc<Self>> {
        let async_events = AsyncEvents::try_new(pnp)?;
        let sink = async_events.clone();
        adapter.attach(passive, unsize!(sink => dyn EventSink))?;
        let device = snapshot(passive, &*adapter).and_then(|snapshot| {
            let device = Self {
                adapter: Rundown::new(adapter.clone()),
                limits: snapshot.ca,
                is_software: adapter.fabric().is_some(),
                places: Places::new(&snapshot.ca, adapter.fabric().is_some()),
                snapshot: SpinLock::new(snapshot),
                opens: StableList::new(),
                async_events,
                pnp_state: PnpState::new(),
                findings: Findings::new(),
                target: Target::new(),
            };
            Arc::try_new(TAG, device).or_no_memory()
        });
        device.inspect_err(|_| adapter.detach(passive))
    }

    /// Ends every object on the adapter and lets go of it. The PnP thread no longer knows the device.
    pub(crate) fn detach(&self, passive: Passive) {
        // Opening holds the adapter, so the list is complete after this.
        let Some(adapter) = self.adapter.take(passive) else { return };
        for open in self.opens.walk(passive).rev() {
            open.revoke(passive);
        }
        self.opens.sweep(passive, |_| false);
        adapter.detach(passive);
        trace_info!(AL_DBG_MGR, "adapter {:016x} has left", self.guid().get());
    }

    /// The node GUID.
    pub fn guid(&self) -> Guid {
        self.limits.guid
    }

    /// The adapter's identity and limits, as they were when it was added.
    pub fn limits(&self) -> &CaAttr {
        &self.limits
    }

    /// The attributes as PnP last reported them. The ports never change in number or GUID.
    pub fn attributes(&self) -> Arc<Attributes> {
        self.snapshot.with(|snapshot| snapshot.clone())
    }

    /// The adapter, which cannot leave until the result is dropped.
    pub fn adapter(&self) -> Result<RundownGuard<'_, Arc<dyn Adapter>>> {
        self.adapter.acquire().ok_or(Status::InvalidCaHandle)
    }

    /// Has the PnP thread look for changes to the ports.
    pub fn poll(&self) {
        self.async_events.request_query();
    }

    /// Whether the two have one node GUID, or a port GUID in common.
    pub(crate) fn shares_guid_with(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.attributes(), other.attributes());
        let is_theirs = |guid| theirs.ports.iter().any(|port| port.attr.guid == guid);
        self.guid() == other.guid() || ours.ports.iter().any(|port| is_theirs(port.attr.guid))
    }

    pub(crate) fn check_port(&self, port: PortNumber) -> Result<()> {
        let ports = self.snapshot.with(|snapshot| snapshot.ports.len() as u8);
        Field::Port.at_most(port.get(), ports, Status::InvalidPort).or_refuse().map(drop)
    }

    /// Queries the adapter again, and gives the attributes before and after.
    pub(crate) fn refresh(&self, passive: Passive) -> Result<(Arc<Attributes>, Arc<Attributes>)> {
        let (old, new) = (self.attributes(), snapshot(passive, &**self.adapter()?)?);
        if !old
            .ports
            .iter()
            .map(|port| port.attr.guid)
            .eq(new.ports.iter().map(|port| port.attr.guid))
        {
            trace_error!(
                AL_DBG_ERROR,
                "adapter {:016x} now reports other ports",
                self.guid().get()
            );
            return Err(Status::InvalidSetting);
        }
        self.snapshot.with(|snapshot| *snapshot = new.clone());
        Ok((old, new))
    }
}

fn snapshot(passive: Passive, adapter: &dyn Adapter) -> Result<Arc<Attributes>> {
    let attributes = adapter.query(passive, None)?;
    let ports = &attributes.ports;
    let sound = |(index, port): (usize, &verbs::PortInfo)| {
        port.attr.number.index() == index
            && !ports.iter().take(index).any(|earlier| earlier.attr.guid == port.attr.guid)
    };
    if attributes.ca.guid != adapter.guid()
        || ports.is_empty()
        || !ports.iter().enumerate().all(sound)
    {
        trace_error!(
            AL_DBG_ERROR,
            "adapter {:016x} reports an impossible GUID or port list",
            adapter.guid().get()
        );
        return Err(Status::InvalidSetting);
    }
    Arc::try_new(TAG, attributes).or_no_memory()
}
