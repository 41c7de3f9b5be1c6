//! Allocation, shared ownership and the tracker's reports.

#![forbid(unsafe_code)]

use std::any::Any;

use complib_kmode::host::{Ledger, fail_allocation, passive};
use complib_kmode::mem::tracker::{self, LiveSite};
use complib_kmode::mem::{self, Arc, Box, Tag, Weak, unsize};

const TAG: Tag = Tag::new(b"Test");

fn sites(tag: Tag) -> Vec<LiveSite> {
    tracker::live_sites(passive()).filter(|site| site.tag == tag).collect()
}

#[test]
fn every_alignment_up_to_a_page_is_honoured() {
    macro_rules! check {
        ($($align:literal)*) => {$({
            #[repr(align($align))]
            struct Aligned(u8);
            let boxes: Vec<_> = (0..40).map(|n| Box::try_new(TAG, Aligned(n)).unwrap()).collect();
            let arc = Arc::try_new(TAG, Aligned(1)).unwrap();
            assert!(boxes.iter().all(|value| std::ptr::from_ref(&**value).is_aligned()));
            assert!(boxes.iter().map(|value| value.0).eq(0..40) && Arc::as_ptr(&arc).is_aligned());
        })*};
    }
    // The host's pool, like the kernel's, aligns to 16. Its ledger is found only at the address
    // that it gave out, so the count also shows that each free returned that address.
    let ledger = Ledger::open();
    check!(1 2 4 8 16 32 64 128 256 512 1024 2048 4096);
    assert_eq!(ledger.live_blocks(), 0);
}

#[test]
fn impossible_requests_fail() {
    #[repr(align(8192))]
    struct Overaligned;
    assert!(Box::try_new(TAG, Overaligned).is_err());
    assert!(mem::Vec::<u64>::try_with_capacity(TAG, usize::MAX / 4).is_err());
    assert!(mem::Vec::<u8>::try_with_capacity(TAG, 1 << 38).is_err());
    assert!(mem::Vec::try_filled(TAG, 1, 0u8).unwrap().try_reserve(usize::MAX).is_err());
}

#[test]
fn a_failed_allocation_drops_its_value_and_counts_nothing() {
    let (tag, token) = (Tag::new(b"Fail"), std::rc::Rc::new(()));
    let failure = fail_allocation(1);
    assert!(Box::try_new(tag, token.clone()).is_ok() && !failure.happened());
    assert!(Arc::try_new(tag, token.clone()).is_err() && failure.happened());
    assert_eq!((std::rc::Rc::strong_count(&token), sites(tag).len()), (1, 0));
}

#[test]
fn live_blocks_are_grouped_by_site_and_not_freed_by_a_report() {
    let tag = Tag::new(b"Site");
    let (line, mut boxes) =
        (line!(), Vec::from_iter((0..100).map(|_| Box::try_new(tag, [7u8; 24]))));
    let array = mem::Vec::try_filled(tag, 1000, 0u32).unwrap();
    boxes.truncate(60);
    let mut found = sites(tag);
    found.sort_by_key(|site| site.line);
    let found: Vec<_> = found.iter().map(|site| (site.file, site.blocks, site.bytes)).collect();
    assert_eq!(found, [(file!(), 60, 60 * 24), (file!(), 1, 4000)]);
    assert!(sites(tag).iter().any(|site| site.line.abs_diff(line) <= 1));
    assert!(boxes.iter().flatten().all(|block| **block == [7; 24]));
    drop((boxes, array));
    assert_eq!(sites(tag), []);
}

#[test]
fn holders_are_named_in_checked_builds_only() {
    let tag = Tag::new(b"Held");
    let first = Arc::try_new(tag, 1).unwrap();
    let (line, _kept) = (line!(), [first.clone(), first.clone()]);
    drop(first);
    let (site, all) = (sites(tag)[0], tracker::holders(passive()).unwrap());
    let held = all.iter().filter(|known| known.holds(&site)).map(|known| known.holder);
    let held: Vec<_> = held.map(|holder| (holder.file, holder.line, holder.references)).collect();
    if cfg!(debug_assertions) {
        assert_eq!(held, [(file!(), line, 2)]);
    } else {
        assert_eq!((held.len(), size_of::<Arc<u8>>(), site.bytes), (0, 8, 12));
    }
}

trait Shape: Any + Send + Sync {
    fn sides(&self) -> u8;
}

#[repr(align(64))]
struct Square(#[expect(dead_code, reason = "it shows that the drop ran")] Box<u8>);

impl Shape for Square {
    fn sides(&self) -> u8 {
        4
    }
}

fn square() -> Square {
    Square(Box::try_new(TAG, 0).unwrap())
}

#[test]
fn trait_objects_call_convert_and_drop() {
    struct Named<T: ?Sized>(u8, T);
    let ledger = Ledger::open();
    let concrete = Arc::try_new(TAG, square()).unwrap();
    let weak = unsize!(Arc::downgrade(&concrete) => dyn Shape);
    let shape = unsize!(concrete => dyn Shape);
    assert!(Arc::ptr_eq(&shape, &weak.upgrade().unwrap()));
    let any = unsize!(shape.clone() => dyn Any).downcast::<u8>().err().unwrap();
    assert_eq!(any.downcast::<Square>().ok().unwrap().sides(), 4);
    assert_eq!(shape.downcast::<Square>().ok().unwrap().sides(), 4);
    assert!(weak.upgrade().is_none());
    assert_eq!(ledger.live_blocks(), 1);

    let named = unsize!(Arc::try_new(TAG, Named(9, square())).unwrap() => Named<dyn Shape>);
    let boxed = unsize!(Box::try_new(TAG, square()).unwrap() => dyn Shape);
    assert_eq!((named.0, named.1.sides(), boxed.sides()), (9, 4, 4));
    drop((weak, named, boxed));
    assert_eq!(ledger.live_blocks(), 0);
}

#[test]
fn a_cyclic_value_can_reach_itself_once_it_exists() {
    struct Own(Weak<Own>);
    let ledger = Ledger::open();
    let own = Arc::try_new_cyclic(TAG, |weak: &Weak<Own>| {
        assert!(weak.upgrade().is_none());
        Own(weak.clone())
    });
    let again = own.unwrap().0.upgrade().unwrap();
    assert!(Arc::ptr_eq(&again.0.upgrade().unwrap(), &again));
    drop(again);
    assert_eq!(ledger.live_blocks(), 0);
}
