//! PnP listeners inside the driver.

use std::sync::{Arc as StdArc, Mutex, OnceLock, mpsc};
use std::time::Duration;

use access_layer::object::{AsyncDestroy, Destroyed, Held, Instance, Quotas, Ref};
use access_layer::pnp::{Interest, Listener, Notice, Registration};
use access_layer::{AccessLayer, Config};
use complib_kmode::host::passive;
use complib_kmode::mem::{Arc, Box, Tag};
use complib_kmode::{Passive, unsize};
use host_rig::{Logger, Rig, eventually};
use verbs::{EventCode, LinkState, PnpClass, Status};

fn rig() -> (Rig, Logger) {
    let (mut rig, logger) = (Rig::start(Config::default()), Logger::new(0x10));
    rig.add(logger.adapter()).unwrap();
    (rig, logger)
}

struct Callback<F>(F);

impl<F: Fn(&Held<'_, Registration>, &Notice) + Send + Sync + 'static> Listener for Callback<F> {
    fn notify(&self, _: Passive, registration: &Held<'_, Registration>, notice: &Notice) {
        self.0(registration, notice);
    }
}

/// An instance whose registrations write to one log.
struct Watcher {
    instance: Ref<Instance>,
    log: StdArc<Mutex<Vec<String>>>,
}

impl Watcher {
    fn new(layer: &Arc<AccessLayer>) -> Self {
        Self {
            instance: Instance::open(layer, Quotas::try_new(&Config::default()).unwrap()).unwrap(),
            log: StdArc::default(),
        }
    }

    fn listen(
        &self,
        class: PnpClass,
        callback: impl Fn(&Held<'_, Registration>, &Notice) + Send + Sync + 'static,
    ) {
        let listener = Box::try_new(Tag::new(b"Test"), Callback(callback)).unwrap();
        self.instance
            .register_pnp(
                passive(),
                Interest { class, complete: true },
                unsize!(listener => dyn Listener),
            )
            .unwrap();
    }

    fn watch(&self, name: &'static str, class: PnpClass) {
        let log = self.log.clone();
        self.listen(class, move |_, notice| {
            let guid = notice.subject.as_ref().map_or(0, |subject| subject.guid().get());
            log.lock().unwrap().push(format!(
                "{name}:{}:{guid:x}",
                notice.event.name().trim_start_matches("IB_PNP_")
            ));
        });
    }

    #[track_caller]
    fn expect(&self, events: &str) {
        let events: Vec<_> = events.split_whitespace().collect();
        eventually("the events have come", || self.log.lock().unwrap().len() >= events.len());
        assert_eq!(std::mem::take(&mut *self.log.lock().unwrap()), events);
    }

    fn skip_replay(&self, name: &str) {
        let end = format!("{name}:REG_COMPLETE:0");
        eventually("the replay has ended", || self.log.lock().unwrap().last() == Some(&end));
        self.log.lock().unwrap().clear();
    }

    fn finish(self, rig: Rig) {
        self.instance.destroy(passive()).unwrap();
        drop(self);
        rig.finish();
    }
}

#[test]
fn an_adapter_comes_oldest_registration_first_and_goes_newest_first() {
    let mut rig = Rig::start(Config::default());
    let watcher = Watcher::new(&rig.layer);
    for (name, class) in
        [("p", PnpClass::Port), ("a", PnpClass::Ca), ("q", PnpClass::Port), ("b", PnpClass::Ca)]
    {
        watcher.watch(name, class);
    }
    watcher.skip_replay("b");
    let logger = Logger::new(0x20);
    logger.state().ports[0].link_state = LinkState::Init;
    logger.state().ports[1].link_state = LinkState::Down;

    rig.add(logger.adapter()).unwrap();
    watcher.expect(
        "a:CA_ADD:20 b:CA_ADD:20
         p:PORT_ADD:21 p:PORT_INIT:21 p:PORT_ADD:22 p:PORT_DOWN:22
         q:PORT_ADD:21 q:PORT_INIT:21 q:PORT_ADD:22 q:PORT_DOWN:22",
    );
    rig.remove();
    watcher.expect(
        "q:PORT_DOWN:21 q:PORT_REMOVE:21 q:PORT_REMOVE:22
         p:PORT_DOWN:21 p:PORT_REMOVE:21 p:PORT_REMOVE:22
         b:CA_REMOVE:20 a:CA_REMOVE:20",
    );
    watcher.finish(rig);
}

#[test]
fn a_flap_that_is_over_before_the_query_is_still_reported() {
    let (rig, logger) = rig();
    let watcher = Watcher::new(&rig.layer);
    watcher.watch("p", PnpClass::Port);
    watcher.watch("q", PnpClass::Port);
    watcher.skip_replay("q");

    logger.raise(EventCode::PortDown, 2);

    watcher.expect(
        "q:PORT_DOWN:12 p:PORT_DOWN:12 p:PORT_INIT:12 q:PORT_INIT:12
         p:PORT_ARMED:12 q:PORT_ARMED:12 p:PORT_ACTIVE:12 q:PORT_ACTIVE:12",
    );
    watcher.finish(rig);
}

#[test]
fn a_change_of_lid_that_is_undone_before_the_query_is_still_reported() {
    let (rig, logger) = rig();
    let watcher = Watcher::new(&rig.layer);
    watcher.watch("p", PnpClass::Port);
    watcher.skip_replay("p");

    logger.raise(EventCode::LidChange, 2);

    watcher.expect("p:LID_CHANGE:12");
    watcher.finish(rig);
}

#[test]
fn the_poll_finds_changes_that_raised_no_event() {
    let mut rig =
        Rig::start(Config { poll_interval: Duration::from_millis(5), ..Config::default() });
    let logger = Logger::new(0x10);
    logger.state().ports.truncate(1);
    rig.add(logger.adapter()).unwrap();
    let watcher = Watcher::new(&rig.layer);
    watcher.watch("p", PnpClass::Port);
    watcher.skip_replay("p");

    {
        let mut state = logger.state();
        state.pkey = 0x8001;
        (state.ports[0].lid, state.ports[0].sm_sl, state.ports[0].subnet_timeout) = (9, 1, 18);
    }

    watcher.expect("p:PKEY_CHANGE:11 p:LID_CHANGE:11 p:SM_CHANGE:11 p:SUBNET_TIMEOUT_CHANGE:11");
    watcher.finish(rig);
}

#[test]
fn a_query_that_fails_is_repeated_even_without_the_poll() {
    let mut rig = Rig::start(Config { poll_interval: Duration::ZERO, ..Config::default() });
    let logger = Logger::new(0x10);
    rig.add(logger.adapter()).unwrap();
    let watcher = Watcher::new(&rig.layer);
    watcher.watch("p", PnpClass::Port);
    watcher.skip_replay("p");

    logger.state().failing_queries = 3;
    logger.raise(EventCode::PortDown, 2);

    watcher.expect("p:PORT_DOWN:12 p:PORT_INIT:12 p:PORT_ARMED:12 p:PORT_ACTIVE:12");
    watcher.finish(rig);
}

struct Tell(mpsc::Sender<()>);

impl Destroyed for Tell {
    fn destroyed(self, _: Passive) {
        self.0.send(()).unwrap();
    }
}

#[test]
fn a_callback_may_end_its_own_registration_and_is_not_called_again() {
    let (rig, _) = rig();
    let watcher = Watcher::new(&rig.layer);
    let (gone, wait) = mpsc::channel();
    let (layer, instance, first) = (rig.layer.clone(), watcher.instance.clone(), OnceLock::new());
    watcher.listen(PnpClass::Port, move |registration, notice| {
        assert_eq!(first.set(notice.event), Ok(()), "a second callback");
        let own: Ref<Registration> =
            instance.lookup(registration.object().handle().to_raw()).unwrap();
        let destroy = AsyncDestroy::prepare(&own).unwrap();
        assert!(destroy.start(&layer, Tell(gone.clone())).is_ok());
        assert!(matches!(
            destroy.start(&layer, Tell(gone.clone())),
            Err((Status::InvalidHandle, _))
        ));
    });
    watcher.watch("a", PnpClass::Ca);

    wait.recv().unwrap();
    watcher.expect("a:CA_ADD:10 a:REG_COMPLETE:0");
    watcher.finish(rig);
}

#[test]
fn an_adapter_with_impossible_ports_or_a_known_guid_is_refused() {
    let (mut rig, known) = rig();
    let spoilers: [fn(&mut Vec<verbs::PortAttr>); 3] =
        [Vec::clear, |ports| ports.reverse(), |ports| ports[1].guid = ports[0].guid];
    for spoil in spoilers {
        let logger = Logger::new(0x20);
        spoil(&mut logger.state().ports);
        assert_eq!(rig.add(logger.adapter()), Err(Status::InvalidSetting));
    }
    assert_eq!(rig.add(Logger::new(known.guid.get()).adapter()), Err(Status::InvalidGuid));
    let shares_a_port = Logger::new(known.guid.get() + 1);
    assert_eq!(rig.add(shares_a_port.adapter()), Err(Status::InvalidGuid));
    rig.finish();
}
