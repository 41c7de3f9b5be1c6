//! Traffic through the library.

use anyhow::{Result, ensure};
use ibal::{CompletionStatus, QueuePair, Work};
use system_tests::{Bed, Node, connect};

/// Polls without sleeping until `count` requests have succeeded.
pub fn spin(node: &Node, count: usize) -> Result<()> {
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

/// Two connected queue pairs with processes, queues and memory of their own.
pub struct Flow {
    /// The sender's and the receiver's.
    pub nodes: (Node, Node),
    /// Likewise.
    pub qps: (QueuePair, QueuePair),
}

impl Flow {
    /// Connects the first and the last port.
    pub fn new(bed: &Bed) -> Self {
        let nodes = bed.nodes();
        Self { qps: connect(&nodes.0, &nodes.1), nodes }
    }

    /// Two posts, and the polls for their completions.
    pub fn message(&self) -> Result<()> {
        let ((a, b), (near, far)) = (&self.nodes, &self.qps);
        far.post_recv(1, b.memory.segment(..64))?;
        near.post(Work::send(2, a.memory.segment(..64)))?;
        spin(a, 1).and_then(|()| spin(b, 1))
    }
}
