//! Takes the segments of long messages to a thread, since growing a message copies it.

use complib_kmode::mem::{Arc, Fifo};
use complib_kmode::sync::{Mutex, SpinLock};
use complib_kmode::{Passive, Progress, Timeout, Timer, Work, WorkItem};
use verbs::Result;

use super::rmpp_recv::{MAX_TRANSFERS, RmppRecvs, WINDOW};
use super::{Agent, DropCause, Incoming, Owner, TAG};
use crate::object::{Charge, Resource};

/// How many of an agent's segments may wait for the thread.
const MAX_QUEUED: usize = MAX_TRANSFERS * WINDOW as usize;
/// More than one of those takes.
const SEGMENT_BYTES: u64 = 512;

pub(super) struct Reassembly {
    queued: SpinLock<Fifo<(Incoming, Charge)>>,
    transfers: Mutex<RmppRecvs>,
    item: WorkItem,
    timer: Timer,
}

impl Reassembly {
    pub(super) const fn new() -> Self {
        Self {
            queued: SpinLock::new(Fifo::new(TAG)),
            transfers: Mutex::new(RmppRecvs::new()),
            item: WorkItem::new(),
            timer: Timer::new(),
        }
    }

    pub(super) fn close(&self, passive: Passive) {
        self.timer.close();
        *self.transfers.lock(passive) = RmppRecvs::new();
        drop(self.queued.with(Fifo::take));
    }
}

impl Agent {
    /// Counts `bytes` that a peer makes it keep: against its client, or else against the driver's total.
    pub(super) fn charge_for_peer(&self, bytes: u64) -> Result<Charge> {
        let quotas = match &self.owner {
            Owner::Client(quotas) => quotas,
            Owner::Driver | Owner::SaClient => &self.special_qp.peers,
        };
        Charge::new(quotas, Resource::QueueBytes, bytes)
    }

    /// Queues a segment, or a sender's abort, for the thread.
    pub(super) fn reassemble(this: &Arc<Self>, segment: Incoming) {
        let queued =
            this.charge_for_peer(SEGMENT_BYTES).map_err(DropCause::of).and_then(|charge| {
                this.reassembly.queued.with(|queued| {
                    if queued.len() >= MAX_QUEUED {
                        return Err(DropCause::ReassemblyBehind);
                    }
                    queued.try_push((segment, charge)).or(Err(DropCause::NoMemory))
                })
            });
        match queued {
            Ok(()) => _ = this.special_qp.thread.queue::<(), _>(this),
            Err(cause) => this.discard(cause),
        }
    }
}

impl Work for Agent {
    fn work_item(&self) -> &WorkItem {
        &self.reassembly.item
    }

    fn run(this: &Arc<Self>, passive: Passive) {
        let Some(_open) = this.receiver.acquire() else { return };
        let reassembly = &this.reassembly;
        let mut transfers = reassembly.transfers.lock(passive);
        if !reassembly.timer.is_armed() {
            transfers.expire(this);
        }
        let Some((segment, _charge)) = reassembly.queued.with(Fifo::pop) else { return };
        let whole = transfers.add(this, &segment);
        drop(transfers);
        if let Some(message) = whole {
            Self::accept(this, message);
        }
        this.special_qp.thread.queue::<(), _>(this);
    }
}

impl Timeout for Agent {
    const NAME: &'static str = "RMPP expiry";

    fn timer(&self) -> &Timer {
        &self.reassembly.timer
    }

    fn step(this: &Arc<Self>) -> Progress {
        this.special_qp.thread.queue::<(), _>(this);
        Progress::Done
    }
}
