//! `cargo xtask outside`: uses the last commit as someone without a checkout would.

use std::path::Path;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::build::{self, DRIVER_VARIABLE, Flavour};
use crate::files;

/// Installs the tools from git and runs them, and then builds the README's example in a new crate.
pub fn run(sh: &Shell) -> Result<()> {
    let built = build::driver(sh, Flavour::Release)?;
    build_from_a_subfolder(sh, &built)?;
    let (sh, root) = (Shell::new()?, files::root());
    let folder = sh.create_temp_dir()?;
    let (url, driver) = (format!("file://{}", root.display()), folder.path().join("ibbus.sys"));
    sh.change_dir(folder.path());
    sh.copy_file(built, &driver)?;
    // In a folder that lasts, cargo would take what it has installed from an earlier commit for up to date.
    sh.set_var("CARGO_TARGET_DIR", folder.path().join("target"));
    sh.set_var("CARGO_PROFILE_DEV_DEBUG", "false");

    cmd!(sh, "cargo install --quiet --debug --locked --root tools --git {url} ibtools").run()?;
    let tools = folder.path().join("tools/bin");
    let ports = cmd!(sh, "{tools}/vstat --driver ibbus.sys").read()?;
    ensure!(ports.contains("PORT_ACTIVE"), "the installed vstat printed {ports:?}");
    cmd!(sh, "{tools}/ibctl --driver ibbus.sys pingpong --iters 20").run()?;

    cmd!(sh, "cargo new --quiet --vcs none newcomer").run()?;
    sh.change_dir("newcomer");
    sh.copy_file(root.join("Cargo.lock"), "Cargo.lock")?;
    sh.copy_file(root.join("crates/user/ibal/examples/rdma.rs"), "src/main.rs")?;
    cmd!(sh, "cargo add --quiet --git {url} ibal").run()?;
    let output = cmd!(sh, "cargo run --quiet").env(DRIVER_VARIABLE, driver).read()?;
    ensure!(output.contains("hello, RDMA"), "the example printed {output:?}");
    Ok(())
}

/// The documented command makes the same driver in any folder of the checkout, and packages no other crate.
fn build_from_a_subfolder(sh: &Shell, driver: &Path) -> Result<()> {
    let from_the_root = sh.read_binary_file(driver)?;
    sh.remove_path(files::target("package"))?;
    let _inside = sh.push_dir("driver");
    cmd!(sh, "cargo xtask build").run()?;
    ensure!(sh.read_binary_file(driver)? == from_the_root, "the driver depends on the folder");
    let mut images = sh.read_dir(files::target("package"))?;
    images.retain(|path| path.extension().is_some_and(|kind| kind == "sys" || kind == "dll"));
    ensure!(images == [driver], "the package holds {images:?}");
    Ok(())
}
