//! `ibctl pingpong`.

use std::time::Instant;

use anyhow::{Context as _, Result, ensure};
use ibal::{CompletionType, Work};
use serde_json::Value;

use super::Context;
use super::traffic::{self, Side};
use crate::stop;
use crate::table::{self, Column};

const COLUMNS: [Column; 9] = [
    ("bytes", "#bytes"),
    ("iterations", "#iterations"),
    ("min_us", "t_min[usec]"),
    ("max_us", "t_max[usec]"),
    ("typical_us", "t_typical[usec]"),
    ("average_us", "t_avg[usec]"),
    ("stdev_us", "t_stdev[usec]"),
    ("p99_us", "99%[usec]"),
    ("p999_us", "99.9%[usec]"),
];

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    traffic: traffic::Options,
}

pub fn run(context: &mut Context<'_>, Options { traffic }: &Options) -> Result<()> {
    let (mut rows, mut title) = (Vec::new(), String::new());
    let ending = traffic.sizes(64).into_iter().try_for_each(|size| {
        let [mut near, far] = traffic.connect(context.instance, size, 1)?;
        let how = near.connection.as_ref().map_or("", |_| ", joined by the connection manager");
        title = format!(
            "RC send latency between ports {} and {}{how}: half of each round trip",
            near.port.place, far.port.place
        );
        let (progress, mut times) = (traffic.progress(size)?, Vec::new());
        let ending = (0..traffic.iters).try_for_each(|round| {
            stop::check()?;
            times.push(round_trip(&mut near, &far, round)? / 2.0);
            progress.inc(1);
            anyhow::Ok(())
        });
        if !times.is_empty() {
            rows.push(summary(size, times));
        }
        ending?;
        Ok(near.connection.iter().try_for_each(ibal::cm::Connection::disconnect)?)
    });
    if traffic::has_results(&ending, &rows) {
        if !context.json {
            writeln!(context.out, "{title}, every payload verified")?;
        }
        table::write(context.out, context.json, COLUMNS, &rows)?;
    }
    ending
}

/// Sends a message that the far side echoes, and gives the microseconds that it took.
fn round_trip(near: &mut Side, far: &Side, round: u32) -> Result<f64> {
    let (id, message) = (round.into(), near.message(round as usize).0);
    near.qp.post_recv(id, near.slot(0).0)?;
    far.qp.post_recv(id, far.slot(0).0)?;

    let start = Instant::now();
    near.qp.post(Work::send(id, message))?;
    // The send's own completion comes first only if it failed, or once the far side has the message.
    let sent = near.complete()?;
    let received = far.complete()?;
    far.qp.post(Work::send(id, far.slot(0).0))?;
    let echoed = far.complete()?;
    let returned = near.complete()?;
    let time = start.elapsed();

    let kinds = [sent.kind, received.kind, echoed.kind, returned.kind];
    let in_order = kinds
        == [CompletionType::Send, CompletionType::Recv, CompletionType::Send, CompletionType::Recv];
    ensure!(
        in_order && [received.length, returned.length] == [message.length; 2],
        "message {round} arrived cut or out of turn"
    );
    near.verify(0, round as usize).with_context(|| format!("message {round} came back damaged"))?;
    Ok(time.as_secs_f64() * 1e6)
}

fn summary(size: usize, mut times: Vec<f64>) -> [Value; 9] {
    times.sort_by(f64::total_cmp);
    let count = times.len();
    let quantile =
        |thousandths: usize| times[(count * thousandths).div_ceil(1000).max(1) - 1].into();
    let mean = times.iter().sum::<f64>() / count as f64;
    let deviation =
        (times.iter().map(|time| (time - mean).powi(2)).sum::<f64>() / count as f64).sqrt();
    [
        size.into(),
        count.into(),
        quantile(0),
        quantile(1000),
        quantile(500),
        mean.into(),
        deviation.into(),
        quantile(990),
        quantile(999),
    ]
}
