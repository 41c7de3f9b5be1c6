//! Hands the interfaces to the drivers of children and to those above a bus.

use core::ffi::c_void;
use core::ptr::{self, null_mut};

use access_layer::Device;
use al_abi::{
    CmInterface, IbatInterface, IfcData, Interface, InterfaceHeader, IpoibData, VerbsInterface,
    guid,
};
use bus_config::Child;
use complib_kmode::Passive;
use complib_kmode::mem::Arc;
use complib_kmode::trace::{AL_DBG_PNP, trace_error};
use wdk_sys::{
    INTERFACE, LPGUID, NTSTATUS, PINTERFACE, STATUS_BUFFER_TOO_SMALL, STATUS_DEVICE_NOT_READY,
    STATUS_INVALID_PARAMETER, STATUS_NOT_SUPPORTED, WDF_QUERY_INTERFACE_CONFIG, WDFDEVICE,
};

use crate::client_services::{Services, dereference, reference};
use crate::entry::Driver;
use crate::irp::Irp;
use crate::status::{Failure, Result, check, status_of};
use crate::wdf::Context;

/// What a child's device object stands for.
pub static CHILD: Context<Child> = Context::new(c"Child");

#[repr(C, align(4))]
struct InterfaceType([u8; 16]);

/// The kinds of device that answer queries.
#[derive(Clone, Copy)]
pub enum Place {
    SoftwareBus,
    /// The adapter's own driver, below, has the verbs interface.
    Filter,
    Child,
    /// The child of an I/O unit.
    Unit,
}

/// An interface that ibbus fills in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Offer {
    Al,
    Ibat,
    Cm,
    Verbs,
}

impl Place {
    fn offers(self) -> &'static [Offer] {
        use Offer::*;
        match self {
            Self::SoftwareBus => &[Al, Ibat, Cm, Verbs],
            Self::Filter => &[Al, Ibat, Cm],
            Self::Child | Self::Unit => &[Al, Ibat],
        }
    }

    fn offer(self, guid: [u8; 16]) -> Option<Offer> {
        self.offers().iter().copied().find(|offer| offer.guid() == guid)
    }
}

impl Offer {
    fn guid(self) -> [u8; 16] {
        match self {
            Self::Al => al_abi::GUID,
            Self::Ibat => al_abi::IBAT_GUID,
            Self::Cm => al_abi::CM_GUID,
            Self::Verbs => al_abi::VERBS_GUID,
        }
    }

    /// Its name, version and size.
    fn shape(self) -> (&'static str, u16, usize) {
        match self {
            Self::Al => ("AL", al_abi::VERSION, size_of::<Interface>()),
            Self::Ibat => ("IBAT", al_abi::IBAT_INTERFACE_VERSION, size_of::<IbatInterface>()),
            Self::Cm => ("CM", al_abi::CM_INTERFACE_VERSION, size_of::<CmInterface>()),
            Self::Verbs => ("verbs", al_abi::VERBS_INTERFACE_VERSION, size_of::<VerbsInterface>()),
        }
    }
}

/// What a child's driver may have from the adapter's stack. Windows asks each device for many more, which describe or
/// act on the one that answers. With the adapter's, it could reset that or block its DMA when the child goes.
const OF_THE_ADAPTER: [[u8; 16]; 4] = [
    guid(0x496b8280_6f25_11d0_beaf_08002be2092f), // GUID_BUS_INTERFACE_STANDARD
    guid(0xb520f7fa_8a5a_4e40_a3f6_6be1e162d935), // GUID_DMA_CACHE_COHERENCY_INTERFACE
    al_abi::VERBS_GUID,
    al_abi::CM_GUID,
];

/// The framework would hand our table to a driver that asks for any later version, and does not
/// tell its callback which was asked for. Such a driver would call through another layout.
pub unsafe fn check_query(place: Place, device: WDFDEVICE, irp: Irp) -> NTSTATUS {
    // SAFETY: the caller's IRP is a query, which names a GUID.
    let (query, guid) = unsafe {
        let query = irp.location().Parameters.QueryInterface;
        (query, query.InterfaceType.cast::<[u8; 16]>().read())
    };
    let Some(offer) = place.offer(guid) else {
        // With another status, a driver above the child has answered.
        let is_for_adapter = matches!(place, Place::Child | Place::Unit)
            && irp.status() == STATUS_NOT_SUPPORTED
            && OF_THE_ADAPTER.contains(&guid);
        if !is_for_adapter {
            return irp.pass_to_framework();
        }
        // SAFETY: a PnP IRP comes at passive level, a child's parent is live, and the rest is the sender's.
        let status = unsafe {
            wdf!(WdfFdoQueryForInterface(
                wdf!(WdfPdoGetParent(device)),
                query.InterfaceType,
                query.Interface,
                query.Size,
                query.Version,
                query.InterfaceSpecificData
            ))
        };
        return match status {
            STATUS_NOT_SUPPORTED => irp.pass_to_framework(),
            _ => irp.complete(status, 0),
        };
    };
    let (name, version, size) = offer.shape();
    if query.Version != version {
        trace_error!(
            AL_DBG_PNP,
            "a driver asks for version {} of the {} interface, which has version {}",
            query.Version,
            name,
            version
        );
        irp.ignore()
    } else if usize::from(query.Size) < size {
        trace_error!(
            AL_DBG_PNP,
            "a driver has only {} bytes for the {} interface",
            query.Size,
            name
        );
        irp.complete(STATUS_BUFFER_TOO_SMALL, 0)
    } else {
        irp.pass_to_framework()
    }
}

/// Offers the interfaces on a bus's own device.
///
/// # Safety
///
/// This is passive level, and `device` is live.
pub unsafe fn offer_on_bus(device: WDFDEVICE, place: Place) -> Result {
    // SAFETY: as the caller promises.
    unsafe { offer(device, place, query_bus) }
}

/// Offers the interfaces on a child.
///
/// # Safety
///
/// This is passive level, and `device` has just been created with a [`CHILD`] context.
pub unsafe fn offer_on_child(device: WDFDEVICE, child: &Child) -> Result {
    // SAFETY: as the caller promises.
    unsafe {
        CHILD.put(device, *child);
        offer(device, Place::Child, query_child)
    }
}

type Query = unsafe extern "C" fn(WDFDEVICE, LPGUID, PINTERFACE, *mut c_void) -> NTSTATUS;

pub unsafe fn offer(device: WDFDEVICE, place: Place, query: Query) -> Result {
    // SAFETY: the caller's device is live.
    place.offers().iter().try_for_each(|offer| unsafe { add(device, offer.guid(), query) })
}

unsafe fn add(device: WDFDEVICE, guid: [u8; 16], query: Query) -> Result {
    let interface_type = InterfaceType(guid);
    // As an import, the client's structure is written only by the callback, and needs no template.
    let mut config = sized!(WDF_QUERY_INTERFACE_CONFIG {
        InterfaceType: (&raw const interface_type).cast(),
        EvtDeviceProcessQueryInterfaceRequest: Some(query),
        ImportInterface: true.into(),
    });
    // SAFETY: the device is live, and the framework only copies the GUID.
    check(unsafe { wdf!(WdfDeviceAddQueryInterface(device, &raw mut config)) })
}

unsafe extern "C" fn query_bus(
    device: WDFDEVICE,
    guid: LPGUID,
    interface: PINTERFACE,
    _: *mut c_void,
) -> NTSTATUS {
    // SAFETY: these are the framework's arguments.
    unsafe {
        answer(guid, interface, |passive, driver, _| {
            let first =
                driver.buses.find(passive, |bus, adapter| (bus == device).then(|| adapter.clone()));
            first.ok_or(Failure(STATUS_DEVICE_NOT_READY))
        })
    }
}

unsafe extern "C" fn query_child(
    device: WDFDEVICE,
    guid: LPGUID,
    interface: PINTERFACE,
    data: *mut c_void,
) -> NTSTATUS {
    // SAFETY: these are the framework's arguments, and a child keeps its context. A client that passes data
    // passes an `ib_al_ifc_data_t`.
    unsafe {
        answer(guid, interface, |passive, driver, offer| {
            let not_ready = Failure(STATUS_DEVICE_NOT_READY);
            let child = CHILD.get(device).ok_or(not_ready)?;
            let adapter = driver.buses.find(passive, |_, adapter| {
                let has_port =
                    adapter.attributes().ports.iter().any(|port| port.attr.guid == child.port_guid);
                has_port.then(|| adapter.clone())
            });
            let adapter = adapter.ok_or(not_ready)?;
            if !data.is_null() && offer == Offer::Al {
                describe(data.cast::<IfcData>().read_unaligned(), &adapter, child)?;
            }
            Ok(adapter)
        })
    }
}

/// Fills the child data that `request`, which is a client's, points to.
unsafe fn describe(request: IfcData, adapter: &Device, child: &Child) -> Result {
    let kind: *const [u8; 16] = ptr::with_exposed_provenance(request.r#type as usize);
    let data: *mut IpoibData = ptr::with_exposed_provenance_mut(request.p_data as usize);
    if kind.is_null() || data.is_null() {
        return Err(Failure(STATUS_INVALID_PARAMETER));
    }
    // SAFETY: the client has a GUID there.
    if unsafe { *kind } != al_abi::IPOIB_DATA_GUID || request.version != al_abi::IPOIB_DATA_VERSION
    {
        return Err(Failure(STATUS_NOT_SUPPORTED));
    }
    // A larger structure is that of a later IPoIB driver, which expects members that we would not fill.
    if usize::from(request.size) != size_of::<IpoibData>() {
        return Err(Failure(STATUS_BUFFER_TOO_SMALL));
    }
    let adapter = (adapter.guid(), adapter.adapter()?.driver_id());
    let partition = (child.partition.pkey(), child.partition.name());
    // SAFETY: the client has said that there is room.
    unsafe {
        data.write_unaligned(al_interface::ipoib_data(
            adapter,
            (child.port_guid, child.port),
            partition,
        ))
    };
    Ok(())
}

/// Fills the table for the adapter that `find` gives. The framework then adds the client's reference.
///
/// This is passive level, and `check_query` has seen that `interface` has room for the table.
pub unsafe fn answer(
    guid: LPGUID,
    interface: PINTERFACE,
    find: impl FnOnce(Passive, &Driver, Offer) -> Result<Arc<Device>>,
) -> NTSTATUS {
    // SAFETY: as the caller promises. Even after `STATUS_NOT_SUPPORTED` the framework calls whatever it finds in the header.
    let guid = unsafe {
        interface.write_unaligned(INTERFACE::default());
        guid.cast::<[u8; 16]>().read()
    };
    let Some(offer) = Place::SoftwareBus.offer(guid) else { return STATUS_NOT_SUPPORTED };
    // SAFETY: as the caller promises.
    let answered = unsafe {
        Driver::get().and_then(|driver| {
            let passive = Passive::assume();
            let adapter = find(passive, driver, offer)?;
            al_interface::start(passive, &driver.layer, &Services)?;
            fill(offer, interface, &adapter)
        })
    };
    if let Err(failure) = answered {
        let (name, code) = (offer.shape().0, failure.code());
        trace_error!(
            AL_DBG_PNP,
            "a query for the {} interface is refused: status {:#x}",
            name,
            code
        );
    }
    status_of(answered)
}

unsafe fn fill(offer: Offer, interface: PINTERFACE, adapter: &Device) -> Result {
    /// Each table has a frame of its own.
    #[inline(never)]
    unsafe fn write<Table>(interface: PINTERFACE, make: impl FnOnce() -> Table) {
        // SAFETY: the caller has room for the table.
        unsafe { interface.cast::<Table>().write_unaligned(make()) }
    }

    let (_, version, size) = offer.shape();
    let header =
        InterfaceHeader { size: size as u16, version, context: null_mut(), reference, dereference };
    // SAFETY: the caller has room for the table.
    unsafe {
        match offer {
            Offer::Al => write(interface, || al_interface::interface(header, adapter.guid().get())),
            Offer::Ibat => write(interface, || al_interface::ibat_interface(header)),
            Offer::Cm => {
                // WinVerbs calls through its first table even after its devices have gone, and never says when
                // it has stopped. So this reference is never given back.
                reference(null_mut());
                write(interface, || al_interface::cm_interface(header));
            }
            Offer::Verbs => {
                let identity = al_interface::identity(adapter)?;
                write(interface, || al_interface::verbs_interface(header, identity));
            }
        }
    }
    Ok(())
}
