//! `ibctl`: watches, inspects, disturbs and measures the stack.

mod bandwidth;
#[cfg(target_os = "linux")]
mod bridge;
mod capture;
mod diagnostics;
mod fabric;
mod job;
mod objects;
mod partition;
mod pingpong;
#[cfg(not(windows))]
mod reach;
mod remote;
mod roce;
mod script;
mod side;
mod strict;
mod subnet;
mod trace;
mod traffic;
mod watch;

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use clap::Subcommand;
use ibal::Instance;

pub use self::script::Script;
use crate::{parse, stop, vstat};

#[derive(Subcommand)]
enum Command {
    /// Run a program on a machine of its own, with a RoCE port on the host's sockets
    #[cfg(not(windows))]
    Run(crate::run::Options),
    /// Print PnP events: first what exists, then each change
    Watch(watch::Options),
    /// List adapters and ports, as vstat does
    Vstat(vstat::Options),
    /// Show the tree of objects in every process, with the state of each QP and region
    Objects,
    /// Show the memory that each process has taken, and its limits
    Usage,
    /// List the driver's live allocations by place in the source
    Leaks,
    /// Print the driver's trace, or change what it records
    Trace(trace::Options),
    /// Show how long each routine runs at dispatch level
    Budget,
    /// Count the management datagrams that each port has dropped, by cause
    Drops,
    /// Measure round trips of verified messages
    Pingpong(pingpong::Options),
    /// Measure the bandwidth of verified transfers
    Bw(bandwidth::Options),
    /// Show the RoCE port and its counters, or change its settings
    Roce(roce::Options),
    /// Unplug or plug in a port of a software adapter
    Port(fabric::PortOptions),
    /// Make the software switch and the RoCE port lose, duplicate, reorder or delay packets; with no option, make them stop
    Faults(fabric::FaultOptions),
    /// Switch the software adapters' search for bugs in programs on or off, or show its state
    Strict(strict::Options),
    /// Write the packets of the software switch and the RoCE port to a file or a pipe, for Wireshark
    Capture(capture::Options),
    /// Add or remove the child device of a partition
    Partition(partition::Options),
    /// Ask the subnet administrator for the path to a port
    Path(subnet::PathOptions),
    /// List the nodes of the subnet
    Nodes(subnet::SourcePort),
    /// List multicast groups, or join one
    Mcast(subnet::McastOptions),
    /// Let OpenSM and the Linux diagnostic programs use the ports, as if they were ibsim's
    #[cfg(target_os = "linux")]
    Bridge(bridge::Options),
}

/// What a command works with.
struct Context<'a> {
    instance: &'a Instance,
    json: bool,
    out: &'a mut dyn Write,
}

/// A command that goes on until it is stopped.
trait Follower {
    /// Reports what has happened, waiting up to `timeout` for each thing. Returns false once it has had enough.
    fn follow(&mut self, context: &mut Context<'_>, timeout: Duration) -> Result<bool>;

    /// Reports the rest.
    fn finish(mut self: Box<Self>, context: &mut Context<'_>) -> Result<()> {
        self.follow(context, stop::STEP).map(drop)
    }
}

/// When a [`Follower`] ends.
#[derive(clap::Args, Clone, Copy)]
#[command(about = None, long_about = None)]
struct Limit {
    /// Stop after this long, such as 5 or 500ms, instead of at Ctrl-C or after the last command
    #[arg(long, value_parser = parse::duration)]
    seconds: Option<Duration>,
}

impl Command {
    fn run(&self, context: &mut Context<'_>) -> Result<Option<(Box<dyn Follower>, Limit)>> {
        match self {
            #[cfg(not(windows))]
            Self::Run(_) => anyhow::bail!("`run` needs a process of its own"),
            Self::Watch(options) => {
                return Ok(Some((watch::start(context, options)?, options.limit)));
            }
            Self::Capture(options) => {
                return Ok(Some((capture::start(context, options)?, options.limit)));
            }
            #[cfg(target_os = "linux")]
            Self::Bridge(options) => {
                return Ok(Some((bridge::start(context, options)?, options.limit)));
            }
            Self::Trace(options) => {
                return Ok(trace::run(context, options)?.map(|follower| (follower, options.limit)));
            }
            Self::Vstat(options) => {
                vstat::run(context.instance, options, context.json, context.out)?
            }
            Self::Mcast(options) => return subnet::mcast(context, options),
            Self::Path(options) => subnet::path(context, options)?,
            Self::Nodes(source) => subnet::nodes(context, source)?,
            Self::Objects => objects::run(context)?,
            Self::Usage => diagnostics::usage(context)?,
            Self::Leaks => diagnostics::leaks(context)?,
            Self::Budget => diagnostics::budget(context)?,
            Self::Drops => diagnostics::drops(context)?,
            Self::Pingpong(options) => pingpong::run(context, options)?,
            Self::Bw(options) => bandwidth::run(context, options)?,
            Self::Roce(options) => roce::run(context, options)?,
            Self::Port(options) => fabric::port(context, options)?,
            Self::Faults(options) => fabric::faults(context, options)?,
            Self::Strict(options) => strict::run(context, options)?,
            Self::Partition(options) => partition::run(context, options)?,
        }
        Ok(None)
    }
}

impl Context<'_> {
    /// Prints one line, in whichever form was asked for.
    fn line(&mut self, text: std::fmt::Arguments<'_>, json: serde_json::Value) -> Result<()> {
        Ok(if self.json { writeln!(self.out, "{json}") } else { writeln!(self.out, "{text}") }?)
    }
}
