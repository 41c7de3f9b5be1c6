//! One adapter: the transport's verbs, with the fabric's ports and agents.

use complib_kmode::Passive;
use complib_kmode::mem::{Arc, Box, Vec};
use iba::mad::DropCause;
use iba::mad::Mad;
use iba::packet::write_crcs;
use soft_link::{AdapterSink, Recorder};
use soft_transport::{Device, PortId, SoftTransport};
use verbs::{
    Adapter, Attributes, Ca, Capture, DatagramSource, EventSink, FabricControl, Faults, Guid,
    OrNoMemory, PortModify, PortNumber, Result, Status, Strict, Vendor,
};

use crate::config::VENDOR_ID;
use crate::management::{DEVICE_ID, REVISION, manage};
use crate::network::{Count, LinkId, Totals};
use crate::subnet::Subnet;
use crate::{TAG, limits};

pub struct Hca {
    subnet: Arc<Subnet>,
    index: u8,
    device: Arc<Device>,
}

impl Hca {
    pub fn new(subnet: Arc<Subnet>, transport: Arc<SoftTransport>, index: u8) -> Result<Arc<Self>> {
        let ports = subnet.config.ports;
        let device = Device::new(transport, PortId(index * ports), ports)?;
        Arc::try_new(TAG, Self { subnet, index, device }).or_no_memory()
    }

    fn link(&self, port: PortNumber) -> Result<LinkId> {
        self.subnet.config.link(self.index, port)
    }

    fn sink(&self) -> Option<&AdapterSink> {
        self.subnet.sink(self.index)
    }
}

impl Adapter for Hca {
    fn guid(&self) -> Guid {
        self.subnet.config.guid(Some(self.index), 0)
    }

    fn attach(&self, _: Passive, events: Arc<dyn EventSink>) -> Result<()> {
        self.sink().ok_or(Status::Error)?.attach(events)
    }

    fn detach(&self, passive: Passive) {
        if let Some(sink) = self.sink() {
            sink.detach(passive);
        }
    }

    fn query(&self, passive: Passive, _: Vendor<'_>) -> Result<Attributes> {
        let mut ports = Vec::new(TAG);
        manage(&self.subnet, passive, |agents| {
            (1..=self.subnet.config.ports).filter_map(PortNumber::new).try_for_each(|port| {
                ports
                    .try_push(agents.describe(self.link(port)?, port).or_no_memory()?)
                    .or_no_memory()
            })
        })?;
        limits::attributes(limits::ca_attr(self.guid(), VENDOR_ID, DEVICE_ID, REVISION), ports)
    }

    fn modify_port(&self, passive: Passive, port: PortNumber, change: &PortModify) -> Result<()> {
        let link = self.link(port)?;
        manage(&self.subnet, passive, |agents| agents.modify_port(link, change));
        Ok(())
    }

    fn open(&self, _: Passive, _: Vendor<'_>) -> Result<Box<dyn Ca>> {
        Device::open(&self.device)
    }

    fn local_mad(
        &self,
        passive: Passive,
        port: PortNumber,
        source: Option<&DatagramSource>,
        request: &[u8; 256],
        response: &mut [u8; 256],
    ) -> Result<bool> {
        let link = self.link(port)?;
        *response = *request;
        let mad: &mut Mad = zerocopy::transmute_mut!(response);
        Ok(manage(&self.subnet, passive, |agents| {
            agents.answer_for_adapter(link, mad, source.is_none())
        }))
    }

    fn provider_library(&self) -> [u8; 32] {
        verbs::SOFTWARE_LIBRARY
    }

    fn fabric(&self) -> Option<&dyn FabricControl> {
        Some(self)
    }
}

impl FabricControl for Hca {
    fn set_link(&self, passive: Passive, port: PortNumber, up: bool) -> Result<()> {
        let link = self.link(port)?;
        manage(&self.subnet, passive, |agents| agents.plug(link, up));
        Ok(())
    }

    fn set_faults(&self, passive: Passive, faults: Faults) -> Result<()> {
        let switch = &self.subnet.switch;
        let find_port = |guid| switch.ports().find(|&it| switch.link(it).guid == guid)?.port_id();
        self.subnet.injector.set(passive, faults, find_port)
    }

    fn set_strict(&self, passive: Passive, strict: Option<Strict>) -> Result<()> {
        self.device.transport().set_strict(passive, strict)
    }

    fn strict(&self) -> Option<Strict> {
        self.device.transport().strict.settings()
    }

    fn strict_reports(&self) -> u64 {
        self.device.transport().strict.reports()
    }

    fn dropped_mads(&self, port: PortNumber, cause: DropCause) -> Result<u64> {
        let count = match cause {
            DropCause::NoReceive => Count::MadsWithoutReceive,
            DropCause::Refused => Count::MadsRefused,
            DropCause::Ignored => Count::MadsIgnored,
            _ => return Ok(0),
        };
        Ok(Totals::read(&self.subnet.counters, self.link(port)?).get(count))
    }

    fn capture(&self, _: Passive) -> Result<Box<dyn Capture>> {
        // Nothing between two QPs can damage a packet, so only a capture needs the checksums.
        Recorder::start(&self.subnet.recorder, write_crcs)
    }
}
