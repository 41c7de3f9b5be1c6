//! Routines that run at dispatch level, under the budget.

#![allow(unsafe_code)]

use core::marker::PhantomData;

use super::dpc_queue::{self, Class};
use super::job::{self, Job, Routine, Task};
use super::{Progress, Share};
use crate::mem::Arc;

/// A routine that a [`Dpc`] runs.
pub trait Deferred<Id = ()>: Send + Sync + Sized + 'static {
    /// The routine's name in the [budget's statistics](super::budget::routines).
    const NAME: &'static str;

    /// The DPC embedded in `self`.
    fn dpc(&self) -> &Dpc<Id>;

    /// Whose time the routine takes, if it is bulk work. That waits for all other routines.
    fn share(&self) -> Option<&Share> {
        None
    }

    /// Does a piece of work that takes under a quarter of the budget, from cold caches. It is called until it returns
    /// [`Progress::Done`]: at dispatch level while the budget lasts, and then on a thread.
    fn step(this: &Arc<Self>) -> Progress;
}

/// The place of a [`Deferred`] routine in a processor's queue.
pub struct Dpc<Id = ()>(Job, PhantomData<fn(Id)>);

impl<Id> Dpc<Id> {
    /// A DPC that is not scheduled.
    pub const fn new() -> Self {
        Self(Job::new(), PhantomData)
    }

    /// Has `owner`'s routine run soon, never inside a spin lock that the caller holds. After
    /// [`stop`](crate::stop) it does nothing.
    #[track_caller]
    pub fn schedule<D: Deferred<Id>>(owner: &Arc<D>) {
        crate::runtime::start_on_demand();
        let routine = &const {
            Routine {
                name: D::NAME,
                // SAFETY: The task holds a `D`.
                step: |owner| D::step(&*unsafe { job::borrow(owner) }),
                release: job::release::<D>,
            }
        };
        let reference = owner.clone();
        // SAFETY: The routine is for a `D`, and the job is borrowed from what the task holds.
        let ticket =
            unsafe { owner.dpc().0.request(|| Task::new(Arc::into_raw(reference), routine)) };
        match (ticket, owner.share()) {
            (Some(ticket), Some(share)) => share.submit(ticket),
            (Some(ticket), None) => _ = dpc_queue::submit(Class::Short, ticket),
            (None, _) => {}
        }
    }
}

impl<Id> Default for Dpc<Id> {
    fn default() -> Self {
        Self::new()
    }
}
