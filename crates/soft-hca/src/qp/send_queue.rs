//! Posted sends.

use complib_kmode::mem::{Ring, Vec};
use iba::packet::Psn;
use verbs::{
    AvAttr, CompletionType, DatagramTarget, Operation, OrNoMemory, Payload, QpCreate, Result,
    Segment, SendFlags, Status,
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
pub struct Send {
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

impl Send {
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

    /// Whether it is a read or an atomic, which only a response with data completes.
    pub fn fetches(&self) -> bool {
        matches!(self.action, Action::Transfer(operation) if fetches(&operation))
    }

    /// The PSN after its last.
    pub fn end_psn(&self) -> Psn {
        self.first_psn.plus(self.packets)
    }
}

pub fn fetches(operation: &Operation) -> bool {
    !matches!(operation, Operation::Send { .. } | Operation::RdmaWrite { .. })
}

pub struct SendQueue {
    sends: Ring<Send>,
    segments: Vec<Segment>,
    inline: Vec<u8>,
    /// Empty in a connected QP.
    routes: Vec<Option<Route>>,
    next_slot: u32,
    max_segments: usize,
    max_inline: usize,
    signal_all: bool,
}

impl SendQueue {
    /// The sizes in `create` are within their limits.
    pub fn new(create: &QpCreate, datagrams: bool) -> Result<Self> {
        let (depth, max_segments, max_inline) =
            (create.sq_depth as usize, create.sq_sge as usize, create.sq_max_inline as usize);
        Ok(Self {
            sends: Ring::try_with_capacity(TAG, depth).or_no_memory()?,
            segments: Vec::try_filled(TAG, depth * max_segments, Segment::default())
                .or_no_memory()?,
            inline: Vec::try_filled(TAG, depth * max_inline, 0).or_no_memory()?,
            routes: Vec::try_filled(TAG, if datagrams { depth } else { 0 }, None).or_no_memory()?,
            next_slot: 0,
            max_segments,
            max_inline,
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
        let slot = self.next_slot as usize;
        let (length, segment_count) = match payload {
            Payload::Segments(segments) if segments.len() > self.max_segments => {
                return Err(Status::InvalidMaxSge);
            }
            Payload::Inline(bytes) if bytes.len() > self.max_inline => {
                return Err(Status::InvalidParameter);
            }
            Payload::Segments(segments) => {
                self.segments[slot * self.max_segments..][..segments.len()]
                    .copy_from_slice(segments);
                (total_length(segments), segments.len() as u8)
            }
            Payload::Inline(bytes) => {
                self.inline[slot * self.max_inline..][..bytes.len()].copy_from_slice(bytes);
                (bytes.len() as u32, 0)
            }
        };
        if let Some(stored) = self.routes.get_mut(slot) {
            *stored = route;
        }
        let send = Send {
            wr_id,
            action,
            length,
            signaled: self.signal_all || flags.contains(SendFlags::SIGNALED),
            solicited: flags.contains(SendFlags::SOLICITED),
            fenced: flags.contains(SendFlags::FENCE),
            waits_for_all: matches!(action, Action::Bind(_)),
            inline: matches!(payload, Payload::Inline(_)),
            segment_count,
            slot: self.next_slot,
            first_psn: Psn::default(),
            packets: 0,
        };
        self.next_slot = if slot + 1 == self.sends.capacity() { 0 } else { self.next_slot + 1 };
        self.sends.push(send).map_err(|_| Status::InsufficientResources)
    }

    /// Index 0 is the oldest.
    #[inline]
    pub fn get(&self, index: usize) -> Option<&Send> {
        self.sends.get(index)
    }

    #[inline]
    pub fn get_mut(&mut self, index: usize) -> Option<&mut Send> {
        self.sends.get_mut(index)
    }

    #[inline]
    pub fn pop(&mut self) -> Option<Send> {
        self.sends.pop()
    }

    pub fn clear(&mut self) {
        self.sends.clear();
    }

    #[inline]
    pub fn segments(&self, send: &Send) -> &[Segment] {
        &self.segments[send.slot as usize * self.max_segments..][..send.segment_count.into()]
    }

    /// The payload of an inline send.
    pub fn inline(&self, send: &Send) -> &[u8] {
        &self.inline[send.slot as usize * self.max_inline..][..send.length as usize]
    }

    pub fn route(&self, send: &Send) -> Option<&Route> {
        self.routes.get(send.slot as usize)?.as_ref()
    }
}
