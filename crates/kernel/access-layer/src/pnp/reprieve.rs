//! Time for a client that hears of a removal on a thread of its own.

use core::time::Duration;

use complib_kmode::Passive;
use complib_kmode::mem::Arc;
use complib_kmode::sync::{Event, SpinLock};
use complib_kmode::trace::AL_DBG_ERROR;
use complib_kmode::trace_error;

use super::Pnp;

/// How long a removal waits for all its reprieves together.
const LIMIT: Duration = Duration::from_secs(5);

pub(super) struct Reprieves {
    count: SpinLock<usize>,
    /// Set while the count is 0, once there has been a reprieve.
    over: Event,
}

impl Reprieves {
    pub(super) const fn new() -> Self {
        Self { count: SpinLock::new(0), over: Event::new() }
    }

    /// Runs on the thread that removes an adapter, so the PnP thread goes on serving everyone else.
    pub(super) fn wait(&self, passive: Passive) {
        if self.count.with(|count| *count != 0) && !self.over.wait_for(passive, LIMIT) {
            trace_error!(
                AL_DBG_ERROR,
                "a kernel client has not finished its PnP callbacks in {} s; the removal goes on",
                LIMIT.as_secs()
            );
        }
    }
}

/// Keeps an adapter that is leaving usable until this is dropped, or for five seconds.
pub struct Reprieve(Arc<Pnp>);

impl Reprieve {
    pub(super) fn new(pnp: &Arc<Pnp>) -> Self {
        let reprieves = &pnp.reprieves;
        reprieves.count.with(|count| {
            *count += 1;
            reprieves.over.reset();
        });
        Self(pnp.clone())
    }
}

impl Drop for Reprieve {
    fn drop(&mut self) {
        let reprieves = &self.0.reprieves;
        reprieves.count.with(|count| {
            *count -= 1;
            if *count == 0 {
                reprieves.over.set();
            }
        });
    }
}
