//! Memory regions and windows.

use complib_kmode::mem::{Arc, Box, SharedBytes, SharedBytesMut, Tag};
use complib_kmode::sync::{Mutex, MutexGuard, SpinLock};
use complib_kmode::trace::{AL_DBG_MR, AL_DBG_MW};
use complib_kmode::{Passive, trace_scope};
use verbs::{
    Access, BindRequest, Cause, Field, Memory, MrAttr, MrKeys, MrModify, OrNoMemory, OrRefuse,
    Region, Result, Status, Vendor, WindowType, refuse,
};

use super::places::Place;
use super::{Pd, Qp};
use crate::Device;
use crate::object::{
    Body, Charge, Handle, Held, Kind, ObjectType, Quotas, Ref, Resource, Usage, price,
};

const PAGE: u64 = 4096;
/// What one memory descriptor list can describe.
const MAX_LENGTH: u32 = u32::MAX - (PAGE as u32 - 1);

/// Locks the client's pages, given their address, their length and whether they will be written.
///
/// It may wait for the client, and so is called under no hold.
pub type Lock<'a> = &'a dyn Fn(u64, u32, bool) -> Result<Arc<dyn Memory>>;

/// Part of a client's address space.
#[derive(Clone, Copy)]
pub struct Range {
    /// The first address.
    pub address: u64,
    /// The size in bytes.
    pub length: u64,
}

/// Keeps a client from freeing a range of its memory.
pub trait Secured: Send {
    /// Ends that. It is called once, before the client's process ends.
    fn release(&mut self, passive: Passive);
}

/// Locked pages. Shared regions have them in common, and they count against the quota once.
pub(super) struct Pinned {
    memory: Arc<dyn Memory>,
    range: Range,
    /// For the pages, and for what describes and maps them.
    _charges: Option<[Charge; 2]>,
}

impl Memory for Pinned {
    fn bytes(&self) -> SharedBytes<'_> {
        self.memory.bytes()
    }

    fn writable(&self) -> Option<SharedBytesMut<'_>> {
        self.memory.writable()
    }
}

impl Pinned {
    pub(super) fn new(
        quotas: &Arc<Quotas>,
        lock: Lock<'_>,
        range: Range,
        access: Access,
    ) -> Result<Arc<Self>> {
        let length = Field::RegionLength
            .from_one_to(range.length, u64::MAX, Status::InvalidParameter)
            .or_refuse()?;
        // The kernel works with the address after the last byte, so that must not wrap either.
        let last = range.address.checked_add(length).map(|end| end - 1);
        let last =
            last.ok_or(Status::InvalidParameter.because(Cause::MemoryNotAccessible)).or_refuse()?;
        Field::RegionLength
            .at_most(range.length, MAX_LENGTH.into(), Status::InvalidSetting)
            .or_refuse()?;
        let pages = last / PAGE - range.address / PAGE + 1;
        let charges = [
            Charge::new(quotas, Resource::LockedBytes, pages * PAGE)?,
            Charge::new(quotas, Resource::QueueBytes, price::LOCK + pages * price::LOCKED_PAGE)?,
        ];
        let memory = lock(range.address, range.length as u32, access.writes()).map_err(
            |status| match status {
                Status::InvalidPermission => refuse(status, Cause::MemoryNotAccessible),
                _ => status,
            },
        )?;
        let pinned = Self { memory, range, _charges: Some(charges) };
        Arc::try_new(Tag::new(b"IbMr"), pinned).or_no_memory()
    }
}

/// A region's memory, and how the adapter presents it.
#[derive(Clone)]
struct Mapping {
    pinned: Arc<Pinned>,
    address: u64,
    access: Access,
}

impl Mapping {
    fn new(quotas: &Arc<Quotas>, lock: Lock<'_>, range: Range, access: Access) -> Result<Self> {
        Ok(Self {
            pinned: Pinned::new(quotas, lock, range, access)?,
            address: range.address,
            access,
        })
    }

    /// The same memory with other rights. Pages that were locked for reading are locked anew before any write.
    fn with_access(&self, quotas: &Arc<Quotas>, lock: Lock<'_>, access: Access) -> Result<Self> {
        let suffices = self.pinned.memory.writable().is_some() || !access.writes();
        let pinned = if suffices {
            self.pinned.clone()
        } else {
            Pinned::new(quotas, lock, self.pinned.range, access)?
        };
        Ok(Self { pinned, address: self.address, access })
    }

    fn region(&self) -> Region {
        Region { memory: self.pinned.memory.clone(), address: self.address, access: self.access }
    }
}

/// A memory region.
pub struct Mr {
    hardware: Box<dyn verbs::Mr>,
    device: Arc<Device>,
    mapping: Mutex<Mapping>,
    secured: SpinLock<Option<Box<dyn Secured>>>,
    _place: Place,
}

impl Mr {
    /// Locks the mapping, unless a modification has changed it since it was `seen`.
    fn unchanged(&self, passive: Passive, seen: &Mapping) -> Option<MutexGuard<'_, Mapping>> {
        let mapping = self.mapping.lock(passive);
        let same = Arc::ptr_eq(&mapping.pinned, &seen.pinned) && mapping.access == seen.access;
        same.then_some(mapping)
    }
}

impl Body for Mr {
    fn release(&self, passive: Passive) {
        self.hardware.destroy(passive);
        if let Some(mut secured) = self.secured.with(Option::take) {
            secured.release(passive);
        }
    }

    fn remains(&self, passive: Passive) -> bool {
        self.hardware.remains(passive)
    }
}

impl Kind for Mr {
    const TYPE: ObjectType = ObjectType::Mr;
    const INVALID: Status = Status::InvalidMrHandle;
    const QUOTA: u32 = 262_144;
}

/// What to change in a region.
pub struct MrChange<'a> {
    /// Other memory.
    pub range: Option<Range>,
    /// Other rights.
    pub access: Option<Access>,
    /// Another protection domain on the same adapter.
    pub pd: Option<&'a Ref<Pd>>,
}

impl Held<'_, Pd> {
    fn create_mr(
        &self,
        mapping: Mapping,
        register: impl FnOnce(Region) -> Result<Box<dyn verbs::Mr>>,
    ) -> Result<Ref<Mr>> {
        self.create(|mr| {
            let _place = Place::take(&self.device, mr)?;
            let hardware = register(mapping.region())?;
            let (mapping, secured) = (Mutex::new(mapping), SpinLock::new(None));
            Ok(Mr { hardware, device: self.device.clone(), mapping, secured, _place })
        })
    }
}

impl Ref<Pd> {
    /// Registers a client's memory, which stays locked for the life of the region.
    pub fn register(
        &self,
        passive: Passive,
        lock: Lock<'_>,
        range: Range,
        access: Access,
    ) -> Result<Ref<Mr>> {
        self.register_at(passive, lock, range, range.address, access)
    }

    /// The same, for a region that work requests and peers know by another `address`.
    pub fn register_at(
        &self,
        passive: Passive,
        lock: Lock<'_>,
        range: Range,
        address: u64,
        access: Access,
    ) -> Result<Ref<Mr>> {
        trace_scope!(AL_DBG_MR);
        drop(self.hold()?);
        let mapping = Mapping { address, ..Mapping::new(self.quotas(), lock, range, access)? };
        address.checked_add(range.length - 1).ok_or(Status::InvalidParameter)?;
        let pd = self.hold()?;
        pd.create_mr(mapping, |region| pd.hardware.register(passive, region))
    }

    /// Registers memory that its owner in the kernel keeps resident, so that no quota applies.
    pub fn register_resident(&self, passive: Passive, region: Region) -> Result<Ref<Mr>> {
        trace_scope!(AL_DBG_MR);
        let pd = self.hold()?;
        let pinned = Pinned {
            range: Range { address: region.address, length: region.length() },
            memory: region.memory,
            _charges: None,
        };
        let pinned = Arc::try_new(Tag::new(b"IbMr"), pinned).or_no_memory()?;
        let mapping = Mapping { pinned, address: region.address, access: region.access };
        pd.create_mr(mapping, |region| pd.hardware.register(passive, region))
    }

    /// Registers the memory of `source` again. It appears in the page of `address`, at its own offset in a page.
    pub fn register_shared(
        &self,
        passive: Passive,
        lock: Lock<'_>,
        source: &Ref<Mr>,
        address: u64,
        access: Access,
    ) -> Result<Ref<Mr>> {
        trace_scope!(AL_DBG_MR);
        source.with_mapping(passive, |seen| {
            let mut mapping = seen.with_access(self.quotas(), lock, access)?;
            mapping.address = address / PAGE * PAGE + mapping.pinned.range.address % PAGE;
            mapping
                .address
                .checked_add(mapping.pinned.range.length)
                .ok_or(Status::InvalidParameter)?;
            let (source, pd) = (source.hold()?, self.hold()?);
            if !Arc::ptr_eq(&source.device, &pd.device) {
                return Err(Mr::INVALID);
            }
            let Some(_unchanging) = source.unchanged(passive, seen) else { return Ok(None) };
            pd.create_mr(mapping, |region| {
                pd.hardware.register_shared(passive, &*source.hardware, region)
            })
            .map(Some)
        })
    }

    /// Makes a memory window.
    pub fn create_mw(
        &self,
        passive: Passive,
        window_type: WindowType,
        vendor: Vendor<'_>,
    ) -> Result<Ref<Mw>> {
        trace_scope!(AL_DBG_MW);
        let pd = self.hold()?;
        pd.create(|mw| {
            let usage = pd.windows.add(mw)?;
            Ok(Mw {
                _place: Place::take(&pd.device, mw)?,
                hardware: match window_type {
                    WindowType::Type1 => pd.hardware.create_mw(passive, vendor)?,
                    WindowType::Type2 => pd.hardware.create_type2_mw(passive)?,
                },
                device: pd.device.clone(),
                _usage: usage,
            })
        })
    }
}

impl Ref<Mr> {
    /// Runs `attempt` on a copy of the mapping, so that it can lock pages under no hold. It gives `None` if
    /// another call has modified the region meanwhile, and then starts again from that call's result.
    fn with_mapping<T>(
        &self,
        passive: Passive,
        attempt: impl Fn(&Mapping) -> Result<Option<T>>,
    ) -> Result<T> {
        loop {
            let seen = self.hold()?.mapping.lock(passive).clone();
            if let Some(result) = attempt(&seen)? {
                return Ok(result);
            }
        }
    }

    /// The present attributes, and the protection domain.
    pub fn query(&self, passive: Passive) -> Result<(MrAttr, Handle)> {
        let mr = self.hold()?;
        let _unchanging = mr.mapping.lock(passive);
        Ok((mr.hardware.query(passive)?, self.parent().ok_or(Mr::INVALID)?))
    }

    /// Registers it anew, and gives the new keys.
    pub fn modify(&self, passive: Passive, lock: Lock<'_>, change: MrChange<'_>) -> Result<MrKeys> {
        trace_scope!(AL_DBG_MR);
        self.with_mapping(passive, |seen| {
            let access = change.access.unwrap_or(seen.access);
            let next = match change.range {
                Some(range) => Mapping::new(self.quotas(), lock, range, access)?,
                None => seen.with_access(self.quotas(), lock, access)?,
            };
            let mr = self.hold()?;
            let Some(mut mapping) = mr.unchanged(passive, seen) else { return Ok(None) };
            let old_pd = self.parent_as::<Pd>().ok_or(Mr::INVALID)?;
            let old_pd = old_pd.hold().map_err(|_| Mr::INVALID)?;
            let new_pd = change.pd.map(Ref::hold).transpose()?;
            if new_pd.as_ref().is_some_and(|pd| !Arc::ptr_eq(&pd.device, &mr.device)) {
                return Err(Pd::INVALID);
            }
            let region = (!Arc::ptr_eq(&next.pinned, &mapping.pinned)).then(|| next.region());
            let pd = new_pd.as_ref().map(|pd| &*pd.hardware);
            let keys =
                mr.hardware.modify(passive, MrModify { region, pd, access: change.access })?;
            *mapping = next;
            if let Some(pd) = &new_pd {
                pd.adopt(&mr, &old_pd);
            }
            Ok(Some(keys))
        })
    }

    /// Keeps the region's present memory in its client's address space for the life of the region.
    ///
    /// `secure` is told whether it must stay writable. Like a [`Lock`], it is called under no hold.
    pub fn secure(
        &self,
        passive: Passive,
        secure: impl FnOnce(Range, bool) -> Result<Box<dyn Secured>>,
    ) -> Result<()> {
        let Mapping { pinned, access, .. } = self.hold()?.mapping.lock(passive).clone();
        let secured = secure(pinned.range, access.writes())?;
        let (mut spare, held) = (Some(secured), self.hold());
        if let Ok(mr) = &held {
            mr.secured.with(|slot| core::mem::swap(slot, &mut spare));
        }
        _ = spare.map(|mut spare| spare.release(passive));
        held.map(drop)
    }

    /// Destroys the region, unless the adapter refuses because a window is bound to it.
    pub fn deregister(&self, passive: Passive) -> Result<()> {
        // A region whose adapter has left has no body, and nothing left to refuse.
        if let Ok(mr) = self.hold() {
            mr.hardware.deregister(passive)?;
        }
        self.destroy(passive)
    }
}

/// A memory window.
pub struct Mw {
    hardware: Box<dyn verbs::Mw>,
    device: Arc<Device>,
    _usage: Usage,
    _place: Place,
}

impl Body for Mw {
    fn release(&self, passive: Passive) {
        self.hardware.destroy(passive);
    }

    fn remains(&self, passive: Passive) -> bool {
        self.hardware.remains(passive)
    }
}

impl Kind for Mw {
    const TYPE: ObjectType = ObjectType::Mw;
    const INVALID: Status = Status::InvalidMwHandle;
    const QUOTA: u32 = 262_144;
}

impl Ref<Mw> {
    /// The present key.
    pub fn rkey(&self, passive: Passive, vendor: Vendor<'_>) -> Result<u32> {
        self.hold()?.hardware.rkey(passive, vendor)
    }

    /// Posts the window's binding to part of `region` on `qp`, and gives its new key.
    pub fn bind(&self, qp: &Ref<Qp>, region: &Ref<Mr>, request: &BindRequest) -> Result<u32> {
        let (window, qp, region) = (self.hold()?, qp.hold()?, region.hold()?);
        if !Arc::ptr_eq(&qp.device, &window.device) {
            return Err(Qp::INVALID);
        }
        if !Arc::ptr_eq(&region.device, &window.device) {
            return Err(Mr::INVALID);
        }
        qp.hardware.bind(&*window.hardware, &*region.hardware, request)
    }
}
