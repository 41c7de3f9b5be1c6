//! A red-black tree that is also threaded, in key order, through a quick list.

#![allow(unsafe_code)]

use core::cell::Cell;
use core::hint::select_unpredictable;
use core::ptr::NonNull;

use crate::list::{ListItem, RawList};

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
enum Color {
    Red = 0,
    Black = 1,
}

/// The links and key that let a value be in one [`QMap`](super::QMap) at a time.
#[repr(C)]
pub struct MapItem {
    /// Its `p_list` says which map the item is in. Lists and maps share the code that sets and
    /// clears it, so an item can pass between them.
    list_item: ListItem,
    p_left: Link,
    p_right: Link,
    key: Cell<u64>,
    p_up: Link,
    color: Cell<Color>,
}

// SAFETY: Only the map that the item is in uses the fields.
unsafe impl Send for MapItem {}
// SAFETY: As for `Send`.
unsafe impl Sync for MapItem {}

impl MapItem {
    /// Links that are in no map.
    pub const fn new() -> Self {
        Self {
            list_item: ListItem::new(),
            p_left: Cell::new(None),
            p_right: Cell::new(None),
            key: Cell::new(0),
            p_up: Cell::new(None),
            color: Cell::new(Color::Red),
        }
    }

    /// Whether the item is in some map or list just now.
    pub fn is_linked(&self) -> bool {
        self.list_item.is_linked()
    }
}

impl Default for MapItem {
    fn default() -> Self {
        Self::new()
    }
}

type Item = NonNull<MapItem>;
type Link = Cell<Option<Node>>;

/// A valid item of the map being worked on.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
struct Node(Item);

impl core::ops::Deref for Node {
    type Target = MapItem;

    #[inline]
    fn deref(&self) -> &MapItem {
        // SAFETY: Nodes are only made of items that are in the map, or entering or leaving it.
        unsafe { self.0.as_ref() }
    }
}

/// `true` is right, so that each case and its mirror image are written once.
type Side = bool;

impl Node {
    #[inline]
    fn of(item: NonNull<ListItem>) -> Self {
        Self(item.cast())
    }

    #[inline]
    fn child(&self, side: Side) -> &Link {
        if side { &self.p_right } else { &self.p_left }
    }

    #[inline]
    fn adopt(self, side: Side, child: Option<Node>) {
        self.child(side).set(child);
        if let Some(child) = child {
            child.p_up.set(Some(self));
        }
    }
}

#[inline]
fn if_red(node: Option<Node>) -> Option<Node> {
    node.filter(|node| node.color.get() == Color::Red)
}

#[repr(C)]
pub(crate) struct RawMap {
    /// Every item, in key order.
    list: RawList,
    root: Link,
}

// SAFETY: The map owns the links of its items.
unsafe impl Send for RawMap {}

impl RawMap {
    /// A map that is empty but takes no item before [`init`](Self::init).
    pub(crate) const fn new(item_offset: usize) -> Self {
        Self { list: RawList::new(item_offset), root: Cell::new(None) }
    }

    /// Does nothing the second time.
    ///
    /// # Safety
    ///
    /// The map never moves again.
    pub(crate) unsafe fn init(&self) {
        // SAFETY: As the caller promises.
        unsafe { self.list.init() }
    }

    #[inline]
    pub(crate) fn list(&self) -> &RawList {
        &self.list
    }

    /// # Safety
    ///
    /// `item` is in a map that the caller has borrowed.
    #[inline]
    pub(crate) unsafe fn key(item: Item) -> u64 {
        Node(item).key.get()
    }

    /// Ends at the node with `key`, or at the one that would be its parent.
    #[inline]
    fn search(&self, key: u64) -> Option<Node> {
        let mut node = self.root.get()?;
        loop {
            // Loading both children beside the key halves the latency of a level. Were the loads
            // not volatile, the compiler would make them one that waits for the comparison.
            // SAFETY: The links are valid, and nothing writes them meanwhile.
            let [left, right] =
                [&node.p_left, &node.p_right].map(|link| unsafe { link.as_ptr().read_volatile() });
            let here = node.key.get();
            match select_unpredictable(key > here, right, left) {
                Some(child) if key != here => node = child,
                _ => return Some(node),
            }
        }
    }

    #[inline]
    pub(crate) fn get(&self, key: u64) -> Option<Item> {
        // What entered in key order often leaves in it, and then no search is needed.
        let first = self.list.head().map(Node::of).filter(|first| key <= first.key.get());
        first.or_else(|| self.search(key)).filter(|node| node.key.get() == key).map(|node| node.0)
    }

    pub(crate) fn at_or_after(&self, key: u64) -> Option<Item> {
        let node = self.search(key)?;
        if node.key.get() >= key {
            return Some(node.0);
        }
        // SAFETY: Every node is on the list.
        unsafe { self.list.next(node.0.cast()) }.map(NonNull::cast)
    }

    /// Returns `false`, and changes nothing, if the key is taken.
    ///
    /// # Safety
    ///
    /// The map is initialised. `item` is in no container, and stays valid and in place until it
    /// is removed.
    pub(crate) unsafe fn insert(&self, key: u64, item: Item) -> bool {
        // Keys often ascend (deadlines, transaction ids), and then no search is needed.
        let last = self.list.tail().map(Node::of).filter(|last| key > last.key.get());
        let parent = last.or_else(|| self.search(key));
        if parent.is_some_and(|parent| parent.key.get() == key) {
            return false;
        }
        let side = parent.is_some_and(|parent| key > parent.key.get());
        // SAFETY: As the caller promises. A new leaf is next to its parent in key order.
        unsafe {
            match parent {
                Some(parent) if side => self.list.insert_next(parent.0.cast(), item.cast()),
                Some(parent) => self.list.insert_prev(parent.0.cast(), item.cast()),
                None => self.list.insert_head(item.cast()),
            }
        }
        let node = Node(item);
        node.p_left.set(None);
        node.p_right.set(None);
        node.key.set(key);
        node.p_up.set(parent);
        node.color.set(Color::Red);
        parent.as_ref().map_or(&self.root, |parent| parent.child(side)).set(Some(node));
        self.balance_after_insert(node);
        true
    }

    /// Hangs `new` where `old` hangs.
    #[inline]
    fn replace(&self, old: Node, new: Option<Node>) {
        match old.p_up.get() {
            Some(parent) => parent.adopt(parent.p_right.get() == Some(old), new),
            None => {
                self.root.set(new);
                if let Some(new) = new {
                    new.p_up.set(None);
                }
            }
        }
    }

    /// Lifts `child`, which is on `side` of `parent`, above it.
    #[inline]
    fn rotate(&self, parent: Node, side: Side, child: Node) {
        self.replace(parent, Some(child));
        parent.adopt(side, child.child(!side).get());
        child.adopt(!side, Some(parent));
    }

    /// `node` is red, and its parent may be too.
    #[inline]
    fn balance_after_insert(&self, mut node: Node) {
        while let Some(mut parent) = if_red(node.p_up.get()) {
            let Some(grandparent) = parent.p_up.get() else {
                return parent.color.set(Color::Black);
            };
            let side = grandparent.p_right.get() == Some(parent);
            grandparent.color.set(Color::Red);
            if let Some(uncle) = if_red(grandparent.child(!side).get()) {
                parent.color.set(Color::Black);
                uncle.color.set(Color::Black);
                node = grandparent;
                continue;
            }
            if parent.child(!side).get() == Some(node) {
                self.rotate(parent, !side, node);
                parent = node;
            }
            parent.color.set(Color::Black);
            return self.rotate(grandparent, side, parent);
        }
    }

    /// # Safety
    ///
    /// `item` is in this map. Checked builds panic if it is a valid item that is not.
    pub(crate) unsafe fn remove(&self, item: Item) {
        let node = Node(item);
        // SAFETY: Every node is on the list.
        let successor = unsafe {
            let successor = self.list.next(item.cast());
            self.list.remove(item.cast());
            successor.map(Node::of)
        };
        // The place that goes is one with at most one child: the node's own, or its successor's.
        let leaving = node.p_left.get().and(node.p_right.get()).and(successor).unwrap_or(node);
        let (child, color) = (leaving.p_left.get().or(leaving.p_right.get()), leaving.color.get());
        let mut parent = leaving.p_up.get();
        let side = parent.is_some_and(|parent| parent.p_right.get() == Some(leaving));
        self.replace(leaving, child);
        if leaving != node {
            self.replace(node, Some(leaving));
            leaving.adopt(false, node.p_left.get());
            leaving.adopt(true, node.p_right.get());
            leaving.color.set(node.color.get());
            parent = parent.map(|parent| if parent == node { leaving } else { parent });
        }
        match (child, parent) {
            // An only child is red.
            (Some(child), _) => child.color.set(Color::Black),
            (None, Some(parent)) if color == Color::Black => {
                self.balance_after_remove(parent, side);
            }
            _ => {}
        }
    }

    /// Paths through `side` of `parent` are one black node short.
    fn balance_after_remove(&self, mut parent: Node, mut side: Side) {
        while let Some(mut sibling) = parent.child(!side).get() {
            if sibling.color.get() == Color::Red {
                sibling.color.set(Color::Black);
                parent.color.set(Color::Red);
                self.rotate(parent, !side, sibling);
                continue;
            }
            if let Some(far) = if_red(sibling.child(!side).get()) {
                far.color.set(Color::Black);
            } else if let Some(near) = if_red(sibling.child(side).get()) {
                self.rotate(sibling, side, near);
                sibling = near;
            } else {
                sibling.color.set(Color::Red);
                let was_red = parent.color.replace(Color::Black) == Color::Red;
                let Some(above) = parent.p_up.get().filter(|_| !was_red) else { return };
                (parent, side) = (above, above.p_right.get() == Some(parent));
                continue;
            }
            sibling.color.set(parent.color.replace(Color::Black));
            return self.rotate(parent, !side, sibling);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use proptest::prelude::*;

    use super::*;

    /// Checks the tree's rules below `node`, collects its keys and returns its black height.
    fn check(node: Option<Node>, parent: Option<Node>, keys: &mut Vec<u64>) -> usize {
        let Some(node) = node else { return 0 };
        assert!(node.p_up.get() == parent);
        assert!(if_red(Some(node)).and(if_red(parent)).is_none(), "red under red");
        let left = check(node.p_left.get(), Some(node), keys);
        keys.push(node.key.get());
        assert_eq!(left, check(node.p_right.get(), Some(node), keys), "unequal black heights");
        left + usize::from(node.color.get() == Color::Black)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64,
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_tree_stays_balanced(toggles in prop::collection::vec(0..200usize, 0..600)) {
            let items: Vec<_> = (0..200).map(|_| MapItem::new()).collect();
            let map = RawMap::new(0);
            // SAFETY: The map and the items stay in place.
            unsafe { map.init() };
            for key in toggles {
                let item = &items[key];
                // SAFETY: An item is removed if it is in the map, and otherwise inserted.
                unsafe {
                    if item.is_linked() {
                        map.remove(item.into());
                    } else {
                        assert!(map.insert(key as u64, item.into()));
                    }
                }
                let mut keys = Vec::new();
                check(map.root.get(), None, &mut keys);
                assert!(keys.into_iter().eq((0..200).filter(|&key| items[key as usize].is_linked())));
            }
        }
    }
}
