//! `cargo xtask memcheck`: the driver under valgrind, with no suppression.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::build::{self, DRIVER_VARIABLE, Flavour};
use crate::debian;

/// Makes cargo run each program under valgrind. Without fair scheduling, a thread that polls would
/// starve the driver's own.
const RUNNER: [&str; 2] = [
    "--config",
    "target.'cfg(unix)'.runner = 'valgrind --quiet --error-exitcode=1 --fair-sched=yes'",
];

/// Shows that valgrind catches planted faults, and then runs the ioctl tests and the demo.
pub fn all(sh: &Shell) -> Result<()> {
    debian::require(sh, &["valgrind"])?;
    eprintln!("Planted faults under valgrind");
    cmd!(sh, "cargo test --workspace --quiet --test=rules -- --ignored definedness")
        .quiet()
        .run()?;
    // These fill a quota or a queue, by repeating a few ioctls thousands of times.
    ioctl_tests(sh, &["--skip=quotas::", "--skip=falls_too_far_behind"])?;
    eprintln!("The demo under valgrind");
    cmd!(sh, "cargo run {RUNNER...} --quiet --package ibtools --example demo")
        .env(DRIVER_VARIABLE, build::driver(sh, Flavour::Release)?)
        .ignore_stdout()
        .quiet()
        .run()?;
    eprintln!("No errors");
    Ok(())
}

/// The part that `test --all` has time for.
pub fn brief(sh: &Shell) -> Result<()> {
    ioctl_tests(sh, &["objects::no_single", "objects::each_destroy", "posting::each_request"])
}

fn ioctl_tests(sh: &Shell, filters: &[&str]) -> Result<()> {
    eprintln!("The ioctl tests under valgrind");
    cmd!(
        sh,
        "cargo test {RUNNER...} --workspace --quiet --test=ioctls -- --test-threads=1 {filters...}"
    )
    .env(DRIVER_VARIABLE, build::driver(sh, Flavour::Release)?)
    .quiet()
    .run()?;
    Ok(())
}
