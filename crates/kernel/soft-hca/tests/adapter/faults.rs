//! Loss, duplication, reordering, pulled cables and path migration.

use crate::rig::*;

/// Sends `count` numbered messages of `length_of` bytes, and checks that each arrives intact, once and in order.
fn stream(pair: &Pair, count: usize, length_of: impl Fn(usize) -> usize) {
    const DEPTH: usize = 128;
    const SLOT: usize = 1024;
    let (source, target) =
        (pair.near.filled(&pattern(0, count + SLOT)), pair.far.buffer(DEPTH * SLOT));
    for index in 0..count + DEPTH {
        if let Some(done) = index.checked_sub(DEPTH) {
            pair.client.sends.expect(done as u64, Success);
            assert_eq!(
                pair.server.receives.expect(done as u64, Success).immediate,
                Some(done as u32)
            );
            assert!(
                target.read(done % DEPTH * SLOT, length_of(done))
                    == source.read(done, length_of(done))
            );
        }
        if index < count {
            pair.server.receive(index as u64, &[target.part(index % DEPTH * SLOT, SLOT)]);
            pair.client.post(
                index as u64,
                Operation::Send { immediate: Some(index as u32) },
                &[source.part(index, length_of(index))],
            );
        }
    }
    assert!(pair.client.sends.is_empty() && pair.server.receives.is_empty());
}

#[test]
fn a_hundred_thousand_messages_survive_five_percent_of_each_fault() {
    let pair = Pair::reliable();
    pair.rig.set_faults(1, [5, 5, 5]);
    stream(&pair, 100_000, |_| 16);
}

#[test]
fn long_messages_survive_each_fault_alone() {
    for rates in [[5, 0, 0], [0, 100, 0], [0, 0, 30]] {
        let pair = Pair::reliable();
        pair.rig.set_faults(2, rates);
        stream(&pair, 1000, |index| index * 37 % 1024);
    }
}

#[test]
fn under_faults_each_atomic_happens_once_and_reads_and_writes_are_intact() {
    for seed in 0..4 {
        let pair = Pair::reliable();
        pair.rig.set_faults(seed, [4, 10, 5]);
        let (source, remote) = (pair.near.filled(&pattern(3, 80_000)), pair.far.buffer(80_000));
        let (copy, counter, found) =
            (pair.near.buffer(80_000), pair.far.buffer(8), pair.near.buffer(640));
        for index in 0..80 {
            let wr_id = 3 * index as u64;
            pair.client.post(
                wr_id,
                write_to(remote.remote(index * 1000)),
                &[source.part(index * 1000, 1000)],
            );
            pair.client.post(
                wr_id + 1,
                read_from(remote.remote(index * 1000)),
                &[copy.part(index * 1000, 1000)],
            );
            pair.client.post(
                wr_id + 2,
                Operation::FetchAdd { remote: counter.remote(0), add: 1 },
                &[found.part(index * 8, 8)],
            );
        }
        (0..240).for_each(|wr_id| _ = pair.client.sends.expect(wr_id, Success));
        assert!(copy.contents() == source.contents() && counter.word(0) == 80);
        assert!((0..80).all(|index| found.word(index * 8) == index as u64));
    }
}

#[test]
fn both_directions_survive_faults_and_late_receives_at_once() {
    let pair = Pair::reliable();
    pair.rig.set_faults(5, [3, 5, 5]);
    let ends = [(&pair.client, &pair.near), (&pair.server, &pair.far)]
        .map(|(end, host)| (end, host.filled(&pattern(4, 3000)), host.buffer(3000)));
    std::thread::scope(|scope| {
        for (own, other) in [(&ends[0], &ends[1]), (&ends[1], &ends[0])] {
            scope.spawn(move || {
                let (end, source, target) = own;
                for round in 0..150 {
                    end.post(round, SEND, &[source.part(0, 600)]);
                    end.post(round, read_from(other.1.remote(600)), &[target.part(600, 2400)]);
                    end.receive(round, &[target.part(0, 600)]);
                    [&end.sends, &end.sends, &end.receives]
                        .iter()
                        .for_each(|queue| _ = queue.expect(round, Success));
                    assert!(target.contents() == source.contents());
                    target.write(0, &[0; 3000]);
                }
            });
        }
    });
}

/// The numbers of 2,000 datagrams, as they arrive.
fn arrivals(seed: u64, rates: [u32; 3]) -> Vec<u64> {
    let rig = Rig::new();
    let (near, far) = rig.hosts();
    let client = near.datagrams(QpType::UnreliableDatagram);
    let server =
        far.endpoint(QpCreate { rq_depth: 4096, ..sized(QpType::UnreliableDatagram) }, 4096, None);
    server.bring_up(ToRtr::default(), &Terms::default());
    let (target, av, to) =
        (far.buffer(4096 * 48), near.av(near.route_to(&far)), (server.attr().number, QKEY));
    (0..4096).for_each(|slot| server.receive(slot as u64, &[target.part(slot * 48, 48)]));
    rig.set_faults(seed, rates);
    for index in 0..2000_u64 {
        client.post_datagram(0, &*av, to, Payload::Inline(&index.to_ne_bytes()));
        client.sends.expect(0, Success);
    }
    if rates[0] == 0 {
        eventually(|| (server.receives.cq.peek().unwrap() >= 2000).then_some(()));
    }
    (0..server.receives.cq.peek().unwrap() as usize)
        .map(|slot| target.word(slot * 48 + 40))
        .collect()
}

#[test]
fn each_fault_happens_at_its_rate_and_a_seed_repeats_it() {
    let (lossy, doubled, mut shuffled) =
        (arrivals(1, [10, 0, 0]), arrivals(1, [0, 10, 0]), arrivals(1, [0, 0, 10]));
    assert!((1750..1850).contains(&lossy.len()) && lossy.is_sorted());
    assert!(lossy == arrivals(1, [10, 0, 0]) && lossy != arrivals(2, [10, 0, 0]));
    assert!((2150..2250).contains(&doubled.len()) && doubled.is_sorted());
    assert!((130..250).contains(&shuffled.windows(2).filter(|two| two[0] > two[1]).count()));
    shuffled.sort();
    assert!(shuffled.into_iter().eq(0..2000) && arrivals(1, [100, 0, 0]).is_empty());
    let too_often = Faults { loss: Faults::ALWAYS + 1, ..Faults::default() };
    assert_eq!(
        Rig::new().control().set_faults(passive(), too_often),
        Err(Status::InvalidParameter)
    );
}

#[test]
fn an_unreliable_connection_delivers_whole_messages_or_nothing() {
    let pair = Pair::new(QpType::UnreliableConnected, Terms::default());
    let (source, target) = (pair.near.filled(&pattern(5, 1300)), pair.far.buffer(1000));
    pair.rig.set_faults(6, [10, 0, 0]);
    pair.server.receive(0, &[target.whole()]);
    let mut arrived = 0;
    for index in 0..300 {
        assert_eq!(pair.client.run(SEND, &[source.part(index, 1000)]), Success);
        if let Some(completion) = pair.server.receives.cq.poll().unwrap() {
            assert!(completion.length == 1000 && target.contents() == source.read(index, 1000));
            pair.server.receive(0, &[target.whole()]);
            arrived += 1;
        }
    }
    assert!((160..240).contains(&arrived), "{arrived}");
}

#[test]
fn a_cable_pulled_at_any_step_completes_each_request_once() {
    let rig = Rig::new();
    let (near, far) = rig.hosts();
    let (local, remote) = (near.buffer(600), far.buffer(600));
    for step in 0..=6 {
        let (client, server) =
            (near.qp(QpType::ReliableConnected), far.qp(QpType::ReliableConnected));
        connect((&near, &far), (&client, &server), &Terms { retries: 1, ..Terms::default() });
        (0..2).for_each(|wr_id| server.receive(wr_id, &[remote.whole()]));
        for (wr_id, operation) in (0..6).zip(
            [SEND, write_to(remote.remote(0)), read_from(remote.remote(0))].into_iter().cycle(),
        ) {
            if wr_id == step {
                far.set_link(false);
            }
            client.post(wr_id, operation, &[local.whole()]);
        }
        for wr_id in 0..6 {
            client.sends.expect(
                wr_id,
                [Success, TimeoutRetryErr, WrFlushedErr][(wr_id.cmp(&step) as i8 + 1) as usize],
            );
        }
        assert!(client.sends.is_empty());
        far.set_link(true);
    }
}

#[test]
fn a_transfer_resumes_after_a_short_outage() {
    let pair = Pair::reliable_on(Terms { timeout: 16, ..Terms::default() });
    let (source, target) = (pair.near.filled(&pattern(6, 100_000)), pair.far.buffer(100_000));
    pair.far.set_link(false);
    pair.client.post(1, write_to(target.remote(0)), &[source.whole()]);
    pair.far.set_link(true);
    pair.client.sends.expect(1, Success);
    assert!(target.contents() == source.contents());
}

/// Gives both ends an alternate path between the adapters' ports `port`.
fn rearm(pair: &Pair, port: u8) {
    let (near, far) = (pair.rig.host(0, port), pair.rig.host(1, port));
    for (end, route) in [(&pair.client, near.route_to(&far)), (&pair.server, far.route_to(&near))] {
        end.to_rts(QpOptions {
            alternate_av: Some(route),
            apm_state: Some(ApmState::Rearm),
            ..QpOptions::default()
        })
        .unwrap();
    }
}

fn expect_migration(pair: &Pair, port: u8) {
    for end in [&pair.client, &pair.server] {
        end.events.expect(EventCode::QpApm);
        let attr = end.attr();
        assert_eq!(
            (attr.apm_state, attr.primary_port, attr.alternate_av),
            (ApmState::Migrated, Some(number(port)), None)
        );
    }
}

#[test]
fn a_connection_migrates_when_its_path_fails_and_can_be_rearmed() {
    let pair = Pair::reliable_on(Terms { retries: 1, ..Terms::default() });
    rearm(&pair, 2);
    stream(&pair, 1, |_| 8);
    assert!([&pair.client, &pair.server].iter().all(|end| end.attr().apm_state == ApmState::Armed));
    pair.far.set_link(false);
    stream(&pair, 200, |index| index * 5);
    expect_migration(&pair, 2);

    // This time the path fails before a packet has armed the two ends.
    pair.far.set_link(true);
    rearm(&pair, 1);
    pair.rig.host(0, 2).set_link(false);
    stream(&pair, 200, |index| index * 5);
    expect_migration(&pair, 1);
    pair.near.set_link(false);
    assert_eq!(pair.client.run(SEND, &[]), TimeoutRetryErr);
}

#[test]
fn a_user_can_ask_for_migration() {
    let pair = Pair::reliable();
    rearm(&pair, 2);
    stream(&pair, 1, |_| 8);
    pair.client
        .to_rts(QpOptions { apm_state: Some(ApmState::Migrated), ..QpOptions::default() })
        .unwrap();
    stream(&pair, 1, |_| 8);
    expect_migration(&pair, 2);
}

#[test]
fn a_migration_by_an_unknown_path_is_reported_and_refused() {
    let pair = Pair::reliable_on(Terms { retries: 0, ..Terms::default() });
    rearm(&pair, 2);
    stream(&pair, 1, |_| 8);
    let alternate_av = Some(pair.rig.host(0, 2).route_to(&pair.far));
    pair.client
        .to_rts(QpOptions {
            alternate_av,
            apm_state: Some(ApmState::Migrated),
            ..QpOptions::default()
        })
        .unwrap();
    assert_eq!(pair.client.run(SEND, &[]), TimeoutRetryErr);
    pair.server.events.expect(EventCode::QpApmError);
    assert_eq!(pair.server.attr().primary_port, Some(number(1)));
}
