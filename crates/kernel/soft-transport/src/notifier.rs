//! The way from the events of a CQ, QP or SRQ to its sink.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::AcqRel;

use complib_kmode::mem::Arc;
use complib_kmode::sync::Rundown;
use complib_kmode::{Deferred, Dpc, Passive, Progress};
use verbs::{EventCode, EventSink, OrNoMemory, Result};

use crate::TAG;

/// No event has this code, so its bit stands for a completion.
const COMPLETION: u32 = 0;

/// Carries the events of a CQ, QP or SRQ from under a lock to its sink, through a DPC.
pub struct Notifier(Arc<Pending>);

struct Pending {
    /// A bit for each event code. An event that is raised again before it is delivered is delivered once.
    codes: AtomicU64,
    sink: Rundown<Arc<dyn EventSink>>,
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
