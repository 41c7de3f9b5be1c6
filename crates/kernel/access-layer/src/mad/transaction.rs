//! The life of one send, as a state machine that touches nothing else.

use core::time::Duration;

use complib_kmode::OrBug;
use complib_kmode::time::Instant;
use iba::mad::rmpp::{self, Ack, RmppHeader, RmppMad};
use iba::mad::{Class, MAD_SIZE, Mad, Method};
use verbs::{Cause, CompletionStatus, Result, Status, refuse};

use super::message::Message;
use super::{Address, Destination, Incoming, Mode, Outgoing, Retry};

pub(super) const RMPP_TIMEOUT: Duration = Duration::from_secs(5);
pub(super) const RMPP_RETRIES: u32 = 5;

pub(super) struct Transaction {
    pub(super) message: Message,
    pub(super) destination: Destination,
    /// Where the last packet went.
    pub(super) sent_to: Option<Address>,
    /// When the present wait ends.
    pub(super) deadline: Option<Instant>,
    expects_response: bool,
    retry: Retry,
    /// What RMPP progress resets the retries to.
    max_retries: u32,
    window: Option<rmpp::Sender>,
    /// The furthest segment of a response that has arrived since the last timeout.
    response_seg_num: u32,
}

/// What is to happen to a send.
pub(super) enum Next {
    Stay,
    Transmit,
    Wait(Duration),
    /// Tells the receiver that the transfer is over, and finishes.
    Abort(rmpp::Status, CompletionStatus),
    Finish(CompletionStatus),
    Answered(Incoming),
}

/// Whether the class and method call for RMPP, as the original has it.
fn needs_rmpp(mad: &Mad) -> bool {
    use Method as M;
    match mad.header.class {
        Class::SUBNET_ADMINISTRATION => {
            matches!(
                mad.header.method,
                M::GET_TABLE_RESPONSE | M::GET_MULTI | M::GET_MULTI_RESPONSE
            )
        }
        class => class.is_high_vendor() && mad.view::<RmppMad>().rmpp.is_active(),
    }
}

impl Transaction {
    pub(super) fn new(outgoing: Outgoing, mode: Mode) -> Result<Self> {
        let Outgoing { message, destination, expects_response, mut retry, rmpp } = outgoing;
        let rmpp = mode != Mode::Raw && (rmpp || needs_rmpp(message.mad()));
        if rmpp && message.mad().header.class.is_subnet() {
            return Err(Status::InvalidSetting);
        }
        if rmpp && retry.timeout.is_zero() {
            retry = Retry::new(RMPP_TIMEOUT, retry.retries);
        }
        if rmpp && retry.retries == 0 {
            retry.retries = RMPP_RETRIES;
        }
        if expects_response {
            retry.check()?;
        }
        let (length, most) = (message.bytes().len() as u64, MAD_SIZE as u64);
        if !rmpp && length > most {
            return Err(refuse(Status::InvalidSetting, Cause::NeedsRmpp { length, most }));
        }
        let (class, data_length) = (message.mad().header.class, message.rmpp_data().len() as u32);
        Ok(Self {
            window: rmpp.then(|| rmpp::Sender::new(class, data_length)),
            message,
            destination,
            sent_to: None,
            deadline: None,
            expects_response,
            retry,
            max_retries: retry.retries,
            response_seg_num: 0,
        })
    }

    /// Whether something must come back before the send is over.
    pub(super) fn awaits_anything(&self) -> bool {
        self.expects_response || self.window.is_some()
    }

    pub(super) fn awaits_response(&self) -> bool {
        self.expects_response
    }

    pub(super) fn uses_rmpp(&self) -> bool {
        self.window.is_some()
    }

    pub(super) fn is_transferring(&self) -> bool {
        self.sent_to.is_some() && self.window.as_ref().is_some_and(|window| !window.is_complete())
    }

    /// Whether `incoming` has the same transaction ID and class, the opposite direction, and the right sender.
    pub(super) fn matches(&self, incoming: &Incoming) -> bool {
        let request = self.message.mad();
        let (ours, theirs) = (&request.header, &incoming.mad().header);
        (ours.transaction_id, ours.class) == (theirs.transaction_id, theirs.class)
            && ours.method.is_response() != theirs.method.is_response()
            && self.sent_to.is_some_and(|sent_to| incoming.is_from(&sent_to, request))
    }

    /// Writes the next packet. It gives `None` if there is none, and the send must then end.
    pub(super) fn write_packet(&mut self, mad: &mut Mad) -> Option<Next> {
        *mad = *self.message.mad();
        if let Some(window) = &mut self.window {
            let written = window.write_next(self.message.rmpp_data(), mad.view_mut());
            written.or_bug("a send is queued with no segment to send")?;
        }
        Some(self.proceed())
    }

    fn proceed(&self) -> Next {
        match &self.window {
            Some(window) if window.can_send() => Next::Transmit,
            Some(window) if window.is_complete() && !self.expects_response => {
                Next::Finish(CompletionStatus::Success)
            }
            _ => self.wait(),
        }
    }

    /// Begins the wait, or begins it anew.
    fn wait(&self) -> Next {
        if self.awaits_anything() { Next::Wait(self.retry.timeout) } else { Next::Stay }
    }

    /// A segment of the response has arrived. Only a new one renews the wait, or a peer could keep the send
    /// waiting for ever by restarting its response.
    pub(super) fn response_segment(&mut self, segment: u32) -> Next {
        if segment <= self.response_seg_num {
            return Next::Stay;
        }
        self.response_seg_num = segment;
        self.wait()
    }

    /// A packet has left, or failed to. A flushed one is retried like one that is lost.
    pub(super) fn packet_done(&self, status: CompletionStatus) -> Next {
        match status {
            CompletionStatus::Success | CompletionStatus::WrFlushedErr
                if self.awaits_anything() =>
            {
                Next::Stay
            }
            _ => self.end(rmpp::Status::UNSPECIFIED, status),
        }
    }

    pub(super) fn time_out(&mut self) -> Next {
        if self.retry.again().is_none() {
            return self.end(rmpp::Status::TOO_MANY_RETRIES, CompletionStatus::TimeoutRetryErr);
        }
        self.response_seg_num = 0;
        if let Some(window) = &mut self.window {
            window.rewind();
        }
        Next::Transmit
    }

    pub(super) fn process_ack(&mut self, ack: &RmppHeader) -> Next {
        let Some(window) = self.window.as_mut().or_bug("an ACK is matched to a send without RMPP")
        else {
            return Next::Finish(CompletionStatus::GeneralErr);
        };
        match window.process_ack(ack) {
            Ok(Ack::Old) => Next::Stay,
            Ok(Ack::Window) => self.proceed(),
            Ok(Ack::Progress) => {
                self.retry.retries = self.max_retries;
                self.proceed()
            }
            Err(reason) => Next::Abort(reason, CompletionStatus::BadRespErr),
        }
    }

    /// Ends the send early. The receiver of an unfinished transfer is given `reason`.
    pub(super) fn end(&self, reason: rmpp::Status, status: CompletionStatus) -> Next {
        if self.is_transferring() { Next::Abort(reason, status) } else { Next::Finish(status) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_new_segment_of_a_response_renews_the_wait_of_the_present_attempt() {
        let outgoing = Outgoing::new(&Mad::default(), Destination::Manager).unwrap();
        let retry = Retry::new(Duration::from_secs(1), 1);
        let mut send = Transaction::new(outgoing.awaiting(retry), Mode::Default).unwrap();
        for _attempt in 0..2 {
            let renews =
                [1, 2, 1, 2, 3].map(|it| matches!(send.response_segment(it), Next::Wait(_)));
            assert_eq!(renews, [true, true, false, false, true]);
            send.time_out();
        }
    }
}
