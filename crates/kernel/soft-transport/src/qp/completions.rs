//! How a QP's work requests end: with success, with an error (section 9.9), or flushed.

use complib_kmode::OrBug;
use iba::packet::Headers;
use ring_abi::Completion;
use verbs::{Cause, CompletionStatus, CompletionType, EventCode, Operation, QpState};

use super::context::{Context, Receives};
use super::diagnosis::Failure;
use super::send_queue::SendWqe;
use crate::pd::PdId;

/// How many requests one hold of the QP's lock flushes from each queue.
const FLUSH_BATCH: usize = 32;

/// What the trace calls a request.
fn name_of(operation: &Operation) -> &'static str {
    match operation {
        Operation::Send { .. } | Operation::SendWithInvalidate { .. } => "send",
        Operation::RdmaWrite { .. } => "write",
        Operation::RdmaRead { .. } => "read",
        Operation::CompareSwap { .. } | Operation::FetchAdd { .. } => "atomic operation",
        Operation::LocalInvalidate { .. } => "invalidation",
        Operation::Bind(_) => "bind",
    }
}

impl Context {
    /// Takes the next receive from its queue, unless the QP has one already. Says whether it now has.
    #[inline]
    pub(super) fn take_receive(&mut self) -> bool {
        if self.recv_wqe.wr_id.is_some() {
            return true;
        }
        let taken = match &mut self.receives {
            Receives::Own(queue) => queue.take(&mut self.recv_wqe),
            Receives::Shared(queue) => queue.take(&mut self.recv_wqe),
        };
        match taken {
            Ok(true) if self.transport.strict.is_on() && self.state != QpState::Error => {
                self.check_receive()
            }
            Ok(_) => {}
            Err(cause) => self.enter_fatal_error(cause),
        }
        self.recv_wqe.wr_id.is_some()
    }

    /// The domain of the memory that receives name.
    pub(super) fn receive_pd(&self) -> PdId {
        match &self.receives {
            Receives::Own(_) => self.pd,
            Receives::Shared(queue) => queue.pd,
        }
    }

    /// Completes the receive that was taken. If its CQ has no room, that ends the QP.
    #[inline]
    pub(super) fn complete_receive(
        &mut self,
        mut completion: Completion,
        solicited: bool,
    ) -> Result<(), Cause> {
        let wr_id = self.recv_wqe.wr_id.take().or_bug("a receive completes that was not taken");
        let stored = wr_id.ok_or(Cause::DriverBug).and_then(|wr_id| {
            self.ended_receives = self.ended_receives.wrapping_add(1);
            (completion.wr_id, completion.count, completion.qp) =
                (wr_id, self.ended_receives, self.number);
            self.recv_cq.push(&completion, &self.slots, solicited)
        });
        stored.inspect_err(|&cause| self.enter_fatal_error(cause))
    }

    /// Ends the receive that was taken with an error, and the QP with it.
    pub(super) fn fail_receive(&mut self, status: CompletionStatus, cause: Cause) {
        self.enter_error();
        self.fail_only_receive(status, cause);
    }

    fn fail_only_receive(&mut self, status: CompletionStatus, cause: Cause) {
        if let Some(wr_id) = self.recv_wqe.wr_id {
            self.report_failure("receive", wr_id, Failure { status, cause });
        }
        _ = self.complete_receive(
            Completion::failure(CompletionType::Recv, status, Some(cause)),
            false,
        );
    }

    /// Drops a UC or UD message that may have taken a receive. The QP goes on, since any sender can cause this. The next
    /// message gets the receive, unless that belongs to an SRQ: then it ends with `status`.
    #[cold]
    pub(super) fn drop_message(
        &mut self,
        headers: &Headers,
        status: CompletionStatus,
        cause: Cause,
    ) {
        if matches!(self.receives, Receives::Shared(_)) && self.recv_wqe.wr_id.is_some() {
            self.fail_only_receive(status, cause);
        } else {
            self.report_drop(headers, cause);
        }
    }

    /// Removes the oldest send, and adds the completion that `completion_of` gives.
    #[inline]
    fn end_send(&mut self, completion_of: impl FnOnce(&SendWqe) -> Option<Completion>) {
        let Some(wqe) = self.sends.pop().or_bug("a send completes that was not posted") else {
            return self.enter_fatal_error(Cause::DriverBug);
        };
        if let Some(mut completion) = completion_of(&wqe) {
            (completion.wr_id, completion.count, completion.qp) =
                (wqe.wr_id, self.sends.ended(), self.number);
            if let Err(cause) = self.send_cq.push(&completion, &self.slots, false) {
                self.enter_fatal_error(cause);
            }
        }
    }

    /// Ends the oldest send with success. As on hardware, only a read or an atomic operation has a length.
    #[inline]
    pub(super) fn complete_send(&mut self) {
        self.end_send(|wqe| {
            let length = if wqe.is_rd_atomic() { wqe.length } else { 0 };
            let immediate = match wqe.operation {
                Operation::Send { immediate } | Operation::RdmaWrite { immediate, .. } => immediate,
                _ => None,
            };
            wqe.signaled.then(|| {
                Completion::success(wqe.operation.completion_type(), length)
                    .with_immediate(immediate)
            })
        });
    }

    /// Ends the oldest send with an error. Only a reliable QP stops receiving too. As on hardware, the completion does
    /// not say what kind of request it was.
    #[cold]
    pub(super) fn fail_send(&mut self, status: CompletionStatus, cause: Cause) {
        if let Some(wqe) = self.sends.get(0) {
            self.report_failure(name_of(&wqe.operation), wqe.wr_id, Failure { status, cause });
        }
        if self.is_reliable() {
            self.enter_error();
        } else {
            self.state = QpState::SqError;
            self.stop_requester();
            self.publish_flags();
        }
        self.end_send(|_| Some(Completion::failure(CompletionType::Send, status, Some(cause))));
    }

    /// For a failure that no completion can report: a full CQ, a corrupt ring, or a bug.
    #[cold]
    pub(super) fn enter_fatal_error(&mut self, cause: Cause) {
        if self.state != QpState::Error {
            self.report_fatal_error(cause);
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
            self.publish_error();
        }
    }

    /// Whether the QP is in an error state, and has requests left.
    #[inline]
    pub(super) fn must_flush(&self) -> bool {
        match self.state {
            QpState::SqError => !self.sends.is_empty(),
            QpState::Error => {
                matches!(&self.receives, Receives::Own(queue) if queue.waiting() != 0)
                    || self.recv_wqe.wr_id.is_some()
                    || self.settings.report_last_receive
                    || !self.sends.is_empty()
            }
            _ => false,
        }
    }

    /// Flushes a batch of each queue, for which [`Self::must_flush`] has called.
    pub(super) fn flush_some(&mut self) {
        let flushed = |kind| Completion::failure(kind, CompletionStatus::WrFlushedErr, None);
        for _ in 0..FLUSH_BATCH.min(self.sends.len()) {
            self.end_send(|_| Some(flushed(CompletionType::Send)));
        }
        self.follow_send_ring();
        if self.state != QpState::Error {
            return;
        }
        // Receives in an SRQ stay there, for its other QPs.
        let has_own_queue = matches!(self.receives, Receives::Own(_));
        for _ in 0..FLUSH_BATCH {
            if self.recv_wqe.wr_id.is_none() && !(has_own_queue && self.take_receive()) {
                break;
            }
            _ = self.complete_receive(flushed(CompletionType::Recv), false);
        }
        if core::mem::take(&mut self.settings.report_last_receive) {
            self.events.raise(EventCode::SrqQpLastWqeReached);
        }
    }
}
