//! A process that keeps the software adapter busy.

use anyhow::{Result, ensure};
use ibal::testbed::Process;
use ibal::{Connection, Instance, MemoryRegion, QpType, QueuePair, Work};
use system_tests::{ALL_ACCESS, Bed, Node, connect_with};

/// Twice the largest cache that the benchmarks have met.
const REGION_BYTES: usize = 64 << 20;
/// The writes of all pairs together: at least 256 GiB, which outlasts any trial.
const WRITES: usize = 4096;

/// Connected queue pairs, with both ends in one process.
pub struct Pairs {
    /// It can be made to exit.
    pub process: Process,
    /// Each requester and its responder.
    pub qps: Vec<(QueuePair, QueuePair)>,
    regions: [MemoryRegion; 2],
    depth: usize,
    node: Node,
}

impl Pairs {
    /// So many pairs with the library's default timeouts, and nothing to do.
    pub fn idle(bed: &Bed, count: usize) -> Result<Self> {
        let (process, depth) = (bed.process(), WRITES.div_ceil(count));
        let node = Node::first(Instance::open_in(&process)?);
        let qp = |depth: usize| {
            node.pd
                .qp(QpType::ReliableConnected, &node.cq)
                .depth(depth as u32, 1)
                .segments(1, 1)
                .create()
        };
        let qps = (0..count).map(|_| Ok((qp(depth)?, qp(1)?))).collect::<Result<Vec<_>>>()?;
        for (near, far) in &qps {
            connect_with((&node, near), (&node, far), |it| Connection::new(it.local, it.remote));
        }
        let regions = [
            node.pd.register(REGION_BYTES, ALL_ACCESS)?,
            node.pd.register(REGION_BYTES, ALL_ACCESS)?,
        ];
        Ok(Self { process, qps, regions, depth, node })
    }

    /// So many pairs, each with long writes queued.
    pub fn streaming(bed: &Bed, count: usize) -> Result<Self> {
        let pairs = Self::idle(bed, count)?;
        let [from, to] = &pairs.regions;
        let write = Work::write(1, from.segment(..), to.remote(0));
        let mut writes = vec![write.unsignaled(); pairs.depth];
        writes[pairs.depth - 1] = write;
        pairs.qps.iter().try_for_each(|(near, _)| near.post_all(&writes))?;
        Ok(pairs)
    }

    /// Fails if any request has ended, so that a trial has not had the load that it was meant to.
    pub fn check_busy(&self) -> Result<()> {
        let completion = self.node.cq.poll()?;
        ensure!(completion.is_none(), "the load has not lasted: {completion:?}");
        Ok(())
    }
}
