//! The setup calls of the WDK's `devcon install INF ID` and `devcon remove ID`.

#![allow(unsafe_code)]

use std::io::{Error, ErrorKind, Result};
use std::ptr::{null, null_mut};

use windows_sys::Win32::Devices::DeviceAndDriverInstallation::*;
use windows_sys::core::GUID;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match &arguments[..] {
        [command, inf, id] if command == "install" => install(inf, id),
        [command, id] if command == "remove" => remove(id),
        _ => Err(Error::other("usage: devcon install INF ID | devcon remove ID")),
    }
}

/// Terminated twice, so that it is also a list of one.
fn wide(text: &str) -> Vec<u16> {
    text.encode_utf16().chain([0, 0]).collect()
}

fn check(succeeded: i32) -> Result<()> {
    if succeeded != 0 { Ok(()) } else { Err(Error::last_os_error()) }
}

fn no_device() -> SP_DEVINFO_DATA {
    SP_DEVINFO_DATA { cbSize: size_of::<SP_DEVINFO_DATA>() as u32, ..Default::default() }
}

fn install(inf: &str, id: &str) -> Result<()> {
    let (inf, id) = (wide(&std::path::absolute(inf)?.to_string_lossy()), wide(id));
    let (mut class, mut name, mut device) = (GUID::default(), [0; 32], no_device());
    // SAFETY: the strings are terminated, and each buffer has the size that is given for it.
    unsafe {
        check(SetupDiGetINFClassW(inf.as_ptr(), &mut class, name.as_mut_ptr(), 32, null_mut()))?;
        let set = SetupDiCreateDeviceInfoList(&class, null_mut());
        let (name, flags) = (name.as_ptr(), DICD_GENERATE_ID);
        check(SetupDiCreateDeviceInfoW(set, name, &class, null(), null_mut(), flags, &mut device))?;
        let (ids, size) = (id.as_ptr().cast(), 2 * id.len() as u32);
        check(SetupDiSetDeviceRegistryPropertyW(set, &mut device, SPDRP_HARDWAREID, ids, size))?;
        check(SetupDiCallClassInstaller(DIF_REGISTERDEVICE, set, &device))?;
        let (id, inf, flags) = (id.as_ptr(), inf.as_ptr(), INSTALLFLAG_FORCE);
        check(UpdateDriverForPlugAndPlayDevicesW(null_mut(), id, inf, flags, &mut 0))
    }
}

fn remove(id: &str) -> Result<()> {
    let (mut device, mut matches) = (no_device(), Vec::new());
    // SAFETY: the buffer has the size that is given for it, and the devices belong to the set.
    unsafe {
        let set = SetupDiGetClassDevsW(null(), null(), null_mut(), DIGCF_ALLCLASSES);
        for index in 0.. {
            if SetupDiEnumDeviceInfo(set, index, &mut device) == 0 {
                break;
            }
            let mut ids = [0_u16; 512];
            let (to, size, which) =
                (ids.as_mut_ptr().cast(), size_of_val(&ids) as u32, SPDRP_HARDWAREID);
            SetupDiGetDeviceRegistryPropertyW(
                set,
                &device,
                which,
                null_mut(),
                to,
                size,
                null_mut(),
            );
            if String::from_utf16_lossy(&ids).split('\0').any(|it| it.eq_ignore_ascii_case(id)) {
                matches.push(device);
            }
        }
        for device in &matches {
            check(SetupDiCallClassInstaller(DIF_REMOVE, set, device))?;
        }
    }
    if matches.is_empty() { Err(ErrorKind::NotFound.into()) } else { Ok(()) }
}
