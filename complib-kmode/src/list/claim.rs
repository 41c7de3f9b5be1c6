//! The right to link a value, and the description of where its links are.

#![allow(unsafe_code)]

use core::fmt;
use core::mem::ManuallyDrop;
use core::ops::Deref;
use core::ptr::{self, NonNull};

use super::ListItem;
use crate::mem::{Arc, ArcRef, RawArc};

/// Names a type and the field by which it is linked. Made by
/// [`list_adapter!`](crate::list_adapter) or [`map_adapter!`](crate::map_adapter).
///
/// # Safety
///
/// Every `Value` has an aligned [`ListItem`] at `OFFSET`.
pub unsafe trait Adapter {
    /// The type that is linked.
    type Value;
    /// Where its links are.
    const OFFSET: usize;
}

/// Declares an [`Adapter`] for a [`ListItem`] field; see [`QList`](crate::list::QList).
#[macro_export]
macro_rules! list_adapter {
    ($(#[$meta:meta])* $vis:vis $name:ident = $value:ty { $($field:ident).+ }) => {
        $crate::adapter!($crate::list::ListItem, $(#[$meta])* $vis $name = $value { $($field).+ });
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! adapter {
    ($item:ty, $(#[$meta:meta])* $vis:vis $name:ident = $value:ty { $($field:ident).+ }) => {
        $(#[$meta])*
        $vis enum $name {}

        // SAFETY: The reference proves the field's alignment, the pointer its exact type, and the
        // bound that this type starts with a `ListItem`.
        unsafe impl $crate::list::Adapter for $name {
            type Value = $value;
            const OFFSET: usize = {
                $crate::list::assert_links::<$item>();
                let _: fn(&$value) -> (&$item, *const $item) =
                    |value| (&value.$($field).+, &raw const value.$($field).+);
                ::core::mem::offset_of!($value, $($field).+)
            };
        }
    };
}

mod sealed {
    /// A type that starts with a [`ListItem`](super::ListItem). No other crate can name this.
    pub trait Links {}

    impl Links for super::ListItem {}
    impl Links for crate::map::MapItem {}
}

#[doc(hidden)]
pub const fn assert_links<T: sealed::Links>() {}

#[inline]
pub(crate) fn item_of<A: Adapter>(value: &A::Value) -> &ListItem {
    // SAFETY: As the adapter promises.
    unsafe { &*ptr::from_ref(value).byte_add(A::OFFSET).cast() }
}

/// # Safety
///
/// `item` came from [`ListArc::into_item`] of this adapter, and stays linked for `'a`.
#[inline]
pub(crate) unsafe fn lend<'a, A: Adapter>(item: NonNull<ListItem>) -> ArcRef<'a, A::Value> {
    // SAFETY: The container holds the reference.
    unsafe { ArcRef::new(item.byte_sub(A::OFFSET).cast()) }
}

/// A reference that also owns the value's links. At most one exists for each field, and inserting
/// consumes it, so a value can be neither inserted twice nor freed while linked.
pub struct ListArc<A: Adapter>(Arc<A::Value>);

impl<A: Adapter> ListArc<A> {
    /// Takes the right to link `value`, or hands the reference back if someone has that right.
    #[inline]
    pub fn claim(value: Arc<A::Value>) -> Result<Self, Arc<A::Value>> {
        if item_of::<A>(&value).claim() { Ok(Self(value)) } else { Err(value) }
    }

    /// Gives up the right, and keeps the reference.
    #[inline]
    pub fn into_arc(self) -> Arc<A::Value> {
        item_of::<A>(&self).unclaim();
        self.forget_claim()
    }

    /// The reference.
    pub fn as_arc(&self) -> &Arc<A::Value> {
        &self.0
    }

    #[inline]
    fn forget_claim(self) -> Arc<A::Value> {
        // SAFETY: The wrapper is not dropped, so the reference is moved out once.
        unsafe { ptr::read(&ManuallyDrop::new(self).0) }
    }

    /// Passes the right and the reference to a container.
    #[inline]
    pub(crate) fn into_item(self) -> NonNull<ListItem> {
        let raw = Arc::into_raw(self.forget_claim());
        // SAFETY: As the adapter promises. The claim makes `hold` ours.
        unsafe {
            let item = raw.value.byte_add(A::OFFSET).cast::<ListItem>();
            item.as_ref().hold.set(raw.hold);
            item
        }
    }

    /// # Safety
    ///
    /// `item` came from [`into_item`](Self::into_item), and has just left its container.
    #[inline]
    pub(crate) unsafe fn from_item(item: NonNull<ListItem>) -> Self {
        // SAFETY: This undoes `into_item`.
        unsafe {
            let value = item.byte_sub(A::OFFSET).cast();
            Self(Arc::from_raw(RawArc { value, hold: item.as_ref().hold.get() }))
        }
    }
}

impl<A: Adapter> Deref for ListArc<A> {
    type Target = A::Value;

    #[inline]
    fn deref(&self) -> &A::Value {
        &self.0
    }
}

impl<A: Adapter> Drop for ListArc<A> {
    #[inline]
    fn drop(&mut self) {
        item_of::<A>(self).unclaim();
    }
}

impl<A: Adapter> fmt::Debug for ListArc<A> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("ListArc")
    }
}
