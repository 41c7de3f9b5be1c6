//! Planted faults that safe code cannot commit.

use core::alloc::Layout;
use core::mem::MaybeUninit;
use std::boxed::Box;

use super::*;
use crate::mem::{Tag, block};

fn allocate() -> NonNull<u8> {
    block::allocate(Tag::new(b"Test"), Layout::new::<[u8; 21]>()).unwrap()
}

/// A private tracker, and a real block for it to describe.
fn tracker() -> (&'static Blocks, NonNull<u8>, Header) {
    let (blocks, block) = (Box::leak(Box::new(Blocks::new())), allocate());
    // SAFETY: The tracker is leaked, and the block is live.
    unsafe {
        blocks.alloc_map.init();
        blocks.free_hdr_list.init();
        (blocks, block, Header::of(block))
    }
}

/// Memory for a header in which every word, `p_list` included, is the free list's address.
fn dirty_header(blocks: &Blocks) -> NonNull<MallocHdr> {
    const WORDS: usize = size_of::<MallocHdr>() / size_of::<usize>();
    let words = [MaybeUninit::new(&raw const blocks.free_hdr_list); WORDS];
    NonNull::from(Box::leak(Box::new(words))).cast()
}

/// A tracker with one header on its free list.
fn tracker_with_spare() -> (&'static Blocks, NonNull<MallocHdr>) {
    let (blocks, block, header) = tracker();
    let memory = dirty_header(blocks);
    // SAFETY: The memory is ours.
    unsafe { blocks.insert(memory, block, header) };
    assert!(blocks.remove(block) == Some((header, None)));
    (blocks, memory)
}

#[test]
fn a_stale_p_list_in_dirty_memory_raises_no_alarm() {
    let (blocks, block, header) = tracker();
    let mut memory = dirty_header(blocks);
    for _ in 0..3 {
        // SAFETY: The memory is new, or has just left the free list.
        unsafe { blocks.insert(memory, block, header) };
        assert!(blocks.remove(block).is_some());
        assert_eq!((blocks.alloc_map.list().count(), blocks.free_hdr_list.count()), (0, 1));
        memory = blocks.take_spare().unwrap();
    }
}

#[test]
#[should_panic(expected = "already on a list")]
fn a_real_double_insert_is_caught() {
    let (blocks, spare) = tracker_with_spare();
    // SAFETY: The check comes before any link changes.
    unsafe { blocks.free_hdr_list.insert_head(spare.cast()) };
}

#[test]
#[should_panic(expected = "already on a list")]
fn inserting_an_item_of_another_container_is_caught() {
    let (blocks, spare) = tracker_with_spare();
    // SAFETY: The check comes before any link changes.
    unsafe { blocks.alloc_map.insert(1, spare.cast()) };
}

#[test]
#[should_panic(expected = "not on this list")]
fn removal_from_the_wrong_list_is_caught() {
    let ((_, spare), (other, _)) = (tracker_with_spare(), tracker_with_spare());
    // SAFETY: The check comes before any link changes.
    unsafe { other.free_hdr_list.remove(spare.cast()) };
}

#[test]
#[should_panic(expected = "freed twice")]
fn a_double_free_is_caught() {
    // Nothing else is this large, so no test that runs beside this one can get the same address.
    let block = block::allocate(Tag::new(b"Test"), Layout::new::<[u8; 1 << 26]>()).unwrap();
    // SAFETY: The check comes before the block is touched.
    unsafe {
        block::free(block);
        block::free(block);
    }
}

#[test]
#[should_panic(expected = "never allocated")]
fn an_unknown_pointer_is_caught() {
    // SAFETY: The check comes before the block is touched.
    unsafe { block::free(allocate().add(8)) }
}

fn free_after_writing_at(offset: isize) {
    let block = allocate();
    // SAFETY: The byte is within what the pool gave.
    unsafe {
        block.offset(offset).write(0xff);
        block::free(block);
    }
}

#[test]
#[should_panic(expected = "overrun of the block from complib-kmode")]
fn an_overrun_by_one_byte_is_caught() {
    free_after_writing_at(21);
}

#[test]
#[should_panic(expected = "underrun of the block from complib-kmode")]
fn an_underrun_by_one_byte_is_caught() {
    free_after_writing_at(-1);
}

#[test]
fn writing_the_last_byte_is_no_overrun() {
    free_after_writing_at(20);
}
