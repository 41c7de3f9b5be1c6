//! The one context and the one default PD that all IDs of a device share.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::sync::LazyLock;

use iba::Guid;
use ibal_abi::request::DeallocPd;
use ibal_sys::File;
use parking_lot::Mutex;

use crate::call::{self, Result};
use crate::pointer::{Handle, Out, new_list};
use crate::verbs::{Context, Device, Pd};

/// A program may keep it for ever, so it is never closed.
pub fn context(adapter: Guid) -> Result<Handle<Context>> {
    static OPEN: LazyLock<Mutex<HashMap<Guid, Handle<Context>>>> = LazyLock::new(Mutex::default);
    let mut open = OPEN.lock();
    if let Some(&context) = open.get(&adapter) {
        return context.revive().map(|()| context);
    }
    Context::open(Device::of(adapter)).inspect(|&context| _ = open.insert(adapter, context))
}

/// By the addresses of their contexts.
static DEFAULT_PDS: Mutex<BTreeMap<usize, Shared>> = Mutex::new(BTreeMap::new());

struct Shared {
    pd: Handle<Pd>,
    /// How many IDs have it.
    ids: usize,
    /// The handle of the open adapter in which the driver has it, if it does.
    parent: Option<u64>,
}

/// An ID's use of its device's default PD. The driver has that only while it is used, or strict mode would report it as the
/// program's leak. Its structure stays.
pub struct DefaultPd(pub Handle<Pd>);

impl DefaultPd {
    pub fn of(context: Handle<Context>) -> Result<Self> {
        let (mut pds, parent) = (DEFAULT_PDS.lock(), context.handle());
        let shared = match pds.entry(context.address()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                place.insert(Shared { pd: Pd::allocate(context)?, ids: 0, parent: Some(parent) })
            }
        };
        if shared.parent != Some(parent) {
            shared.pd.allocate_again()?;
            shared.parent = Some(parent);
        }
        shared.ids += 1;
        Ok(Self(shared.pd))
    }
}

impl Drop for DefaultPd {
    fn drop(&mut self) {
        let (mut pds, pd) = (DEFAULT_PDS.lock(), self.0);
        let Some(shared) = pds.get_mut(&pd.c.context) else { return };
        shared.ids -= 1;
        let deallocate = |file: &File| file.destroy::<DeallocPd>(pd.handle()).is_ok();
        if shared.ids == 0 && !pd.is_busy() && pd.context.file().is_ok_and(deallocate) {
            shared.parent = None;
        }
    }
}

pub extern "C" fn rdma_get_devices(count: Out<i32>) -> usize {
    // It may be null.
    _ = count.set(0);
    let list = || {
        let contexts =
            Device::all()?.iter().map(|device| context(device.guid)).collect::<Result<Vec<_>>>()?;
        new_list(&contexts).inspect(|_| _ = count.set(contexts.len() as i32))
    };
    call::or_null("rdma_get_devices", list).unwrap_or_default()
}
