//! The state of one endpoint, and how a transition of the table is carried out on it.

use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use complib_kmode::list::ListItem;
use complib_kmode::map::MapItem;
use complib_kmode::mem::{Arc, Box, Tag};
use complib_kmode::sync::SpinLock;
use complib_kmode::time::Instant;
use complib_kmode::trace::{AL_DBG_CM, AL_DBG_ERROR};
use complib_kmode::{Progress, Timeout, Timer, list_adapter, map_adapter, trace_error, trace_info};
use iba::mad::cm::{self, Drep, Dreq, Message, Rej, RejectReason, subject};
use iba::mad::{Attribute, Mad};
use verbs::{OrNoMemory, Result, Status};

use super::connection::Connection;
use super::event::{EventQueue, QueuedEvent, Received};
use super::listen::Listen;
use super::machine::{Action, Input, Report, Rule, State, rule};
use super::manager::{Deferred, Manager, Tables};
use super::{PeerAddress, Wake};
use crate::object::{Charge, Quotas, Resource};

/// Endpoints in the whole driver, counting those that outlive their owners to finish the protocol.
const MAX_ENDPOINTS: u32 = 1 << 18;
/// About 4 s: the longest that an endpoint with no owner waits for each DREP, whatever the peer has asked for.
const MAX_ORPHAN_WAIT: Duration = cm::duration(20);

/// A connection endpoint. It outlives its owner's [`Endpoint`](super::Endpoint) until it is idle.
pub(super) struct Cep {
    by_local_id: MapItem,
    by_remote_id: MapItem,
    by_remote_qp: MapItem,
    in_backlog: ListItem,
    timer: Timer,
    pub(super) manager: Arc<Manager>,
    inner: SpinLock<Inner>,
    _charge: Charge,
}

map_adapter!(pub(super) ByLocalId = Cep { by_local_id });
map_adapter!(pub(super) ByRemoteId = Cep { by_remote_id });
map_adapter!(pub(super) ByRemoteQp = Cep { by_remote_qp });
list_adapter!(pub(super) InBacklog = Cep { in_backlog });

pub(super) struct Inner {
    pub(super) state: State,
    /// The present connection, or the last one.
    pub(super) conn: Option<Box<Connection>>,
    /// Its own listen, or the one in whose backlog it waits.
    pub(super) listen: Option<Arc<Listen>>,
    pub(super) owner: Option<Arc<dyn Wake>>,
    pub(super) events: EventQueue,
    /// The connection's `pending_mad` is a REP or APR that is ready to be sent.
    pub(super) prepared: bool,
    /// No call of the owner's is to be expected.
    pub(super) orphaned: bool,
    deadline: Option<Instant>,
    retries_left: u8,
    /// No MRA has come since `pending_mad` was last sent. Only one counts for each sending, so the retries bound the wait.
    awaits_mra: bool,
}

impl Cep {
    pub(super) fn try_new(manager: &Arc<Manager>, quotas: &Arc<Quotas>) -> Result<Arc<Self>> {
        const BYTES: usize = size_of::<Cep>()
            + size_of::<Connection>()
            + 2 * size_of::<Mad>()
            + 2 * size_of::<Received>();
        let charge = Charge::new(quotas, Resource::QueueBytes, BYTES as u64)?;
        let add_one = |count| (count < MAX_ENDPOINTS).then(|| count + 1);
        if manager.endpoints.fetch_update(Relaxed, Relaxed, add_one).is_err() {
            trace_error!(AL_DBG_ERROR, "all {} connection endpoints are in use", MAX_ENDPOINTS);
            return Err(Status::InsufficientResources);
        }
        let inner = Inner {
            state: State::Idle,
            conn: None,
            listen: None,
            owner: None,
            events: EventQueue::default(),
            prepared: false,
            orphaned: false,
            deadline: None,
            retries_left: 0,
            awaits_mra: false,
        };
        let cep = Self {
            by_local_id: MapItem::new(),
            by_remote_id: MapItem::new(),
            by_remote_qp: MapItem::new(),
            in_backlog: ListItem::new(),
            timer: Timer::new(),
            manager: manager.clone(),
            inner: SpinLock::new(inner),
            _charge: charge,
        };
        Arc::try_new(Tag::new(b"IbCe"), cep).or_no_memory()
    }

    /// Takes the endpoint's lock, for a caller that holds the manager's.
    pub(super) fn lock_within<R: Send>(
        cep: &Arc<Self>,
        tables: &mut Tables,
        deferred: &mut Deferred,
        work: impl FnOnce(&mut LockedCep<'_>) -> R + Send,
    ) -> R {
        cep.inner.with(|inner| work(&mut LockedCep { cep, inner, tables, deferred }))
    }

    /// Takes the manager's lock and the endpoint's.
    pub(super) fn lock<R: Send>(
        cep: &Arc<Self>,
        work: impl FnOnce(&mut LockedCep<'_>) -> R + Send,
    ) -> R {
        cep.manager.lock(|tables, deferred| Self::lock_within(cep, tables, deferred, work))
    }
}

impl Drop for Cep {
    fn drop(&mut self) {
        self.manager.endpoints.fetch_sub(1, Relaxed);
    }
}

impl Timeout for Cep {
    const NAME: &'static str = "connection timer";

    fn timer(&self) -> &Timer {
        &self.timer
    }

    fn step(this: &Arc<Self>) -> Progress {
        Self::lock(this, |locked| match locked.remaining() {
            Some(Duration::ZERO) => locked.expire(),
            Some(rest) => Timer::start(this, rest),
            None => {}
        });
        Progress::Done
    }
}

/// An endpoint, with the manager's lock and its own held.
pub(super) struct LockedCep<'a> {
    pub(super) cep: &'a Arc<Cep>,
    pub(super) inner: &'a mut Inner,
    pub(super) tables: &'a mut Tables,
    pub(super) deferred: &'a mut Deferred,
}

impl LockedCep<'_> {
    pub(super) fn conn(&mut self) -> Result<&mut Connection> {
        self.inner.conn.as_deref_mut().ok_or(Status::InvalidState)
    }

    /// The rule for `input`, or `InvalidState`.
    pub(super) fn check(&self, input: Input) -> Result<Rule> {
        rule(self.inner.state, input).ok_or(Status::InvalidState)
    }

    /// Makes the transition for `input`, which `message` has caused, if any has. It needs no memory.
    pub(super) fn transition(
        &mut self,
        input: Input,
        message: Option<&Arc<Received>>,
    ) -> Result<()> {
        let Rule { next, action, report } = self.check(input)?;
        self.inner.prepared &= next == self.inner.state || input == Input::SendMra;
        self.set_state(next);
        if let Some(queued) = self.event_for(report, message) {
            self.notify(queued);
        }
        self.act(action, message.map(|message| &**message));
        if self.inner.orphaned && next == State::DreqRcvd {
            self.set_state(State::TimeWait);
            self.act(Action::Drep, message.map(|message| &**message));
        }
        Ok(())
    }

    /// Does what the timer's expiry calls for.
    pub(super) fn expire(&mut self) {
        let input = if self.inner.retries_left > 0 { Input::Timeout } else { Input::Expiry };
        self.transition(input, None).ok();
    }

    /// Sends the REJ, DREQ or DREP that fits the state, and finishes the protocol without the owner.
    pub(super) fn abandon(&mut self) {
        self.inner.orphaned = self.inner.state != State::Idle;
        self.transition(Input::Destroy, None).ok();
        if self.inner.state == State::DreqSent
            && let Some(rest) = self.remaining()
        {
            self.wait(rest);
        }
    }

    /// Abandons a connection whose QP or adapter is going, and tells the owner as a REJ would.
    pub(super) fn end(&mut self, reason: RejectReason) {
        if self.inner.state != State::TimeWait
            && let Ok(conn) = self.conn()
        {
            let queued = QueuedEvent::Ended(reason, conn.ids());
            self.notify(queued);
        }
        self.abandon();
    }

    /// Becomes idle at once.
    pub(super) fn reset_to_idle(&mut self) {
        self.set_state(State::Idle);
    }

    fn set_state(&mut self, next: State) {
        let (cep, inner, tables) = (self.cep, &mut *self.inner, &mut *self.tables);
        let previous = core::mem::replace(&mut inner.state, next);
        if previous == next {
            return;
        }
        let id = inner.conn.as_ref().map_or(0, |conn| conn.local.id);
        trace_info!(AL_DBG_CM, "{:#010x}: {} to {}", id, previous.name(), next.name());
        if inner.deadline.take().is_some() {
            cep.timer.stop();
        }
        if let Some(conn) = &inner.conn {
            if matches!(next, State::Idle | State::Listen) {
                tables.by_local_id.remove_item(cep);
                tables.peers.remove(&conn.remote, cep);
            } else if !next.holds_qps() {
                tables.peers.release_qp(&conn.remote, cep);
            }
        }
        match (next, &inner.conn) {
            (State::Idle, _) => {
                inner.orphaned = false;
                match inner.listen.take() {
                    Some(own) if previous == State::Listen => tables.listens.remove(&own),
                    Some(listen) => drop(listen.backlog.with(|backlog| backlog.remove_item(cep))),
                    None => {}
                }
            }
            (State::TimeWait, Some(conn)) => {
                inner.retries_left = 0;
                let time = conn.time_wait();
                self.wait(time);
            }
            _ => {}
        }
    }

    pub(super) fn remaining(&self) -> Option<Duration> {
        Some(self.inner.deadline?.duration_since(Instant::now()))
    }

    fn wait(&mut self, mut time: Duration) {
        if self.inner.orphaned && self.inner.state == State::DreqSent {
            time = time.min(MAX_ORPHAN_WAIT);
        }
        self.inner.deadline = Some(Instant::now() + time);
        Timer::start(self.cep, time);
    }

    fn event_for(&self, report: Report, message: Option<&Arc<Received>>) -> Option<QueuedEvent> {
        let conn = self.inner.conn.as_ref()?;
        Some(match report {
            Report::Silent => return None,
            Report::Message => QueuedEvent::Message(message?.clone()),
            Report::TimedOut => {
                QueuedEvent::TimedOut(conn.pending_mad.header.attribute_id.get(), conn.ids())
            }
            Report::Staleness => QueuedEvent::Ended(RejectReason::STALE_CONNECTION, conn.ids()),
        })
    }

    fn notify(&mut self, queued: QueuedEvent) {
        if !self.inner.orphaned {
            self.inner.events.push(queued);
            self.deferred.wake = self.inner.owner.clone();
        }
    }

    fn act(&mut self, action: Action, message: Option<&Received>) {
        let Some(conn) = self.inner.conn.as_deref_mut() else { return };
        let out = &mut self.deferred.mad;
        // A reply goes back the way its request came, which works even if the primary path has failed.
        let (back, transaction) = match message.or(conn.last_request.as_deref()) {
            Some(cause) => (cause.sender(), cause.mad.header.transaction_id.get()),
            None => (conn.primary.peer(), 0),
        };
        let (ids, mut wait) = (conn.ids(), None);
        self.inner.awaits_mra |= matches!(action, Action::Request | Action::Retry);
        let to: Option<PeerAddress> = match action {
            Action::Nothing => None,
            Action::Request | Action::Dreq => {
                if action == Action::Dreq {
                    conn.compose_dreq();
                }
                (*out, wait) = (*conn.pending_mad, Some(conn.interval));
                self.inner.retries_left = conn.max_retries;
                Some(conn.primary.peer())
            }
            Action::Retry => {
                (*out, wait) = (*conn.pending_mad, Some(conn.interval));
                self.inner.retries_left = self.inner.retries_left.saturating_sub(1);
                // A QP that is sending nothing does not notice that its path has failed.
                let detour = self.inner.state == State::DreqSent
                    && self.inner.retries_left.is_multiple_of(2);
                Some(conn.alternate.filter(|_| detour).unwrap_or(conn.primary).peer())
            }
            Action::Resend => {
                *out = *conn.pending_mad;
                Some(back)
            }
            Action::Extend => {
                if let Some(Message::Mra(mra)) =
                    message.and_then(|message| Message::of(&message.mad))
                    && core::mem::take(&mut self.inner.awaits_mra)
                {
                    let time = conn.primary.round_trip_plus(mra.service_timeout());
                    wait = Some(time.max(conn.interval));
                }
                None
            }
            Action::Reply => {
                *out = *conn.last_reply;
                Some(back)
            }
            Action::Drep => {
                if conn.last_reply.header.attribute_id.get() != Drep::ID {
                    cm::compose::<Drep>(&mut conn.last_reply, transaction, ids);
                }
                *out = *conn.last_reply;
                out.header.transaction_id.set(transaction);
                Some(back)
            }
            Action::Reject(reason, subject) => {
                let own = subject == subject::OTHER;
                let transaction =
                    if own { conn.pending_mad.header.transaction_id.get() } else { transaction };
                let rej = cm::compose::<Rej>(out, transaction, ids);
                rej.reason = reason;
                rej.set_subject(subject);
                if reason == RejectReason::TIMEOUT {
                    rej.info[..8].copy_from_slice(&conn.local.ca.to_be_bytes());
                    rej.set_info_length(8);
                }
                Some(if own { conn.primary.peer() } else { back })
            }
        };
        if let Some(to) = to {
            self.deferred.send = self.tables.agent(conn.local.ca).map(|agent| (agent, to));
        }
        if let Some(time) = wait {
            self.wait(time);
        }
    }
}

impl Connection {
    /// Makes `pending_mad` a DREQ with no private data.
    pub(super) fn compose_dreq(&mut self) -> &mut Dreq {
        let (transaction, ids) = (self.new_transaction(), self.ids());
        let dreq = cm::compose::<Dreq>(&mut self.pending_mad, transaction, ids);
        dreq.set_remote_qp(self.remote.qp);
        dreq
    }
}
