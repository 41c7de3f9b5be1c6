//! An agent's sends. Each ends by leaving the agent's map, which happens once.

use core::time::Duration;

use complib_kmode::list::{ListArc, ListItem};
use complib_kmode::map::MapItem;
use complib_kmode::mem::{Arc, Box};
use complib_kmode::sync::SpinLock;
use complib_kmode::time::Instant;
use complib_kmode::{Dpc, OrBug, Progress, Timeout, Timer, bug, list_adapter, map_adapter, unsize};
use iba::mad::rmpp::{self, Kind, RmppHeader};
use iba::mad::{Class, Header, Mad};
use verbs::{CompletionStatus, OrNoMemory, Result, Status};

use super::agent::{Control, LongReports, SA_CLIENT, State};
use super::special_qp::SpecialQp;
use super::transaction::{Next, Transaction};
use super::{Address, Agent, Destination, Finished, Incoming, Interface, Outgoing, SendId, TAG};

/// How many sends one agent may have that have not been reported.
const MAX_SENDS: usize = 1 << 20;
/// More than a send takes besides its message, with a callback of a few words.
pub const SEND_BYTES: u64 = size_of::<SendWr>() as u64 + 384;
/// How many sends under one hash are tried for a match, oldest first.
const MAX_CANDIDATES: usize = 32;

/// One send, from its preparation to its report.
pub(super) struct SendWr {
    by_key: MapItem,
    /// On the agent's `ready` list, or later on one of its lists of finished sends.
    link: ListItem,
    timer: Timer,
    agent: Arc<Agent>,
    inner: SpinLock<Inner>,
}

map_adapter!(pub(super) ByKey = SendWr { by_key });
list_adapter!(pub(super) ByState = SendWr { link });

struct Inner {
    transaction: Transaction,
    outcome: Option<Finished>,
    done: Option<Box<dyn Report>>,
}

/// An `FnOnce` that can be called through a box.
trait Report: Send {
    fn report(&mut self, finished: Finished);
}

impl<F: FnOnce(Finished) + Send> Report for Option<F> {
    fn report(&mut self, finished: Finished) {
        if let Some(done) = self.take().or_bug("a send's callback is called twice") {
            done(finished);
        }
    }
}

/// The high half of the keys of the sends that such a datagram from `lid` could answer. LID 0 stands for any.
///
/// Consecutive transaction IDs stay neighbours, so that a stream of sends touches little of the map.
fn hash(header: &Header, lid: u16) -> u64 {
    let peer = u32::from(header.class.0) << 16 | u32::from(lid);
    u64::from((header.transaction_id.get() as u32).wrapping_add(peer.wrapping_mul(0x9E37_79B1)))
        << 32
}

/// A send that has its memory and has not begun. Dropping it reports nothing.
pub struct Prepared(Arc<SendWr>);

impl Prepared {
    /// Changes the first datagram, but not its class.
    pub fn edit(&self, edit: impl FnOnce(&mut Mad) + Send) {
        self.0.inner.with(|inner| {
            // If this fails, so does the start.
            if let Ok(mad) = inner.transaction.message.mad_mut() {
                edit(mad);
            }
        });
    }

    /// Begins the send, without allocating. After `Ok`, it is reported exactly once.
    ///
    /// A closed agent gives `InvalidHandle`, and an address that the port cannot use `InvalidLid`,
    /// `InvalidPkey` or `InvalidSetting`.
    pub fn start(self) -> Result<SendId> {
        self.identify()?.start()
    }

    /// The first half of [`start`](Self::start), for a caller that must know the ID before the send can end.
    pub fn identify(self) -> Result<Identified> {
        let agent = &self.0.agent;
        let hash = self.0.inner.with(|inner| agent.finalize(&mut inner.transaction))?;
        let key = agent.state.with(|state| {
            // Only a send that has outlived four billion others can be in the way.
            loop {
                state.serial = state.serial.checked_add(1).unwrap_or(1);
                let key = hash | u64::from(state.serial);
                if state.sends.get(key).is_none() {
                    return key;
                }
            }
        });
        Ok(Identified { id: SendId(key), wr: self.0 })
    }
}

/// A send that has its ID and has not begun. Dropping it reports nothing.
pub struct Identified {
    /// What will cancel it.
    pub id: SendId,
    wr: Arc<SendWr>,
}

impl Identified {
    /// The second half of [`Prepared::start`].
    pub fn start(self) -> Result<SendId> {
        let (wr, agent) = (&self.wr, &self.wr.agent);
        agent.state.with(|state| {
            if state.closed {
                return Err(Status::InvalidHandle);
            }
            if state.outstanding() >= MAX_SENDS {
                return Err(Status::InsufficientResources);
            }
            let entry = ListArc::claim(wr.clone())
                .or_bug("a send is started twice")
                .or(Err(Status::Error))?;
            state.sends.insert(self.id.0, entry).map_err(|_| Status::ResourceBusy)?;
            state.ready.claim_tail(wr);
            SpecialQp::schedule_send(agent);
            Ok(self.id)
        })
    }
}

impl Agent {
    /// Sends a message. After `Ok`, `done` is called exactly once, at up to dispatch level.
    ///
    /// The high half of a request's transaction ID is the agent's, except in the connection management class.
    pub fn send(
        this: &Arc<Self>,
        outgoing: Outgoing,
        done: impl FnOnce(Finished) + Send + 'static,
    ) -> Result<SendId> {
        Self::prepare(this, outgoing, done)?.start()
    }

    /// Allocates all that a send needs, for one that has to begin where nothing may fail.
    ///
    /// `InvalidSetting` means a response awaited with timeout 0, a long message without RMPP, or a class of
    /// the other QP.
    pub fn prepare(
        this: &Arc<Self>,
        outgoing: Outgoing,
        done: impl FnOnce(Finished) + Send + 'static,
    ) -> Result<Prepared> {
        let done = Box::try_new(TAG, Some(done)).or_no_memory()?;
        Self::prepare_boxed(this, outgoing, unsize!(done => dyn Report))
    }

    fn prepare_boxed(
        this: &Arc<Self>,
        outgoing: Outgoing,
        done: Box<dyn Report>,
    ) -> Result<Prepared> {
        if Interface::of(outgoing.message.mad().header.class) != this.special_qp.interface {
            return Err(Status::InvalidSetting);
        }
        let transaction = Transaction::new(outgoing, this.mode)?;
        let wr = SendWr {
            by_key: MapItem::new(),
            link: ListItem::new(),
            timer: Timer::new(),
            agent: this.clone(),
            inner: SpinLock::new(Inner { transaction, outcome: None, done: Some(done) }),
        };
        Arc::try_new(TAG, wr).map(Prepared).or_no_memory()
    }

    /// Checks the destination, marks a request as this agent's, and gives the hash of the send.
    fn finalize(&self, transaction: &mut Transaction) -> Result<u64> {
        let header = &mut transaction.message.mad_mut()?.header;
        let mut lid = None;
        if let Destination::Port(to) = &mut transaction.destination {
            if header.class != Class::SUBNET_DIRECTED {
                lid = to.unicast_lid();
            } else if to.lid == 0 {
                to.lid = Address::DIRECTED.lid;
            }
            self.check(to)?;
        }
        if !header.method.is_response() && header.class != Class::CONNECTION {
            let id = header.transaction_id.get();
            let high = if self.id < SA_CLIENT { self.id } else { SA_CLIENT | (id >> 32) as u32 };
            header.transaction_id.set(u64::from(high) << 32 | u64::from(id as u32));
        }
        let hash = hash(header, lid.unwrap_or(0));
        // Sends that await nothing get other keys, so that they do not count towards `MAX_CANDIDATES`.
        Ok(if transaction.awaits_anything() { hash } else { hash ^ (1 << 63) })
    }

    fn check(&self, to: &Address) -> Result<()> {
        let partitions =
            self.special_qp.with_port(|port| port.pkeys.len()).ok_or(Status::InvalidPort)?;
        if to.is_blank() {
            return Err(Status::InvalidLid);
        }
        if self.special_qp.interface == Interface::General
            && usize::from(to.pkey_index) >= partitions
        {
            return Err(Status::InvalidPkey);
        }
        if to.sl > 15 || to.qp > iba::packet::MULTICAST_QP {
            return Err(Status::InvalidSetting);
        }
        Ok(())
    }

    /// Ends a send, which is then reported as `Canceled`. One that has ended already gives `NotFound`.
    pub fn cancel(&self, id: SendId) -> Result<()> {
        self.state.with(|state| {
            let wr = state.sends.get(id.0).ok_or(Status::NotFound)?.to_arc();
            SendWr::advance(&wr, state, |send| {
                send.end(rmpp::Status::UNSPECIFIED, CompletionStatus::Canceled)
            });
            Ok(())
        })
    }

    /// The oldest send that `incoming` matches and `wanted` accepts.
    pub(super) fn find(
        state: &State,
        incoming: &Incoming,
        wanted: fn(&Transaction) -> bool,
    ) -> Option<Arc<SendWr>> {
        let fits =
            |inner: &mut Inner| wanted(&inner.transaction) && inner.transaction.matches(incoming);
        [incoming.source.remote_lid, 0].into_iter().find_map(|lid| {
            let hash = hash(&incoming.mad().header, lid);
            let alike = |key: u64| key >> 32 == hash >> 32;
            (state.sends.iter_from(hash).take(MAX_CANDIDATES))
                .take_while(|wr| state.sends.key(wr).is_some_and(alike))
                .find(|wr| wr.inner.with(fits))
                .map(|wr| wr.to_arc())
        })
    }
}

impl SendWr {
    /// Tells a send that one of its packets has left, or never will.
    pub(super) fn packet_done(this: &Arc<Self>, status: CompletionStatus) {
        this.agent.state.with(|state| Self::advance(this, state, |send| send.packet_done(status)));
    }

    /// Writes the next packet, and gives its address, or `None` if it cannot be sent.
    pub(super) fn write_packet(
        this: &Arc<Self>,
        state: &mut State,
        mad: &mut Mad,
    ) -> Option<Address> {
        let mut to = None;
        Self::advance(this, state, |send| {
            to = match send.destination {
                Destination::Port(address) => Some(address),
                Destination::Manager => this.agent.special_qp.sm_address(),
                Destination::Local => Some(super::route::OWN_PORT),
            };
            send.sent_to = to;
            let Some(next) = send.write_packet(mad) else {
                to = None;
                return send.end(rmpp::Status::UNSPECIFIED, CompletionStatus::GeneralErr);
            };
            next
        });
        to
    }

    /// Gives an event to a send that has not ended, and does what that asks for.
    pub(super) fn advance(
        this: &Arc<Self>,
        state: &mut State,
        event: impl FnOnce(&mut Transaction) -> Next + Send,
    ) {
        if state.sends.key(this).is_some() {
            let next = this.inner.with(|inner| event(&mut inner.transaction));
            Self::act(this, state, next);
        }
    }

    fn act(this: &Arc<Self>, state: &mut State, next: Next) {
        match next {
            Next::Stay => {}
            Next::Transmit => {
                this.inner.with(|inner| inner.transaction.deadline = None);
                state.ready.claim_tail(this);
                SpecialQp::schedule_send(&this.agent);
            }
            Next::Wait(timeout) => {
                state.ready.remove_item(this);
                // Jitter, so that agents that lose their packets together do not retry together.
                let wait = timeout.saturating_add((timeout / 64).saturating_mul(this.agent.id % 8));
                this.inner.with(|inner| inner.transaction.deadline = Some(Instant::now() + wait));
                Timer::start(this, wait);
            }
            Next::Abort(reason, status) => {
                let (header, to) = this.inner.with(|Inner { transaction, .. }| {
                    (transaction.message.mad().header, transaction.sent_to)
                });
                if let Some(to) = to.or_bug("a transfer is aborted before it has begun") {
                    let rmpp = RmppHeader::ending(Kind::ABORT, reason);
                    state.queue_control(&this.agent, Control { header, rmpp, to });
                }
                Self::act(this, state, Next::Finish(status));
            }
            Next::Finish(status) => Self::retire(this, state, status, None),
            Next::Answered(response) => {
                Self::retire(this, state, CompletionStatus::Success, Some(response));
            }
        }
    }

    /// Moves a send from the map to a list of those to report, and has that served.
    pub(super) fn retire(
        this: &Arc<Self>,
        state: &mut State,
        status: CompletionStatus,
        response: Option<Incoming>,
    ) {
        let Some(key) = state.sends.key(this).or_bug("a send ends twice") else { return };
        state.sends.remove_item(this);
        state.ready.remove_item(this);
        this.timer.stop();
        let is_long = this.inner.with(|inner| {
            let is_long = inner.transaction.message.is_long()
                || response.as_ref().is_some_and(|it| it.message.is_long());
            inner.outcome = Some(Finished { id: SendId(key), status, response });
            is_long
        });
        let list = if is_long { &mut state.finished_long } else { &mut state.finished };
        if !list.claim_tail(this) {
            bug!("a send that has ended is on another list");
        }
        match is_long {
            // Whoever closes the agent reports what is left.
            _ if state.closed => {}
            true => _ = this.agent.special_qp.thread.queue::<LongReports, _>(&this.agent),
            false => Dpc::schedule(&this.agent),
        }
    }

    /// Frees the message too, since the send's last reference may be dropped in any DPC.
    pub(super) fn report(&self) {
        let (memory, parts) = self.inner.with(|inner| {
            (inner.transaction.message.take_memory(), inner.done.take().zip(inner.outcome.take()))
        });
        drop(memory);
        if let Some((mut done, finished)) =
            parts.or_bug("a send is reported twice, or before its end")
        {
            done.report(finished);
        }
    }
}

impl Timeout for SendWr {
    const NAME: &'static str = "MAD timeout";

    fn timer(&self) -> &Timer {
        &self.timer
    }

    fn step(this: &Arc<Self>) -> Progress {
        this.agent.state.with(|state| {
            Self::advance(this, state, |send| {
                match send.deadline.map(|end| end - Instant::now()) {
                    None => Next::Stay,
                    Some(Duration::ZERO) => send.time_out(),
                    Some(left) => {
                        Timer::start(this, left);
                        Next::Stay
                    }
                }
            });
        });
        Progress::Done
    }
}
