//! What `pingpong` and `bw` share: two connected queue pairs, and messages that can be checked.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use ibal::{
    Access, CompletionQueue, CompletionStatus, Connection, Instance, LinkState, MemoryRegion,
    QpType, QueuePair, RemoteAddress, Segment, WorkCompletion, cm,
};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::port::{self, FoundPort, PortName};
use crate::stop::Stopped;
use crate::{parse, stop};

/// Successive messages start this far apart in the pattern, and repeat after `VARIANTS` of them.
const STRIDE: usize = 64;
const VARIANTS: usize = 251;

/// How long to poll for a completion before sleeping, and how long to wait for it in all.
const SPIN: Duration = Duration::from_micros(200);
const PATIENCE: Duration = Duration::from_secs(60);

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
    #[arg(short = 'n', long, default_value_t = 1000, value_parser = parse::count(1..=100_000_000))]
    pub iters: u32,
    /// The port that starts each exchange [default: the first]
    #[arg(long, value_name = "PORT")]
    from: Option<PortName>,
    /// The port that answers [default: the last]
    #[arg(long, value_name = "PORT")]
    to: Option<PortName>,
    /// Ask the subnet administrator for a path, and connect through the connection manager
    #[arg(long)]
    cm: bool,
}

impl Options {
    /// The message sizes to run, smallest first.
    pub fn sizes(&self, default: usize) -> Vec<usize> {
        if self.all {
            (1..=20).map(|power| 1 << power).collect()
        } else {
            vec![self.size.unwrap_or(default)]
        }
    }

    /// A bar on standard error, which is drawn only on a terminal.
    pub fn progress(&self, size: usize) -> Result<ProgressBar> {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len} {eta}")?;
        let bar = ProgressBar::new(self.iters.into())
            .with_style(style)
            .with_finish(ProgressFinish::AndClear);
        Ok(bar.with_message(format!("{size} bytes")))
    }

    /// Connects the two ports, with room on each side for `slots` messages of `size` bytes.
    pub fn connect(&self, instance: &Instance, size: usize, slots: usize) -> Result<[Side; 2]> {
        let ports = port::all(instance)?;
        let choose = |name: Option<PortName>, default: Option<&FoundPort>| match name {
            Some(name) => name.find(instance),
            None => Ok(default.ok_or(ibal::Error::NotLoaded)?.clone()),
        };
        let mut near = Side::new(instance, choose(self.from, ports.first())?, size, slots)?;
        let mut far = Side::new(instance, choose(self.to, ports.last())?, size, slots)?;
        if self.cm {
            connect_through_manager(instance, &mut near, &mut far)?;
            return Ok([near, far]);
        }
        for (this, peer) in [(&near, &far), (&far, &near)] {
            let connection = Connection::new(
                this.qp.endpoint(&this.port.info),
                peer.qp.endpoint(&peer.port.info),
            );
            // 4 ms, so that a run under injected loss is not spent waiting.
            this.qp.connect(&Connection { ack_timeout: 10, ..connection })?;
        }
        Ok([near, far])
    }
}

/// Whether a run that ended so has results to print: it is complete, or was stopped after it had `rows`.
pub fn has_results<Row>(ending: &Result<()>, rows: &[Row]) -> bool {
    !rows.is_empty() && ending.as_ref().err().is_none_or(anyhow::Error::is::<Stopped>)
}

fn connect_through_manager(instance: &Instance, near: &mut Side, far: &mut Side) -> Result<()> {
    /// From the range that is free for local use. The QP number keeps two runs apart.
    const SERVICES: u64 = 0x0200_6962_0000_0000;
    let (from, to) = (&near.port, &far.port);
    let administrator =
        instance.open_adapter(from.adapter)?.subnet_administrator(from.info.attr.number)?;
    let path = administrator.path_to_port(to.info.attr.guid)?;
    let path = path.with_context(|| {
        format!("there is no path from port {} to port {}", from.place, to.place)
    })?;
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

/// One end of the connection.
pub struct Side {
    pub port: FoundPort,
    pub qp: Arc<QueuePair>,
    /// If the connection manager has made the connection.
    pub connection: Option<cm::Connection>,
    cq: CompletionQueue,
    size: usize,
    /// Every message is a piece of this, on both sides.
    pattern: Vec<u8>,
    source: MemoryRegion,
    inbox: MemoryRegion,
    scratch: Vec<u8>,
}

impl Side {
    fn new(instance: &Instance, port: FoundPort, size: usize, slots: usize) -> Result<Self> {
        let state = port.info.attr.link_state;
        ensure!(
            state == LinkState::Active,
            "port {} is {state}, and must be PORT_ACTIVE",
            port.place
        );
        let adapter = instance.open_adapter(port.adapter)?;
        let depth = slots as u32 + 1;
        let (pd, cq) = (adapter.alloc_pd()?, adapter.create_cq(2 * depth)?);
        let qp =
            pd.qp(QpType::ReliableConnected, &cq).depth(depth, depth).segments(1, 1).create()?;
        let pattern = pattern(size + STRIDE * VARIANTS);
        let source = pd.register(pattern.len(), Access::RDMA_READ)?;
        source.write(0, &pattern);
        let inbox = pd.register(size * slots, Access::LOCAL_WRITE | Access::RDMA_WRITE)?;
        Ok(Self {
            port,
            qp: qp.into(),
            connection: None,
            cq,
            size,
            pattern,
            source,
            inbox,
            scratch: vec![0; size],
        })
    }

    /// The bytes of a message.
    pub fn message(&self, variant: usize) -> (Segment, RemoteAddress) {
        let start = variant % VARIANTS * STRIDE;
        (self.source.segment(start..start + self.size), self.source.remote(start))
    }

    /// A place for a message to arrive.
    pub fn slot(&self, slot: usize) -> (Segment, RemoteAddress) {
        let start = slot * self.size;
        (self.inbox.segment(start..start + self.size), self.inbox.remote(start))
    }

    /// Checks every byte of the message in a slot.
    pub fn verify(&mut self, slot: usize, variant: usize) -> Result<()> {
        self.inbox.read(slot * self.size, &mut self.scratch);
        compare(&self.pattern[variant % VARIANTS * STRIDE..][..self.size], &self.scratch)
    }

    /// The next completion, which must be a success.
    pub fn complete(&self) -> Result<WorkCompletion> {
        let start = Instant::now();
        let mut completion = self.cq.poll()?;
        while completion.is_none() && start.elapsed() < SPIN {
            completion = self.cq.poll()?;
        }
        while completion.is_none() && start.elapsed() < PATIENCE {
            stop::check()?;
            completion = self.cq.wait(stop::STEP)?;
        }
        let place = self.port.place;
        let completion = completion
            .with_context(|| format!("nothing completed on port {place} within {PATIENCE:?}"))?;
        match completion.status {
            CompletionStatus::Success => Ok(completion),
            status => bail!("message {} on port {place} ended with {status}", completion.wr_id),
        }
    }
}

/// Bytes with no short period, so that data from a wrong place cannot pass for right.
fn pattern(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

fn compare(sent: &[u8], received: &[u8]) -> Result<()> {
    if sent != received {
        let offset =
            sent.iter().zip(received).take_while(|(sent, received)| sent == received).count();
        bail!("the payload differs from what was sent, first at byte {offset}");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flipped_bit_and_a_stale_message_are_both_caught() {
        let pattern = pattern(1000 + STRIDE);
        let mut received = pattern[..1000].to_vec();
        assert!(compare(&pattern[..1000], &received).is_ok());
        assert!(compare(&pattern[STRIDE..][..1000], &received).is_err());
        received[777] ^= 1;
        assert!(
            compare(&pattern[..1000], &received).unwrap_err().to_string().ends_with("byte 777")
        );
    }
}
