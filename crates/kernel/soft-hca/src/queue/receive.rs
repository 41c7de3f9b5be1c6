//! Posted receives.

use complib_kmode::mem::{Ring, Vec};
use verbs::{OrNoMemory, Result, Segment, Status, queue_bytes};

use super::elastic::{self, Elastic};
use crate::TAG;

/// One segment of a receive. A receive with none has one that is empty.
pub struct Part {
    wr_id: u64,
    segment: Segment,
    last: bool,
}

const _: () = assert!(
    size_of::<Part>() <= queue_bytes::RECEIVE && size_of::<Part>() <= queue_bytes::RECEIVE_SEGMENT
);

pub struct ReceiveQueue {
    parts: Elastic<Part>,
    posted: u32,
    depth: u32,
    max_segments: u32,
}

impl ReceiveQueue {
    /// A count of 0 is raised to 1.
    pub fn new(depth: u32, max_segments: u32) -> Result<Self> {
        let (depth, max_segments) = super::queue_size(depth, max_segments)?;
        Ok(Self { parts: Elastic::new(depth * max_segments)?, posted: 0, depth, max_segments })
    }

    pub fn posted(&self) -> u32 {
        self.posted
    }

    pub fn depth(&self) -> u32 {
        self.depth
    }

    pub fn max_segments(&self) -> u32 {
        self.max_segments
    }

    #[inline]
    pub fn post(&mut self, wr_id: u64, segments: &[Segment]) -> Result<()> {
        if segments.len() > self.max_segments as usize {
            return Err(Status::InvalidMaxSge);
        }
        if self.posted == self.depth {
            return Err(Status::InsufficientResources);
        }
        let (last, others) = segments
            .split_last()
            .map_or((Segment::default(), segments), |(last, others)| (*last, others));
        for &segment in others {
            self.parts.push(Part { wr_id, segment, last: false });
        }
        self.parts.push(Part { wr_id, segment: last, last: true });
        self.posted += 1;
        Ok(())
    }

    /// Moves the oldest receive into `receive`, and says whether there was one.
    #[inline]
    pub fn take(&mut self, receive: &mut Receive) -> bool {
        receive.segments.clear();
        while let Some(part) = self.parts.pop() {
            // There is room: the receive was made for this queue's number of segments.
            let _ = receive.segments.push_within_capacity(part.segment);
            if part.last {
                receive.wr_id = Some(part.wr_id);
                self.posted -= 1;
                return true;
            }
        }
        false
    }

    /// Drops every receive. No resize is under way.
    pub fn clear(&mut self) {
        self.parts.clear();
        self.posted = 0;
    }

    /// Room for `depth` receives of `max_segments` each, for [`Self::begin_resize`].
    pub(super) fn room(depth: u32, max_segments: u32) -> Result<Ring<Part>> {
        elastic::ring(depth * max_segments)
    }

    pub(super) fn begin_resize(&mut self, depth: u32, room: Ring<Part>) {
        self.depth = depth;
        self.parts.begin_resize(room);
    }

    pub(super) fn continue_resize(&mut self) -> Option<Ring<Part>> {
        self.parts.continue_resize()
    }
}

/// The receive that a QP has taken from its queue and not yet completed.
pub struct Receive {
    /// `None` while the QP holds no receive.
    pub wr_id: Option<u64>,
    pub segments: Vec<Segment>,
}

impl Receive {
    pub fn new(max_segments: u32) -> Result<Self> {
        Ok(Self {
            wr_id: None,
            segments: Vec::try_with_capacity(TAG, max_segments as usize).or_no_memory()?,
        })
    }
}
