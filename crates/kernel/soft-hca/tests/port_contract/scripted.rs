//! A fabric with a port in front that does as a test tells it.

use std::sync::{Arc as StdArc, Mutex, RwLock};

use complib_kmode::host::{Ledger, eventually, passive};
use complib_kmode::mem::{Arc, Tag, unsize};
use host_rig::direct::{ALL_ACCESS, Endpoint, Host, start_complib};
use iba::packet::{Operation, Psn};
use soft_hca::Fabric;
use soft_transport::{Ingress, Origin, Packet, PkeyTable, Port, PortId, Recipient, Transmitted};
use verbs::*;

/// The packets of each QP are of this size, and their PSNs count from 0.
pub const MTU: usize = 256;

/// One call of a port's `transmit`.
pub struct Call<'a, 'i> {
    pub port: PortId,
    pub packet: &'a Packet<'a>,
    origin: Origin,
    ingress: &'a mut Ingress<'i>,
    scripted: &'a ScriptedPort,
}

impl Call<'_, '_> {
    /// Gives the fabric any packet, and notes it.
    pub fn send(&mut self, packet: &Packet<'_>) -> Transmitted {
        let bth = &packet.headers.bth;
        let sent = Sent { operation: bth.opcode.operation(), psn: bth.psn(), count: packet.count };
        self.scripted.shared.sent.lock().unwrap().push(sent);
        self.scripted.fabric_port.transmit(packet, self.origin, self.ingress)
    }

    /// Gives the fabric the call's own packet.
    pub fn forward(&mut self) -> Transmitted {
        self.send(self.packet)
    }

    /// Has a packet arrive at this port, during the call. It may be a duplicate.
    pub fn receive(&mut self, packet: &Packet<'_>) {
        let taken = self.ingress.receive(Recipient::unicast(self.port), packet, |_| true);
        assert!(matches!(taken, Ok(()) | Err(verbs::Cause::AcknowledgementLost)), "{taken:?}");
    }

    pub fn wake(&self) {
        self.ingress.transport().wake(self.port);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sent {
    pub operation: Operation,
    pub psn: Psn,
    pub count: u32,
}

type Script = StdArc<dyn Fn(&mut Call<'_, '_>) -> Transmitted + Send + Sync>;

struct Shared {
    script: RwLock<Script>,
    sent: Mutex<Vec<Sent>>,
}

struct ScriptedPort {
    id: PortId,
    fabric_port: Arc<dyn Port>,
    shared: StdArc<Shared>,
}

impl Port for ScriptedPort {
    fn lid(&self, path_bits: u8) -> u16 {
        self.fabric_port.lid(path_bits)
    }

    fn path_bits(&self, lid: u16) -> Option<u8> {
        self.fabric_port.path_bits(lid)
    }

    fn gid(&self) -> Gid {
        self.fabric_port.gid()
    }

    fn pkeys(&self) -> &PkeyTable {
        self.fabric_port.pkeys()
    }

    fn max_burst_bytes(&self) -> u32 {
        self.fabric_port.max_burst_bytes()
    }

    fn transmit(
        &self,
        packet: &Packet<'_>,
        origin: Origin,
        ingress: &mut Ingress<'_>,
    ) -> Transmitted {
        let script = self.shared.script.read().unwrap().clone();
        script(&mut Call { port: self.id, packet, origin, ingress, scripted: self })
    }
}

/// One adapter with two ports. Dropping it checks that no memory is left.
pub struct Bench {
    fabric: Option<Fabric>,
    shared: StdArc<Shared>,
    ledger: Ledger,
}

impl Bench {
    /// Its ports forward everything.
    pub fn start() -> Self {
        start_complib();
        let ledger = Ledger::open();
        let script: Script = StdArc::new(|call| call.forward());
        let shared = StdArc::new(Shared { script: RwLock::new(script), sent: Mutex::default() });
        let fabric = Fabric::start_with(passive(), Default::default(), |id, fabric_port| {
            let port = ScriptedPort { id, fabric_port, shared: shared.clone() };
            unsize!(Arc::try_new(Tag::new(b"Test"), port).unwrap() => dyn Port)
        });
        Self { fabric: Some(fabric.unwrap()), shared, ledger }
    }

    fn fabric(&self) -> &Fabric {
        self.fabric.as_ref().unwrap()
    }

    /// A client of each port.
    pub fn hosts(&self) -> [Host; 2] {
        let adapter = self.fabric().adapters().next().unwrap();
        [1, 2].map(|port| Host::open(adapter.clone(), PortNumber::new(port).unwrap()))
    }

    pub fn script(
        &self,
        script: impl Fn(&mut Call<'_, '_>) -> Transmitted + Send + Sync + 'static,
    ) {
        *self.shared.script.write().unwrap() = StdArc::new(script);
    }

    pub fn forward_all(&self) {
        self.script(|call| call.forward());
    }

    pub fn wake(&self) {
        [0, 1].into_iter().for_each(|port| self.fabric().transport().wake(PortId(port)));
    }

    /// What has reached the fabric since the last call.
    pub fn take_sent(&self) -> Vec<Sent> {
        std::mem::take(&mut self.shared.sent.lock().unwrap())
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        self.forward_all();
        self.fabric.take().unwrap().stop(passive());
        if !std::thread::panicking() {
            eventually("every block is freed", || self.ledger.live_blocks() == 0);
        }
    }
}

/// Two connected QPs that never send a packet again: they have no retries, and no timeout.
pub fn connect_without_retries(qp_type: QpType, a: &Host, b: &Host) -> (Endpoint, Endpoint) {
    connect(qp_type, a, b, ToRts::default())
}

pub fn connect(qp_type: QpType, a: &Host, b: &Host, rts: ToRts) -> (Endpoint, Endpoint) {
    let ends = (a.qp(qp_type), b.qp(qp_type));
    reconnect(&ends, a, b, rts);
    ends
}

/// Connects two QPs that are in RESET, the first on `a`'s port and the second on `b`'s.
pub fn reconnect(ends: &(Endpoint, Endpoint), a: &Host, b: &Host, rts: ToRts) {
    for (end, peer, path) in [(&ends.0, &ends.1, a.path_to(b)), (&ends.1, &ends.0, b.path_to(a))] {
        let init = ToInit { port: path.port, qkey: 0, pkey_index: 0, access: ALL_ACCESS };
        let (dest_qp, primary_av) = (peer.number(), Some(path));
        let rtr = ToRtr { dest_qp, primary_av, resp_res: 4, ..ToRtr::default() };
        let rts = ToRts { init_depth: 4, ..rts };
        for change in [QpModify::Init(init), QpModify::Rtr(rtr), QpModify::Rts(rts)] {
            end.qp.modify(passive(), &change, None).unwrap();
        }
    }
}
