//! The verbs under load, through the driver that `$IBBUS_SYS` names.

use std::hint::black_box;
use std::sync::Barrier;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use bench::flow::{Flow, spin};
use bench::{TRIALS, pin, ratio, report, time_each};
use ibal::{Access, Work};
use ibtools::ibctl::Script;
use system_tests::{ALL_ACCESS, Bed, connect, pattern};

fn main() -> Result<()> {
    let bed = Bed::boot();
    report("write_vs_memcpy", write_vs_memcpy(&bed)?);
    report(
        "two_thread_speedup",
        ratio("message on one thread", TRIALS, || message_time(&bed, 1), || message_time(&bed, 2))?,
    );
    drop(bed);
    report("dpc_p999_us", dpc_p999_us()?);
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
