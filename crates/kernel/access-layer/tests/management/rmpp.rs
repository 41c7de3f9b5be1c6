//! RMPP between two of our agents, and against a raw agent that plays the peer by hand.

use access_layer::mad::*;
use iba::Gid;
use iba::mad::rmpp::{Kind, RmppHeader, RmppMad, Status as Reason, flags::FIRST, flags::LAST};
use iba::mad::{Class, Mad, Method};
use verbs::CompletionStatus::{self, BadRespErr, Canceled, LocalLenErr, Success, TimeoutRetryErr};
use verbs::{Faults, GlobalRoute};
use zerocopy::IntoBytes;

use crate::subnet::*;

/// The size of the headers of [`LONG`], and of the data in each segment.
const HEADERS: usize = 40;
const ROOM: usize = 216;

fn message(head: &Mad, length: usize, to: Address) -> (Outgoing, Vec<u8>) {
    let mut outgoing = Outgoing::zeroed(length, Destination::Port(to)).unwrap();
    let mut next = random(length as u64);
    outgoing.bytes_mut().fill_with(|| next() as u8);
    outgoing.bytes_mut()[..24].copy_from_slice(head.header.as_bytes());
    outgoing.rmpp = true;
    let payload = outgoing.bytes_mut()[36..].to_vec();
    (outgoing, payload)
}

fn rmpp(incoming: &Incoming) -> RmppHeader {
    incoming.mad().view::<RmppMad>().rmpp
}

pub fn packet(mut mad: Mad, header: RmppHeader) -> Mad {
    mad.view_mut::<RmppMad>().rmpp = header;
    mad
}

pub fn data(position: u8, segment: u32, length: u32) -> RmppHeader {
    RmppHeader::new(Kind::DATA, position, segment, length)
}

pub fn summary(incoming: &Incoming) -> (Kind, Reason, u32, u32) {
    let header = rmpp(incoming);
    (header.kind, header.status, header.segment.get(), header.length_or_window.get())
}

#[test]
fn messages_of_every_shape_arrive_whole_in_both_directions() {
    let subnet = Subnet::new();
    let client = subnet.client(0);
    for (class, headers) in [(LONG, 40), (Class::SUBNET_ADMINISTRATION, 56), (PLAIN, 36)] {
        let (server, room) = (subnet.server(1, class, Mode::Rmpp), 256 - headers);
        for (id, size) in
            (0..).zip([0, 1, room, room + 1, 2 * room, 17 * room, 17 * room + 1, 9001])
        {
            let (request, asked) = message(&get(class, id), headers + size, subnet.address(1));
            client.try_send(request.awaiting(FOREVER)).unwrap();
            let request = server.next();
            assert!(request.bytes()[36..] == asked, "{size} bytes of class {class:?}");

            let (answer, answered) =
                message(&response(&request), headers + size * 2, request.reply_address());
            server.try_send(answer).unwrap();
            assert!(client.end().response.unwrap().bytes()[36..] == answered);
            assert_eq!(server.end().status, Success);
        }
    }
    subnet.finish(client);
}

#[test]
fn a_transfer_survives_loss_duplication_and_reordering() {
    let subnet = Subnet::new();
    let (client, server) = (subnet.client(0), subnet.server(1, LONG, Mode::Default));
    let rate = Faults::ALWAYS / 20;
    subnet.set_faults(Faults {
        seed: 5,
        loss: rate,
        duplication: rate,
        reordering: rate,
        ..Faults::default()
    });
    let (mut request, payload) = message(&get(LONG, 1), 30_000, subnet.address(1));
    request.retry = millis(5, 5000);
    client.try_send(request).unwrap();
    assert!(server.next().bytes()[36..] == payload);
    assert_eq!(client.end().status, Success);
    subnet.finish((client, server));
}

#[test]
fn the_sender_keeps_to_the_window_and_states_the_lengths() {
    let subnet = Subnet::new();
    let (client, peer) = (subnet.client(0), subnet.server(1, LONG, Mode::Raw));
    let (mut request, _) = message(&get(LONG, 1), HEADERS + 3 * ROOM + 10, subnet.address(1));
    request.retry = FOREVER;
    client.try_send(request).unwrap();
    let first = peer.next();
    let seen = |incoming: &Incoming| {
        (rmpp(incoming).flags() & (FIRST | LAST), summary(incoming).2, summary(incoming).3)
    };
    assert_eq!(seen(&first), (FIRST, 1, 3 * 220 + 14));
    let ack = |segment, window| {
        peer.tell(
            &packet(response(&first), RmppHeader::new(Kind::ACK, 0, segment, window)),
            subnet.address(0),
        );
    };
    // A plain datagram from the same service shows that nothing else was on its way.
    let nothing_more = || {
        client.tell(&get(LONG, 99), subnet.address(1));
        assert!(!rmpp(&peer.next()).is_active());
    };
    nothing_more();
    ack(1, 3);
    assert_eq!([seen(&peer.next()), seen(&peer.next())], [(0, 2, 0), (0, 3, 0)]);
    nothing_more();
    ack(3, 9);
    assert_eq!(seen(&peer.next()), (LAST, 4, 14));
    ack(4, 4);
    assert_eq!(client.end().status, Success);
    subnet.finish((client, peer, first));
}

#[test]
fn the_sender_gives_up_on_a_bad_or_silent_receiver_and_says_so() {
    let subnet = Subnet::new();
    let (client, peer) = (subnet.client(0), subnet.server(1, LONG, Mode::Raw));
    let ack = |segment, window| RmppHeader::new(Kind::ACK, 0, segment, window);
    let start = |retry| {
        let (mut request, _) = message(&get(LONG, 1), 5000, subnet.address(1));
        request.retry = retry;
        (client.try_send(request).unwrap(), peer.next())
    };
    let ends = |status: CompletionStatus, reason: Option<Reason>| {
        assert_eq!(client.end().status, status);
        reason.inspect(|&reason| assert_eq!(summary(&peer.next()), (Kind::ABORT, reason, 0, 0)));
    };
    let mut odd = ack(1, 2);
    odd.status = Reason::UNSPECIFIED;
    for (answer, status, reason) in [
        (ack(2, 9), BadRespErr, Some(Reason::SEGMENT_TOO_BIG)),
        (ack(u32::MAX, u32::MAX), BadRespErr, Some(Reason::SEGMENT_TOO_BIG)),
        (ack(1, 0), BadRespErr, Some(Reason::WINDOW_TOO_SMALL)),
        (odd, BadRespErr, Some(Reason::BAD_STATUS)),
        (RmppHeader::new(Kind::STOP, 0, 0, 0), Canceled, None),
        (RmppHeader::new(Kind::ABORT, 0, 0, 0), Canceled, None),
    ] {
        peer.tell(&packet(response(&start(FOREVER).1), answer), subnet.address(0));
        ends(status, reason);
    }
    client.agent.cancel(start(FOREVER).0).unwrap();
    ends(Canceled, Some(Reason::UNSPECIFIED));
    start(millis(2, 1));
    assert_eq!(summary(&peer.next()).2, 1);
    ends(TimeoutRetryErr, Some(Reason::TOO_MANY_RETRIES));
    subnet.finish((client, peer));
}

#[test]
fn the_receiver_aborts_a_transfer_that_breaks_a_rule() {
    let subnet = Subnet::new();
    let (peer, server) = (
        subnet.open(0, Interface::General, Mode::Raw, None),
        subnet.server(1, LONG, Mode::Default),
    );
    let (mut version, mut status) = (data(FIRST | LAST, 1, 220), data(FIRST | LAST, 1, 220));
    (version.version, status.status) = (2, Reason::UNSPECIFIED);
    let cases: [(&[RmppHeader], Reason); 13] = [
        (&[version], Reason::UNSUPPORTED_VERSION),
        (&[status], Reason::BAD_STATUS),
        (&[RmppHeader::new(Kind(9), FIRST, 1, 0)], Reason::BAD_KIND),
        (&[data(0, 1, 0)], Reason::BAD_SEGMENT),
        (&[data(FIRST, 2, 0)], Reason::BAD_SEGMENT),
        (&[data(0, 0, 0)], Reason::BAD_SEGMENT),
        (&[data(FIRST | LAST, 1, 221)], Reason::BAD_LENGTH),
        (&[data(FIRST | LAST, 1, u32::MAX)], Reason::BAD_LENGTH),
        (&[data(FIRST | LAST, 1, 3)], Reason::BAD_LENGTH),
        (&[data(FIRST, 1, 100)], Reason::BAD_LENGTH),
        (&[data(FIRST, 1, 0), data(LAST, 2, 5000)], Reason::BAD_LENGTH),
        (&[data(FIRST, 1, 1000), data(LAST, 2, 220)], Reason::BAD_LENGTH),
        (&[data(FIRST, 1, 300), data(0, 2, 0)], Reason::BAD_LENGTH),
    ];
    for (id, (segments, reason)) in (0..).zip(cases) {
        segments
            .iter()
            .for_each(|header| peer.tell(&packet(get(LONG, id), *header), subnet.address(1)));
        (1..segments.len()).for_each(|_| assert_eq!(summary(&peer.next()).0, Kind::ACK));
        assert_eq!(summary(&peer.next()), (Kind::ABORT, reason, 0, 0), "{segments:?}");
    }
    assert!(server.received.try_recv().is_err());
    subnet.finish((peer, server));
}

#[test]
fn the_receiver_acknowledges_old_segments_again_and_delivers_once() {
    let subnet = Subnet::new();
    let (peer, server) = (
        subnet.open(0, Interface::General, Mode::Raw, None),
        subnet.server(1, LONG, Mode::Default),
    );
    let send = |header| peer.tell(&packet(get(LONG, 1), header), subnet.address(1));
    let acknowledged = |segment, window| {
        assert_eq!(summary(&peer.next()), (Kind::ACK, Reason::NORMAL, segment, window))
    };
    for _ in 0..2 {
        send(data(FIRST, 1, 0));
        acknowledged(1, 17);
    }
    subnet.drops(1, || send(data(LAST, 3, 14)));
    send(data(0, 2, 0));
    for _ in 0..2 {
        send(data(LAST, 3, 14));
        acknowledged(3, 3);
    }
    assert_eq!(server.next().bytes().len(), HEADERS + 2 * ROOM + 10);
    assert!(server.received.try_recv().is_err());

    // A sender's abort makes the receiver forget.
    send(data(FIRST, 1, 0));
    acknowledged(1, 17);
    send(RmppHeader::new(Kind::ABORT, 0, 0, 0));
    subnet.drops(1, || send(data(LAST, 2, 14)));
    subnet.finish((peer, server));
}

/// Behind a router, and on Ethernet, all peers have one LID.
#[test]
fn transfers_that_differ_only_in_their_senders_gid_do_not_mix() {
    let subnet = Subnet::new();
    let (peer, server) = (
        subnet.open(0, Interface::General, Mode::Raw, None),
        subnet.server(1, LONG, Mode::Default),
    );
    let [src_gid, dest_gid] =
        [0, 1].map(|port| Gid::new(Gid::DEFAULT_PREFIX, subnet.attr(port).guid));
    let route = GlobalRoute { src_gid, dest_gid, hop_limit: 1, ..Default::default() };
    let segments = [data(FIRST, 1, 0), data(LAST, 2, 220)];
    for (segment, mark, grh) in
        [(0, 1, None), (0, 2, Some(route)), (1, 2, Some(route)), (1, 1, None)]
    {
        let mad = Mad { data: [mark; 232], ..get(LONG, 1) };
        peer.tell(&packet(mad, segments[segment]), Address { grh, ..subnet.address(1) });
    }
    for mark in [2, 1] {
        assert_eq!(server.next().bytes()[HEADERS..], [mark; 2 * ROOM]);
    }
    subnet.finish((peer, server));
}

#[test]
fn a_response_beyond_the_limit_is_stopped_and_ends_its_request() {
    let subnet = Subnet::new();
    let (client, peer) = (subnet.client(0), subnet.server(1, LONG, Mode::Raw));
    client.ask(&get(LONG, 1), subnet.address(1), FOREVER);
    peer.tell(&packet(response(&peer.next()), data(FIRST, 1, u32::MAX)), subnet.address(0));
    assert_eq!(summary(&peer.next()), (Kind::STOP, Reason::RESOURCES_EXHAUSTED, 0, 0));
    assert_eq!(client.end().status, LocalLenErr);
    subnet.finish((client, peer));
}

#[test]
#[ignore = "needs most of a minute"]
fn a_transfer_of_undeclared_length_is_stopped_at_the_limit_and_an_idle_one_is_aborted() {
    let subnet = Subnet::new();
    let (peer, server) = (
        subnet.open(0, Interface::General, Mode::Raw, None),
        subnet.server(1, LONG, Mode::Default),
    );
    let send = |id, header| {
        Agent::send(&peer.agent, to_port(&packet(get(LONG, id), header), subnet.address(1)), drop)
    };
    send(1, data(FIRST, 1, 0)).unwrap();
    let mut sent = 1;
    while let (Kind::ACK, _, _, window) = summary(&peer.next()) {
        (sent + 1..=window).for_each(|segment| _ = send(1, data(0, segment, 0)).unwrap());
        sent = window;
    }
    assert!((MAX_MESSAGE..MAX_MESSAGE + 17 * ROOM).contains(&(HEADERS + sent as usize * ROOM)));

    send(2, data(FIRST, 1, 0)).unwrap();
    assert_eq!(
        [(); 2].map(|()| summary(&peer.received.recv_timeout(3 * PATIENCE).unwrap()).1),
        [Reason::NORMAL, Reason::TOTAL_TIME_TOO_LONG]
    );
    let causes = [DropCause::RmppLimit, DropCause::RmppSilence, DropCause::RmppViolation];
    assert_eq!(causes.map(|cause| subnet.ports[1].dropped(cause)), [1, 1, 0]);
    subnet.finish((peer, server));
}

#[test]
fn a_response_that_nobody_awaits_is_aborted_and_not_blamed() {
    let subnet = Subnet::new();
    let (client, peer) = (subnet.client(0), subnet.server(1, LONG, Mode::Raw));
    let id = client.ask(&get(LONG, 1), subnet.address(1), FOREVER);
    let first = packet(response(&peer.next()), data(FIRST, 1, 0));
    client.agent.cancel(id).unwrap();
    peer.tell(&first, subnet.address(0));
    assert_eq!(summary(&peer.next()).0, Kind::ABORT);
    assert_eq!((subnet.ports[0].dropped(DropCause::Unawaited), subnet.dropped(0)), (1, 1));
    subnet.finish((client, peer));
}

#[test]
fn a_send_with_a_long_message_or_response_ends_at_passive_level() {
    let subnet = Subnet::new();
    let (client, server) = (subnet.client(0), subnet.server(1, LONG, Mode::Default));
    let (report, levels) = std::sync::mpsc::channel();
    let send = |peer: &Peer, outgoing| {
        let report = report.clone();
        let done = move |_| report.send(complib_kmode::thread::is_passive()).unwrap();
        Agent::send(&peer.agent, outgoing, done).unwrap();
    };
    send(&client, to_port(&get(LONG, 1), subnet.address(1)).awaiting(FOREVER));
    send(&server, message(&response(&server.next()), 5000, subnet.address(0)).0);
    assert_eq!([(); 2].map(|()| levels.recv_timeout(PATIENCE)), [Ok(true); 2]);
    subnet.finish((client, server));
}

#[test]
fn random_datagrams_break_nothing() {
    let subnet = Subnet::new();
    let classes = [
        Class::SUBNET,
        Class::SUBNET_DIRECTED,
        Class::SUBNET_ADMINISTRATION,
        Class::PERFORMANCE,
        LONG,
    ];
    let server = subnet.server(1, LONG, Mode::Rmpp);
    let senders =
        [Interface::Subnet, Interface::General].map(|it| subnet.open(0, it, Mode::Raw, None));
    let mut next = random(1);
    for _ in 0..1000 {
        let class = classes[next() as usize % classes.len()];
        let mut mad = get(class, next() % 4);
        mad.data.fill_with(|| next() as u8);
        mad.header.method = [Method::GET, Method::GET, Method::GET_TABLE, Method::GET_RESPONSE]
            [next() as usize % 4];
        mad.header.attribute_id.set(next() as u16 % 0x40);
        mad.header.class_specific = [next() as u8 % 3, next() as u8 % 3];
        let (kind, length) =
            (Kind([1, 1, 1, 2, 4, 7][next() as usize % 6]), [0, 14, 454, next() as u32]);
        mad = packet(
            mad,
            RmppHeader::new(kind, next() as u8 & 6, next() as u32 % 4, length[next() as usize % 4]),
        );
        let (lid, interface) = (1 + next() as u16 % 3, Interface::of(class));
        let to = if class.is_subnet() { Address::subnet(lid) } else { Address::general(lid) };
        let sender = &senders[interface.qp() as usize];
        sender.try_send(to_port(&mad, to)).unwrap();
        assert!(matches!(sender.end().status, Success | CompletionStatus::LocalOpErr));
    }
    let client = subnet.client(0);
    let (request, payload) = message(&get(LONG, 77), 3000, subnet.address(1));
    client.try_send(request).unwrap();
    while server.next().bytes()[36..] != payload {}
    subnet.finish((server, senders, client));
}
