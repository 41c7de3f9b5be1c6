//! An adapter that passes everything on, and lets a test get at the events of the special QPs.

use std::sync::{Arc as StdArc, Mutex, MutexGuard};

use complib_kmode::mem::{Arc, Box, Tag};
use complib_kmode::{Passive, unsize};
use verbs::*;

const TAG: Tag = Tag::new(b"Test");

#[derive(Default)]
pub struct State {
    /// The sinks of all CQs so far.
    pub sinks: Vec<Arc<dyn EventSink>>,
    /// Whether notifications are kept from the access layer.
    pub muted: bool,
    /// How many more opens succeed, if that is limited.
    pub opens: Option<usize>,
}

#[derive(Clone, Default)]
pub struct Tap(StdArc<Mutex<State>>);

impl Tap {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn around(&self, inner: Arc<dyn Adapter>) -> Arc<dyn Adapter> {
        let adapter = Arc::try_new(TAG, Tapped(self.clone(), inner)).unwrap();
        unsize!(adapter => dyn Adapter)
    }

    pub fn sinks(&self) -> Vec<Arc<dyn EventSink>> {
        self.state().sinks.clone()
    }

    pub fn unmute(&self) {
        self.state().muted = false;
        self.sinks().iter().for_each(|sink| sink.completion());
    }
}

struct Tapped<T>(Tap, T);

impl Adapter for Tapped<Arc<dyn Adapter>> {
    fn guid(&self) -> Guid {
        self.1.guid()
    }

    fn attach(&self, passive: Passive, events: Arc<dyn EventSink>) -> Result<()> {
        self.1.attach(passive, events)
    }

    fn detach(&self, passive: Passive) {
        self.1.detach(passive);
    }

    fn query(&self, passive: Passive, vendor: Vendor<'_>) -> Result<Attributes> {
        self.1.query(passive, vendor)
    }

    fn modify_port(&self, passive: Passive, port: PortNumber, change: &PortModify) -> Result<()> {
        self.1.modify_port(passive, port, change)
    }

    fn open(&self, passive: Passive, vendor: Vendor<'_>) -> Result<Box<dyn Ca>> {
        if let Some(left) = &mut self.0.state().opens {
            *left = left.checked_sub(1).ok_or(Status::InsufficientResources)?;
        }
        let room = Box::try_new_uninit(TAG).or_no_memory()?;
        let ca = Box::write(room, Tapped(self.0.clone(), self.1.open(passive, vendor)?));
        Ok(unsize!(ca => dyn Ca))
    }

    fn local_mad(
        &self,
        passive: Passive,
        port: PortNumber,
        source: Option<&DatagramSource>,
        request: &[u8; 256],
        response: &mut [u8; 256],
    ) -> Result<bool> {
        self.1.local_mad(passive, port, source, request, response)
    }

    fn fabric(&self) -> Option<&dyn FabricControl> {
        self.1.fabric()
    }
}

impl Resource for Tapped<Box<dyn Ca>> {
    fn destroy(&self, passive: Passive) {
        self.1.destroy(passive);
    }
}

impl Ca for Tapped<Box<dyn Ca>> {
    fn alloc_pd(&self, passive: Passive, kind: PdType, vendor: Vendor<'_>) -> Result<Box<dyn Pd>> {
        self.1.alloc_pd(passive, kind, vendor)
    }

    fn create_cq(
        &self,
        passive: Passive,
        size: u32,
        events: Arc<dyn EventSink>,
        vendor: Vendor<'_>,
    ) -> Result<Box<dyn Cq>> {
        self.0.state().sinks.push(events.clone());
        let sink = Arc::try_new(TAG, Tapped(self.0.clone(), events)).or_no_memory()?;
        self.1.create_cq(passive, size, unsize!(sink => dyn EventSink), vendor)
    }
}

impl EventSink for Tapped<Arc<dyn EventSink>> {
    fn event(&self, event: AsyncEvent) {
        self.1.event(event);
    }

    fn completion(&self) {
        let muted = self.0.state().muted;
        if !muted {
            self.1.completion();
        }
    }
}
