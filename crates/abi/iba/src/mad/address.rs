//! Where a datagram goes.

use super::smp::{FIRST_MULTICAST_LID, PERMISSIVE_LID};
use super::{Class, GSI_QKEY};
use crate::PortNumber;
use crate::packet::Grh;
use crate::verbs::{AvAttr, DatagramSource, DatagramTarget, GlobalRoute};

/// The code of 10 Gb/s, WinOFED's rate for a send that names none.
const DEFAULT_RATE: u8 = 3;

/// One of a port's two special QPs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interface {
    /// QP0, the subnet management interface.
    Subnet,
    /// QP1, the general services interface.
    General,
}

impl Interface {
    /// The QP number.
    pub const fn qp(self) -> u32 {
        self as u32
    }

    /// The QP that a class travels on.
    pub const fn of(class: Class) -> Self {
        if class.is_subnet() { Self::Subnet } else { Self::General }
    }
}

/// A QP on some port, and the way there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// The port's LID.
    pub lid: u16,
    /// The QP number.
    pub qp: u32,
    /// The Q_Key.
    pub qkey: u32,
    /// The partition, as an index into the sending port's table.
    pub pkey_index: u16,
    /// The service level.
    pub sl: u8,
    /// The low bits of the source LID.
    pub path_bits: u8,
    /// The rate limit, as a path record encodes it. A process can set it only through an address vector.
    pub static_rate: u8,
    /// The global route, if packets are to carry one.
    pub grh: Option<GlobalRoute>,
}

impl Address {
    /// Whichever port a directed route leads to.
    pub const DIRECTED: Self = Self::subnet(PERMISSIVE_LID);

    /// QP0 of the port with this LID.
    pub const fn subnet(lid: u16) -> Self {
        let static_rate = DEFAULT_RATE;
        Self { lid, qp: 0, qkey: 0, pkey_index: 0, sl: 0, path_bits: 0, static_rate, grh: None }
    }

    /// QP1 of the port with this LID.
    pub const fn general(lid: u16) -> Self {
        Self { qp: 1, qkey: GSI_QKEY, ..Self::subnet(lid) }
    }

    /// The address that an address vector and a datagram's own fields make up.
    pub const fn along(route: &AvAttr, target: DatagramTarget) -> Self {
        Self {
            lid: route.dlid,
            qp: target.remote_qp,
            qkey: target.remote_qkey,
            pkey_index: target.pkey_index,
            sl: route.sl,
            path_bits: route.path_bits,
            static_rate: route.static_rate,
            grh: route.grh,
        }
    }

    /// Where the answer to a datagram goes.
    pub fn back_to(source: &DatagramSource, grh: Option<&Grh>) -> Self {
        let DatagramSource { remote_lid, remote_qp, pkey_index, remote_sl, path_bits, .. } =
            *source;
        let grh = grh.map(|grh| GlobalRoute {
            traffic_class: grh.traffic_class(),
            flow_label: grh.flow_label(),
            hop_limit: u8::MAX,
            src_gid: grh.dgid,
            dest_gid: grh.sgid,
        });
        let base =
            if remote_qp == 0 { Self::subnet(remote_lid) } else { Self::general(remote_lid) };
        Self { qp: remote_qp, pkey_index, sl: remote_sl, path_bits, grh, ..base }
    }

    /// Whether it has neither a LID nor a GID, so that no packet can go there.
    pub const fn is_blank(&self) -> bool {
        self.lid == 0 && self.grh.is_none()
    }

    /// The LID that an answer must come from, if the address names one port.
    pub fn unicast_lid(&self) -> Option<u16> {
        (1..FIRST_MULTICAST_LID).contains(&self.lid).then_some(self.lid)
    }

    /// The address vector for a packet from `port`.
    pub const fn route(&self, port: PortNumber) -> AvAttr {
        let Self { sl, grh, static_rate, path_bits, .. } = *self;
        AvAttr { sl, grh, static_rate, path_bits, ..AvAttr::new(port, self.lid) }
    }

    /// What a work request adds to the address vector.
    pub const fn target(&self) -> DatagramTarget {
        DatagramTarget { remote_qp: self.qp, remote_qkey: self.qkey, pkey_index: self.pkey_index }
    }
}
