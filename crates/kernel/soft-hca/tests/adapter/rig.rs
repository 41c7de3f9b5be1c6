//! A fabric and its objects, which destroy themselves and must leave no memory behind.

use std::ops::Deref;
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use complib_kmode::host::Ledger;
pub use complib_kmode::host::passive;
use complib_kmode::mem::{Arc, Box, SharedBuffer, Tag, unsize};
pub use soft_hca::{Config, Fabric, limits};
pub use verbs::CompletionStatus::*;
pub use verbs::*;

pub use crate::connection::*;

const TAG: Tag = Tag::new(b"Test");
pub const QKEY: u32 = 0x1234_5678;
pub const ALL_RIGHTS: Access = Access::all().difference(Access::NOT_CACHABLE);
pub const SEND: Operation = Operation::Send { immediate: None };

/// Waits for `probe` to give something.
#[track_caller]
pub fn eventually<T>(mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_micros(100));
    }
}

pub fn number(port: u8) -> PortNumber {
    PortNumber::new(port).unwrap()
}

/// Bytes that differ from those at any nearby offset or seed.
pub fn pattern(seed: usize, length: usize) -> Vec<u8> {
    (0..length).map(|index| ((index + seed * 7919).wrapping_mul(0x9e37_79b1) >> 13) as u8).collect()
}

#[derive(Default)]
struct Log {
    events: Mutex<Vec<AsyncEvent>>,
    completions: AtomicU32,
}

struct Sink(std::sync::Arc<Log>);

impl EventSink for Sink {
    fn event(&self, event: AsyncEvent) {
        self.0.events.lock().unwrap().push(event);
    }

    fn completion(&self) {
        self.0.completions.fetch_add(1, SeqCst);
    }
}

#[derive(Default)]
pub struct Events(std::sync::Arc<Log>);

impl Events {
    pub fn sink(&self) -> Arc<dyn EventSink> {
        unsize!(Arc::try_new(TAG, Sink(self.0.clone())).unwrap() => dyn EventSink)
    }

    pub fn take(&self) -> Vec<AsyncEvent> {
        std::mem::take(&mut self.0.events.lock().unwrap())
    }

    pub fn take_codes(&self) -> Vec<EventCode> {
        self.take().iter().map(|event| event.code).collect()
    }

    /// Waits until `code` is the oldest event, and removes it.
    #[track_caller]
    pub fn expect(&self, code: EventCode) {
        let oldest = eventually(|| {
            Some(self.0.events.lock().unwrap())
                .filter(|all| !all.is_empty())
                .map(|mut all| all.remove(0))
        });
        assert_eq!(oldest.code, code);
    }

    pub fn completions(&self) -> u32 {
        self.0.completions.load(SeqCst)
    }

    pub fn is_released(&self) -> bool {
        std::sync::Arc::strong_count(&self.0) == 1
    }
}

/// An object that is destroyed when it is dropped.
pub struct Owned<T: Resource + ?Sized>(pub Box<T>);

impl<T: Resource + ?Sized> Deref for Owned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Resource + ?Sized> Drop for Owned<T> {
    fn drop(&mut self) {
        self.0.destroy(passive());
    }
}

pub struct Rig {
    fabric: Option<Fabric>,
    pub adapters: Vec<Arc<dyn Adapter>>,
    pub events: Vec<Events>,
    pub ledger: Ledger,
}

impl Rig {
    /// Two adapters of two ports.
    pub fn new() -> Self {
        Self::with(Config { adapters: 2, ..Config::default() })
    }

    /// Starts the library's own threads, whose memory is no test's.
    pub fn ledger() -> Ledger {
        complib_kmode::start(
            passive(),
            complib_kmode::Config { debug_level: 0, ..Default::default() },
        )
        .unwrap();
        Ledger::open()
    }

    pub fn with(config: Config) -> Self {
        let ledger = Self::ledger();
        let fabric = Fabric::start(passive(), config).unwrap();
        let adapters: Vec<_> = fabric.adapters().collect();
        let events: Vec<_> = adapters.iter().map(|_| Events::default()).collect();
        adapters
            .iter()
            .zip(&events)
            .for_each(|(adapter, events)| adapter.attach(passive(), events.sink()).unwrap());
        Self { fabric: Some(fabric), adapters, events, ledger }
    }

    pub fn host(&self, adapter: usize, port: u8) -> Host {
        let adapter = self.adapters[adapter].clone();
        let ca = Owned(adapter.open(passive(), None).unwrap());
        Host {
            pd: Owned(ca.alloc_pd(passive(), PdType::Normal, None).unwrap()),
            ca,
            adapter,
            port: number(port),
        }
    }

    /// Port 1 of each of the first two adapters.
    pub fn hosts(&self) -> (Host, Host) {
        (self.host(0, 1), self.host(1, 1))
    }

    pub fn control(&self) -> &dyn FabricControl {
        self.adapters[0].fabric().unwrap()
    }

    pub fn set_faults(&self, seed: u64, [loss, duplication, reordering]: [u32; 3]) {
        let [loss, duplication, reordering] =
            [loss, duplication, reordering].map(|percent| percent * 10_000);
        self.control()
            .set_faults(passive(), Faults { seed, loss, duplication, reordering })
            .unwrap();
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.adapters.drain(..).for_each(|adapter| adapter.detach(passive()));
        self.fabric.take().unwrap().stop(passive());
        if !std::thread::panicking() {
            eventually(|| (self.ledger.live_blocks() == 0).then_some(()));
        }
    }
}

/// A client of one port.
pub struct Host {
    pub pd: Owned<dyn Pd>,
    pub ca: Owned<dyn Ca>,
    pub adapter: Arc<dyn Adapter>,
    pub port: PortNumber,
}

pub fn sized(qp_type: QpType) -> QpCreate {
    QpCreate {
        qp_type,
        sq_max_inline: 600,
        sq_depth: 256,
        rq_depth: 256,
        sq_sge: 4,
        rq_sge: 4,
        sq_signaled: false,
    }
}

impl Host {
    pub fn port_info(&self) -> PortInfo {
        self.adapter.query(passive(), None).unwrap().ports.remove(self.port.index()).unwrap()
    }

    pub fn lid(&self) -> u16 {
        self.port_info().attr.lid
    }

    pub fn gid(&self) -> Gid {
        self.port_info().gids[0]
    }

    pub fn set_link(&self, up: bool) {
        self.adapter.fabric().unwrap().set_link(passive(), self.port, up).unwrap();
    }

    pub fn route_to(&self, other: &Host) -> AvAttr {
        AvAttr { path_mtu: Mtu::Bytes256.to_raw(), ..AvAttr::new(self.port, other.lid()) }
    }

    pub fn av(&self, route: AvAttr) -> Box<dyn Av> {
        self.pd.create_av(&route, None).unwrap()
    }

    pub fn queue(&self, size: u32) -> Queue {
        let events = Events::default();
        Queue {
            cq: Owned(self.ca.create_cq(passive(), size, events.sink(), None).unwrap()),
            events,
        }
    }

    pub fn buffer(&self, length: usize) -> Buffer {
        self.buffer_with(length, ALL_RIGHTS)
    }

    pub fn buffer_with(&self, length: usize, access: Access) -> Buffer {
        let region = region(length, access);
        let mr = Owned(self.pd.register(passive(), region.clone()).unwrap());
        Buffer { key: mr.query(passive()).unwrap().keys.lkey, mr, region }
    }

    pub fn filled(&self, bytes: &[u8]) -> Buffer {
        let buffer = self.buffer(bytes.len());
        buffer.write(0, bytes);
        buffer
    }

    /// A QP in RESET.
    pub fn endpoint(&self, create: QpCreate, cq_size: u32, srq: Option<&dyn Srq>) -> Endpoint {
        let (sends, receives, events) =
            (self.queue(cq_size), self.queue(cq_size), Events::default());
        let queues = QpQueues { send_cq: &*sends.cq, recv_cq: &*receives.cq, srq };
        let qp = match create.qp_type {
            QpType::Qp0 | QpType::Qp1 => {
                self.pd.create_special_qp(passive(), self.port, &create, queues, events.sink())
            }
            _ => self.pd.create_qp(passive(), &create, queues, events.sink(), None),
        };
        Endpoint { qp: Owned(qp.unwrap()), sends, receives, events, port: self.port }
    }

    pub fn qp(&self, qp_type: QpType) -> Endpoint {
        self.endpoint(sized(qp_type), 1024, None)
    }

    /// A datagram QP in RTS.
    pub fn datagrams(&self, qp_type: QpType) -> Endpoint {
        let endpoint = self.qp(qp_type);
        endpoint.bring_up(ToRtr::default(), &Terms::default());
        endpoint
    }

    pub fn srq(&self, attr: SrqAttr, events: &Events) -> Owned<dyn Srq> {
        Owned(self.pd.create_srq(passive(), &attr, events.sink(), None).unwrap())
    }
}

pub fn region(length: usize, access: Access) -> Region {
    let bytes = Arc::try_new(TAG, SharedBuffer::try_zeroed(TAG, length).unwrap()).unwrap();
    Region { memory: unsize!(bytes => dyn Memory), address: 0x7000_1000, access }
}

pub struct Buffer {
    pub mr: Owned<dyn Mr>,
    pub region: Region,
    pub key: u32,
}

impl Buffer {
    pub fn part(&self, offset: usize, length: usize) -> Segment {
        Segment {
            address: self.region.address + offset as u64,
            length: length as u32,
            lkey: self.key,
        }
    }

    pub fn whole(&self) -> Segment {
        self.part(0, self.region.memory.bytes().len())
    }

    pub fn remote(&self, offset: usize) -> RemoteAddress {
        RemoteAddress { address: self.region.address + offset as u64, rkey: self.key }
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let memory = self.region.memory.writable().unwrap();
        memory.slice(offset, bytes.len()).unwrap().write(bytes).unwrap();
    }

    pub fn read(&self, offset: usize, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.region.memory.bytes().slice(offset, length).unwrap().read(&mut bytes).unwrap();
        bytes
    }

    pub fn contents(&self) -> Vec<u8> {
        self.read(0, self.region.memory.bytes().len())
    }

    pub fn word(&self, offset: usize) -> u64 {
        u64::from_ne_bytes(self.read(offset, 8).try_into().unwrap())
    }

    pub fn is_untouched(&self) -> bool {
        self.contents().iter().all(|&byte| byte == 0)
    }
}

pub fn write_to(remote: RemoteAddress) -> Operation {
    Operation::RdmaWrite { remote, immediate: None }
}

pub fn read_from(remote: RemoteAddress) -> Operation {
    Operation::RdmaRead { remote }
}

pub struct Queue {
    pub cq: Owned<dyn Cq>,
    pub events: Events,
}

impl Queue {
    #[track_caller]
    pub fn next(&self) -> WorkCompletion {
        eventually(|| self.cq.poll().unwrap())
    }

    /// The next completion, which must be of `wr_id` and have `status`.
    #[track_caller]
    pub fn expect(&self, wr_id: u64, status: CompletionStatus) -> WorkCompletion {
        let completion = self.next();
        assert_eq!((completion.wr_id, completion.status), (wr_id, status));
        completion
    }

    pub fn is_empty(&self) -> bool {
        self.cq.peek() == Ok(0)
    }
}
