//! `ibctl port` and `ibctl faults`.

use anyhow::{Result, bail};
use ibal::{Adapter, Faults, Instance, Status};
use serde_json::json;

use super::Context;
use crate::parse;
use crate::port::PortAction;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Cable {
    Down,
    Up,
}

#[derive(clap::Args)]
pub struct PortOptions {
    #[command(flatten)]
    cable: PortAction<Cable>,
}

#[derive(clap::Args)]
pub struct FaultOptions {
    /// Packets that are lost
    #[arg(long, value_name = "PERCENT", default_value = "0", value_parser = parse::rate)]
    loss: u32,
    /// Packets that arrive twice
    #[arg(long, value_name = "PERCENT", default_value = "0", value_parser = parse::rate)]
    duplicate: u32,
    /// Packets that arrive after a later one
    #[arg(long, value_name = "PERCENT", default_value = "0", value_parser = parse::rate)]
    reorder: u32,
    /// The same seed and packets, in the same order, give the same faults
    #[arg(long, default_value = "1", value_parser = parse::number::<u64>)]
    seed: u64,
}

pub fn port(context: &mut Context<'_>, PortOptions { cable }: &PortOptions) -> Result<()> {
    let port = cable.port.find(context.instance)?;
    let (guid, up) = (port.info.attr.guid, cable.action == Cable::Up);
    match context.instance.set_link(guid, up) {
        Err(error) if error.status() == Some(Status::Unsupported) => {
            bail!("port {} is not on a software adapter", port.place)
        }
        result => result?,
    }
    let state = if up { "plugged in" } else { "unplugged" };
    context.line(
        format_args!("port {} is {state}", port.place),
        json!({"port_guid": guid.to_string(), "up": up}),
    )
}

pub fn faults(context: &mut Context<'_>, options: &FaultOptions) -> Result<()> {
    let FaultOptions { loss, duplicate, reorder, seed } = *options;
    let faults = Faults { seed, loss, duplication: duplicate, reordering: reorder };
    on_software_adapter(context.instance, |adapter| adapter.set_faults(faults))?;
    let [loss, duplicate, reorder] =
        [loss, duplicate, reorder].map(|rate| f64::from(rate) / f64::from(Faults::ALWAYS / 100));
    context.line(
        format_args!("the switch loses {loss}%, duplicates {duplicate}% and reorders {reorder}% of packets (seed {seed})"),
        json!({"loss": loss, "duplicate": duplicate, "reorder": reorder, "seed": seed}),
    )
}

/// Runs `control` on the first adapter that supports it. All software adapters share one switch.
pub fn on_software_adapter<T>(
    instance: &Instance,
    control: impl Fn(&Adapter) -> ibal::Result<T>,
) -> Result<T> {
    for guid in instance.adapters()? {
        match control(&instance.open_adapter(guid)?) {
            Err(error) if error.status() == Some(Status::Unsupported) => {}
            Err(error) if error.status() == Some(Status::ResourceBusy) => {
                bail!("another capture is running")
            }
            result => return Ok(result?),
        }
    }
    bail!("this needs a software adapter, and there is none")
}
