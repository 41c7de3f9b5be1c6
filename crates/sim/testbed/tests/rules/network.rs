//! Sockets that are used correctly, on a network in memory.

use std::collections::HashSet;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::thread;
use std::time::{Duration, Instant};

use testbed::Status;
use testbed::net::{Bottleneck, DadState, Impairments, Network, Variety};

use crate::planted::*;
use crate::wsk::*;

fn nodes<const N: usize>(network: &Network) -> [Node; N] {
    std::array::from_fn(|index| Node::new(on(network, index as u8 + 1), node(index as u8 + 1)))
}

#[test]
fn a_machine_without_an_interface_reaches_only_itself() {
    let home = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0);
    let alone = Node::new(idle(), home);
    assert_eq!(alone.send(node(2), b"away"), Status::NETWORK_UNREACHABLE);
    assert_eq!(alone.send(alone.local(), b"home"), Status::SUCCESS);
    assert_eq!(alone.next().source, SocketAddrV4::new(Ipv4Addr::LOCALHOST, 49152));
    alone.end();
}

#[test]
fn udp_and_raw_sends_reach_a_peer_and_an_endpoint_sees_them() {
    let network = Network::new();
    let ([a, b], endpoint) = (nodes(&network), network.endpoint());
    assert_eq!(a.send(node(2), b"udp"), Status::SUCCESS);
    let got = b.next();
    assert_eq!((got.source, got.destination), (node(1), Some(*node(2).ip())));
    assert_eq!((&got.payload[..], got.flags, got.irql), (&b"udp"[..], 8, 2));
    assert_eq!(endpoint.receive(LONG).unwrap().payload(), b"udp");

    let source = SocketAddrV4::new(*node(1).ip(), 0xC123);
    let mut packet = ip_packet(1, source, node(2), b"bad");
    packet[27] = 1;
    assert_eq!(a.send_raw(node(2), &packet), Status::SUCCESS);
    let mut packet = ip_packet(1, source, node(2), b"raw");
    assert_eq!(a.send_raw(node(2), &packet), Status::SUCCESS);
    assert_eq!(b.next().payload, b"raw");
    endpoint.receive(LONG).unwrap();
    packet[10..12].copy_from_slice(&[0x26, 0xCB]);
    assert_eq!(endpoint.receive(LONG).unwrap().bytes(), packet);

    let stranger = "192.0.2.9:7".parse().unwrap();
    endpoint.send(stranger, node(2), b"");
    assert_eq!(b.next().source, stranger);
    assert_eq!(endpoint.receive(Duration::ZERO), None);
    [a, b].into_iter().for_each(Node::end);
}

#[test]
fn a_send_gathers_a_chain_and_takes_its_source_from_pktinfo() {
    let network = Network::new();
    let (a, endpoint) = (Node::new(on(&network, 1), ANY), network.endpoint());
    a.machine.network().set_address(*node(9).ip(), 24, DadState::Preferred);
    inside(&a.machine, |cpu| {
        let [head, tail] = [Buffer::new(cpu, b"..he")?, Buffer::new(cpu, b"llo..")?];
        cpu.write(head.mdl, &tail.mdl)?;
        let info = memory(&[24, 19 << 32, word(*node(9).ip())]);
        let arguments = [memory(&[head.mdl, 2, 5]), 0, sockaddr(node(2)), 24, info];
        assert_eq!(a.socket.perform(cpu, Socket::SEND_TO, &arguments)?, Status::SUCCESS);
        head.free(cpu).and_then(|()| tail.free(cpu))
    });
    let packet = endpoint.receive(LONG).unwrap();
    assert_eq!((packet.source(), packet.payload()), (node(9), &b"hello"[..]));
    a.end();
}

#[test]
fn sends_fail_with_a_foreign_source_above_the_mtu_and_without_a_link() {
    let network = Network::new();
    let [a, b] = nodes(&network);
    let raw = |from, size| a.send_raw(node(2), &ip_packet(1, from, node(2), &vec![0; size]));
    assert_eq!(raw(node(3), 1), Status::INVALID_ADDRESS_COMPONENT);
    assert_eq!(raw(node(1), 1473), Status::INVALID_BUFFER_SIZE);
    assert_eq!(raw(node(1), 1472), Status::SUCCESS);
    assert_eq!(a.send(node(2), &[0; 3000]), Status::SUCCESS);
    assert_eq!(a.set(DONTFRAGMENT, 1), Status::SUCCESS);
    assert_eq!(a.send(node(2), &[0; 3001]), Status::INVALID_BUFFER_SIZE);
    a.machine.network().set_mtu(9000);
    assert_eq!(a.send(node(2), &[0; 3002]), Status::SUCCESS);
    a.machine.network().set_link(false);
    assert_eq!(a.send(node(2), b"down"), Status::NETWORK_UNREACHABLE);
    b.send(node(1), b"lost");
    a.machine.network().set_link(true);
    b.send(node(1), b"back");
    assert_eq!(a.next().payload, b"back");
    a.send(node(2), b"up");
    assert_eq!([(); 3].map(|()| b.next().payload.len()), [1472, 3000, 2]);
    a.machine.network().remove_address(*node(1).ip());
    assert_eq!(a.send(node(2), b"gone"), Status::INVALID_ADDRESS_COMPONENT);
    [a, b].into_iter().for_each(Node::end);

    let denied = Node::new(on(&network, 3).without_raw_sockets(), node(3));
    assert_eq!(denied.send_raw(node(2), b"x"), Status::ACCESS_DENIED);
    denied.end();
}

#[test]
fn a_bind_needs_a_preferred_address_and_a_port_that_it_may_have() {
    let second_bind = |first, second, exclusive| {
        let holder = Node::new(on(&Network::new(), 1), first);
        holder.machine.network().set_address(*node(2).ip(), 24, DadState::Preferred);
        holder.machine.network().set_address(*node(3).ip(), 24, DadState::Tentative);
        inside(&holder.machine, |cpu| {
            let socket = holder.socket.client.socket(cpu, UDP, 0)?;
            socket.set(cpu, EXCLUSIVE, exclusive)?;
            let status = socket.bind(cpu, second)?;
            socket.close(cpu).and_then(|()| holder.socket.end(cpu)).map(|()| status)
        })
    };
    assert_eq!(second_bind(node(1), node(2), 1), Status::SUCCESS);
    assert_eq!(second_bind(node(1), ANY, 0), Status::SUCCESS);
    assert_eq!(second_bind(node(1), ANY, 1), Status::ADDRESS_ALREADY_EXISTS);
    assert_eq!(second_bind(node(1), node(1), 0), Status::ADDRESS_ALREADY_EXISTS);
    assert_eq!(second_bind(ANY, node(1), 0), Status::ACCESS_DENIED);
    assert_eq!(second_bind(node(1), node(3), 0), Status::INVALID_ADDRESS_COMPONENT);
    assert_eq!(second_bind(node(1), node(4), 0), Status::INVALID_ADDRESS_COMPONENT);
}

#[test]
fn multicasts_reach_members_and_the_receiver_decides_on_its_own() {
    let network = Network::new();
    let ([a, b], endpoint) = (nodes(&network), network.endpoint());
    let group = word(*GROUP.ip());
    assert_eq!([&a, &b].map(|it| it.set(ADD_MEMBERSHIP, group)), [Status::SUCCESS; 2]);
    assert_eq!(a.set(ADD_MEMBERSHIP, group), Status::INVALID_ADDRESS_COMPONENT);
    assert_eq!(a.machine.network().sockets()[0].groups, [*GROUP.ip()]);
    assert_eq!(a.set(MULTICAST_IF, word(*node(1).ip())), Status::SUCCESS);
    assert_eq!(a.set(MULTICAST_TTL, 9), Status::SUCCESS);
    a.send(GROUP, b"all");
    assert_eq!(endpoint.receive(LONG).unwrap().bytes()[8], 9);
    for got in [a.next(), b.next()] {
        assert_eq!((got.destination, got.flags), (Some(*GROUP.ip()), 0x808));
    }
    assert_eq!(a.set(MULTICAST_LOOP, 0), Status::SUCCESS);
    assert_eq!(b.set(DROP_MEMBERSHIP, group), Status::SUCCESS);
    a.send(GROUP, b"none");
    b.send(GROUP, b"last");
    a.send(node(2), b"last");
    assert_eq!([a.next().payload, b.next().payload], [b"last"; 2]);
    [a, b].into_iter().for_each(Node::end);
}

#[test]
fn a_dead_socket_says_so_and_can_only_be_closed() {
    let [a] = nodes(&Network::new());
    a.machine.network().kill_socket(a.machine.network().sockets()[0].id);
    assert!(a.received.try_recv().unwrap().is_none());
    assert_eq!([a.send(node(2), b"x"), a.set(PKTINFO, 1)], [Status::FILE_FORCED_CLOSED; 2]);
    a.end();
}

#[test]
fn variety_takes_every_liberty_but_keeps_the_bytes_and_each_flow_in_order() {
    const COUNT: usize = 400;
    let network = Network::new();
    let variety = Variety { seed: 7, missing_pktinfo: true };
    let (a, endpoint) =
        (Node::new(on(&network, 1).socket_variety(variety), node(1)), network.endpoint());
    let payload = |index: usize| Vec::from_iter((0..index).map(|at| (at + index) as u8));
    // The delay lets lists gather.
    a.machine.network().impair(Impairments { delay: SHORT, ..Impairments::default() });
    (0..COUNT).for_each(|index| endpoint.send(node(2 + index as u8 % 2), node(1), &payload(index)));
    let all = Vec::from_iter((0..COUNT).map(|_| a.next()));
    for flow in [0, 1] {
        let got = all.iter().filter(|it| it.source == node(2 + flow)).map(|it| it.payload.clone());
        assert!(got.eq((flow.into()..COUNT).step_by(2).map(payload)));
    }
    let liberties: [fn(&Received) -> bool; 7] = [
        |it| it.irql == 0,
        |it| it.flags == 8,
        |it| it.has_next,
        |it| it.offset > 0,
        |it| it.mdls > 1,
        |it| it.unmapped_mdls > 0,
        |it| it.destination.is_none(),
    ];
    assert!(liberties.iter().all(|is| all.iter().any(is) && !all.iter().all(is)));
    assert_eq!(all.iter().map(|it| it.thread).collect::<HashSet<_>>().len(), 2);

    inside(&a.machine, |cpu| {
        let start = |index| {
            let (buffer, request) = (Buffer::new(cpu, &[index])?, a.socket.client.request(cpu)?);
            let returned = a.socket.start_send(cpu, node(2), buffer.whole(), request.irp)?;
            Ok((buffer, request, returned))
        };
        let sends = (0..50).map(start).collect::<Step<Vec<_>>>()?;
        assert!(sends.iter().any(|send| send.2 == Status::PENDING));
        sends.iter().try_for_each(|send| send.1.finish(cpu).and_then(|_| send.0.free(cpu)))
    });
    assert!((0..50).all(|index| endpoint.receive(LONG).unwrap().payload() == [index]));
    a.end();
}

/// Which of 200 datagrams of 100 bytes, sent at once, get through.
fn survivors(impairments: Impairments) -> Vec<u8> {
    let network = Network::new();
    let ([a], endpoint) = (nodes(&network), network.endpoint());
    a.machine.network().impair(impairments);
    (0..200).for_each(|index| endpoint.send(node(2), node(1), &[index; 72]));
    a.machine.network().impair(Impairments::default());
    endpoint.send(node(2), node(1), b"");
    let survivors = std::iter::from_fn(|| a.next().payload.first().copied()).collect();
    a.end();
    survivors
}

#[test]
fn impairments_are_seeded_and_never_early() {
    let lossy = |seed| survivors(Impairments { seed, loss: 0.25, ..Impairments::default() });
    let first = lossy(1);
    assert!((125..175).contains(&first.len()) && first == lossy(1) && first != lossy(2));

    let bottleneck = Some(Bottleneck { bits_per_second: 80_000, queue_bytes: 500 });
    let start = Instant::now();
    let passed = survivors(Impairments { bottleneck, delay: SHORT, ..Impairments::default() });
    assert!(passed.starts_with(&[0, 1, 2, 3, 4]));
    assert!(start.elapsed() >= SHORT + Duration::from_millis(10) * passed.len() as u32);
}

/// Checks that polls and the receive thread share the arrivals of `send` and keep their order.
pub fn assert_polls_take_part(receiver: &Node, send: impl Fn(&[u8])) {
    let (start, mut index, mut polled) = (Instant::now(), 0_u32, 0);
    let process = receiver.machine.spawn(testbed::Account::User);
    while polled < 100 {
        assert!(start.elapsed() < LONG);
        for next in index..index + 8 {
            send(&next.to_le_bytes());
            polled += process.poll_network();
        }
        assert!((index..index + 8).all(|next| receiver.next().payload == next.to_le_bytes()));
        index += 8;
    }
    process.stop_polling_network();
    send(b"unpolled");
    assert_ne!(receiver.next().thread, thread::current().id());
}

#[test]
fn a_polling_thread_takes_arrivals_itself() {
    let network = Network::new();
    let ([a], endpoint) = (nodes(&network), network.endpoint());
    assert_polls_take_part(&a, |bytes| endpoint.send(node(2), node(1), bytes));
    a.end();
}
