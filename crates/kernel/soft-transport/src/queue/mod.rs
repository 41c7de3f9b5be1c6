//! Completion queues and receive queues.

mod completion;
mod completion_ring;
mod completion_store;
mod receive;
mod resizable;
mod shared;

pub use completion::{CompletionQueue, CqHandle};
pub use completion_store::Slots;
pub use receive::{ReceiveQueue, RecvWqe, Storage};
pub use shared::{SharedQueue, SrqHandle};

use verbs::{Field, OrRefuse, Result, Status};

use crate::limits::{MAX_SEGMENTS, MAX_WORK_REQUESTS};

/// The depth and the segments per request that a work queue gets when it is asked for these.
pub fn queue_size(depth: (Field, u32), segments: (Field, u32)) -> Result<(u32, u32)> {
    let depth = depth.0.at_most(depth.1, MAX_WORK_REQUESTS, Status::InvalidMaxWrs).or_refuse()?;
    let segments =
        segments.0.at_most(segments.1, MAX_SEGMENTS, Status::InvalidMaxSge).or_refuse()?;
    Ok((depth.max(1), segments.max(1)))
}
