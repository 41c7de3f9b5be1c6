//! A client's request to hear of one class of events.

use core::any::Any;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU64};

use complib_kmode::Passive;
use complib_kmode::mem::{Arc, Box};
use verbs::{PnpClass, Result, Status};

use super::{Notice, Pnp, RemovalGuard};
use crate::ioc::Discovery;
use crate::object::{Body, Held, Instance, Kind, ObjectType, Ref};

/// Hears PnP events, on the PnP thread.
///
/// A callback may register, and may end any registration with a [`AsyncDestroy`](crate::object::AsyncDestroy).
/// It may not add or remove an adapter.
pub trait Listener: Any + Send + Sync {
    /// Takes the next event.
    fn notify(&self, passive: Passive, registration: &Held<'_, Registration>, notice: &Notice);

    /// Follows the events that describe what was there already.
    fn replayed(&self, _: Passive, _: &Held<'_, Registration>) {}

    /// Follows the last event, once the registration is destroyed.
    fn closed(&self, _: Passive) {}
}

/// What a registration wants to hear.
#[derive(Clone, Copy)]
pub struct Interest {
    /// Adapters, ports, I/O units or controllers.
    pub class: PnpClass,
    /// Whether `RegComplete` is to end the replay.
    pub complete: bool,
}

impl Interest {
    fn needs_sweeps(self) -> bool {
        matches!(self.class, PnpClass::Iou | PnpClass::Ioc)
    }
}

/// A PnP registration. Destroying it waits for a running callback, and no other follows.
pub struct Registration {
    pnp: Arc<Pnp>,
    pub(super) interest: Interest,
    pub(super) listener: Box<dyn Listener>,
    /// Only the PnP thread uses this.
    pub(super) replayed: AtomicBool,
    /// Its place in the PnP manager's list, or 0 before it has one.
    serial: AtomicU64,
}

impl Registration {
    /// Delays the removal that the listener is being told of, until it has passed the event on.
    pub fn removal_guard(&self) -> RemovalGuard {
        RemovalGuard::new(&self.pnp)
    }

    /// How many events its listener is to keep for a slow client.
    pub fn max_backlog(&self) -> usize {
        // Those of controllers come all at once: an adapter may reach 1,024, each by 16 paths from each port.
        if self.interest.class == PnpClass::Ioc { 65_536 } else { 4096 }
    }

    /// The listener, if it is an `L`.
    pub fn listener<L: Listener>(&self) -> Option<&L> {
        (&*self.listener as &dyn Any).downcast_ref()
    }
}

impl Body for Registration {
    fn release(&self, passive: Passive) {
        self.listener.closed(passive);
        self.pnp.discovery.listeners.fetch_sub(self.interest.needs_sweeps().into(), SeqCst);
        self.pnp.registrations.remove(passive, self.serial.load(Relaxed));
        Pnp::wake(&self.pnp);
    }
}

impl Kind for Registration {
    const TYPE: ObjectType = ObjectType::Pnp;
    const INVALID: Status = Status::InvalidHandle;
    /// Each of a process's instances takes two.
    const QUOTA: u32 = 4096;
    const HAS_CHILDREN: bool = true;
}

impl Ref<Instance> {
    /// Registers for PnP events. They begin with a replay of what exists, as if it had just been added.
    pub fn register_pnp(
        &self,
        passive: Passive,
        interest: Interest,
        listener: Box<dyn Listener>,
    ) -> Result<Ref<Registration>> {
        let instance = self.hold()?;
        let pnp = &instance.layer.pnp;
        let mut is_first_listener = false;
        let registration = instance.create(|_| {
            is_first_listener =
                interest.needs_sweeps() && pnp.discovery.listeners.fetch_add(1, SeqCst) == 0;
            Ok(Registration {
                pnp: pnp.clone(),
                interest,
                listener,
                replayed: AtomicBool::new(false),
                serial: AtomicU64::new(0),
            })
        })?;
        // The hold keeps a destroy from missing the entry.
        let listed = registration.hold().and_then(|body| {
            body.serial.store(pnp.registrations.add(passive, &registration)?, Relaxed);
            Ok(())
        });
        if let Err(status) = listed {
            registration.discard(passive);
            return Err(status);
        }
        Pnp::wake(pnp);
        if is_first_listener {
            Discovery::request_unobserved(&pnp.discovery, passive, &instance.layer);
        }
        Ok(registration)
    }
}
