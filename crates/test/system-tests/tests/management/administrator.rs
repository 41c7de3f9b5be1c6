//! The SA client, against the built-in administrator.

use ibal::diagnostics::ObjectType;
use ibal::mad::ClassPortInfo;
use ibal::mad::sa::{
    self, McMemberRecord, NodeRecord, PathRecord, PortInfoRecord, SaMad, ServiceRecord,
};
use ibal::{
    AvAttr, Error, Faults, Gid, GlobalRoute, Instance, PnpClass, PnpEvent, Query, Status,
    SubnetAdministrator, Work,
};
use system_tests::{Bed, QKEY, eventually, on_infiniband, refusal};

use crate::*;

const GROUP: Gid = Gid(0xff12_0000_0000_0000_0000_0000_0000_1234_u128.to_be_bytes());

pub fn administrator(node: &Node) -> SubnetAdministrator {
    node.adapter.subnet_administrator(node.port.attr.number).unwrap().patience(PATIENCE, 0)
}

fn group(mgid: Gid) -> McMemberRecord {
    let mut group = McMemberRecord::default();
    (group.mgid, group.qkey, group.pkey) = (mgid, QKEY.into(), 0xFFFF.into());
    group
}

fn is_member(administrator: &SubnetAdministrator, mgid: Gid) -> bool {
    let mut wanted = group(mgid);
    wanted.port_gid = administrator.gid();
    let request =
        SaMad::request(Method::GET_TABLE, McMemberRecord::MGID | McMemberRecord::PORT_GID, &wanted);
    !administrator.request::<McMemberRecord>(&request).unwrap().is_empty()
}

#[track_caller]
fn status_of<T>(result: ibal::Result<T>) -> u16 {
    match result {
        Err(Error::MadStatus(status)) => status,
        other => panic!("no status from the administrator: {:?}", other.err()),
    }
}

#[test]
fn every_type_of_query_gives_what_the_ports_say_of_themselves() {
    on_infiniband(|bed| {
        let (a, b) = bed.nodes();
        let (sa, near, far) = (administrator(&a), a.port.attr, b.port.attr);
        for query in [
            Query::PathByGuids(near.guid.get(), far.guid.get()),
            Query::PathByGids(a.port.gids[0], b.port.gids[0]),
            Query::PathByLids(near.lid, far.lid),
        ] {
            let paths: Vec<PathRecord> = sa.query(query).unwrap();
            let ends: Vec<_> =
                paths.iter().map(|path| (path.slid.get(), path.dlid.get(), path.dgid)).collect();
            assert_eq!(ends, [(near.lid, far.lid, b.port.gids[0])], "{query:?}");
        }
        let nodes: Vec<NodeRecord> = sa.query(Query::NodeByGuid(b.adapter.guid().get())).unwrap();
        assert!(nodes.iter().map(|node| node.lid.get()).eq([near.lid, far.lid]));
        let ports: Vec<PortInfoRecord> = sa.query(Query::PortByLid(far.lid)).unwrap();
        assert!(ports.iter().map(|port| port.port).eq([far.number.get()]));
        assert_eq!(sa.query::<ClassPortInfo>(Query::ClassPortInfo).unwrap()[0].class_version, 2);
        assert!(matches!(
            sa.query::<NodeRecord>(Query::AllServices),
            Err(Error::InvalidArgument(_))
        ));

        // With the default lease.
        let services = [1, 2].map(|id| {
            let (id, name, pkey) = (u64::from(id).into(), [id; 64], 0xFFFF.into());
            let service = ServiceRecord { id, name, pkey, data: [7; 64], ..Default::default() };
            administrator(&b).register_service(&service).unwrap()
        });
        let found = |query| sa.query::<ServiceRecord>(query).unwrap();
        assert_eq!(found(Query::AllServices).len(), 2);
        assert_eq!(found(Query::ServicesById(1)), [services[0].record]);
        assert_eq!(found(Query::ServicesByName([2; 64])), [services[1].record]);
        assert_eq!((services[0].record.gid, services[0].record.data), (b.port.gids[0], [7; 64]));
        assert_eq!(services[0].record.lease_seconds, u32::MAX);
        drop(services);
        assert_eq!(found(Query::AllServices), []);
    });
}

#[test]
fn a_zero_or_unknown_guid_gets_no_records_and_the_next_query_works() {
    let bed = Bed::boot();
    let (a, b) = bed.nodes();
    let (sa, own) = (administrator(&a), a.port.attr.guid.get());
    let zero = Gid::default();
    for query in [
        Query::PathByGuids(own, 0),
        Query::PathByGuids(0, 0),
        Query::PathByGuids(own, 0xBAD),
        Query::PathByGids(sa.gid(), zero),
        Query::PathByGids(zero, zero),
    ] {
        assert_eq!(sa.query::<PathRecord>(query).unwrap(), [], "{query:?}");
        let mut get = query.request();
        get.header.method = Method::GET;
        assert_eq!(status_of(sa.request::<PathRecord>(&get)), sa::status::NO_RECORDS);
        assert_eq!(sa.path_to_port(b.port.attr.guid).unwrap().unwrap().dlid, b.port.attr.lid);
    }
    assert_eq!(sa.query::<NodeRecord>(Query::NodeByGuid(0)).unwrap(), []);
    assert_eq!(bed.count(ObjectType::Mad), 0);
}

#[test]
fn a_table_of_many_segments_arrives_whole_despite_faults() {
    let bed = Bed::with(|config| config.dword("SoftAdapters", 8).dword("SoftPorts", 4));
    let node = Node::first(bed.instance());
    let sa = administrator(&node);
    let nodes = sa.nodes().unwrap();
    assert_eq!(nodes.len(), 33);
    let rate = Faults::ALWAYS / 20;
    let faults =
        Faults { seed: 3, loss: rate, duplication: rate, reordering: rate, ..Faults::default() };
    node.adapter.set_faults(faults).unwrap();
    assert_eq!(sa.patience(Duration::from_millis(50), 600).nodes().unwrap(), nodes);
}

#[test]
fn a_joined_group_carries_datagrams() {
    on_infiniband(|bed| {
        let (a, b) = bed.nodes();
        assert_eq!(
            status_of(administrator(&b).join(GROUP, 1)),
            sa::status::INSUFFICIENT_COMPONENTS
        );
        let created = administrator(&a).create_group(&group(Gid::default())).unwrap();
        let McMemberRecord { mgid, mlid, .. } = created.record;
        let joined = administrator(&b).join(mgid, McMemberRecord::FULL_MEMBER).unwrap();
        let (near, far) = (a.datagram_qp(), b.datagram_qp());
        let _attachment = far.attach(mgid, joined.record.mlid.get()).unwrap();
        far.post_recv(1, b.memory.segment(..44)).unwrap();
        let grh = Some(GlobalRoute {
            src_gid: a.port.gids[0],
            dest_gid: mgid,
            hop_limit: 1,
            ..Default::default()
        });
        let route =
            a.pd.create_av(&AvAttr { grh, ..AvAttr::new(a.port.attr.number, mlid.get()) }).unwrap();
        a.memory.write(0, b"ping");
        near.post(Work::send(2, a.memory.segment(..4)).to(&route, 0xFF_FFFF, QKEY)).unwrap();
        b.success(1);
        assert_eq!(b.memory.to_vec(40..44), b"ping");

        created.end().unwrap();
        assert!(!is_member(&administrator(&a), mgid) && is_member(&administrator(&b), mgid));
    });
}

#[test]
fn a_port_stays_in_a_group_until_its_last_process_has_left_or_died() {
    let bed = Bed::boot();
    let (process, survivor) = (bed.process(), Node::first(bed.instance()));
    let (sa, doomed) =
        (administrator(&survivor), Node::first(Instance::open_in(&process).unwrap()));
    let first = sa.create_group(&group(GROUP)).unwrap();
    let _second = administrator(&doomed).join(GROUP, McMemberRecord::FULL_MEMBER).unwrap();
    let leave = ibal::sa::leave(&first.record);
    first.end().unwrap();
    assert!(is_member(&sa, GROUP));
    // Not even a leave of what it has not joined takes the group from another process.
    sa.request::<McMemberRecord>(&leave).unwrap();
    assert!(is_member(&sa, GROUP));
    process.exit();
    assert!(!is_member(&sa, GROUP));
    assert_eq!(status_of(sa.request::<McMemberRecord>(&leave)), sa::status::INVALID_REQUEST);
}

#[test]
fn a_query_on_an_unplugged_port_times_out_or_is_cancelled_or_outlasts_the_outage() {
    let bed = Bed::boot();
    let node = Node::first(bed.instance());
    let (sa, request) = (administrator(&node), Query::ClassPortInfo.request());
    bed.set_link(&node, false);
    assert_eq!(refusal(sa.clone().patience(Duration::from_millis(1), 2).nodes()), Status::Timeout);
    assert_eq!(refusal(sa.clone().patience(Duration::ZERO, 2).nodes()), Status::InvalidSetting);
    let (cancelled, dropped) = (sa.start(&request).unwrap(), sa.start(&request).unwrap());
    cancelled.cancel().unwrap();
    assert_eq!(refusal(cancelled.wait()), Status::Canceled);
    drop(dropped);
    let patient = sa.patience(Duration::from_millis(10), 3000).start(&request).unwrap();
    bed.set_link(&node, true);
    patient.wait().unwrap();
    eventually("the requests are gone", || bed.count(ObjectType::SaRequest) == 0);
}

#[test]
fn a_query_and_a_watch_outlive_the_thread_that_started_them() {
    let bed = Bed::boot();
    let node = Node::first(bed.instance());
    let sa = administrator(&node).patience(Duration::from_millis(10), 3000);
    bed.set_link(&node, false);
    let start = || {
        let mut watch = node.instance.watch(PnpClass::Port).unwrap();
        while watch.next(PATIENCE).unwrap().unwrap().event != PnpEvent::RegComplete {}
        (sa.start(&Query::ClassPortInfo.request()).unwrap(), watch)
    };
    let (query, mut watch) = std::thread::scope(|scope| scope.spawn(start).join().unwrap());

    bed.set_link(&node, true);
    query.wait().unwrap();
    while watch.next(PATIENCE).unwrap().unwrap().event != PnpEvent::PortActive {}
}
