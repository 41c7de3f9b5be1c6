//! The software switch's faults, and the reliable service's answer to them.

use ibal::{
    CompletionStatus, Connection, Endpoint, EventCode, Faults, Mtu, PnpClass, PnpEvent, QpType,
    QueuePair, Receive, Work,
};
use system_tests::{Bed, GLANCE, Node, PATIENCE, QKEY, connect, connect_with, pattern};

const FIVE_PERCENT: u32 = Faults::ALWAYS / 20;
const STORM: Faults =
    Faults { seed: 7, loss: FIVE_PERCENT, duplication: FIVE_PERCENT, reordering: FIVE_PERCENT };

/// A connection of small packets that retransmits after a millisecond.
fn quick_connection(a: &Node, b: &Node) -> (QueuePair, QueuePair) {
    let (near, far) = (a.qp(QpType::ReliableConnected), b.qp(QpType::ReliableConnected));
    connect_with((a, &near), (b, &far), |connection| Connection {
        local: Endpoint { mtu: Mtu::Bytes256, ..connection.local },
        ack_timeout: 8,
        ..connection
    });
    (near, far)
}

#[test]
fn a_hundred_thousand_messages_arrive_intact_once_and_in_order() {
    const MESSAGES: usize = 100_000;
    const WINDOW: usize = 100;
    const SLOT: usize = 600;
    let bed = Bed::boot();
    let (a, b) = bed.nodes();
    let (near, far) = quick_connection(&a, &b);
    let source = pattern(1, 60_000);
    a.memory.write(0, &source);
    a.adapter.set_faults(STORM).unwrap();

    // Most messages are one packet, and every sixteenth is up to three.
    let range = |id: usize| {
        id * 7 % 59_000..id * 7 % 59_000 + if id.is_multiple_of(16) { id / 16 % SLOT } else { 24 }
    };
    let slot = |id: usize| id % WINDOW * SLOT;
    let take = |node: &Node| {
        let mut taken = Vec::with_capacity(WINDOW);
        while taken.len() < WINDOW {
            if node.cq.poll_into(&mut taken).unwrap() == 0 {
                taken.push(node.completion());
            }
        }
        assert_eq!(taken.len(), WINDOW);
        taken
    };
    for ids in (0..MESSAGES).step_by(WINDOW).map(|first| first..first + WINDOW) {
        let receive = |id| Receive {
            wr_id: id as u64,
            into: b.memory.segment(slot(id)..slot(id) + SLOT).into(),
        };
        far.post_recv_all(&ids.clone().map(receive).collect::<Vec<_>>()).unwrap();
        let send =
            |id| Work::send_with_immediate(id as u64, a.memory.segment(range(id)), id as u32);
        near.post_all(&ids.clone().map(send).collect::<Vec<_>>()).unwrap();
        for (id, (sent, received)) in ids.zip(take(&a).into_iter().zip(take(&b))) {
            assert_eq!(
                [(sent.wr_id, sent.status), (received.wr_id, received.status)],
                [(id as u64, CompletionStatus::Success); 2]
            );
            assert_eq!(received.immediate, Some(id as u32));
            assert_eq!(
                b.memory.to_vec(slot(id)..slot(id) + received.length as usize),
                source[range(id)],
                "message {id}"
            );
        }
    }
    far.post_recv(0, b.memory.segment(..)).unwrap();
    b.assert_quiet();
}

#[test]
fn writes_reads_and_atomics_each_happen_once_under_faults() {
    let bed = Bed::boot();
    let (a, b) = bed.nodes();
    let (near, _far) = quick_connection(&a, &b);
    a.adapter.set_faults(STORM).unwrap();
    for round in 0..300 {
        let data = pattern(round, 3000);
        a.memory.write(1000, &data);
        near.post_all(&[
            Work::write(1, a.memory.segment(1000..4000), b.memory.remote(1000)),
            Work::fetch_add(2, a.memory.segment(..8), b.memory.remote(0), 1),
            Work::read(3, a.memory.segment(5000..8000), b.memory.remote(1000)),
            Work::compare_swap(4, a.memory.segment(8..16), b.memory.remote(8), round, round + 1),
        ])
        .unwrap();
        assert!((1..=4).all(|id| a.success(id).wr_id == id));
        assert_eq!(a.memory.to_vec(..16), [round.to_ne_bytes(); 2].concat());
        assert!(a.memory.to_vec(5000..8000) == data, "round {round}");
    }
}

/// The numbers of 400 datagrams, in the order in which they arrive.
fn arrivals(faults: Faults) -> Vec<u32> {
    let bed = Bed::boot();
    let (a, b) = bed.nodes();
    let far = b.pd.qp(QpType::UnreliableDatagram, &b.cq).depth(1, 1000).create().unwrap();
    far.activate(b.port.attr.number, QKEY).unwrap();
    (0..1000).for_each(|_| far.post_recv(0, b.memory.segment(..40)).unwrap());
    let (near, route) = (a.datagram_qp(), a.route_to(&b));
    a.adapter.set_faults(faults).unwrap();
    for number in 0..=400 {
        // The last one marks the end, and must get through.
        if number == 400 {
            a.adapter.set_faults(Faults::default()).unwrap();
        }
        near.post(Work::send_with_immediate(1, &[], number).to(&route, far.number(), QKEY))
            .unwrap();
        a.success(1);
    }
    std::iter::repeat_with(|| b.success(0).immediate.unwrap())
        .take_while(|&number| number != 400)
        .collect()
}

#[test]
fn each_fault_happens_at_about_its_rate_and_follows_its_seed() {
    let (none, quarter) = (Faults { seed: 1, ..Faults::default() }, Faults::ALWAYS / 4);
    assert!(arrivals(none).into_iter().eq(0..400));
    let lossy = arrivals(Faults { loss: quarter, ..none });
    assert!((260..340).contains(&lossy.len()) && lossy.is_sorted(), "{lossy:?}");
    let doubled = arrivals(Faults { duplication: quarter, ..none });
    assert!((460..540).contains(&doubled.len()), "{doubled:?}");
    let shuffled = arrivals(Faults { reordering: quarter, ..none });
    assert!(
        (5..140).contains(&shuffled.windows(2).filter(|pair| pair[0] > pair[1]).count()),
        "{shuffled:?}"
    );

    // A packet that is held back is released after a time if no other follows, so only its fate is fixed.
    let fates = |seed| {
        let mut numbers = arrivals(Faults { seed, ..STORM });
        numbers.sort_unstable();
        numbers
    };
    assert_eq!(fates(7), fates(7));
    assert_ne!(fates(7), fates(8));
}

#[test]
fn a_cable_pulled_at_any_step_completes_each_request_once() {
    let bed = Bed::boot();
    let (a, b) = bed.nodes();
    let mut watch = a.instance.watch(PnpClass::Port).unwrap();
    let mut until = |last| {
        let events = std::iter::repeat_with(|| watch.next(PATIENCE).unwrap().unwrap().event);
        events.take_while(|&event| event != last).collect::<Vec<_>>()
    };
    until(PnpEvent::RegComplete);
    for step in 0..8 {
        let pulled = if step % 2 == 0 { &a } else { &b };
        let (near, far) = quick_connection(&a, &b);
        (0..step).for_each(|id| far.post_recv(id, b.memory.segment(..)).unwrap());
        near.post_all(
            &(0..8).map(|id| Work::send(id, a.memory.segment(..3000))).collect::<Vec<_>>(),
        )
        .unwrap();
        bed.set_link(pulled, false);
        until(PnpEvent::PortDown);
        assert_eq!(
            pulled.adapter.next_event(PATIENCE).map(|event| (event.code, event.port)),
            Some((EventCode::PortDown, Some(pulled.port.attr.number)))
        );

        let completions = [(); 8].map(|()| a.completion());
        let failed = completions
            .iter()
            .position(|completion| completion.status != CompletionStatus::Success)
            .unwrap();
        assert!(completions.iter().map(|completion| completion.wr_id).eq(0..8));
        assert_eq!(completions[failed].status, CompletionStatus::TimeoutRetryErr);
        assert!(
            completions[failed + 1..]
                .iter()
                .all(|completion| completion.status == CompletionStatus::WrFlushedErr)
        );
        drop((near, far));

        bed.set_link(pulled, true);
        assert!(!until(PnpEvent::PortActive).contains(&PnpEvent::PortDown));
        for node in [&a, &b] {
            while node.adapter.next_event(PATIENCE).unwrap().code != EventCode::PortActive {}
            while node.adapter.next_event(GLANCE).is_some() || node.cq.poll().unwrap().is_some() {}
        }
        let (near, _far) = connect(&a, &b);
        near.post(Work::write(9, a.memory.segment(..), b.memory.remote(0))).unwrap();
        a.success(9);
    }
}
