//! IRPs, as a driver sees them in `EvtDeviceWdmIrpPreprocess`.
//!
//! The callback completes its IRP or passes it on before it returns. Keeping one is not modelled.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use super::init::{self, Role};
use super::object::{Object, look_up};
use super::{interface, request};
use crate::flow::{Flow, Ptr, bug_check, require};
use crate::host::Block;
use crate::nt::Thread;
use crate::nt::irp::{
    CURRENT_LOCATION, CURRENT_STACK_LOCATION, INFORMATION, IO_TYPE_IRP, IRP_SIZE, REQUESTOR_MODE,
    STACK_COUNT, STATUS, SYSTEM_BUFFER,
};
pub(super) use crate::nt::irp::{Location, PNP, QUERY_INTERFACE};
use crate::nt::pool::FREED;
use crate::routine::{Routine, routines};
use crate::{Status, wdm};

pub(super) const FUNCTIONS: &[Routine] = routines! {
    WdfDeviceInitAssignWdmIrpPreprocessCallback: DISPATCH => assign_callback [fallible],
    WdfDeviceWdmDispatchPreprocessedIrp: DISPATCH => pass_to_framework,
    WdfDeviceWdmGetAttachedDevice: DISPATCH => attached_device,
};

pub(crate) const EXPORTS: &[Routine] = routines! {
    IofCallDriver: DISPATCH => pass_down,
    IofCompleteRequest: DISPATCH => complete,
    IoIs32bitProcess: DISPATCH => is_32_bit_process,
};

pub(super) const DEVICE_CONTROL: u8 = 0x0E;
pub(super) const QUERY_DEVICE_RELATIONS: u8 = 0x07;
pub(super) const QUERY_BUS_INFORMATION: u8 = 0x15;

/// The driver's own, and the one that the framework adds for the callback.
const LOCATIONS: u8 = 2;
const SIZE: usize = IRP_SIZE + LOCATIONS as usize * size_of::<Location>();

/// A callback, and the minor functions that it is for. None means all.
pub(super) struct Preprocess {
    callback: u64,
    minors: Vec<u8>,
}

/// What an IRP asks for.
pub(super) enum Work {
    /// The object is no `WDFREQUEST` until the framework gets the IRP.
    Ioctl {
        request: Arc<Object>,
        system_buffer: u64,
    },
    QueryInterface,
    /// Another query of the PnP manager, whose sender plays the framework's part. It gets the `Information` of a
    /// driver that completes the IRP itself.
    Query(Rc<Cell<Option<u64>>>),
}

pub(crate) struct Irp {
    block: Block,
    /// Its handle. All senders would contend for the count of a reference.
    device: u64,
    location: Location,
    work: Work,
    /// What the callback must return. It is set once the driver has let go of the IRP.
    outcome: Cell<Option<Status>>,
}

fn assign_callback(
    thread: &Thread<'_>,
    init: u64,
    callback: u64,
    major: u8,
    minors: Ptr,
    count: u32,
) -> Flow<Status> {
    let minors = minors.read_bytes(count as usize)?;
    require(major <= PNP, Status::INVALID_PARAMETER)?;
    if callback == 0 {
        bug_check!(Parameter, "the callback is null")
    }
    let queries = [QUERY_DEVICE_RELATIONS, QUERY_INTERFACE, QUERY_BUS_INFORMATION];
    let is_query = !minors.is_empty() && minors.iter().all(|minor| queries.contains(minor));
    if major != DEVICE_CONTROL && !(major == PNP && is_query) {
        bug_check!(Unmodelled, "the testbed has IRPs only for ioctls and three PnP queries")
    }
    init::edit(thread, init, |init| {
        let has_minors = init.preprocess.get(&major).is_some_and(|old| !old.minors.is_empty());
        require(minors.is_empty() || !has_minors, Status::INVALID_DEVICE_REQUEST)?;
        init.preprocess.insert(major, Preprocess { callback, minors });
        Ok(Status::SUCCESS)
    })
}

/// Gives the IRP to the device's callback, and returns its status. `None` if it has none for this.
pub(super) fn preprocess(
    thread: &Thread<'_>,
    device: &Arc<Object>,
    location: Location,
    work: Work,
) -> Flow<Option<Status>> {
    let is_wanted = |it: &&Preprocess| it.minors.is_empty() || it.minors.contains(&location.minor);
    let wanted = device.device()?.init.preprocess.get(&location.major).filter(is_wanted);
    let Some(&Preprocess { callback, .. }) = wanted else { return Ok(None) };
    let irp = Rc::new(Irp::new(device, location, work)?);
    let outer = thread.irp.replace(Some(Rc::clone(&irp)));
    let arguments = [device.handle, irp.block.address()];
    let returned = thread.optional_callback("EvtDeviceWdmIrpPreprocess", callback, &arguments);
    thread.irp.set(outer);
    match (returned?, irp.outcome.get()) {
        (Status::PENDING, None) => bug_check!(Unmodelled, "the testbed lets no driver keep an IRP"),
        (_, None) => bug_check!(RequestNeverCompleted, "an IRP is neither completed nor passed on"),
        (returned, Some(status)) if returned != status => {
            bug_check!(Request, "the callback returns {returned} for an IRP that gave {status}")
        }
        _ if !irp.block.holds_only(0..SIZE, FREED) => {
            bug_check!(Request, "an IRP was written after the driver let go of it")
        }
        (status, _) => Ok(Some(status)),
    }
}

impl Irp {
    fn new(device: &Arc<Object>, mut location: Location, work: Work) -> Flow<Self> {
        let block = Block::new(SIZE, 16).ok_or(Status::INSUFFICIENT_RESOURCES)?;
        block.fill(0..SIZE, 0);
        location.device = device.device()?.wdm.body;
        let outcome = Cell::new(None);
        let irp = Self { block, device: device.handle, location, work, outcome };
        irp.field(0).write([IO_TYPE_IRP, SIZE as u16])?;
        match irp.work {
            Work::Ioctl { system_buffer, .. } => {
                irp.field(SYSTEM_BUFFER).write(system_buffer)?;
                irp.field(REQUESTOR_MODE).write(crate::nt::USER_MODE)?;
            }
            Work::QueryInterface | Work::Query(_) => {
                irp.field(STATUS).write(Status::NOT_SUPPORTED.0)?
            }
        }
        irp.field(STACK_COUNT).write([LOCATIONS; 2])?;
        irp.field(CURRENT_STACK_LOCATION).write(irp.location_at(LOCATIONS).0)?;
        irp.location_at(LOCATIONS).write(location)?;
        Ok(irp)
    }

    fn field<T>(&self, offset: u64) -> Ptr<T> {
        Ptr::at(self.block.address() + offset)
    }

    /// Locations are numbered from 1, at the bottom of the stack.
    fn location_at(&self, number: u8) -> Ptr<Location> {
        self.field((IRP_SIZE + usize::from(number - 1) * size_of::<Location>()) as u64)
    }

    /// What the next driver sees, after a skip or a copy.
    fn next_location(&self) -> Flow<Location> {
        let current: u8 = self.field(CURRENT_LOCATION).read()?;
        if !(2..=LOCATIONS + 1).contains(&current)
            || self.field::<u64>(CURRENT_STACK_LOCATION).read()? != self.location_at(current).0
        {
            bug_check!(Request, "the IRP's current stack location is corrupt")
        }
        let next = self.location_at(current - 1).read()?;
        if (next.major, next.minor, next.file)
            != (self.location.major, self.location.minor, self.location.file)
        {
            bug_check!(Request, "the IRP's next stack location has not been set up")
        }
        if next.control != 0 {
            bug_check!(Unmodelled, "the testbed calls no completion routine")
        }
        Ok(next)
    }

    fn is_skipped(&self) -> Flow<bool> {
        Ok(self.field::<u8>(CURRENT_LOCATION).read()? > LOCATIONS)
    }

    /// Ends the driver's time with the IRP. Its callback must return the status that `rest` gives.
    fn let_go(&self, rest: impl FnOnce() -> Flow<Status>) -> Flow<Status> {
        self.block.fill(0..SIZE, FREED);
        self.outcome.set(Some(Status::PENDING));
        let status = rest()?;
        self.outcome.set(Some(status));
        Ok(status)
    }
}

/// The IRP that this thread's callback was given.
fn current(thread: &Thread<'_>) -> Option<Rc<Irp>> {
    let irp = thread.irp.take();
    thread.irp.set(irp.clone());
    irp
}

/// `None` for any other IRP than that, which may be a WDM driver's.
fn find_owned(thread: &Thread<'_>, address: u64) -> Flow<Option<Rc<Irp>>> {
    let irp = current(thread).filter(|irp| irp.block.address() == address);
    if irp.as_ref().is_some_and(|irp| irp.outcome.get().is_some()) {
        bug_check!(RequestCompletedTwice, "the IRP has been completed or passed on")
    }
    Ok(irp)
}

fn owned(thread: &Thread<'_>, address: u64) -> Flow<Rc<Irp>> {
    match find_owned(thread, address)? {
        Some(irp) => Ok(irp),
        None => bug_check!(Request, "{address:#x} is not the IRP of this thread's callback"),
    }
}

/// The `WDFFILEOBJECT` of `file`, if this thread's IRP is on it and for `device`.
pub(super) fn file_object(thread: &Thread<'_>, device: u64, file: u64) -> Option<u64> {
    let irp = current(thread).filter(|irp| irp.device == device && irp.location.file == file)?;
    let Work::Ioctl { request, .. } = &irp.work else { return None };
    request.request().ok().map(|request| request.file_object)
}

fn pass_to_framework(thread: &Thread<'_>, device: u64, address: u64) -> Flow<Status> {
    let irp = owned(thread, address)?;
    let device = look_up(thread, device)?;
    if device.handle != irp.device {
        bug_check!(WdfHandle, "the IRP came to another device")
    }
    let next = irp.next_location()?;
    let is_child = matches!(device.device()?.init.role, Role::Child(_));
    if is_child && next.major == PNP && !irp.is_skipped()? {
        bug_check!(Request, "a child's PnP IRP is copied to its next stack location")
    }
    irp.let_go(|| match &irp.work {
        // The framework needs a `WDFREQUEST`.
        Work::Ioctl { request, .. } if thread.must_fail("WdfDeviceWdmDispatchPreprocessedIrp") => {
            let status = Status::INSUFFICIENT_RESOURCES;
            request::complete_irp(thread, request, status, 0).map(|()| status)
        }
        Work::Ioctl { request, .. } => request::present(thread, &device, request, &next),
        Work::QueryInterface => interface::answer(thread, &device, &interface::asked_in(&next)?),
        Work::Query(_) => Ok(Status::SUCCESS),
    })
}

/// The testbed has one `DEVICE_OBJECT` for all that is below a device.
fn attached_device(thread: &Thread<'_>, handle: u64) -> Flow<u64> {
    Ok(match look_up(thread, handle)?.device()?.init.role {
        Role::Attached { physical, .. } => physical,
        _ => 0,
    })
}

fn pass_down(thread: &Thread<'_>, target: u64, address: u64) -> Flow<Status> {
    let Some(irp) = find_owned(thread, address)? else {
        return wdm::call_driver(thread, target, Ptr::at(address));
    };
    if target == 0 || target != attached_device(thread, irp.device)? {
        bug_check!(Request, "the IRP goes to {target:#x}, which is not the device below")
    }
    let (query, status) = (interface::asked_in(&irp.next_location()?)?, irp.field(STATUS).read()?);
    // Driver Verifier's 0x21C.
    if !irp.is_skipped()? {
        bug_check!(Request, "a stack location is copied, and no completion routine is set")
    }
    let device = look_up(thread, irp.device)?;
    irp.let_go(|| interface::ask_below(thread, &device, &query, Status(status)))
}

fn complete(thread: &Thread<'_>, address: u64, _boost: u8) -> Flow {
    let Some(irp) = find_owned(thread, address)? else {
        return wdm::complete_request(thread, Ptr::at(address));
    };
    let (status, information) = (Status(irp.field(STATUS).read()?), irp.field(INFORMATION).read()?);
    if status == Status::PENDING {
        bug_check!(Request, "completed with STATUS_PENDING")
    }
    if thread.holds_spin_lock() {
        bug_check!(Lock, "the IRP is completed under a spin lock")
    }
    match &irp.work {
        Work::Ioctl { request, .. } => request::complete_irp(thread, request, status, information)?,
        Work::Query(answer) if attached_device(thread, irp.device)? == 0 => {
            answer.set(Some(information as u64))
        }
        Work::Query(_) => bug_check!(Request, "a PnP query is completed, and not passed down"),
        Work::QueryInterface if attached_device(thread, irp.device)? == 0 => {}
        // Driver Verifier lets a driver above the bottom end a PnP IRP only by failing it.
        Work::QueryInterface if status.is_success() || status == Status::NOT_SUPPORTED => {
            bug_check!(Request, "a PnP IRP is completed with {status}, and not passed down")
        }
        Work::QueryInterface => {}
    }
    irp.let_go(|| Ok(status)).map(drop)
}

fn is_32_bit_process(thread: &Thread<'_>, address: u64) -> Flow<bool> {
    match &owned(thread, address)?.work {
        Work::Ioctl { request, .. } => Ok(request.request()?.is_32_bit),
        Work::QueryInterface | Work::Query(_) => {
            bug_check!(Parameter, "the IRP is not a process's")
        }
    }
}
