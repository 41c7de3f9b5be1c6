//! The connection manager, through its ioctls and through `ibal::cm`.

mod awaiting;
mod counts;
mod endings;
mod failures;
mod ioctls;
mod library;
mod loss;
mod managed;
mod migration;
mod raw_pair;
mod slow_clients;
mod wireshark;

use ibal::cm::{Connection, Listener, Options};
use ibal::mad::sa::PathRecord;
use ibal::{PortNumber, QpType, Work};
use system_tests::{Bed, Node, PATIENCE, pattern};

const SERVICE: u64 = 0x1000_0000_0000_0042;
const RC: QpType = QpType::ReliableConnected;

/// A machine with two adapters of two ports.
fn two_adapters() -> Bed {
    Bed::with(|config| config.dword("SoftAdapters", 2))
}

/// The path from a port of one node's adapter to the port with that number on the other's.
fn path(from: &Node, to: &Node, port: u8) -> PathRecord {
    let port = PortNumber::new(port).unwrap();
    let administrator = from.adapter.subnet_administrator(port).unwrap();
    administrator.path_to_port(to.adapter.port(port).unwrap().attr.guid).unwrap().unwrap()
}

/// Runs `server` on another thread while `client` runs on this one.
fn both<C, S: Send>(client: impl FnOnce() -> C, server: impl FnOnce() -> S + Send) -> (C, S) {
    std::thread::scope(|scope| {
        let server = scope.spawn(server);
        (client(), server.join().unwrap())
    })
}

/// A client on `a` and a server on `b`, between their first ports.
fn connected(a: &Node, b: &Node, options: &Options<'_>) -> (Connection, Connection) {
    let listener = Listener::bind(&b.instance, SERVICE).unwrap();
    both(
        || Connection::connect_with(a.qp(RC), &path(a, b, 1), SERVICE, options).unwrap(),
        || listener.next(PATIENCE).unwrap().unwrap().accept(b.qp(RC), &Options::default()).unwrap(),
    )
}

/// Sends a message of several packets, and checks that it arrives.
#[track_caller]
fn transfer(seed: u64, (from, sender): (&Node, &Connection), (to, receiver): (&Node, &Connection)) {
    let data = pattern(seed, 10_000);
    from.memory.write(0, &data);
    receiver.post_recv(1, to.memory.segment(20_000..)).unwrap();
    sender.post(Work::send(2, from.memory.segment(..data.len()))).unwrap();
    assert_eq!((to.success(1).length as usize, from.success(2).wr_id), (data.len(), 2));
    assert_eq!(to.memory.to_vec(20_000..30_000), data);
}
