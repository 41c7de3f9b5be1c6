//! Adapters of both kinds come and go, in seeded random orders and with traffic in flight.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use ibal::{
    CompletionStatus, Connection, Guid, Instance, Interface, MadAddress, MadEvent, MadMode,
    MadService, OutgoingMad, PnpClass, PnpEvent, PnpWatch, QpType, SendId, Work,
};
use lower_hca::LowerHca;
use system_tests::{ALL_ACCESS, Bed, PATIENCE, eventually, pattern};
use testbed::{Config, DeviceId, Pnp, Status};

/// `IBBUS_SEEDS=N` plays more orders than these.
const SEEDS: u64 = 3;
const STEPS: usize = 30;
const MESSAGE: usize = 3000;
/// A LID that no port has.
const NOBODY: u16 = 0xBFF0;

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Absent,
    Asleep,
    Working,
}

impl State {
    /// The events that can happen in this state, and where each leads.
    fn exits(self) -> &'static [(Pnp, Self)] {
        match self {
            Self::Absent => &[(Pnp::Add, Self::Working)],
            Self::Asleep => &[
                (Pnp::Resume, Self::Working),
                (Pnp::Resume, Self::Working),
                (Pnp::Remove, Self::Absent),
                (Pnp::SurpriseRemove, Self::Absent),
            ],
            Self::Working => &[
                (Pnp::Remove, Self::Absent),
                (Pnp::SurpriseRemove, Self::Absent),
                (Pnp::CancelledRemove, Self::Working),
                (Pnp::Rebalance, Self::Working),
                (Pnp::Sleep, Self::Asleep),
                (Pnp::Hibernate, Self::Asleep),
            ],
        }
    }
}

/// Sends a vendor's Get that retries for a minute, to `lid`.
fn send_request(service: &MadService, transaction: u64, lid: u16) -> ibal::Result<SendId> {
    let mut mad = [0; 256];
    mad[..4].copy_from_slice(&[1, 0x09, 1, 0x01]);
    mad[8..16].copy_from_slice(&transaction.to_be_bytes());
    let request = OutgoingMad::new(&mad, MadAddress::general(lid));
    service.send(request.awaiting(Duration::from_millis(60), 1000))
}

/// Sends messages and MADs on one adapter until a verb fails or `stop` is set. Whatever arrives
/// must be intact.
fn traffic(
    instance: &Instance,
    guid: Guid,
    stop: &AtomicBool,
    delivered: &AtomicU64,
) -> ibal::Result<()> {
    let adapter = instance.open_adapter(guid)?;
    let ports = adapter.query()?.ports;
    let (pd, cq) = (adapter.alloc_pd()?, adapter.create_cq(16)?);
    let memory = pd.register(2 * MESSAGE, ALL_ACCESS)?;
    let qp = || pd.qp(QpType::ReliableConnected, &cq).create();
    let (sender, receiver) = (qp()?, qp()?);
    let (near, far) = (sender.endpoint(&ports[0]), receiver.endpoint(&ports[1]));
    sender.connect(&Connection::new(near, far))?;
    receiver.connect(&Connection::new(far, near))?;
    let mads =
        adapter.mad_service(ports[0].attr.number, Interface::General, MadMode::Default, None)?;
    send_request(&mads, 0, NOBODY)?;
    for round in 0..50 {
        send_request(&mads, round + 1, ports[1].attr.lid)?;
        let message = pattern(round, MESSAGE);
        memory.write(0, &message);
        receiver.post_recv(round, memory.segment(MESSAGE..))?;
        sender.post(Work::send(round, memory.segment(..MESSAGE)))?;
        assert_eq!(adapter.port_info(ports[0].attr.number)?.lid.get(), ports[0].attr.lid);
        for _ in 0..2 {
            let completion = loop {
                match cq.wait(Duration::from_millis(5))? {
                    Some(completion) => break completion,
                    None if stop.load(SeqCst) => return Ok(()),
                    None => {}
                }
            };
            if completion.status != CompletionStatus::Success {
                return Ok(());
            }
        }
        assert!(memory.to_vec(MESSAGE..) == message, "a message arrived damaged");
        delivered.fetch_add(1, SeqCst);
    }
    Ok(())
}

/// Runs processes one after another, each on some adapter that exists when it starts.
fn keep_busy(bed: &Bed, mut random: Rng, stop: &AtomicBool, delivered: &AtomicU64) {
    while !stop.load(SeqCst) {
        let process = bed.process();
        let instance = Instance::open_in(&process);
        let adapters = instance.as_ref().ok().and_then(|instance| instance.adapters().ok());
        match (&instance, adapters.unwrap_or_default()) {
            (Ok(instance), adapters) if !adapters.is_empty() => {
                _ = traffic(instance, adapters[random.usize(..adapters.len())], stop, delivered);
            }
            _ => thread::sleep(Duration::from_millis(1)),
        }
        drop(instance);
        process.exit();
    }
}

/// Stops the traffic, also when an assertion fails.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

/// Reads some adapter events, each of which must change what is known.
fn follow(watch: &mut PnpWatch, known: &mut BTreeSet<Guid>, changes: usize) {
    for _ in 0..changes {
        let notice = watch.next(PATIENCE).unwrap().expect("an event is missing");
        let is_news = match notice.event {
            PnpEvent::CaAdd => known.insert(notice.guid.unwrap()),
            PnpEvent::CaRemove => known.remove(&notice.guid.unwrap()),
            _ => false,
        };
        assert!(is_news, "{:?} for {:?} is out of order", notice.event, notice.guid);
    }
}

fn play(seed: u64) {
    let bed = Bed::boot();
    let places = [
        DeviceId::ROOT,
        bed.root_device(),
        bed.device(LowerHca::new(1)),
        bed.device(LowerHca::new(2)),
    ];
    let mut states = [State::Working, State::Absent, State::Absent, State::Absent];
    let observer = bed.instance();
    let (mut watch, mut known) = (observer.watch(PnpClass::Ca).unwrap(), BTreeSet::new());
    follow(&mut watch, &mut known, 1);
    assert_eq!(watch.next(PATIENCE).unwrap().unwrap().event, PnpEvent::RegComplete);

    let (stop, delivered, mut random) =
        (AtomicBool::new(false), AtomicU64::new(0), Rng::with_seed(seed));
    thread::scope(|scope| {
        let _stop = StopOnDrop(&stop);
        for worker in [1, 2] {
            let (bed, stop, delivered) = (&bed, &stop, &delivered);
            scope
                .spawn(move || keep_busy(bed, Rng::with_seed(seed << 8 | worker), stop, delivered));
        }
        for _ in 0..STEPS {
            if !known.is_empty() {
                let before = delivered.load(SeqCst);
                eventually("traffic flows", || delivered.load(SeqCst) > before);
            }
            let index = random.usize(..places.len());
            let (old, exits) = (states[index], states[index].exits());
            let (event, new) = exits[random.usize(..exits.len())];
            println!("seed {seed}: {event:?} on device {index}");
            let children = bed.children();
            assert_eq!(bed.pnp_on(places[index], event), Status::SUCCESS);
            states[index] = new;

            let changes = match (old, event) {
                (State::Asleep, Pnp::Remove) | (_, Pnp::Rebalance) => 2,
                _ => usize::from((old == State::Working) != (new == State::Working)),
            };
            follow(&mut watch, &mut known, changes);
            assert_eq!(
                known.len(),
                states.iter().filter(|&&state| state == State::Working).count()
            );
            if old != State::Absent && new != State::Absent {
                assert_eq!(bed.children(), children, "children must stay");
            }
            if states.iter().any(|&state| state != State::Absent) {
                assert_eq!(BTreeSet::from_iter(bed.instance().adapters().unwrap()), known);
            }
            assert_eq!(bed.violations(), []);
        }
    });
}

#[test]
fn adapters_come_and_go_in_any_order_under_traffic() {
    let seeds = std::env::var("IBBUS_SEEDS").map_or(SEEDS, |count| count.parse().unwrap());
    (0..seeds).for_each(play);
}

/// Runs `test` with a started device of each kind, which is the machine's only one.
fn on_each_kind(test: impl Fn(&Bed, DeviceId)) {
    for is_filter in [false, true] {
        let bed = Bed::with(Config::without_device);
        let device = if is_filter { bed.device(LowerHca::new(1)) } else { DeviceId::ROOT };
        assert_eq!(bed.pnp_on(device, Pnp::Add), Status::SUCCESS);
        test(&bed, device);
    }
}

const DEPARTURES: [(Pnp, Pnp); 4] = [
    (Pnp::Remove, Pnp::Add),
    (Pnp::SurpriseRemove, Pnp::Add),
    (Pnp::Sleep, Pnp::Resume),
    (Pnp::Hibernate, Pnp::Resume),
];

#[test]
fn old_handles_fail_at_once_and_never_reach_a_returning_adapter() {
    on_each_kind(|bed, device| {
        for (leave, come_back) in DEPARTURES {
            let (node, peer) = bed.nodes();
            let (qp, av) = (node.datagram_qp(), node.route_to(&peer));
            qp.post_recv(1, node.memory.segment(..)).unwrap();
            for event in [leave, come_back] {
                assert_eq!(bed.pnp_on(device, event), Status::SUCCESS);
                let succeeded = [
                    node.adapter.query().is_ok(),
                    node.adapter.alloc_pd().is_ok(),
                    node.pd.register(8, ALL_ACCESS).is_ok(),
                    node.cq.poll().is_ok(),
                    node.memory.query().is_ok(),
                    qp.post_recv(2, node.memory.segment(..)).is_ok(),
                    av.query().is_ok(),
                ];
                assert_eq!(succeeded, [false; 7], "after {event:?}");
            }
            let returned = node.instance.open_adapter(node.adapter.guid()).unwrap();
            returned.alloc_pd().unwrap();
            node.pd.destroy().unwrap();
            node.cq.destroy().unwrap();
            node.adapter.close().unwrap();
        }
    });
}

#[test]
fn mads_that_await_replies_end_with_an_error_when_the_adapter_goes() {
    on_each_kind(|bed, device| {
        for (leave, come_back) in DEPARTURES {
            let (node, _) = bed.nodes();
            let port = node.port.attr.number;
            let service =
                node.adapter.mad_service(port, Interface::General, MadMode::Default, None).unwrap();
            let sent = send_request(&service, 1, NOBODY).unwrap();
            assert_eq!(bed.pnp_on(device, leave), Status::SUCCESS);
            let Some(MadEvent::Finished { id, status, response: None }) =
                service.next(PATIENCE).unwrap()
            else {
                panic!("the send did not end after {leave:?}");
            };
            assert!(id == sent && status != CompletionStatus::Success);
            assert_eq!(bed.pnp_on(device, come_back), Status::SUCCESS);
        }
    });
}

#[test]
fn a_client_that_reads_no_events_holds_up_nothing_and_loses_none() {
    on_each_kind(|bed, device| {
        let instance = bed.instance();
        let mut watch = instance.watch(PnpClass::Port).unwrap();
        for event in DEPARTURES.into_iter().flat_map(<[Pnp; 2]>::from) {
            assert_eq!(bed.pnp_on(device, event), Status::SUCCESS);
        }
        let mut present = BTreeSet::new();
        for _ in 0..2 + DEPARTURES.len() * 4 {
            let notice = std::iter::repeat_with(|| watch.next(PATIENCE).unwrap().unwrap())
                .find(|notice| matches!(notice.event, PnpEvent::PortAdd | PnpEvent::PortRemove))
                .unwrap();
            let guid = notice.guid.unwrap();
            assert!(if notice.event == PnpEvent::PortAdd {
                present.insert(guid)
            } else {
                present.remove(&guid)
            });
        }
        assert_eq!(present.len(), 2);
    });
}
