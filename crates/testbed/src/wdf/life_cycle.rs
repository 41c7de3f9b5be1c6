//! The callbacks of a device stack, in the order of KMDF's PnP, power and self-managed I/O state
//! machines. The lower device comes up before the driver's, and goes down after it.

use std::sync::Arc;

use zerocopy::{FromBytes, FromZeros};

use super::init::{self, Role};
use super::object::Object;
use super::{child_list, driver};
use crate::Status;
use crate::flow::{Exit, Flow, require};
use crate::native::{Cpu, LowerDevice, LowerEvent};
use crate::nt::Thread;

/// `WDF_PNPPOWER_EVENT_CALLBACKS`.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub(super) struct Callbacks {
    _size: u32,
    table: [u64; 17],
}

impl Default for Callbacks {
    fn default() -> Self {
        Self::new_zeroed()
    }
}

/// In the order of [`Callbacks`].
#[derive(Clone, Copy, Debug)]
enum Event {
    D0Entry,
    D0EntryPostInterruptsEnabled,
    D0Exit,
    D0ExitPreInterruptsDisabled,
    PrepareHardware,
    ReleaseHardware,
    SelfManagedIoCleanup,
    SelfManagedIoFlush,
    SelfManagedIoInit,
    SelfManagedIoSuspend,
    SelfManagedIoRestart,
    SurpriseRemoval,
    QueryRemove,
    QueryStop,
}

const D3: u64 = 4;
const D3_FINAL: u64 = 5;

/// Whether the device is working, or asleep with the system.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SystemState {
    Working,
    Asleep,
}

/// A lower device, and the driver's device above it if the driver attached one.
pub(crate) struct Stack {
    lower: Arc<dyn LowerDevice>,
    pub device: Option<Arc<Object>>,
    pub state: SystemState,
    /// The callbacks that have been called and not yet undone, as what undoes them.
    undo: Vec<Event>,
    /// `EvtDeviceSelfManagedIoInit` has been called, whatever it returned.
    self_managed: bool,
}

impl Stack {
    /// `AddDevice`.
    pub fn add(thread: &Thread<'_>, lower: Arc<dyn LowerDevice>) -> Flow<Self> {
        let (kernel, driver) = (thread.kernel, driver::handle(thread.kernel)?);
        let callback = kernel.framework.driver.lock().device_add;
        require(callback != 0, Status::INVALID_DEVICE_REQUEST)?;
        let role = Role::Attached { lower: Arc::clone(&lower), filter: false, child_list: None };
        let (status, device) = init::lend(kernel, role, |init| {
            thread.optional_callback("EvtDriverDeviceAdd", callback, &[driver, init])
        })?;
        let mut stack = Self {
            lower,
            device,
            state: SystemState::Working,
            undo: Vec::new(),
            self_managed: false,
        };
        if !status.is_success() {
            // A filter that fails does not take the stack down with it.
            let optional = stack.is_filter();
            stack.device.take().map_or(Ok(()), |device| device.delete(thread))?;
            require(optional, status)?;
        }
        Ok(stack)
    }

    fn is_filter(&self) -> bool {
        let device = self.device.as_ref().and_then(|object| object.device().ok());
        device.is_some_and(|device| matches!(device.init.role, Role::Attached { filter: true, .. }))
    }

    /// What becomes of an ioctl sent to the top of the stack. The driver has no queue there.
    pub fn ioctl(&self, code: u32) -> Status {
        let passes = self.device.is_none() || self.is_filter();
        if passes { self.lower.ioctl(code) } else { Status::INVALID_DEVICE_REQUEST }
    }

    /// The resource lists are null: the testbed models no function that takes one.
    fn call(&self, thread: &Thread<'_>, event: Event, power_state: u64) -> Flow<Status> {
        let Some(object) = &self.device else { return Ok(Status::SUCCESS) };
        let callback = object.device()?.init.callbacks.table[event as usize];
        let argument = if event as usize <= Event::D0ExitPreInterruptsDisabled as usize {
            power_state
        } else {
            0
        };
        thread.optional_callback(
            &format!("EvtDevice{event:?}"),
            callback,
            &[object.handle, argument, 0],
        )
    }

    fn demand(&self, thread: &Thread<'_>, event: Event, power_state: u64) -> Flow {
        self.call(thread, event, power_state)
            .and_then(|status| require(status.is_success(), status))
    }

    fn tell_lower(&self, thread: &Thread<'_>, event: LowerEvent) -> Flow {
        let status = self.lower.notify(Cpu::new(thread), event)?;
        require(status.is_success(), status)
    }

    /// A step that fails is not undone, except that hardware is always released.
    fn power_up(&mut self, thread: &Thread<'_>, previous: u64) -> Flow {
        self.demand(thread, Event::D0Entry, previous)?;
        self.undo.push(Event::D0Exit);
        self.demand(thread, Event::D0EntryPostInterruptsEnabled, previous)?;
        self.undo.push(Event::D0ExitPreInterruptsDisabled);
        let restart = std::mem::replace(&mut self.self_managed, true);
        self.demand(
            thread,
            if restart { Event::SelfManagedIoRestart } else { Event::SelfManagedIoInit },
            0,
        )?;
        self.undo.push(Event::SelfManagedIoSuspend);
        self.state = SystemState::Working;
        Ok(())
    }

    /// Undoes all but the first `keep` steps, whatever fails. Returns the first failure.
    fn unwind(&mut self, thread: &Thread<'_>, keep: usize, target: u64) -> Flow<Status> {
        let mut result = Status::SUCCESS;
        for event in self.undo.split_off(keep).into_iter().rev() {
            let status = self.call(thread, event, target)?;
            result = if result.is_success() { status } else { result };
        }
        Ok(result)
    }

    /// After a failure here, or in any later transition, the caller must [`Self::remove`].
    pub fn start(&mut self, thread: &Thread<'_>) -> Flow {
        self.tell_lower(thread, LowerEvent::Start)?;
        self.undo.push(Event::ReleaseHardware);
        self.demand(thread, Event::PrepareHardware, 0)?;
        self.power_up(thread, D3_FINAL)
    }

    pub fn query_stop(&self, thread: &Thread<'_>) -> Flow {
        self.demand(thread, Event::QueryStop, 0)
    }

    pub fn query_remove(&self, thread: &Thread<'_>) -> Flow {
        self.demand(thread, Event::QueryRemove, 0)
    }

    pub fn stop(&mut self, thread: &Thread<'_>) -> Flow {
        let status = self.unwind(thread, 0, D3_FINAL)?;
        self.tell_lower(thread, LowerEvent::Stop)?;
        require(status.is_success(), status)
    }

    /// A device outside the hibernation path goes to D3 for sleep and for hibernation alike.
    pub fn sleep(&mut self, thread: &Thread<'_>) -> Flow {
        let status = self.unwind(thread, 1, D3)?;
        self.state = SystemState::Asleep;
        self.tell_lower(thread, LowerEvent::PowerDown)?;
        require(status.is_success(), status)
    }

    pub fn resume(&mut self, thread: &Thread<'_>) -> Flow {
        self.tell_lower(thread, LowerEvent::PowerUp)?;
        self.power_up(thread, D3)
    }

    /// The hardware has gone before the driver hears of it.
    pub fn surprise(&self, thread: &Thread<'_>) -> Flow {
        self.lower.notify(Cpu::new(thread), LowerEvent::Unplugged)?;
        self.call(thread, Event::SurpriseRemoval, 0).map(drop)
    }

    /// With `failed`, a device that had been started is reported failed, and PnP answers that with
    /// a surprise removal.
    pub fn remove(mut self, thread: &Thread<'_>, failed: bool) -> Result<(), Exit> {
        self.unwind(thread, 0, D3_FINAL)?;
        if self.self_managed {
            self.call(thread, Event::SelfManagedIoFlush, 0)?;
        }
        if failed {
            self.call(thread, Event::SurpriseRemoval, 0)?;
        }
        if let Some(device) = &self.device {
            child_list::remove_children(thread, device)?;
            if self.self_managed {
                self.call(thread, Event::SelfManagedIoCleanup, 0)?;
            }
            device.delete(thread)?;
        }
        self.lower.notify(Cpu::new(thread), LowerEvent::Remove)?;
        Ok(())
    }
}
