//! A machine with the driver loaded.

use std::net::Ipv4Addr;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ibal::diagnostics::ObjectType;
use ibal::roce::Condition;
use ibal::{Faults, Instance, LinkState, Status, Strict};
use lower_hca::LowerHca;
use testbed::net::{Interface, Network, Variety};
use testbed::{Account, Config, Machine, Pnp, Process};

use crate::{Capture, Client, GLANCE, Node, eventually, status_of};

/// The driver under test.
pub fn driver_path() -> PathBuf {
    std::env::var_os("IBBUS_SYS")
        .expect("set IBBUS_SYS to the driver to test, or run `cargo xtask test`")
        .into()
}

/// A name for a test's file in `folder`. The tests of the two drivers run at the same time, so each has its own.
pub fn scratch(folder: &str, name: &str) -> PathBuf {
    let package = driver_path().parent().and_then(Path::file_name).unwrap_or_default().to_owned();
    let folder = Path::new(folder).join(package);
    std::fs::create_dir_all(&folder).unwrap();
    folder.join(name)
}

/// Two active ports, and what carries its packets.
struct BackEnd {
    name: &'static str,
    boot: fn() -> Bed,
    /// Whether its ports are those of the in-memory fabric.
    in_memory: bool,
}

const BACK_ENDS: &[BackEnd] = &[
    BackEnd { name: "the software adapter", boot: Bed::boot, in_memory: true },
    BackEnd { name: "the software adapter in strict mode", boot: Bed::strict, in_memory: true },
    BackEnd { name: "a lower driver", boot: Bed::filter, in_memory: true },
    BackEnd { name: "a lower driver on a slow wire", boot: Bed::on_slow_wire, in_memory: false },
];

const ROCE: BackEnd = BackEnd { name: "two machines over RoCE", boot: Bed::pair, in_memory: false };

/// Runs a test of the verbs once on each back end.
///
/// The test may assume only that packets from one QP to another keep their order, unless it injects faults. They
/// may still be on their way when a post returns.
pub fn on_each_adapter(test: impl Fn(&Bed)) {
    run_on(BACK_ENDS.iter().chain([&ROCE]), test);
}

/// Likewise, for a test that needs LIDs, a port's agents, or one adapter with two ports.
pub fn on_infiniband(test: impl Fn(&Bed)) {
    run_on(BACK_ENDS.iter(), test);
}

/// Runs a test of something that only the in-memory fabric guarantees, on the back ends that use it.
pub fn on_in_memory_fabric(test: impl Fn(&Bed)) {
    run_on(BACK_ENDS.iter().filter(|back_end| back_end.in_memory), test);
}

/// The address of a machine on a test's network.
pub const fn address(host: u8) -> Ipv4Addr {
    Ipv4Addr::new(10, 0, 0, host)
}

fn run_on(back_ends: impl Iterator<Item = &'static BackEnd>, test: impl Fn(&Bed)) {
    for back_end in back_ends {
        println!("on {}", back_end.name);
        test(&(back_end.boot)());
    }
}

/// A booted machine. Declare it first, so that it is dropped last.
pub struct Bed {
    machine: Machine,
    lower: Option<Arc<LowerHca>>,
    /// A second machine, which has the other port.
    peer: Option<Box<Self>>,
    /// The shortest local ACK timeout with which seven retries outlast any delay of this back end. Tests that lose
    /// packets use it, so that they recover quickly and never run out of retries.
    pub short_ack_timeout: u8,
}

impl Bed {
    /// Boots with the default settings: one software adapter with two ports.
    pub fn boot() -> Self {
        Self::with(|config| config)
    }

    /// As [`Self::boot`], in strict mode with a short hold.
    pub fn strict() -> Self {
        let bed = Self::boot();
        bed.set_strict(Some(Strict { seed: 1, hold: Strict::MIN_HOLD }));
        bed
    }

    /// Boots with registry values or other settings. Unless those say otherwise, nothing sweeps for I/O units, since
    /// tests count packets and calls.
    pub fn with(configure: impl FnOnce(Config) -> Config) -> Self {
        let config = Config::new(driver_path()).dword("IocPollInterval", 0);
        let machine =
            Machine::boot(&configure(config)).unwrap_or_else(|error| panic!("no boot: {error}"));
        Self { machine, lower: None, peer: None, short_ack_timeout: 10 }
    }

    /// Boots with a RoCE port on [`address`]`(host)`, whose sockets do all that Winsock may.
    pub fn on_network(
        network: &Network,
        host: u8,
        configure: impl FnOnce(Config) -> Config,
    ) -> Self {
        let mut bed = Self::with(|config| {
            let config = config.interface(Interface::on(network, address(host), 24).mtu(9000));
            let config = config.socket_variety(Variety::seeded(host.into()));
            configure(config.string("RoceAddress", &address(host).to_string()))
        });
        let instance = bed.instance();
        // The start waits for the port's thread only so long.
        eventually("the port has been tried", || {
            instance.roce().unwrap().is_none_or(|it| it.condition != Condition::Starting)
        });
        bed.short_ack_timeout = 15;
        bed
    }

    /// Two such machines.
    pub fn pair() -> Self {
        let network = Network::new();
        let mut bed = Self::on_network(&network, 1, |config| config);
        bed.peer = Some(Box::new(Self::on_network(&network, 2, |config| config)));
        bed
    }

    /// How many ioctls the machine gets during `work`.
    pub fn ioctls_during(&self, work: impl FnOnce()) -> u64 {
        // The library's threads send their first requests in their own time.
        let mut before = 0;
        eventually("the library is idle", || {
            before = self.counters().ioctls;
            std::thread::sleep(GLANCE);
            self.counters().ioctls == before
        });
        work();
        self.counters().ioctls - before
    }

    /// The machine of the second of [`Self::nodes`].
    pub fn far(&self) -> &Self {
        self.peer.as_deref().unwrap_or(self)
    }

    /// Boots as the upper filter of one adapter's driver, with no software adapter.
    pub fn filter() -> Self {
        Self::over(LowerHca::new(0))
    }

    /// As [`Self::filter`], and the adapter's packets travel as bytes, late, on another thread.
    pub fn on_slow_wire() -> Self {
        let mut bed = Self::over(LowerHca::on_slow_wire(0));
        bed.short_ack_timeout = 12;
        bed
    }

    /// The adapter's driver, if this one is a filter.
    pub fn lower(&self) -> Option<&LowerHca> {
        self.lower.as_deref()
    }

    fn over(hca: Arc<LowerHca>) -> Self {
        let mut bed = Self::with(Config::without_device);
        assert_eq!(bed.pnp_on(bed.device(hca.clone()), Pnp::Add), testbed::Status::SUCCESS);
        bed.lower = Some(hca);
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

    /// The first and the last port of the machine, or the RoCE ports of a pair, each in a process of its own.
    pub fn nodes(&self) -> (Node, Node) {
        let far = self.peer.as_ref().map(|peer| Node::first(peer.instance()));
        (Node::first(self.instance()), far.unwrap_or_else(|| Node::last(self.instance())))
    }

    /// How many objects of a type exist, in all processes.
    pub fn count(&self, object_type: ObjectType) -> usize {
        let objects = self.instance().objects().unwrap();
        objects.iter().filter(|object| object.object_type == object_type.to_raw()).count()
    }

    /// Unplugs or plugs in a port, and waits until it is down or active.
    pub fn set_link(&self, node: &Node, up: bool) {
        match &self.lower {
            Some(hca) => hca.set_link(node.port.attr.number, up).unwrap(),
            None => node.instance.set_link(node.port.attr.guid, up).unwrap(),
        }
        let state = if up { LinkState::Active } else { LinkState::Down };
        eventually("the port has changed", || node.port_attr().link_state == state);
    }

    /// Replaces the faults that every packet meets.
    pub fn set_faults(&self, faults: Faults) -> Result<(), Status> {
        match &self.lower {
            Some(hca) => hca.set_faults(faults),
            None => [self].into_iter().chain(self.peer.as_deref()).try_for_each(|bed| {
                status_of(bed.instance().first_adapter().unwrap().set_faults(faults))
            }),
        }
    }

    /// Switches the software adapter's strict mode.
    pub fn set_strict(&self, strict: Option<Strict>) {
        self.instance().first_adapter().unwrap().set_strict(strict).unwrap();
    }

    /// Waits until the debugger has shown a line that ends with `text`, and gives how many such lines it has shown.
    #[track_caller]
    pub fn await_line(&self, text: &str) -> usize {
        let count = || self.debugger_output().lines().filter(|line| line.ends_with(text)).count();
        eventually(&format!("the trace has {text:?}"), || count() != 0);
        count()
    }

    /// Records every packet until the result is dropped.
    pub fn capture(&self) -> Result<Capture, Status> {
        match &self.lower {
            Some(hca) => hca.capture().map(Capture::Lower),
            None => {
                status_of(self.instance().first_adapter().unwrap().capture()).map(Capture::Driver)
            }
        }
    }
}

impl Deref for Bed {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.machine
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
