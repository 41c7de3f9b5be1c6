//! Everything at once, for `IBBUS_SOAK_SECONDS`. `cargo xtask soak` sets that.
//!
//! The run is cut into rounds. After each, all processes have exited and only the first device is
//! left. That one is never removed, so whatever it leaks adds up.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{env, thread};

use fastrand::Rng;
use ibal::roce::{Condition, Settings};
use ibal::{Faults, Guid, Instance, Strict};
use lower_hca::LowerHca;
use system_tests::{Bed, PATIENCE, address, eventually};
use testbed::net::{Interface, Network, Variety};
use testbed::{DeviceId, Pnp, Process, Status};

use crate::kernel_client::{self, Driver};
use crate::shared::Shared;
use crate::upper_filters::{self, Filter};
use crate::verbs_library::{self, Library, alone};
use crate::workloads::{self, ON_ANY_ADAPTER, Stage};
use crate::{network_direct2, roce};

const ROUNDS: u32 = 10;
const SHORTEST_ROUND: Duration = Duration::from_secs(1);
const WORKERS: u8 = 3;
/// How long a program waits for what the disturbances may have lost.
const GRACE: Duration = Duration::from_millis(300);
/// Outlasts the 40 s for which the driver remembers a finished RMPP transfer.
const SETTLING: Duration = Duration::from_secs(70);
/// What may be kept beyond the first round's memory: tables that have grown to their working size.
const SLACK: Memory = Memory { blocks: 32, bytes: 32 << 10 };

#[derive(Clone, Copy, Debug)]
struct Memory {
    blocks: u64,
    bytes: u64,
}

impl Memory {
    /// By the driver's tracker, which leaves out the spare headers of a checked build.
    fn now(observer: &Instance) -> Self {
        let sites = observer.allocation_sites().unwrap();
        Self {
            blocks: sites.iter().map(|site| site.blocks).sum(),
            bytes: sites.iter().map(|site| site.bytes).sum(),
        }
    }

    /// Waits out time-wait and other timers, and fails if that leaves more than `self` and the slack.
    fn settle(self, observer: &Instance, patience: Duration) -> Result<Self, Self> {
        let start = Instant::now();
        loop {
            let now = Self::now(observer);
            if now.blocks <= self.blocks + SLACK.blocks && now.bytes <= self.bytes + SLACK.bytes {
                return Ok(now);
            } else if start.elapsed() >= patience {
                return Err(now);
            }
            thread::sleep(Duration::from_millis(20));
        }
    }
}

struct Soak {
    observer: Instance,
    roce_adapter: Guid,
    first_adapter: Guid,
    lower: Arc<LowerHca>,
    /// The devices that come and go.
    devices: [DeviceId; 2],
    /// Processes that run workloads, and may be ended at any moment.
    programs: Mutex<BTreeMap<u8, Process>>,
    stop: AtomicBool,
    /// What has happened, and how often.
    tally: Mutex<BTreeMap<&'static str, u64>>,
    seed: AtomicU64,
    library: Library,
    bed: Bed,
    /// The other end of the RoCE port.
    peer: Bed,
}

/// Ends the round, also when an assertion fails.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

impl Soak {
    fn boot() -> Self {
        let (network, lower) = (Network::new(), LowerHca::new(1));
        let interface = Interface::on(&network, address(1), 24).mtu(9000);
        let bed = Bed::with(|it| {
            it.check_lock_order().interface(interface).socket_variety(Variety::seeded(1))
        });
        let (observer, peer) =
            (bed.instance(), Bed::on_network(&network, 2, |it| it.check_lock_order()));
        // Added now, it comes after the adapters that the other workloads take for the first.
        observer.set_roce(Some(&Settings::new(address(1)).unwrap())).unwrap();
        Self {
            roce_adapter: observer.port_of(address(1).into()).unwrap().adapter,
            first_adapter: observer.adapters().unwrap()[0],
            observer,
            devices: [bed.root_device(), bed.device(lower.clone())],
            lower,
            programs: Mutex::default(),
            stop: AtomicBool::new(false),
            tally: Mutex::default(),
            seed: AtomicU64::new(0),
            library: Library::load(&bed),
            bed,
            peer,
        }
    }

    fn count(&self, what: &'static str) {
        *self.tally.lock().unwrap().entry(what).or_default() += 1;
    }

    /// Any but the RoCE adapter.
    fn any_adapter(&self, random: &mut Rng) -> Guid {
        let mut adapters = self.observer.adapters().unwrap();
        adapters.retain(|&guid| guid != self.roce_adapter);
        random.choice(adapters).unwrap()
    }

    fn use_network(&self, patience: Duration) -> ibal::Result<()> {
        let (processes, start) = ([self.bed.process(), self.peer.process()], Instant::now());
        self.programs.lock().unwrap().insert(WORKERS, processes[0].clone());
        let ends = [(&processes[0], address(1)), (&processes[1], address(2))];
        let result = roce::exchange(ends, 1, &|| start.elapsed() > patience);
        processes.iter().for_each(|process| process.exit());
        result
    }

    fn disturb_network(&self, random: &mut Rng, pause: impl Fn(&mut Rng)) {
        let (network, rate) = (self.bed.network(), 5 * Faults::PERCENT);
        let kind = random.usize(..4);
        for is_over in [false, true] {
            match kind {
                0 => network.set_link(is_over),
                1 => network.set_mtu(if is_over { 9000 } else { 1500 }),
                2 => {
                    let mut settings = Settings::new(address(1)).unwrap();
                    settings.udp_send = !is_over;
                    self.observer.set_roce(Some(&settings)).unwrap();
                }
                _ => {
                    let rate = if is_over { 0 } else { rate };
                    let faults = Faults {
                        loss: rate,
                        duplication: rate,
                        reordering: rate,
                        ..Faults::default()
                    };
                    self.observer
                        .open_adapter(self.roce_adapter)
                        .unwrap()
                        .set_faults(faults)
                        .unwrap();
                }
            }
            pause(random);
        }
        self.count("network changes");
    }

    fn repeat(&self, mut step: impl FnMut(&mut Rng)) {
        let (_stop, mut random) =
            (StopOnDrop(&self.stop), Rng::with_seed(self.seed.fetch_add(1, Relaxed)));
        while !self.stop.load(Relaxed) {
            step(&mut random);
        }
    }

    fn run_program(&self, worker: u8, random: &mut Rng) {
        let (process, start) = (self.bed.process(), Instant::now());
        self.programs.lock().unwrap().insert(worker, process.clone());
        let (is_hopeless, (name, workload)) =
            (|| start.elapsed() > GRACE, *random.choice(ON_ANY_ADAPTER).unwrap());
        let stage = Stage::open(&process, self.any_adapter(random), worker, &is_hopeless);
        let result = stage.and_then(|stage| workload(&stage));
        self.count(if result.is_ok() { name } else { "programs cut short" });
        process.exit();
    }

    fn run_driver(&self, driver: &Driver, random: &mut Rng) {
        let (start, &(name, workload)) =
            (Instant::now(), random.choice(kernel_client::WORKLOADS).unwrap());
        let result = driver.run(workload, &|| start.elapsed() > GRACE);
        self.count(if result.is_ok() { name } else { "kernel clients cut short" });
    }

    fn run_filter(&self, filter: &Filter<'_>, random: &mut Rng) {
        let (start, &(name, workload)) =
            (Instant::now(), random.choice(upper_filters::WORKLOADS).unwrap());
        let result = workload(filter, &|| start.elapsed() > GRACE);
        self.count(if result.is_ok() { name } else { "filters cut short" });
    }

    fn use_network_direct(&self, patience: Duration) -> ibsoftnd::client::Result {
        let (process, start) = (self.bed.process(), Instant::now());
        let result = network_direct2::connect(&process, &|| start.elapsed() > patience);
        process.exit();
        result
    }

    fn use_library(&self, random: &mut Rng) {
        let (start, name) = (Instant::now(), random.choice(verbs_library::WORKLOADS).unwrap());
        let adapter = random.choice(self.observer.adapters().unwrap()).unwrap();
        let result = self.library.play(name, adapter, address(1), &|_| start.elapsed() > GRACE);
        self.count(result.map_or("C programs cut short", |()| name));
    }

    /// Threads race in one process until one of them closes its file or ends it.
    fn share_objects(&self, random: &mut Rng) {
        let shared = Shared::open(self.bed.process(), self.any_adapter(random));
        let (ended, ending) = (AtomicBool::new(false), random.usize(..2));
        let race = |mut random: Rng, steps| {
            for _ in (0..steps).take_while(|_| !ended.load(Relaxed)) {
                let worked = shared.step(&mut random);
                self.count(if worked { "shared verbs" } else { "shared verbs refused" });
            }
        };
        thread::scope(|scope| {
            for _ in 0..2 {
                let random = random.fork();
                scope.spawn(move || race(random, 1000));
            }
            let _ended = StopOnDrop(&ended);
            race(random.fork(), random.usize(..1000));
            match ending {
                0 => _ = shared.process.close(shared.file),
                _ => shared.process.exit(),
            }
        });
        shared.process.exit();
    }

    fn disturb(&self, random: &mut Rng) {
        let pause = |random: &mut Rng| thread::sleep(Duration::from_millis(random.u64(..40)));
        pause(random);
        let adapter = self.observer.open_adapter(self.any_adapter(random)).unwrap();
        let port = random.choice(adapter.query().unwrap().ports).unwrap().attr;
        let is_lower = adapter.guid() == self.lower.guid();
        match random.usize(..8) {
            0 => {
                for up in [false, true] {
                    match is_lower {
                        true => self.lower.set_link(port.number, up).unwrap(),
                        false => self.observer.set_link(port.guid, up).unwrap(),
                    }
                    pause(random);
                }
                self.count("port flaps");
            }
            1 if !is_lower => {
                let (seed, rate) = (random.u64(..1000), 5 * Faults::PERCENT);
                let delay = Duration::from_micros(random.u64(..2) * 300);
                let faults = Faults {
                    seed,
                    delay,
                    loss: rate,
                    duplication: rate,
                    reordering: rate,
                    ..Faults::default()
                };
                adapter.set_faults(faults).unwrap();
                pause(random);
                adapter.set_faults(Faults::default()).unwrap();
                self.count("lossy spells");
            }
            2 => {
                for level in [random.u32(..6), 1] {
                    self.observer.control_trace(Some(level), None).unwrap();
                    pause(random);
                }
                self.count("trace levels");
            }
            3 => {
                let victim = self.programs.lock().unwrap().remove(&random.u8(..=WORKERS));
                victim.inspect(|process| process.exit());
                self.count("kills");
            }
            4 if !is_lower => {
                let strict = Strict { seed: random.u64(..1000), hold: Strict::MIN_HOLD };
                adapter.set_strict(Some(strict)).unwrap();
                pause(random);
                adapter.set_strict(None).unwrap();
                self.count("strict spells");
            }
            5 => self.disturb_network(random, pause),
            _ => self.change_device(random),
        }
    }

    fn change_device(&self, random: &mut Rng) {
        use Pnp::{Add, CancelledRemove, Rebalance, Remove, Resume, Sleep, SurpriseRemove};
        let changes: [&[Pnp]; 5] =
            [&[Remove], &[SurpriseRemove], &[Rebalance], &[Sleep, Resume], &[CancelledRemove]];
        let device = random.choice(self.devices).unwrap();
        for &event in
            if self.bed.is_present(device) { random.choice(changes).unwrap() } else { &[Add] }
        {
            assert_eq!(self.bed.pnp_on(device, event), Status::SUCCESS, "{event:?}");
        }
        self.count("PnP sequences");
    }

    fn round(&self, driver: &mut Driver, filter: &mut Filter<'_>, length: Duration) {
        let end = Instant::now() + length;
        self.stop.store(false, Relaxed);
        thread::scope(|scope| {
            for worker in 0..WORKERS {
                scope.spawn(move || self.repeat(|random| self.run_program(worker, random)));
            }
            let driver = &mut *driver;
            scope.spawn(move || self.repeat(|random| self.run_driver(driver, random)));
            let filter = &mut *filter;
            scope.spawn(move || self.repeat(|random| self.run_filter(filter, random)));
            scope.spawn(|| {
                self.repeat(|_| {
                    let result = self.use_network_direct(GRACE);
                    self.count(result.map_or("NetworkDirect cut short", |()| "NetworkDirect"));
                })
            });
            scope.spawn(|| self.repeat(|random| self.use_library(random)));
            scope.spawn(|| self.repeat(|random| self.share_objects(random)));
            let outcome = |result: ibal::Result<()>| result.map_or("RoCE cut short", |()| "RoCE");
            scope.spawn(move || self.repeat(|_| self.count(outcome(self.use_network(GRACE)))));
            self.repeat(|random| {
                self.disturb(random);
                assert_eq!(self.bed.violations(), []);
                self.stop.fetch_or(Instant::now() > end, Relaxed);
            });
        });
        for device in self.devices.into_iter().filter(|&device| self.bed.is_present(device)) {
            assert_eq!(self.bed.pnp_on(device, Pnp::Remove), Status::SUCCESS);
        }
        self.check_health(driver, filter);
    }

    /// Every workload must work again, now that nothing disturbs it.
    fn check_health(&self, driver: &Driver, filter: &Filter<'_>) {
        let adapter = self.observer.open_adapter(self.first_adapter).unwrap();
        eventually("the ports are active", || workloads::is_up(&adapter));
        let is_up =
            || self.observer.roce().unwrap().is_some_and(|it| it.condition == Condition::Up);
        eventually("the RoCE port is up", is_up);
        self.use_network(PATIENCE)
            .unwrap_or_else(|error| panic!("RoCE fails after a round: {error}"));
        for (worker, &(name, workload)) in (0..WORKERS).cycle().zip(ON_ANY_ADAPTER) {
            let (process, start) = (self.bed.process(), Instant::now());
            let is_hopeless = || start.elapsed() > PATIENCE;
            let stage = Stage::open(&process, self.first_adapter, worker, &is_hopeless).unwrap();
            workload(&stage).unwrap_or_else(|error| panic!("{name} fails after a round: {error}"));
            drop(stage);
            process.exit();
        }
        for &(name, workload) in kernel_client::WORKLOADS {
            let start = Instant::now();
            let result = driver.run(workload, &|| start.elapsed() > PATIENCE);
            assert_eq!(result, Ok(()), "{name} fails after a round");
        }
        for &(name, workload) in upper_filters::WORKLOADS {
            let start = Instant::now();
            let result = workload(filter, &|| start.elapsed() > PATIENCE);
            assert_eq!(result, Ok(()), "{name} fails after a round");
        }
        self.use_network_direct(PATIENCE)
            .unwrap_or_else(|error| panic!("NetworkDirect fails after a round: {error}"));
        for name in ["start"].into_iter().chain(verbs_library::WORKLOADS) {
            self.library.succeed(name, self.first_adapter, address(1));
        }
    }
}

#[test]
fn memory_stays_flat_with_everything_at_once() {
    alone("soak::memory_stays_flat_with_everything_at_once", soak);
}

fn soak() {
    let seconds = env::var("IBBUS_SOAK_SECONDS").map_or(2, |text| text.parse().unwrap());
    let (soak, total) = (Soak::boot(), Duration::from_secs(seconds));
    let (mut driver, mut filter) = (Driver::attach(&soak.bed), Filter::attach(&soak.bed));
    soak.check_health(&driver, &filter);
    let (baseline, length) = (Memory::now(&soak.observer), SHORTEST_ROUND.max(total / ROUNDS));
    let library = soak.library.usage(&soak.observer);
    println!("before: {baseline:?}, and the C library's {library:?}");
    for round in 1..=total.as_nanos().div_ceil(length.as_nanos()) {
        soak.round(&mut driver, &mut filter, length);
        let usage = soak.library.settle(&soak.observer, library);
        match baseline.settle(&soak.observer, SETTLING) {
            Ok(memory) => println!("after round {round}: {memory:?}, {usage:?}"),
            Err(memory) => {
                let ibctl = ibtools::ibctl::Script::parse(["leaks"]).unwrap();
                ibctl.run(&soak.observer, &mut std::io::stdout()).unwrap();
                panic!("memory has grown from {baseline:?} to {memory:?}");
            }
        }
    }
    let tally = soak.tally.lock().unwrap();
    tally.iter().for_each(|(what, count)| println!("{count:>10} {what}"));
    println!("{:>10} allocations", soak.bed.counters().allocations);
}

#[test]
fn memory_that_is_kept_is_noticed() {
    let bed = Bed::boot();
    let observer = bed.instance();
    let (adapter, baseline) = (observer.first_adapter().unwrap(), Memory::now(&observer));
    let kept = Vec::from_iter((0..SLACK.blocks).map(|_| adapter.alloc_pd().unwrap()));
    assert!(baseline.settle(&observer, Duration::ZERO).is_err());
    drop(kept);
    baseline.settle(&observer, PATIENCE).unwrap();
}
