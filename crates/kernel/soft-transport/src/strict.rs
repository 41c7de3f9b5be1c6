//! The state of strict mode that all QPs of a transport share. `qp/strict.rs` has what a QP does in it.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64};

use complib_kmode::mem::{AllocError, Arc, Box};
use complib_kmode::sync::{SpinLock, ThreadSlots};
use complib_kmode::time::Duration;
use complib_kmode::{Passive, thread};
use verbs::{Result, Status, Strict};

use crate::qp::{Context, Qp};
use crate::{SoftTransport, TAG, transmit};

/// Whether strict mode is on, and what it has found.
pub struct StrictMode {
    is_on: AtomicBool,
    /// With the state of the generator.
    settings: SpinLock<Option<(Strict, u64)>>,
    /// For each thread, the QP that it posted to last, while that holds requests back.
    newest: Box<ThreadSlots<u32>>,
    reports: AtomicU64,
}

impl StrictMode {
    /// It keeps a frame of its own, for the kernel's small stack.
    #[inline(never)]
    pub(crate) fn new() -> Result<Self, AllocError> {
        Ok(Self {
            is_on: AtomicBool::new(false),
            settings: SpinLock::new(None),
            newest: Box::try_new(TAG, ThreadSlots::new())?,
            reports: AtomicU64::new(0),
        })
    }

    /// `None` while it is off.
    pub fn settings(&self) -> Option<Strict> {
        self.settings.with(|settings| settings.map(|(strict, _)| strict))
    }

    /// How many bugs it has reported.
    pub fn reports(&self) -> u64 {
        self.reports.load(Relaxed)
    }

    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    pub(crate) fn count_report(&self) {
        self.reports.fetch_add(1, Relaxed);
    }

    /// The settings, and 16 random bits from Knuth's linear congruential generator.
    fn draw(&self) -> Option<(Strict, u16)> {
        self.settings.with(|settings| {
            let (strict, state) = settings.as_mut()?;
            *state = state
                .wrapping_mul(6_364_136_223_846_793_005)
                .wrapping_add(1_442_695_040_888_963_407);
            Some((*strict, (*state >> 48) as u16))
        })
    }

    /// From once to twice the hold, or none if strict mode is off.
    pub(crate) fn draw_hold(&self) -> Option<Duration> {
        let (strict, bits) = self.draw()?;
        let hold = strict.hold.as_nanos() as u64;
        Some(Duration::from_nanos(hold + ((hold * u64::from(bits)) >> u16::BITS)))
    }

    pub(crate) fn toss_coin(&self) -> bool {
        self.draw().is_some_and(|(_, bits)| bits >> 15 != 0)
    }
}

impl SoftTransport {
    /// Switches strict mode on or off. Off, it releases all that it holds.
    pub fn set_strict(&self, _: Passive, strict: Option<Strict>) -> Result<()> {
        if strict.is_some_and(|it| !(Strict::MIN_HOLD..=Strict::MAX_HOLD).contains(&it.hold)) {
            return Err(Status::InvalidParameter);
        }
        self.strict.settings.with(|settings| {
            *settings = strict.map(|strict| (strict, strict.seed));
            self.strict.is_on.store(strict.is_some(), Relaxed);
        });
        let mut next_key = 0;
        while !self.strict.is_on()
            && let Some(qp) = self.qps.with(|qps| qps.at_or_after(next_key).map(|qp| qp.to_arc()))
        {
            next_key = u64::from(qp.key) + 1;
            release(&qp, Context::release_all);
        }
        Ok(())
    }

    /// Notes that the calling thread has had `qp` hold requests back. Those that it posted to another QP before must
    /// now wait for longer, since nothing orders two QPs.
    pub(crate) fn note_held(&self, qp: &Qp) {
        // A DPC runs on whichever thread it has interrupted, so only the timer releases what it posts.
        if !thread::is_passive() {
            return;
        }
        let earlier = self.strict.newest.replace(Some(qp.key)).filter(|&key| key != qp.key);
        if let Some(earlier) = earlier.and_then(|key| self.qps.get(key.into())) {
            earlier.context.with(|context| context.be_overtaken());
        }
    }

    /// The calling thread has found a CQ empty, so it waits for something. This releases the next request of the QP
    /// that it posted to last, and says whether that holds more.
    #[inline]
    pub(crate) fn release_for_waiting_thread(&self) -> bool {
        if !self.strict.is_on() || !thread::is_passive() {
            return false;
        }
        let Some(qp) = self.strict.newest.replace(None).and_then(|key| self.qps.get(key.into()))
        else {
            return false;
        };
        let holds_more = release(&qp, Context::release_next);
        self.strict.newest.replace(holds_more.then_some(qp.key));
        holds_more
    }
}

/// Has `change` release requests of `qp`, and runs them. Says whether others are still held.
#[inline(never)]
fn release(qp: &Arc<Qp>, change: fn(&mut Context)) -> bool {
    let (must_run, holds_more) = qp.context.with(|context| {
        let had_work = context.has_work();
        change(context);
        (context.settle(qp) && !had_work, context.holds_requests())
    });
    if must_run {
        transmit::run_inline(qp);
    }
    holds_more
}
