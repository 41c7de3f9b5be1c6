//! What `pingpong` and `bw` share: their options, and two queue pairs that are connected within the program.

use std::net::SocketAddr;

use anyhow::{Context as _, Result, ensure};
use ibal::mad::sa::PathRecord;
use ibal::{Connection, GlobalRoute, Instance, cm};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::job::{ITERATIONS, Job, Kind};
use super::remote;
use super::side::Side;
use crate::port::{self, FoundPort, PortName};
use crate::stop::Stopped;
use crate::{parse, stop};

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
#[group(id = "traffic")]
pub struct Options {
    /// Bytes in a message, such as 64 or 4K [default: 64 for pingpong, 64K for bw]
    #[arg(short, long, value_parser = parse::size)]
    size: Option<usize>,
    /// Run every power of two from 2 bytes to 1M
    #[arg(short, long, conflicts_with = "size")]
    all: bool,
    /// Messages of each size, such as 20 or 1k
    #[arg(short = 'n', long, default_value_t = 1000, value_parser = parse::count(ITERATIONS))]
    pub iters: u32,
    /// The port that starts each exchange [default: the first InfiniBand port]
    #[arg(long, value_name = "PORT")]
    from: Option<PortName>,
    /// The port that answers [default: the last of the same kind]
    #[arg(long, value_name = "PORT")]
    to: Option<PortName>,
    /// Ask the subnet administrator for a path, and connect through the connection manager
    #[arg(long)]
    cm: bool,
    /// Serve one client, which chooses the parameters [default: every address, port 18515]
    #[arg(long, value_name = "[ADDRESS][:PORT]", num_args = 0..=1, default_missing_value = "")]
    #[arg(value_parser = remote::listen_address)]
    #[arg(conflicts_with_all = ["size", "all", "iters", "from", "to", "cm", "connect"])]
    pub listen: Option<SocketAddr>,
    /// Measure against a server that listens there
    #[arg(long, value_name = "ADDRESS[:PORT]", value_parser = remote::peer_address)]
    #[arg(conflicts_with_all = ["from", "to"])]
    pub connect: Option<SocketAddr>,
}

impl Options {
    /// Whether the other end is another program.
    #[cfg(not(windows))]
    pub fn is_remote(&self) -> bool {
        self.listen.or(self.connect).is_some()
    }

    /// What is to be measured.
    pub fn job(&self, kind: Kind, default_size: usize, depth: u32) -> Job {
        let size = self.size.unwrap_or(default_size);
        let sizes = if self.all { 2..=1 << 20 } else { size..=size };
        Job { kind, sizes, iters: self.iters, depth }
    }

    /// A bar on standard error, which is drawn only on a terminal.
    pub fn progress(&self, size: usize) -> Result<ProgressBar> {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len} {eta}")?;
        let bar = ProgressBar::new(self.iters.into())
            .with_style(style)
            .with_finish(ProgressFinish::AndClear);
        Ok(bar.with_message(format!("{size} bytes")))
    }

    /// The two ports. A default is of the same kind as the port that is named, or else InfiniBand if there is any.
    fn ports(&self, instance: &Instance) -> Result<[FoundPort; 2]> {
        let find = |name: Option<PortName>| name.map(|name| name.find(instance)).transpose();
        let (from, to, mut ports) = (find(self.from)?, find(self.to)?, port::all(instance)?);
        let named = from.as_ref().or(to.as_ref());
        let is_roce = named.map_or(ports.iter().all(FoundPort::is_roce), FoundPort::is_roce);
        ports.retain(|port| port.is_roce() == is_roce);
        let both = from.or(ports.first().cloned()).zip(to.or(ports.pop()));
        let (from, to) = both.ok_or(ibal::Error::NotLoaded)?;
        ensure!(
            from.is_roce() == to.is_roce(),
            "ports {} and {} cannot reach each other: one is a RoCE port, and the other InfiniBand",
            from.place,
            to.place
        );
        Ok([from, to])
    }

    /// Connects the two ports, with room on each side for `slots` messages of `size` bytes.
    pub fn connect_here(
        &self,
        instance: &Instance,
        size: usize,
        slots: usize,
    ) -> Result<[Side; 2]> {
        let [from, to] = self.ports(instance)?;
        let mut near = Side::new(instance, from, size, slots, size * slots)?;
        let mut far = Side::new(instance, to, size, slots, size * slots)?;
        if self.cm {
            connect_through_manager(instance, &mut near, &mut far)?;
            return Ok([near, far]);
        }
        for (this, peer) in [(&near, &far), (&far, &near)] {
            let connection = Connection::new(
                this.qp.endpoint(&this.port.info),
                peer.qp.endpoint(&peer.port.info),
            );
            let [own, other] = [this, peer].map(|side| port::address(&side.port.info));
            let grh =
                own.zip(other).map(|(own, other)| GlobalRoute::between(own.into(), other.into()));
            // 4 ms, so that a run under injected loss is not spent waiting.
            this.qp.connect(&Connection { ack_timeout: 10, grh, ..connection })?;
        }
        Ok([near, far])
    }
}

/// Whether a run that ended so has results to print: it is complete, or was stopped after it had `rows`.
pub fn has_results<Row>(ending: &Result<()>, rows: &[Row]) -> bool {
    !rows.is_empty() && ending.as_ref().err().is_none_or(anyhow::Error::is::<Stopped>)
}

fn path(instance: &Instance, from: &FoundPort, to: &FoundPort) -> Result<PathRecord> {
    if let Some((local, remote)) = port::address(&from.info).zip(port::address(&to.info)) {
        return Ok(instance.route(Some(local.into()), remote.into())?.path);
    }
    let administrator =
        instance.open_adapter(from.adapter)?.subnet_administrator(from.info.attr.number)?;
    let path = administrator.path_to_port(to.info.attr.guid)?;
    path.with_context(|| format!("there is no path from port {} to port {}", from.place, to.place))
}

fn connect_through_manager(instance: &Instance, near: &mut Side, far: &mut Side) -> Result<()> {
    /// From the range that is free for local use. The QP number keeps two runs apart.
    const SERVICES: u64 = 0x0200_6962_0000_0000;
    let (from, to) = (&near.port, &far.port);
    let path = path(instance, from, to)?;
    let id = SERVICES | u64::from(far.qp.number());
    let listener =
        cm::Listener::bind(instance, cm::Service { port: Some(to.info.attr.guid), ..id.into() })?;
    // A quarter of a second, so that a run under injected loss is not spent waiting.
    let options = cm::Options { response_timeout: 16, ..Default::default() };
    let (client, server) = std::thread::scope(|scope| {
        let client =
            scope.spawn(|| cm::Connection::connect_with(near.qp.clone(), &path, id, &options));
        let mut server = None;
        while server.is_none() && !client.is_finished() {
            let request = listener.next(stop::STEP).transpose();
            server = request.map(|request| request?.accept(far.qp.clone(), &options));
        }
        (client.join().expect("connecting does not panic"), server.transpose())
    });
    (far.connection, near.connection) = (server?, Some(client?));
    Ok(())
}
