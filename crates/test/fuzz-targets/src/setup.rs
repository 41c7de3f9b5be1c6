//! What precedes each input of a target that keeps state.

use std::hint::black_box;
use std::sync::Once;

use complib_kmode::host::attach_debugger;
use host_rig::direct::start_complib;

/// Call it before a ledger is opened. It also turns off any tracing that the input before has turned on.
pub fn prepare() {
    static FIRST: Once = Once::new();
    FIRST.call_once(|| {
        attach_debugger(|_| ());
        // Once it has freed a block this large, glibc keeps its heap, and no input has to fault that in again.
        drop(black_box(Vec::<u8>::with_capacity(30 << 20)));
    });
    start_complib();
}
