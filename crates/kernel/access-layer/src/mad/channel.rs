//! One special QP, shared by agents.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use core::time::Duration;

use complib_kmode::list::{ListArc, QList};
use complib_kmode::map::QMap;
use complib_kmode::mem::{Arc, Vec};
use complib_kmode::sync::{Mutex, Rundown, SpinLock};
use complib_kmode::trace::{AL_DBG_ERROR, AL_DBG_MAD, AL_DBG_SMI};
use complib_kmode::{Deferred, Dpc, Passive, Progress, Timeout, Timer, Work, WorkItem};
use complib_kmode::{trace_error, trace_info, trace_verbose, unsize};
use iba::mad::{BASE_VERSION, Class, Header, Mad};
use verbs::{
    AsyncEvent, CaFeatures, CompletionStatus, EventCode, EventSink, OrNoMemory, PortInfo,
    PortNumber, Result, Status,
};

use super::agent::{ById, Turn};
use super::local::Errands;
use super::queues::{Completion, Queues};
use super::route::{self, Way};
use super::send::Request;
use super::{Address, Agent, Claim, Incoming, Interface, TAG};
use crate::Device;
use crate::thread::Thread;

/// Claims are searched under the lock.
const MAX_CLAIMS: usize = 256;
const RESTART_DELAY: Duration = Duration::from_secs(1);

pub(super) struct Channel {
    pub(super) device: Arc<Device>,
    pub(super) port: PortNumber,
    pub(super) interface: Interface,
    pub(super) thread: Arc<Thread>,
    pub(super) errands: Errands,
    state: SpinLock<State>,
    /// Orders restarts and the stop, and says whether that has come.
    stopped: Mutex<bool>,
    broken: AtomicBool,
    armed: AtomicBool,
    steps: AtomicU32,
    dropped: AtomicU64,
    dpc: Dpc,
    item: WorkItem,
    restart_timer: Timer,
}

struct State {
    queues: Option<Arc<Rundown<Queues>>>,
    agents: QMap<ById>,
    claims: Vec<(Claim, Arc<Agent>)>,
    /// The agents that have a packet to send, which each get one turn in a round.
    turns: QList<Turn>,
    open: bool,
}

impl Channel {
    /// Brings the QP up. [`stop`](Self::stop) must follow.
    pub(super) fn start(
        passive: Passive,
        device: &Arc<Device>,
        port: PortNumber,
        interface: Interface,
        thread: &Arc<Thread>,
    ) -> Result<Arc<Self>> {
        let state = State {
            queues: None,
            agents: QMap::try_new(TAG).or_no_memory()?,
            claims: Vec::new(TAG),
            turns: QList::try_new(TAG).or_no_memory()?,
            open: true,
        };
        let channel = Self {
            device: device.clone(),
            port,
            interface,
            thread: thread.clone(),
            errands: Errands::new(),
            state: SpinLock::new(state),
            stopped: Mutex::new(false),
            broken: AtomicBool::new(false),
            armed: AtomicBool::new(false),
            steps: AtomicU32::new(0),
            dropped: AtomicU64::new(0),
            dpc: Dpc::new(),
            item: WorkItem::new(),
            restart_timer: Timer::new(),
        };
        let channel = Arc::try_new(TAG, channel).or_no_memory()?;
        let mut stopped = channel.stopped.lock(passive);
        Self::bring_up(&channel, passive).inspect_err(|_| *stopped = true)?;
        drop(stopped);
        Ok(channel)
    }

    fn bring_up(this: &Arc<Self>, passive: Passive) -> Result<()> {
        let cell = Arc::try_new(TAG, Rundown::empty()).or_no_memory()?;
        let sink = Arc::try_new(TAG, Sink(this.clone())).or_no_memory()?;
        let sink = unsize!(sink => dyn EventSink);
        drop(cell.fill(Queues::create(passive, &this.device, this.port, this.interface, &sink)?));
        this.armed.store(false, SeqCst);
        this.state.with(|state| state.queues = Some(cell));
        Dpc::schedule(this);
        Ok(())
    }

    fn take_down(&self, passive: Passive) {
        let cell = self.state.with(|state| state.queues.take());
        if let Some(queues) = cell.and_then(|cell| cell.take(passive)) {
            queues.destroy(passive);
        }
    }

    /// Closes every agent, and destroys the QP.
    pub(super) fn stop(this: &Arc<Self>, passive: Passive) {
        *this.stopped.lock(passive) = true;
        this.restart_timer.close();
        this.state.with(|state| state.open = false);
        while let Some(agent) = this.state.with(|state| state.agents.head().map(|it| it.to_arc())) {
            agent.close(passive);
        }
        this.take_down(passive);
        // Errands that were waiting for room can now run out.
        this.thread.queue(this);
    }

    /// Has the QP replaced. The agents stay, and retry what is lost meanwhile.
    fn break_down(this: &Arc<Self>) {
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
            this.interface.qp(),
            this.port.get(),
            this.device.guid().get(),
            result.map_or_else(Status::name, |()| "IB_SUCCESS")
        );
        if result.is_err() {
            Timer::start(this, RESTART_DELAY);
            Dpc::schedule(this);
        }
    }

    pub(super) fn add(&self, agent: &Arc<Agent>, claim: Option<Claim>) -> Result<()> {
        self.state.with(|state| {
            if !state.open {
                return Err(Status::InvalidState);
            }
            if let Some(claim) = &claim {
                if state.claims.iter().any(|(other, _)| other.overlaps(claim)) {
                    return Err(Status::ResourceBusy);
                }
                if state.claims.len() == MAX_CLAIMS {
                    return Err(Status::InsufficientResources);
                }
                state.claims.try_reserve(1).or_no_memory()?;
            }
            let entry = ListArc::claim(agent.clone()).map_err(|_| Status::InvalidState)?;
            state
                .agents
                .insert(agent.id.into(), entry)
                .map_err(|_| Status::InsufficientResources)?;
            claim.inspect(|claim| drop(state.claims.push_within_capacity((*claim, agent.clone()))));
            Ok(())
        })
    }

    pub(super) fn remove(&self, agent: &Agent) {
        self.state.with(|state| {
            state.agents.remove_item(agent);
            state.turns.remove_item(agent);
            state.claims.retain(|(_, owner)| owner.id != agent.id);
        });
    }

    /// Gives an agent that has not been removed a turn at sending.
    pub(super) fn ask_turn(agent: &Arc<Agent>) {
        let channel = &agent.channel;
        channel.state.with(|state| state.agents.key(agent).map(|_| state.turns.claim_tail(agent)));
        Dpc::schedule(channel);
    }

    /// Runs `action` on the QP, or on none while that is being replaced.
    pub(super) fn with_queues<R>(&self, action: impl FnOnce(Option<&Queues>) -> R) -> R {
        let cell = self.state.with(|state| state.queues.clone());
        action(cell.as_ref().and_then(|cell| cell.acquire()).as_deref())
    }

    /// Reads the port's attributes, as PnP last reported them.
    pub(super) fn with_port<R>(&self, read: impl FnOnce(&PortInfo) -> Option<R>) -> Option<R> {
        read(self.device.attributes().port(self.port).ok()?)
    }

    /// This QP's peer on the subnet manager's port.
    pub(super) fn manager(&self) -> Option<Address> {
        self.with_port(|port| {
            let address = match (self.interface, port.attr.sm_lid) {
                (_, 0) => return None,
                (Interface::Subnet, lid) => Address::subnet(lid),
                (Interface::General, lid) => Address::general(lid),
            };
            // The manager is in the default partition, which need not be the table's first.
            let default = port.pkeys.iter().take(256).position(|pkey| pkey & 0x7FFF == 0x7FFF);
            Some(Address {
                sl: port.attr.sm_sl,
                pkey_index: default.unwrap_or(0) as u16,
                ..address
            })
        })
    }

    pub(super) fn way(&self, mad: &mut Mad, to: &Address) -> Option<Way> {
        let hardware_agents = self.device.limits().features.contains(CaFeatures::HW_AGENTS);
        self.with_port(|port| route::leave(mad, to, &port.attr, hardware_agents))
    }

    /// Sends one packet, if there is one and it fits.
    #[inline(never)]
    fn transmit(this: &Arc<Self>, queues: Option<&Queues>) -> bool {
        if !queues.is_none_or(Queues::has_room_for_client) || !this.errands.has_room_for_client() {
            return false;
        }
        let Some(agent) = this.state.with(|state| state.turns.remove_head().map(ListArc::into_arc))
        else {
            return false;
        };
        let mut mad = Mad::default();
        if let Some((to, request)) = Agent::next_packet(&agent, &mut mad) {
            let posted = to
                .ok_or(CompletionStatus::WrFlushedErr)
                .and_then(|to| Self::post(this, queues, &mut mad, to, request.as_ref()));
            if let (Err(status), Some(request)) = (posted, &request) {
                Request::left(request, status);
            }
        }
        true
    }

    /// Starts a packet on its way. After `Ok`, `request` hears when it has left.
    pub(super) fn post(
        this: &Arc<Self>,
        queues: Option<&Queues>,
        mad: &mut Mad,
        to: Address,
        request: Option<&Arc<Request>>,
    ) -> Result<(), CompletionStatus> {
        trace_packet("to", &mad.header, to.lid);
        let posted = match this.way(mad, &to).ok_or(CompletionStatus::LocalOpErr)? {
            Way::Local => Self::loop_back(this, mad, &to, request),
            Way::Link(lid) => queues.ok_or(CompletionStatus::WrFlushedErr)?.post(
                mad,
                &Address { lid, ..to },
                request,
            ),
        };
        posted.map_err(|status| match status {
            Status::InvalidQpState => {
                Self::break_down(this);
                CompletionStatus::WrFlushedErr
            }
            Status::InsufficientMemory | Status::InsufficientResources => {
                CompletionStatus::WrFlushedErr
            }
            _ => CompletionStatus::LocalOpErr,
        })
    }

    /// Serves one completion, or arms the CQ, and says whether there was anything to do.
    #[inline(never)]
    fn complete(this: &Arc<Self>, queues: Option<&Queues>) -> bool {
        let Some(queues) = queues else { return false };
        match queues.poll() {
            Some(Completion::Received(Ok(incoming))) => Self::arrive(this, incoming),
            Some(Completion::Received(Err(reason))) => this.discard(reason),
            Some(Completion::Sent(request, status)) => {
                request.inspect(|request| Request::left(request, status));
                if status != CompletionStatus::Success {
                    Self::break_down(this);
                } else if this.errands.is_waiting() {
                    this.thread.queue(this);
                }
            }
            Some(Completion::Broken) => {
                Self::break_down(this);
                return false;
            }
            // An entry may slip in before the arming, so one more poll follows it.
            None if !this.armed.swap(true, SeqCst) => {
                queues.arm().unwrap_or_else(|_| Self::break_down(this));
            }
            None => return false,
        }
        true
    }

    fn arrive(this: &Arc<Self>, mut incoming: Incoming) {
        let header = incoming.mad().header;
        trace_packet("from", &header, incoming.source.remote_lid);
        if Interface::of(header.class) != this.interface {
            return this.discard("its class belongs to the other QP");
        }
        if header.class == Class::SUBNET_DIRECTED
            && incoming.message.edit(|mad| route::arrive(mad.view_mut(), this.port.get()))
                != Some(true)
        {
            return this.discard("its directed route does not end here");
        }
        if incoming.source.forward || this.is_for_adapter(&header) {
            Self::ask_adapter(this, incoming);
        } else {
            this.deliver(incoming);
        }
    }

    /// The adapter's agents come first in their own classes. A service may take over the others.
    pub(super) fn is_for_adapter(&self, header: &Header) -> bool {
        route::is_for_adapter(header)
            && (header.class.is_subnet()
                || header.class == Class::PERFORMANCE
                || self.owner(header).is_none())
    }

    fn owner(&self, header: &Header) -> Option<Arc<Agent>> {
        self.state.with(|state| {
            if route::is_routed_back(header) {
                return state.agents.get(header.transaction_id.get() >> 32).map(|it| it.to_arc());
            }
            state.claims.iter().find(|(claim, _)| claim.covers(header)).map(|(_, it)| it.clone())
        })
    }

    /// Hands a datagram to the agent that it is for.
    pub(super) fn deliver(&self, incoming: Incoming) {
        let header = &incoming.mad().header;
        if header.base_version != BASE_VERSION {
            return self.discard("its base version is unknown");
        }
        match self.owner(header) {
            Some(agent) => Agent::receive(&agent, incoming),
            None => self.discard("no service has asked for it"),
        }
    }

    /// Counts a datagram that reaches nobody.
    pub(super) fn discard(&self, reason: &'static str) {
        let count = self.dropped.fetch_add(1, Relaxed) + 1;
        let (qp, port) = (self.interface.qp(), self.port.get());
        trace_info!(AL_DBG_SMI, "QP{} of port {} drops MAD number {}: {}", qp, port, count, reason);
    }

    pub(super) fn dropped(&self) -> u64 {
        self.dropped.load(Relaxed)
    }
}

fn trace_packet(direction: &'static str, header: &Header, lid: u16) {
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

impl Deferred for Channel {
    const NAME: &'static str = "MAD queues";

    fn dpc(&self) -> &Dpc {
        &self.dpc
    }

    fn step(this: &Arc<Self>) -> Progress {
        // A request causes two completions, so those go first twice as often.
        let send_first = this.steps.fetch_add(1, Relaxed).is_multiple_of(3);
        let busy = this.with_queues(|queues| {
            (send_first && Self::transmit(this, queues))
                || Self::complete(this, queues)
                || (!send_first && Self::transmit(this, queues))
        });
        if busy { Progress::More } else { Progress::Done }
    }
}

impl Work for Channel {
    fn work_item(&self) -> &WorkItem {
        &self.item
    }

    fn run(this: &Arc<Self>, passive: Passive) {
        if this.broken.load(SeqCst) {
            Self::restart(this, passive);
        }
        // One at a time, so that all ports take turns on the thread.
        if Self::run_errand(this, passive) {
            this.thread.queue(this);
        }
    }
}

impl Timeout for Channel {
    const NAME: &'static str = "MAD QP restart";

    fn timer(&self) -> &Timer {
        &self.restart_timer
    }

    fn step(this: &Arc<Self>) -> Progress {
        Self::break_down(this);
        Progress::Done
    }
}

struct Sink(Arc<Channel>);

impl EventSink for Sink {
    fn event(&self, event: AsyncEvent) {
        if !matches!(event.code, EventCode::QpComm | EventCode::SqDrained) {
            Channel::break_down(&self.0);
        }
    }

    fn completion(&self) {
        self.0.armed.store(false, SeqCst);
        Dpc::schedule(&self.0);
    }
}
