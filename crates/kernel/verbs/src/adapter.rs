//! The adapter as a whole.

use complib_kmode::Passive;
use complib_kmode::mem::{Arc, Box, Vec};
use iba::mad::DropCause;

use crate::{
    Ca, CaAttr, DatagramSource, EventSink, Faults, Gid, Guid, Port, PortModify, PortNumber, Result,
    Status, Strict, Vendor,
};

/// A port with its GID and P_Key tables.
pub type PortInfo = Port<Vec<Gid>, Vec<u16>>;

/// Everything that an adapter reports about itself at one moment.
pub struct Attributes {
    /// Identity and limits.
    pub ca: CaAttr,
    /// The page sizes that regions may use.
    pub page_sizes: Vec<u32>,
    /// The ports, in order from 1.
    pub ports: Vec<PortInfo>,
    /// What the adapter's driver appends to the attribute block, for tools that know its vendor.
    pub vendor_data: Vec<u8>,
}

impl Attributes {
    /// One port, or [`Status::InvalidPort`].
    pub fn port(&self, number: PortNumber) -> Result<&PortInfo> {
        self.ports.get(number.index()).ok_or(Status::InvalidPort)
    }
}

/// A channel adapter.
pub trait Adapter: Send + Sync {
    /// The node GUID.
    fn guid(&self) -> Guid;

    /// The name of the user-mode provider library, padded with zeros. It is empty if there is none.
    fn provider_library(&self) -> [u8; 32] {
        [0; 32]
    }

    /// The GUID of the adapter's driver, by which network interfaces on its ports are known to IBAT.
    fn driver_id(&self) -> [u8; 16] {
        [0; 16]
    }

    /// Whether a QP that no provider has made may have a key to all of physical memory, as the kernel's own QPs do.
    fn trusts_kernel_queues(&self) -> bool {
        false
    }

    /// Puts the adapter to use. `events` gets every change to a port. This precedes each method below.
    fn attach(&self, passive: Passive, events: Arc<dyn EventSink>) -> Result<()>;

    /// Ends the use that `attach` began, once every object is destroyed. `attach` may follow again.
    fn detach(&self, passive: Passive);

    /// The present attributes.
    fn query(&self, passive: Passive, vendor: Vendor<'_>) -> Result<Attributes>;

    /// Changes a port's capabilities or counters.
    fn modify_port(&self, passive: Passive, port: PortNumber, change: &PortModify) -> Result<()>;

    /// Opens the adapter for one client.
    fn open(&self, passive: Passive, vendor: Vendor<'_>) -> Result<Box<dyn Ca>>;

    /// Gives a MAD to the agents of a port, and says whether they wrote a response.
    ///
    /// `source` is the sender, or `None` for a local caller, who needs no M_Key.
    fn local_mad(
        &self,
        passive: Passive,
        port: PortNumber,
        source: Option<&DatagramSource>,
        request: &[u8; 256],
        response: &mut [u8; 256],
    ) -> Result<bool>;

    /// Whether an object that [remains](crate::Resource::remains) keeps pages of the process with this ID locked.
    fn locks_pages_of(&self, _: Passive, _process: u64) -> bool {
        false
    }

    /// The controls of a simulated fabric. Real adapters have none.
    fn fabric(&self) -> Option<&dyn FabricControl> {
        None
    }
}

/// Fault injection, strict mode and packet capture. All adapters on one switch share them.
pub trait FabricControl {
    /// Plugs or unplugs the cable of one of this adapter's ports.
    fn set_link(&self, passive: Passive, port: PortNumber, up: bool) -> Result<()>;

    /// Replaces the faults that the switch injects.
    fn set_faults(&self, passive: Passive, faults: Faults) -> Result<()>;

    /// Switches strict mode on, or off with `None`. A hold beyond its limits gives `InvalidParameter`.
    fn set_strict(&self, passive: Passive, strict: Option<Strict>) -> Result<()>;

    /// The settings of strict mode, if it is on.
    fn strict(&self) -> Option<Strict>;

    /// How many bugs in work requests strict mode has reported.
    fn strict_reports(&self) -> u64;

    /// How many datagrams for a port's QP0 and QP1 the adapter has dropped for `cause`.
    fn dropped_mads(&self, port: PortNumber, cause: DropCause) -> Result<u64>;

    /// Records packets until the result is dropped. A second capture at once gives `ResourceBusy`.
    fn capture(&self, passive: Passive) -> Result<Box<dyn Capture>>;
}

/// A running packet capture.
pub trait Capture: Send + Sync {
    /// Moves as many whole records as fit into `buffer`, each a [`CaptureHeader`](crate::CaptureHeader) and
    /// its packet, and gives their size. It does not wait for packets.
    fn read(&self, passive: Passive, buffer: &mut [u8]) -> usize;

    /// How many packets have found the buffer full so far.
    fn lost(&self) -> u64;
}
