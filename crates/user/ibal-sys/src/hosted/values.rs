//! Registry values for a machine. The driver itself judges them, so there is no second list of its settings.

use std::path::Path;
use std::sync::mpsc;

use testbed::{Config, Machine};

use crate::{Error, Result};

/// A registry value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    /// `REG_DWORD`.
    Number(u32),
    /// `REG_SZ`.
    Text(String),
}

/// Boots `driver` with `values`, and with what `adjust` adds. Of two values with one name, the later counts.
///
/// It gives [`Error::Setting`] if the driver ignores a value, or never asks for it.
pub fn boot(
    driver: &Path,
    values: &[(String, Value)],
    adjust: impl FnOnce(Config) -> Config,
) -> Result<Machine> {
    let config = values.iter().fold(Config::new(driver), |config, (name, value)| match value {
        Value::Number(number) => config.dword(name, *number),
        Value::Text(text) => config.string(name, text),
    });
    let (sender, queries) = mpsc::channel();
    let machine = Machine::boot(&adjust(config).report_registry_queries(sender));
    let machine = machine.map_err(|cause| Error::Boot(driver.into(), cause))?;
    let problem = (machine.debugger_output().lines().find_map(ignored))
        .or_else(|| unknown(values, queries.try_iter().collect()));
    problem.map_or(Ok(machine), |problem| Err(Error::Setting(problem)))
}

/// Rewords a line of the trace, if it reports a registry value.
fn ignored(line: &str) -> Option<String> {
    let (_, report) = line.split_once("!ERROR!: ")?;
    let (value, reason) = report.rsplit_once(" is ignored: ")?;
    value.contains("registry value ").then(|| format!("{value} is wrong: {reason}"))
}

/// Describes the first of `values` that is not among the `known` ones, which the driver has asked for.
fn unknown(values: &[(String, Value)], mut known: Vec<String>) -> Option<String> {
    known.sort();
    known.dedup();
    let is_known = |name: &str| known.iter().any(|it| it.to_lowercase() == name.to_lowercase());
    let (name, _) = values.iter().find(|(name, _)| !is_known(name))?;
    let distance =
        |known: &&String| strsim::osa_distance(&known.to_lowercase(), &name.to_lowercase());
    let mut message = format!("the driver reads no setting {name}");
    if let Some(nearest) = known.iter().min_by_key(distance) {
        message += &format!("; the nearest is {nearest}\nIt reads {}.", known.join(", "));
    }
    if name.contains('\\') {
        message += "\nIt reads a subkey only if StaticChild names it.";
    }
    Some(message)
}
