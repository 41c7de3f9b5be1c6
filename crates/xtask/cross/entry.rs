//! What the WDK's `WdfDriverEntry.lib` and `BufferOverflowFastFailK.lib` give a driver: the entry
//! point that binds it to KMDF, and the load configuration. Linked only when there is no WDK.

#![no_std]
#![allow(non_upper_case_globals)]

use core::ffi::c_void;
use core::ptr::{copy_nonoverlapping, null, null_mut};

type Status = i32;
type Unload = Option<unsafe extern "system" fn(*mut DriverObject)>;

const STATUS_NAME_TOO_LONG: Status = 0xC000_0106_u32 as Status;

/// `DRIVER_OBJECT`, as far as its unload routine.
#[repr(C)]
struct DriverObject {
    _before: [usize; 13],
    unload: Unload,
}

/// `UNICODE_STRING`.
#[repr(C)]
struct Text {
    bytes: u16,
    capacity: u16,
    buffer: *mut u16,
}

/// `WDF_DRIVER_GLOBALS`.
#[repr(C)]
struct Globals {
    _driver: *mut c_void,
    _flags: u32,
    _tag: u32,
    _name: [u8; 32],
    displace_unload: u8,
}

/// `WDF_BIND_INFO`.
#[repr(C)]
struct BindInfo {
    size: u32,
    component: *const u16,
    version: [u32; 3],
    function_count: u32,
    functions: *mut *const c_void,
    module: *mut c_void,
}

/// `IMAGE_LOAD_CONFIG_DIRECTORY64`, as far as the guard flags.
#[repr(C)]
struct LoadConfig {
    size: u32,
    _before: [u32; 21],
    security_cookie: *mut u64,
    _after: [u64; 7],
}

// SAFETY: nothing in the image reads or writes it; only the loader does.
unsafe impl Sync for LoadConfig {}

unsafe extern "system" {
    fn DriverEntry(driver: *mut DriverObject, path: *mut Text) -> Status;
    fn WdfVersionBind(
        driver: *mut DriverObject,
        path: *mut Text,
        info: *mut BindInfo,
        globals: *mut *mut Globals,
    ) -> Status;
    fn WdfVersionUnbind(path: *mut Text, info: *mut BindInfo, globals: *mut Globals) -> Status;
}

/// The loader refuses a driver whose cookie is not at this default, and then randomises it.
#[unsafe(no_mangle)]
static mut __security_cookie: u64 = 0x2B99_2DDF_A232;

#[unsafe(no_mangle)]
static _load_config_used: LoadConfig = LoadConfig {
    size: size_of::<LoadConfig>() as u32,
    _before: [0; 21],
    security_cookie: &raw mut __security_cookie,
    _after: [0; 7],
};

#[unsafe(no_mangle)]
static mut WdfDriverGlobals: *mut Globals = null_mut();

#[unsafe(no_mangle)]
static mut WdfFunctions_01033: *const c_void = null();

static COMPONENT: [u16; 12] = {
    let (name, mut wide, mut i) = (b"KmdfLibrary", [0; 12], 0);
    while i < name.len() {
        wide[i] = name[i] as u16;
        i += 1;
    }
    wide
};

static mut BIND_INFO: BindInfo = BindInfo {
    size: size_of::<BindInfo>() as u32,
    component: COMPONENT.as_ptr(),
    version: [1, 33, 0],
    function_count: 458,
    functions: &raw mut WdfFunctions_01033,
    module: null_mut(),
};

/// The kernel frees its copy of the registry path after the entry point, and unbinding needs it.
const PATH_BYTES: u16 = 1024;
static mut PATH_BUFFER: [u16; PATH_BYTES as usize / 2] = [0; _];
static mut PATH: Text =
    Text { bytes: 0, capacity: PATH_BYTES, buffer: (&raw mut PATH_BUFFER).cast() };

static mut FRAMEWORK_UNLOAD: Unload = None;

#[unsafe(no_mangle)]
unsafe extern "system" fn FxDriverEntry(driver: *mut DriverObject, path: *mut Text) -> Status {
    // SAFETY: the kernel passes valid arguments, and calls this once, before any other code of
    // the image, so nothing else is using the statics. The copy fits, with a terminator after it.
    unsafe {
        if (*path).bytes >= PATH_BYTES {
            return STATUS_NAME_TOO_LONG;
        }
        PATH.bytes = (*path).bytes;
        copy_nonoverlapping((*path).buffer, PATH.buffer, usize::from(PATH.bytes / 2));

        let status =
            WdfVersionBind(driver, &raw mut PATH, &raw mut BIND_INFO, &raw mut WdfDriverGlobals);
        if status < 0 {
            return status;
        }
        let status = DriverEntry(driver, path);
        if status < 0 {
            WdfVersionUnbind(&raw mut PATH, &raw mut BIND_INFO, WdfDriverGlobals);
        } else if (*WdfDriverGlobals).displace_unload != 0 {
            FRAMEWORK_UNLOAD = (*driver).unload.replace(unload);
        }
        status
    }
}

unsafe extern "system" fn unload(driver: *mut DriverObject) {
    // SAFETY: the kernel calls this once, after a successful entry and when nothing else runs.
    unsafe {
        if let Some(framework_unload) = FRAMEWORK_UNLOAD {
            framework_unload(driver);
        }
        WdfVersionUnbind(&raw mut PATH, &raw mut BIND_INFO, WdfDriverGlobals);
    }
}
