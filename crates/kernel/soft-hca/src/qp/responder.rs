//! The half of a connected QP that carries out the peer's requests.

use complib_kmode::mem::{CacheLines, SharedBytes, SharedBytesMut};
use complib_kmode::trace::{AL_DBG_QP, trace_warn};
use iba::packet::{Headers, Nak, Operation, Psn, Syndrome};
use verbs::{Access, CompletionStatus, CompletionType, EventCode, WorkCompletion};

use super::context::{Context, completion};
use super::responses::Answer;
use crate::limits::MAX_MESSAGE;
use crate::memory::{KeyCache, RemoteRange, total_length};
use crate::network::Packet;
use crate::queue::CompletionQueue;

/// The message whose first packet has come, but not its last.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Partial {
    #[default]
    Nothing,
    Send,
    Write,
}

#[derive(Clone, Copy, Default)]
pub struct Responder {
    pub expected: Psn,
    /// The message sequence number: how many requests it has finished.
    pub messages: u32,
    partial: Partial,
    /// The bytes of the partial message so far.
    received: u32,
    /// Where the rest of a partial write goes.
    target: RemoteRange,
    /// The expected packet has been asked for, so those after it are dropped in silence.
    asked_again: bool,
}

/// Why a request was not carried out.
#[derive(Clone, Copy)]
enum Refusal {
    NoReceive,
    Invalid,
    Access,
    /// The receive in hand cannot take it.
    Receive(CompletionStatus),
    /// Its completion found the CQ full.
    Overflow,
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
    pub(super) fn accept_request(&mut self, keys: &mut KeyCache, packet: &Packet<'_>) {
        let (psn, operation) = (packet.headers.bth.psn(), packet.headers.bth.opcode.operation());
        if !self.is_reliable() {
            return self.accept_unreliable(keys, packet);
        }
        if psn.is_before(self.responder.expected) {
            return self.accept_duplicate(packet.headers);
        }
        if psn != self.responder.expected {
            if !core::mem::replace(&mut self.responder.asked_again, true) {
                self.responses.acknowledge(self.responder.expected, Syndrome::Nak(Nak::Sequence));
            }
            return;
        }
        self.responses.withdraw_nak();
        match self.execute(keys, packet) {
            Ok(packets) => {
                self.responder.expected = psn.plus(packets);
                self.responder.asked_again = false;
                if packet.headers.bth.ack_request() != 0
                    && (operation.is_send() || operation.is_write())
                {
                    self.responses.acknowledge(self.responder.expected.previous(), Syndrome::Ack);
                }
            }
            Err(Refusal::NoReceive) => {
                self.responder.asked_again = true;
                self.responses
                    .acknowledge(psn, Syndrome::ReceiverNotReady(self.settings.rnr_nak_timeout));
            }
            Err(Refusal::Invalid) => self.refuse(psn, Nak::InvalidRequest),
            Err(Refusal::Access) => self.refuse(psn, Nak::RemoteAccess),
            Err(Refusal::Overflow) => {
                self.responses.acknowledge(psn, Syndrome::Nak(Nak::RemoteOperation))
            }
            Err(Refusal::Receive(status)) => {
                let nak = if status == CompletionStatus::LocalLenErr {
                    Nak::InvalidRequest
                } else {
                    Nak::RemoteOperation
                };
                self.responses.acknowledge(psn, Syndrome::Nak(nak));
                self.fail_receive(status);
            }
        }
    }

    /// Ends the connection over the request at `psn`.
    pub(super) fn refuse(&mut self, psn: Psn, nak: Nak) {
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
        if self.responder.partial == Partial::Send && nak == Nak::InvalidRequest {
            return self.fail_receive(CompletionStatus::RemInvalidReqErr);
        }
        self.events.raise(event);
        self.enter_error();
    }

    /// A duplicate is answered again, but never carried out again.
    fn accept_duplicate(&mut self, headers: &Headers) {
        let operation = headers.bth.opcode.operation();
        if operation == Operation::READ_REQUEST {
            self.responses.repeat_read(headers.bth.psn(), reth_range(headers), self.settings.mtu);
        } else if operation.is_atomic() {
            self.responses.repeat_atomic(headers.bth.psn());
        } else {
            self.responses.acknowledge(self.responder.expected.previous(), Syndrome::Ack);
        }
    }

    /// A gap or a refusal drops the message. Its receive stays in hand for the next.
    fn accept_unreliable(&mut self, keys: &mut KeyCache, packet: &Packet<'_>) {
        let (psn, operation) = (packet.headers.bth.psn(), packet.headers.bth.opcode.operation());
        if psn != self.responder.expected || operation.position().first {
            self.responder.partial = Partial::Nothing;
        }
        self.responder.expected = psn.plus(packet.count);
        match self.execute(keys, packet) {
            Ok(_) => {}
            Err(Refusal::Receive(status)) => self.fail_receive(status),
            Err(_) => self.responder.partial = Partial::Nothing,
        }
    }

    /// Carries out the expected packet, and gives the PSNs that it takes.
    #[inline]
    fn execute(&mut self, keys: &mut KeyCache, packet: &Packet<'_>) -> Result<u32, Refusal> {
        let operation = packet.headers.bth.opcode.operation();
        let position = operation.position();
        let kind = match operation {
            _ if operation.is_send() => Partial::Send,
            _ if operation.is_write() => Partial::Write,
            _ => Partial::Nothing,
        };
        let (length, mtu) = (packet.payload.len() as u32, self.settings.mtu.bytes());
        let in_sequence =
            self.responder.partial == if position.first { Partial::Nothing } else { kind };
        let well_cut = if position.last {
            length <= mtu && (position.first || length != 0)
        } else {
            length == packet.count * mtu
        };
        if !in_sequence || !well_cut {
            return Err(Refusal::Invalid);
        }
        if position.first {
            self.responder.received = 0;
        }
        let mut packets = packet.count;
        match kind {
            Partial::Send => self.execute_send(keys, packet)?,
            Partial::Write => self.execute_write(keys, packet)?,
            Partial::Nothing
                if !self.is_reliable() || !self.responses.have_room(self.settings.resp_res) =>
            {
                return Err(Refusal::Invalid);
            }
            Partial::Nothing if operation == Operation::READ_REQUEST => {
                packets = self.execute_read(keys, packet.headers)?
            }
            Partial::Nothing if operation.is_atomic() => {
                self.execute_atomic(keys, packet.headers)?
            }
            Partial::Nothing => return Err(Refusal::Invalid),
        }
        self.responder.received += length;
        self.responder.partial = if position.last { Partial::Nothing } else { kind };
        self.responder.messages = self.responder.messages.wrapping_add(position.last.into());
        if position.last && (kind == Partial::Send || operation.has_immediate()) {
            let kind = if kind == Partial::Send {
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
                return Err(Refusal::Overflow);
            }
        }
        Ok(packets)
    }

    #[inline]
    fn execute_send(&mut self, keys: &mut KeyCache, packet: &Packet<'_>) -> Result<(), Refusal> {
        CacheLines::<CompletionQueue>::of(&self.recv_cq).prefetch();
        if !self.take_receive() {
            return Err(Refusal::NoReceive);
        }
        let (segments, offset) = (&self.receive.segments, self.responder.received);
        if offset + packet.payload.len() as u32 > total_length(segments).min(MAX_MESSAGE) {
            return Err(Refusal::Receive(CompletionStatus::LocalLenErr));
        }
        keys.scatter(&self.subnet.keys, self.receive_pd(), segments, offset, packet.payload)
            .ok_or(Refusal::Receive(CompletionStatus::LocalProtectionErr))
    }

    #[inline]
    fn execute_write(&mut self, keys: &mut KeyCache, packet: &Packet<'_>) -> Result<(), Refusal> {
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
            return Err(Refusal::Invalid);
        }
        if operation.has_immediate() && !self.take_receive() {
            return Err(Refusal::NoReceive);
        }
        // The whole range is checked, so a write that would not fit changes nothing.
        keys.remote(
            &self.subnet.keys,
            self.pd,
            target,
            Access::RDMA_WRITE,
            |bytes: SharedBytesMut<'_>| bytes.slice(0, payload.len())?.copy_from(payload),
        )
        .flatten()
        .ok_or(Refusal::Access)?;
        self.responder.target = target.after(length);
        Ok(())
    }

    fn execute_read(&mut self, keys: &mut KeyCache, headers: &Headers) -> Result<u32, Refusal> {
        let range = reth_range(headers);
        if range.length > MAX_MESSAGE || !self.settings.access.contains(Access::RDMA_READ) {
            return Err(Refusal::Invalid);
        }
        keys.remote(&self.subnet.keys, self.pd, range, Access::RDMA_READ, |_: SharedBytes<'_>| ())
            .ok_or(Refusal::Access)?;
        let packets = self.settings.mtu.packets(range.length);
        self.responses.add(
            headers.bth.psn(),
            packets,
            Answer::Read(range),
            self.responder.messages,
        );
        Ok(packets)
    }

    fn execute_atomic(&mut self, keys: &mut KeyCache, headers: &Headers) -> Result<(), Refusal> {
        let request = &headers.atomic;
        let range = RemoteRange {
            address: request.address.get(),
            length: size_of::<u64>() as u32,
            rkey: request.rkey.get(),
        };
        if !range.address.is_multiple_of(range.length.into())
            || !self.settings.access.contains(Access::ATOMIC)
        {
            return Err(Refusal::Invalid);
        }
        let original = keys.remote(
            &self.subnet.keys,
            self.pd,
            range,
            Access::ATOMIC,
            |bytes: SharedBytesMut<'_>| {
                let (word, operand) = (bytes.atomic_u64(0)?, request.swap_or_add.get());
                Some(if headers.bth.opcode.operation() == Operation::FETCH_ADD {
                    word.fetch_add(operand)
                } else {
                    word.compare_swap(request.compare.get(), operand)
                })
            },
        );
        let original = original.ok_or(Refusal::Access)?.ok_or(Refusal::Invalid)?;
        self.responses.add(headers.bth.psn(), 1, Answer::Atomic(original), self.responder.messages);
        Ok(())
    }
}
