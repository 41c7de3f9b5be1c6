//! Wine's PnP requests, and the named devices that come and go with them.

use std::collections::BTreeMap;
use std::sync::Mutex;

use testbed::{DeviceId, Pnp, Status};

use crate::wdm::{self, Device, DriverObject, Irp, Text};
use crate::{lock, log, machine};

const START: u8 = 0x00;
const REMOVE: u8 = 0x02;
const SURPRISE_REMOVAL: u8 = 0x17;
const FILE_DEVICE_UNKNOWN: u32 = 0x22;

#[derive(Clone, Copy)]
struct Stack {
    driver: usize,
    lower: Device,
    model: DeviceId,
}

static STACKS: Mutex<BTreeMap<Device, Stack>> = Mutex::new(BTreeMap::new());
/// One of Wine's devices for each name that the driver has made in the machine.
static NAMED: Mutex<BTreeMap<Device, String>> = Mutex::new(BTreeMap::new());

pub fn serve(driver: &mut DriverObject) {
    driver.extension.add_device = Some(add_device);
    driver.dispatch[wdm::PNP] = dispatch;
}

/// The name under `\\.\` that `device` stands for.
pub fn name_of(device: Device) -> Option<String> {
    lock(&NAMED).get(&device).cloned()
}

fn create_device(driver: usize, name: Option<&Text>) -> Device {
    let mut device = 0;
    // SAFETY: `driver` is Wine's driver object.
    let status =
        unsafe { wdm::IoCreateDevice(driver, 0, name, FILE_DEVICE_UNKNOWN, 0, false, &mut device) };
    assert_eq!(Status(status), Status::SUCCESS, "Wine made no device");
    device
}

extern "system" fn add_device(driver: usize, physical: Device) -> i32 {
    let device = create_device(driver, None);
    // SAFETY: both devices are Wine's.
    let lower = unsafe { wdm::IoAttachDeviceToDeviceStack(device, physical) };
    lock(&STACKS).insert(device, Stack { driver, lower, model: machine().root_device() });
    Status::SUCCESS.0
}

extern "system" fn dispatch(device: Device, irp: Irp) -> i32 {
    let (stack, minor) = (lock(&STACKS)[&device], irp.location().minor);
    let event = match (minor, machine().is_present(stack.model)) {
        (START, _) => Some(Pnp::Add),
        (SURPRISE_REMOVAL, true) => Some(Pnp::SurpriseRemove),
        (REMOVE, true) => Some(Pnp::Remove),
        _ => None,
    };
    if let Some(event) = event {
        let status = machine().pnp_on(stack.model, event);
        log(format_args!("{event:?}: {status}"));
        mirror_names(stack.driver);
        if !status.is_success() {
            return irp.complete(status, &[]);
        }
    }
    let status = irp.pass_to(stack.lower);
    if minor == REMOVE {
        lock(&STACKS).remove(&device);
        // SAFETY: `add_device` made and attached the device, and nothing else names it now.
        unsafe {
            wdm::IoDetachDevice(stack.lower);
            wdm::IoDeleteDevice(device);
        }
    }
    status
}

/// Gives Wine the names that the machine has. Wine fails the files of a deleted device, where
/// Windows keeps them working, so only the link goes and the device stays.
fn mirror_names(driver: usize) {
    let (names, mut named) = (machine().device_names(), lock(&NAMED));
    for name in &names {
        if !named.values().any(|known| known == name) {
            let path = format!(r"\Device\{name}");
            named.insert(Text::with(&path, |path| create_device(driver, Some(path))), name.clone());
        }
    }
    for name in named.values() {
        Text::with(&format!(r"\??\{name}"), |link| match names.contains(name) {
            true => {
                Text::with(&format!(r"\Device\{name}"), |to| wdm::IoCreateSymbolicLink(link, to))
            }
            false => wdm::IoDeleteSymbolicLink(link),
        });
    }
}
