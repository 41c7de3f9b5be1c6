//! When an object of the driver below may be destroyed, and how.
//!
//! A driver that refuses a destroy keeps the object as it was, so the call can be repeated. Until
//! then nothing that the object uses is offered for destruction: mlx4 and mthca would free an SRQ
//! under its QP.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicU32};

use al_ioctl::ProcessId;
use complib_kmode::list::ListItem;
use complib_kmode::mem::Arc;
use complib_kmode::sync::{Once, SpinLock};
use complib_kmode::{Passive, list_adapter};
use verbs::{Memory, OrNoMemory, Result, Status};

use super::Link;
use super::table::Handle;
use crate::TAG;
use crate::process::{self, AddressSpace};

/// The kind of an object, with what its destroy needs.
pub enum Kind {
    Ca,
    UserContext {
        ca: Handle,
    },
    Pd,
    Av,
    Cq,
    Srq,
    Qp,
    /// The driver below locks a process's pages itself, but only we keep the kernel's in place.
    Region {
        _kernel_memory: Option<Arc<dyn Memory>>,
    },
    Window,
}

/// What the driver below keeps in the current process for an object.
#[derive(Clone, Copy, PartialEq)]
pub enum Footprint {
    None,
    /// Locked pages.
    Locked,
    /// A mapping or a secured range, which it undoes in whichever process destroys the object. A
    /// removal, or the close of a duplicated handle, comes in another.
    Mapped,
}

/// One object, from its creation until the driver below has let go of it.
pub struct Lifetime {
    refused: ListItem,
    /// The process that must not end before the object has.
    pub process: Option<ProcessId>,
    space: Option<AddressSpace>,
    /// Its parent, and for a QP then its queues.
    uses: SpinLock<[Option<Usage>; 4]>,
    users: AtomicU32,
    /// Set when the destroy begins.
    doomed: Once<(Kind, Handle)>,
    over: AtomicBool,
}

list_adapter!(pub Refusal = Lifetime { refused });

struct Usage(Arc<Lifetime>);

impl Usage {
    fn of(used: &Arc<Lifetime>) -> Self {
        used.users.fetch_add(1, SeqCst);
        Self(used.clone())
    }
}

impl Drop for Usage {
    fn drop(&mut self) {
        self.0.users.fetch_sub(1, SeqCst);
    }
}

impl Lifetime {
    pub fn begin(parent: Option<&Arc<Self>>, footprint: Footprint) -> Result<Arc<Self>> {
        let lifetime = Self {
            refused: ListItem::new(),
            process: (footprint != Footprint::None).then(process::current),
            space: (footprint == Footprint::Mapped).then(AddressSpace::current),
            uses: SpinLock::new([parent.map(Usage::of), None, None, None]),
            users: AtomicU32::new(0),
            doomed: Once::new(),
            over: AtomicBool::new(false),
        };
        Arc::try_new(TAG, lifetime).or_no_memory()
    }

    /// Keeps a QP's queues from being destroyed before it.
    pub fn use_queues(&self, queues: [Option<&Arc<Self>>; 3]) {
        let [send, receive, shared] = queues.map(|queue| queue.map(Usage::of));
        self.uses.with(|uses| *uses = [uses[0].take(), send, receive, shared]);
    }

    pub fn move_to(&self, parent: &Arc<Self>) {
        drop(self.uses.with(|uses| uses[0].replace(Usage::of(parent))));
    }

    /// Says how to destroy the object. Only the first call counts, and gives true.
    pub fn doom(&self, kind: Kind, handle: Handle) -> bool {
        self.doomed.set((kind, handle)).is_ok()
    }

    pub fn is_used(&self) -> bool {
        self.users.load(SeqCst) != 0
    }

    /// Whether it is destroyed, or has been left to the adapter's reset.
    pub fn is_over(&self) -> bool {
        self.over.load(SeqCst)
    }

    /// Notes that the driver below has destroyed the object.
    pub fn end(&self) {
        drop(self.uses.with(core::mem::take));
        self.over.store(true, SeqCst);
    }

    /// Notes that no further try will be made.
    pub fn abandon(&self) {
        self.over.store(true, SeqCst);
    }

    pub fn name(&self) -> &'static str {
        self.doomed.get().map_or("live object", |(kind, _)| match kind {
            Kind::Ca => "CA",
            Kind::UserContext { .. } => "user context",
            Kind::Pd => "PD",
            Kind::Av => "AV",
            Kind::Cq => "CQ",
            Kind::Srq => "SRQ",
            Kind::Qp => "QP",
            Kind::Region { .. } => "region",
            Kind::Window => "window",
        })
    }

    /// Runs `call` in the process that the object is mapped in.
    pub fn at_home<R>(&self, passive: Passive, call: impl Fn() -> R) -> R {
        self.space.as_ref().map_or_else(&call, |space| space.enter(passive, &call))
    }

    /// Asks the driver below to destroy a doomed object. An object that is in use gives `ResourceBusy`.
    ///
    /// # Safety
    ///
    /// It is not over, and no other call on it runs. Unless it is an AV, the caller is
    /// [`at_home`](Self::at_home).
    pub unsafe fn destroy(&self, link: &Link) -> Result<()> {
        const NO_TIME_WAIT: u64 = 0;
        let &(ref kind, handle) = self.doomed.get().ok_or(Status::InvalidState)?;
        // SAFETY: as the caller promises. The handle is of that kind, and nothing uses the object.
        unsafe {
            match *kind {
                // This only ends the adapter's events, which must not outlast the driver's image.
                Kind::Ca => call!(link, close_ca(handle)),
                _ if self.is_used() => Err(Status::ResourceBusy),
                Kind::UserContext { ca } => link.with(|verbs| {
                    verbs.um_close_ca.map(|close| close(ca, handle)).ok_or(Status::Unsupported)
                }),
                Kind::Pd => call!(link, deallocate_pd(handle)),
                Kind::Av => call!(link, destroy_av(handle)),
                Kind::Cq => call!(link, destroy_cq(handle)),
                Kind::Srq => call!(link, destroy_srq(handle)),
                Kind::Qp => call!(link, destroy_qp(handle, NO_TIME_WAIT)),
                Kind::Region { .. } => call!(link, deregister_mr(handle)),
                Kind::Window => call!(link, destroy_mw(handle)),
            }
        }
        .inspect(|()| self.end())
    }
}
