//! What the adapter needs of its host's network stack, and what that tells it.

use core::net::{Ipv4Addr, SocketAddrV4};

use complib_kmode::mem::Arc;
use complib_kmode::{Dpc, Passive};
use iba::roce::{Condition, Counter};

use crate::port::{PORT, RocePort};

/// The interface that has an address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Interface {
    /// Tells it from the others.
    pub id: u64,
    /// That of the address's subnet.
    pub prefix_length: u8,
    /// The longest IP packet.
    pub mtu: u32,
    /// Whether its link is up.
    pub is_connected: bool,
}

/// Why the port cannot be up. As the outcome of an attempt, it may also say that it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct OpenError {
    /// As users are told.
    pub condition: Condition,
    /// The host's own code, or 0.
    pub status: u32,
}

impl From<Condition> for OpenError {
    fn from(condition: Condition) -> Self {
        Self { condition, status: 0 }
    }
}

/// Why a packet has not been taken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SendError {
    /// Too many are being sent. [`Listener::has_room`] will follow.
    Busy,
    /// No socket is open, or the packet could not be made.
    Failed,
}

/// The sockets of one port. The calls that take a [`Passive`] come one at a time.
pub trait Network: Send + Sync {
    /// Has `listener` told of everything from now on. [`stop`](Self::stop) must follow, even after a failure.
    fn start(&self, passive: Passive, listener: Listener) -> verbs::Result<()>;

    /// Ends that, while no socket is open.
    fn stop(&self, passive: Passive);

    /// The interface on which `address` can be bound.
    fn interface(&self, passive: Passive, address: Ipv4Addr) -> Result<Interface, OpenError>;

    /// Opens the UDP socket of `address`, and a raw one too unless `udp_send`.
    fn open(&self, passive: Passive, address: Ipv4Addr, udp_send: bool) -> Result<(), OpenError>;

    /// Closes them, if they are open, and waits for their sends and their callbacks.
    fn close(&self, passive: Passive);

    /// Has the open socket join or leave a group, or gives the host's code.
    fn set_member(&self, passive: Passive, group: Ipv4Addr, is_member: bool) -> Result<(), u32>;

    /// Sends the IP packet of `length` bytes that `build` writes. The UDP socket sends only its payload. This works at
    /// dispatch level, on several processors at once.
    fn send(
        &self,
        to: Ipv4Addr,
        length: usize,
        build: &dyn Fn(&mut [u8]) -> Option<()>,
    ) -> Result<(), SendError>;
}

/// The port, as its [`Network`] sees it. Every method works at dispatch level, and none waits or sends.
#[derive(Clone)]
pub struct Listener(pub(crate) Arc<RocePort>);

impl Listener {
    /// Takes a datagram of `length` bytes, which `copy` writes. `destination` is `None` if the host has not told it.
    pub fn datagram(
        &self,
        source: SocketAddrV4,
        destination: Option<Ipv4Addr>,
        length: usize,
        copy: impl FnOnce(&mut [u8]) -> Option<()> + Send,
    ) {
        if let Err(counter) = self.0.admit(source, destination, length, copy) {
            self.0.count(counter);
        }
    }

    /// Follows the last of a batch of those.
    pub fn batch_is_over(&self) {
        Dpc::schedule(&self.0);
    }

    /// A send has ended after the network was [busy](SendError::Busy).
    pub fn has_room(&self) {
        self.0.transport().inspect(|transport| transport.wake(PORT));
    }

    /// A packet that was taken has not left.
    pub fn send_failed(&self) {
        self.0.count(Counter::SendFailed);
    }

    /// An address or an interface has changed.
    pub fn changed(&self) {
        RocePort::wake(&self.0);
    }

    /// The socket has stopped working.
    pub fn socket_failed(&self) {
        self.0.link.note_failure();
        self.changed();
    }
}
