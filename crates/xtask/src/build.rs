//! `cargo xtask build`: the driver package and the testbed's C library.

use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::cross::Cross;
use crate::{files, inf};

/// The environment variable that tells tests, tools and benchmarks which driver to load.
pub const DRIVER_VARIABLE: &str = "IBBUS_SYS";

/// The two builds of the driver.
#[derive(Clone, Copy)]
pub enum Flavour {
    /// What users install.
    Release,
    /// With assertions, overflow checks and the full memory tracker.
    Checked,
}

impl Flavour {
    /// The cargo profile.
    pub fn profile(self) -> &'static str {
        match self {
            Self::Release => "release",
            Self::Checked => "checked",
        }
    }
}

/// Builds the driver's package and the testbed's library.
pub fn all(sh: &Shell, flavour: Flavour) -> Result<()> {
    let driver = driver(sh, flavour)?;
    testbed_library(sh)?;
    println!("{}", driver.display());
    Ok(())
}

/// Builds the driver's package, and returns the path of `ibbus.sys` in it.
pub fn driver(sh: &Shell, flavour: Flavour) -> Result<PathBuf> {
    let package = files::target(match flavour {
        Flavour::Release => "package",
        Flavour::Checked => "package-checked",
    });
    let cross = Cross::stage()?;
    let image = cross.build("ibbus", flavour.profile())?;
    let driver = package.join("ibbus.sys");
    files::copy(&image, &driver)?;
    files::copy(&image.with_extension("pdb"), &driver.with_extension("pdb"))?;
    files::copy(&files::root().join("debugger/ibbus.js"), &package.join("ibbus.js"))?;
    let sample = cross.build("ibecho", flavour.profile())?;
    files::copy(&sample, &package.join("sample/ibecho.sys"))?;
    files::copy(&sample.with_extension("pdb"), &package.join("sample/ibecho.pdb"))?;
    inf::stamp_all(sh, &package)?;
    Ok(driver)
}

/// Builds `libtestbed.so`, and puts it with its header in `target/testbed`.
pub fn testbed_library(sh: &Shell) -> Result<()> {
    let header = files::root().join("include/testbed.h");
    cmd!(sh, "cargo build --package testbed --lib").quiet().run()?;
    let folder = files::target("testbed");
    files::copy(&files::cargo_output("debug/libtestbed.so")?, &folder.join("libtestbed.so"))?;
    files::copy(&header, &folder.join("testbed.h"))?;
    Ok(())
}
