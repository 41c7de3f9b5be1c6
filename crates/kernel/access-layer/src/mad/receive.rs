//! What an agent does with a datagram that is routed to it.

use complib_kmode::mem::Arc;
use iba::mad::rmpp::{self, Kind, RmppHeader, RmppMad, SEGMENT_PAYLOAD, flags};
use iba::mad::{Class, MAD_SIZE, Method, status};
use verbs::{CompletionStatus, Result};

use super::agent::Control;
use super::route::is_routed_by_tid;
use super::send::SendWr;
use super::transaction::{Next, Transaction};
use super::{Agent, DropCause, Incoming, Mode};

/// The size of the headers before an RMPP payload.
pub(super) const PAYLOAD_START: usize = MAD_SIZE - SEGMENT_PAYLOAD;

impl Incoming {
    pub(super) fn rmpp(&self) -> &RmppHeader {
        &self.mad().view::<RmppMad>().rmpp
    }

    /// How much of a last segment is in use, if its payload length is possible.
    pub(super) fn used_size(&self) -> Option<usize> {
        let size = PAYLOAD_START + self.rmpp().length_or_window.get() as usize;
        (rmpp::header_size(self.mad().header.class)..=MAD_SIZE).contains(&size).then_some(size)
    }

    /// An RMPP control packet in reply to this segment.
    pub(super) fn control(
        &self,
        kind: Kind,
        status: rmpp::Status,
        segment: u32,
        window: u32,
    ) -> Control {
        let (mut header, mut rmpp) = (self.mad().header, RmppHeader::new(kind, 0, segment, window));
        header.method.0 ^= Method::RESPONSE_BIT;
        header.status.set(status::SUCCESS);
        rmpp.status = status;
        Control { header, rmpp, to: self.reply_address() }
    }

    /// Gives the client only its own half of a response's transaction ID.
    fn without_agent_id(mut self) -> Result<Self> {
        let header = &mut self.message.mad_mut()?.header;
        if is_routed_by_tid(header) {
            header.transaction_id.set(header.transaction_id.get() & u64::from(u32::MAX));
        }
        Ok(self)
    }
}

impl Agent {
    pub(super) fn receive(this: &Arc<Self>, incoming: Incoming) {
        let class = incoming.mad().header.class;
        let may_use_rmpp = || match this.mode {
            Mode::Default if class == Class::SUBNET_ADMINISTRATION || class.is_high_vendor() => {
                true
            }
            // In any other class those bytes are data, unless they answer a send that has asked for RMPP.
            Mode::Default => this.advance_send(&incoming, Transaction::uses_rmpp, |_| Next::Stay),
            Mode::Rmpp => !class.is_subnet(),
            Mode::Raw => false,
        };
        if incoming.rmpp().is_active() && may_use_rmpp() {
            Self::receive_rmpp(this, incoming);
        } else {
            Self::accept(this, incoming);
        }
    }

    fn receive_rmpp(this: &Arc<Self>, incoming: Incoming) {
        let header = *incoming.rmpp();
        let advance = |event: fn(&mut Transaction, &RmppHeader) -> Next| {
            this.advance_send(&incoming, Transaction::is_transferring, |send| event(send, &header))
        };
        match header.kind {
            // These are never answered, so that two nodes cannot abort each other for ever.
            Kind::STOP | Kind::ABORT => {
                if !advance(|_, _| Next::Finish(CompletionStatus::Canceled)) {
                    Self::reassemble(this, incoming);
                }
            }
            _ if header.version != rmpp::VERSION => {
                Self::abort(this, &incoming, rmpp::Status::UNSUPPORTED_VERSION);
            }
            Kind::ACK => {
                if !advance(Transaction::process_ack) {
                    this.discard(DropCause::RmppStray);
                }
            }
            Kind::DATA if header.flags() & flags::LAST != 0 && header.segment == 1 => {
                Self::receive_only_segment(this, incoming);
            }
            _ => Self::reassemble(this, incoming),
        }
    }

    /// Most transfers are one segment long, and need neither state nor the thread.
    fn receive_only_segment(this: &Arc<Self>, mut incoming: Incoming) {
        match check_segment(incoming.rmpp())
            .and(incoming.used_size().ok_or(rmpp::Status::BAD_LENGTH))
        {
            Ok(size) => {
                Self::send_control(this, incoming.control(Kind::ACK, rmpp::Status::NORMAL, 1, 1));
                incoming.message.truncate(size);
                Self::accept(this, incoming);
            }
            Err(reason) => Self::abort(this, &incoming, reason),
        }
    }

    pub(super) fn send_control(this: &Arc<Self>, control: Control) {
        this.state.with(|state| state.queue_control(this, control));
    }

    pub(super) fn abort(this: &Arc<Self>, offender: &Incoming, reason: rmpp::Status) {
        this.discard(DropCause::RmppViolation);
        Self::send_control(this, offender.control(Kind::ABORT, reason, 0, 0));
    }

    /// Gives an event to the send that `incoming` matches, and says whether there is one.
    pub(super) fn advance_send(
        &self,
        incoming: &Incoming,
        wanted: fn(&Transaction) -> bool,
        event: impl FnOnce(&mut Transaction) -> Next + Send,
    ) -> bool {
        self.state.with(|state| {
            let Some(wr) = Self::find(state, incoming, wanted) else { return false };
            SendWr::advance(&wr, state, event);
            true
        })
    }

    /// Takes a whole message.
    pub(super) fn accept(this: &Arc<Self>, incoming: Incoming) {
        let header = incoming.mad().header;
        if this.mode == Mode::Raw || !is_routed_by_tid(&header) {
            match this.receiver.acquire().zip(incoming.without_agent_id().ok()) {
                Some((receive, incoming)) => receive(this, incoming),
                None => this.discard(DropCause::ServiceClosed),
            }
            return;
        }
        if header.status_code() & status::BUSY != 0 {
            return this.discard(DropCause::Busy);
        }
        // A long response that matches nothing must not be freed under the lock.
        let mut unmatched = Some(incoming);
        this.state.with(|state| {
            let wr = Self::find(state, unmatched.as_ref()?, Transaction::awaits_response)?;
            let incoming = unmatched.take()?;
            SendWr::advance(&wr, state, |_| match incoming.without_agent_id() {
                Ok(response) => Next::Answered(response),
                Err(_) => Next::Finish(CompletionStatus::GeneralErr),
            });
            Some(())
        });
        if unmatched.is_some() {
            this.discard(DropCause::Unawaited);
        }
    }
}

/// Checks what can be said of a segment by itself.
pub(super) fn check_segment(header: &RmppHeader) -> Result<(), rmpp::Status> {
    let first = header.flags() & flags::FIRST != 0;
    match header.segment.get() {
        _ if header.kind != Kind::DATA => Err(rmpp::Status::BAD_KIND),
        _ if header.status != rmpp::Status::NORMAL => Err(rmpp::Status::BAD_STATUS),
        number if number == 0 || first != (number == 1) => Err(rmpp::Status::BAD_SEGMENT),
        _ => Ok(()),
    }
}
