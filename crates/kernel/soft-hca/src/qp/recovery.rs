//! What a reliable requester does with responses, and without them.

use complib_kmode::Timer;
use complib_kmode::mem::{Arc, SharedBytes};
use complib_kmode::time::{Duration, Instant};
use complib_kmode::trace::{AL_DBG_QP, trace_verbose};
use iba::packet::{Nak, Operation, Psn, Syndrome};
use verbs::{CompletionStatus, CompletionType};

use super::Qp;
use super::context::Context;
use super::requester::Wait;
use crate::adapter::ACK_DELAY;
use crate::memory::KeyCache;
use crate::network::Packet;

/// The RNR retry count that means "for ever".
const UNLIMITED: u8 = 7;

/// The wait that an RNR NAK asks for. From code 2 on it grows by halves and thirds in turn, and code 0 is the longest.
fn rnr_delay(code: u8) -> Duration {
    Duration::from_micros(match code {
        0 => 655_360,
        1 => 10,
        _ => (20 + 10 * u64::from(code % 2)) << (code / 2 - 1),
    })
}

impl Context {
    pub(super) fn accept_response(&mut self, keys: &mut KeyCache, packet: &Packet<'_>) {
        let (psn, operation) = (packet.headers.bth.psn(), packet.headers.bth.opcode.operation());
        let syndrome =
            if operation.has_aeth() { packet.headers.aeth.syndrome() } else { Some(Syndrome::Ack) };
        let Some(syndrome) = syndrome.filter(|_| self.is_reliable()) else { return };
        // A read that was asked for again may be refused at any of its PSNs, even one that has arrived.
        if syndrome == Syndrome::Nak(Nak::RemoteAccess) && self.is_fetching(psn) {
            return self.fail_send(CompletionStatus::RemAccessErr);
        }
        let oldest = self.requester.unacknowledged;
        if psn.since(oldest) >= self.requester.unsent.since(oldest) {
            return;
        }
        // Any response acknowledges all that precedes it.
        let plain_ack = operation == Operation::ACKNOWLEDGE && syndrome == Syndrome::Ack;
        if !self.acknowledge(psn.plus(plain_ack.into())) {
            return self.recover();
        }
        match syndrome {
            Syndrome::Ack if plain_ack => {}
            Syndrome::Ack => self.accept_data(keys, packet),
            Syndrome::ReceiverNotReady(code) => self.wait_for_receiver(code),
            Syndrome::Nak(Nak::Sequence) => self.recover(),
            Syndrome::Nak(Nak::InvalidRequest) => {
                self.fail_send(CompletionStatus::RemInvalidReqErr)
            }
            Syndrome::Nak(Nak::RemoteAccess) => self.fail_send(CompletionStatus::RemAccessErr),
            Syndrome::Nak(Nak::RemoteOperation) => self.fail_send(CompletionStatus::RemOpErr),
        }
    }

    /// Whether the oldest send is a read or an atomic that has started, and `psn` is one of its own.
    fn is_fetching(&self, psn: Psn) -> bool {
        let oldest = self.sends.get(0).filter(|_| self.requester.started != 0);
        oldest.is_some_and(|send| send.fetches() && psn.since(send.first_psn) < send.packets)
    }

    /// Acknowledges the packets before `limit`. Says whether it got that far: it stops at a read or an atomic,
    /// whose response must then have been lost.
    #[inline]
    pub(super) fn acknowledge(&mut self, limit: Psn) -> bool {
        while self.requester.unacknowledged != limit {
            let oldest = self.requester.unacknowledged;
            let Some(send) =
                self.sends.get(0).filter(|send| self.requester.started != 0 && !send.fetches())
            else {
                return false;
            };
            self.progress(limit.since(oldest).min(send.end_psn().since(oldest)));
        }
        true
    }

    /// Counts `packets` of the oldest send as done, and completes it if they are its last.
    #[inline]
    fn progress(&mut self, packets: u32) {
        let requester = &mut self.requester;
        requester.unacknowledged = requester.unacknowledged.plus(packets);
        (requester.retries, requester.rnr_retries, requester.recovering) = (0, 0, false);
        requester.wait = Wait::Nothing;
        let finished = self.sends.get(0).filter(|send| send.end_psn() == requester.unacknowledged);
        if let Some(send) = finished {
            requester.started -= 1;
            requester.fetches -= u8::from(send.fetches());
            requester.cursor = requester.cursor.saturating_sub(1);
        }
        if requester.next.is_before(requester.unacknowledged) {
            requester.go_back();
        }
        if finished.is_some() {
            self.complete_send(CompletionStatus::Success);
        }
    }

    /// Stores the data of the response that the oldest send waits for.
    fn accept_data(&mut self, keys: &mut KeyCache, packet: &Packet<'_>) {
        let Some(send) = self.sends.get(0) else { return };
        let (operation, mtu) = (packet.headers.bth.opcode.operation(), self.settings.mtu.bytes());
        let index = self.requester.unacknowledged.since(send.first_psn);
        let (offset, left) = (index * mtu, send.packets - index);
        let original = packet.headers.original.get().to_ne_bytes();
        let (expected, payload) = match send.kind() {
            CompletionType::RdmaRead => (operation.is_read_response(), packet.payload),
            _ => (
                send.fetches() && operation == Operation::ATOMIC_ACKNOWLEDGE,
                SharedBytes::from(&original[..]),
            ),
        };
        let length = (send.length - offset).min(packet.count * mtu);
        if !expected
            || packet.count > left
            || operation.position().last != (packet.count == left)
            || payload.len() != length as usize
        {
            self.fail_send(CompletionStatus::BadRespErr);
        } else if keys
            .scatter(&self.subnet.keys, self.pd, self.sends.segments(send), offset, payload)
            .is_none()
        {
            self.fail_send(CompletionStatus::LocalProtectionErr);
        } else {
            self.progress(packet.count);
        }
    }

    fn wait_for_receiver(&mut self, code: u8) {
        let Some(path) = &self.paths.primary else { return };
        let requester = &mut self.requester;
        if matches!(requester.wait, Wait::Pause(_)) {
            return;
        }
        if path.rnr_retry_cnt != UNLIMITED {
            if requester.rnr_retries >= path.rnr_retry_cnt {
                return self.fail_send(CompletionStatus::RnrRetryErr);
            }
            requester.rnr_retries += 1;
        }
        // The peer has answered, so the path works.
        requester.retries = 0;
        requester.wait = Wait::Pause(Instant::now() + rnr_delay(code));
        requester.go_back();
    }

    /// Answers the first sign that a packet was lost.
    fn recover(&mut self) {
        let requester = &self.requester;
        if !requester.recovering
            && requester.started != 0
            && !matches!(requester.wait, Wait::Pause(_))
        {
            self.retry();
        }
    }

    fn retry(&mut self) {
        let Some(path) = &self.paths.primary else { return };
        trace_verbose!(
            AL_DBG_QP,
            "QP {}: retrying from PSN {}",
            self.number,
            self.requester.unacknowledged.get()
        );
        if self.requester.retries < path.seq_err_retry_cnt {
            self.requester.retries += 1;
        } else if !self.migrate() {
            return self.fail_send(CompletionStatus::TimeoutRetryErr);
        }
        self.requester.recovering = true;
        self.requester.wait = Wait::Nothing;
        self.requester.go_back();
    }

    /// The timer runs only while the requester waits and can send nothing. An acknowledgement usually comes back
    /// within the step that asked for it, so steady traffic neither reads the clock nor sets the timer.
    #[inline]
    pub(super) fn start_timer(&mut self, qp: &Arc<Qp>) {
        let outstanding = self.requester.unacknowledged != self.requester.unsent;
        if outstanding
            && self.requester.wait == Wait::Nothing
            && self.is_reliable()
            && !self.can_request()
            && let Some(exponent) = self
                .paths
                .primary
                .as_ref()
                .map(|path| path.local_ack_timeout)
                .filter(|&code| code != 0)
        {
            let timeout = Duration::from_nanos(4096 << exponent.max(ACK_DELAY));
            self.requester.wait = Wait::Acknowledgement(Instant::now() + timeout);
        }
        if let Wait::Acknowledgement(deadline) | Wait::Pause(deadline) = self.requester.wait
            && self.requester.alarm.is_none_or(|alarm| deadline < alarm)
        {
            self.requester.alarm = Some(deadline);
            Timer::start(qp, deadline - Instant::now());
        }
    }

    /// The timer has expired, perhaps for a wait that has ended since.
    pub(super) fn expire(&mut self) {
        let now = Instant::now();
        self.requester.alarm = None;
        match self.requester.wait {
            Wait::Acknowledgement(deadline) if deadline <= now => self.retry(),
            Wait::Pause(deadline) if deadline <= now => self.requester.wait = Wait::Nothing,
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn rnr_delays_follow_the_specified_table() {
        let micros =
            [0, 1, 2, 3, 4, 5, 12, 13, 30, 31].map(|code| super::rnr_delay(code).as_micros());
        assert_eq!(micros, [655_360, 10, 20, 30, 40, 60, 640, 960, 327_680, 491_520]);
    }
}
