//! The fabric, its ports, and the making and changing of objects.

use complib_kmode::host::fail_allocation;

use crate::rig::*;

#[test]
fn ports_are_active_with_distinct_lids_and_stable_guids() {
    let rig = Rig::with(Config {
        adapters: limits::MAX_ADAPTERS,
        ports: limits::MAX_PORTS,
        instance: 3,
        ..Config::default()
    });
    let mut lids = Vec::new();
    for (adapter, node) in rig.adapters.iter().zip(1..) {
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
    let rig = Rig::with(Config { subnet_manager: false, ..Config::default() });
    let port = rig.host(0, 2).port_info().attr;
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
fn a_pulled_cable_raises_one_event_and_the_port_returns_with_its_lid() {
    let rig = Rig::new();
    let host = rig.host(1, 2);
    let lid = host.lid();
    host.set_link(false);
    host.set_link(false);
    assert_eq!(
        rig.events[1].take(),
        [AsyncEvent { port: Some(number(2)), ..EventCode::PortDown.into() }]
    );
    assert_eq!(
        (host.port_info().attr.link_state, host.port_info().attr.phys_state),
        (LinkState::Down, 2)
    );
    host.set_link(true);
    assert_eq!(rig.events[1].take_codes(), [EventCode::PortActive, EventCode::ClientReregister]);
    assert_eq!((host.port_info().attr.link_state, host.lid()), (LinkState::Active, lid));
    assert_eq!(rig.events[0].take(), []);
    assert_eq!(rig.control().set_link(passive(), number(3), false), Err(Status::InvalidPort));
}

#[test]
fn a_detached_adapter_drops_its_sink_and_can_be_attached_again() {
    let rig = Rig::new();
    let (host, events) = (rig.host(0, 1), Events::default());
    assert_eq!(host.adapter.attach(passive(), events.sink()), Err(Status::ResourceBusy));
    host.adapter.detach(passive());
    assert!(rig.events[0].is_released());
    host.adapter.attach(passive(), events.sink()).unwrap();
    host.set_link(false);
    assert_eq!(events.take_codes(), [EventCode::PortDown]);
}

#[test]
fn a_client_sets_only_its_own_capabilities() {
    let rig = Rig::new();
    let host = rig.host(0, 1);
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
fn an_address_vector_keeps_its_route_when_a_change_is_refused() {
    let rig = Rig::new();
    let host = rig.host(0, 1);
    let route = AvAttr { sl: 15, grh: Some(GlobalRoute::default()), ..AvAttr::new(number(2), 9) };
    let av = host.av(route);
    let wide_flow = Some(GlobalRoute { flow_label: 1 << 20, ..GlobalRoute::default() });
    for (bad, status) in [
        (AvAttr { port: number(3), ..route }, Status::InvalidPort),
        (AvAttr { sl: 16, ..route }, Status::InvalidSetting),
        (AvAttr { grh: wide_flow, ..route }, Status::InvalidSetting),
    ] {
        assert_eq!(
            (host.pd.create_av(&bad, None).err(), av.modify(&bad, None)),
            (Some(status), Err(status))
        );
    }
    assert_eq!(av.query(None), Ok(route));
    assert!(size_of_val(&*av) <= 80);
}

#[test]
fn a_qp_of_a_wrong_size_kind_or_adapter_is_refused() {
    let rig = Rig::new();
    let (host, other) = rig.hosts();
    let (own, foreign) = (host.queue(1), other.queue(1));
    let create = |create: QpCreate, cq: &Queue| {
        let queues = QpQueues { send_cq: &*own.cq, recv_cq: &*cq.cq, srq: None };
        host.pd
            .create_qp(passive(), &create, queues, Events::default().sink(), None)
            .map(Owned)
            .err()
    };
    let good = sized(QpType::ReliableConnected);
    assert_eq!(create(good, &own), None);
    assert_eq!(create(good, &foreign), Some(Status::InvalidCqHandle));
    for (bad, status) in [
        (QpCreate { sq_depth: limits::MAX_WORK_REQUESTS + 1, ..good }, Status::InvalidMaxWrs),
        (QpCreate { rq_depth: u32::MAX, ..good }, Status::InvalidMaxWrs),
        (QpCreate { sq_sge: limits::MAX_SEGMENTS + 1, ..good }, Status::InvalidMaxSge),
        (QpCreate { rq_sge: u32::MAX, ..good }, Status::InvalidMaxSge),
        (QpCreate { sq_max_inline: limits::MAX_INLINE + 1, ..good }, Status::InvalidParameter),
        (sized(QpType::ReliableDatagram), Status::Unsupported),
        (sized(QpType::Qp1), Status::InvalidServiceType),
    ] {
        assert_eq!(create(bad, &own), Some(status));
    }
}

#[test]
fn a_port_has_one_of_each_special_qp_at_a_time() {
    let rig = Rig::new();
    let host = rig.host(0, 1);
    for (qp_type, expected) in [(QpType::Qp0, 0), (QpType::Qp1, 1)] {
        let (first, _on_other_port) = (host.qp(qp_type), rig.host(0, 2).qp(qp_type));
        assert_eq!(first.attr().number, expected);
        let queues = QpQueues { send_cq: &*first.sends.cq, recv_cq: &*first.sends.cq, srq: None };
        let second = host.pd.create_special_qp(
            passive(),
            host.port,
            &sized(qp_type),
            queues,
            first.events.sink(),
        );
        assert_eq!(second.err(), Some(Status::ResourceBusy));
        drop(first);
        host.qp(qp_type);
    }
}

#[test]
fn only_the_specified_transitions_are_allowed() {
    use QpState::*;
    let rig = Rig::new();
    let host = rig.host(0, 1);
    let qp = host.qp(QpType::ReliableConnected);
    let [init, rtr, rts] = qp.transitions(
        ToRtr { primary_av: Some(host.route_to(&host)), ..ToRtr::default() },
        &Terms::default(),
    );
    let all = [QpModify::Reset, init, rtr, rts, QpModify::Sqd { event: false }, QpModify::Error];
    let allowed: [(QpState, &[QpState]); 6] = [
        (Reset, &[Init]),
        (Init, &[Init, Rtr]),
        (Rtr, &[Rts]),
        (Rts, &[Rts, Sqd]),
        (SqdDrained, &[Rts, Sqd]),
        (Error, &[]),
    ];
    for (steps, (from, targets)) in allowed.into_iter().enumerate() {
        for change in all {
            all[..=steps].iter().for_each(|&step| qp.modify(step).unwrap());
            let before = qp.attr();
            assert_eq!(before.state, from);
            if targets.contains(&change.target()) || matches!(change.target(), Reset | Error) {
                assert_eq!(qp.modify(change), Ok(()), "{from} to {}", change.target());
            } else {
                assert_eq!((qp.modify(change), qp.attr()), (Err(Status::InvalidQpState), before));
            }
        }
    }
}

#[test]
fn a_bad_attribute_changes_nothing() {
    let rig = Rig::new();
    let host = rig.host(0, 1);
    let qp = host.qp(QpType::ReliableConnected);
    let route = host.route_to(&host);
    let refused = |change, status| {
        let before = qp.attr();
        assert_eq!((qp.modify(change), qp.attr()), (Err(status), before), "{change:?}");
    };
    let init = ToInit { port: host.port, qkey: 0, pkey_index: 0, access: ALL_RIGHTS };
    refused(QpModify::Init(ToInit { port: number(3), ..init }), Status::InvalidPort);
    refused(QpModify::Init(ToInit { pkey_index: 1, ..init }), Status::InvalidPkey);
    refused(QpModify::Init(ToInit { pkey_index: 32, ..init }), Status::InvalidPkey);
    qp.modify(QpModify::Init(init)).unwrap();

    let rtr = ToRtr { rq_psn: 77, dest_qp: 5, primary_av: Some(route), ..ToRtr::default() };
    refused(QpModify::Rtr(ToRtr { primary_av: None, ..rtr }), Status::InvalidPort);
    refused(
        QpModify::Rtr(ToRtr { primary_av: Some(AvAttr { path_mtu: 6, ..route }), ..rtr }),
        Status::InvalidSetting,
    );
    refused(QpModify::Rtr(ToRtr { dest_qp: 1 << 24, ..rtr }), Status::InvalidSetting);
    refused(QpModify::Rtr(ToRtr { resp_res: 17, ..rtr }), Status::InvalidSetting);
    refused(QpModify::Rtr(ToRtr { rnr_nak_timeout: 32, ..rtr }), Status::InvalidSetting);
    qp.modify(QpModify::Rtr(rtr)).unwrap();

    let rts = ToRts { sq_psn: 0x1ab_cdef, retry_cnt: 3, local_ack_timeout: 14, ..ToRts::default() };
    let with = |options| QpModify::Rts(ToRts { options, ..rts });
    refused(QpModify::Rts(ToRts { retry_cnt: 8, ..rts }), Status::InvalidSetting);
    refused(QpModify::Rts(ToRts { local_ack_timeout: 32, ..rts }), Status::InvalidSetting);
    refused(
        with(QpOptions { current_state: Some(QpState::Init), ..QpOptions::default() }),
        Status::InvalidQpState,
    );
    refused(
        with(QpOptions { apm_state: Some(ApmState::Rearm), ..QpOptions::default() }),
        Status::InvalidApmState,
    );
    refused(with(QpOptions { sq_depth: Some(257), ..QpOptions::default() }), Status::Unsupported);
    qp.modify(QpModify::Rts(rts)).unwrap();
    refused(
        with(QpOptions { primary_av: Some(route), ..QpOptions::default() }),
        Status::InvalidQpState,
    );

    let attr = qp.attr();
    assert_eq!((attr.sq_psn, attr.rq_psn, attr.dest_number), (0xab_cdef, 77, 5));
    assert_eq!(
        attr.primary_av,
        Some(AvAttr { seq_err_retry_cnt: 3, local_ack_timeout: 14, ..route })
    );
}

#[test]
fn a_limit_refuses_and_a_destroyed_object_makes_room() {
    let rig = Rig::new();
    let host = rig.host(0, 1);
    let qp = host.qp(QpType::UnreliableDatagram);
    let attach = || qp.qp.attach(passive(), Gid([0xff; 16]), 0xc000, None).map(Owned);
    let mut attachments: Vec<_> = (0..limits::MAX_ATTACHMENTS).map(|_| attach().unwrap()).collect();
    assert_eq!(attach().err(), Some(Status::MaxMcastQpsReached));
    attachments.pop();
    attach().unwrap();
}

#[test]
fn each_allocation_of_a_start_may_fail() {
    let ledger = Rig::ledger();
    for nth in 0.. {
        let failure = fail_allocation(nth);
        let started =
            Fabric::start(passive(), Config::default()).map(|fabric| fabric.stop(passive()));
        if !failure.happened() {
            return assert!(started.is_ok() && nth > 20);
        }
        assert_eq!(started, Err(Status::InsufficientMemory));
        eventually(|| (ledger.live_blocks() == 0).then_some(()));
    }
}

#[test]
fn each_allocation_of_a_create_may_fail() {
    let rig = Rig::new();
    let host = rig.host(0, 1);
    let (ud, buffer, memory, sink) = (
        host.qp(QpType::UnreliableDatagram),
        host.buffer(8),
        region(8, ALL_RIGHTS),
        Events::default().sink(),
    );
    let queues = || QpQueues { send_cq: &*ud.sends.cq, recv_cq: &*ud.sends.cq, srq: None };
    let (pd, attr, route) =
        (&host.pd, SrqAttr { max_wr: 4, max_sge: 1, srq_limit: 0 }, host.route_to(&host));
    let creates: [&dyn Fn() -> Option<Status>; 12] = [
        &|| host.adapter.query(passive(), None).err(),
        &|| host.ca.alloc_pd(passive(), PdType::Normal, None).map(Owned).err(),
        &|| host.ca.create_cq(passive(), 4, sink.clone(), None).map(Owned).err(),
        &|| pd.create_av(&route, None).err(),
        &|| {
            pd.create_qp(passive(), &sized(QpType::ReliableConnected), queues(), sink.clone(), None)
                .map(Owned)
                .err()
        },
        &|| {
            pd.create_special_qp(passive(), host.port, &sized(QpType::Qp1), queues(), sink.clone())
                .map(Owned)
                .err()
        },
        &|| pd.create_srq(passive(), &attr, sink.clone(), None).map(Owned).err(),
        &|| pd.register(passive(), memory.clone()).map(Owned).err(),
        &|| pd.create_mw(passive(), None).map(Owned).err(),
        &|| ud.qp.attach(passive(), Gid([0xff; 16]), 0xc000, None).map(Owned).err(),
        &|| ud.sends.cq.resize(passive(), 9, None).err(),
        &|| buffer.mr.modify(passive(), MrModify { region: None, pd: None, access: None }).err(),
    ];
    for create in creates {
        for nth in 0.. {
            let (before, failure) = (rig.ledger.live_blocks(), fail_allocation(nth));
            assert_eq!(create(), failure.happened().then_some(Status::InsufficientMemory));
            assert!(rig.ledger.live_blocks() <= before);
            if !failure.happened() {
                break;
            }
        }
    }
}
