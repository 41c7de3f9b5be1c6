//! The links of the quick list, with no knowledge of what they are embedded in.

#![allow(unsafe_code)]

use core::cell::Cell;
use core::ptr::{self, NonNull};
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::mem::Hold;

/// The `p_list` of an item that has an owner and is on no list. Every removal leaves this value.
const DETACHED: *mut RawList = ptr::without_provenance_mut(1);

/// The value of `CL_INITIALIZED`.
const INITIALIZED: u32 = 2;

/// The links that let a value be on one [`QList`](super::QList) at a time. They cannot exist
/// uninitialised.
#[repr(C)]
pub struct ListItem {
    p_next: Cell<*const ListItem>,
    p_prev: Cell<*const ListItem>,
    /// Null if nobody has claimed the item, then [`DETACHED`] or the list that it is on.
    p_list: AtomicPtr<RawList>,
    pub(super) hold: Cell<Hold>,
}

// SAFETY: Apart from the atomic `p_list`, only the item's one claimant or list uses the fields.
unsafe impl Send for ListItem {}
// SAFETY: As for `Send`.
unsafe impl Sync for ListItem {}

impl ListItem {
    /// Links that are on no list.
    pub const fn new() -> Self {
        Self {
            p_next: Cell::new(ptr::null()),
            p_prev: Cell::new(ptr::null()),
            p_list: AtomicPtr::new(ptr::null_mut()),
            hold: Cell::new(Hold::NONE),
        }
    }

    /// Whether the item is on some list or map just now.
    pub fn is_linked(&self) -> bool {
        self.p_list.load(Relaxed).addr() > DETACHED.addr()
    }

    #[inline]
    pub(super) fn claim(&self) -> bool {
        self.p_list.compare_exchange(ptr::null_mut(), DETACHED, Acquire, Relaxed).is_ok()
    }

    #[inline]
    pub(super) fn unclaim(&self) {
        self.p_list.store(ptr::null_mut(), Release);
    }
}

impl Default for ListItem {
    fn default() -> Self {
        Self::new()
    }
}

/// A circular list through `end`. Every item on it is valid, and has its address in `p_list`.
#[repr(C)]
pub(crate) struct RawList {
    end: ListItem,
    count: Cell<usize>,
    state: Cell<u32>,
    /// Where the items are in their values. Only the debugger reads it.
    item_offset: u32,
}

// SAFETY: The list owns the links of its items.
unsafe impl Send for RawList {}

type Item = NonNull<ListItem>;

impl RawList {
    /// A list that is empty but takes no item before [`init`](Self::init).
    pub(crate) const fn new(item_offset: usize) -> Self {
        let item_offset = item_offset as u32;
        Self { end: ListItem::new(), count: Cell::new(0), state: Cell::new(0), item_offset }
    }

    /// Does nothing the second time.
    ///
    /// # Safety
    ///
    /// The list never moves again.
    pub(crate) unsafe fn init(&self) {
        if self.state.replace(INITIALIZED) != INITIALIZED {
            self.end.p_next.set(&self.end);
            self.end.p_prev.set(&self.end);
            self.end.p_list.store(ptr::from_ref(self).cast_mut(), Relaxed);
        }
    }

    #[inline]
    pub(crate) fn count(&self) -> usize {
        self.count.get()
    }

    #[inline]
    pub(crate) fn end(&self) -> Item {
        NonNull::from(&self.end)
    }

    #[inline]
    fn unless_end(&self, item: *const ListItem) -> Option<Item> {
        NonNull::new(item.cast_mut()).filter(|&item| item != self.end())
    }

    #[inline]
    pub(crate) fn head(&self) -> Option<Item> {
        self.unless_end(self.end.p_next.get())
    }

    #[inline]
    pub(crate) fn tail(&self) -> Option<Item> {
        self.unless_end(self.end.p_prev.get())
    }

    /// The list's own pointer to `item`, which may reach all of its owner, if it is on this list.
    #[inline]
    pub(crate) fn find(&self, item: &ListItem) -> Option<Item> {
        if !ptr::eq(item.p_list.load(Relaxed), self) {
            return None;
        }
        // SAFETY: The item is on this list, so it has a valid predecessor.
        NonNull::new(unsafe { &*item.p_prev.get() }.p_next.get().cast_mut())
    }

    /// # Safety
    ///
    /// `item` is on this list.
    #[inline]
    pub(crate) unsafe fn next(&self, item: Item) -> Option<Item> {
        // SAFETY: Items on the list are valid.
        self.unless_end(unsafe { item.as_ref() }.p_next.get())
    }

    /// # Safety
    ///
    /// `item` is on this list.
    #[inline]
    pub(crate) unsafe fn prev(&self, item: Item) -> Option<Item> {
        // SAFETY: Items on the list are valid.
        self.unless_end(unsafe { item.as_ref() }.p_prev.get())
    }

    /// # Safety
    ///
    /// The list is initialised, and `prev` and `next` are neighbours on it. `item` is on no list,
    /// and stays valid and in place until it is removed.
    #[inline]
    unsafe fn link(&self, prev: *const ListItem, next: *const ListItem, item: Item) {
        debug_assert_eq!(self.state.get(), INITIALIZED);
        // SAFETY: As the caller promises.
        let (before, after, new) = unsafe { (&*prev, &*next, item.as_ref()) };
        debug_assert!(!new.is_linked(), "the item is already on a list");
        new.p_next.set(next);
        new.p_prev.set(prev);
        before.p_next.set(item.as_ptr());
        after.p_prev.set(item.as_ptr());
        self.count.set(self.count() + 1);
        new.p_list.store(ptr::from_ref(self).cast_mut(), Relaxed);
    }

    /// # Safety
    ///
    /// As for `link`; `anchor` is on this list, or its end.
    #[inline]
    pub(crate) unsafe fn insert_prev(&self, anchor: Item, item: Item) {
        // SAFETY: As the caller promises.
        unsafe { self.link(anchor.as_ref().p_prev.get(), anchor.as_ptr(), item) }
    }

    /// # Safety
    ///
    /// As for `link`; `anchor` is on this list, or its end.
    #[inline]
    pub(crate) unsafe fn insert_next(&self, anchor: Item, item: Item) {
        // SAFETY: As the caller promises.
        unsafe { self.link(anchor.as_ptr(), anchor.as_ref().p_next.get(), item) }
    }

    /// # Safety
    ///
    /// As for `link`.
    #[inline]
    pub(crate) unsafe fn insert_head(&self, item: Item) {
        // SAFETY: As the caller promises.
        unsafe { self.insert_next(self.end(), item) }
    }

    /// # Safety
    ///
    /// `item` is on this list. Checked builds panic if it is a valid item that is not.
    #[inline]
    pub(crate) unsafe fn remove(&self, item: Item) {
        // SAFETY: The item is valid, and so are its neighbours on the list.
        unsafe {
            let item = item.as_ref();
            debug_assert!(self.find(item).is_some(), "the item is not on this list");
            let (prev, next) = (item.p_prev.get(), item.p_next.get());
            (*prev).p_next.set(next);
            (*next).p_prev.set(prev);
            self.count.set(self.count() - 1);
            if cfg!(debug_assertions) {
                item.p_next.set(ptr::null());
                item.p_prev.set(ptr::null());
            }
            item.p_list.store(DETACHED, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn remove_head(&self) -> Option<Item> {
        let head = self.head()?;
        // SAFETY: The head is on this list.
        unsafe { self.remove(head) };
        Some(head)
    }
}
