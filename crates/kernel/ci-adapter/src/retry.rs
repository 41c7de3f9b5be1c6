//! Repeats the destroys that the driver below has refused.

use core::time::Duration;

use complib_kmode::list::QList;
use complib_kmode::mem::{AllocError, Arc};
use complib_kmode::sync::{Event, Mutex, SpinLock};
use complib_kmode::trace::{AL_DBG_CA, trace_error};
use complib_kmode::{OrBug, Passive, bug_on, thread};
use ibal_abi::raw;
use verbs::{QpModify, Status};

use crate::TAG;
use crate::interface::Hca;
use crate::lifetime::{InRetries, Kind, Lifetime};
use crate::object::Object;

/// The pauses, in milliseconds, between the tries that a caller waits for.
const PAUSES: [u64; 4] = [1, 10, 40, 200];
/// The pause between the tries that nobody waits for.
const PERIOD: Duration = Duration::from_millis(250);
/// How many older objects a caller tries when its own is in use.
const OLDEST: usize = 256;

/// The objects of one adapter whose destroy has begun and has not succeeded.
pub struct Retries {
    /// Oldest first, so an object comes after those that use it.
    waiting: SpinLock<QList<InRetries>>,
    /// Those that outlasted the stay in D0, with the memory that they can reach.
    abandoned: SpinLock<QList<InRetries>>,
    /// Held to call the driver below for an object that waits. It says whether a caller has given up
    /// waiting. Later ones then do not pause, or a cascade would take a pause for each object.
    gave_up: Mutex<bool>,
    /// Held, after `gave_up`, to take an object out of `waiting`. It is never held across a call of the driver
    /// below, so the exit of a process, which looks through the list, does not wait for that driver.
    removal: Mutex<()>,
    added: Event,
    stopped: Event,
}

impl Retries {
    pub fn try_new() -> Result<Self, AllocError> {
        Ok(Self {
            waiting: SpinLock::new(QList::try_new(TAG)?),
            abandoned: SpinLock::new(QList::try_new(TAG)?),
            gave_up: Mutex::new(false),
            removal: Mutex::new(()),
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
        let added = self.waiting.with(|waiting| waiting.claim_tail(lifetime));
        bug_on!(!added, "a refused destroy is listed twice");
        self.added.set();
    }

    fn is_empty(&self) -> bool {
        self.waiting.with(|waiting| waiting.is_empty())
    }

    /// The objects that wait, for a caller that holds `gave_up` or `removal`, so that no other takes one out.
    fn walk(&self) -> impl Iterator<Item = Arc<Lifetime>> {
        let mut next = self.waiting.with(|waiting| waiting.head().map(|head| head.to_arc()));
        core::iter::from_fn(move || {
            let this = next.take()?;
            next = self.waiting.with(|waiting| waiting.next(&this).map(|next| next.to_arc()));
            Some(this)
        })
    }

    /// Whether the driver below still has pages of `process` locked or mapped.
    pub fn lock_pages_of(&self, passive: Passive, process: u64) -> bool {
        if self.is_empty() {
            return false;
        }
        let _stable = self.removal.lock(passive);
        self.walk().any(|lifetime| lifetime.process == Some(process))
    }

    /// Ends [`Hca::run_retries`].
    pub fn stop(&self) {
        self.stopped.set();
        self.added.set();
    }
}

impl Hca {
    /// Tries up to `oldest` of the objects that wait, and then `own`.
    fn retry(&self, passive: Passive, oldest: usize, own: Option<&Arc<Lifetime>>) {
        let retries = &self.retries;
        let mut gave_up = retries.gave_up.lock(passive);
        for lifetime in retries.walk().take(oldest).chain(own.cloned()) {
            // SAFETY: only the holder of the lock calls the driver for an object that waits.
            let destroy = || unsafe { lifetime.destroy(self) };
            if !lifetime.has_ended() && lifetime.in_its_space(passive, destroy).is_ok() {
                let _removal = retries.removal.lock(passive);
                let removed = retries.waiting.with(|waiting| waiting.remove_item(&lifetime));
                drop(removed.or_bug("a destroy is retried that was not listed"));
            }
        }
        *gave_up &= !retries.is_empty();
    }

    /// Repeats `attempt` for a moment, until it gives true.
    fn retry_briefly(&self, passive: Passive, attempt: impl Fn() -> bool) {
        let mut pauses = PAUSES.into_iter();
        while !attempt() {
            let mut gave_up = self.retries.gave_up.lock(passive);
            let Some(pause) = pauses.next().filter(|_| !*gave_up) else {
                *gave_up = true;
                return;
            };
            drop(gave_up);
            thread::sleep(passive, Duration::from_millis(pause));
        }
    }

    /// The adapter's own thread, which goes on when the callers have given up.
    pub fn run_retries(&self, passive: Passive) {
        let retries = &self.retries;
        while !retries.stopped.is_set() {
            retries.added.wait(passive);
            retries.added.reset();
            while !retries.is_empty() && !retries.stopped.wait_for(passive, PERIOD) {
                self.retry(passive, usize::MAX, None);
            }
        }
    }

    /// Makes the last tries, and closes the adapter. What is left ends when the card is reset.
    pub fn close(&self, passive: Passive, ca: &Object) {
        let retries = &self.retries;
        *retries.gave_up.lock(passive) = false;
        self.retry_briefly(passive, || {
            self.retry(passive, usize::MAX, None);
            retries.is_empty()
        });
        self.abandon(passive);
        ca.destroy(passive, Kind::Ca);
        self.abandon(passive);
    }

    fn abandon(&self, passive: Passive) {
        let retries = &self.retries;
        let (mut gave_up, mut count) = (retries.gave_up.lock(passive), 0_usize);
        let _removal = retries.removal.lock(passive);
        while let Some(lifetime) = retries.waiting.with(QList::remove_head) {
            lifetime.abandon();
            retries.abandoned.with(|abandoned| abandoned.insert_tail(lifetime));
            count += 1;
        }
        *gave_up = false;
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
    pub fn destroy(&self, passive: Passive, kind: Kind) {
        let (hca, lifetime, is_qp) = (&*self.hca, &self.lifetime, matches!(kind, Kind::Qp));
        if !lifetime.has_ended() && lifetime.begin_destroy(kind, self.handle) {
            // SAFETY: this is the first try, and nothing else uses an object that is being destroyed.
            let Err(status) = lifetime.in_its_space(passive, || unsafe { lifetime.destroy(hca) })
            else {
                return;
            };
            if is_qp {
                self.reset_qp();
            }
            hca.retries.add(lifetime, status);
        }
        hca.retry_briefly(passive, || {
            hca.retry(passive, if lifetime.is_used() { OLDEST } else { 0 }, Some(lifetime));
            lifetime.has_ended()
        });
    }

    /// Destroys an AV, at up to dispatch level. A refusal is left to the adapter's thread.
    pub fn destroy_av(&self) {
        self.lifetime.begin_destroy(Kind::Av, self.handle);
        // SAFETY: this is the first try, and nothing else uses an AV that is being destroyed.
        if let Err(status) = unsafe { self.lifetime.destroy(&self.hca) } {
            self.hca.retries.add(&self.lifetime, status);
        }
    }

    /// Whether the driver below still has the object.
    pub fn remains(&self) -> bool {
        !self.lifetime.has_ended()
    }

    /// Stops a QP that stays from using its buffers, which the original's clients free whatever
    /// their destroy returns.
    fn reset_qp(&self) {
        let (change, mut attr) = (raw::QpMod::from(&QpModify::Reset), raw::QpAttr::default());
        let no_vendor_data = core::ptr::null_mut();
        // SAFETY: the QP is live, and no other thread has it yet.
        let reset = unsafe {
            call!(self.hca, modify_qp(self.handle, &change, &raw mut attr, no_vendor_data))
        };
        if let Err(status) = reset {
            trace_error!(AL_DBG_CA, "a QP that stays cannot be reset: {}", status.name());
        }
    }
}
