//! What tracking adds to an allocation and its free, in a release build.
//!
//! The untracked side asks the system's allocator for zeroed memory, as `wdk-alloc` does. The
//! result is the worse of two patterns: one block at a time, and a thousand at a time.

use std::alloc::{GlobalAlloc, Layout, System};
use std::hint::black_box;

use anyhow::Result;
use bench::{cpu_nanos, ratio, report};
use complib_kmode::mem::{Box, Tag};

const OPERATIONS: usize = 2_000_000;

type Value = [u64; 8];

struct Untracked(*mut u8);

#[allow(unsafe_code)]
impl Untracked {
    fn new(value: Value) -> Self {
        // SAFETY: The layout is not empty, and the block is written only if it exists.
        unsafe {
            let block = black_box(System.alloc_zeroed(black_box(Layout::new::<Value>())));
            assert!(!block.is_null());
            block.cast::<Value>().write(value);
            Self(block)
        }
    }
}

#[allow(unsafe_code)]
impl Drop for Untracked {
    fn drop(&mut self) {
        // SAFETY: The block came from `new`.
        unsafe { System.dealloc(self.0, Layout::new::<Value>()) }
    }
}

fn measure<T>(live: usize, allocate: impl Fn() -> T) -> Result<f64> {
    let mut blocks = Vec::with_capacity(live);
    let nanos = cpu_nanos(|| {
        for _ in 0..OPERATIONS / live {
            blocks.extend((0..live).map(|_| allocate()));
            black_box(&mut blocks).clear();
        }
    });
    Ok(nanos / OPERATIONS as f64)
}

fn run() -> Result<()> {
    let mut cases = Vec::new();
    for live in [1, 1000] {
        let tracked =
            || measure(live, || Box::<Value>::try_new(Tag::new(b"Bnch"), [1; 8]).unwrap());
        let untracked = || measure(live, || Untracked::new([1; 8]));
        cases.push(ratio(&format!("tracker, {live} live"), 9, tracked, untracked)?);
    }
    report("tracker_overhead", bench::Trials::worst(cases));
    Ok(())
}

fn main() -> Result<()> {
    // The C library leaves out its locks while a process has one thread, which no kernel pool can.
    std::thread::spawn(run).join().expect("the benchmark panicked")
}
