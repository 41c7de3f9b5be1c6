//! A QP's rings. A send is copied from there into the send queue when its turn is near, and a receive when a message
//! needs it.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::fence;

use ring_abi::{Flags, Geometry, SendEntry, header, segment_from_words};
use verbs::{Cause, QpState, QueueFill, Refusal, Status};

use super::context::{Context, Receives};
use super::send_queue::{Room, Route};
use crate::av::check_route;
use crate::queue::{ReceiveQueue, Storage};
use crate::ring::{RingMemory, WorkRing};

/// How many sends one hold of the QP's lock copies.
const FETCH_BATCH: usize = 8;

pub struct SendRing {
    ring: WorkRing,
    /// The driver will look at the ring again by itself, and has told the process so.
    is_draining: bool,
    /// Nothing more is taken from it until a reset.
    is_corrupt: bool,
}

impl Context {
    /// Gives the receive queue's old storage, to be freed outside the lock.
    pub(super) fn map_rings(&mut self, memory: &RingMemory) -> Result<Option<Storage>, Refusal> {
        let has_receives = matches!(&self.receives, Receives::Own(queue) if !queue.may_map());
        if self.state != QpState::Reset
            || self.send_ring.is_some()
            || self.sends.ended() != 0
            || has_receives
        {
            return Err(Status::InvalidState.because(Cause::RingTooLate));
        }
        let (sends, receives) = Geometry::of_qp(&self.create);
        let ring = WorkRing::new(memory.clone(), sends, header::SENDS_POSTED, 0);
        self.send_ring = Some(SendRing { ring, is_draining: false, is_corrupt: false });
        self.publish_flags();
        Ok(match &mut self.receives {
            Receives::Own(queue) => Some(queue.map(memory.clone(), receives)),
            Receives::Shared(_) => None,
        })
    }

    /// Takes the rings away from a QP that has been reset for good. They are closed and freed outside the lock.
    pub(super) fn unmap_rings(&mut self) -> (Option<RingMemory>, Option<Storage>) {
        let receives = match &mut self.receives {
            Receives::Own(queue) => Some(queue.end()),
            Receives::Shared(_) => None,
        };
        (self.send_ring.take().map(|sends| sends.ring.memory), receives)
    }

    /// Tells the process the QP's state, and which posts need the doorbell.
    #[inline]
    pub(super) fn publish_flags(&self) {
        if let Some(SendRing { ring, is_draining, .. }) = &self.send_ring {
            let flags = Flags::of_qp(self.state, !is_draining, self.is_receive_awaited());
            ring.memory.words().store(header::FLAGS, flags.0);
        }
    }

    /// Has the process ring for the receives that it posts from now on, and counts those that it has posted.
    pub(super) fn publish_error(&mut self) {
        self.publish_flags();
        fence(SeqCst);
        self.count_receives();
    }

    /// Finds the receives that are to be flushed. The caller must then run the QP.
    fn count_receives(&mut self) {
        if let Receives::Own(queue) = &mut self.receives {
            queue.refresh();
        }
    }

    /// The requests that wait in its queues or in its SRQ, with those in rings.
    pub(super) fn fill(&self) -> QueueFill {
        let in_ring = self.send_ring.as_ref().map_or(0, |sends| sends.ring.claimed_waiting());
        let count = |queue: &ReceiveQueue| {
            queue.ring().map_or_else(|| queue.waiting(), WorkRing::claimed_waiting)
        };
        let receives = match &self.receives {
            Receives::Own(queue) => count(queue),
            Receives::Shared(queue) => queue.with_receives(|receives| count(receives)),
        };
        QueueFill { sends: self.sends.len() as u32 + in_ring, receives }
    }

    /// Drops every request without a completion, and frees all slots.
    pub(super) fn discard_requests(&mut self) {
        let is_taken = self.recv_wqe.wr_id.take().is_some();
        self.ended_receives = match &mut self.receives {
            Receives::Own(queue) => queue.discard(),
            Receives::Shared(_) => self.ended_receives.wrapping_add(is_taken.into()),
        };
        self.sends.discard(self.send_ring.as_mut().map(|sends| sends.ring.discard()));
        self.slots.freed.discard(self.sends.ended(), self.ended_receives);
        if let Some(sends) = &mut self.send_ring {
            (sends.is_draining, sends.is_corrupt) = (false, false);
            let counts = u64::from(self.ended_receives) << 32 | u64::from(self.sends.ended());
            sends.ring.memory.words().store(header::DISCARDED, counts);
        }
    }

    /// Copies a batch of sends from the ring into the send queue, and says how many.
    #[inline]
    pub(super) fn fetch_sends(&mut self) -> usize {
        let (create, ports, queue) = (&self.create, self.ports, &mut self.sends);
        let Some(sends) = self.send_ring.as_mut().filter(|sends| !sends.is_corrupt) else {
            return 0;
        };
        let mut fetched = 0;
        while fetched < FETCH_BATCH && !queue.is_full() && self.state.check_may_send().is_ok() {
            let taken = sends.ring.take(|words| {
                let SendEntry { request, payload, destination } =
                    SendEntry::from_words(words.copy(0))?;
                create
                    .check_send(
                        &request.operation,
                        payload,
                        destination.as_ref().map(|(_, target)| target),
                    )
                    .ok()?;
                let route = match destination {
                    Some((av, target)) => {
                        Some(check_route(ports, &av).ok().map(|()| Route { av, target })?)
                    }
                    None => None,
                };
                queue.post(&request, payload, route, |room| match room {
                    Room::Inline(bytes) => words.copy_bytes(SendEntry::WORDS, bytes),
                    Room::Segments(segments) => {
                        for (index, segment) in segments.iter_mut().enumerate() {
                            *segment = segment_from_words(words.copy(SendEntry::WORDS + 2 * index));
                        }
                        Some(())
                    }
                })
            });
            match taken {
                Ok(true) => fetched += 1,
                Ok(false) => break,
                Err(cause) => {
                    sends.is_corrupt = true;
                    self.enter_fatal_error(cause);
                    break;
                }
            }
        }
        fetched
    }

    /// Serves the doorbell, and says how many sends it has fetched. Unless the caller `repeats` this, the rest are
    /// fetched when their turn comes.
    #[inline]
    pub(super) fn answer_doorbell(&mut self, repeats: bool) -> usize {
        if self.state == QpState::Error {
            self.count_receives();
        }
        self.announce_receive();
        let fetched = self.fetch_sends();
        if fetched == FETCH_BATCH && !repeats {
            self.set_draining(true);
        }
        fetched
    }

    /// While earlier sends wait, later ones could not go either, so the process need not ring for them. Once none
    /// waits, this fetches them.
    #[inline]
    pub(super) fn follow_send_ring(&mut self) {
        let Some(SendRing { is_draining, .. }) = self.send_ring else { return };
        if self.requester.cursor < self.sends.len() {
            // Strict mode must see each send when it is posted.
            return self.set_draining(!self.transport.strict.is_on() || is_draining);
        }
        if is_draining && self.fetch_sends() == 0 && !self.sends.is_full() {
            self.set_draining(false);
            fence(SeqCst);
            let has_missed_one = self.fetch_sends() != 0;
            self.set_draining(has_missed_one);
        }
    }

    #[inline]
    fn set_draining(&mut self, is_draining: bool) {
        if let Some(sends) =
            self.send_ring.as_mut().filter(|sends| sends.is_draining != is_draining)
        {
            sends.is_draining = is_draining;
            self.publish_flags();
        }
    }
}
