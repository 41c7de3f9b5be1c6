//! Protection domains and address vectors.

use std::sync::Arc;

use iba::Guid;
use iba::verbs::{AvAttr, PdType};
use ibal_abi::request::{self, AllocPd, CreateAv, DeallocPd, DestroyAv, ModifyAv, QueryAv};

use crate::object::Object;
use crate::session::failed;
use crate::{Adapter, Result};

/// A set of queue pairs, memory and routes that may be used together.
#[derive(Clone)]
pub struct ProtectionDomain {
    pub(crate) object: Arc<Object>,
    pub(crate) adapter: Guid,
}

impl Adapter {
    /// Makes a protection domain.
    pub fn alloc_pd(&self) -> Result<ProtectionDomain> {
        let input = request::AllocPdIn {
            h_ca: self.object.handle,
            pd_type: PdType::Normal.to_raw(),
            ..Default::default()
        };
        let handle = self.object.file().verb::<AllocPd>(&input)?.h_pd;
        Ok(ProtectionDomain {
            object: self.object.child::<DeallocPd>(handle, Vec::new()),
            adapter: self.guid(),
        })
    }
}

impl ProtectionDomain {
    /// Makes the route that datagrams to one port or group take.
    pub fn create_av(&self, attr: &AvAttr) -> Result<AddressVector> {
        let input = request::CreateAvIn {
            h_pd: self.object.handle,
            attr: attr.into(),
            ..Default::default()
        };
        let handle = self.object.file().verb::<CreateAv>(&input)?.h_av;
        Ok(AddressVector { object: self.object.child::<DestroyAv>(handle, Vec::new()) })
    }

    /// Destroys the domain now, with everything in it.
    pub fn destroy(self) -> Result<()> {
        self.object.destroy()
    }
}

/// The route of a datagram. It may be dropped as soon as the datagram is posted.
pub struct AddressVector {
    pub(crate) object: Arc<Object>,
}

impl AddressVector {
    /// The route.
    pub fn query(&self) -> Result<AvAttr> {
        let input = request::QueryAvIn { h_av: self.object.handle, ..Default::default() };
        AvAttr::try_from(&self.object.file().verb::<QueryAv>(&input)?.attr)
            .map_err(failed::<QueryAv>)
    }

    /// Replaces the route.
    pub fn modify(&self, attr: &AvAttr) -> Result<()> {
        let input = request::ModifyAvIn {
            h_av: self.object.handle,
            attr: attr.into(),
            ..Default::default()
        };
        self.object.file().verb::<ModifyAv>(&input).map(drop)
    }
}
