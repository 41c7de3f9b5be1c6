//! Everything that a QP's lock guards, and what its two halves have in common.

use complib_kmode::mem::Arc;
use complib_kmode::trace::{AL_DBG_QP, trace_warn};
use iba::packet::{Headers, Transport};
use verbs::{
    Access, CompletionStatus, CompletionType, DatagramSource, EventCode, QpCreate, QpState, QpType,
    WorkCompletion,
};

use super::path::{PathMtu, Paths};
use super::requester::Requester;
use super::responder::Responder;
use super::responses::Responses;
use super::send_queue::SendQueue;
use super::{Outgoing, Qp, Source};
use crate::fabric::Subnet;
use crate::memory::KeyCache;
use crate::network::{Counters, LinkId, Outcome, Packet};
use crate::notifier::Notifier;
use crate::pd::PdId;
use crate::queue::{CompletionQueue, Receive, ReceiveQueue, SharedQueue};

/// How many requests one step flushes from each queue.
const FLUSH_BATCH: usize = 32;

pub enum Receives {
    Own(ReceiveQueue),
    Shared(Arc<SharedQueue>),
}

/// The attributes that a reset clears, other than those of the paths.
#[derive(Clone, Copy, Default)]
pub struct Settings {
    pub access: Access,
    pub pkey_index: u16,
    pub qkey: u32,
    pub dest_qp: u32,
    pub mtu: PathMtu,
    pub init_depth: u8,
    pub resp_res: u8,
    pub rnr_nak_timeout: u8,
    /// Raise `SqDrained` once no started send is left.
    pub report_drained: bool,
    /// Raise `SrqQpLastWqeReached` once the receive in hand is flushed.
    pub report_last_receive: bool,
    /// `QpComm` has been raised.
    pub established: bool,
}

#[repr(align(64))]
pub struct Context {
    pub(super) subnet: Arc<Subnet>,
    pub(super) adapter: u8,
    pub(super) pd: PdId,
    pub(super) number: u32,
    pub(super) create: QpCreate,
    pub(super) send_cq: Arc<CompletionQueue>,
    pub(super) recv_cq: Arc<CompletionQueue>,
    pub(super) events: Notifier,

    /// Never one of the two refinements of SQD.
    pub(super) state: QpState,
    pub(super) settings: Settings,
    pub(super) paths: Paths,
    pub(super) sends: SendQueue,
    pub(super) requester: Requester,
    pub(super) receives: Receives,
    pub(super) receive: Receive,
    pub(super) responder: Responder,
    pub(super) responses: Responses,
}

/// What a QP receives a packet with.
pub struct Arrival<'a> {
    pub link: LinkId,
    pub keys: &'a mut KeyCache,
    pub counters: &'a mut Counters,
}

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
    pub(super) fn transport(&self) -> Transport {
        match self.create.qp_type {
            QpType::ReliableConnected => Transport::RC,
            QpType::UnreliableConnected => Transport::UC,
            _ => Transport::UD,
        }
    }

    pub(super) fn is_reliable(&self) -> bool {
        self.create.qp_type == QpType::ReliableConnected
    }

    /// Whether a step would do something.
    #[inline]
    pub fn has_work(&self) -> bool {
        match self.state {
            QpState::Reset | QpState::Init => false,
            QpState::SqError => !self.sends.is_empty(),
            QpState::Error => {
                let receives =
                    matches!(&self.receives, Receives::Own(queue) if queue.posted() != 0);
                receives
                    || self.receive.wr_id.is_some()
                    || self.settings.report_last_receive
                    || !self.sends.is_empty()
                    || self.responses.are_pending()
            }
            _ => self.responses.are_pending() || self.can_request(),
        }
    }

    /// Does one piece of work, which is usually to make a packet. [`Self::sent`] must follow, unless that is
    /// a reliable request.
    #[inline]
    pub fn next_packet<'a>(
        &mut self,
        source: Source<'a>,
        headers: &mut Headers,
    ) -> Option<Outgoing<'a>> {
        if matches!(self.state, QpState::SqError | QpState::Error) {
            self.flush();
        }
        // The two halves take turns, so that neither starves the other.
        if self.responses.are_pending() && (self.responses.take_turn() || !self.can_request()) {
            self.next_response(source, headers)
        } else if self.can_request() {
            self.next_request(source, headers)
        } else {
            None
        }
    }

    /// Learns what became of the packet from [`Self::next_packet`].
    #[inline]
    pub fn sent(&mut self, outcome: Outcome) {
        self.responses.in_flight = false;
        if !self.is_reliable() {
            self.finish_unreliable(outcome);
        }
    }

    /// Sets the timer and raises the event that the last change calls for. Says whether the QP has work.
    #[inline]
    pub fn settle(&mut self, qp: &Arc<Qp>) -> bool {
        if self.settings.report_drained && self.requester.started == 0 {
            self.settings.report_drained = false;
            self.events.raise(EventCode::SqDrained);
        }
        self.start_timer(qp);
        self.has_work()
    }

    /// Takes a packet that has arrived on `link`. Says whether `reply` now holds an acknowledgement to send.
    #[inline]
    pub fn accept(
        &mut self,
        arrival: Arrival<'_>,
        packet: &Packet<'_>,
        reply: &mut Headers,
    ) -> bool {
        let opcode = packet.headers.bth.opcode;
        let listening = !matches!(self.state, QpState::Reset | QpState::Init | QpState::Error);
        if !listening || opcode.transport() != self.transport() {
            return false;
        }
        if opcode.transport() == Transport::UD {
            self.accept_datagram(arrival, packet);
            return false;
        }
        if !self.is_from_peer(arrival.link, packet.headers)
            || self.find_pkey(arrival.link, packet.headers, arrival.counters).is_none()
        {
            return false;
        }
        if opcode.operation().is_response() {
            self.accept_response(arrival.keys, packet);
            return false;
        }
        if self.state == QpState::Rtr && !core::mem::replace(&mut self.settings.established, true) {
            self.events.raise(EventCode::QpComm);
        }
        self.accept_request(arrival.keys, packet);
        self.reply_at_once(reply)
    }

    /// Takes a receive in hand, unless one is there already. Says whether one is now.
    #[inline]
    pub(super) fn take_receive(&mut self) -> bool {
        self.receive.wr_id.is_some()
            || match &mut self.receives {
                Receives::Own(queue) => queue.take(&mut self.receive),
                Receives::Shared(queue) => queue.take(&mut self.receive),
            }
    }

    /// The domain of the memory that receives name.
    pub(super) fn receive_pd(&self) -> PdId {
        match &self.receives {
            Receives::Own(_) => self.pd,
            Receives::Shared(queue) => queue.pd,
        }
    }

    /// Completes the receive in hand, whose ID replaces that of `completion`. Says whether its CQ had room.
    #[inline]
    pub(super) fn complete_receive(&mut self, completion: WorkCompletion, solicited: bool) -> bool {
        let Some(wr_id) = self.receive.wr_id.take() else { return true };
        let stored = self.recv_cq.push(WorkCompletion { wr_id, ..completion }, solicited);
        if !stored {
            self.lose_completion();
        }
        stored
    }

    /// Ends the receive in hand with an error, and the QP with it.
    pub(super) fn fail_receive(&mut self, status: CompletionStatus) {
        trace_warn!(AL_DBG_QP, "QP {}: a receive failed with {}", self.number, status.name());
        self.enter_error();
        self.complete_receive(completion(0, CompletionType::Recv, status, 0), false);
    }

    /// Removes the oldest send, with a completion if it failed or asked for one.
    #[inline]
    pub(super) fn complete_send(&mut self, status: CompletionStatus) {
        let Some(send) = self.sends.pop() else { return };
        let succeeded = status == CompletionStatus::Success;
        let (length, immediate) =
            if succeeded { (send.length, send.immediate()) } else { (0, None) };
        let done =
            WorkCompletion { immediate, ..completion(send.wr_id, send.kind(), status, length) };
        if (send.signaled || !succeeded) && !self.send_cq.push(done, false) {
            self.lose_completion();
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

    fn lose_completion(&mut self) {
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

    fn flush(&mut self) {
        for _ in 0..FLUSH_BATCH.min(self.sends.len()) {
            self.complete_send(CompletionStatus::WrFlushedErr);
        }
        if self.state != QpState::Error {
            return;
        }
        let flushed = completion(0, CompletionType::Recv, CompletionStatus::WrFlushedErr, 0);
        self.complete_receive(flushed, false);
        for _ in 0..FLUSH_BATCH {
            if !matches!(self.receives, Receives::Own(_)) || !self.take_receive() {
                break;
            }
            self.complete_receive(flushed, false);
        }
        if core::mem::take(&mut self.settings.report_last_receive) {
            self.events.raise(EventCode::SrqQpLastWqeReached);
        }
    }
}

/// What a packet has done to the QP that it reached.
pub struct Delivery {
    /// There is an acknowledgement to send back on the same link.
    pub replied: bool,
    /// The QP has work.
    pub busy: bool,
    /// The caller must see that the QP is driven.
    pub woken: bool,
}

impl Qp {
    /// Gives the QP a packet, and settles it. An acknowledgement goes in `reply`.
    #[inline]
    pub fn deliver(
        this: &Arc<Self>,
        arrival: Arrival<'_>,
        packet: &Packet<'_>,
        reply: &mut Headers,
    ) -> Delivery {
        this.prefetch();
        this.context.with(|context| {
            let was_busy = context.has_work();
            let replied = context.accept(arrival, packet, reply);
            let busy = context.settle(this);
            // A requester drives the responder that it waits for, so that a slow DPC never looks like a loss.
            let awaited = packet.is_request() && context.responses.are_pending();
            Delivery { replied, busy, woken: busy && (!was_busy || awaited) }
        })
    }
}
