//! A start that fails says why in the System event log.

use std::process::Command;

use lower_hca::{LowerHca, Misbehaviour};
use system_tests::{Bed, driver_path};
use testbed::{BootError, Config, LogEntry, Machine, Pnp, Status};

fn reasons(log: &[LogEntry]) -> Vec<String> {
    log.iter().map(|entry| entry.strings.concat()).collect()
}

/// The log of a boot in which every call of `routine` fails.
fn log_without(routine: &'static str) -> Vec<LogEntry> {
    match Machine::boot(&Config::new(driver_path()).fail_when(move |call| call.routine == routine))
    {
        Err(BootError::Start { status, event_log, report, .. }) => {
            assert!(report.is_clean(), "{report}");
            assert_eq!(event_log.last().map(|entry| entry.status), Some(status));
            event_log
        }
        other => panic!("{other:?}"),
    }
}

#[test]
fn each_step_of_a_start_is_named_when_it_fails() {
    let cases = [
        ("PsCreateSystemThread", "start its threads and timers"),
        ("WdfDriverCreate", "load"),
        ("WdfDeviceCreate", "add a device"),
        ("WdfChildListAddOrUpdateChildDescriptionAsPresent", "start a bus"),
        ("IoCreateSymbolicLink", r"create \\.\ibal"),
    ];
    for (routine, step) in cases {
        let reason = format!("it could not {step}, for lack of resources (status 0xc000009a)");
        assert_eq!(reasons(&log_without(routine)), [reason]);
    }
}

#[test]
fn an_adapter_that_is_refused_is_named_and_a_good_start_logs_nothing() {
    let (bed, hca) = (Bed::boot(), LowerHca::new(1));
    assert_eq!(bed.event_log(), []);
    hca.misbehave(&[Misbehaviour::Refuse("open_ca", ibal::Status::InvalidGuid)]);
    assert_ne!(bed.pnp_on(bed.device(hca.clone()), Pnp::Add), Status::SUCCESS);
    let cause = format!("adapter {:016x} is refused: IB_INVALID_GUID", hca.guid().get());
    let step = "it could not start a bus (status 0xc0000182)";
    assert_eq!(reasons(&bed.event_log()), [&cause, step]);
}

#[test]
fn a_wrong_version_of_the_driver_below_is_logged_whole() {
    let (bed, hca) = (Bed::boot(), LowerHca::new(1));
    hca.misbehave(&[Misbehaviour::Version(0x0002_0006)]);
    assert_eq!(bed.pnp_on(bed.device(hca), Pnp::Add), Status::REVISION_MISMATCH);
    let cause = "the driver below has versions 0x0207 and 0x00020006 of the verbs, not 0x0207 and 0x00020007";
    assert_eq!(reasons(&bed.event_log())[0], cause);
}

#[test]
#[ignore = "needs windres"]
fn the_image_has_the_message_that_shows_the_reason() {
    let code = log_without("WdfDriverCreate")[0].code;
    let mut windres = Command::new("x86_64-w64-mingw32-windres");
    let output = windres.args(["-J", "coff", "-O", "rc"]).arg(driver_path()).output().unwrap();
    let script = String::from_utf8_lossy(&output.stdout);
    let (_, message) = script.split_once(&format!("MessageId = {code:#x}")).expect(&script);
    assert!(message.trim_start().starts_with("ibbus cannot start: %2"), "{message}");
}
