//! Claims, matching, timeouts and cancelling.

use std::time::{Duration, Instant};

use access_layer::mad::*;
use complib_kmode::host::passive;
use iba::Gid;
use iba::mad::{Class, Method, status};
use verbs::CompletionStatus::{Canceled, Success, TimeoutRetryErr};
use verbs::{GlobalRoute, Status};

use crate::subnet::*;

#[test]
fn clients_with_one_transaction_id_each_get_their_own_response() {
    let subnet = Subnet::new();
    let (server, clients) =
        (subnet.server(1, PLAIN, Mode::Default), [0, 0].map(|port| subnet.client(port)));
    let requests = [1, 2].map(|mark| {
        let mut request = get(PLAIN, 0xAAAA_BBBB_0000_0007);
        request.data[0] = mark;
        clients[usize::from(mark) - 1].ask(&request, subnet.address(1), FOREVER);
        server.next()
    });
    assert_eq!(requests[0].source.remote_lid, subnet.attr(0).lid);
    requests.iter().rev().for_each(|request| server.answer(request));
    for (client, mark) in clients.iter().zip(1..) {
        let response = *client.end().response.unwrap().mad();
        assert_eq!((response.data[0], response.header.transaction_id.get()), (mark, 7));
    }
    subnet.finish((server, clients, requests));
}

#[test]
fn a_claim_is_exclusive_by_class_version_and_method_until_its_agent_closes() {
    let subnet = Subnet::new();
    let open = |class, version, methods: &[Method]| {
        let claim = Some(Claim::new(class, version, methods));
        subnet.ports[0].open(Interface::of(class), Mode::Default, claim, |_, _| {})
    };
    let first = open(PLAIN, 1, &[Method::GET, Method::SET]).unwrap();
    assert_eq!(open(PLAIN, 1, &[Method::SET, Method::TRAP]).err(), Some(Status::ResourceBusy));
    assert!(open(PLAIN, 1, &[Method::TRAP]).is_ok() && open(PLAIN, 2, &[Method::GET]).is_ok());
    assert!(open(Class::SUBNET, 1, &[Method::GET]).is_ok());
    assert_eq!(open(Class::SUBNET_DIRECTED, 1, &[Method::GET]).err(), Some(Status::ResourceBusy));
    first.close(passive());
    assert!(open(PLAIN, 1, &[Method::SET]).is_ok());
    subnet.finish(first);
}

#[test]
fn a_datagram_that_nobody_has_claimed_is_counted_and_dropped() {
    let subnet = Subnet::new();
    let (client, server) = (subnet.client(0), subnet.server(1, PLAIN, Mode::Default));
    let changes: [fn(&mut iba::mad::Header); 5] = [
        |header| header.base_version = 2,
        |header| header.class_version = 2,
        |header| header.class = Class(0x0D),
        |header| header.method = Method::SET,
        |header| header.method = Method::GET_RESPONSE,
    ];
    for change in changes {
        let mut mad = get(PLAIN, u64::MAX);
        change(&mut mad.header);
        subnet.drops(1, || client.tell(&mad, subnet.address(1)));
    }
    client.tell(&get(PLAIN, 9), subnet.address(1));
    assert_eq!(server.next().mad().header.transaction_id.get() as u32, 9);
    subnet.finish((client, server));
}

#[test]
fn a_response_must_come_from_the_port_that_was_asked_and_in_its_class() {
    let subnet = Subnet::new();
    let (client, server, other) =
        (subnet.client(0), subnet.server(1, PLAIN, Mode::Default), subnet.client(2));
    client.ask(&get(PLAIN, 1), subnet.address(1), FOREVER);
    let request = server.next();
    subnet.drops(0, || other.answer(&request));
    let mut foreign = response(&request);
    foreign.header.class = Class(0x0D);
    subnet.drops(0, || server.tell(&foreign, subnet.address(0)));
    server.answer(&request);
    assert_eq!(client.end().response.unwrap().source.remote_lid, subnet.attr(1).lid);
    subnet.drops(0, || server.answer(&request));
    subnet.finish((client, server, other, request));
}

#[test]
fn one_transaction_id_can_be_outstanding_to_many_ports() {
    let subnet = Subnet::new();
    let (client, server) = (subnet.client(0), subnet.server(1, PLAIN, Mode::Default));
    (100..600).for_each(|lid| _ = client.ask(&get(PLAIN, 0), Address::general(lid), FOREVER));
    let id = client.ask(&get(PLAIN, 0), subnet.address(1), FOREVER);
    server.answer(&server.next());
    assert_eq!(client.end().id, id);
    subnet.finish((client, server));
}

#[test]
fn a_request_is_repeated_with_back_off_and_then_times_out() {
    let subnet = Subnet::new();
    let (client, server) = (subnet.client(0), subnet.server(1, PLAIN, Mode::Default));
    let start = Instant::now();
    client.ask(&get(PLAIN, 1), subnet.address(1), Retry::from_raw(5_u32.wrapping_neg(), 3));
    assert_eq!(client.end().status, TimeoutRetryErr);
    assert!(start.elapsed() >= Duration::from_millis(5 + 10 + 20 + 40));
    client.tell(&get(PLAIN, 2), subnet.address(1));
    assert_eq!(
        [(); 5].map(|()| server.next().mad().header.transaction_id.get() as u32),
        [1, 1, 1, 1, 2]
    );
    subnet.finish((client, server));
}

#[test]
fn a_busy_responder_is_asked_again() {
    let subnet = Subnet::new();
    let (client, server) = (subnet.client(0), subnet.server(1, PLAIN, Mode::Default));
    client.ask(&get(PLAIN, 1), subnet.address(1), millis(10, 10_000));
    let mut busy = response(&server.next());
    busy.header.status.set(status::BUSY);
    subnet.drops(0, || server.tell(&busy, subnet.address(0)));
    server.answer(&server.next());
    assert_eq!(client.end().response.unwrap().mad().header.status, 0);
    subnet.finish((client, server));
}

#[test]
fn a_cancel_ends_the_send_once_and_comes_too_late_for_one_that_has_ended() {
    let subnet = Subnet::new();
    let client = subnet.client(0);
    let ended = client.ask(&get(PLAIN, 1), subnet.address(1), millis(1, 0));
    assert_eq!(client.end().status, TimeoutRetryErr);

    let id = client.ask(&get(PLAIN, 1), subnet.address(1), FOREVER);
    assert_eq!(client.agent.cancel(ended), Err(Status::NotFound));
    assert_eq!([id, id].map(|id| client.agent.cancel(id)), [Ok(()), Err(Status::NotFound)]);
    let finished = client.end();
    assert_eq!((finished.id, finished.status), (id, Canceled));
    subnet.finish(client);
}

#[test]
fn a_raw_service_gets_responses_unmatched() {
    let subnet = Subnet::new();
    let (client, server) =
        (subnet.open(0, Interface::General, Mode::Raw, None), subnet.server(1, PLAIN, Mode::Raw));
    client.tell(&get(PLAIN, 5), subnet.address(1));
    let request = server.next();
    for _ in 0..2 {
        server.answer(&request);
        assert_eq!(client.next().mad().header.transaction_id, 5);
    }
    subnet.finish((client, server, request));
}

#[test]
fn a_port_can_ask_itself_and_a_global_route_is_turned_around() {
    let subnet = Subnet::new();
    let gid = |port| Gid::new(Gid::DEFAULT_PREFIX, subnet.attr(port).guid);
    let client = subnet.client(0);
    for port in [0, 1] {
        let server = subnet.server(port, PLAIN, Mode::Default);
        let grh = Some(GlobalRoute {
            src_gid: gid(0),
            dest_gid: gid(port),
            hop_limit: 1,
            ..Default::default()
        });
        client.ask(&get(PLAIN, 1), Address { grh, sl: 3, ..subnet.address(port) }, FOREVER);
        server.answer(&server.next());
        let response = client.end().response.unwrap();
        assert_eq!(
            (response.grh.map(|grh| grh.sgid), response.source.remote_sl),
            (Some(gid(port)), 3)
        );
    }
    subnet.finish(client);
}

#[test]
fn an_impossible_send_is_refused_and_not_reported() {
    let subnet = Subnet::new();
    let (client, good, mad) = (subnet.client(0), subnet.address(1), get(PLAIN, 1));
    let sized = |length| Outgoing::zeroed(length, Destination::Port(good));
    let cases = [
        (Ok(to_port(&mad, good).awaiting(millis(0, 3))), Status::InvalidSetting),
        (Ok(to_port(&mad, Address::general(0))), Status::InvalidLid),
        (Ok(to_port(&mad, Address { pkey_index: 9999, ..good })), Status::InvalidPkey),
        (Ok(to_port(&mad, Address { sl: 16, ..good })), Status::InvalidSetting),
        (Ok(to_port(&get(Class::SUBNET, 1), good)), Status::InvalidSetting),
        (sized(23), Status::InvalidSetting),
        (sized(257), Status::InvalidSetting),
        (sized(MAX_MESSAGE + 1), Status::InvalidSetting),
    ];
    for (outgoing, status) in cases {
        assert_eq!(outgoing.and_then(|outgoing| client.try_send(outgoing)), Err(status));
    }
    let id = client.try_send(to_port(&mad, good)).unwrap();
    let finished = client.end();
    assert_eq!((finished.id, finished.status), (id, Success));
    subnet.finish(client);
}

#[test]
fn a_burst_beyond_the_send_queue_leaves_whole_and_in_order() {
    let subnet = Subnet::new();
    let (flooder, other, server) =
        (subnet.client(0), subnet.client(0), subnet.server(1, PLAIN, Mode::Default));
    subnet.tap.state().muted = true;
    (0..900).for_each(|id| _ = flooder.ask(&get(PLAIN, id), subnet.address(1), FOREVER));
    other.ask(&get(PLAIN, 9999), subnet.address(1), FOREVER);
    let in_before =
        server.received.try_iter().map(|it| it.mad().header.transaction_id.get() as u32);
    let mut order: Vec<u32> = in_before.collect();
    subnet.tap.unmute();
    while order.len() < 901 {
        order.push(server.next().mad().header.transaction_id.get() as u32);
    }
    assert!(order.iter().filter(|id| **id != 9999).copied().eq(0..900));
    subnet.finish((flooder, other, server));
}
