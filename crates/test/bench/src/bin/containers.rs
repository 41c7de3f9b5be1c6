//! The quick list, map and pool against OpenSM's component library, whose loops are in C.
//!
//! Each trial of either side is a new process. Both see the same keys, and objects that take the
//! same room on the heap. A result is the worst ratio over its cases.

use std::hint::black_box;
use std::sync::atomic::{Ordering, compiler_fence};

use anyhow::{Context, Result};
use bench::{Trials, cpu_nanos, ratio, report};
use complib_kmode::list::{Adapter, ListArc, ListItem, QList, list_adapter};
use complib_kmode::map::{MapItem, QMap, map_adapter};
use complib_kmode::mem::{Arc, Tag};
use complib_kmode::pool::{PoolSize, QPool};
use xshell::{Shell, cmd};

const TAG: Tag = Tag::new(b"Bnch");
const TRIALS: usize = 7;
/// What the host's pool, the tracker and `Arc` put in front of a value.
const HEADER_BYTES: usize = 32;
const POOL_OBJECT_BYTES: usize = 64;

#[derive(Default)]
struct Listed {
    item: ListItem,
}

#[derive(Default)]
struct Mapped {
    item: MapItem,
}

list_adapter!(InList = Listed { item });
map_adapter!(InMap = Mapped { item });

fn barrier() {
    compiler_fence(Ordering::SeqCst);
}

fn make_objects<A: Adapter<Value: Default>>(items: usize) -> Vec<ListArc<A>> {
    let make = |_| ListArc::claim(Arc::try_new(TAG, Default::default()).unwrap()).ok().unwrap();
    (0..items).map(make).collect()
}

fn list(items: usize, rounds: usize) -> f64 {
    let (mut objects, mut list) = (make_objects::<InList>(items), QList::try_new(TAG).unwrap());
    cpu_nanos(|| {
        for _ in 0..rounds {
            for object in objects.drain(..) {
                list.insert_tail(object);
                barrier();
            }
            objects.extend((0..items).map(|_| (list.remove_head().unwrap(), barrier()).0));
        }
    })
}

fn map(items: usize, rounds: usize, random: bool) -> f64 {
    let (mut objects, mut map) = (make_objects::<InMap>(items), QMap::try_new(TAG).unwrap());
    let mut state = 1u64;
    let mut next_random = || {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        state
    };
    let round = |_| {
        let keys =
            Vec::from_iter((0..items as u64).map(|i| if random { next_random() } else { i }));
        let mut order = keys.clone();
        for i in (1..items).filter(|_| random) {
            order.swap(i, next_random() as usize % (i + 1));
        }
        cpu_nanos(|| {
            for (&key, object) in keys.iter().zip(objects.drain(..)) {
                map.insert(key, object).unwrap();
            }
            order.iter().for_each(|&key| _ = black_box(map.get(key).unwrap()));
            objects.extend(order.iter().map(|&key| map.remove(key).unwrap()));
        })
    };
    (0..rounds).map(round).sum()
}

fn pool(items: usize, rounds: usize) -> f64 {
    let size = PoolSize { min: items, max: items, grow: 0 };
    let mut pool = QPool::try_new(TAG, size, || [0u8; POOL_OBJECT_BYTES - 8]).unwrap();
    let pool = black_box(&mut pool);
    // As in C, the array's pages exist before the clock starts.
    let mut objects = Vec::with_capacity(items);
    black_box(objects.spare_capacity_mut()).fill_with(std::mem::MaybeUninit::zeroed);
    cpu_nanos(|| {
        for _ in 0..rounds {
            objects.extend((0..items).map(|_| (pool.get().unwrap(), barrier()).0));
            for object in objects.drain(..) {
                assert!(pool.put(object).is_ok());
                barrier();
            }
        }
    })
}

fn trial(case: &str, items: usize, rounds: usize) {
    let nanos = match case {
        "list" => list(items, rounds),
        "pool" => pool(items, rounds),
        _ => map(items, rounds, case == "random"),
    };
    println!("{}", nanos / (items * rounds) as f64);
}

fn main() -> Result<()> {
    if let [_, case, items, rounds, _] = &Vec::from_iter(std::env::args())[..] {
        trial(case, items.parse()?, rounds.parse()?);
        return Ok(());
    }
    let (sh, ours) = (Shell::new()?, std::env::current_exe()?);
    let theirs = ours.with_file_name("osmcomp");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/peers/osmcomp.c");
    cmd!(sh, "gcc -O2 -Wall -Wextra -Werror -isystem /usr/include/infiniband {source} -losmcomp -o {theirs}")
        .quiet()
        .run()
        .context("the peer needs Debian's gcc and libopensm-dev")?;

    for (name, cases, operations, bytes) in [
        ("qlist", &["list"][..], 10_000_000, HEADER_BYTES + size_of::<Listed>()),
        ("qmap", &["ascending", "random"], 1_000_000, HEADER_BYTES + size_of::<Mapped>()),
        ("qpool", &["pool"], 10_000_000, POOL_OBJECT_BYTES),
    ] {
        let mut results = Vec::new();
        for (case, items) in cases.iter().flat_map(|case| [(case, 1000), (case, 1_000_000)]) {
            let sizes = &[items, operations / items, bytes].map(|number| number.to_string());
            let run = |program| Ok(cmd!(sh, "{program} {case} {sizes...}").read()?.parse()?);
            let what = format!("{name}, {case}, {items} items");
            results.push(ratio(&what, TRIALS, || run(&ours), || run(&theirs))?);
        }
        report(&format!("{name}_vs_complib"), Trials::worst(results));
    }
    Ok(())
}
