//! A list that one thread walks while others add to it.

use complib_kmode::Passive;
use complib_kmode::mem::{Tag, Vec};
use complib_kmode::sync::Mutex;
use verbs::{OrNoMemory, Result};

/// Members in the order that they joined.
///
/// A walk holds no lock between steps and allocates nothing. It sees each member once as long as only the
/// walking thread removes any, which is why members that have ended stay until that thread's next sweep.
pub(crate) struct Roster<T>(Mutex<Vec<T>>);

impl<T: Clone + Send> Roster<T> {
    pub(crate) const fn new() -> Self {
        Self(Mutex::new(Vec::new(Tag::new(b"IbRo"))))
    }

    pub(crate) fn add(&self, passive: Passive, member: T) -> Result<()> {
        self.add_if(passive, member, |_| Ok(()))
    }

    /// Adds `member` if `admit` accepts the present members.
    pub(crate) fn add_if(
        &self,
        passive: Passive,
        member: T,
        admit: impl FnOnce(&[T]) -> Result<()>,
    ) -> Result<()> {
        let mut members = self.0.lock(passive);
        admit(&members)?;
        members.try_push(member).or_no_memory()
    }

    /// Any thread may search.
    pub(crate) fn find<R>(&self, passive: Passive, test: impl FnMut(&T) -> Option<R>) -> Option<R> {
        self.0.lock(passive).iter().find_map(test)
    }

    /// The members at the time of the call, oldest first.
    pub(crate) fn walk(&self, passive: Passive) -> impl DoubleEndedIterator<Item = T> {
        let count = self.0.lock(passive).len();
        (0..count).filter_map(move |index| self.0.lock(passive).get(index).cloned())
    }

    pub(crate) fn sweep(&self, passive: Passive, keep: impl FnMut(&T) -> bool) {
        self.0.lock(passive).retain(keep);
    }
}
