//! A red-black tree that is also threaded, in key order, through a quick list.

#![allow(unsafe_code)]

use core::cell::Cell;
use core::hint::select_unpredictable;
use core::mem::offset_of;
use core::ptr::NonNull;

use crate::list::{ListItem, RawList};
use crate::mem::prefetch_to_read;

/// A smaller map stays in the cache, where looking ahead only costs time.
const LOOK_AHEAD_FROM: usize = 8192;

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
    /// The children of each child. They only say what to prefetch, so a wrong one costs time and nothing else.
    grandchildren: [Cell<[Distance; 2]>; 2],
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
            grandchildren: [const { Cell::new([0; 2]) }; 2],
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
/// From one item to another, in units of their alignment. It wraps beyond 16 GiB.
type Distance = i32;
const UNIT_SHIFT: u32 = align_of::<MapItem>().ilog2();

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
    fn grandchildren(&self, side: Side) -> &Cell<[Distance; 2]> {
        let [left, right] = &self.grandchildren;
        select_unpredictable(side, right, left)
    }

    #[inline]
    fn address(self) -> usize {
        self.0.addr().get()
    }

    #[inline]
    fn adopt(self, side: Side, child: Option<Node>) {
        self.child(side).set(child);
        if let Some(child) = child {
            child.p_up.set(Some(self));
        }
    }

    /// Tells its parent where its children are.
    #[inline]
    fn report_children(self) {
        let Some(parent) = self.p_up.get() else { return };
        let distance = |link: &Link| {
            let bytes = link.get().unwrap_or(parent).address().wrapping_sub(parent.address());
            (bytes >> UNIT_SHIFT) as Distance
        };
        let side = parent.p_right.get() == Some(self);
        parent.grandchildren(side).set([&self.p_left, &self.p_right].map(distance));
    }

    /// Starts to fetch what a search reads of the two grandchildren on `side`. Their misses then overlap the child's.
    #[inline]
    fn look_ahead(self, side: Side) {
        for distance in self.grandchildren(side).get() {
            let item = self.address().wrapping_add_signed((distance as isize) << UNIT_SHIFT);
            prefetch_to_read(item.wrapping_add(offset_of!(MapItem, p_left)));
            prefetch_to_read(item.wrapping_add(offset_of!(MapItem, p_up) - 1));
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
        if self.is_large() {
            self.descend(key, Node::look_ahead)
        } else {
            self.descend(key, |_, _| {})
        }
    }

    #[inline]
    fn is_large(&self) -> bool {
        self.list.count() >= LOOK_AHEAD_FROM
    }

    /// Keeps the look-ahead true after these nodes have had their children or their parent changed. What changed while the
    /// map was small stays unreported until it changes again.
    #[inline]
    fn note_moved<const N: usize>(&self, nodes: [Option<Node>; N]) {
        if self.is_large() {
            nodes.into_iter().flatten().for_each(Node::report_children);
        }
    }

    #[inline]
    fn descend(&self, key: u64, visit: impl Fn(Node, Side)) -> Option<Node> {
        let mut node = self.root.get()?;
        loop {
            // Loading both children beside the key halves the latency of a level. Were the loads
            // not volatile, the compiler would make them one that waits for the comparison.
            // SAFETY: The links are valid, and nothing writes them meanwhile.
            let [left, right] =
                [&node.p_left, &node.p_right].map(|link| unsafe { link.as_ptr().read_volatile() });
            let here = node.key.get();
            visit(node, key > here);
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
    #[inline]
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
                Some(parent) => {
                    // With random keys, a branch on the side would be guessed wrong half the time.
                    let before = self.list.prev(parent.0.cast()).unwrap_or(self.list.end());
                    let previous = select_unpredictable(side, parent.0.cast(), before);
                    self.list.insert_next(previous, item.cast());
                }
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
        node.grandchildren.iter().for_each(|pair| pair.set([0; 2]));
        self.note_moved([Some(node), parent]);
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
        self.note_moved([parent.child(side).get(), Some(parent), Some(child), child.p_up.get()]);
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
    #[inline]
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
            self.note_moved([
                leaving.p_left.get(),
                leaving.p_right.get(),
                Some(leaving),
                leaving.p_up.get(),
            ]);
        }
        self.note_moved([child, parent]);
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

    /// How many nodes have a parent that would prefetch something other than their children.
    fn misreported(items: &[MapItem]) -> usize {
        let is_wrong = |node: &Node| {
            let Some(parent) = node.p_up.get() else { return false };
            let distances = parent.grandchildren(parent.p_right.get() == Some(*node)).get();
            [node.p_left.get(), node.p_right.get()].into_iter().zip(distances).any(
                |(child, distance)| {
                    let fetched = parent.address().wrapping_add_signed(distance as isize * 8);
                    fetched != child.unwrap_or(parent).address()
                },
            )
        };
        items
            .iter()
            .filter(|item| item.is_linked())
            .map(|item| Node(item.into()))
            .filter(is_wrong)
            .count()
    }

    #[test]
    #[cfg_attr(miri, ignore)]
    fn a_large_map_stays_balanced_and_keeps_its_look_ahead_true() {
        let items: Vec<_> = (0..4 * LOOK_AHEAD_FROM).map(|_| MapItem::new()).collect();
        let map = RawMap::new(0);
        // SAFETY: The map and the items stay in place.
        unsafe { map.init() };
        let mut state = 1_u64;
        let mut toggle_many = || {
            for _ in 0..items.len() {
                state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                let key = (state >> 33) % items.len() as u64;
                // SAFETY: An item is removed if it is in the map, and otherwise inserted.
                unsafe {
                    match map.get(key) {
                        Some(item) => map.remove(item),
                        None => assert!(map.insert(key, (&items[key as usize]).into())),
                    }
                }
            }
        };
        toggle_many();
        assert!(map.is_large());
        assert_ne!(misreported(&items), 0, "the small map has reported nothing");
        items
            .iter()
            .filter(|item| item.is_linked())
            .for_each(|it| Node(it.into()).report_children());

        toggle_many();
        assert_eq!(misreported(&items), 0);
        let mut keys = Vec::new();
        check(map.root.get(), None, &mut keys);
        assert!(
            keys.into_iter()
                .eq((0..).zip(&items).filter(|(_, it)| it.is_linked()).map(|(key, _)| key))
        );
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
