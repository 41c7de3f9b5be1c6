//! The two interfaces of the filter drivers above a bus: WinVerbs, WinMad and ndfltr.
//!
//! | Module | Job |
//! |---|---|
//! | `lent` | The handles of `GUID_RDMA_INTERFACE_VERBS`, which lead into many processes' instances |
//! | `adapter`, `queues`, `memory` | Its members |
//! | `events` | Its callbacks |
//! | `cm_id`, `cm`, `cm_events` | `GUID_INFINIBAND_INTERFACE_CM`: its IDs, its members and its events |
//!
//! These drivers give their reference to an interface back before they are done with it. So each open adapter keeps
//! the driver loaded, and a query for the CM interface does so for good.

pub(crate) mod adapter;
pub(crate) mod cm;
mod cm_events;
mod cm_id;
mod events;
pub(crate) mod lent;
pub(crate) mod memory;
pub(crate) mod queues;

use access_layer::AccessLayer;
use access_layer::object::{Instance, Ref};
use complib_kmode::Passive;
use complib_kmode::mem::Arc;
use verbs::Result;

use self::cm_id::Ids;
use self::events::Watches;

pub(crate) struct Filters {
    /// Has the handles, and no adapter's objects.
    root: Ref<Instance>,
    watches: Watches,
    ids: Ids,
}

impl Filters {
    /// [`close`](Self::close) must follow.
    pub(crate) fn open(passive: Passive, layer: &Arc<AccessLayer>) -> Result<Self> {
        // A filter serves many processes, and does not say which one an ID is for.
        let quotas = layer.accounts.for_peers()?;
        let (ids, watches) = (Ids::try_new(passive, quotas.clone())?, Watches::try_new()?);
        Ok(Self { root: Instance::open(layer, quotas)?, watches, ids })
    }

    pub(crate) fn close(&self, passive: Passive) {
        self.root.discard(passive);
        self.ids.stop(passive);
    }
}
