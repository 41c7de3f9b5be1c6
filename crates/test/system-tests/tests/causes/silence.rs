//! Requests that get no answer, or wait for ever. On hardware they all look alike.

use ibal::CompletionStatus::{RnrRetryErr, TimeoutRetryErr};
use ibal::{Connection, Endpoint, Faults, Work};
use system_tests::eventually;

use crate::Scene;

/// The write has several packets, of which only the first may be named.
#[track_caller]
fn assert_times_out(it: &Scene, cause: &str) {
    it.assert_fails(
        "write",
        Work::write(7, it.a.memory.segment(..20_000), it.b.memory.remote(0)),
        TimeoutRetryErr,
        cause,
    );
}

fn with_remote(change: impl Fn(Endpoint) -> Endpoint) -> impl Fn(Connection) -> Connection {
    move |connection| Connection { remote: change(connection.remote), ..connection }
}

#[test]
fn a_psn_that_is_ahead() {
    let it =
        Scene::with(|near| Connection { local: Endpoint { psn: 100, ..near.local }, ..near }, Some);
    assert_times_out(&it, "expected PSN 0, got 100");
}

#[test]
fn a_psn_that_is_behind() {
    let it = Scene::with(
        |near| near,
        |far| Some(with_remote(|remote| Endpoint { psn: 100, ..remote })(far)),
    );
    assert_times_out(&it, "expected PSN 100, got 0");
    it.assert_refused("expected PSN 100, got 0");
}

#[test]
fn a_wrong_qp_number_on_either_side() {
    let wrong = with_remote(|remote| Endpoint { qp: 999, ..remote });
    assert_times_out(&Scene::with(&wrong, Some), "no QP has the number 999");
    let it = Scene::with(|near| near, |far| Some(wrong(far)));
    assert_times_out(&it, &format!("QP {} is connected to QP 999", it.far.number()));
}

#[test]
fn a_wrong_lid_on_either_side() {
    let wrong = with_remote(|remote| Endpoint { lid: 77, ..remote });
    assert_times_out(&Scene::with(&wrong, Some), "no active port has LID 77");
    let it = Scene::with(|near| near, |far| Some(wrong(far)));
    assert_times_out(
        &it,
        &format!("the peer QP expects packets from LID 77, not {}", it.a.port.attr.lid),
    );
    let it = Scene::with(
        |near| Connection { remote: Endpoint { lid: near.local.lid, ..near.remote }, ..near },
        Some,
    );
    assert_times_out(
        &it,
        &format!("QP {} is not on the port with LID {}", it.far.number(), it.a.port.attr.lid),
    );
}

#[test]
fn a_peer_in_reset() {
    assert_times_out(&Scene::with(|near| near, |_| None), "the peer QP is in RESET");
}

#[test]
fn a_pulled_cable_at_either_end() {
    let it = Scene::new();
    it.bed.set_link(&it.a, false);
    assert_times_out(&it, "the QP's port is not active");
    let it = Scene::new();
    it.bed.set_link(&it.b, false);
    assert_times_out(&it, &format!("no active port has LID {}", it.b.port.attr.lid));
}

#[test]
fn the_loss_of_every_request_or_every_answer() {
    let lose_all_to = |it: &Scene, qp| {
        it.bed
            .set_faults(Faults { loss: Faults::ALWAYS, qp: Some(qp), ..Faults::default() })
            .unwrap()
    };
    let it = Scene::new();
    lose_all_to(&it, it.far.number());
    assert_times_out(&it, "fault injection loses the packets");
    let it = Scene::new();
    lose_all_to(&it, it.near.number());
    assert_times_out(&it, "the peer has had the request, but its answer does not arrive");
}

#[test]
fn no_receive_with_the_default_settings() {
    let it = Scene::new();
    it.near.post(Work::send(7, &[])).unwrap();
    eventually("the wait is reported", || it.near.cause().unwrap().is_some());
    // A machine that stalls may report it later.
    let cause = it.near.cause().unwrap().unwrap();
    let ibal::Cause::NoReceiveFor { seconds: seconds @ 2.. } = cause else { panic!("{cause}") };
    let line =
        format!("QP {}: send 7 still waits: no receive posted for {seconds} s", it.near.number());
    it.far.post_recv(9, &[]).unwrap();
    it.a.success(7);
    assert_eq!(it.bed.await_line(&line), 1);
}

#[test]
fn no_receive_with_few_retries() {
    let it = Scene::with(|near| Connection { rnr_retries: 2, ..near }, Some);
    it.assert_fails("send", Work::send(7, &[]), RnrRetryErr, "no receive posted in 3 tries");
}
