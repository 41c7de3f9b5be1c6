//! The half of a connected QP that carries out the peer's requests (section 9.7.4).

use complib_kmode::mem::{CacheLines, SharedBytes, SharedBytesMut};
use complib_kmode::trace::{AL_DBG_QP, trace_warn};
use iba::packet::{Headers, Nak, Operation, Psn, Syndrome};
use verbs::{Access, CompletionStatus, CompletionType, EventCode, WorkCompletion};

use super::completions::completion;
use super::context::Context;
use super::responses::Response;
use crate::Packet;
use crate::limits::MAX_MESSAGE;
use crate::memory::{KeyCache, RemoteRange, store, total_length};
use crate::queue::CompletionQueue;

/// The kinds of request that may take several packets, and the rest.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Message {
    Send,
    Write,
    #[default]
    Other,
}

#[derive(Clone, Copy, Default)]
pub struct Responder {
    pub expected: Psn,
    /// The message sequence number: how many requests it has finished.
    pub msn: u32,
    /// The message whose first packet has come, but not its last. `Other` between messages.
    in_progress: Message,
    /// The bytes of that message so far.
    received: u32,
    /// Where the rest of it goes, if it is a write.
    target: RemoteRange,
    /// A NAK has asked for the expected packet, so those after it are dropped in silence.
    nak_sent: bool,
}

/// Why a request was not carried out.
#[derive(Clone, Copy)]
enum RequestError {
    NoReceive,
    Invalid,
    Access,
    /// It needs a receive of at least this many bytes, and has a shorter one.
    TooLong(u32),
    /// Its receive has a bad key.
    ReceiveProtection,
    /// Its completion found the CQ full.
    CqOverflow,
}

fn reth_range(headers: &Headers) -> RemoteRange {
    RemoteRange {
        address: headers.reth.address.get(),
        length: headers.reth.length.get(),
        rkey: headers.reth.rkey.get(),
    }
}

impl Context {
    #[inline]
    pub(super) fn receive_request(&mut self, packet: &Packet<'_>, keys: &mut KeyCache) {
        let (psn, operation) = (packet.headers.bth.psn(), packet.headers.bth.opcode.operation());
        if !self.is_reliable() {
            return self.receive_unreliable(packet, keys);
        }
        if psn.is_before(self.responder.expected) {
            return self.receive_duplicate(packet.headers);
        }
        if psn != self.responder.expected {
            if !self.responder.nak_sent {
                self.responder.nak_sent = true;
                self.responses.acknowledge(self.responder.expected, Syndrome::Nak(Nak::Sequence));
            }
            return;
        }
        self.responses.withdraw_nak();
        match self.execute(packet, keys) {
            Ok(packets) => {
                self.responder.expected = psn.plus(packets);
                self.responder.nak_sent = false;
                if packet.headers.bth.ack_request() != 0
                    && (operation.is_send() || operation.is_write())
                {
                    self.responses.acknowledge(self.responder.expected.previous(), Syndrome::Ack);
                }
            }
            Err(RequestError::NoReceive) => {
                self.responder.nak_sent = true;
                self.responses
                    .acknowledge(psn, Syndrome::ReceiverNotReady(self.settings.rnr_nak_timeout));
            }
            Err(RequestError::Invalid) => self.fail_request(psn, Nak::InvalidRequest),
            // The request has taken a receive, whose completion reports the error in place of an event.
            Err(RequestError::Access) if operation.has_immediate() => {
                self.responses.acknowledge(psn, Syndrome::Nak(Nak::RemoteAccess));
                self.fail_receive(CompletionStatus::LocalAccessErr);
            }
            Err(RequestError::Access) => self.fail_request(psn, Nak::RemoteAccess),
            Err(RequestError::CqOverflow) => {
                self.responses.acknowledge(psn, Syndrome::Nak(Nak::RemoteOperation))
            }
            Err(RequestError::TooLong(_)) => {
                self.responses.acknowledge(psn, Syndrome::Nak(Nak::InvalidRequest));
                self.fail_receive(CompletionStatus::LocalLenErr);
            }
            Err(RequestError::ReceiveProtection) => {
                self.responses.acknowledge(psn, Syndrome::Nak(Nak::RemoteOperation));
                self.fail_receive(CompletionStatus::LocalProtectionErr);
            }
        }
    }

    /// Answers the request at `psn` with a NAK that ends the connection (section 9.9.3).
    pub(super) fn fail_request(&mut self, psn: Psn, nak: Nak) {
        let event =
            if nak == Nak::RemoteAccess { EventCode::WqAccessError } else { EventCode::WqReqError };
        trace_warn!(
            AL_DBG_QP,
            "QP {}: the request at PSN {} caused {}",
            self.number,
            psn.get(),
            event.name()
        );
        self.responses.acknowledge(psn, Syndrome::Nak(nak));
        if self.responder.in_progress == Message::Send && nak == Nak::InvalidRequest {
            return self.fail_receive(CompletionStatus::RemInvalidReqErr);
        }
        self.events.raise(event);
        self.enter_error();
    }

    /// A duplicate is answered again, but never carried out again.
    fn receive_duplicate(&mut self, headers: &Headers) {
        let operation = headers.bth.opcode.operation();
        if operation == Operation::READ_REQUEST {
            self.responses.repeat_read(headers.bth.psn(), reth_range(headers), self.settings.mtu);
        } else if operation.is_atomic() {
            self.responses.repeat_atomic(headers.bth.psn());
        } else {
            self.responses.acknowledge(self.responder.expected.previous(), Syndrome::Ack);
        }
    }

    /// A gap or an error drops the message. The next one gets its receive.
    fn receive_unreliable(&mut self, packet: &Packet<'_>, keys: &mut KeyCache) {
        let (psn, operation) = (packet.headers.bth.psn(), packet.headers.bth.opcode.operation());
        if psn != self.responder.expected || operation.position().first {
            self.responder.in_progress = Message::Other;
        }
        self.responder.expected = psn.plus(packet.count);
        let Err(error) = self.execute(packet, keys) else { return };
        self.responder.in_progress = Message::Other;
        match error {
            RequestError::TooLong(length) => self.drop_long_message(length),
            RequestError::ReceiveProtection => {
                self.fail_receive(CompletionStatus::LocalProtectionErr)
            }
            _ => {}
        }
    }

    /// Carries out the expected packet, and gives the PSNs that it takes.
    #[inline]
    fn execute(&mut self, packet: &Packet<'_>, keys: &mut KeyCache) -> Result<u32, RequestError> {
        let operation = packet.headers.bth.opcode.operation();
        let position = operation.position();
        let kind = match operation {
            _ if operation.is_send() => Message::Send,
            _ if operation.is_write() => Message::Write,
            _ => Message::Other,
        };
        let (length, mtu) = (packet.payload.len() as u32, self.settings.mtu.bytes());
        let in_sequence =
            self.responder.in_progress == if position.first { Message::Other } else { kind };
        let has_right_size = if position.last {
            length <= mtu && (position.first || length != 0)
        } else {
            length == packet.count * mtu
        };
        if !in_sequence || !has_right_size {
            return Err(RequestError::Invalid);
        }
        if position.first {
            self.responder.received = 0;
        }
        let mut packets = packet.count;
        match kind {
            Message::Send => self.execute_send(packet, keys)?,
            Message::Write => self.execute_write(packet, keys)?,
            Message::Other
                if !self.is_reliable() || !self.responses.have_room(self.settings.resp_res) =>
            {
                return Err(RequestError::Invalid);
            }
            Message::Other if operation == Operation::READ_REQUEST => {
                packets = self.execute_read(packet.headers, keys)?
            }
            Message::Other if operation.is_atomic() => self.execute_atomic(packet.headers, keys)?,
            Message::Other => return Err(RequestError::Invalid),
        }
        self.responder.received += length;
        self.responder.in_progress = if position.last { Message::Other } else { kind };
        self.responder.msn = self.responder.msn.wrapping_add(position.last.into());
        if position.last && (kind == Message::Send || operation.has_immediate()) {
            let kind = if kind == Message::Send {
                CompletionType::Recv
            } else {
                CompletionType::RecvRdmaWrite
            };
            let immediate = operation.has_immediate().then(|| packet.headers.immediate.get());
            let done = WorkCompletion {
                immediate,
                ..completion(0, kind, CompletionStatus::Success, self.responder.received)
            };
            if !self.complete_receive(done, packet.headers.bth.solicited() != 0) {
                return Err(RequestError::CqOverflow);
            }
        }
        Ok(packets)
    }

    #[inline]
    fn execute_send(
        &mut self,
        packet: &Packet<'_>,
        keys: &mut KeyCache,
    ) -> Result<(), RequestError> {
        CacheLines::<CompletionQueue>::of(&self.recv_cq).prefetch();
        if !self.take_receive() {
            return Err(RequestError::NoReceive);
        }
        let (segments, offset) = (&self.recv_wqe.segments, self.responder.received);
        let length = offset + packet.payload.len() as u32;
        if length > total_length(segments).min(MAX_MESSAGE) {
            return Err(RequestError::TooLong(length));
        }
        keys.scatter(&self.transport.keys, self.receive_pd(), segments, offset, packet.payload)
            .ok_or(RequestError::ReceiveProtection)
    }

    #[inline]
    fn execute_write(
        &mut self,
        packet: &Packet<'_>,
        keys: &mut KeyCache,
    ) -> Result<(), RequestError> {
        let operation = packet.headers.bth.opcode.operation();
        let (position, payload) = (operation.position(), packet.payload);
        let target =
            if position.first { reth_range(packet.headers) } else { self.responder.target };
        let length = payload.len() as u32;
        let adds_up = if position.last { length == target.length } else { length < target.length };
        if !adds_up
            || target.length > MAX_MESSAGE
            || !self.settings.access.contains(Access::RDMA_WRITE)
        {
            return Err(RequestError::Invalid);
        }
        if operation.has_immediate() && !self.take_receive() {
            return Err(RequestError::NoReceive);
        }
        // The whole range is checked, so a write that would not fit changes nothing.
        let write = |bytes| store(bytes, payload);
        let stored = keys.remote(&self.transport.keys, self.pd, target, Access::RDMA_WRITE, write);
        stored.flatten().ok_or(RequestError::Access)?;
        self.responder.target = target.after(length);
        Ok(())
    }

    fn execute_read(
        &mut self,
        headers: &Headers,
        keys: &mut KeyCache,
    ) -> Result<u32, RequestError> {
        let range = reth_range(headers);
        if range.length > MAX_MESSAGE || !self.settings.access.contains(Access::RDMA_READ) {
            return Err(RequestError::Invalid);
        }
        // The bytes are read when their response is made.
        let only_check = |_: SharedBytes<'_>| ();
        keys.remote(&self.transport.keys, self.pd, range, Access::RDMA_READ, only_check)
            .ok_or(RequestError::Access)?;
        let packets = self.settings.mtu.packets(range.length);
        self.responses.add(headers.bth.psn(), packets, Response::Read(range), self.responder.msn);
        Ok(packets)
    }

    fn execute_atomic(
        &mut self,
        headers: &Headers,
        keys: &mut KeyCache,
    ) -> Result<(), RequestError> {
        let request = &headers.atomic;
        let range = RemoteRange {
            address: request.address.get(),
            length: size_of::<u64>() as u32,
            rkey: request.rkey.get(),
        };
        if !range.address.is_multiple_of(range.length.into())
            || !self.settings.access.contains(Access::ATOMIC)
        {
            return Err(RequestError::Invalid);
        }
        let operate = |bytes: SharedBytesMut<'_>| {
            let (word, operand) = (bytes.atomic_u64(0)?, request.swap_or_add.get());
            Some(if headers.bth.opcode.operation() == Operation::FETCH_ADD {
                word.fetch_add(operand)
            } else {
                word.compare_swap(request.compare.get(), operand)
            })
        };
        let original = keys.remote(&self.transport.keys, self.pd, range, Access::ATOMIC, operate);
        let original = original.ok_or(RequestError::Access)?.ok_or(RequestError::Invalid)?;
        self.responses.add(headers.bth.psn(), 1, Response::Atomic(original), self.responder.msn);
        Ok(())
    }
}
