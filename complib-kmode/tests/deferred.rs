//! Workers, DPCs and timers.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

use complib_kmode::defer::budget;
use complib_kmode::host::{Ledger, PATIENCE, eventually, fail_allocation, passive};
use complib_kmode::mem::{Arc, Tag};
use complib_kmode::sync::{Event, Once, SpinLock};
use complib_kmode::thread::is_passive;
use complib_kmode::{
    Deferred, Dpc, Passive, Progress, Share, Timeout, Timer, Work, WorkItem, Worker,
};

const TAG: Tag = Tag::new(b"Test");
const NEVER: Duration = Duration::from_secs(3600);

type Body = Box<dyn Fn(&Arc<Probe>) -> Progress + Send + Sync>;

/// Runs a closure as any kind of deferred work.
struct Probe {
    item: WorkItem,
    dpc: Dpc,
    timer: Timer,
    runs: AtomicUsize,
    running: AtomicBool,
    body: Body,
    share: Once<Arc<Share>>,
}

impl Probe {
    fn stepping(body: impl Fn(&Arc<Self>) -> Progress + Send + Sync + 'static) -> Arc<Self> {
        let (item, dpc, timer, runs, running) = Default::default();
        let share = Once::new();
        Arc::try_new(TAG, Self { item, dpc, timer, runs, running, body: Box::new(body), share })
            .unwrap()
    }

    fn new(body: impl Fn(&Arc<Self>) + Send + Sync + 'static) -> Arc<Self> {
        Self::stepping(move |this| {
            body(this);
            Progress::Done
        })
    }

    fn sending(sender: &Sender<usize>, number: usize) -> Arc<Self> {
        let sender = sender.clone();
        Self::new(move |_| sender.send(number).unwrap())
    }

    fn call(this: &Arc<Self>) -> Progress {
        assert!(!this.running.swap(true, SeqCst), "a routine ran beside itself");
        this.runs.fetch_add(1, SeqCst);
        let progress = (this.body)(this);
        this.running.store(false, SeqCst);
        progress
    }

    fn runs(&self) -> usize {
        self.runs.load(SeqCst)
    }
}

impl Work for Probe {
    fn work_item(&self) -> &WorkItem {
        &self.item
    }

    fn run(this: &Arc<Self>, _: Passive) {
        assert!(is_passive());
        Self::call(this);
    }
}

impl Deferred for Probe {
    const NAME: &'static str = "probe";

    fn dpc(&self) -> &Dpc {
        &self.dpc
    }

    fn share(&self) -> Option<&Share> {
        self.share.get().map(|share| &**share)
    }

    fn step(this: &Arc<Self>) -> Progress {
        Self::call(this)
    }
}

impl Timeout for Probe {
    const NAME: &'static str = "probe timer";

    fn timer(&self) -> &Timer {
        &self.timer
    }

    fn step(this: &Arc<Self>) -> Progress {
        Self::call(this)
    }
}

#[test]
fn a_worker_keeps_order_coalesces_and_finishes_on_stop() {
    static GO: Event = Event::new();
    let ledger = Ledger::open();
    let worker = Worker::start(passive(), "test", 1).unwrap();
    let (sender, order) = channel();
    worker.queue(&Probe::new(|_| GO.wait(passive())));
    let probes: Vec<_> = (0..100).map(|number| Probe::sending(&sender, number)).collect();
    let failure = fail_allocation(0);
    assert!(probes.iter().chain(&probes).all(|probe| worker.queue(probe)));
    assert!(!failure.happened(), "queueing allocated");
    drop((failure, probes));
    GO.set();
    worker.stop(passive());
    assert!(order.try_iter().eq(0..100));
    assert!(!worker.queue(&Probe::new(|_| unreachable!())));
    drop(worker);
    assert_eq!(ledger.live_blocks(), 0);
}

#[test]
fn work_queued_while_running_runs_again_even_during_stop() {
    static WORKER: Once<Worker> = Once::new();
    assert!(WORKER.set(Worker::start(passive(), "test", 4).unwrap()).is_ok());
    let worker = WORKER.get().unwrap();
    let probe = Probe::new(|this| {
        assert!(worker.is_current());
        assert!(this.runs() == 500 || worker.queue(this));
    });
    assert!(!worker.is_current());
    worker.queue(&probe);
    worker.stop(passive());
    assert_eq!((probe.runs(), Arc::strong_count(&probe)), (500, 1));
}

#[test]
fn a_worker_uses_all_its_threads() {
    static STARTED: AtomicUsize = AtomicUsize::new(0);
    let worker = Worker::start(passive(), "test", 4).unwrap();
    for round in 1..=20 {
        for _ in 0..4 {
            // No item ends before all four of its round have started, so each needs a thread of its own.
            worker.queue(&Probe::new(move |_| {
                STARTED.fetch_add(1, SeqCst);
                eventually("the others have started", || STARTED.load(SeqCst) >= 4 * round);
            }));
        }
        eventually("four items run at once", || STARTED.load(SeqCst) == 4 * round);
    }
    worker.stop(passive());
}

#[test]
fn a_worker_that_fails_to_start_leaves_nothing() {
    let ledger = Ledger::open();
    let failures = (0..).take_while(|&nth| {
        let _failure = fail_allocation(nth);
        let started = Worker::start(passive(), "test", 2).map(|worker| worker.stop(passive()));
        assert_eq!(ledger.live_blocks(), 0);
        started.is_err()
    });
    assert!(failures.count() >= 5);
}

#[test]
fn no_request_for_a_dpc_is_lost() {
    static REQUESTED: AtomicUsize = AtomicUsize::new(0);
    static SEEN: AtomicUsize = AtomicUsize::new(0);
    let probe = Probe::new(|_| SEEN.store(REQUESTED.load(SeqCst), SeqCst));
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _ in 0..2000 {
                    REQUESTED.fetch_add(1, SeqCst);
                    Dpc::schedule(&probe);
                }
            });
        }
    });
    eventually("the last request is served", || {
        SEEN.load(SeqCst) == 8000 && Arc::strong_count(&probe) == 1
    });
}

#[test]
fn work_beyond_the_budget_moves_to_a_thread_in_order() {
    let (sender, order) = channel();
    let slow = |number| {
        let sender = sender.clone();
        Probe::new(move |_| {
            std::thread::sleep(budget::get());
            sender.send((number, is_passive())).unwrap();
        })
    };
    let followers: Vec<_> = (0..20).map(slow).collect();
    // Scheduled from one routine, they are all queued before the first runs.
    Dpc::schedule(&Probe::new(move |_| followers.iter().for_each(Dpc::schedule)));
    for expected in 0..20 {
        let (number, passive) = order.recv_timeout(PATIENCE).unwrap();
        assert_eq!(number, expected);
        assert!(passive || number == 0, "step {number} ran at dispatch level, over the budget");
    }
}

#[test]
fn a_routine_that_keeps_scheduling_itself_leaves_dispatch_level() {
    static LEFT: Event = Event::new();
    Dpc::schedule(&Probe::new(|this| if is_passive() { LEFT.set() } else { Dpc::schedule(this) }));
    assert!(LEFT.wait_for(passive(), PATIENCE));
}

#[test]
fn a_long_routine_does_not_starve_another() {
    static OTHER_RAN: Event = Event::new();
    let endless =
        Probe::stepping(|_| if OTHER_RAN.is_set() { Progress::Done } else { Progress::More });
    Dpc::schedule(&endless);
    Dpc::schedule(&Probe::new(|_| OTHER_RAN.set()));
    assert!(OTHER_RAN.wait_for(passive(), PATIENCE));
}

/// A routine of `share` whose every step takes a whole turn.
fn bulk(
    share: &Arc<Share>,
    body: impl Fn(&Arc<Probe>) -> Progress + Send + Sync + 'static,
) -> Arc<Probe> {
    let probe = Probe::stepping(move |this| {
        std::thread::sleep(budget::DEFAULT);
        body(this)
    });
    assert!(probe.share.set(share.clone()).is_ok());
    probe
}

#[test]
fn short_work_runs_while_bulk_work_holds_its_thread() {
    static SHORT_RAN: Event = Event::new();
    let (share, (sender, results)) = (Share::try_new().unwrap(), channel());
    Dpc::schedule(&bulk(&share, move |_| {
        if !is_passive() {
            return Progress::More;
        }
        Dpc::schedule(&Probe::new(|_| SHORT_RAN.set()));
        sender.send(SHORT_RAN.wait_for(passive(), PATIENCE)).unwrap();
        Progress::Done
    }));
    assert_eq!(results.recv(), Ok(true));
}

#[test]
fn time_goes_to_shares_in_turn_and_then_to_their_routines_until_a_share_is_closed() {
    const STEPS: usize = 200;
    static CROWD_STEPS: AtomicUsize = AtomicUsize::new(0);
    let ([crowded, modest], (sender, results)) =
        ([(); 2].map(|()| Share::try_new().unwrap()), channel());
    let endless = |_: &Arc<Probe>| (CROWD_STEPS.fetch_add(1, SeqCst), Progress::More).1;
    let crowd = [(); 20].map(|()| bulk(&crowded, endless));
    let single = bulk(&modest, move |this| {
        if this.runs() < STEPS {
            return Progress::More;
        }
        sender.send(CROWD_STEPS.load(SeqCst)).unwrap();
        Progress::Done
    });
    // Under the lock the thread stays on one processor.
    SpinLock::new(()).with(|()| crowd.iter().chain([&single]).for_each(Dpc::schedule));
    let crowd_steps = results.recv_timeout(PATIENCE).unwrap();
    assert!((STEPS / 2..STEPS * 2).contains(&crowd_steps), "{crowd_steps}");
    assert!(crowd.iter().all(|probe| probe.runs() > 0));
    crowded.close();
    eventually("the routines are dropped", || crowd.iter().all(|it| Arc::strong_count(it) == 1));
}

/// A second routine of the same owner, which takes too long at dispatch level.
enum Slow {}

#[derive(Default)]
struct Overrunner {
    dpc: Dpc<Slow>,
    overran: AtomicBool,
}

impl Deferred<Slow> for Overrunner {
    const NAME: &'static str = "overrunner";

    fn dpc(&self) -> &Dpc<Slow> {
        &self.dpc
    }

    fn step(this: &Arc<Self>) -> Progress {
        if is_passive() || this.overran.swap(true, SeqCst) {
            return Progress::Done;
        }
        std::thread::sleep(Duration::from_millis(2));
        Progress::More
    }
}

#[test]
fn an_overrun_is_in_the_statistics() {
    let owner = Arc::try_new(TAG, Overrunner::default()).unwrap();
    // A request that finds its DPC queue already with the thread never runs at dispatch level.
    eventually("a step has overrun", || {
        let idle = Arc::strong_count(&owner) == 1;
        let done = idle && owner.overran.load(SeqCst);
        if idle && !done {
            Dpc::schedule(&owner);
        }
        done
    });
    let report = budget::routines().find(|routine| routine.name == "overrunner").unwrap();
    assert_eq!(
        (report.histogram.iter().sum::<u64>(), report.overruns, report.deferrals),
        (1, 1, 1)
    );
    assert!(report.max >= Duration::from_millis(2));
    assert_eq!(report.histogram[11..].iter().sum::<u64>(), 1);
}

#[test]
fn a_timer_expires_once_and_not_early() {
    let (sender, expiries) = channel();
    let (probe, began) = (Probe::sending(&sender, 1), Instant::now());
    Timer::start(&probe, NEVER);
    Timer::start(&probe, Duration::from_millis(20));
    expiries.recv_timeout(PATIENCE).unwrap();
    assert!(began.elapsed() >= Duration::from_millis(20));
    eventually("the timer has let go", || Arc::strong_count(&probe) == 1);
    assert_eq!((probe.runs(), probe.timer.stop()), (1, false));
}

#[test]
fn trim_only_brings_expiry_forward() {
    let probe = Probe::new(|_| {});
    Timer::trim(&probe, Duration::MAX);
    assert!(probe.timer.is_armed());
    Timer::trim(&probe, Duration::from_millis(30));
    Timer::trim(&probe, NEVER);
    eventually("the timer has run", || probe.runs() == 1);
    probe.timer.stop();
}

#[test]
fn stopping_a_timer_releases_its_owner() {
    let probe = Probe::new(|_| unreachable!());
    Timer::start(&probe, NEVER);
    assert_eq!(Arc::strong_count(&probe), 2);
    assert!(probe.timer.stop());
    assert_eq!((Arc::strong_count(&probe), probe.timer.is_armed()), (1, false));
}

#[test]
fn an_owner_destroyed_during_its_timer_routine_stays_valid_and_is_not_armed_again() {
    static ENTERED: Event = Event::new();
    static DESTROYED: Event = Event::new();
    let ledger = Ledger::open();
    let probe = Probe::new(|this| {
        ENTERED.set();
        eventually("the owner is destroyed", || DESTROYED.is_set());
        Timer::start(this, NEVER);
    });
    Timer::start(&probe, Duration::ZERO);
    assert!(ENTERED.wait_for(passive(), PATIENCE));
    probe.timer.close();
    drop(probe);
    assert_eq!(ledger.live_blocks(), 1);
    DESTROYED.set();
    eventually("every block is freed", || ledger.live_blocks() == 0);
}

#[test]
fn timers_that_are_due_together_all_expire_once() {
    const TIMERS: usize = 5000;
    static ORDER: SpinLock<Vec<usize>> = SpinLock::new(Vec::new());
    for number in 0..TIMERS {
        let probe = Probe::new(move |_| ORDER.with(|order| order.push(number)));
        Timer::start(&probe, Duration::from_millis(50));
    }
    eventually("every timer has run", || ORDER.with(|order| order.len()) == TIMERS);
    ORDER.with(|order| order.sort_unstable());
    assert!(ORDER.with(|order| order.iter().copied().eq(0..TIMERS)));
}
