//! The privileged uses of ioctls that anyone may send.

use iba::mad::sa::{InformInfo, McMemberRecord, SaMad, ServiceRecord};
use iba::mad::smp::{NodeInfo, SmInfo};
use iba::mad::{Attribute, Class, GSI_QKEY, Header, Mad, Method};
use ibal::{
    Access, CompletionStatus, Error, Interface, MadMode, PortNumber, QpType, Query, Status, Work,
    sa,
};
use ibal_abi::raw;
use ibal_abi::request::*;
use system_tests::{Bed, Client, Node, connect, pattern};
use testbed::Pnp;
use zerocopy::FromZeros;

use super::programs::group;
use super::{GROUP, MEMBER, boot, user};

/// Checks that a call was refused for want of privilege, and that its message has the cure.
#[track_caller]
fn assert_privileged<T>(result: ibal::Result<T>) {
    let error = result.err().expect("the call succeeded");
    assert_eq!(error.status(), Some(Status::InvalidPermission), "{error}");
    assert!(error.to_string().ends_with("run elevated"), "{error}");
}

#[test]
fn a_user_gets_no_special_qp_and_no_mad_service() {
    let bed = boot();
    let adapter = user(&bed).first_adapter().unwrap();
    for interface in [Interface::Subnet, Interface::General] {
        let service = adapter.mad_service(PortNumber::FIRST, interface, MadMode::Default, None);
        assert!(matches!(service, Err(Error::NeedsAdministrator(_))));
    }
    let client = Client::open(bed.spawn(MEMBER));
    let objects = client.objects();
    let made = (0..32).filter_map(QpType::from_raw);
    let made = made.filter(|&kind| client.verb::<CreateQp>(&objects.qp_request(kind)).is_ok());
    assert_eq!(
        Vec::from_iter(made),
        [QpType::ReliableConnected, QpType::UnreliableConnected, QpType::UnreliableDatagram]
    );
}

#[test]
fn a_users_datagram_qp_has_no_controlled_q_key_and_reaches_no_special_qp() {
    let bed = boot();
    let (node, peer) = (Node::first(user(&bed)), Node::last(bed.instance()));
    for qkey in [GSI_QKEY, 0x8000_0000, u32::MAX] {
        let activate =
            |node: &Node| node.qp(QpType::UnreliableDatagram).activate(node.port.attr.number, qkey);
        assert_privileged(activate(&node));
        activate(&peer).unwrap();
    }

    let (qp, route) = (node.datagram_qp(), node.route_to(&peer));
    let mad = |special| Work::send(0, node.memory.segment(..256)).to(&route, special, GSI_QKEY);
    for special in [0, 1] {
        qp.post(mad(special)).unwrap();
        node.success(0);
    }
    node.await_delivery(&peer);
    // The send's Q_Key stands for the QP's own, and QP0 takes only the management lane.
    assert_eq!(peer.port_attr().qkey_ctr, 1);
    bed.await_line("no QP has the number 0");
}

#[test]
fn a_user_reads_only_the_standard_attributes_of_a_port() {
    let bed = boot();
    let adapters = [user(&bed), bed.instance()].map(|it| it.first_adapter().unwrap());
    let get = |class, attribute| {
        let mad = Mad { header: Header::new(class, 1, Method::GET, attribute), ..Mad::default() };
        adapters.each_ref().map(|adapter| adapter.local_mad(PortNumber::FIRST, &mad))
    };
    assert!(get(Class::SUBNET, NodeInfo::ID).iter().all(Result::is_ok));
    for (class, attribute) in [
        (Class::SUBNET, SmInfo::ID),
        (Class::SUBNET_DIRECTED, 0xFF50),
        (Class::PERFORMANCE, 0xFF00),
        (Class::BASEBOARD, 1),
        (Class(0x09), 0x50),
        (Class(0x0A), NodeInfo::ID),
    ] {
        let [users, administrators] = get(class, attribute);
        assert_privileged(users);
        let status = administrators.err().and_then(|error| error.status());
        assert_ne!(status, Some(Status::InvalidPermission));
    }
}

#[test]
fn a_user_changes_no_record_at_the_subnet_administrator_but_its_own_memberships() {
    let bed = boot();
    let sa_of = |node: Node| node.adapter.subnet_administrator(node.port.attr.number).unwrap();
    let (users, owners) = (sa_of(Node::first(user(&bed))), sa_of(Node::first(bed.instance())));
    let remote = sa_of(Node::last(bed.instance()));
    let service = ServiceRecord {
        id: 7.into(),
        pkey: u16::MAX.into(),
        lease_seconds: u32::MAX.into(),
        ..Default::default()
    };
    let registered = owners.register_service(&service).unwrap();
    let (near, far) =
        (owners.create_group(&group()).unwrap(), remote.create_group(&group()).unwrap());

    let member = |port_gid, join_state| {
        let mut member = group();
        member.port_gid = port_gid;
        member.set_join_state(join_state);
        member
    };
    let (own, mut by_proxy) = (member(users.gid(), 1), member(users.gid(), 1));
    by_proxy.set_proxy_join(1);
    for request in [
        sa::register(&registered.record, ServiceRecord::DATA),
        sa::unregister(&registered.record),
        sa::join(&member(remote.gid(), 2), false),
        sa::leave(&member(remote.gid(), 1)),
        sa::leave(&member(users.gid(), 0)),
        sa::leave(&by_proxy),
        SaMad::request(Method::DELETE, McMemberRecord::MGID, &own),
        SaMad::request(Method::SET, 0, &InformInfo::new_zeroed()),
        SaMad::request(Method::REPORT, McMemberRecord::TO_JOIN, &own),
    ] {
        assert_privileged(users.start(&request));
    }

    // A leave of what a neighbour on the port holds is answered, and takes nothing.
    users.request::<McMemberRecord>(&sa::leave(&own)).unwrap();
    assert_eq!(users.query::<ServiceRecord>(Query::ServicesById(7)).unwrap().len(), 1);
    near.end().unwrap();
    far.end().unwrap();
}

#[test]
fn a_user_reaches_no_memory_of_another_process_by_key_or_address() {
    let bed = boot();
    let (near, far) = (Node::first(user(&bed)), Node::last(user(&bed)));
    let neighbour = Node::last(bed.instance());
    let secret = pattern(1, 64);
    neighbour.memory.write(0, &secret);
    let (own, foreign) = (near.memory.segment(..64), neighbour.memory.segment(..64));
    for (work, status) in [
        (Work::read(1, own, neighbour.memory.remote(0)), CompletionStatus::RemAccessErr),
        (Work::write(1, own, neighbour.memory.remote(0)), CompletionStatus::RemAccessErr),
        (Work::write(1, foreign, far.memory.remote(0)), CompletionStatus::LocalProtectionErr),
        (Work::read(1, foreign, far.memory.remote(0)), CompletionStatus::LocalProtectionErr),
    ] {
        let (qp, _peer) = connect(&near, &far);
        qp.post(work).unwrap();
        near.expect(1, status);
    }
    assert_eq!(neighbour.memory.to_vec(0..64), secret);
    assert_eq!([&near, &far].map(|node| node.memory.to_vec(0..64)), [[0; 64]; 2]);

    let (client, pages) = (Client::open(bed.spawn(MEMBER)), bed.process().allocate(4096).unwrap());
    let access_ctrl = Access::LOCAL_WRITE.bits();
    let mem_create =
        raw::MrCreate { vaddr: pages.address(), length: 4096, access_ctrl, ..Default::default() };
    let region = client.verb::<RegMr>(&RegMrIn { h_pd: client.objects().h_pd, mem_create });
    assert_eq!(region.err(), Some(Status::InvalidPermission));
}

#[test]
fn on_a_real_adapter_a_user_makes_qps_only_through_its_provider() {
    let bed = Bed::with(|config| config.without_device().string("AllowedGroup", GROUP));
    let device = bed.device(lower_hca::LowerHca::new(0));
    assert_eq!(bed.pnp_on(device, Pnp::Add), testbed::Status::SUCCESS);
    let node = Node::first(user(&bed));
    assert_privileged(node.pd.qp(QpType::ReliableConnected, &node.cq).create());

    let client = Client::open(bed.spawn(MEMBER));
    let provider = raw::UmvBuf { command: 1, ..Default::default() };
    // Claiming a provider in the last step alone must not give a QP of the kernel's.
    for (umv_buf, is_made) in [(provider, true), (raw::UmvBuf::default(), false)] {
        let open = OpenCaIn { umv_buf, guid: client.adapters[0], context: 0 };
        let h_ca = client.verb::<OpenCa>(&open).unwrap().h_ca;
        let pd = client.verb::<AllocPd>(&AllocPdIn { umv_buf, h_ca, ..Default::default() });
        let cq = CreateCqIn { umv_buf, h_ca, size: 4, ..Default::default() };
        let mut qp = CreateQpIn { umv_buf: provider, h_pd: pd.unwrap().h_pd, ..Default::default() };
        let (create, h_cq) = (&mut qp.qp_create, client.verb::<CreateCq>(&cq).unwrap().h_cq);
        (create.qp_type, create.h_sq_cq, create.h_rq_cq) =
            (QpType::ReliableConnected.to_raw(), h_cq, h_cq);
        (create.sq_depth, create.rq_depth, create.sq_sge, create.rq_sge) = (1, 1, 1, 1);
        assert_eq!(client.verb::<CreateQp>(&qp).is_ok(), is_made);
    }
}
