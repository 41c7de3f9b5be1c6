//! A machine's network: in memory, or through the host's sockets. It carries only IPv4.
//!
//! ```no_run
//! use testbed::net::{Interface, Network};
//! use testbed::{Config, Machine};
//!
//! let network = Network::new();
//! let interface = Interface::on(&network, "10.0.0.1".parse()?, 24);
//! let machine = Machine::boot(&Config::new("target/package/ibbus.sys").interface(interface))?;
//! network.endpoint().send("10.0.0.2:50000".parse()?, "10.0.0.1:4791".parse()?, b"noise");
//! machine.network().set_link(false);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod config;
mod control;
mod impairment;
pub(crate) mod listeners;
mod memory;
pub(crate) mod packet;
mod receive;
pub(crate) mod tables;

use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;

use parking_lot::RwLock;

pub use config::{Interface, Variety};
pub use control::{Control, OpenSocket};
pub use impairment::{Bottleneck, Impairments};
pub use memory::{Endpoint, Network};
pub use packet::Packet;
pub(crate) use receive::{poll, start_receiving, stop_polling};
pub use tables::{DadState, Neighbour};

use crate::Config;
use crate::nt::Kernel;
use config::Wire;
use tables::{ADAPTER, Route};

/// All that decides which sockets get a datagram.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Target {
    pub destination: SocketAddrV4,
    pub interface: u32,
    /// Whether this machine sent it.
    pub is_own: bool,
    /// The one socket that it is for, if the host has decided that.
    pub socket: Option<u64>,
}

#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub source: SocketAddrV4,
    pub target: Target,
    pub length: usize,
}

/// The IP layer of one machine.
pub(crate) struct Stack {
    pub tables: RwLock<tables::Tables>,
    pub listeners: listeners::Listeners,
    /// The interface's first address, if it is the host's.
    pub host_address: Option<Ipv4Addr>,
    network: Option<Network>,
    receiver: receive::Receiver,
}

impl Stack {
    pub fn new(config: &Config) -> Self {
        let interface = config.interface.as_ref();
        let (network, host_address) = match interface {
            Some(Interface { wire: Wire::Memory(network), .. }) => (Some(network.clone()), None),
            Some(Interface { wire: Wire::Host, address, .. }) => (None, Some(*address)),
            None => (None, None),
        };
        let impairments = interface.map(|it| it.impairments).unwrap_or_default();
        Self {
            tables: RwLock::new(tables::Tables::new(interface)),
            listeners: Default::default(),
            host_address,
            network,
            receiver: receive::Receiver::new(impairments, config.variety.is_some()),
        }
    }
}

pub(crate) fn plug_in(kernel: &Arc<Kernel>) {
    if let Some(network) = &kernel.net.network {
        network.join(kernel);
    }
}

/// Sends a packet that does not go through the host.
pub(crate) fn send_in_memory(kernel: &Kernel, route: Route, packet: &Packet) {
    let destination = *packet.destination().ip();
    let own_interface = kernel.net.tables.read().interface_of(destination);
    match &kernel.net.network {
        Some(network) if route.interface == ADAPTER && own_interface.is_none() => {
            network.carry(Some(kernel), packet);
        }
        _ => arrive(kernel, own_interface.unwrap_or(route.interface), true, packet),
    }
}

fn arrive(kernel: &Kernel, interface: u32, is_own: bool, packet: &Packet) {
    let target = Target { destination: packet.destination(), interface, is_own, socket: None };
    let tables = kernel.net.tables.read();
    // A packet that may be fragmented is taken to arrive in pieces that fit.
    let fits =
        |link: tables::Link| !packet.dont_fragment() || packet.bytes().len() <= link.mtu as usize;
    let is_taken = tables.accepts(&target) && tables.link(interface).is_some_and(fits);
    drop(tables);
    if is_taken && packet.is_intact() {
        let arrival = Arrival { source: packet.source(), target, length: packet.payload().len() };
        receive::enqueue(kernel, arrival, packet.payload().to_vec());
    }
}
