//! Management datagrams of every class: requests, answers to what was heard, and segments.

use iba::mad::cm::{
    self, Apr, CommIds, Drep, Dreq, Lap, Message, Mra, Rej, Rep, Req, ReqPath, Rtu,
};
use iba::mad::rmpp::{self, RmppHeader, RmppMad, flags};
use iba::mad::sa::{
    InformInfo, McMemberRecord, MultiPathRecord, NodeRecord, PathRecord, SaMad, ServiceRecord,
};
use iba::mad::smp::{PERMISSIVE_LID, PortInfo, Smp};
use iba::mad::{Attribute, Class, Header, Mad, Method, overlay_mut};
use zerocopy::{IntoBytes, transmute};

use crate::input::Input;
use crate::seen::{BROADCAST, Kind, Port, QKEY, SERVICE_ID, SWITCH_LID, Seen};

/// A vendor class with no RMPP header, and one with.
pub const PLAIN: Class = Class(0x0C);
pub const LONG: Class = Class(0x30);
const M_KEY: u64 = 0x4B;

/// Gives a datagram from a port, perhaps damaged, and the LID that it is for.
pub type Compose = fn(&mut Seen, &mut Input, Port) -> (Mad, u16);

/// One of any class.
pub fn compose(seen: &mut Seen, input: &mut Input, from: Port) -> (Mad, u16) {
    compose_kind(input.below(16), seen, input, from)
}

/// Most often one for the connection manager, and otherwise an SMP, which may change a port.
pub fn compose_for_connections(seen: &mut Seen, input: &mut Input, from: Port) -> (Mad, u16) {
    compose_kind(
        input.pick(&[REQUEST, REQUEST, REPLY, REPLY, REPLY, REPLY, SMP]),
        seen,
        input,
        from,
    )
}

const SMP: u8 = 0;
const REQUEST: u8 = 7;
const REPLY: u8 = 9;

fn compose_kind(kind: u8, seen: &mut Seen, input: &mut Input, from: Port) -> (Mad, u16) {
    let to = seen.own_port(input);
    let any_lid = input.pick(&[to.lid, SWITCH_LID, seen.ports[2].lid]);
    let made = match kind {
        SMP..3 => Some(subnet(input, from, any_lid)),
        3 => Some((performance(input), any_lid)),
        4 | 5 => Some((administration(seen, input, from), SWITCH_LID)),
        6 => None,
        REQUEST..REPLY => Some((connection_request(seen, input, from, to), to.lid)),
        REPLY..12 => connection_reply(seen, input, from, to),
        12 | 13 => answer(seen, input),
        _ => Some(next_segment(seen, input)),
    };
    let (mut mad, lid) = made
        .unwrap_or_else(|| (vendor(input), if any_lid == SWITCH_LID { to.lid } else { any_lid }));
    // Most fields that matter are near the start.
    let reach = input.pick(&[256, 128, 64]);
    input.edits(&seen.words).iter().for_each(|edit| edit.apply(&mut mad.as_mut_bytes()[..reach]));
    seen.said = (mad, lid);
    seen.said
}

fn subnet(input: &mut Input, from: Port, lid: u16) -> (Mad, u16) {
    let method = input.pick(&[
        Method::GET,
        Method::GET,
        Method::SET,
        Method::SET,
        Method::TRAP,
        Method::TRAP_REPRESS,
    ]);
    let attribute = input.pick(&[
        0x15, 0x15, 0x02, 0x10, 0x11, 0x12, 0x14, 0x16, 0x17, 0x18, 0x19, 0x1b, 0x20, 0x31,
    ]);
    let modifier = input.below(5).into();
    let mut smp = Smp::new(method, attribute, input.mostly(modifier));
    smp.m_key.set(input.pick(&[0, M_KEY]));
    if attribute == PortInfo::ID {
        let info: &mut PortInfo = overlay_mut(&mut smp.data);
        info.gid_prefix.set(iba::Gid::DEFAULT_PREFIX);
        (info.lid, info.sm_lid) =
            ((input.mostly(lid.into()) as u16).into(), input.pick(&[SWITCH_LID, from.lid]).into());
        info.set_state(input.pick(&[0, 0, 0, 1, 3, 4]));
        info.set_neighbor_mtu(input.mostly(4) as u8);
        info.set_lmc(input.mostly(0) as u8);
        if input.one_in(8) {
            (info.m_key, info.m_key_lease_seconds) =
                (M_KEY.into(), u16::from(input.below(2)).into());
            info.set_m_key_protection(input.below(4));
        }
    } else {
        input.edits(&[]).iter().for_each(|edit| edit.apply(&mut smp.data));
    }
    if input.any() {
        return (transmute!(smp), lid);
    }
    let hops = [from.number.get(), input.below(6), input.below(3)];
    let mut smp = smp.directed(&hops[..input.pick(&[2, 1, 2, 0, 3])]);
    // The access layer steps the pointer of what a process sends, and nothing does that for a peer.
    smp.set_hop_pointer(input.pick(&[1, 0, 1, 0, 2, 3]));
    (transmute!(smp), PERMISSIVE_LID)
}

fn performance(input: &mut Input) -> Mad {
    let (method, attribute) =
        (input.pick(&[Method::GET, Method::SET]), input.pick(&[0x12, 0x1d, 0x01]));
    let mut mad =
        Mad { header: Header::new(Class::PERFORMANCE, 1, method, attribute), ..Mad::default() };
    // The port, and the counters to clear.
    mad.data[41..44].copy_from_slice(&[input.below(6), input.byte(), input.byte()]);
    mad
}

/// A request to the subnet administrator.
pub fn administration(seen: &Seen, input: &mut Input, from: Port) -> Mad {
    let method =
        input.pick(&[Method::GET_TABLE, Method::GET, Method::SET, Method::SET, Method::DELETE]);
    let other = seen.port(input);
    let mut mad = match input.below(12) {
        0 | 1 | 8 => {
            // Each of these records but the last begins with a LID.
            let record = NodeRecord {
                lid: input.pick(&[SWITCH_LID, other.lid]).into(),
                ..Default::default()
            };
            let mut mad = SaMad::request(method, input.below(8).into(), &record);
            mad.header
                .attribute_id
                .set(input.pick(&[0x11, 0x12, 0x14, 0x15, 0x17, 0x18, 0x20, 0x30, 0x33, 0xf3]));
            mad
        }
        9 => several_paths(seen, input),
        10 | 11 => {
            let mut info = InformInfo::for_trap(input.pick(&[0xffff, 64, 65, 66, 67, 256]));
            info.subscribe = input.pick(&[1, 1, 0, 2]);
            info.set_qp(1);
            SaMad::request(Method::SET, 0, &info)
        }
        2 => {
            let mut path = PathRecord::default();
            (path.sgid, path.dgid) = (from.gid, other.gid);
            (path.slid, path.dlid) = (from.lid.into(), other.lid.into());
            SaMad::request(method, u64::from(input.below(16)) << 2, &path)
        }
        3 | 4 => {
            let service = ServiceRecord {
                id: u64::from(input.below(4)).into(),
                gid: from.gid,
                pkey: 0xFFFF.into(),
                lease_seconds: input.mostly(60).into(),
                ..Default::default()
            };
            SaMad::request(method, input.pick(&[0x77, 7, 0]), &service)
        }
        _ => {
            let mut member = McMemberRecord::default();
            (member.mgid, member.port_gid) = (BROADCAST, from.gid);
            (member.qkey, member.pkey) = (QKEY.into(), 0xFFFF.into());
            match input.below(4) {
                0 => member.mgid = iba::Gid::default(),
                1 => member.mgid.0[15] = input.below(3),
                _ => {}
            }
            member.set_join_state(input.pick(&[1, 1, 2, 4, 7, 8]));
            SaMad::request(method, McMemberRecord::TO_JOIN | McMemberRecord::TO_CREATE, &member)
        }
    };
    mad.header.transaction_id.set(input.below(4).into());
    mad.sa.sm_key.set(input.pick(&[0, 0, 0, 1, 1, 2]));
    if input.one_in(4) {
        mad.sa.component_mask ^= u64::from(input.byte()) << input.below(57);
    }
    transmute!(mad)
}

fn several_paths(seen: &Seen, input: &mut Input) -> SaMad {
    let mut record = MultiPathRecord::default();
    record.gids[..4].fill_with(|| seen.port(input).gid);
    (record.source_count, record.destination_count) =
        (input.mostly(2) as u8, input.mostly(2) as u8);
    // NumbPath.
    record.path[5] = input.below(4);
    let counts = MultiPathRecord::SOURCE_COUNT | MultiPathRecord::DESTINATION_COUNT;
    let mut mad = SaMad::request(Method::GET_MULTI, counts | MultiPathRecord::PATH_COUNT, &record);
    mad.rmpp = RmppHeader::new(rmpp::Kind::DATA, flags::FIRST | flags::LAST, 1, 220);
    if input.one_in(4) {
        mad.rmpp = first_segment(input);
    }
    mad
}

fn vendor(input: &mut Input) -> Mad {
    let header =
        Header::new(input.pick(&[LONG, PLAIN]), 1, input.pick(&[Method::GET, Method::SEND]), 0x10);
    let mut mad = Mad { header, ..Mad::default() };
    mad.header.transaction_id.set(input.below(4).into());
    if header.class == LONG {
        mad.view_mut::<RmppMad>().rmpp = first_segment(input);
    }
    mad
}

fn first_segment(input: &mut Input) -> RmppHeader {
    let (position, length) = input.pick(&[(0, 0), (0, 440), (0, 500), (flags::LAST, 100)]);
    RmppHeader::new(rmpp::Kind::DATA, flags::FIRST | position, 1, input.mostly(length))
}

/// What follows the datagram that was made last, or that one again.
fn next_segment(seen: &Seen, input: &mut Input) -> (Mad, u16) {
    let (mut mad, lid) = seen.said;
    let header = &mut mad.view_mut::<RmppMad>().rmpp;
    if header.version == rmpp::VERSION && header.is_active() {
        let segment = header.segment.get().wrapping_add(input.pick(&[1, 1, 1, 0, 2]));
        let (position, length) = input.pick(&[(0, 0), (flags::LAST, 220), (flags::LAST, 60)]);
        *header = RmppHeader::new(rmpp::Kind::DATA, position, segment, input.mostly(length));
    }
    (mad, lid)
}

/// A response or an acknowledgement to something that was heard.
fn answer(seen: &Seen, input: &mut Input) -> Option<(Mad, u16)> {
    let (mut mad, lid) = input.recent(&seen.heard)?;
    let RmppMad { header, rmpp, .. } = mad.view_mut();
    if rmpp.version == rmpp::VERSION && rmpp.is_active() && !input.one_in(4) {
        header.method.0 ^= Method::RESPONSE_BIT;
        let kind = rmpp::Kind(input.pick(&[2, 2, 2, 2, 2, 3, 4]));
        let segment = input.mostly(rmpp.segment.get());
        *rmpp = RmppHeader::new(kind, 0, segment, input.mostly(segment.wrapping_add(3)));
    } else if header.class.is_subnet() && header.method.is_response() {
        // Writes an attribute back, as a manager does.
        (header.method, header.status) = (Method::SET, 0.into());
    } else {
        header.respond(input.mostly(0) as u16);
        if matches!(header.class, LONG | Class::SUBNET_ADMINISTRATION) {
            *rmpp = if input.any() { first_segment(input) } else { RmppHeader::default() };
        }
    }
    Some((mad, lid))
}

fn path(from: Port, to: Port) -> ReqPath {
    let mut path = ReqPath::default();
    (path.ends.local_lid, path.ends.local_gid) = (from.lid.into(), from.gid);
    (path.ends.remote_lid, path.ends.remote_gid) = (to.lid.into(), to.gid);
    path.set_subnet_local(1);
    path
}

fn connection_request(seen: &Seen, input: &mut Input, from: Port, to: Port) -> Mad {
    let (mut mad, id) = (Mad::default(), u32::from(input.below(8)) + 1);
    let ids = CommIds { local: id.into(), remote: 0.into() };
    let request = cm::compose::<Req>(&mut mad, id.into(), ids);
    (request.service_id, request.ca_guid) = (SERVICE_ID.into(), from.node_guid.into());
    (request.pkey, request.primary) = (0xFFFF.into(), path(from, to));
    if input.any() {
        request.alternate = path(from, seen.own_port(input));
    }
    request.set_qp(input.mostly(0x100 + id));
    request.set_mtu(1);
    request.set_responder_resources(2);
    request.set_initiator_depth(2);
    request.set_local_response_timeout(input.pick(&[20, 0, 8, 31]));
    request.set_remote_response_timeout(input.pick(&[20, 0, 31]));
    request.set_max_retries(input.below(3));
    mad
}

/// Any message of the conversation that a heard message belongs to.
fn connection_reply(seen: &Seen, input: &mut Input, from: Port, to: Port) -> Option<(Mad, u16)> {
    let heard: Vec<_> =
        seen.heard.iter().filter(|it| it.0.header.class == Class::CONNECTION).collect();
    let (heard, lid) = input.recent(&heard)?;
    let (mut ids, transaction) = (CommIds::of(heard).reversed(), heard.header.transaction_id.get());
    if ids.local == 0 {
        ids.local = ids.remote;
    }
    let (qp, expected) = match Message::of(heard)? {
        Message::Req(request) => (request.qp(), 0),
        Message::Rep(reply) => (reply.qp(), 1),
        Message::Dreq(_) => (0, 2),
        Message::Lap(_) => (0, 3),
        _ => (seen.draw(Kind::QpNumber, input) as u32, 4),
    };
    let mut mad = Mad::default();
    match if input.any() { input.below(8) } else { expected } {
        0 => {
            let reply = cm::compose::<Rep>(&mut mad, transaction, ids);
            (reply.ca_guid, reply.responder_resources) = (from.node_guid.into(), 2);
            reply.set_qp(input.mostly(0x100 + qp));
            reply.set_failover(input.below(3));
        }
        1 => _ = cm::compose::<Rtu>(&mut mad, transaction, ids),
        2 => _ = cm::compose::<Drep>(&mut mad, transaction, ids),
        3 => cm::compose::<Apr>(&mut mad, transaction, ids).status.0 = input.mostly(0) as u8,
        4 => {
            let load = cm::compose::<Lap>(&mut mad, transaction, ids);
            load.set_remote_qp(qp);
            load.set_path(&path(from, to));
        }
        5 => cm::compose::<Dreq>(&mut mad, transaction, ids).set_remote_qp(qp),
        6 => {
            let receipt = cm::compose::<Mra>(&mut mad, transaction, ids);
            receipt.set_subject(input.below(3));
            receipt.set_service_timeout(input.byte());
        }
        _ => {
            let refusal = cm::compose::<Rej>(&mut mad, transaction, ids);
            refusal.reason = cm::RejectReason(u16::from(input.below(32)).into());
            refusal.set_subject(input.below(3));
            refusal.set_info_length(input.mostly(8) as u8);
            refusal.info[..8].copy_from_slice(&from.node_guid.to_be_bytes());
        }
    }
    Some((mad, *lid))
}
