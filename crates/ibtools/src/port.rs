//! Naming a port on the command line.

use std::fmt;
use std::str::FromStr;

use anyhow::{Result, anyhow};
use ibal::{Guid, Instance, PortInfo};

use crate::parse;

/// A port as the user names it: by its place in `vstat`'s listing, or by its GUID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortName {
    Place { adapter: usize, number: u8 },
    Guid(Guid),
}

impl FromStr for PortName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (adapter, number) = text.split_once('/').unwrap_or(("0", text));
        let place = || {
            Some(Self::Place {
                adapter: adapter.trim().parse().ok()?,
                number: number.trim().parse().ok()?,
            })
        };
        let name = parse::guid(text).map(Self::Guid).or_else(place);
        name.ok_or("expected a port of the first adapter (1), HCA_IDX/PORT (0/1), or a port GUID as vstat prints it")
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
