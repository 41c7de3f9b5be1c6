//! Decides when an adapter's subnets are swept, and hands the findings to the PnP thread.
//!
//! An adapter is swept only for someone who wants to know: its observer, or a PnP registration.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32};
use core::time::Duration;

use complib_kmode::mem::{Arc, Vec};
use complib_kmode::sync::{Once, SpinLock};
use complib_kmode::trace::{AL_DBG_ERROR, AL_DBG_PNP};
use complib_kmode::{
    Passive, Progress, Timeout, Timer, Work, WorkItem, Worker, bug_on, trace_error, trace_warn,
};
use verbs::{LinkState, OrNoMemory, PortInfo, Result, Status};

use super::inventory::Inventory;
use super::sweep::sweep;
use super::{TAG, Unit};
use crate::mad::Retry;
use crate::pnp::Pnp;
use crate::{AccessLayer, Device};

/// Of the delay, while sweeps fail.
const MAX_DOUBLINGS: u32 = 7;

/// When the subnets are swept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sweeps {
    /// No unit is ever found.
    Never,
    /// After a change of a port or of a local controller, a first registration or a rescan.
    OnDemand,
    /// Also this long after the last sweep.
    Every(Duration),
}

/// The settings of discovery.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// When.
    pub sweeps: Sweeps,
    /// For each request.
    pub retry: Retry,
    /// Before a sweep, so that the events of one change gather.
    pub delay: Duration,
}

impl Default for Config {
    fn default() -> Self {
        let delay = Duration::from_millis(250);
        Self { sweeps: Sweeps::OnDemand, retry: Retry::new(delay, 4), delay }
    }
}

/// Hears of an adapter's units after each sweep, on the PnP thread. It is not told of the adapter's removal.
pub trait UnitObserver: Send + Sync {
    /// These are all the units of the adapter. After an error the adapter is swept again.
    fn found(&self, passive: Passive, device: &Device, units: &[Arc<Unit>]) -> Result<()>;
}

pub(crate) type Units = Option<Arc<Vec<Arc<Unit>>>>;

/// One adapter's part.
pub(crate) struct Findings {
    due: AtomicBool,
    /// What the last sweep found. Only the sweeps' thread writes it.
    latest: SpinLock<Units>,
    /// What a later sweep has found, if that lacked a controller. Only the sweeps' thread uses it.
    doubted: SpinLock<Units>,
    /// Whether the PnP thread has yet to see that.
    is_new: AtomicBool,
    /// What the registrations have been told. Only the PnP thread uses it.
    pub(crate) reported: SpinLock<Units>,
    pub(crate) observer: Once<Arc<dyn UnitObserver>>,
}

impl Findings {
    pub(crate) const fn new() -> Self {
        Self {
            due: AtomicBool::new(false),
            latest: SpinLock::new(None),
            doubted: SpinLock::new(None),
            is_new: AtomicBool::new(false),
            reported: SpinLock::new(None),
            observer: Once::new(),
        }
    }

    /// Whether each controller that `found` lacks was missing from the sweep before too. One lost answer must not
    /// take a disk away.
    fn confirm(&self, found: &Arc<Vec<Arc<Unit>>>) -> bool {
        let has = |units: &[Arc<Unit>], guid| units.iter().any(|unit| unit.has(guid));
        let (latest, doubted) =
            (self.latest.with(|it| it.clone()), self.doubted.with(Option::take));
        let is_confirmed = (latest.iter().flat_map(|units| units.iter()))
            .flat_map(|unit| unit.controllers.iter())
            .all(|it| {
                has(found, it.guid) || doubted.as_ref().is_some_and(|units| !has(units, it.guid))
            });
        if !is_confirmed {
            self.doubted.with(|place| *place = Some(found.clone()));
        }
        is_confirmed
    }

    pub(crate) fn take_new(&self) -> Units {
        self.is_new.swap(false, SeqCst).then(|| self.latest.with(|latest| latest.clone()))?
    }
}

pub(crate) struct Discovery {
    config: Config,
    /// From the start to the stop, which ends the cycle of references.
    layer: SpinLock<Option<Arc<AccessLayer>>>,
    /// There is none if nothing is ever swept.
    thread: Option<Worker>,
    item: WorkItem,
    timer: Timer,
    /// The PnP registrations of the two classes.
    pub(crate) listeners: AtomicU32,
    all_due: AtomicBool,
    failures: AtomicU32,
}

impl Discovery {
    pub(crate) fn try_new(config: Config, thread: Option<Worker>) -> Result<Arc<Self>> {
        let discovery = Self {
            config,
            layer: SpinLock::new(None),
            thread,
            item: WorkItem::new(),
            timer: Timer::new(),
            listeners: AtomicU32::new(0),
            all_due: AtomicBool::new(false),
            failures: AtomicU32::new(0),
        };
        Arc::try_new(TAG, discovery).or_no_memory()
    }

    pub(crate) fn start(&self, layer: &Arc<AccessLayer>) {
        self.layer.with(|place| *place = self.thread.is_some().then(|| layer.clone()));
    }

    pub(crate) fn stop(&self, passive: Passive) {
        self.timer.close();
        self.thread.as_ref().inspect(|thread| thread.stop(passive));
        drop(self.layer.with(Option::take));
    }

    fn is_wanted(&self, device: &Device) -> bool {
        self.config.sweeps != Sweeps::Never
            && (self.listeners.load(SeqCst) != 0 || device.findings.observer.get().is_some())
    }

    /// Has one adapter swept soon.
    pub(crate) fn request(this: &Arc<Self>, device: &Device) {
        if this.is_wanted(device) {
            device.findings.due.store(true, SeqCst);
            Timer::trim(this, this.config.delay);
        }
    }

    /// Has those swept whose findings nobody has kept up to date. So no process can make a real subnet be swept.
    pub(crate) fn request_unobserved(this: &Arc<Self>, passive: Passive, layer: &AccessLayer) {
        layer.find_device(passive, |device| {
            device.findings.observer.get().is_none().then(|| Self::request(this, device));
            None::<()>
        });
    }

    /// Has all adapters swept soon. This works at dispatch level.
    pub(crate) fn request_all(this: &Arc<Self>) {
        if this.config.sweeps != Sweeps::Never {
            this.all_due.store(true, SeqCst);
            Timer::trim(this, this.config.delay);
        }
    }

    /// First forgets the paths of ports that are down, so that their users need not wait for the other ports' sweeps.
    fn update(&self, passive: Passive, layer: &AccessLayer, device: &Arc<Device>) -> Result<()> {
        let (attributes, findings) = (device.attributes(), &device.findings);
        let is_active = |port: &&PortInfo| port.attr.link_state >= LinkState::Active;
        let active = || attributes.ports.iter().filter(is_active);
        let old = findings.latest.with(|latest| latest.clone());
        let old = || old.iter().flat_map(|units| units.iter());
        let keep = |inventory: &mut Inventory, port: &PortInfo| {
            old().try_for_each(|unit| inventory.add(unit, port.attr.guid))
        };
        let publish = |units| {
            drop(findings.latest.with(|latest| latest.replace(units)));
            findings.is_new.store(true, SeqCst);
            Pnp::wake(&layer.pnp);
        };
        let mut paths = old().flat_map(|unit| unit.paths.iter());
        if paths.any(|path| !active().any(|port| port.attr.guid == path.port)) {
            let mut inventory = Inventory::new();
            active().try_for_each(|port| keep(&mut inventory, port))?;
            publish(inventory.finish()?);
        }
        let (mut inventory, mut result, mut has_news) = (Inventory::new(), Ok(()), false);
        for info in active() {
            let port = layer.mad_port(info.attr.guid).filter(|it| Arc::ptr_eq(&it.device, device));
            let Some(port) = port else { return Ok(()) };
            match sweep(passive, &port, info, self.config.retry, &mut inventory) {
                Ok(()) => has_news = true,
                // A subnet whose administrator is away for a moment still has its disks.
                Err(status @ (Status::Timeout | Status::RemoteError | Status::Overflow)) => {
                    keep(&mut inventory, info)?;
                    result = Err(status);
                }
                Err(status) => return Err(status),
            }
        }
        if inventory.is_cut {
            trace_error!(
                AL_DBG_ERROR,
                "adapter {:016x} reaches too many I/O units or controllers; some are left out",
                device.guid().get()
            );
        }
        if has_news {
            let found = Some(inventory.finish()?).filter(|found| findings.confirm(found));
            publish(found.ok_or(Status::NotFound)?);
        }
        result
    }
}

impl Timeout for Discovery {
    const NAME: &'static str = "I/O unit sweep";

    fn timer(&self) -> &Timer {
        &self.timer
    }

    fn step(this: &Arc<Self>) -> Progress {
        this.thread.as_ref().inspect(|thread| _ = thread.queue(this));
        Progress::Done
    }
}

impl Work for Discovery {
    fn work_item(&self) -> &WorkItem {
        &self.item
    }

    fn run(this: &Arc<Self>, passive: Passive) {
        let Some(layer) = this.layer.with(|layer| layer.clone()) else { return };
        let is_periodic = matches!(this.config.sweeps, Sweeps::Every(_));
        if this.all_due.swap(false, SeqCst) || is_periodic {
            layer.find_device(passive, |device| {
                device.findings.due.fetch_or(this.is_wanted(device), SeqCst);
                None::<()>
            });
        }
        // The list may change between two sweeps, so each adapter is looked up anew, in the order of the GUIDs.
        let (mut after, mut has_failed, mut is_wanted) = (0, false, false);
        while let Some(device) = next_device(passive, &layer, after) {
            after = device.guid().get();
            is_wanted |= this.is_wanted(&device);
            if device.findings.due.swap(false, SeqCst)
                && this.is_wanted(&device)
                && let Err(status) = this.update(passive, &layer, &device)
            {
                let name = status.name();
                trace_warn!(AL_DBG_PNP, "the sweep of adapter {:016x} gives {}", after, name);
                device.findings.due.store(true, SeqCst);
                has_failed = true;
            }
        }
        let failures = if has_failed { this.failures.load(Relaxed) + 1 } else { 0 };
        this.failures.store(failures.min(MAX_DOUBLINGS), Relaxed);
        if has_failed {
            Timer::trim(this, this.config.delay.saturating_mul(1 << failures.min(MAX_DOUBLINGS)));
        }
        if let (Sweeps::Every(interval), true) = (this.config.sweeps, is_wanted) {
            Timer::trim(this, interval);
        }
    }
}

fn next_device(passive: Passive, layer: &AccessLayer, after: u64) -> Option<Arc<Device>> {
    let mut next: Option<Arc<Device>> = None;
    layer.find_device(passive, |device| {
        let guid = device.guid().get();
        if guid > after && next.as_ref().is_none_or(|next| guid < next.guid().get()) {
            next = Some(device.clone());
        }
        None::<()>
    });
    next
}

impl AccessLayer {
    /// Has `observer` told of the units that `device` reaches, until that is removed.
    pub fn observe_units(&self, device: &Device, observer: Arc<dyn UnitObserver>) {
        bug_on!(device.findings.observer.set(observer).is_err(), "units have two observers");
        Discovery::request(&self.pnp.discovery, device);
    }

    /// Looks for I/O units soon, on every adapter where someone wants to know.
    pub fn rescan_units(&self) {
        Discovery::request_all(&self.pnp.discovery);
    }
}
