//! What a work queue refuses at once. The software adapter and a library that fills its rings apply the same rules.

use core::ops::Deref;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use super::{Cause, DatagramTarget, Field, Operation, QpCreate, QpState, QpType, Refusal, Status};
use crate::packet::MULTICAST_QP;

/// The most bytes in an inline send, on any adapter.
pub const MAX_INLINE: usize = 1024;

/// The size of a request's local side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PayloadSize {
    /// So many segments.
    Segments(u32),
    /// So many inline bytes.
    Inline(u32),
}

impl QpCreate {
    /// Whether a QP of this kind and actual size can take such a request on its send queue.
    #[inline]
    pub fn check_send(
        &self,
        operation: &Operation,
        payload: PayloadSize,
        target: Option<&DatagramTarget>,
    ) -> Result<(), Refusal> {
        let qp_type = self.qp_type;
        let is_connected =
            matches!(qp_type, QpType::ReliableConnected | QpType::UnreliableConnected);
        let is_offered = match operation {
            Operation::Send { .. } => true,
            Operation::RdmaWrite { .. }
            | Operation::Bind(_)
            | Operation::LocalInvalidate { .. } => is_connected,
            _ => qp_type == QpType::ReliableConnected,
        };
        if !is_offered {
            return Err(Status::InvalidWrType.because(Cause::OperationNotOffered { qp_type }));
        }
        match target {
            None if is_connected => {}
            None => return Err(Status::InvalidAvHandle.because(Cause::NeedsDestination)),
            Some(_) if is_connected => {
                return Err(Status::InvalidParameter.because(Cause::HasDestination));
            }
            Some(target) => {
                Field::RemoteQp.at_most(
                    target.remote_qp,
                    MULTICAST_QP,
                    Status::InvalidParameter,
                )?;
            }
        }
        match payload {
            PayloadSize::Segments(count) => {
                Field::Segments.at_most(count, self.sq_sge, Status::InvalidMaxSge)
            }
            PayloadSize::Inline(_) if !operation.has_source() => {
                Err(Status::InvalidParameter.because(Cause::InlineWithoutSource))
            }
            PayloadSize::Inline(bytes) => {
                let status = if bytes as usize > MAX_INLINE {
                    Status::InvalidSetting
                } else {
                    Status::InvalidParameter
                };
                Field::InlineBytes.at_most(bytes, self.sq_max_inline, status)
            }
        }
        .map(drop)
    }
}

impl QpState {
    /// Whether the send queue takes requests in this state.
    #[inline]
    pub fn check_may_send(self) -> Result<(), Refusal> {
        self.refuse_posts_if(matches!(self, Self::Reset | Self::Init | Self::Rtr))
    }

    /// Whether the receive queue does.
    #[inline]
    pub fn check_may_receive(self) -> Result<(), Refusal> {
        self.refuse_posts_if(self == Self::Reset)
    }

    #[inline]
    fn refuse_posts_if(self, is_refused: bool) -> Result<(), Refusal> {
        if is_refused {
            return Err(Status::InvalidQpState.because(Cause::PostInState { state: self }));
        }
        Ok(())
    }
}

/// How many slots a work queue has got back since it was made. The count wraps.
///
/// As on hardware, a request keeps its slot until its completion, or a later one of its queue, has been polled. So
/// each completion carries the count of its queue's requests up to its own.
#[derive(Debug, Default)]
pub struct FreedSlots(AtomicU32);

impl FreedSlots {
    /// Whether a queue of `depth` slots, which has taken `posted` requests so far, has one free.
    #[inline]
    pub fn has_room(&self, posted: u32, depth: u32) -> bool {
        posted.wrapping_sub(self.0.load(Relaxed)) < depth
    }

    /// Frees the slots of the first `count` requests, and says how many were still taken.
    #[inline]
    fn free_up_to(&self, count: u32) -> u32 {
        let before =
            self.0.try_update(Relaxed, Relaxed, |freed| is_after(count, freed).then_some(count));
        before.map_or(0, |before| count.wrapping_sub(before))
    }
}

#[inline]
fn is_after(count: u32, other: u32) -> bool {
    count.wrapping_sub(other).cast_signed() > 0
}

/// The [`FreedSlots`] of a QP. `Shared` points to those of its SRQ.
#[derive(Debug)]
pub struct QpSlots<Shared> {
    /// Of its send queue.
    pub sends: FreedSlots,
    /// Of the receives that it has taken, from whichever queue.
    pub receives: FreedSlots,
    srq: Option<Shared>,
}

impl<Shared: Deref<Target = FreedSlots>> QpSlots<Shared> {
    /// Those of a new QP.
    pub fn new(srq: Option<Shared>) -> Self {
        Self { sends: FreedSlots::default(), receives: FreedSlots::default(), srq }
    }

    /// Whether the slot of the request with this count is still taken.
    pub fn is_taken(&self, is_receive: bool, count: u32) -> bool {
        is_after(count, if is_receive { &self.receives } else { &self.sends }.0.load(Relaxed))
    }

    /// Frees the slots of the first `count` requests of one queue, and says whether any was still taken. If none was,
    /// a completion with this count dates from before a reset or a destroy, and is dropped.
    #[inline]
    pub fn free(&self, is_receive: bool, count: u32) -> bool {
        if !is_receive {
            return self.sends.free_up_to(count) != 0;
        }
        let freed = self.receives.free_up_to(count);
        if let Some(srq) = &self.srq {
            srq.0.fetch_add(freed, Relaxed);
        }
        freed != 0
    }

    /// Frees what a reset or a destroy has discarded: the first `sends` and the first `receives`.
    pub fn discard(&self, sends: u32, receives: u32) {
        self.free(false, sends);
        self.free(true, receives);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_are_counted_across_the_wrap() {
        let freed = FreedSlots(AtomicU32::new(u32::MAX - 1));
        assert!(freed.has_room(1, 4) && !freed.has_room(2, 4));
        assert_eq!(
            (freed.free_up_to(1), freed.free_up_to(1), freed.free_up_to(u32::MAX)),
            (3, 0, 0)
        );
        assert!(freed.has_room(4, 4) && !freed.has_room(5, 4));
    }
}
