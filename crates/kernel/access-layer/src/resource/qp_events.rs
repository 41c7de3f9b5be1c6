//! Lets a layer above the verbs, such as the connection manager, follow a QP without being its owner.

use core::any::Any;

use complib_kmode::mem::{Arc, Tag};
use complib_kmode::sync::SpinLock;
use complib_kmode::{OrBug, unsize};
use verbs::{AsyncEvent, EventSink, OrNoMemory, Result, Status};

const TAG: Tag = Tag::new(b"IbQp");

/// Learns what happens to a QP. Both calls come with no spin lock held.
pub(crate) trait QpObserver: Any + Send + Sync {
    /// An asynchronous event, at up to dispatch level and before the QP's owner gets it.
    fn event(&self, event: AsyncEvent);

    /// The QP is about to be destroyed. This comes again if the adapter refuses and the destroy is repeated.
    fn destroying(&self);
}

/// Passes the adapter's events for a QP to its observer, if it has one, and then to its owner.
pub(crate) struct QpEvents {
    owner: Arc<dyn EventSink>,
    observer: SpinLock<Option<Arc<dyn QpObserver>>>,
}

impl QpEvents {
    pub(super) fn try_new(owner: Arc<dyn EventSink>) -> Result<Arc<Self>> {
        Arc::try_new(TAG, Self { owner, observer: SpinLock::new(None) }).or_no_memory()
    }

    /// The QP's one observer, which the first call makes. The caller holds the QP, so it misses no destroy.
    pub(crate) fn observe<O: QpObserver + Default>(&self) -> Result<Arc<O>> {
        let observer = match self.observer() {
            Some(observer) => observer,
            None => {
                let new = Arc::try_new(TAG, O::default()).or_no_memory()?;
                let new = unsize!(new => dyn QpObserver);
                self.observer.with(|slot| slot.get_or_insert_with(|| new.clone()).clone())
            }
        };
        observer.downcast().or_bug("a QP has another kind of observer").map_err(|_| Status::Error)
    }

    pub(super) fn destroying(&self) {
        if let Some(observer) = self.observer() {
            observer.destroying();
        }
    }

    fn observer(&self) -> Option<Arc<dyn QpObserver>> {
        self.observer.with(|observer| observer.clone())
    }
}

impl EventSink for QpEvents {
    fn event(&self, event: AsyncEvent) {
        if let Some(observer) = self.observer() {
            observer.event(event);
        }
        self.owner.event(event);
    }
}
