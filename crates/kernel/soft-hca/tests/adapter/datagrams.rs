//! The unreliable services: UD, multicast and UC.

use iba::packet::{Grh, MULTICAST_QP};
use zerocopy::FromBytes;

use crate::rig::*;

const UD: QpType = QpType::UnreliableDatagram;
const GROUP: Gid = Gid([0xff, 0x12, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1]);

fn global(route: AvAttr, dest_gid: Gid) -> AvAttr {
    AvAttr {
        grh: Some(GlobalRoute {
            traffic_class: 3,
            flow_label: 0xabcde,
            hop_limit: 9,
            dest_gid,
            ..GlobalRoute::default()
        }),
        ..route
    }
}

#[test]
fn a_datagram_names_its_source_and_leaves_room_for_a_grh() {
    let rig = Rig::new();
    let (near, far) = rig.hosts();
    let (client, server) = (near.datagrams(UD), far.datagrams(UD));
    let (source, target) = (near.filled(&pattern(1, 4096)), far.buffer(4136));
    let route = AvAttr { sl: 5, ..near.route_to(&far) };
    for (route, grh_valid) in [(route, false), (global(route, far.gid()), true)] {
        server.receive(1, &[target.part(0, 10), target.part(10, 4126)]);
        client.post_datagram(
            2,
            &*near.av(route),
            (server.attr().number, QKEY),
            Payload::Segments(&[source.whole()]),
        );
        client.sends.expect(2, Success);
        let received = server.receives.expect(1, Success);
        let from = DatagramSource {
            remote_qp: client.attr().number,
            remote_lid: near.lid(),
            remote_sl: 5,
            grh_valid,
            ..Default::default()
        };
        assert_eq!((received.source, received.length), (from, 4136));
        assert_eq!(
            (target.read(40, 4096), target.read(0, 40) != [0; 40]),
            (source.contents(), grh_valid)
        );
    }
    let grh = Grh::read_from_bytes(&target.read(0, 40)).unwrap();
    assert_eq!(
        (grh.sgid, grh.dgid, grh.traffic_class(), grh.flow_label(), grh.hop_limit),
        (near.gid(), far.gid(), 3, 0xabcde, 9)
    );
}

#[test]
fn a_misaddressed_datagram_is_dropped_and_its_send_succeeds() {
    let rig = Rig::new();
    let (near, far) = rig.hosts();
    let (client, server, target) = (near.datagrams(UD), far.datagrams(UD), far.buffer(40));
    let (route, qp) = (near.route_to(&far), server.attr().number);
    let send = |route, to| {
        client.post_datagram(0, &*near.av(route), to, Payload::Inline(&[]));
        client.sends.expect(0, Success);
    };
    send(route, (qp, QKEY));
    server.receive(1, &[target.whole()]);
    send(route, (qp, QKEY + 1));
    send(route, (qp + 100, QKEY));
    send(AvAttr { dlid: 0x999, ..route }, (qp, QKEY));
    send(AvAttr { dlid: 0xffff, ..route }, (qp, QKEY));
    send(near.route_to(&rig.host(1, 2)), (qp, QKEY));
    send(global(route, near.gid()), (qp, QKEY));
    assert!(server.receives.is_empty() && far.port_info().attr.qkey_ctr == 1);
    send(route, (qp, 1 << 31));
    server.receives.expect(1, Success);
}

#[test]
fn a_failed_send_stops_only_the_send_queue() {
    for wrong_port in [false, true] {
        let rig = Rig::new();
        let host = rig.host(0, 1);
        let (qp, other, buffer) = (host.datagrams(UD), host.datagrams(UD), host.buffer(4097));
        let (route, to, empty) =
            (host.route_to(&host), (qp.attr().number, QKEY), Payload::Inline(&[]));
        let av = host.av(route);
        (1..=2).for_each(|wr_id| qp.receive(wr_id, &[buffer.whole()]));
        if wrong_port {
            qp.post_datagram(1, &*host.av(AvAttr { port: number(2), ..route }), to, empty);
        } else {
            qp.post_datagram(1, &*av, to, Payload::Segments(&[buffer.whole()]));
        }
        qp.post_datagram(2, &*av, to, empty);
        qp.sends.expect(1, if wrong_port { LocalOpErr } else { LocalLenErr });
        qp.sends.expect(2, WrFlushedErr);
        other.post_datagram(0, &*av, to, empty);
        assert_eq!((qp.receives.next().wr_id, qp.state()), (1, QpState::SqError));
        qp.to_rts(QpOptions::default()).unwrap();
        qp.post_datagram(3, &*av, to, empty);
        qp.sends.expect(3, Success);
        qp.receives.expect(2, Success);
    }
}

#[test]
fn a_datagram_too_long_for_its_receive_ends_the_qp() {
    let rig = Rig::new();
    let host = rig.host(0, 1);
    let (client, server, target) = (host.datagrams(UD), host.datagrams(UD), host.buffer(47));
    (1..=2).for_each(|wr_id| server.receive(wr_id, &[target.whole()]));
    client.post_datagram(
        0,
        &*host.av(host.route_to(&host)),
        (server.attr().number, QKEY),
        Payload::Inline(&[1; 8]),
    );
    server.receives.expect(1, LocalLenErr);
    server.receives.expect(2, WrFlushedErr);
    assert!(target.is_untouched());
}

#[test]
fn a_posted_datagram_outlives_its_address_vector() {
    let rig = Rig::new();
    let (near, far) = rig.hosts();
    let (client, server, target) = (near.datagrams(UD), far.datagrams(UD), far.buffer(40));
    server.receive(1, &[target.whole()]);
    client.modify(QpModify::Sqd { event: false }).unwrap();
    client.post_datagram(
        0,
        &*near.av(near.route_to(&far)),
        (server.attr().number, QKEY),
        Payload::Inline(&[]),
    );
    assert!(server.receives.is_empty());
    client.to_rts(QpOptions::default()).unwrap();
    server.receives.expect(1, Success);
}

#[test]
fn a_multicast_reaches_each_attached_qp_once() {
    let rig = Rig::new();
    let hosts = [rig.host(0, 1), rig.host(0, 2), rig.host(1, 1)];
    let attach = |end: &Endpoint, mgid, mlid| end.qp.attach(passive(), mgid, mlid, None).map(Owned);
    let members: Vec<_> =
        hosts.iter().cycle().take(30).map(|host| (host.datagrams(UD), host.buffer(48))).collect();
    let mut attachments = Vec::new();
    for (index, (member, buffer)) in members.iter().enumerate() {
        (0..3).for_each(|wr_id| member.receive(wr_id, &[buffer.whole()]));
        attachments.push(attach(member, Gid([0xff; 16]), 0xc001).unwrap());
        attachments.push(attach(member, GROUP, 0xc002).unwrap());
        attachments.extend((0..index % 3).map(|_| attach(member, GROUP, 0xc001).unwrap()));
    }
    let (sender, av) =
        (&members[0].0, hosts[0].av(global(AvAttr::new(hosts[0].port, 0xc001), GROUP)));
    attachments.push(attach(sender, GROUP, 0xc001).unwrap());
    let send = || {
        sender.post_datagram(0, &*av, (MULTICAST_QP, QKEY), Payload::Inline(b"everyone"));
        sender.sends.expect(0, Success);
    };
    send();
    attachments.clear();
    send();
    for (index, (member, buffer)) in members.iter().enumerate() {
        let attached = index == 0 || index % 3 != 0;
        assert_eq!(
            (member.receives.cq.peek(), buffer.read(40, 8) == b"everyone"),
            (Ok(attached.into()), attached)
        );
    }
    assert_eq!(attach(sender, hosts[0].gid(), 0xc001).err(), Some(Status::InvalidGid));
    assert_eq!(attach(sender, GROUP, 0xbfff).err(), Some(Status::InvalidLid));
    assert_eq!(
        attach(&hosts[0].qp(QpType::ReliableConnected), GROUP, 0xc001).err(),
        Some(Status::InvalidServiceType)
    );
}

#[test]
fn an_unreliable_connection_carries_sends_and_writes_and_drops_what_it_cannot_take() {
    let pair = Pair::new(QpType::UnreliableConnected, Terms::default());
    let (source, sent, written) =
        (pair.near.filled(&pattern(2, 70_000)), pair.far.buffer(70_000), pair.far.buffer(70_000));
    assert_eq!(pair.client.run(SEND, &[source.whole()]), Success);
    assert_eq!(pair.client.run(write_to(written.remote(1)), &[source.whole()]), Success);
    assert!(written.is_untouched() && pair.server.state() == QpState::Rts);

    pair.server.receive(1, &[sent.whole()]);
    assert_eq!(pair.client.run(SEND, &[source.whole()]), Success);
    assert_eq!(pair.client.run(write_to(written.remote(0)), &[source.whole()]), Success);
    assert_eq!(pair.server.receives.expect(1, Success).length, 70_000);
    assert!(sent.contents() == source.contents() && written.contents() == source.contents());
}
