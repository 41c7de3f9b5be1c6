//! The DPC watchdog. It counts CPU time and debugger time, so a busy host cannot trip it.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::processor::{Processor, Stretch};
use super::{DISPATCH, Kernel, Thread};
use crate::Rule;
use crate::flow::{Exit, Flow};

/// A stretch that was under way at an earlier tick, and its thread's CPU time then.
#[derive(Clone, Copy, Default)]
struct Sighting {
    serial: u64,
    cpu_time: Duration,
}

fn limits<'a>(kernel: &Kernel, cpu: &'a Processor) -> [(&'a Stretch, Duration, Rule); 2] {
    [
        (&cpu.dpc, kernel.config.single_dpc_limit, Rule::DpcWatchdogSingle),
        (&cpu.dispatch, kernel.config.cumulative_dpc_limit, Rule::DpcWatchdogCumulative),
    ]
}

fn check(used: Duration, limit: Duration, rule: Rule) -> Flow {
    if used <= limit {
        return Ok(());
    }
    let (parameter, what) = match rule {
        Rule::DpcWatchdogSingle => (0, "one DPC ran"),
        _ => (1, "a processor stayed at dispatch level"),
    };
    let detail = format!("bug check 0x133 ({parameter}): {what} for more than {limit:?}");
    Err(Exit::bug_check(rule, detail))
}

/// Samples the processors on clock ticks, so the paths that it watches read no clock.
pub(super) struct Watchdog {
    sightings: Vec<[Sighting; 2]>,
    pub period: Duration,
}

impl Watchdog {
    pub fn new(kernel: &Kernel) -> Self {
        let shortest = kernel.config.single_dpc_limit.min(kernel.config.cumulative_dpc_limit);
        Self {
            sightings: vec![Default::default(); kernel.processors.len()],
            period: (shortest / 4).clamp(Duration::from_millis(1), Duration::from_millis(250)),
        }
    }

    pub fn tick(&mut self, kernel: &Kernel) -> Flow {
        for (cpu, sightings) in kernel.processors.iter().zip(&mut self.sightings) {
            for ((stretch, limit, rule), sighting) in limits(kernel, cpu).into_iter().zip(sightings)
            {
                let serial = stretch.serial.load(Ordering::Acquire);
                let Some(cpu_time) = cpu.owner().and_then(|owner| owner.cpu_time()) else {
                    continue;
                };
                let debugger = Duration::from_nanos(stretch.debugger_nanos.load(Ordering::Relaxed));
                if serial % 2 == 0 || stretch.serial.load(Ordering::Acquire) != serial {
                    continue;
                }
                if sighting.serial != serial {
                    *sighting = Sighting { serial, cpu_time };
                }
                check(cpu_time.saturating_sub(sighting.cpu_time) + debugger, limit, rule)?;
            }
        }
        Ok(())
    }
}

impl Thread<'_> {
    /// Counts time on the debugger's line against the processor, if the thread holds one.
    pub(super) fn charge_debugger_time(&self, time: Duration) -> Flow {
        if self.irql() < DISPATCH {
            return Ok(());
        }
        for (stretch, limit, rule) in limits(self.kernel, self.processor()) {
            if stretch.serial.load(Ordering::Relaxed) % 2 == 1 {
                let before =
                    stretch.debugger_nanos.fetch_add(time.as_nanos() as u64, Ordering::Relaxed);
                check(Duration::from_nanos(before) + time, limit, rule)?;
            }
        }
        Ok(())
    }
}
