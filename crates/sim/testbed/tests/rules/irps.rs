//! IRPs before the framework has them, and what a sender learns at once.

use testbed::native::{Cpu, InterfaceQuery};
use testbed::{Completion, Config, DeviceId, Mode, Report, Rule, Status};

use crate::planted::*;

const REFUSED: Status = Status::INVALID_PARAMETER;

/// A preprocess callback, which gets its device and IRP.
type Callback = fn(Cpu<'_>, u64, u64) -> Step<u64>;

fn assign(cpu: Cpu<'_>, init: u64, callback: Callback, major: u64, minors: &[u64]) -> Step {
    let routine =
        cpu.routine(move |cpu, arguments| callback(cpu, arguments.get(0), arguments.get(1)));
    let arguments = [init, routine, major, memory(minors), minors.len() as u64];
    cpu.call("WdfDeviceInitAssignWdmIrpPreprocessCallback", &arguments).map(drop)
}

fn to_framework(cpu: Cpu<'_>, device: u64, irp: u64) -> Step<u64> {
    skip(cpu, irp)?;
    cpu.call("WdfDeviceWdmDispatchPreprocessedIrp", &[device, irp])
}

fn any_query() -> InterfaceQuery {
    InterfaceQuery { guid: [1; 16], interface: zeroed(4), size: 32, version: 7, specific_data: 0 }
}

fn refuse_request(io: Io<'_>) -> Step {
    io.cpu.call("WdfRequestComplete", &[io.request, code(REFUSED)]).map(drop)
}

/// Sends one ioctl. Gives what the call returned, the completion, and the report.
fn send(config: Config, mode: Mode) -> (Status, Completion, Report) {
    let machine = boot(config);
    let process = machine.spawn(testbed::Account::Administrator);
    let sent = process.start_ioctl(process.open(DEVICE, mode).unwrap(), 0x44, b"input", 8);
    (sent.start_status(), sent.wait(), machine.shutdown())
}

fn preprocessed(callback: Callback) -> (Status, Completion, Report) {
    let configure = move |cpu: Cpu<'_>, init| assign(cpu, init, callback, 0x0E, &[]);
    send(server_with(configure, refuse_request), Mode::Overlapped)
}

#[test]
fn the_framework_returns_pending_for_a_request_that_is_refused_at_once() {
    let direct = send(server(refuse_request), Mode::Overlapped);
    for (start_status, done, report) in [direct, preprocessed(to_framework)] {
        assert_eq!((start_status, done.status), (Status::PENDING, REFUSED));
        assert_clean(report);
    }
    assert_eq!(send(server(refuse_request), Mode::Synchronous).0, REFUSED);
}

#[test]
fn an_irp_that_the_driver_completes_is_not_pending() {
    let (start_status, done, report) = preprocessed(|cpu, _, irp| {
        let location: u64 = cpu.read(irp + 0xB8)?;
        let parameters = [8, 0x10, 0x18].map(|offset| cpu.read::<u32>(location + offset).unwrap());
        assert_eq!((cpu.read::<u8>(location)?, parameters), (0x0E, [8, 5, 0x44]));
        assert_eq!((cpu.read::<u8>(irp + 0x40)?, cpu.call("IoIs32bitProcess", &[irp])?), (1, 0));
        cpu.write(cpu.read(irp + 0x18)?, b"I")?;
        complete(cpu, irp, Status::SUCCESS, 2)
    });
    assert_eq!((start_status, &done.output[..]), (Status::SUCCESS, &b"In"[..]));
    assert_clean(report);
}

#[test]
fn misuse_of_an_irp_is_named() {
    let cases: [(Callback, Rule, &str); 8] = [
        (|_, _, _| Ok(0), Rule::RequestNeverCompleted, "neither"),
        (
            |cpu, _, irp| {
                cpu.call("KeAcquireSpinLockRaiseToDpc", &[zeroed(1)])?;
                complete(cpu, irp, REFUSED, 0)
            },
            Rule::Lock,
            "under a spin lock",
        ),
        (|cpu, _, irp| complete(cpu, irp, REFUSED, 0).map(|_| 0), Rule::Request, "returns"),
        (|cpu, device, irp| to_framework(cpu, device, irp).map(|_| 0), Rule::Request, "returns"),
        (|cpu, _, irp| complete(cpu, irp, Status::SUCCESS, 9), Rule::Request, "9 bytes"),
        (
            |cpu, _, irp| {
                complete(cpu, irp, REFUSED, 0).and_then(|_| complete(cpu, irp, REFUSED, 0))
            },
            Rule::RequestCompletedTwice,
            "IRP",
        ),
        (
            |cpu, _, irp| {
                let status = complete(cpu, irp, REFUSED, 0)?;
                cpu.write(irp + 0x38, &0_u64).map(|()| status)
            },
            Rule::Request,
            "written after",
        ),
        (
            |cpu, device, irp| cpu.call("WdfDeviceWdmDispatchPreprocessedIrp", &[device, irp]),
            Rule::Request,
            "not been set up",
        ),
    ];
    for (callback, rule, words) in cases {
        assert_broke(preprocessed(callback).2, rule, words);
    }
}

#[test]
fn a_driver_above_the_bottom_may_end_a_query_only_by_failing_it() {
    let ask = |callback: Callback| {
        let machine = boot(driver(move |cpu, _, init| {
            assign(cpu, init, callback, 0x1B, &[8])?;
            create(cpu, "WdfDeviceCreate", &[memory(&[init]), 0]).map(|_| 0)
        }));
        let answer = machine.system().run(|cpu| cpu.query_device(DeviceId::ROOT, &any_query()));
        (answer, machine.shutdown())
    };
    let pass_down: Callback = |cpu, device, irp| {
        assert_eq!(cpu.read::<[u16; 2]>(cpu.read::<u64>(irp + 0xB8)? + 0x10)?, [32, 7]);
        skip(cpu, irp)?;
        cpu.call("IofCallDriver", &[cpu.call("WdfDeviceWdmGetAttachedDevice", &[device])?, irp])
    };
    let refuse: Callback = |cpu, _, irp| complete(cpu, irp, REFUSED, 0);
    let unknown = Status::NOT_SUPPORTED;
    for (callback, status) in [(pass_down, unknown), (to_framework, unknown), (refuse, REFUSED)] {
        let (answer, report) = ask(callback);
        assert_eq!(answer, Some(status));
        assert_clean(report);
    }
    let (_, report) = ask(|cpu, _, irp| complete(cpu, irp, Status::NOT_SUPPORTED, 0));
    assert_broke(report, Rule::Request, "not passed down");
    let (_, report) =
        ask(|cpu, _, irp| skip(cpu, irp).and_then(|()| cpu.call("IofCallDriver", &[8, irp])));
    assert_broke(report, Rule::Request, "not the device below");
    let (_, report) = ask(|cpu, device, irp| {
        copy(cpu, irp)?;
        cpu.call("IofCallDriver", &[cpu.call("WdfDeviceWdmGetAttachedDevice", &[device])?, irp])
    });
    assert_broke(report, Rule::Request, "no completion routine");
}

#[test]
fn a_childs_query_may_be_skipped_but_not_copied() {
    let ask = |callback: Callback| {
        let machine = boot(driver(move |cpu, _, init| {
            let create_child = cpu.routine(move |cpu, arguments| {
                let init = arguments.get(2);
                for call in ["AssignDeviceID", "AddHardwareID", "AssignInstanceID"] {
                    let id = if call == "AssignInstanceID" { "1" } else { r"BUS\Child" };
                    cpu.call(&format!("WdfPdoInit{call}"), &[init, unicode(id)])?;
                }
                assign(cpu, init, callback, 0x1B, &[8])?;
                create(cpu, "WdfDeviceCreate", &[memory(&[init]), 0]).map(|_| 0)
            });
            let config = memory(&[96 | 8 << 32, 0, create_child, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
            cpu.call("WdfFdoInitSetDefaultChildListConfig", &[init, config, 0])?;
            let bus = create(cpu, "WdfDeviceCreate", &[memory(&[init]), 0])?;
            let list = cpu.call("WdfFdoGetDefaultChildList", &[bus])?;
            cpu.call("WdfChildListAddOrUpdateChildDescriptionAsPresent", &[list, memory(&[8]), 0])
        }));
        let child = machine.children()[0].serial;
        machine.system().run(|cpu| cpu.query_child(child, &any_query()));
        machine.shutdown()
    };
    assert_clean(ask(to_framework));
    let report = ask(|cpu, device, irp| {
        copy(cpu, irp)?;
        cpu.call("WdfDeviceWdmDispatchPreprocessedIrp", &[device, irp])
    });
    assert_broke(report, Rule::Request, "is copied");
}
