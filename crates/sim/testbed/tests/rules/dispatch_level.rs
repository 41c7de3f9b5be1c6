//! DPCs, timers and the watchdog.

use std::sync::mpsc;
use std::time::Duration;

use testbed::Rule;
use testbed::native::{Arguments, Cpu};

use crate::planted::*;

const NEVER: Duration = Duration::from_secs(600);

pub fn dpc_at(cpu: Cpu<'_>, routine: u64) -> Step<u64> {
    let dpc = zeroed(8);
    cpu.call("KeInitializeDpc", &[dpc, routine, 7]).map(|_| dpc)
}

fn dpc(
    cpu: Cpu<'_>,
    body: impl Fn(Cpu<'_>, Arguments<'_>) -> Step<u64> + Send + Sync + 'static,
) -> Step<u64> {
    dpc_at(cpu, cpu.routine(body))
}

fn set_timer(cpu: Cpu<'_>, ticks: u64, dpc: u64) -> Step<u64> {
    let timer = zeroed(8);
    cpu.call("KeInitializeTimer", &[timer])?;
    cpu.call("KeSetTimer", &[timer, ticks.wrapping_neg(), dpc]).map(|_| timer)
}

#[test]
fn a_dpc_runs_once_when_its_processor_leaves_dispatch_level() {
    let (machine, (ran, runs)) = (boot(idle().measure_dpcs()), mpsc::channel());
    machine.system().run(|cpu| {
        let dpc = dpc(cpu, move |cpu, arguments| {
            Ok(ran.send((cpu.irql(), arguments.get(1), arguments.get(2))).map_or(1, |()| 0))
        })?;
        cpu.call("KfRaiseIrql", &[2])?;
        assert_eq!(
            [
                cpu.call("KeInsertQueueDpc", &[dpc, 8, 0])?,
                cpu.call("KeInsertQueueDpc", &[dpc, 9, 0])?
            ],
            [1, 0]
        );
        assert!(runs.try_recv().is_err());
        cpu.call("KeLowerIrql", &[0])
    });
    assert_eq!(runs.try_iter().collect::<Vec<_>>(), [(2, 7, 8)]);
    assert_eq!(machine.take_dpc_times().len(), 1);
    assert_clean(machine.shutdown());
}

#[test]
fn a_timer_runs_its_dpc_on_the_target_processor_in_any_group() {
    let (ran, runs) = mpsc::channel();
    assert_clean(run_on(idle().processors(70), |cpu| {
        let dpc = dpc(cpu, move |cpu, _| {
            Ok(ran.send(cpu.call("KeGetCurrentProcessorNumberEx", &[0])?).map_or(1, |()| 0))
        })?;
        cpu.call("KeSetTargetProcessorDpcEx", &[dpc, memory(&[1 | 3 << 16])])?;
        let timer = set_timer(cpu, 100, dpc)?;
        assert_eq!(runs.recv(), Ok(67));
        assert_eq!(cpu.call("KeCancelTimer", &[timer])?, 0);
        cpu.call("KeFlushQueuedDpcs", &[]).map(drop)
    }));
}

#[test]
fn a_timer_must_be_cancelled_before_unload() {
    let hour = 36_000_000_000;
    assert_clean(run(|cpu| {
        cpu.call("KeCancelTimer", &[set_timer(cpu, hour, 0)?]).map(|was_set| assert_eq!(was_set, 1))
    }));
    assert_broke(run(|cpu| set_timer(cpu, hour, 0).map(drop)), Rule::Leak, "timer");
}

#[test]
fn a_dpc_that_is_freed_while_queued_is_named() {
    let report = run(|cpu| {
        let dpc = cpu.call("ExAllocatePool2", &[NON_PAGED, 64, TAG])?;
        cpu.call("KeInitializeDpc", &[dpc, 0, 0])?;
        cpu.call("KfRaiseIrql", &[2])?;
        cpu.call("KeInsertQueueDpc", &[dpc, 0, 0])?;
        cpu.call("ExFreePool", &[dpc])?;
        cpu.call("KeLowerIrql", &[0]).map(drop)
    });
    assert_broke(report, Rule::DispatcherObject, "while queued");
}

#[test]
fn a_print_in_a_dpc_trips_the_watchdog_on_a_serial_debugger() {
    let print = |config| {
        run_on(config, |cpu| {
            let dpc = dpc(cpu, |cpu, _| cpu.call("DbgPrint", &[c_string(&"x".repeat(400))]))?;
            cpu.call("KeInsertQueueDpc", &[dpc, 0, 0]).map(drop)
        })
    };
    let report = print(idle().debugger_baud(115_200).watchdog(Duration::from_millis(30), NEVER));
    assert!(report.has(Rule::PrintAtDispatch) && report.has(Rule::DpcWatchdogSingle), "{report}");
    assert!(!print(idle().debugger_baud(115_200)).has(Rule::DpcWatchdogSingle));
}

#[test]
fn a_dpc_that_requeues_itself_trips_the_cumulative_watchdog() {
    let report = run_on(idle().watchdog(NEVER, SHORT), |cpu| {
        let dpc =
            dpc(cpu, |cpu, arguments| cpu.call("KeInsertQueueDpc", &[arguments.get(0), 0, 0]))?;
        cpu.call("KeInsertQueueDpc", &[dpc, 0, 0]).map(drop)
    });
    assert_broke(report, Rule::DpcWatchdogCumulative, "0x133 (1)");
}

#[test]
fn time_off_the_host_processor_does_not_count() {
    assert_clean(run_on(idle().watchdog(SHORT, SHORT), |cpu| {
        let dpc = dpc(cpu, |_, _| {
            std::thread::sleep(4 * SHORT);
            Ok(0)
        })?;
        cpu.call("KeInsertQueueDpc", &[dpc, 0, 0]).map(drop)
    }));
}
