//! Carries out a transition of the table in `machine.rs` on a locked endpoint.

use core::time::Duration;

use complib_kmode::mem::Arc;
use complib_kmode::time::Instant;
use complib_kmode::trace::AL_DBG_CM;
use complib_kmode::{OrBug, Timer, bug, bug_on, trace_info};
use iba::mad::Attribute;
use iba::mad::cm::sidr::SidrStatus;
use iba::mad::cm::{self, Drep, Message, Rej, RejectReason, subject};
use verbs::{Result, Status};

use super::PeerAddress;
use super::cep::LockedCep;
use super::connection::Connection;
use super::event::{QueuedEvent, Received};
use super::machine::{Action, Input, Report, Rule, State, rule};

/// About 4 s: the longest that an endpoint with no owner waits for each DREP, whatever the peer has asked for.
const MAX_ORPHAN_WAIT: Duration = cm::duration(20);

impl LockedCep<'_> {
    /// The connection, which an endpoint has in every state but `Idle` and `Listen`.
    #[track_caller]
    pub(super) fn conn(&mut self) -> Result<&mut Connection> {
        self.inner.conn.as_deref_mut().or_bug("an endpoint has no connection").ok_or(Status::Error)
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
        let rule = self.check(input)?;
        self.inner.prepared &= rule.next == self.inner.state || input == Input::SendMra;
        let result = self.apply(rule, message).and_then(|()| self.verify());
        if result.is_err() {
            // A bug has been reported. Left as it is, the endpoint might wait for ever.
            self.notify_end(RejectReason::NO_RESOURCES);
            self.reset_to_idle();
        }
        result
    }

    /// Makes the transition for `input` if the state has one, and otherwise does nothing.
    pub(super) fn transition_if_any(&mut self, input: Input) {
        // Any other error has been reported as a bug.
        _ = self.transition(input, None);
    }

    fn apply(&mut self, rule: Rule, message: Option<&Arc<Received>>) -> Result<()> {
        self.set_state(rule.next);
        self.report(rule.report, message)?;
        let message = message.map(|message| &**message);
        self.act(rule.action, message)?;
        if self.inner.orphaned && rule.next == State::DreqRcvd {
            self.set_state(State::TimeWait);
            self.act(Action::Drep, message)?;
        }
        Ok(())
    }

    /// Checks what holds between any two transitions.
    fn verify(&self) -> Result<()> {
        let (inner, state) = (&*self.inner, self.inner.state);
        let is_connected = !matches!(state, State::Idle | State::Listen);
        let id = inner.conn.as_ref().filter(|_| is_connected).map(|conn| conn.local.id.into());
        let has_timeout = rule(state, Input::Expiry).is_some();
        // Such an endpoint would never become idle, and so never be freed.
        let is_stuck = inner.orphaned && !has_timeout;
        let is_broken = bug_on!(
            self.tables.by_local_id.key(self.cep) != id || is_connected != id.is_some(),
            "an endpoint in {} is not listed under its ID",
            state.name()
        ) || bug_on!(
            inner.deadline.is_some() != has_timeout,
            "the timer of an endpoint does not fit {}",
            state.name()
        ) || bug_on!(
            is_stuck,
            "an endpoint in {} waits for an owner that has gone",
            state.name()
        );
        if is_broken { Err(Status::Error) } else { Ok(()) }
    }

    /// Does what the timer's expiry calls for.
    pub(super) fn expire(&mut self) {
        let input = if self.inner.retries_left > 0 { Input::Timeout } else { Input::Expiry };
        _ = self.transition(input, None).or_bug("a timer expires in a state that has none");
    }

    /// Sends the REJ, DREQ or DREP that fits the state, and finishes the protocol without the owner.
    pub(super) fn abandon(&mut self) {
        self.inner.orphaned = self.inner.state != State::Idle;
        self.transition_if_any(Input::Destroy);
        if self.inner.state == State::DreqSent
            && let Some(rest) = self.remaining()
        {
            self.start_timer(rest);
        }
    }

    /// Abandons a connection whose QP or adapter is going, and tells the owner as a REJ would.
    pub(super) fn end(&mut self, reason: RejectReason) {
        if self.inner.state != State::TimeWait {
            self.notify_end(reason);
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
                    Some(own) if previous == State::Listen => {
                        tables.listens(own.is_datagram).remove(&own)
                    }
                    Some(listen) => drop(listen.backlog.with(|backlog| backlog.remove_item(cep))),
                    None => {}
                }
            }
            (State::TimeWait, Some(conn)) => {
                inner.retries_left = 0;
                let time = conn.time_wait();
                self.start_timer(time);
            }
            _ => {}
        }
    }

    pub(super) fn remaining(&self) -> Option<Duration> {
        Some(self.inner.deadline?.duration_since(Instant::now()))
    }

    fn start_timer(&mut self, mut time: Duration) {
        if self.inner.orphaned && self.inner.state == State::DreqSent {
            time = time.min(MAX_ORPHAN_WAIT);
        }
        self.inner.deadline = Some(Instant::now() + time);
        Timer::start(self.cep, time);
    }

    fn report(&mut self, report: Report, message: Option<&Arc<Received>>) -> Result<()> {
        match report {
            Report::Silent => {}
            Report::Message => {
                let message = message.or_bug("a message to report is missing");
                self.notify(QueuedEvent::Message(message.ok_or(Status::Error)?.clone()));
            }
            Report::TimedOut => {
                let conn = self.conn()?;
                let (attribute_id, ids) = (conn.pending_mad.header.attribute_id.get(), conn.ids());
                self.notify(QueuedEvent::TimedOut(attribute_id, ids));
            }
            Report::Staleness => self.notify_end(RejectReason::STALE_CONNECTION),
        }
        Ok(())
    }

    pub(super) fn notify_end(&mut self, reason: RejectReason) {
        if let Ok(ids) = self.conn().map(|conn| conn.ids()) {
            self.notify(QueuedEvent::Ended(reason, ids));
        }
    }

    fn notify(&mut self, queued: QueuedEvent) {
        if !self.inner.orphaned {
            self.inner.events.push(queued);
            self.deferred.wake = self.inner.owner.clone();
        }
    }

    /// Sends what `action` calls for, and starts the timer for a request.
    fn act(&mut self, action: Action, message: Option<&Received>) -> Result<()> {
        match action {
            Action::Nothing => Ok(()),
            Action::Request => self.send_request(),
            Action::Dreq => {
                self.conn()?.compose_dreq();
                self.send_request()
            }
            Action::Retry => self.retry(),
            Action::Extend => self.extend_timeout(message),
            Action::Resend => {
                self.deferred.mad = *self.conn()?.pending_mad;
                let (peer, _) = self.reply_address(message)?;
                self.send_to(peer)
            }
            Action::Reply => {
                self.deferred.mad = *self.conn()?.last_reply;
                let (peer, _) = self.reply_address(message)?;
                self.send_to(peer)
            }
            Action::Drep => self.send_drep(message),
            Action::Reject(reason, subject) => self.send_rej(reason, subject, message),
            Action::RefuseSidr => {
                self.conn()?.compose_sidr_rep(SidrStatus::REJECTED)?;
                self.act(Action::Reply, message)
            }
        }
    }

    /// Has the deferred MAD sent once the locks are released.
    fn send_to(&mut self, peer: PeerAddress) -> Result<()> {
        let ca = self.conn()?.local.ca;
        let agent = self.tables.agent(ca).or_bug("a connection has outlived its adapter");
        self.deferred.send = Some((agent.ok_or(Status::Error)?, peer));
        Ok(())
    }

    /// Where the reply to `message`, or else to the peer's last request, has to go, and its transaction ID.
    ///
    /// A reply goes back the way its request came, which works even if the primary path has failed.
    fn reply_address(&mut self, message: Option<&Received>) -> Result<(PeerAddress, u64)> {
        let request = match message {
            Some(message) => message,
            None => self.conn()?.request_to_answer()?,
        };
        Ok((request.sender(), request.transaction()))
    }

    fn send_request(&mut self) -> Result<()> {
        let conn = self.conn()?;
        let (retries, patience, peer) = (conn.max_retries, conn.patience, conn.primary.peer());
        self.inner.retries_left = retries;
        self.inner.give_up_at = patience.map(|patience| Instant::now() + patience);
        self.send_pending(peer)
    }

    fn retry(&mut self) -> Result<()> {
        let left = self.inner.retries_left.checked_sub(1).or_bug("a retry with none left");
        self.inner.retries_left = left.ok_or(Status::Error)?;
        // An idle QP does not notice that its path has failed, so a DREQ tries both paths in turn.
        let detour =
            self.inner.state == State::DreqSent && self.inner.retries_left.is_multiple_of(2);
        let conn = self.conn()?;
        let peer = conn.alternate.filter(|_| detour).unwrap_or(conn.primary).peer();
        self.send_pending(peer)
    }

    fn send_pending(&mut self, peer: PeerAddress) -> Result<()> {
        self.deferred.mad = *self.conn()?.pending_mad;
        self.inner.awaits_mra = true;
        let interval = self.conn()?.interval;
        self.await_answer(interval);
        self.send_to(peer)
    }

    fn await_answer(&mut self, time: Duration) {
        match self.inner.give_up_at.map(|end| end.duration_since(Instant::now())) {
            Some(left) if left <= time => {
                self.inner.retries_left = 0;
                self.start_timer(left);
            }
            _ => self.start_timer(time),
        }
    }

    fn extend_timeout(&mut self, message: Option<&Received>) -> Result<()> {
        let Some(Message::Mra(mra)) = message.and_then(|message| Message::of(&message.mad)) else {
            bug!("a timeout is extended without an MRA");
            return Err(Status::Error);
        };
        if core::mem::take(&mut self.inner.awaits_mra) {
            let conn = self.conn()?;
            let time = conn.primary.round_trip_plus(mra.service_timeout()).max(conn.interval);
            self.await_answer(time);
        }
        Ok(())
    }

    fn send_drep(&mut self, message: Option<&Received>) -> Result<()> {
        let (peer, transaction) = self.reply_address(message)?;
        let conn = self.conn()?;
        if conn.last_reply.header.attribute_id.get() != Drep::ID {
            let ids = conn.ids();
            cm::compose::<Drep>(&mut conn.last_reply, transaction, ids);
        }
        conn.last_reply.header.transaction_id.set(transaction);
        self.deferred.mad = *self.conn()?.last_reply;
        self.send_to(peer)
    }

    fn send_rej(
        &mut self,
        reason: RejectReason,
        subject: u8,
        message: Option<&Received>,
    ) -> Result<()> {
        let conn = self.conn()?;
        let (ids, ca) = (conn.ids(), conn.local.ca);
        // With this subject the REJ answers nothing, and withdraws this side's own request.
        let (peer, transaction) = if subject == subject::OTHER {
            (conn.primary.peer(), conn.pending_mad.header.transaction_id.get())
        } else {
            self.reply_address(message)?
        };
        let rej = cm::compose::<Rej>(&mut self.deferred.mad, transaction, ids);
        rej.reason = reason;
        rej.set_subject(subject);
        if reason == RejectReason::TIMEOUT {
            rej.info[..8].copy_from_slice(&ca.to_be_bytes());
            rej.set_info_length(8);
        }
        self.send_to(peer)
    }
}
