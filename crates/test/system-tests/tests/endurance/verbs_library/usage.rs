//! What the library holds: memory, threads, descriptors, and objects in the driver.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::OnceCell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};
use std::{fs, thread};

use ibal::Instance;
use system_tests::{Bed, PATIENCE};

use super::{Library, THREADS, alone, runs_the_library};

/// For tables that have grown to their working size, and the testbed's records of the requests that wait.
const SPARE_BLOCKS: usize = 48;

static IS_COUNTING: AtomicBool = AtomicBool::new(false);
static BLOCKS: AtomicUsize = AtomicUsize::new(0);

/// Counts what the library's threads allocate outside the driver. A byte behind each block says whether it is one of those.
struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

pub fn start_counting() {
    IS_COUNTING.store(true, Relaxed);
}

/// An open or a poll also runs the driver, whose pool the testbed holds back after it is freed. That is known by its
/// alignment, which of the library's blocks only rings and hash tables have.
fn is_counted(layout: Layout) -> bool {
    thread_local!(static RUNS_THE_LIBRARY: OnceCell<bool> = const { OnceCell::new() });
    IS_COUNTING.load(Relaxed)
        && layout.align() < 16
        && !testbed::is_in_ioctl()
        && RUNS_THE_LIBRARY.with(|it| *it.get_or_init(runs_the_library))
}

fn with_mark(layout: Layout) -> Layout {
    layout.extend(Layout::new::<bool>()).unwrap().0
}

impl Counting {
    /// # Safety
    ///
    /// The block is null, or has room for the mark.
    unsafe fn mark(block: *mut u8, layout: Layout) -> *mut u8 {
        if !block.is_null() {
            let is_counted = is_counted(layout);
            // SAFETY: as the caller promises.
            unsafe { block.add(layout.size()).write(is_counted.into()) };
            if is_counted {
                BLOCKS.fetch_add(1, Relaxed);
            }
        }
        block
    }
}

// SAFETY: each block is one of the system's, with room for the mark.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe { Self::mark(System.alloc(with_mark(layout)), layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe { Self::mark(System.alloc_zeroed(with_mark(layout)), layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe {
            if block.add(layout.size()).read() != 0 {
                BLOCKS.fetch_sub(1, Relaxed);
            }
            System.dealloc(block, with_mark(layout));
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub threads: usize,
    /// A channel has two. The machine's network is in memory, and has none.
    pub sockets: usize,
    pub objects: usize,
    /// Their bytes would say little, since any thread's open may double one of the testbed's tables.
    blocks: usize,
}

impl Usage {
    fn is_within(self, before: Self) -> bool {
        (self.threads, self.sockets) == (before.threads, before.sockets)
            && self.objects <= before.objects
            && self.blocks <= before.blocks + SPARE_BLOCKS
    }
}

impl Library {
    pub fn usage(&self, observer: &Instance) -> Usage {
        let entries = |folder| fs::read_dir(folder).unwrap().flatten().map(|entry| entry.path());
        let names = entries("/proc/self/task").flat_map(|it| fs::read_to_string(it.join("comm")));
        let files = entries("/proc/self/fd").flat_map(fs::read_link);
        let objects = observer.objects().unwrap();
        Usage {
            threads: names.filter(|name| THREADS.contains(&name.trim_end())).count(),
            sockets: files.filter(|file| file.to_string_lossy().starts_with("socket:")).count(),
            objects: objects.iter().filter(|object| object.process == self.process).count(),
            blocks: BLOCKS.load(Relaxed),
        }
    }

    /// Waits until the library holds no more than `before`.
    #[track_caller]
    pub fn settle(&self, observer: &Instance, before: Usage) -> Usage {
        let start = Instant::now();
        loop {
            let now = self.usage(observer);
            if now.is_within(before) {
                return now;
            }
            assert!(start.elapsed() < PATIENCE, "the library had {before:?}, and has {now:?}");
            thread::sleep(Duration::from_millis(1));
        }
    }
}

#[test]
fn what_a_program_keeps_is_noticed() {
    alone("verbs_library::usage::what_a_program_keeps_is_noticed", || {
        let bed = Bed::boot();
        let (library, observer) = (Library::load(&bed), bed.instance());
        let adapter = observer.adapters().unwrap()[0];
        let usage_after = |name| {
            library.succeed(name, adapter, [127, 0, 0, 1].into());
            library.usage(&observer)
        };
        let (before, kept) = (usage_after("start"), usage_after("keep_everything"));
        for only_one_part in [
            Usage { sockets: kept.sockets, ..before },
            Usage { objects: kept.objects, ..before },
            Usage { blocks: kept.blocks, ..before },
        ] {
            assert!(!only_one_part.is_within(before), "{only_one_part:?}");
        }
    });
}
