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
use wdk_sys::{
    LPGUID, NTSTATUS, PINTERFACE, PWDFDEVICE_INIT, STATUS_BUFFER_TOO_SMALL,
    STATUS_DEVICE_NOT_READY, STATUS_INVALID_PARAMETER, STATUS_NOT_SUPPORTED, WDFDEVICE,
};

use crate::TAG;
use crate::children::{self, ChildList, ENGLISH};
use crate::clients::{self, Offer, Place};
use crate::status::{Failure, Result, check};
use crate::wdf::Context;
use crate::wide::Wide;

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
