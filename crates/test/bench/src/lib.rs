//! What the benchmark programs share. Results go to standard output and details to standard error.

pub mod flow;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use cpu_time::ThreadTime;

/// How often each side of a [`ratio`] of the verbs is measured.
pub const TRIALS: usize = 9;

/// Prints one result for `cargo xtask bench`.
pub fn report(name: &str, value: f64) {
    println!("{name}\t{value:.3}");
}

/// The processor time that this thread spends in `work`, in nanoseconds.
pub fn cpu_nanos(work: impl FnOnce()) -> f64 {
    let began = ThreadTime::now();
    work();
    began.elapsed().as_nanos() as f64
}

/// The nanoseconds that one of `count` calls takes.
pub fn time_each(count: usize, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    (0..count).try_for_each(|_| work())?;
    Ok(start.elapsed().as_nanos() as f64 / count as f64)
}

/// Keeps this thread on one processor. Left to the scheduler, two busy threads may take turns on the same one.
pub fn pin(index: usize) -> Result<()> {
    let cores = core_affinity::get_core_ids().unwrap_or_default();
    let core = cores.get(index).context("this benchmark needs two processors")?;
    ensure!(core_affinity::set_for_current(*core), "cannot keep a thread on processor {}", core.id);
    Ok(())
}

/// The middle one of `values`, which must not be empty.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Measures two things in turn, so that both meet the same load, and prints their median times.
/// Returns the median of `ours / theirs`.
pub fn ratio(
    what: &str,
    trials: usize,
    mut ours: impl FnMut() -> Result<f64>,
    mut theirs: impl FnMut() -> Result<f64>,
) -> Result<f64> {
    let pairs = (0..trials).map(|_| Ok((ours()?, theirs()?))).collect::<Result<Vec<_>>>()?;
    let ratio = median(pairs.iter().map(|(ours, theirs)| ours / theirs));
    let (ours, theirs) = (pairs.iter().map(|pair| pair.0), pairs.iter().map(|pair| pair.1));
    eprintln!("{what}: {:.1} ns against {:.1} ns, ratio {ratio:.2}", median(ours), median(theirs));
    Ok(ratio)
}
