//! Strict mode: each of the commonest bugs is reported or gives wrong data, every time and at any size.
//!
//! The hold is a minute, so that only a wait releases a request and no test depends on the machine's speed.

use std::time::Duration;

use ibal::CompletionStatus::{LocalProtectionErr, RemInvalidReqErr};
use ibal::{Access, Connection, MemoryRegion, QpType, QueuePair, Strict, Work};
use system_tests::{ALL_ACCESS, Bed, Node, connect, connect_with, eventually, pattern};
use testbed::Pnp;
use testbed::net::Network;

/// Around one packet, one burst, and what a post moves by itself.
const SIZES: [usize; 5] = [1, 64, 4097, 1 << 20, 5 << 20];

struct Scene {
    near: QueuePair,
    far: QueuePair,
    local: MemoryRegion,
    remote: MemoryRegion,
    /// What `local` and `remote` hold at first. They differ in every byte.
    ours: Vec<u8>,
    theirs: Vec<u8>,
    a: Node,
    b: Node,
}

fn boot(seed: u64) -> Bed {
    let bed = Bed::boot();
    bed.set_strict(Some(Strict { seed, hold: Strict::MAX_HOLD }));
    bed
}

impl Scene {
    fn new(bed: &Bed, size: usize) -> Self {
        let (a, b) = bed.nodes();
        let ((near, far), ours) = (connect(&a, &b), pattern(1, size));
        let theirs = Vec::from_iter(ours.iter().map(|byte| !byte));
        let [local, remote] = [(&a, &ours), (&b, &theirs)].map(|(node, bytes)| {
            let region = node.pd.register(size, ALL_ACCESS).unwrap();
            region.write(0, bytes);
            region
        });
        Self { near, far, local, remote, ours, theirs, a, b }
    }

    fn write(&self, wr_id: u64) -> Work<'_> {
        Work::write(wr_id, self.local.segment(..), self.remote.remote(0))
    }

    fn read(&self, wr_id: u64) -> Work<'_> {
        Work::read(wr_id, self.local.segment(..), self.remote.remote(0))
    }

    #[track_caller]
    fn assert_reported(&self, bed: &Bed, qp: &QueuePair, request: &str, cause: &str) {
        assert_eq!(qp.cause().unwrap().unwrap().to_string(), cause);
        bed.await_line(&format!(
            "QP {}: strict mode finds a bug in {request}: {cause}",
            qp.number()
        ));
        assert_eq!(self.a.adapter.strict_reports().unwrap(), 1);
    }
}

fn at_each_size(test: impl Fn(&Bed, Scene)) {
    for (seed, size) in (0..).zip(SIZES) {
        println!("with {size} bytes");
        let bed = boot(seed);
        test(&bed, Scene::new(&bed, size));
    }
}

#[test]
fn a_source_that_is_overwritten_after_its_post() {
    at_each_size(|bed, it| {
        it.near.post(it.write(1)).unwrap();
        it.local.write(0, &vec![0x55; it.ours.len()]);
        it.a.success(1);
        assert!(it.remote.to_vec(..).iter().all(|&byte| byte == 0x55));
        it.assert_reported(bed, &it.near, "send 1", "its source changed before its completion");
    });
}

#[test]
fn a_source_that_is_reused_after_an_earlier_completion() {
    at_each_size(|bed, it| {
        it.near.post_all(&[Work::write(1, &[], it.remote.remote(0)), it.write(2)]).unwrap();
        it.a.success(1);
        it.local.write(it.ours.len() - 1, &it.theirs[it.ours.len() - 1..]);
        it.a.success(2);
        it.assert_reported(bed, &it.near, "send 2", "its source changed before its completion");
    });
}

#[test]
fn a_result_that_is_used_before_its_completion_and_a_single_poll() {
    at_each_size(|_, it| {
        it.near.post(it.read(1)).unwrap();
        assert!(it.local.to_vec(..) == it.ours);
        assert_eq!(it.a.cq.poll().unwrap(), None);
        it.a.success(1);
        assert!(it.local.to_vec(..) == it.theirs);
    });
}

#[test]
fn a_region_that_is_dropped_after_the_post() {
    at_each_size(|bed, it| {
        let source = it.a.pd.register(it.ours.len(), Access::empty()).unwrap();
        let cause =
            format!("lkey {:#x} names a region that has been deregistered", source.keys().lkey);
        it.near.post(Work::write(1, source.segment(..), it.remote.remote(0))).unwrap();
        drop(source);
        assert_eq!(it.a.expect(1, LocalProtectionErr).cause.unwrap().to_string(), cause);
        bed.await_line(&cause);
    });
}

#[test]
fn a_write_from_a_reads_buffer_needs_a_fence() {
    at_each_size(|bed, it| {
        it.near.post_all(&[it.read(1), it.write(2).fenced(), it.write(3)]).unwrap();
        (1..=3).for_each(|wr_id| _ = it.a.success(wr_id));
        assert!(it.remote.to_vec(..) == it.theirs);
        assert_eq!(it.a.adapter.strict_reports().unwrap(), 0);

        it.near.post(it.read(4)).unwrap();
        it.near.post(it.write(5)).unwrap();
        it.assert_reported(
            bed,
            &it.near,
            "send 5",
            "it has no fence, and its source is still to be filled by request 4",
        );
    });
}

#[test]
fn a_notice_on_another_qp_overtakes_the_write() {
    at_each_size(|bed, it| {
        let (notifier, notified) = connect(&it.a, &it.b);
        notified.post_recv(1, &[]).unwrap();
        it.near.post(it.write(2)).unwrap();
        notifier.post(Work::send(3, &[])).unwrap();
        it.b.success(1);
        it.a.success(3);
        it.a.assert_quiet();
        assert!(it.remote.to_vec(..) == it.theirs);

        bed.set_strict(None);
        it.a.success(2);
        assert!(it.remote.to_vec(..) == it.ours);
    });
}

#[test]
fn another_threads_polling_releases_nothing() {
    let bed = boot(0);
    let it = Scene::new(&bed, 64);
    it.near.post(it.write(1)).unwrap();
    std::thread::scope(|scope| _ = scope.spawn(|| [&it.a, &it.b].map(Node::assert_quiet)));
    assert!(it.remote.to_vec(..) == it.theirs);
    it.a.success(1);
}

#[test]
fn a_program_that_never_polls_is_served_by_the_timer() {
    let bed = Bed::boot();
    bed.set_strict(Some(Strict { seed: 0, hold: Duration::from_millis(1) }));
    let it = Scene::new(&bed, 64);
    let (other, _far) = connect(&it.a, &it.b);
    it.near.post(it.write(1)).unwrap();
    other.post(Work::write(2, &[], it.remote.remote(0))).unwrap();
    eventually("both have completed", || it.a.cq.peek().unwrap() == 2);
    assert!(it.remote.to_vec(..) == it.ours);
}

#[test]
fn receives_that_overlap_are_reported_once() {
    for is_shared in [false, true] {
        let bed = boot(0);
        let mut it = Scene::new(&bed, 64);
        let srq = it.b.pd.create_srq(8, 1).unwrap();
        if is_shared {
            (it.near, it.far) = (
                it.a.qp(QpType::ReliableConnected),
                it.b.pd.qp(QpType::ReliableConnected, &it.b.cq).srq(&srq).create().unwrap(),
            );
            connect_with((&it.a, &it.near), (&it.b, &it.far), |connection| connection);
        }
        for (wr_id, range) in (1..).zip([0..8, 8..16, 16..24, 15..17, 16..24]) {
            let segment = it.remote.segment(range);
            if is_shared {
                srq.post_recv(wr_id, segment)
            } else {
                it.far.post_recv(wr_id, segment)
            }
            .unwrap();
        }
        for _ in 0..4 {
            it.near.post(Work::send(9, &[])).unwrap();
            it.a.success(9);
        }
        it.assert_reported(
            &bed,
            &it.far,
            "receive 2",
            "its memory overlaps that of receive 4, which is posted too",
        );
    }
}

#[test]
fn one_address_in_two_regions_is_no_overlap() {
    let bed = boot(0);
    let it = Scene::new(&bed, 64);
    let (one, other) = (it.remote.segment(..8), it.b.memory.segment(..8));
    it.far.post_recv(1, one).unwrap();
    it.far.post_recv(2, ibal::Segment { address: one.address, ..other }).unwrap();
    it.near.post(Work::send(9, &[])).unwrap();
    it.a.success(9);
    assert_eq!(it.a.adapter.strict_reports().unwrap(), 0);
}

/// Whether four small reads fail against a peer that allows one.
fn too_many_reads_fail(bed: &Bed) -> bool {
    let (a, b) = bed.nodes();
    let (near, far) = (a.qp(QpType::ReliableConnected), b.qp(QpType::ReliableConnected));
    let ends = (near.endpoint(&a.port), far.endpoint(&b.port));
    near.connect(&Connection::new(ends.0, ends.1)).unwrap();
    far.connect(&Connection { reads: 1, ..Connection::new(ends.1, ends.0) }).unwrap();
    near.post_all(&[Work::read(1, a.memory.segment(..8), b.memory.remote(0)); 4]).unwrap();
    (0..4).any(|_| a.completion().status == RemInvalidReqErr)
}

#[test]
fn the_seed_decides_whether_reads_are_outstanding_together() {
    let outcomes = || Vec::from_iter((0..12).map(|seed| too_many_reads_fail(&boot(seed))));
    let first = outcomes();
    assert!(first.contains(&true) && first.contains(&false), "{first:?}");
    assert_eq!(outcomes(), first);
}

#[test]
fn an_administrators_choice_holds_across_sleep_on_the_switch_and_the_roce_port() {
    let chosen = Strict { seed: 7, hold: Duration::from_secs(3) };
    for (at_load, choice) in [(0, Some(chosen)), (1, None)] {
        let bed = Bed::on_network(&Network::new(), 1, |config| config.dword("SoftStrict", at_load));
        let instance = bed.instance();
        let adapters = || {
            let guids = instance.adapters().unwrap();
            Vec::from_iter(guids.into_iter().map(|guid| instance.open_adapter(guid).unwrap()))
        };
        adapters().iter().for_each(|adapter| adapter.set_strict(choice).unwrap());
        assert!(bed.pnp(Pnp::Sleep).is_success() && bed.pnp(Pnp::Resume).is_success());
        assert_eq!(Vec::from_iter(adapters().iter().map(|it| it.strict().unwrap())), [choice; 2]);
    }
}
