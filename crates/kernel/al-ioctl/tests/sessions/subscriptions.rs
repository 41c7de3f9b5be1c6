//! The PnP registrations of processes.

use std::sync::atomic::Ordering::SeqCst;

use host_rig::{Logger, Process, Rig, Sent, eventually};
use ibal_abi::request::*;
use ibal_abi::{Request, ntstatus, raw};
use verbs::{PnpClass, PnpEvent};
use zerocopy::{FromBytes, IntoBytes};

use crate::client::*;

struct Subscriber<'a> {
    process: &'a Process,
    file: u64,
    handle: u64,
    request: Sent,
}

impl<'a> Subscriber<'a> {
    fn new(process: &'a Process, pnp_class: u32, sync_event: u64) -> Self {
        let (file, results) = (process.open_as::<BindPnp>(), process.map(16, true));
        let input = RegPnpIn {
            pnp_class,
            sync_event,
            p_hdl: results,
            p_status: results + 8,
            ..Default::default()
        };
        let request = process.send::<RegPnp>(file, &input);
        Self {
            process,
            file,
            handle: u64::read_from_bytes(&process.read(results, 8)).unwrap(),
            request,
        }
    }

    fn peek(&self) -> Result<(u64, raw::PnpRec), i32> {
        let header: PnpEventOut = self.request.output()?;
        let record = self.process.ioctl(
            Process::MAIN,
            PollPnp::CODE,
            header.evt_hdl.as_bytes(),
            header.evt_size as usize,
        );
        Ok((header.evt_hdl, raw::PnpRec::read_from_prefix(&record.wait()?).unwrap().0))
    }

    fn rearm(&mut self, last_evt_hdl: u64, context: Option<u64>) {
        let input = RearmPnpIn {
            pnp_hdl: self.handle,
            last_evt_hdl,
            last_evt_context: context.unwrap_or(0),
            last_evt_status: context.is_none().into(),
            ..Default::default()
        };
        self.request = self.process.send::<RearmPnp>(self.file, &input);
    }

    /// Takes the next event, and answers with a context or a failure.
    fn take(&mut self, answer: Option<u64>) -> Result<(PnpEvent, u64, u64), i32> {
        let (event, record) = self.peek()?;
        self.rearm(event, answer);
        Ok((PnpEvent::from_raw(record.pnp_event).unwrap(), record.guid.get(), record.context))
    }
}

#[test]
fn contexts_follow_each_guid_and_a_failure_ends_its_events() {
    use PnpEvent::*;
    let (mut rig, _) = rig();
    let process = Process::bound(&rig.server);
    let (event, sets) = process.event();
    let mut client =
        Subscriber::new(&process, PnpClass::Port.to_raw() | PNP_REG_SYNC | PNP_REG_COMPLETE, event);

    assert_eq!(client.take(Some(7)), Ok((PortAdd, 0x11, 0)));
    assert_eq!(client.take(None), Ok((PortInit, 0x11, 7)));
    assert_eq!(client.take(Some(1)), Ok((PortAdd, 0x12, 0)));
    for (step, context) in [(PortInit, 1), (PortArmed, 2), (PortActive, 3)] {
        assert_eq!(client.take(Some(context + 1)), Ok((step, 0x12, context)));
    }
    assert_eq!(sets.load(SeqCst), 0);
    assert_eq!(client.take(Some(0)), Ok((RegComplete, 0, 0)));
    eventually("the sync event is set", || sets.load(SeqCst) == 1);

    rig.remove();
    assert_eq!(client.take(Some(5)), Ok((PortDown, 0x12, 4)));
    assert_eq!(client.take(Some(6)), Ok((PortRemove, 0x12, 5)));
    drop(process);
    rig.finish();
}

#[test]
fn an_event_survives_a_cancelled_request_and_a_wrong_answer() {
    let (mut rig, _) = rig();
    let process = Process::bound(&rig.server);
    let mut client = Subscriber::new(&process, PnpClass::Ca.to_raw(), 0);
    client.take(Some(0)).unwrap();
    client.request.cancel();

    rig.remove();
    client.rearm(0, Some(0));
    let shown = client.peek().unwrap();
    client.rearm(shown.0 + 1, Some(0));

    assert_eq!(shown.1.pnp_event, PnpEvent::CaRemove.to_raw());
    assert_eq!(client.peek(), Ok(shown));
    drop(process);
    rig.finish();
}

/// How many events a client gets that has slept through thousands, before it is told of the loss.
fn events_kept((mut rig, logger): (Rig, Logger)) -> usize {
    let process = Process::bound(&rig.server);
    let mut slow = Subscriber::new(&process, PnpClass::Port.to_raw(), 0);
    slow.peek().unwrap();
    for _ in 0..400 {
        rig.remove();
        rig.add(logger.adapter()).unwrap();
    }
    let delivered = std::iter::from_fn(|| slow.take(Some(0)).ok()).count();
    assert_eq!(slow.peek(), Err(ntstatus::DATA_OVERRUN));
    drop(process);
    rig.finish();
    delivered
}

#[test]
fn a_long_backlog_counts_against_the_quota() {
    let kept = events_kept(rig_with_room(64 << 10));
    assert!((64..256).contains(&kept), "{kept} events");
}

#[test]
fn deregistering_cancels_the_waiting_request_and_releases_a_sync_waiter() {
    let (rig, _) = rig();
    let process = Process::bound(&rig.server);
    let (event, sets) = process.event();
    let mut idle = Subscriber::new(&process, PnpClass::Ca.to_raw(), 0);
    idle.take(Some(0)).unwrap();
    let replaying = Subscriber::new(&process, PnpClass::Port.to_raw() | PNP_REG_SYNC, event);

    for client in [&idle, &replaying] {
        let deregister =
            || process.send::<DeregPnp>(client.file, &DeregPnpIn { h_pnp: client.handle }).wait();
        assert_eq!([deregister(), deregister()], [Ok(vec![]), Err(ntstatus::INVALID_PARAMETER)]);
    }

    assert_eq!(idle.request.outcome(), Some((ntstatus::CANCELLED, vec![])));
    assert_eq!(sets.load(SeqCst), 1);
    drop(process);
    rig.finish();
}
