//! `WDFDEVICE_INIT`: what a driver says about a device before it creates it.

use std::collections::BTreeMap;
use std::sync::Arc;

use zerocopy::FromBytes;

use super::child_list::ListConfig;
use super::irp::Preprocess;
use super::life_cycle::Callbacks;
use super::object::{Allowed, Attributes, Object};
use super::{driver, insist};
use crate::flow::{Flow, Ptr, bug_check, require};
use crate::native::LowerDevice;
use crate::nt::text::CountedString;
use crate::nt::{Kernel, Thread};
use crate::routine::{Routine, routines};
use crate::{Child, DeviceId, Status};

pub(super) const FUNCTIONS: &[Routine] = routines! {
    WdfControlDeviceInitAllocate: PASSIVE => allocate_control [fallible],
    WdfDeviceInitFree: DISPATCH => free,
    WdfDeviceInitAssignName: PASSIVE => assign_name [fallible],
    WdfDeviceInitSetDeviceType: DISPATCH => set_device_type,
    WdfDeviceInitSetPnpPowerEventCallbacks: DISPATCH => set_pnp_callbacks,
    WdfDeviceInitSetFileObjectConfig: DISPATCH => set_file_config,
    WdfDeviceInitSetIoInCallerContextCallback: DISPATCH => set_in_caller_context,
    WdfDeviceInitSetRequestAttributes: DISPATCH => set_request_attributes,
    WdfFdoInitSetFilter: PASSIVE => set_filter,
    WdfFdoInitSetDefaultChildListConfig: PASSIVE => set_child_list,
    WdfFdoInitQueryProperty: PASSIVE => query_property [fallible],
    WdfPdoInitAssignDeviceID: PASSIVE => assign_device_id [fallible],
    WdfPdoInitAssignInstanceID: PASSIVE => assign_instance_id [fallible],
    WdfPdoInitAddHardwareID: PASSIVE => add_hardware_id [fallible],
    WdfPdoInitAddCompatibleID: PASSIVE => add_compatible_id [fallible],
    WdfPdoInitAddDeviceText: PASSIVE => add_text [fallible],
    WdfPdoInitSetDefaultLocale: PASSIVE => set_default_locale,
};

const USE_DEFAULT: u32 = 2;
const CAN_USE_FS_CONTEXT: u32 = 2;
pub(super) const CANNOT_USE_FS_CONTEXTS: u32 = 4;
const SYSTEM_LOCALE: u32 = 0x409;

pub(super) enum Role {
    Control {
        sddl: String,
    },
    /// A function driver's or a filter's device, above `lower`.
    Attached {
        lower: Arc<dyn LowerDevice>,
        /// `None` on a child.
        place: Option<DeviceId>,
        /// The `DEVICE_OBJECT` at the bottom of the stack.
        physical: u64,
        filter: bool,
        child_list: Option<(ListConfig, Attributes)>,
    },
    Child(ChildInit),
}

pub(super) struct ChildInit {
    pub parent: u64,
    identity: Child,
    /// Locale, description and location.
    texts: Vec<(u32, String, String)>,
    default_locale: u32,
}

impl ChildInit {
    pub fn new(parent: u64) -> Self {
        Self { parent, identity: Child::default(), texts: Vec::new(), default_locale: 0 }
    }

    /// What the PnP manager's queries for IDs and texts return.
    pub fn identity(&self) -> Child {
        let in_locale = |locale| self.texts.iter().find(|text| text.0 == locale);
        let text = in_locale(SYSTEM_LOCALE).or_else(|| in_locale(self.default_locale));
        let (_, description, location) = text.cloned().unwrap_or_default();
        Child { description, location, ..self.identity.clone() }
    }
}

/// `WDF_FILEOBJECT_CONFIG`.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub(super) struct FileConfig {
    _size: u32,
    pub create: u64,
    pub close: u64,
    pub cleanup: u64,
    auto_forward: u32,
    pub class: u32,
}

pub(super) struct DeviceInit {
    pub role: Role,
    pub name: Option<String>,
    pub callbacks: Callbacks,
    pub files: Option<(FileConfig, Attributes)>,
    pub requests: Attributes,
    pub in_caller_context: u64,
    /// By major function.
    pub preprocess: BTreeMap<u8, Preprocess>,
}

pub(super) enum Slot {
    Open(Box<DeviceInit>),
    /// `WdfDeviceCreate` has consumed a structure that the framework lent to a callback.
    Created(Arc<Object>),
}

fn allocate(kernel: &Kernel, role: Role) -> Flow<u64> {
    let address = kernel.pool.allocate_system(1)?;
    let init = DeviceInit {
        role,
        name: None,
        callbacks: Callbacks::default(),
        files: None,
        requests: Attributes::default(),
        in_caller_context: 0,
        preprocess: BTreeMap::new(),
    };
    kernel.framework.inits.lock().insert(address, Slot::Open(Box::new(init)));
    Ok(address)
}

pub(super) fn release(kernel: &Kernel, address: u64) -> Flow<Option<Slot>> {
    let slot = kernel.framework.inits.lock().remove(&address);
    kernel.pool.free_system(kernel, address).map(|()| slot)
}

/// Lends a new structure to `callback`. Returns its status and the device that it created.
pub(super) fn lend(
    kernel: &Kernel,
    role: Role,
    callback: impl FnOnce(u64) -> Flow<Status>,
) -> Flow<(Status, Option<Arc<Object>>)> {
    let address = allocate(kernel, role)?;
    let status = callback(address)?;
    Ok(match release(kernel, address)? {
        Some(Slot::Created(device)) => (status, Some(device)),
        _ => (status, None),
    })
}

pub(super) fn leaks(kernel: &Kernel) -> Vec<String> {
    kernel.framework.inits.lock().keys().map(|init| format!("WDFDEVICE_INIT {init:#x}")).collect()
}

pub(super) fn edit<R>(
    thread: &Thread<'_>,
    address: u64,
    change: impl FnOnce(&mut DeviceInit) -> Flow<R>,
) -> Flow<R> {
    match thread.kernel.framework.inits.lock().get_mut(&address) {
        Some(Slot::Open(init)) => change(init),
        _ => bug_check!(WdfHandle, "{address:#x} is not a WDFDEVICE_INIT, or has been used up"),
    }
}

fn edit_child(thread: &Thread<'_>, init: u64, change: impl FnOnce(&mut ChildInit)) -> Flow<Status> {
    edit(thread, init, |init| {
        let Role::Child(child) = &mut init.role else { return Ok(Status::INVALID_DEVICE_REQUEST) };
        change(child);
        Ok(Status::SUCCESS)
    })
}

fn allocate_control(thread: &Thread<'_>, driver: u64, sddl: Ptr<CountedString>) -> Flow<u64> {
    driver::check_handle(thread, driver)?;
    allocate(thread.kernel, Role::Control { sddl: sddl.text()? })
}

fn free(thread: &Thread<'_>, init: u64) -> Flow {
    if !edit(thread, init, |init| Ok(matches!(init.role, Role::Control { .. })))? {
        bug_check!(WdfHandle, "the framework owns this WDFDEVICE_INIT")
    }
    release(thread.kernel, init).map(drop)
}

fn assign_name(thread: &Thread<'_>, init: u64, name: Ptr<CountedString>) -> Flow<Status> {
    let name = (!name.is_null()).then(|| name.text()).transpose()?;
    edit(thread, init, |init| {
        init.name = name;
        Ok(Status::SUCCESS)
    })
}

/// The type decides only the default priority boost, which has no meaning here.
fn set_device_type(thread: &Thread<'_>, init: u64, _type: u32) -> Flow {
    edit(thread, init, |_| Ok(()))
}

fn set_pnp_callbacks(thread: &Thread<'_>, init: u64, callbacks: Ptr<Callbacks>) -> Flow {
    insist(edit(thread, init, |init| {
        require(!matches!(init.role, Role::Control { .. }), Status::INVALID_DEVICE_REQUEST)?;
        init.callbacks = callbacks.sized()?;
        Ok(())
    }))
}

fn set_file_config(
    thread: &Thread<'_>,
    init: u64,
    config: Ptr<FileConfig>,
    attributes: Ptr<Attributes>,
) -> Flow {
    insist(edit(thread, init, |init| {
        let config = config.sized()?;
        require(config.auto_forward <= USE_DEFAULT, Status::INVALID_PARAMETER)?;
        if !(CAN_USE_FS_CONTEXT..=CANNOT_USE_FS_CONTEXTS).contains(&config.class) {
            bug_check!(
                Unmodelled,
                "the testbed does not model file object class {:#x}",
                config.class
            )
        }
        init.files = Some((config, attributes.validated(Allowed::CONSTRAINTS)?));
        Ok(())
    }))
}

fn set_in_caller_context(thread: &Thread<'_>, init: u64, callback: u64) -> Flow {
    insist(edit(thread, init, |init| {
        init.in_caller_context = callback;
        require(callback != 0, Status::INVALID_PARAMETER)
    }))
}

fn set_request_attributes(thread: &Thread<'_>, init: u64, attributes: Ptr<Attributes>) -> Flow {
    insist(edit(thread, init, |init| {
        init.requests = attributes.validated(Allowed::NOTHING)?;
        require(!attributes.is_null(), Status::INVALID_PARAMETER)
    }))
}

fn set_filter(thread: &Thread<'_>, init: u64) -> Flow {
    edit(thread, init, |init| {
        let Role::Attached { filter, .. } = &mut init.role else {
            bug_check!(Parameter, "not an FDO")
        };
        *filter = true;
        Ok(())
    })
}

fn set_child_list(
    thread: &Thread<'_>,
    init: u64,
    config: Ptr<ListConfig>,
    attributes: Ptr<Attributes>,
) -> Flow {
    insist(edit(thread, init, |init| {
        let Role::Attached { child_list, .. } = &mut init.role else {
            bug_check!(Parameter, "not an FDO")
        };
        *child_list = Some((config.validated()?, attributes.validated(Allowed::NOTHING)?));
        Ok(())
    }))
}

fn query_property(
    thread: &Thread<'_>,
    init: u64,
    property: u32,
    capacity: u32,
    buffer: Ptr,
    length: Ptr<u32>,
) -> Flow<Status> {
    let lower = edit(thread, init, |init| init.role.lower().cloned())?;
    super::device::read_property(&*lower, property, capacity, buffer, length)
}

impl Role {
    pub fn lower(&self) -> Flow<&Arc<dyn LowerDevice>> {
        match self {
            Self::Attached { lower, .. } => Ok(lower),
            _ => Err(Status::INVALID_DEVICE_REQUEST.into()),
        }
    }
}

fn assign_device_id(thread: &Thread<'_>, init: u64, id: Ptr<CountedString>) -> Flow<Status> {
    let id = id.text()?;
    edit_child(thread, init, |child| child.identity.device_id = id)
}

fn assign_instance_id(thread: &Thread<'_>, init: u64, id: Ptr<CountedString>) -> Flow<Status> {
    let id = id.text()?;
    edit_child(thread, init, |child| child.identity.instance_id = id)
}

fn add_hardware_id(thread: &Thread<'_>, init: u64, id: Ptr<CountedString>) -> Flow<Status> {
    let id = id.text()?;
    edit_child(thread, init, |child| child.identity.hardware_ids.push(id))
}

fn add_compatible_id(thread: &Thread<'_>, init: u64, id: Ptr<CountedString>) -> Flow<Status> {
    let id = id.text()?;
    edit_child(thread, init, |child| child.identity.compatible_ids.push(id))
}

fn add_text(
    thread: &Thread<'_>,
    init: u64,
    description: Ptr<CountedString>,
    location: Ptr<CountedString>,
    locale: u32,
) -> Flow<Status> {
    let text = (locale, description.text()?, location.text()?);
    edit_child(thread, init, |child| child.texts.push(text))
}

fn set_default_locale(thread: &Thread<'_>, init: u64, locale: u32) -> Flow {
    let status = edit_child(thread, init, |child| child.default_locale = locale)?;
    insist(require(status.is_success(), status))
}
