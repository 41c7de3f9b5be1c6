//! PnP and power sequences, filters and the registry.

use std::sync::{Arc, Mutex};

use testbed::native::{Cpu, LowerDevice, LowerEvent};
use testbed::{Config, DeviceId, Machine, Pnp, Rule, SpecialFile, Status};

use crate::planted::*;

/// In the order of `WDF_PNPPOWER_EVENT_CALLBACKS`.
const CALLBACKS: [&str; 14] = [
    "entry",
    "post",
    "exit",
    "pre",
    "prepare",
    "release",
    "cleanup",
    "flush",
    "init",
    "suspend",
    "restart",
    "surprise",
    "query-remove",
    "query-stop",
];

/// Logs what the driver and the device below it hear, and fails one chosen callback.
#[derive(Default)]
struct Log {
    calls: Mutex<Vec<String>>,
    failing: Mutex<&'static str>,
    /// In place of `UNSUCCESSFUL`.
    failure: Mutex<Option<Status>>,
}

impl Log {
    fn hear(&self, name: &str, detail: String) -> Status {
        self.calls.lock().unwrap().push(format!("{name}{detail}"));
        let failure = self.failure.lock().unwrap().unwrap_or(Status::UNSUCCESSFUL);
        if *self.failing.lock().unwrap() == name { failure } else { Status::SUCCESS }
    }
}

impl LowerDevice for Log {
    fn hardware_ids(&self) -> Vec<String> {
        vec![r"PCI\Test".into()]
    }

    fn notify(&self, _: Cpu<'_>, event: LowerEvent) -> Step<Status> {
        Ok(self.hear(&format!("{event:?}"), String::new()))
    }

    fn ioctl(&self, _: u32) -> Status {
        Status::SUCCESS
    }
}

struct Rig {
    machine: Machine,
    device: DeviceId,
    log: Arc<Log>,
}

impl Rig {
    fn new(filter: bool) -> Self {
        let log = Arc::new(Log::default());
        let shared = Arc::clone(&log);
        let config = driver(move |cpu, _, init| {
            let callback = |name: &'static str| {
                let log = Arc::clone(&shared);
                cpu.routine(move |_, arguments| {
                    let state =
                        ["entry", "exit"].contains(&name).then(|| arguments.get(1).to_string());
                    Ok(code(log.hear(name, state.unwrap_or_default())))
                })
            };
            let table: Vec<_> =
                [144].into_iter().chain(CALLBACKS.map(callback)).chain([0; 3]).collect();
            cpu.call("WdfDeviceInitSetPnpPowerEventCallbacks", &[init, memory(&table)])?;
            if filter {
                cpu.call("WdfFdoInitSetFilter", &[init])?;
            }
            create(cpu, "WdfDeviceCreate", &[memory(&[init]), attributes(callback("dispose"), 0)])?;
            Ok(code(shared.hear("add", String::new())))
        });
        let machine = boot(config.without_device());
        Self { device: machine.device(log.clone()), machine, log }
    }

    /// Plays `event` with `failing` failing, and checks what is heard. D3 is 4, and D3Final is 5.
    #[track_caller]
    fn expect(&self, event: Pnp, failing: &'static str, heard: &str) -> Status {
        *self.log.failing.lock().unwrap() = failing;
        let status = self.machine.pnp_on(self.device, event);
        assert_eq!(std::mem::take(&mut *self.log.calls.lock().unwrap()).join(" "), heard);
        status
    }

    fn start(&self) {
        assert_eq!(
            self.expect(Pnp::Add, "", "add Start prepare entry5 post init"),
            Status::SUCCESS
        );
    }
}

#[test]
fn sequences_follow_the_frameworks_state_machines() {
    let rig = Rig::new(false);
    rig.start();
    assert_eq!(rig.expect(Pnp::Add, "", ""), Status::INVALID_DEVICE_STATE);
    assert_eq!(rig.expect(Pnp::Resume, "", ""), Status::INVALID_DEVICE_STATE);
    rig.expect(Pnp::Sleep, "", "suspend pre exit4 PowerDown");
    rig.expect(Pnp::Resume, "", "PowerUp entry4 post restart");
    rig.expect(
        Pnp::Rebalance,
        "",
        "query-stop suspend pre exit5 release Stop Start prepare entry5 post restart",
    );
    rig.expect(Pnp::CancelledRemove, "", "query-remove");
    assert_eq!(rig.expect(Pnp::Remove, "query-remove", "query-remove"), Status::UNSUCCESSFUL);
    rig.expect(
        Pnp::Remove,
        "",
        "query-remove suspend pre exit5 release flush cleanup dispose Remove",
    );
    assert_eq!(rig.expect(Pnp::Remove, "", ""), Status::NO_SUCH_DEVICE);
    rig.start();
    rig.expect(
        Pnp::SurpriseRemove,
        "",
        "Unplugged surprise suspend pre exit5 release flush cleanup dispose Remove",
    );
    rig.start();
    rig.expect(Pnp::Hibernate, "", "suspend pre exit4 PowerDown");
    rig.expect(Pnp::SurpriseRemove, "", "Unplugged surprise release flush cleanup dispose Remove");
    assert_clean(rig.machine.shutdown());
}

#[test]
fn a_failed_step_is_not_undone_but_hardware_is_always_released() {
    let rig = Rig::new(false);
    for (failing, heard) in [
        ("add", "add dispose"),
        ("Start", "add Start dispose Remove"),
        ("prepare", "add Start prepare release dispose Remove"),
        ("entry", "add Start prepare entry5 release dispose Remove"),
        ("post", "add Start prepare entry5 post exit5 release dispose Remove"),
        (
            "init",
            "add Start prepare entry5 post init pre exit5 release flush cleanup dispose Remove",
        ),
    ] {
        assert_eq!(rig.expect(Pnp::Add, failing, heard), Status::UNSUCCESSFUL);
    }
    rig.start();
    rig.expect(Pnp::Sleep, "", "suspend pre exit4 PowerDown");
    rig.expect(
        Pnp::Resume,
        "entry",
        "PowerUp entry4 release flush surprise cleanup dispose Remove",
    );
    assert!(!rig.machine.is_present(rig.device));
    assert_clean(rig.machine.shutdown());
}

#[test]
fn only_a_filter_passes_requests_down_or_fails_without_harm() {
    for (filter, status) in [(false, Status::INVALID_DEVICE_REQUEST), (true, Status::SUCCESS)] {
        let rig = Rig::new(filter);
        rig.start();
        assert_eq!(rig.machine.stack_ioctl(rig.device, 4), status);
    }
    assert_eq!(Rig::new(true).expect(Pnp::Add, "add", "add dispose Start"), Status::SUCCESS);
}

#[test]
fn no_callback_may_fail_as_not_supported() {
    let rig = Rig::new(false);
    rig.start();
    *rig.log.failure.lock().unwrap() = Some(Status::NOT_SUPPORTED);
    rig.expect(Pnp::Remove, "query-remove", "query-remove");
    assert_broke(rig.machine.shutdown(), Rule::Parameter, "nobody handles");
}

#[test]
fn only_a_filter_gets_a_paging_file_without_asking() {
    let place = |filter, file| {
        let rig = Rig::new(filter);
        rig.start();
        (rig.expect(Pnp::Place(file), "", ""), rig.machine.shutdown())
    };
    assert_eq!(place(false, SpecialFile::Paging).0, Status::NOT_IMPLEMENTED);
    assert_clean(place(true, SpecialFile::Boot).1);
    assert_broke(place(true, SpecialFile::Paging).1, Rule::Unmodelled, "paged in");
}

#[test]
fn a_control_device_that_is_never_deleted_keeps_the_driver_loaded() {
    let config = |create_it: bool| {
        driver(move |cpu, driver, _| {
            let init = cpu.call("WdfControlDeviceInitAllocate", &[driver, unicode("D:P")])?;
            cpu.call("WdfDeviceInitAssignName", &[init, unicode(r"\Device\kept")])?;
            if create_it {
                create(cpu, "WdfDeviceCreate", &[memory(&[init]), 0]).map(|_| 0)
            } else {
                Ok(0)
            }
        })
    };
    assert_broke(boot(config(true)).shutdown(), Rule::Leak, "never unload");
    assert_broke(boot(config(false)).shutdown(), Rule::Leak, "WDFDEVICE_INIT");
}

#[test]
fn registry_values_have_any_type_and_names_any_case() {
    let reader = driver(|cpu, driver, _| {
        let parameters = create(cpu, "WdfDriverOpenParametersRegistryKey", &[driver, 1, 0])?;
        let key = create(cpu, "WdfRegistryOpenKey", &[parameters, unicode("SUB"), 1, 0])?;
        let result = zeroed(3);
        let query = |key, size| {
            cpu.call(
                "WdfRegistryQueryValue",
                &[key, unicode("name"), size, result, result + 8, result + 16],
            )
        };
        assert_eq!(query(parameters, 8)?, code(Status::OBJECT_NAME_NOT_FOUND));
        assert_eq!(
            (query(key, 2)?, cpu.read(result)?),
            (code(Status::BUFFER_OVERFLOW), [0u64, 3, 99])
        );
        assert_eq!((query(key, 8)?, cpu.read(result)?), (0, [0x03_0201u64, 3, 99]));
        cpu.call("WdfRegistryClose", &[key])
    });
    assert_clean(boot(reader.value(r"Sub\Name", 99, &[1, 2, 3])).shutdown());
}

#[test]
fn a_registry_key_has_either_a_parent_or_a_full_path() {
    let reader = driver(|cpu, driver, _| {
        let parameters = create(cpu, "WdfDriverOpenParametersRegistryKey", &[driver, 1, 0])?;
        for (parent, name, status) in [
            (0, r"\REGISTRY\Machine\Other", Status::SUCCESS),
            (0, r"\Registry\Machine\Missing", Status::OBJECT_NAME_NOT_FOUND),
            (0, r"Registry\Machine\Other", Status::OBJECT_PATH_SYNTAX_BAD),
            (parameters, r"\Registry\Machine\Other", Status::OBJECT_PATH_SYNTAX_BAD),
        ] {
            let opened = cpu.call("WdfRegistryOpenKey", &[parent, unicode(name), 1, 0, zeroed(1)]);
            assert_eq!(opened?, code(status), "{name}");
        }
        Ok(0)
    });
    assert_clean(boot(reader.dword(r"\Registry\Machine\Other\Name", 1)).shutdown());
}

#[test]
fn a_failed_entry_point_still_gets_its_leaks_reported() {
    let config = Config::new(testbed::Driver::native(|cpu, _| {
        cpu.call("ExAllocatePool2", &[NON_PAGED, 8, TAG]).map(|_| code(Status::UNSUCCESSFUL))
    }));
    let Err(testbed::BootError::Start { status, report, .. }) = Machine::boot(&config) else {
        panic!("it booted")
    };
    assert_eq!(status, Status::UNSUCCESSFUL);
    assert_broke(report, Rule::Leak, "'Test'");
}
