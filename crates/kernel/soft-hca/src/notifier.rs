//! The ways from an event to its sink.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::AcqRel;

use complib_kmode::mem::Arc;
use complib_kmode::sync::{Rundown, SpinLock};
use complib_kmode::{Deferred, Dpc, Passive, Progress};
use verbs::{AsyncEvent, EventCode, EventSink, OrNoMemory, Result, Status};

use crate::TAG;

/// No event has this code, so its bit stands for a completion.
const COMPLETION: u32 = 0;

type Sink = Rundown<Arc<dyn EventSink>>;

/// Where an adapter's events go while it is attached. They are raised at passive level, and delivered at once.
#[derive(Default)]
pub struct AdapterSink(SpinLock<Option<Arc<Sink>>>);

impl AdapterSink {
    pub fn attach(&self, sink: Arc<dyn EventSink>) -> Result<()> {
        let sink = Arc::try_new(TAG, Rundown::new(sink)).or_no_memory()?;
        self.0.with(|attached| match attached {
            Some(_) => Err(Status::ResourceBusy),
            None => {
                *attached = Some(sink.clone());
                Ok(())
            }
        })
    }

    /// Waits for a call that is running, and drops the sink.
    pub fn detach(&self, passive: Passive) {
        if let Some(sink) = self.0.with(Option::take) {
            sink.take(passive);
        }
    }

    pub fn raise(&self, event: AsyncEvent) {
        let attached = self.0.with(|attached| attached.clone());
        if let Some(sink) = attached.as_ref().and_then(|sink| sink.acquire()) {
            sink.event(event);
        }
    }
}

/// Carries the events of a CQ, QP or SRQ from under a lock to its sink, through a DPC.
pub struct Notifier(Arc<Pending>);

struct Pending {
    /// A bit for each event code. An event that is raised again before it is delivered is delivered once.
    codes: AtomicU64,
    sink: Sink,
    dpc: Dpc,
}

impl Notifier {
    pub fn new(sink: Arc<dyn EventSink>) -> Result<Self> {
        let pending =
            Pending { codes: AtomicU64::new(0), sink: Rundown::new(sink), dpc: Dpc::new() };
        Arc::try_new(TAG, pending).map(Self).or_no_memory()
    }

    /// Another way to the same sink.
    pub fn share(&self) -> Self {
        Self(self.0.clone())
    }

    pub fn raise(&self, event: EventCode) {
        self.post(event.to_raw());
    }

    pub fn raise_completion(&self) {
        self.post(COMPLETION);
    }

    fn post(&self, code: u32) {
        self.0.codes.fetch_or(1 << code, AcqRel);
        Dpc::schedule(&self.0);
    }

    /// Waits for a call that is running, and drops the sink.
    pub fn close(&self, passive: Passive) {
        self.0.sink.take(passive);
    }
}

impl Deferred for Pending {
    const NAME: &'static str = "soft-hca notify";

    fn dpc(&self) -> &Dpc {
        &self.dpc
    }

    fn step(this: &Arc<Self>) -> Progress {
        let mut codes = this.codes.swap(0, AcqRel);
        while codes != 0
            && let Some(sink) = this.sink.acquire()
        {
            match EventCode::from_raw(codes.trailing_zeros()) {
                Some(event) => sink.event(event.into()),
                None => sink.completion(),
            }
            codes &= codes - 1;
        }
        Progress::Done
    }
}
