//! `WDFDEVICE`: control devices, devices in a PnP stack, and children.

use std::sync::Arc;

use parking_lot::Mutex;
use zerocopy::{FromBytes, FromZeros};

use super::child_list::ChildList;
use super::init::{self, DeviceInit, Role, Slot};
use super::interface::Export;
use super::object::{Allowed, Attributes, Body, Object, look_up};
use super::{driver, insist};
use crate::Status;
use crate::config::{multi_utf16, terminated_utf16};
use crate::flow::{Flow, Ptr, bug_check, require};
use crate::native::LowerDevice;
use crate::nt::Thread;
use crate::nt::descriptor::Dacl;
use crate::nt::object::{self as nt, Kind};
use crate::routine::{Routine, routines};

pub(super) const FUNCTIONS: &[Routine] = routines! {
    WdfDeviceCreate: PASSIVE => create [fallible],
    WdfControlFinishInitializing: DISPATCH => finish_initializing,
    WdfDeviceWdmGetDeviceObject: DISPATCH => wdm_device_object,
    WdfDeviceQueryProperty: PASSIVE => query_property [fallible],
    WdfDeviceSetPnpCapabilities: DISPATCH => set_pnp_capabilities,
    WdfDeviceSetPowerCapabilities: DISPATCH => set_power_capabilities,
    WdfDeviceSetBusInformationForChildren: DISPATCH => set_bus_information,
    WdfDeviceWdmGetPhysicalDevice: DISPATCH => physical_device,
};

const REFERENCE_COUNT_OFFSET: u64 = 4;
const PROPERTY_HARDWARE_ID: u32 = 1;
const PROPERTY_LOCATION_INFORMATION: u32 = 10;
const PROPERTY_BUS_NUMBER: u32 = 14;
pub(super) const WDF_TRUE: u32 = 1;
const WDF_USE_DEFAULT: u32 = 2;
const POWER_DEVICE_MAXIMUM: u32 = 5;

/// `WDF_DEVICE_PNP_CAPABILITIES`.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub(super) struct PnpCapabilities {
    _size: u32,
    /// Lock, eject, removable, dock, unique ID, silent install, and three more.
    flags: [u32; 9],
    _address_and_ui_number: [u32; 2],
}

impl PnpCapabilities {
    pub const REMOVABLE: usize = 2;
    pub const UNIQUE_ID: usize = 4;
    pub const SILENT_INSTALL: usize = 5;

    pub fn has(&self, flag: usize) -> bool {
        self.flags[flag] == WDF_TRUE
    }
}

/// `WDF_DEVICE_POWER_CAPABILITIES`.
#[derive(FromBytes)]
#[repr(C)]
struct PowerCapabilities {
    _size: u32,
    flags: [u32; 6],
    device_states: [u32; 7],
    _wake_and_latencies: [u32; 6],
}

/// `PNP_BUS_INFORMATION`.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub(super) struct BusInformation {
    _guid: [u8; 16],
    _legacy_type: u32,
    pub number: u32,
}

pub(super) struct State {
    /// `DO_DEVICE_INITIALIZING` is clear.
    pub ready: bool,
    pub deleted: bool,
    /// The files that the framework knows of.
    pub open_files: usize,
    /// Those, and the opens that the I/O manager has let in and has yet to send to the framework.
    references: u32,
    pub default_queue: u64,
    pub child_list: Option<Arc<Object>>,
    pub capabilities: PnpCapabilities,
    pub bus: Option<BusInformation>,
    pub interfaces: Vec<Export>,
}

pub(super) struct Device {
    pub init: DeviceInit,
    /// `DEVICE_OBJECT`.
    pub wdm: Arc<nt::Object>,
    pub state: Mutex<State>,
}

impl Device {
    pub fn is_control(&self) -> bool {
        matches!(self.init.role, Role::Control { .. })
    }

    /// Changes `DEVICE_OBJECT.ReferenceCount`.
    pub fn count_references(&self, state: &mut State, change: i32) -> Flow {
        state.references = state.references.strict_add_signed(change);
        Ptr::at(self.wdm.body + REFERENCE_COUNT_OFFSET).write(state.references)
    }
}

impl Object {
    pub(super) fn device(&self) -> Flow<&Device> {
        match &self.body {
            Body::Device(device) => Ok(device),
            _ => self.wrong_type("WDFDEVICE"),
        }
    }
}

/// Everything that can make creation fail, checked while the driver still owns the structure.
fn check(thread: &Thread<'_>, init: &DeviceInit) -> Flow<Option<Dacl>> {
    let Role::Control { sddl } = &init.role else {
        if init.name.is_some() || init.files.is_some() || init.in_caller_context != 0 {
            bug_check!(Unmodelled, "the testbed models names and I/O only on control devices")
        }
        return Ok(None);
    };
    let name = init.name.as_ref().ok_or(Status::INVALID_SECURITY_DESCR)?;
    let security = Dacl::parse(sddl)?;
    thread.kernel.namespace.check_free(name).map(|()| Some(security))
}

fn create(
    thread: &Thread<'_>,
    pointer: Ptr<u64>,
    attributes: Ptr<Attributes>,
    result: Ptr<u64>,
) -> Flow<Status> {
    let (kernel, address) = (thread.kernel, pointer.read()?);
    result.write(0)?;
    let attributes = attributes.validated(Allowed::CONSTRAINTS)?;
    let security = init::edit(thread, address, |init| check(thread, init))?;
    let Some(Slot::Open(init)) = kernel.framework.inits.lock().remove(&address) else {
        bug_check!(WdfHandle, "two threads use one WDFDEVICE_INIT")
    };

    let state = Mutex::new(State {
        ready: false,
        deleted: false,
        open_files: 0,
        references: 0,
        default_queue: 0,
        child_list: None,
        capabilities: PnpCapabilities::new_zeroed(),
        bus: None,
        interfaces: Vec::new(),
    });
    let wdm = kernel.objects.create(kernel, Kind::Device(Some(thread.driver.get())))?;
    *wdm.dacl.lock() = security;
    let body = Body::Device(Box::new(Device { init: *init, wdm, state }));
    let object =
        Object::create(kernel, body, attributes, driver::handle(kernel, thread.driver.get())?)?;
    let device = object.device()?;
    if let Role::Attached { child_list: Some((config, attributes)), .. } = device.init.role {
        let list = Body::ChildList(Box::new(ChildList::new(config)));
        device.state.lock().child_list =
            Some(Object::create(kernel, list, attributes, object.handle)?);
    }
    if let Some(name) = &device.init.name {
        kernel.namespace.add_device(name, Arc::clone(&object))?;
        init::release(kernel, address)?;
    } else {
        kernel.framework.inits.lock().insert(address, Slot::Created(Arc::clone(&object)));
    }
    pointer.write(0)?;
    result.write(object.handle).map(|()| Status::SUCCESS)
}

fn finish_initializing(thread: &Thread<'_>, handle: u64) -> Flow {
    let object = look_up(thread, handle)?;
    let device = object.device()?;
    device.state.lock().ready = true;
    insist(require(device.is_control(), Status::INVALID_DEVICE_REQUEST))
}

/// The name goes at once. The device lives on, and gets requests, until its last file closes.
pub(super) fn delete_control(thread: &Thread<'_>, object: &Arc<Object>) -> Flow {
    let device = object.device()?;
    let mut state = device.state.lock();
    if std::mem::replace(&mut state.deleted, true) {
        bug_check!(WdfHandle, "the control device is deleted twice")
    }
    let unused = state.open_files == 0;
    drop(state);
    device.init.name.iter().for_each(|name| thread.kernel.namespace.remove_device(name));
    if unused { object.delete(thread) } else { Ok(()) }
}

fn wdm_device_object(thread: &Thread<'_>, handle: u64) -> Flow<u64> {
    Ok(look_up(thread, handle)?.device()?.wdm.body)
}

fn physical_device(thread: &Thread<'_>, handle: u64) -> Flow<u64> {
    let object = look_up(thread, handle)?;
    let device = object.device()?;
    Ok(match device.init.role {
        Role::Control { .. } => 0,
        Role::Attached { physical, .. } => physical,
        Role::Child(_) => device.wdm.body,
    })
}

pub(super) fn read_property(
    lower: &dyn LowerDevice,
    property: u32,
    capacity: u32,
    buffer: Ptr,
    length: Ptr<u32>,
) -> Flow<Status> {
    let value = match property {
        PROPERTY_HARDWARE_ID => Some(multi_utf16(&lower.hardware_ids())),
        PROPERTY_LOCATION_INFORMATION => lower.location().map(|(text, _)| terminated_utf16(&text)),
        PROPERTY_BUS_NUMBER => lower.location().map(|(_, bus)| bus.to_le_bytes().into()),
        _ => bug_check!(Unmodelled, "the testbed does not model device property {property}"),
    };
    length.write(value.as_ref().map_or(0, |value| value.len() as u32))?;
    let value = value.ok_or(Status::OBJECT_NAME_NOT_FOUND)?;
    require(value.len() <= capacity as usize, Status::BUFFER_TOO_SMALL)?;
    buffer.write_bytes(&value).map(|()| Status::SUCCESS)
}

fn query_property(
    thread: &Thread<'_>,
    handle: u64,
    property: u32,
    capacity: u32,
    buffer: Ptr,
    length: Ptr<u32>,
) -> Flow<Status> {
    let object = look_up(thread, handle)?;
    read_property(&**object.device()?.init.role.lower()?, property, capacity, buffer, length)
}

/// Changes a setting that a control device does not have.
fn configure(thread: &Thread<'_>, handle: u64, change: impl FnOnce(&mut State) -> Flow) -> Flow {
    let object = look_up(thread, handle)?;
    let device = object.device()?;
    insist(require(!device.is_control(), Status::INVALID_DEVICE_REQUEST))?;
    insist(change(&mut device.state.lock()))
}

fn check_tri_states(flags: &[u32]) -> Flow {
    require(flags.iter().all(|&flag| flag <= WDF_USE_DEFAULT), Status::INVALID_PARAMETER)
}

fn set_pnp_capabilities(
    thread: &Thread<'_>,
    handle: u64,
    capabilities: Ptr<PnpCapabilities>,
) -> Flow {
    configure(thread, handle, |state| {
        state.capabilities = capabilities.sized()?;
        check_tri_states(&state.capabilities.flags)
    })
}

fn set_power_capabilities(
    thread: &Thread<'_>,
    handle: u64,
    capabilities: Ptr<PowerCapabilities>,
) -> Flow {
    configure(thread, handle, |_| {
        let PowerCapabilities { flags, device_states, .. } = capabilities.sized()?;
        check_tri_states(&flags)?;
        require(
            device_states.iter().all(|&state| state <= POWER_DEVICE_MAXIMUM),
            Status::INVALID_PARAMETER,
        )
    })
}

fn set_bus_information(thread: &Thread<'_>, handle: u64, information: Ptr<BusInformation>) -> Flow {
    configure(thread, handle, |state| {
        state.bus = Some(information.read()?);
        Ok(())
    })
}
