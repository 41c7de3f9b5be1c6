//! A machine with the driver loaded.

use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Arc;

use ibal::diagnostics::ObjectType;
use ibal::{Instance, LinkState};
use lower_hca::LowerHca;
use testbed::{Account, Config, Machine, Pnp, Process};

use crate::{Client, Node, eventually};

/// The driver under test.
pub fn driver_path() -> PathBuf {
    std::env::var_os("IBBUS_SYS")
        .expect("set IBBUS_SYS to the driver to test, or run `cargo xtask test`")
        .into()
}

/// Runs a test of the verbs once on each kind of adapter, which has two active ports.
pub fn on_each_adapter(test: impl Fn(&Bed)) {
    let kinds: &[(&str, Boot)] =
        &[("the software adapter", Bed::boot), ("a lower driver", Bed::filter)];
    for (name, boot) in kinds {
        println!("on {name}");
        test(&boot());
    }
}

type Boot = fn() -> Bed;

/// A booted machine. Declare it first, so that it is dropped last.
pub struct Bed(Machine, Option<Arc<LowerHca>>);

impl Bed {
    /// Boots with the default settings: one software adapter with two ports.
    pub fn boot() -> Self {
        Self::with(|config| config)
    }

    /// Boots with registry values or other settings.
    pub fn with(configure: impl FnOnce(Config) -> Config) -> Self {
        Self(
            Machine::boot(&configure(Config::new(driver_path())))
                .unwrap_or_else(|error| panic!("no boot: {error}")),
            None,
        )
    }

    /// Boots as the upper filter of one adapter's driver, with no software adapter.
    pub fn filter() -> Self {
        let (mut bed, hca) = (Self::with(Config::without_device), LowerHca::new(0));
        assert_eq!(bed.pnp_on(bed.device(hca.clone()), Pnp::Add), testbed::Status::SUCCESS);
        bed.1 = Some(hca);
        bed
    }

    /// A new process of an administrator.
    pub fn process(&self) -> Process {
        self.spawn(Account::Administrator)
    }

    /// The library, in a new process.
    pub fn instance(&self) -> Instance {
        Instance::open_in(&self.process()).unwrap()
    }

    /// Raw ioctls, from a new process.
    pub fn client(&self) -> Client {
        Client::open(self.process())
    }

    /// The first and the last port of the machine, each in a process of its own.
    pub fn nodes(&self) -> (Node, Node) {
        (Node::first(self.instance()), Node::last(self.instance()))
    }

    /// How many objects of a type exist, in all processes.
    pub fn count(&self, object_type: ObjectType) -> usize {
        let objects = self.instance().objects().unwrap();
        objects.iter().filter(|object| object.object_type == object_type.to_raw()).count()
    }

    /// Unplugs or plugs in a port, and waits until it is down or active.
    pub fn set_link(&self, node: &Node, up: bool) {
        match &self.1 {
            Some(hca) => hca.set_link(node.port.attr.number, up).unwrap(),
            None => self.instance().set_link(node.port.attr.guid, up).unwrap(),
        }
        let state = if up { LinkState::Active } else { LinkState::Down };
        eventually("the port has changed", || {
            node.adapter.port(node.port.attr.number).unwrap().attr.link_state == state
        });
    }
}

impl Deref for Bed {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.0
    }
}

impl Drop for Bed {
    fn drop(&mut self) {
        let report = self.shutdown();
        if !report.is_clean() || std::thread::panicking() {
            let output = self.debugger_output();
            let lines: Vec<_> = output.lines().collect();
            println!(
                "--- the debugger's last lines\n{}\n--- the testbed's report\n{report}",
                lines[lines.len().saturating_sub(30)..].join("\n")
            );
            assert!(std::thread::panicking(), "the unload was not clean");
        }
    }
}
