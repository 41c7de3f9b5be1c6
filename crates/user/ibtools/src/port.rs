//! Naming a port on the command line.

use std::fmt;
use std::str::FromStr;

use anyhow::{Result, anyhow};
use clap::error::ErrorKind;
use clap::{Arg, ArgMatches, Command, ValueEnum};
use ibal::{Guid, Instance, PortInfo};

use crate::parse;

/// A port as the user names it: by its place in `vstat`'s listing, or by its GUID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortName {
    Place { adapter: usize, number: u8 },
    Guid(Guid),
}

impl PortName {
    /// Whether `text` is meant as a GUID. A number of up to five digits is a port's, or a LID.
    pub fn is_guid(text: &str) -> bool {
        let digits = text.trim().trim_start_matches("0x").trim_start_matches("0X");
        !digits.contains('/') && digits.len() > 5
    }
}

impl FromStr for PortName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const EXPECTED: &str =
            "expected a port of the first adapter (1), HCA_IDX/PORT (0/1), or a port GUID";
        if Self::is_guid(text) {
            return text
                .parse()
                .map(Self::Guid)
                .map_err(|cause| format!("{EXPECTED}, but {cause}"));
        }
        let (adapter, number) = text.split_once('/').unwrap_or(("0", text));
        match (parse::number(adapter), parse::number(number)) {
            (Ok(adapter), Ok(number)) => Ok(Self::Place { adapter, number }),
            _ => Err(EXPECTED.into()),
        }
    }
}

impl fmt::Display for PortName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Place { adapter, number } => write!(f, "{adapter}/{number}"),
            Self::Guid(guid) => guid.fmt(f),
        }
    }
}

/// Two arguments in either order: what to do, and to which port.
pub struct PortAction<A> {
    pub action: A,
    pub port: PortName,
}

impl<A: ValueEnum> PortAction<A> {
    fn actions() -> String {
        let values = A::value_variants().iter().filter_map(A::to_possible_value);
        values.map(|value| format!("`{}`", value.get_name())).collect::<Vec<_>>().join(" or ")
    }
}

impl<A: ValueEnum> clap::Args for PortAction<A> {
    fn augment_args(command: Command) -> Command {
        let action = format!("{}, before or after the port", Self::actions());
        let port = "A port of the first adapter, HCA_IDX/PORT, or a port GUID";
        command.args([
            Arg::new("ACTION").required(true).help(action),
            Arg::new("PORT").required(true).help(port),
        ])
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<A: ValueEnum> clap::FromArgMatches for PortAction<A> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let refuse = |text: String| clap::Error::raw(ErrorKind::InvalidValue, text + "\n");
        let [first, second] = ["ACTION", "PORT"]
            .map(|id| matches.get_one::<String>(id).map_or("", |word| word.trim()));
        let (action, port) = match [first, second].map(|word| A::from_str(word, true)) {
            [Ok(action), _] => (action, second),
            [_, Ok(action)] => (action, first),
            _ => return Err(refuse(format!("expected {} with a port", Self::actions()))),
        };
        let invalid = |reason| refuse(format!("invalid value '{port}' for '<PORT>': {reason}"));
        Ok(Self { action, port: port.parse().map_err(invalid)? })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

/// A port that is present.
#[derive(Clone)]
pub struct FoundPort {
    pub place: PortName,
    pub adapter: Guid,
    pub info: PortInfo,
}

/// Every port of every adapter, in `vstat`'s order.
pub fn all(instance: &Instance) -> Result<Vec<FoundPort>> {
    let mut ports = Vec::new();
    for (index, adapter) in instance.adapters()?.into_iter().enumerate() {
        for info in instance.open_adapter(adapter)?.query()?.ports {
            ports.push(FoundPort {
                place: PortName::Place { adapter: index, number: info.attr.number.get() },
                adapter,
                info,
            });
        }
    }
    Ok(ports)
}

impl PortName {
    /// The port, or an error that lists those there are.
    pub fn find(self, instance: &Instance) -> Result<FoundPort> {
        let ports = all(instance)?;
        let found =
            ports.iter().find(|port| self == port.place || self == Self::Guid(port.info.attr.guid));
        found.cloned().ok_or_else(|| {
            let names: Vec<_> = ports
                .iter()
                .map(|port| format!("{} ({})", port.place, port.info.attr.guid))
                .collect();
            anyhow!("there is no port {self}; the ports are {}", names.join(", "))
        })
    }
}
