//! The quick list: intrusive, so that inserting never allocates or fails.

#![allow(unsafe_code)]

mod claim;
mod raw;

use core::marker::PhantomData;
use core::ptr::NonNull;

#[doc(hidden)]
pub use claim::assert_links;
pub use claim::{Adapter, ListArc};
pub(crate) use claim::{item_of, lend};
pub use raw::ListItem;
pub(crate) use raw::RawList;

pub use crate::list_adapter;
use crate::mem::{AllocError, Arc, ArcRef, Box, Tag};

type Lent<'a, A> = ArcRef<'a, <A as Adapter>::Value>;

/// Its parameter tells the debugger the type of the values.
#[repr(C)]
struct ListHead<T> {
    list: RawList,
    _values: PhantomData<T>,
}

/// A doubly linked list that holds a reference to each of its values. Its head is in the pool, so
/// the list can be moved, and [`swap`](core::mem::swap) exchanges two in constant time.
///
/// ```
/// # #![forbid(unsafe_code)]
/// use complib_kmode::list::{ListArc, ListItem, QList, list_adapter};
/// use complib_kmode::mem::{Arc, Tag};
///
/// struct Request {
///     link: ListItem,
///     id: u32,
/// }
/// list_adapter!(Pending = Request { link });
///
/// const TAG: Tag = Tag::new(b"Demo");
/// let mut list = QList::<Pending>::try_new(TAG)?;
/// let request = Arc::try_new(TAG, Request { link: ListItem::new(), id: 7 })?;
/// if let Ok(right) = ListArc::claim(request.clone()) {
///     list.insert_tail(right);
/// }
/// assert!(ListArc::<Pending>::claim(request.clone()).is_err());
/// assert_eq!(list.remove_item(&request).map(|removed| removed.id), Some(7));
/// # Ok::<(), complib_kmode::mem::AllocError>(())
/// ```
pub struct QList<A: Adapter> {
    /// Initialised. Each item came from `ListArc::<A>::into_item`.
    head: NonNull<ListHead<A::Value>>,
    _owns: PhantomData<ListArc<A>>,
}

// SAFETY: The list is a collection of `Arc`s.
unsafe impl<A: Adapter<Value: Send + Sync>> Send for QList<A> {}
// SAFETY: As for `Send`; the links change only through an exclusive borrow.
unsafe impl<A: Adapter<Value: Send + Sync>> Sync for QList<A> {}

impl<A: Adapter> QList<A> {
    /// An empty list.
    #[track_caller]
    pub fn try_new(tag: Tag) -> Result<Self, AllocError> {
        let head = ListHead { list: RawList::new(A::OFFSET), _values: PhantomData };
        let head = NonNull::new(Box::into_raw(Box::try_new(tag, head)?)).ok_or(AllocError)?;
        // SAFETY: The head is valid, and stays in its block.
        unsafe { head.as_ref().list.init() };
        Ok(Self { head, _owns: PhantomData })
    }

    #[inline]
    fn raw(&self) -> &RawList {
        // SAFETY: The list owns its head.
        &unsafe { self.head.as_ref() }.list
    }

    #[inline]
    fn find(&self, value: &A::Value) -> Option<NonNull<ListItem>> {
        self.raw().find(item_of::<A>(value))
    }

    /// The number of values.
    pub fn count(&self) -> usize {
        self.raw().count()
    }

    /// Whether there is no value.
    pub fn is_empty(&self) -> bool {
        self.count() == 0
    }

    /// Whether `value` is on this list, in constant time.
    pub fn contains(&self, value: &A::Value) -> bool {
        self.find(value).is_some()
    }

    /// The values from head to tail. Its adaptors search and visit in either direction.
    pub fn iter(&self) -> Iter<'_, A> {
        // SAFETY: The items are this adapter's.
        unsafe { Iter::new(self.raw(), self.raw().head(), self.raw().tail()) }
    }

    /// The values after `value`; none if it is not on this list.
    pub fn iter_after(&self, value: &A::Value) -> Iter<'_, A> {
        let raw = self.raw();
        // SAFETY: The items are this adapter's, and the one found is on the list.
        unsafe { Iter::new(raw, self.find(value).and_then(|item| raw.next(item)), raw.tail()) }
    }

    /// The values before `value`; none if it is not on this list.
    pub fn iter_before(&self, value: &A::Value) -> Iter<'_, A> {
        let raw = self.raw();
        // SAFETY: The items are this adapter's, and the one found is on the list.
        unsafe { Iter::new(raw, raw.head(), self.find(value).and_then(|item| raw.prev(item))) }
    }

    /// The first value.
    pub fn head(&self) -> Option<Lent<'_, A>> {
        self.iter().next()
    }

    /// The last value.
    pub fn tail(&self) -> Option<Lent<'_, A>> {
        self.iter().next_back()
    }

    /// The value after `value`, if that is on this list.
    pub fn next(&self, value: &A::Value) -> Option<Lent<'_, A>> {
        self.iter_after(value).next()
    }

    /// The value before `value`, if that is on this list.
    pub fn prev(&self, value: &A::Value) -> Option<Lent<'_, A>> {
        self.iter_before(value).next_back()
    }

    /// Inserts `value` first.
    #[inline]
    pub fn insert_head(&mut self, value: ListArc<A>) {
        // SAFETY: The claim shows that the item is on no list, and the reference keeps it valid.
        unsafe { self.raw().insert_head(value.into_item()) }
    }

    /// Inserts `value` last.
    #[inline]
    pub fn insert_tail(&mut self, value: ListArc<A>) {
        // SAFETY: As in `insert_head`.
        unsafe { self.raw().insert_prev(self.raw().end(), value.into_item()) }
    }

    /// Claims `value` and inserts it last. Returns `false` if it is already claimed.
    #[track_caller]
    pub fn claim_tail(&mut self, value: &Arc<A::Value>) -> bool {
        let Ok(value) = ListArc::claim(value.clone()) else { return false };
        self.insert_tail(value);
        true
    }

    /// Inserts `value` before `anchor`, or hands it back if that is not on this list.
    pub fn insert_prev(&mut self, anchor: &A::Value, value: ListArc<A>) -> Result<(), ListArc<A>> {
        let Some(anchor) = self.find(anchor) else { return Err(value) };
        // SAFETY: As in `insert_head`; the anchor is on the list.
        unsafe { self.raw().insert_prev(anchor, value.into_item()) };
        Ok(())
    }

    /// Inserts `value` after `anchor`, or hands it back if that is not on this list.
    pub fn insert_next(&mut self, anchor: &A::Value, value: ListArc<A>) -> Result<(), ListArc<A>> {
        let Some(anchor) = self.find(anchor) else { return Err(value) };
        // SAFETY: As in `insert_head`; the anchor is on the list.
        unsafe { self.raw().insert_next(anchor, value.into_item()) };
        Ok(())
    }

    /// Moves all of `source`, in order, to the front. The time grows with its length.
    pub fn insert_list_head(&mut self, source: &mut Self) {
        while let Some(value) = source.remove_tail() {
            self.insert_head(value);
        }
    }

    /// Moves all of `source`, in order, to the back. The time grows with its length.
    pub fn insert_list_tail(&mut self, source: &mut Self) {
        source.move_items(self, |_| true);
    }

    /// Moves the values that `select` picks, in order, to the back of `destination`.
    pub fn move_items(
        &mut self,
        destination: &mut Self,
        mut select: impl FnMut(&A::Value) -> bool,
    ) {
        let mut next = self.raw().head();
        while let Some(item) = next {
            // SAFETY: The item is on this list until it is taken.
            unsafe {
                next = self.raw().next(item);
                if select(&lend::<A>(item)) {
                    destination.insert_tail(self.take(item));
                }
            }
        }
    }

    /// # Safety
    ///
    /// `item` is the list's own pointer to one of its items.
    #[inline]
    unsafe fn take(&mut self, item: NonNull<ListItem>) -> ListArc<A> {
        // SAFETY: As the caller promises.
        unsafe {
            self.raw().remove(item);
            ListArc::from_item(item)
        }
    }

    /// Removes the first value.
    #[inline]
    pub fn remove_head(&mut self) -> Option<ListArc<A>> {
        // SAFETY: The item has just left the list.
        self.raw().remove_head().map(|item| unsafe { ListArc::from_item(item) })
    }

    /// Removes the last value.
    #[inline]
    pub fn remove_tail(&mut self) -> Option<ListArc<A>> {
        // SAFETY: The tail is on the list.
        self.raw().tail().map(|item| unsafe { self.take(item) })
    }

    /// Removes `value` in constant time, if it is on this list.
    #[inline]
    pub fn remove_item(&mut self, value: &A::Value) -> Option<ListArc<A>> {
        // SAFETY: The item was found on the list.
        self.find(value).map(|item| unsafe { self.take(item) })
    }

    /// Removes every value.
    pub fn remove_all(&mut self) {
        while self.remove_head().is_some() {}
    }
}

impl<A: Adapter> Extend<ListArc<A>> for QList<A> {
    fn extend<I: IntoIterator<Item = ListArc<A>>>(&mut self, values: I) {
        values.into_iter().for_each(|value| self.insert_tail(value));
    }
}

impl<A: Adapter> Drop for QList<A> {
    fn drop(&mut self) {
        self.remove_all();
        // SAFETY: The head is a box of ours, and no item points to it any more.
        drop(unsafe { Box::from_raw(self.head.as_ptr()) });
    }
}

/// Lends the values of a [`QList`] or a [`QMap`](crate::map::QMap) in order.
pub struct Iter<'a, A: Adapter> {
    list: &'a RawList,
    /// The first and last item still to come.
    left: Option<(NonNull<ListItem>, NonNull<ListItem>)>,
    _lends: PhantomData<Lent<'a, A>>,
}

impl<'a, A: Adapter> Iter<'a, A> {
    /// # Safety
    ///
    /// The items are this adapter's, `first` is not after `last`, and nothing changes for `'a`.
    pub(crate) unsafe fn new(
        list: &'a RawList,
        first: Option<NonNull<ListItem>>,
        last: Option<NonNull<ListItem>>,
    ) -> Self {
        Self { list, left: first.zip(last), _lends: PhantomData }
    }
}

impl<'a, A: Adapter> Iterator for Iter<'a, A> {
    type Item = Lent<'a, A>;

    fn next(&mut self) -> Option<Self::Item> {
        let (first, last) = self.left?;
        // SAFETY: The item is on the list, which is borrowed.
        unsafe {
            self.left = self.list.next(first).filter(|_| first != last).zip(Some(last));
            Some(lend::<A>(first))
        }
    }
}

impl<A: Adapter> DoubleEndedIterator for Iter<'_, A> {
    fn next_back(&mut self) -> Option<Self::Item> {
        let (first, last) = self.left?;
        // SAFETY: The item is on the list, which is borrowed.
        unsafe {
            self.left = Some(first).zip(self.list.prev(last).filter(|_| first != last));
            Some(lend::<A>(last))
        }
    }
}
