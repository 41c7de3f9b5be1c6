//! Completion queues and receive queues.

mod completion;
mod receive;
mod resizable;
mod shared;

pub use completion::{CompletionQueue, CqHandle};
pub use receive::{ReceiveQueue, RecvWqe};
pub use shared::{SharedQueue, SrqHandle};

use verbs::{Result, Status};

use crate::limits::{MAX_SEGMENTS, MAX_WORK_REQUESTS};

/// The depth and the segments per request that a work queue gets when it is asked for these.
pub fn queue_size(depth: u32, segments: u32) -> Result<(u32, u32)> {
    if depth > MAX_WORK_REQUESTS {
        return Err(Status::InvalidMaxWrs);
    }
    if segments > MAX_SEGMENTS {
        return Err(Status::InvalidMaxSge);
    }
    Ok((depth.max(1), segments.max(1)))
}
