//! Repeats the destroys that the driver below has refused.

use core::time::Duration;

use al_ioctl::ProcessId;
use complib_kmode::list::QList;
use complib_kmode::mem::{AllocError, Arc};
use complib_kmode::sync::{Event, Mutex, SpinLock};
use complib_kmode::trace::{AL_DBG_CA, trace_error};
use complib_kmode::{Passive, thread};
use ibal_abi::raw;
use verbs::{QpModify, Status};

use super::lifetime::{Kind, Lifetime, Refusal};
use super::{Link, Object};
use crate::TAG;

/// The pauses, in milliseconds, between the tries that a caller waits for.
const PAUSES: [u64; 4] = [1, 10, 40, 200];
/// The pause between the tries that nobody waits for.
const PERIOD: Duration = Duration::from_millis(250);
/// How many older objects a caller tries when its own is in use.
const OLDEST: usize = 256;

/// The objects of one adapter whose destroy has begun and has not succeeded.
pub struct Refusals {
    /// Oldest first, so an object comes after those that use it.
    waiting: SpinLock<QList<Refusal>>,
    /// Those that outlasted the connection, with the memory that they can reach.
    abandoned: SpinLock<QList<Refusal>>,
    /// Held to try an object that waits, and to take one out. It says whether a caller has waited
    /// in vain. Later ones then do not pause, or a cascade would take a pause for each object.
    stuck: Mutex<bool>,
    added: Event,
    stopped: Event,
}

impl Refusals {
    pub fn try_new() -> Result<Self, AllocError> {
        Ok(Self {
            waiting: SpinLock::new(QList::try_new(TAG)?),
            abandoned: SpinLock::new(QList::try_new(TAG)?),
            stuck: Mutex::new(false),
            added: Event::new(),
            stopped: Event::new(),
        })
    }

    fn add(&self, lifetime: &Arc<Lifetime>, status: Status) {
        if !lifetime.is_used() {
            trace_error!(
                AL_DBG_CA,
                "the driver below did not destroy a {}: {}; it will be asked again",
                lifetime.name(),
                status.name()
            );
        }
        self.waiting.with(|waiting| waiting.claim_tail(lifetime));
        self.added.set();
    }

    fn is_empty(&self) -> bool {
        self.waiting.with(|waiting| waiting.is_empty())
    }

    /// The objects that wait, for a caller that holds `stuck`. It may take out the one that it has.
    fn walk(&self) -> impl Iterator<Item = Arc<Lifetime>> {
        let mut next = self.waiting.with(|waiting| waiting.head().map(|head| head.to_arc()));
        core::iter::from_fn(move || {
            let this = next.take()?;
            next = self.waiting.with(|waiting| waiting.next(&this).map(|next| next.to_arc()));
            Some(this)
        })
    }

    /// Whether the driver below still has pages of `process` locked or mapped.
    pub fn concern(&self, passive: Passive, process: ProcessId) -> bool {
        if self.is_empty() {
            return false;
        }
        let _turn = self.stuck.lock(passive);
        self.walk().any(|lifetime| lifetime.process == Some(process))
    }

    /// Ends [`Link::repeat_destroys`].
    pub fn stop(&self) {
        self.stopped.set();
        self.added.set();
    }
}

impl Link {
    /// Tries up to `oldest` of the objects that wait, and then `own`.
    fn repeat(&self, passive: Passive, oldest: usize, own: Option<&Arc<Lifetime>>) {
        let refusals = &self.refusals;
        let mut stuck = refusals.stuck.lock(passive);
        for lifetime in refusals.walk().take(oldest).chain(own.cloned()) {
            // SAFETY: only the holder of the lock calls the driver for an object that waits.
            let destroy = || unsafe { lifetime.destroy(self) };
            if !lifetime.is_over() && lifetime.at_home(passive, destroy).is_ok() {
                drop(refusals.waiting.with(|waiting| waiting.remove_item(&lifetime)));
            }
        }
        *stuck &= !refusals.is_empty();
    }

    /// Repeats `attempt` for a moment, until it gives true.
    fn insist(&self, passive: Passive, attempt: impl Fn() -> bool) {
        let mut pauses = PAUSES.into_iter();
        while !attempt() {
            let mut stuck = self.refusals.stuck.lock(passive);
            let Some(pause) = pauses.next().filter(|_| !*stuck) else {
                *stuck = true;
                return;
            };
            drop(stuck);
            thread::sleep(passive, Duration::from_millis(pause));
        }
    }

    /// The adapter's own thread, which goes on when the callers have given up.
    pub(super) fn repeat_destroys(&self, passive: Passive) {
        let refusals = &self.refusals;
        while !refusals.stopped.is_set() {
            refusals.added.wait(passive);
            refusals.added.reset();
            while !refusals.is_empty() && !refusals.stopped.wait_for(passive, PERIOD) {
                self.repeat(passive, usize::MAX, None);
            }
        }
    }

    /// Makes the last tries, and closes the adapter. What is left ends when the card is reset.
    pub(super) fn close(&self, passive: Passive, ca: &Object) {
        let refusals = &self.refusals;
        *refusals.stuck.lock(passive) = false;
        self.insist(passive, || {
            self.repeat(passive, usize::MAX, None);
            refusals.is_empty()
        });
        self.abandon(passive);
        ca.destroy(passive, Kind::Ca);
        self.abandon(passive);
    }

    fn abandon(&self, passive: Passive) {
        let refusals = &self.refusals;
        let (mut stuck, mut count) = (refusals.stuck.lock(passive), 0_usize);
        while let Some(lifetime) = refusals.waiting.with(QList::remove_head) {
            lifetime.abandon();
            refusals.abandoned.with(|abandoned| abandoned.insert_tail(lifetime));
            count += 1;
        }
        *stuck = false;
        if count != 0 {
            trace_error!(
                AL_DBG_CA,
                "the adapter leaves with {} objects that the driver below did not destroy",
                count
            );
        }
    }
}

impl Object {
    /// Destroys the object, unless the driver below goes on refusing. It then [remains](Self::remains),
    /// and this may be called again.
    pub(super) fn destroy(&self, passive: Passive, kind: Kind) {
        let (link, lifetime, is_qp) = (&*self.link, &self.lifetime, matches!(kind, Kind::Qp));
        if !lifetime.is_over() && lifetime.doom(kind, self.handle) {
            // SAFETY: this is the first try, and nothing else uses an object that is being destroyed.
            let Err(status) = lifetime.at_home(passive, || unsafe { lifetime.destroy(link) })
            else {
                return;
            };
            if is_qp {
                self.reset_qp();
            }
            link.refusals.add(lifetime, status);
        }
        link.insist(passive, || {
            link.repeat(passive, if lifetime.is_used() { OLDEST } else { 0 }, Some(lifetime));
            lifetime.is_over()
        });
    }

    /// Destroys an AV, at up to dispatch level. A refusal is left to the adapter's thread.
    pub(super) fn destroy_av(&self) {
        self.lifetime.doom(Kind::Av, self.handle);
        // SAFETY: this is the first try, and nothing else uses an AV that is being destroyed.
        if let Err(status) = unsafe { self.lifetime.destroy(&self.link) } {
            self.link.refusals.add(&self.lifetime, status);
        }
    }

    /// Whether the driver below still has the object.
    pub(super) fn remains(&self) -> bool {
        !self.lifetime.is_over()
    }

    /// Stops a QP that stays from using its buffers, which the original's clients free whatever
    /// their destroy returns.
    fn reset_qp(&self) {
        let (change, mut attr) = (raw::QpMod::from(&QpModify::Reset), raw::QpAttr::default());
        let no_vendor_data = core::ptr::null_mut();
        // SAFETY: the QP is live, and no other thread has it yet.
        let reset = unsafe {
            call!(self.link, modify_qp(self.handle, &change, &raw mut attr, no_vendor_data))
        };
        if let Err(status) = reset {
            trace_error!(AL_DBG_CA, "a QP that stays cannot be reset: {}", status.name());
        }
    }
}
