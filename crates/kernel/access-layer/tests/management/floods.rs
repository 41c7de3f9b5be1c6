//! What one peer can take from a port's other users by sending without end.

use access_layer::mad::*;
use host_rig::eventually;
use iba::mad::Mad;
use iba::mad::cm::{self, CommIds, Dreq};
use iba::mad::rmpp::{Kind, RmppHeader, flags::FIRST, flags::LAST};
use verbs::CompletionStatus::TimeoutRetryErr;

use crate::rmpp::{data, packet, summary};
use crate::subnet::*;

#[test]
fn a_response_that_begins_again_and_again_does_not_keep_its_request_waiting() {
    let subnet = Subnet::new();
    let (client, peer) = (subnet.client(0), subnet.server(1, LONG, Mode::Raw));
    client.ask(&get(LONG, 1), subnet.address(1), millis(200, 0));
    let response = response(&peer.next());
    eventually("the request has timed out", || {
        for header in [data(FIRST, 1, 0), RmppHeader::new(Kind::ABORT, 0, 0, 0)] {
            peer.tell(&packet(response, header), subnet.address(0));
        }
        client.finished.try_recv().is_ok_and(|it| it.status == TimeoutRetryErr)
    });
    subnet.finish((client, peer));
}

#[test]
fn a_sender_that_has_all_the_transfers_it_may_leaves_room_for_another() {
    let subnet = Subnet::new();
    let server = subnet.server(1, LONG, Mode::Default);
    let [greedy, other] = [0, 2].map(|port| subnet.open(port, Interface::General, Mode::Raw, None));
    let begin = |peer: &Peer, first: u64, count: u64| {
        for id in first..first + count {
            let segment = packet(get(LONG, id), data(FIRST, 1, 0));
            Agent::send(&peer.agent, to_port(&segment, subnet.address(1)), drop).unwrap();
        }
        (0..count).filter(|_| summary(&peer.next()).0 == Kind::ACK).count()
    };
    assert_eq!([0, 512, 1024].map(|first| begin(&greedy, first, 512)), [512, 512, 0]);
    assert_eq!(begin(&other, 0, 1), 1);
    subnet.finish((server, greedy, other));
}

#[test]
fn the_windows_of_many_transfers_fit_the_receives_and_widen_again() {
    let subnet = Subnet::new();
    let (peer, server) = (subnet.server(0, LONG, Mode::Raw), subnet.server(1, LONG, Mode::Default));
    let send = |id, header| peer.tell(&packet(get(LONG, id), header), subnet.address(1));
    let begin = |id| {
        send(id, data(FIRST, 1, 0));
        let (_, _, segment, window_end) = summary(&peer.next());
        window_end - segment
    };
    let windows = Vec::from_iter((0..1000).map(begin));
    assert_eq!((windows[0], windows[999], windows.iter().sum::<u32>()), (16, 1, 1000 + 512));
    send(0, RmppHeader::new(Kind::ABORT, 0, 0, 0));
    assert_eq!(begin(1000), 16);
    subnet.finish((peer, server));
}

#[test]
fn datagrams_that_find_no_receive_are_counted() {
    let subnet = Subnet::new();
    let [peer, server] = [0, 1].map(|port| subnet.server(port, PLAIN, Mode::Default));
    subnet.tap.state().queue(1, Interface::General).unpolled = true;
    (0..2100).for_each(|id| peer.tell(&get(PLAIN, id), subnet.address(1)));
    assert_eq!((subnet.ports[1].dropped(DropCause::NoReceive), subnet.dropped(1)), (52, 52));
    subnet.finish((peer, server));
}

#[test]
fn a_services_own_send_does_not_wait_for_all_the_acknowledgements_that_it_owes() {
    const OWED: usize = 600;
    let subnet = Subnet::new();
    let (peer, server) = (subnet.server(0, LONG, Mode::Raw), subnet.server(1, LONG, Mode::Default));
    subnet.tap.state().queue(1, Interface::General).stalled = true;
    for id in 0..OWED as u64 {
        peer.tell(&packet(get(LONG, id), data(FIRST | LAST, 1, 220)), subnet.address(1));
        server.next();
    }
    server.ask(&get(LONG, 1), subnet.address(0), FOREVER);
    subnet.tap.resume(1, Interface::General);
    let kinds = Vec::from_iter((0..=OWED).map(|_| summary(&peer.next()).0));
    let place = kinds.iter().position(|kind| *kind != Kind::ACK).unwrap();
    // A full send queue is ahead of it.
    assert!(place <= 128 + 16, "it has come after {place} acknowledgements");
    subnet.finish((peer, server));
}

#[test]
fn the_connection_manager_keeps_few_answers_for_peers_that_ask_faster_than_it_can_send() {
    const LIMIT: usize = 4096;
    let subnet = Subnet::new();
    let [flooder, last] = [0, 2].map(|port| subnet.client(port));
    let mut dreq = Mad::default();
    cm::compose::<Dreq>(&mut dreq, 1, CommIds { local: 1.into(), remote: 2.into() });
    let received = |port| subnet.tap.state().queue(port, Interface::General).received;
    let sent = || subnet.tap.state().queue(1, Interface::General).sent;
    subnet.tap.state().queue(1, Interface::General).stalled = true;
    for total in (500..=6000).step_by(500) {
        (0..500).for_each(|_| flooder.tell(&dreq, subnet.address(1)));
        eventually("the DREQs have arrived", || received(1) == total);
    }
    let unsent = || subnet.ports[1].dropped(DropCause::Unsent);
    eventually("the other answers are dropped", || unsent() == 6000 - LIMIT as u64);
    subnet.tap.resume(1, Interface::General);
    eventually("there is room again", || sent() >= LIMIT);
    last.tell(&dreq, subnet.address(1));
    eventually("the next peer is answered", || received(2) == 1 && sent() > LIMIT);
    assert_eq!(sent(), LIMIT + 1);
    subnet.finish((flooder, last));
}
