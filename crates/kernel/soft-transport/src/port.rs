//! What the transport needs of a wire.

use complib_kmode::Passive;
use verbs::{Gid, Mtu, Result};

use crate::{Ingress, Packet, PkeyTable};

/// A port's place in the list that its [`SoftTransport`](crate::SoftTransport) was made with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortId(pub u8);

/// One end of a wire. A method that takes no [`Passive`] may be called at dispatch level, on several processors at once.
pub trait Port: Send + Sync {
    /// The source LID of a packet that is sent with these path bits.
    fn lid(&self, path_bits: u8) -> u16;

    /// The path bits of `lid`, if it is one of this port's.
    fn path_bits(&self, lid: u16) -> Option<u8>;

    /// The source GID.
    fn gid(&self) -> Gid;

    /// The partitions that the port is in.
    fn pkeys(&self) -> &PkeyTable;

    /// Whether it is RoCEv2 over IPv4: GIDs address its packets, and it loses those that it has no room for. All ports of
    /// a device agree.
    fn is_roce(&self) -> bool {
        false
    }

    /// The most payload in one packet.
    fn mtu(&self) -> Mtu {
        Mtu::Bytes4096
    }

    /// Precedes each attachment to a group, for a port that has to ask for the group's packets.
    fn join(&self, _: Passive, _group: Gid) -> Result<()> {
        Ok(())
    }

    /// Undoes one [`join`](Self::join).
    fn leave(&self, _: Passive, _group: Gid) {}

    /// The most payload that the port takes as one [burst](Packet::count). With 0 it gets single packets.
    fn max_burst_bytes(&self) -> u32 {
        0
    }

    /// Sends a packet. Its payload is only lent: a port that sends later copies it.
    ///
    /// A port that delivers within this call does so through `ingress`.
    fn transmit(
        &self,
        packet: &Packet<'_>,
        origin: Origin,
        ingress: &mut Ingress<'_>,
    ) -> Transmitted;
}

/// What a port knows of a packet beyond its bytes.
#[derive(Clone, Copy, Default)]
pub struct Origin {
    /// The QP that sends it. The headers of a connected QP's packet do not say that.
    pub qp: Option<u32>,
    /// 0, or the value in the [`Transmitted::Partly`] that this packet last got.
    pub resume: u64,
}

/// What a port has done with a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transmitted {
    /// The packet is on its way, or is lost.
    Taken,
    /// Nothing. The port must later call [`SoftTransport::wake`](crate::SoftTransport::wake), until when the QP
    /// waits.
    Busy,
    /// A multicast has reached only some members. The QP transmits it again, with this as [`Origin::resume`].
    Partly(u64),
}
