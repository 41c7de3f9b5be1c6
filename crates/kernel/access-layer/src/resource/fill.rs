//! What only the software adapter can tell of a queue pair.

use verbs::{QueueFill, Result};

use super::Qp;
use crate::object::Ref;

impl Ref<Qp> {
    /// How full its queues are. `None` on a real adapter.
    pub fn fill(&self) -> Result<Option<QueueFill>> {
        Ok(self.hold()?.hardware.fill())
    }
}
