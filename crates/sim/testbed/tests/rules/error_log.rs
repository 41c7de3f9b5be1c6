//! The System event log.

use testbed::native::Cpu;
use testbed::{LogEntry, Report, Rule, Status};

use crate::planted::*;

/// Gives `body` an entry of `size` bytes.
fn log(size: u64, body: fn(Cpu<'_>, u64) -> Step) -> (Vec<LogEntry>, Report) {
    let machine = boot(
        driver(move |cpu, _, init| {
            let device = create(cpu, "WdfDeviceCreate", &[memory(&[init]), 0])?;
            let object = cpu.call("WdfDeviceWdmGetDeviceObject", &[device])?;
            body(cpu, cpu.call("IoAllocateErrorLogEntry", &[object, size])?).map(|()| 0)
        })
        .without_device(),
    );
    machine.pnp(testbed::Pnp::Add);
    (machine.event_log(), machine.shutdown())
}

/// An entry of 52 bytes, whose one string is `units`.
fn write(cpu: Cpu<'_>, entry: u64, units: [u16; 2]) -> Step {
    cpu.write(entry, &[0, 1 | 48 << 16, 0, 0xE000_0007, 0, 0xC000_000D_u32])?;
    cpu.write(entry + 48, &units)?;
    cpu.call("IoWriteErrorLogEntry", &[entry]).map(drop)
}

#[test]
fn an_entry_has_its_code_status_and_strings() {
    let (entries, report) = log(52, |cpu, entry| write(cpu, entry, [65, 0]));
    let (code, status) = (0xE000_0007, Status::INVALID_PARAMETER);
    assert_eq!(entries, [LogEntry { code, status, strings: vec!["A".into()] }]);
    assert_clean(report);
}

#[test]
fn misuse_of_an_entry_is_named() {
    assert_broke(log(241, |_, _| Ok(())).1, Rule::Parameter, "241 bytes");
    assert_broke(log(52, |_, _| Ok(())).1, Rule::Leak, "not written");
    assert_broke(log(52, |cpu, entry| write(cpu, entry, [65, 66])).1, Rule::Parameter, "no end");
    let unfilled = log(52, |cpu, entry| cpu.call("IoWriteErrorLogEntry", &[entry]).map(drop));
    assert_broke(unfilled.1, Rule::Parameter, "outside");
    let twice = log(52, |cpu, entry| {
        write(cpu, entry, [0; 2])?;
        cpu.call("IoWriteErrorLogEntry", &[entry]).map(drop)
    });
    assert_broke(twice.1, Rule::Pool, "has been written");
}
