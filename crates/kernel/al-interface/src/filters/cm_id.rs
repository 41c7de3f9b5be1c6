//! An `iba_cm_id`, and the thread of its callbacks.
//!
//! The filters call the interface under the locks that their callbacks take. So no callback comes within a call.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU32, AtomicU64};

use access_layer::cm::{Endpoint, State, Wake};
use access_layer::object::Quotas;
use al_abi::CmEventType;
use complib_kmode::list::ListArc;
use complib_kmode::map::{MapItem, QMap};
use complib_kmode::mem::{Arc, Weak, unsize};
use complib_kmode::sync::{Rundown, SpinLock};
use complib_kmode::{Passive, Work, WorkItem, Worker, map_adapter};
use verbs::{OrNoMemory, Result, Status};

use super::cm_events;
use crate::TAG;
use crate::edge::Edge;
use crate::foreign::{IdCallback, IdFields, lend, try_passive};

pub(super) struct Id {
    fields: IdFields,
    this: Weak<Self>,
    shared: Arc<Shared>,
    /// `None` once the ID is destroyed.
    endpoint: SpinLock<Option<Arc<Endpoint>>>,
    /// Held for a callback.
    calls: Rundown<()>,
    /// While the context is this and the owner has made no call, it has yet to fill in the fields.
    unclaimed_context: AtomicU64,
    by_address: MapItem,
    item: WorkItem,
}

map_adapter!(ByAddress = Id { by_address });

struct Shared {
    ids: SpinLock<QMap<ByAddress>>,
    thread: Worker,
    created: AtomicU32,
}

pub(super) struct Ids {
    shared: Arc<Shared>,
    quotas: Arc<Quotas>,
}

impl Ids {
    pub(super) fn try_new(passive: Passive, quotas: Arc<Quotas>) -> Result<Self> {
        let ids = SpinLock::new(QMap::try_new(TAG).or_no_memory()?);
        let thread = Worker::start(passive, "filters' CM", 1).or_no_memory()?;
        let shared = Shared { ids, thread, created: AtomicU32::new(0) };
        Ok(Self { shared: Arc::try_new(TAG, shared).or_no_memory()?, quotas })
    }

    pub(super) fn stop(&self, passive: Passive) {
        self.shared.thread.stop(passive);
    }

    /// The ID at an address that a filter has passed.
    pub(super) fn find(&self, address: u64) -> Result<Arc<Id>> {
        let id = self.shared.ids.with(|ids| ids.get(address).map(|id| id.to_arc()));
        let id = id.ok_or(Status::InvalidHandle)?;
        if id.unclaimed_context.swap(0, Release) != 0 {
            id.wake();
        }
        Ok(id)
    }
}

impl Id {
    /// Makes an ID with no endpoint. [`attach`](Self::attach) or [`destroy`](Self::destroy) follows.
    pub(super) fn create(edge: &Edge, callback: IdCallback, context: u64) -> Result<Arc<Self>> {
        let shared = &edge.filters.ids.shared;
        let number = shared.created.fetch_add(1, Relaxed) % u32::MAX + 1;
        let id = Arc::try_new_cyclic(TAG, |this| Self {
            fields: IdFields {
                context: context.into(),
                callback: callback.address().into(),
                number,
            },
            this: this.clone(),
            shared: shared.clone(),
            endpoint: SpinLock::new(None),
            calls: Rundown::new(()),
            unclaimed_context: AtomicU64::new(0),
            by_address: MapItem::new(),
            item: WorkItem::new(),
        });
        let id = id.or_no_memory()?;
        let listed = ListArc::claim(id.clone()).or(Err(Status::Error))?;
        shared
            .ids
            .with(|ids| ids.insert(id.address(), listed).is_ok())
            .then_some(())
            .ok_or(Status::Error)?;
        Ok(id)
    }

    pub(super) fn address(&self) -> u64 {
        lend(&self.fields)
    }

    pub(super) fn callback(&self) -> Result<IdCallback> {
        self.fields.callback().ok_or(Status::InvalidParameter)
    }

    /// Holds events back from an ID that has been given its listen's callback, until its owner has replaced that.
    pub(super) fn await_claim(&self) {
        self.unclaimed_context.store(self.fields.context.load(Relaxed), Release);
    }

    /// Gives it `endpoint`, or a new idle one, in place of any that it has.
    pub(super) fn attach(this: &Arc<Self>, edge: &Edge, endpoint: Option<Endpoint>) -> Result<()> {
        let idle = || Endpoint::open(&edge.layer, &edge.filters.ids.quotas);
        let endpoint = Arc::try_new(TAG, endpoint.map_or_else(idle, Ok)?).or_no_memory()?;
        let old = this.endpoint.with(|slot| match this.calls.is_open() {
            true => slot.replace(endpoint.clone()),
            false => None,
        });
        drop(old);
        let owner = this.clone();
        endpoint.set_owner(unsize!(owner => dyn Wake));
        Ok(())
    }

    pub(super) fn endpoint(&self) -> Result<Arc<Endpoint>> {
        self.endpoint.with(|slot| slot.clone()).ok_or(Status::InvalidHandle)
    }

    /// Ends the connection or the listen. A caller that can wait does so for a callback that is running.
    pub(super) fn destroy(&self) {
        let Some(_listed) = self.shared.ids.with(|ids| ids.remove_item(self)) else { return };
        self.calls.close();
        drop(self.endpoint.with(Option::take));
        if let Some(passive) = try_passive() {
            self.calls.take(passive);
        }
    }

    /// Makes one callback, if there is a cause. Says whether the ID has asked to be destroyed.
    fn notify(&self) -> Option<bool> {
        let (_calling, endpoint) = (self.calls.acquire()?, self.endpoint().ok()?);
        let callback = self.fields.callback()?;
        if endpoint.state() == State::Listen {
            // The owner fetches as many requests as it has room for, now or later.
            let mut event = cm_events::bare(CmEventType::ReqReceived);
            endpoint.has_events().then(|| callback.call(self.address(), &mut event));
            return None;
        }
        let event = endpoint.poll()?;
        self.wake();
        let status = cm_events::show(&event, |event| callback.call(self.address(), event))?;
        Some(status < 0)
    }
}

impl Wake for Id {
    fn wake(&self) {
        if let Some(this) = self.this.upgrade() {
            self.shared.thread.queue(&this);
        }
    }
}

impl Work for Id {
    fn work_item(&self) -> &WorkItem {
        &self.item
    }

    fn run(this: &Arc<Self>, _: Passive) {
        let unclaimed = this.unclaimed_context.load(Acquire);
        if unclaimed != 0 && unclaimed == this.fields.context.load(Acquire) {
            return;
        }
        if this.notify() == Some(true) {
            this.destroy();
        }
    }
}
