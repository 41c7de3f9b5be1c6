//! Races, teardown, and failures of memory and of the adapter.

use std::collections::HashSet;
use std::sync::mpsc::Sender;
use std::time::Duration;

use access_layer::mad::*;
use complib_kmode::host::{fail_allocation, passive};
use complib_kmode::mem::Arc;
use host_rig::eventually;
use verbs::CompletionStatus::{Canceled, Success, TimeoutRetryErr};
use verbs::{EventCode, Status};

use crate::subnet::*;

fn echo(subnet: &Subnet, port: usize) -> Arc<Agent> {
    let claim = Some(Claim::new(PLAIN, 1, &[iba::mad::Method::GET]));
    let answer = |agent: &_, request: Incoming| {
        // This is refused once the agent is closing.
        let _ = Agent::send(agent, to_port(&response(&request), request.reply_address()), drop);
    };
    subnet.ports[port].open(Interface::General, Mode::Default, claim, answer).unwrap()
}

#[test]
fn each_send_is_reported_once_when_cancel_response_timeout_and_close_race() {
    let subnet = Subnet::new();
    let server = echo(&subnet, 1);
    let (mut next, mut outcomes) = (random(3), HashSet::new());
    for round in (0..40).step_by(3) {
        let client = subnet.client(0);
        let mut ids: Vec<u64> = (0..64)
            .map(|id| {
                let retry = Retry::new(Duration::from_micros(1 + next() % 2000), next() as u32 % 2);
                let retry = if id % 8 < 2 { FOREVER } else { retry };
                client.ask(&get(PLAIN, id), subnet.address(1 + id as usize % 2), retry).0
            })
            .collect();
        let mut reports: Vec<Finished> = (0..round).map(|_| client.end()).collect();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                ids.iter().rev().step_by(3).for_each(|&id| _ = client.agent.cancel(SendId(id)))
            });
            scope.spawn(|| client.agent.close(passive()));
            client.agent.close(passive());
            reports.extend(client.finished.try_iter());
        });
        assert!(reports.iter().all(|it| it.response.is_some() == (it.status == Success)));
        outcomes.extend(reports.iter().map(|it| it.status));
        let mut reported: Vec<u64> = reports.iter().map(|it| it.id.0).collect();
        reported.sort_unstable();
        ids.sort_unstable();
        assert_eq!(reported, ids);
    }
    assert_eq!(outcomes, [Success, TimeoutRetryErr, Canceled].into());
    subnet.finish(server);
}

#[test]
fn a_callback_may_reenter_the_agent_that_is_closing() {
    fn chain(agent: &Arc<Agent>, to: Address, refused: Sender<Status>) {
        let (again, report) = (agent.clone(), refused.clone());
        let done = move |finished: Finished| {
            assert_eq!(again.cancel(finished.id), Err(Status::NotFound));
            chain(&again, to, report);
        };
        if let Err(status) =
            Agent::send(agent, to_port(&get(PLAIN, 1), to).awaiting(millis(1, 0)), done)
        {
            refused.send(status).unwrap();
        }
    }
    let subnet = Subnet::new();
    let (server, client, (refused, refusals)) =
        (echo(&subnet, 1), subnet.client(0), std::sync::mpsc::channel());
    (0..20).for_each(|index| chain(&client.agent, subnet.address(1 + index % 2), refused.clone()));
    eventually("the chains are running", || subnet.dropped(2) > 100);
    client.agent.close(passive());
    assert_eq!(refusals.try_iter().collect::<Vec<_>>(), [Status::InvalidHandle; 20]);
    subnet.finish((server, client));
}

#[test]
fn closing_waits_for_a_callback_that_is_running() {
    let subnet = Subnet::new();
    let (client, (entered, has_entered)) = (subnet.client(0), std::sync::mpsc::channel());
    let left = std::sync::Arc::new(std::sync::atomic::AtomicBool::new(false));
    let mark = left.clone();
    let done = move |_| {
        entered.send(()).unwrap();
        std::thread::sleep(Duration::from_millis(30));
        mark.store(true, std::sync::atomic::Ordering::SeqCst);
    };
    Agent::send(
        &client.agent,
        to_port(&get(PLAIN, 1), subnet.address(1)).awaiting(millis(1, 0)),
        done,
    )
    .unwrap();
    has_entered.recv_timeout(PATIENCE).unwrap();
    client.agent.close(passive());
    assert!(left.load(std::sync::atomic::Ordering::SeqCst));
    subnet.finish(client);
}

#[test]
fn removal_reports_every_send_and_a_late_completion_finds_nothing() {
    let mut subnet = Subnet::new();
    let (client, server, to) =
        (subnet.client(0), subnet.server(1, PLAIN, Mode::Default), subnet.address(1));
    subnet.tap.state().muted = true;
    (0..500).for_each(|id| _ = client.ask(&get(PLAIN, id), to, FOREVER));
    let no_memory = fail_allocation(0);
    subnet.rig.remove();
    assert!(!no_memory.happened(), "the removal has allocated");
    drop(no_memory);
    assert_eq!(client.finished.try_iter().filter(|it| it.status == Canceled).count(), 500);
    server.received.try_iter().for_each(drop);

    subnet.tap.unmute();
    assert_eq!(client.try_send(to_port(&get(PLAIN, 1), to)), Err(Status::InvalidHandle));
    let reopened = subnet.ports[0].open(Interface::General, Mode::Raw, None, |_, _| {});
    assert_eq!(reopened.err(), Some(Status::InvalidState));
    assert!(server.received.try_recv().is_err());
    subnet.finish((client, server));
}

#[test]
fn a_failed_qp_is_replaced_and_its_services_go_on() {
    let subnet = Subnet::new();
    let (server, client) = (echo(&subnet, 1), subnet.client(0));
    for first_try_fails in [true, false] {
        let before = subnet.tap.sinks().len();
        subnet.tap.state().refuses_opens = first_try_fails;
        for sink in subnet.tap.sinks() {
            sink.event(EventCode::QpFatal.into());
        }
        if first_try_fails {
            eventually("all six restarts have failed", || subnet.tap.state().refused_opens >= 6);
            assert_eq!(subnet.tap.sinks().len(), before, "a QP has come back");
        }
        client.ask(&get(PLAIN, 1), subnet.address(1), millis(5, 6000));
        subnet.tap.state().refuses_opens = false;
        eventually("all six QPs are new", || subnet.tap.sinks().len() >= before + 6);
        assert_eq!(client.end().status, Success);
        client.ask(&get(PLAIN, 2), subnet.address(1), millis(5, 6000));
        assert_eq!(client.end().status, Success);
    }
    subnet.finish((server, client));
}

#[test]
fn a_failure_at_any_step_of_any_port_undoes_the_whole_addition() {
    let rig = host_rig::Rig::start(Default::default());
    let failures = (0..).take_while(|&nth| {
        let config = soft_hca::Config { subnet_manager: false, ..Default::default() };
        let fabric = soft_hca::Fabric::start(passive(), config).unwrap();
        let adapter = fabric.adapters().next().unwrap();
        let first_port = adapter.query(passive(), None).unwrap().ports[0].attr.guid;
        let failure = fail_allocation(nth);
        let added = rig.layer.add_adapter(passive(), adapter);
        assert!(added.is_ok() || failure.happened(), "allocation {nth}");
        assert_eq!(added.is_ok(), rig.layer.mad_port(first_port).is_some());
        let failed = failure.happened();
        drop(failure);
        added.iter().for_each(|device| rig.layer.remove_adapter(passive(), device));
        fabric.stop(passive());
        failed
    });
    assert!(failures.count() > 40);
    rig.finish();
}

#[test]
fn a_send_without_memory_is_refused_and_the_next_one_works() {
    let subnet = Subnet::new();
    let (server, client) = (echo(&subnet, 1), subnet.client(0));
    let refusals = (0..).take_while(|&nth| {
        let (to, _failure) = (Destination::Port(subnet.address(1)), fail_allocation(nth));
        let sent = Outgoing::new(&get(PLAIN, 1), to)
            .and_then(|it| client.try_send(it.awaiting(millis(5, 6000))));
        sent.inspect_err(|status| assert_eq!(*status, Status::InsufficientMemory)).is_err()
    });
    assert!(refusals.count() >= 2);
    assert_eq!(client.end().status, Success);
    assert!(client.finished.try_recv().is_err());
    subnet.finish((server, client));
}
