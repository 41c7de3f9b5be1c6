//! The threads that read the driver's records, and the table that says whose each is.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use iba::verbs::{AsyncEvent, EventCode, PnpClass, PnpEvent};
use iba::{Guid, PortNumber};
use ibal_abi::ntstatus;
use ibal_abi::request::{BindCq, BindMisc};
use ibal_sys::{Error, File, MiscRecord, Pending, PnpNotice};
use parking_lot::Mutex;

use super::{Acknowledgements, EventQueue, Subscription};
use crate::abi::*;
use crate::call::{self, Result};
use crate::shortage::spawn_reader;

pub type AsyncQueue = Arc<EventQueue<ibv_async_event>>;
/// Its events are the addresses of CQs.
pub type CompletionQueue = Arc<EventQueue<usize>>;

/// What kind of object a source is.
pub enum Element {
    /// A context, with the GUIDs of its ports in order.
    Device(Vec<Guid>),
    Cq(Option<CompletionQueue>),
    Qp,
    Srq,
}

struct Route {
    address: usize,
    element: Element,
    queue: AsyncQueue,
    acknowledgements: Arc<Acknowledgements>,
    first_packet: Hook,
}

type Hook = Arc<Mutex<Option<Box<dyn FnOnce() + Send>>>>;

impl Route {
    fn raise(&self, event_type: u32, port: Option<PortNumber>) {
        let element = match self.element {
            Element::Device(_) => port.map_or(0, PortNumber::get).into(),
            _ => self.address,
        };
        self.queue.push(&self.acknowledgements, ibv_async_event { element, event_type });
    }

    fn notify(&self) {
        if let Element::Cq(Some(channel)) = &self.element {
            channel.push(&self.acknowledgements, self.address);
        }
    }

    /// A port's changes come as PnP events. An overflow is followed by `CqError`.
    fn event_type(&self, code: EventCode) -> Option<u32> {
        use EventCode::*;
        Some(match (&self.element, code) {
            (Element::Device(_), LocalFatal) => IBV_EVENT_DEVICE_FATAL,
            (Element::Device(_), ClientReregister) => IBV_EVENT_CLIENT_REREGISTER,
            (Element::Cq(_), CqError) => IBV_EVENT_CQ_ERR,
            (Element::Qp, QpFatal | SqError | RqError) => IBV_EVENT_QP_FATAL,
            (Element::Qp, WqReqError) => IBV_EVENT_QP_REQ_ERR,
            (Element::Qp, WqAccessError) => IBV_EVENT_QP_ACCESS_ERR,
            (Element::Qp, QpComm) => IBV_EVENT_COMM_EST,
            (Element::Qp, SqDrained) => IBV_EVENT_SQ_DRAINED,
            (Element::Qp, QpApm) => IBV_EVENT_PATH_MIG,
            (Element::Qp, QpApmError) => IBV_EVENT_PATH_MIG_ERR,
            (Element::Qp, SrqQpLastWqeReached) => IBV_EVENT_QP_LAST_WQE_REACHED,
            (Element::Srq, SrqCatasError) => IBV_EVENT_SRQ_ERR,
            (Element::Srq, SrqLimitReached) => IBV_EVENT_SRQ_LIMIT_REACHED,
            _ => return None,
        })
    }
}

#[derive(Default)]
pub struct Router {
    /// By the context that the driver has for the object. An address would come again while old records still name it.
    routes: Mutex<HashMap<u64, Route>>,
    sources: AtomicU64,
    handles: AtomicU32,
}

/// An object that has events.
pub struct Source {
    pub context: u64,
    pub acknowledgements: Arc<Acknowledgements>,
    first_packet: Hook,
}

impl Source {
    /// Has `hook` run, with no lock held, when a QP gets a packet in RTR.
    pub fn at_first_packet(&self, hook: impl FnOnce() + Send + 'static) {
        *self.first_packet.lock() = Some(Box::new(hook));
    }
}

impl Router {
    /// For the `handle` field of an object, which programs only print or compare.
    pub fn new_handle(&self) -> u32 {
        self.handles.fetch_add(1, Relaxed)
    }

    pub fn new_source(&self) -> Source {
        let (acknowledgements, first_packet) = Default::default();
        Source { context: self.sources.fetch_add(1, Relaxed) + 1, acknowledgements, first_packet }
    }

    pub fn add(&self, source: &Source, address: usize, element: Element, queue: &AsyncQueue) {
        let (acknowledgements, first_packet) =
            (source.acknowledgements.clone(), source.first_packet.clone());
        let route =
            Route { address, element, queue: queue.clone(), acknowledgements, first_packet };
        self.routes.lock().insert(source.context, route);
    }

    /// Drops the object's events that the program has not taken, and waits until it has acknowledged the others.
    pub fn remove(&self, function: &str, source: &Source) {
        let Some(route) = self.routes.lock().remove(&source.context) else { return };
        route.queue.withdraw(&source.acknowledgements);
        match route.element {
            // Their acknowledgement does not name the context.
            Element::Device(_) => return,
            Element::Cq(Some(channel)) => _ = channel.withdraw(&source.acknowledgements),
            _ => {}
        }
        source.acknowledgements.wait(function);
    }

    fn read_completions(&self, file: &File) -> ibal_sys::Result<()> {
        loop {
            match next(file.next_completion_record())? {
                Some(context) => {
                    self.routes.lock().get(&context).into_iter().for_each(Route::notify)
                }
                // An event too many costs a poll, and one too few a hang.
                None => self.routes.lock().values().for_each(Route::notify),
            }
        }
    }

    fn read_events(&self, file: &File) -> ibal_sys::Result<()> {
        loop {
            match next(file.next_misc_record())? {
                Some(Some((context, MiscRecord::Event(AsyncEvent { code, port, .. })))) => {
                    let hook = self.routes.lock().get(&context).and_then(|route| {
                        route.event_type(code).inspect(|&event_type| route.raise(event_type, port));
                        route.first_packet.lock().take_if(|_| code == EventCode::QpComm)
                    });
                    hook.into_iter().for_each(|hook| hook());
                }
                Some(_) => {}
                None => report_loss(),
            }
        }
    }

    fn read_ports(&self, instance: &File, ports: &mut Subscription) -> ibal_sys::Result<()> {
        loop {
            match ports.next(Duration::MAX) {
                Ok(Some(PnpNotice { event, guid: Some(port), .. })) => {
                    self.port_changed(port, event)
                }
                Ok(_) => {}
                // A registration that has lost an event gets no more.
                Err(Error::Request { ntstatus: ntstatus::DATA_OVERRUN, .. }) => {
                    *ports = Subscription::open(instance, PnpClass::Port)?.0;
                    report_loss();
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn port_changed(&self, guid: Guid, event: PnpEvent) {
        let event_type = match event {
            PnpEvent::PortActive => IBV_EVENT_PORT_ACTIVE,
            PnpEvent::PortDown => IBV_EVENT_PORT_ERR,
            PnpEvent::LidChange => IBV_EVENT_LID_CHANGE,
            PnpEvent::PkeyChange => IBV_EVENT_PKEY_CHANGE,
            PnpEvent::SmChange => IBV_EVENT_SM_CHANGE,
            PnpEvent::GidChange => IBV_EVENT_GID_CHANGE,
            PnpEvent::PortRemove => IBV_EVENT_DEVICE_FATAL,
            _ => return,
        };
        for route in self.routes.lock().values() {
            let Element::Device(ports) = &route.element else { continue };
            match ports.iter().zip(1..).find(|(port, _)| **port == guid) {
                // Ports leave only with their adapter, which is one event.
                Some((_, 2..)) if event == PnpEvent::PortRemove => {}
                Some((_, number)) => route.raise(event_type, PortNumber::new(number)),
                None => {}
            }
        }
    }
}

/// What the threads read from.
pub struct Readers {
    completions: File,
    others: File,
    ports: Subscription,
}

impl Readers {
    pub fn open(instance: &File) -> Result<Self> {
        let (completions, others) = (instance.bind::<BindCq>()?, instance.bind::<BindMisc>()?);
        Ok(Self { completions, others, ports: Subscription::open(instance, PnpClass::Port)?.0 })
    }

    /// Starts the threads, which last as long as the program.
    pub fn start(self, router: &'static Router, instance: &'static File) -> Result<()> {
        let Self { completions, others, mut ports } = self;
        spawn_reader("ibv completions", move || router.read_completions(&completions))?;
        spawn_reader("ibv events", move || router.read_events(&others))?;
        Ok(spawn_reader("ibv ports", move || router.read_ports(instance, &mut ports))?)
    }
}

fn report_loss() {
    let reason = "events are lost, since the driver has no memory or MaxQueueMegabytes is used up";
    call::report("ibv_get_async_event", reason);
}

/// The next record, or `None` where the driver has dropped some.
fn next<T>(started: ibal_sys::Result<Pending<T>>) -> ibal_sys::Result<Option<T>> {
    let wait = |mut pending: Pending<T>| loop {
        if let Some(record) = pending.wait(Duration::MAX)? {
            return Ok(Some(record));
        }
    };
    match started.and_then(wait) {
        Err(Error::Request { ntstatus: ntstatus::DATA_OVERRUN, .. }) => Ok(None),
        result => result,
    }
}
