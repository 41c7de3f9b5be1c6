//! What every object of the driver below has.

use core::any::Any;

use complib_kmode::OrBug;
use complib_kmode::mem::Arc;
use verbs::{PortNumber, Result, Status};

use crate::interface::Hca;
use crate::lifetime::{Footprint, Lifetime};
use crate::table::Handle;

/// One of the lower driver's objects.
#[derive(Clone)]
pub struct Object {
    pub hca: Arc<Hca>,
    pub handle: Handle,
    /// How many ports the adapter has.
    pub ports: usize,
    /// Whether a user-mode provider made it. Its queues are then in that process.
    pub has_provider: bool,
    pub lifetime: Arc<Lifetime>,
}

impl Object {
    /// An object that is about to be created from this one.
    pub fn child(&self, has_provider: bool) -> Result<Self> {
        let footprint = if has_provider { Footprint::Locked } else { Footprint::None };
        Ok(Self { has_provider, ..self.child_with(footprint)? })
    }

    /// The same for an object without queues.
    pub fn child_with(&self, footprint: Footprint) -> Result<Self> {
        let lifetime = Lifetime::begin(self.hca.processes, Some(&self.lifetime), footprint)?;
        let (hca, ports) = (self.hca.clone(), self.ports);
        Ok(Self { hca, handle: 0, ports, has_provider: false, lifetime })
    }

    /// Drivers index their tables by a port number unchecked.
    pub fn check_port(&self, port: PortNumber) -> Result<()> {
        if port.index() < self.ports { Ok(()) } else { Err(Status::InvalidPort) }
    }

    /// The handle for posting or polling, which the driver can do only on queues of its own.
    pub fn kernel_queue(&self) -> Result<Handle> {
        if self.has_provider { Err(Status::Unsupported) } else { Ok(self.handle) }
    }
}

/// This crate's own type behind a trait object.
pub fn downcast<T: 'static>(object: &dyn Any) -> Result<&T> {
    object
        .downcast_ref()
        .or_bug("an adapter is given another's object")
        .ok_or(Status::InvalidHandle)
}
