//! A handle in the driver, and what must outlive it.

use std::any::Any;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use iba::verbs::Status;
use ibal_abi::ntstatus;
use ibal_abi::request::StatusOut;
use ibal_sys::{File, SelfContained};

use crate::session::Session;
use crate::{Error, Result, lock};

/// Something that an object needs: another object, or memory that the adapter may touch.
pub type Dependency = Arc<dyn Any + Send + Sync>;

/// What an object keeps alive.
#[derive(Default)]
pub struct Links {
    /// The object whose destruction takes this one with it.
    pub parent: Option<Arc<Object>>,
    pub uses: Vec<Dependency>,
}

/// Destroys its handle when the last reference is dropped, and only then lets go of its links.
pub struct Object {
    pub handle: u64,
    pub links: Mutex<Links>,
    pub session: Arc<Session>,
    destroy: fn(&File, u64) -> ibal_sys::Result<()>,
    destroyed: AtomicBool,
}

impl Object {
    /// Owns `handle`, which the request `Destroy` takes as its whole input.
    pub fn new<Destroy: SelfContained<Output = StatusOut>>(
        session: &Arc<Session>,
        handle: u64,
        links: Links,
    ) -> Arc<Self> {
        Arc::new(Self {
            handle,
            links: Mutex::new(links),
            session: session.clone(),
            destroy: File::destroy::<Destroy>,
            destroyed: AtomicBool::new(false),
        })
    }

    /// Owns the handle of something that was made from this object.
    pub fn child<Destroy: SelfContained<Output = StatusOut>>(
        self: &Arc<Self>,
        handle: u64,
        uses: Vec<Dependency>,
    ) -> Arc<Self> {
        Self::new::<Destroy>(&self.session, handle, Links { parent: Some(self.clone()), uses })
    }

    /// The handle of `other`, for a request on this object. In another instance it would mean something else.
    pub fn handle_of(&self, other: &Self) -> Result<u64> {
        if !Arc::ptr_eq(&self.session, &other.session) {
            return Err(Error::InvalidArgument(
                "objects of different instances cannot be used together",
            ));
        }
        Ok(other.handle)
    }

    /// The file that carries this object's verbs.
    pub fn file(&self) -> &File {
        &self.session.main
    }

    /// Destroys the object now, unless it is gone already.
    pub fn destroy(&self) -> Result<()> {
        let _one_at_a_time = lock(&self.session.destroying);
        if !self.destroyed.load(Ordering::Relaxed) {
            match (self.destroy)(self.file(), self.handle) {
                Err(error) if !error.status().is_some_and(is_stale_handle) => {
                    return Err(error.into());
                }
                _ => self.destroyed.store(true, Ordering::Relaxed),
            }
        }
        Ok(())
    }

    /// For an object that lives until its parent's cascade, as a region does while a window is bound to it. The
    /// adapter may touch its memory until then.
    fn bequeath_memory(&self) {
        let Links { parent, mut uses } = std::mem::take(&mut *lock(&self.links));
        // An object looks after its own memory. Passed up to its own ancestor, it would keep both alive for ever.
        uses.retain(|used| !used.is::<Self>());
        match parent {
            Some(parent) => lock(&parent.links).uses.extend(uses),
            None => std::mem::forget(uses),
        }
    }
}

fn is_stale_handle(status: Status) -> bool {
    (Status::InvalidCaHandle.to_raw()..=Status::InvalidMcastHandle.to_raw())
        .contains(&status.to_raw())
        || status == Status::InvalidHandle
}

impl Drop for Object {
    fn drop(&mut self) {
        match self.destroy() {
            // Only in the testbed does a program outlive its process, whose exit has destroyed everything.
            Ok(()) | Err(Error::Request { ntstatus: ntstatus::PROCESS_IS_TERMINATING, .. }) => {}
            Err(_) => self.bequeath_memory(),
        }
    }
}
