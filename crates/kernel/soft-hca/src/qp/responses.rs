//! What a reliable responder owes its peer. Responses leave in the order of their requests.

use complib_kmode::mem::{Ring, SharedBytes};
use iba::packet::{Aeth, Headers, Nak, Operation, Position, Psn, Syndrome};
use verbs::{Access, OrNoMemory, Result};

use super::context::Context;
use super::path::PathMtu;
use super::{Outgoing, Source, TRAIN_BYTES};
use crate::TAG;
use crate::limits::MAX_READS;
use crate::memory::{RemoteRange, is_window, no_bytes};

#[derive(Clone, Copy)]
pub enum Answer {
    /// What remains to be read.
    Read(RemoteRange),
    /// The value that the operation found.
    Atomic(u64),
}

/// A read or an atomic, kept after it is answered in case it is asked for again.
#[derive(Clone, Copy)]
struct Fetch {
    first_psn: Psn,
    packets: u32,
    answer: Answer,
    /// The message sequence number that its response carries.
    messages: u32,
    /// The PSN of its next response, while any is due.
    due: Option<Psn>,
    /// The next response is the first after a request.
    opening: bool,
    /// Its last response has been sent at least once.
    answered: bool,
}

pub struct Responses {
    fetches: Ring<Fetch>,
    /// How many of those have a response due.
    due: u8,
    /// Goes out after them. A later acknowledgement covers an earlier one.
    acknowledgement: Option<(Psn, Syndrome)>,
    /// A response is on its way, which an acknowledgement must not overtake.
    pub in_flight: bool,
    has_turn: bool,
}

impl Responses {
    pub fn new(reliable: bool) -> Result<Self> {
        let fetches = Ring::try_with_capacity(TAG, if reliable { MAX_READS.into() } else { 0 })
            .or_no_memory()?;
        Ok(Self { fetches, due: 0, acknowledgement: None, in_flight: false, has_turn: false })
    }

    pub fn clear(&mut self) {
        self.fetches.clear();
        (self.due, self.acknowledgement) = (0, None);
    }

    #[inline]
    pub fn are_pending(&self) -> bool {
        self.due != 0 || self.acknowledgement.is_some()
    }

    /// True on every other call.
    pub fn take_turn(&mut self) -> bool {
        self.has_turn = !self.has_turn;
        self.has_turn
    }

    #[inline]
    pub fn acknowledge(&mut self, psn: Psn, syndrome: Syndrome) {
        // A NAK that has not gone out says all that the acknowledgement of a duplicate would, and more.
        if syndrome != Syndrome::Ack
            || self.acknowledgement.is_none_or(|(_, waiting)| waiting == Syndrome::Ack)
        {
            self.acknowledgement = Some((psn, syndrome));
        }
    }

    /// The packet that a NAK would ask for has come.
    #[inline]
    pub fn withdraw_nak(&mut self) {
        if let Some((psn, waiting)) = self.acknowledgement
            && waiting != Syndrome::Ack
        {
            self.acknowledgement = Some((psn.previous(), Syndrome::Ack));
        }
    }

    /// Whether one more read or atomic is within `limit`.
    pub fn have_room(&self, limit: u8) -> bool {
        self.fetches.iter().rev().take_while(|fetch| !fetch.answered).count() < limit.into()
    }

    /// Owes the response to a new request, which follows `messages` others.
    pub fn add(&mut self, first_psn: Psn, packets: u32, answer: Answer, messages: u32) {
        if self.fetches.is_full() && self.fetches.pop().is_some_and(|oldest| oldest.due.is_some()) {
            self.due -= 1;
        }
        let messages = messages.wrapping_add(1);
        let fetch = Fetch {
            first_psn,
            packets,
            answer,
            messages,
            due: Some(first_psn),
            opening: true,
            answered: false,
        };
        self.due += u8::from(self.fetches.push(fetch).is_ok());
    }

    /// Owes the rest of a read again, from `psn` on.
    pub fn repeat_read(&mut self, psn: Psn, range: RemoteRange, mtu: PathMtu) {
        self.repeat(psn, |fetch| {
            let rest = fetch.packets - psn.since(fetch.first_psn);
            (matches!(fetch.answer, Answer::Read(_)) && mtu.packets(range.length) == rest)
                .then_some(Answer::Read(range))
        });
    }

    pub fn repeat_atomic(&mut self, psn: Psn) {
        self.repeat(psn, |fetch| {
            Some(fetch.answer).filter(|answer| matches!(answer, Answer::Atomic(_)))
        });
    }

    fn repeat(&mut self, psn: Psn, answer_of: impl FnOnce(&Fetch) -> Option<Answer>) {
        // The newest is meant: after a wrap of the PSNs, an older one may cover the same number.
        let age =
            self.fetches.iter().rev().position(|fetch| psn.since(fetch.first_psn) < fetch.packets);
        if let Some(fetch) = age.and_then(|age| self.fetches.get_mut(self.fetches.len() - 1 - age))
            && let Some(answer) = answer_of(fetch)
        {
            self.due += u8::from(fetch.due.replace(psn).is_none());
            (fetch.answer, fetch.opening) = (answer, true);
        }
    }

    fn oldest_due(&mut self) -> Option<&mut Fetch> {
        let index = self.fetches.iter().position(|fetch| fetch.due.is_some())?;
        self.fetches.get_mut(index)
    }
}

impl Context {
    /// Makes the acknowledgement that is owed, if nothing has to go before it.
    #[inline]
    pub(super) fn reply_at_once(&mut self, reply: &mut Headers) -> bool {
        self.responses.due == 0
            && !self.responses.in_flight
            && self.next_acknowledgement(reply).is_some()
    }

    #[inline]
    fn next_acknowledgement<'a>(&mut self, headers: &mut Headers) -> Option<Outgoing<'a>> {
        let (psn, syndrome) = self.responses.acknowledgement.take()?;
        headers.aeth = Aeth::new(syndrome, self.responder.messages);
        let link = self.address_peer(Operation::ACKNOWLEDGE, psn, headers)?;
        headers.set_payload_size(0);
        Some(Outgoing { link, payload: no_bytes(), count: 1, first_member: 0 })
    }

    pub(super) fn next_response<'a>(
        &mut self,
        source: Source<'a>,
        headers: &mut Headers,
    ) -> Option<Outgoing<'a>> {
        self.responses.in_flight = true;
        let Some(fetch) = self.responses.oldest_due() else {
            return self.next_acknowledgement(headers);
        };
        let (psn, mtu) = (fetch.due?, self.settings.mtu);
        let left = fetch.packets - psn.since(fetch.first_psn);
        let mut position = Position { first: core::mem::take(&mut fetch.opening), last: left == 1 };
        let (mut count, mut payload) = (1, no_bytes());
        let (mut operation, mut syndrome) = (Operation::ATOMIC_ACKNOWLEDGE, Syndrome::Ack);
        match &mut fetch.answer {
            Answer::Atomic(original) => headers.original.set(*original),
            Answer::Read(range) => {
                let through_window = is_window(range.rkey);
                if source.trains && !position.first && !position.last && !through_window {
                    count = mtu.full_packets(TRAIN_BYTES).min(left - 1);
                }
                let piece = RemoteRange { length: range.length.min(count * mtu.bytes()), ..*range };
                let Source { keys, scratch, .. } = source;
                let read = keys.remote(
                    &self.subnet.keys,
                    self.pd,
                    piece,
                    Access::RDMA_READ,
                    |bytes: SharedBytes<'_>| {
                        if !through_window {
                            return Some(bytes);
                        }
                        Some(SharedBytes::from(&*bytes.read_into(scratch)?))
                    },
                );
                if let Some(bytes) = read.flatten() {
                    *range = range.after(piece.length);
                    (payload, operation) = (bytes, Operation::read_response(position));
                } else if fetch.answered {
                    // A program may deregister once a read is over, so a late duplicate must not end the
                    // connection. Only a requester that still waits heeds this NAK.
                    (operation, syndrome) =
                        (Operation::ACKNOWLEDGE, Syndrome::Nak(Nak::RemoteAccess));
                    (count, position.last) = (1, true);
                } else {
                    self.responses.clear();
                    self.refuse(psn, Nak::RemoteAccess);
                    return None;
                }
            }
        }
        headers.aeth = Aeth::new(syndrome, fetch.messages);
        fetch.due = (!position.last).then(|| psn.plus(count));
        fetch.answered |= position.last;
        self.responses.due -= u8::from(position.last);
        let link = self.address_peer(operation, psn, headers)?;
        headers.set_payload_size(payload.len().min(mtu.bytes() as usize));
        Some(Outgoing { link, payload, count, first_member: 0 })
    }
}
