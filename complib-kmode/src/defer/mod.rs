//! Work that runs later: on a [`Worker`]'s thread, in a [`Dpc`], or when a [`Timer`] expires.
//!
//! All three are embedded in their owner, so asking for a run never allocates or fails. They keep
//! the owner alive until the run is over. Requests made before a run begins are served by that one
//! run, a request made during a run causes another, and no routine runs beside itself.
//!
//! An owner with several routines of one kind tells them apart with a marker type as `Id`.

pub mod budget;
mod dpc;
mod dpc_queue;
mod job;
mod share;
mod timer;
mod woken;
mod worker;

pub use dpc::{Deferred, Dpc};
pub use share::Share;
pub use timer::{Timeout, Timer};
pub use worker::{Work, WorkItem, Worker};

use crate::mem::AllocError;
use crate::{Passive, os};

/// What one step of a budgeted routine has left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// Call the routine again.
    More,
    /// Nothing, until the next request.
    Done,
}

pub(crate) fn start(passive: Passive) -> Result<(), AllocError> {
    dpc_queue::start(passive).and_then(|()| timer::start()).inspect_err(|_| stop(passive))
}

pub(crate) fn stop(passive: Passive) {
    timer::stop(passive);
    dpc_queue::stop(passive);
    os::flush_dpcs(passive);
}
