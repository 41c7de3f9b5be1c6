//! The values that Wine's setup wrote from the INF.

use std::ptr::{null, null_mut};

use testbed::Config;
use windows_sys::Win32::System::Registry::{
    HKEY_LOCAL_MACHINE, KEY_READ, RegCloseKey, RegEnumValueW, RegOpenKeyExW,
};

/// Adds the values of the service's `Parameters` key, but not those of its subkeys.
pub fn with_parameters(mut config: Config, service_key: &str) -> Config {
    let below_machine = service_key.splitn(4, '\\').last().unwrap_or_default();
    let path: Vec<u16> = format!("{below_machine}\\Parameters\0").encode_utf16().collect();
    let (mut key, mut name, mut data) = (null_mut(), [0; 256], vec![0; 1 << 16]);
    // SAFETY: the path is terminated, and each buffer has the size that is given for it.
    unsafe {
        if RegOpenKeyExW(HKEY_LOCAL_MACHINE, path.as_ptr(), 0, KEY_READ, &mut key) != 0 {
            return config;
        }
        for index in 0.. {
            let (mut length, mut kind, mut size) = (name.len() as u32, 0, data.len() as u32);
            let (text, bytes) = (name.as_mut_ptr(), data.as_mut_ptr());
            if RegEnumValueW(key, index, text, &mut length, null(), &mut kind, bytes, &mut size)
                != 0
            {
                break;
            }
            let name = String::from_utf16_lossy(&name[..length as usize]);
            config = config.value(&name, kind, &data[..size as usize]);
        }
        RegCloseKey(key);
    }
    config
}
