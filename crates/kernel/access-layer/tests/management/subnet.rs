//! What the tests share: a switch with three ports, and agents that record what they are told.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use access_layer::mad::*;
pub use complib_kmode::host::PATIENCE;
use complib_kmode::host::passive;
use complib_kmode::mem::Arc;
use host_rig::{Rig, eventually};
use iba::mad::smp::{PortInfo, Smp};
use iba::mad::{Attribute, Class, Header, Mad, Method, overlay, overlay_mut};
use soft_hca::Fabric;
use verbs::{CompletionStatus, Faults, PortAttr};
use zerocopy::transmute;

use crate::tap::Tap;

/// For a send that must not time out while a test runs.
pub const FOREVER: Retry = Retry::new(Duration::from_secs(3600), 0);
/// A vendor class with no RMPP header, and one with.
pub const PLAIN: Class = Class(0x0C);
pub const LONG: Class = Class(0x30);

pub struct Subnet {
    pub rig: Rig,
    pub tap: Tap,
    pub fabric: Fabric,
    pub ports: Vec<Arc<Port>>,
}

impl Subnet {
    pub fn new() -> Self {
        Self::with(true)
    }

    pub fn with(subnet_manager: bool) -> Self {
        let mut rig = Rig::start(Default::default());
        let config = soft_hca::Config { ports: 3, subnet_manager, ..Default::default() };
        let fabric = Fabric::start(passive(), config).unwrap();
        let (tap, adapter) = (Tap::default(), fabric.adapters().next().unwrap());
        let attributes = adapter.query(passive(), None).unwrap();
        rig.add(tap.around(adapter)).unwrap();
        let ports =
            attributes.ports.iter().map(|it| rig.layer.mad_port(it.attr.guid).unwrap()).collect();
        Self { rig, tap, fabric, ports }
    }

    /// What PnP has last reported of a port.
    pub fn attr(&self, port: usize) -> PortAttr {
        self.ports[port].device.attributes().ports[port].attr
    }

    pub fn address(&self, port: usize) -> Address {
        Address::general(self.attr(port).lid)
    }

    /// Tells port 0 that its subnet manager is on `port`.
    pub fn move_manager(&self, port: usize) {
        let smi = self.open(0, Interface::Subnet, Mode::Default, None);
        let mut request: Mad = transmute!(Smp::new(Method::GET, PortInfo::ID, 0).directed(&[]));
        let mut info: PortInfo =
            *overlay(&smi.call(&request, Address::DIRECTED).view::<Smp>().data);
        info.sm_lid.set(self.attr(port).lid);
        info.set_state(0);
        info.set_physical_state(0);
        request.header.method = Method::SET;
        *overlay_mut(&mut request.view_mut::<Smp>().data) = info;
        assert_eq!(smi.call(&request, Address::DIRECTED).header.status_code(), 0);
        eventually("the manager has moved", || self.attr(0).sm_lid == info.sm_lid.get());
    }

    pub fn set_faults(&self, faults: Faults) {
        self.fabric
            .adapters()
            .next()
            .unwrap()
            .fabric()
            .unwrap()
            .set_faults(passive(), faults)
            .unwrap();
    }

    pub fn open(
        &self,
        port: usize,
        interface: Interface,
        mode: Mode,
        claim: Option<Claim>,
    ) -> Peer {
        let ((deliver, received), (report, finished)) = (channel(), channel());
        let receive = move |_: &_, incoming| drop(deliver.send(incoming));
        let agent = self.ports[port].open(interface, mode, claim, receive).unwrap();
        Peer { agent, received, finished, report }
    }

    pub fn client(&self, port: usize) -> Peer {
        self.open(port, Interface::General, Mode::Default, None)
    }

    /// A service that gets the Get requests of version 1 of a class.
    pub fn server(&self, port: usize, class: Class, mode: Mode) -> Peer {
        self.open(port, Interface::of(class), mode, Some(Claim::new(class, 1, &[Method::GET])))
    }

    /// How many datagrams the port has dropped, for any cause.
    pub fn dropped(&self, port: usize) -> u64 {
        DropCause::all().map(|cause| self.ports[port].dropped(cause)).sum()
    }

    /// Does something, and waits until the port has dropped one more datagram.
    #[track_caller]
    pub fn drops(&self, port: usize, action: impl FnOnce()) {
        let before = self.dropped(port);
        action();
        eventually("the datagram is dropped", || self.dropped(port) > before);
    }

    /// Checks that nothing is left once `held` is dropped.
    #[track_caller]
    pub fn finish(self, held: impl Sized) {
        let ledger = self.rig.stop();
        self.fabric.stop(passive());
        self.tap.state().sinks.clear();
        drop((held, self.ports));
        eventually("every block is freed", || ledger.live_blocks() == 0);
    }
}

pub struct Peer {
    pub agent: Arc<Agent>,
    pub received: Receiver<Incoming>,
    pub finished: Receiver<Finished>,
    pub report: Sender<Finished>,
}

impl Peer {
    pub fn try_send(&self, outgoing: Outgoing) -> verbs::Result<SendId> {
        let report = self.report.clone();
        Agent::send(&self.agent, outgoing, move |finished| drop(report.send(finished)))
    }

    #[track_caller]
    pub fn ask(&self, mad: &Mad, to: Address, retry: Retry) -> SendId {
        self.try_send(to_port(mad, to).awaiting(retry)).unwrap()
    }

    /// Sends one datagram, and waits until it has left.
    #[track_caller]
    pub fn tell(&self, mad: &Mad, to: Address) {
        let (report, finished) = channel();
        Agent::send(&self.agent, to_port(mad, to), move |it| report.send(it.status).unwrap())
            .unwrap();
        assert_eq!(finished.recv_timeout(PATIENCE), Ok(CompletionStatus::Success));
    }

    #[track_caller]
    pub fn call(&self, mad: &Mad, to: Address) -> Mad {
        self.ask(mad, to, FOREVER);
        *self.end().response.expect("a response").mad()
    }

    #[track_caller]
    pub fn next(&self) -> Incoming {
        self.received.recv_timeout(PATIENCE).expect("a datagram")
    }

    #[track_caller]
    pub fn end(&self) -> Finished {
        self.finished.recv_timeout(PATIENCE).expect("the end of a send")
    }

    #[track_caller]
    pub fn answer(&self, request: &Incoming) {
        self.tell(&response(request), request.reply_address());
    }
}

pub fn to_port(mad: &Mad, to: Address) -> Outgoing {
    Outgoing::new(mad, Destination::Port(to)).unwrap()
}

pub fn get(class: Class, transaction_id: u64) -> Mad {
    let mut mad = Mad { header: Header::new(class, 1, Method::GET, 0x10), ..Mad::default() };
    mad.header.transaction_id.set(transaction_id);
    mad
}

pub fn response(request: &Incoming) -> Mad {
    let mut mad = *request.mad();
    mad.header.respond(0);
    mad
}

pub const fn millis(count: u64, retries: u32) -> Retry {
    Retry::new(Duration::from_millis(count), retries)
}

/// A seeded stream of numbers.
pub fn random(seed: u64) -> impl FnMut() -> u64 {
    let mut random = fastrand::Rng::with_seed(seed);
    move || random.u64(..)
}
