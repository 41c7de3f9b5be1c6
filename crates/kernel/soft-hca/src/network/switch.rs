//! What packets need to know of ports and routes. Management writes it, and packets read it without a lock.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU8, AtomicU16, AtomicU64};

use complib_kmode::OrBug;
use complib_kmode::mem::{AllocError, Vec};
use iba::mad::smp::{FIRST_MULTICAST_LID, PortInfo};
use soft_transport::PkeyTable;
use verbs::{Gid, Guid, LinkState};

use super::{LinkId, NO_PORT, PerLink};
use crate::TAG;
use crate::config::Config;
use crate::limits::MAX_GROUPS;

/// An end port, and the state of the switch port that it is cabled to.
pub struct Link {
    pub guid: Guid,
    prefix: AtomicU64,
    lid: AtomicU16,
    path_mask: AtomicU16,
    state: AtomicU8,
    switch_state: AtomicU8,
    pub pkeys: PkeyTable,
}

impl Link {
    /// Makes packets follow `end` and the switch port that faces it.
    pub fn publish(&self, end: &PortInfo, switch_port: &PortInfo) {
        self.prefix.store(end.gid_prefix.get(), Relaxed);
        self.lid.store(end.lid.get(), Relaxed);
        self.path_mask.store((1 << end.lmc()) - 1, Relaxed);
        self.state.store(end.state(), Relaxed);
        self.switch_state.store(switch_port.state(), Relaxed);
    }

    pub fn gid(&self) -> Gid {
        Gid::new(self.prefix.load(Relaxed), self.guid)
    }

    /// Whether `gid` is this port's, in its subnet or link-local.
    pub fn has_gid(&self, gid: Gid) -> bool {
        gid == self.gid() || gid == Gid::new(Gid::DEFAULT_PREFIX, self.guid)
    }

    #[inline]
    pub fn lid_with(&self, path_bits: u8) -> u16 {
        self.lid.load(Relaxed) | (u16::from(path_bits) & self.path_mask.load(Relaxed))
    }

    /// The path bits of `lid`, if it is one of this port's.
    #[inline]
    pub fn path_bits(&self, lid: u16) -> Option<u8> {
        let mask = self.path_mask.load(Relaxed);
        (lid != 0 && lid & !mask == self.lid.load(Relaxed) & !mask).then_some((lid & mask) as u8)
    }

    /// Whether the end port has reached `state`, or INIT for a management packet.
    #[inline]
    pub fn end_is(&self, state: LinkState, management: bool) -> bool {
        self.state.load(Relaxed) >= if management { LinkState::Init } else { state }.to_raw()
    }

    /// As [`Self::end_is`], for the switch port.
    #[inline]
    pub fn switch_port_is(&self, state: LinkState, management: bool) -> bool {
        self.switch_state.load(Relaxed) >= if management { LinkState::Init } else { state }.to_raw()
    }
}

pub struct Switch {
    links: PerLink<Link>,
    /// The exit port of each unicast LID.
    pub unicast: Vec<AtomicU8>,
    /// The highest LID that is forwarded.
    pub unicast_top: AtomicU16,
    /// The exit ports of each multicast LID, with port 1 in bit 0.
    pub multicast: Vec<AtomicU64>,
}

impl Switch {
    #[inline(never)]
    pub fn new(config: &Config) -> Result<Self, AllocError> {
        let link = |id| Link {
            guid: config.port_guid(id),
            prefix: AtomicU64::new(0),
            lid: AtomicU16::new(0),
            path_mask: AtomicU16::new(0),
            state: AtomicU8::new(0),
            switch_state: AtomicU8::new(0),
            pkeys: PkeyTable::default(),
        };
        let links = PerLink::new(config.cables(), link)?;
        let (mut unicast, mut multicast) = (Vec::new(TAG), Vec::new(TAG));
        unicast.try_resize_with(FIRST_MULTICAST_LID.into(), || AtomicU8::new(NO_PORT))?;
        multicast.try_resize_with(MAX_GROUPS, AtomicU64::default)?;
        Ok(Self { links, unicast, unicast_top: AtomicU16::new(0), multicast })
    }

    #[inline]
    pub fn link(&self, id: LinkId) -> &Link {
        &self.links[id]
    }

    /// The port with this number, if the switch has one.
    #[inline]
    pub fn port(&self, number: u8) -> Option<LinkId> {
        (usize::from(number) < self.links.iter().len()).then_some(LinkId(number))
    }

    /// Every port, from the switch's own.
    pub fn ports(&self) -> impl Iterator<Item = LinkId> + Clone + use<> {
        (0..self.links.iter().len() as u8).map(LinkId)
    }

    #[inline]
    pub fn route(&self, lid: u16) -> Option<LinkId> {
        let entry =
            self.unicast.get(usize::from(lid)).filter(|_| lid <= self.unicast_top.load(Relaxed))?;
        self.port(entry.load(Relaxed))
    }

    fn multicast_entry(&self, lid: u16) -> Option<&AtomicU64> {
        self.multicast.get(usize::from(lid.wrapping_sub(FIRST_MULTICAST_LID)))
    }

    /// Makes packets for the multicast `lid` leave by `exits` alone. The switch's own port takes none.
    pub fn set_multicast_route(&self, lid: u16, exits: impl Iterator<Item = LinkId>) {
        let ports = exits.filter_map(LinkId::port_id).fold(0, |ports, port| ports | 1 << port.0);
        if let Some(entry) = self.multicast_entry(lid).or_bug("an MLID is beyond the switch") {
            // One store, so that the ports that stay miss no packet.
            entry.store(ports, Relaxed);
        }
    }

    /// Whether packets for the multicast `lid` leave by `port`.
    pub fn replicates(&self, lid: u16, port: LinkId) -> bool {
        port.0
            .checked_sub(1)
            .zip(self.multicast_entry(lid))
            .is_some_and(|(bit, ports)| ports.load(Relaxed) >> bit & 1 != 0)
    }
}
