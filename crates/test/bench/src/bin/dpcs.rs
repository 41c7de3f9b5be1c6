//! The processor time of DPCs under each kind of load, in the driver that `$IBBUS_SYS` names.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bench::load::Pairs;
use bench::{Trials, p999_us, report};
use ibal::cm::{Connection, Listener, Options};
use ibal::mad::{Class, Header, Mad, Method};
use ibal::{Claim, Instance, Interface, MadAddress, MadMode, OutgoingMad, QpType, Work};
use ibtools::ibctl::Script;
use system_tests::{Bed, Node, PATIENCE, connect};

const TRIALS: usize = 3;

/// Gives the time of each DPC.
type Load = fn() -> Result<Vec<Duration>>;

fn main() -> Result<()> {
    let loads: [(&str, Load); 5] = [
        ("bandwidth", bandwidth),
        ("streaming", streaming),
        ("connections", || connections(false)),
        ("mads", mad_flood),
        ("exit", || connections(true)),
    ];
    let mut cases = Vec::new();
    for (name, load) in loads {
        cases.push(Trials::of(TRIALS, || p999_us(&format!("DPCs under {name}"), load()?))?);
    }
    report("dpc_p999_us", Trials::worst(cases));
    Ok(())
}

fn boot() -> Bed {
    Bed::with(|config| config.measure_dpcs())
}

/// With everything traced.
fn bandwidth() -> Result<Vec<Duration>> {
    let bed = Bed::with(|config| {
        config.measure_dpcs().dword("IbalDebugLevel", 5).dword("IbalDebugFlags", u32::MAX)
    });
    let instance = bed.instance();
    bed.take_dpc_times();
    // A post moves about 2 MiB itself, so smaller messages cause next to no DPCs. Each of these leaves
    // a DPC more than its budget allows, which is the worst case.
    for operation in ["write", "read", "send"] {
        Script::parse([
            "bw", "--op", operation, "--size", "4M", "--depth", "1", "--iters", "1000",
        ])?
        .run(&instance, &mut std::io::sink())?;
    }
    Ok(bed.take_dpc_times())
}

/// Transfers that begin with cold caches, and then notifications beside a thousand long ones.
fn streaming() -> Result<Vec<Duration>> {
    const PIECE: usize = 4 << 20;
    const PIECES: usize = 32;
    let bed = boot();
    let (a, b) = bed.nodes();
    let (near, _far) = connect(&a, &b);
    let [from, to] =
        [&a, &b].map(|node| node.pd.register(PIECES * PIECE, system_tests::ALL_ACCESS));
    let (from, to) = (from?, to?);
    let write = |index: usize, size: usize| {
        let start = index % PIECES * PIECE;
        near.post(Work::write(1, from.segment(start..start + size), to.remote(start)))?;
        a.cq.wait(PATIENCE)?.map(drop).context("no completion came")
    };
    bed.take_dpc_times();
    (0..2000).try_for_each(|index| write(index, PIECE))?;
    let load = Pairs::streaming(&bed, 1000)?;
    (0..500).try_for_each(|index| write(index, PIECE))?;
    load.check_busy()?;
    let times = bed.take_dpc_times();
    load.process.exit();
    Ok(times)
}

/// The making of 60,000 connections, or else the exit of their client.
fn connections(exits: bool) -> Result<Vec<Duration>> {
    const COUNT: usize = 60_000;
    let bed = boot();
    let process = bed.process();
    let (a, b) = (Node::first(Instance::open_in(&process)?), Node::last(bed.instance()));
    let administrator = a.adapter.subnet_administrator(a.port.attr.number)?;
    let path = administrator.path_to_port(b.port.attr.guid)?.context("the ports have no path")?;
    let listener = Listener::bind(&b.instance, 1)?;
    let qp = |node: &Node| node.pd.qp(QpType::ReliableConnected, &node.cq).depth(1, 1).create();
    bed.take_dpc_times();
    let (clients, servers) = thread::scope(|scope| {
        let server = scope.spawn(|| (0..COUNT).map(|_| listener.accept(qp(&b)?)).collect());
        let connect = |_| Connection::connect_with(qp(&a)?, &path, 1, &Options::default());
        ((0..COUNT).map(connect).collect::<ibal::Result<Vec<_>>>(), server.join())
    });
    let servers: ibal::Result<Vec<_>> = servers.map_err(|_| anyhow!("the server panicked"))?;
    let (_clients, servers, mut times) = (clients?, servers?, bed.take_dpc_times());
    process.exit();
    if exits {
        for server in &servers {
            server.ended(PATIENCE)?.context("a connection outlives its client")?;
        }
        times = bed.take_dpc_times();
    }
    Ok(times)
}

/// Requests as fast as a process can send them: to a server that reads them, to nobody, and to the administrator.
fn mad_flood() -> Result<Vec<Duration>> {
    const SERVED: Class = Class(0x0C);
    let bed = boot();
    let (a, b) = bed.nodes();
    let open = |node: &Node, claim| {
        node.adapter.mad_service(node.port.attr.number, Interface::General, MadMode::Default, claim)
    };
    let (client, server) =
        (open(&a, None)?, open(&b, Some(Claim::new(SERVED, 1, &[Method::GET])))?);
    let targets = [
        (SERVED, 1, b.port.attr.lid),
        (Class(0x0D), 1, b.port.attr.lid),
        (Class::SUBNET_ADMINISTRATION, 2, a.port.attr.sm_lid),
    ];
    bed.take_dpc_times();
    for round in 0..20_u64 {
        for (id, (class, version, lid)) in (round * 1000..).zip(targets.iter().cycle().take(999)) {
            let mut mad =
                Mad { header: Header::new(*class, *version, Method::GET, 1), ..Mad::default() };
            mad.header.transaction_id.set(id);
            client.send(
                OutgoingMad::new(&mad, MadAddress::general(*lid))
                    .awaiting(Duration::from_millis(20), 1),
            )?;
        }
        for _ in 0..999 {
            client.next(PATIENCE)?.context("a request has not ended")?;
        }
        while server.next(Duration::ZERO)?.is_some() {}
    }
    Ok(bed.take_dpc_times())
}
