//! The quick map: intrusive and ordered, with 64-bit keys.

#![allow(unsafe_code)]

mod raw;

use core::marker::PhantomData;
use core::ptr::NonNull;

pub use raw::MapItem;
pub(crate) use raw::RawMap;

use crate::bug_on;
use crate::list::{Adapter, Iter, ListArc, item_of, lend};
pub use crate::map_adapter;
use crate::mem::{AllocError, ArcRef, Box, Tag};

type Lent<'a, A> = ArcRef<'a, <A as Adapter>::Value>;

/// Its parameter tells the debugger the type of the values.
#[repr(C)]
struct MapHead<T> {
    map: RawMap,
    _values: PhantomData<T>,
}

/// An [`Adapter`] whose field is a [`MapItem`]. It serves lists too.
///
/// # Safety
///
/// Every `Value` has an aligned [`MapItem`] at `OFFSET`.
pub unsafe trait MapAdapter: Adapter {}

/// Declares a [`MapAdapter`] for a [`MapItem`] field: `map_adapter!(ById = Request { by_id });`.
#[macro_export]
macro_rules! map_adapter {
    ($(#[$meta:meta])* $vis:vis $name:ident = $value:ty { $($field:ident).+ }) => {
        $crate::adapter!($crate::map::MapItem, $(#[$meta])* $vis $name = $value { $($field).+ });

        // SAFETY: The adapter has checked the field's type.
        unsafe impl $crate::map::MapAdapter for $name {}
    };
}

/// An ordered map that holds a reference to each of its values. Inserting never allocates.
/// Searches take logarithmic time and steps take constant time.
pub struct QMap<A: MapAdapter> {
    /// Initialised. Each item came from `ListArc::<A>::into_item`.
    head: NonNull<MapHead<A::Value>>,
    _owns: PhantomData<ListArc<A>>,
}

// SAFETY: The map is a collection of `Arc`s.
unsafe impl<A: MapAdapter<Value: Send + Sync>> Send for QMap<A> {}
// SAFETY: As for `Send`; the links change only through an exclusive borrow.
unsafe impl<A: MapAdapter<Value: Send + Sync>> Sync for QMap<A> {}

impl<A: MapAdapter> QMap<A> {
    /// An empty map.
    #[track_caller]
    pub fn try_new(tag: Tag) -> Result<Self, AllocError> {
        let head = MapHead { map: RawMap::new(A::OFFSET), _values: PhantomData };
        let head = NonNull::new(Box::into_raw(Box::try_new(tag, head)?)).ok_or(AllocError)?;
        // SAFETY: The head is valid, and stays in its block.
        unsafe { head.as_ref().map.init() };
        Ok(Self { head, _owns: PhantomData })
    }

    #[inline]
    fn raw(&self) -> &RawMap {
        // SAFETY: The map owns its head.
        &unsafe { self.head.as_ref() }.map
    }

    #[inline]
    fn find(&self, value: &A::Value) -> Option<NonNull<MapItem>> {
        self.raw().list().find(item_of::<A>(value)).map(NonNull::cast)
    }

    /// The number of values.
    pub fn count(&self) -> usize {
        self.raw().list().count()
    }

    /// Whether there is no value.
    pub fn is_empty(&self) -> bool {
        self.count() == 0
    }

    /// The key of `value`, in constant time, if it is in this map.
    pub fn key(&self, value: &A::Value) -> Option<u64> {
        // SAFETY: The item was found in the map.
        self.find(value).map(|item| unsafe { RawMap::key(item) })
    }

    /// The value with `key`.
    #[inline]
    pub fn get(&self, key: u64) -> Option<Lent<'_, A>> {
        // SAFETY: The item is in the map, which is borrowed.
        self.raw().get(key).map(|item| unsafe { lend::<A>(item.cast()) })
    }

    /// The value with the lowest key that is at least `key`.
    pub fn at_or_after(&self, key: u64) -> Option<Lent<'_, A>> {
        self.iter_from(key).next()
    }

    /// The values in key order.
    pub fn iter(&self) -> Iter<'_, A> {
        let list = self.raw().list();
        // SAFETY: The items are this adapter's.
        unsafe { Iter::new(list, list.head(), list.tail()) }
    }

    /// The values whose key is at least `key`, in key order.
    pub fn iter_from(&self, key: u64) -> Iter<'_, A> {
        let list = self.raw().list();
        // SAFETY: The items are this adapter's.
        unsafe { Iter::new(list, self.raw().at_or_after(key).map(NonNull::cast), list.tail()) }
    }

    /// The value with the lowest key.
    pub fn head(&self) -> Option<Lent<'_, A>> {
        self.iter().next()
    }

    /// The value with the highest key.
    pub fn tail(&self) -> Option<Lent<'_, A>> {
        self.iter().next_back()
    }

    /// The value after `value`, if that is in this map.
    pub fn next(&self, value: &A::Value) -> Option<Lent<'_, A>> {
        // SAFETY: Both items are in the map, which is borrowed.
        unsafe { Some(lend::<A>(self.raw().list().next(self.find(value)?.cast())?)) }
    }

    /// The value before `value`, if that is in this map.
    pub fn prev(&self, value: &A::Value) -> Option<Lent<'_, A>> {
        // SAFETY: Both items are in the map, which is borrowed.
        unsafe { Some(lend::<A>(self.raw().list().prev(self.find(value)?.cast())?)) }
    }

    /// Inserts `value`, or hands it back if the key is taken.
    #[inline]
    pub fn insert(&mut self, key: u64, value: ListArc<A>) -> Result<(), ListArc<A>> {
        let item = value.into_item();
        // SAFETY: The claim shows that the item is in no container, and the reference keeps it
        // valid. It is taken back only if the map has refused it.
        unsafe {
            if self.raw().insert(key, item.cast()) { Ok(()) } else { Err(ListArc::from_item(item)) }
        }
    }

    /// # Safety
    ///
    /// `item` is the map's own pointer to one of its items.
    #[inline]
    unsafe fn take(&mut self, item: NonNull<MapItem>) -> ListArc<A> {
        // SAFETY: As the caller promises.
        unsafe {
            self.raw().remove(item);
            ListArc::from_item(item.cast())
        }
    }

    /// Removes the value with `key`.
    #[inline]
    pub fn remove(&mut self, key: u64) -> Option<ListArc<A>> {
        // SAFETY: The item was found in the map.
        self.raw().get(key).map(|item| unsafe { self.take(item) })
    }

    /// Removes `value` without a search, if it is in this map.
    pub fn remove_item(&mut self, value: &A::Value) -> Option<ListArc<A>> {
        // SAFETY: The item was found in the map.
        self.find(value).map(|item| unsafe { self.take(item) })
    }

    /// Removes the value with the lowest key.
    pub fn remove_head(&mut self) -> Option<ListArc<A>> {
        // SAFETY: The head is in the map.
        self.raw().list().head().map(|item| unsafe { self.take(item.cast()) })
    }

    /// Moves the values of `source` here, except those whose key is taken.
    pub fn merge(&mut self, source: &mut Self) {
        source.move_unless(self, |destination, key| destination.get(key).is_some());
    }

    /// Compares this map with a `newer` one. Values whose key is only here move to `removed`, and
    /// those whose key is only in `newer` move to `added`, unless their key is taken there.
    pub fn delta(&mut self, newer: &mut Self, added: &mut Self, removed: &mut Self) {
        self.move_unless(removed, |to, key| newer.get(key).or(to.get(key)).is_some());
        newer.move_unless(added, |to, key| self.get(key).or(to.get(key)).is_some());
    }

    /// `stays` must pick at least the keys that `destination` has.
    fn move_unless(&mut self, destination: &mut Self, stays: impl Fn(&Self, u64) -> bool) {
        let mut next = self.raw().list().head();
        while let Some(item) = next {
            // SAFETY: The item is in this map until it is taken.
            unsafe {
                next = self.raw().list().next(item);
                let key = RawMap::key(item.cast());
                if !stays(destination, key) {
                    let moved = destination.insert(key, self.take(item.cast()));
                    bug_on!(moved.is_err(), "a value is moved to a key that is taken");
                }
            }
        }
    }

    /// Removes every value.
    pub fn remove_all(&mut self) {
        while self.remove_head().is_some() {}
    }
}

impl<A: MapAdapter> Drop for QMap<A> {
    fn drop(&mut self) {
        self.remove_all();
        // SAFETY: The head is a box of ours, and no item points to it any more.
        drop(unsafe { Box::from_raw(self.head.as_ptr()) });
    }
}
