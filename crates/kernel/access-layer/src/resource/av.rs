//! Address vectors. All but their destroy works at dispatch level.

use complib_kmode::mem::Box;
use complib_kmode::trace::AL_DBG_AV;
use complib_kmode::{Passive, trace_scope};
use verbs::{AvAttr, Cause, Field, Result, Status, Vendor, refuse};

use super::Pd;
use crate::object::{Body, Kind, ObjectType, Ref, Stored};

/// An address vector. Processes keep these by the million, so it holds nothing but the adapter's.
pub struct Av(pub(super) Box<dyn verbs::Av>);

impl Body for Av {
    fn release(&self, _: Passive) {}
}

impl Kind for Av {
    const TYPE: ObjectType = ObjectType::Av;
    const INVALID: Status = Status::InvalidAvHandle;
    const QUOTA: u32 = 1 << 21;

    fn store(make: impl FnOnce() -> Result<Self>) -> Result<Stored> {
        make().map(Stored::Av)
    }
}

impl Ref<Pd> {
    /// Makes an address vector.
    pub fn create_av(&self, attr: &AvAttr, vendor: Vendor<'_>) -> Result<Ref<Av>> {
        trace_scope!(AL_DBG_AV);
        let pd = self.hold()?;
        if attr.dlid == 0 && attr.grh.is_none() {
            return Err(refuse(Status::InvalidParameter, Cause::Missing { field: Field::Dlid }));
        }
        pd.device.check_port(attr.port)?;
        pd.create(|_| pd.hardware.create_av(attr, vendor).map(Av))
    }
}

impl Ref<Av> {
    /// The route.
    pub fn query(&self, vendor: Vendor<'_>) -> Result<AvAttr> {
        self.hold()?.0.query(vendor)
    }

    /// Replaces the route.
    pub fn modify(&self, attr: &AvAttr, vendor: Vendor<'_>) -> Result<()> {
        let av = self.hold()?;
        let pd = self.parent_as::<Pd>().ok_or(Av::INVALID)?;
        pd.hold().map_err(|_| Av::INVALID)?.device.check_port(attr.port)?;
        av.0.modify(attr, vendor)
    }
}
