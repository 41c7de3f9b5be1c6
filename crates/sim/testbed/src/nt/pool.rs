//! Pool, with guard bytes around each block and a quarantine for freed ones.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::memory::footprint;
use super::{APC, Kernel, SHARDS, Sharded, Thread, shard};
use crate::flow::{Exit, Flow, Ptr, bug_check, require};
use crate::host::{Arena, Block, PAGE, guarded, valgrind};
use crate::routine::{Routine, routines};
use crate::{Counters, Rule, Status, UNINITIALIZED};

pub(super) const EXPORTS: &[Routine] = routines! {
    ExAllocatePool2: DISPATCH => allocate [fallible],
    ExAllocatePoolWithTag: DISPATCH => allocate_by_type [fallible],
    ExFreePool: DISPATCH => free,
    ExFreePoolWithTag: DISPATCH => free_with_tag,
};

const FLAG_UNINITIALIZED: u64 = 0x2;
const FLAG_CACHE_ALIGNED: u64 = 0x8;
const FLAG_RAISE_ON_FAILURE: u64 = 0x20;
const FLAG_NON_PAGED: u64 = 0x40;
const FLAG_NON_PAGED_EXECUTE: u64 = 0x80;
const FLAG_PAGED: u64 = 0x100;

/// `POOL_TYPE`, and the flags that may be added to one.
const TYPE_PAGED: u32 = 0x1;
const TYPE_CACHE_ALIGNED: u32 = 0x4;
const TYPE_RAISE: u32 = 0x10;
const TYPE_COLD: u32 = 0x100;
const TYPE_NO_EXECUTE: u32 = 0x200;
const TYPE_ZERO: u32 = 0x400;

/// Larger requests fail, as they would on a small machine.
const MAX_SIZE: usize = 1 << 30;
pub(crate) const GUARD_SIZE: usize = 16;
pub(crate) const GUARD: u8 = 0xFD;
pub(crate) const FREED: u8 = 0xDD;
/// Freed blocks that each shard holds back. Only blocks up to a page are held.
const QUARANTINE: usize = 256;

/// What a block is for, which decides who may free it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Purpose {
    Driver {
        tag: u32,
        paged: bool,
    },
    Mdl,
    Irp,
    MibTable,
    DeviceExtension,
    WorkItem,
    /// The kernel's or the framework's own memory, which the driver sees but does not own.
    System,
}

/// In front of the caller's bytes lie the block's locator and then eight guard bytes.
struct Allocation {
    block: Block,
    offset: usize,
    size: usize,
    purpose: Purpose,
    caller: u64,
}

impl Allocation {
    fn address(&self) -> u64 {
        self.block.address() + self.offset as u64
    }

    fn bytes(&self) -> Range<u64> {
        self.address()..self.address() + self.size as u64
    }

    fn rear_guard(&self) -> Range<u64> {
        self.bytes().end..self.bytes().end + GUARD_SIZE as u64
    }

    fn is_intact(&self) -> bool {
        let end = self.offset + self.size;
        valgrind::allow(self.rear_guard());
        self.block.holds_only(self.offset - 8..self.offset, GUARD)
            && self.block.holds_only(end..end + GUARD_SIZE, GUARD)
    }

    fn is_untouched_since_free(&self) -> bool {
        valgrind::allow(self.bytes());
        self.block.holds_only(self.offset..self.offset + self.size, FREED)
    }

    fn describe(&self, kernel: &Kernel) -> String {
        format!("{} bytes of {}", self.size, origin(kernel, self.purpose, self.caller))
    }
}

fn origin(kernel: &Kernel, purpose: Purpose, caller: u64) -> String {
    let caller = kernel.describe(caller);
    match purpose {
        Purpose::Driver { tag, .. } => {
            format!("pool with tag '{}' from {caller}", tag.to_le_bytes().escape_ascii())
        }
        Purpose::Mdl => format!("MDL from {caller}"),
        Purpose::Irp => format!("IRP from {caller}"),
        Purpose::MibTable => format!("MIB table from {caller}"),
        Purpose::DeviceExtension => format!("device extension from {caller}"),
        Purpose::WorkItem => format!("work item from {caller}"),
        Purpose::System => "a kernel object or an object context".into(),
    }
}

#[derive(Default)]
struct Shard {
    slots: Vec<Option<Allocation>>,
    free_slots: Vec<usize>,
    /// The end of each of the driver's own blocks, by its start.
    extents: BTreeMap<u64, u64>,
    quarantine: VecDeque<Allocation>,
    counters: Counters,
}

#[derive(Default)]
pub(crate) struct Pool(Sharded<Mutex<Shard>>);

impl Pool {
    /// Zeroed memory that the kernel or the framework shows to the driver.
    pub fn allocate_system(&self, size: usize) -> Flow<u64> {
        self.allocate(size, 16, 0, Purpose::System, 0, None)
    }

    pub(super) fn allocate(
        &self,
        size: usize,
        alignment: usize,
        fill: u8,
        purpose: Purpose,
        caller: u64,
        arena: Option<&Arc<Arena>>,
    ) -> Flow<u64> {
        require(size <= MAX_SIZE, Status::INSUFFICIENT_RESOURCES)?;
        let offset = if size + alignment > PAGE { PAGE } else { alignment };
        let length = offset + size + GUARD_SIZE;
        let block =
            arena.map_or_else(|| Block::new(length, offset), |it| Block::in_arena(it, length));
        let block = block.ok_or(Status::INSUFFICIENT_RESOURCES)?;
        block.fill(offset - 8..offset, GUARD);
        block.fill(offset..offset + size, fill);
        block.fill(offset + size..offset + size + GUARD_SIZE, GUARD);
        let allocation = Allocation { block, offset, size, purpose, caller };
        let (Range { start: address, end }, home) = (allocation.bytes(), shard());
        valgrind::forbid(allocation.rear_guard());
        // Rust's allocator asks for zeroed pool, but promises its callers nothing.
        if matches!(purpose, Purpose::Driver { .. }) {
            valgrind::mark_undefined(address..end);
        }

        let mut shard = self.0[home].lock();
        let slot = shard.free_slots.pop().unwrap_or(shard.slots.len());
        if slot == shard.slots.len() {
            shard.slots.push(None);
        }
        shard.slots[slot] = Some(allocation);
        if purpose != Purpose::System {
            shard.extents.insert(address, end);
            shard.counters.allocations += 1;
            shard.counters.live_allocations += 1;
            shard.counters.live_bytes += size as u64;
            shard.counters.pool_bytes += footprint(size);
        }
        Ptr::at(address - 16).write((slot * SHARDS + home) as u64)?;
        Ok(address)
    }

    pub fn free_system(&self, kernel: &Kernel, address: u64) -> Flow {
        self.free(kernel, address, |purpose| purpose == Purpose::System).map(drop)
    }

    /// Frees a block whose purpose the caller `accepts`, and returns that purpose.
    pub fn free(
        &self,
        kernel: &Kernel,
        address: u64,
        accepts: impl FnOnce(Purpose) -> bool,
    ) -> Flow<Purpose> {
        let locator = guarded::read::<u64>(address.wrapping_sub(16)).unwrap_or(0) as usize;
        let (mut shard, slot) = (self.0[locator % SHARDS].lock(), locator / SHARDS);
        let live = shard.slots.get_mut(slot).and_then(|slot| {
            slot.take_if(|allocation| {
                allocation.address() == address && accepts(allocation.purpose)
            })
        });
        let Some(allocation) = live else {
            match shard.quarantine.iter().find(|freed| freed.address() == address) {
                Some(freed) => bug_check!(Pool, "double free of {}", freed.describe(kernel)),
                None => bug_check!(Pool, "{address:#x} is not a live block of this kind and tag"),
            }
        };
        kernel.loans.check_release(allocation.bytes())?;
        if kernel.physical.is_in_arena(address) && kernel.locked_pages.pins(allocation.bytes()) {
            let block = allocation.describe(kernel);
            bug_check!(Pool, "{block} is freed while its pages are mapped or locked")
        }
        if !allocation.is_intact() {
            bug_check!(Pool, "overrun of {}", allocation.describe(kernel))
        }
        let Allocation { offset, size, purpose, .. } = allocation;
        shard.free_slots.push(slot);
        if purpose != Purpose::System {
            shard.extents.remove(&address);
            shard.counters.live_allocations -= 1;
            shard.counters.live_bytes -= size as u64;
            shard.counters.pool_bytes -= footprint(size);
            kernel.memory.give(footprint(size));
        }
        allocation.block.fill(offset..offset + size.min(PAGE), FREED);
        valgrind::forbid(allocation.bytes());
        if let Some(order) = &kernel.lock_order {
            order.forget(allocation.bytes());
        }
        if size <= PAGE {
            shard.quarantine.push_back(allocation);
        }
        if shard.quarantine.len() > QUARANTINE
            && let Some(oldest) = shard.quarantine.pop_front()
            && !oldest.is_untouched_since_free()
        {
            bug_check!(Pool, "write after free to {}", oldest.describe(kernel))
        }
        Ok(purpose)
    }

    pub fn counters(&self) -> Counters {
        self.0.iter().map(|shard| shard.lock().counters).fold(Counters::default(), |sum, part| {
            Counters {
                allocations: sum.allocations + part.allocations,
                live_allocations: sum.live_allocations + part.live_allocations,
                live_bytes: sum.live_bytes + part.live_bytes,
                pool_bytes: sum.pool_bytes + part.pool_bytes,
                ..sum
            }
        })
    }

    /// Whether any of `bytes` lies in a block that the driver has allocated.
    pub(super) fn overlaps(&self, bytes: Range<u64>) -> bool {
        self.0.iter().any(|shard| {
            let shard = shard.lock();
            shard.extents.range(..bytes.end).next_back().is_some_and(|(_, &end)| end > bytes.start)
        })
    }

    /// The driver's block that `address` lies in: its end and its purpose.
    pub(super) fn block_at(&self, address: u64) -> Option<(u64, Purpose)> {
        self.0.iter().cycle().skip(shard()).take(SHARDS).find_map(|shard| {
            let shard = shard.lock();
            let below = shard.extents.range(..=address).next_back();
            let (&start, &end) = below.filter(|(_, end)| address < **end)?;
            let slot = guarded::read::<usize>(start - 16)? / SHARDS;
            Some((end, shard.slots.get(slot)?.as_ref()?.purpose))
        })
    }

    pub fn blocks(&self) -> Vec<Range<u64>> {
        let of_shard =
            |shard: &Shard| Vec::from_iter(shard.slots.iter().flatten().map(Allocation::bytes));
        self.0.iter().flat_map(|shard| of_shard(&shard.lock())).collect()
    }

    pub(super) fn leaks(&self, kernel: &Kernel) -> Vec<String> {
        let mut sites = BTreeMap::<_, (usize, usize)>::new();
        for shard in &self.0 {
            for live in shard.lock().slots.iter().flatten() {
                let (blocks, bytes) = sites.entry((live.purpose, live.caller)).or_default();
                (*blocks, *bytes) = (*blocks + 1, *bytes + live.size);
            }
        }
        let leaked = sites.into_iter().filter(|((purpose, _), _)| *purpose != Purpose::System);
        leaked
            .map(|((purpose, caller), (blocks, bytes))| {
                format!("{bytes} bytes in {blocks} blocks of {}", origin(kernel, purpose, caller))
            })
            .collect()
    }

    /// Records the damage that no later free will come across.
    pub(super) fn check_guards(&self, kernel: &Kernel) {
        for shard in &self.0 {
            let shard = shard.lock();
            for live in shard.slots.iter().flatten().filter(|live| !live.is_intact()) {
                kernel.record(Rule::Pool, format!("overrun of {}", live.describe(kernel)));
            }
            for freed in shard.quarantine.iter().filter(|freed| !freed.is_untouched_since_free()) {
                kernel
                    .record(Rule::Pool, format!("write after free to {}", freed.describe(kernel)));
            }
        }
    }
}

impl Thread<'_> {
    /// Memory that the driver has asked for, and must free.
    pub fn allocate_pool(
        &self,
        size: usize,
        alignment: usize,
        fill: u8,
        purpose: Purpose,
    ) -> Flow<u64> {
        let (kernel, bytes) = (self.kernel, footprint(size.min(MAX_SIZE)));
        kernel.memory.take(bytes)?;
        let caller = self.return_address();
        let is_for_data = matches!(purpose, Purpose::Driver { .. } | Purpose::DeviceExtension);
        let arena =
            (is_for_data && kernel.is_clients(caller)).then(|| kernel.physical.arena()).flatten();
        let block = kernel.pool.allocate(size, alignment, fill, purpose, caller, arena);
        block.inspect_err(|_| kernel.memory.give(bytes))
    }
}

fn check_paged_irql(thread: &Thread<'_>, paged: bool) {
    if paged && thread.irql() > APC {
        thread.report(Rule::Irql, format!("paged pool at IRQL {}", thread.irql()));
    }
}

fn allocate(thread: &Thread<'_>, flags: u64, size: usize, tag: u32) -> Flow<u64> {
    let pool = flags & (FLAG_NON_PAGED | FLAG_NON_PAGED_EXECUTE | FLAG_PAGED);
    require(pool.count_ones() == 1 && tag != 0, Status::INVALID_PARAMETER)?;
    if size == 0 {
        thread.report(Rule::Pool, "an allocation of zero bytes");
    }
    let paged = pool == FLAG_PAGED;
    check_paged_irql(thread, paged);
    let alignment = if flags & FLAG_CACHE_ALIGNED != 0 { 64 } else { 16 };
    let fill = if flags & FLAG_UNINITIALIZED != 0 { UNINITIALIZED } else { 0 };
    let purpose = Purpose::Driver { tag, paged };
    match thread.allocate_pool(size, alignment, fill, purpose) {
        Err(Exit::Failed(status)) if flags & FLAG_RAISE_ON_FAILURE != 0 => {
            Err(Exit::Raised(status))
        }
        result => result,
    }
}

fn allocate_by_type(thread: &Thread<'_>, kind: u32, size: usize, tag: u32) -> Flow<u64> {
    let known =
        TYPE_PAGED | TYPE_CACHE_ALIGNED | TYPE_RAISE | TYPE_COLD | TYPE_NO_EXECUTE | TYPE_ZERO;
    if kind & !known != 0 {
        bug_check!(Pool, "{kind:#x} is a must-succeed pool, or no pool type that a driver may use")
    }
    let mut characters = tag.to_le_bytes().into_iter().rev().skip_while(|&byte| byte == 0);
    if tag == 0 || !characters.all(|byte| (b' '..=b'~').contains(&byte)) {
        bug_check!(Pool, "the tag {tag:#x} is not one to four printable characters")
    }
    let flag = |bit, set, clear| if kind & bit != 0 { set } else { clear };
    let flags = flag(TYPE_PAGED, FLAG_PAGED, FLAG_NON_PAGED)
        | flag(TYPE_CACHE_ALIGNED, FLAG_CACHE_ALIGNED, 0)
        | flag(TYPE_RAISE, FLAG_RAISE_ON_FAILURE, 0)
        | flag(TYPE_ZERO, 0, FLAG_UNINITIALIZED);
    allocate(thread, flags, size, tag)
}

fn free(thread: &Thread<'_>, address: u64) -> Flow {
    free_with_tag(thread, address, 0)
}

fn free_with_tag(thread: &Thread<'_>, address: u64, given: u32) -> Flow {
    let accepts =
        |purpose| matches!(purpose, Purpose::Driver { tag, .. } if given == 0 || given == tag);
    let purpose = thread.kernel.pool.free(thread.kernel, address, accepts)?;
    check_paged_irql(thread, matches!(purpose, Purpose::Driver { paged: true, .. }));
    Ok(())
}
