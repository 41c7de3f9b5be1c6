//! The one routine that ends objects. It never allocates.

use complib_kmode::mem::Arc;
use complib_kmode::trace::AL_DBG_AL_OBJ;
use complib_kmode::{Passive, bug_on, trace_info};
use verbs::{Result, Status};

use super::{Body, Kind, Object, Ref, Users};

/// Why an object ends.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reason {
    /// Its owner destroys it or an object that it depends on, and is told if the adapter refuses.
    Destroy,
    /// As `Destroy`, but nobody will try again, so an object that the adapter refuses is left to the adapter.
    Discard,
    /// Its adapter is leaving. The handle and the place in the tree stay, so the owner can still destroy it.
    Revoke,
}

/// An object that has become unreachable, and has yet to end.
///
/// It counts against its quota until this is dropped, so destroys that wait for a thread cannot pile up.
#[must_use = "the object stays until `finish` is called or its parent is destroyed"]
pub struct Doomed(Option<Arc<Object>>);

impl Doomed {
    /// Does the rest of [`Ref::discard`].
    pub fn finish(&self, passive: Passive) {
        if let Some(object) = &self.0 {
            object.end(passive, Reason::Discard, None);
        }
    }

    /// Tries the rest of [`Ref::destroy`], and says whether the object is gone. It stays unreachable if not.
    pub fn attempt(&self, passive: Passive) -> bool {
        let Some(object) = &self.0 else { return true };
        object.end(passive, Reason::Destroy, None) != End::Refused
    }

    /// Does the rest of [`Ref::destroy`].
    pub fn conclude(self, passive: Passive) -> Result<()> {
        let Some(object) = self.0.clone() else { return Ok(()) };
        match object.end(passive, Reason::Destroy, Some(self)) {
            End::Refused => Err(Status::ResourceBusy),
            End::First | End::Later => Ok(()),
        }
    }

    /// Gives the owner its handle back, which is then good only for another destroy.
    fn restore_handle(mut self) {
        if let Some(object) = self.0.take() {
            object.owner.restore(object.clone());
        }
    }
}

impl Drop for Doomed {
    fn drop(&mut self) {
        if let Some(object) = &self.0 {
            object.owner.retire(object.handle);
        }
    }
}

/// What came of a call to end an object.
#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    /// It is over, and this call ended the handle.
    First,
    /// It is over, and the handle was not this call's to end.
    Later,
    /// The adapter still has the object, or one that depends on it.
    Refused,
}

impl<K: Kind> Ref<K> {
    /// Makes the object unreachable, at any IRQL, for a caller that has its own thread for the rest.
    pub fn begin_destroy(&self) -> Result<Doomed> {
        self.doom().ok_or(K::INVALID)
    }

    /// Destroys the object after all that depend on it, newest first, and returns when they have ended.
    ///
    /// Of several destroys, one succeeds. The others also wait, and then give the kind's invalid-handle status.
    ///
    /// If the adapter refuses an object, this gives `ResourceBusy`. That object and those that it depends on
    /// raise no more events, and keep their memory, their quota and their handles for another destroy.
    pub fn destroy(&self, passive: Passive) -> Result<()> {
        match self.end(passive, Reason::Destroy, None) {
            End::First => Ok(()),
            End::Later => Err(K::INVALID),
            End::Refused => Err(Status::ResourceBusy),
        }
    }

    /// Destroys the object and reports nothing: neither that another destroy came first, nor a refusal.
    pub fn discard(&self, passive: Passive) {
        self.end(passive, Reason::Discard, None);
    }

    /// Ends the bodies of the object and of all that depend on it, and leaves their handles to the owner.
    pub fn revoke(&self, passive: Passive) {
        self.end(passive, Reason::Revoke, None);
    }
}

impl Object {
    /// Makes the object unreachable, at any IRQL. Only the first call to do so gets a result.
    pub(super) fn doom(&self) -> Option<Doomed> {
        self.body.close();
        self.owner.withdraw(self.handle).map(|object| Doomed(Some(object)))
    }

    fn end(&self, passive: Passive, reason: Reason, doomed: Option<Doomed>) -> End {
        let doom = || if reason == Reason::Revoke { None } else { self.doom() };
        let doomed = doomed.or_else(doom);
        let _ending = self.ending.lock(passive);
        // A destroy that was refused meanwhile has given the handle back.
        let doomed = doomed.or_else(doom);
        // Children and users are added only under a hold, so none can appear after this.
        let body = self.body.drain(passive);
        let mut remains = self.end_dependants(passive, reason, body.as_ref().map(|body| &***body));
        if let Some(body) = &body {
            body.release(passive);
            remains |= body.remains(passive);
        }
        if remains && reason == Reason::Destroy {
            if let Some(doomed) = doomed {
                doomed.restore_handle();
            }
            return End::Refused;
        }
        self.check_no_dependants(reason, body.as_ref().and_then(|body| body.users()));
        drop(body);
        if let Some(body) = self.body.take(passive) {
            drop(body);
            let how = if reason == Reason::Revoke { "revoked" } else { "destroyed" };
            trace_info!(
                AL_DBG_AL_OBJ,
                "{} {} {:#x}",
                how,
                self.handle.type_name(),
                self.handle.to_raw()
            );
        }
        if reason != Reason::Revoke {
            self.unlink();
        }
        if doomed.is_some() { End::First } else { End::Later }
    }

    /// Ends the users and then the children, and says whether any remains. A refusal does not stop
    /// this, since the original's clients free all their contexts whatever their destroy returns.
    fn end_dependants(&self, passive: Passive, reason: Reason, body: Option<&dyn Body>) -> bool {
        let mut remains = false;
        if let Some(users) = body.and_then(|body| body.users()) {
            for _ in 0..users.count() {
                let Some(user) = users.rotate() else { break };
                remains |= user.end(passive, reason, None) == End::Refused;
            }
        }
        for _ in 0..self.child_count() {
            let Some(child) = self.rotate_children() else { break };
            remains |= child.end(passive, reason, None) == End::Refused;
        }
        remains
    }

    /// A revoked object keeps its children, whose bodies have ended. Nothing else may be left.
    fn check_no_dependants(&self, reason: Reason, users: Option<&Users>) {
        let handle = self.handle.to_raw();
        let has_children = reason != Reason::Revoke && self.child_count() != 0;
        bug_on!(has_children, "an object outlives its parent {:#x}", handle);
        let has_users = users.is_some_and(|users| users.count() != 0);
        bug_on!(has_users, "an object outlives what it uses, {:#x}", handle);
    }

    /// Gives the newest child and moves it to the front.
    ///
    /// Doing so once per child visits each, however many leave meanwhile, and holds the lock for one step only.
    fn rotate_children(&self) -> Option<Arc<Self>> {
        self.links.with(|links| {
            let children = links.children.as_mut()?;
            let newest = children.remove_tail()?;
            let child = newest.as_arc().clone();
            children.insert_head(newest);
            Some(child)
        })
    }
}
