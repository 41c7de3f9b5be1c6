//! Protection domains and address vectors.

use std::sync::Arc;

use iba::Guid;
use iba::verbs::{AvAttr, PdType};
use ibal_abi::request::{DeallocPd, DestroyAv};
use ibal_sys::Av;

use crate::object::Object;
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
        let handle = self.object.file().alloc_pd(self.object.handle, PdType::Normal)?;
        Ok(ProtectionDomain {
            object: self.object.child::<DeallocPd>(handle, Vec::new()),
            adapter: self.guid(),
        })
    }
}

impl ProtectionDomain {
    /// Makes the route that datagrams to one port or group take.
    pub fn create_av(&self, attr: &AvAttr) -> Result<AddressVector> {
        let route = self.object.file().create_av(self.object.handle, attr)?;
        Ok(AddressVector {
            object: self.object.child::<DestroyAv>(route.handle, Vec::new()),
            route,
        })
    }

    /// Destroys the domain now, with everything in it.
    pub fn destroy(self) -> Result<()> {
        self.object.destroy()
    }
}

/// The route of a datagram. It may be dropped as soon as the datagram is posted.
pub struct AddressVector {
    pub(crate) object: Arc<Object>,
    pub(crate) route: Av,
}

impl AddressVector {
    /// The route.
    pub fn query(&self) -> Result<AvAttr> {
        Ok(self.object.file().query_av(self.object.handle)?)
    }

    /// Replaces the route.
    pub fn modify(&self, attr: &AvAttr) -> Result<()> {
        Ok(self.object.file().modify_av(&self.route, attr)?)
    }
}
