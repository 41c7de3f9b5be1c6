//! An adapter that passes everything on, and lets a test get at the special QPs' events and completions.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::{Arc as StdArc, Mutex, MutexGuard, OnceLock};

use access_layer::mad::Interface;
use complib_kmode::mem::{Arc, Box, Tag};
use complib_kmode::{Passive, unsize};
use iba::mad::Method;
use verbs::*;

const TAG: Tag = Tag::new(b"Test");

#[derive(Default)]
pub struct State {
    /// The sinks of all CQs so far.
    pub sinks: Vec<Arc<dyn EventSink>>,
    /// Whether notifications are kept from the access layer.
    pub muted: bool,
    /// Whether opens fail, and with them the restart of a special QP.
    pub refuses_opens: bool,
    pub refused_opens: usize,
    /// The methods of the datagrams that the adapter's agents have been given.
    pub consulted: Vec<Method>,
    /// By port and QP number.
    queues: [[Queue; 2]; 3],
}

impl State {
    pub fn queue(&mut self, port: usize, interface: Interface) -> &mut Queue {
        &mut self.queues[port][interface.qp() as usize]
    }
}

/// The completions of one special QP.
#[derive(Default)]
pub struct Queue {
    /// Whether sends seem never to leave.
    pub stalled: bool,
    /// Whether the CQ seems empty, as if its DPC did not get to run.
    pub unpolled: bool,
    /// Whether the next datagram is to pass for a trap of the port's own agent.
    pub forward: bool,
    pub sent: usize,
    pub received: usize,
    withheld: VecDeque<WorkCompletion>,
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

    /// Lets a stalled QP's sends complete.
    pub fn resume(&self, port: usize, interface: Interface) {
        self.state().queue(port, interface).stalled = false;
        self.unmute();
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
        if let state @ State { refuses_opens: true, .. } = &mut *self.0.state() {
            state.refused_opens += 1;
            return Err(Status::InsufficientResources);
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
        self.0.state().consulted.push(Method(request[3]));
        self.1.local_mad(passive, port, source, request, response)
    }

    fn fabric(&self) -> Option<&dyn FabricControl> {
        self.1.fabric()
    }
}

impl<T: Resource + ?Sized> Resource for Tapped<Box<T>> {
    fn destroy(&self, passive: Passive) {
        self.1.destroy(passive);
    }
}

impl Ca for Tapped<Box<dyn Ca>> {
    fn alloc_pd(&self, passive: Passive, kind: PdType, vendor: Vendor<'_>) -> Result<Box<dyn Pd>> {
        let room = Box::try_new_uninit(TAG).or_no_memory()?;
        let pd = Box::write(room, Tapped(self.0.clone(), self.1.alloc_pd(passive, kind, vendor)?));
        Ok(unsize!(pd => dyn Pd))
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
        let room = Box::try_new_uninit(TAG).or_no_memory()?;
        let inner = self.1.create_cq(passive, size, unsize!(sink => dyn EventSink), vendor)?;
        let cq = Box::write(room, TappedCq { tap: self.0.clone(), inner, serves: OnceLock::new() });
        Ok(unsize!(cq => dyn Cq))
    }
}

struct TappedCq {
    tap: Tap,
    inner: Box<dyn Cq>,
    serves: OnceLock<(usize, Interface)>,
}

impl TappedCq {
    fn of(cq: &dyn Cq) -> &Self {
        (cq as &dyn Any).downcast_ref().unwrap()
    }
}

/// The adapter takes only its own CQs.
fn untapped(queues: QpQueues<'_>) -> QpQueues<'_> {
    let [send_cq, recv_cq] = [queues.send_cq, queues.recv_cq].map(|cq| &*TappedCq::of(cq).inner);
    QpQueues { send_cq, recv_cq, ..queues }
}

impl Resource for TappedCq {
    fn destroy(&self, passive: Passive) {
        self.inner.destroy(passive);
    }
}

impl Cq for TappedCq {
    fn size(&self, passive: Passive, vendor: Vendor<'_>) -> Result<u32> {
        self.inner.size(passive, vendor)
    }

    fn resize(&self, passive: Passive, size: u32, vendor: Vendor<'_>) -> Result<u32> {
        self.inner.resize(passive, size, vendor)
    }

    fn peek(&self) -> Result<u32> {
        self.inner.peek()
    }

    fn poll(&self) -> Result<Option<WorkCompletion>> {
        let Some(&(port, interface)) = self.serves.get() else { return self.inner.poll() };
        if self.tap.state().queue(port, interface).unpolled {
            return Ok(None);
        }
        loop {
            let next = self.inner.poll()?;
            let mut state = self.tap.state();
            let queue = state.queue(port, interface);
            match next {
                Some(mut done) if done.kind == CompletionType::Recv => {
                    done.source.forward = std::mem::take(&mut queue.forward);
                    queue.received += 1;
                    return Ok(Some(done));
                }
                _ => queue.withheld.extend(next),
            }
            if !queue.stalled {
                return Ok(queue.withheld.pop_front().inspect(|_| queue.sent += 1));
            }
            if next.is_none() {
                return Ok(None);
            }
        }
    }

    fn arm(&self, notify: Notify) -> Result<()> {
        self.inner.arm(notify)
    }
}

impl Pd for Tapped<Box<dyn Pd>> {
    fn create_av(&self, attr: &AvAttr, vendor: Vendor<'_>) -> Result<Box<dyn Av>> {
        self.1.create_av(attr, vendor)
    }

    fn create_qp(
        &self,
        passive: Passive,
        create: &QpCreate,
        queues: QpQueues<'_>,
        events: Arc<dyn EventSink>,
        vendor: Vendor<'_>,
    ) -> Result<Box<dyn Qp>> {
        self.1.create_qp(passive, create, untapped(queues), events, vendor)
    }

    fn create_special_qp(
        &self,
        passive: Passive,
        port: PortNumber,
        create: &QpCreate,
        queues: QpQueues<'_>,
        events: Arc<dyn EventSink>,
    ) -> Result<Box<dyn Qp>> {
        let interface =
            if create.qp_type == QpType::Qp0 { Interface::Subnet } else { Interface::General };
        TappedCq::of(queues.send_cq).serves.set((port.index(), interface)).unwrap();
        self.1.create_special_qp(passive, port, create, untapped(queues), events)
    }

    fn create_srq(
        &self,
        passive: Passive,
        attr: &SrqAttr,
        events: Arc<dyn EventSink>,
        vendor: Vendor<'_>,
    ) -> Result<Box<dyn Srq>> {
        self.1.create_srq(passive, attr, events, vendor)
    }

    fn register(&self, passive: Passive, region: Region) -> Result<Box<dyn Mr>> {
        self.1.register(passive, region)
    }

    fn register_shared(
        &self,
        passive: Passive,
        source: &dyn Mr,
        region: Region,
    ) -> Result<Box<dyn Mr>> {
        self.1.register_shared(passive, source, region)
    }

    fn create_mw(&self, passive: Passive, vendor: Vendor<'_>) -> Result<Box<dyn Mw>> {
        self.1.create_mw(passive, vendor)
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
