//! A RoCE adapter that cannot start for lack of memory.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use ibal::roce::{Condition, Settings};
use system_tests::address;
use testbed::Pnp;

use crate::*;

#[test]
fn the_bus_runs_without_it_until_it_is_asked_for_again() {
    let is_short = Arc::new(AtomicBool::new(false));
    let fails = Arc::clone(&is_short);
    let bed = Bed::on_network(&Network::new(), 1, |config| {
        config.fail_when(move |call| call.routine == "IoAllocateIrp" && fails.load(SeqCst))
    });
    let instance = bed.instance();
    let state = || (report(&instance).condition, instance.adapters().unwrap().len());
    is_short.store(true, SeqCst);
    assert!(bed.pnp(Pnp::Rebalance).is_success());
    assert_eq!(state(), (Condition::NoMemory, 1));
    bed.await_line("the RoCE port cannot start: IB_INSUFFICIENT_MEMORY");

    is_short.store(false, SeqCst);
    instance.set_roce(Some(&Settings::new(address(1)).unwrap())).unwrap();
    eventually("it is up", || state() == (Condition::Up, 2));
}
