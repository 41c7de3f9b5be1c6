//! What a peer's REQ or LAP proposes, as the records of both connection interfaces give it.

use iba::mad::cm::{Req, ReqPath, transport};
use iba::mad::sa::{PathRecord, Selected, Selector};
use ibal_abi::Be16;
use verbs::QpType;

pub(crate) fn qp_type(req: &Req) -> QpType {
    match req.transport() {
        transport::UC => QpType::UnreliableConnected,
        _ => QpType::ReliableConnected,
    }
}

pub(crate) fn primary_path(req: &Req) -> PathRecord {
    path_back(&req.primary, req.pkey, req.mtu())
}

/// Zeros if there is none.
pub(crate) fn alternate_path(req: &Req) -> PathRecord {
    match req.alternate.ends.local_lid.get() {
        0 => PathRecord::default(),
        _ => path_back(&req.alternate, req.pkey, req.mtu()),
    }
}

/// The record of the way back along a path that a peer has sent.
pub(crate) fn path_back(wire: &ReqPath, pkey: Be16, mtu: u8) -> PathRecord {
    let exactly = |value| Selected::new(Selector::Exactly, value);
    let mut path = PathRecord::default();
    (path.dgid, path.sgid) = (wire.ends.local_gid, wire.ends.remote_gid);
    (path.dlid, path.slid) = (wire.ends.local_lid, wire.ends.remote_lid);
    (path.pkey, path.mtu, path.rate) = (pkey, exactly(mtu), exactly(wire.rate()));
    // The timeout covers the way there and back, so its exponent is greater by one.
    path.packet_life = exactly(wire.ack_timeout().saturating_sub(1));
    path.set_path_count(1);
    path.set_service_level(wire.service_level());
    if wire.subnet_local() == 0 {
        path.traffic_class = wire.traffic_class;
        path.set_hop_limit(wire.hop_limit);
        path.set_flow_label(wire.flow_label());
    }
    path
}
