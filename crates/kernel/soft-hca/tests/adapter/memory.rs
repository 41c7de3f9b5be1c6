//! Regions and windows.

use complib_kmode::mem::{Arc, SharedBytes, SharedBytesMut, Tag, unsize};

use crate::rig::*;

#[test]
fn a_region_with_impossible_rights_or_bounds_is_refused() {
    let rig = Rig::new();
    let host = rig.host(0, 1);
    let register = |region| host.pd.register(passive(), region).map(Owned).err();
    assert_eq!(register(region(8, Access::RDMA_WRITE)), Some(Status::InvalidPermission));
    assert_eq!(register(region(8, Access::ATOMIC)), Some(Status::InvalidPermission));
    assert_eq!(
        register(Region { address: u64::MAX - 6, ..region(8, ALL_RIGHTS) }),
        Some(Status::InvalidParameter)
    );
    assert_eq!(register(Region { address: u64::MAX - 7, ..region(8, ALL_RIGHTS) }), None);
}

#[test]
fn rights_are_never_widened_over_read_only_memory() {
    struct Constant;

    impl Memory for Constant {
        fn bytes(&self) -> SharedBytes<'_> {
            b"constant"[..].into()
        }

        fn writable(&self) -> Option<SharedBytesMut<'_>> {
            None
        }
    }

    let rig = Rig::new();
    let host = rig.host(0, 1);
    let memory = unsize!(Arc::try_new(Tag::new(b"Test"), Constant).unwrap() => dyn Memory);
    let register = |access| {
        let region = Region { memory: memory.clone(), address: 0x1000, access };
        host.pd.register(passive(), region).map(Owned)
    };
    assert_eq!(register(Access::LOCAL_WRITE).err(), Some(Status::InvalidPermission));
    let mr = register(Access::RDMA_READ).unwrap();
    let wider = MrModify { region: None, pd: None, access: Some(ALL_RIGHTS) };
    assert_eq!(mr.modify(passive(), wider), Err(Status::InvalidPermission));
    assert_eq!(mr.query(passive()).unwrap().access, Access::RDMA_READ);
}

#[test]
fn deregistration_lets_go_of_the_memory_and_fails_the_work_that_names_it() {
    let pair = Pair::reliable();
    let (source, target) = (pair.near.buffer(8), pair.far.buffer(8));
    pair.client.post(1, SEND, &[source.whole()]);
    source.mr.deregister(passive()).unwrap();
    assert_eq!(Arc::strong_count(&source.region.memory), 1);
    assert_eq!(
        (source.mr.deregister(passive()), source.mr.query(passive()).err()),
        (Err(Status::InvalidMrHandle), Some(Status::InvalidMrHandle))
    );
    pair.server.receive(1, &[target.whole()]);
    pair.client.sends.expect(1, LocalProtectionErr);
}

#[test]
fn memory_is_not_touched_after_a_deregistration_that_races_a_transfer() {
    for (round, read) in (0..12).map(|round| (round, round % 2 == 0)) {
        let pair = Pair::reliable();
        let (local, remote) =
            (pair.near.filled(&vec![1; 300_000]), pair.far.filled(&vec![1; 300_000]));
        let victim = if round % 4 < 2 { &local } else { &remote };
        let status = std::thread::scope(|scope| {
            let operation = if read { read_from } else { write_to }(remote.remote(0));
            let (client, segments) = (&pair.client, [local.whole()]);
            let traffic = scope.spawn(move || {
                std::iter::repeat_with(|| client.run(operation, &segments))
                    .find(|&end| end != Success)
            });
            eventually(|| (pair.server.attr().rq_psn < 0xff_0000).then_some(()));
            victim.mr.deregister(passive()).unwrap();
            victim.write(0, &vec![2; 300_000]);
            traffic.join().unwrap()
        });
        assert_eq!(status, Some(if round % 4 < 2 { LocalProtectionErr } else { RemAccessErr }));
        let other = if round % 4 < 2 { &remote } else { &local };
        assert!(
            victim.contents().iter().all(|&byte| byte == 2)
                && other.contents().iter().all(|&byte| byte == 1)
        );
    }
}

#[test]
fn a_duplicate_of_a_finished_read_does_not_end_the_responder_that_has_deregistered() {
    let pair = Pair::reliable();
    let (local, remote) = (pair.near.buffer(600), pair.far.buffer(600));
    let read = || pair.client.run(read_from(remote.remote(0)), &[local.whole()]);
    assert_eq!(read(), Success);
    remote.mr.deregister(passive()).unwrap();
    // Starting again from the same PSN makes the next read a duplicate.
    pair.client.modify(QpModify::Reset).unwrap();
    pair.client.connect(pair.near.route_to(&pair.far), &pair.server, &Terms::default());
    assert_eq!((read(), pair.server.state()), (RemAccessErr, QpState::Rts));
}

#[test]
fn a_changed_region_answers_only_to_its_new_key() {
    let pair = Pair::reliable();
    let other_domain = pair.rig.host(1, 1);
    let (source, target, moved) = (
        pair.near.filled(&[1; 8]),
        other_domain.buffer_with(8, Access::empty()),
        region(16, Access::empty()),
    );
    let change =
        |pd, access| MrModify { region: Some(moved.clone()), pd: Some(pd), access: Some(access) };
    assert_eq!(
        target.mr.modify(passive(), change(&*pair.near.pd, ALL_RIGHTS)),
        Err(Status::InvalidPdHandle)
    );
    assert_eq!(
        target.mr.modify(passive(), change(&*pair.far.pd, Access::ATOMIC)),
        Err(Status::InvalidPermission)
    );
    assert_eq!(target.mr.query(passive()).unwrap().keys.rkey, target.key);
    let keys = target.mr.modify(passive(), change(&*pair.far.pd, ALL_RIGHTS)).unwrap();
    assert_eq!(
        target.mr.query(passive()),
        Ok(MrAttr { address: moved.address, length: 16, access: ALL_RIGHTS, keys })
    );
    assert_eq!(
        pair.client.run(
            write_to(RemoteAddress { rkey: keys.rkey, ..target.remote(8) }),
            &[source.whole()]
        ),
        Success
    );
    assert_eq!(pair.client.run(write_to(target.remote(0)), &[source.whole()]), RemAccessErr);
    assert!(target.is_untouched() && Arc::strong_count(&target.region.memory) == 1);
}

#[test]
fn a_shared_region_has_its_own_address_and_outlives_its_source() {
    let pair = Pair::reliable();
    let (source, first) = (pair.near.filled(&[1; 8]), pair.far.buffer(8));
    let shared = Owned(
        pair.far
            .pd
            .register_shared(passive(), &*first.mr, Region { address: 0, ..first.region.clone() })
            .unwrap(),
    );
    first.mr.deregister(passive()).unwrap();
    let rkey = shared.query(passive()).unwrap().keys.rkey;
    assert_eq!(
        pair.client.run(write_to(RemoteAddress { address: 0, rkey }), &[source.whole()]),
        Success
    );
    assert_eq!(first.contents(), [1; 8]);
}

#[test]
fn more_regions_than_a_cache_holds_all_work() {
    let pair = Pair::reliable();
    let (source, targets) = (
        pair.near.filled(&pattern(1, 600)),
        (0..600).map(|_| pair.far.buffer(1)).collect::<Vec<_>>(),
    );
    for (index, target) in targets.iter().enumerate() {
        assert_eq!(pair.client.run(write_to(target.remote(0)), &[source.part(index, 1)]), Success);
    }
    assert_eq!(targets.iter().flat_map(Buffer::contents).collect::<Vec<_>>(), source.contents());
}

fn window(host: &Host) -> Owned<dyn Mw> {
    Owned(host.pd.create_mw(passive(), None).unwrap())
}

/// Binds through the server's QP. Gives the new key and how the bind ended.
fn bind(
    pair: &Pair,
    window: &dyn Mw,
    buffer: &Buffer,
    segment: Segment,
    access: Access,
) -> (u32, CompletionStatus) {
    let current_rkey = window.rkey(passive(), None).unwrap();
    let request =
        BindRequest { wr_id: 5, flags: SendFlags::SIGNALED, access, current_rkey, segment };
    let rkey = pair.server.qp.bind(window, &*buffer.mr, &request).unwrap();
    let completion = pair.server.sends.next();
    assert_eq!((completion.wr_id, completion.kind), (5, CompletionType::MwBind));
    (rkey, completion.status)
}

#[test]
fn a_window_grants_rights_that_its_region_lacks_and_keeps_the_region_busy() {
    let pair = Pair::reliable();
    let (source, copy) = (pair.near.filled(&pattern(2, 2000)), pair.near.buffer(2000));
    let (target, window) =
        (pair.far.buffer_with(3000, Access::LOCAL_WRITE | Access::MW_BIND), window(&pair.far));
    let (rkey, status) = bind(
        &pair,
        &*window,
        &target,
        target.part(500, 2000),
        Access::RDMA_READ | Access::RDMA_WRITE,
    );
    assert_eq!((status, window.rkey(passive(), None)), (Success, Ok(rkey)));
    let remote = RemoteAddress { rkey, ..target.remote(500) };
    assert_eq!(pair.client.run(write_to(remote), &[source.whole()]), Success);
    assert_eq!(pair.client.run(read_from(remote), &[copy.whole()]), Success);
    assert_eq!(copy.contents(), source.contents());

    assert_eq!(target.mr.deregister(passive()), Err(Status::ResourceBusy));
    assert_eq!(
        target.mr.modify(passive(), MrModify { region: None, pd: None, access: None }),
        Err(Status::ResourceBusy)
    );
    assert_eq!(bind(&pair, &*window, &target, target.part(0, 0), Access::empty()).1, Success);
    assert_eq!(target.mr.deregister(passive()), Ok(()));
}

#[test]
fn a_window_refuses_what_it_does_not_expose() {
    for flaw in 0..7 {
        let pair = Pair::reliable();
        let (source, target, window) =
            (pair.near.filled(&[1; 8]), pair.far.buffer(64), window(&pair.far));
        let access = if flaw == 0 { Access::RDMA_READ } else { Access::RDMA_WRITE };
        let (rkey, _) = bind(&pair, &*window, &target, target.part(8, 16), access);
        let mut offset = 8;
        match flaw {
            1 => offset = 7,
            2 => offset = 17,
            3 => assert_eq!(bind(&pair, &*window, &target, target.part(8, 16), access).1, Success),
            4 => drop(window),
            5 => target.mr.destroy(passive()),
            _ => {}
        }
        let status = pair
            .client
            .run(write_to(RemoteAddress { rkey, ..target.remote(offset) }), &[source.whole()]);
        assert_eq!(
            (status, target.is_untouched()),
            if flaw == 6 { (Success, false) } else { (RemAccessErr, true) },
            "flaw {flaw}"
        );
    }
}

#[test]
fn a_bind_that_the_region_does_not_allow_fails_and_ends_the_qp() {
    for flaw in 0..5 {
        let pair = Pair::reliable();
        let other_domain = pair.rig.host(1, 1);
        let rights = [ALL_RIGHTS - Access::MW_BIND, Access::MW_BIND]
            .get(flaw)
            .copied()
            .unwrap_or(ALL_RIGHTS);
        let target = if flaw == 2 { &other_domain } else { &pair.far }.buffer_with(64, rights);
        let window = window(if flaw == 3 { &other_domain } else { &pair.far });
        let (before, segment) =
            (window.rkey(passive(), None), target.part(0, if flaw == 4 { 65 } else { 64 }));
        assert_eq!(bind(&pair, &*window, &target, segment, Access::RDMA_WRITE).1, MemWindowBindErr);
        assert_eq!((pair.server.state(), window.rkey(passive(), None)), (QpState::Error, before));
        assert_eq!(target.mr.deregister(passive()), Ok(()));
    }
}

#[test]
fn a_bind_needs_the_present_key_and_takes_its_turn_in_the_queue() {
    let pair = Pair::reliable();
    let (target, window) = (pair.far.buffer(8), window(&pair.far));
    let unbound = window.rkey(passive(), None).unwrap();
    let request = BindRequest {
        wr_id: 2,
        flags: SendFlags::SIGNALED,
        access: ALL_RIGHTS,
        current_rkey: unbound,
        segment: target.whole(),
    };
    let post = |request| pair.server.qp.bind(&*window, &*target.mr, &request);
    assert_eq!(
        post(BindRequest { current_rkey: unbound + 9, ..request }),
        Err(Status::InvalidRkey)
    );
    pair.server.post(1, SEND, &[]);
    let rkey = post(request).unwrap();
    assert_eq!(window.rkey(passive(), None), Ok(unbound));
    pair.client.receive(1, &[]);
    (1..=2).for_each(|wr_id| _ = pair.server.sends.expect(wr_id, Success));
    assert_eq!(window.rkey(passive(), None), Ok(rkey));
}
