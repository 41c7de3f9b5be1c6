//! Dependence that is not parenthood, such as that of a QP on its CQs.

use complib_kmode::list::{ListItem, QList};
use complib_kmode::mem::Arc;
use complib_kmode::sync::SpinLock;
use complib_kmode::{bug_on, list_adapter};
use verbs::{OrNoMemory, Result};

use super::{Object, Ref, TAG};

/// The objects that use one object.
pub struct Users(Arc<SpinLock<QList<UserLink>>>);

struct User {
    link: ListItem,
    object: Arc<Object>,
}

list_adapter!(UserLink = User { link });

/// One entry in a [`Users`]. It belongs in the user's body, and leaves the list when that is dropped.
pub struct Usage {
    list: Arc<SpinLock<QList<UserLink>>>,
    entry: Arc<User>,
}

impl Users {
    /// An empty list.
    pub fn try_new() -> Result<Self> {
        let list = QList::try_new(TAG).or_no_memory()?;
        Ok(Self(Arc::try_new(TAG, SpinLock::new(list)).or_no_memory()?))
    }

    /// Records that `user` must end first. The used object stays held until `user` has its body.
    pub fn add<K>(&self, user: &Ref<K>) -> Result<Usage> {
        let entry = User { link: ListItem::new(), object: user.object.clone() };
        let entry = Arc::try_new(TAG, entry).or_no_memory()?;
        self.0.with(|list| list.claim_tail(&entry));
        Ok(Usage { list: self.0.clone(), entry })
    }

    /// Whether there is a user whose destroy has not begun. Only the newest 256 are tried, to bound the time under the lock.
    pub fn any_usable(&self) -> bool {
        self.0.with(|list| list.iter().rev().take(256).any(|user| user.object.is_usable()))
    }

    pub(super) fn count(&self) -> usize {
        self.0.with(|list| list.count())
    }

    /// Gives the newest user and moves it to the front, as is done with children.
    pub(super) fn rotate(&self) -> Option<Arc<Object>> {
        self.0.with(|list| {
            let newest = list.remove_tail()?;
            let user = newest.object.clone();
            list.insert_head(newest);
            Some(user)
        })
    }
}

impl Drop for Usage {
    fn drop(&mut self) {
        let removed = self.list.with(|list| list.remove_item(&self.entry));
        bug_on!(removed.is_none(), "a user is not in its list");
    }
}
