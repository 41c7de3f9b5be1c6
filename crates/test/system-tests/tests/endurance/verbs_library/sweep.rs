//! Fails each fallible call that the library brings about in the driver, one at a time.
//!
//! The method is that of [`crate::sweep`]. But the library sends one ioctl from many places, so a site here is also a thread,
//! and on the program's thread a line of `programs.c` and the number of times that the line has met the call before.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use ibal::diagnostics::ObjectType;
use ibal::{Guid, Instance};
use lower_hca::LowerHca;
use system_tests::{Bed, PATIENCE, address, eventually};
use testbed::net::Network;
use testbed::{FallibleCall, Pnp, Status};

use super::{LINE, Library, PROGRAM, THREADS, WORKLOADS, alone, is_among};
use crate::workloads;

/// How long a run waits for a packet that its failure may have lost.
const GRACE: Duration = Duration::from_millis(20);
/// A line that polls meets its calls any number of times.
const MAX_REPEATS: u32 = 8;
/// The tables never grow, since that would count as the library's memory.
const MAX_SITES: usize = 1 << 14;

struct State {
    failed: HashSet<u64>,
    /// How often this run has met each call.
    met: HashMap<u64, u32>,
    is_armed: bool,
    /// When this run's failure was, and whether on one of the library's own threads.
    struck: Option<(Instant, bool)>,
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

impl State {
    fn fails(&mut self, call: &FallibleCall) -> bool {
        let (thread, is_program) = (thread::current(), is_among(&[PROGRAM]));
        let line = is_program.then(|| LINE.load(Relaxed));
        let place = hash((call, line, thread.name().filter(|_| is_among(&THREADS))));
        let repeats = self.met.entry(place).or_default();
        *repeats = (*repeats + u32::from(is_program)).min(MAX_REPEATS);
        if !self.is_armed || !self.failed.insert(hash((place, *repeats))) {
            return false;
        }
        eprintln!("failing {} on {:?}, in line {LINE:?}", call.routine, thread.name());
        (self.is_armed, self.struck) = (false, Some((Instant::now(), is_among(&THREADS))));
        true
    }
}

struct Sweep {
    state: Arc<Mutex<State>>,
    library: Library,
    observer: Instance,
    bed: Bed,
}

impl Sweep {
    /// The machine has a RoCE port, the software adapter, and an adapter with a driver of its own.
    fn boot() -> Self {
        let (failed, met) = (HashSet::with_capacity(MAX_SITES), HashMap::with_capacity(MAX_SITES));
        let state = Arc::new(Mutex::new(State { failed, met, is_armed: false, struck: None }));
        let chooser = state.clone();
        let bed = Bed::on_network(&Network::new(), 1, |config| {
            config.fail_when(move |call| chooser.lock().unwrap().fails(&call))
        });
        assert_eq!(bed.pnp_on(bed.device(LowerHca::new(1)), Pnp::Add), Status::SUCCESS);
        Self { state, library: Library::load(&bed), observer: bed.instance(), bed }
    }

    /// Repeats a program, and then `check` with nothing failing, until a run meets no new site.
    fn exhaust(&self, name: &str, adapter: Guid, check: impl Fn()) {
        let (state, begun) = (|| self.state.lock().unwrap(), Instant::now());
        state().failed.clear();
        for sites in 0.. {
            state().met.clear();
            state().is_armed = true;
            let start = Instant::now();
            let result = self.library.play(name, adapter, address(1), &|may_be_lost| {
                assert!(start.elapsed() < PATIENCE, "{name} gets no event in line {LINE:?}");
                // Those threads hardly ever send, so there is time to wait until a connection's message is repeated.
                let is_patient = |on_own_thread| on_own_thread && name == "cm_connection";
                let is_over = |(at, own): (Instant, _)| at.elapsed() > GRACE && !is_patient(own);
                may_be_lost && state().struck.is_some_and(is_over)
            });
            state().is_armed = false;
            check();
            assert_eq!(self.bed.violations(), []);
            if state().struck.take().is_none() {
                assert_eq!(result, Ok(()), "{name} stops undisturbed at this line");
                return println!("{name}: {sites} sites in {:.1?}", begun.elapsed());
            }
        }
    }
}

#[test]
fn each_fallible_call_gives_an_errno_or_an_event() {
    alone("verbs_library::sweep::each_fallible_call_gives_an_errno_or_an_event", || {
        let sweep = Sweep::boot();
        let Sweep { library, observer, bed, .. } = &sweep;
        let (adapters, unused) = (observer.adapters().unwrap(), library.usage(observer));
        for &guid in &adapters {
            let adapter = observer.open_adapter(guid).unwrap();
            eventually("the ports are active", || workloads::is_up(&adapter));
        }
        let instances = bed.count(ObjectType::Instance);
        sweep.exhaust("start", adapters[0], || ());
        // One instance is left, with its threads and a context of each adapter.
        eventually("the threads have their names", || {
            library.usage(observer).threads >= THREADS.len()
        });
        let started = library.usage(observer);
        assert_eq!(
            (
                bed.count(ObjectType::Instance) - instances,
                started.threads,
                started.sockets - unused.sockets
            ),
            (1, THREADS.len(), 2 * adapters.len())
        );
        for name in WORKLOADS {
            // `rdma_cm` chooses its adapter by the address.
            let count = if name.starts_with("cm_") { 1 } else { adapters.len() };
            for &adapter in &adapters[..count] {
                sweep.exhaust(name, adapter, || _ = library.settle(observer, started));
            }
        }
        println!("from {started:?} to {:?}", library.usage(observer));
    });
}
