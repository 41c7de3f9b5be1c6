//! What `MAP_RING` accepts, and how long the driver uses the memory.

use ibal::Status;
use ibal_abi::request::*;
use ring_abi::{Flags, Geometry, WORD};
use system_tests::Bed;
use system_tests::posting::{loop_back, post, receive, send};
use zerocopy::IntoBytes;

use crate::raw::{CQ_SIZE, Ring, RingQp, map};

#[test]
fn memory_that_is_short_misaligned_or_absent_is_refused() {
    let bed = Bed::boot();
    let client = bed.client();
    let (objects, length) = (client.objects(), Geometry::of_cq(CQ_SIZE).end() * WORD);
    let memory = client.process.allocate(2 * length).unwrap();
    for (handle, address, length, status) in [
        (objects.h_cq, memory.address(), length - 1, Status::InvalidParameter),
        (objects.h_cq, memory.address(), 0, Status::InvalidParameter),
        (objects.h_cq, memory.address() + 8, length, Status::InvalidParameter),
        (objects.h_cq, 0x1000, length, Status::InvalidPermission),
        (objects.h_qp, memory.address(), 512, Status::InvalidParameter),
        (objects.h_srq, memory.address(), 512, Status::InvalidParameter),
        (objects.h_pd, memory.address(), length, Status::InvalidHandle),
        (bed.client().objects().h_cq, memory.address(), length, Status::InvalidCqHandle),
    ] {
        assert_eq!(map(&client, handle, address, length), Err(status));
    }
    assert_eq!(memory.read(0, 2 * length), vec![0; 2 * length]);
}

#[test]
fn a_queue_that_is_in_use_gets_no_ring_and_a_real_adapter_has_none() {
    for (bed, status) in
        [(Bed::boot as fn() -> Bed, Status::InvalidState), (Bed::filter, Status::Unsupported)]
    {
        let bed = bed();
        let client = bed.client();
        let (objects, memory) = (client.objects(), client.process.allocate(1 << 16).unwrap());
        loop_back(&bed, &client, objects.h_qp);
        assert_eq!(
            post::<PostSrqRecv, _>(&client, objects.h_srq, &[receive(1, 0)], &[]),
            (Ok(()), 0)
        );
        for handle in [objects.h_qp, objects.h_srq, client.busy_cq(&objects, 1)] {
            assert_eq!(map(&client, handle, memory.address(), 1 << 16), Err(status));
        }
    }
}

#[test]
fn a_queue_with_a_ring_refuses_the_ioctls_that_post_and_poll() {
    let bed = Bed::boot();
    let RingQp { client, objects, h_qp, .. } = &RingQp::new(&bed, false);
    let _srq_ring = Ring::mapped(client, objects.h_srq, Geometry::of_srq(8, 2));
    let refused = (Err(Status::InvalidState), 1);
    assert_eq!(post::<PostSend, _>(client, *h_qp, &[send(1, 0)], &[]), refused);
    assert_eq!(post::<PostRecv, _>(client, *h_qp, &[receive(1, 0)], &[]), refused);
    assert_eq!(post::<PostSrqRecv, _>(client, objects.h_srq, &[receive(1, 0)], &[]), refused);
    let poll = PollCqIn { h_cq: objects.h_cq, num_wc: 1, ..Default::default() };
    let output = client
        .send(client.main, <PollCq as ibal_abi::Request>::CODE, poll.as_bytes(), 8 + 56)
        .unwrap();
    assert_eq!(output[..4], Status::InvalidState.to_raw().to_ne_bytes());
}

/// The testbed fails the test if a page is still locked at the exit.
#[test]
fn the_driver_closes_a_ring_when_it_is_replaced_and_when_its_queue_or_its_process_ends() {
    let bed = Bed::boot();
    let qp = RingQp::new(&bed, false);
    let larger = Ring::mapped(&qp.client, qp.objects.h_cq, Geometry::of_cq(2 * CQ_SIZE));
    let closed = || [&qp.cq_ring, &qp.ring, &larger].map(|ring| ring.flags().has(Flags::CLOSED));
    assert_eq!(closed(), [true, false, false]);
    qp.client.end::<DestroyQp>(qp.h_qp).unwrap();
    assert_eq!(closed(), [true, true, false]);
    qp.client.process.exit();
    assert_eq!(closed(), [true; 3]);
}
