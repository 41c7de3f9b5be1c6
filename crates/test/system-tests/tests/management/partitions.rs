//! P_Keys that a program sets, as a subnet manager would, decide who can talk.

use iba::mad::smp::{PkeyTable, Smp};
use iba::mad::{Attribute, Method, overlay_mut};
use ibal::{CompletionStatus, Connection, Interface, MadAddress, OutgoingMad, QpType, Work};
use system_tests::{Bed, Node, connect_with, eventually};

use crate::{FOREVER, client};

/// Gives the node's port the default partition, and `pkey` at index 1.
fn assign(manager: &Node, node: &Node, pkey: u16) {
    let mut smp = Smp::new(Method::SET, PkeyTable::ID, 0);
    overlay_mut::<PkeyTable, _>(&mut smp.data).pkeys[..2]
        .copy_from_slice(&[0xFFFF.into(), pkey.into()]);
    let request =
        OutgoingMad::new(&smp, MadAddress::subnet(node.port.attr.lid)).awaiting(FOREVER, 0);
    let response = client(manager, Interface::Subnet).call(request).unwrap();
    assert_eq!(response.mad().header.status_code(), 0);
    eventually("the port has the P_Key", || {
        node.adapter.port(node.port.attr.number).unwrap().pkeys[1] == pkey
    });
}

#[test]
fn a_pkey_mismatch_delivers_nothing_exhausts_the_retries_and_is_counted() {
    let bed = Bed::boot();
    let (a, b) = bed.nodes();
    let violations = || b.adapter.port(b.port.attr.number).unwrap().attr.pkey_ctr;
    // Two partitions, two limited members of one, and then a limited and a full member.
    for (pkeys, admitted) in [([0x8001, 0x8002], false), ([1, 1], false), ([1, 0x8001], true)] {
        assign(&a, &a, pkeys[0]);
        assign(&a, &b, pkeys[1]);
        let (near, far) = (a.qp(QpType::ReliableConnected), b.qp(QpType::ReliableConnected));
        connect_with((&a, &near), (&b, &far), |connection| Connection {
            pkey_index: 1,
            ack_timeout: if admitted { connection.ack_timeout } else { 8 },
            retries: 2,
            ..connection
        });
        let before = violations();
        far.post_recv(1, b.memory.segment(..)).unwrap();
        near.post(Work::send(2, a.memory.segment(..8))).unwrap();
        if admitted {
            assert_eq!((a.success(2).wr_id, b.success(1).length), (2, 8));
        } else {
            a.expect(2, CompletionStatus::TimeoutRetryErr);
            b.assert_quiet();
        }
        assert_eq!(violations() - before, if admitted { 0 } else { 3 });
    }
}
