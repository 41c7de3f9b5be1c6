//! The workloads are correct programs, so strict mode must let them pass.

use std::time::Instant;

use system_tests::{Bed, PATIENCE};

use crate::kernel_client::{self, Driver};
use crate::workloads::{ON_ANY_ADAPTER, Stage};

#[test]
fn no_workload_fails_or_is_reported_in_strict_mode() {
    let bed = Bed::with(|config| config.dword("SoftStrict", 1));
    let (adapter, driver) = (bed.instance().first_adapter().unwrap(), Driver::attach(&bed));
    let deadline = || {
        let start = Instant::now();
        move || start.elapsed() > PATIENCE
    };
    for &(name, workload) in ON_ANY_ADAPTER {
        let is_hopeless = deadline();
        let stage = Stage::open(&bed.process(), adapter.guid(), 0, &is_hopeless).unwrap();
        workload(&stage).unwrap_or_else(|error| panic!("{name} fails: {error}"));
    }
    for &(name, workload) in kernel_client::WORKLOADS {
        assert_eq!(driver.run(workload, &deadline()), Ok(()), "{name} fails");
    }
    assert_eq!(adapter.strict_reports().unwrap(), 0, "{}", bed.debugger_output());
}
