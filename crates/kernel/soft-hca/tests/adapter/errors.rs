//! Each way in which a work request fails, and the flush that follows.

use crate::rig::*;

/// Posts `operation` between a good write and another, and checks that it ends the client's QP with `status`.
#[track_caller]
fn fails_with(pair: &Pair, operation: Operation, segments: &[Segment], status: CompletionStatus) {
    let nothing = write_to(RemoteAddress { address: 0, rkey: 0 });
    pair.client.receive(9, &[]);
    pair.client.modify(QpModify::Sqd { event: false }).unwrap();
    pair.client.post(1, nothing, &[]);
    pair.client.try_post(2, operation, SendFlags::empty(), Payload::Segments(segments)).unwrap();
    pair.client.try_post(3, nothing, SendFlags::empty(), Payload::Segments(&[])).unwrap();
    pair.client.to_rts(QpOptions::default()).unwrap();
    pair.client.sends.expect(1, Success);
    pair.client.sends.expect(2, status);
    pair.client.sends.expect(3, WrFlushedErr);
    pair.client.receives.expect(9, WrFlushedErr);
    assert!(pair.client.state() == QpState::Error && pair.client.sends.is_empty());
}

fn remote_operations(remote: RemoteAddress) -> [(Operation, Access); 4] {
    [
        (write_to(remote), Access::RDMA_WRITE),
        (read_from(remote), Access::RDMA_READ),
        (Operation::FetchAdd { remote, add: 1 }, Access::ATOMIC),
        (Operation::CompareSwap { remote, compare: 0, swap: 1 }, Access::ATOMIC),
    ]
}

#[test]
fn a_remote_key_range_right_or_domain_that_is_wrong_is_an_access_error() {
    for (kind, flaw) in (0..4).flat_map(|kind| (0..6).map(move |flaw| (kind, flaw))) {
        let pair = Pair::reliable();
        let right = remote_operations(RemoteAddress { address: 0, rkey: 0 })[kind].1;
        let other_domain = pair.rig.host(1, 1);
        let target = match flaw {
            0 => pair.far.buffer_with(64, ALL_RIGHTS - right),
            1 => other_domain.buffer(64),
            _ => pair.far.buffer(64),
        };
        let good = target.remote(0);
        let remote = match flaw {
            2 => RemoteAddress { rkey: good.rkey ^ 1, ..good },
            3 => RemoteAddress { address: good.address - 8, ..good },
            4 => target.remote(64),
            5 => RemoteAddress { address: u64::MAX - 7, ..good },
            _ => good,
        };
        let local = pair.near.filled(&[1; 8]);
        fails_with(&pair, remote_operations(remote)[kind].0, &[local.whole()], RemAccessErr);
        pair.server.events.expect(EventCode::WqAccessError);
        assert!(
            pair.server.state() == QpState::Error
                && target.is_untouched()
                && local.contents() == [1; 8]
        );
    }
}

#[test]
fn a_write_that_runs_past_its_region_changes_nothing() {
    let pair = Pair::reliable();
    let (source, target) = (pair.near.filled(&[1; 1001]), pair.far.buffer(1000));
    fails_with(&pair, write_to(target.remote(0)), &[source.whole()], RemAccessErr);
    assert!(target.is_untouched());
}

#[test]
fn an_operation_that_the_qp_does_not_allow_is_an_invalid_request() {
    for kind in 0..4 {
        let right = remote_operations(RemoteAddress { address: 0, rkey: 0 })[kind].1;
        let pair = Pair::reliable_on(Terms { access: ALL_RIGHTS - right, ..Terms::default() });
        let (local, target) = (pair.near.filled(&[1; 8]), pair.far.buffer(8));
        assert_eq!(
            pair.client.run(remote_operations(target.remote(0))[kind].0, &[local.whole()]),
            RemInvalidReqErr
        );
        pair.server.events.expect(EventCode::WqReqError);
        assert!(target.is_untouched());
    }
}

#[test]
fn a_misaligned_or_missized_atomic_fails() {
    for (offset, length, status) in
        [(4, 8, RemInvalidReqErr), (0, 4, LocalLenErr), (0, 16, LocalLenErr)]
    {
        let pair = Pair::reliable();
        let (local, target) = (pair.near.buffer(16), pair.far.buffer(16));
        fails_with(
            &pair,
            Operation::FetchAdd { remote: target.remote(offset), add: 1 },
            &[local.part(0, length)],
            status,
        );
    }
}

#[test]
fn a_read_needs_resources_at_both_ends() {
    for (init_depth, resp_res, status) in [(0, 1, LocalOpErr), (1, 0, RemInvalidReqErr)] {
        let pair = Pair::reliable_on(Terms { init_depth, resp_res, ..Terms::default() });
        let (local, target) = (pair.near.buffer(8), pair.far.buffer(8));
        fails_with(&pair, read_from(target.remote(0)), &[local.whole()], status);
    }
}

#[test]
fn a_refusal_waits_behind_the_reads_before_it() {
    let pair =
        Pair::reliable_on(Terms { init_depth: 2, resp_res: 1, timeout: 0, ..Terms::default() });
    let (remote, local) = (pair.far.filled(&pattern(1, 9000)), pair.near.buffer(9000));
    pair.client.modify(QpModify::Sqd { event: false }).unwrap();
    (1..=2)
        .for_each(|wr_id| pair.client.post(wr_id, read_from(remote.remote(0)), &[local.whole()]));
    pair.client.to_rts(QpOptions::default()).unwrap();
    pair.client.sends.expect(1, Success);
    pair.client.sends.expect(2, RemInvalidReqErr);
    assert_eq!(local.contents(), remote.contents());
}

#[test]
fn a_bad_local_segment_sends_nothing() {
    for (flaw, length) in (0..4).flat_map(|flaw| [(flaw, 8), (flaw, 1000)]) {
        let pair = Pair::reliable();
        let other_domain = pair.rig.host(0, 1);
        let (source, foreign, target) =
            (pair.near.filled(&[1; 1000]), other_domain.buffer(8), pair.far.buffer(2000));
        let bad = [
            Segment { lkey: 0, ..source.part(0, 8) },
            source.part(993, 8),
            Segment { address: u64::MAX, ..source.part(0, 8) },
            foreign.whole(),
        ];
        fails_with(
            &pair,
            write_to(target.remote(0)),
            &[source.part(0, length), bad[flaw]],
            LocalProtectionErr,
        );
        assert!(target.is_untouched() && pair.server.state() == QpState::Rts);
    }
}

#[test]
fn a_read_needs_writable_local_memory() {
    let pair = Pair::reliable();
    let (local, remote) = (pair.near.buffer_with(8, Access::empty()), pair.far.filled(&[1; 8]));
    fails_with(&pair, read_from(remote.remote(0)), &[local.whole()], LocalProtectionErr);
    assert!(local.is_untouched());
}

#[test]
fn lengths_that_add_up_past_the_largest_message_fail() {
    let pair = Pair::reliable();
    fails_with(&pair, SEND, &[Segment { length: 1 << 31, ..Segment::default() }; 2], LocalLenErr);
}

#[test]
fn a_receive_that_cannot_take_the_send_fails_both_ends() {
    for (length, access, local, remote) in [
        (999, ALL_RIGHTS, LocalLenErr, RemInvalidReqErr),
        (1000, Access::empty(), LocalProtectionErr, RemOpErr),
    ] {
        let pair = Pair::reliable();
        let (source, target) = (pair.near.filled(&[1; 1000]), pair.far.buffer_with(1000, access));
        pair.server.receive(1, &[target.part(0, length)]);
        pair.server.receive(2, &[target.whole()]);
        fails_with(&pair, SEND, &[source.whole()], remote);
        pair.server.receives.expect(1, local);
        pair.server.receives.expect(2, WrFlushedErr);
        assert_eq!(target.read(999, 1), [0]);
    }
}

#[test]
fn ends_that_disagree_on_the_mtu_fail() {
    for (read, status) in [(false, RemInvalidReqErr), (true, BadRespErr)] {
        let rig = Rig::new();
        let (near, far) = rig.hosts();
        let (client, server) =
            (near.qp(QpType::ReliableConnected), far.qp(QpType::ReliableConnected));
        client.connect(near.route_to(&far), &server, &Terms::default());
        server.connect(
            far.route_to(&near),
            &client,
            &Terms { mtu: Mtu::Bytes512, ..Terms::default() },
        );
        let (local, remote) = (near.buffer(2000), far.buffer(2000));
        assert_eq!(
            client.run(if read { read_from } else { write_to }(remote.remote(0)), &[local.whole()]),
            status
        );
    }
}

#[test]
fn rnr_retries_run_out() {
    for rnr_retries in [0, 3] {
        let pair = Pair::reliable_on(Terms { rnr_retries, ..Terms::default() });
        fails_with(&pair, SEND, &[], RnrRetryErr);
        assert_eq!(pair.server.state(), QpState::Rts);
    }
}

#[test]
fn a_peer_that_is_not_there_times_out() {
    let gone: [fn(&Pair); 4] = [
        |pair| pair.server.modify(QpModify::Error).unwrap(),
        |pair| pair.server.modify(QpModify::Reset).unwrap(),
        |pair| pair.far.set_link(false),
        |pair| pair.near.set_link(false),
    ];
    for vanish in gone {
        let pair = Pair::reliable_on(Terms { retries: 2, ..Terms::default() });
        pair.server.receive(1, &[]);
        vanish(&pair);
        assert_eq!(pair.client.run(SEND, &[]), TimeoutRetryErr);
    }
}

#[test]
fn another_qp_on_the_peers_port_cannot_use_a_connection() {
    for qp_type in [QpType::ReliableConnected, QpType::UnreliableConnected] {
        let pair = Pair::new(qp_type, Terms::default());
        let host = pair.rig.host(0, 1);
        let (stranger, source, target) =
            (host.qp(qp_type), host.filled(&[1; 8]), pair.far.buffer(8));
        let terms = Terms { retries: 0, ..Terms::default() };
        stranger.connect(host.route_to(&pair.far), &pair.server, &terms);
        stranger.run(write_to(target.remote(0)), &[source.whole()]);
        assert!(target.is_untouched());

        let source = pair.near.filled(&[2; 8]);
        assert_eq!(pair.client.run(write_to(target.remote(0)), &[source.whole()]), Success);
        assert_eq!(target.contents(), [2; 8]);
    }
}

#[test]
fn a_stranger_cannot_use_a_connection() {
    let pair = Pair::reliable();
    let host = pair.rig.host(0, 2);
    let stranger = host.qp(QpType::ReliableConnected);
    stranger.connect(
        host.route_to(&pair.far),
        &pair.server,
        &Terms { retries: 0, ..Terms::default() },
    );
    pair.server.receive(1, &[]);
    assert_eq!(stranger.run(SEND, &[]), TimeoutRetryErr);
    assert!(pair.server.receives.is_empty());
}

#[test]
fn the_error_state_flushes_everything_once_and_a_reset_makes_the_qp_new() {
    let pair = Pair::reliable();
    for wr_id in 0..256 {
        pair.client.receive(wr_id, &[]);
        pair.client.post(wr_id, SEND, &[]);
    }
    assert_eq!(pair.client.qp.post_recv(0, &[]), Err(Status::InsufficientResources));
    assert_eq!(
        pair.client.try_post(0, SEND, SendFlags::empty(), Payload::Inline(&[])),
        Err(Status::InsufficientResources)
    );
    pair.client.modify(QpModify::Error).unwrap();
    assert_eq!((pair.client.sends.cq.peek(), pair.client.receives.cq.peek()), (Ok(256), Ok(256)));
    pair.client.receive(256, &[]);
    pair.client.post(256, SEND, &[]);
    for queue in [&pair.client.sends, &pair.client.receives] {
        (0..=256).for_each(|wr_id| _ = queue.expect(wr_id, WrFlushedErr));
        assert!(queue.is_empty());
    }

    pair.server.receive(1, &[]);
    [&pair.client, &pair.server].iter().for_each(|end| end.modify(QpModify::Reset).unwrap());
    connect(
        (&pair.near, &pair.far),
        (&pair.client, &pair.server),
        &Terms { psn: 5, ..Terms::default() },
    );
    pair.server.receive(2, &[]);
    assert_eq!(pair.client.run(SEND, &[]), Success);
    pair.server.receives.expect(2, Success);
}

#[test]
fn a_malformed_post_is_refused_at_once() {
    let pair = Pair::reliable();
    let read = read_from(RemoteAddress { address: 0, rkey: 0 });
    let post = |end: &Endpoint, operation, payload| {
        end.try_post(0, operation, SendFlags::SIGNALED, payload).unwrap_err()
    };
    let (none, five) = (Payload::Segments(&[]), [Segment::default(); 5]);
    assert_eq!(post(&pair.client, SEND, Payload::Segments(&five)), Status::InvalidMaxSge);
    assert_eq!(pair.client.qp.post_recv(0, &five), Err(Status::InvalidMaxSge));
    assert_eq!(post(&pair.client, SEND, Payload::Inline(&[0; 601])), Status::InvalidParameter);
    assert_eq!(post(&pair.client, read, Payload::Inline(&[0; 8])), Status::InvalidParameter);
    let (unreliable, datagrams) = (
        pair.near.qp(QpType::UnreliableConnected),
        pair.near.datagrams(QpType::UnreliableDatagram),
    );
    assert_eq!(post(&unreliable, read, none), Status::InvalidWrType);
    assert_eq!(post(&unreliable, SEND, none), Status::InvalidQpState);
    assert_eq!(unreliable.qp.post_recv(0, &[]), Err(Status::InvalidQpState));
    assert_eq!(post(&datagrams, read, none), Status::InvalidWrType);
    assert_eq!(post(&datagrams, SEND, none), Status::InvalidAvHandle);
    assert!(pair.client.sends.is_empty() && pair.client.state() == QpState::Rts);
}

#[test]
fn a_qp_can_be_destroyed_while_its_timer_runs() {
    let rig = Rig::new();
    let (near, far) = rig.hosts();
    for round in 0..40 {
        let (client, server) =
            (near.qp(QpType::ReliableConnected), far.qp(QpType::ReliableConnected));
        connect((&near, &far), (&client, &server), &Terms::default());
        client.post(1, SEND, &[]);
        std::thread::sleep(std::time::Duration::from_micros(round));
        let Endpoint { qp, events, sends, .. } = client;
        drop(qp);
        assert!(events.is_released() && sends.is_empty());
    }
}
