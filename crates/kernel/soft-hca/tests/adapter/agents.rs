//! The agents of the ports and of the switch, as a subnet manager or a diagnostic tool meets them.

use iba::mad::smp::*;
use iba::mad::{Attribute, Class, Header, Mad, Method, overlay, status};
use iba::packet::MULTICAST_QP;
use zerocopy::IntoBytes;

use crate::mads::*;
use crate::prelude::*;

use iba::mad::smp::PortInfo;

/// A Set that changes only what `edit` does.
fn edited(port: u32, mut info: PortInfo, edit: impl FnOnce(&mut PortInfo)) -> Smp {
    info.set_state(0);
    info.set_physical_state(0);
    edit(&mut info);
    set(port, info)
}

fn edit_port(host: &Host, edit: impl FnOnce(&mut PortInfo)) -> Smp {
    host.ask(edited(0, value(host.ask(get::<PortInfo>(0))), edit))
}

fn edit_switch_port(manager: &SpecialQp<'_>, port: u32, edit: impl FnOnce(&mut PortInfo)) {
    value::<PortInfo>(manager.ask_switch(edited(
        port,
        value(manager.ask_switch(get::<PortInfo>(port))),
        edit,
    )));
}

fn unmanaged() -> Subnet {
    Subnet::with(Config { adapters: 2, subnet_manager: false, ..Config::default() })
}

/// Does what a subnet manager on `near` would: LID 10 for it, 20 for `far` and 30 for the switch.
fn configure(manager: &SpecialQp<'_>, near: &Host, far: &Host) {
    edit_switch_port(manager, 0, |info| (info.lid, info.sm_lid) = (30.into(), 10.into()));
    for (host, lid, switch_port) in [(near, 10, 1), (far, 20, 3)] {
        value::<PortInfo>(edit_port(host, |info| {
            (info.lid, info.sm_lid) = (lid.into(), 10.into())
        }));
        for state in [3, 4] {
            value::<PortInfo>(edit_port(host, |info| info.set_state(state)));
            edit_switch_port(manager, switch_port, |info| info.set_state(state));
        }
    }
    set_routes(manager, 30, 3);
}

fn set_routes(manager: &SpecialQp<'_>, top: u16, far_port: u8) {
    let mut table = LinearForwardingTable { ports: [0xff; 64] };
    (table.ports[10], table.ports[20], table.ports[30]) = (1, far_port, 0);
    assert_eq!(value::<LinearForwardingTable>(manager.ask_switch(set(0, table))), table);
    let mut info: SwitchInfo = value(manager.ask_switch(get::<SwitchInfo>(0)));
    info.linear_top.set(top);
    value::<SwitchInfo>(manager.ask_switch(set(0, info)));
}

fn reaches(near: &Host, far: &Host) -> bool {
    let (requester, responder) = connect(near, far);
    responder.receive(0, &[]);
    requester.run(SEND, &[]) == Success
}

#[test]
fn a_directed_route_finds_the_switch_and_passes_through_it() {
    let subnet = unmanaged();
    let (near, far) = (subnet.host(0, 2), subnet.host(1, 1));
    let (manager, agent) = (SpecialQp::new(&near, QpType::Qp0), SpecialQp::new(&far, QpType::Qp0));
    let answer = manager.ask_switch(get::<NodeInfo>(0));
    let switch: NodeInfo = value(answer);
    assert_eq!(
        (switch.node_type, switch.port_count, switch.local_port()),
        (NodeType::SWITCH, 4, 2)
    );
    assert!(answer.is_returning() && answer.hop_pointer() == 1);

    let mut request = get::<NodeInfo>(0).directed(&[2, 3]);
    request.set_hop_pointer(1);
    manager.send(0xffff, request.as_bytes());
    let arrived: Smp = *agent.receive().view();
    assert_eq!((arrived.hop_pointer(), arrived.return_path[1]), (2, 2));
    agent.send(0xffff, far.ask(arrived).as_bytes());
    let adapter: NodeInfo = value(*manager.receive().view());
    assert_eq!(
        (adapter.port_guid.get(), adapter.local_port()),
        (far.port_info().attr.guid.get(), 1)
    );
}

#[test]
fn traffic_follows_the_lids_and_routes_that_a_manager_sets() {
    let subnet = unmanaged();
    let (near, far) = subnet.hosts();
    let manager = SpecialQp::new(&near, QpType::Qp0);
    configure(&manager, &near, &far);
    assert_eq!(
        subnet.events[1].take_codes(),
        [EventCode::LidChange, EventCode::SmChange, EventCode::PortActive]
    );
    assert!(far.lid() == 20 && reaches(&near, &far));
    let by_lid: NodeInfo = value(*manager.exchange(30, get::<NodeInfo>(0).as_bytes()).view());
    assert_eq!(by_lid.node_type, NodeType::SWITCH);
    for (top, far_port) in [(19, 3), (30, 4), (30, 1), (30, 200), (30, 0xff)] {
        set_routes(&manager, top, far_port);
        assert!(!reaches(&near, &far));
    }
}

#[test]
fn multicast_follows_the_table_that_a_manager_sets() {
    let subnet = unmanaged();
    let (near, far) = subnet.hosts();
    let manager = SpecialQp::new(&near, QpType::Qp0);
    configure(&manager, &near, &far);
    let (group, buffer) = (Gid([0xff; 16]), far.buffer(40));
    let (sender, member) =
        (near.datagram_qp(QpType::UnreliableDatagram), far.datagram_qp(QpType::UnreliableDatagram));
    let _attachment = Owned(member.qp.attach(passive(), group, 0xc021, None).unwrap());
    let av = near.av(AvAttr {
        grh: Some(GlobalRoute { dest_gid: group, ..GlobalRoute::default() }),
        ..AvAttr::new(near.port, 0xc021)
    });
    member.receive(0, &[buffer.whole()]);
    for (ports, arrives) in [(0b10110, false), (0b01000, true)] {
        let mut table = MulticastForwardingTable::default();
        table.port_masks[1].set(ports);
        assert_eq!(value::<MulticastForwardingTable>(manager.ask_switch(set(1, table))), table);
        sender.post_datagram(0, &*av, (MULTICAST_QP, QKEY), Payload::Inline(&[]));
        sender.sends.expect(0, Success);
        assert_eq!(member.receives.is_empty(), !arrives);
    }
}

#[test]
fn the_switch_reports_a_link_that_goes_down_and_a_disabled_port_stays_down() {
    let subnet = unmanaged();
    let (near, far) = subnet.hosts();
    let manager = SpecialQp::new(&near, QpType::Qp0);
    configure(&manager, &near, &far);
    let state_changed =
        || value::<SwitchInfo>(manager.ask_switch(get::<SwitchInfo>(0))).port_state_change();
    assert_eq!(state_changed(), 0);
    far.set_link(false);
    let trap: Smp = *manager.receive().view();
    let notice: &Notice = overlay(&trap.data);
    assert_eq!(
        (trap.header.method, notice.trap_number.get(), notice.issuer_lid.get()),
        (Method::TRAP, 128, 30)
    );
    assert_eq!(state_changed(), 1);

    edit_switch_port(&manager, 3, |info| info.set_physical_state(3));
    far.set_link(true);
    assert_eq!(far.port_info().attr.link_state, LinkState::Down);
    let enable =
        edited(3, value(manager.ask_switch(get::<PortInfo>(3))), |info| info.set_physical_state(2));
    assert_eq!(manager.ask_switch(enable).header.method, Method::TRAP);
    assert_eq!((far.port_info().attr.link_state, far.lid()), (LinkState::Init, 20));
}

#[test]
fn a_bad_request_gets_its_status_and_changes_nothing() {
    let subnet = unmanaged();
    let host = subnet.host(0, 1);
    let manager = SpecialQp::new(&host, QpType::Qp0);
    let before = host.port_info();
    let edits: [fn(&mut PortInfo); 5] = [
        |info| info.set_state(4),
        |info| info.lid.set(0xc000),
        |info| info.sm_lid.set(0xffff),
        |info| info.set_neighbor_mtu(6),
        |info| info.set_physical_state(7),
    ];
    for edit in edits {
        let answer = edit_port(&host, |info| {
            info.lid.set(5);
            edit(info);
        });
        assert_eq!(answer.header.status_code(), status::INVALID_FIELD);
    }
    let with = |edit: fn(&mut Header)| {
        let mut smp = get::<NodeInfo>(0);
        edit(&mut smp.header);
        smp
    };
    for (request, expected) in [
        (with(|header| header.base_version = 2), status::BAD_VERSION),
        (with(|header| header.class_version = 0), status::BAD_VERSION),
        (with(|header| header.method = Method::DELETE), status::UNSUPPORTED_METHOD),
        (with(|header| header.method = Method::SET), status::UNSUPPORTED_ATTRIBUTE),
        (with(|header| header.attribute_id.set(0xff90)), status::UNSUPPORTED_ATTRIBUTE),
        (get::<PortInfo>(5), status::INVALID_FIELD),
        (get::<PkeyTable>(1), status::INVALID_FIELD),
    ] {
        assert_eq!(
            [host.ask(request), manager.ask_switch(request)]
                .map(|answer| answer.header.status_code()),
            [expected; 2]
        );
    }
    assert_eq!(host.ask(get::<SwitchInfo>(0)).header.status_code(), status::UNSUPPORTED_ATTRIBUTE);
    for request in [
        set(1 << 16, PkeyTable::default()),
        get::<LinearForwardingTable>(768),
        get::<MulticastForwardingTable>(limits::MAX_GROUPS as u32 / 32),
        get::<MulticastForwardingTable>(1 << 28),
    ] {
        assert_eq!(manager.ask_switch(request).header.status_code(), status::INVALID_FIELD);
    }
    assert!(
        host.offer_mad(None, with(|header| header.method = Method::GET_RESPONSE).as_bytes())
            .is_none()
    );
    assert!(host.port_info() == before && subnet.events[0].take().is_empty());
}

#[test]
fn an_m_key_guards_a_port_from_requests_without_it() {
    let subnet = Subnet::start();
    let host = subnet.host(0, 1);
    let remote = |mut request: Smp, m_key: u64| {
        request.m_key.set(m_key);
        host.offer_mad(Some(&DatagramSource::default()), request.as_bytes())
            .map(|answer| value::<PortInfo>(*answer.view()))
    };
    for (protection, seen) in [(0, Some(7)), (1, Some(0)), (2, None)] {
        let info: PortInfo = value(edit_port(&host, |info| {
            (info.m_key, info.m_key_violations) = (7.into(), 0.into());
            info.set_m_key_protection(protection);
        }));
        assert_eq!(remote(get::<PortInfo>(0), 8).map(|info| info.m_key.get()), seen);
        assert_eq!(remote(edited(0, info, |info| info.lid.set(99)), 8), None);
        let after = remote(get::<PortInfo>(0), 7).unwrap();
        assert_eq!(
            (after.lid, after.m_key_violations.get()),
            (info.lid, 1 + u16::from(seen.is_none()))
        );
    }
    edit_port(&host, |info| info.m_key_lease_seconds.set(1));
    assert_eq!(remote(get::<PortInfo>(0), 8), None);
    eventually("the lease has expired", || remote(get::<PortInfo>(0), 8).is_some());
    assert_eq!(remote(get::<PortInfo>(0), 8).unwrap().m_key, 7);
}

#[test]
fn a_pkey_table_that_changes_raises_an_event() {
    let subnet = Subnet::start();
    let host = subnet.host(1, 1);
    for pkey in [0x8001, 0x0001, 0x0001, 0x8002] {
        let mut table: PkeyTable = value(host.ask(get::<PkeyTable>(0)));
        table.pkeys[1].set(pkey);
        value::<PkeyTable>(host.ask(set(0, table)));
        assert_eq!(host.port_info().pkeys[1], pkey);
    }
    assert_eq!(subnet.events[1].take_codes(), [EventCode::PkeyChange; 3]);
}

#[test]
fn the_built_in_manager_routes_a_lid_that_someone_else_has_set() {
    let subnet = Subnet::start();
    let (near, far) = subnet.hosts();
    value::<PortInfo>(edit_port(&far, |info| {
        info.lid.set(0x400);
        info.set_lmc(2);
    }));
    let (client, server, buffer) = (
        near.datagram_qp(QpType::UnreliableDatagram),
        far.datagram_qp(QpType::UnreliableDatagram),
        far.buffer(40),
    );
    server.receive(0, &[buffer.whole()]);
    client.post_datagram(
        0,
        &*near.av(AvAttr::new(near.port, 0x403)),
        (server.number(), QKEY),
        Payload::Inline(&[]),
    );
    assert_eq!(server.receives.next().source.path_bits, 3);
    let manager: SmInfo = value(SpecialQp::new(&near, QpType::Qp0).ask_switch(get::<SmInfo>(0)));
    assert_eq!((manager.state(), manager.priority()), (3, 15));
}

#[test]
fn no_datagram_stops_an_agent() {
    let subnet = Subnet::start();
    let (host, other) = subnet.hosts();
    let (qp0, qp1) = (SpecialQp::new(&host, QpType::Qp0), SpecialQp::new(&host, QpType::Qp1));
    let attributes =
        [1, 0x10, 0x11, 0x12, 0x14, 0x15, 0x16, 0x19, 0x1b, 0x1d, 0x20, 0x31, 0x35, 0x38];
    let mut numbers = fastrand::Rng::with_seed(1);
    let mut random = move || numbers.usize(..);
    for _ in 0..20_000 {
        let mut mad = Mad::default();
        // Mostly zeros, small numbers and all ones, which reach further than noise does.
        mad.as_mut_bytes().fill_with(|| [0, 0, 0, 0, 1, 2, 0xff, random() as u8][random() % 8]);
        let class = [
            Class::SUBNET,
            Class::SUBNET_DIRECTED,
            Class::SUBNET_ADMINISTRATION,
            Class::PERFORMANCE,
        ][random() % 4];
        let method =
            [Method::GET, Method::SET, Method::GET_TABLE, Method::DELETE, mad.header.method]
                [random() % 5];
        let version = 1 + u8::from(class == Class::SUBNET_ADMINISTRATION);
        let Header { class_specific, status, attribute_modifier, .. } = mad.header;
        mad.header = Header {
            class_specific,
            status,
            ..Header::new(class, version, method, attributes[random() % attributes.len()])
        };
        mad.header.attribute_modifier.set([0, 2, 4, attribute_modifier.get()][random() % 4]);
        other.offer_mad(None, mad.as_bytes());
        // A Set may really disable the port that the datagrams come by, or give the switch an M_Key.
        if class.is_subnet() && method == Method::SET && mad.header.attribute_id == PortInfo::ID {
            mad.header.attribute_modifier.set(4);
        }
        let length = if random() % 50 == 0 { random() % 600 } else { 256 };
        let bytes = [mad.as_bytes(), &[0; 344]].concat();
        if class.is_subnet() {
            qp0.send(0xffff, &bytes[..length])
        } else {
            qp1.send(SWITCH_LID, &bytes[..length])
        }
    }
    drop(qp0);
    let qp0 = SpecialQp::new(&host, QpType::Qp0);
    let mut request = get::<NodeInfo>(0).directed(&[1]);
    request.set_hop_pointer(1);
    request.header.transaction_id.set(77);
    // The switch's inbox may still be full, and it drops subnet management packets then.
    eventually("the switch answers", || {
        qp0.send(0xffff, request.as_bytes());
        !qp0.endpoint.receives.is_empty() && qp0.receive().header.transaction_id == 77
    });
}
