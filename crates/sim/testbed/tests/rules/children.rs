//! Child lists, interfaces, and a second driver on a child.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use testbed::native::{Cpu, InterfaceQuery};
use testbed::{Config, Machine, Pnp, Rule, Status};

use crate::planted::*;

const PRESENT: &str = "WdfChildListAddOrUpdateChildDescriptionAsPresent";
const MISSING: &str = "WdfChildListUpdateChildDescriptionAsMissing";
const GUID: [u64; 2] = [1, 2];

fn say(cpu: Cpu<'_>, who: &'static str, what: &'static str) -> u64 {
    cpu.routine(move |cpu, _| cpu.call("DbgPrint", &[c_string(&format!("{who}-{what} "))]))
}

/// Creates a device that prints when it enters and leaves D0, and when it is removed by surprise.
fn talking_device(cpu: Cpu<'_>, who: &'static str, init: u64) -> Step<u64> {
    let mut callbacks = [0; 18];
    callbacks[..4].copy_from_slice(&[144, say(cpu, who, "up"), 0, say(cpu, who, "down")]);
    callbacks[12] = say(cpu, who, "surprise");
    cpu.call("WdfDeviceInitSetPnpPowerEventCallbacks", &[init, memory(&callbacks)])?;
    create(cpu, "WdfDeviceCreate", &[memory(&[init]), 0])
}

/// A bus whose child number `n` has the instance ID `ids[n]`, and exports version 2 of an interface.
struct Bus {
    machine: Machine,
    list: Arc<AtomicU64>,
}

impl Bus {
    fn boot(ids: &'static [&'static str], configure: impl FnOnce(Config) -> Config) -> Self {
        let list = Arc::new(AtomicU64::new(0));
        let shared = Arc::clone(&list);
        let config = driver(move |cpu, _, init| {
            let create_child = cpu.routine(|cpu, arguments| {
                let (number, init) = (cpu.read::<u32>(arguments.get(1) + 4)?, arguments.get(2));
                cpu.call("WdfPdoInitAssignDeviceID", &[init, unicode(r"BUS\Child")])?;
                cpu.call("WdfPdoInitAddHardwareID", &[init, unicode(r"BUS\Child")])?;
                cpu.call("WdfPdoInitAssignInstanceID", &[init, unicode(ids[number as usize])])?;
                cpu.call(
                    "WdfPdoInitAddDeviceText",
                    &[init, unicode("A child"), unicode("Here"), 0x409],
                )?;
                let child = create(
                    cpu,
                    "WdfDeviceCreate",
                    &[memory(&[init]), attributes(say(cpu, "child", "gone"), 0)],
                )?;
                let interface =
                    memory(&[40 | 2 << 16, 0, say(cpu, "interface", "taken"), 1, 0x1234]);
                cpu.call(
                    "WdfDeviceAddQueryInterface",
                    &[child, memory(&[48, interface, memory(&GUID), 0, 0, 0])],
                )
            });
            let config = memory(&[96 | 8 << 32, 0, create_child, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
            cpu.call("WdfFdoInitSetDefaultChildListConfig", &[init, config, 0])?;
            shared.store(
                cpu.call("WdfFdoGetDefaultChildList", &[talking_device(cpu, "bus", init)?])?,
                SeqCst,
            );
            Ok(0)
        });
        Self { machine: boot(configure(config)), list }
    }

    fn mark(&self, how: &str, number: u64) -> Status {
        let arguments = [self.list.load(SeqCst), memory(&[8 | number << 32]), 0];
        let status = self.machine.system().run(|cpu| cpu.call(how, &arguments));
        self.machine.children();
        Status(status.unwrap() as i32)
    }
}

#[test]
fn children_are_added_kept_and_removed() {
    let bus = Bus::boot(&["a", "b"], |config| config);
    assert_eq!(
        [0, 1, 1].map(|number| bus.mark(PRESENT, number)),
        [Status::SUCCESS, Status::SUCCESS, Status::OBJECT_NAME_EXISTS]
    );
    let before = bus.machine.children();
    assert_eq!((before[0].instance_id.as_str(), before[0].description.as_str()), ("a", "A child"));
    assert_eq!(
        [0, 0].map(|number| bus.mark(MISSING, number)),
        [Status::SUCCESS, Status::NO_SUCH_DEVICE]
    );
    bus.machine.pnp(Pnp::Sleep);
    assert_eq!((&bus.machine.children()[..], bus.machine.can_unload()), (&before[1..], false));
    bus.machine.pnp(Pnp::Remove);
    assert_eq!((bus.machine.children(), bus.machine.can_unload()), (vec![], true));
    assert_clean(bus.machine.shutdown());
}

#[test]
fn bad_and_duplicate_ids_are_named() {
    for (second, words) in [(1, "two children"), (2, "not a valid ID"), (3, "malformed")] {
        let bus = Bus::boot(&["a", "A", "a b", r"a\b"], |config| config);
        bus.mark(PRESENT, 0);
        bus.mark(PRESENT, second);
        assert_broke(bus.machine.shutdown(), Rule::PnpId, words);
    }
}

#[test]
fn an_interface_is_given_for_its_size_and_version_or_greater() {
    let bus = Bus::boot(&["a"], |config| config);
    bus.mark(PRESENT, 0);
    let (serial, interface) = (bus.machine.children()[0].serial, zeroed(5));
    bus.machine.system().run(|cpu| {
        let guid = cpu.read(memory(&GUID))?;
        let query = |guid, size, version| {
            cpu.query_child(
                serial,
                &InterfaceQuery { guid, interface, size, version, specific_data: 0 },
            )
        };
        assert_eq!(query([0; 16], 40, 2)?, Status::NOT_SUPPORTED);
        assert_eq!([query(guid, 39, 2)?, query(guid, 40, 1)?], [Status::INVALID_BUFFER_SIZE; 2]);
        assert_eq!((query(guid, 40, 3)?, cpu.read(interface + 32)?), (Status::SUCCESS, 0x1234u64));
        Ok(())
    });
    assert_eq!(bus.machine.debugger_output(), "bus-up interface-taken ");
}

#[test]
fn a_childs_driver_comes_up_after_the_bus_and_goes_down_before_it() {
    let client = framework_driver(|cpu, _, init| {
        let device = talking_device(cpu, "client", init)?;
        cpu.call("WdfFdoQueryForInterface", &[device, memory(&GUID), zeroed(5), 40, 2, 0])
    });
    let bus = Bus::boot(&["a"], |config| config.child_driver(r"bus\child", client));
    let mut heard = bus.machine.debugger_output().len();
    let mut expect = |status: Status, words: &str| {
        let output = bus.machine.debugger_output();
        assert_eq!((status, output[heard..].trim_end()), (Status::SUCCESS, words));
        heard = output.len();
    };
    expect(bus.mark(PRESENT, 0), "interface-taken client-up");
    expect(bus.machine.pnp(Pnp::Sleep), "client-down bus-down");
    expect(bus.machine.pnp(Pnp::Resume), "bus-up client-up");
    expect(bus.machine.pnp(Pnp::Rebalance), "client-down bus-down bus-up client-up");
    expect(bus.mark(MISSING, 0), "client-surprise client-down child-gone");
    expect(bus.mark(PRESENT, 0), "interface-taken client-up");
    expect(
        bus.machine.pnp(Pnp::SurpriseRemove),
        "client-surprise bus-surprise client-down bus-down child-gone",
    );
    assert_clean(bus.machine.shutdown());
}
