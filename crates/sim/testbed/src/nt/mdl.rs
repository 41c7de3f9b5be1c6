//! Memory descriptor lists, through which the driver reaches user memory.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::pool::Purpose;
use super::{KERNEL_MODE, SHARDS, Sharded, Thread};
use crate::flow::{Exit, Flow, Ptr, bug_check, require};
use crate::host::{Access, Mapping, PAGE, guarded};
use crate::remote::Mirror;
use crate::routine::{Routine, routines};
use crate::{Rule, Status, UNINITIALIZED};

pub(super) const EXPORTS: &[Routine] = routines! {
    IoAllocateMdl: DISPATCH => allocate [fallible],
    IoFreeMdl: DISPATCH => free,
    MmProbeAndLockPages: APC => probe_and_lock,
    MmUnlockPages: DISPATCH => unlock,
    MmMapLockedPagesSpecifyCache: DISPATCH => map [fallible],
    MmUnmapLockedPages: DISPATCH => unmap,
};

const MAPPED_TO_SYSTEM_VA: u16 = 0x1;
const PAGES_LOCKED: u16 = 0x2;
const WRITE_OPERATION: u16 = 0x80;
const IO_READ_ACCESS: u32 = 0;
const MAPPING_NO_WRITE: u32 = 0x8000_0000;
const MAX_LENGTH: u32 = u32::MAX - (PAGE as u32 - 1);

/// `MDL`, without the page frame numbers that follow it.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Mdl {
    _next: u64,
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
    fn address(&self) -> u64 {
        self.first_page.wrapping_add(self.byte_offset.into())
    }

    fn pages(&self) -> u64 {
        (u64::from(self.byte_offset) + u64::from(self.byte_count)).div_ceil(PAGE as u64)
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
}

/// The locked MDLs, by address.
#[derive(Default)]
pub(crate) struct LockedPages(Sharded<Mutex<HashMap<u64, Lock>>>);

impl LockedPages {
    fn shard(&self, mdl: Ptr<Mdl>) -> &Mutex<HashMap<u64, Lock>> {
        &self.0[(mdl.0 >> 5) as usize % SHARDS]
    }

    pub fn of_process(&self, process: u64) -> u64 {
        let count = |locks: &HashMap<u64, Lock>| -> u64 {
            locks.values().filter(|lock| lock.process == Some(process)).map(|lock| lock.pages).sum()
        };
        self.0.iter().map(|shard| count(&shard.lock())).sum()
    }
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

fn probe_and_lock(thread: &Thread<'_>, pointer: Ptr<Mdl>, mode: u8, operation: u32) -> Flow {
    let (kernel, mdl) = (thread.kernel, pointer.read()?);
    if mdl.flags & (PAGES_LOCKED | MAPPED_TO_SYSTEM_VA) != 0 {
        bug_check!(Mdl, "the MDL is already locked, or has been freed")
    }
    let (address, length) = (mdl.address(), mdl.byte_count as usize);
    if mode == KERNEL_MODE && kernel.processes.own_memory(address) {
        bug_check!(UserPointer, "a user address is probed as KernelMode")
    }
    let process = if mode == KERNEL_MODE { &kernel.processes.system } else { thread.caller()? };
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
    let lock = Lock { process, pages: mdl.pages(), frames, mirror, system_mapping: None };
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
        let frame = |page| pointer.field(size_of::<Mdl>() as u64 + 8 * page).read();
        let frames = (0..mdl.pages()).map(frame).collect::<Flow<Vec<u64>>>()?;
        let system_mapping = Some(thread.kernel.physical.map(&frames)?);
        locks.insert(pointer.0, Lock { system_mapping, ..Lock::default() });
    }
    let Some(lock) = locks.get_mut(&pointer.0).filter(|_| mdl.flags & MAPPED_TO_SYSTEM_VA == 0)
    else {
        bug_check!(Mdl, "the MDL is not locked, or is already mapped")
    };
    let mut system_address = mdl.address();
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
    let lock = thread.kernel.locked_pages.shard(pointer).lock().remove(&pointer.0);
    let Some(lock) = lock.filter(|lock| lock.process.is_some()) else {
        bug_check!(Mdl, "the MDL is not locked")
    };
    thread.kernel.memory.give(lock.pages * PAGE as u64);
    let mdl = pointer.read()?;
    let flags = mdl.flags & !(PAGES_LOCKED | MAPPED_TO_SYSTEM_VA | WRITE_OPERATION);
    pointer.write(Mdl { flags, ..mdl })
}
