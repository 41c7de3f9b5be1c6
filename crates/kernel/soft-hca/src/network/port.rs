//! An adapter's port on the fabric, as its transport sees it.

use complib_kmode::mem::Arc;
use soft_transport::{Ingress, Origin, Packet, PkeyTable, Port, Transmitted};
use verbs::Gid;

use super::{Link, LinkId, Transit};
use crate::subnet::Subnet;

/// A burst is copied under spin locks, in 4 us from a cache and in 16 us at 8 GB/s.
const MAX_BURST_BYTES: u32 = 128 * 1024;

/// It delivers within the transmit, so a payload is copied once: from the sender's region to the receiver's.
pub struct FabricPort {
    pub subnet: Arc<Subnet>,
    pub link: LinkId,
}

impl FabricPort {
    #[inline]
    fn end(&self) -> &Link {
        self.subnet.switch.link(self.link)
    }
}

impl Port for FabricPort {
    fn lid(&self, path_bits: u8) -> u16 {
        self.end().lid_with(path_bits)
    }

    fn path_bits(&self, lid: u16) -> Option<u8> {
        self.end().path_bits(lid)
    }

    fn gid(&self) -> Gid {
        self.end().gid()
    }

    fn pkeys(&self) -> &PkeyTable {
        &self.end().pkeys
    }

    fn max_burst_bytes(&self) -> u32 {
        MAX_BURST_BYTES
    }

    fn transmit(
        &self,
        packet: &Packet<'_>,
        origin: Origin,
        ingress: &mut Ingress<'_>,
    ) -> Transmitted {
        Transit::new(&self.subnet, origin, ingress).send(self.link, packet)
    }
}
