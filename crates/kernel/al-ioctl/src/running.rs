//! What a destroy has to wait for on one callback queue.
//!
//! The original's library takes a record's context for a pointer, and frees that when the destroy returns. It keeps
//! one request on each queue. Any thread of a pool takes the answer from a completion port, runs the callback, and
//! then sends the next request. So a request says that a callback has returned, but nothing says where one runs.

use access_layer::object::Handle;
use complib_kmode::mem::{AllocError, Vec};
use complib_kmode::thread::ThreadId;

use super::TAG;

/// Names one destroy of a session.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Ticket(pub(super) u64);

/// What a destroy still waits for. The later ones are the better reasons to go on waiting.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Obstacle {
    /// The destroy comes from the thread that asked for the record in the way, and so perhaps from its callback.
    OwnThread,
    /// Records that the process has yet to ask for.
    Unread,
    /// As `OwnThread`, but the record has gone to a completion port, so any thread may be running its callback.
    Pool,
    /// A callback of a destroyed object.
    Callback,
}

/// A record that has been delivered, until a request shows that its callback has returned.
struct Callback {
    source: Option<Handle>,
    asker: ThreadId,
    awaited: Option<Ticket>,
}

/// The queued records of one object that its process needs even if it destroys the object.
struct Debt {
    source: Handle,
    records: usize,
    awaited: Option<Ticket>,
}

pub(super) struct Running {
    /// Oldest first.
    callbacks: Vec<Callback>,
    debts: Vec<Debt>,
    /// Whether the queue has a reader whose requests follow its callbacks.
    has_reader: bool,
    has_completion_port: bool,
}

impl Running {
    pub(super) const fn new() -> Self {
        Self {
            callbacks: Vec::new(TAG),
            debts: Vec::new(TAG),
            has_reader: false,
            has_completion_port: false,
        }
    }

    /// Notes a request, which ends its own thread's oldest callback, or else the oldest of all.
    pub(super) fn asked(&mut self, thread: ThreadId, has_completion_port: bool) {
        let own = self.callbacks.iter().position(|callback| callback.asker == thread);
        self.callbacks.remove(own.unwrap_or(0));
        (self.has_reader, self.has_completion_port) = (true, has_completion_port);
    }

    /// Ends every wait, until the next call of [`asked`](Self::asked).
    pub(super) fn forget_reader(&mut self) {
        self.callbacks.clear();
        self.debts.retain(|debt| debt.awaited.is_none());
        self.has_reader = false;
    }

    /// Makes room for the callbacks of that many requests.
    pub(super) fn reserve(&mut self, requests: usize) -> Result<(), AllocError> {
        self.callbacks.try_reserve(requests)
    }

    /// Counts a record that is to be delivered even after its object's destroy has begun.
    pub(super) fn owe(&mut self, source: Handle) -> Result<(), AllocError> {
        match self.debts.iter_mut().find(|debt| debt.source == source) {
            Some(debt) => debt.records += 1,
            None => self.debts.try_push(Debt { source, records: 1, awaited: None })?,
        }
        Ok(())
    }

    pub(super) fn owes(&self, source: Handle) -> bool {
        self.debts.iter().any(|debt| debt.source == source)
    }

    /// Undoes [`owe`](Self::owe), and gives the destroy that waits for the record.
    pub(super) fn repay(&mut self, source: Handle) -> Option<Ticket> {
        let debt = self.debts.iter_mut().find(|debt| debt.source == source)?;
        debt.records -= 1;
        let awaited = debt.awaited;
        self.debts.retain(|debt| debt.records != 0);
        awaited
    }

    pub(super) fn delivered(
        &mut self,
        source: Option<Handle>,
        asker: ThreadId,
        awaited: Option<Ticket>,
    ) {
        if self.has_reader {
            // The request has reserved the room.
            let _ = self.callbacks.push_within_capacity(Callback { source, asker, awaited });
        }
    }

    /// Has `ticket` wait for all that belongs to the objects which it has destroyed.
    pub(super) fn claim(&mut self, ticket: Ticket, is_destroyed: impl Fn(Handle) -> bool) {
        let callbacks = self.callbacks.iter_mut().map(|it| (it.source, &mut it.awaited));
        let debts = self.debts.iter_mut().map(|it| (Some(it.source), &mut it.awaited));
        for (source, awaited) in callbacks.chain(debts) {
            if awaited.is_none() && source.is_some_and(&is_destroyed) {
                *awaited = Some(ticket);
            }
        }
        if !self.has_reader {
            self.give_up(ticket);
        }
    }

    /// Withholds the records that `ticket` has waited for, since their contexts are about to be freed.
    pub(super) fn give_up(&mut self, ticket: Ticket) {
        self.debts.retain(|debt| debt.awaited != Some(ticket));
    }

    /// What holds up a destroy that `thread` has sent, and how many records that concerns.
    pub(super) fn obstacle(&self, ticket: Ticket, thread: ThreadId) -> (Option<Obstacle>, usize) {
        let callbacks = || self.callbacks.iter().filter(|it| it.awaited == Some(ticket));
        let debts = self.debts.iter().filter(|debt| debt.awaited == Some(ticket));
        let records = callbacks().count() + debts.map(|debt| debt.records).sum::<usize>();
        let obstacle = if callbacks().any(|callback| callback.asker != thread) {
            Obstacle::Callback
        } else if self.has_completion_port {
            if callbacks().next().is_some() { Obstacle::Pool } else { Obstacle::Unread }
        } else if self.callbacks.iter().any(|callback| callback.asker == thread) {
            Obstacle::OwnThread
        } else {
            Obstacle::Unread
        };
        ((records != 0).then_some(obstacle), records)
    }
}
