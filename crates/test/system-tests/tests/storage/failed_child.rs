//! The device of a unit's child cannot be created.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use system_tests::kernel_client::Client;
use system_tests::storage::offer;

use crate::{DISK, Stage};

#[test]
fn the_next_sweep_adds_it_again() {
    let is_armed = Arc::new(AtomicBool::new(false));
    let armed = is_armed.clone();
    let stage = Stage::with(false, |config| {
        config.fail_when(move |call| {
            call.routine == "WdfPdoInitAssignDeviceID" && armed.swap(false, SeqCst)
        })
    });
    let k = Client::of(&stage.bed, 0);
    is_armed.store(true, SeqCst);
    offer(&k, k.h_ca, DISK, 1).unwrap();
    stage.unit();
    assert!(!is_armed.load(SeqCst));
}
