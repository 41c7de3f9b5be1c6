//! Callbacks from the lower driver.

use complib_kmode::mem::{Arc, Vec};
use complib_kmode::sync::{Mutex, Rundown, SpinLock};
use complib_kmode::{OrBug, Passive};
use verbs::{AsyncEvent, EventCode, EventSink, OrNoMemory, PortNumber, Result};

use crate::TAG;
use crate::table::{CallbackContext, EventRecord};

/// Lets the end of an object wait for the callbacks that are running.
type Gate = Arc<Rundown<Arc<dyn EventSink>>>;

/// What a callback's context points at.
type Slot = SpinLock<Option<Gate>>;

/// The contexts of one adapter. None is freed before the card is reset, so a callback
/// that comes after its object's destruction touches no freed memory.
pub struct Listeners(Mutex<Slots>);

struct Slots {
    all: Vec<Arc<Slot>>,
    /// Has room for all.
    free: Vec<Arc<Slot>>,
}

/// Passes an object's callbacks to its sink.
pub struct Listener(Arc<Slot>);

impl Listeners {
    pub fn new() -> Self {
        Self(Mutex::new(Slots { all: Vec::new(TAG), free: Vec::new(TAG) }))
    }

    /// Runs `create` with a context that leads to `sink`.
    pub fn listen(
        &self,
        passive: Passive,
        sink: Arc<dyn EventSink>,
        create: impl FnOnce(CallbackContext) -> Result<()>,
    ) -> Result<Listener> {
        let gate = Arc::try_new(TAG, Rundown::new(sink)).or_no_memory()?;
        let listener = Listener(self.free_slot(passive)?);
        listener.0.with(|slot| *slot = Some(gate));
        create(Arc::as_ptr(&listener.0).cast())
            .inspect_err(|_| self.end(passive, &listener, true))?;
        Ok(listener)
    }

    /// Waits for running callbacks and drops the sink. The context serves another object only if
    /// the lower driver has `destroyed` this one.
    pub fn end(&self, passive: Passive, listener: &Listener, destroyed: bool) {
        let Some(gate) = listener.0.with(Option::take) else { return };
        drop(gate.take(passive));
        if destroyed {
            let freed = self.0.lock(passive).free.push_within_capacity(listener.0.clone());
            drop(freed.or_bug("no room is reserved for a free callback context"));
        }
    }

    fn free_slot(&self, passive: Passive) -> Result<Arc<Slot>> {
        let Slots { all, free } = &mut *self.0.lock(passive);
        if let Some(slot) = free.pop() {
            return Ok(slot);
        }
        let slot = Arc::try_new(TAG, Slot::default()).or_no_memory()?;
        free.try_reserve(all.len() + 1).and_then(|()| all.try_push(slot.clone())).or_no_memory()?;
        Ok(slot)
    }
}

/// An event of the adapter.
pub unsafe extern "system" fn adapter_event(record: *const EventRecord) {
    // SAFETY: the lower driver passes a record with these fields set, and with our context.
    unsafe {
        let event = AsyncEvent { port: PortNumber::new((*record).port), ..code(record).into() };
        deliver((*record).context, |sink| sink.event(event));
    }
}

/// An event of a CQ, QP or SRQ.
pub unsafe extern "system" fn object_event(record: *const EventRecord) {
    // SAFETY: the lower driver passes a record with these fields set, and with our context.
    unsafe {
        let event = AsyncEvent::from(code(record));
        deliver((*record).context, |sink| sink.event(event));
    }
}

/// A completion on an armed CQ.
pub unsafe extern "system" fn completion(context: CallbackContext) {
    // SAFETY: the lower driver passes our context.
    unsafe { deliver(context, |sink| sink.completion()) }
}

unsafe fn code(record: *const EventRecord) -> EventCode {
    // SAFETY: every record has a code.
    EventCode::from_raw(unsafe { (*record).code }).unwrap_or(EventCode::Unknown)
}

unsafe fn deliver(context: CallbackContext, report: impl FnOnce(&dyn EventSink)) {
    // SAFETY: a context is a slot, which lasts until the card is reset.
    let slot = unsafe { context.cast::<Slot>().as_ref() };
    if let Some(gate) = slot.and_then(|slot| slot.with(|gate| gate.clone()))
        && let Some(sink) = gate.acquire()
    {
        report(&**sink);
    }
}
