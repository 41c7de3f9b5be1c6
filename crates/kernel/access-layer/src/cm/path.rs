//! Paths, as path records, messages and address vectors have them.

use core::time::Duration;

use iba::mad::cm::{self, PathEnds, ReqPath};
use iba::mad::sa::PathRecord;
use iba::mad::smp::FIRST_MULTICAST_LID;
use verbs::{Attributes, AvAttr, GlobalRoute, Mtu, PortInfo, Transport};

use super::event::PeerAddress;
use crate::mad::Address;

const FULL_MEMBER: u16 = 0x8000;

/// A path from one of this adapter's ports.
#[derive(Clone, Copy)]
pub(super) struct Path {
    /// Without the retry counts and the timeout, which belong to the connection.
    pub(super) route: AvAttr,
    pub(super) pkey_index: u16,
    /// The time there and back, as an exponent. On the passive side it includes the peer's delay.
    pub(super) round_trip: u8,
}

/// Why a path cannot be used.
#[derive(Clone, Copy)]
pub(super) enum PathError {
    Gid,
    Lid,
    Partition,
    Mtu,
}

/// The smallest exponent whose time exceeds the sum of the two. An `extra` of 0 is none.
pub(super) fn add_times(time: u8, extra: u8) -> u8 {
    match extra {
        0 => time,
        _ if extra == time => time.saturating_add(2).min(31),
        _ => time.max(extra).saturating_add(1).min(31),
    }
}

impl Path {
    /// The path of a record, and its form in a message.
    pub(super) fn of_record(
        adapter: &Attributes,
        record: &PathRecord,
    ) -> Result<(Self, ReqPath), PathError> {
        let ends = PathEnds {
            local_lid: record.slid,
            remote_lid: record.dlid,
            local_gid: record.sgid,
            remote_gid: record.dgid,
        };
        let round_trip = (record.packet_life.value() + 1).min(31);
        let mut wire = ReqPath::default();
        (wire.ends, wire.traffic_class) = (ends, record.traffic_class);
        wire.hop_limit = record.hop_limit();
        wire.set_flow_label(record.flow_label());
        wire.set_rate(record.rate.value());
        wire.set_service_level(record.service_level());
        wire.set_subnet_local((wire.hop_limit <= 1).into());
        wire.set_ack_timeout(add_times(round_trip, adapter.ca.local_ack_delay));
        let path = Self::new(adapter, &ends, &wire, record.pkey.get(), record.mtu.value())?;
        wire.set_subnet_local(path.route.grh.is_none().into());
        Ok((Self { round_trip, ..path }, wire))
    }

    /// The way back along the path that a peer has proposed.
    pub(super) fn of_message(
        adapter: &Attributes,
        wire: &ReqPath,
        pkey: u16,
        mtu: u8,
    ) -> Result<Self, PathError> {
        let PathEnds { local_lid, remote_lid, local_gid, remote_gid } = wire.ends;
        let ends = PathEnds {
            local_lid: remote_lid,
            remote_lid: local_lid,
            local_gid: remote_gid,
            remote_gid: local_gid,
        };
        Self::new(adapter, &ends, wire, pkey, mtu)
    }

    fn new(
        adapter: &Attributes,
        ends: &PathEnds,
        wire: &ReqPath,
        pkey: u16,
        mtu: u8,
    ) -> Result<Self, PathError> {
        let has_gid = |port: &&PortInfo| port.gids.contains(&ends.local_gid);
        // Unused entries of a GID table have no GUID.
        let port =
            ends.local_gid.guid().and(adapter.ports.iter().find(has_gid)).ok_or(PathError::Gid)?;
        let has_lids = port.attr.transport == Transport::InfiniBand;
        let path_bits = ends.local_lid.get().wrapping_sub(port.attr.lid);
        let lids_fit = port.attr.lid != 0
            && path_bits >> port.attr.lmc.min(7) == 0
            && (1..FIRST_MULTICAST_LID).contains(&ends.remote_lid.get());
        if has_lids && !lids_fit {
            return Err(PathError::Lid);
        }
        Mtu::from_raw(mtu).filter(|mtu| *mtu <= port.attr.mtu).ok_or(PathError::Mtu)?;
        let grh = GlobalRoute {
            traffic_class: wire.traffic_class,
            flow_label: wire.flow_label(),
            hop_limit: wire.hop_limit,
            src_gid: ends.local_gid,
            dest_gid: ends.remote_gid,
        };
        let route = AvAttr {
            sl: wire.service_level(),
            grh: (!has_lids || wire.subnet_local() == 0).then_some(grh),
            static_rate: wire.rate(),
            path_bits: if has_lids { path_bits as u8 } else { 0 },
            path_mtu: mtu,
            ..AvAttr::new(port.attr.number, ends.remote_lid.get())
        };
        let pkey_index = pkey_index(&port.pkeys, pkey).ok_or(PathError::Partition)?;
        Ok(Self { route, pkey_index, round_trip: wire.ack_timeout() })
    }

    /// Whether a QP on `primary` can migrate to this path: it has one P_Key index and one MTU for both.
    pub(super) fn can_replace(&self, primary: &Self) -> bool {
        (self.pkey_index, self.route.path_mtu) == (primary.pkey_index, primary.route.path_mtu)
    }

    /// The time there and back, with a delay at the far end that is given as an exponent.
    pub(super) fn round_trip_plus(&self, delay: u8) -> Duration {
        cm::duration(self.round_trip).saturating_add(cm::duration(delay))
    }

    /// The connection manager at the far end.
    pub(super) fn peer(&self) -> PeerAddress {
        let AvAttr { port, sl, dlid, grh, static_rate, path_bits, .. } = self.route;
        let pkey_index = self.pkey_index;
        let address =
            Address { pkey_index, sl, path_bits, static_rate, grh, ..Address::general(dlid) };
        PeerAddress { port, address }
    }
}

/// The entry for a partition. Full membership is preferred, as two limited members cannot talk.
fn pkey_index(table: &[u16], pkey: u16) -> Option<u16> {
    let position = |wanted: u16| table.iter().position(|entry| *entry == wanted);
    let index = position(pkey | FULL_MEMBER).or_else(|| position(pkey & !FULL_MEMBER))?;
    u16::try_from(index).ok().filter(|_| pkey & !FULL_MEMBER != 0)
}
