//! The four PnP requests.

use ibal::PnpEvent::{self, *};
use ibal::diagnostics::ObjectType;
use ibal::{Guid, LinkState, PnpClass, Status};
use ibal_abi::attr_block::{View, port_offset};
use ibal_abi::ntstatus::{CANCELLED, INVALID_PARAMETER};
use ibal_abi::request::*;
use ibal_abi::{Request, raw};
use system_tests::{Bed, Client, GLANCE, PATIENCE, Waiting};
use zerocopy::{FromBytes, IntoBytes};

use crate::{BAD_ADDRESSES, READ_ONLY, address};

const CA: u32 = 1;
const PORT: u32 = 2;
const COMING_UP: [PnpEvent; 4] = [PortAdd, PortInit, PortArmed, PortActive];

/// A registration that answers each event only when told to.
struct Registration<'a> {
    client: &'a Client,
    handle: u64,
    first: Option<Waiting<RegPnp>>,
    later: Option<Waiting<RearmPnp>>,
    event: PnpEventOut,
}

impl<'a> Registration<'a> {
    fn new(client: &'a Client, pnp_class: u32, sync_event: u64) -> Self {
        let results = client.process.allocate(12).unwrap();
        results.write(0, &[0xFF; 12]);
        let (p_hdl, p_status) = (results.address(), results.address() + 8);
        let first = client.start::<RegPnp>(
            client.pnp,
            &RegPnpIn { pnp_class, sync_event, p_status, p_hdl, ..Default::default() },
        );
        assert_eq!(results.read(8, 4), [0; 4]);
        let handle = u64::read_from_bytes(&results.read(0, 8)).unwrap();
        Self { client, handle, first: Some(first), later: None, event: PnpEventOut::default() }
    }

    /// Waits for an event, and fetches its record.
    fn fetch(&mut self) -> Vec<u8> {
        self.event = self
            .first
            .take()
            .map_or_else(|| self.later.take().unwrap().finish(), |first| first.finish())
            .unwrap();
        let record = self.poll(self.event.evt_size).unwrap();
        assert_eq!(record.len(), self.event.evt_size as usize);
        record
    }

    fn poll(&self, size: u32) -> Result<Vec<u8>, i32> {
        self.client.send(
            self.client.main,
            PollPnp::CODE,
            self.event.evt_hdl.as_bytes(),
            size as usize,
        )
    }

    fn answer(&mut self, last_evt_status: u32, last_evt_context: u64) {
        let (pnp_hdl, last_evt_hdl) = (self.handle, self.event.evt_hdl);
        let input = RearmPnpIn {
            pnp_hdl,
            last_evt_hdl,
            last_evt_status,
            last_evt_context,
            ..Default::default()
        };
        self.later = Some(self.client.start::<RearmPnp>(self.client.pnp, &input));
    }

    /// Accepts events, and gives each with its GUID.
    fn accept(&mut self, count: usize) -> Vec<(PnpEvent, u64)> {
        let one = |_| {
            let head = head(&self.fetch());
            assert_eq!(head.h_pnp, self.handle);
            self.answer(0, head.context);
            (PnpEvent::from_raw(head.pnp_event).unwrap(), head.guid.get())
        };
        (0..count).map(one).collect()
    }

    fn is_idle(&self) -> bool {
        self.later.as_ref().unwrap().stays_pending()
    }

    fn deregister(&self) -> Result<(), i32> {
        self.client
            .start::<DeregPnp>(self.client.destroy, &DeregPnpIn { h_pnp: self.handle })
            .finish()
    }
}

fn head(record: &[u8]) -> raw::PnpRec {
    raw::PnpRec::read_from_prefix(record).unwrap().0
}

fn port_guids(bed: &Bed) -> [u64; 2] {
    let ports = bed.instance().first_adapter().unwrap().query().unwrap().ports;
    [0, 1].map(|index| ports[index].attr.guid.get())
}

fn set_link(bed: &Bed, port: u64, up: bool) {
    bed.instance().set_link(Guid::new(port).unwrap(), up).unwrap();
}

#[test]
fn a_new_registration_hears_of_each_port_in_turn() {
    let bed = Bed::boot();
    let client = bed.client();
    let [first, second] = port_guids(&bed);
    let mut ports = Registration::new(&client, PORT | PNP_REG_COMPLETE, 0);
    assert_eq!(ports.accept(4), COMING_UP.map(|event| (event, first)));
    assert_eq!(ports.accept(4), COMING_UP.map(|event| (event, second)));
    assert_eq!(ports.accept(1)[0].0, RegComplete);

    let mut adapters = Registration::new(&client, CA, 0);
    assert_eq!(adapters.accept(1), [(CaAdd, client.adapters[0].get())]);
    assert!(adapters.is_idle() && ports.is_idle());

    set_link(&bed, first, false);
    assert_eq!(ports.accept(1), [(PortDown, first)]);
    assert_eq!(
        Registration::new(&client, PORT, 0).accept(3),
        [(PortAdd, first), (PortDown, first), (PortAdd, second)]
    );
    set_link(&bed, first, true);
    assert_eq!(ports.accept(3), [PortInit, PortArmed, PortActive].map(|event| (event, first)));
    assert!(adapters.is_idle());
}

#[test]
fn a_record_carries_attributes_that_the_library_can_rebase() {
    let bed = Bed::boot();
    let client = bed.client();
    let mut ports = Registration::new(&client, PORT, 0);
    ports.accept(7);
    let bytes = ports.fetch();
    let (record, block) = raw::PnpPortRec::read_from_prefix(&bytes).unwrap();
    assert_eq!(record.pnp_rec.ca_guid, client.adapters[0]);
    assert_ne!(record.p_ca_attr, 0);
    assert_eq!(record.p_port_attr - record.p_ca_attr, port_offset(1) as u64);
    let port =
        View::new(block, record.p_ca_attr).unwrap().ports().unwrap().nth(1).unwrap().unwrap();
    assert_eq!(
        (port.attr.guid.get(), port.attr.link_state),
        (record.pnp_rec.guid.get(), LinkState::Active)
    );

    assert_eq!(ports.poll(ports.event.evt_size - 1), Err(INVALID_PARAMETER));
    assert_eq!(ports.poll(ports.event.evt_size + 8), Ok(bytes));
    ports.answer(0, 0);
    assert!(ports.poll(4096).is_err(), "an answered event can still be fetched");
}

#[test]
fn each_port_keeps_the_context_that_it_was_last_given() {
    let bed = Bed::boot();
    let client = bed.client();
    let mut ports = Registration::new(&client, PORT, 0);
    let mut contexts = Vec::new();
    for answer in 1..=8 {
        contexts.push(head(&ports.fetch()).context);
        ports.answer(0, answer);
    }
    set_link(&bed, port_guids(&bed)[0], false);
    contexts.push(head(&ports.fetch()).context);
    assert_eq!(contexts, [0, 1, 2, 3, 0, 5, 6, 7, 4]);
}

#[test]
fn a_port_that_was_refused_is_not_mentioned_again() {
    let bed = Bed::boot();
    let client = bed.client();
    let [first, second] = port_guids(&bed);
    let mut ports = Registration::new(&client, PORT, 0);
    ports.fetch();
    ports.answer(Status::Error.to_raw(), 0);
    assert_eq!(ports.accept(4), COMING_UP.map(|event| (event, second)));
    set_link(&bed, first, false);
    set_link(&bed, second, false);
    assert_eq!(ports.accept(1), [(PortDown, second)]);
}

#[test]
fn the_sync_event_is_set_once_the_replay_is_answered() {
    let bed = Bed::boot();
    let client = bed.client();
    let event = client.process.create_event(false);
    let mut ports = Registration::new(&client, PORT | PNP_REG_SYNC, event.0);
    ports.accept(7);
    ports.fetch();
    assert_eq!(client.process.wait_event(event, Some(GLANCE)), Ok(false));
    ports.answer(0, 0);
    assert_eq!(client.process.wait_event(event, Some(PATIENCE)), Ok(true));
}

#[test]
fn a_bad_class_event_or_pointer_registers_nothing() {
    let bed = Bed::boot();
    let client = bed.client();
    let before = bed.count(ObjectType::Pnp);
    let (mut status, mut handle) = (0_u32, 0_u64);
    let valid = RegPnpIn {
        pnp_class: CA,
        p_status: address(&raw mut status),
        p_hdl: address(&raw mut handle),
        ..Default::default()
    };
    let mut bad = vec![];
    bad.extend([0, 3, 0x10, 0xFF].map(|pnp_class| RegPnpIn { pnp_class, ..valid }));
    bad.extend([0, client.main.0, u64::MAX].map(|sync_event| RegPnpIn {
        pnp_class: CA | PNP_REG_SYNC,
        sync_event,
        ..valid
    }));
    for pointer in BAD_ADDRESSES.into_iter().chain([address(&READ_ONLY)]) {
        bad.extend([RegPnpIn { p_status: pointer, ..valid }, RegPnpIn { p_hdl: pointer, ..valid }]);
    }
    for input in bad {
        assert!(client.start::<RegPnp>(client.pnp, &input).finish().is_err(), "{input:x?}");
    }
    system_tests::eventually("no registration is left", || bed.count(ObjectType::Pnp) == before);
}

#[test]
fn deregistering_cancels_the_waiting_request_and_is_safe_in_the_middle_of_an_event() {
    let bed = Bed::boot();
    let client = bed.client();
    let mut idle = Registration::new(&client, CA, 0);
    idle.accept(1);
    assert_eq!(idle.deregister(), Ok(()));
    assert_eq!(idle.later.as_ref().unwrap().finish(), Err(CANCELLED));
    assert_eq!(idle.deregister(), Err(INVALID_PARAMETER));

    let mut busy = Registration::new(&client, PORT, 0);
    busy.fetch();
    assert_eq!(busy.deregister(), Ok(()));
    assert!(busy.poll(4096).is_err());
    busy.answer(0, 0);
    assert_eq!(busy.later.unwrap().finish(), Err(INVALID_PARAMETER));
}

#[test]
fn an_event_that_comes_while_no_request_waits_is_kept() {
    let bed = Bed::boot();
    let client = bed.client();
    let mut ports = Registration::new(&client, PORT, 0);
    ports.accept(8);
    let waiting = ports.later.take().unwrap();
    waiting.pending.cancel();
    assert_eq!(waiting.finish(), Err(CANCELLED));
    let port = port_guids(&bed)[1];
    set_link(&bed, port, false);
    ports.answer(0, 0);
    assert_eq!(ports.accept(1), [(PortDown, port)]);
}

#[test]
fn a_slow_client_loses_nothing_and_holds_up_no_other() {
    let bed = Bed::boot();
    let (client, instance) = (bed.client(), bed.instance());
    let port = port_guids(&bed)[0];
    let mut slow = Registration::new(&client, PORT, 0);
    slow.fetch();

    let mut prompt = instance.watch(PnpClass::Port).unwrap();
    let mut until = |last| {
        let mut heard = Vec::new();
        while heard.last().is_none_or(|&(event, _)| event != last) {
            let notice = prompt.next(PATIENCE).unwrap().unwrap();
            heard.push((notice.event, notice.guid.map_or(0, Guid::get)));
        }
        heard
    };
    let mut heard = until(RegComplete);
    heard.pop();
    for _ in 0..25 {
        for (up, last) in [(false, PortDown), (true, PortActive)] {
            instance.set_link(Guid::new(port).unwrap(), up).unwrap();
            heard.extend(until(last));
        }
    }
    slow.answer(0, 0);
    assert_eq!(slow.accept(heard.len() - 1), heard[1..]);
}

#[test]
fn a_client_that_falls_too_far_behind_is_told_and_holds_up_nobody() {
    let bed = Bed::boot();
    let instance = bed.instance();
    let port = Guid::new(port_guids(&bed)[0]).unwrap();
    let [mut slow, mut prompt] = [(); 2].map(|()| instance.watch(PnpClass::Port).unwrap());
    let mut until = |last| while prompt.next(PATIENCE).unwrap().unwrap().event != last {};
    until(RegComplete);
    for _ in 0..1100 {
        for (up, last) in [(false, PortDown), (true, PortActive)] {
            instance.set_link(port, up).unwrap();
            until(last);
        }
    }
    let mut kept = 0;
    let error = loop {
        match slow.next(PATIENCE) {
            Ok(notice) => kept += notice.map(|_| 1).expect("events were lost in silence"),
            Err(error) => break error,
        }
    };
    assert!(error.to_string().contains("STATUS_DATA_OVERRUN"), "{error}");
    // The one shown, and a full backlog in which the end of the replay took a place.
    assert_eq!(kept, 1 + 4095);
}

#[test]
fn a_watch_loses_nothing_to_a_request_that_is_cancelled() {
    let bed = Bed::boot();
    let process = bed.process();
    let instance = ibal::Instance::open_in(&process).unwrap();
    let port = Guid::new(port_guids(&bed)[0]).unwrap();
    let mut watch = instance.watch(PnpClass::Port).unwrap();
    let mut next = || watch.next(PATIENCE).map(|notice| notice.unwrap().event);
    while next().unwrap() != RegComplete {}

    // As the end of its thread would. The library's few files are the process's first handles.
    (1..64).for_each(|handle| _ = process.cancel_io(testbed::Handle(handle)));
    instance.set_link(port, false).unwrap();

    assert_eq!(next().unwrap(), PortDown);
}

#[test]
fn a_registration_does_not_visit_the_others() {
    let bed = Bed::boot();
    let instance = bed.instance();
    let register = || {
        let mut watch = instance.watch(PnpClass::Ca).unwrap();
        while watch.next(PATIENCE).unwrap().unwrap().event != RegComplete {}
        watch
    };
    let _others = Vec::from_iter((0..500).map(|_| register()));
    // At this level each reference to an object is a record.
    let records = |level| {
        let state = instance.control_trace(Some(level), Some(u32::MAX)).unwrap();
        state.written + state.dropped
    };
    let before = records(5);
    drop(register());
    let made = records(2) - before;
    assert!((1..500).contains(&made), "{made} records");
}
