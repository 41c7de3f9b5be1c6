//! What a connection costs when there are many, through the driver that `$IBBUS_SYS` names.

use std::thread;

use anyhow::{Context, Result, anyhow};
use bench::{ratio, report};
use cpu_time::ProcessTime;
use ibal::cm::{Connection, Listener, Options};
use ibal::{QpType, QueuePair};
use system_tests::{Bed, Node};

const SERVICE: u64 = 1;
const TRIALS: usize = 5;

fn main() -> Result<()> {
    let scaling =
        ratio("a connection among 10,000 and among 1,000", TRIALS, || cost(10_000), || cost(1000))?;
    report("connect_scaling", scaling);
    Ok(())
}

/// The processor time, over all threads and both sides, to make and later drop each of `count` connections
/// that exist together.
fn cost(count: usize) -> Result<f64> {
    let bed = Bed::boot();
    let (a, b) = bed.nodes();
    let administrator = a.adapter.subnet_administrator(a.port.attr.number)?;
    let path = administrator.path_to_port(b.port.attr.guid)?.context("the ports have no path")?;
    let listener = Listener::bind(&b.instance, SERVICE)?;
    let qps = |node: &Node| -> ibal::Result<Vec<QueuePair>> {
        (0..count)
            .map(|_| node.pd.qp(QpType::ReliableConnected, &node.cq).depth(1, 1).create())
            .collect()
    };
    let (near, far) = (qps(&a)?, qps(&b)?);

    let start = ProcessTime::now();
    let server = thread::spawn(move || far.into_iter().map(|qp| listener.accept(qp)).collect());
    let connect = |qp| Connection::connect_with(qp, &path, SERVICE, &Options::default());
    let clients = near.into_iter().map(connect).collect::<ibal::Result<Vec<_>>>()?;
    let servers: ibal::Result<Vec<_>> =
        server.join().map_err(|_| anyhow!("the server panicked"))?;
    for (client, server) in clients.into_iter().zip(servers?) {
        client.disconnect()?;
        drop((client, server));
    }
    Ok(start.elapsed().as_nanos() as f64 / count as f64)
}
