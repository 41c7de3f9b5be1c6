//! What one busy or waiting process costs the others, in the driver that `$IBBUS_SYS` names.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use bench::load::Pairs;
use bench::{Trials, median, ratio, report, time_each};
use cpu_time::ProcessTime;
use ibal::cm::{Connection, Listener, Options};
use ibal::{Notify, QpType, Work};
use system_tests::{Bed, PATIENCE, connect};

const TRIALS: usize = 5;
/// Of each operation in a trial.
const REPEATS: usize = 101;
const OPERATIONS: [&str; 3] = ["completion event", "SA query", "connect"];

fn main() -> Result<()> {
    let trials =
        (0..TRIALS).map(|_| Ok([delays(10_000)?, delays(10)?])).collect::<Result<Vec<_>>>()?;
    let cases = (0..OPERATIONS.len()).map(|index| {
        let [many, few] = [0, 1].map(|side| median(trials.iter().map(|it| it[side][index])));
        eprintln!(
            "{}: {many:.0} ns beside 10,000 QPs, and {few:.0} ns beside 10",
            OPERATIONS[index]
        );
        Trials::from_iter(trials.iter().map(|[many, few]| many[index] / few[index]))
    });
    report("neighbour_delay", Trials::worst(cases));
    let what = "exit with 1,000 streaming pairs, and with idle ones";
    report(
        "exit_under_load",
        ratio(what, TRIALS, || exit(Pairs::streaming), || exit(Pairs::idle))?,
    );
    report("waiting_cpu", Trials::of(TRIALS, waiting_cpu)?);
    Ok(())
}

/// The median nanoseconds of each of the [`OPERATIONS`], beside so many streaming QPs of another process.
fn delays(streams: usize) -> Result<[f64; 3]> {
    let bed = Bed::boot();
    let (a, b) = bed.nodes();
    let ((near, _far), load) = (connect(&a, &b), Pairs::streaming(&bed, streams)?);
    let repeat = |operation: &mut dyn FnMut() -> Result<()>| {
        Trials::of(REPEATS, || time_each(1, &mut *operation)).map(|times| times.median())
    };

    let event = repeat(&mut || {
        a.cq.arm(Notify::Next)?;
        near.post(Work::write(1, a.memory.segment(..64), b.memory.remote(0)))?;
        ensure!(a.cq.notified(PATIENCE)? && a.cq.poll()?.is_some(), "no completion came");
        Ok(())
    })?;
    let administrator = a.adapter.subnet_administrator(a.port.attr.number)?;
    let find_path = || administrator.path_to_port(b.port.attr.guid)?.context("there is no path");
    let query = repeat(&mut || find_path().map(drop))?;

    let (path, listener) = (find_path()?, Listener::bind(&b.instance, 1)?);
    let [mut clients, servers] = [&a, &b]
        .map(|node| Vec::from_iter((0..REPEATS).map(|_| node.qp(QpType::ReliableConnected))));
    let server = thread::spawn(move || servers.into_iter().map(|qp| listener.accept(qp)).collect());
    let mut connections = Vec::new();
    let connect = repeat(&mut || {
        let qp = clients.pop().context("no QP is left")?;
        connections.push(Connection::connect_with(qp, &path, 1, &Options::default())?);
        Ok(())
    })?;
    let accepted: ibal::Result<Vec<_>> =
        server.join().map_err(|_| anyhow!("the server panicked"))?;
    load.check_busy()?;
    load.process.exit();
    accepted.map(|_| [event, query, connect]).map_err(Into::into)
}

fn exit(make: fn(&Bed, usize) -> Result<Pairs>) -> Result<f64> {
    let bed = Bed::boot();
    let pairs = make(&bed, 1000)?;
    pairs.check_busy()?;
    let start = Instant::now();
    pairs.process.exit();
    Ok(start.elapsed().as_nanos() as f64)
}

/// The processors that the whole machine uses while 1,000 sends wait for a receive.
fn waiting_cpu() -> Result<f64> {
    let bed = Bed::boot();
    let pairs = Pairs::idle(&bed, 1000)?;
    pairs.qps.iter().try_for_each(|(near, _)| near.post(Work::send(1, &[])))?;
    thread::sleep(Duration::from_secs(1));
    let (used, start) = (ProcessTime::now(), Instant::now());
    thread::sleep(Duration::from_secs(2));
    let processors = used.elapsed().as_secs_f64() / start.elapsed().as_secs_f64();
    pairs.check_busy().map(|()| processors)
}
