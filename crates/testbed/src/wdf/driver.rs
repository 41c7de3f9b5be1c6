//! Loading and unloading: the driver object, binding to the framework, and `WDFDRIVER`.

use std::sync::{Arc, LazyLock};

use zerocopy::FromBytes;

use super::object::{Allowed, Attributes, Body, Object, look_up};
use super::{function_names, init};
use crate::flow::{Flow, Ptr, bug_check, require};
use crate::nt::text::{self, CountedString};
use crate::nt::{Kernel, Thread};
use crate::routine::{self, Routine, routines};
use crate::{Rule, Status, host};

pub(super) const FUNCTIONS: &[Routine] = routines! {
    WdfDriverCreate: PASSIVE => create [fallible],
};

pub(crate) const LOADER_EXPORTS: &[Routine] = routines! {
    WdfVersionBind: PASSIVE => bind [fallible],
    WdfVersionUnbind: PASSIVE => unbind,
};

/// What the framework stores in the driver object.
pub(crate) const DRIVER_OBJECT_ROUTINES: &[Routine] = routines! {
    FxDriverUnload: PASSIVE => framework_unload,
};

const SERVICE_KEY: &str = r"\REGISTRY\MACHINE\SYSTEM\ControlSet001\Services\ibbus";
const DRIVER_OBJECT_SIZE: usize = 336;
const DRIVER_START_OFFSET: u64 = 24;
const DRIVER_UNLOAD_OFFSET: u64 = 104;
const GLOBALS_SIZE: usize = 56;
const DISPLACE_UNLOAD_OFFSET: u64 = 48;
const VERSION: [u32; 2] = [1, 33];

static FUNCTION_TABLE: LazyLock<Vec<u64>> =
    LazyLock::new(|| (0..function_names().count()).map(host::thunk).collect());

/// `WDF_BIND_INFO`.
#[derive(FromBytes)]
#[repr(C)]
struct BindInfo {
    _size: u32,
    component: u64,
    version: [u32; 3],
    function_count: u32,
    function_table: u64,
    _module: u64,
}

/// `WDF_DRIVER_CONFIG`.
#[derive(FromBytes)]
#[repr(C)]
struct DriverConfig {
    _size: u32,
    device_add: u64,
    unload: u64,
    flags: u32,
    _pool_tag: u32,
}

#[derive(Default)]
pub(super) struct State {
    /// `DRIVER_OBJECT`.
    wdm: u64,
    bound: bool,
    object: Option<Arc<Object>>,
    pub device_add: u64,
    unload: u64,
}

/// The `WDFDRIVER`, which is the parent of objects that have no other.
pub(super) fn handle(kernel: &Kernel) -> Flow<u64> {
    match &kernel.framework.driver.lock().object {
        Some(object) => Ok(object.handle),
        None => bug_check!(WdfHandle, "there is no WDFDRIVER"),
    }
}

pub(super) fn check_handle(thread: &Thread<'_>, handle: u64) -> Flow {
    let object = look_up(thread, handle)?;
    if matches!(object.body, Body::Driver) { Ok(()) } else { object.wrong_type("WDFDRIVER") }
}

/// Runs the image's entry point. If that fails, the driver is gone again.
pub(crate) fn load(thread: &Thread<'_>, entry: u64) -> Flow {
    let kernel = thread.kernel;
    let wdm = Ptr::<u8>::at(kernel.pool.allocate_system(DRIVER_OBJECT_SIZE)?);
    if let Some(image) = kernel.image.as_ref().map(|image| image.range()) {
        wdm.field(DRIVER_START_OFFSET).write([image.start, image.end - image.start])?;
    }
    kernel.framework.driver.lock().wdm = wdm.0;
    let path = text::allocate(kernel, SERVICE_KEY)?;
    let status = thread.optional_callback("DriverEntry", entry, &[wdm.0, path])?;
    kernel.pool.free_system(kernel, path)?;
    if !status.is_success() {
        check_unloaded(kernel)?;
    }
    require(status.is_success(), status)
}

/// Unloads the driver, after its last PnP device has gone.
pub(crate) fn unload(thread: &Thread<'_>) -> Flow {
    let kernel = thread.kernel;
    kernel.settle()?;
    if !kernel.framework.objects.filter(|object| matches!(object.body, Body::Device(_))).is_empty()
    {
        kernel.record(
            Rule::Leak,
            "a device is left, so Windows would never unload the driver".into(),
        );
    }
    let wdm = kernel.framework.driver.lock().wdm;
    match Ptr::at(wdm + DRIVER_UNLOAD_OFFSET).read()? {
        0 => kernel.record(Rule::Leak, "the driver has no unload routine".into()),
        routine => _ = thread.callback("DriverUnload", routine, &[wdm])?,
    }
    check_unloaded(kernel)
}

fn check_unloaded(kernel: &Kernel) -> Flow {
    kernel.settle()?;
    let bound =
        kernel.framework.driver.lock().bound.then(|| "the driver is still bound to KMDF".into());
    let objects = kernel.framework.objects.filter(|_| true);
    let leaks = objects.iter().map(|object| object.describe_leak()).chain(init::leaks(kernel));
    leaks.chain(bound).for_each(|leak| kernel.record(Rule::Leak, leak));
    kernel.check_unloaded();
    Ok(())
}

fn bind(
    thread: &Thread<'_>,
    _driver: u64,
    path: Ptr<CountedString>,
    info: Ptr<BindInfo>,
    result: Ptr<u64>,
) -> Flow<Status> {
    let (kernel, info) = (thread.kernel, info.sized()?);
    let component = crate::config::terminated_utf16("KmdfLibrary");
    require(path.text()? == SERVICE_KEY, Status::OBJECT_NAME_NOT_FOUND)?;
    require(
        Ptr::<u8>::at(info.component).read_bytes(component.len())? == component
            && info.version[..2] == VERSION
            && info.function_count as usize == FUNCTION_TABLE.len(),
        Status::INVALID_PARAMETER,
    )?;
    let globals = kernel.pool.allocate_system(GLOBALS_SIZE)?;
    require(kernel.framework.globals.set(globals).is_ok(), Status::IMAGE_ALREADY_LOADED)?;
    kernel.framework.driver.lock().bound = true;
    Ptr::at(info.function_table).write(FUNCTION_TABLE.as_ptr() as u64)?;
    result.write(globals).map(|()| Status::SUCCESS)
}

/// After a failed `DriverEntry`, this is what deletes the `WDFDRIVER`.
fn unbind(thread: &Thread<'_>, _path: u64, info: Ptr<BindInfo>, globals: u64) -> Flow<Status> {
    info.sized()?;
    thread.kernel.framework.check_globals("WdfVersionUnbind", globals)?;
    delete_driver(thread)?;
    thread.kernel.framework.driver.lock().bound = false;
    Ok(Status::SUCCESS)
}

fn create(
    thread: &Thread<'_>,
    wdm: u64,
    path: Ptr<CountedString>,
    attributes: Ptr<Attributes>,
    config: Ptr<DriverConfig>,
    result: Ptr<u64>,
) -> Flow<Status> {
    let (framework, config) = (&thread.kernel.framework, config.sized()?);
    if config.flags != 0 {
        bug_check!(Unmodelled, "the testbed models only PnP drivers, with no DriverInitFlags")
    }
    path.text()?;
    let attributes = attributes.validated(Allowed::CONSTRAINTS)?;
    let mut driver = framework.driver.lock();
    require(driver.object.is_none(), Status::DRIVER_INTERNAL_ERROR)?;
    if wdm != driver.wdm {
        bug_check!(Parameter, "{wdm:#x} is not the driver object")
    }
    let object = Object::create(thread.kernel, Body::Driver, attributes, 0)?;
    let globals = Ptr::at(framework.globals());
    globals.write(object.handle)?;
    globals.field(DISPLACE_UNLOAD_OFFSET).write(1u8)?;
    Ptr::at(wdm + DRIVER_UNLOAD_OFFSET)
        .write(routine::address_of("FxDriverUnload").unwrap_or(0))?;
    result.write_optional(object.handle)?;
    (driver.object, driver.device_add, driver.unload) =
        (Some(object), config.device_add, config.unload);
    Ok(Status::SUCCESS)
}

fn framework_unload(thread: &Thread<'_>) -> Flow {
    let callback = thread.kernel.framework.driver.lock().unload;
    thread.optional_callback("EvtDriverUnload", callback, &[handle(thread.kernel)?])?;
    delete_driver(thread)
}

fn delete_driver(thread: &Thread<'_>) -> Flow {
    let object = thread.kernel.framework.driver.lock().object.take();
    object.map_or(Ok(()), |object| object.delete(thread))
}
