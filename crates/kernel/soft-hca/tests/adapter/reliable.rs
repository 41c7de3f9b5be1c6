//! Each operation of a reliable connection, when nothing goes wrong.

use complib_kmode::host::fail_allocation;
use complib_kmode::sync::SpinLock;

use crate::rig::*;

/// Around each packet boundary, and long enough for several windows and trains.
const LENGTHS: [usize; 10] = [0, 1, 255, 256, 257, 512, 513, 4096, 4097, 400_003];

#[test]
fn sends_writes_and_reads_of_every_length_arrive_intact() {
    for mtu in [Mtu::Bytes256, Mtu::Bytes4096] {
        let pair = Pair::reliable_on(Terms { mtu, ..Terms::default() });
        for length in LENGTHS {
            let data = pattern(length, length);
            let (source, sent, written) =
                (pair.near.filled(&data), pair.far.buffer(length + 1), pair.far.buffer(length));
            pair.server.receive(7, &[sent.whole()]);
            assert_eq!(pair.client.run(SEND, &[source.whole()]), Success);
            let received = pair.server.receives.expect(7, Success);
            assert_eq!(
                (received.kind, received.length, received.immediate),
                (CompletionType::Recv, length as u32, None)
            );
            assert_eq!(sent.contents(), [&data[..], &[0]].concat());

            assert_eq!(pair.client.run(write_to(written.remote(0)), &[source.whole()]), Success);
            let fetched = pair.near.buffer(length);
            pair.client.post(8, read_from(written.remote(0)), &[fetched.whole()]);
            let read = pair.client.sends.expect(8, Success);
            assert_eq!((read.kind, read.length), (CompletionType::RdmaRead, length as u32));
            assert!(
                written.contents() == data
                    && fetched.contents() == data
                    && pair.server.receives.is_empty()
            );
        }
        assert_eq!(pair.client.attr().sq_psn, pair.server.attr().rq_psn);
    }
}

#[test]
fn a_transfer_too_long_to_move_inline_is_finished_in_the_background() {
    let pair = Pair::reliable();
    let data = pattern(1, 5 << 20);
    let (source, target, copy) =
        (pair.near.filled(&data), pair.far.buffer(data.len()), pair.near.buffer(data.len()));
    pair.client.post(1, write_to(target.remote(0)), &[source.whole()]);
    pair.client.post(2, read_from(target.remote(0)), &[copy.whole()]);
    pair.client.sends.expect(1, Success);
    pair.client.sends.expect(2, Success);
    assert!(copy.contents() == data);
}

#[test]
fn a_post_at_dispatch_level_moves_one_packet_itself() {
    let pair = Pair::reliable();
    let (source, target) = (pair.near.filled(&pattern(1, 100_000)), pair.far.buffer(100_000));
    SpinLock::new(()).with(|()| {
        pair.client.post(1, write_to(target.remote(0)), &[source.whole()]);
        assert!(target.read(0, 256) == source.read(0, 256) && target.word(256) == 0);
    });
    pair.client.sends.expect(1, Success);
    assert!(target.contents() == source.contents());
}

#[test]
fn immediate_data_reaches_the_receiver() {
    let pair = Pair::reliable();
    let (source, target) = (pair.near.filled(&pattern(2, 700)), pair.far.buffer(700));
    for length in [0, 100, 700] {
        pair.server.receive(1, &[target.whole()]);
        pair.server.receive(2, &[]);
        let write = Operation::RdmaWrite { remote: target.remote(0), immediate: Some(0) };
        assert_eq!(
            pair.client
                .run(Operation::Send { immediate: Some(0xfeed_f00d) }, &[source.part(0, length)]),
            Success
        );
        assert_eq!(pair.client.run(write, &[source.part(0, length)]), Success);
        let (sent, written) =
            (pair.server.receives.expect(1, Success), pair.server.receives.expect(2, Success));
        assert_eq!((sent.kind, sent.immediate), (CompletionType::Recv, Some(0xfeed_f00d)));
        assert_eq!(
            (written.kind, written.immediate, written.length),
            (CompletionType::RecvRdmaWrite, Some(0), length as u32)
        );
    }
}

#[test]
fn scatter_lists_are_followed_on_both_sides() {
    let pair = Pair::reliable();
    let data = pattern(3, 3000);
    let (tail, head, target) =
        (pair.near.filled(&data[1001..]), pair.near.filled(&data[..1001]), pair.far.buffer(4000));
    pair.server.receive(
        1,
        &[target.part(3000, 700), Segment::default(), target.part(0, 1), target.part(100, 2500)],
    );
    assert_eq!(
        pair.client
            .run(SEND, &[head.part(0, 3), head.part(3, 998), Segment::default(), tail.whole()]),
        Success
    );
    assert_eq!([target.read(3000, 700), target.read(0, 1), target.read(100, 2299)].concat(), data);

    let (remote, copy) = (pair.far.filled(&data), pair.near.buffer(3000));
    assert_eq!(
        pair.client.run(read_from(remote.remote(0)), &[copy.part(1500, 1500), copy.part(0, 1500)]),
        Success
    );
    assert_eq!([copy.read(1500, 1500), copy.read(0, 1500)].concat(), data);
}

#[test]
fn inline_data_is_copied_before_the_post_returns() {
    let pair = Pair::reliable();
    let target = pair.far.buffer(1200);
    for wr_id in 0..2 {
        pair.client
            .try_post(
                wr_id,
                SEND,
                SendFlags::SIGNALED,
                Payload::Inline(&pattern(wr_id as usize, 600)),
            )
            .unwrap();
    }
    for wr_id in 0..2 {
        pair.server.receive(wr_id, &[target.part(wr_id as usize * 600, 600)]);
        pair.client.sends.expect(wr_id, Success);
    }
    assert_eq!(target.contents(), [pattern(0, 600), pattern(1, 600)].concat());
}

#[test]
fn atomics_return_the_old_value() {
    let pair = Pair::reliable();
    let (word, old) = (
        pair.far.filled(&[0u64.to_ne_bytes(), u64::MAX.to_ne_bytes()].concat()),
        pair.near.buffer(8),
    );
    let remote = word.remote(8);
    for (operation, found, left) in [
        (Operation::FetchAdd { remote, add: 6 }, u64::MAX, 5),
        (Operation::CompareSwap { remote, compare: 4, swap: 9 }, 5, 5),
        (Operation::CompareSwap { remote, compare: 5, swap: 9 << 40 }, 5, 9 << 40),
    ] {
        assert_eq!(pair.client.run(operation, &[old.part(0, 3), old.part(3, 5)]), Success);
        assert_eq!((old.word(0), word.word(8), word.word(0)), (found, left, 0));
    }
}

#[test]
fn a_fence_holds_a_send_until_the_read_before_it_is_done() {
    let pair = Pair::reliable();
    let data = pattern(4, 20_000);
    let (remote, middle, echo) =
        (pair.far.filled(&data), pair.near.buffer(data.len()), pair.far.buffer(64));
    // Both are posted before the read's response can come.
    pair.client.modify(QpModify::Sqd { event: false }).unwrap();
    pair.client.post(1, read_from(remote.remote(0)), &[middle.whole()]);
    let tail = Payload::Segments(&[middle.part(data.len() - 64, 64)]);
    pair.client
        .try_post(2, write_to(echo.remote(0)), SendFlags::FENCE | SendFlags::SIGNALED, tail)
        .unwrap();
    pair.client.to_rts(QpOptions::default()).unwrap();
    pair.client.sends.expect(1, Success);
    pair.client.sends.expect(2, Success);
    assert_eq!(echo.contents(), data[data.len() - 64..]);
}

#[test]
fn reads_beyond_the_initiator_depth_wait_and_complete_in_order_with_writes() {
    let pair = Pair::reliable_on(Terms {
        init_depth: 2,
        resp_res: 2,
        retries: 0,
        timeout: 0,
        ..Terms::default()
    });
    let (remote, local, sink) =
        (pair.far.filled(&pattern(5, 40_000)), pair.near.buffer(40_000), pair.far.buffer(8));
    pair.client.modify(QpModify::Sqd { event: false }).unwrap();
    for index in 0..20 {
        pair.client.post(
            2 * index as u64,
            read_from(remote.remote(index * 2000)),
            &[local.part(index * 2000, 2000)],
        );
        pair.client.post(2 * index as u64 + 1, write_to(sink.remote(0)), &[local.part(0, 8)]);
    }
    pair.client.to_rts(QpOptions::default()).unwrap();
    (0..40).for_each(|wr_id| _ = pair.client.sends.expect(wr_id, Success));
    assert!(local.contents() == remote.contents());
}

#[test]
fn only_signalled_sends_complete_and_steady_traffic_allocates_nothing() {
    let pair = Pair::reliable();
    let (source, target) = (pair.near.buffer(64), pair.far.buffer(64));
    let failure = fail_allocation(0);
    for wr_id in 0..1000 {
        let flags = if wr_id % 100 == 99 { SendFlags::SIGNALED } else { SendFlags::empty() };
        pair.server.receive(wr_id, &[target.whole()]);
        pair.client.try_post(wr_id, SEND, flags, Payload::Segments(&[source.whole()])).unwrap();
        pair.server.receives.expect(wr_id, Success);
    }
    (0..10).for_each(|hundreds| _ = pair.client.sends.expect(hundreds * 100 + 99, Success));
    assert!(pair.client.sends.is_empty() && !failure.happened());
}

#[test]
fn a_qp_can_be_connected_to_itself() {
    let rig = Rig::new();
    let host = rig.host(0, 2);
    let qp =
        host.endpoint(QpCreate { sq_signaled: true, ..sized(QpType::ReliableConnected) }, 8, None);
    qp.connect(host.route_to(&host), &qp, &Terms::default());
    let buffer = host.filled(&[pattern(6, 5000), vec![0; 5000]].concat());
    qp.try_post(
        1,
        read_from(buffer.remote(0)),
        SendFlags::empty(),
        Payload::Segments(&[buffer.part(5000, 5000)]),
    )
    .unwrap();
    qp.sends.expect(1, Success);
    assert_eq!(buffer.read(5000, 5000), pattern(6, 5000));
}

#[test]
fn a_send_waits_for_a_late_receive() {
    let pair = Pair::reliable();
    let (source, target) = (pair.near.filled(&pattern(7, 1000)), pair.far.buffer(1000));
    pair.client.post(
        1,
        Operation::RdmaWrite { remote: target.remote(0), immediate: Some(3) },
        &[source.whole()],
    );
    pair.client.post(2, SEND, &[]);
    assert!(pair.client.sends.is_empty());
    for wr_id in 1..=2 {
        pair.server.receive(wr_id, &[]);
        pair.client.sends.expect(wr_id, Success);
        pair.server.receives.expect(wr_id, Success);
    }
    assert_eq!(target.contents(), source.contents());
}

#[test]
fn sqd_finishes_started_sends_and_holds_the_rest() {
    let pair = Pair::reliable();
    pair.client.post(1, SEND, &[]);
    pair.client.modify(QpModify::Sqd { event: true }).unwrap();
    pair.client.post(2, SEND, &[]);
    assert_eq!(
        (pair.client.state(), pair.client.to_rts(QpOptions::default())),
        (QpState::SqdDraining, Err(Status::InvalidQpState))
    );
    pair.server.receive(1, &[]);
    pair.server.receive(2, &[]);
    pair.client.events.expect(EventCode::SqDrained);
    pair.client.sends.expect(1, Success);
    assert!(pair.client.state() == QpState::SqdDrained && pair.client.sends.is_empty());
    pair.client.to_rts(QpOptions::default()).unwrap();
    pair.client.sends.expect(2, Success);
}

#[test]
fn the_first_packet_in_rtr_reports_communication() {
    let rig = Rig::new();
    let (near, far) = rig.hosts();
    let (client, server) = (near.qp(QpType::ReliableConnected), far.qp(QpType::ReliableConnected));
    client.connect(near.route_to(&far), &server, &Terms::default());
    let rtr = ToRtr {
        dest_qp: client.attr().number,
        primary_av: Some(far.route_to(&near)),
        ..ToRtr::default()
    };
    server.transitions(rtr, &Terms::default())[..2]
        .iter()
        .for_each(|&change| server.modify(change).unwrap());
    server.receive(1, &[]);
    assert_eq!(client.run(SEND, &[]), Success);
    server.events.expect(EventCode::QpComm);
}

#[test]
fn threads_share_a_qp_and_a_word_in_both_directions() {
    let pair = Pair::reliable();
    let ends = [
        (&pair.client, pair.near.buffer(8), pair.far.buffer(8)),
        (&pair.server, pair.far.buffer(8), pair.near.buffer(8)),
    ];
    std::thread::scope(|scope| {
        for (end, old, word) in ends.iter().chain(&ends) {
            scope.spawn(move || {
                for _ in 0..2000 {
                    assert_eq!(
                        end.run(
                            Operation::FetchAdd { remote: word.remote(0), add: 1 },
                            &[old.whole()]
                        ),
                        Success
                    );
                }
            });
        }
    });
    assert!(ends.iter().all(|(_, _, word)| word.word(0) == 4000));
}
