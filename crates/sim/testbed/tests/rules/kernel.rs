//! IRQL, locks, events, threads, objects and prints.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;

use testbed::native::Cpu;
use testbed::{Rule, Status};

use crate::planted::*;

fn at_dispatch(cpu: Cpu<'_>, name: &str, arguments: &[u64]) -> Step {
    cpu.call("KfRaiseIrql", &[2])?;
    cpu.call(name, arguments)?;
    cpu.call("KeLowerIrql", &[0]).map(drop)
}

fn event(cpu: Cpu<'_>, flavour: u64) -> Step<u64> {
    let event = zeroed(3);
    cpu.call("KeInitializeEvent", &[event, flavour, 0]).map(|_| event)
}

pub fn start_thread(cpu: Cpu<'_>, start: u64) -> Step<u64> {
    let handle = zeroed(1);
    cpu.call("PsCreateSystemThread", &[handle, 0, 0, 0, 0, start, 0])?;
    cpu.read(handle)
}

#[test]
fn a_correct_driver_loads_and_unloads_cleanly() {
    assert_clean(run(|_| Ok(())));
}

#[test]
fn a_call_above_its_irql_is_named() {
    let report = run(|cpu| at_dispatch(cpu, "IoDeleteSymbolicLink", &[unicode("x")]));
    assert_broke(report, Rule::Irql, "IoDeleteSymbolicLink");
}

#[test]
fn a_callback_must_return_at_its_irql() {
    let report =
        run(|cpu| cpu.callback(cpu.routine(|cpu, _| cpu.call("KfRaiseIrql", &[2])), &[]).map(drop));
    assert_broke(report, Rule::Irql, "returned at 2");
}

#[test]
fn only_a_poll_is_allowed_at_dispatch_level() {
    let wait = |timeout| {
        run(|cpu| at_dispatch(cpu, "KeWaitForSingleObject", &[event(cpu, 0)?, 0, 0, 0, timeout]))
    };
    assert_clean(wait(zeroed(1)));
    assert_broke(wait(0), Rule::WaitAtDispatch, "KeWaitForSingleObject");
}

#[test]
fn a_print_at_dispatch_level_is_named() {
    assert_broke(
        run(|cpu| at_dispatch(cpu, "DbgPrint", &[c_string("x")])),
        Rule::PrintAtDispatch,
        "DbgPrint",
    );
}

#[test]
fn prints_are_formatted_and_limited_as_in_the_kernel() {
    let machine = boot(idle());
    let format = c_string("%s|%.*s|%-3d|%04x|%llu|%wZ|%%");
    let arguments =
        [format, c_string("5%d"), 2, c_string("abc"), u64::MAX, 0xAB, 1 << 40, unicode("é")];
    machine.system().run(|cpu| cpu.call("DbgPrint", &arguments));
    assert_eq!(machine.debugger_output(), "5%d|ab|-1 |00ab|1099511627776|é|%");
    machine
        .system()
        .run(|cpu| cpu.call("DbgPrintEx", &[0, 0, c_string("%s"), c_string(&"x".repeat(600))]));
    assert_eq!(machine.debugger_prints()[1].len(), 511);
    assert_broke(machine.shutdown(), Rule::Parameter, "cut off");
}

#[test]
fn misuse_of_a_lock_is_named() {
    let (acquire, release) = ("KeAcquireSpinLockRaiseToDpc", "KeReleaseSpinLock");
    let cases: [(u64, &[&str], &str); 7] = [
        (0, &[acquire, acquire], "already holds"),
        (0, &[release], "does not hold"),
        (0xCDCD, &[acquire], "uninitialised"),
        (0, &[acquire], "unbalanced"),
        (0, &["ExAcquirePushLockExclusiveEx"], "outside a critical region"),
        (
            0,
            &["KeEnterCriticalRegion", "ExAcquirePushLockSharedEx", "ExReleasePushLockExclusiveEx"],
            "does not hold",
        ),
        (0, &["KeLeaveCriticalRegion"], "no critical region"),
    ];
    for (word, calls, words) in cases {
        let (lock, calls) = (memory(&[word]), calls.to_vec());
        let report = run(|cpu| {
            let body = cpu.routine(move |cpu, _| {
                calls.iter().try_fold(0, |_, name| cpu.call(name, &[lock, 0]))
            });
            cpu.callback(body, &[]).map(drop)
        });
        assert_broke(report, Rule::Lock, words);
    }
}

#[test]
fn irql_may_not_drop_under_a_spin_lock() {
    let report = run(|cpu| {
        cpu.call("KeAcquireSpinLockRaiseToDpc", &[zeroed(1)])?;
        cpu.call("KeLowerIrql", &[0]).map(drop)
    });
    assert_broke(report, Rule::Lock, "spin lock is held");
}

#[test]
fn locks_and_processors_exclude() {
    let machine = boot(idle().processors(2));
    let (system, spin, push, counters) = (machine.system(), zeroed(1), zeroed(1), zeroed(4));
    let increment = |cpu: Cpu<'_>, index: u64| {
        let value: u64 = cpu.read(counters + 8 * index)?;
        cpu.call("KeGetCurrentIrql", &[])?;
        cpu.write(counters + 8 * index, &(value + 1))
    };
    let round = |cpu: Cpu<'_>| {
        cpu.call("KeAcquireSpinLockRaiseToDpc", &[spin])?;
        increment(cpu, 0)?;
        cpu.call("KeReleaseSpinLock", &[spin, 2])?;
        increment(cpu, 2 + cpu.call("KeGetCurrentProcessorNumberEx", &[0])?)?;
        cpu.call("KeLowerIrql", &[0])?;
        cpu.call("KeEnterCriticalRegion", &[])?;
        cpu.call("ExAcquirePushLockExclusiveEx", &[push, 0])?;
        increment(cpu, 1)?;
        cpu.call("ExReleasePushLockExclusiveEx", &[push, 0])?;
        cpu.call("ExAcquirePushLockSharedEx", &[push, 0])?;
        let seen: u64 = cpu.read(counters + 8)?;
        assert_eq!((cpu.call("KeGetCurrentIrql", &[])?, cpu.read(counters + 8)?), (0, seen));
        cpu.call("ExReleasePushLockSharedEx", &[push, 0])?;
        cpu.call("KeLeaveCriticalRegion", &[]).map(drop)
    };
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| system.run(|cpu| (0..200).try_for_each(|_| round(cpu))));
        }
    });
    let [spun, pushed, first, second]: [u64; 4] = system.run(|cpu| cpu.read(counters)).unwrap();
    assert_eq!([spun, pushed, first + second], [800; 3]);
    assert_clean(machine.shutdown());
}

#[test]
fn a_synchronisation_event_satisfies_one_wait_and_a_notification_event_all() {
    for (flavour, second_wait) in [(0, Status::SUCCESS), (1, Status::TIMEOUT)] {
        assert_clean(run(|cpu| {
            let event = event(cpu, flavour)?;
            let poll = || cpu.call("KeWaitForSingleObject", &[event, 0, 0, 0, zeroed(1)]);
            cpu.call("KeSetEvent", &[event, 0, 0])?;
            assert_eq!([poll()?, poll()?], [0, code(second_wait)]);
            Ok(())
        }));
    }
}

#[test]
fn an_event_that_has_moved_is_named() {
    let report = run(|cpu| {
        let moved = memory(&cpu.read::<[u64; 3]>(event(cpu, 0)?)?);
        cpu.call("KeSetEvent", &[moved, 0, 0]).map(drop)
    });
    assert_broke(report, Rule::DispatcherObject, "moved");
}

#[test]
fn a_wait_that_never_ends_is_a_hang() {
    let wait =
        |cpu: Cpu<'_>| cpu.call("KeWaitForSingleObject", &[event(cpu, 0)?, 0, 0, 0, 0]).map(drop);
    assert_broke(run_on(idle().hang_limit(SHORT), wait), Rule::Hang, "dispatcher object");
}

#[test]
fn a_thread_must_be_waited_for_and_its_handle_closed() {
    let with = |calls: &[&str]| {
        let steps = Arc::new(AtomicU64::new(0));
        let report = run(|cpu| {
            let steps = Arc::clone(&steps);
            let start = cpu.routine(move |cpu, _| {
                steps.fetch_add(1, SeqCst);
                cpu.call("PsTerminateSystemThread", &[0])?;
                Ok(steps.fetch_add(1, SeqCst))
            });
            let handle = start_thread(cpu, start)?;
            calls.iter().try_for_each(|name| cpu.call(name, &[handle, 0, 0]).map(drop))
        });
        assert!(!report.is_clean() || steps.load(SeqCst) == 1);
        report
    };
    assert_clean(with(&["ZwWaitForSingleObject", "ZwClose"]));
    assert_broke(with(&["ZwClose"]), Rule::Leak, "not waited for");
    assert_broke(with(&["ZwWaitForSingleObject"]), Rule::Leak, "kernel handle");
    assert_broke(with(&["ZwClose", "ZwClose"]), Rule::KernelObject, "not open");
}

#[test]
fn a_bug_check_stops_every_thread() {
    let machine = boot(idle());
    let file = "lib.rs";
    let panic = [u32::from_be_bytes(*b"RPNC").into(), c_string(file), file.len() as u64, 7, 9];
    let waited = machine.system().run(|cpu| {
        start_thread(cpu, cpu.routine(move |cpu, _| cpu.call("KeBugCheckEx", &panic)))?;
        cpu.call("KeWaitForSingleObject", &[event(cpu, 0)?, 0, 0, 0, 0])
    });
    assert_eq!(waited, None);
    assert_broke(machine.shutdown(), Rule::BugCheck, "panic at lib.rs:7:9");
}

#[test]
fn registrations_that_outlive_the_driver_are_leaks() {
    let leak = |name, arguments: &[u64]| run(|cpu| cpu.call(name, arguments).map(drop));
    assert_broke(leak("EtwRegister", &[zeroed(2), 0, 0, zeroed(1)]), Rule::Leak, "ETW");
    assert_broke(leak("PsSetCreateProcessNotifyRoutine", &[1, 0]), Rule::Leak, "notify routine");
    assert_broke(
        leak("IoCreateSymbolicLink", &[unicode(r"\??\a"), unicode(r"\Device\a")]),
        Rule::Leak,
        "name",
    );
    assert_broke(leak("SeCaptureSubjectContext", &[zeroed(4)]), Rule::Leak, "a token");
}

#[test]
fn an_etw_session_enables_the_provider_and_keeps_its_events() {
    let machine = boot(idle().etw_session());
    machine.system().run(|cpu| {
        let on_enable =
            cpu.routine(|cpu, arguments| cpu.call("DbgPrint", &[c_string("%d"), arguments.get(6)]));
        let handle = create(cpu, "EtwRegister", &[zeroed(2), on_enable, 77])?;
        let data = memory(&[c_string("name"), 4 | 1 << 32, c_string("value"), 5]);
        cpu.call("EtwWriteTransfer", &[handle, memory(&[4 << 32, 8]), 0, 0, 2, data])?;
        cpu.call("EtwUnregister", &[handle])
    });
    let [event] = &machine.etw_events()[..] else { panic!("not one event") };
    assert_eq!(
        (event.level, event.keyword, &*event.metadata, &*event.payload),
        (4, 8, &b"name"[..], &b"value"[..])
    );
    assert_eq!(machine.debugger_output(), "77");
    assert_clean(machine.shutdown());
}

#[test]
fn an_unmodelled_kmdf_function_is_named() {
    assert_broke(
        run(|cpu| cpu.call("WdfInterruptCreate", &[]).map(drop)),
        Rule::Unmodelled,
        "WdfInterruptCreate",
    );
}

#[test]
fn exactly_the_chosen_fallible_call_fails() {
    let machine = boot(idle());
    machine.fail_call(2);
    let allocate =
        |cpu: Cpu<'_>| cpu.call("ExAllocatePool2", &[NON_PAGED, 8, TAG]).map(|block| block != 0);
    let succeeded =
        machine.system().run(|cpu| Ok([allocate(cpu)?, allocate(cpu)?, allocate(cpu)?]));
    assert_eq!(
        (succeeded, machine.failed_call()),
        (Some([true, false, true]), Some("ExAllocatePool2"))
    );
}

#[test]
fn attaching_needs_a_reference_and_a_detach() {
    let play = |steps: &'static [&'static str]| {
        serve(move |io| {
            let (process, state) = (io.cpu.call("IoGetCurrentProcess", &[])?, zeroed(6));
            for &step in steps {
                let first = if step == "KeUnstackDetachProcess" { state } else { process };
                io.cpu.call(step, &[first, state])?;
            }
            io.complete(0)
        })
    };
    const STEPS: [&str; 4] = [
        "ObfReferenceObject",
        "KeStackAttachProcess",
        "KeUnstackDetachProcess",
        "ObfDereferenceObject",
    ];
    assert_clean(play(&STEPS));
    assert_broke(play(&STEPS[1..]), Rule::KernelObject, "holds no reference");
    assert_broke(play(&STEPS[2..]), Rule::KernelObject, "not that of an attach");
    assert_broke(play(&STEPS[..2]), Rule::KernelObject, "returned attached");
    assert_broke(play(&STEPS[..3]), Rule::Leak, "a process");
}

#[test]
fn a_thread_does_not_end_in_another_process() {
    let report = run(|cpu| {
        let start = cpu.routine(|cpu, _| {
            let process = cpu.call("IoGetCurrentProcess", &[])?;
            cpu.call("ObfReferenceObject", &[process])?;
            cpu.call("KeStackAttachProcess", &[process, zeroed(6)])?;
            cpu.call("PsTerminateSystemThread", &[0])
        });
        cpu.call("ZwWaitForSingleObject", &[start_thread(cpu, start)?, 0, 0]).map(drop)
    });
    assert_broke(report, Rule::KernelObject, "ends attached");
}

#[test]
fn a_thread_is_not_permanent_exclusive_or_opened() {
    assert_clean(run(|cpu| {
        for flag in [0x10, 0x20, 0x80] {
            let (attributes, start) = (memory(&[48, 0, 0, flag, 0, 0]), cpu.routine(|_, _| Ok(0)));
            let status =
                cpu.call("PsCreateSystemThread", &[zeroed(1), 0, attributes, 0, 0, start, 0])?;
            assert_eq!(status, code(Status::INVALID_PARAMETER));
        }
        Ok(())
    }));
}
