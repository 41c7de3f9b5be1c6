//! `cargo xtask outside`: uses the last commit as someone without a checkout would.

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::build::{self, DRIVER_VARIABLE, Flavour};
use crate::files;

/// Installs the tools from git and runs them, and then builds the README's example in a new crate.
pub fn run(sh: &Shell) -> Result<()> {
    let built = build::driver(sh, Flavour::Release)?;
    let (sh, root) = (Shell::new()?, files::root());
    let folder = sh.create_temp_dir()?;
    let (url, driver) = (format!("file://{}", root.display()), folder.path().join("ibbus.sys"));
    sh.change_dir(folder.path());
    sh.copy_file(built, &driver)?;
    // With the checkout's output folder and settings, crates from the registry are already built.
    sh.set_var("CARGO_TARGET_DIR", files::cargo_output("")?);
    sh.set_var("CARGO_PROFILE_DEV_DEBUG", "false");

    cmd!(sh, "cargo install --quiet --debug --locked --root tools --git {url} ibtools").run()?;
    let tools = folder.path().join("tools/bin");
    let ports = cmd!(sh, "{tools}/vstat --driver ibbus.sys").read()?;
    ensure!(ports.contains("PORT_ACTIVE"), "the installed vstat printed {ports:?}");
    cmd!(sh, "{tools}/ibctl --driver ibbus.sys pingpong --iters 20").run()?;

    cmd!(sh, "cargo new --quiet --vcs none newcomer").run()?;
    sh.change_dir("newcomer");
    sh.copy_file(root.join("Cargo.lock"), "Cargo.lock")?;
    sh.copy_file(root.join("crates/ibal/examples/rdma.rs"), "src/main.rs")?;
    cmd!(sh, "cargo add --quiet --git {url} ibal").run()?;
    let output = cmd!(sh, "cargo run --quiet").env(DRIVER_VARIABLE, driver).read()?;
    ensure!(output.contains("hello, RDMA"), "the example printed {output:?}");
    Ok(())
}
