//! The framework's child list, and the device object of each child.

use core::mem::MaybeUninit;
use core::ptr::null_mut;

use bus_config::{AdapterKind, Child, Identity, UnitChild};
use complib_kmode::trace::{AL_DBG_PNP, trace_error};
use wdk_sys::_DEVICE_POWER_STATE::{PowerDeviceD0, PowerDeviceD3, PowerDeviceMaximum};
use wdk_sys::_INTERFACE_TYPE::Internal;
use wdk_sys::_SYSTEM_POWER_STATE::PowerSystemMaximum;
use wdk_sys::_WDF_TRI_STATE::{WdfFalse, WdfTrue, WdfUseDefault};
use wdk_sys::DEVICE_REGISTRY_PROPERTY::{
    self, DevicePropertyBusNumber, DevicePropertyLocationInformation,
};
use wdk_sys::{
    FILE_DEVICE_CONTROLLER, GUID, NTSTATUS, PNP_BUS_INFORMATION,
    PWDF_CHILD_IDENTIFICATION_DESCRIPTION_HEADER, PWDFDEVICE_INIT, WDF_CHILD_LIST_CONFIG,
    WDF_DEVICE_PNP_CAPABILITIES, WDF_DEVICE_POWER_CAPABILITIES, WDF_NO_OBJECT_ATTRIBUTES,
    WDFCHILDLIST, WDFCHILDLIST__, WDFDEVICE,
};

use crate::clients::{self, CHILD, Place};
use crate::entry::Driver;
use crate::status::{Result, check, status_of};
use crate::wdf::Handle;
use crate::wide::{self, Wide};

const GUID_BUS_TYPE_INTERNAL: GUID = GUID {
    Data1: 0x1530_EA73,
    Data2: 0x086B,
    Data3: 0x11D1,
    Data4: [0xA0, 0x9F, 0x00, 0xC0, 0x4F, 0xC3, 0x40, 0xB1],
};
pub const ENGLISH: u32 = 0x409;

/// An identification description. The framework copies and compares it as bytes.
#[repr(C)]
struct Description {
    size: u32,
    adapter: AdapterKind,
    /// Which of the next two has a value. The other is zeros.
    is_unit: u64,
    child: MaybeUninit<Child>,
    unit: MaybeUninit<UnitChild>,
}

impl Description {
    fn of(adapter: AdapterKind, child: &Child) -> Self {
        let (child, unit) = (MaybeUninit::new(*child), MaybeUninit::zeroed());
        Self { size: size_of::<Self>() as u32, adapter, is_unit: 0, child, unit }
    }

    fn of_unit(unit: &UnitChild) -> Self {
        let (child, unit) = (MaybeUninit::zeroed(), MaybeUninit::new(*unit));
        let adapter = AdapterKind::Hardware;
        Self { size: size_of::<Self>() as u32, adapter, is_unit: 1, child, unit }
    }
}

/// Asks for a child list.
///
/// # Safety
///
/// `init` is a device's, before `WdfDeviceCreate`.
pub unsafe fn configure(init: PWDFDEVICE_INIT) {
    let mut config = sized!(WDF_CHILD_LIST_CONFIG {
        IdentificationDescriptionSize: size_of::<Description>() as u32,
        EvtChildListCreateDevice: Some(create_child),
    });
    // SAFETY: as the caller promises.
    unsafe {
        wdf!(WdfFdoInitSetDefaultChildListConfig(init, &raw mut config, WDF_NO_OBJECT_ATTRIBUTES));
    }
}

/// The children of one device, as the PnP manager is to see them.
pub struct ChildList(Handle<WDFCHILDLIST__>);

impl ChildList {
    /// The list of `device`.
    ///
    /// # Safety
    ///
    /// This is passive level. `device` was given to [`configure`], and outlasts the result's use.
    pub unsafe fn of(device: WDFDEVICE) -> Self {
        // SAFETY: as the caller promises.
        unsafe {
            let mut bus = PNP_BUS_INFORMATION {
                BusTypeGuid: GUID_BUS_TYPE_INTERNAL,
                LegacyBusType: Internal,
                BusNumber: property::<u32, 1>(device, DevicePropertyBusNumber)[0],
            };
            wdf!(WdfDeviceSetBusInformationForChildren(device, &raw mut bus));
            Self(Handle(wdf!(WdfFdoGetDefaultChildList(device))))
        }
    }

    /// Goes from the children `old` to `new`, or fails for lack of memory and leaves `old`.
    pub fn change(&self, adapter: AdapterKind, old: &[Child], new: &[Child]) -> Result {
        let remove = |child| self.remove(Description::of(adapter, child));
        let added = || new.iter().filter(|child| !old.contains(child));
        // Also the old ones: the framework forgets a child whose device it could not create.
        new.iter()
            .try_for_each(|child| self.add(Description::of(adapter, child)))
            .inspect_err(|_| added().for_each(remove))?;
        old.iter().filter(|child| !new.contains(child)).for_each(remove);
        Ok(())
    }

    /// Reports the child of an I/O unit, or fails for lack of memory.
    pub fn add_unit(&self, unit: &UnitChild) -> Result {
        self.add(Description::of_unit(unit))
    }

    pub fn remove_unit(&self, unit: &UnitChild) {
        self.remove(Description::of_unit(unit));
    }

    /// The device that the children belong to.
    pub fn parent(&self) -> WDFDEVICE {
        // SAFETY: the list is live.
        unsafe { wdf!(WdfChildListGetDevice(self.0.0)) }
    }

    fn add(&self, mut description: Description) -> Result {
        let (list, header) = (self.0.0, (&raw mut description).cast());
        // SAFETY: the list is live, and the description has the size that it was configured with.
        check(unsafe {
            wdf!(WdfChildListAddOrUpdateChildDescriptionAsPresent(list, header, null_mut()))
        })
    }

    /// This fails only for a child that the framework does not have.
    fn remove(&self, mut description: Description) {
        let (list, header) = (self.0.0, (&raw mut description).cast());
        // SAFETY: the list is live, and the description has the size that it was configured with.
        let _ = unsafe { wdf!(WdfChildListUpdateChildDescriptionAsMissing(list, header)) };
    }
}

unsafe extern "C" fn create_child(
    list: WDFCHILDLIST,
    description: PWDF_CHILD_IDENTIFICATION_DESCRIPTION_HEADER,
    init: PWDFDEVICE_INIT,
) -> NTSTATUS {
    // SAFETY: the framework calls this at passive level, with its copy of a description that
    // `add` made, and with a structure that is ours to fill.
    let created = unsafe {
        let Description { adapter, is_unit, child, unit, .. } =
            description.cast::<Description>().read_unaligned();
        Driver::get().and_then(|driver| {
            if is_unit != 0 {
                return crate::units::create_child(init, unit.assume_init_ref());
            }
            let child = child.assume_init();
            let identity = driver.parameters.children.identity(&child, adapter);
            assign_ids(init, &child, identity)?;
            assign_texts(init, wdf!(WdfChildListGetDevice(list)), &child, identity.description)?;
            let device = create_device(init, CHILD.attributes(None), Some(child.port))?;
            clients::offer_on_child(device, &child)
        })
    };
    if let Err(failure) = created {
        trace_error!(AL_DBG_PNP, "cannot create a child device: status {:#x}", failure.code());
    }
    status_of(created)
}

unsafe fn assign_ids(init: PWDFDEVICE_INIT, child: &Child, identity: Identity<'_>) -> Result {
    // SAFETY: `init` is a child's, this is passive level, and the framework copies each text.
    unsafe {
        check(wdf!(WdfPdoInitAssignDeviceID(init, Wide::new(identity.device_id)?.as_ptr())))?;
        check(wdf!(WdfPdoInitAssignInstanceID(init, Wide::new(child.instance_id())?.as_ptr())))?;
        for id in identity.hardware_ids() {
            check(wdf!(WdfPdoInitAddHardwareID(init, Wide::new(id)?.as_ptr())))?;
        }
        for id in identity.compatible_ids() {
            check(wdf!(WdfPdoInitAddCompatibleID(init, Wide::new(id)?.as_ptr())))?;
        }
    }
    Ok(())
}

unsafe fn assign_texts(
    init: PWDFDEVICE_INIT,
    parent: WDFDEVICE,
    child: &Child,
    description: &str,
) -> Result {
    // SAFETY: the parent is live, and this is passive level.
    let place = unsafe { property::<u16, 128>(parent, DevicePropertyLocationInformation) };
    let location = match place[0] {
        0 => Wide::new(format_args!("port {}", child.port))?,
        _ => Wide::new(format_args!("{}, port {}", wide::display(&place), child.port))?,
    };
    let description = Wide::new(description)?;
    // SAFETY: `init` is a child's, this is passive level, and the framework copies each text.
    unsafe {
        wdf!(WdfPdoInitSetDefaultLocale(init, ENGLISH));
        check(wdf!(WdfPdoInitAddDeviceText(init, description.as_ptr(), location.as_ptr(), ENGLISH)))
    }
}

/// Makes the device of a port's child, or with no `port` of an I/O unit, which can leave by itself.
pub unsafe fn create_device(
    mut init: PWDFDEVICE_INIT,
    mut attributes: wdk_sys::WDF_OBJECT_ATTRIBUTES,
    port: Option<verbs::PortNumber>,
) -> Result<WDFDEVICE> {
    let mut pnp = sized!(WDF_DEVICE_PNP_CAPABILITIES {
        LockSupported: WdfFalse,
        EjectSupported: WdfFalse,
        Removable: if port.is_some() { WdfFalse } else { WdfTrue },
        DockDevice: WdfFalse,
        UniqueID: WdfTrue,
        SilentInstall: WdfTrue,
        SurpriseRemovalOK: WdfFalse,
        HardwareDisabled: WdfUseDefault,
        NoDisplayInUI: WdfUseDefault,
        Address: port.map_or(u32::MAX, |port| port.get().into()),
        UINumber: u32::MAX,
    });
    // Every sleep state means D3, and a child cannot wake the machine.
    let mut power = sized!(WDF_DEVICE_POWER_CAPABILITIES {
        DeviceState: [PowerDeviceD3; _],
        DeviceWake: PowerDeviceMaximum,
        SystemWake: PowerSystemMaximum,
        D1Latency: u32::MAX,
        D2Latency: u32::MAX,
        D3Latency: u32::MAX,
        IdealDxStateForSx: PowerDeviceMaximum,
    });
    let [unspecified, working, ..] = &mut power.DeviceState;
    (*unspecified, *working) = (PowerDeviceMaximum, PowerDeviceD0);

    let mut device = null_mut();
    // SAFETY: `init` is valid until `WdfDeviceCreate` takes it, and this is passive level.
    unsafe {
        wdf!(WdfDeviceInitSetDeviceType(init, FILE_DEVICE_CONTROLLER));
        crate::queries::configure(init, if port.is_some() { Place::Child } else { Place::Unit })?;
        check(wdf!(WdfDeviceCreate(&raw mut init, &raw mut attributes, &raw mut device)))?;
        wdf!(WdfDeviceSetPnpCapabilities(device, &raw mut pnp));
        wdf!(WdfDeviceSetPowerCapabilities(device, &raw mut power));
    }
    Ok(device)
}

/// A property of a live device, at passive level. It is zeros if it is missing or does not fit:
/// a root device has neither a location nor a bus number.
unsafe fn property<T: Copy + Default, const N: usize>(
    device: WDFDEVICE,
    property: DEVICE_REGISTRY_PROPERTY::Type,
) -> [T; N] {
    let (mut value, mut size) = ([T::default(); N], 0);
    // SAFETY: as the caller promises, and the buffer has the stated size.
    let found = check(unsafe {
        wdf!(WdfDeviceQueryProperty(
            device,
            property,
            size_of_val(&value) as u32,
            value.as_mut_ptr().cast(),
            &raw mut size
        ))
    });
    if found.is_err() {
        value.fill(T::default());
    }
    value
}
