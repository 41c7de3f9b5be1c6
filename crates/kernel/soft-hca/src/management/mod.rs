//! The agents of every port and of the switch, and the built-in subnet manager. All of it runs at passive level,
//! under one mutex.

mod administrator;
mod agent;
mod inbox;
mod manager;
mod performance;
mod port;
mod routing;
mod switch_agent;

use complib_kmode::mem::{AllocError, Arc, Box};
use complib_kmode::sync::{Mutex, Once};
use complib_kmode::{OrBug, Passive, Progress, Timeout, Timer, Work, WorkItem, Worker};
use iba::mad::smp::SwitchInfo;
use soft_transport::Packet;
use verbs::{AsyncEvent, EventCode};

pub use agent::{DEVICE_ID, REVISION};

use crate::TAG;
use crate::config::Config;
use crate::limits::{MAX_ADAPTERS, MAX_PORTS};
use crate::network::{LinkId, PerLink};
use crate::subnet::Subnet;
use administrator::Administrator;
use inbox::{INBOX_DEPTH, Inbox, ReceivedMad};
use port::Cable;

/// The switch's own port and one for each cable.
const MAX_LINKS: usize = MAX_ADAPTERS as usize * MAX_PORTS as usize + 1;

/// The events of a port, in the order in which they are raised.
const PORT_EVENTS: [EventCode; 7] = [
    EventCode::PortDown,
    EventCode::LidChange,
    EventCode::GidChange,
    EventCode::PkeyChange,
    EventCode::SmChange,
    EventCode::PortActive,
    EventCode::ClientReregister,
];

pub struct Management {
    state: Mutex<State>,
    inbox: Inbox,
    worker: Once<Worker>,
    work: WorkItem,
    /// Wakes the worker when the administrator has segments or reports to send again.
    timer: Timer<Management>,
}

/// Who sent a datagram to the switch.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Sender {
    link: LinkId,
    lid: u16,
    qp: u32,
    service_level: u8,
}

struct State {
    cables: PerLink<Cable>,
    switch: SwitchInfo,
    /// Present if the built-in manager runs.
    administrator: Option<Administrator>,
    /// A port has changed since packets were last told.
    changed: bool,
    /// A link has come or gone, and the subnet manager has not been told.
    trap_due: bool,
    /// The transaction ID of the last trap.
    traps: u32,
}

/// The management state, locked.
pub struct Agents<'a> {
    subnet: &'a Arc<Subnet>,
    state: &'a mut State,
}

impl Management {
    #[inline(never)]
    pub fn new(config: &Config) -> Result<Box<Self>, AllocError> {
        let state = State {
            cables: PerLink::new(config.cables(), Cable::new)?,
            switch: switch_agent::initial_info(),
            administrator: config.subnet_manager.then(Administrator::new).transpose()?,
            changed: false,
            trap_due: false,
            traps: 0,
        };
        Box::try_new(
            TAG,
            Self {
                state: Mutex::new(state),
                inbox: Inbox::new()?,
                work: WorkItem::new(),
                timer: Timer::new(),
                worker: Once::new(),
            },
        )
    }

    /// Starts the switch's thread, which [`Self::stop`] must end.
    pub fn start(&self, passive: Passive) -> Result<(), AllocError> {
        self.worker.set(Worker::start(passive, "software switch", 1)?).map_err(|_| AllocError)
    }

    pub fn stop(&self, passive: Passive) {
        self.timer.close();
        if let Some(worker) = self.worker.get() {
            worker.stop(passive);
        }
    }

    fn wake(subnet: &Arc<Subnet>) {
        if let Some(worker) = subnet.management.worker.get() {
            worker.queue(subnet);
        }
    }

    /// Takes a packet for the switch's own port, calling `taken` before anything can answer it.
    /// Says `false` if there is no room.
    pub fn offer(
        subnet: &Arc<Subnet>,
        link: LinkId,
        packet: &Packet<'_>,
        taken: impl FnOnce() + Send,
    ) -> bool {
        let Some(received) = ReceivedMad::new(subnet, link, packet) else {
            subnet.count_ignored(link);
            taken();
            return true;
        };
        let is_taken = subnet.management.inbox.push(received, taken);
        Self::wake(subnet);
        is_taken
    }
}

/// Runs `section` on the agents, puts its changes into effect, and then raises their events.
pub fn manage<R>(
    subnet: &Arc<Subnet>,
    passive: Passive,
    section: impl FnOnce(&mut Agents<'_>) -> R,
) -> R {
    let mut events = [0; MAX_LINKS];
    let result = {
        let mut agents = Agents { subnet, state: &mut subnet.management.state.lock(passive) };
        let result = section(&mut agents);
        agents.publish_changes();
        agents.report_port_events();
        for (cable, events) in agents.state.cables.iter_mut().zip(&mut events) {
            *events = core::mem::take(&mut cable.events);
        }
        result
    };
    for (link, events) in subnet.switch.ports().zip(events).filter(|(_, events)| *events != 0) {
        let Some((adapter, port)) = subnet.config.end_of(link) else { continue };
        let Some(sink) = subnet.sink(adapter) else { continue };
        for code in PORT_EVENTS.into_iter().filter(|&code| events & event_bit(code) != 0) {
            sink.raise(AsyncEvent { port: Some(port), ..code.into() });
        }
    }
    result
}

/// The bit of a port event in [`Cable::events`].
fn event_bit(code: EventCode) -> u8 {
    let bit = PORT_EVENTS.iter().position(|&event| event == code);
    bit.or_bug("an event is not a port's").map_or(0, |bit| 1 << bit)
}

impl Agents<'_> {
    /// Makes packets follow the ports as they now are. This precedes an answer, which may cause traffic at once.
    fn publish_changes(&mut self) {
        if !self.state.changed {
            return;
        }
        if self.state.administrator.is_some() {
            self.sweep();
        }
        for (link, cable) in self.subnet.switch.ports().zip(self.state.cables.iter()) {
            self.subnet.switch.link(link).publish(&cable.end.info, &cable.switch_port.info);
        }
        if core::mem::take(&mut self.state.trap_due) {
            self.send_link_trap();
        }
        self.state.changed = false;
    }
}

impl Work for Subnet {
    fn work_item(&self) -> &WorkItem {
        &self.management.work
    }

    fn run(this: &Arc<Self>, passive: Passive) {
        // A request made during a run causes another, so each run may stop after one inbox.
        for _ in 0..INBOX_DEPTH {
            let Some(mut received) = this.management.inbox.pop(this) else { break };
            manage(this, passive, |agents| agents.process_mad(received.sender, &mut received.mad));
        }
        if let Some(delay) = manage(this, passive, |agents| agents.resend()) {
            Timer::<Management>::start(this, delay);
        }
    }
}

impl Timeout<Management> for Subnet {
    const NAME: &'static str = "soft-hca resend";

    fn timer(&self) -> &Timer<Management> {
        &self.management.timer
    }

    fn step(this: &Arc<Self>) -> Progress {
        Management::wake(this);
        Progress::Done
    }
}
