//! What a program's machine boots with, and its form in the environment.

use std::env;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::Command;

use iba::roce::Settings;
use testbed::Machine;
use testbed::net::Interface;

use super::values::{self, Value};
use crate::{Error, Result};

const DRIVER: &str = "IBBUS_SYS";
const ADDRESS: &str = "IBBUS_ADDRESS";
const VALUES: &str = "IBBUS_VALUES";
const CAPTURE: &str = "IBBUS_CAPTURE";
const NO_DEBUGGER: &str = "IBBUS_NO_DEBUGGER";

/// What a program's machine boots with.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The path of `ibbus.sys`.
    pub driver: PathBuf,
    /// The RoCE port's address, which is one of the host's. Without it there is no such port.
    pub address: Option<Ipv4Addr>,
    /// Registry values. Of two with one name, the later counts.
    pub values: Vec<(String, Value)>,
    /// Whether `ibctl run` gets the RoCE port's packets.
    pub capture: bool,
    /// Whether the driver's debugger output goes to standard error.
    pub echo: bool,
}

fn variable(name: &str) -> Option<String> {
    env::var_os(name).map(|text| text.to_string_lossy().into_owned()).filter(|it| !it.is_empty())
}

/// Reads `NAME=NUMBER` or `NAME="TEXT"`.
fn parse_value(line: &str) -> Option<(String, Value)> {
    let (name, value) = line.split_once('=')?;
    let value = value.trim();
    let value = match (value.strip_prefix('"'), value.to_ascii_lowercase().strip_prefix("0x")) {
        (Some(quoted), _) => Value::Text(quoted.strip_suffix('"')?.into()),
        (_, Some(digits)) => Value::Number(u32::from_str_radix(digits, 16).ok()?),
        _ => Value::Number(value.parse().ok()?),
    };
    Some((name.trim().into(), value))
}

impl Plan {
    /// Whether the environment asks for a RoCE port, with a good address or a bad one.
    pub fn has_address_in_environment() -> bool {
        variable(ADDRESS).is_some()
    }

    /// The plan in the environment, with `driver` in place of `$IBBUS_SYS` if it is given.
    pub fn from_environment(driver: Option<PathBuf>) -> Result<Self> {
        let address = |text: String| match text.parse::<Settings>() {
            Ok(settings) => Ok(settings.address()),
            Err(cause) => Err(Error::Machine(format!("{ADDRESS} is `{text}`: {cause}"))),
        };
        let value = |line| {
            let expected = "which is neither NAME=NUMBER nor NAME=\"TEXT\"";
            parse_value(line).ok_or_else(|| {
                Error::Setting(format!("{VALUES} has the line `{line}`, {expected}"))
            })
        };
        let values = variable(VALUES).unwrap_or_default();
        let lines = values.lines().filter(|line| !line.trim().is_empty());
        Ok(Self {
            driver: driver.or(env::var_os(DRIVER).map(Into::into)).ok_or(Error::NoDriverFile)?,
            address: variable(ADDRESS).map(address).transpose()?,
            values: lines.map(value).collect::<Result<_>>()?,
            capture: variable(CAPTURE).is_some(),
            echo: variable(NO_DEBUGGER).is_none(),
        })
    }

    /// Puts the plan in a program's environment, in place of any that it would inherit.
    pub fn export(&self, program: &mut Command) -> Result<()> {
        let line = |(name, value): &(String, Value)| match value {
            Value::Number(number) => format!("{name}={number}"),
            Value::Text(text) => format!("{name}=\"{text}\""),
        };
        let lines = Vec::from_iter(self.values.iter().map(line));
        if lines.iter().any(|line| line.contains('\n')) {
            return Err(Error::InvalidArgument("a program's registry value must be one line"));
        }
        program.env(DRIVER, &self.driver).env(VALUES, lines.join("\n"));
        program.env(ADDRESS, self.address.map(|it| it.to_string()).unwrap_or_default());
        for (name, is_set) in [(CAPTURE, self.capture), (NO_DEBUGGER, !self.echo)] {
            program.env(name, if is_set { "1" } else { "" });
        }
        Ok(())
    }

    /// Boots a machine that has no network. It gives [`Error::Setting`] unless the driver takes every value.
    pub fn boot_alone(&self) -> Result<Machine> {
        values::boot(&self.driver, &self.values, |config| config.echo(self.echo))
    }

    /// Likewise, with a RoCE port on `address` of `interface`.
    pub fn boot_on(&self, address: Ipv4Addr, interface: Interface) -> Result<Machine> {
        // A raw socket would need root.
        let values = [&[("RoceUdpSend".into(), Value::Number(1))], &self.values[..]].concat();
        values::boot(&self.driver, &values, |config| {
            config.echo(self.echo).string("RoceAddress", &address.to_string()).interface(interface)
        })
    }
}
