//! The half of a QP that turns sends into request packets.

use complib_kmode::mem::SharedBytes;
use complib_kmode::time::{Duration, Instant};
use iba::packet::{self, AtomicEth, Headers, MAX_PAYLOAD, Position, Psn, Reth, Transport};
use verbs::{Access, CompletionStatus, Operation, QpState, RemoteAddress};

use super::context::Context;
use super::send_queue::{Action, Send};
use super::{Outgoing, Source, TRAIN_BYTES};
use crate::limits::MAX_MESSAGE;
use crate::memory::{KeyCache, contiguous, no_bytes};
use crate::network::Outcome;

/// The most packets that may be unacknowledged when a request is sent. It also bounds the sends that one
/// acknowledgement completes.
const WINDOW: u32 = 128;
/// How long a datagram waits when the switch has no room for it.
const CONGESTION_PAUSE: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Wait {
    #[default]
    Nothing,
    /// For an acknowledgement, until the timeout.
    Acknowledgement(Instant),
    /// Before anything is sent again.
    Pause(Instant),
}

/// The PSNs are in the order `unacknowledged`, `next`, `unsent`.
#[derive(Clone, Copy, Default)]
pub struct Requester {
    /// The oldest PSN not yet acknowledged. It belongs to the oldest send.
    pub unacknowledged: Psn,
    /// The PSN to send next. It belongs to the send at `cursor`.
    pub next: Psn,
    /// The first PSN that has never been sent.
    pub unsent: Psn,
    pub cursor: usize,
    /// How many of the oldest sends have their PSNs.
    pub started: usize,
    /// The reads and atomics among those.
    pub fetches: u8,
    /// Retries since the last progress.
    pub retries: u8,
    pub rnr_retries: u8,
    /// The cursor went back and nothing has been acknowledged since, so further signs of the same loss are ignored.
    pub recovering: bool,
    pub wait: Wait,
    /// When the QP's timer will expire.
    pub alarm: Option<Instant>,
    first_member: u64,
}

impl Requester {
    pub fn starting_at(psn: Psn) -> Self {
        Self { unacknowledged: psn, next: psn, unsent: psn, ..Self::default() }
    }

    /// Sends everything again that is not acknowledged.
    pub fn go_back(&mut self) {
        (self.cursor, self.next) = (0, self.unacknowledged);
    }
}

impl Context {
    /// Forgets the progress of sends that are about to be flushed.
    pub(super) fn stop_requester(&mut self) {
        self.requester = Requester::starting_at(self.requester.unsent);
        self.settings.report_drained = false;
    }

    #[inline]
    pub(super) fn can_request(&self) -> bool {
        let requester = &self.requester;
        let Some(send) = self.sends.get(requester.cursor) else { return false };
        let allowed = if requester.cursor < requester.started {
            true
        } else {
            let most_fetches = self.settings.init_depth.max(1);
            self.state == QpState::Rts
                && !(send.fenced && requester.fetches != 0)
                && !(send.fetches() && requester.fetches >= most_fetches)
        };
        allowed
            && !(send.waits_for_all && requester.cursor != 0)
            && !matches!(requester.wait, Wait::Pause(_))
            && requester.next.since(requester.unacknowledged) < WINDOW
    }

    /// Goes on with the send at the cursor, which [`Self::can_request`] allows.
    #[inline]
    pub(super) fn next_request<'a>(
        &mut self,
        source: Source<'a>,
        headers: &mut Headers,
    ) -> Option<Outgoing<'a>> {
        let cursor = self.requester.cursor;
        let status = match self.sends.get(cursor)?.action {
            Action::Transfer(operation) => match self.transfer(operation, source, headers) {
                Ok(outgoing) => return Some(outgoing),
                Err(status) => status,
            },
            Action::Bind(bind) => match bind.execute(&self.subnet.keys, self.pd) {
                Some(()) => CompletionStatus::Success,
                None => CompletionStatus::MemWindowBindErr,
            },
        };
        if status == CompletionStatus::Success {
            self.complete_send(status);
        } else if cursor == 0 {
            self.fail_send(status);
        } else {
            // Sends complete in order, so it is tried again, and fails, once it is the oldest.
            self.sends.get_mut(cursor)?.waits_for_all = true;
        }
        None
    }

    /// Checks a send that has not started, and gives it its PSNs.
    #[inline]
    fn start(&mut self, send: &mut Send, keys: &mut KeyCache) -> Result<(), CompletionStatus> {
        let longest =
            if self.transport() == Transport::UD { MAX_PAYLOAD as u32 } else { MAX_MESSAGE };
        let atomic = matches!(
            send.action,
            Action::Transfer(Operation::CompareSwap { .. } | Operation::FetchAdd { .. })
        );
        if send.length > longest || (atomic && send.length != size_of::<u64>() as u32) {
            return Err(CompletionStatus::LocalLenErr);
        }
        if send.fetches() && self.settings.init_depth == 0 {
            return Err(CompletionStatus::LocalOpErr);
        }
        send.first_psn = self.requester.next;
        send.packets = self.settings.mtu.packets(send.length);
        // A bad key must stop a message before any of it is sent. That of a lone packet is found when it is made.
        let access = if send.fetches() { Access::LOCAL_WRITE } else { Access::empty() };
        if (send.fetches() || send.packets > 1)
            && !keys.allows(&self.subnet.keys, self.pd, self.sends.segments(send), access)
        {
            return Err(CompletionStatus::LocalProtectionErr);
        }
        Ok(())
    }

    #[inline]
    fn transfer<'a>(
        &mut self,
        operation: Operation,
        source: Source<'a>,
        headers: &mut Headers,
    ) -> Result<Outgoing<'a>, CompletionStatus> {
        let cursor = self.requester.cursor;
        let mut send = *self.sends.get(cursor).ok_or(CompletionStatus::LocalOpErr)?;
        let starts = cursor == self.requester.started;
        if starts {
            self.start(&mut send, source.keys)?;
        }
        let (psn, mtu) = (self.requester.next, self.settings.mtu.bytes());
        let index = psn.since(send.first_psn);
        let (offset, left) = (index * mtu, send.packets - index);
        let position = Position { first: index == 0, last: left == 1 || send.fetches() };
        let mut count = 1;
        if source.trains && !position.first && !position.last {
            let room = WINDOW - psn.since(self.requester.unacknowledged);
            let bytes = contiguous(self.sends.segments(&send), offset).min(TRAIN_BYTES);
            count = self.settings.mtu.full_packets(bytes).min(left - 1).min(room).max(1);
        }
        let length = if send.fetches() { 0 } else { (send.length - offset).min(count * mtu) };
        let payload = self
            .payload(&send, offset, length, source)
            .ok_or(CompletionStatus::LocalProtectionErr)?;

        let code = describe(operation, position, offset, send.length - offset, headers);
        let link = match self.sends.route(&send) {
            Some(route) => self.address_datagram(route, code, psn, headers),
            None => self.address_peer(code, psn, headers),
        };
        let link = link.ok_or(CompletionStatus::LocalOpErr)?;
        let next = psn.plus(if send.fetches() { left } else { count });
        let half_full = next.since(self.requester.unacknowledged) >= WINDOW / 2;
        let consumes_receive = code.is_send() || code.has_immediate();
        headers.bth.set_ack_request((self.is_reliable() && (position.last || half_full)).into());
        headers.bth.set_solicited((send.solicited && position.last && consumes_receive).into());
        headers.set_payload_size(length.min(mtu) as usize);

        let requester = &mut self.requester;
        if starts && let Some(stored) = self.sends.get_mut(cursor) {
            (stored.first_psn, stored.packets) = (send.first_psn, send.packets);
            requester.started += 1;
            requester.fetches += u8::from(send.fetches());
        }
        requester.cursor += usize::from(position.last);
        requester.next = next;
        if requester.unsent.is_before(next) {
            requester.unsent = next;
        }
        Ok(Outgoing { link, payload, count, first_member: requester.first_member })
    }

    #[inline]
    fn payload<'a>(
        &self,
        send: &Send,
        offset: u32,
        length: u32,
        source: Source<'a>,
    ) -> Option<SharedBytes<'a>> {
        let length = length as usize;
        if length == 0 {
            Some(no_bytes())
        } else if send.inline {
            // The queue's copy cannot be borrowed beyond the QP's lock.
            let copy = source.scratch.get_mut(..length)?;
            copy.copy_from_slice(self.sends.inline(send)?.get(offset as usize..)?.get(..length)?);
            Some(SharedBytes::from(&*copy))
        } else {
            source.keys.gather(
                &self.subnet.keys,
                self.pd,
                self.sends.segments(send),
                (offset, length),
                source.scratch,
            )
        }
    }

    /// An unreliable packet counts as acknowledged once the switch has taken it.
    #[inline]
    pub(super) fn finish_unreliable(&mut self, outcome: Outcome) {
        let requester = &mut self.requester;
        if requester.next == requester.unacknowledged {
            return;
        }
        match outcome {
            Outcome::Sent => {
                requester.first_member = 0;
                self.acknowledge(self.requester.next);
            }
            Outcome::MoreMembers(first_member) => {
                requester.first_member = first_member;
                requester.go_back();
            }
            Outcome::Congested => {
                requester.wait = Wait::Pause(Instant::now() + CONGESTION_PAUSE);
                requester.go_back();
            }
        }
    }
}

/// Fills in the extended headers of the packet at `offset`, from which `left` bytes remain, and gives its operation.
#[inline]
fn describe(
    operation: Operation,
    position: Position,
    offset: u32,
    left: u32,
    headers: &mut Headers,
) -> packet::Operation {
    let reth = |remote: RemoteAddress| Reth {
        address: remote.address.wrapping_add(offset.into()).into(),
        rkey: remote.rkey.into(),
        length: left.into(),
    };
    let atomic = |remote: RemoteAddress, swap_or_add: u64, compare: u64| AtomicEth {
        address: remote.address.into(),
        rkey: remote.rkey.into(),
        swap_or_add: swap_or_add.into(),
        compare: compare.into(),
    };
    match operation {
        Operation::Send { immediate } => {
            headers.immediate.set(immediate.unwrap_or(0));
            packet::Operation::send(position, immediate.is_some())
        }
        Operation::RdmaWrite { remote, immediate } => {
            headers.reth = reth(remote);
            headers.immediate.set(immediate.unwrap_or(0));
            packet::Operation::write(position, immediate.is_some())
        }
        Operation::RdmaRead { remote } => {
            headers.reth = reth(remote);
            packet::Operation::READ_REQUEST
        }
        Operation::CompareSwap { remote, compare, swap } => {
            headers.atomic = atomic(remote, swap, compare);
            packet::Operation::COMPARE_SWAP
        }
        Operation::FetchAdd { remote, add } => {
            headers.atomic = atomic(remote, add, 0);
            packet::Operation::FETCH_ADD
        }
    }
}
