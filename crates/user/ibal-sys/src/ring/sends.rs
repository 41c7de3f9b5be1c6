//! Posting to a send ring.

use iba::verbs::{Cause, PayloadSize, Refusal, Status};
use ring_abi::{Flags, SendEntry, WORD, header, segment_to_words};

use super::memory::fill;
use super::{QpRings, ring_doorbell};
use crate::{Error, File, Payload, Result, SendWr, lock};

/// A send ring, while one thread posts to it.
pub struct SendQueue<'a> {
    rings: &'a QpRings,
    first: u32,
    posted: u32,
}

impl SendQueue<'_> {
    /// Adds a request after those that were pushed before.
    #[inline]
    pub fn push(&mut self, work: &SendWr<'_>) -> Result<()> {
        let written = self.rings.write_send(work, self.posted);
        written.map_err(|refusal| Error::post(self.count(), refusal))?;
        self.posted = self.posted.wrapping_add(1);
        Ok(())
    }

    #[inline]
    fn count(&self) -> usize {
        self.posted.wrapping_sub(self.first) as usize
    }
}

impl QpRings {
    /// Posts requests until one is refused.
    #[inline]
    pub(crate) fn post_sends<'a>(
        &self,
        file: &File,
        h_qp: u64,
        mut list: impl Iterator<Item = SendWr<'a>>,
        all_or_none: bool,
    ) -> Result<()> {
        self.post_sends_with(file, h_qp, |queue| {
            let mut outcome = list.try_for_each(|work| queue.push(&work));
            if all_or_none && let Err(Error::Post { posted, .. }) = &mut outcome {
                (queue.posted, *posted) = (queue.first, 0);
            }
            outcome
        })?
    }

    /// Posts what `fill` pushes, and rings the doorbell if the driver asks for it.
    #[inline]
    pub(crate) fn post_sends_with<T>(
        &self,
        file: &File,
        h_qp: u64,
        fill: impl FnOnce(&mut SendQueue<'_>) -> T,
    ) -> Result<T> {
        let mut posted = lock(&self.sends);
        let mut queue = SendQueue { rings: self, first: *posted, posted: *posted };
        let outcome = fill(&mut queue);
        *posted = queue.posted;
        let must_ring = queue.count() != 0
            && self.memory.publish(header::SENDS_POSTED, *posted).has(Flags::SEND_DOORBELL);
        drop(posted);
        if must_ring {
            ring_doorbell(file, h_qp)?;
        }
        Ok(outcome)
    }

    #[inline]
    fn write_send(&self, work: &SendWr<'_>, posted: u32) -> Result<(), Refusal> {
        let state = self.state().ok_or(Status::InvalidQpHandle.because(Cause::QueueEnded))?;
        let segments = work.segments();
        let payload = match work.payload {
            Payload::Inline(bytes) => {
                PayloadSize::Inline(bytes.len().try_into().unwrap_or(u32::MAX))
            }
            _ => PayloadSize::Segments(segments.clone().count().try_into().unwrap_or(u32::MAX)),
        };
        let destination = work.destination;
        if destination.is_some_and(|(av, _)| av.h_pd != self.h_pd) {
            return Err(Status::InvalidAvHandle.because(Cause::NeedsDestination));
        }
        self.create.check_send(
            &work.request.operation,
            payload,
            destination.as_ref().map(|(_, target)| target),
        )?;
        state.check_may_send()?;
        self.catch_up();
        let depth = self.create.sq_depth;
        if !self.slots.sends.has_room(posted, depth) {
            return Err(Status::InsufficientResources.because(Cause::SendQueueFull { depth }));
        }

        let destination = destination.map(|(av, target)| (av.route(), target));
        let (head, rest) =
            self.memory.words(self.send_ring.entry(posted)).split_at(SendEntry::WORDS);
        fill(head, SendEntry { request: work.request, payload, destination }.to_words());
        match work.payload {
            Payload::Inline(bytes) => fill(rest, bytes.chunks(WORD).map(padded_word)),
            _ => fill(rest, segments.flat_map(segment_to_words)),
        }
        Ok(())
    }
}

#[inline]
fn padded_word(bytes: &[u8]) -> u64 {
    let mut word = [0; WORD];
    ibal_abi::copy_prefix(&mut word, bytes);
    u64::from_ne_bytes(word)
}
