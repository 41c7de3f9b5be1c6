//! Channel adapters.

use std::sync::Arc;
use std::time::Duration;

use iba::mad::perf::{self, PerfMad, PortCounters};
use iba::mad::smp::{self, Smp};
use iba::mad::{Attribute, Class, Header, Mad, Method, overlay, overlay_mut};
use iba::verbs::{AsyncEvent, CaAttr, Port, PortModify, Status};
use iba::{Gid, Guid, PortNumber};
use ibal_abi::attr_block::View;
use ibal_abi::request::{self, CloseCa, LocalMad, ModifyCa, OpenCa, QueryCa};
use ibal_abi::{HasStatus, Request};
use zerocopy::transmute;

use crate::callbacks::Events;
use crate::object::{Links, Object};
use crate::session::{Session, address_of, failed};
use crate::{Error, Result};

/// A port with its GID and P_Key tables.
pub type PortInfo = Port<Vec<Gid>, Vec<u16>>;

/// Everything that an adapter reports about itself at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attributes {
    /// Identity and limits.
    pub ca: CaAttr,
    /// The page sizes that the adapter can map.
    pub page_sizes: Vec<u32>,
    /// The ports, in order from 1.
    pub ports: Vec<PortInfo>,
    /// What the adapter's own driver adds.
    pub vendor_data: Vec<u8>,
}

impl Attributes {
    pub(crate) fn parse(block: &[u8], base: u64) -> Result<Self, Status> {
        let view = View::new(block, base)?;
        let ports = view.ports()?.map(|port| {
            let Port { attr, gids, pkeys } = port?;
            Ok(Port {
                attr,
                gids: gids.to_vec(),
                pkeys: pkeys.iter().map(|pkey| pkey.get()).collect(),
            })
        });
        Ok(Self {
            ca: view.ca()?,
            page_sizes: view.page_sizes()?.collect(),
            ports: ports.collect::<Result<_, Status>>()?,
            vendor_data: view.vendor_data()?.to_vec(),
        })
    }
}

/// An open channel adapter.
pub struct Adapter {
    pub(crate) object: Arc<Object>,
    guid: Guid,
    events: Events,
}

impl Adapter {
    pub(crate) fn open(session: &Arc<Session>, guid: Guid) -> Result<Self> {
        let events = Events::new(session);
        let input = request::OpenCaIn {
            guid: guid.get().into(),
            context: events.context(),
            ..Default::default()
        };
        let handle = session.main.verb::<OpenCa>(&input)?.h_ca;
        Ok(Self { object: Object::new::<CloseCa>(session, handle, Links::default()), guid, events })
    }

    /// The node GUID.
    pub fn guid(&self) -> Guid {
        self.guid
    }

    /// The present attributes of the adapter and its ports.
    pub fn query(&self) -> Result<Attributes> {
        // The block holds pointers, so the driver wants it aligned as they are.
        let mut block = vec![0_u64; 512];
        loop {
            let (base, byte_cnt) = (address_of(block.as_mut_ptr()), size_of_val(&*block) as u32);
            let input = request::QueryCaIn {
                h_ca: self.object.handle,
                byte_cnt,
                p_ca_attr: base,
                ..Default::default()
            };
            let output = self.object.file().request::<QueryCa>(&input)?;
            match output.status() {
                Err(Status::InsufficientMemory) if output.byte_cnt > byte_cnt => {
                    block.resize((output.byte_cnt as usize).div_ceil(size_of::<u64>()), 0);
                }
                Err(status) => return Err(failed::<QueryCa>(status)),
                Ok(()) => {
                    let block = zerocopy::IntoBytes::as_bytes(&*block);
                    return Attributes::parse(block, base)
                        .map_err(|_| Error::BadAnswer(QueryCa::NAME));
                }
            }
        }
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
        let input = request::ModifyCaIn {
            h_ca: self.object.handle,
            port_num: port.get(),
            ca_mod: change.mask.bits(),
            port_attr_mod: change.into(),
            ..Default::default()
        };
        self.object.file().verb::<ModifyCa>(&input).map(drop)
    }

    /// Puts a Get request to one of a port's own management agents, and gives the response.
    pub fn local_mad(&self, port: PortNumber, request: &Mad) -> Result<Mad> {
        if request.header.method != Method::GET {
            return Err(Error::InvalidArgument("a port's own agents are asked only with Get"));
        }
        let (h_ca, port_num) = (self.object.handle, port.get());
        let input = request::LocalMadIn {
            h_ca,
            port_num,
            mad_in: transmute!(*request),
            ..Default::default()
        };
        let output = self.object.file().verb::<LocalMad>(&input).map_err(|error| match error {
            // As in the original, a bad handle gets no output at all.
            Error::BadAnswer(_) => failed::<LocalMad>(Status::InvalidCaHandle),
            other => other,
        })?;
        let response: Mad = transmute!(output.mad_out);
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

    /// The next event about the adapter or its ports, or `None` if there is none within `timeout`.
    ///
    /// Each object keeps its latest 1,024 unread events.
    pub fn next_event(&self, timeout: Duration) -> Option<AsyncEvent> {
        self.events.next(timeout)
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
