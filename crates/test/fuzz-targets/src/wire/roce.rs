//! A victim on a RoCE port. The stranger is on its subnet.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Mutex;
use std::time::Instant;

use complib_kmode::host::{Ledger, PATIENCE, eventually, passive};
use complib_kmode::mem::Arc;
use complib_kmode::sync::Event;
use complib_kmode::{Deferred, Dpc, Passive, Progress, unsize};
use host_rig::direct::Host;
use iba::packet::Headers;
use iba::packet::roce::{self, Datagram, MAX_DATAGRAM, OUTER_HEADERS};
use iba::roce::{Counter, Settings};
use soft_roce::{Interface, Listener, Network, OpenError, RoceAdapter, SendError};
use verbs::{Adapter, PortNumber};

use super::link::{Address, Addresses, Link};
use super::victim::Victim;
use crate::roce_peer::{self, OWN, PEER};
use crate::setup::prepare;
use crate::{Reached, TAG};

const GROUP: Ipv4Addr = Ipv4Addr::new(239, 0, 0, 1);

/// Sockets whose packets go nowhere, once they have been checked.
#[derive(Default)]
struct Sockets(Mutex<Option<Listener>>);

impl Network for Sockets {
    fn start(&self, _: Passive, listener: Listener) -> verbs::Result<()> {
        *self.0.lock().unwrap() = Some(listener);
        Ok(())
    }

    fn stop(&self, _: Passive) {
        self.0.lock().unwrap().take();
    }

    fn interface(&self, _: Passive, _: Ipv4Addr) -> Result<Interface, OpenError> {
        Ok(Interface { id: 1, prefix_length: 24, mtu: 9000, is_connected: true })
    }

    fn open(&self, _: Passive, _: Ipv4Addr, _: bool) -> Result<(), OpenError> {
        Ok(())
    }

    fn close(&self, _: Passive) {}

    fn set_member(&self, _: Passive, _: Ipv4Addr, _: bool) -> Result<(), u32> {
        Ok(())
    }

    fn send(
        &self,
        to: Ipv4Addr,
        length: usize,
        build: &dyn Fn(&mut [u8]) -> Option<()>,
    ) -> Result<(), SendError> {
        let mut packet = vec![0; length];
        build(&mut packet).ok_or(SendError::Failed)?;
        check_answer(to, &packet);
        Ok(())
    }
}

/// Whatever it has been sent, the victim sends only sound packets, and only to its peer.
pub fn check_answer(to: Ipv4Addr, packet: &[u8]) {
    assert!(to == *PEER.ip(), "the victim sends to a third party");
    let source = SocketAddrV4::new(OWN, u16::from_be_bytes([packet[20], packet[21]]));
    let datagram = Datagram { source, destination: to, bytes: &packet[OUTER_HEADERS..] };
    assert!(datagram.parse().is_ok(), "the victim sends a malformed packet");
}

/// A DPC that queues up behind the port's, so that a thread can sleep until that has had its turn.
struct Latecomer {
    dpc: Dpc,
    has_run: Event,
}

impl Latecomer {
    fn wait(this: &Arc<Self>) {
        this.has_run.reset();
        Dpc::schedule(this);
        this.has_run.wait(passive());
    }
}

impl Deferred for Latecomer {
    const NAME: &'static str = "latecomer";

    fn dpc(&self) -> &Dpc {
        &self.dpc
    }

    fn step(this: &Arc<Self>) -> Progress {
        this.has_run.set();
        Progress::Done
    }
}

struct Subnet<'a> {
    adapter: &'a RoceAdapter,
    listener: Listener,
    latecomer: Arc<Latecomer>,
}

fn destination(is_multicast: bool) -> Ipv4Addr {
    if is_multicast { GROUP } else { OWN }
}

impl Subnet<'_> {
    fn refusals(&self) -> u64 {
        [Counter::Malformed, Counter::WrongIcrc, Counter::UnknownOpcode]
            .map(|it| self.adapter.counted(it))
            .iter()
            .sum()
    }

    fn arrive(&self, bytes: &[u8], destination: Ipv4Addr) {
        let copy = |place: &mut [u8]| Some(place).map(|place| place.copy_from_slice(bytes));
        self.listener.datagram(PEER, Some(destination), bytes.len(), copy);
    }
}

impl Link for Subnet<'_> {
    fn encode(&self, headers: &Headers, payload: &[u8]) -> (Vec<u8>, usize) {
        (roce_peer::datagram(headers, payload), roce::packet_size(headers, 0) - OUTER_HEADERS - 4)
    }

    fn seal(&self, bytes: &mut [u8], is_multicast: bool) {
        roce_peer::write_icrc(destination(is_multicast), bytes.len() as u16, bytes);
    }

    fn inject(&self, bytes: &[u8], is_multicast: bool) -> bool {
        assert!(bytes.len() <= MAX_DATAGRAM);
        // A DPC takes datagrams in order. So once it has refused an empty one, it is done with the one before.
        let (received, refusals) = (self.adapter.counted(Counter::Received), self.refusals());
        self.arrive(bytes, destination(is_multicast));
        self.arrive(&[], OWN);
        self.listener.batch_is_over();
        let datagram = Datagram { source: PEER, destination: destination(is_multicast), bytes };
        let (is_sound, start) = (datagram.parse().is_ok(), Instant::now());
        let expected = refusals + 1 + u64::from(!is_sound);
        while self.adapter.counted(Counter::Received) < received + 2 || self.refusals() < expected {
            assert!(
                start.elapsed() < PATIENCE,
                "a datagram is never taken, or its refusal is not counted"
            );
            Latecomer::wait(&self.latecomer);
        }
        is_sound
    }

    fn discard(&self) {}
}

/// Runs `attack` on a new victim. It then checks that nothing was harmed and nothing is left.
pub fn with_victim(attack: impl FnOnce(&mut Victim<'_>)) -> Reached {
    prepare();
    let ledger = Ledger::open();
    let reached = {
        let sockets = Arc::try_new(TAG, Sockets::default()).unwrap();
        let network = unsize!(sockets.clone() => dyn Network);
        let adapter = RoceAdapter::start(passive(), &Settings::new(OWN).unwrap(), network).unwrap();
        let listener = sockets.0.lock().unwrap().clone().unwrap();
        let latecomer =
            Arc::try_new(TAG, Latecomer { dpc: Dpc::new(), has_run: Event::new() }).unwrap();
        let link = Subnet { adapter: &adapter, listener, latecomer };
        let hosts = [(); 2]
            .map(|()| Host::open(unsize!(adapter.clone() => dyn Adapter), PortNumber::FIRST));
        eventually("the port is up", || {
            hosts[0].port_info().attr.link_state == verbs::LinkState::Active
        });
        let [victim, peer, group] = [OWN, *PEER.ip(), GROUP]
            .map(|it| Address { lid: roce::lid_of(it.into()), gid: it.into() });
        let mut victim = Victim::new(&hosts, &link, Addresses { victim, peer, group });
        attack(&mut victim);
        let reached = victim.finish();
        adapter.stop(passive());
        reached
    };
    eventually("every block is freed", || ledger.live_blocks() == 0);
    reached
}
