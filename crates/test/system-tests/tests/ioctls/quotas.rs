//! What one process may take.

use ibal::mad::sa::McMemberRecord;
use ibal::{Access, Buffer, PortNumber, QpType, Status};
use system_tests::{Bed, refusal};

/// Makes objects until one is refused for want of resources, and gives those that were made.
fn exhaust<T>(at_most: usize, mut create: impl FnMut() -> ibal::Result<T>) -> Vec<T> {
    let mut made = Vec::new();
    loop {
        match create() {
            Ok(object) => made.push(object),
            refused => {
                assert_eq!(refusal(refused), Status::InsufficientResources);
                return made;
            }
        }
        assert!(made.len() <= at_most, "nothing was refused");
    }
}

#[test]
fn a_quota_covers_a_whole_process_and_no_other() {
    let bed = Bed::boot();
    let process = bed.process();
    let [first, second] = [(); 2].map(|()| ibal::Instance::open_in(&process).unwrap());
    let guid = first.adapters().unwrap()[0];
    let mut adapters = exhaust(4096, || first.open_adapter(guid));
    assert_eq!(adapters.len(), 4096);
    assert_eq!(refusal(second.open_adapter(guid)), Status::InsufficientResources);
    bed.instance().open_adapter(guid).unwrap();
    adapters.pop();
    second.open_adapter(guid).unwrap();
}

#[test]
fn locked_pages_are_charged_until_their_region_goes() {
    let bed = Bed::with(|config| config.dword("MaxLockedMegabytes", 1));
    let pd = bed.instance().first_adapter().unwrap().alloc_pd().unwrap();
    let (large, small) = (Buffer::new(300 << 10).unwrap(), Buffer::new(1).unwrap());
    let mut regions = exhaust(3, || pd.register_buffer(&large, Access::LOCAL_WRITE));
    assert_eq!(regions.len(), 3);
    bed.nodes().0.pd.register_buffer(&large, Access::LOCAL_WRITE).unwrap();
    regions.pop();
    pd.register_buffer(&large, Access::LOCAL_WRITE).unwrap();
    regions.clear();
    // One byte locks a whole page.
    assert_eq!(exhaust(256, || pd.register_buffer(&small, Access::empty())).len(), 256);
}

#[test]
fn queues_of_any_shape_take_no_more_memory_than_the_quota() {
    let bed = Bed::with(|config| config.dword("MaxQueueMegabytes", 8));
    let adapter = bed.instance().first_adapter().unwrap();
    let most_segments = adapter.query().unwrap().ca.max_sges;
    let (pd, cq) = (adapter.alloc_pd().unwrap(), adapter.create_cq(1).unwrap());
    for (sends, receives) in [(1024, 1), (1, 4096)] {
        for segments in [1, most_segments] {
            let shape = pd
                .qp(QpType::UnreliableDatagram, &cq)
                .depth(sends, receives)
                .segments(segments, segments);
            let before = bed.counters().live_bytes;
            let qps = exhaust(100, || shape.create());
            let taken = bed.counters().live_bytes - before;
            assert!(!qps.is_empty() && taken <= 8 << 20, "{} QPs take {taken} bytes", qps.len());
        }
    }
}

#[test]
fn joins_take_no_more_memory_than_the_quota() {
    let bed = Bed::with(|config| config.dword("MaxQueueMegabytes", 1));
    let adapter = bed.instance().first_adapter().unwrap();
    let administrator = adapter.subnet_administrator(PortNumber::FIRST).unwrap();
    let mut group = McMemberRecord::default();
    (group.qkey, group.pkey) = (7.into(), 0xFFFF.into());
    let first = administrator.create_group(&group).unwrap();
    let join = || administrator.join(first.record.mgid, McMemberRecord::FULL_MEMBER);

    let before = bed.counters().live_bytes;
    let mut joins = exhaust(1024, join);
    let taken = bed.counters().live_bytes - before;

    assert!(taken <= 1 << 20, "{} joins take {taken} bytes", joins.len());
    joins.truncate(1);
    joins.push(join().unwrap());
}
