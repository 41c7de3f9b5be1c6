//! `ibctl pingpong`.

use std::net::SocketAddr;
use std::time::Instant;

use anyhow::{Context as _, Result, ensure};
use ibal::{CompletionType, Segment, Work};
use serde_json::{Value, json};

use super::Context;
use super::job::Kind;
use super::remote::{self, Peer};
use super::side::Side;
use super::traffic;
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
    pub traffic: traffic::Options,
}

pub fn run(context: &mut Context<'_>, Options { traffic }: &Options) -> Result<()> {
    if let Some(address) = traffic.listen {
        return serve(context, address);
    }
    let job = traffic.job(Kind::Pingpong, 64, 1);
    let (mut rows, mut title) = (Vec::new(), String::new());
    let mut measure = |size, round_trip: &mut dyn FnMut(u32) -> Result<f64>| {
        let (progress, mut times) = (traffic.progress(size)?, Vec::new());
        let ending = (0..job.iters).try_for_each(|round| {
            stop::check()?;
            times.push(round_trip(round)? / 2.0);
            progress.inc(1);
            anyhow::Ok(())
        });
        if !times.is_empty() {
            rows.push(summary(size, times));
        }
        ending
    };
    let ending = if let Some(server) = traffic.connect {
        let (mut peer, _) = remote::connect(context.instance, server, &job)?;
        title = format!("to {server}");
        let ending = job.sizes().try_for_each(|size| {
            peer.side.size = size;
            measure(size, &mut |round| remote_round_trip(&mut peer, round))
        });
        ending.and_then(|()| peer.leave())
    } else {
        job.sizes().try_for_each(|size| {
            let [mut near, far] = traffic.connect_here(context.instance, size, 1)?;
            let how = near.connection.as_ref().map_or("", |_| ", joined by the connection manager");
            title = format!("between ports {} and {}{how}", near.port.place, far.port.place);
            measure(size, &mut |round| round_trip(&mut near, &far, round))?;
            Ok(near.connection.iter().try_for_each(ibal::cm::Connection::disconnect)?)
        })
    };
    if traffic::has_results(&ending, &rows) {
        if !context.json {
            writeln!(
                context.out,
                "RC send latency {title}: half of each round trip, every payload verified"
            )?;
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

/// Like [`round_trip`], with a server as the far side.
fn remote_round_trip(peer: &mut Peer, round: u32) -> Result<f64> {
    let (id, message) = (round.into(), peer.side.message(round as usize).0);
    peer.side.qp.post_recv(id, peer.side.slot(0).0)?;

    let start = Instant::now();
    peer.side.qp.post(Work::send(id, message))?;
    let returned = peer.received()?;
    let time = start.elapsed();

    peer.sent()?;
    ensure!(returned.length == message.length, "message {round} came back cut");
    let verified = peer.side.verify(0, round as usize);
    verified.with_context(|| format!("message {round} came back damaged"))?;
    Ok(time.as_secs_f64() * 1e6)
}

/// Echoes one client's messages, from two slots in turn. The client checks them.
fn serve(context: &mut Context<'_>, address: SocketAddr) -> Result<()> {
    let (mut peer, job) = remote::accept(context, address, Kind::Pingpong.command())?;
    let (client, count) = (peer.address, job.sizes().count() as u64 * u64::from(job.iters));
    let slots = [0, 1].map(|slot| peer.side.slot(slot).0);
    let slot = |id: u64| slots[id as usize % 2];
    peer.side.qp.post_recv(0, slot(0))?;
    for id in 0..count {
        stop::check()?;
        let length = peer.received()?.length;
        if id > 0 {
            peer.sent()?;
        }
        // The last of these takes the client's closing signal.
        peer.side.qp.post_recv(id + 1, slot(id + 1))?;
        peer.side.qp.post(Work::send(id, Segment { length, ..slot(id) }))?;
    }
    peer.see_off()?;
    context.line(
        format_args!("echoed {count} messages from {client}"),
        json!({"client": client.to_string(), "messages": count}),
    )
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
