//! What a fabric consists of, and the GUIDs and cables that follow from that.

use core::num::NonZero;

use complib_kmode::OrBug;
use verbs::{Guid, PortNumber, Result, Status};

use crate::network::LinkId;

/// The locally administered OUI that begins every GUID.
pub const VENDOR_ID: u32 = 0x02_1b00;

/// What a fabric consists of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// How many adapters, from 1 to [`MAX_ADAPTERS`](crate::limits::MAX_ADAPTERS).
    pub adapters: u8,
    /// How many ports each has, from 1 to [`MAX_PORTS`](crate::limits::MAX_PORTS).
    pub ports: u8,
    /// Whether the built-in subnet manager runs. Without it, ports wait in INIT for another.
    pub subnet_manager: bool,
    /// Part of every GUID, to tell apart the fabrics of one machine.
    pub instance: u8,
}

impl Default for Config {
    fn default() -> Self {
        Self { adapters: 1, ports: 2, subnet_manager: true, instance: 0 }
    }
}

impl Config {
    /// How many cables the switch has.
    pub(crate) fn cables(&self) -> u8 {
        self.adapters * self.ports
    }

    /// The cable of an adapter's port.
    pub(crate) fn link(&self, adapter: u8, port: PortNumber) -> Result<LinkId> {
        (port.get() <= self.ports)
            .then(|| LinkId(adapter * self.ports + port.get()))
            .ok_or(Status::InvalidPort)
    }

    /// The adapter and port at the end of a cable. `None` for the switch's own port.
    pub(crate) fn end_of(&self, link: LinkId) -> Option<(u8, PortNumber)> {
        let index = link.0.checked_sub(1)?;
        let ports = NonZero::new(self.ports)?;
        Some((index / ports, PortNumber::new(index % ports + 1)?))
    }

    /// The GUID of a port, or of its node if `port` is 0. `None` names the switch.
    pub(crate) fn guid(&self, adapter: Option<u8>, port: u8) -> Guid {
        const BASE: Guid = Guid::new((VENDOR_ID as u64) << 40).unwrap();
        let node = adapter.map_or(0xff, |adapter| u64::from(adapter) + 1);
        let guid = BASE.get() | u64::from(self.instance) << 16 | node << 8 | u64::from(port);
        Guid::new(guid).or_bug("a GUID with our OUI is zero").unwrap_or(BASE)
    }

    /// The GUID of the end port on a link.
    pub(crate) fn port_guid(&self, link: LinkId) -> Guid {
        self.end_of(link)
            .map_or(self.guid(None, 0), |(adapter, port)| self.guid(Some(adapter), port.get()))
    }
}
