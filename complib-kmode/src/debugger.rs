//! Starting points for the debugger extension.

#![allow(unsafe_code)]

use core::ptr::{self, NonNull};

use crate::list::{ListItem, RawList};
use crate::mem::{AllocError, Box, Tag};
use crate::sync::SpinLock;

#[repr(C)]
struct RootItem {
    item: ListItem,
    /// Only the debugger follows it.
    address: usize,
}

#[repr(C)]
struct Roots {
    list: SpinLock<RawList>,
}

#[unsafe(no_mangle)]
static g_cl_roots: Roots = Roots { list: SpinLock::new(RawList::new(0)) };

/// While this exists, `!ibobjects` shows the tree of objects below one. It holds no reference, so
/// keep it in that object.
pub struct Root(NonNull<RootItem>);

// SAFETY: The item is used only under the list's lock.
unsafe impl Send for Root {}
// SAFETY: A shared root offers nothing.
unsafe impl Sync for Root {}

impl Root {
    /// Announces `object`, which must not move.
    #[track_caller]
    pub fn try_new<T>(tag: Tag, object: &T) -> Result<Self, AllocError> {
        let item = RootItem { item: ListItem::new(), address: ptr::from_ref(object).addr() };
        let item = NonNull::new(Box::into_raw(Box::try_new(tag, item)?)).ok_or(AllocError)?;
        // SAFETY: The list is a static. The item is new, and lives until the root is dropped.
        g_cl_roots.list.with_unchecked(|list| unsafe {
            list.init();
            list.insert_prev(list.end(), item.cast());
        });
        Ok(Self(item))
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        // SAFETY: The item is on the list, and is a box of ours.
        unsafe {
            g_cl_roots.list.with_unchecked(|list| list.remove(self.0.cast()));
            drop(Box::from_raw(self.0.as_ptr()));
        }
    }
}
