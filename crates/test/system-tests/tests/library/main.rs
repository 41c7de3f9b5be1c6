//! What `ibal` adds to the verbs: ways to wait, memory that the program owns, and pcap files.

mod exits;
mod losses;
mod memory;
mod pcap;
mod stream;
mod waiting;

use ibal::{CompletionQueue, QpModify, QpType, QueuePair, ToRts};
use system_tests::Node;

/// A queue pair whose receives complete on `cq` as soon as they are posted.
fn flushing(node: &Node, cq: &CompletionQueue) -> QueuePair {
    let qp = node.pd.qp(QpType::UnreliableDatagram, cq).depth(1, 1024).create().unwrap();
    qp.activate(node.port.attr.number, 1).unwrap();
    qp.modify(&QpModify::Error).unwrap();
    qp
}

/// Has a queue pair in RTS raise `SqDrained`.
fn drain(qp: &QueuePair) {
    qp.modify(&QpModify::Sqd { event: true }).unwrap();
    qp.modify(&QpModify::Rts(ToRts::default())).unwrap();
}
