//! What a destroy has to wait for on one callback queue.
//!
//! The original's library takes a record's context for a pointer, and frees that when the destroy returns. It keeps
//! one request on each queue. Any thread of a pool takes the answer from a completion port, runs the callback, and
//! then sends the next request. So a request says that a callback has returned, but nothing says where one runs.

use access_layer::object::Handle;
use complib_kmode::bug_on;
use complib_kmode::mem::{AllocError, Vec};
use complib_kmode::thread::ThreadId;

use super::TAG;

/// Names one destroy of a session.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct DestroyId(pub(super) u64);

/// What a destroy still waits for. Of two, the later variant sets the time limit.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Blocker {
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
    /// The thread whose request got the record.
    reader: ThreadId,
    /// The destroy that waits for it.
    awaited: Option<DestroyId>,
}

/// The queued records of one object that its process needs even if it destroys the object.
struct Mandatory {
    source: Handle,
    records: usize,
    awaited: Option<DestroyId>,
}

pub(super) struct InFlight {
    /// Oldest first.
    callbacks: Vec<Callback>,
    mandatory: Vec<Mandatory>,
    /// Whether the queue has a reader whose requests follow its callbacks.
    has_reader: bool,
    has_completion_port: bool,
}

impl InFlight {
    pub(super) const fn new() -> Self {
        Self {
            callbacks: Vec::new(TAG),
            mandatory: Vec::new(TAG),
            has_reader: false,
            has_completion_port: false,
        }
    }

    /// Notes a request, which ends its own thread's oldest callback, or else the oldest of all.
    pub(super) fn request_arrived(&mut self, thread: ThreadId, has_completion_port: bool) {
        let own = self.callbacks.iter().position(|callback| callback.reader == thread);
        self.callbacks.remove(own.unwrap_or(0));
        (self.has_reader, self.has_completion_port) = (true, has_completion_port);
    }

    /// Ends every wait, until the next call of [`request_arrived`](Self::request_arrived).
    pub(super) fn forget_reader(&mut self) {
        self.callbacks.clear();
        self.mandatory.retain(|queued| queued.awaited.is_none());
        self.has_reader = false;
    }

    /// Makes room for the callbacks of that many requests.
    pub(super) fn reserve(&mut self, requests: usize) -> Result<(), AllocError> {
        self.callbacks.try_reserve(requests)
    }

    /// Counts a record that is to be delivered even after its object's destroy has begun.
    pub(super) fn add_mandatory(&mut self, source: Handle) -> Result<(), AllocError> {
        match self.mandatory.iter_mut().find(|queued| queued.source == source) {
            Some(queued) => queued.records += 1,
            None => self.mandatory.try_push(Mandatory { source, records: 1, awaited: None })?,
        }
        Ok(())
    }

    pub(super) fn has_mandatory(&self, source: Handle) -> bool {
        self.mandatory.iter().any(|queued| queued.source == source)
    }

    /// Undoes [`add_mandatory`](Self::add_mandatory), and gives the destroy that waits for the record.
    pub(super) fn remove_mandatory(&mut self, source: Handle) -> Option<DestroyId> {
        let queued = self.mandatory.iter_mut().find(|queued| queued.source == source)?;
        queued.records -= 1;
        let awaited = queued.awaited;
        self.mandatory.retain(|queued| queued.records != 0);
        awaited
    }

    /// Notes that a record has gone to a request of `reader`, and so that its callback runs.
    pub(super) fn delivered(
        &mut self,
        source: Option<Handle>,
        reader: ThreadId,
        awaited: Option<DestroyId>,
    ) {
        if self.has_reader {
            let pushed = self.callbacks.push_within_capacity(Callback { source, reader, awaited });
            bug_on!(pushed.is_err(), "a request has reserved no room for its callback");
        }
    }

    /// Has `destroy` wait for all that belongs to the objects which it has destroyed.
    pub(super) fn assign(&mut self, destroy: DestroyId, is_destroyed: impl Fn(Handle) -> bool) {
        let callbacks = self.callbacks.iter_mut().map(|it| (it.source, &mut it.awaited));
        let mandatory = self.mandatory.iter_mut().map(|it| (Some(it.source), &mut it.awaited));
        for (source, awaited) in callbacks.chain(mandatory) {
            if awaited.is_none() && source.is_some_and(&is_destroyed) {
                *awaited = Some(destroy);
            }
        }
        if !self.has_reader {
            self.give_up(destroy);
        }
    }

    /// Withholds the records that `destroy` has waited for, since their contexts are about to be freed.
    pub(super) fn give_up(&mut self, destroy: DestroyId) {
        self.mandatory.retain(|queued| queued.awaited != Some(destroy));
    }

    /// What holds up a destroy that `thread` has sent, and how many records that concerns.
    pub(super) fn blocker(&self, destroy: DestroyId, thread: ThreadId) -> (Option<Blocker>, usize) {
        let callbacks = || self.callbacks.iter().filter(|it| it.awaited == Some(destroy));
        let mandatory = self.mandatory.iter().filter(|queued| queued.awaited == Some(destroy));
        let records = callbacks().count() + mandatory.map(|queued| queued.records).sum::<usize>();
        let blocker = if callbacks().any(|callback| callback.reader != thread) {
            Blocker::Callback
        } else if self.has_completion_port {
            if callbacks().next().is_some() { Blocker::Pool } else { Blocker::Unread }
        } else if self.callbacks.iter().any(|callback| callback.reader == thread) {
            Blocker::OwnThread
        } else {
            Blocker::Unread
        };
        ((records != 0).then_some(blocker), records)
    }
}
