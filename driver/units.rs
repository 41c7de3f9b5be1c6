//! The children that stand for I/O units.

use core::ffi::c_void;
use core::ptr;

use access_layer::ioc::Unit;
use al_abi::{IfcData, IouData};
use bus_config::UnitChild;
use complib_kmode::Passive;
use complib_kmode::mem::{Arc, Vec};
use complib_kmode::sync::Mutex;
use verbs::Guid;
use wdk_sys::_DEVICE_RELATION_TYPE::BusRelations;
use wdk_sys::_INTERFACE_TYPE::PNPBus;
use wdk_sys::ntddk::ExAllocatePool2;
use wdk_sys::{
    GUID, IRP_MN_QUERY_BUS_INFORMATION, IRP_MN_QUERY_DEVICE_RELATIONS, IRP_MN_QUERY_INTERFACE,
    LPGUID, NTSTATUS, PINTERFACE, PIRP, PNP_BUS_INFORMATION, POOL_FLAG_PAGED, PWDFDEVICE_INIT,
    STATUS_BUFFER_TOO_SMALL, STATUS_DEVICE_NOT_READY, STATUS_INSUFFICIENT_RESOURCES,
    STATUS_INVALID_PARAMETER, STATUS_NOT_SUPPORTED, STATUS_SUCCESS, WDFDEVICE,
};

use crate::children::{self, ChildList, ENGLISH};
use crate::clients::{Offer, Place};
use crate::entry::Driver;
use crate::irp::Irp;
use crate::status::{Failure, Result, check};
use crate::wdf::Context;
use crate::wide::Wide;
use crate::{TAG, clients};

/// The PnP requests that [`preprocess`] takes.
pub const QUERIES: [u8; 3] = [
    IRP_MN_QUERY_DEVICE_RELATIONS as u8,
    IRP_MN_QUERY_INTERFACE as u8,
    IRP_MN_QUERY_BUS_INFORMATION as u8,
];

static UNIT: Context<UnitChild> = Context::new(c"Unit");

/// The units of one bus that are to be its children.
pub struct UnitChildren(Mutex<Vec<UnitChild>>);

impl UnitChildren {
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new(TAG)))
    }

    /// Makes `units` the children of `adapter`. One that stays keeps its device, whatever its node now says of itself.
    pub fn change(
        &self,
        passive: Passive,
        list: &ChildList,
        adapter: Guid,
        units: &[Arc<Unit>],
    ) -> Result {
        let mut children = self.0.lock(passive);
        children.retain(|child| {
            let stays = child.adapter != adapter || units.iter().any(|it| it.guid == child.guid);
            if !stays {
                list.remove_unit(child);
            }
            stays
        });
        for unit in units {
            let known = children.iter().find(|it| (it.adapter, it.guid) == (adapter, unit.guid));
            let child = known.copied().unwrap_or(UnitChild::new(adapter, unit.guid, &unit.node));
            if known.is_none() {
                children.try_push(child)?;
            }
            // Also a known one: the framework forgets a child whose device it could not create.
            list.add_unit(&child)?;
        }
        Ok(())
    }
}

/// # Safety
///
/// This is `EvtChildListCreateDevice`, and `init` is its argument.
#[inline(never)]
pub unsafe fn create_child(init: PWDFDEVICE_INIT, child: &UnitChild) -> Result {
    let [device_id, general_id] = child.hardware_ids().map(Wide::new);
    let (device_id, compatible_id) = (device_id?, Wide::new(UnitChild::COMPATIBLE_ID)?);
    let (description, location) = (Wide::new(child.description())?, Wide::new(child.location())?);
    // SAFETY: `init` is a child's, this is passive level, and the framework copies each text. The device is made with
    // the context, and no callback of it can run yet.
    unsafe {
        check(wdf!(WdfPdoInitAssignDeviceID(init, device_id.as_ptr())))?;
        check(wdf!(WdfPdoInitAssignInstanceID(init, Wide::new(child.instance_id())?.as_ptr())))?;
        for id in [device_id, general_id?] {
            check(wdf!(WdfPdoInitAddHardwareID(init, id.as_ptr())))?;
        }
        check(wdf!(WdfPdoInitAddCompatibleID(init, compatible_id.as_ptr())))?;
        wdf!(WdfPdoInitSetDefaultLocale(init, ENGLISH));
        let (description, location) = (description.as_ptr(), location.as_ptr());
        check(wdf!(WdfPdoInitAddDeviceText(init, description, location, ENGLISH)))?;
        let device = children::create_device(init, UNIT.attributes(None), None)?;
        UNIT.put(device, *child);
        clients::offer(device, Place::Unit, query)
    }
}

/// `EvtDeviceWdmIrpPreprocess` of a bus or a child, for the [`QUERIES`].
pub unsafe fn preprocess(place: Place, device: WDFDEVICE, raw: PIRP) -> NTSTATUS {
    // SAFETY: these are the callback's arguments, and the minor function says which parameters the IRP has.
    unsafe {
        let irp = Irp::new(device, raw);
        match (u32::from(irp.location().MinorFunction), place) {
            (IRP_MN_QUERY_INTERFACE, _) => clients::check_query(place, device, raw),
            (IRP_MN_QUERY_BUS_INFORMATION, Place::Unit) => tell_bus_type(irp),
            (IRP_MN_QUERY_DEVICE_RELATIONS, Place::SoftwareBus | Place::Filter) => {
                // That is how "Scan for hardware changes" reaches a bus.
                if irp.location().Parameters.QueryDeviceRelations.Type == BusRelations
                    && let Ok(driver) = Driver::get()
                {
                    driver.layer.rescan_units();
                }
                irp.pass_to_framework()
            }
            _ => irp.pass_to_framework(),
        }
    }
}

/// The framework has one bus type for all children of a device, and the ports' children have another.
fn tell_bus_type(irp: Irp) -> NTSTATUS {
    let size = size_of::<PNP_BUS_INFORMATION>() as u64;
    // SAFETY: a PnP IRP comes at passive level. The PnP manager frees the block, so it cannot be complib's. A GUID is
    // any 16 bytes.
    unsafe {
        let block = ExAllocatePool2(POOL_FLAG_PAGED, size, u32::from_le_bytes(*b"IbBt"));
        if block.is_null() {
            return irp.complete(STATUS_INSUFFICIENT_RESOURCES, 0);
        }
        block.cast::<PNP_BUS_INFORMATION>().write(PNP_BUS_INFORMATION {
            BusTypeGuid: core::mem::transmute::<[u8; 16], GUID>(al_abi::BUS_TYPE_GUID),
            LegacyBusType: PNPBus,
            BusNumber: 0,
        });
        irp.complete(STATUS_SUCCESS, block.expose_provenance())
    }
}

unsafe extern "C" fn query(
    device: WDFDEVICE,
    guid: LPGUID,
    interface: PINTERFACE,
    data: *mut c_void,
) -> NTSTATUS {
    // SAFETY: these are the framework's arguments, and a child keeps its context. A client that passes data
    // passes an `ib_al_ifc_data_t`.
    unsafe {
        clients::answer(guid, interface, |passive, driver, offer| {
            let not_ready = Failure(STATUS_DEVICE_NOT_READY);
            let child = UNIT.get(device).ok_or(not_ready)?;
            let adapter = driver.layer.device(passive, child.adapter).ok_or(not_ready)?;
            if !data.is_null() && offer == Offer::Al {
                describe(data.cast::<IfcData>().read_unaligned(), child)?;
            }
            Ok(adapter)
        })
    }
}

/// Fills the child data that `request`, which is a client's, points to.
unsafe fn describe(request: IfcData, child: &UnitChild) -> Result {
    let kind: *const [u8; 16] = ptr::with_exposed_provenance(request.r#type as usize);
    let data: *mut IouData = ptr::with_exposed_provenance_mut(request.p_data as usize);
    if kind.is_null() || data.is_null() {
        return Err(Failure(STATUS_INVALID_PARAMETER));
    }
    // The unit's driver passes on the queries of its own children, and then fills in their data itself.
    // SAFETY: the client has a GUID there.
    if unsafe { *kind } != al_abi::IOU_DATA_GUID {
        return Ok(());
    } else if request.version != al_abi::IOU_DATA_VERSION {
        return Err(Failure(STATUS_NOT_SUPPORTED));
    } else if usize::from(request.size) != size_of::<IouData>() {
        return Err(Failure(STATUS_BUFFER_TOO_SMALL));
    }
    let (ca_guid, guid) = (child.adapter.get().into(), child.guid.get().into());
    let description =
        IouData { ca_guid, chassis_guid: child.chassis.into(), guid, ..IouData::default() };
    // SAFETY: the client has said that there is room.
    unsafe { data.write_unaligned(description) };
    Ok(())
}
