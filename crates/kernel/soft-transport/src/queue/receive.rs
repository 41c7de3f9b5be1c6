//! Posted receives.

use complib_kmode::mem::{Ring, Vec};
use complib_kmode::{bug, bug_on};
use verbs::{OrNoMemory, Result, Segment, Status, queue_bytes};

use super::resizable::{self, ResizableRing};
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
    parts: ResizableRing<Part>,
    posted: u32,
    depth: u32,
    max_segments: u32,
}

impl ReceiveQueue {
    /// A count of 0 is raised to 1.
    pub fn new(depth: u32, max_segments: u32) -> Result<Self> {
        let (depth, max_segments) = super::queue_size(depth, max_segments)?;
        Ok(Self {
            parts: ResizableRing::new(depth * max_segments)?,
            posted: 0,
            depth,
            max_segments,
        })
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
        let has_room = self.parts.len() + others.len() < self.parts.capacity();
        let mut push = |segment, last| self.parts.push(Part { wr_id, segment, last });
        let stored = has_room && others.iter().all(|&it| push(it, false)) && push(last, true);
        if bug_on!(!stored, "a receive queue has no room within its depth") {
            return Err(Status::Error);
        }
        self.posted += 1;
        Ok(())
    }

    /// Moves the oldest receive into `receive`, and says whether there was one.
    #[inline]
    pub fn take(&mut self, receive: &mut RecvWqe) -> bool {
        receive.segments.clear();
        while let Some(part) = self.parts.pop() {
            if receive.segments.push_within_capacity(part.segment).is_err() {
                bug!("a receive has more segments than its queue allows");
                // With no room at all it fails, as too short.
                receive.segments.clear();
            }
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
        resizable::ring(depth * max_segments)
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
pub struct RecvWqe {
    /// `None` while the QP holds no receive.
    pub wr_id: Option<u64>,
    pub segments: Vec<Segment>,
}

impl RecvWqe {
    pub fn new(max_segments: u32) -> Result<Self> {
        Ok(Self {
            wr_id: None,
            segments: Vec::try_with_capacity(TAG, max_segments as usize).or_no_memory()?,
        })
    }
}
