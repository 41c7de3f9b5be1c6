//! A client of one port, with its CQs and memory.

use complib_kmode::host::{eventually, passive};
use complib_kmode::mem::{Arc, Box, SharedBuffer, unsize};
use verbs::*;

use super::{Events, Owned, TAG};

/// Every access flag that an MR can have.
pub const ALL_ACCESS: Access = Access::all().difference(Access::NOT_CACHABLE);

/// A client of one port.
pub struct Host {
    /// The PD of all its objects.
    pub pd: Owned<dyn Pd>,
    /// The adapter, as it has opened it.
    pub ca: Owned<dyn Ca>,
    /// The adapter itself.
    pub adapter: Arc<dyn Adapter>,
    /// The port.
    pub port: PortNumber,
}

/// The size of an ordinary QP.
pub fn qp_size(qp_type: QpType) -> QpCreate {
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
    /// Opens an adapter that is attached.
    pub fn open(adapter: Arc<dyn Adapter>, port: PortNumber) -> Self {
        let ca = Owned(adapter.open(passive(), None).unwrap());
        Self { pd: Owned(ca.alloc_pd(passive(), PdType::Normal, None).unwrap()), ca, adapter, port }
    }

    /// The port's present attributes and tables.
    pub fn port_info(&self) -> PortInfo {
        self.adapter.query(passive(), None).unwrap().ports.remove(self.port.index()).unwrap()
    }

    /// The port's LID.
    pub fn lid(&self) -> u16 {
        self.port_info().attr.lid
    }

    /// The port's first GID.
    pub fn gid(&self) -> Gid {
        self.port_info().gids[0]
    }

    /// Takes the port's link down, or brings it up.
    pub fn set_link(&self, up: bool) {
        self.adapter.fabric().unwrap().set_link(passive(), self.port, up).unwrap();
    }

    /// The path to another port, with an MTU of 256.
    pub fn path_to(&self, other: &Self) -> AvAttr {
        AvAttr { path_mtu: Mtu::Bytes256.to_raw(), ..AvAttr::new(self.port, other.lid()) }
    }

    /// Makes an address vector.
    pub fn av(&self, attr: AvAttr) -> Box<dyn Av> {
        self.pd.create_av(&attr, None).unwrap()
    }

    /// Makes a CQ.
    pub fn cq(&self, size: u32) -> Queue {
        Queue(Owned(self.ca.create_cq(passive(), size, Events::default().sink(), None).unwrap()))
    }

    /// Makes a QP in RESET. QP0 and QP1 are those of this port.
    pub fn create_qp(
        &self,
        create: &QpCreate,
        queues: QpQueues<'_>,
        events: &Events,
    ) -> Result<Owned<dyn Qp>> {
        let qp = match create.qp_type {
            QpType::Qp0 | QpType::Qp1 => {
                self.pd.create_special_qp(passive(), self.port, create, queues, events.sink())
            }
            _ => self.pd.create_qp(passive(), create, queues, events.sink(), None),
        };
        qp.map(Owned)
    }

    /// Registers memory.
    pub fn register(&self, region: Region) -> Buffer {
        let mr = Owned(self.pd.register(passive(), region.clone()).unwrap());
        let MrKeys { lkey, rkey } = mr.query(passive()).unwrap().keys;
        Buffer { mr, region, lkey, rkey }
    }

    /// Registers zeroed memory that allows everything.
    pub fn buffer(&self, length: usize) -> Buffer {
        self.register(region(length, ALL_ACCESS))
    }
}

/// Zeroed memory, ready to be registered.
pub fn region(length: usize, access: Access) -> Region {
    let bytes = Arc::try_new(TAG, SharedBuffer::try_zeroed(TAG, length).unwrap()).unwrap();
    Region { memory: unsize!(bytes => dyn Memory), address: 0x7000_1000, access }
}

/// Registered memory.
pub struct Buffer {
    /// The registration.
    pub mr: Owned<dyn Mr>,
    /// What was registered.
    pub region: Region,
    /// For work requests.
    pub lkey: u32,
    /// For peers.
    pub rkey: u32,
}

impl Buffer {
    /// A part, for a work request.
    pub fn part(&self, offset: usize, length: usize) -> Segment {
        Segment {
            address: self.region.address + offset as u64,
            length: length as u32,
            lkey: self.lkey,
        }
    }

    /// All of it, for a work request.
    pub fn whole(&self) -> Segment {
        self.part(0, self.region.memory.bytes().len())
    }

    /// An RDMA write to its start.
    pub fn rdma_write(&self) -> Operation {
        let remote = RemoteAddress { address: self.region.address, rkey: self.rkey };
        Operation::RdmaWrite { remote, immediate: None }
    }

    /// Copies bytes in.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let memory = self.region.memory.writable().unwrap();
        memory.slice(offset, bytes.len()).unwrap().write(bytes).unwrap();
    }

    /// Copies bytes out.
    pub fn read(&self, offset: usize, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.region.memory.bytes().slice(offset, length).unwrap().read(&mut bytes).unwrap();
        bytes
    }
}

/// A CQ.
pub struct Queue(pub Owned<dyn Cq>);

impl Queue {
    /// Waits for the next completion.
    #[track_caller]
    pub fn next(&self) -> WorkCompletion {
        eventually("a completion has come", || !self.is_empty());
        self.0.poll().unwrap().unwrap()
    }

    /// Waits for the next completion, which must be of `wr_id` and have `status`.
    #[track_caller]
    pub fn expect(&self, wr_id: u64, status: CompletionStatus) {
        let completion = self.next();
        assert_eq!((completion.wr_id, completion.status), (wr_id, status));
    }

    /// Whether no completion waits.
    pub fn is_empty(&self) -> bool {
        self.0.peek() == Ok(0)
    }
}
