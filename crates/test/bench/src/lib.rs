//! What the benchmark programs share. Results go to standard output and details to standard error.

use cpu_time::ThreadTime;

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
    mut ours: impl FnMut() -> anyhow::Result<f64>,
    mut theirs: impl FnMut() -> anyhow::Result<f64>,
) -> anyhow::Result<f64> {
    let pairs =
        (0..trials).map(|_| Ok((ours()?, theirs()?))).collect::<anyhow::Result<Vec<_>>>()?;
    let ratio = median(pairs.iter().map(|(ours, theirs)| ours / theirs));
    let (ours, theirs) = (pairs.iter().map(|pair| pair.0), pairs.iter().map(|pair| pair.1));
    eprintln!("{what}: {:.1} ns against {:.1} ns, ratio {ratio:.2}", median(ours), median(theirs));
    Ok(ratio)
}
