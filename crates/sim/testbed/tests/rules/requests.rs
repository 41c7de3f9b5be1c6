//! Files, requests and WDF handles.

use std::sync::mpsc;
use std::thread;

use testbed::{Account, Completion, Mode, Pnp, Rule, Status, UNINITIALIZED};

use crate::planted::*;

#[test]
fn input_and_output_share_a_buffer_whose_rest_is_marked() {
    let machine = boot(server(|io| io.cpu.write(io.buffer()?, b"X").and_then(|()| io.complete(4))));
    let (process, file) = connect(&machine);
    let mut output = [0; 6];
    assert_eq!(process.ioctl(file, 0, b"ab", &mut output).returned, 4);
    assert_eq!(output, [b'X', b'b', UNINITIALIZED, UNINITIALIZED, 0, 0]);
    assert_clean(machine.shutdown());
}

#[test]
fn opening_follows_the_names_and_the_security_descriptor() {
    let machine = boot(server(|io| io.complete(0)));
    let open = |account, name| machine.spawn(account).open(name, Mode::Overlapped).map(drop);
    assert_eq!(open(Account::Administrator, r"\\?\PLANTED"), Ok(()));
    assert_eq!(open(Account::Administrator, r"\\.\other"), Err(Status::OBJECT_NAME_NOT_FOUND));
    assert_eq!(open(Account::User, DEVICE), Err(Status::ACCESS_DENIED));
    assert_eq!(open(Account::User, r"\\.\planted\more"), Err(Status::ACCESS_DENIED));
    assert_clean(machine.shutdown());
}

#[test]
fn the_sddl_of_a_control_device_cannot_spell_out_a_sid() {
    let create = |sddl: &'static str| {
        let config = driver(move |cpu, driver, _| {
            let init = cpu.call("WdfControlDeviceInitAllocate", &[driver, unicode(sddl)])?;
            cpu.call("WdfDeviceInitAssignName", &[init, unicode(r"\Device\planted")])?;
            let status = cpu.call("WdfDeviceCreate", &[memory(&[init]), 0, zeroed(1)])?;
            cpu.call("WdfDeviceInitFree", &[init]).map(|_| status)
        });
        boot(config.without_device()).pnp(Pnp::Add)
    };
    assert_eq!(create("D:P(A;;GA;;;S-1-5-32-545)"), Status::INVALID_PARAMETER);
}

/// Sets this descriptor on the control device, and gives the status and whether a user can then open it.
fn set_descriptor(words: [u32; 12]) -> (u64, bool, testbed::Report) {
    let (sender, statuses) = mpsc::channel();
    let machine = boot(server(move |io| {
        let device = io.cpu.call("WdfDeviceWdmGetDeviceObject", &[io.device])?;
        let handle = create(io.cpu, "ObOpenObjectByPointer", &[device, 0x200, 0, 0x4_0000, 0, 0])?;
        let descriptor = zeroed(6);
        io.cpu.write(descriptor, &words)?;
        sender.send(io.cpu.call("ZwSetSecurityObject", &[handle, 4, descriptor])?).unwrap();
        io.cpu.call("ZwClose", &[handle]).and_then(|_| io.complete(0))
    }));
    let (process, file) = connect(&machine);
    process.start_ioctl(file, 0, &[], 0).is_done();
    let opens = machine.spawn(Account::User).open(DEVICE, Mode::Overlapped).is_ok();
    (statuses.try_recv().unwrap_or_default(), opens, machine.shutdown())
}

#[test]
fn a_descriptor_is_checked_and_then_decides_each_open() {
    // One entry, which lets Everyone read and write.
    let good = [0x8004_0001, 0, 0, 0, 20, 28 << 16 | 2, 1, 20 << 16, 0x12_019F, 0x101, 1 << 24, 0];
    let with = |index: usize, word| {
        let mut words = good;
        words[index] = word;
        set_descriptor(words)
    };
    for (index, word, status, opens) in [
        (1, 0, Status::SUCCESS, true),
        (8, 0x12_0089, Status::SUCCESS, false),
        (11, 1, Status::SUCCESS, false),
        (0, 0x8004_0002, Status::UNKNOWN_REVISION, false),
        (5, 24 << 16 | 2, Status::INVALID_ACL, false),
        (6, 2, Status::INVALID_ACL, false),
        (9, 0x201, Status::INVALID_SID, false),
    ] {
        let (returned, opened, report) = with(index, word);
        assert_eq!((returned, opened), (code(status), opens), "word {index}");
        assert_clean(report);
    }
    assert_broke(with(4, 0).2, Rule::Parameter, "without a DACL");
}

#[test]
fn a_deleted_control_device_serves_its_open_files_until_they_close() {
    let machine = boot(server(|io| io.complete(0)));
    let (process, file) = connect(&machine);
    assert_eq!(machine.pnp(Pnp::Remove), Status::SUCCESS);
    assert_eq!(process.open(DEVICE, Mode::Overlapped), Err(Status::OBJECT_NAME_NOT_FOUND));
    assert_eq!(machine.pnp(Pnp::Add), Status::SUCCESS);
    assert_eq!(process.ioctl(file, 0, &[], &mut []).status, Status::SUCCESS);
    assert_eq!(
        [process.close(file), process.close(file)],
        [Status::SUCCESS, Status::INVALID_HANDLE]
    );
    assert_eq!(machine.debugger_output(), "cleanup close destroy ");
    assert_clean(machine.shutdown());
}

#[test]
fn an_open_under_way_needs_another_file_to_keep_a_deleted_control_device() {
    let race = |has_other_file: bool| {
        let machine = boot(server(|io| io.complete(0)));
        has_other_file.then(|| connect(&machine));
        let remove = || assert_eq!(machine.pnp(Pnp::Remove), Status::SUCCESS);
        _ = machine.spawn(Account::Administrator).open_slowly(DEVICE, Mode::Overlapped, remove);
        machine.shutdown()
    };
    assert_clean(race(true));
    assert_broke(race(false), Rule::Exception, "has destroyed");
}

#[test]
fn queued_requests_are_cancelled_by_cancel_close_and_exit() {
    let machine = boot(server(|io| io.enqueue()));
    for how in 0..4 {
        let (process, file) = connect(&machine);
        let pending = process.start_ioctl(file, 0, &[], 0);
        assert!(!pending.is_done());
        match how {
            0 => pending.cancel(),
            1 => assert_eq!(
                [process.cancel_io(file), process.cancel_io(file)],
                [Status::SUCCESS, Status::NOT_FOUND]
            ),
            2 => _ = process.close(file),
            _ => process.exit(),
        }
        assert_eq!(pending.wait().status, Status::CANCELLED);
    }
    assert_clean(machine.shutdown());
}

#[test]
fn a_request_that_the_driver_holds_delays_the_close_but_not_the_cleanup() {
    let (held, requests) = mpsc::channel();
    let machine = boot(server(move |io| {
        held.send(io.request).unwrap();
        Ok(())
    }));
    let (process, file) = connect(&machine);
    let pending = process.start_ioctl(file, 0, b"ok", 2);
    process.close(file);
    assert_eq!((machine.debugger_output().as_str(), pending.is_done()), ("cleanup ", false));
    machine
        .system()
        .run(|cpu| Io { cpu, device: 0, request: requests.recv().unwrap() }.complete(2));
    assert_eq!(pending.wait(), Completion { status: Status::SUCCESS, output: b"ok".into() });
    assert_clean(machine.shutdown());
    assert_eq!(machine.debugger_output(), "cleanup close destroy ");
}

#[test]
fn a_referenced_request_is_retrieved_or_found_cancelled() {
    for cancel in [false, true] {
        let (held, requests) = mpsc::channel();
        let machine = boot(server(move |io| {
            io.cpu.call("WdfObjectReferenceActual", &[io.request])?;
            held.send((io.cpu.call("WdfDeviceGetDefaultQueue", &[io.device])?, io.request))
                .unwrap();
            io.enqueue()
        }));
        let (process, file) = connect(&machine);
        let (pending, (queue, request)) =
            (process.start_ioctl(file, 0, &[], 0), requests.recv().unwrap());
        if cancel {
            pending.cancel();
        }
        machine.system().run(|cpu| {
            let status =
                cpu.call("WdfIoQueueRetrieveFoundRequest", &[queue, request, zeroed(1)])?;
            assert_eq!(status, if cancel { code(Status::NOT_FOUND) } else { 0 });
            if !cancel {
                cpu.call("WdfRequestComplete", &[request, 0])?;
            }
            cpu.call("WdfObjectDereferenceActual", &[request])
        });
        assert_eq!(pending.wait().status, if cancel { Status::CANCELLED } else { Status::SUCCESS });
        assert_clean(machine.shutdown());
    }
}

#[test]
fn a_referenced_request_needs_a_reference_to_its_device() {
    let outlive_the_file = |keep_device: bool| {
        let (held, references) = mpsc::channel();
        let machine = boot(server(move |io| {
            for object in [io.request].into_iter().chain(keep_device.then_some(io.device)) {
                io.cpu.call("WdfObjectReferenceActual", &[object])?;
                held.send(object).unwrap();
            }
            io.complete(0)
        }));
        let (process, file) = connect(&machine);
        process.ioctl(file, 0, &[], &mut []);
        process.close(file);
        machine.pnp(Pnp::Remove);
        for object in references.try_iter() {
            machine.system().run(|cpu| cpu.call("WdfObjectDereferenceActual", &[object]));
        }
        machine.shutdown()
    };
    assert_clean(outlive_the_file(true));
    assert_broke(outlive_the_file(false), Rule::WdfHandle, "outlived its device");
}

#[test]
fn a_pended_request_blocks_a_synchronous_file_until_the_shutdown() {
    let (arrived, arrivals) = mpsc::channel();
    let machine = boot(server(move |io| io.enqueue().map(|()| arrived.send(()).unwrap())));
    let process = machine.spawn(Account::Administrator);
    let file = process.open(DEVICE, Mode::Synchronous).unwrap();
    thread::scope(|scope| {
        let callers = [(); 2].map(|()| scope.spawn(|| process.ioctl(file, 0, &[], &mut []).status));
        arrivals.recv().unwrap();
        assert!(arrivals.recv_timeout(SHORT).is_err());
        assert_clean(machine.shutdown());
        assert!(callers.into_iter().all(|caller| caller.join().unwrap().is_error()));
    });
}

#[test]
fn a_request_must_be_completed_exactly_once() {
    assert_broke(
        serve(|io| io.complete(0).and_then(|()| io.complete(0))),
        Rule::RequestCompletedTwice,
        "WdfRequestComplete",
    );
    let machine = boot(server(|_| Ok(())).hang_limit(SHORT));
    let (process, file) = connect(&machine);
    let pending = process.start_ioctl(file, 0x44, &[], 0);
    assert_broke(machine.shutdown(), Rule::RequestNeverCompleted, "0x44");
    assert_eq!(pending.wait().status, Status::SYSTEM_SHUTDOWN);
}

#[test]
fn misuse_of_a_request_is_named() {
    assert_broke(serve(|io| io.complete(9)), Rule::Request, "9 bytes returned");
    assert_broke(
        serve(|io| io.enqueue().and_then(|()| io.complete(0))),
        Rule::Request,
        "belongs to a queue",
    );
    assert_broke(
        serve(|io| io.enqueue().and_then(|()| io.enqueue())),
        Rule::Request,
        "EvtIoInCallerContext",
    );
    assert_broke(
        serve(|io| io.enqueue().and_then(|()| io.buffer()).map(drop)),
        Rule::Request,
        "not the driver's",
    );
    assert_broke(
        serve(|io| io.cpu.write(io.buffer()? + 8, &0u8).and_then(|()| io.complete(0))),
        Rule::Request,
        "overrun",
    );
    let late_write = |io: Io<'_>| {
        let buffer = io.buffer()?;
        io.complete(0)?;
        io.cpu.write(buffer, &0u8)
    };
    assert_broke(serve(late_write), Rule::Request, "after its completion");
}

#[test]
fn misuse_of_a_wdf_handle_is_named() {
    let call = |name: &'static str, pick: fn(Io<'_>) -> u64| {
        serve(move |io| io.cpu.call(name, &[pick(io)]).and_then(|_| io.complete(0)))
    };
    assert_broke(
        call("WdfRequestGetFileObject", |io| io.device),
        Rule::WdfHandle,
        "is a WDFDEVICE, not a WDFREQUEST",
    );
    assert_broke(call("WdfRequestGetFileObject", |_| 0), Rule::WdfHandle, "not a handle");
    assert_broke(call("WdfObjectDelete", |io| io.request), Rule::WdfHandle, "may not delete");
    assert_broke(
        call("WdfObjectDereferenceActual", |io| io.device),
        Rule::WdfHandle,
        "holds no reference",
    );
    assert_broke(call("WdfObjectReferenceActual", |io| io.request), Rule::Leak, "WDFREQUEST");
    assert_broke(
        serve(|io| io.complete(0).and_then(|()| io.buffer()).map(drop)),
        Rule::WdfHandle,
        "destroyed",
    );
}
