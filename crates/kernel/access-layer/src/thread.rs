//! A worker thread that starts after its owner has been allocated.

use complib_kmode::mem::Arc;
use complib_kmode::sync::Once;
use complib_kmode::{OrBug, Passive, Work, Worker, bug};
use verbs::{OrNoMemory, Result, Status};

/// A running thread has to be stopped, not dropped, so it cannot be moved into an allocation that may fail.
pub(crate) struct Thread(Once<Worker>);

impl Thread {
    pub(crate) const fn new() -> Self {
        Self(Once::new())
    }

    pub(crate) fn start(&self, passive: Passive, name: &'static str) -> Result<()> {
        if let Err(second) = self.0.set(Worker::start(passive, name, 1).or_no_memory()?) {
            bug!("a thread is started twice");
            second.stop(passive);
            return Err(Status::InvalidState);
        }
        Ok(())
    }

    pub(crate) fn queue<Id, W: Work<Id>>(&self, work: &Arc<W>) {
        if let Some(worker) = self.0.get().or_bug("work is queued before its thread has started") {
            worker.queue(work);
        }
    }

    /// Runs what is queued, and ends the thread, if it has started.
    pub(crate) fn stop(&self, passive: Passive) {
        if let Some(worker) = self.0.get() {
            worker.stop(passive);
        }
    }
}
