//! `cargo xtask build`: the driver package, the tools, the verbs libraries and the testbed's C library.

use std::fs;
#[cfg(unix)]
pub use std::os::unix::fs::symlink;
#[cfg(windows)]
pub use std::os::windows::fs::symlink_file as symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::cross::Cross;
use crate::{files, inf};

/// The environment variable that tells tests, tools and benchmarks which driver to load.
pub const DRIVER_VARIABLE: &str = "IBBUS_SYS";
/// The one that tells `ibctl run` where the verbs libraries are.
pub const LIBRARIES_VARIABLE: &str = "IBBUS_LIBRARIES";

/// Every build in the tools' profile selects all of these, since another choice would compile the testbed again.
const PACKAGES: [&str; 4] =
    ["--package=testbed", "--package=ibtools", "--package=hello", "--package=libibverbs"];

/// The tools, and the sample programs.
const PROGRAMS: [&str; 4] = ["vstat", "ibctl", "hello-server", "hello-client"];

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

    /// The name of the package's folder in `target`.
    pub fn package_folder(self) -> &'static str {
        match self {
            Self::Release => "package",
            Self::Checked => "package-checked",
        }
    }
}

/// Builds the driver's package, the programs and the libraries.
pub fn all(sh: &Shell, flavour: Flavour) -> Result<()> {
    let driver = driver(sh, flavour)?;
    programs(sh, &driver)?;
    publish_library("tools")?;
    println!("{}", driver.display());
    Ok(())
}

/// Builds the driver's package, and returns the path of `ibbus.sys` in it.
pub fn driver(sh: &Shell, flavour: Flavour) -> Result<PathBuf> {
    let (package, version) = (files::target(flavour.package_folder()), env!("CARGO_PKG_VERSION"));
    let cross = Cross::stage()?;
    let driver = package.join("ibbus.sys");
    copy_driver(&cross.build("ibbus", flavour.profile())?, &driver)?;
    files::copy(&files::root().join("debugger/ibbus.js"), &package.join("ibbus.js"))?;
    inf::stamp_all(sh, Path::new("inf"), version, &package)?;
    copy_driver(&cross.build("ibecho", flavour.profile())?, &package.join("sample/ibecho.sys"))?;
    inf::stamp_all(sh, Path::new("samples/ibecho"), version, &package.join("sample"))?;
    Ok(driver)
}

/// Copies an image and its PDB.
pub fn copy_driver(image: &Path, to: &Path) -> Result<()> {
    files::copy(image, to)?;
    files::copy(&image.with_extension("pdb"), &to.with_extension("pdb")).map(drop)
}

/// Builds the optimised programs, puts them in `target/bin` beside a copy of `driver`, and returns that folder.
///
/// The verbs libraries go where those programs look for them. The demo and the testbed's library are built too.
pub fn programs(sh: &Shell, driver: &Path) -> Result<PathBuf> {
    cmd!(sh, "cargo build --profile=tools {PACKAGES...} --lib --bins --examples").quiet().run()?;
    publish_verbs_libraries()?;
    let folder = files::target("bin");
    for name in PROGRAMS {
        files::copy_program(&files::cargo_output("tools")?.join(name), &folder.join(name))?;
    }
    files::copy(driver, &folder.join("ibbus.sys"))?;
    files::copy(&driver.with_extension("pdb"), &folder.join("ibbus.pdb"))?;
    Ok(folder)
}

/// Builds `libibverbs.so.1` and `librdmacm.so.1`, puts them in `target/lib/ibbus`, and returns that folder.
pub fn verbs_libraries(sh: &Shell) -> Result<PathBuf> {
    cmd!(sh, "cargo build --profile=tools {PACKAGES...} --lib").quiet().run()?;
    publish_verbs_libraries()
}

fn publish_verbs_libraries() -> Result<PathBuf> {
    let folder = files::target("lib/ibbus");
    let _only_writer = files::lock(&files::target("lib/lock"))?;
    place_verbs_libraries(&files::cargo_output("tools/libibverbs.so")?, &folder)?;
    Ok(folder)
}

/// Puts the library `built` in `folder` under both its names. The second is a link, so that the loader maps the
/// file once and a program has one machine.
pub fn place_verbs_libraries(built: &Path, folder: &Path) -> Result<()> {
    const NAME: &str = "libibverbs.so.1";
    files::copy(built, &folder.join(NAME))?;
    let link = folder.join("librdmacm.so.1");
    if !fs::read_link(&link).is_ok_and(|target| target == Path::new(NAME)) {
        _ = fs::remove_file(&link);
        symlink(NAME, &link).with_context(|| format!("cannot write {}", link.display()))?;
    }
    Ok(())
}

/// Builds the tests, and puts the `libtestbed.so` that comes with them in `target/testbed`, with its header.
///
/// A build of the testbed alone would overwrite theirs, and so have every test compiled again.
pub fn tests(sh: &Shell) -> Result<()> {
    cmd!(sh, "cargo test --workspace --quiet --no-run").quiet().run()?;
    publish_library("debug/deps")
}

fn publish_library(output: &str) -> Result<()> {
    let (built, folder) = (files::cargo_output(output)?, files::target("testbed"));
    files::copy(&built.join("libtestbed.so"), &folder.join("libtestbed.so"))?;
    files::copy(&files::root().join("include/testbed.h"), &folder.join("testbed.h"))?;
    Ok(())
}
