//! Handles, and the table that resolves them.

use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use complib_kmode::mem::{Arc, Tag, Vec};
use complib_kmode::sync::{Once, SpinLock};
use complib_kmode::{OrBug, bug_on};
use verbs::{OrNoMemory, Result, Status};

use super::{Charge, Object, ObjectType, Quotas, Resource, price};

const TAG: Tag = Tag::new(b"IbHd");

/// Slots in a page, and pages in a directory.
const FANOUT: usize = 256;
/// Slots under one lock.
const GROUP: usize = 8;
const DIRECTORIES: usize = 64;
const CAPACITY: u32 = (DIRECTORIES * FANOUT * FANOUT) as u32;
/// What the tracker and the pool add to a block.
const BLOCK_OVERHEAD: usize = 32 * price::CHECKED_FACTOR as usize;
const NO_SLOT: u32 = u32::MAX;

/// One counter serves all tables, so that a handle means nothing to another instance either.
static GENERATION: AtomicU32 = AtomicU32::new(1);

/// Names an object to its owner: a generation in bits 32 to 62, the type in bits 24 to 31, and a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle(u64);

impl Handle {
    fn new(slot: u32, object_type: ObjectType) -> Self {
        let generation = GENERATION.fetch_add(1, Relaxed) & (u32::MAX >> 1);
        Self(u64::from(generation) << 32 | u64::from(object_type.to_raw()) << 24 | u64::from(slot))
    }

    /// The number that the owner sees. It is never 0.
    pub const fn to_raw(self) -> u64 {
        self.0
    }

    /// The type of the object.
    pub const fn object_type(self) -> Option<ObjectType> {
        ObjectType::from_raw(self.type_number())
    }

    pub(crate) const fn from_raw(raw: u64) -> Self {
        Self(raw)
    }

    pub(super) const fn type_number(self) -> u8 {
        (self.0 >> 24) as u8
    }

    pub(super) fn type_name(self) -> &'static str {
        self.object_type().map_or("?", ObjectType::name)
    }

    const fn slot(self) -> u32 {
        self.0 as u32 & 0xFF_FFFF
    }
}

/// The handles of one instance.
///
/// It grows by pages that never move, and a lock has only a few slots, so lookups of different objects seldom share
/// anything that is written. It never shrinks, so its memory counts against the quota for as long as it exists.
pub(super) struct HandleTable {
    directories: Vec<Once<Directory>>,
    free: SpinLock<FreeSlots>,
}

type Directory = Vec<Once<Page>>;
type Group = SpinLock<[Option<Arc<Object>>; GROUP]>;

/// The two parts of a slot lie apart, because together they would need padding.
struct Page {
    objects: Vec<Group>,
    next_free: Vec<AtomicU32>,
}

struct Slot<'a> {
    group: &'a Group,
    index: usize,
    /// Guarded by the table's `free` lock.
    next_free: &'a AtomicU32,
}

impl Slot<'_> {
    #[inline]
    fn with<R>(
        &self,
        section: impl FnOnce(&mut Option<Arc<Object>>) -> Option<R> + Send,
    ) -> Option<R> {
        let index = self.index;
        self.group.with(|group| section(group.get_mut(index).or_bug("a slot is beyond its group")?))
    }
}

struct FreeSlots {
    /// The slot freed last.
    head: u32,
    /// This slot and those above have never been used.
    untouched: u32,
    /// For the directories and pages.
    charge: Charge,
}

impl HandleTable {
    pub(super) fn try_new(quotas: &Arc<Quotas>) -> Result<Self> {
        let charge = Charge::new(quotas, Resource::QueueBytes, 0)?;
        Ok(Self {
            directories: filled(DIRECTORIES, Once::new)?,
            free: SpinLock::new(FreeSlots { head: NO_SLOT, untouched: 0, charge }),
        })
    }

    /// Takes an empty slot. [`publish`](Self::publish) or [`free`](Self::free) must follow.
    pub(super) fn reserve(&self, object_type: ObjectType) -> Result<Handle> {
        loop {
            match self.free.with(|free| self.take_slot(free)) {
                Ok(slot) => return Ok(Handle::new(slot, object_type)),
                Err(CAPACITY) => return Err(Status::InsufficientResources),
                Err(missing) => self.grow(missing)?,
            }
        }
    }

    /// A free slot, or the slot whose page has to be added first.
    fn take_slot(&self, free: &mut FreeSlots) -> Result<u32, u32> {
        if let Some(slot) = self.slot(free.head) {
            return Ok(core::mem::replace(&mut free.head, slot.next_free.load(Relaxed)));
        }
        let slot = free.untouched;
        self.slot(slot).ok_or(slot)?;
        free.untouched += 1;
        Ok(slot)
    }

    fn grow(&self, slot: u32) -> Result<()> {
        let page = slot as usize / FANOUT;
        let directory = self
            .directories
            .get(page / FANOUT)
            .or_bug("a slot is beyond the table")
            .ok_or(Status::Error)?;
        if directory.get().is_none() {
            let pages: Directory = filled(FANOUT, Once::new)?;
            self.install(directory, size_of_val(&*pages), pages)?;
        }
        let place = directory.get().and_then(|directory| directory.get(page % FANOUT));
        let page = Page {
            objects: filled(FANOUT / GROUP, Group::default)?,
            next_free: filled(FANOUT, || AtomicU32::new(NO_SLOT))?,
        };
        let bytes =
            size_of_val(&*page.objects) + size_of_val(&*page.next_free) + 2 * BLOCK_OVERHEAD;
        self.install(
            place.or_bug("a handle table lacks a directory").ok_or(Status::Error)?,
            bytes,
            page,
        )
    }

    /// Puts `part` in its place and charges for it, unless another thread has come first.
    ///
    /// It takes the spin lock, or a DPC could interrupt it and then loop for ever in `reserve`.
    fn install<T: Send + Sync>(&self, place: &Once<T>, bytes: usize, part: T) -> Result<()> {
        let mut spare = Some(part);
        self.free.with(|free| {
            if place.get().is_none() {
                free.charge.set(free.charge.amount() + bytes as u64)?;
                if let Some(part) = spare.take() {
                    spare = place.set(part).err();
                }
            }
            Ok(())
        })
    }

    fn slot(&self, slot: u32) -> Option<Slot<'_>> {
        const GROUPS: usize = FANOUT / GROUP;
        /// Odd, so it permutes the groups. It puts objects that were made in a row on different cache lines.
        const STRIDE: usize = 5;
        let (page, within) = (slot as usize / FANOUT, slot as usize % FANOUT);
        let directory = self.directories.get(page / FANOUT)?.get()?;
        let page = directory.get(page % FANOUT)?.get()?;
        let group = page.objects.get(within * STRIDE % GROUPS)?;
        Some(Slot { group, index: within / GROUPS, next_free: page.next_free.get(within)? })
    }

    /// The slot of a handle that [`reserve`](Self::reserve) has given.
    fn reserved(&self, handle: Handle) -> Option<Slot<'_>> {
        self.slot(handle.slot()).or_bug("an object's handle has no slot")
    }

    /// Makes the object's handle lead to it.
    pub(super) fn publish(&self, object: Arc<Object>) {
        let handle = object.handle;
        let Some(slot) = self.reserved(handle) else { return };
        let previous = slot.with(|entry| entry.replace(object));
        bug_on!(previous.is_some(), "the slot of {:#x} is in use", handle.to_raw());
    }

    pub(super) fn get(&self, handle: Handle) -> Option<Arc<Object>> {
        let slot = self.slot(handle.slot())?;
        slot.with(|entry| entry.as_ref().filter(|object| object.handle == handle).cloned())
    }

    /// The handle that is in use and has these low 32 bits.
    pub(super) fn widen(&self, low: u32) -> Option<Handle> {
        let slot = self.slot(Handle(low.into()).slot())?;
        let handle = slot.with(|entry| entry.as_ref().map(|object| object.handle));
        handle.filter(|handle| handle.0 as u32 == low)
    }

    /// Empties the handle's slot, unless that has been done. [`free`](Self::free) must follow.
    pub(super) fn withdraw(&self, handle: Handle) -> Option<Arc<Object>> {
        self.reserved(handle)?.with(|entry| entry.take_if(|object| object.handle == handle))
    }

    /// Lets an empty slot be used again.
    pub(super) fn free(&self, handle: Handle) {
        let Some(slot) = self.reserved(handle) else { return };
        let is_full = slot.with(|entry| entry.as_ref().map(drop)).is_some();
        if bug_on!(is_full, "{:#x} is freed while it leads to an object", handle.to_raw()) {
            return;
        }
        self.free.with(|free| {
            slot.next_free.store(free.head, Relaxed);
            free.head = handle.slot();
        });
    }

    /// The objects in slot `first` and above, with their slots.
    pub(super) fn objects(&self, first: u32) -> impl Iterator<Item = (u32, Arc<Object>)> {
        let end = self.free.with(|free| free.untouched);
        (first..end).filter_map(|slot| Some((slot, self.slot(slot)?.with(|entry| entry.clone())?)))
    }
}

#[track_caller]
fn filled<T>(length: usize, value: impl FnMut() -> T) -> Result<Vec<T>> {
    Vec::try_from_iter(TAG, core::iter::repeat_with(value).take(length)).or_no_memory()
}
