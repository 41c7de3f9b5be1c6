//! The QPs that wait for a busy port.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::SeqCst;

use complib_kmode::list::{ListArc, QList};
use complib_kmode::mem::{AllocError, Arc};
use complib_kmode::sync::SpinLock;
use complib_kmode::{Deferred, Dpc, Progress, bug_on};

use crate::qp::{Qp, Waiting};
use crate::{TAG, transmit};

pub struct WaitQueue {
    /// Counts the port's wake-ups. It changes only under the lock.
    wakeups: AtomicU32,
    state: SpinLock<State>,
    dpc: Dpc,
}

struct State {
    qps: QList<Waiting>,
    /// No QP has found the port busy since its last wake-up.
    has_room: bool,
}

/// The count of wake-ups before a transmit. It shows one that came between the transmit and the joining of the queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Wakeups(u32);

impl WaitQueue {
    pub fn new() -> Result<Arc<Self>, AllocError> {
        let state = SpinLock::new(State { qps: QList::try_new(TAG)?, has_room: true });
        Arc::try_new(TAG, Self { wakeups: AtomicU32::new(0), state, dpc: Dpc::new() })
    }

    #[inline]
    pub fn wakeups(&self) -> Wakeups {
        Wakeups(self.wakeups.load(SeqCst))
    }

    /// Adds a QP that has found the port busy, in a transmit that began at `before`.
    pub fn add(this: &Arc<Self>, qp: &Arc<Qp>, before: Wakeups) {
        let has_room = this.state.with(|state| {
            let added = state.qps.claim_tail(qp);
            bug_on!(!added, "a QP that waits for a port has transmitted");
            state.has_room = this.wakeups() != before;
            state.has_room
        });
        if has_room {
            Dpc::schedule(this);
        }
    }

    /// Says whether the QP was there.
    pub fn remove(&self, qp: &Qp) -> bool {
        self.state.with(|state| state.qps.remove_item(qp)).is_some()
    }

    pub fn wake(this: &Arc<Self>) {
        this.state.with(|state| {
            this.wakeups.fetch_add(1, SeqCst);
            state.has_room = true;
        });
        Dpc::schedule(this);
    }
}

impl Deferred for WaitQueue {
    const NAME: &'static str = "soft-hca wake";

    fn dpc(&self) -> &Dpc {
        &self.dpc
    }

    /// Lets the QP that has waited longest try again. If it finds the port busy, the others wait on.
    fn step(this: &Arc<Self>) -> Progress {
        let oldest = this.state.with(|state| {
            if state.has_room { state.qps.remove_head().map(ListArc::into_arc) } else { None }
        });
        let Some(qp) = oldest else { return Progress::Done };
        qp.context.with(|context| context.waits_for = None);
        if transmit::run_once(&qp) == Progress::More {
            Dpc::schedule(&qp);
        }
        Progress::More
    }
}
