//! `cargo xtask client`: builds someone's kernel client, and runs it on the bus in the testbed.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::build::{self, Flavour};
use crate::cross::{Cross, without_stand_ins};
use crate::{files, inf};

/// What the staged crate has of its own.
const NOT_LINKED: [&str; 4] = [".cargo", "Cargo.lock", "Cargo.toml", "target"];

/// `client` is a crate's folder or a `.sys` file. The options are those of the testbed's `run-client`.
pub fn run(sh: &Shell, flavour: Flavour, client: &str, options: &[&str]) -> Result<ExitCode> {
    let client =
        Path::new(client).canonicalize().with_context(|| format!("cannot find {client}"))?;
    let is_crate = client.join("Cargo.toml").is_file();
    ensure!(is_crate || client.is_file(), "{} has no Cargo.toml", client.display());
    let bus = build::driver(sh, flavour)?;
    build::programs(sh, &bus)?;
    let runner = files::cargo_output("tools/run-client")?;
    let image = if is_crate { package(sh, flavour, &client, &runner)? } else { client };
    let status = Command::new(runner).args([bus, image]).args(options).status()?;
    let code = status.code().with_context(|| format!("the testbed ended with {status}"))?;
    Ok(ExitCode::from(code as u8))
}

/// Builds the crate in `source` into its own `target/package[-checked]`, and returns the path of the driver there.
fn package(sh: &Shell, flavour: Flavour, source: &Path, runner: &Path) -> Result<PathBuf> {
    let cross = Cross::stage()?;
    let staged = stage(sh, source)?;
    let imports = files::target("cross/modelled.def");
    let names = cmd!(sh, "{runner} --imports").read()?;
    files::update(&imports, format!("LIBRARY ntoskrnl.exe\nEXPORTS\n{names}\n"))?;
    let (image, version) = cross.build_client(&staged, flavour.profile(), &imports)?;

    let package = source.join("target").join(flavour.package_folder());
    let driver = package.join(image.file_name().unwrap_or_default()).with_extension("sys");
    build::copy_driver(&image, &driver)?;
    inf::stamp_all(sh, source, &version, &package)?;
    eprintln!("Built {}", driver.display());
    Ok(driver)
}

/// The build rewrites its lock file, so it gets a copy of the manifest, with links to the rest.
fn stage(sh: &Shell, source: &Path) -> Result<PathBuf> {
    let name = source.file_name().context("the crate's folder has no name")?;
    // Cargo tells sources apart by their path and time, so two crates of one name must not share a place.
    let digest = BuildHasherDefault::<DefaultHasher>::default().hash_one(source);
    let staged = files::target("cross/clients").join(format!("{digest:016x}")).join(name);
    sh.remove_path(&staged)?;
    sh.create_dir(&staged)?;
    for path in sh.read_dir(source)? {
        let name = path.file_name().unwrap_or_default();
        if !NOT_LINKED.iter().any(|own| *own == name) {
            build::symlink(&path, staged.join(name))?;
        }
    }
    let manifest = sh.read_file(source.join("Cargo.toml"))?;
    files::update(&staged.join("Cargo.toml"), standing_alone(&manifest, source)?)?;
    // With our versions, the crate shares what the bus has compiled.
    let own = Some(source.join("Cargo.lock")).filter(|file| file.exists());
    let locked = sh.read_file(own.unwrap_or_else(|| files::root().join("Cargo.lock")))?;
    files::update(&staged.join("Cargo.lock"), without_stand_ins(&locked))?;
    Ok(staged)
}

/// Makes the manifest of the crate in `source` mean the same in a folder below another workspace.
fn standing_alone(manifest: &str, source: &Path) -> Result<String> {
    let source = source.to_str().filter(|path| !path.contains(['"', '\'', '\\']));
    let source = source.context("the crate's path must be UTF-8, with no quote or backslash")?;
    let is_root = manifest.lines().any(|line| line.trim_start().starts_with("[workspace"));
    let inherits = manifest.replace(' ', "").contains("workspace=true");
    ensure!(
        is_root || !inherits,
        "the crate inherits from a workspace: give it a Cargo.toml of its own"
    );
    let anchored = ['"', '\''].into_iter().fold(manifest.to_owned(), |text, quote| {
        text.replace(&format!("{quote}../"), &format!("{quote}{source}/../"))
    });
    Ok(if is_root { anchored } else { anchored + "\n[workspace]\n" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_manifest_keeps_its_meaning_elsewhere_or_is_refused() {
        let moved = |manifest| standing_alone(manifest, Path::new("/my/client")).ok();
        assert_eq!(
            moved("a.path = \"../a\"\nb.path = '../../b'\nc.path = \"c\"").unwrap(),
            "a.path = \"/my/client/../a\"\nb.path = '/my/client/../../b'\nc.path = \"c\"\n[workspace]\n"
        );
        let root = "a.workspace = true\n[workspace.dependencies]";
        assert_eq!(moved(root).unwrap(), root);
        assert_eq!(moved("a.workspace = true"), None);
        assert!(standing_alone("", Path::new("/it's")).is_err());
    }
}
