//! `cargo xtask`: builds, runs, tests and measures the driver on Linux.

mod bindings;
mod build;
mod cross;
mod files;
mod inf;
mod toolchain;

use anyhow::{Result, bail};
use xshell::Shell;

use crate::build::Flavour;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let sh = Shell::new()?;
    sh.change_dir(files::root());
    match arguments[..] {
        ["build"] => build::driver(&sh, Flavour::Release).and_then(|_| build::testbed_library(&sh)),
        ["build", "--checked"] => {
            build::driver(&sh, Flavour::Checked).and_then(|_| build::testbed_library(&sh))
        }
        ["lint", "--kernel"] => cross::Cross::stage()?.clippy("ibbus"),
        _ => bail!("usage: cargo xtask build [--checked] | lint --kernel"),
    }
}
