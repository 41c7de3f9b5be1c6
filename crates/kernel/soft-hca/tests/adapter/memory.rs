//! MRs and windows, where the access layer would not let a program go.

use complib_kmode::mem::{Arc, SharedBytes, SharedBytesMut, Tag, unsize};

use crate::prelude::*;

const UNCHANGED: MrModify<'static> = MrModify { region: None, pd: None, access: None };

#[test]
fn an_mr_may_be_empty_or_end_at_the_last_address_but_not_wrap() {
    let subnet = Subnet::start();
    let host = subnet.host(0, 1);
    let register = |region| host.pd.register(passive(), region).map(Owned).err();
    assert_eq!(register(region(0, ALL_ACCESS)), None);
    assert_eq!(register(Region { address: u64::MAX - 7, ..region(8, ALL_ACCESS) }), None);
    assert_eq!(
        register(Region { address: u64::MAX - 6, ..region(8, ALL_ACCESS) }),
        Some(Status::InvalidParameter)
    );
}

#[test]
fn access_is_never_widened_over_read_only_memory() {
    struct Constant;

    impl Memory for Constant {
        fn bytes(&self) -> SharedBytes<'_> {
            b"constant"[..].into()
        }

        fn writable(&self) -> Option<SharedBytesMut<'_>> {
            None
        }
    }

    let subnet = Subnet::start();
    let host = subnet.host(0, 1);
    let memory = unsize!(Arc::try_new(Tag::new(b"Test"), Constant).unwrap() => dyn Memory);
    let register = |access| {
        let region = Region { memory: memory.clone(), address: 0x1000, access };
        host.pd.register(passive(), region).map(Owned)
    };
    assert_eq!(register(Access::LOCAL_WRITE).err(), Some(Status::InvalidPermission));
    let mr = register(Access::RDMA_READ).unwrap();
    let wider = MrModify { region: None, pd: None, access: Some(ALL_ACCESS) };
    assert_eq!(mr.modify(passive(), wider), Err(Status::InvalidPermission));
    assert_eq!(mr.query(passive()).unwrap().access, Access::RDMA_READ);
}

#[test]
fn reregistration_and_deregistration_let_go_of_memory_that_traffic_has_used() {
    let subnet = Subnet::start();
    let (a, b) = subnet.hosts();
    let (requester, _responder) = connect(&a, &b);
    let (source, target) = (a.buffer(8), b.buffer(8));
    assert_eq!(requester.run(target.rdma_write(), &[source.whole()]), Success);
    target
        .mr
        .modify(passive(), MrModify { region: Some(region(16, ALL_ACCESS)), ..UNCHANGED })
        .unwrap();
    // This send still names its source, since it waits for a receive.
    requester.post(1, SEND, &[source.whole()]);
    source.mr.deregister(passive()).unwrap();
    assert_eq!([&source, &target].map(|buffer| Arc::strong_count(&buffer.region.memory)), [1, 1]);
    assert_eq!(
        (source.mr.deregister(passive()), source.mr.query(passive()).err()),
        (Err(Status::InvalidMrHandle), Some(Status::InvalidMrHandle))
    );
}

#[test]
fn an_mr_cannot_move_to_another_adapters_pd() {
    let subnet = Subnet::start();
    let (a, b) = subnet.hosts();
    let buffer = b.buffer(8);
    let change = MrModify { region: Some(region(16, ALL_ACCESS)), pd: Some(&*a.pd), access: None };
    assert_eq!(buffer.mr.modify(passive(), change), Err(Status::InvalidPdHandle));
    assert_eq!(buffer.mr.query(passive()).unwrap().keys.rkey, buffer.rkey);
}

#[test]
fn a_window_keeps_its_mr_from_changing_but_not_from_being_destroyed() {
    let subnet = Subnet::start();
    let (a, b) = subnet.hosts();
    let (requester, responder) = connect(&a, &b);
    let (source, target) = (a.buffer(8), b.buffer(8));
    let window = Owned(b.pd.create_mw(passive(), None).unwrap());
    let request = BindRequest {
        wr_id: 5,
        flags: SendFlags::SIGNALED,
        access: Access::RDMA_WRITE,
        current_rkey: window.rkey(passive(), None).unwrap(),
        segment: target.whole(),
    };
    let rkey = responder.qp.bind(&*window, &*target.mr, &request).unwrap();
    responder.sends.expect(5, Success);
    assert_eq!(target.mr.modify(passive(), UNCHANGED), Err(Status::ResourceBusy));

    target.mr.destroy(passive());
    source.write(0, &[1; 8]);
    let remote = RemoteAddress { address: target.region.address, rkey };
    assert_eq!(
        requester.run(Operation::RdmaWrite { remote, immediate: None }, &[source.whole()]),
        RemAccessErr
    );
    assert_eq!(target.read(0, 8), [0; 8]);
}
