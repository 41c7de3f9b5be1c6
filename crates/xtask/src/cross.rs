//! Builds kernel code for Windows on a host that has no WDK.
//!
//! That takes patched build dependencies, and a patch rewrites the lock file. So the build runs in
//! `target/cross`, a copy of the root manifest with links to the sources beside it.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::toolchain::{TARGET, Toolchain};
use crate::{bindings, files};

/// What the staged workspace links to.
const SOURCES: [&str; 7] =
    ["build.rs", "complib-kmode", "crates", "debugger", "driver", "inf", "samples"];

/// The build dependencies that `cross/stand_in.rs` replaces, with versions that their users accept.
const STAND_INS: [(&str, &str); 3] =
    [("wdk-build", "0.6.0"), ("tracing", "0.1.99"), ("tracing-subscriber", "0.3.99")];

/// The import lists, from the top of the checkout.
const IMPORT_LISTS: [&str; 6] = [
    "driver/ntoskrnl.def",
    "driver/hal.def",
    "driver/cng.def",
    "driver/netio.def",
    "crates/xtask/cross/wdfldr.def",
    "crates/xtask/cross/rpcrt4.def",
];

/// The source of `FxDriverEntry`, from the top of the checkout.
pub const ENTRY_STUB: &str = "crates/xtask/cross/entry.rs";

/// `wdk-build`'s options for a KMDF driver, and `/RELEASE` for the checksum that the kernel checks.
/// The versions and section flags are what `link.exe` gives a driver. To lld, `P` means not paged.
const LINK_OPTIONS: [&str; 15] = [
    "/DRIVER",
    "/NODEFAULTLIB",
    "/SUBSYSTEM:NATIVE,10.0",
    "/OSVERSION:10.0",
    "/SECTION:.text,ERP",
    "/SECTION:.rdata,RP",
    "/SECTION:.data,RWP",
    "/SECTION:.pdata,RP",
    "/ENTRY:FxDriverEntry",
    "/NXCOMPAT",
    "/DYNAMICBASE",
    "/INTEGRITYCHECK",
    "/MANIFEST:NO",
    "/OPT:REF,ICF",
    "/RELEASE",
];

/// The root manifest's two profiles, for a client that has its own manifest.
const CLIENT_PROFILES: [&str; 7] = [
    "profile.release.debug=true",
    "profile.release.panic='abort'",
    "profile.checked.inherits='dev'",
    "profile.checked.opt-level=1",
    "profile.checked.debug=true",
    "profile.checked.panic='abort'",
    "profile.dev.package.'*'.debug=false",
];

/// Cargo prefers a locked release to a patch of another version, so this unlocks those in a lock file.
pub fn without_stand_ins(locked: &str) -> String {
    let is_patched = |entry: &&str| {
        STAND_INS.iter().any(|(name, _)| entry.contains(&format!("name = \"{name}\"\n")))
    };
    Vec::from_iter(locked.split("\n\n").filter(|entry| !is_patched(entry))).join("\n\n")
}

/// The staged workspace, up to date and locked against other runs of xtask.
pub struct Cross {
    sh: Shell,
    folder: PathBuf,
    toolchain: Toolchain,
    _lock: File,
}

impl Cross {
    /// Brings `target/cross` up to date, touching only what has changed.
    pub fn stage() -> Result<Self> {
        ensure!(cfg!(unix), "on Windows, build the driver with the WDK: run `cargo make`");
        let folder = files::target("cross");
        let _lock = files::lock(&folder.join("lock"))?;
        let sh = Shell::new()?;
        sh.change_dir(&folder);
        let cross = Self { toolchain: Toolchain::find(&sh)?, sh, folder, _lock };
        cross.stage_manifests()?;
        bindings::stage(&cross.sh, &cross.folder.join("bindings"))?;
        cross.stage_config()?;
        Ok(cross)
    }

    /// Builds the driver `package`, and returns the path of its image. The PDB is beside that.
    pub fn build(&self, package: &str, profile: &str) -> Result<PathBuf> {
        self.link_driver(self.cargo("rustc", package, profile), &IMPORT_LISTS)?;
        Ok(self.image(&package.replace('-', "_"), profile))
    }

    /// Builds the driver in `folder`, a workspace below the staged one, which may also import what the list `imports`
    /// names. Returns the path of its image, and its version.
    pub fn build_client(
        &self,
        folder: &Path,
        profile: &str,
        imports: &Path,
    ) -> Result<(PathBuf, String)> {
        let patches = STAND_INS.map(|(name, _)| {
            format!("patch.crates-io.{name}.path={:?}", self.folder.join("stand-ins").join(name))
        });
        let settings = patches.into_iter().chain(CLIENT_PROFILES.map(String::from));
        let mut options = Vec::from_iter(settings.map(|setting| format!("--config={setting}")));
        options.push(format!("--manifest-path={}", folder.join("Cargo.toml").display()));

        let (options, format) = (&options, "--format={lib} {p}");
        let about = cmd!(self.sh, "cargo tree {options...} --depth=0 {format}").quiet().read();
        let about = about.ok().context("cargo cannot read the client's crate")?;
        let [library, package, version, ..] = about.split_whitespace().collect::<Vec<_>>()[..]
        else {
            bail!("the client's crate has no library")
        };
        let cargo = self.cargo("rustc", package, profile).args(options);
        let imports = imports.to_str().context("the checkout's path is not UTF-8")?;
        // Cargo puts no hash in a DLL's name, so it would take one crate's image for that of another of the same name.
        let image = self.image(library, profile);
        let linked = image.with_file_name(format!("deps/{library}.dll"));
        self.sh.remove_path(&linked)?;
        let built = self.link_driver(
            cargo.arg("--crate-type=cdylib"),
            &[&IMPORT_LISTS[..], &[imports]].concat(),
        );
        self.sh.remove_path(&linked)?;
        built?;
        let numbers = version.trim_start_matches('v').split(['-', '+']).next().unwrap_or_default();
        Ok((image, numbers.into()))
    }

    fn link_driver(&self, cargo_rustc: Cmd<'_>, import_lists: &[&str]) -> Result<()> {
        let inputs = self.link_inputs(import_lists, ENTRY_STUB)?;
        let arguments = (LINK_OPTIONS.into_iter().map(String::from).chain(inputs))
            .map(|argument| format!("-Clink-arg={argument}"));
        cargo_rustc
            .args(["--lib", "--"])
            .args(arguments)
            .run()
            .ok()
            .context("the driver did not build")
    }

    fn image(&self, library: &str, profile: &str) -> PathBuf {
        self.folder.join(format!("target/{TARGET}/{profile}/{library}.dll"))
    }

    /// Runs clippy on `package` and on every workspace crate that it uses.
    pub fn clippy(&self, package: &str, profile: &str) -> Result<()> {
        Ok(self.cargo("clippy", package, profile).args(["--", "-Dwarnings"]).run()?)
    }

    /// Compiles start-up code with `compiler`, which is rustc or clippy's driver.
    pub fn compile_stub(&self, compiler: &str, source: &str, object: &Path) -> Result<()> {
        let sysroot = &self.toolchain.sysroot;
        cmd!(self.sh, "{compiler} {source} --edition=2024 --crate-type=lib --emit=obj")
            .args(["-O", "-Cpanic=abort", "-Dwarnings", "--target", TARGET])
            .args([Path::new("--sysroot"), sysroot, Path::new("-o"), object])
            .quiet()
            .run()?;
        Ok(())
    }

    /// A cargo command for `package` and the Windows target.
    pub fn cargo(&self, command: &str, package: &str, profile: &str) -> Cmd<'_> {
        cmd!(self.sh, "cargo {command} --package {package} --profile {profile}")
            .args(["--target", TARGET, "--target-dir", "target"])
            // These would replace the staged flags, and are meant for the host.
            .env_remove("RUSTFLAGS")
            .env_remove("CARGO_ENCODED_RUSTFLAGS")
            .quiet()
    }

    fn stage_manifests(&self) -> Result<()> {
        #[cfg(unix)]
        for name in SOURCES.into_iter().filter(|name| !self.folder.join(name).is_symlink()) {
            std::os::unix::fs::symlink(Path::new("../..").join(name), self.folder.join(name))?;
        }
        let mut manifest = self.sh.read_file(files::root().join("Cargo.toml"))?;
        manifest += "\n[patch.crates-io]\n";
        for (name, version) in STAND_INS {
            manifest += &format!("{name} = {{ path = \"stand-ins/{name}\" }}\n");
            let stand_in = format!(
                r#"[package]
name = "{name}"
version = "{version}"
edition = "2024"

[lib]
path = "../../crates/xtask/cross/stand_in.rs"

[features]
env-filter = []
nightly = []
std = []
"#
            );
            files::update(&self.folder.join(format!("stand-ins/{name}/Cargo.toml")), stand_in)?;
        }
        files::update(&self.folder.join("Cargo.toml"), manifest)?;

        let lock_file = files::root().join("Cargo.lock");
        if files::copy(&lock_file, &self.folder.join("Cargo.lock.original"))? {
            let unlocked = without_stand_ins(&self.sh.read_file(lock_file)?);
            files::update(&self.folder.join("Cargo.lock"), unlocked)?;
        }
        Ok(())
    }

    /// The two tables named for `links` keys replace the build scripts of `wdk-sys` and `wdk`.
    fn stage_config(&self) -> Result<()> {
        let Toolchain { sysroot, linker } = &self.toolchain;
        let bindings = self.folder.join("bindings");
        let config = format!(
            r#"[target.{TARGET}]
linker = {linker:?}
rustflags = ["--sysroot", {sysroot:?}]

[target.{TARGET}.wdk]
rustc-cfg = ['driver_model__driver_type="KMDF"']
rustc-env = {{ OUT_DIR = {bindings:?} }}

[target.{TARGET}.wdk-sys]
rustc-cfg = ['driver_model__driver_type="KMDF"']
"#
        );
        files::update(&self.folder.join(".cargo/config.toml"), config)?;
        Ok(())
    }

    /// Makes the import libraries and the start-up code, and gives the linker's arguments for them.
    /// Their folder is named for their sources, so that a change reaches cargo as a new argument.
    pub fn link_inputs(&self, lists: &[&str], startup: &str) -> Result<Vec<String>> {
        let mut hasher = DefaultHasher::new();
        for source in lists.iter().chain([&startup]) {
            self.sh.read_file(source)?.hash(&mut hasher);
        }
        let folder = self.sh.create_dir(format!("link/{:016x}", hasher.finish()))?;
        let mut arguments = vec![format!("/LIBPATH:{}", folder.display())];
        for list in lists {
            let name = Path::new(list).file_name().context("an import list has no name")?;
            let library = folder.join(name).with_extension("lib");
            if !library.exists() {
                let linker = &self.toolchain.linker;
                cmd!(self.sh, "{linker} -flavor link /lib /machine:x64 /def:{list} /out:{library}")
                    .quiet()
                    .run()?;
            }
            arguments.push(library.display().to_string());
        }
        let stub = folder.join("entry.obj");
        if !stub.exists() {
            self.compile_stub("rustc", startup, &stub)?;
        }
        arguments.push(stub.display().to_string());
        Ok(arguments)
    }
}
