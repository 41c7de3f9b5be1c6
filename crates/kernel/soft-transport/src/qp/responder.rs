//! The half of a connected QP that carries out the peer's requests (section 9.7.4).

use complib_kmode::mem::{CacheLines, SharedBytes, SharedBytesMut};
use iba::packet::{Headers, Nak, Operation, Psn, Syndrome};
use ring_abi::Completion;
use verbs::{Access, Cause, CompletionStatus, CompletionType, EventCode, Right};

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
    /// A packet has been carried out, so the two ends agree on the PSNs.
    is_in_step: bool,
    /// The RNR NAKs since the last request that was carried out, or the last announced receive.
    pub rnr_naks: u8,
}

/// Why a request was not carried out.
#[derive(Clone, Copy)]
enum RequestError {
    NoReceive,
    Invalid(Cause),
    Access(Cause),
    /// It has taken a receive that is too short.
    TooLong(Cause),
    /// Its receive has a bad key.
    ReceiveProtection(Cause),
    /// It has filled its receive, and names a key that it may not invalidate.
    Invalidation(Cause),
    /// Its completion found the CQ full.
    CqOverflow(Cause),
}

/// A requester is told by how much it has missed a range, if that is less than this.
const NEAR: u64 = 1 << 20;
const BROKEN_MESSAGE: RequestError = RequestError::Invalid(Cause::BrokenMessage);

fn reth_range(headers: &Headers) -> RemoteRange {
    RemoteRange {
        address: headers.reth.address.get(),
        length: headers.reth.length.get(),
        rkey: headers.reth.rkey.get(),
    }
}

fn check_length(RemoteRange { length, .. }: RemoteRange) -> Result<(), RequestError> {
    if length > MAX_MESSAGE {
        return Err(RequestError::Invalid(Cause::MessageTooLong { length, most: MAX_MESSAGE }));
    }
    Ok(())
}

impl Context {
    /// Gives the cause if the request will fail unless something changes.
    #[inline]
    pub(super) fn receive_request(
        &mut self,
        packet: &Packet<'_>,
        keys: &mut KeyCache,
    ) -> Result<(), Cause> {
        let (psn, operation) = (packet.headers.bth.psn(), packet.headers.bth.opcode.operation());
        if !self.is_reliable() {
            self.receive_unreliable(packet, keys);
            return Ok(());
        }
        if psn != self.responder.expected {
            return Err(self.receive_out_of_sequence(packet.headers));
        }
        self.responses.withdraw_nak();
        let packets = match self.execute(packet, keys) {
            Ok(packets) => packets,
            Err(error) => return self.refuse_request(packet.headers, error),
        };
        self.responder.expected = psn.plus(packets);
        (self.responder.nak_sent, self.responder.is_in_step) = (false, true);
        if self.responder.rnr_naks != 0 {
            self.set_rnr_naks(0);
        }
        if packet.headers.bth.ack_request() != 0 && (operation.is_send() || operation.is_write()) {
            self.responses.acknowledge(self.responder.expected.previous(), Syndrome::Ack);
        }
        Ok(())
    }

    #[cold]
    fn receive_out_of_sequence(&mut self, headers: &Headers) -> Cause {
        let (psn, expected) = (headers.bth.psn(), self.responder.expected);
        let unexpected = Cause::UnexpectedPsn { expected: expected.get(), got: psn.get() };
        if !psn.is_before(expected) {
            if !core::mem::replace(&mut self.responder.nak_sent, true) {
                self.responses.acknowledge(expected, Syndrome::Nak(Nak::Sequence));
            }
            return unexpected;
        }
        self.receive_duplicate(headers);
        if self.responder.is_in_step {
            return Cause::AcknowledgementLost;
        }
        // It repeats nothing. If its PSN is only a little too low, the requester takes the ACK for its success.
        if self.rare.diagnosis.cause.is_none() {
            self.report_refusal(psn, unexpected);
        }
        unexpected
    }

    /// Sends the NAK for the expected request (section 9.9.3). One that has taken a receive reports its error there,
    /// in place of an event.
    #[cold]
    fn refuse_request(&mut self, headers: &Headers, error: RequestError) -> Result<(), Cause> {
        use CompletionStatus::*;
        let psn = headers.bth.psn();
        let (nak, status, cause) = match error {
            RequestError::NoReceive => {
                self.responder.nak_sent = true;
                self.set_rnr_naks(self.responder.rnr_naks.saturating_add(1));
                self.responses
                    .acknowledge(psn, Syndrome::ReceiverNotReady(self.settings.rnr_nak_timeout));
                return Ok(());
            }
            RequestError::CqOverflow(cause) => {
                self.responses.acknowledge(psn, Syndrome::Nak(Nak::RemoteOperation));
                return Err(cause);
            }
            RequestError::Invalid(cause) => {
                let is_in_send = self.responder.in_progress == Message::Send;
                (Nak::InvalidRequest, is_in_send.then_some(RemInvalidReqErr), cause)
            }
            RequestError::Access(cause) => (
                Nak::RemoteAccess,
                headers.bth.opcode.operation().has_immediate().then_some(LocalAccessErr),
                cause,
            ),
            RequestError::TooLong(cause) => (Nak::InvalidRequest, Some(LocalLenErr), cause),
            RequestError::ReceiveProtection(cause) => {
                (Nak::RemoteOperation, Some(LocalProtectionErr), cause)
            }
            RequestError::Invalidation(cause) => (Nak::RemoteAccess, Some(RemInvalidReqErr), cause),
        };
        if let Some(status) = status {
            self.responses.acknowledge(psn, Syndrome::Nak(nak));
            self.fail_receive(status, cause);
        } else {
            self.fail_request(psn, nak, cause);
        }
        // The requester must not learn the keys of receives, nor where a region lies that it has missed by far.
        Err(match (error, cause) {
            (RequestError::ReceiveProtection(_), _)
            | (
                _,
                Cause::BeforeRange { bytes: NEAR.., .. } | Cause::BeyondRange { bytes: NEAR.., .. },
            ) => Cause::PeerFailed,
            _ => cause,
        })
    }

    /// Answers the request at `psn` with a NAK that ends the connection, and raises an event.
    pub(super) fn fail_request(&mut self, psn: Psn, nak: Nak, cause: Cause) {
        self.report_refusal(psn, cause);
        self.responses.acknowledge(psn, Syndrome::Nak(nak));
        self.events.raise(if nak == Nak::RemoteAccess {
            EventCode::WqAccessError
        } else {
            EventCode::WqReqError
        });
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
        let headers = packet.headers;
        match error {
            // It is the rest of a message that has been dropped, or has lost a packet.
            RequestError::Invalid(Cause::BrokenMessage) | RequestError::CqOverflow(_) => {}
            RequestError::NoReceive => self.report_drop(headers, Cause::NoReceive),
            RequestError::TooLong(cause) => {
                self.drop_message(headers, CompletionStatus::LocalLenErr, cause)
            }
            RequestError::Access(cause) if operation.has_immediate() => {
                self.drop_message(headers, CompletionStatus::LocalAccessErr, cause)
            }
            RequestError::Access(cause)
            | RequestError::Invalid(cause)
            | RequestError::Invalidation(cause) => self.report_drop(headers, cause),
            RequestError::ReceiveProtection(cause) => {
                self.fail_receive(CompletionStatus::LocalProtectionErr, cause)
            }
        }
    }

    #[inline]
    fn check_right(&self, access: Access) -> Result<(), RequestError> {
        match Right::missing(access, self.settings.access) {
            Some(right) => Err(RequestError::Invalid(Cause::QpLacksRight { right })),
            None => Ok(()),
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
        if !in_sequence {
            return Err(BROKEN_MESSAGE);
        }
        if !has_right_size {
            let length = length.checked_div(packet.count).unwrap_or(length);
            return Err(RequestError::Invalid(Cause::PacketSize { length, mtu }));
        }
        if position.first {
            self.responder.received = 0;
        }
        let mut packets = packet.count;
        match kind {
            Message::Send => self.execute_send(packet, keys)?,
            Message::Write => self.execute_write(packet, keys)?,
            Message::Other if !self.is_reliable() => return Err(BROKEN_MESSAGE),
            Message::Other if !self.responses.have_room(self.settings.resp_res) => {
                return Err(RequestError::Invalid(Cause::TooManyReads {
                    most: self.settings.resp_res,
                }));
            }
            Message::Other if operation == Operation::READ_REQUEST => {
                packets = self.execute_read(packet.headers, keys)?
            }
            Message::Other if operation.is_atomic() => self.execute_atomic(packet.headers, keys)?,
            Message::Other => return Err(BROKEN_MESSAGE),
        }
        let invalidated = operation.has_ieth().then(|| packet.headers.ieth.get());
        if let Some(rkey) = invalidated {
            self.transport
                .keys
                .invalidate(self.accessor(), rkey)
                .map_err(RequestError::Invalidation)?;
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
            let done = Completion::success(kind, self.responder.received)
                .with_immediate(immediate)
                .with_invalidated(invalidated);
            self.complete_receive(done, packet.headers.bth.solicited() != 0)
                .map_err(RequestError::CqOverflow)?;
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
        let (needed, room) =
            (offset + packet.payload.len() as u32, total_length(segments).min(MAX_MESSAGE));
        if needed > room {
            return Err(RequestError::TooLong(Cause::ReceiveTooShort { needed, room }));
        }
        keys.scatter(&self.transport.keys, self.receive_pd(), segments, offset, packet.payload)
            .map_err(RequestError::ReceiveProtection)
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
        if !adds_up {
            return Err(BROKEN_MESSAGE);
        }
        check_length(target)?;
        self.check_right(Access::RDMA_WRITE)?;
        if operation.has_immediate() && !self.take_receive() {
            return Err(RequestError::NoReceive);
        }
        // The whole range is checked, so a write that would not fit changes nothing.
        let write = |bytes| store(bytes, payload);
        let stored =
            keys.remote(&self.transport.keys, self.accessor(), target, Access::RDMA_WRITE, write);
        stored.and_then(|stored| stored.ok_or(Cause::DriverBug)).map_err(RequestError::Access)?;
        self.responder.target = target.after(length);
        Ok(())
    }

    fn execute_read(
        &mut self,
        headers: &Headers,
        keys: &mut KeyCache,
    ) -> Result<u32, RequestError> {
        let range = reth_range(headers);
        check_length(range)?;
        self.check_right(Access::RDMA_READ)?;
        // The bytes are read when their response is made.
        let only_check = |_: SharedBytes<'_>| ();
        keys.remote(&self.transport.keys, self.accessor(), range, Access::RDMA_READ, only_check)
            .map_err(RequestError::Access)?;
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
        let misaligned = RequestError::Invalid(Cause::MisalignedAtomic { address: range.address });
        if !range.address.is_multiple_of(range.length.into()) {
            return Err(misaligned);
        }
        self.check_right(Access::ATOMIC)?;
        let operate = |bytes: SharedBytesMut<'_>| {
            let (word, operand) = (bytes.atomic_u64(0)?, request.swap_or_add.get());
            Some(if headers.bth.opcode.operation() == Operation::FETCH_ADD {
                word.fetch_add(operand)
            } else {
                word.compare_swap(request.compare.get(), operand)
            })
        };
        let original =
            keys.remote(&self.transport.keys, self.accessor(), range, Access::ATOMIC, operate);
        let original = original.map_err(RequestError::Access)?.ok_or(misaligned)?;
        self.responses.add(headers.bth.psn(), 1, Response::Atomic(original), self.responder.msn);
        Ok(())
    }
}
