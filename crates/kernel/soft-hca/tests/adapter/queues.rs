//! Completion queues and shared receive queues.

use crate::rig::*;

fn send_one(pair: &Pair, flags: SendFlags) {
    pair.server.receive(0, &[]);
    pair.client.try_post(0, SEND, flags, Payload::Segments(&[])).unwrap();
}

#[test]
fn an_armed_queue_notifies_once_for_the_completion_asked_for() {
    let pair = Pair::reliable();
    let queue = &pair.server.receives;
    // DPCs of one thread run in order, so once the client has been notified nothing is pending for the server.
    let notifications = || {
        let seen = pair.client.sends.events.completions();
        pair.client.sends.cq.arm(Notify::Next).unwrap();
        assert_eq!(pair.client.run(write_to(RemoteAddress { address: 0, rkey: 0 }), &[]), Success);
        eventually(|| (pair.client.sends.events.completions() > seen).then_some(()));
        queue.events.completions()
    };
    send_one(&pair, SendFlags::empty());
    queue.cq.arm(Notify::Solicited).unwrap();
    send_one(&pair, SendFlags::empty());
    assert_eq!(notifications(), 0);
    send_one(&pair, SendFlags::SOLICITED);
    eventually(|| (queue.events.completions() == 1).then_some(()));
    send_one(&pair, SendFlags::SOLICITED);
    queue.cq.arm(Notify::Count(6)).unwrap();
    send_one(&pair, SendFlags::empty());
    assert_eq!(notifications(), 1);
    send_one(&pair, SendFlags::empty());
    eventually(|| (queue.events.completions() == 2).then_some(()));
    queue.cq.arm(Notify::Count(6)).unwrap();
    eventually(|| (queue.events.completions() == 3).then_some(()));

    queue.cq.arm(Notify::Solicited).unwrap();
    pair.server.receive(0, &[]);
    pair.server.modify(QpModify::Error).unwrap();
    eventually(|| (queue.events.completions() == 4).then_some(()));
    assert_eq!(queue.cq.arm(Notify::Count(0)), Err(Status::InvalidParameter));
}

#[test]
fn a_queue_that_has_shrunk_below_its_armed_count_notifies_when_full() {
    let pair = Pair::reliable();
    let queue = &pair.server.receives;
    queue.cq.arm(Notify::Count(6)).unwrap();
    assert_eq!(queue.cq.resize(passive(), 2, None), Ok(2));
    (0..2).for_each(|_| send_one(&pair, SendFlags::empty()));
    eventually(|| (queue.events.completions() == 1).then_some(()));
}

#[test]
fn an_overflow_raises_its_event_ends_the_qp_and_is_not_acknowledged() {
    let pair = Pair::reliable();
    let queue = &pair.server.receives;
    assert_eq!(queue.cq.resize(passive(), 2, None), Ok(2));
    for (wr_id, status) in [(0, Success), (1, Success), (2, RemOpErr)] {
        pair.server.receive(wr_id, &[]);
        assert_eq!(pair.client.run(SEND, &[]), status);
    }
    queue.events.expect(EventCode::CqOverflow);
    pair.server.events.expect(EventCode::QpFatal);
    (0..2).for_each(|wr_id| _ = queue.expect(wr_id, Success));
    assert_eq!((queue.cq.poll(), pair.server.state()), (Err(Status::Overflow), QpState::Error));
}

#[test]
fn a_queue_is_resized_around_its_entries_while_they_come_and_go() {
    let pair = Pair::reliable();
    let (queue, nothing) = (&pair.client.sends, write_to(RemoteAddress { address: 0, rkey: 0 }));
    (0..600).for_each(|wr_id| pair.client.post(wr_id, nothing, &[]));
    for (size, status) in [
        (599, Status::Overflow),
        (0, Status::InvalidCqSize),
        (limits::MAX_CQ_ENTRIES + 1, Status::InvalidCqSize),
    ] {
        assert_eq!(
            (queue.cq.resize(passive(), size, None), queue.cq.size(passive(), None)),
            (Err(status), Ok(1024))
        );
    }
    std::thread::scope(|scope| {
        let traffic = scope.spawn(|| {
            for wr_id in 0..5000 {
                queue.expect(wr_id, Success);
                pair.client.post(wr_id + 600, nothing, &[]);
            }
        });
        for size in [600, 2000].into_iter().cycle().take_while(|_| !traffic.is_finished()) {
            assert_eq!(queue.cq.resize(passive(), size, None), Ok(size));
        }
    });
    assert_eq!(queue.cq.peek(), Ok(600));
}

#[test]
fn qps_draw_from_a_shared_queue_which_reports_its_limit() {
    let rig = Rig::new();
    let (near, far) = rig.hosts();
    let (owner, events) = (rig.host(1, 1), Events::default());
    let (srq, target) =
        (owner.srq(SrqAttr { max_wr: 3, max_sge: 2, srq_limit: 0 }, &events), owner.buffer(4000));
    let pairs = [QpType::ReliableConnected, QpType::UnreliableConnected].map(|qp_type| {
        let (client, server) = (near.qp(qp_type), far.endpoint(sized(qp_type), 8, Some(&*srq)));
        connect((&near, &far), (&client, &server), &Terms::default());
        (client, server)
    });
    let post = |index: usize| {
        srq.post_recv(
            index as u64,
            &[target.part(index * 1000, 1), target.part(index * 1000 + 1, 999)],
        )
    };
    (0..3).for_each(|index| post(index).unwrap());
    assert_eq!(post(3), Err(Status::InsufficientResources));
    assert_eq!(pairs[0].1.qp.post_recv(0, &[]), Err(Status::InvalidParameter));

    let modify = |max_wr, srq_limit| srq.modify(passive(), &SrqModify { max_wr, srq_limit }, None);
    assert_eq!(
        (modify(Some(2), None), modify(None, Some(4))),
        (Err(Status::InvalidSrqSize), Err(Status::InvalidSetting))
    );
    assert_eq!(modify(Some(u32::MAX), None), Err(Status::InvalidMaxWrs));
    modify(Some(4), Some(2)).unwrap();
    post(3).unwrap();

    let source = near.filled(&pattern(1, 4000));
    for (index, (client, server)) in pairs.iter().cycle().take(3).enumerate() {
        assert_eq!(srq.query(passive(), None), Ok(SrqAttr { max_wr: 4, max_sge: 2, srq_limit: 2 }));
        assert_eq!(client.run(SEND, &[source.part(index * 1000, 1000)]), Success);
        server.receives.expect(index as u64, Success);
    }
    events.expect(EventCode::SrqLimitReached);
    assert_eq!(
        (srq.query(passive(), None).unwrap().srq_limit, target.read(0, 3000)),
        (0, source.read(0, 3000))
    );

    // An error on one QP leaves the shared receives to the other.
    pairs[0].1.modify(QpModify::Error).unwrap();
    pairs[0].1.events.expect(EventCode::SrqQpLastWqeReached);
    assert_eq!(pairs[1].0.run(SEND, &[]), Success);
    assert!(pairs[1].1.receives.next().wr_id == 3 && pairs[0].1.receives.is_empty());
}
