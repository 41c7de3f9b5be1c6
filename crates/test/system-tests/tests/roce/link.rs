//! The port follows its address, its interface, its sockets and the machine's power.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;

use iba::verbs::{Mtu, QpModify, ToInit};
use ibal::cm::{Connection, Listener};
use ibal::roce::Condition;
use ibal::{Cause, CompletionStatus, LinkState, PnpClass, PnpEvent, QpType};
use system_tests::{ALL_ACCESS, PATIENCE, QKEY, address, connect, connect_with};
use testbed::net::DadState;
use testbed::{Config, Pnp, Status};

use crate::*;

#[track_caller]
fn await_condition(bed: &Bed, condition: Condition) {
    let (instance, is_up) = (bed.instance(), condition == Condition::Up);
    eventually(condition.name(), || report(&instance).condition == condition);
    let state = Node::first(instance).port.attr.link_state;
    assert_eq!((state == LinkState::Active, !bed.network().sockets().is_empty()), (is_up, is_up));
}

#[test]
fn a_connection_outlasts_each_kind_of_outage() {
    let bed = Bed::pair();
    let (a, b) = bed.nodes();
    let ((near, _far), network) = (connect(&a, &b), bed.network());
    let mut watch = a.instance.watch(PnpClass::Port).unwrap();
    let mut await_event = |event| while watch.next(PATIENCE).unwrap().unwrap().event != event {};
    await_event(PnpEvent::RegComplete);
    let outages: [(Condition, &dyn Fn(bool)); 5] = [
        (Condition::LinkDown, &|up| network.set_link(up)),
        (Condition::SmallMtu, &|up| network.set_mtu(if up { 9000 } else { 300 })),
        (Condition::Unplugged, &|up| a.instance.set_link(a.port.attr.guid, up).unwrap()),
        (Condition::NoAddress, &|up| match up {
            true => network.set_address(address(1), 24, DadState::Preferred),
            false => network.remove_address(address(1)),
        }),
        (Condition::NoAddress, &|up| {
            network.set_address(
                address(1),
                24,
                if up { DadState::Preferred } else { DadState::Duplicate },
            );
        }),
    ];
    for (seed, (condition, set)) in (1..).zip(outages) {
        set(false);
        await_condition(&bed, condition);
        await_event(PnpEvent::PortDown);
        near.post(Work::write(0, &[], b.memory.remote(0))).unwrap();
        set(true);
        await_condition(&bed, Condition::Up);
        await_event(PnpEvent::PortActive);
        a.success(0);
        write(&a, &near, &b, seed);
    }
    for is_raw in [false, true] {
        let dead = network.sockets().into_iter().find(|it| it.is_raw == is_raw).unwrap().id;
        network.kill_socket(dead);
        write(&a, &near, &b, dead);
        assert!(network.sockets().iter().all(|socket| socket.id != dead));
    }
}

#[test]
fn a_group_that_cannot_be_joined_leaves_the_port_up_and_is_tried_again() {
    let options_left = Arc::new(AtomicI32::new(-1));
    let left = options_left.clone();
    let bed = Bed::on_network(&Network::new(), 1, |config| {
        config.fail_when(move |call| {
            call.routine == "WskControlSocket" && left.fetch_sub(1, SeqCst) == 0
        })
    });
    let (node, network) = (Node::first(bed.instance()), bed.network());
    let groups = || Vec::from_iter(network.sockets().into_iter().flat_map(|socket| socket.groups));
    let flap = |up| {
        network.set_link(up);
        await_condition(&bed, if up { Condition::Up } else { Condition::LinkDown });
    };
    flap(false);
    let before = options_left.load(SeqCst);
    flap(true);
    let for_opening = before - options_left.load(SeqCst);

    flap(false);
    let (qp, wanted) =
        (node.qp(QpType::UnreliableDatagram), [1, 2].map(|it| Ipv4Addr::new(239, 0, 0, it)));
    qp.activate(node.port.attr.number, QKEY).unwrap();
    let _attachments = wanted.map(|group| qp.attach(group.into(), 0).unwrap());
    options_left.store(for_opening, SeqCst);
    flap(true);
    let sockets = Vec::from_iter(network.sockets().iter().map(|socket| socket.id));
    bed.await_line("cannot join or leave a group (0xc000009a)");
    eventually("both are joined", || groups().len() == 2);
    assert!(network.sockets().iter().map(|socket| socket.id).eq(sockets));
}

#[test]
fn a_subnet_of_all_addresses_admits_nobody() {
    let bed = machine(&Network::new(), 1);
    bed.network().set_address(address(1), 0, DadState::Preferred);
    eventually("the peers follow", || {
        report(&bed.instance()).peers == ["10.0.0.1".parse().unwrap()]
    });
}

#[test]
fn a_fallen_mtu_fails_long_packets_with_its_cause_and_bounds_new_paths() {
    let bed = Bed::pair();
    let (a, b) = bed.nodes();
    let [near, far] = [&a, &b].map(|node| node.qp(QpType::ReliableConnected));
    connect_with((&a, &near), (&b, &far), |it| ibal::Connection { ack_timeout: 13, ..it });
    bed.network().set_mtu(1500);
    eventually("the MTU has fallen", || a.port_attr().mtu.bytes() == 1024);
    near.post(Work::write(1, a.memory.segment(..4096), b.memory.remote(0))).unwrap();
    a.expect(1, CompletionStatus::TimeoutRetryErr);
    assert_eq!(near.cause().unwrap(), Some(Cause::AboveLinkMtu { mtu: 1024 }));
    let (client, _server) = addresses::connected(&a, &b, (address(2), 0).into());
    write(&a, &client, &b, 2);
}

#[test]
fn a_client_takes_the_servers_smaller_mtu_unless_that_would_hide_flushed_receives() {
    let network = Network::new();
    let small = testbed::net::Interface::on(&network, address(1), 24).mtu(1500);
    let beds = [Bed::on_network(&network, 1, |it| it.interface(small)), machine(&network, 2)];
    let [a, b] = beds.each_ref().map(|bed| Node::first(bed.instance()));
    assert_eq!([&a, &b].map(|node| node.port_attr().mtu.bytes()), [1024, 4096]);
    let (client, _server) = addresses::connected(&b, &a, (address(1), 0).into());
    assert_eq!(client.query().unwrap().primary_av.unwrap().path_mtu, Mtu::Bytes1024.to_raw());
    write(&b, &client, &a, 1);

    let listener = Listener::bind_address(&a.instance, (address(1), 0).into()).unwrap();
    let qp = b.qp(QpType::ReliableConnected);
    qp.modify(&QpModify::Init(ToInit {
        port: b.port.attr.number,
        qkey: 0,
        pkey_index: 0,
        access: ALL_ACCESS,
    }))
    .unwrap();
    let refusal = Connection::connect_address(qp, listener.local_addr().unwrap()).err().unwrap();
    assert!(refusal.to_string().contains("above that of the peer's link"), "{refusal}");
}

#[test]
fn the_machine_starts_before_winsock_and_the_port_follows() {
    let bed = Bed::on_network(&Network::new(), 1, Config::without_wsk);
    await_condition(&bed, Condition::NoWinsock);
    bed.network().start_wsk();
    await_condition(&bed, Condition::Up);
}

#[test]
fn without_raw_sockets_the_port_names_the_setting_that_works() {
    let network = Network::new();
    let refused = Bed::on_network(&network, 3, Config::without_raw_sockets);
    await_condition(&refused, Condition::NoRawSocket);
    refused.await_line("RoceUdpSend does without one (0xc0000022)");

    let udp = Bed::on_network(&network, 1, |it| it.without_raw_sockets().dword("RoceUdpSend", 1));
    let raw = machine(&network, 2);
    let (a, b) = (Node::first(udp.instance()), Node::first(raw.instance()));
    let (near, far) = connect(&a, &b);
    write(&a, &near, &b, 1);
    write(&b, &far, &a, 2);
}

#[test]
fn sleep_and_removal_end_stalled_sends_and_the_port_returns() {
    let bed = Bed::pair();
    for (leave, back) in [(Pnp::Sleep, Pnp::Resume), (Pnp::SurpriseRemove, Pnp::Add)] {
        let (a, b) = bed.nodes();
        let pairs = Vec::from_iter((0..40).map(|_| connect(&a, &b)));
        let [from, to] = [&a, &b].map(|node| node.pd.register(1 << 20, ALL_ACCESS).unwrap());
        bed.network().hold_sends(true);
        for (near, _) in &pairs {
            near.post(Work::write(1, from.segment(..), to.remote(0))).unwrap();
        }
        eventually("every slot is taken", || report(&a.instance).count(Counter::Sent) >= 256);
        assert_eq!(bed.pnp(leave), Status::SUCCESS);
        assert!(bed.network().sockets().is_empty());
        bed.network().hold_sends(false);
        drop((pairs, from, a));
        assert_eq!(bed.pnp(back), Status::SUCCESS);
        await_condition(&bed, Condition::Up);
        let (a, b) = bed.nodes();
        write(&a, &connect(&a, &b).0, &b, 1);
    }
}

#[test]
fn qps_that_found_the_sockets_busy_go_on() {
    let bed = Bed::pair();
    let (a, b) = bed.nodes();
    let pairs = Vec::from_iter((0..40).map(|_| connect(&a, &b)));
    bed.network().hold_sends(true);
    for (near, _) in &pairs {
        near.post(Work::write(1, a.memory.segment(..), b.memory.remote(0))).unwrap();
    }
    eventually("every slot is taken", || report(&a.instance).count(Counter::Sent) == 256);
    bed.network().hold_sends(false);
    pairs.iter().for_each(|_| _ = a.success(1));
}
