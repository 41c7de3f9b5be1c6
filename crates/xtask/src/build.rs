//! `cargo xtask build`: the driver package and the testbed's C library.

use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::cross::Cross;
use crate::{files, inf};

/// The two builds of the driver.
#[derive(Clone, Copy)]
pub enum Flavour {
    /// What users install.
    Release,
    /// With assertions, overflow checks and the full memory tracker.
    Checked,
}

/// Builds the driver's package, and returns the path of `ibbus.sys` in it.
pub fn driver(sh: &Shell, flavour: Flavour) -> Result<PathBuf> {
    let (profile, package) = match flavour {
        Flavour::Release => ("release", files::target("package")),
        Flavour::Checked => ("checked", files::target("package-checked")),
    };
    let cross = Cross::stage()?;
    let image = cross.build("ibbus", profile)?;
    let driver = package.join("ibbus.sys");
    files::copy(&image, &driver)?;
    files::copy(&image.with_extension("pdb"), &driver.with_extension("pdb"))?;
    inf::stamp_all(sh, &package)?;
    Ok(driver)
}

/// Builds `libtestbed.so`, and puts it with its header in `target/testbed`.
pub fn testbed_library(sh: &Shell) -> Result<()> {
    let Ok(headers) = sh.read_dir("crates/testbed/include") else { return Ok(()) };
    cmd!(sh, "cargo build --package testbed --lib").quiet().run()?;
    let folder = files::target("testbed");
    files::copy(&files::cargo_output("debug/libtestbed.so")?, &folder.join("libtestbed.so"))?;
    files::copy(&headers[0], &folder.join("testbed.h"))?;
    Ok(())
}
