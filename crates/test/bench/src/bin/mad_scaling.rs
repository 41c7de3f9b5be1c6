//! The cost of a MAD with 100,000 sends outstanding, over that with 10,000.
//!
//! The number outstanding is held steady. Of the sends that end, a third each are answered, are cancelled and
//! time out; the first two are picked at random. The cost is the processor time of all threads.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use access_layer::AccessLayer;
use access_layer::mad::*;
use anyhow::{Context, Result, ensure};
use complib_kmode::host::passive;
use complib_kmode::mem::Arc;
use cpu_time::ProcessTime;
use iba::mad::{Class, Header, Mad, Method};
use iba::verbs::CompletionStatus::{self, Canceled, Success, TimeoutRetryErr};
use soft_hca::Fabric;

const CLASS: Class = Class(0x0C);
/// Rounds between two waits for the reports. Their packets fit the receive queues.
const BATCH: usize = 100;
const BATCHES: usize = 100;
const PATIENCE: Duration = Duration::from_secs(60);
const NEVER: Retry = Retry::new(Duration::from_secs(3600), 0);
const AT_ONCE: Retry = Retry::new(Duration::from_micros(100), 0);

struct Load {
    client: Arc<Agent>,
    server: Arc<Agent>,
    to_client: Address,
    to_server: Address,
    /// The transaction ID of each request that reaches the server.
    arrivals: Receiver<u64>,
    reports: (Sender<CompletionStatus>, Receiver<CompletionStatus>),
    /// The ID of each send that waits, and its transaction ID on the wire.
    waiting: Vec<(SendId, u64)>,
    sent: u64,
    random: fastrand::Rng,
}

fn mad(method: Method, transaction_id: u64) -> Mad {
    let mut mad = Mad { header: Header::new(CLASS, 1, method, 0x10), ..Mad::default() };
    mad.header.transaction_id.set(transaction_id);
    mad
}

impl Load {
    fn open(ports: &[(Arc<Port>, Address)]) -> Result<Self> {
        let ((arrived, arrivals), claim) = (channel(), Claim::new(CLASS, 1, &[Method::GET]));
        let note =
            move |_: &_, it: Incoming| _ = arrived.send(it.mad().header.transaction_id.get());
        Ok(Self {
            client: ports[0].0.open(Interface::General, Mode::Default, None, |_, _| {})?,
            server: ports[1].0.open(Interface::General, Mode::Default, Some(claim), note)?,
            to_client: ports[0].1,
            to_server: ports[1].1,
            arrivals,
            reports: channel(),
            waiting: Vec::new(),
            sent: 0,
            random: fastrand::Rng::with_seed(1),
        })
    }

    /// Sends `count` requests, and gives them once they have arrived, which they do in order.
    fn ask(&mut self, count: usize, retry: Retry) -> Result<Vec<(SendId, u64)>> {
        let ids = (0..count).map(|_| {
            self.sent += 1;
            let request =
                Outgoing::new(&mad(Method::GET, self.sent), Destination::Port(self.to_server))?;
            let report = self.reports.0.clone();
            Ok(Agent::send(&self.client, request.awaiting(retry), move |it| {
                _ = report.send(it.status)
            })?)
        });
        let ids = ids.collect::<Result<Vec<_>>>()?;
        ids.into_iter().map(|id| Ok((id, self.arrivals.recv_timeout(PATIENCE)?))).collect()
    }

    fn add(&mut self, count: usize) -> Result<()> {
        let new = self.ask(count, NEVER)?;
        self.waiting.extend(new);
        Ok(())
    }

    fn pick(&mut self) -> (SendId, u64) {
        self.waiting.swap_remove(self.random.usize(..self.waiting.len()))
    }

    fn batch(&mut self) -> Result<()> {
        self.add(2 * BATCH)?;
        self.ask(BATCH, AT_ONCE)?;
        for _ in 0..BATCH {
            let ((cancelled, _), (_, answered)) = (self.pick(), self.pick());
            self.client.cancel(cancelled)?;
            let response = mad(Method::GET_RESPONSE, answered);
            Agent::send(
                &self.server,
                Outgoing::new(&response, Destination::Port(self.to_client))?,
                drop,
            )?;
        }
        let ends = (0..3 * BATCH).map(|_| self.reports.1.recv_timeout(PATIENCE));
        let ends = ends.collect::<Result<Vec<_>, _>>()?;
        for status in [Success, Canceled, TimeoutRetryErr] {
            ensure!(
                ends.iter().filter(|end| **end == status).count() == BATCH,
                "a wrong count of {status}"
            );
        }
        Ok(())
    }
}

fn nanos_per_mad(ports: &[(Arc<Port>, Address)], outstanding: usize) -> Result<f64> {
    let mut load = Load::open(ports)?;
    (0..outstanding / BATCH).try_for_each(|_| load.add(BATCH))?;
    let began = ProcessTime::now();
    (0..BATCHES).try_for_each(|_| load.batch())?;
    let spent = began.elapsed();
    load.client.close(passive());
    load.server.close(passive());
    ensure!(load.reports.1.try_iter().count() == outstanding, "not every send was outstanding");
    Ok(spent.as_nanos() as f64 / (3 * BATCH * BATCHES) as f64)
}

fn main() -> Result<()> {
    let layer = AccessLayer::start(passive(), Default::default())?;
    let fabric = Fabric::start(passive(), Default::default())?;
    let device = layer.add_adapter(passive(), fabric.adapters().next().context("no adapter")?)?;
    let attributes = device.attributes();
    let ports = attributes
        .ports
        .iter()
        .map(|it| Some((layer.mad_port(it.attr.guid)?, Address::general(it.attr.lid))));
    let ports = ports.collect::<Option<Vec<_>>>().context("a port has no management")?;

    let cost = |outstanding| nanos_per_mad(&ports, outstanding);
    let what = "a MAD with 100,000 outstanding and with 10,000";
    bench::report("mad_scaling", bench::ratio(what, 7, || cost(100_000), || cost(10_000))?);

    layer.remove_adapter(passive(), &device);
    layer.stop(passive());
    fabric.stop(passive());
    Ok(())
}
