//! The objects that an adapter makes.

use core::any::Any;

use complib_kmode::mem::{Arc, Box};
use complib_kmode::{Passive, Share};

use crate::{
    Access, AsyncEvent, AvAttr, BindRequest, Cause, DatagramTarget, Gid, Memory, MrAttr, MrKeys,
    Notify, PayloadSize, PdType, PortNumber, QpAttr, QpCreate, QpModify, QueueFill, Region, Result,
    Segment, SendRequest, SrqAttr, SrqModify, Status, Vendor, VendorCall, WorkCompletion,
};

/// Receives the events of an adapter, CQ, QP or SRQ.
///
/// The adapter calls it at up to dispatch level with none of its own locks held, so the sink may call verbs.
/// It makes no call, and has dropped the sink, once the object's `destroy` or the adapter's `detach` returns.
pub trait EventSink: Send + Sync {
    /// Reports an asynchronous event.
    fn event(&self, event: AsyncEvent);

    /// Reports that an armed CQ has its completion. Other objects never call this.
    fn completion(&self) {}
}

/// Any object of an adapter. The adapter finds its own type again through [`Any`].
pub trait Resource: Any + Send + Sync {
    /// Ends the object and its events. This does not allocate, and only a drop follows it unless
    /// the object [remains](Self::remains).
    fn destroy(&self, passive: Passive);

    /// Whether the adapter has refused the destroy so far, which may then be repeated.
    ///
    /// The caller may also go on as if it had succeeded. The adapter then keeps what the object
    /// uses, and ends it all as soon as it can.
    fn remains(&self, _: Passive) -> bool {
        false
    }
}

/// One client's use of an adapter.
pub trait Ca: Resource {
    /// Makes a protection domain.
    fn alloc_pd(
        &self,
        passive: Passive,
        pd_type: PdType,
        vendor: Vendor<'_>,
    ) -> Result<Box<dyn Pd>>;

    /// Makes a completion queue of at least `size` entries.
    fn create_cq(
        &self,
        passive: Passive,
        size: u32,
        events: Arc<dyn EventSink>,
        vendor: Vendor<'_>,
    ) -> Result<Box<dyn Cq>>;

    /// Runs a command that only the adapter's vendor defines.
    fn vendor_call(&self, _: Passive, _: &mut VendorCall, _: Vendor<'_>) -> Result<()> {
        Err(Status::Unsupported)
    }
}

/// The queues that a new QP uses.
pub struct QpQueues<'a> {
    /// Where sends complete.
    pub send_cq: &'a dyn Cq,
    /// Where receives complete.
    pub recv_cq: &'a dyn Cq,
    /// Where receives come from, in place of a queue of its own.
    pub srq: Option<&'a dyn Srq>,
}

/// A protection domain.
pub trait Pd: Resource {
    /// Makes an address vector.
    fn create_av(&self, attr: &AvAttr, vendor: Vendor<'_>) -> Result<Box<dyn Av>>;

    /// Makes an RC, UC or UD queue pair, in RESET.
    fn create_qp(
        &self,
        passive: Passive,
        create: &QpCreate,
        queues: QpQueues<'_>,
        events: Arc<dyn EventSink>,
        vendor: Vendor<'_>,
    ) -> Result<Box<dyn Qp>>;

    /// Makes a port's QP0 or QP1, in RESET. A second one gives `ResourceBusy`.
    fn create_special_qp(
        &self,
        passive: Passive,
        port: PortNumber,
        create: &QpCreate,
        queues: QpQueues<'_>,
        events: Arc<dyn EventSink>,
    ) -> Result<Box<dyn Qp>>;

    /// Makes a shared receive queue.
    fn create_srq(
        &self,
        passive: Passive,
        attr: &SrqAttr,
        events: Arc<dyn EventSink>,
        vendor: Vendor<'_>,
    ) -> Result<Box<dyn Srq>>;

    /// Registers memory. A process's memory is registered in that process's context.
    fn register(&self, passive: Passive, region: Region) -> Result<Box<dyn Mr>>;

    /// Registers the memory of `source` again, under `region`'s address and rights.
    fn register_shared(
        &self,
        passive: Passive,
        source: &dyn Mr,
        region: Region,
    ) -> Result<Box<dyn Mr>>;

    /// Makes a fast region, not yet mapped.
    fn create_fmr(&self, _: Passive, _: &crate::FmrAttr) -> Result<Box<dyn crate::Fmr>> {
        Err(Status::Unsupported)
    }

    /// Makes a memory window, not yet bound.
    fn create_mw(&self, passive: Passive, vendor: Vendor<'_>) -> Result<Box<dyn Mw>>;

    /// Makes a type 2 window. WinOFED's adapters have none.
    fn create_type2_mw(&self, _: Passive) -> Result<Box<dyn Mw>> {
        Err(Status::Unsupported)
    }
}

/// An address vector. Dropping it destroys it, at any IRQL; requests already posted keep their route.
pub trait Av: Any + Send + Sync {
    /// The route.
    fn query(&self, vendor: Vendor<'_>) -> Result<AvAttr>;

    /// Replaces the route.
    fn modify(&self, attr: &AvAttr, vendor: Vendor<'_>) -> Result<()>;
}

/// What a CQ, a QP or an SRQ of the software adapter offers to a process, in place of ioctls.
pub trait Rings {
    /// Moves the queue into `memory`, laid out as `ring-abi` says, or from there into other memory. From then on its
    /// verbs that post or poll give `InvalidState`. The adapter lets go of the memory when the queue is destroyed.
    fn map(&self, passive: Passive, memory: Arc<dyn Memory>) -> Result<()>;

    /// For a QP, starts what the process has posted. For a CQ, learns that the process has found it empty.
    ///
    /// Says whether strict mode holds back requests that the next empty CQ of the calling thread would release.
    fn doorbell(&self) -> bool {
        false
    }
}

/// A completion queue.
pub trait Cq: Resource {
    /// Its ring.
    fn rings(&self) -> Option<&dyn Rings> {
        None
    }

    /// How many entries it can hold.
    fn size(&self, passive: Passive, vendor: Vendor<'_>) -> Result<u32>;

    /// Changes the size, keeping the entries, and gives the new size. Too small a size gives `Overflow`.
    fn resize(&self, passive: Passive, size: u32, vendor: Vendor<'_>) -> Result<u32>;

    /// How many entries it holds.
    fn peek(&self) -> Result<u32>;

    /// Takes the oldest entry.
    fn poll(&self) -> Result<Option<WorkCompletion>>;

    /// Asks for one call of [`EventSink::completion`].
    fn arm(&self, notify: Notify) -> Result<()>;
}

/// The local side of a request on the send queue.
#[derive(Clone, Copy)]
pub enum Payload<'a> {
    /// Registered memory, in order.
    Segments(&'a [Segment]),
    /// Bytes that are copied before the post returns.
    Inline(&'a [u8]),
}

impl Payload<'_> {
    /// Its size, up to `u32::MAX`.
    #[inline]
    pub fn size(self) -> PayloadSize {
        let count = |length: usize| length.try_into().unwrap_or(u32::MAX);
        match self {
            Self::Segments(segments) => PayloadSize::Segments(count(segments.len())),
            Self::Inline(bytes) => PayloadSize::Inline(count(bytes.len())),
        }
    }
}

/// Where a datagram goes.
#[derive(Clone, Copy)]
pub struct Destination<'a> {
    /// The route to the port.
    pub av: &'a dyn Av,
    /// The QP on that port.
    pub target: DatagramTarget,
}

/// How an adapter is to cut one request into datagrams, for IPoIB.
#[derive(Clone, Copy)]
pub struct LargeSend<'a> {
    /// The IPoIB, IP and TCP headers, which begin each datagram.
    pub header: &'a [u8],
    /// The bytes of the payload in each.
    pub mss: u32,
}

/// A queue pair.
pub trait Qp: Resource {
    /// Its rings.
    fn rings(&self) -> Option<&dyn Rings> {
        None
    }

    /// What last went wrong on it since its reset. Only the software adapter can tell.
    fn cause(&self) -> Option<Cause> {
        None
    }

    /// The present attributes.
    fn query(&self, passive: Passive, vendor: Vendor<'_>) -> Result<QpAttr>;

    /// Says whose time its transfers take, on an adapter that moves them with the host's processors.
    fn set_share(&self, _: &Arc<Share>) {}

    /// How full its queues are. Only the software adapter can tell.
    fn fill(&self) -> Option<QueueFill> {
        None
    }

    /// Makes a state transition. One that the specification forbids gives `InvalidQpState`.
    fn modify(&self, passive: Passive, change: &QpModify, vendor: Vendor<'_>) -> Result<()>;

    /// Posts to the send queue. A datagram QP needs a destination, and no other takes one.
    fn post_send(
        &self,
        request: &SendRequest,
        payload: Payload<'_>,
        destination: Option<Destination<'_>>,
    ) -> Result<()>;

    /// Posts a send that the adapter cuts into datagrams. Only real adapters can.
    fn post_large_send(
        &self,
        _: &SendRequest,
        _: &[Segment],
        _: Destination<'_>,
        _: LargeSend<'_>,
    ) -> Result<()> {
        Err(Status::InvalidWrType)
    }

    /// Posts to the receive queue.
    fn post_recv(&self, wr_id: u64, segments: &[Segment]) -> Result<()>;

    /// Posts the binding of `window` to part of `region`, and gives the window's new key.
    fn bind(&self, window: &dyn Mw, region: &dyn Mr, request: &BindRequest) -> Result<u32>;

    /// Receives a multicast group's datagrams until the result is destroyed.
    fn attach(
        &self,
        passive: Passive,
        mgid: Gid,
        mlid: u16,
        vendor: Vendor<'_>,
    ) -> Result<Box<dyn Resource>>;
}

/// A shared receive queue.
pub trait Srq: Resource {
    /// Its ring.
    fn rings(&self) -> Option<&dyn Rings> {
        None
    }

    /// The present attributes.
    fn query(&self, passive: Passive, vendor: Vendor<'_>) -> Result<SrqAttr>;

    /// How many receives no message has taken yet.
    fn waiting_receives(&self) -> Result<u32> {
        Err(Status::Unsupported)
    }

    /// Resizes the queue or arms its limit.
    fn modify(&self, passive: Passive, change: &SrqModify, vendor: Vendor<'_>) -> Result<()>;

    /// Posts a receive.
    fn post_recv(&self, wr_id: u64, segments: &[Segment]) -> Result<()>;
}

/// What to change in a region.
pub struct MrModify<'a> {
    /// Other memory, with its address and rights.
    pub region: Option<Region>,
    /// Another protection domain.
    pub pd: Option<&'a dyn Pd>,
    /// Other rights.
    pub access: Option<Access>,
}

/// A memory region.
///
/// Once it is deregistered, modified or destroyed, the adapter has dropped the old [`Region`] and never
/// touches that memory again. Requests that name the old keys complete with a protection error.
pub trait Mr: Resource {
    /// The present attributes.
    fn query(&self, passive: Passive) -> Result<MrAttr>;

    /// Registers it anew, and gives the new keys. A bound window gives `ResourceBusy`.
    fn modify(&self, passive: Passive, change: MrModify<'_>) -> Result<MrKeys>;

    /// Deregisters it, unless a window is bound to it (`ResourceBusy`).
    ///
    /// `destroy` still follows, and until then other calls give `InvalidMrHandle`.
    fn deregister(&self, passive: Passive) -> Result<()>;
}

/// A memory window.
pub trait Mw: Resource {
    /// The present key.
    fn rkey(&self, passive: Passive, vendor: Vendor<'_>) -> Result<u32>;
}
