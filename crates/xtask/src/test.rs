//! `cargo xtask test` and `interop`.
//!
//! Every run selects the whole workspace and narrows by target. Selecting packages would change
//! the features of dependencies, and so compile them again.

use std::io::{self, Write};
use std::process::Command;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::build::{self, DRIVER_VARIABLE, Flavour, LIBRARIES_VARIABLE};
use crate::{debian, files, guest, memcheck, scripts, wine};

const SYSTEM_TESTS: &str = "crates/test/system-tests/tests";

/// Runs the tests that need only Rust. The end-to-end tests run on both builds of the driver.
pub fn plain(sh: &Shell) -> Result<()> {
    let checked = build::driver(sh, Flavour::Checked)?;
    let release = build::driver(sh, Flavour::Release)?;
    build::tests(sh)?;

    // Many tests wait for the protocols' timers, so there are more threads than processors, and two runs at once.
    let threads = format!("--test-threads={}", std::thread::available_parallelism()?.get().max(6));
    let targets = test_programs(sh, SYSTEM_TESTS, "")?;
    let mut second: Command = cmd!(sh, "cargo test --workspace --quiet {targets...} -- {threads}")
        .env(DRIVER_VARIABLE, &release)
        .into();
    let (first, second) = std::thread::scope(|scope| {
        let second = scope.spawn(move || second.output());
        eprintln!("Host tests, and end-to-end tests of {}", checked.display());
        let first = cmd!(sh, "cargo test --workspace --quiet -- {threads}");
        (first.env(DRIVER_VARIABLE, checked).quiet().run(), second.join())
    });
    first?;
    eprintln!("End-to-end tests of {}", release.display());
    let second = second.expect("waiting does not panic")?;
    io::stdout().write_all(&second.stdout)?;
    io::stderr().write_all(&second.stderr)?;
    ensure!(second.status.success(), "the tests of {} have failed", release.display());

    eprintln!("The README's example");
    let source = sh.read_file("crates/user/ibal/examples/rdma.rs")?;
    ensure!(sh.read_file("README.md")?.contains(&source), "the README shows another example");
    let example = cmd!(sh, "cargo run --quiet --example rdma").env(DRIVER_VARIABLE, release);
    let output = example.read()?;
    ensure!(output.contains("hello, RDMA"), "the example printed {output:?}");
    Ok(())
}

/// Runs every test: the plain ones, those that need other programs, and the slow ones.
pub fn all(sh: &Shell) -> Result<()> {
    debian::require(sh, debian::JUDGES)?;
    guest::require(sh)?;
    plain(sh)?;

    eprintln!("Tests that need other programs");
    let skipped = (cmd!(sh, "id -u").read()? != "0").then_some("--skip=as_root::");
    if skipped.is_some() {
        eprintln!("SKIPPED: the tests that act as a second user, which only root can run");
    }
    cmd!(sh, "cargo test --workspace --quiet --tests -- --ignored {skipped...}")
        .env(LIBRARIES_VARIABLE, build::verbs_libraries(sh)?)
        .env(DRIVER_VARIABLE, build::driver(sh, Flavour::Release)?)
        .quiet()
        .run()?;

    eprintln!("The debugger extension on the checked driver, which records more");
    cmd!(sh, "cargo test --workspace --quiet --test=debugger -- --ignored")
        .env(DRIVER_VARIABLE, build::driver(sh, Flavour::Checked)?)
        .quiet()
        .run()?;

    eprintln!("The PowerShell scripts");
    scripts::test(sh)?;
    eprintln!("The package under Wine");
    wine::run(sh)?;
    memcheck::brief(sh)?;

    eprintln!("complib without assertions, where its memory tracker is other code");
    let no_assertions = "--config=profile.dev.package.complib-kmode.debug-assertions=false";
    cmd!(sh, "cargo test --quiet --package complib-kmode {no_assertions}").quiet().run()?;
    Ok(())
}

/// Runs the tests with OpenSM, the diagnostic programs, Soft-RoCE and the verbs programs, and shows what those print.
pub fn interop(sh: &Shell) -> Result<()> {
    debian::require(sh, debian::JUDGES)?;
    guest::require(sh)?;
    let mut targets = test_programs(sh, SYSTEM_TESTS, "interop")?;
    targets.extend(test_programs(sh, "crates/user/ibtools/tests", "verbs_")?);
    targets.push("--test=soft_roce_rig".into());
    cmd!(sh, "cargo test --workspace {targets...} -- --ignored --nocapture --test-threads=1")
        .env(LIBRARIES_VARIABLE, build::verbs_libraries(sh)?)
        .env(DRIVER_VARIABLE, build::driver(sh, Flavour::Release)?)
        .quiet()
        .run()?;
    Ok(())
}

/// Cargo's options for the test programs in `folder` whose names begin with `prefix`.
fn test_programs(sh: &Shell, folder: &str, prefix: &str) -> Result<Vec<String>> {
    let names = files::cargo_targets(sh, folder)?;
    let options: Vec<String> = (names.iter().filter(|name| name.starts_with(prefix)))
        .map(|name| format!("--test={name}"))
        .collect();
    ensure!(!options.is_empty(), "{folder} has no test named {prefix}*");
    Ok(options)
}
