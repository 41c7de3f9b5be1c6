//! What a test does to the network of a running machine.

use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};
use std::sync::Arc;

use super::impairment::{Impairments, Path};
use super::tables::{ADAPTER, Address, DadState, Link, Neighbour, Unresolved};
use crate::netio::notify::{self, Change, Subject};
use crate::netio::{client, send, socket};
use crate::nt::Kernel;

/// A WSK socket whose close has not completed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OpenSocket {
    /// No other socket of the machine has had it.
    pub id: u64,
    /// `SOCK_RAW`, and not `SOCK_DGRAM`.
    pub is_raw: bool,
    /// What it is bound to. A raw socket's port is zero.
    pub local: Option<SocketAddrV4>,
    /// The multicast groups that it has joined.
    pub groups: Vec<Ipv4Addr>,
}

/// The network of one machine. A change returns once the driver's callbacks for it have.
///
/// # Panics
///
/// A change to the interface panics if the machine has no [`Interface`](super::Interface).
#[derive(Clone, Copy)]
pub struct Control<'a>(pub(crate) &'a Arc<Kernel>);

const NO_INTERFACE: &str = "the machine has no network interface";

impl Control<'_> {
    /// Adds an address to the interface, or changes one that it has.
    pub fn set_address(self, ip: impl Into<IpAddr>, prefix: u8, state: DadState) {
        let address = Address { ip: ip.into(), prefix, state, interface: ADAPTER };
        let mut tables = self.0.net.tables.write();
        assert!(tables.adapter.is_some(), "{NO_INTERFACE}");
        let count = tables.addresses.partition_point(|it| it.interface == ADAPTER);
        let old = tables.addresses[..count].iter_mut().find(|it| it.ip == address.ip);
        let change = if let Some(old) = old {
            *old = address;
            Change::Parameter
        } else {
            tables.addresses.insert(count, address);
            Change::Add
        };
        drop(tables);
        self.announce(Subject::Address(address), change);
    }

    /// Removes an address from the interface, or else from loopback. Sockets stay bound to it, but cannot use it.
    pub fn remove_address(self, ip: impl Into<IpAddr>) {
        let ip = ip.into();
        let removed = self.0.net.tables.write().addresses.extract_if(.., |it| it.ip == ip).next();
        if let Some(address) = removed {
            self.announce(Subject::Address(address), Change::Delete);
        }
    }

    /// Takes the link up or down. While it is down, sends fail and nothing arrives.
    pub fn set_link(self, is_up: bool) {
        self.change_link(|link| link.is_up = is_up);
    }

    /// Changes the largest IP packet.
    pub fn set_mtu(self, mtu: u32) {
        self.change_link(|link| link.mtu = mtu);
    }

    fn change_link(self, change: impl FnOnce(&mut Link)) {
        change(self.0.net.tables.write().adapter.as_mut().expect(NO_INTERFACE));
        self.announce(Subject::Interface, Change::Parameter);
    }

    fn announce(self, subject: Subject, change: Change) {
        _ = self.0.enter_system(|thread| notify::announce(thread, subject, change));
    }

    /// Sets who answers ARP or neighbour discovery for `ip`, on either back end. It does not affect sends.
    pub fn set_neighbour(self, ip: impl Into<IpAddr>, neighbour: Option<Neighbour>) {
        let (ip, neighbours) = (ip.into(), &mut self.0.net.tables.write().neighbours);
        match neighbour {
            Some(neighbour) => neighbours.insert(ip, neighbour),
            None => neighbours.remove(&ip),
        };
    }

    /// Lists a neighbour that is not cached as incomplete, as when another program has just sent to it.
    pub fn begin_resolving(self, ip: impl Into<IpAddr>) {
        self.0.net.tables.write().unresolved.insert(ip.into(), Unresolved::Incomplete);
    }

    /// Replaces the impairments, for the packets that arrive from now on.
    pub fn impair(self, impairments: Impairments) {
        *self.0.net.receiver.path.lock() = Path::new(impairments);
    }

    /// Makes the WSK provider ready, after [`Config::without_wsk`](crate::Config::without_wsk).
    pub fn start_wsk(self) {
        client::start_provider(self.0);
    }

    /// While this is on, sends stay pending as if the adapter had stalled. A close cancels them.
    pub fn hold_sends(self, hold: bool) {
        send::hold(self.0, hold);
    }

    /// The driver's sockets, oldest first.
    pub fn sockets(self) -> Vec<OpenSocket> {
        socket::list(self.0)
    }

    /// Makes the socket with this [`id`](OpenSocket::id) stop working for good. Its receive callback
    /// gets a null list, and calls on it fail with `STATUS_FILE_FORCED_CLOSED`.
    pub fn kill_socket(self, id: u64) {
        _ = self.0.enter_system(|thread| socket::kill(thread, id));
    }
}
