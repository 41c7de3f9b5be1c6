//! `ibctl bw`.

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use ibal::Work;

use super::Context;
use super::traffic::{self, Side};
use crate::table::{self, Column};
use crate::{parse, stop};

const COLUMNS: [Column; 5] = [
    ("bytes", "#bytes"),
    ("iterations", "#iterations"),
    ("peak_mib_per_s", "BW peak[MiB/sec]"),
    ("average_mib_per_s", "BW average[MiB/sec]"),
    ("million_messages_per_s", "MsgRate[Mpps]"),
];

/// Each message in flight has its own slot, and the slots together are at most this large.
const MAX_IN_FLIGHT: usize = 16 << 20;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Operation {
    Write,
    Read,
    Send,
}

#[derive(clap::Args)]
pub struct Options {
    /// How the data moves
    #[arg(short, long, default_value = "write", ignore_case = true)]
    op: Operation,
    /// Messages that are posted together
    #[arg(short = 't', long, default_value_t = 64, value_parser = parse::count(1..=4096))]
    depth: u32,
    #[command(flatten)]
    traffic: traffic::Options,
}

pub fn run(context: &mut Context<'_>, Options { op, depth, traffic }: &Options) -> Result<()> {
    let (mut rows, mut ports) = (Vec::new(), String::new());
    let ending = traffic.sizes(64 << 10).into_iter().try_for_each(|size| {
        let depth = (*depth as usize).min(MAX_IN_FLIGHT / size).max(1);
        let mut sides = traffic.connect(context.instance, size, depth)?;
        ports = format!("{} to port {}", sides[0].port.place, sides[1].port.place);
        let (iterations, progress) = (traffic.iters as usize, traffic.progress(size)?);
        let (mut moved, mut total, mut peak) = (0, Duration::ZERO, 0_f64);
        let ending = (0..iterations.div_ceil(depth)).try_for_each(|round| {
            stop::check()?;
            let count = depth.min(iterations - moved);
            let time = transfer(&mut sides, *op, round, moved, count)?;
            (moved, total) = (moved + count, total + time);
            peak = peak.max(count as f64 / time.as_secs_f64());
            progress.inc(count as u64);
            Ok(())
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
    });
    if traffic::has_results(&ending, &rows) {
        if !context.json {
            let name = match op {
                Operation::Write => "RDMA write",
                Operation::Read => "RDMA read",
                Operation::Send => "send",
            };
            writeln!(context.out, "RC {name} bandwidth from port {ports}, every payload verified")?;
        }
        table::write(context.out, context.json, COLUMNS, &rows)?;
    }
    ending
}

/// Moves `count` messages together, and gives the time that it took. Checking them is not part of that time.
fn transfer(
    [near, far]: &mut [Side; 2],
    op: Operation,
    round: usize,
    first: usize,
    count: usize,
) -> Result<Duration> {
    // Adding the round makes each slot's message differ from the one that it replaces.
    let (id, variant) = (|slot| (first + slot) as u64, |slot| round + slot);
    let mut list = Vec::with_capacity(count);
    for slot in 0..count {
        list.push(match op {
            Operation::Write => {
                Work::write(id(slot), near.message(variant(slot)).0, far.slot(slot).1)
            }
            Operation::Read => {
                Work::read(id(slot), near.slot(slot).0, far.message(variant(slot)).1)
            }
            Operation::Send => {
                far.qp.post_recv(id(slot), far.slot(slot).0)?;
                Work::send(id(slot), near.message(variant(slot)).0)
            }
        });
    }

    let start = Instant::now();
    near.qp.post_all(&list)?;
    for slot in 0..count {
        ensure!(near.complete()?.wr_id == id(slot), "message {} completed out of turn", id(slot));
    }
    let time = start.elapsed();

    let receiver = if op == Operation::Read { near } else { far };
    for slot in 0..count {
        if op == Operation::Send {
            receiver.complete()?;
        }
        receiver
            .verify(slot, variant(slot))
            .with_context(|| format!("message {} arrived damaged", id(slot)))?;
    }
    Ok(time)
}
