//! The instructions in one trace call with two arguments, counted by callgrind.
//!
//! Each figure is the difference between a function with the call and one without, both of which
//! make other calls. It is for the host's backend, and includes reading the clock.

use std::hint::black_box;

use anyhow::{Context, Result};
use bench::report;
use complib_kmode::trace::{self, AL_DBG_QP, trace_info};
use xshell::{Shell, cmd};

const CALLS: u64 = 100_000;

#[inline(never)]
fn work(number: u64, state: u32) {
    black_box((number, state));
}

#[inline(never)]
fn with_call(number: u64, state: u32) {
    work(number, state);
    trace_info!(AL_DBG_QP, "QP {:#x} goes to state {}", number, state);
    work(number, state);
}

#[inline(never)]
fn without_call(number: u64, state: u32) {
    work(number, state);
    work(number, state);
}

#[inline(never)]
fn measured_loop(function: fn(u64, u32)) {
    (0..CALLS).for_each(|number| function(number, 3));
}

fn instructions(mode: &str) -> Result<f64> {
    let (sh, program) = (Shell::new()?, std::env::current_exe()?);
    let profile = program.with_extension("callgrind");
    let options = ["-q", "--tool=callgrind", "--toggle-collect=*measured_loop*"];
    cmd!(sh, "valgrind {options...} --callgrind-out-file={profile} {program} {mode}")
        .quiet()
        .run()
        .context("counting instructions needs valgrind")?;
    let profile = sh.read_file(profile)?;
    let total = profile.lines().find_map(|line| line.strip_prefix("totals: "));
    let total: f64 = total.context("callgrind gave no total")?.parse()?;
    anyhow::ensure!(total > 0.0, "callgrind did not find the loop");
    Ok(total / CALLS as f64)
}

fn main() -> Result<()> {
    if let Some(mode) = std::env::args().nth(1) {
        trace::set_level(if mode == "on" { 5 } else { trace::DEFAULT_LEVEL });
        measured_loop(black_box(if mode == "absent" { without_call } else { with_call }));
        assert_eq!(trace::counters().written, if mode == "on" { CALLS } else { 0 });
        return Ok(());
    }
    let absent = instructions("absent")?;
    report("trace_off_instructions", instructions("off")? - absent);
    report("trace_on_instructions", instructions("on")? - absent);
    Ok(())
}
