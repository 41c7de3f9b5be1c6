//! The verbs under load, through the driver that `$IBBUS_SYS` names.

use std::hint::black_box;
use std::sync::Barrier;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use bench::flow::{Flow, spin};
use bench::{TRIALS, Trials, pin, ratio, report, time_each};
use ibal::{Access, Work};
use system_tests::{ALL_ACCESS, Bed, connect, pattern};

fn main() -> Result<()> {
    let bed = Bed::boot();
    report("write_vs_memcpy", write_vs_memcpy(&bed)?);
    report(
        "two_thread_speedup",
        ratio("message on one thread", TRIALS, || message_time(&bed, 1), || message_time(&bed, 2))?,
    );
    Ok(())
}

fn write_vs_memcpy(bed: &Bed) -> Result<Trials> {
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
    Ok(ratio("1 MiB write", TRIALS, || time_each(COUNT, write), || time_each(COUNT, copy))?
        .inverted())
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
