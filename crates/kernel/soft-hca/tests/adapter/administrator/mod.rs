//! The records of the built-in subnet administrator.

mod client;
mod events;
mod multicast;
mod multipath;
mod refusals;
mod topology;

use iba::mad::rmpp::{self, Kind, RmppHeader, flags};
use iba::mad::sa::{self, status::*, *};
use iba::mad::{Attribute, ClassPortInfo, Method, overlay, status};
use zerocopy::IntoBytes;

use crate::mads::*;
use crate::prelude::*;
use client::Client;

type Member = McMemberRecord;
const BY_GIDS: u64 = PathRecord::SGID | PathRecord::DGID;
const BROADCAST: Gid = Gid(0xff12_401b_ffff_0000_0000_0000_ffff_ffff_u128.to_be_bytes());

fn between(sgid: Gid, dgid: Gid) -> PathRecord {
    let mut path = PathRecord::default();
    (path.sgid, path.dgid) = (sgid, dgid);
    path
}

#[test]
fn a_path_is_found_by_gids_or_by_lids_and_an_unknown_gid_has_none() {
    let subnet = Subnet::start();
    let (near, far) = subnet.hosts();
    let client = Client::new(&near);
    let unknown = [
        Gid::default(),
        Gid((u128::from(Gid::DEFAULT_PREFIX) << 64).to_be_bytes()),
        Gid([9; 16]),
        Gid([0xff; 16]),
    ];
    for query in unknown
        .into_iter()
        .flat_map(|gid| [between(near.gid(), gid), between(gid, far.gid()), between(gid, gid)])
    {
        assert_eq!(
            (client.one(Method::GET, BY_GIDS, &query), client.table(BY_GIDS, &query)),
            (Err(NO_RECORDS), vec![])
        );
    }
    let path = client.one(Method::GET, BY_GIDS, &between(near.gid(), far.gid())).unwrap();
    assert_eq!(
        (path.slid.get(), path.dlid.get(), path.pkey.get(), path.reversible()),
        (near.lid(), far.lid(), 0xffff, 1)
    );
    assert_eq!([path.mtu.0, path.rate.0, path.packet_life.0], [0x85, 0x87, 0x8c]);
    assert_eq!(client.table(PathRecord::SLID | PathRecord::DLID, &path), [path]);
    assert_eq!(
        (client.table(PathRecord::SGID, &path).len(), client.table(0, &path).len()),
        (5, 25)
    );
    let to_group = || {
        client
            .one(Method::GET, BY_GIDS, &between(near.gid(), BROADCAST))
            .map(|path| path.dlid.get())
    };
    assert_eq!(to_group(), Err(NO_RECORDS));
    client
        .one(Method::SET, Member::TO_JOIN, &member(u128::from_be_bytes(BROADCAST.0), &near, 1))
        .unwrap();
    assert_eq!(to_group(), Ok(0xc000));
    far.set_link(false);
    assert_eq!(client.one(Method::GET, BY_GIDS, &path), Err(NO_RECORDS));
}

#[test]
fn a_path_keeps_to_the_bounds_of_its_query() {
    use Selector::*;
    let subnet = Subnet::start();
    let (near, far) = subnet.hosts();
    let client = Client::new(&near);
    let mut query = between(near.gid(), far.gid());
    for (selector, code, chosen) in [
        (Exactly, 3, Ok(3)),
        (LessThan, 3, Ok(2)),
        (GreaterThan, 3, Ok(5)),
        (GreaterThan, 5, Err(NO_RECORDS)),
    ] {
        query.mtu = Selected::new(selector, code);
        let mask = BY_GIDS | PathRecord::MTU | PathRecord::MTU_SELECTOR;
        assert_eq!(client.one(Method::GET, mask, &query).map(|path| path.mtu.value()), chosen);
    }
    // The fastest rate under 20 Gb/s is 10 Gb/s, whose code is not the one before.
    query.rate = Selected::new(LessThan, 6);
    assert_eq!(
        client
            .one(Method::GET, BY_GIDS | PathRecord::RATE | PathRecord::RATE_SELECTOR, &query)
            .unwrap()
            .rate
            .value(),
        3
    );
    query.pkey.set(0x8001);
    assert_eq!(client.one(Method::GET, BY_GIDS | PathRecord::PKEY, &query), Err(NO_RECORDS));
}

#[test]
fn node_and_port_records_describe_the_whole_subnet() {
    let subnet = Subnet::with(Config { adapters: 16, ports: 4, ..Config::default() });
    let (near, far) = (subnet.host(0, 1), subnet.host(15, 4));
    let client = Client::new(&near);
    let nodes = client.table(0, &NodeRecord::default());
    assert!(nodes.iter().map(|node| node.lid.get()).eq(1..=65));
    let last = nodes[64];
    assert_eq!(
        (last.info.port_guid.get(), last.info.local_port()),
        (far.port_info().attr.guid.get(), 4)
    );
    assert!(last.description.text.starts_with(b"ibbus software adapter 15\0"));
    assert_eq!(client.one(Method::GET, NodeRecord::PORT_GUID, &last), Ok(last));
    assert_eq!(client.one(Method::GET, NodeRecord::NODE_GUID, &last), Err(TOO_MANY_RECORDS));
    assert_eq!(
        client.one(Method::GET, NodeRecord::NODE_GUID, &NodeRecord::default()),
        Err(NO_RECORDS)
    );

    let mut port = PortInfoRecord { lid: far.lid().into(), ..PortInfoRecord::default() };
    let found = client.one(Method::GET, PortInfoRecord::LID, &port).unwrap();
    assert_eq!((found.port, found.info.lid, found.info.state()), (4, port.lid, 4));
    assert_eq!(
        (client.table(0, &port).len(), client.table(0, &PathRecord::default()).len()),
        (129, 65 * 65)
    );
    port.info.capability_mask.set(iba::mad::smp::capability::IS_SM);
    let mut managers = SaMad::request(Method::GET_TABLE, PortInfoRecord::CAPABILITY_MASK, &port);
    managers.header.attribute_modifier.set(1 << 31);
    assert!(
        client.collect::<PortInfoRecord>(&managers).iter().map(|port| port.lid).eq([SWITCH_LID])
    );
}

#[test]
fn a_request_that_cannot_be_served_gets_its_status() {
    let subnet = Subnet::start();
    let host = subnet.host(0, 1);
    let client = Client::new(&host);
    assert_eq!(
        client.one(Method::GET, 0, &ClassPortInfo::default()).unwrap().class_version,
        sa::CLASS_VERSION
    );
    assert_eq!(
        client.one(Method::SET, 0, &PathRecord::default()),
        Err(status::UNSUPPORTED_ATTRIBUTE)
    );
    assert_eq!(
        client.one(Method::GET_TRACE_TABLE, 0, &PathRecord::default()),
        Err(status::UNSUPPORTED_METHOD)
    );
    assert_eq!(
        client.one(Method::GET_MULTI, 0, &PathRecord::default()),
        Err(status::UNSUPPORTED_ATTRIBUTE)
    );
    assert_eq!(client.one(Method::GET_TABLE, 0, &ClassPortInfo::default()), Err(INVALID_REQUEST));
    let mut old = SaMad::request(Method::GET, 0, &PathRecord::default());
    old.header.class_version = 1;
    assert_eq!(client.exchange(&old).header.status, status::BAD_VERSION);
}

#[test]
fn a_burst_larger_than_the_switchs_inbox_loses_no_request() {
    let subnet = Subnet::start();
    let host = subnet.host(0, 1);
    let qp =
        host.endpoint(QpCreate { sq_depth: 4000, rq_depth: 4000, ..qp_size(QpType::Qp1) }, 4000);
    qp.bring_up(ToRtr::default());
    let (buffer, av) = (host.buffer(296), host.av(AvAttr::new(host.port, SWITCH_LID)));
    let request = SaMad::request(Method::GET, 0, &NodeRecord::default());
    for wr_id in 0..4000 {
        qp.receive(wr_id, &[buffer.whole()]);
        qp.post_datagram(wr_id, &*av, (1, iba::mad::GSI_QKEY), Payload::Inline(request.as_bytes()));
    }
    for wr_id in 0..4000 {
        qp.receives.expect(wr_id, Success);
    }
}

#[test]
fn a_table_is_sent_again_until_it_is_acknowledged_and_a_false_ack_aborts_it() {
    let subnet = Subnet::start();
    let host = subnet.host(0, 1);
    let client = Client::new(&host);
    let request = SaMad::request(Method::GET_TABLE, 0, &NodeRecord::default());
    let next_abort = || {
        let mut headers = std::iter::repeat_with(|| client.0.receive().view::<SaMad>().rmpp);
        let abort = headers.find(|rmpp| rmpp.kind != Kind::DATA).unwrap();
        (abort.kind, abort.status)
    };
    for (kind, number, window_end, reason) in [
        (Kind::ACK, 2, 2, rmpp::Status::SEGMENT_TOO_BIG),
        (Kind::ACK, 1, 0, rmpp::Status::WINDOW_TOO_SMALL),
        (Kind(9), 1, 1, rmpp::Status::BAD_KIND),
    ] {
        let first = client.exchange(&request);
        assert_eq!(*client.0.receive().view::<SaMad>(), first);
        client.steer(first, kind, number, window_end);
        assert_eq!(next_abort(), (Kind::ABORT, reason));
    }
    let mut ack = client.exchange(&request);
    ack.header.method = Method::GET_TABLE;
    ack.rmpp = RmppHeader::new(Kind::ACK, 0, 1, 2);
    ack.rmpp.status = rmpp::Status::UNSPECIFIED;
    client.0.send(SWITCH_LID, ack.as_bytes());
    assert_eq!(next_abort(), (Kind::ABORT, rmpp::Status::BAD_STATUS));
    // This one is still under way when the fabric stops.
    client.exchange(&request);
}

fn service(id: u64, host: &Host, lease_seconds: u32) -> ServiceRecord {
    let mut record = ServiceRecord {
        id: id.into(),
        gid: host.gid(),
        key: [7; 16],
        lease_seconds: lease_seconds.into(),
        ..Default::default()
    };
    record.name[..4].copy_from_slice(if id == 1 { b"this" } else { b"that" });
    record
}

#[test]
fn a_service_lasts_until_it_is_deleted_its_lease_ends_or_its_port_goes_down() {
    let subnet = Subnet::start();
    let (near, far) = subnet.hosts();
    let client = Client::new(&near);
    let mask =
        ServiceRecord::SERVICE_ID | ServiceRecord::GID | ServiceRecord::NAME | ServiceRecord::LEASE;
    let services = [
        service(1, &near, u32::MAX),
        service(2, &far, u32::MAX),
        service(3, &near, 0),
        service(4, &near, 9999),
    ];
    services
        .iter()
        .chain(&services)
        .for_each(|service| _ = client.one(Method::SET, mask, service).unwrap());
    let ids = |mask| {
        client.table(mask, &services[1]).iter().map(|service| service.id.get()).collect::<Vec<_>>()
    };
    assert_eq!((ids(0), ids(ServiceRecord::NAME)), (vec![1, 2, 4], vec![2, 4]));
    assert_eq!(
        client.one(Method::GET, ServiceRecord::SERVICE_ID, &services[0]),
        Ok(ServiceRecord { key: [0; 16], ..services[0] })
    );
    assert_eq!(client.one(Method::SET, ServiceRecord::NAME, &services[0]), Err(INVALID_REQUEST));
    client.one(Method::DELETE, mask, &services[0]).unwrap();
    assert_eq!(client.one(Method::DELETE, mask, &services[0]), Err(NO_RECORDS));
    far.set_link(false);
    assert_eq!(ids(0), [4]);
}

fn member(mgid: u128, host: &Host, join_state: u8) -> Member {
    let mut record = Member::default();
    (record.mgid, record.port_gid, record.qkey, record.pkey) =
        (Gid(mgid.to_be_bytes()), host.gid(), 0x0b1b.into(), 0xffff.into());
    record.set_join_state(join_state);
    record
}

#[test]
fn groups_are_joined_created_and_left_with_the_statuses_of_opensm() {
    let subnet = Subnet::start();
    let (near, far) = subnet.hosts();
    let client = Client::new(&near);
    let (join, create) = (|record| client.join(record), |record| client.create(record));
    let leave = |record| client.leave(record).map(drop);
    let (plain, ipoib) = (0xff12 << 112 | 0x1234, 0xff12_401b_ffff << 80 | 1);

    let broadcast = join(member(u128::from_be_bytes(BROADCAST.0), &near, 1)).unwrap();
    assert_eq!(
        (broadcast.mlid.get(), broadcast.qkey.get(), broadcast.port_gid),
        (0xc000, 0x0b1b, near.gid())
    );
    assert_eq!(join(member(plain, &near, 1)), Err(INSUFFICIENT_COMPONENTS));
    let assigned = create(member(0, &near, 1)).unwrap();
    assert_eq!(
        (assigned.mlid.get(), &assigned.mgid.0[..4]),
        (0xc001, &[0xff, 0x12, 0xa0, 0x1b][..])
    );
    for invalid in [
        member(plain, &near, Member::NON_MEMBER),
        member(0xff12_a01b << 96, &near, 1),
        member(0xfe80 << 112, &near, 1),
        broadcast.with(|record| record.port_gid.0[15] = 0x77),
        broadcast.with(|record| record.qkey.set(5)),
        member(ipoib, &near, 1).with(|record| record.qkey.set(5)),
        member(plain, &near, 1).with(|record| record.pkey.set(0x8009)),
    ] {
        assert_eq!(create(invalid), Err(INVALID_REQUEST), "{invalid:?}");
    }
    create(member(ipoib, &far, 1)).unwrap();

    let group = create(member(plain, &near, 1)).unwrap();
    assert_eq!(
        join(member(plain, &far, Member::NON_MEMBER)).map(|joined| joined.mlid),
        Ok(group.mlid)
    );
    assert_eq!(
        (client.table(0, &group).len(), client.table(Member::PORT_GID, &member(0, &far, 0)).len()),
        (4, 2)
    );
    let members = client.trusted_table(Member::MGID, &group);
    assert!(members.iter().map(|it| it.port_gid).eq([near.gid(), far.gid()]));
    assert_eq!((leave(group), leave(group)), (Ok(()), Err(INVALID_REQUEST)));
    far.set_link(false);
    assert_eq!((leave(broadcast), leave(assigned)), (Ok(()), Ok(())));
    assert!(client.table(0, &group).iter().map(|group| group.mgid).eq([BROADCAST]));
}

trait With: Sized {
    fn with(mut self, edit: impl FnOnce(&mut Self)) -> Self {
        edit(&mut self);
        self
    }
}

impl<T: Copy> With for T {}

#[test]
fn groups_and_services_are_refused_beyond_one_requesters_share() {
    let subnet = Subnet::start();
    let host = subnet.host(0, 1);
    let client = Client::new(&host);
    let create = |index: u128| client.create(member(0xff12 << 112 | index, &host, 1));
    assert_eq!(
        (1..).map(create).position(|result| result == Err(NO_RESOURCES)),
        Some(limits::MAX_GROUPS / 2)
    );
    let register = |id| {
        client.one(
            Method::SET,
            ServiceRecord::SERVICE_ID | ServiceRecord::GID,
            &service(id, &host, 0),
        )
    };
    assert_eq!(
        (0..).map(register).position(|result| result == Err(NO_RESOURCES)),
        Some(limits::MAX_SERVICES / 2)
    );
}
