//! Whom the bridge serves. These tests speak ibsim's protocol to a bridge of their own, some as another user.
//! They are a program apart, because a child that another test starts would hold their sockets for a moment.

#![cfg(target_os = "linux")]

use std::io::ErrorKind;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use ibal::Instance;
use ibal::mad::smp::{NodeInfo, Smp};
use ibal::mad::{Attribute, Method};
use ibal::testbed::{Account, Config, Machine};
use ibtools::bridge::Bridge;
use rustix::thread::{Uid, set_thread_res_uid};
use zerocopy::IntoBytes;

const PATIENCE: Duration = Duration::from_secs(60);
const NOBODY: u32 = 65534;
const CONNECT: u32 = 1;
const NODE_INFO: u32 = 7;

/// Runs `work` on a thread of another user.
fn as_nobody<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let run = || {
        let nobody = Uid::from_raw(NOBODY);
        set_thread_res_uid(nobody, nobody, nobody).expect("only root can become another user");
        work()
    };
    std::thread::scope(|scope| scope.spawn(run).join().unwrap())
}

/// The fields are in the order in which they must be dropped.
struct Simulator {
    bridge: Bridge,
    name: String,
    _machine: Machine,
}

impl Simulator {
    fn start(test: &str) -> Self {
        let machine = Machine::boot(&Config::new(std::env::var_os("IBBUS_SYS").unwrap())).unwrap();
        let instance = Instance::open_in(&machine.spawn(Account::Administrator)).unwrap();
        let name = format!("{test}-{}", std::process::id());
        Self { bridge: Bridge::start(&instance, &name).unwrap(), name, _machine: machine }
    }

    #[track_caller]
    fn assert_reports(&self, words: &str) {
        let problem = self.bridge.next_problem(PATIENCE).unwrap();
        assert!(problem.contains(words), "{problem}");
    }
}

fn address(simulator: &str, socket: &str) -> SocketAddr {
    SocketAddr::from_abstract_name(format!("{simulator}:{socket}\0")).unwrap()
}

fn bind(simulator: &str, socket: &str) -> UnixDatagram {
    let socket = UnixDatagram::bind_addr(&address(simulator, socket)).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

fn send_control(from: &UnixDatagram, simulator: &str, slot: u32, kind: u32, id: u32) {
    let mut message = [0_u32; 20];
    message[..5].copy_from_slice(&[0xdead_beef, slot, kind, 44, id]);
    from.send_to_addr(message.as_bytes(), &address(simulator, "ctl")).unwrap();
}

/// The first word of the reply's payload, which after a connect is the slot, or `None` after a refusal.
fn ask(from: &UnixDatagram, simulator: &str, slot: u32, kind: u32, id: u32) -> Option<u32> {
    send_control(from, simulator, slot, kind, id);
    let mut reply = [0_u32; 20];
    from.recv(reply.as_mut_bytes()).unwrap();
    (reply[2] == kind).then_some(reply[4])
}

/// Attaches program `id` as the preload library does, and gives its slot and its data socket.
fn attach(simulator: &str, id: u32) -> Option<(u32, UnixDatagram)> {
    let [control, data] = ["ctl", "in"].map(|socket| bind(simulator, &format!("{socket}{id}")));
    ask(&control, simulator, 0, CONNECT, id).map(|slot| (slot, data))
}

/// Sends a request for the NodeInfo of LID 1.
fn send_smp(data: &UnixDatagram, simulator: &str, slot: u32, transaction: u64) {
    let mut request = Smp::new(Method::GET, NodeInfo::ID, 0);
    request.header.transaction_id.set(transaction);
    let envelope = [1 << 48, 0, 0, 256].map(u64::to_be_bytes);
    let datagram = [envelope.as_flattened(), request.as_bytes()].concat();
    data.send_to_addr(&datagram, &address(simulator, &format!("out{slot}"))).unwrap();
}

/// The transaction ID of the next response.
fn next_response(data: &UnixDatagram) -> u8 {
    let mut datagram = [0; 288];
    data.recv(&mut datagram).unwrap();
    assert_eq!(datagram[32 + 3], 0x81);
    datagram[32 + 15]
}

#[test]
fn a_slot_whose_address_is_taken_is_passed_over() {
    let Simulator { name, .. } = &Simulator::start("taken");
    let _taken = bind(name, "out0");
    let (slot, data) = attach(name, 1).unwrap();
    send_smp(&data, name, slot, 7);
    assert_eq!((slot, next_response(&data)), (1, 7));
}

#[test]
fn a_program_that_has_gone_loses_its_slot_whoever_takes_its_address() {
    let Simulator { name, .. } = &Simulator::start("gone");
    drop(attach(name, 1).unwrap());
    let successor = bind(name, "in1");
    assert_eq!(attach(name, 2).unwrap().0, 0);
    successor.set_nonblocking(true).unwrap();
    assert_eq!(successor.recv(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn a_request_from_a_socket_without_an_address_is_refused() {
    let simulator = Simulator::start("unnamed");
    let (slot, _data) = attach(&simulator.name, 1).unwrap();
    send_control(&UnixDatagram::unbound().unwrap(), &simulator.name, slot, NODE_INFO, 0);
    simulator.assert_reports("not its sender's");
    assert!(attach(&simulator.name, 2).is_some());
}

mod as_root {
    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn another_user_cannot_attach_or_use_a_slot() {
        let simulator = Simulator::start("stranger");
        let name = &simulator.name;
        let (slot, data) = attach(name, 1).unwrap();
        assert!(as_nobody(|| attach(name, 2)).is_none());
        // The program's control socket has closed, so its address is free for anyone.
        assert_eq!(as_nobody(|| ask(&bind(name, "ctl1"), name, slot, NODE_INFO, 0)), None);
        simulator.assert_reports("user 65534 is refused");
        assert_eq!(simulator.bridge.next_problem(Duration::ZERO), None);
        send_smp(&data, name, slot, 7);
        assert_eq!(next_response(&data), 7);
    }

    #[test]
    #[ignore = "needs root"]
    fn another_users_datagram_is_not_sent() {
        let Simulator { name, .. } = &Simulator::start("datagram");
        let (slot, data) = attach(name, 1).unwrap();
        as_nobody(|| send_smp(&data, name, slot, 6));
        send_smp(&data, name, slot, 7);
        assert_eq!(next_response(&data), 7);
    }

    #[test]
    #[ignore = "needs root"]
    fn nothing_is_delivered_to_another_users_socket() {
        let simulator = Simulator::start("receiver");
        let name = &simulator.name;
        let _data = as_nobody(|| bind(name, "in1"));
        assert_eq!(ask(&bind(name, "ctl1"), name, 0, CONNECT, 1), None);
        simulator.assert_reports("belongs to user 65534");
    }

    #[test]
    #[ignore = "needs root"]
    fn a_users_bridge_serves_that_user_and_root() {
        let driver = std::env::var_os("IBBUS_SYS").unwrap();
        let machine = Machine::boot(&Config::new(driver)).unwrap();
        let instance = Instance::open_in(&machine.spawn(Account::Administrator)).unwrap();
        let name = &format!("owner-{}", std::process::id());
        let _bridge = as_nobody(|| Bridge::start(&instance, name).unwrap());
        assert!(as_nobody(|| attach(name, 1)).is_some() && attach(name, 2).is_some());
    }
}
