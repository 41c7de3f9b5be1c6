//! The verbs, through the ioctls of the driver that `$IBBUS_SYS` names. The testbed has no system-call cost.

use std::hint::black_box;
use std::io::ErrorKind;
use std::net::UdpSocket;
use std::sync::Barrier;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bench::{median, ratio, report};
use ibal::{Access, CompletionStatus, QueuePair, Work};
use ibtools::ibctl::Script;
use system_tests::{ALL_ACCESS, Bed, Node, connect, pattern};

const TRIALS: usize = 9;

fn main() -> Result<()> {
    let bed = Bed::boot();
    report("write_vs_memcpy", write_vs_memcpy(&bed)?);
    report(
        "pingpong_vs_udp",
        ratio("64-byte round trip", TRIALS, || rc_round_trip(&bed), udp_round_trip)?,
    );
    report("post_poll_allocations", post_poll_allocations(&bed)?);
    report(
        "two_thread_speedup",
        ratio("message on one thread", TRIALS, || message_time(&bed, 1), || message_time(&bed, 2))?,
    );
    drop(bed);
    report("dpc_p999_us", dpc_p999_us()?);
    Ok(())
}

/// The nanoseconds that one of `count` calls takes.
fn time_each(count: usize, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    (0..count).try_for_each(|_| work())?;
    Ok(start.elapsed().as_nanos() as f64 / count as f64)
}

/// Keeps this thread on one processor. Left to the scheduler, two busy threads may take turns on the same one.
fn pin(index: usize) -> Result<()> {
    let cores = core_affinity::get_core_ids().unwrap_or_default();
    let core = cores.get(index).context("this benchmark needs two processors")?;
    ensure!(core_affinity::set_for_current(*core), "cannot keep a thread on processor {}", core.id);
    Ok(())
}

/// Polls without sleeping until `count` requests have succeeded.
fn spin(node: &Node, count: usize) -> Result<()> {
    let mut remaining = count;
    while remaining > 0 {
        if let Some(completion) = node.cq.poll()? {
            ensure!(
                completion.status == CompletionStatus::Success,
                "a request ended with {}",
                completion.status
            );
            remaining -= 1;
        }
    }
    Ok(())
}

fn write_vs_memcpy(bed: &Bed) -> Result<f64> {
    const SIZE: usize = 1 << 20;
    const COUNT: usize = 200;
    let (a, b) = bed.nodes();
    let (near, _far) = connect(&a, &b);
    let (source, target) =
        (a.pd.register(SIZE, Access::empty())?, b.pd.register(SIZE, ALL_ACCESS)?);
    let data = pattern(1, SIZE);
    source.write(0, &data);
    let write = || {
        near.post(Work::write(1, source.segment(..), target.remote(0)))?;
        spin(&a, 1)
    };
    write()?;
    ensure!(target.to_vec(..) == data, "the write did not arrive intact");

    let [from, to] = [&source, &target]
        .map(|region| std::ptr::with_exposed_provenance_mut::<u8>(region.address() as usize));
    #[allow(unsafe_code)]
    let copy = || {
        // SAFETY: both are live buffers of this size, made of atomics, and no transfer is under way.
        unsafe { black_box(to).copy_from_nonoverlapping(black_box(from), SIZE) };
        Ok(())
    };
    Ok(ratio("1 MiB write", TRIALS, || time_each(COUNT, write), || time_each(COUNT, copy))?.recip())
}

/// The median nanoseconds of an exchange, while another thread answers.
fn round_trip(
    mut ask: impl FnMut() -> Result<()> + Send,
    mut answer: impl FnMut() -> Result<()> + Send,
) -> Result<f64> {
    const COUNT: usize = 2000;
    thread::scope(|scope| {
        // A failure on one side would leave the other polling for ever.
        let or_exit = |result: Result<f64>| {
            result.unwrap_or_else(|error| {
                eprintln!("error: {error:#}");
                std::process::exit(1)
            })
        };
        scope.spawn(move || or_exit(pin(1).and_then(|()| time_each(COUNT, &mut answer))));
        let mut asks =
            move || (0..COUNT).map(|_| time_each(1, &mut ask)).collect::<Result<Vec<_>>>();
        let asker = scope.spawn(move || or_exit(pin(0).and_then(|()| asks()).map(median)));
        Ok(asker.join().expect("the asker panicked"))
    })
}

fn rc_round_trip(bed: &Bed) -> Result<f64> {
    let (a, b) = bed.nodes();
    let (near, far) = connect(&a, &b);
    let expect = |node: &Node, qp: &QueuePair| qp.post_recv(1, node.memory.segment(64..128));
    // As in perftest, receives are posted ahead, and only every so often does a send give a completion.
    let exchange = |node: &Node, qp: &QueuePair, sent: &mut u32, asks: bool| {
        *sent += 1;
        let (work, is_signaled) =
            (Work::send(2, node.memory.segment(..64)), sent.is_multiple_of(64));
        let work = if is_signaled { work } else { work.unsignaled() };
        if asks {
            qp.post(work)?;
            expect(node, qp)?;
            spin(node, 1 + usize::from(is_signaled))
        } else {
            spin(node, 1)?;
            qp.post(work)?;
            expect(node, qp)?;
            spin(node, is_signaled.into())
        }
    };
    (0..8).try_for_each(|_| expect(&a, &near).and(expect(&b, &far)))?;
    let (mut asked, mut answered) = (0, 0);
    round_trip(
        || exchange(&a, &near, &mut asked, true),
        || exchange(&b, &far, &mut answered, false),
    )
}

fn udp_round_trip() -> Result<f64> {
    let (near, far) = (UdpSocket::bind("127.0.0.1:0")?, UdpSocket::bind("127.0.0.1:0")?);
    for (socket, peer) in [(&near, &far), (&far, &near)] {
        socket.connect(peer.local_addr()?)?;
        socket.set_nonblocking(true)?;
    }
    let send = |socket: &UdpSocket| Ok(socket.send(&[0; 64]).map(drop)?);
    let receive = |socket: &UdpSocket| loop {
        match socket.recv(&mut [0; 64]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            result => break anyhow::Ok(result.map(drop)?),
        }
    };
    round_trip(
        || send(&near).and_then(|()| receive(&near)),
        || receive(&far).and_then(|()| send(&far)),
    )
}

/// Two connected queue pairs with processes, queues and memory of their own.
struct Flow {
    nodes: (Node, Node),
    qps: (QueuePair, QueuePair),
}

impl Flow {
    fn new(bed: &Bed) -> Self {
        let nodes = bed.nodes();
        Self { qps: connect(&nodes.0, &nodes.1), nodes }
    }

    /// Two posts, and the polls for their completions.
    fn message(&self) -> Result<()> {
        let ((a, b), (near, far)) = (&self.nodes, &self.qps);
        far.post_recv(1, b.memory.segment(..64))?;
        near.post(Work::send(2, a.memory.segment(..64)))?;
        spin(a, 1).and_then(|()| spin(b, 1))
    }
}

fn post_poll_allocations(bed: &Bed) -> Result<f64> {
    const COUNT: usize = 10_000;
    let flow = Flow::new(bed);
    time_each(1000, || flow.message())?;
    let before = bed.counters().allocations;
    time_each(COUNT, || flow.message())?;
    Ok((bed.counters().allocations - before) as f64 / (2 * COUNT) as f64)
}

/// The nanoseconds per message, when each of `threads` threads has a flow of its own.
fn message_time(bed: &Bed, threads: usize) -> Result<f64> {
    const COUNT: usize = 30_000;
    let (flows, start) =
        (Vec::from_iter((0..threads).map(|_| Flow::new(bed))), Barrier::new(threads));
    let run = |index: usize| {
        let (flow, pinned) = (&flows[index], pin(index));
        start.wait();
        pinned?;
        let began = Instant::now();
        time_each(COUNT, || flow.message()).map(|_| (began, Instant::now()))
    };
    let spans = thread::scope(|scope| {
        let running = Vec::from_iter((0..threads).map(|index| scope.spawn(move || run(index))));
        running
            .into_iter()
            .map(|thread| thread.join().expect("a sender panicked"))
            .collect::<Result<Vec<_>>>()
    })?;
    let (began, ended) =
        spans.into_iter().reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).expect("there is a thread");
    Ok((ended - began).as_nanos() as f64 / (threads * COUNT) as f64)
}

fn dpc_p999_us() -> Result<f64> {
    let bed = Bed::with(|config| {
        config.measure_dpcs().dword("IbalDebugLevel", 5).dword("IbalDebugFlags", u32::MAX)
    });
    let instance = bed.instance();
    bed.take_dpc_times();
    // A post moves about 2 MiB itself, so smaller messages cause next to no DPCs. Each of these leaves
    // a DPC more than its budget allows, which is the worst case.
    for operation in ["write", "read", "send"] {
        Script::parse([
            "bw", "--op", operation, "--size", "4M", "--depth", "1", "--iters", "2000",
        ])?
        .run(&instance, &mut std::io::sink())?;
    }
    let mut times = bed.take_dpc_times();
    ensure!(times.len() >= 1000, "{} DPCs are too few for a 99.9th percentile", times.len());
    times.sort_unstable();
    let (count, middle, longest) = (times.len(), times[times.len() / 2], times[times.len() - 1]);
    eprintln!("{count} DPCs: median {middle:?}, longest {longest:?}");
    Ok(times[(count * 999).div_ceil(1000) - 1].as_secs_f64() * 1e6)
}
