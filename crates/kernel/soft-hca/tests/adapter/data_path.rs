//! What a caller in the kernel can see of the data path: allocations, work at dispatch level, and event sinks.

use std::time::Duration;

use complib_kmode::host::fail_allocation;
use complib_kmode::sync::SpinLock;

use crate::prelude::*;

#[test]
fn a_post_at_dispatch_level_moves_one_packet_itself() {
    let subnet = Subnet::start();
    let (a, b) = subnet.hosts();
    let (requester, _responder) = connect(&a, &b);
    let (source, target) = (a.buffer(100_000), b.buffer(100_000));
    let data: Vec<u8> = (1..=251).cycle().take(100_000).collect();
    source.write(0, &data);
    SpinLock::new(()).with(|()| {
        requester.post(1, target.rdma_write(), &[source.whole()]);
        assert_eq!(target.read(0, 264), [&data[..256], &[0; 8]].concat());
    });
    requester.sends.expect(1, Success);
    assert!(target.read(0, data.len()) == data);
}

#[test]
fn steady_traffic_allocates_nothing() {
    let subnet = Subnet::start();
    let (a, b) = subnet.hosts();
    let (requester, responder) = connect(&a, &b);
    let (source, target) = (a.buffer(64), b.buffer(64));
    let failure = fail_allocation(0);
    for wr_id in 0..1000 {
        let flags = if wr_id % 100 == 99 { SendFlags::SIGNALED } else { SendFlags::empty() };
        responder.receive(wr_id, &[target.whole()]);
        let request = SendRequest { wr_id, operation: SEND, flags };
        requester.qp.post_send(&request, Payload::Segments(&[source.whole()]), None).unwrap();
        responder.receives.expect(wr_id, Success);
        if flags == SendFlags::SIGNALED {
            requester.sends.expect(wr_id, Success);
        }
    }
    assert!(requester.sends.is_empty() && !failure.happened());
}

#[test]
fn a_destroyed_qp_has_dropped_its_sink_even_if_its_timer_runs() {
    let subnet = Subnet::start();
    let (a, b) = subnet.hosts();
    for round in 0..40 {
        let (requester, _responder) = connect(&a, &b);
        requester.post(1, SEND, &[]);
        std::thread::sleep(Duration::from_micros(round));
        drop(requester.qp);
        assert!(requester.events.is_released());
    }
}

#[test]
fn a_capture_keeps_a_record_that_does_not_fit_the_buffer() {
    let subnet = Subnet::start();
    let (a, b) = subnet.hosts();
    let (requester, responder) = connect(&a, &b);
    let capture = a.adapter.fabric().unwrap().capture(passive()).unwrap();
    responder.receive(1, &[]);
    assert_eq!(requester.run(SEND, &[]), Success);
    // An empty send has an LRH, a BTH and both CRCs.
    let size = size_of::<CaptureHeader>() + 26;
    assert_eq!(
        [20, size - 1, size].map(|room| capture.read(passive(), &mut vec![0; room])),
        [0, 0, size]
    );
}
