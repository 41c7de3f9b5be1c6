//! Protection domains.

use complib_kmode::mem::{Arc, Box};
use complib_kmode::trace::AL_DBG_PD;
use complib_kmode::{Passive, trace_scope};
use verbs::{PdType, Result, Status, Vendor};

use super::Ca;
use super::places::Place;
use crate::Device;
use crate::object::{Body, Kind, ObjectType, Ref, Users};

/// A protection domain.
pub struct Pd {
    pub(super) hardware: Box<dyn verbs::Pd>,
    /// The adapter.
    pub device: Arc<Device>,
    /// The type that the client asked for.
    pub pd_type: PdType,
    /// A bound window keeps its region from being deregistered, whichever is older.
    pub(super) windows: Users,
    _place: Place,
}

impl Body for Pd {
    fn users(&self) -> Option<&Users> {
        Some(&self.windows)
    }

    fn release(&self, passive: Passive) {
        self.hardware.destroy(passive);
    }

    fn remains(&self, passive: Passive) -> bool {
        self.hardware.remains(passive)
    }
}

impl Kind for Pd {
    const TYPE: ObjectType = ObjectType::Pd;
    const INVALID: Status = Status::InvalidPdHandle;
    const QUOTA: u32 = 65_536;
    const HAS_CHILDREN: bool = true;
}

impl Ref<Ca> {
    /// Makes a protection domain.
    pub fn alloc_pd(
        &self,
        passive: Passive,
        pd_type: PdType,
        vendor: Vendor<'_>,
    ) -> Result<Ref<Pd>> {
        trace_scope!(AL_DBG_PD);
        let ca = self.hold()?;
        // An alias is a domain of its own: sharing the access layer's would let a client reach other clients' MADs.
        let hardware_type = if pd_type == PdType::Alias { PdType::Normal } else { pd_type };
        ca.create(|pd| {
            let (_place, windows) = (Place::take(&ca.device, pd)?, Users::try_new()?);
            let hardware = ca.hardware.alloc_pd(passive, hardware_type, vendor)?;
            Ok(Pd { hardware, device: ca.device.clone(), pd_type, windows, _place })
        })
    }
}
