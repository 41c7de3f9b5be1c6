//! One special QP: its start and stop, its restart after an error, and the routine that polls it.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use core::time::Duration;

use complib_kmode::mem::{Arc, Vec};
use complib_kmode::sync::{Mutex, Rundown, SpinLock};
use complib_kmode::trace::{AL_DBG_ERROR, AL_DBG_MAD, AL_DBG_SMI};
use complib_kmode::{Deferred, Dpc, OrBug, Passive, Progress, Timeout, Timer, Work, WorkItem};
use complib_kmode::{Worker, trace_error, trace_info, trace_verbose, unsize};
use iba::mad::Header;
use verbs::{
    AsyncEvent, CompletionStatus, EventCode, EventSink, OrNoMemory, PortInfo, PortNumber, QpAttr,
    Result, Status,
};

use super::allowance::Allowance;
use super::client_qp::Lent;
use super::local::LocalQueue;
use super::queues::{Completion, Queues};
use super::registry::Registry;
use super::send::SendWr;
use super::{DropCause, Interface, Ports, TAG};
use crate::Device;
use crate::object::Quotas;

const RESTART_DELAY: Duration = Duration::from_secs(1);
/// The RMPP control packets that all agents together may have waiting.
const MAX_CONTROLS: u32 = 16_384;
/// The segments that all RMPP senders together may be allowed beyond one each. Nothing else keeps their windows
/// from overrunning the QP's receives, and each loss costs a transfer a whole timeout.
const EXTRA_SEGMENTS: u32 = 512;

pub(super) struct SpecialQp {
    pub(super) device: Arc<Device>,
    pub(super) port: PortNumber,
    pub(super) interface: Interface,
    /// The QP, if it is a client's own and not the port's.
    pub(super) lent: Option<Lent>,
    pub(super) thread: Arc<Worker>,
    /// Pays for what peers make the driver's own agents keep.
    pub(super) peers: Arc<Quotas>,
    pub(super) local: LocalQueue,
    pub(super) registry: Registry,
    pub(super) controls: Allowance,
    pub(super) extra_segments: Allowance,
    /// There are none while the QP is being replaced.
    queues: SpinLock<Option<Arc<Rundown<Queues>>>>,
    /// Held while the QP is created or replaced, so that none is created after the stop.
    stopped: Mutex<bool>,
    broken: AtomicBool,
    armed: AtomicBool,
    steps: AtomicU32,
    /// By [`DropCause`].
    dropped: Vec<AtomicU64>,
    dpc: Dpc,
    item: WorkItem,
    restart_timer: Timer,
}

impl SpecialQp {
    /// Brings the QP up. [`stop`](Self::stop) must follow.
    pub(super) fn start(
        passive: Passive,
        device: &Arc<Device>,
        port: PortNumber,
        interface: Interface,
        lent: Option<Lent>,
        ports: &Ports,
    ) -> Result<Arc<Self>> {
        let dropped = DropCause::all().map(|_| AtomicU64::new(0));
        let special_qp = Self {
            device: device.clone(),
            port,
            interface,
            lent,
            thread: ports.thread.clone(),
            peers: ports.peers.clone(),
            local: LocalQueue::new(),
            registry: Registry::try_new()?,
            controls: Allowance::try_new(MAX_CONTROLS)?,
            extra_segments: Allowance::try_new(EXTRA_SEGMENTS)?,
            queues: SpinLock::new(None),
            stopped: Mutex::new(false),
            broken: AtomicBool::new(false),
            armed: AtomicBool::new(false),
            steps: AtomicU32::new(0),
            dropped: Vec::try_from_iter(TAG, dropped).or_no_memory()?,
            dpc: Dpc::new(),
            item: WorkItem::new(),
            restart_timer: Timer::new(),
        };
        let special_qp = Arc::try_new(TAG, special_qp).or_no_memory()?;
        let mut stopped = special_qp.stopped.lock(passive);
        if let Err(status) = Self::bring_up(&special_qp, passive) {
            *stopped = true;
            return Err(status);
        }
        drop(stopped);
        Ok(special_qp)
    }

    fn bring_up(this: &Arc<Self>, passive: Passive) -> Result<()> {
        let cell = Arc::try_new(TAG, Rundown::empty()).or_no_memory()?;
        let sink = Arc::try_new(TAG, Sink(this.clone())).or_no_memory()?;
        let sink = unsize!(sink => dyn EventSink);
        let queues = match &this.lent {
            Some(lent) => lent.take(passive, sink),
            None => Queues::create(passive, &this.device, this.port, this.interface, &sink),
        }?;
        if let Err(queues) = cell.fill(queues).or_bug("a new cell refuses its queues") {
            this.dispose_of(passive, queues);
            return Err(Status::Error);
        }
        this.armed.store(false, SeqCst);
        this.queues.with(|slot| *slot = Some(cell));
        Dpc::schedule(this);
        Ok(())
    }

    fn take_down(&self, passive: Passive) {
        let Some(cell) = self.queues.with(Option::take) else { return };
        if let Some(queues) = cell.take(passive).or_bug("a special QP is destroyed twice") {
            self.dispose_of(passive, queues);
        }
    }

    fn dispose_of(&self, passive: Passive, queues: Queues) {
        match &self.lent {
            Some(lent) => lent.give_back(passive, queues),
            None => queues.destroy(passive),
        }
    }

    pub(super) fn number(&self) -> u32 {
        self.lent.as_ref().map_or(self.interface.qp(), |lent| lent.number)
    }

    /// The QP's attributes. It is `ResourceBusy` while a failed QP is being replaced.
    pub(super) fn query(&self, passive: Passive) -> Result<QpAttr> {
        self.with_queues(|queues| queues.ok_or(Status::ResourceBusy)?.query(passive))
    }

    /// Closes every agent, and destroys the QP.
    pub(super) fn stop(this: &Arc<Self>, passive: Passive) {
        *this.stopped.lock(passive) = true;
        this.restart_timer.close();
        this.registry.close();
        while let Some(agent) = this.registry.first() {
            agent.close(passive);
        }
        this.take_down(passive);
        // Local MADs that were waiting for room in the send queue can now drain.
        this.thread.queue(this);
    }

    /// Has the QP replaced. The agents stay, and retry what is lost meanwhile.
    pub(super) fn request_restart(this: &Arc<Self>) {
        if !this.broken.swap(true, SeqCst) {
            this.thread.queue(this);
        }
    }

    fn restart(this: &Arc<Self>, passive: Passive) {
        let stopped = this.stopped.lock(passive);
        if *stopped {
            return;
        }
        this.take_down(passive);
        this.broken.store(false, SeqCst);
        let result = Self::bring_up(this, passive);
        trace_error!(
            AL_DBG_ERROR,
            "QP{} of port {} of adapter {:016x} has failed; its restart gives {}",
            this.number(),
            this.port.get(),
            this.device.guid().get(),
            result.map_or_else(Status::name, |()| "IB_SUCCESS")
        );
        if result.is_err() {
            Timer::start(this, RESTART_DELAY);
            Dpc::schedule(this);
        }
    }

    /// Runs `action` on the QP, or on none while that is being replaced.
    pub(super) fn with_queues<R>(&self, action: impl FnOnce(Option<&Queues>) -> R) -> R {
        let cell = self.queues.with(|slot| slot.clone());
        action(cell.as_ref().and_then(|cell| cell.acquire()).as_deref())
    }

    /// Reads the port's attributes, as PnP last reported them.
    pub(super) fn with_port<R>(&self, read: impl FnOnce(&PortInfo) -> R) -> Option<R> {
        let attributes = self.device.attributes();
        let port = attributes.port(self.port).or_bug("an adapter has lost a port").ok()?;
        Some(read(port))
    }

    /// Serves one completion, or arms the CQ, and says whether there was anything to do.
    #[inline(never)]
    fn complete(this: &Arc<Self>, queues: Option<&Queues>) -> bool {
        let Some(queues) = queues else { return false };
        match queues.poll() {
            Some(Completion::Received(Ok(incoming))) => Self::dispatch(this, incoming),
            Some(Completion::Received(Err(cause))) => this.discard(cause),
            Some(Completion::Sent(wr, status)) => {
                if let Some(wr) = &wr {
                    SendWr::packet_done(wr, status);
                }
                if status != CompletionStatus::Success {
                    Self::request_restart(this);
                } else if !this.local.is_empty() {
                    this.thread.queue(this);
                }
            }
            Some(Completion::Broken) => {
                Self::request_restart(this);
                return false;
            }
            // An entry may slip in before the arming, so one more poll follows it.
            None if !this.armed.swap(true, SeqCst) => {
                if queues.arm().is_err() {
                    Self::request_restart(this);
                }
            }
            None => return false,
        }
        true
    }

    /// Counts a datagram that reaches nobody.
    pub(super) fn discard(&self, cause: DropCause) {
        let count = self.counter(cause).map_or(0, |count| count.fetch_add(1, Relaxed) + 1);
        let (qp, port, why) = (self.number(), self.port.get(), cause.name());
        trace_info!(
            AL_DBG_SMI,
            "QP{} of port {} drops a MAD: {} ({} so far)",
            qp,
            port,
            why,
            count
        );
    }

    pub(super) fn dropped(&self, cause: DropCause) -> u64 {
        self.counter(cause).map_or(0, |count| count.load(Relaxed))
    }

    fn counter(&self, cause: DropCause) -> Option<&AtomicU64> {
        self.dropped.get(usize::from(cause.to_raw())).or_bug("a cause of drops has no counter")
    }
}

pub(super) fn trace_packet(direction: &'static str, header: &Header, lid: u16) {
    let (kind, id) =
        (u16::from_be_bytes([header.class.0, header.method.0]), header.transaction_id.get());
    trace_verbose!(
        AL_DBG_MAD,
        "class and method {:04x}, TID {:#x} {} LID {:#x}",
        kind,
        id,
        direction,
        lid
    );
}

impl Deferred for SpecialQp {
    const NAME: &'static str = "MAD queues";

    fn dpc(&self) -> &Dpc {
        &self.dpc
    }

    fn step(this: &Arc<Self>) -> Progress {
        // A request causes two completions, of its send and of its response, so polling goes first twice as often.
        let send_first = this.steps.fetch_add(1, Relaxed).is_multiple_of(3);
        let busy = this.with_queues(|queues| {
            (send_first && Self::transmit(this, queues))
                || Self::complete(this, queues)
                || (!send_first && Self::transmit(this, queues))
        });
        if busy { Progress::More } else { Progress::Done }
    }
}

impl Work for SpecialQp {
    fn work_item(&self) -> &WorkItem {
        &self.item
    }

    fn run(this: &Arc<Self>, passive: Passive) {
        if this.broken.load(SeqCst) {
            Self::restart(this, passive);
        }
        // One at a time, so that all ports take turns on the thread.
        if Self::process_local(this, passive) {
            this.thread.queue(this);
        }
    }
}

impl Timeout for SpecialQp {
    const NAME: &'static str = "MAD QP restart";

    fn timer(&self) -> &Timer {
        &self.restart_timer
    }

    fn step(this: &Arc<Self>) -> Progress {
        Self::request_restart(this);
        Progress::Done
    }
}

struct Sink(Arc<SpecialQp>);

impl EventSink for Sink {
    fn event(&self, event: AsyncEvent) {
        if !matches!(event.code, EventCode::QpComm | EventCode::SqDrained) {
            SpecialQp::request_restart(&self.0);
        }
    }

    fn completion(&self) {
        self.0.armed.store(false, SeqCst);
        Dpc::schedule(&self.0);
    }
}
