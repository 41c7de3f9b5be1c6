//! Posted sends.

use complib_kmode::OrBug;
use complib_kmode::mem::{Ring, Vec};
use iba::packet::Psn;
use verbs::{
    AvAttr, DatagramTarget, Operation, OrNoMemory, PayloadSize, QpCreate, Result, Segment,
    SendFlags, SendRequest, queue_bytes,
};

use crate::TAG;
use crate::memory::total_length;

/// Where a datagram goes. It is a copy, so the address vector may be destroyed.
#[derive(Clone, Copy)]
pub struct Route {
    pub av: AvAttr,
    pub target: DatagramTarget,
}

#[derive(Clone, Copy)]
pub struct SendWqe {
    pub wr_id: u64,
    pub operation: Operation,
    pub length: u32,
    pub signaled: bool,
    pub solicited: bool,
    pub fenced: bool,
    /// It goes on only when every earlier send has completed, since only its own completion is left.
    pub waits_for_all: bool,
    /// It is a bind or an invalidation, and has been carried out.
    pub is_done: bool,
    pub inline: bool,
    segment_count: u8,
    /// Its place in the queue's arrays.
    slot: u32,
    /// Set when it starts.
    pub first_psn: Psn,
    pub packets: u32,
    /// In strict mode, of its source when it was posted.
    pub fingerprint: Option<u64>,
}

impl SendWqe {
    /// Whether it is a read or an atomic, which only a response with data completes.
    pub fn is_rd_atomic(&self) -> bool {
        self.operation.is_rd_atomic()
    }

    /// Whether `psn` is one of its own, once it has started.
    #[inline]
    pub fn covers(&self, psn: Psn) -> bool {
        psn.since(self.first_psn) < self.packets
    }

    /// The PSN after its last.
    pub fn end_psn(&self) -> Psn {
        self.first_psn.plus(self.packets)
    }
}

/// Where the local side of a new send goes.
pub enum Room<'a> {
    Segments(&'a mut [Segment]),
    Inline(&'a mut [u8]),
}

/// Room for `width` items for each place in the queue.
struct PerSlot<T> {
    items: Vec<T>,
    width: usize,
}

impl<T: Copy + Default> PerSlot<T> {
    fn new(depth: u32, width: u32) -> Result<Self> {
        let items = Vec::try_filled(TAG, depth as usize * width as usize, T::default());
        Ok(Self { items: items.or_no_memory()?, width: width as usize })
    }

    #[inline]
    fn get_mut(&mut self, slot: u32, count: u32) -> Option<&mut [T]> {
        let room = self
            .items
            .get_mut(slot as usize * self.width..)
            .and_then(|rest| rest.get_mut(..self.width));
        room.and_then(|room| room.get_mut(..count as usize)).or_bug("a send does not fit its slot")
    }

    #[inline]
    fn get(&self, slot: u32, count: usize) -> Option<&[T]> {
        let items = self.items.get(slot as usize * self.width..).and_then(|rest| rest.get(..count));
        items.or_bug("a send's slot is beyond its queue")
    }
}

pub struct SendQueue {
    sends: Ring<SendWqe>,
    segments: PerSlot<Segment>,
    inline: PerSlot<u8>,
    /// Empty in a connected QP.
    routes: Vec<Option<Route>>,
    next_slot: u32,
    /// How many sends have completed or been discarded. The count wraps.
    ended: u32,
    /// How many of the newest sends strict mode holds back.
    pub held: usize,
    /// How many have a fence.
    fences: u32,
    signal_all: bool,
}

const _: () = assert!(size_of::<SendWqe>() + size_of::<Option<Route>>() <= queue_bytes::SEND);

impl SendQueue {
    /// The sizes in `create` are within their limits.
    pub fn new(create: &QpCreate, datagrams: bool) -> Result<Self> {
        let depth = create.sq_depth as usize;
        Ok(Self {
            sends: Ring::try_with_capacity(TAG, depth).or_no_memory()?,
            segments: PerSlot::new(create.sq_depth, create.sq_sge)?,
            inline: PerSlot::new(create.sq_depth, create.sq_max_inline)?,
            routes: Vec::try_filled(TAG, if datagrams { depth } else { 0 }, None).or_no_memory()?,
            next_slot: 0,
            ended: 0,
            held: 0,
            fences: 0,
            signal_all: create.sq_signaled,
        })
    }

    pub fn len(&self) -> usize {
        self.sends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.sends.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.sends.is_full()
    }

    /// How many of the oldest sends are not held back.
    #[inline]
    pub fn released(&self) -> usize {
        self.len() - self.held
    }

    pub fn has_fence(&self) -> bool {
        self.fences != 0
    }

    pub fn ended(&self) -> u32 {
        self.ended
    }

    /// How many sends have ever been posted. The count wraps.
    pub fn posted(&self) -> u32 {
        self.ended.wrapping_add(self.len() as u32)
    }

    /// Adds a send that [`QpCreate::check_send`] allows to a queue that is not full. `fill` copies its local side.
    #[inline]
    pub fn post(
        &mut self,
        request: &SendRequest,
        payload: PayloadSize,
        route: Option<Route>,
        fill: impl FnOnce(Room<'_>) -> Option<()>,
    ) -> Option<()> {
        let (slot, flags) = (self.next_slot, request.flags);
        let (length, segment_count) = match payload {
            PayloadSize::Segments(count) => {
                let segments = self.segments.get_mut(slot, count)?;
                fill(Room::Segments(segments))?;
                (total_length(segments), count as u8)
            }
            PayloadSize::Inline(length) => {
                fill(Room::Inline(self.inline.get_mut(slot, length)?))?;
                (length, 0)
            }
        };
        if let Some(stored) = self.routes.get_mut(slot as usize) {
            *stored = route;
        }
        let wqe = SendWqe {
            wr_id: request.wr_id,
            operation: request.operation,
            length,
            signaled: self.signal_all || flags.contains(SendFlags::SIGNALED),
            solicited: flags.contains(SendFlags::SOLICITED),
            fenced: flags.contains(SendFlags::FENCE),
            waits_for_all: false,
            is_done: false,
            inline: matches!(payload, PayloadSize::Inline(_)),
            segment_count,
            slot,
            first_psn: Psn::default(),
            packets: 0,
            fingerprint: None,
        };
        self.sends.push(wqe).or_bug("a send queue has no room within its depth").ok()?;
        self.next_slot = if slot as usize + 1 == self.sends.capacity() { 0 } else { slot + 1 };
        self.fences += u32::from(wqe.fenced);
        Some(())
    }

    /// Index 0 is the oldest.
    #[inline]
    pub fn get(&self, index: usize) -> Option<&SendWqe> {
        self.sends.get(index)
    }

    #[inline]
    pub fn get_mut(&mut self, index: usize) -> Option<&mut SendWqe> {
        self.sends.get_mut(index)
    }

    #[inline]
    pub fn pop(&mut self) -> Option<SendWqe> {
        let oldest = self.sends.pop()?;
        self.ended = self.ended.wrapping_add(1);
        self.held = self.held.min(self.len());
        self.fences -= u32::from(oldest.fenced);
        Some(oldest)
    }

    /// Drops every send. The count goes on from `posted`, if a ring has the true one.
    pub fn discard(&mut self, posted: Option<u32>) {
        (self.ended, self.held, self.fences) = (posted.unwrap_or(self.posted()), 0, 0);
        self.sends.clear();
    }

    #[inline]
    pub fn segments(&self, wqe: &SendWqe) -> Option<&[Segment]> {
        self.segments.get(wqe.slot, wqe.segment_count.into())
    }

    /// The payload of an inline send.
    pub fn inline(&self, wqe: &SendWqe) -> Option<&[u8]> {
        self.inline.get(wqe.slot, wqe.length as usize)
    }

    pub fn route(&self, wqe: &SendWqe) -> Option<&Route> {
        self.routes.get(wqe.slot as usize)?.as_ref()
    }
}
