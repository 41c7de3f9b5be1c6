//! The PnP queries that the driver sees before the framework does.

use wdk_sys::_DEVICE_RELATION_TYPE::BusRelations;
use wdk_sys::_INTERFACE_TYPE::PNPBus;
use wdk_sys::ntddk::ExAllocatePool2;
use wdk_sys::{
    GUID, IRP_MJ_PNP, IRP_MN_QUERY_BUS_INFORMATION, IRP_MN_QUERY_DEVICE_RELATIONS,
    IRP_MN_QUERY_INTERFACE, NTSTATUS, PIRP, PNP_BUS_INFORMATION, POOL_FLAG_PAGED, PWDFDEVICE_INIT,
    STATUS_INSUFFICIENT_RESOURCES, STATUS_SUCCESS, WDFDEVICE,
};

use crate::clients::{self, Place};
use crate::entry::Driver;
use crate::irp::{self, Irp};
use crate::status::Result;

/// The PnP requests that [`preprocess`] takes.
const QUERIES: [u8; 3] = [
    IRP_MN_QUERY_DEVICE_RELATIONS as u8,
    IRP_MN_QUERY_INTERFACE as u8,
    IRP_MN_QUERY_BUS_INFORMATION as u8,
];

/// Has queries checked before the framework answers them.
///
/// # Safety
///
/// `init` is a device's of that kind, before `WdfDeviceCreate`.
pub unsafe fn configure(init: PWDFDEVICE_INIT, place: Place) -> Result {
    macro_rules! for_place {
        ($($place:ident),*) => {
            match place {$(Place::$place => {
                unsafe extern "C" fn callback(device: WDFDEVICE, irp: PIRP) -> NTSTATUS {
                    // SAFETY: these are the callback's arguments.
                    unsafe { preprocess(Place::$place, device, irp) }
                }
                callback as irp::Preprocess
            })*}
        };
    }
    let callback = for_place!(SoftwareBus, Filter, Child, Unit);
    // SAFETY: as the caller promises.
    unsafe { irp::preprocess(init, callback, IRP_MJ_PNP, &QUERIES) }
}

/// `EvtDeviceWdmIrpPreprocess` of a bus or a child, for the [`QUERIES`].
unsafe fn preprocess(place: Place, device: WDFDEVICE, raw: PIRP) -> NTSTATUS {
    // SAFETY: these are the callback's arguments, and the minor function says which parameters the IRP has.
    unsafe {
        let irp = Irp::new(device, raw);
        match (u32::from(irp.location().MinorFunction), place) {
            (IRP_MN_QUERY_INTERFACE, _) => clients::check_query(place, device, irp),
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
