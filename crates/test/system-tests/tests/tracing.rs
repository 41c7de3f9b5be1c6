//! Tracing in the loaded driver: it must not be able to trip the DPC watchdog.

#![cfg(not(windows))]

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use ibal::diagnostics::TraceState;
use ibal::{Instance, Notify, PnpClass, PnpEvent, Work};
use ibal_abi::Request;
use ibal_abi::request::Bind;
use system_tests::{Bed, Node, PATIENCE, connect, eventually};
use testbed::Mode;

/// Does what `ed ibbus!name value` does in the debugger.
fn ed(bed: &Bed, name: &str, value: u32) {
    bed.write_memory(bed.symbol(name).unwrap(), &value.to_le_bytes()).unwrap();
}

fn state(instance: &Instance) -> TraceState {
    instance.control_trace(None, None).unwrap()
}

/// Waits for the printer. The level must be too low for this to be traced itself.
fn drain(instance: &Instance) -> TraceState {
    eventually("the printer has caught up", || {
        let state = state(instance);
        state.printed + state.dropped == state.written
    });
    state(instance)
}

/// Binds with a version that does not exist.
fn cause_errors(bed: &Bed, count: usize) {
    let process = bed.process();
    let file = process.open(r"\\.\ibal", Mode::Synchronous).unwrap();
    for _ in 0..count {
        assert!(!process.ioctl(file, Bind::CODE, &[0; 4], &mut []).status.is_success());
    }
}

/// Whether a print is exactly one line of one of the original's shapes.
fn is_whole_line(print: &str) -> bool {
    let line = print.strip_prefix("[AL]:").and_then(|line| line.strip_suffix('\n'));
    line.and_then(|line| line.split_once("()")).is_some_and(|(function, rest)| {
        let is_message = [": ", " !ERROR!: "].iter().any(|mark| rest.starts_with(mark));
        function.chars().all(|it| it.is_alphanumeric() || it == '_')
            && (rest == " [" || rest == " ]" || is_message)
            && !rest.contains("[AL]")
            && !rest.contains('\n')
    })
}

#[test]
fn mixed_and_partial_lines_are_recognised() {
    assert!(is_whole_line("[AL]:f() [\n") && is_whole_line("[AL]:f() !ERROR!: text\n"));
    for print in ["[AL]:f(): ", "text\n", "[AL]:f(): [AL]:g(): a\n", "[AL]:f(): a\nb\n"] {
        assert!(!is_whole_line(print), "{print}");
    }
}

/// Sends messages, which runs DPCs and timers, and creates and destroys objects.
fn load(a: &Node, b: &Node, stop: &AtomicBool) {
    let (near, far) = connect(a, b);
    while !stop.load(Ordering::Relaxed) {
        b.cq.arm(Notify::Next).unwrap();
        far.post_recv(1, b.memory.segment(..64)).unwrap();
        near.post(Work::send(2, a.memory.segment(..64))).unwrap();
        a.success(2);
        b.success(1);
        drop(a.route_to(b));
    }
}

#[test]
fn a_slow_debugger_gets_several_lines_in_a_clock_tick() {
    let tick = Duration::from_millis(500);
    // A line takes about 2 ms.
    let bed = Bed::with(|config| config.debugger_baud(230_400).dword("IbalDebugLevel", 5));
    let instance = bed.instance();
    bed.set_clock_tick(tick);
    eventually("four lines are printed between two ticks", || {
        (0..8).for_each(|_| drop(instance.first_adapter()));
        let (start, before) = (Instant::now(), bed.debugger_prints().len());
        std::thread::sleep(tick / 4);
        bed.debugger_prints().len() >= before + 4 && start.elapsed() < tick
    });
}

#[test]
fn level_5_under_load_behind_a_serial_debugger_trips_no_watchdog() {
    // Windows allows far longer. Printing ten lines in one DPC would exceed these limits.
    let (single, cumulative) = (Duration::from_millis(40), Duration::from_millis(80));
    let bed = Bed::with(|config| {
        config
            .debugger_baud(115_200)
            .watchdog(single, cumulative)
            .processors(2)
            .dword("SmiPollInterval", 1)
    });
    let (observer, stop) = (bed.instance(), AtomicBool::new(false));
    let pairs: Vec<_> = (0..4).map(|_| bed.nodes()).collect();
    let dpcs =
        || -> u64 { observer.dpc_budget().unwrap().iter().flat_map(|it| it.histogram).sum() };
    std::thread::scope(|scope| {
        for (a, b) in &pairs {
            scope.spawn(|| load(a, b, &stop));
        }
        ed(&bed, "g_al_dbg_level", 5);
        let before = dpcs();
        let traced = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            eventually("DPCs have traced, and the rings have overflowed", || {
                let state = state(&observer);
                state.dropped > 10_000
                    && state.printed > 100
                    && dpcs() > before + 200
                    && bed.debugger_output().contains("serve_in_dpc(): running")
            });
        }));
        ed(&bed, "g_al_dbg_level", 0);
        stop.store(true, Ordering::Relaxed);
        traced.unwrap();
    });
    // A call that passed the filter just before the level fell may not have its record yet. So the
    // load's queues end, the PnP thread begins a new pass, and the poll timer runs again.
    drop(pairs);
    for _ in 0..2 {
        let mut watch = observer.watch(PnpClass::Ca).unwrap();
        while watch.next(PATIENCE).unwrap().unwrap().event != PnpEvent::RegComplete {}
    }
    let before = dpcs();
    eventually("the timer has run again", || dpcs() > before + 4);
    let written = state(&observer).written;
    drop(observer);
    let report = bed.shutdown();
    assert!(report.is_clean(), "{report}");

    // The account is taken from what reached the debugger, not from the driver's counters.
    let (mut printed, mut dropped) = (0, 0);
    for print in bed.debugger_prints() {
        assert!(is_whole_line(&print), "{print:?}");
        match print.strip_prefix("[AL]:trace(): ").and_then(|loss| loss.split_once(' ')) {
            Some((count, "records dropped\n")) => dropped += count.parse::<u64>().unwrap(),
            Some(_) => {}
            None => printed += 1,
        }
    }
    assert_eq!(printed + dropped, written);
}

#[test]
fn errors_show_by_default_and_a_flood_of_them_is_limited() {
    let bed = Bed::boot();
    let node = Node::first(bed.instance());
    assert_eq!((drain(&node.instance).written, state(&node.instance).level), (0, 2));
    cause_errors(&bed, 300);
    let state = drain(&node.instance);
    assert!(state.printed > 0 && state.suppressed > 200, "{state:?}");
    assert!(bed.debugger_output().contains("() !ERROR!: "));
    eventually("the loss is reported", || bed.debugger_output().contains(" errors suppressed\n"));
}

#[test]
fn the_registry_sets_the_symbols_and_the_debugger_changes_them() {
    const AL_DBG_AL_OBJ: u32 = 0x8;
    const AL_DBG_DEV: u32 = 0x4000;
    let bed = Bed::with(|config| {
        config.dword("IbalDebugLevel", 4).dword("IbalDebugFlags", AL_DBG_AL_OBJ)
    });
    let read = |name| {
        let mut value = [0; 4];
        bed.read_memory(bed.symbol(name).unwrap(), &mut value).unwrap();
        u32::from_le_bytes(value)
    };
    assert_eq!((read("g_al_dbg_level"), read("g_al_dbg_flags")), (4, AL_DBG_AL_OBJ));

    let node = Node::first(bed.instance());
    let output_of_a_domain = |level, flags| {
        ed(&bed, "g_al_dbg_level", 0);
        drain(&node.instance);
        let before = bed.debugger_output().len();
        ed(&bed, "g_al_dbg_flags", flags);
        ed(&bed, "g_al_dbg_level", level);
        drop(node.adapter.alloc_pd().unwrap());
        ed(&bed, "g_al_dbg_level", 0);
        drain(&node.instance);
        bed.debugger_output().split_off(before)
    };
    let objects = output_of_a_domain(4, AL_DBG_AL_OBJ);
    assert!(objects.contains("(): created PD 0x") && objects.contains("(): destroyed PD 0x"));
    assert!(
        !objects.contains("reference to")
            && output_of_a_domain(5, AL_DBG_AL_OBJ).contains("reference to")
    );
    let ioctls = output_of_a_domain(5, AL_DBG_DEV);
    assert!(ioctls.contains("() [\n") && ioctls.contains("ALLOC_PD") && ioctls.contains("() ]\n"));
    assert!(!ioctls.contains("created PD"));
    assert_eq!(output_of_a_domain(2, u32::MAX), "");
}

#[test]
fn every_line_also_goes_to_etw_at_its_level() {
    let bed = Bed::with(|config| config.etw_session().dword("IbalDebugLevel", 5));
    cause_errors(&bed, 1);
    assert!(bed.shutdown().is_clean());
    let (events, prints) = (bed.etw_events(), bed.debugger_prints());
    assert!(events.len() == prints.len() && prints.iter().any(|line| line.contains("!ERROR!")));
    for (event, print) in events.iter().zip(&prints) {
        // The first field is the line, after its length.
        assert!(event.payload[2..].starts_with(print.trim_end().as_bytes()), "{print}");
        assert_eq!(event.level == 2, print.contains("!ERROR!"), "{print}");
    }
    assert!(events[0].metadata.windows(17).any(|name| name == b"Ibbus.AccessLayer"));
}
