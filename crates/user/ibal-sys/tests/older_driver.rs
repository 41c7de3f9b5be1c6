//! A program whose layouts have a field that the `ibbus.sys` in `$IBBUS_SYS` does not know.

#![allow(unsafe_code)]

use std::time::Duration;

use ibal_abi::diagnostics::{ControlTrace, ControlTraceIn, ControlTraceOut};
use ibal_sys::{File, Process, SelfContained};

ibal_abi::layout! {
    pub struct NewerIn[20] { 0 known: ControlTraceIn, 16 added: u32 }
    pub struct NewerOut[48] { 0 known: ControlTraceOut, 40 added: u64 }
}

ibal_abi::requests! {
    Newer = ControlTrace::CODE, "CONTROL_TRACE", NewerIn => NewerOut;
}

// SAFETY: the ioctl takes no address.
unsafe impl SelfContained for Newer {}

#[test]
fn a_new_output_field_reads_as_zero_and_a_new_input_field_is_refused() {
    let file = File::open(&Process::current().unwrap()).unwrap();
    let known = ControlTraceIn { set_level: 1, level: 1, ..Default::default() };
    let input = NewerIn { known, added: 0 };
    let waited = file.start::<Newer>(&input).unwrap().wait(Duration::MAX).unwrap().unwrap();
    for output in [file.request::<Newer>(&input).unwrap(), waited] {
        assert_eq!((output.known.level, output.added), (1, 0));
    }
    assert_eq!(
        file.request::<Newer>(&NewerIn { added: 1, ..input }).unwrap_err().to_string(),
        "CONTROL_TRACE failed with STATUS_NOT_SUPPORTED (the driver may be older than this program)"
    );
}
