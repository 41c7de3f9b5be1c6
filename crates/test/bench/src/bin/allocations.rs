//! The allocations of a post and its poll, in the driver that `$IBBUS_SYS` names and in the library.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::hint::black_box;

use anyhow::{Result, ensure};
use bench::flow::Flow;
use bench::report;
use ibal::testbed;
use system_tests::Bed;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

/// Counts each thread's allocations, but for those that the testbed makes in place of Windows' I/O manager.
struct Counting;

#[allow(unsafe_code)]
// SAFETY: the system's allocator does all the work, and the counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + u64::from(!testbed::is_in_ioctl()));
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block came from `alloc`.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn main() -> Result<()> {
    const MESSAGES: u64 = 10_000;
    let before = ALLOCATIONS.get();
    drop(black_box(Box::new(0u8)));
    ensure!(ALLOCATIONS.get() == before + 1, "allocations are not being counted");

    let bed = Bed::boot();
    let flow = Flow::new(&bed);
    (0..1000).try_for_each(|_| flow.message())?;
    let before = (bed.counters().allocations, ALLOCATIONS.get());
    (0..MESSAGES).try_for_each(|_| flow.message())?;
    let library = ALLOCATIONS.get() - before.1;
    let driver = bed.counters().allocations - before.0;
    eprintln!("{MESSAGES} messages: {driver} allocations in the driver, {library} in the library");
    report("post_poll_allocations", (driver + library) as f64 / (2 * MESSAGES) as f64);
    Ok(())
}
