//! Queue pairs, and the transport that runs between them.

mod context;
mod datagram;
mod handle;
mod modify;
mod path;
mod recovery;
mod requester;
mod responder;
mod responses;
mod send_queue;

use core::sync::atomic::AtomicBool;

use complib_kmode::map::{MapItem, map_adapter};
use complib_kmode::mem::{Arc, Box, CacheLines, SharedBytes};
use complib_kmode::sync::SpinLock;
use complib_kmode::{Deferred, Dpc, Progress, Timeout, Timer};

pub use context::{Arrival, Context, Delivery};
pub use handle::QpHandle;

use crate::engine;
use crate::fabric::Subnet;
use crate::memory::KeyCache;
use crate::network::LinkId;

/// The most payload in a train, which is copied under spin locks: 4 us from a cache, and 16 us at 8 GB/s.
const TRAIN_BYTES: u32 = 128 * 1024;

/// The key in the table of the QP that `number` names on `link`. Ordinary numbers are unique in the fabric.
pub fn key_of(link: LinkId, number: u32) -> u32 {
    if number < 2 { 1 << 24 | u32::from(link.0) << 1 | number } else { number }
}

/// Its first cache line is only read while packets move, so each processor keeps a copy.
#[repr(C, align(64))]
pub struct Qp {
    pub key: u32,
    pub subnet: Arc<Subnet>,
    context_lines: CacheLines<Context>,
    item: MapItem,
    /// Held from the making of a packet until it has arrived.
    pub transmit: SpinLock<()>,
    pub context: SpinLock<Box<Context>>,
    /// Whether its last step left work. A post then keeps out of the way of whoever drives it. Only a hint.
    pub streaming: AtomicBool,
    dpc: Dpc,
    timer: Timer,
}

const _: () = assert!(core::mem::offset_of!(Qp, transmit) >= 64);

impl Qp {
    /// Fetches the locks and the context together, from the processor that had the QP last.
    #[inline]
    fn prefetch(&self) {
        CacheLines::of(&self.context).prefetch();
        self.context_lines.prefetch();
    }
}

map_adapter!(pub ByKey = Qp { item });

/// What a QP makes its next packet with.
pub struct Source<'a> {
    pub keys: &'a mut KeyCache,
    pub scratch: &'a mut [u8],
    /// Whether middle packets may travel as a [train](crate::network::Packet::count).
    pub trains: bool,
}

/// A packet that a QP has made, but for its headers.
pub struct Outgoing<'a> {
    pub link: LinkId,
    pub payload: SharedBytes<'a>,
    pub count: u32,
    /// Where the delivery of a multicast packet resumes, or 0.
    pub first_member: u64,
}

impl Deferred for Qp {
    const NAME: &'static str = "soft-hca transmit";

    fn dpc(&self) -> &Dpc {
        &self.dpc
    }

    fn step(this: &Arc<Self>) -> Progress {
        engine::drive(this)
    }
}

impl Timeout for Qp {
    const NAME: &'static str = "soft-hca retry";

    fn timer(&self) -> &Timer {
        &self.timer
    }

    fn step(this: &Arc<Self>) -> Progress {
        // The transmit lock keeps a packet that is on its way from counting as lost.
        this.transmit.with(|()| this.context.with(|context| context.expire()));
        if engine::drive(this) == Progress::More {
            Dpc::schedule(this);
        }
        Progress::Done
    }
}
