//! Posted sends.

use complib_kmode::OrBug;
use complib_kmode::mem::{Ring, Vec};
use iba::packet::Psn;
use verbs::{
    AvAttr, CompletionType, DatagramTarget, Operation, OrNoMemory, Payload, QpCreate, Result,
    Segment, SendFlags, Status, queue_bytes,
};

use crate::TAG;
use crate::memory::{Bind, total_length};

#[derive(Clone, Copy)]
pub enum Action {
    Transfer(Operation),
    Bind(Bind),
}

/// Where a datagram goes. It is a copy, so the address vector may be destroyed.
#[derive(Clone, Copy)]
pub struct Route {
    pub av: AvAttr,
    pub target: DatagramTarget,
}

#[derive(Clone, Copy)]
pub struct SendWqe {
    pub wr_id: u64,
    pub action: Action,
    pub length: u32,
    pub signaled: bool,
    pub solicited: bool,
    pub fenced: bool,
    /// It goes on only when every earlier send has completed: a bind, or a send that is about to fail.
    pub waits_for_all: bool,
    pub inline: bool,
    segment_count: u8,
    /// Its place in the queue's arrays.
    slot: u32,
    /// Set when it starts.
    pub first_psn: Psn,
    pub packets: u32,
}

impl SendWqe {
    pub fn kind(&self) -> CompletionType {
        match self.action {
            Action::Transfer(Operation::Send { .. }) => CompletionType::Send,
            Action::Transfer(Operation::RdmaWrite { .. }) => CompletionType::RdmaWrite,
            Action::Transfer(Operation::RdmaRead { .. }) => CompletionType::RdmaRead,
            Action::Transfer(Operation::CompareSwap { .. }) => CompletionType::CompareSwap,
            Action::Transfer(Operation::FetchAdd { .. }) => CompletionType::FetchAdd,
            Action::Bind(_) => CompletionType::MwBind,
        }
    }

    pub fn immediate(&self) -> Option<u32> {
        match self.action {
            Action::Transfer(
                Operation::Send { immediate } | Operation::RdmaWrite { immediate, .. },
            ) => immediate,
            _ => None,
        }
    }

    /// Whether it is a read or an atomic, which only a response with data completes.
    pub fn is_rd_atomic(&self) -> bool {
        matches!(self.action, Action::Transfer(operation) if is_rd_atomic(&operation))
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

pub fn is_rd_atomic(operation: &Operation) -> bool {
    !matches!(operation, Operation::Send { .. } | Operation::RdmaWrite { .. })
}

/// Room for `width` items for each place in the queue.
struct Slots<T> {
    items: Vec<T>,
    width: usize,
}

impl<T: Copy + Default> Slots<T> {
    fn new(depth: u32, width: u32) -> Result<Self> {
        let items = Vec::try_filled(TAG, depth as usize * width as usize, T::default());
        Ok(Self { items: items.or_no_memory()?, width: width as usize })
    }

    /// `None` if the items do not fit.
    #[inline]
    fn put(&mut self, slot: u32, items: &[T]) -> Option<()> {
        let room = self.items.get_mut(slot as usize * self.width..)?.get_mut(..self.width)?;
        room.get_mut(..items.len())?.copy_from_slice(items);
        Some(())
    }

    #[inline]
    fn get(&self, slot: u32, count: usize) -> Option<&[T]> {
        let items = self.items.get(slot as usize * self.width..).and_then(|rest| rest.get(..count));
        items.or_bug("a send's slot is beyond its queue")
    }
}

pub struct SendQueue {
    sends: Ring<SendWqe>,
    segments: Slots<Segment>,
    inline: Slots<u8>,
    /// Empty in a connected QP.
    routes: Vec<Option<Route>>,
    next_slot: u32,
    signal_all: bool,
}

const _: () = assert!(size_of::<SendWqe>() + size_of::<Option<Route>>() <= queue_bytes::SEND);

impl SendQueue {
    /// The sizes in `create` are within their limits.
    pub fn new(create: &QpCreate, datagrams: bool) -> Result<Self> {
        let depth = create.sq_depth as usize;
        Ok(Self {
            sends: Ring::try_with_capacity(TAG, depth).or_no_memory()?,
            segments: Slots::new(create.sq_depth, create.sq_sge)?,
            inline: Slots::new(create.sq_depth, create.sq_max_inline)?,
            routes: Vec::try_filled(TAG, if datagrams { depth } else { 0 }, None).or_no_memory()?,
            next_slot: 0,
            signal_all: create.sq_signaled,
        })
    }

    pub fn len(&self) -> usize {
        self.sends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.sends.is_empty()
    }

    pub fn check_room(&self) -> Result<()> {
        if self.sends.is_full() { Err(Status::InsufficientResources) } else { Ok(()) }
    }

    #[inline]
    pub fn post(
        &mut self,
        wr_id: u64,
        action: Action,
        flags: SendFlags,
        payload: Payload<'_>,
        route: Option<Route>,
    ) -> Result<()> {
        self.check_room()?;
        let slot = self.next_slot;
        let (length, segment_count) = match payload {
            Payload::Segments(segments) => {
                self.segments.put(slot, segments).ok_or(Status::InvalidMaxSge)?;
                (total_length(segments), segments.len() as u8)
            }
            Payload::Inline(bytes) => {
                self.inline.put(slot, bytes).ok_or(Status::InvalidParameter)?;
                (bytes.len() as u32, 0)
            }
        };
        if let Some(stored) = self.routes.get_mut(slot as usize) {
            *stored = route;
        }
        let wqe = SendWqe {
            wr_id,
            action,
            length,
            signaled: self.signal_all || flags.contains(SendFlags::SIGNALED),
            solicited: flags.contains(SendFlags::SOLICITED),
            fenced: flags.contains(SendFlags::FENCE),
            waits_for_all: matches!(action, Action::Bind(_)),
            inline: matches!(payload, Payload::Inline(_)),
            segment_count,
            slot,
            first_psn: Psn::default(),
            packets: 0,
        };
        self.next_slot = if slot as usize + 1 == self.sends.capacity() { 0 } else { slot + 1 };
        self.sends
            .push(wqe)
            .or_bug("a send queue has no room within its depth")
            .map_err(|_| Status::Error)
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
        self.sends.pop()
    }

    pub fn clear(&mut self) {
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
