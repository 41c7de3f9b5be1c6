//! Posted receives.

use complib_kmode::mem::{Ring, Vec};
use complib_kmode::{bug, bug_on};
use ring_abi::{Geometry, ReceiveHead, header, segment_from_words};
use verbs::{Cause, Field, FreedSlots, OrNoMemory, Refusal, Result, Segment, Status, queue_bytes};

use super::resizable::{self, ResizableRing};
use crate::TAG;
use crate::memory::overlap;
use crate::ring::{RingMemory, Words, WorkRing};

/// How many segments of later receives strict mode compares a receive with.
const COMPARED_SEGMENTS: usize = 256;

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
    storage: Storage,
    depth: u32,
    max_segments: u32,
}

pub enum Storage {
    InDriver {
        parts: ResizableRing<Part>,
        waiting: u32,
        /// How many have ever been posted.
        posted: u32,
    },
    InProcess(WorkRing),
    /// Its ring was corrupt, or it is destroyed.
    Ended(Option<WorkRing>),
}

/// The segments that an entry of a ring claims, if it may have so many.
fn read_entry(entry: Words<'_>, max_segments: u32) -> Option<(u64, impl Iterator<Item = Segment>)> {
    let head = ReceiveHead::from_words(entry.copy(0));
    let segment = move |index| segment_from_words(entry.copy(ReceiveHead::WORDS + 2 * index));
    (head.segments <= max_segments.into())
        .then(|| (head.wr_id, (0..head.segments as usize).map(segment)))
}

impl ReceiveQueue {
    /// The sizes are within their limits, and not 0.
    pub fn new(depth: u32, max_segments: u32) -> Result<Self> {
        let parts = ResizableRing::new(depth * max_segments)?;
        Ok(Self {
            storage: Storage::InDriver { parts, waiting: 0, posted: 0 },
            depth,
            max_segments,
        })
    }

    pub fn depth(&self) -> u32 {
        self.depth
    }

    /// How many receives are known to wait. A ring may have more, until [`Self::refresh`].
    #[inline]
    pub fn waiting(&self) -> u32 {
        match &self.storage {
            Storage::InDriver { waiting, .. } => *waiting,
            Storage::InProcess(ring) => ring.waiting(),
            Storage::Ended(_) => 0,
        }
    }

    /// Counts the receives of a ring anew, and gives [`Self::waiting`]. A corrupt count is left to [`Self::take`].
    pub fn refresh(&mut self) -> u32 {
        match &mut self.storage {
            Storage::InProcess(ring) => ring.refresh().unwrap_or(0),
            _ => self.waiting(),
        }
    }

    #[inline]
    pub fn post(
        &mut self,
        wr_id: u64,
        segments: &[Segment],
        freed: &FreedSlots,
    ) -> Result<(), Refusal> {
        let Storage::InDriver { parts, waiting, posted } = &mut self.storage else {
            return Err(Status::InvalidState.because(Cause::HasRing));
        };
        Field::Segments.at_most(
            segments.len() as u64,
            self.max_segments.into(),
            Status::InvalidMaxSge,
        )?;
        if !freed.has_room(*posted, self.depth) {
            return Err(Status::InsufficientResources
                .because(Cause::ReceiveQueueFull { depth: self.depth }));
        }
        let (last, others) = segments
            .split_last()
            .map_or((Segment::default(), segments), |(last, others)| (*last, others));
        let has_room = parts.len() + others.len() < parts.capacity();
        let mut push = |segment, last| parts.push(Part { wr_id, segment, last });
        let stored = has_room && others.iter().all(|&it| push(it, false)) && push(last, true);
        if bug_on!(!stored, "a receive queue has no room within its depth") {
            return Err(Status::Error.because(Cause::DriverBug));
        }
        (*waiting, *posted) = (*waiting + 1, posted.wrapping_add(1));
        Ok(())
    }

    /// Moves the oldest receive into `receive`, and says whether there was one. After an error there is none.
    #[inline]
    pub fn take(&mut self, receive: &mut RecvWqe) -> Result<bool, Cause> {
        receive.segments.clear();
        match &mut self.storage {
            Storage::InDriver { parts, waiting, .. } => {
                while let Some(part) = parts.pop() {
                    receive.add(part.segment);
                    if part.last {
                        receive.wr_id = Some(part.wr_id);
                        *waiting -= 1;
                        return Ok(true);
                    }
                }
                Ok(false)
            }
            Storage::InProcess(ring) => {
                let taken = ring.take(|entry| {
                    let (wr_id, segments) = read_entry(entry, self.max_segments)?;
                    segments.for_each(|segment| receive.add(segment));
                    receive.wr_id = Some(wr_id);
                    Some(())
                });
                taken.inspect_err(|_| {
                    if let Storage::InProcess(ring) = self.end() {
                        self.storage = Storage::Ended(Some(ring));
                    }
                })
            }
            Storage::Ended(_) => Ok(false),
        }
    }

    /// One of the next receives that shares memory with `taken`.
    pub fn find_overlap(&mut self, taken: &[Segment]) -> Option<u64> {
        self.refresh();
        let max_segments = self.max_segments;
        let overlaps =
            |(wr_id, segment): (u64, Segment)| overlap(taken, &[segment]).then_some(wr_id);
        match &self.storage {
            Storage::InDriver { parts, .. } => parts
                .iter()
                .map(|part| (part.wr_id, part.segment))
                .take(COMPARED_SEGMENTS)
                .find_map(overlaps),
            Storage::InProcess(ring) => (ring.peek().take(COMPARED_SEGMENTS))
                .filter_map(|entry| read_entry(entry, max_segments))
                .flat_map(|(wr_id, segments)| segments.map(move |segment| (wr_id, segment)))
                .take(COMPARED_SEGMENTS)
                .find_map(overlaps),
            Storage::Ended(_) => None,
        }
    }

    /// Drops every receive, and gives the count of all that were ever posted. No resize is under way.
    pub fn discard(&mut self) -> u32 {
        if let Storage::Ended(ring) = &mut self.storage
            && let Some(ring) = ring.take()
        {
            self.storage = Storage::InProcess(ring);
        }
        match &mut self.storage {
            Storage::InDriver { parts, waiting, posted } => {
                parts.clear();
                *waiting = 0;
                *posted
            }
            Storage::InProcess(ring) => ring.discard(),
            Storage::Ended(_) => 0,
        }
    }

    /// Whether it has a ring, or is as it was made.
    pub fn may_map(&self) -> bool {
        matches!(self.storage, Storage::InDriver { posted: 0, .. } | Storage::InProcess(_))
    }

    /// Moves to a ring, which [`Self::may_map`] allows. It gives the old storage, to be freed outside the lock.
    pub fn map(&mut self, memory: RingMemory, geometry: Geometry) -> Storage {
        let taken = self.ring().map_or(0, WorkRing::taken);
        let ring = WorkRing::new(memory, geometry, header::RECEIVES_POSTED, taken);
        core::mem::replace(&mut self.storage, Storage::InProcess(ring))
    }

    pub fn ring(&self) -> Option<&WorkRing> {
        match &self.storage {
            Storage::InProcess(ring) | Storage::Ended(Some(ring)) => Some(ring),
            _ => None,
        }
    }

    /// Gives its storage, to be freed outside the lock.
    pub fn end(&mut self) -> Storage {
        core::mem::replace(&mut self.storage, Storage::Ended(None))
    }

    /// Room for `depth` receives of `max_segments` each, for [`Self::begin_resize`].
    pub(super) fn room(depth: u32, max_segments: u32) -> Result<Ring<Part>> {
        resizable::ring(depth * max_segments)
    }

    /// A ring is large enough already, and needs no room.
    pub(super) fn begin_resize(&mut self, depth: u32, room: Option<Ring<Part>>) {
        self.depth = depth;
        if let (Storage::InDriver { parts, .. }, Some(room)) = (&mut self.storage, room) {
            parts.begin_resize(room);
        }
    }

    /// `Some` once it is over, with any old storage to be freed outside the lock.
    pub(super) fn continue_resize(&mut self) -> Option<Option<Ring<Part>>> {
        match &mut self.storage {
            Storage::InDriver { parts, .. } => parts.continue_resize().map(Some),
            _ => Some(None),
        }
    }
}

impl Storage {
    /// Lets go of a ring for good.
    pub fn close(self) {
        if let Self::InProcess(ring) | Self::Ended(Some(ring)) = self {
            ring.memory.close();
        }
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

    #[inline]
    fn add(&mut self, segment: Segment) {
        if self.segments.push_within_capacity(segment).is_err() {
            bug!("a receive has more segments than its queue allows");
            // With no room at all it fails, as too short.
            self.segments.clear();
        }
    }
}
