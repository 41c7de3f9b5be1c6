//! Memory descriptor lists, through which the driver reaches user memory and shares its own.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::pool::{FREED, Purpose};
use super::{APC, KERNEL_MODE, Kernel, SHARDS, Sharded, Thread, exception, physical};
use crate::flow::{Exit, Flow, Ptr, bug_check, require};
use crate::host::{Access, Mapping, PAGE, guarded};
use crate::remote::Mirror;
use crate::routine::{Routine, routines};
use crate::{Rule, Status, UNINITIALIZED};

pub(super) const EXPORTS: &[Routine] = routines! {
    IoAllocateMdl: DISPATCH => allocate [fallible],
    IoFreeMdl: DISPATCH => free,
    MmBuildMdlForNonPagedPool: DISPATCH => build_for_pool,
    MmProbeAndLockPages: DISPATCH => probe_and_lock,
    MmUnlockPages: DISPATCH => unlock,
    MmMapLockedPagesSpecifyCache: DISPATCH => map [fallible],
    MmUnmapLockedPages: DISPATCH => unmap,
};

const MAPPED_TO_SYSTEM_VA: u16 = 0x1;
const PAGES_LOCKED: u16 = 0x2;
const SOURCE_IS_NONPAGED_POOL: u16 = 0x4;
const WRITE_OPERATION: u16 = 0x80;
const IO_READ_ACCESS: u32 = 0;
const MAPPING_NO_WRITE: u32 = 0x8000_0000;
const MAX_LENGTH: u32 = u32::MAX - (PAGE as u32 - 1);
const SYSTEM_RANGE_START: u64 = 0xFFFF_8000_0000_0000;

/// `MDL`, without the page frame numbers that follow it.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Mdl {
    pub next: u64,
    size: u16,
    flags: u16,
    _padding: u32,
    _process: u64,
    system_address: u64,
    first_page: u64,
    byte_count: u32,
    byte_offset: u32,
}

impl Mdl {
    /// The bytes at its beginning, and the offset of those at its end, that say what it describes.
    pub const LINK_SIZE: u64 = std::mem::offset_of!(Self, size) as u64;
    pub const EXTENT_OFFSET: u64 = std::mem::offset_of!(Self, first_page) as u64;

    /// Describes nonpaged memory of the system's own.
    pub fn of_pool(address: u64, byte_count: u32) -> Self {
        let byte_offset = address as u32 % PAGE as u32;
        Self {
            size: size_of::<Self>() as u16,
            flags: SOURCE_IS_NONPAGED_POOL,
            system_address: address,
            first_page: address - u64::from(byte_offset),
            byte_offset,
            byte_count,
            ..Self::new_zeroed()
        }
    }

    fn address(&self) -> u64 {
        self.first_page.wrapping_add(self.byte_offset.into())
    }

    fn pages(&self) -> u64 {
        (u64::from(self.byte_offset) + u64::from(self.byte_count)).div_ceil(PAGE as u64)
    }
}

impl Ptr<Mdl> {
    fn frame(self, page: u64) -> Ptr<u64> {
        self.field(size_of::<Mdl>() as u64 + 8 * page)
    }

    /// Fills in the page frame numbers of kernel memory.
    fn describe_pages(self, mdl: &Mdl) -> Flow {
        let frame = |page| physical::frame_of(mdl.first_page + page * PAGE as u64);
        (0..mdl.pages()).try_for_each(|page| self.frame(page).write(frame(page)))
    }
}

#[derive(Default)]
struct Lock {
    /// `None` if the driver filled in the page frames itself, and so only a mapping exists.
    process: Option<u64>,
    pages: u64,
    /// The pages and the range's offset in them, if they are [`UserMemory`](crate::UserMemory).
    /// Other pages exist at one address.
    frames: Option<(Arc<Mapping>, u64)>,
    /// Set if the pages are those of a [`Remote`](crate::Remote) process.
    mirror: Option<Arc<Mirror>>,
    system_mapping: Option<Mapping>,
    /// Where the bytes are, if the system has lent the MDL to the driver.
    lent: Option<u64>,
    /// The kernel's own bytes, if that is what was locked.
    kernel_bytes: Range<u64>,
    /// The first addresses of the pages that a mapping of page frames shows.
    shown: Vec<u64>,
}

/// The locked MDLs, by address.
#[derive(Default)]
pub(crate) struct LockedPages(Sharded<Mutex<HashMap<u64, Lock>>>);

impl LockedPages {
    fn shard(&self, mdl: Ptr<Mdl>) -> &Mutex<HashMap<u64, Lock>> {
        &self.0[(mdl.0 >> 5) as usize % SHARDS]
    }

    /// Turns an [`Mdl::of_pool`] into one whose bytes the driver reaches only by mapping it.
    pub fn lend_unmapped(&self, pointer: Ptr<Mdl>) -> Flow {
        let (mdl, nowhere) = (pointer.read()?, u64::from_ne_bytes([UNINITIALIZED; 8]));
        let lock = Lock { lent: Some(mdl.address()), ..Lock::default() };
        self.shard(pointer).lock().insert(pointer.0, lock);
        let first_page = nowhere & !(PAGE as u64 - 1);
        pointer.write(Mdl { flags: PAGES_LOCKED, system_address: nowhere, first_page, ..mdl })
    }

    pub fn take_back(&self, pointer: Ptr<Mdl>) {
        self.shard(pointer).lock().remove(&pointer.0);
    }

    fn any(&self, matches: impl Fn(&Lock) -> bool) -> bool {
        self.0.iter().any(|shard| shard.lock().values().any(&matches))
    }

    pub(super) fn holds(&self, address: u64) -> bool {
        self.any(|lock| lock.kernel_bytes.contains(&address))
    }

    /// Whether a page with any of `bytes` is mapped by its frame, or any of them is locked.
    pub(super) fn pins(&self, bytes: Range<u64>) -> bool {
        let overlaps = |it: &Range<u64>| it.start < bytes.end && bytes.start < it.end;
        let is_shown = |&page: &u64| overlaps(&(page..page + PAGE as u64));
        self.any(|lock| overlaps(&lock.kernel_bytes) || lock.shown.iter().any(is_shown))
    }

    pub fn of_process(&self, process: u64) -> u64 {
        let count = |locks: &HashMap<u64, Lock>| -> u64 {
            locks.values().filter(|lock| lock.process == Some(process)).map(|lock| lock.pages).sum()
        };
        self.0.iter().map(|shard| count(&shard.lock())).sum()
    }
}

/// Where another driver finds the bytes of an MDL that it is given, and the next MDL of the chain.
pub(crate) fn contents(kernel: &Kernel, pointer: Ptr<Mdl>) -> Flow<(Range<u64>, Ptr<Mdl>)> {
    let mdl = pointer.read()?;
    let start = if mdl.flags == u16::from_ne_bytes([FREED; 2]) {
        bug_check!(Mdl, "the MDL has been freed")
    } else if mdl.flags & (SOURCE_IS_NONPAGED_POOL | MAPPED_TO_SYSTEM_VA) != 0 {
        mdl.system_address
    } else {
        match kernel.locked_pages.shard(pointer).lock().get(&pointer.0) {
            Some(Lock { frames: Some((pages, offset)), .. }) => pages.range().start + offset,
            Some(Lock { mirror: Some(mirror), .. }) => mirror.address(),
            Some(lock) => lock.lent.unwrap_or(mdl.address()),
            None => bug_check!(Mdl, "the MDL is neither locked nor built for nonpaged pool"),
        }
    };
    Ok((start..start.saturating_add(mdl.byte_count.into()), Ptr::at(mdl.next)))
}

fn allocate(
    thread: &Thread<'_>,
    address: u64,
    byte_count: u32,
    secondary: bool,
    charge_quota: bool,
    irp: u64,
) -> Flow<u64> {
    if irp != 0 {
        bug_check!(Unmodelled, "the testbed has no IRP to attach an MDL to")
    }
    if secondary || charge_quota {
        thread.report(Rule::Parameter, "SecondaryBuffer and ChargeQuota must be FALSE");
    }
    require(byte_count <= MAX_LENGTH, Status::INSUFFICIENT_RESOURCES)?;
    let byte_offset = address as u32 % PAGE as u32;
    let first_page = address - u64::from(byte_offset);
    let system_address = u64::from_ne_bytes([UNINITIALIZED; 8]);
    let mdl = Mdl { first_page, byte_offset, byte_count, system_address, ..Mdl::new_zeroed() };
    let size = size_of::<Mdl>() + 8 * mdl.pages() as usize;
    let block = thread.allocate_pool(size, 16, UNINITIALIZED, Purpose::Mdl)?;
    Ptr::at(block).write(Mdl { size: size as u16, ..mdl })?;
    Ok(block)
}

fn free(thread: &Thread<'_>, mdl: Ptr<Mdl>) -> Flow {
    if thread.kernel.locked_pages.shard(mdl).lock().contains_key(&mdl.0) {
        bug_check!(Mdl, "the MDL's pages are still locked or mapped")
    }
    thread.kernel.pool.free(thread.kernel, mdl.0, |purpose| purpose == Purpose::Mdl).map(drop)
}

fn build_for_pool(thread: &Thread<'_>, pointer: Ptr<Mdl>) -> Flow {
    let (kernel, mdl) = (thread.kernel, pointer.read()?);
    if mdl.flags & (PAGES_LOCKED | MAPPED_TO_SYSTEM_VA) != 0 {
        bug_check!(Mdl, "the MDL is already locked, or has been freed")
    }
    kernel.loans.check_release(pointer.0..pointer.0 + 1)?;
    let (address, length) = (mdl.address(), mdl.byte_count as usize);
    let is_nonpaged = match kernel.pool.block_at(address) {
        Some((_, Purpose::Driver { paged: true, .. })) => false,
        Some((end, _)) => address + length as u64 <= end,
        None => {
            !thread.is_on_stack(address)
                && !kernel.processes.own_memory(address)
                && guarded::probe(address, length, false)
        }
    };
    if !is_nonpaged {
        bug_check!(Mdl, "the buffer is paged, on a stack, a user's, or longer than its block")
    }
    pointer.describe_pages(&mdl)?;
    let flags = mdl.flags | SOURCE_IS_NONPAGED_POOL;
    pointer.write(Mdl { flags, system_address: address, ..mdl })
}

/// Returns whether the address is pageable. A fault on a system address raises no exception.
fn check_system_address(kernel: &Kernel, address: u64) -> Flow<bool> {
    if kernel.processes.own_memory(address) {
        bug_check!(UserPointer, "a user address is probed as KernelMode")
    }
    let block = kernel.pool.block_at(address);
    if address >= SYSTEM_RANGE_START || (block.is_none() && kernel.physical.is_in_arena(address)) {
        bug_check!(Mdl, "bug check 0x50: {address:#x} is freed pool, or not memory")
    }
    Ok(matches!(block, Some((_, Purpose::Driver { paged: true, .. }))))
}

fn probe_and_lock(thread: &Thread<'_>, pointer: Ptr<Mdl>, mode: u8, operation: u32) -> Flow {
    let (kernel, mdl) = (thread.kernel, pointer.read()?);
    if mdl.flags & (PAGES_LOCKED | MAPPED_TO_SYSTEM_VA | SOURCE_IS_NONPAGED_POOL) != 0 {
        bug_check!(Mdl, "the MDL is already locked, or has been freed")
    }
    let (address, length) = (mdl.address(), mdl.byte_count as usize);
    let (process, is_pageable) = if mode == KERNEL_MODE {
        (&kernel.processes.system, check_system_address(kernel, address)?)
    } else {
        (thread.caller()?, true)
    };
    if mode != KERNEL_MODE && !exception::has_handler(thread)? {
        thread.report(Rule::UserPointer, "user memory is probed outside a __try block");
    }
    if is_pageable && thread.irql() > APC {
        thread.report(Rule::Irql, format!("pageable memory is locked at IRQL {}", thread.irql()));
    }
    if thread.must_fail("MmProbeAndLockPages") {
        return Err(Exit::Raised(Status::INSUFFICIENT_RESOURCES));
    }

    let write = operation != IO_READ_ACCESS;
    let frames = process.region_with(address, length).map(|region| region.resolve(address, write));
    let mirror = process.twin.get().map(|twin| twin.lock(address, length, write));
    let accessible = match &mirror {
        Some(mirror) => mirror.is_some(),
        None => {
            (frames.is_some() || guarded::probe(address, length, write))
                && (mode == KERNEL_MODE || !kernel.is_system_space(address, length))
        }
    };
    if length == 0 || !accessible {
        return Err(Exit::Raised(Status::ACCESS_VIOLATION));
    }
    // Pages that are locked twice count twice, which Windows would spare.
    let resident = kernel.memory.take(mdl.pages() * PAGE as u64);
    resident.map_err(|_| Exit::Raised(Status::INSUFFICIENT_RESOURCES))?;
    let (process, mirror) = (Some(process.id), mirror.flatten());
    let mut lock = Lock { process, pages: mdl.pages(), frames, mirror, ..Lock::default() };
    if mode == KERNEL_MODE {
        lock.kernel_bytes = address..address + length as u64;
        pointer.describe_pages(&mdl)?;
    }
    kernel.locked_pages.shard(pointer).lock().insert(pointer.0, lock);
    let flags = mdl.flags | PAGES_LOCKED | if write { WRITE_OPERATION } else { 0 };
    pointer.write(Mdl { flags, ..mdl })
}

fn map(
    thread: &Thread<'_>,
    pointer: Ptr<Mdl>,
    mode: u8,
    _caching: u32,
    _requested_address: u64,
    bug_check_on_failure: u32,
    priority: u32,
) -> Flow<u64> {
    if mode != KERNEL_MODE {
        bug_check!(Unmodelled, "the testbed does not map into user space")
    }
    if bug_check_on_failure != 0 {
        thread.report(Rule::Parameter, "BugCheckOnFailure must be FALSE");
    }
    let (mdl, mut locks) = (pointer.read()?, thread.kernel.locked_pages.shard(pointer).lock());
    if mdl.flags & PAGES_LOCKED != 0 && !locks.contains_key(&pointer.0) {
        let frames = (0..mdl.pages()).map(|page| pointer.frame(page).read());
        let frames = frames.collect::<Flow<Vec<u64>>>()?;
        // A free of pool takes the two locks in the other order.
        let (mapping, shown) =
            MutexGuard::unlocked(&mut locks, || physical::map(thread.kernel, &frames))?;
        locks.insert(pointer.0, Lock { system_mapping: Some(mapping), shown, ..Lock::default() });
    }
    let Some(lock) = locks.get_mut(&pointer.0).filter(|_| mdl.flags & MAPPED_TO_SYSTEM_VA == 0)
    else {
        bug_check!(Mdl, "the MDL is not locked, or is already mapped")
    };
    let mut system_address = lock.lent.unwrap_or(mdl.address());
    if let Some((pages, offset)) = &lock.frames {
        let writable = mdl.flags & WRITE_OPERATION != 0 && priority & MAPPING_NO_WRITE == 0;
        let mapping = pages.alias_with(if writable { Access::WRITE } else { Access::READ });
        let mapping = mapping.map_err(|_| Status::INSUFFICIENT_RESOURCES)?;
        system_address = mapping.range().start + offset;
        lock.system_mapping = Some(mapping);
    } else if let Some(mirror) = &lock.mirror {
        system_address = mirror.address();
    } else if let Some(mapping) = &lock.system_mapping {
        system_address = mapping.range().start + u64::from(mdl.byte_offset);
    }
    pointer.write(Mdl { flags: mdl.flags | MAPPED_TO_SYSTEM_VA, system_address, ..mdl })?;
    Ok(system_address)
}

fn unmap(thread: &Thread<'_>, address: u64, pointer: Ptr<Mdl>) -> Flow {
    let (mdl, mut locks) = (pointer.read()?, thread.kernel.locked_pages.shard(pointer).lock());
    let is_mapped = mdl.flags & MAPPED_TO_SYSTEM_VA != 0 && mdl.system_address == address;
    match locks.get_mut(&pointer.0).filter(|_| is_mapped) {
        Some(Lock { process: None, .. }) => _ = locks.remove(&pointer.0),
        Some(lock) => lock.system_mapping = None,
        None => bug_check!(Mdl, "the MDL is not mapped at {address:#x}"),
    }
    pointer.write(Mdl { flags: mdl.flags & !MAPPED_TO_SYSTEM_VA, ..mdl })
}

fn unlock(thread: &Thread<'_>, pointer: Ptr<Mdl>) -> Flow {
    thread.kernel.loans.check_release(pointer.0..pointer.0.saturating_add(1))?;
    let lock = thread.kernel.locked_pages.shard(pointer).lock().remove(&pointer.0);
    let Some(lock) = lock.filter(|lock| lock.process.is_some()) else {
        bug_check!(Mdl, "the MDL is not locked")
    };
    thread.kernel.memory.give(lock.pages * PAGE as u64);
    let mdl = pointer.read()?;
    let flags = mdl.flags & !(PAGES_LOCKED | MAPPED_TO_SYSTEM_VA | WRITE_OPERATION);
    pointer.write(Mdl { flags, ..mdl })
}
