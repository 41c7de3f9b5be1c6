//! The RoCE port, on the testbed's network in memory. The transport suite runs over it too.

mod addresses;
mod datagrams;
mod forger;
mod link;
mod loss;
mod mtu;
mod safety;
mod settings;
mod shortage;

use ibal::roce::{Counter, Report};
use ibal::{Instance, QueuePair, Work};
use system_tests::{Bed, Node, eventually, pattern};
use testbed::net::Network;

fn machine(network: &Network, host: u8) -> Bed {
    Bed::on_network(network, host, |config| config)
}

fn report(instance: &Instance) -> Report {
    instance.roce().unwrap().expect("there is no RoCE port")
}

/// Does `cause`, and waits until that has been counted once.
#[track_caller]
fn counts(node: &Node, counter: Counter, cause: impl FnOnce()) {
    let before = report(&node.instance).count(counter);
    cause();
    eventually(counter.name(), || report(&node.instance).count(counter) == before + 1);
}

/// Checks that a write arrives whole.
#[track_caller]
fn write(from: &Node, qp: &QueuePair, to: &Node, seed: u64) {
    let bytes = pattern(seed, 20_000);
    from.memory.write(0, &bytes);
    qp.post(Work::write(seed, from.memory.segment(..bytes.len()), to.memory.remote(0))).unwrap();
    from.success(seed);
    assert!(to.memory.to_vec(..bytes.len()) == bytes);
}
