//! The PnP thread. Each pass brings the registrations up to date with the devices.
//!
//! Other threads only set state and wake it, so nothing is queued and a removal needs no memory.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32};
use core::time::Duration;

use complib_kmode::mem::Arc;
use complib_kmode::sync::Event;
use complib_kmode::trace::{AL_DBG_ERROR, AL_DBG_PNP};
use complib_kmode::{Passive, trace_error, trace_info, trace_scope};
use complib_kmode::{Progress, Timeout, Timer, Work, WorkItem, Worker};
use verbs::{Attributes, LinkState, OrNoMemory, PnpEvent, PortNumber, Result, Status};

use super::async_events::PortChanges;
use super::registrations::Registrations;
use super::removal_guard::RemovalGuards;
use super::{Notice, Registration, Subject, TAG, order, units};
use crate::Device;
use crate::ioc::Discovery;
use crate::object::Ref;
use crate::stable_list::StableList;

/// The original's limit.
const MAX_ADAPTERS: usize = 64;

/// A failed query of an adapter is repeated after this time, which doubles with each further failure.
const FIRST_RETRY_MS: u32 = 20;
const LONGEST_RETRY_MS: u32 = 20_000;

pub(crate) struct Pnp {
    item: WorkItem,
    worker: Worker,
    pub(crate) devices: StableList<Arc<Device>>,
    pub(super) registrations: Registrations,
    pub(super) removal_guards: RemovalGuards,
    pub(crate) discovery: Arc<Discovery>,
    poll_timer: Timer,
    poll_interval: Duration,
    poll_due: AtomicBool,
}

/// Whether the registrations have been told of a device's addition, and of its removal.
pub(crate) struct PnpState {
    announced: Event,
    leaving: AtomicBool,
    withdrawn: Event,
    /// The wait after its next failed query. Only the PnP thread uses it.
    retry_ms: AtomicU32,
}

impl PnpState {
    pub(crate) const fn new() -> Self {
        Self {
            announced: Event::new(),
            leaving: AtomicBool::new(false),
            withdrawn: Event::new(),
            retry_ms: AtomicU32::new(FIRST_RETRY_MS),
        }
    }
}

impl Pnp {
    pub(crate) fn try_new(
        worker: Worker,
        poll_interval: Duration,
        discovery: Arc<Discovery>,
    ) -> Result<Arc<Self>> {
        let pnp = Self {
            item: WorkItem::new(),
            worker,
            devices: StableList::new(),
            registrations: Registrations::try_new()?,
            removal_guards: RemovalGuards::new(),
            discovery,
            poll_timer: Timer::new(),
            poll_interval,
            poll_due: AtomicBool::new(false),
        };
        Arc::try_new(TAG, pnp).or_no_memory()
    }

    pub(crate) fn schedule_poll(this: &Arc<Self>) {
        if !this.poll_interval.is_zero() {
            Timer::trim(this, this.poll_interval);
        }
    }

    pub(crate) fn stop(&self, passive: Passive) {
        self.poll_timer.close();
        self.worker.stop(passive);
    }

    pub(crate) fn wake(this: &Arc<Self>) {
        this.worker.queue(this);
    }

    pub(crate) fn announce(this: &Arc<Self>, passive: Passive, device: &Arc<Device>) -> Result<()> {
        this.devices.add_if(passive, device.clone(), |devices| {
            if devices.iter().any(|other| other.shares_guid_with(device)) {
                trace_error!(
                    AL_DBG_ERROR,
                    "adapter {:016x}, or one of its ports, is there already",
                    device.guid().get()
                );
                return Err(Status::InvalidGuid);
            }
            (devices.len() < MAX_ADAPTERS).then_some(()).ok_or(Status::InsufficientResources)
        })?;
        Self::wake(this);
        device.pnp_state.announced.wait(passive);
        Ok(())
    }

    pub(crate) fn withdraw(this: &Arc<Self>, passive: Passive, device: &Device) {
        device.pnp_state.leaving.store(true, SeqCst);
        Self::wake(this);
        device.pnp_state.withdrawn.wait(passive);
        this.removal_guards.wait(passive);
    }

    fn replay_to_new_registrations(&self, passive: Passive) {
        for registration in self.registrations.take_new(passive) {
            self.replay(passive, &registration);
        }
    }

    fn replay(&self, passive: Passive, registration: &Ref<Registration>) {
        let Ok(body) = registration.hold() else { return };
        body.replayed.store(true, Relaxed);
        // Each event takes a hold of its own, so that a destroy need not wait for the whole replay.
        drop(body);
        for device in
            self.devices.walk(passive).filter(|device| device.pnp_state.announced.is_set())
        {
            let attributes = device.attributes();
            notify(passive, registration, PnpEvent::CaAdd, &attributes, None);
            notify_ports(passive, registration, &attributes, order::arrival);
            units::replay(passive, registration, &device);
        }
        if let Ok(body) = registration.hold() {
            if body.interest.complete {
                body.listener.notify(
                    passive,
                    &body,
                    &Notice { event: PnpEvent::RegComplete, subject: None },
                );
            }
            body.listener.replayed(passive, &body);
        }
    }

    fn report_add(&self, passive: Passive, device: &Device) {
        let attributes = device.attributes();
        for client in self.registrations.oldest_first(passive) {
            notify(passive, &client, PnpEvent::CaAdd, &attributes, None);
        }
        for client in self.registrations.oldest_first(passive) {
            notify_ports(passive, &client, &attributes, order::arrival);
        }
        Discovery::request(&self.discovery, device);
        device.pnp_state.announced.set();
    }

    fn report_remove(&self, passive: Passive, device: &Arc<Device>) {
        self.report_units(passive, device, None);
        let attributes = device.attributes();
        for client in self.registrations.newest_first(passive) {
            notify_ports(passive, &client, &attributes, order::departure);
        }
        for client in self.registrations.newest_first(passive) {
            notify(passive, &client, PnpEvent::CaRemove, &attributes, None);
        }
        self.devices.sweep(passive, |other| !Arc::ptr_eq(other, device));
        device.pnp_state.withdrawn.set();
    }

    fn report_changes(this: &Arc<Self>, passive: Passive, device: &Device, changes: PortChanges) {
        let (old, new) = match device.refresh(passive) {
            Ok(snapshots) => snapshots,
            Err(status) => {
                trace_error!(
                    AL_DBG_ERROR,
                    "adapter {:016x} cannot be queried: {}",
                    device.guid().get(),
                    status.name()
                );
                device.async_events.restore(changes);
                let wait = device.pnp_state.retry_ms.load(Relaxed);
                let next = wait.saturating_mul(2).min(LONGEST_RETRY_MS);
                device.pnp_state.retry_ms.store(next, Relaxed);
                return Timer::trim(this, Duration::from_millis(wait.into()));
            }
        };
        device.pnp_state.retry_ms.store(FIRST_RETRY_MS, Relaxed);
        for (was, is) in old.ports.iter().zip(new.ports.iter()) {
            let port = is.attr.number;
            for event in order::change(was, is, changes.hints(port)) {
                Discovery::request(&this.discovery, device);
                let deliver = |client| notify(passive, &client, event, &new, Some(port));
                // Upper layers register later, and must let go first.
                match event {
                    PnpEvent::PortDown => {
                        this.registrations.newest_first(passive).for_each(deliver)
                    }
                    _ => this.registrations.oldest_first(passive).for_each(deliver),
                }
            }
        }
    }
}

impl Work for Pnp {
    fn work_item(&self) -> &WorkItem {
        &self.item
    }

    fn run(this: &Arc<Self>, passive: Passive) {
        trace_scope!(AL_DBG_PNP);
        this.replay_to_new_registrations(passive);

        let poll_due = this.poll_due.swap(false, SeqCst);
        for device in this.devices.walk(passive) {
            if !device.pnp_state.announced.is_set() {
                this.report_add(passive, &device);
            }
            if let Some(changes) =
                device.async_events.take_changes().or(poll_due.then(PortChanges::default))
            {
                Self::report_changes(this, passive, &device, changes);
            }
            this.report_new_units(passive, &device);
            // A CA that is being closed stays until it has let go of the adapter, so that a removal waits for it.
            device.opens.sweep(passive, |open| open.parent().is_some());
            for event in device.async_events.take_broadcasts() {
                for open in device.opens.walk(passive) {
                    open.report(event);
                }
            }
        }
        // Backwards, since a removal shifts the entries that follow it.
        for device in
            this.devices.walk(passive).rev().filter(|device| device.pnp_state.leaving.load(SeqCst))
        {
            // Whoever registered before the removal began must hear of the adapter.
            this.replay_to_new_registrations(passive);
            this.report_remove(passive, &device);
        }
    }
}

impl Timeout for Pnp {
    const NAME: &'static str = "port poll";

    fn timer(&self) -> &Timer {
        &self.poll_timer
    }

    fn step(this: &Arc<Self>) -> Progress {
        this.poll_due.store(true, SeqCst);
        Self::wake(this);
        Self::schedule_poll(this);
        Progress::Done
    }
}

fn notify_ports<I: Iterator<Item = PnpEvent>>(
    passive: Passive,
    registration: &Ref<Registration>,
    attributes: &Arc<Attributes>,
    events: fn(LinkState) -> I,
) {
    for port in attributes.ports.iter() {
        for event in events(port.attr.link_state) {
            notify(passive, registration, event, attributes, Some(port.attr.number));
        }
    }
}

fn notify(
    passive: Passive,
    registration: &Ref<Registration>,
    event: PnpEvent,
    attributes: &Arc<Attributes>,
    number: Option<PortNumber>,
) {
    deliver(
        passive,
        registration,
        event,
        &Subject { attributes: attributes.clone(), number, io: None },
    );
}

/// Delivers an event if the registration is of its class. One that has not had its replay is skipped, since the
/// replay will show the state after the event.
pub(super) fn deliver(
    passive: Passive,
    registration: &Ref<Registration>,
    event: PnpEvent,
    subject: &Subject,
) {
    let Ok(body) = registration.hold() else { return };
    if event.class() == Some(body.interest.class) && body.replayed.load(Relaxed) {
        trace_info!(
            AL_DBG_PNP,
            "{} of {:016x} to {:#x}",
            event.name(),
            subject.guid().get(),
            registration.handle().to_raw()
        );
        body.listener.notify(passive, &body, &Notice { event, subject: Some(subject.clone()) });
    }
}
