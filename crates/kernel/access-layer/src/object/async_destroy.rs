//! Asynchronous destroy, for callers that may not wait.

use complib_kmode::Passive;
use complib_kmode::mem::Arc;
use complib_kmode::sync::SpinLock;
use complib_kmode::{Work, WorkItem};
use verbs::{OrNoMemory, Result, Status};

use super::{Doomed, Kind, Object, Ref, TAG};
use crate::AccessLayer;

/// Learns that an asynchronous destroy has ended.
pub trait Destroyed: Send + 'static {
    /// Runs on the access layer's thread, once the object and all that depended on it are gone.
    fn destroyed(self, passive: Passive);
}

impl Destroyed for () {
    fn destroyed(self, _: Passive) {}
}

/// The means to destroy one object from a callback or at dispatch level.
///
/// It is made beforehand, so that the destroy itself needs no memory.
pub struct AsyncDestroy<D: Destroyed>(Arc<Job<D>>);

struct Job<D> {
    item: WorkItem,
    object: Arc<Object>,
    invalid: Status,
    started: SpinLock<Option<(Doomed, D)>>,
}

impl<D: Destroyed> AsyncDestroy<D> {
    /// Prepares to destroy `object`, which is unaffected until [`start`](Self::start).
    pub fn prepare<K: Kind>(object: &Ref<K>) -> Result<Self> {
        let job = Job {
            item: WorkItem::new(),
            object: object.object.clone(),
            invalid: K::INVALID,
            started: SpinLock::new(None),
        };
        Arc::try_new(TAG, job).map(Self).or_no_memory()
    }

    /// Makes the object unreachable at once and leaves the rest to a thread.
    ///
    /// If another destroy came first, this gives the invalid-handle status and `notice` back.
    pub fn start(&self, layer: &AccessLayer, notice: D) -> Result<(), (Status, D)> {
        let Some(doomed) = self.0.object.doom() else { return Err((self.0.invalid, notice)) };
        self.0.started.with(|slot| *slot = Some((doomed, notice)));
        layer.destroyer.queue(&self.0);
        Ok(())
    }
}

impl<D: Destroyed> Work for Job<D> {
    fn work_item(&self) -> &WorkItem {
        &self.item
    }

    fn run(this: &Arc<Self>, passive: Passive) {
        if let Some((doomed, notice)) = this.started.with(Option::take) {
            doomed.finish(passive);
            drop(doomed);
            notice.destroyed(passive);
        }
    }
}
