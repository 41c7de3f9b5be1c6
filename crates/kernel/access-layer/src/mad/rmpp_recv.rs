//! The receiving side of RMPP transfers of several segments.
//!
//! A message grows with the segments that arrive, never by the length that its sender declares.

use core::time::Duration;

use complib_kmode::mem::{Arc, Vec};
use complib_kmode::time::Instant;
use complib_kmode::{OrBug, Timer};
use iba::Gid;
use iba::mad::rmpp::{self, Kind, SEGMENT_PAYLOAD, flags};
use iba::mad::{Class, MAD_SIZE, Method};
use verbs::CompletionStatus;

use super::agent::Control;
use super::message::Message;
use super::receive::{PAYLOAD_START, check_segment};
use super::route::is_routed_by_tid;
use super::transaction::{Next, Transaction};
use super::{Agent, Incoming, MAX_MESSAGE, TAG};

/// How many segments a sender may be ahead.
pub(super) const WINDOW: u32 = 16;
/// The unfinished transfers that an agent keeps for one sender, and their memory. All senders together may have
/// twice as much, so that one cannot shut out the others.
pub(super) const MAX_TRANSFERS: usize = 1024;
const MAX_BYTES: usize = 4 * MAX_MESSAGE;
/// How long a transfer may be idle, and how long a finished one is remembered in case its last ACK is lost.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// The transfers to one agent.
pub(super) struct RmppRecvs(Vec<RmppRecv>);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Key {
    transaction_id: u64,
    class: (Class, u8),
    method: Method,
    lid: u16,
    /// Behind a router, and on Ethernet, all senders have one LID.
    gid: Option<Gid>,
    qp: u32,
}

struct RmppRecv {
    key: Key,
    /// What has arrived, until it is whole.
    message: Option<Incoming>,
    /// The last segment that has arrived in order.
    seg_num: u32,
    /// The last segment that the sender has been allowed.
    newwin: u32,
    /// The payload length in the first segment, or 0 if the sender did not know it.
    declared: usize,
    last_active: Instant,
}

/// Why a transfer ends early. The two limits are answered with a STOP.
enum Failure {
    Abort(rmpp::Status),
    TooLong,
    NoRoom,
}

const BAD_LENGTH: Failure = Failure::Abort(rmpp::Status::BAD_LENGTH);
const UNSPECIFIED: Failure = Failure::Abort(rmpp::Status::UNSPECIFIED);

impl Key {
    fn of(segment: &Incoming) -> Self {
        let header = &segment.mad().header;
        Self {
            transaction_id: header.transaction_id.get(),
            class: (header.class, header.class_version),
            method: header.method,
            lid: segment.source.remote_lid,
            gid: segment.grh.map(|grh| grh.sgid),
            qp: segment.source.remote_qp,
        }
    }

    /// The GID counts only where there are no LIDs, since a sender can forge it.
    fn has_sender_of(&self, other: &Self) -> bool {
        self.lid == other.lid && (self.lid != 0 || self.gid == other.gid)
    }
}

fn is_last(segment: &Incoming) -> bool {
    segment.rmpp().flags() & flags::LAST != 0
}

impl RmppRecv {
    fn begin(first: &Incoming) -> Result<Self, Failure> {
        let (key, declared) = (Key::of(first), first.rmpp().length_or_window.get() as usize);
        if (1..=SEGMENT_PAYLOAD).contains(&declared) {
            return Err(BAD_LENGTH);
        }
        if declared / SEGMENT_PAYLOAD * (MAD_SIZE - rmpp::header_size(key.class.0)) > MAX_MESSAGE {
            return Err(Failure::TooLong);
        }
        let message = Message::copy_of(first.mad()).or(Err(Failure::NoRoom))?;
        let message = Some(Incoming { message, ..*first });
        Ok(Self { key, message, seg_num: 1, newwin: 1, declared, last_active: Instant::now() })
    }

    fn append(&mut self, segment: &Incoming) -> Result<(), Failure> {
        let last = is_last(segment);
        let end = if last { segment.used_size().ok_or(BAD_LENGTH)? } else { MAD_SIZE };
        let payload = self.seg_num as usize * SEGMENT_PAYLOAD + end - PAYLOAD_START;
        let as_declared = if last { payload == self.declared } else { payload < self.declared };
        if self.declared != 0 && !as_declared {
            return Err(BAD_LENGTH);
        }
        let data = segment.bytes().get(rmpp::header_size(self.key.class.0)..end);
        let data = data.or_bug("a segment is shorter than a datagram").ok_or(UNSPECIFIED)?;
        let so_far = self.message.as_mut().or_bug("a segment is added to a finished transfer");
        let message = &mut so_far.ok_or(UNSPECIFIED)?.message;
        if message.bytes().len() + data.len() > MAX_MESSAGE {
            return Err(Failure::TooLong);
        }
        message.append(data).or(Err(Failure::NoRoom))?;
        (self.seg_num, self.last_active) = (self.seg_num + 1, Instant::now());
        Ok(())
    }

    fn ack(&self, segment: &Incoming) -> Control {
        segment.control(Kind::ACK, rmpp::Status::NORMAL, self.seg_num, self.newwin)
    }

    fn is_unfinished(&self) -> bool {
        self.message.is_some()
    }

    fn memory(&self) -> usize {
        self.message.as_ref().map_or(0, |it| it.message.capacity())
    }
}

impl RmppRecvs {
    pub(super) const fn new() -> Self {
        Self(Vec::new(TAG))
    }

    /// Takes a segment or a sender's abort, answers it, and gives the message if that is now whole.
    pub(super) fn add(&mut self, agent: &Arc<Agent>, segment: &Incoming) -> Option<Incoming> {
        // The transfer is put back only if it goes on.
        let key = Key::of(segment);
        let known =
            self.0.iter().rposition(|it| it.key == key).and_then(|at| self.0.swap_remove(at));
        if matches!(segment.rmpp().kind, Kind::STOP | Kind::ABORT) {
            return None;
        }
        match self.take(agent, known, segment) {
            Ok(whole) => return whole,
            Err(Failure::Abort(reason)) => Agent::abort(agent, segment, reason),
            Err(limit) => {
                agent.special_qp.discard("its RMPP transfer exceeds a limit");
                Agent::send_control(
                    agent,
                    segment.control(Kind::STOP, rmpp::Status::RESOURCES_EXHAUSTED, 0, 0),
                );
                if matches!(limit, Failure::TooLong) {
                    let too_long = |_: &mut _| Next::Finish(CompletionStatus::LocalLenErr);
                    agent.advance_send(segment, Transaction::awaits_response, too_long);
                }
            }
        }
        None
    }

    fn take(
        &mut self,
        agent: &Arc<Agent>,
        known: Option<RmppRecv>,
        segment: &Incoming,
    ) -> Result<Option<Incoming>, Failure> {
        check_segment(segment.rmpp()).map_err(Failure::Abort)?;
        let number = segment.rmpp().segment.get();
        // The first segment after a finished transfer begins another, as when a request is repeated.
        let (mut transfer, had) = match known.filter(|it| number > 1 || it.is_unfinished()) {
            None if number == 1 => {
                Timer::trim(agent, IDLE_TIMEOUT);
                (RmppRecv::begin(segment)?, 0)
            }
            Some(mut transfer) if transfer.is_unfinished() && number == transfer.seg_num + 1 => {
                let had = transfer.memory();
                transfer.append(segment)?;
                (transfer, had)
            }
            known => {
                match &known {
                    Some(it) if number <= it.seg_num => Agent::send_control(agent, it.ack(segment)),
                    _ => agent.special_qp.discard("an earlier RMPP segment is missing"),
                }
                if let Some(transfer) = known {
                    self.keep(transfer)?;
                }
                return Ok(None);
            }
        };
        renew_wait(agent, segment)?;
        if transfer.memory() > had && !self.has_room_for(&transfer) {
            return Err(Failure::NoRoom);
        }
        let last = is_last(segment);
        let mut ack = None;
        if last || transfer.seg_num == transfer.newwin {
            transfer.newwin = transfer.seg_num + if last { 0 } else { WINDOW };
            ack = Some(transfer.ack(segment));
        }
        let whole = if last { transfer.message.take() } else { None };
        self.keep(transfer)?;
        if let Some(ack) = ack {
            Agent::send_control(agent, ack);
        }
        Ok(whole)
    }

    fn keep(&mut self, transfer: RmppRecv) -> Result<(), Failure> {
        if transfer.seg_num == 1 && self.0.len() >= MAX_TRANSFERS {
            self.0.retain(RmppRecv::is_unfinished);
        }
        self.0.try_push(transfer).or(Err(Failure::NoRoom))
    }

    fn has_room_for(&self, new: &RmppRecv) -> bool {
        let fits = |shares: usize, counts: &dyn Fn(&RmppRecv) -> bool| {
            let others = self.0.iter().filter(|it| it.is_unfinished() && counts(it));
            let (count, bytes) = others
                .fold((1, new.memory()), |(count, bytes), it| (count + 1, bytes + it.memory()));
            count <= shares * MAX_TRANSFERS && bytes <= shares * MAX_BYTES
        };
        fits(1, &|it| it.key.has_sender_of(&new.key)) && fits(2, &|_| true)
    }

    /// Ends the transfers that have been idle for too long, and sets the agent's timer for the next.
    pub(super) fn expire(&mut self, agent: &Arc<Agent>) {
        let now = Instant::now();
        self.0.retain(|transfer| {
            let alive = now - transfer.last_active < IDLE_TIMEOUT;
            if let (false, Some(message)) = (alive, &transfer.message) {
                Agent::abort(agent, message, rmpp::Status::TOTAL_TIME_TOO_LONG);
            }
            alive
        });
        match self.0.iter().map(|transfer| transfer.last_active).min() {
            Some(oldest) => Timer::trim(agent, oldest + IDLE_TIMEOUT - now),
            // Frees the list, which a long-lived agent would otherwise keep at the size of its largest burst.
            None => *self = Self::new(),
        }
    }
}

/// Keeps a request from timing out while its response arrives. A response that nobody awaits is refused.
fn renew_wait(agent: &Agent, segment: &Incoming) -> Result<(), Failure> {
    let number = segment.rmpp().segment.get();
    if !is_routed_by_tid(&segment.mad().header) {
        return Ok(());
    }
    let renew = |send: &mut Transaction| send.response_segment(number);
    let awaited = agent.advance_send(segment, Transaction::awaits_response, renew);
    if awaited { Ok(()) } else { Err(UNSPECIFIED) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A transfer whose last segment has made it double its memory, to that of the longest message.
    fn just_grown(lid: u16) -> RmppRecv {
        let mut message = Message::zeroed(MAX_MESSAGE / 2).unwrap();
        message.append(&[0]).unwrap();
        let message =
            Some(Incoming { message, source: Default::default(), grh: None, immediate: None });
        let key = Key { lid, ..Key::default() };
        RmppRecv { key, message, seg_num: 2, newwin: 2, declared: 0, last_active: Instant::now() }
    }

    #[test]
    fn the_limits_count_the_memory_that_is_held_for_one_sender_and_for_all() {
        let mut transfers = RmppRecvs::new();
        let admitted = [1, 2, 3].map(|lid| {
            let admit = |_: &u8| {
                let transfer = just_grown(lid);
                transfers.has_room_for(&transfer) && transfers.keep(transfer).is_ok()
            };
            (0..5).take_while(admit).count()
        });
        assert_eq!(admitted, [4, 4, 0]);
    }
}
