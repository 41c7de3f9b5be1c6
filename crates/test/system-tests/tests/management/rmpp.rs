//! Many long messages at once, with the default timeouts.

use ibal::{CompletionStatus, Faults, OutgoingMad};
use system_tests::Bed;

use crate::*;

/// Sends `count` messages at once, and checks that each arrives whole and succeeds.
fn transfer(a: &Node, b: &Node, count: u64, length: usize) {
    let (client, server) = (client(a, Interface::General), server(b, LONG));
    for id in 0..count {
        client.send(OutgoingMad::new(&*long_request(id, length), address(b)).rmpp()).unwrap();
    }
    for _ in 0..count {
        let end = client.next(4 * PATIENCE).unwrap();
        let succeeded =
            matches!(end, Some(MadEvent::Finished { status: CompletionStatus::Success, .. }));
        assert!(succeeded, "{end:?}");
        let message = received(&server);
        let id = message.mad().header.transaction_id.get() as u32;
        assert!(message.bytes()[36..] == long_request(id.into(), length)[36..]);
    }
}

#[test]
fn a_thousand_transfers_at_once_lose_no_datagram() {
    let bed = Bed::boot();
    let (a, b) = bed.nodes();
    transfer(&a, &b, 1000, 20_000);
    assert_eq!(drops(&a), []);
}

#[test]
#[ignore = "waits for several timeouts of 5 s"]
fn transfers_survive_the_loss_of_one_packet_in_twenty() {
    let bed = Bed::boot();
    let (a, b) = bed.nodes();
    bed.set_faults(Faults { seed: 1, loss: Faults::ALWAYS / 20, ..Faults::default() }).unwrap();
    transfer(&a, &b, 500, 1000);
    assert!(drops(&a).iter().all(|(cause, _)| *cause != DropCause::RmppViolation));
}
