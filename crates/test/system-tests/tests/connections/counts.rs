//! How many ioctls it takes to make a connection, as the driver's trace counts them.

use std::time::Duration;

use ibal::cm::{Connection, Listener, Options};
use ibal::diagnostics::Cursor;
use ibal::{Instance, QpType};
use system_tests::{Bed, eventually};

use crate::raw_pair::{LIFE, Pair};
use crate::{SERVICE, both, path, two_adapters};

/// The trace flags for ioctls and for the connection manager.
const DEV: u32 = 0x4000;
const CM: u32 = 0x400;
/// The reading of the trace, and the library's threads, which start once and renew their waits when they get to it.
const BACKGROUND: [&str; 5] =
    ["CONTROL_TRACE", "LIST_TRACE", "GET_MISC_CB_INFO", "BIND_CM", "CEP_WAIT_ANY"];

struct Trace {
    instance: Instance,
    cursor: Cursor,
    lines: Vec<String>,
}

impl Trace {
    fn start(bed: &Bed) -> Self {
        let instance = bed.instance();
        instance.control_trace(Some(4), Some(DEV | CM)).unwrap();
        Self { instance, cursor: Cursor::default(), lines: Vec::new() }
    }

    fn read_until(&mut self, words: &str) {
        eventually(words, || {
            let (records, _) = self.instance.trace(&mut self.cursor).unwrap();
            let texts = records.iter().map(|record| String::from_utf8_lossy(&record.text));
            self.lines.extend(texts.map(String::from));
            self.lines.iter().any(|line| line.contains(words))
        });
    }

    /// The ioctls since the start, in order.
    fn ioctls(&mut self) -> Vec<&str> {
        self.instance.allocation_sites().unwrap();
        self.read_until("LIST_SITES");
        let requests = self.lines.iter().filter(|line| line.contains(" bytes in, "));
        let names = requests.map(|line| line.rsplit(": ").nth(1).unwrap());
        let names = names.take_while(|name| *name != "LIST_SITES");
        names.filter(|name| !BACKGROUND.contains(name)).collect()
    }
}

#[test]
fn a_connect_and_an_accept_are_one_ioctl_each() {
    let bed = two_adapters();
    let (a, b) = bed.nodes();
    let [near, far] = [&a, &b].map(|node| node.qp(QpType::ReliableConnected));
    let (listener, path) = (Listener::bind(&b.instance, SERVICE).unwrap(), path(&a, &b, 1));
    let mut trace = Trace::start(&bed);
    let _connections = both(
        || Connection::connect_with(near, &path, SERVICE, &Options::default()).unwrap(),
        || {
            trace.read_until("IDLE to REQ_RCVD");
            let request = listener.next(Duration::ZERO).unwrap().unwrap();
            request.accept(far, &Options::default()).unwrap()
        },
    );
    assert_eq!(trace.ioctls(), ["CEP_CONNECT", "CEP_POLL", "CEP_ACCEPT"]);
}

#[test]
fn the_count_sees_each_of_winofeds_steps() {
    let bed = two_adapters();
    let mut pair = Pair::new(&bed);
    let mut trace = Trace::start(&bed);
    for (_, step) in &LIFE[..3] {
        step(&mut pair);
    }
    assert_eq!(
        trace.ioctls(),
        ["CEP_LISTEN", "CEP_PRE_REQ", "MODIFY_QP", "CEP_SEND_REQ", "CEP_GET_EVENT"]
    );
}
