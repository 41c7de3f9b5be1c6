//! Channel adapters.

use std::sync::Arc;

use iba::mad::perf::{self, PerfMad, PortCounters};
use iba::mad::smp::{self, Smp};
use iba::mad::{Attribute, Class, Header, Mad, Method, overlay, overlay_mut};
use iba::verbs::{PortModify, Status};
use iba::{Guid, PortNumber};
use ibal_abi::request::{CloseCa, QueryCa};
use zerocopy::transmute;

use crate::error::failed;
use crate::events::{Events, event_methods};
use crate::object::{Links, Object};
use crate::session::Session;
use crate::{Attributes, Error, PortInfo, Result, Source};

/// An open channel adapter.
pub struct Adapter {
    pub(crate) object: Arc<Object>,
    guid: Guid,
    pub(crate) events: Events,
}

impl Adapter {
    event_methods!("the adapter or its ports");

    pub(crate) fn open(session: &Arc<Session>, guid: Guid) -> Result<Self> {
        let events = Events::new(session, Source::Adapter);
        let handle = session.main.open_ca(guid, events.context())?;
        Ok(Self { object: Object::new::<CloseCa>(session, handle, Links::default()), guid, events })
    }

    /// The node GUID.
    pub fn guid(&self) -> Guid {
        self.guid
    }

    /// The present attributes of the adapter and its ports.
    pub fn query(&self) -> Result<Attributes> {
        Ok(self.object.file().query_ca(self.object.handle)?)
    }

    /// The present attributes of one port.
    pub fn port(&self, port: PortNumber) -> Result<PortInfo> {
        self.query()?
            .ports
            .into_iter()
            .nth(port.index())
            .ok_or(failed::<QueryCa>(Status::InvalidPort))
    }

    /// Changes a port's capabilities or counters.
    pub fn modify_port(&self, port: PortNumber, change: &PortModify) -> Result<()> {
        Ok(self.object.file().modify_port(self.object.handle, port, change)?)
    }

    /// Puts a Get request to one of a port's own management agents, and gives the response.
    pub fn local_mad(&self, port: PortNumber, request: &Mad) -> Result<Mad> {
        if request.header.method != Method::GET {
            return Err(Error::InvalidArgument("a port's own agents are asked only with Get"));
        }
        let response = self.object.file().local_mad(self.object.handle, port, request)?;
        match response.header.status_code() {
            0 => Ok(response),
            status => Err(Error::MadStatus(status)),
        }
    }

    /// What a port tells the subnet manager about itself.
    pub fn port_info(&self, port: PortNumber) -> Result<smp::PortInfo> {
        let request = Smp::new(Method::GET, smp::PortInfo::ID, port.get().into());
        Ok(*overlay(&self.local_mad(port, &transmute!(request))?.view::<Smp>().data))
    }

    /// A port's error and traffic counters.
    pub fn port_counters(&self, port: PortNumber) -> Result<PortCounters> {
        let header =
            Header::new(Class::PERFORMANCE, perf::CLASS_VERSION, Method::GET, PortCounters::ID);
        let mut request = PerfMad { header, ..Default::default() };
        overlay_mut::<PortCounters, _>(&mut request.data).port_select = port.get();
        Ok(*overlay(&self.local_mad(port, &transmute!(request))?.view::<PerfMad>().data))
    }

    /// Closes the adapter now, and destroys everything that was made on it.
    ///
    /// It waits for a running completion callback of the adapter's queues, unless that is the caller.
    pub fn close(self) -> Result<()> {
        let closed = self.object.destroy();
        self.object.session.end_completions(self.object.handle);
        closed
    }
}
