//! The clock's tick, timers that the system allocates, and threads' priorities.

use std::sync::mpsc;
use std::time::Duration;

use testbed::Rule;
use testbed::native::Cpu;

use crate::kernel::start_thread;
use crate::planted::*;

const HOUR: Duration = Duration::from_secs(3600);
const HIGH_RESOLUTION: u64 = 4;
const SOON: u64 = 1_u64.wrapping_neg();

fn delete(cpu: Cpu<'_>, timer: u64) -> Step<u64> {
    cpu.call("ExDeleteTimer", &[timer, 1, 1, zeroed(3)])
}

#[test]
fn only_a_high_resolution_timer_expires_between_ticks() {
    let (machine, (ring, rings)) = (boot(idle()), mpsc::channel());
    machine.set_clock_tick(HOUR);
    machine.system().run(|cpu| {
        let callback = cpu.routine(move |cpu, arguments| {
            Ok(ring.send((arguments.get(0), arguments.get(1), cpu.irql())).map_or(1, |()| 0))
        });
        let ordinary = cpu.call("ExAllocateTimer", &[callback, 1, 0])?;
        let precise = cpu.call("ExAllocateTimer", &[callback, 2, HIGH_RESOLUTION])?;
        cpu.call("ExSetTimer", &[ordinary, SOON, 0, 0])?;
        cpu.call("ExSetTimer", &[precise, 100_000_u64.wrapping_neg(), 0, 0])?;
        assert_eq!(rings.recv(), Ok((precise, 2, 2)));
        assert_eq!([delete(cpu, ordinary)?, delete(cpu, precise)?], [1, 0]);
        Ok(())
    });
    assert_clean(machine.shutdown());
}

#[test]
fn misuse_of_an_allocated_timer_is_named() {
    let misuse = |fault: fn(Cpu<'_>, u64) -> Step<u64>| {
        run(|cpu| {
            let arguments = [cpu.routine(|_, _| Ok(0)), 0, HIGH_RESOLUTION];
            fault(cpu, cpu.call("ExAllocateTimer", &arguments)?).map(drop)
        })
    };
    assert_broke(misuse(|_, _| Ok(0)), Rule::Leak, "not deleted");
    let absolute = misuse(|cpu, timer| cpu.call("ExSetTimer", &[timer, 0, 0, 0]));
    assert_broke(absolute, Rule::Parameter, "absolute");
    let not_cancelled = misuse(|cpu, timer| cpu.call("ExDeleteTimer", &[timer, 0, 1, zeroed(3)]));
    assert_broke(not_cancelled, Rule::Parameter, "Cancel");
    let deleted = misuse(|cpu, timer| {
        delete(cpu, timer).and_then(|_| cpu.call("ExSetTimer", &[timer, SOON, 0, 0]))
    });
    assert_broke(deleted, Rule::DispatcherObject, "deleted");
}

fn take_real_time_priority(cpu: Cpu<'_>) -> Step {
    cpu.call("KeSetPriorityThread", &[cpu.call("KeGetCurrentThread", &[])?, 16]).map(drop)
}

fn sleep_for_a_tick(cpu: Cpu<'_>) -> Step<u64> {
    let event = zeroed(3);
    cpu.call("KeInitializeEvent", &[event, 0, 0])?;
    cpu.call("KeWaitForSingleObject", &[event, 0, 0, 0, memory(&[SOON])])
}

fn join(cpu: Cpu<'_>, thread: u64) -> Step {
    cpu.call("ZwWaitForSingleObject", &[thread, 0, 0])?;
    cpu.call("ZwClose", &[thread]).map(drop)
}

#[test]
fn spinning_programs_starve_all_but_real_time_threads() {
    let (machine, (wake, woken)) = (boot(idle()), mpsc::channel());
    let start = |is_real_time: bool| {
        let wake = wake.clone();
        let body = move |cpu: Cpu<'_>| {
            if is_real_time {
                take_real_time_priority(cpu)?;
            }
            sleep_for_a_tick(cpu).inspect(|_| wake.send(is_real_time).unwrap())
        };
        machine.system().run(|cpu| start_thread(cpu, cpu.routine(move |cpu, _| body(cpu)))).unwrap()
    };
    let threads = machine.with_spinning_programs(|| {
        let threads = [false, true].map(start);
        assert_eq!((woken.recv(), woken.recv_timeout(SHORT).ok()), (Ok(true), None));
        threads
    });
    assert_eq!(woken.recv(), Ok(false));
    machine.system().run(|cpu| threads.into_iter().try_for_each(|thread| join(cpu, thread)));
    assert_clean(machine.shutdown());
}

#[test]
fn a_real_time_thread_must_pause() {
    let work = |limit| {
        run_on(idle().watchdog(limit, HOUR), |cpu| {
            let body = cpu.routine(|cpu, _| {
                take_real_time_priority(cpu)?;
                (0..1_000_000).for_each(|round| _ = std::hint::black_box(round));
                sleep_for_a_tick(cpu)
            });
            join(cpu, start_thread(cpu, body)?)
        })
    };
    assert_clean(work(HOUR));
    assert_broke(work(Duration::from_micros(10)), Rule::Starvation, "without a pause");
}
