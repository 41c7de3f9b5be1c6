//! One end of a data transfer.

use ibal::{
    Access, Adapter, AddressVector, AvAttr, CompletionQueue, CompletionStatus, Connection,
    Instance, MemoryRegion, PortInfo, ProtectionDomain, QpState, QpType, QueuePair, WorkCompletion,
};

use crate::{GLANCE, PATIENCE, eventually};

/// Every right that a region can have.
pub const ALL_ACCESS: Access = Access::all().difference(Access::NOT_CACHABLE);
/// The size of [`Node::memory`].
pub const MEMORY_SIZE: usize = 64 << 10;
/// The Q_Key of [`Node::datagram_qp`].
pub const QKEY: u32 = 0x1122_3344;

/// Bytes that differ for each seed and do not repeat.
pub fn pattern(seed: u64, length: usize) -> Vec<u8> {
    let byte = |index: u64| {
        ((seed << 32 | index).wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as u8
    };
    (0..length as u64).map(byte).collect()
}

/// A port, with a domain, a completion queue and a region that allows everything.
pub struct Node {
    pub instance: Instance,
    pub adapter: Adapter,
    pub port: PortInfo,
    pub pd: ProtectionDomain,
    pub cq: CompletionQueue,
    pub memory: MemoryRegion,
}

impl Node {
    /// The first port of the first adapter.
    pub fn first(instance: Instance) -> Self {
        let adapter = instance.first_adapter().unwrap();
        let port = adapter.query().unwrap().ports.remove(0);
        Self::new(instance, adapter, port)
    }

    /// The last port of the last adapter.
    pub fn last(instance: Instance) -> Self {
        let adapter = instance.open_adapter(instance.adapters().unwrap().pop().unwrap()).unwrap();
        let port = adapter.query().unwrap().ports.pop().unwrap();
        Self::new(instance, adapter, port)
    }

    fn new(instance: Instance, adapter: Adapter, port: PortInfo) -> Self {
        let (pd, cq) = (adapter.alloc_pd().unwrap(), adapter.create_cq(1024).unwrap());
        let memory = pd.register(MEMORY_SIZE, ALL_ACCESS).unwrap();
        Self { instance, adapter, port, pd, cq, memory }
    }

    /// A queue pair of the library's default size, in RESET.
    pub fn qp(&self, qp_type: QpType) -> QueuePair {
        self.pd.qp(qp_type, &self.cq).create().unwrap()
    }

    /// A datagram queue pair that is ready, with [`QKEY`].
    pub fn datagram_qp(&self) -> QueuePair {
        let qp = self.qp(QpType::UnreliableDatagram);
        qp.activate(self.port.attr.number, QKEY).unwrap();
        qp
    }

    /// The route to another node.
    pub fn route_to(&self, other: &Self) -> AddressVector {
        self.pd.create_av(&AvAttr::new(self.port.attr.number, other.port.attr.lid)).unwrap()
    }

    /// The next completion.
    #[track_caller]
    pub fn completion(&self) -> WorkCompletion {
        self.cq.wait(PATIENCE).unwrap().expect("no completion came")
    }

    /// The next completion, which must be this request's and have this status.
    #[track_caller]
    pub fn expect(&self, wr_id: u64, status: CompletionStatus) -> WorkCompletion {
        let completion = self.completion();
        assert_eq!((completion.wr_id, completion.status), (wr_id, status));
        completion
    }

    /// The next completion, which must be this request's success.
    #[track_caller]
    pub fn success(&self, wr_id: u64) -> WorkCompletion {
        self.expect(wr_id, CompletionStatus::Success)
    }

    /// Checks that no further completion comes.
    #[track_caller]
    pub fn assert_quiet(&self) {
        assert_eq!(self.cq.wait(GLANCE).unwrap(), None);
    }

    /// Waits until `qp` is in `state`.
    #[track_caller]
    pub fn await_state(qp: &QueuePair, state: QpState) {
        eventually(&format!("the queue pair is in {state}"), || qp.query().unwrap().state == state);
    }
}

/// Two new RC queue pairs, connected to each other.
pub fn connect(a: &Node, b: &Node) -> (QueuePair, QueuePair) {
    let (near, far) = (a.qp(QpType::ReliableConnected), b.qp(QpType::ReliableConnected));
    connect_with((a, &near), (b, &far), |connection| connection);
    (near, far)
}

/// Connects two queue pairs, with the settings that `adjust` makes of each side's defaults.
pub fn connect_with(
    a: (&Node, &QueuePair),
    b: (&Node, &QueuePair),
    adjust: impl Fn(Connection) -> Connection,
) {
    for ((node, qp), (peer, peer_qp)) in [(a, b), (b, a)] {
        // A timeout of a second, so that a busy machine causes no retransmission.
        let defaults = Connection {
            ack_timeout: 18,
            ..Connection::new(qp.endpoint(&node.port), peer_qp.endpoint(&peer.port))
        };
        qp.connect(&adjust(defaults)).unwrap();
    }
}
