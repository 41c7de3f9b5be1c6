//! Alternate paths, and failing over to them.

use ibal::cm::{Connection, End, Options};
use ibal::mad::sa::{PathRecord, Selected};
use ibal::{ApmState, CompletionStatus, EventCode, LinkState, PortNumber, Work};
use system_tests::{Node, PATIENCE, eventually};

use crate::{connected, path, transfer, two_adapters};

fn set_link(node: &Node, port: u8, up: bool) {
    let query = || node.adapter.port(PortNumber::new(port).unwrap()).unwrap().attr;
    node.instance.set_link(query().guid, up).unwrap();
    eventually("the port has changed", || (query().link_state == LinkState::Active) == up);
}

/// One retry, so that a dead path is soon given up.
fn impatient(alternate: Option<PathRecord>) -> Options<'static> {
    Options { retries: 1, alternate, ..Options::default() }
}

#[track_caller]
fn assert_migrated(sides: [&Connection; 2], port: u8) {
    for side in sides {
        assert_eq!(side.next_event(PATIENCE).map(|event| event.code), Some(EventCode::QpApm));
        let attr = side.query().unwrap();
        assert_eq!(
            (attr.primary_port, attr.apm_state),
            (PortNumber::new(port), ApmState::Migrated)
        );
    }
}

#[test]
fn a_connection_fails_over_is_given_a_new_path_and_fails_back() {
    let bed = two_adapters();
    let (a, b) = bed.nodes();
    let (client, server) = connected(&a, &b, &impatient(Some(path(&a, &b, 2))));
    transfer(1, (&a, &client), (&b, &server));
    set_link(&a, 1, false);
    transfer(2, (&a, &client), (&b, &server));
    assert_migrated([&client, &server], 2);

    set_link(&a, 1, true);
    client.load_alternate_path(&path(&a, &b, 1)).unwrap();
    transfer(3, (&a, &client), (&b, &server));
    set_link(&b, 2, false);
    transfer(4, (&b, &server), (&a, &client));
    assert_migrated([&client, &server], 1);
    client.disconnect().unwrap();
    assert_eq!(server.ended(PATIENCE).unwrap(), Some(End::Disconnected));
}

#[test]
fn without_an_alternate_path_the_same_failure_ends_the_transfer() {
    let bed = two_adapters();
    let (a, b) = bed.nodes();
    let (client, _server) = connected(&a, &b, &impatient(None));
    set_link(&a, 1, false);
    client.post(Work::write(1, a.memory.segment(..8), b.memory.remote(0))).unwrap();
    a.expect(1, CompletionStatus::TimeoutRetryErr);
}

#[test]
fn an_idle_connection_whose_path_has_failed_disconnects_over_the_other() {
    let bed = two_adapters();
    let (a, b) = bed.nodes();
    let options = Options { response_timeout: 15, ..impatient(Some(path(&a, &b, 2))) };
    let (client, server) = connected(&a, &b, &options);
    set_link(&b, 1, false);
    drop(client);
    assert_eq!(server.ended(PATIENCE).unwrap(), Some(End::Disconnected));
}

#[test]
fn a_path_that_cannot_serve_is_refused_and_the_connection_goes_on() {
    let bed = two_adapters();
    let (a, b) = bed.nodes();
    let (client, server) = connected(&a, &b, &Options::default());
    let [mut narrow, mut astray] = [path(&a, &b, 2); 2];
    (narrow.mtu, astray.dlid) = (Selected(1), astray.slid);
    for (side, path, words) in [
        (&client, narrow, "same MTU"),
        (&client, astray, "INVALID_LID"),
        (&server, path(&b, &a, 2), "IB_INVALID_STATE"),
    ] {
        let message = side.load_alternate_path(&path).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
    assert_eq!([&client, &server].map(|side| side.query().unwrap().alternate_av), [None; 2]);
    transfer(1, (&a, &client), (&b, &server));
}
