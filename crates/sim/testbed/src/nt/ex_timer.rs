//! The timers that the system allocates, which alone can have a high resolution.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::dispatcher::Header;
use super::dpc::{self, Dpc};
use super::{Kernel, Thread, timer};
use crate::flow::{Flow, Ptr, bug_check};
use crate::routine::{Routine, routines};

pub(super) const EXPORTS: &[Routine] = routines! {
    ExAllocateTimer: DISPATCH => allocate [fallible],
    ExSetTimer: DISPATCH => set,
    // Dispatch level is allowed only without the wait.
    ExDeleteTimer: APC => delete,
};

const HIGH_RESOLUTION: u32 = 4;
/// An `EX_TIMER` is opaque. Here it is a `KDPC` and then a `KTIMER`, so that the DPC's first two
/// arguments are those of an `ExTimerCallback`.
const KTIMER_OFFSET: u64 = size_of::<Dpc>() as u64;
const SIZE: usize = size_of::<Dpc>() + 64;

/// The attributes of each timer, by its address.
#[derive(Default)]
pub(crate) struct Allocated(Mutex<BTreeMap<u64, u32>>);

impl Allocated {
    pub(super) fn leaks(&self, kernel: &Kernel) -> Vec<String> {
        let describe = |&address: &u64| {
            let callback = Ptr::<Dpc>::at(address).read().map_or(0, |dpc| dpc.routine);
            format!("an EX_TIMER is not deleted, for {}", kernel.describe(callback))
        };
        self.0.lock().keys().map(describe).collect()
    }
}

fn ktimer(address: u64) -> Ptr<Header> {
    Ptr::at(address + KTIMER_OFFSET)
}

fn allocate(thread: &Thread<'_>, callback: u64, context: u64, attributes: u32) -> Flow<u64> {
    if callback == 0 || attributes & !HIGH_RESOLUTION != 0 {
        bug_check!(Unmodelled, "the testbed has no EX_TIMER to wait on, and no no-wake timer")
    }
    let address = thread.kernel.pool.allocate_system(SIZE)?;
    dpc::initialize(thread, Ptr::at(address), callback, context)?;
    timer::initialize(thread, ktimer(address))?;
    thread.kernel.ex_timers.0.lock().insert(address, attributes);
    Ok(address)
}

fn set(thread: &Thread<'_>, address: u64, due: i64, period: i64, _parameters: u64) -> Flow<bool> {
    let (clock, attributes) =
        (&thread.kernel.clock, thread.kernel.ex_timers.0.lock().get(&address).copied());
    let expiry = match attributes {
        None => bug_check!(DispatcherObject, "{address:#x} is no EX_TIMER, or has been deleted"),
        Some(_) if period != 0 => bug_check!(Unmodelled, "the testbed has no periodic timer"),
        Some(HIGH_RESOLUTION) if due >= 0 => {
            bug_check!(Parameter, "a high-resolution timer is given an absolute time")
        }
        Some(HIGH_RESOLUTION) => clock.precise_expiry(due.unsigned_abs()),
        Some(_) => clock.expiry(due),
    };
    timer::set_for(thread, ktimer(address), expiry, Ptr::at(address))
}

fn delete(
    thread: &Thread<'_>,
    address: u64,
    cancel: bool,
    wait: bool,
    parameters: Ptr<[u64; 3]>,
) -> Flow<bool> {
    if wait && !cancel {
        bug_check!(Parameter, "Wait is TRUE, and Cancel is not")
    }
    if !wait || parameters.read()? != [0; 3] {
        bug_check!(Unmodelled, "the testbed deletes a timer only with a wait, and with no callback")
    }
    if thread.kernel.ex_timers.0.lock().remove(&address).is_none() {
        bug_check!(DispatcherObject, "{address:#x} is no EX_TIMER, or has been deleted")
    }
    let was_set = timer::cancel(thread, ktimer(address))?;
    dpc::flush(thread)?;
    thread.kernel.pool.free_system(thread.kernel, address).map(|()| was_set)
}
