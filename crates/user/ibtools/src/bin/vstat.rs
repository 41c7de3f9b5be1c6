//! Lists InfiniBand adapters and their ports.

use std::process::ExitCode;

use clap::Parser;
use ibtools::{DriverOptions, vstat};

/// List InfiniBand adapters and their ports
#[derive(Parser)]
#[command(name = "vstat", version, long_about = None)]
struct Arguments {
    #[command(flatten)]
    options: vstat::Options,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    driver: DriverOptions,
}

fn main() -> ExitCode {
    let Arguments { options, json, driver } = Arguments::parse();
    driver.run(|instance, out| vstat::run(instance, &options, json, out))
}
