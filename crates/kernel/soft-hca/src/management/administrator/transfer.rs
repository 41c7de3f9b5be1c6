//! RMPP: sends a table as segments, and receives a request that is one.

use complib_kmode::mem::Vec;
use complib_kmode::time::{Duration, Instant};
use iba::mad::Method;
use iba::mad::rmpp::{self, Kind, RmppHeader, SEGMENT_PAYLOAD, flags};
use iba::mad::sa::{DATA_SIZE, SaHeader, SaMad, status};

use super::{Records, fill};
use crate::management::agent::Refusal;
use crate::management::{Agents, Sender};

/// How many tables may be on their way at once. One that fits in a segment does not count.
const MAX_TRANSFERS: usize = 256;
/// The non-paged memory that those tables may hold together. The largest takes under a quarter of it.
const MAX_TRANSFER_BYTES: usize = 32 << 20;
const RESEND_AFTER: Duration = Duration::from_millis(100);
const MAX_RESENDS: u8 = 20;
/// The most segments sent beyond the last acknowledged one, however wide the receiver's window.
const MAX_BURST: u32 = 128;

pub struct Transfer {
    receiver: Sender,
    /// The headers of the answer, and room for a segment.
    mad: SaMad,
    table: Vec<u8>,
    acknowledged: u32,
    sent: u32,
    window_end: u32,
    resends: u8,
    deadline: Instant,
}

/// Whether `table` may be on its way beside `transfers`.
fn have_room(transfers: &[Transfer], table: &Vec<u8>) -> bool {
    let held: usize = transfers.iter().map(|transfer| transfer.table.capacity()).sum();
    transfers.len() < MAX_TRANSFERS && held + table.capacity() <= MAX_TRANSFER_BYTES
}

impl Transfer {
    fn new(receiver: Sender, answer: &SaMad, table: Vec<u8>) -> Self {
        Self {
            receiver,
            mad: *answer,
            table,
            acknowledged: 0,
            sent: 0,
            window_end: 1,
            resends: 0,
            deadline: Instant::now(),
        }
    }

    fn segments(&self) -> u32 {
        self.table.len().div_ceil(DATA_SIZE).max(1) as u32
    }

    fn is_for(&self, receiver: Sender, mad: &SaMad) -> bool {
        (self.receiver.lid, self.receiver.qp, self.mad.header.transaction_id)
            == (receiver.lid, receiver.qp, mad.header.transaction_id)
    }

    /// Makes segment `number`, counted from 1. The payload lengths include the SA header of each segment.
    fn load(&mut self, number: u32) {
        let (first, last) = (number == 1, number == self.segments());
        let rest = self.table.get((number as usize - 1) * DATA_SIZE..).unwrap_or_default();
        let length = fill(&mut self.mad.data, rest);
        let payload = match (first, last) {
            (_, true) => length + size_of::<SaHeader>(),
            (true, false) => self.table.len() + self.segments() as usize * size_of::<SaHeader>(),
            (false, false) => 0,
        };
        let position = if first { flags::FIRST } else { 0 } | if last { flags::LAST } else { 0 };
        self.mad.rmpp = RmppHeader::new(Kind::DATA, position, number, payload as u32);
    }
}

impl Agents<'_> {
    fn transfers(&mut self) -> Option<&mut Vec<Transfer>> {
        self.state.administrator.as_mut().map(|administrator| &mut administrator.transfers)
    }

    /// A repeated request replaces its earlier transfer.
    pub(super) fn make_room_for_transfer(
        &mut self,
        receiver: Sender,
        request: &SaMad,
        records: &Records,
    ) -> Result<(), Refusal> {
        let transfers = &mut self.administrator()?.transfers;
        transfers.retain(|transfer| !transfer.is_for(receiver, request));
        let room = records.bytes.len() <= DATA_SIZE
            || (have_room(transfers, &records.bytes) && transfers.try_reserve(1).is_ok());
        room.then_some(()).ok_or(status::NO_RESOURCES)
    }

    pub(super) fn begin_transfer(&mut self, receiver: Sender, answer: &SaMad, table: Vec<u8>) {
        self.proceed(Transfer::new(receiver, answer, table));
    }

    /// Sends what the window allows, and keeps the transfer in the room that it was given or taken from.
    ///
    /// A lone segment is not kept: if it is lost, the requester asks again.
    fn proceed(&mut self, mut transfer: Transfer) {
        while transfer.sent
            < transfer.window_end.min(transfer.segments()).min(transfer.acknowledged + MAX_BURST)
        {
            transfer.sent += 1;
            transfer.load(transfer.sent);
            transfer.deadline = Instant::now() + RESEND_AFTER;
            self.reply(transfer.receiver, zerocopy::transmute_mut!(&mut transfer.mad));
        }
        if let Some(transfers) = self.transfers().filter(|_| transfer.segments() > 1) {
            let _ = transfers.push_within_capacity(transfer);
        }
    }

    fn abort(&mut self, mut transfer: Transfer, status: rmpp::Status) {
        transfer.mad.rmpp = RmppHeader::new(Kind::ABORT, 0, 0, 0);
        transfer.mad.rmpp.status = status;
        transfer.mad.data.fill(0);
        self.reply(transfer.receiver, zerocopy::transmute_mut!(&mut transfer.mad));
    }

    fn take_transfer(&mut self, wanted: impl FnMut(&Transfer) -> bool) -> Option<Transfer> {
        let transfers = self.transfers()?;
        transfers.swap_remove(transfers.iter().position(wanted)?)
    }

    /// Acknowledges a request that is one whole segment, and says whether it is. A longer one is stopped.
    pub(super) fn receive_segment(&mut self, sender: Sender, request: &SaMad) -> bool {
        use rmpp::Status;
        let header = &request.rmpp;
        let length = header.length_or_window.get() as usize;
        let (kind, status) = match (header.segment.get(), header.flags()) {
            _ if header.version != rmpp::VERSION => (Kind::ABORT, Status::UNSUPPORTED_VERSION),
            _ if header.status != Status::NORMAL => (Kind::ABORT, Status::BAD_STATUS),
            (number, position) if number != 1 || position & flags::FIRST == 0 => {
                (Kind::ABORT, Status::BAD_SEGMENT)
            }
            (_, position) if position & flags::LAST == 0 => {
                (Kind::STOP, Status::RESOURCES_EXHAUSTED)
            }
            _ if !(size_of::<SaHeader>()..=SEGMENT_PAYLOAD).contains(&length) => {
                (Kind::ABORT, Status::BAD_LENGTH)
            }
            _ => (Kind::ACK, Status::NORMAL),
        };
        let received = u32::from(kind == Kind::ACK);
        let rmpp = RmppHeader::new(kind, 0, received, received);
        let mut signal = SaMad { header: request.header, rmpp, ..SaMad::default() };
        signal.header.method.0 |= Method::RESPONSE_BIT;
        signal.rmpp.status = status;
        self.reply(sender, zerocopy::transmute_mut!(&mut signal));
        kind == Kind::ACK
    }

    /// Takes a receiver's ACK, STOP or ABORT.
    pub(super) fn steer_transfer(&mut self, receiver: Sender, mad: &SaMad) {
        let Some(mut transfer) = self.take_transfer(|transfer| transfer.is_for(receiver, mad))
        else {
            return;
        };
        let (segment, window_end) = (mad.rmpp.segment.get(), mad.rmpp.length_or_window.get());
        match mad.rmpp.kind {
            Kind::STOP | Kind::ABORT => {}
            _ if mad.rmpp.version != rmpp::VERSION => {
                self.abort(transfer, rmpp::Status::UNSUPPORTED_VERSION)
            }
            Kind::ACK if segment > transfer.segments().min(transfer.window_end) => {
                self.abort(transfer, rmpp::Status::SEGMENT_TOO_BIG)
            }
            Kind::ACK if window_end < segment => {
                self.abort(transfer, rmpp::Status::WINDOW_TOO_SMALL)
            }
            Kind::ACK if segment == transfer.segments() => {}
            Kind::ACK => {
                if segment > transfer.acknowledged {
                    (transfer.acknowledged, transfer.sent, transfer.resends) =
                        (segment, transfer.sent.max(segment), 0);
                }
                transfer.window_end = transfer.window_end.max(window_end);
                self.proceed(transfer);
            }
            _ => self.abort(transfer, rmpp::Status::BAD_KIND),
        }
    }

    /// Sends again what has not been acknowledged in time. Gives the time until that is next due.
    pub(super) fn resend_segments(&mut self) -> Option<Duration> {
        let now = Instant::now();
        while let Some(mut transfer) = self.take_transfer(|transfer| transfer.deadline <= now) {
            if transfer.resends == MAX_RESENDS {
                self.abort(transfer, rmpp::Status::TOO_MANY_RETRIES);
                continue;
            }
            (transfer.sent, transfer.resends, transfer.deadline) =
                (transfer.acknowledged, transfer.resends + 1, now + RESEND_AFTER);
            self.proceed(transfer);
        }
        self.transfers()?.iter().map(|transfer| transfer.deadline - now).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::TAG;
    use crate::network::LinkId;

    #[test]
    fn unacknowledged_tables_are_limited_in_number_and_in_bytes() {
        let receiver = Sender { link: LinkId(1), lid: 2, qp: 1, service_level: 0 };
        for (bytes, most) in [(1000, MAX_TRANSFERS), (1 << 20, 32)] {
            let table = || Vec::try_with_capacity(TAG, bytes).unwrap();
            let mut transfers = Vec::new(TAG);
            while have_room(&transfers, &table()) {
                transfers.try_push(Transfer::new(receiver, &SaMad::default(), table())).unwrap();
            }
            assert_eq!(transfers.len(), most);
        }
    }
}
