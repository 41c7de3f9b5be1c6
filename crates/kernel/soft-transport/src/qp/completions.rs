//! How a QP's work requests end: with success, with an error (section 9.9), or flushed.

use complib_kmode::OrBug;
use complib_kmode::trace::{AL_DBG_QP, trace_error, trace_warn};
use verbs::{CompletionStatus, CompletionType, DatagramSource, EventCode, QpState, WorkCompletion};

use super::context::{Context, Receives};
use crate::memory::total_length;
use crate::pd::PdId;

/// How many requests one hold of the QP's lock flushes from each queue.
const FLUSH_BATCH: usize = 32;

pub fn completion(
    wr_id: u64,
    kind: CompletionType,
    status: CompletionStatus,
    length: u32,
) -> WorkCompletion {
    WorkCompletion {
        wr_id,
        kind,
        status,
        length,
        immediate: None,
        checksum_flags: 0,
        source: DatagramSource::default(),
        vendor_specific: 0,
    }
}

impl Context {
    /// Takes the next receive from its queue, unless the QP has one already. Says whether it now has.
    #[inline]
    pub(super) fn take_receive(&mut self) -> bool {
        self.recv_wqe.wr_id.is_some()
            || match &mut self.receives {
                Receives::Own(queue) => queue.take(&mut self.recv_wqe),
                Receives::Shared(queue) => queue.take(&mut self.recv_wqe),
            }
    }

    /// The domain of the memory that receives name.
    pub(super) fn receive_pd(&self) -> PdId {
        match &self.receives {
            Receives::Own(_) => self.pd,
            Receives::Shared(queue) => queue.pd,
        }
    }

    /// Completes the receive that was taken, whose ID replaces that of `completion`. Says whether its CQ has it.
    #[inline]
    pub(super) fn complete_receive(&mut self, completion: WorkCompletion, solicited: bool) -> bool {
        let wr_id = self.recv_wqe.wr_id.take().or_bug("a receive completes that was not taken");
        let stored = wr_id.is_some_and(|wr_id| {
            self.recv_cq.push(WorkCompletion { wr_id, ..completion }, solicited)
        });
        if !stored {
            self.enter_fatal_error();
        }
        stored
    }

    /// Ends the receive that was taken with an error, and the QP with it.
    pub(super) fn fail_receive(&mut self, status: CompletionStatus) {
        trace_warn!(AL_DBG_QP, "QP {}: a receive failed with {}", self.number, status.name());
        self.enter_error();
        self.complete_receive(completion(0, CompletionType::Recv, status, 0), false);
    }

    /// Drops a UC or UD message that needs `length` bytes or more, and has taken a shorter receive. The QP goes on,
    /// since any sender can cause this. The next message gets the receive, unless that belongs to an SRQ.
    #[cold]
    pub(super) fn drop_long_message(&mut self, length: u32) {
        trace_error!(
            AL_DBG_QP,
            "QP {} drops a message: it needs at least {} bytes, and its receive has {}",
            self.number,
            length,
            total_length(&self.recv_wqe.segments)
        );
        if matches!(self.receives, Receives::Shared(_)) {
            let failed = completion(0, CompletionType::Recv, CompletionStatus::LocalLenErr, 0);
            self.complete_receive(failed, false);
        }
    }

    /// Removes the oldest send, with a completion if it failed or asked for one.
    #[inline]
    pub(super) fn complete_send(&mut self, status: CompletionStatus) {
        let Some(wqe) = self.sends.pop().or_bug("a send completes that was not posted") else {
            return self.enter_fatal_error();
        };
        let succeeded = status == CompletionStatus::Success;
        let (length, immediate) = if succeeded { (wqe.length, wqe.immediate()) } else { (0, None) };
        let done =
            WorkCompletion { immediate, ..completion(wqe.wr_id, wqe.kind(), status, length) };
        if (wqe.signaled || !succeeded) && !self.send_cq.push(done, false) {
            self.enter_fatal_error();
        }
    }

    /// Ends the oldest send with an error. Only a reliable QP stops receiving too.
    pub(super) fn fail_send(&mut self, status: CompletionStatus) {
        trace_warn!(AL_DBG_QP, "QP {}: a send failed with {}", self.number, status.name());
        if self.is_reliable() {
            self.enter_error();
        } else {
            self.state = QpState::SqError;
            self.stop_requester();
        }
        self.complete_send(status);
    }

    /// For a failure that no completion can report: a full CQ, or a bug.
    pub(super) fn enter_fatal_error(&mut self) {
        if self.state != QpState::Error {
            self.events.raise(EventCode::QpFatal);
            self.enter_error();
        }
    }

    /// Responses that are already owed are still sent, so that the peer learns of the error in order.
    pub(super) fn enter_error(&mut self) {
        if self.state != QpState::Error {
            self.state = QpState::Error;
            self.settings.report_last_receive = matches!(self.receives, Receives::Shared(_));
            self.stop_requester();
        }
    }

    /// Whether the QP is in an error state, and has requests left.
    #[inline]
    pub(super) fn must_flush(&self) -> bool {
        match self.state {
            QpState::SqError => !self.sends.is_empty(),
            QpState::Error => {
                matches!(&self.receives, Receives::Own(queue) if queue.posted() != 0)
                    || self.recv_wqe.wr_id.is_some()
                    || self.settings.report_last_receive
                    || !self.sends.is_empty()
            }
            _ => false,
        }
    }

    /// Flushes a batch of each queue, for which [`Self::must_flush`] has called.
    pub(super) fn flush_some(&mut self) {
        for _ in 0..FLUSH_BATCH.min(self.sends.len()) {
            self.complete_send(CompletionStatus::WrFlushedErr);
        }
        if self.state != QpState::Error {
            return;
        }
        // Receives in an SRQ stay there, for its other QPs.
        let has_own_queue = matches!(self.receives, Receives::Own(_));
        for _ in 0..FLUSH_BATCH {
            if self.recv_wqe.wr_id.is_none() && !(has_own_queue && self.take_receive()) {
                break;
            }
            let flushed = completion(0, CompletionType::Recv, CompletionStatus::WrFlushedErr, 0);
            self.complete_receive(flushed, false);
        }
        if core::mem::take(&mut self.settings.report_last_receive) {
            self.events.raise(EventCode::SrqQpLastWqeReached);
        }
    }
}
