//! `cargo xtask soak`: the ordinary soak test, for as long as asked.

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::build::{self, DRIVER_VARIABLE, Flavour};

/// Soaks the checked driver, whose assertions and guard bytes see more.
pub fn run(sh: &Shell, seconds: &str) -> Result<()> {
    let seconds: std::num::NonZeroU32 =
        seconds.parse().with_context(|| format!("`{seconds}` is not a number of seconds"))?;
    cmd!(sh, "cargo test --workspace --quiet --test=endurance -- --nocapture memory_stays_flat")
        .env(DRIVER_VARIABLE, build::driver(sh, Flavour::Checked)?)
        .env("IBBUS_SOAK_SECONDS", seconds.to_string())
        .quiet()
        .run()?;
    Ok(())
}
