//! A process with a million address vectors, in the driver that `$IBBUS_SYS` names.

use anyhow::{Result, ensure};
use bench::{Trials, cpu_nanos, report};
use ibal::testbed::{Counters, Process};
use ibal::{AddressVector, AvAttr, Instance};
use system_tests::{Bed, Node, eventually};

const FEW: usize = 100_000;
const MANY: usize = 1_000_000;
const BATCH: usize = 10_000;
const TRIALS: usize = 9;

struct Holder {
    process: Process,
    node: Node,
    routes: Vec<AddressVector>,
    /// Where the next batch of replacements goes on from.
    position: usize,
}

impl Holder {
    fn new(bed: &Bed) -> Result<Self> {
        let process = bed.process();
        let node = Node::first(Instance::open_in(&process)?);
        Ok(Self { process, node, routes: Vec::new(), position: 0 })
    }

    fn create(&self) -> ibal::Result<AddressVector> {
        let port = &self.node.port.attr;
        self.node.pd.create_av(&AvAttr::new(port.number, port.lid))
    }

    fn grow_to(&mut self, count: usize) -> Result<()> {
        while self.routes.len() < count {
            self.routes.push(self.create()?);
        }
        Ok(())
    }

    /// The nanoseconds to create and query an AV and close another, from all over the table.
    fn turnover(&mut self) -> Result<f64> {
        const STRIDE: usize = 7919;
        let mut result = Ok(());
        let nanos = cpu_nanos(|| {
            result = (0..BATCH).try_for_each(|_| {
                self.position = (self.position + STRIDE) % self.routes.len();
                self.routes[self.position] = self.create()?;
                self.routes[self.position].query().map(drop)
            });
        });
        Ok(result.map(|()| nanos / BATCH as f64)?)
    }
}

fn main() -> Result<()> {
    let (small, large) = (Bed::boot(), Bed::boot());
    let (mut few, mut many) = (Holder::new(&small)?, Holder::new(&large)?);
    few.grow_to(FEW)?;
    let before = large.counters();
    many.grow_to(MANY)?;
    report("bytes_per_av", bytes_per_av(before, large.counters()));
    let what = "AV among a million, against among 100,000";
    report("object_scaling", bench::ratio(what, TRIALS, || many.turnover(), || few.turnover())?);

    report("spinlock_p999_us", Trials::of(3, spin_locks_of_an_exit)?);
    Ok(())
}

fn spin_locks_of_an_exit() -> Result<f64> {
    let bed = Bed::boot();
    let mut holder = Holder::new(&bed)?;
    let before = bed.counters().live_bytes;
    holder.grow_to(MANY)?;
    let times = bed.time_spin_locks(|| {
        holder.process.exit();
        eventually("the AVs are freed", || bed.counters().live_bytes <= before);
    });
    ensure!(times.len() >= MANY, "the exit took only {} spin locks", times.len());
    bench::p999_us("stays under spin locks", times)
}

/// With the header and the rounding that Windows adds to each block.
fn bytes_per_av(before: Counters, after: Counters) -> f64 {
    let blocks = (after.live_allocations - before.live_allocations) as f64 / MANY as f64;
    eprintln!("{blocks:.2} pool blocks for each AV");
    (after.pool_bytes - before.pool_bytes) as f64 / MANY as f64
}
