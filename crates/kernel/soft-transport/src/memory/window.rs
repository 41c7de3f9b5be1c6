//! Memory windows.

use core::sync::atomic::Ordering::Relaxed;

use complib_kmode::map::{MapItem, map_adapter};
use complib_kmode::mem::{Arc, Box, SharedBytes};
use complib_kmode::sync::SpinLock;
use complib_kmode::{OrBug, Passive};
use verbs::{Access, BindRequest, Mw, OrNoMemory, Resource, Result, Segment, Status, Vendor};

use super::{Keys, RemoteRange, WINDOW_BIT};
use crate::TAG;
use crate::device::{Counted, Device, Owned, kind};
use crate::pd::{PdId, ProtectionDomain};

/// The bits of a window's key that change with each bind.
const TAG_BITS: u32 = 0xff;

pub(super) fn id_of(rkey: u32) -> u32 {
    rkey & !TAG_BITS
}

/// The rights that a region must have for a window on it to grant `access`.
pub(super) fn needs(access: Access) -> Access {
    if access.writes() { Access::MW_BIND | Access::LOCAL_WRITE } else { Access::MW_BIND }
}

/// What a window exposes, and under which key.
#[derive(Clone, Copy)]
pub struct Bind {
    pub rkey: u32,
    /// Its `lkey` is the region's. An empty one leaves the window unbound.
    segment: Segment,
    access: Access,
}

pub struct Window {
    item: MapItem,
    pd: PdId,
    state: SpinLock<State>,
}

struct State {
    bound: Bind,
    /// The key of the last bind that was posted, which may not have been carried out.
    issued: u32,
}

map_adapter!(pub ById = Window { item });

impl Window {
    /// Runs `section` on the key of the window's region, if the window exposes `range` for `access`.
    pub(super) fn with_region<R>(
        &self,
        range: RemoteRange,
        access: Access,
        section: impl FnOnce(u32) -> Option<R> + Send,
    ) -> Option<R> {
        self.state.with(|State { bound, .. }| {
            let end = range
                .address
                .checked_sub(bound.segment.address)?
                .checked_add(range.length.into())?;
            let allowed = range.rkey == bound.rkey
                && bound.access.contains(access)
                && end <= bound.segment.length.into();
            if allowed { section(bound.segment.lkey) } else { None }
        })
    }

    /// Replaces the binding, unless its region does not allow the new one.
    fn rebind(&self, keys: &Keys, new: Bind) -> Option<()> {
        let needed = needs(new.access);
        self.state.with(|State { bound, .. }| {
            keys.regions.with(|regions| {
                if new.segment.length != 0 {
                    let region = regions.get(new.segment.lkey.into())?;
                    region.view::<SharedBytes<'_>>(
                        self.pd,
                        new.segment.address,
                        new.segment.length,
                        needed,
                    )?;
                    region.windows.fetch_add(1, Relaxed);
                }
                let old = core::mem::replace(bound, new).segment;
                if let Some(region) = regions.get(old.lkey.into()).filter(|_| old.length != 0) {
                    region.windows.fetch_sub(1, Relaxed);
                }
                Some(())
            })
        })
    }
}

impl Bind {
    fn unbound(rkey: u32) -> Self {
        Self { rkey, segment: Segment::default(), access: Access::empty() }
    }

    /// Carries out the bind for a QP of `pd`. The caller holds its processor's transmit state.
    pub fn execute(self, keys: &Keys, pd: PdId) -> Option<()> {
        keys.windows
            .get(id_of(self.rkey).into())
            .filter(|window| window.pd == pd)?
            .rebind(keys, self)
    }
}

pub struct WindowHandle {
    device: Counted<{ kind::WINDOW }>,
    id: u32,
    window: Arc<Window>,
}

impl WindowHandle {
    pub fn new(pd: &ProtectionDomain) -> Result<Box<Self>> {
        let table = &pd.device.transport.keys.windows;
        let id =
            table.fresh_key(|serial| (WINDOW_BIT | serial << TAG_BITS.count_ones()).into()) as u32;
        let state = SpinLock::new(State { bound: Bind::unbound(id), issued: id });
        let window =
            Arc::try_new(TAG, Window { item: MapItem::new(), pd: pd.id, state }).or_no_memory()?;
        let handle = Box::try_new(TAG, Self { device: Counted::new(&pd.device)?, id, window })
            .or_no_memory()?;
        table.insert(id.into(), &handle.window)?;
        Ok(handle)
    }

    /// Gives `request` the window's next key.
    pub fn prepare(&self, region_key: u32, request: &BindRequest) -> Result<Bind> {
        self.window.state.with(|state| {
            if ![state.issued, state.bound.rkey].contains(&request.current_rkey) {
                return Err(Status::InvalidRkey);
            }
            state.issued = self.id | (state.issued.wrapping_add(1) & TAG_BITS);
            Ok(Bind {
                rkey: state.issued,
                segment: Segment { lkey: region_key, ..request.segment },
                access: request.access,
            })
        })
    }
}

impl Owned for WindowHandle {
    const FOREIGN: Status = Status::InvalidMwHandle;

    fn device(&self) -> &Device {
        &self.device
    }
}

impl Resource for WindowHandle {
    fn destroy(&self, _: Passive) {
        let (transport, id) = (&self.device.transport, self.id);
        transport.keys.windows.remove(id.into());
        transport.evict_key(id);
        self.window.rebind(&transport.keys, Bind::unbound(id)).or_bug("a window stays bound");
    }
}

impl Mw for WindowHandle {
    fn rkey(&self, _: Passive, _: Vendor<'_>) -> Result<u32> {
        Ok(self.window.state.with(|state| state.bound.rkey))
    }
}
