//! A list that one thread walks while others add to it.

use complib_kmode::mem::{Tag, Vec};
use complib_kmode::sync::Mutex;
use complib_kmode::{OrBug, Passive};
use verbs::{OrNoMemory, Result};

/// Items in the order that they were added.
///
/// A walk holds no lock between steps and allocates nothing. It sees each item once as long as only the
/// walking thread removes any, which is why items that have ended stay until that thread's next sweep.
pub(crate) struct StableList<T>(Mutex<Vec<T>>);

impl<T: Clone + Send> StableList<T> {
    pub(crate) const fn new() -> Self {
        Self(Mutex::new(Vec::new(Tag::new(b"IbRo"))))
    }

    pub(crate) fn add(&self, passive: Passive, item: T) -> Result<()> {
        self.add_if(passive, item, |_| Ok(()))
    }

    /// Adds `item` if `admit` accepts the present items.
    pub(crate) fn add_if(
        &self,
        passive: Passive,
        item: T,
        admit: impl FnOnce(&[T]) -> Result<()>,
    ) -> Result<()> {
        let mut items = self.0.lock(passive);
        admit(&items)?;
        items.try_push(item).or_no_memory()
    }

    /// Any thread may search.
    pub(crate) fn find<R>(&self, passive: Passive, test: impl FnMut(&T) -> Option<R>) -> Option<R> {
        self.0.lock(passive).iter().find_map(test)
    }

    /// The items at the time of the call, oldest first.
    pub(crate) fn walk(&self, passive: Passive) -> impl DoubleEndedIterator<Item = T> {
        let count = self.0.lock(passive).len();
        (0..count).filter_map(move |index| {
            self.0.lock(passive).get(index).cloned().or_bug("a list has shrunk under its walker")
        })
    }

    /// Removes items. No other thread may be walking.
    pub(crate) fn sweep(&self, passive: Passive, keep: impl FnMut(&T) -> bool) {
        self.0.lock(passive).retain(keep);
    }
}
