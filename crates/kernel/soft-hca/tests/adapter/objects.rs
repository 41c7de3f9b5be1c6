//! The fabric, its ports, and the making and changing of objects.

use complib_kmode::host::{Ledger, fail_allocation};
use soft_hca::Fabric;

use crate::prelude::*;

fn number(port: u8) -> PortNumber {
    PortNumber::new(port).unwrap()
}

#[test]
fn ports_are_active_with_distinct_lids_and_stable_guids() {
    let subnet = Subnet::with(Config {
        adapters: limits::MAX_ADAPTERS,
        ports: limits::MAX_PORTS,
        instance: 3,
        ..Config::default()
    });
    let mut lids = Vec::new();
    for (adapter, node) in subnet.adapters.iter().zip(1..) {
        assert_eq!(adapter.guid().get(), 0x021b_0000_0003_0000 | node << 8);
        for (port, index) in adapter.query(passive(), None).unwrap().ports.iter().zip(1..) {
            assert_eq!(port.attr.guid.get(), adapter.guid().get() + index);
            assert_eq!(
                (port.attr.link_state, port.attr.sm_lid, port.pkeys[0]),
                (LinkState::Active, 1, 0xffff)
            );
            assert_eq!(port.gids[0], Gid::new(Gid::DEFAULT_PREFIX, port.attr.guid));
            lids.push(port.attr.lid);
        }
    }
    assert_eq!(lids, (2..66).collect::<Vec<_>>());
}

#[test]
fn without_the_manager_ports_wait_in_init() {
    let subnet = Subnet::with(Config { subnet_manager: false, ..Config::default() });
    let port = subnet.host(0, 2).port_info().attr;
    assert_eq!(
        (port.link_state, port.lid, port.sm_lid, port.phys_state),
        (LinkState::Init, 0, 0, 5)
    );
}

#[test]
fn impossible_counts_are_refused() {
    for (adapters, ports) in [(0, 1), (1, 0), (17, 1), (1, 5), (255, 255)] {
        assert_eq!(
            Fabric::start(passive(), Config { adapters, ports, ..Config::default() }).err(),
            Some(Status::InvalidSetting)
        );
    }
}

#[test]
fn a_link_that_goes_down_raises_one_event_and_the_port_returns_with_its_lid() {
    let subnet = Subnet::start();
    let host = subnet.host(1, 2);
    let lid = host.lid();
    host.set_link(false);
    host.set_link(false);
    assert_eq!(
        subnet.events[1].take(),
        [AsyncEvent { port: Some(number(2)), ..EventCode::PortDown.into() }]
    );
    assert_eq!(
        (host.port_info().attr.link_state, host.port_info().attr.phys_state),
        (LinkState::Down, 2)
    );
    host.set_link(true);
    assert_eq!(subnet.events[1].take_codes(), [EventCode::PortActive, EventCode::ClientReregister]);
    assert_eq!((host.port_info().attr.link_state, host.lid()), (LinkState::Active, lid));
    assert_eq!(subnet.events[0].take(), []);
    assert_eq!(
        host.adapter.fabric().unwrap().set_link(passive(), number(3), false),
        Err(Status::InvalidPort)
    );
}

#[test]
fn a_detached_adapter_drops_its_sink_and_can_be_attached_again() {
    let subnet = Subnet::start();
    let (host, events) = (subnet.host(0, 1), Events::default());
    assert_eq!(host.adapter.attach(passive(), events.sink()), Err(Status::ResourceBusy));
    host.adapter.detach(passive());
    assert!(subnet.events[0].is_released());
    host.adapter.attach(passive(), events.sink()).unwrap();
    host.set_link(false);
    assert_eq!(events.take_codes(), [EventCode::PortDown]);
}

#[test]
fn a_client_sets_only_its_own_capabilities() {
    let subnet = Subnet::start();
    let host = subnet.host(0, 1);
    let mut expected = host.port_info().attr;
    expected.capabilities |= PortCapabilities::SM;
    let change = PortModify {
        mask: PortModifyMask::all(),
        capabilities: PortCapabilities::SM | PortCapabilities::TRAP,
        pkey_ctr: 9,
        qkey_ctr: 9,
        ..PortModify::default()
    };
    host.adapter.modify_port(passive(), host.port, &change).unwrap();
    assert_eq!(host.port_info().attr, expected);
}

#[test]
fn an_address_vector_keeps_its_address_when_a_change_is_refused() {
    let subnet = Subnet::start();
    let host = subnet.host(0, 1);
    let path = AvAttr { sl: 15, grh: Some(GlobalRoute::default()), ..AvAttr::new(number(2), 9) };
    let av = host.av(path);
    let wide_flow = Some(GlobalRoute { flow_label: 1 << 20, ..GlobalRoute::default() });
    let no_port = AvAttr { port: number(3), ..path };
    assert_eq!(host.pd.create_av(&no_port, None).err(), Some(Status::InvalidPort));
    for (bad, status) in [
        (AvAttr { sl: 16, ..path }, Status::InvalidSetting),
        (AvAttr { grh: wide_flow, ..path }, Status::InvalidSetting),
    ] {
        assert_eq!(
            (host.pd.create_av(&bad, None).err(), av.modify(&bad, None)),
            (Some(status), Err(status))
        );
    }
    assert_eq!(av.query(None), Ok(path));
    assert!(size_of_val(&*av) <= 56);
}

#[test]
fn a_qp_of_a_wrong_size_kind_or_adapter_is_refused() {
    let subnet = Subnet::start();
    let (host, other) = subnet.hosts();
    let (own, foreign) = (host.cq(1), other.cq(1));
    let create = |create: QpCreate, cq: &Queue| {
        let queues = QpQueues { send_cq: &*own.0, recv_cq: &*cq.0, srq: None };
        host.pd
            .create_qp(passive(), &create, queues, Events::default().sink(), None)
            .map(Owned)
            .err()
    };
    let good = qp_size(QpType::ReliableConnected);
    assert_eq!(create(good, &own), None);
    assert_eq!(create(good, &foreign), Some(Status::InvalidCqHandle));
    for (bad, status) in [
        (QpCreate { sq_depth: limits::MAX_WORK_REQUESTS + 1, ..good }, Status::InvalidMaxWrs),
        (QpCreate { rq_depth: u32::MAX, ..good }, Status::InvalidMaxWrs),
        (QpCreate { sq_sge: limits::MAX_SEGMENTS + 1, ..good }, Status::InvalidMaxSge),
        (QpCreate { rq_sge: u32::MAX, ..good }, Status::InvalidMaxSge),
        (QpCreate { sq_max_inline: limits::MAX_INLINE + 1, ..good }, Status::InvalidParameter),
        (qp_size(QpType::ReliableDatagram), Status::Unsupported),
        (qp_size(QpType::Qp1), Status::InvalidServiceType),
    ] {
        assert_eq!(create(bad, &own), Some(status));
    }
}

#[test]
fn the_adapter_does_not_rely_on_the_access_layers_checks() {
    let subnet = Subnet::start();
    let host = subnet.host(0, 1);
    let cq = host.cq(8).0;
    for size in [0, limits::MAX_CQ_ENTRIES + 1] {
        assert_eq!(
            (cq.resize(passive(), size, None), cq.size(passive(), None)),
            (Err(Status::InvalidCqSize), Ok(8))
        );
    }
    assert_eq!(cq.arm(Notify::Count(0)), Err(Status::InvalidParameter));

    let attr = SrqAttr { max_wr: 3, max_sge: 2, srq_limit: 0 };
    let srq = Owned(host.pd.create_srq(passive(), &attr, Events::default().sink(), None).unwrap());
    let too_deep = SrqModify { max_wr: Some(u32::MAX), srq_limit: None };
    assert_eq!(srq.modify(passive(), &too_deep, None), Err(Status::InvalidMaxWrs));

    let ud = host.datagram_qp(QpType::UnreliableDatagram);
    let send = SendRequest { wr_id: 0, operation: SEND, flags: SendFlags::SIGNALED };
    assert_eq!(ud.qp.post_send(&send, Payload::Segments(&[]), None), Err(Status::InvalidAvHandle));
}

#[test]
fn a_port_has_one_of_each_special_qp_at_a_time() {
    let subnet = Subnet::start();
    let host = subnet.host(0, 1);
    for (qp_type, expected) in [(QpType::Qp0, 0), (QpType::Qp1, 1)] {
        let (first, _on_other_port) = (host.qp(qp_type), subnet.host(0, 2).qp(qp_type));
        assert_eq!(first.number(), expected);
        let queues = QpQueues { send_cq: &*first.sends.0, recv_cq: &*first.sends.0, srq: None };
        let second = host.create_qp(&qp_size(qp_type), queues, &first.events);
        assert_eq!(second.err(), Some(Status::ResourceBusy));
        drop(first);
        host.qp(qp_type);
    }
}

#[test]
fn a_limit_refuses_and_a_destroyed_object_makes_room() {
    let subnet = Subnet::start();
    let host = subnet.host(0, 1);
    let qp = host.qp(QpType::UnreliableDatagram);
    let attach = || qp.qp.attach(passive(), Gid([0xff; 16]), 0xc000, None).map(Owned);
    let mut attachments: Vec<_> = (0..limits::MAX_ATTACHMENTS).map(|_| attach().unwrap()).collect();
    assert_eq!(attach().err(), Some(Status::MaxMcastQpsReached));
    attachments.pop();
    attach().unwrap();
}

#[test]
fn each_allocation_of_a_start_may_fail() {
    start_complib();
    let ledger = Ledger::open();
    for nth in 0.. {
        let failure = fail_allocation(nth);
        let started =
            Fabric::start(passive(), Config::default()).map(|fabric| fabric.stop(passive()));
        if !failure.happened() {
            return assert!(started.is_ok() && nth > 20);
        }
        assert_eq!(started, Err(Status::InsufficientMemory));
        eventually("every block is freed", || ledger.live_blocks() == 0);
    }
}

#[test]
fn each_allocation_of_a_create_may_fail() {
    let subnet = Subnet::start();
    let host = subnet.host(0, 1);
    let (ud, buffer, memory, sink) = (
        host.qp(QpType::UnreliableDatagram),
        host.buffer(8),
        region(8, ALL_ACCESS),
        Events::default().sink(),
    );
    let queues = || QpQueues { send_cq: &*ud.sends.0, recv_cq: &*ud.sends.0, srq: None };
    let (pd, attr, path) =
        (&host.pd, SrqAttr { max_wr: 4, max_sge: 1, srq_limit: 0 }, host.path_to(&host));
    let creates: [&dyn Fn() -> Option<Status>; 12] = [
        &|| host.adapter.query(passive(), None).err(),
        &|| host.ca.alloc_pd(passive(), PdType::Normal, None).map(Owned).err(),
        &|| host.ca.create_cq(passive(), 4, sink.clone(), None).map(Owned).err(),
        &|| pd.create_av(&path, None).err(),
        &|| {
            pd.create_qp(
                passive(),
                &qp_size(QpType::ReliableConnected),
                queues(),
                sink.clone(),
                None,
            )
            .map(Owned)
            .err()
        },
        &|| {
            pd.create_special_qp(
                passive(),
                host.port,
                &qp_size(QpType::Qp1),
                queues(),
                sink.clone(),
            )
            .map(Owned)
            .err()
        },
        &|| pd.create_srq(passive(), &attr, sink.clone(), None).map(Owned).err(),
        &|| pd.register(passive(), memory.clone()).map(Owned).err(),
        &|| pd.create_mw(passive(), None).map(Owned).err(),
        &|| ud.qp.attach(passive(), Gid([0xff; 16]), 0xc000, None).map(Owned).err(),
        &|| ud.sends.0.resize(passive(), 9, None).err(),
        &|| buffer.mr.modify(passive(), MrModify { region: None, pd: None, access: None }).err(),
    ];
    for create in creates {
        for nth in 0.. {
            let (before, failure) = (subnet.ledger.live_blocks(), fail_allocation(nth));
            assert_eq!(create(), failure.happened().then_some(Status::InsufficientMemory));
            assert!(subnet.ledger.live_blocks() <= before);
            if !failure.happened() {
                break;
            }
        }
    }
}
