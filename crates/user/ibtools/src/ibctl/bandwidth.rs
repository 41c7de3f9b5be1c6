//! `ibctl bw`.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use ibal::{RemoteAddress, Work};
use serde_json::json;

use super::Context;
use super::job::{DEPTHS, Job, Kind, Operation, batch};
use super::remote::{self, Peer, Signal};
use super::side::Side;
use super::traffic;
use crate::table::{self, Column};
use crate::{parse, stop};

const COLUMNS: [Column; 5] = [
    ("bytes", "#bytes"),
    ("iterations", "#iterations"),
    ("peak_mib_per_s", "BW peak[MiB/sec]"),
    ("average_mib_per_s", "BW average[MiB/sec]"),
    ("million_messages_per_s", "MsgRate[Mpps]"),
];

#[derive(clap::Args)]
pub struct Options {
    /// How the data moves
    #[arg(short, long, default_value = "write", ignore_case = true, conflicts_with = "listen")]
    op: Operation,
    /// Messages that are posted together
    #[arg(short = 't', long, default_value_t = 64, value_parser = parse::count(DEPTHS))]
    #[arg(conflicts_with = "listen")]
    depth: u32,
    #[command(flatten)]
    pub traffic: traffic::Options,
}

/// Messages that are posted together, each for its own slot.
#[derive(Clone, Copy)]
struct Batch {
    op: Operation,
    round: usize,
    first: usize,
    count: usize,
}

fn batches(job: &Job, op: Operation, size: usize) -> impl Iterator<Item = Batch> {
    let (iterations, depth) = (job.iters as usize, batch(job.depth, size));
    let firsts = (0..iterations).step_by(depth).enumerate();
    firsts.map(move |(round, first)| Batch {
        op,
        round,
        first,
        count: depth.min(iterations - first),
    })
}

pub fn run(context: &mut Context<'_>, &Options { op, depth, ref traffic }: &Options) -> Result<()> {
    if let Some(address) = traffic.listen {
        return serve(context, address);
    }
    let job = traffic.job(Kind::Bandwidth(op), 64 << 10, depth);
    let (mut rows, mut ends) = (Vec::new(), String::new());
    let mut measure = |size, transfer: &mut dyn FnMut(Batch) -> Result<Duration>| {
        let progress = traffic.progress(size)?;
        let (mut moved, mut total, mut peak) = (0, Duration::ZERO, 0_f64);
        let ending = batches(&job, op, size).try_for_each(|batch| {
            stop::check()?;
            let time = transfer(batch)?;
            (moved, total) = (moved + batch.count, total + time);
            peak = peak.max(batch.count as f64 / time.as_secs_f64());
            progress.inc(batch.count as u64);
            anyhow::Ok(())
        });
        if moved > 0 {
            let (rate, mebibytes) =
                (moved as f64 / total.as_secs_f64(), size as f64 / f64::from(1 << 20));
            rows.push([
                size.into(),
                moved.into(),
                (peak * mebibytes).into(),
                (rate * mebibytes).into(),
                (rate / 1e6).into(),
            ]);
        }
        ending
    };
    let ending = if let Some(server) = traffic.connect {
        let (mut peer, regions) = remote::connect(context.instance, server, &job)?;
        ends = format!("to {server}");
        peer.expect_signal()?;
        peer.await_signal(Signal::Ready)?;
        let ending = job.sizes().try_for_each(|size| {
            peer.side.size = size;
            measure(size, &mut |batch| remote_transfer(&mut peer, regions, batch))
        });
        ending.and_then(|()| peer.leave())
    } else {
        job.sizes().try_for_each(|size| {
            let mut sides = traffic.connect_here(context.instance, size, batch(depth, size))?;
            ends = format!("from port {} to port {}", sides[0].port.place, sides[1].port.place);
            measure(size, &mut |batch| transfer(&mut sides, batch))
        })
    };
    if traffic::has_results(&ending, &rows) {
        if !context.json {
            let name = match op {
                Operation::Write => "RDMA write",
                Operation::Read => "RDMA read",
                Operation::Send => "send",
            };
            writeln!(context.out, "RC {name} bandwidth {ends}, every payload verified")?;
        }
        table::write(context.out, context.json, COLUMNS, &rows)?;
    }
    ending
}

impl Batch {
    fn id(self, slot: usize) -> u64 {
        (self.first + slot) as u64
    }

    /// Adding the round makes each slot's message differ from the one that it replaces.
    fn variant(self, slot: usize) -> usize {
        self.round + slot
    }

    /// How many receives it takes.
    fn receives(self) -> usize {
        if self.op == Operation::Send { self.count } else { 0 }
    }

    fn post_receives(self, far: &Side) -> ibal::Result<()> {
        (0..self.receives()).try_for_each(|slot| far.qp.post_recv(self.id(slot), far.slot(slot).0))
    }

    /// The requests of `near`, whose peer has these regions.
    fn work(self, near: &Side, [source, inbox]: [RemoteAddress; 2]) -> Vec<Work<'static>> {
        let request = |slot| {
            let ((message, from), (place, to)) =
                (near.message(self.variant(slot)), near.slot(slot));
            match self.op {
                Operation::Write => Work::write(self.id(slot), message, inbox.offset(to)),
                Operation::Read => Work::read(self.id(slot), place, source.offset(from)),
                Operation::Send => Work::send(self.id(slot), message),
            }
        };
        (0..self.count).map(request).collect()
    }

    /// Waits for its requests, whose IDs `next` gives as they complete.
    fn await_all(self, mut next: impl FnMut() -> Result<u64>) -> Result<()> {
        for id in (0..self.count).map(|slot| self.id(slot)) {
            ensure!(next()? == id, "message {id} completed out of turn");
        }
        Ok(())
    }

    fn verify(self, receiver: &mut Side) -> Result<()> {
        (0..self.count).try_for_each(|slot| {
            let verified = receiver.verify(slot, self.variant(slot));
            verified.with_context(|| format!("message {} arrived damaged", self.id(slot)))
        })
    }
}

/// Moves a batch, and gives the time that it took. Checking it is not part of that time.
fn transfer([near, far]: &mut [Side; 2], batch: Batch) -> Result<Duration> {
    batch.post_receives(far)?;
    let list = batch.work(near, far.regions());

    let start = Instant::now();
    near.qp.post_all(&list)?;
    batch.await_all(|| Ok(near.complete()?.wr_id))?;
    let time = start.elapsed();

    (0..batch.receives()).try_for_each(|_| far.complete().map(drop))?;
    batch.verify(if batch.op == Operation::Read { near } else { far })?;
    Ok(time)
}

/// Like [`transfer`], with a server that is ready as the far side.
fn remote_transfer(peer: &mut Peer, regions: [RemoteAddress; 2], batch: Batch) -> Result<Duration> {
    let list = batch.work(&peer.side, regions);

    let start = Instant::now();
    peer.side.qp.post_all(&list)?;
    batch.await_all(|| Ok(peer.sent()?.wr_id))?;
    let time = start.elapsed();

    if batch.op == Operation::Read {
        batch.verify(&mut peer.side)?;
    }
    peer.expect_signal()?;
    peer.signal(Signal::Sent)?;
    peer.await_signal(Signal::Ready)?;
    Ok(time)
}

/// Is the far side for one client, and checks each batch before it asks for the next.
fn serve(context: &mut Context<'_>, address: SocketAddr) -> Result<()> {
    let (mut peer, job) = remote::accept(context, address, "bw")?;
    let Kind::Bandwidth(op) = job.kind else { bail!("the client does not run bw") };
    let (client, mut count) = (peer.address, 0);
    for size in job.sizes() {
        peer.side.size = size;
        for batch in batches(&job, op, size) {
            stop::check()?;
            batch.post_receives(&peer.side)?;
            peer.expect_signal()?;
            peer.signal(Signal::Ready)?;
            (0..batch.receives()).try_for_each(|_| peer.received().map(drop))?;
            peer.await_signal(Signal::Sent)?;
            if op != Operation::Read {
                let verified = batch.verify(&mut peer.side);
                verified.inspect_err(|_| {
                    _ = peer.signal(Signal::Damaged).and_then(|()| peer.settle())
                })?;
            }
            count += batch.count;
        }
    }
    peer.expect_signal()?;
    peer.signal(Signal::Ready)?;
    peer.see_off()?;
    context.line(
        format_args!("served {count} messages for {client}"),
        json!({"client": client.to_string(), "messages": count}),
    )
}
