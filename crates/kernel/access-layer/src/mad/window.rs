//! The sending side of an RMPP transfer.

use iba::mad::rmpp::{self, Kind, RmppHeader, RmppMad, SEGMENT_PAYLOAD, flags};
use iba::mad::{MAD_SIZE, Mad};
use zerocopy::IntoBytes;

use super::message::Message;

/// How far a transfer has come. Segments count from 1.
#[derive(Debug)]
pub(super) struct Window {
    total: u32,
    next: u32,
    /// The last segment that the receiver has allowed.
    limit: u32,
    acknowledged: u32,
    highest_sent: u32,
    /// The best of all passes, so that a request that is sent again in full cannot earn retries for ever.
    furthest: u32,
}

/// What an acknowledgement has changed.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Advance {
    None,
    /// More may be sent, or has arrived as it did in an earlier pass.
    Some,
    /// More has arrived than ever before.
    Record,
}

/// The size of the headers that each segment repeats, and of its data.
fn sizes(message: &Message) -> (usize, usize) {
    let headers = rmpp::header_size(message.mad().header.class);
    (headers, MAD_SIZE - headers)
}

impl Window {
    pub(super) fn new(message: &Message) -> Self {
        let (headers, room) = sizes(message);
        let total = message.bytes().len().saturating_sub(headers).div_ceil(room).max(1) as u32;
        Self { total, next: 1, limit: 1, acknowledged: 0, highest_sent: 0, furthest: 0 }
    }

    pub(super) fn can_send(&self) -> bool {
        self.next <= self.limit.min(self.total)
    }

    pub(super) fn is_complete(&self) -> bool {
        self.acknowledged == self.total
    }

    /// Writes the next segment over zeros.
    pub(super) fn write_next(&mut self, message: &Message, mad: &mut Mad) {
        let (headers, room) = sizes(message);
        let data = message.bytes().get(headers..).unwrap_or_default();
        let rest = data.get((self.next as usize - 1) * room..).unwrap_or_default();
        let head = message.mad().as_bytes().iter().take(headers);
        mad.as_mut_bytes().iter_mut().zip(head.chain(rest)).for_each(|(to, from)| *to = *from);

        // The payload length counts the class's own header in every segment.
        let padding = self.total as usize * room - data.len();
        let (position, segments) = match (self.next == 1, self.next == self.total) {
            (true, true) => (flags::FIRST | flags::LAST, 1),
            (true, false) => (flags::FIRST, self.total as usize),
            (false, true) => (flags::LAST, 1),
            (false, false) => (0, 0),
        };
        let length = (segments * SEGMENT_PAYLOAD).saturating_sub(padding) as u32;
        mad.view_mut::<RmppMad>().rmpp = RmppHeader::new(Kind::DATA, position, self.next, length);
        self.highest_sent = self.highest_sent.max(self.next);
        self.next += 1;
    }

    /// Takes an acknowledgement, or says why the transfer must be aborted.
    pub(super) fn acknowledge(&mut self, ack: &RmppHeader) -> Result<Advance, rmpp::Status> {
        let (segment, limit) = (ack.segment.get(), ack.length_or_window.get());
        if ack.status != rmpp::Status::NORMAL {
            return Err(rmpp::Status::BAD_STATUS);
        }
        if limit < segment {
            return Err(rmpp::Status::WINDOW_TOO_SMALL);
        }
        if segment > self.highest_sent {
            return Err(rmpp::Status::SEGMENT_TOO_BIG);
        }
        let limit = limit.min(self.total);
        if segment < self.acknowledged || (segment == self.acknowledged && limit <= self.limit) {
            return Ok(Advance::None);
        }
        (self.acknowledged, self.limit) = (segment, self.limit.max(limit));
        self.next = self.next.max(segment + 1);
        let record = segment > self.furthest;
        self.furthest = self.furthest.max(segment);
        Ok(if record { Advance::Record } else { Advance::Some })
    }

    /// Goes back after a timeout: to what is unacknowledged, or to the start if only the response is missing.
    pub(super) fn rewind(&mut self) {
        if self.is_complete() {
            (self.acknowledged, self.limit) = (0, 1);
        }
        self.next = self.acknowledged + 1;
        // If the acknowledgement that opens a closed window is lost, only a segment can draw another.
        self.limit = self.limit.max(self.next);
    }
}
