//! Each allocation of each step fails in turn.

use access_layer::{AccessLayer, Config};
use complib_kmode::host::{Ledger, fail_allocation, passive};
use host_rig::{Process, eventually};
use ibal_abi::request::*;

use crate::client::*;

/// Runs `step` until it gets by with no failed allocation, and checks that it failed each time before.
#[track_caller]
fn until_it_succeeds<T, E: std::fmt::Debug>(mut step: impl FnMut() -> Result<T, E>) -> T {
    let mut results = (0..).map(|nth| {
        let failure = fail_allocation(nth);
        let result = step();
        assert_eq!(
            result.is_err(),
            failure.happened(),
            "allocation {nth}: {:?}",
            result.as_ref().err()
        );
        assert!(nth > 0 || result.is_err(), "the step allocates nothing");
        result
    });
    results.find_map(Result::ok).unwrap()
}

#[test]
fn a_start_that_fails_leaves_nothing() {
    let ledger = Ledger::open();
    until_it_succeeds(|| AccessLayer::start(passive(), Config::default())).stop(passive());
    eventually("every block is freed", || ledger.live_blocks() == 0);
}

#[test]
fn a_creation_that_fails_leaves_nothing_and_a_teardown_needs_no_memory() {
    let (mut rig, logger) = rig();
    rig.remove();
    let adapter = logger.adapter();
    until_it_succeeds(|| rig.add(adapter.clone()));
    let process = Process::new(&rig.server, true);
    let file = until_it_succeeds(|| process.open());
    until_it_succeeds(|| process.send::<Bind>(file, &BindIn { version: ibal_abi::VERSION }).wait());
    let ca = until_it_succeeds(|| open_ca(&process));
    let pd = until_it_succeeds(|| alloc_pd(&process, ca));
    let cq = until_it_succeeds(|| create_cq(&process, ca, 0));
    until_it_succeeds(|| create_qp(&process, pd, cq, cq));
    until_it_succeeds(|| create_av(&process, pd));

    let failure = fail_allocation(0);
    dealloc_pd(&process, pd).unwrap();
    rig.remove();
    drop((process, adapter));
    rig.finish();
    assert!(!failure.happened());
}
