//! The compiler's Windows target library and its linker.

use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::files;

/// The only target that the driver is built for.
pub const TARGET: &str = "x86_64-pc-windows-msvc";

/// What it takes to build for [`TARGET`] on this machine.
pub struct Toolchain {
    /// A system root that holds the target's library.
    pub sysroot: PathBuf,
    /// `rust-lld`.
    pub linker: PathBuf,
}

impl Toolchain {
    /// Finds the target library, and fetches it if this machine does not have it yet.
    pub fn find(sh: &Shell) -> Result<Self> {
        let own = PathBuf::from(cmd!(sh, "rustc --print sysroot").read()?);
        let about = cmd!(sh, "rustc --version --verbose").read()?;
        let field = |name: &str| {
            about.lines().find_map(|line| line.strip_prefix(name)).context("unknown rustc")
        };
        let (host, version) = (field("host: ")?, field("release: ")?);
        let linker = own.join(format!("lib/rustlib/{host}/bin/rust-lld"));
        let has_target = |root: &PathBuf| root.join("lib/rustlib").join(TARGET).is_dir();
        if has_target(&own) {
            return Ok(Self { sysroot: own, linker });
        }

        let cached = files::cache()?.join(format!("rust-std-{version}"));
        let _only_fetcher = files::lock(&cached.with_added_extension("lock"))?;
        if has_target(&cached) {
            return Ok(Self { sysroot: cached, linker });
        }
        eprintln!("Fetching Rust's library for {TARGET}");
        let rustup = cmd!(sh, "rustup target add {TARGET}").quiet().ignore_stderr();
        if rustup.run().is_ok() {
            return Ok(Self { sysroot: own, linker });
        }
        let package = format!("rust-std-{TARGET}={version}");
        cmd!(sh, "micromamba create -qy --no-deps -c conda-forge -p {cached} {package}")
            .quiet()
            .run()
            .with_context(|| {
                format!(
                    "Rust's library for {TARGET} is missing, and neither rustup nor micromamba \
                     could fetch it. Install it with `rustup target add {TARGET}`"
                )
            })?;
        Ok(Self { sysroot: cached, linker })
    }
}
