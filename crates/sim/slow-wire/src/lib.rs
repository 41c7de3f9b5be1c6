//! A wire between each port of a software fabric and its switch, which has none of the fabric's conveniences.
//!
//! A packet becomes bytes with both checksums, and waits in a short queue. Another thread parses it, and gives it to the
//! switch. So the transport gets no burst, no answer within a transmit and no word of a packet's source QP, and it
//! finds the port busy. A network port is like that.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

use std::collections::VecDeque;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use complib_kmode::host::passive;
use complib_kmode::mem::{Arc, Tag, unsize};
use iba::Gid;
use iba::packet::{ParseError, parse, write_crcs};
use parking_lot::{Condvar, Mutex, MutexGuard};
use soft_hca::{Config, Fabric};
use soft_transport::{
    Ingress, Origin, Packet, PkeyTable, Port, PortId, SoftTransport, Transmitted,
};

/// The packets that may be on their way, from all ports. It is less than a requester's window, so that every long
/// message finds its port busy.
const QUEUE_DEPTH: usize = 24;
/// The least time that a packet takes.
const DELAY: Duration = Duration::from_micros(20);
const TAG: Tag = Tag::new(b"Wire");

/// The wires of one fabric, and their thread. Drop it before the fabric is stopped.
pub struct SlowWire {
    shared: std::sync::Arc<Shared>,
    switch: std::sync::Arc<SwitchSide>,
    thread: Option<JoinHandle<()>>,
}

/// What has happened so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Statistics {
    /// Packets that have been parsed and have reached the switch.
    pub carried: u64,
    /// Transmits that found the queue full.
    pub busy: u64,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    frames: VecDeque<Frame>,
    /// The ports that have said that they are busy.
    to_wake: Vec<PortId>,
    paused: bool,
    stopped: bool,
    statistics: Statistics,
}

struct Frame {
    from: PortId,
    bytes: Vec<u8>,
    due: Instant,
}

/// The far end of the wires: the fabric's own ports.
struct SwitchSide {
    transport: Arc<SoftTransport>,
    ports: Vec<Arc<dyn Port>>,
}

/// The near end of one wire. Its addresses are those of the fabric's port.
struct WirePort {
    id: PortId,
    fabric_port: Arc<dyn Port>,
    shared: std::sync::Arc<Shared>,
}

impl SlowWire {
    /// Starts a fabric with a wire on each port.
    ///
    /// # Panics
    ///
    /// If the fabric does not start.
    pub fn start(config: Config) -> (Fabric, Self) {
        let (shared, mut ports) = (std::sync::Arc::new(Shared::default()), Vec::new());
        let fabric = Fabric::start_with(passive(), config, |id, fabric_port| {
            ports.push(fabric_port.clone());
            let port = WirePort { id, fabric_port, shared: shared.clone() };
            unsize!(Arc::try_new(TAG, port).expect("memory for a port") => dyn Port)
        });
        let fabric = fabric.expect("the fabric starts");
        let switch =
            std::sync::Arc::new(SwitchSide { transport: fabric.transport().clone(), ports });
        let thread = thread::spawn({
            let (shared, switch) = (shared.clone(), switch.clone());
            move || shared.carry_frames(&switch)
        });
        (fabric, Self { shared, switch, thread: Some(thread) })
    }

    /// Gives the switch any bytes, as if the port `from` had sent them. They have arrived on return.
    pub fn inject(&self, from: PortId, bytes: &[u8]) -> Result<(), ParseError> {
        self.switch.take(from, bytes)
    }

    /// Keeps every later packet in the queue, so that what a test sees does not depend on the wire's thread.
    pub fn pause(&self) {
        self.shared.queue.lock().paused = true;
    }

    /// Loses the packets that are in the queue.
    pub fn discard(&self) {
        let to_wake = {
            let mut queue = self.shared.queue.lock();
            queue.frames.clear();
            std::mem::take(&mut queue.to_wake)
        };
        to_wake.into_iter().for_each(|port| self.switch.transport.wake(port));
    }

    /// What has happened so far.
    pub fn statistics(&self) -> Statistics {
        self.shared.queue.lock().statistics
    }
}

impl Drop for SlowWire {
    fn drop(&mut self) {
        self.shared.queue.lock().stopped = true;
        self.shared.changed.notify_one();
        let ended = self.thread.take().map(JoinHandle::join);
        assert!(matches!(ended, Some(Ok(()))) || thread::panicking(), "the wire's thread failed");
    }
}

impl Shared {
    fn carry_frames(&self, switch: &SwitchSide) {
        let mut queue = self.queue.lock();
        while !queue.stopped {
            match queue.frames.front().filter(|_| !queue.paused).map(|frame| frame.due) {
                None => self.changed.wait(&mut queue),
                Some(due) if due > Instant::now() => drop(self.changed.wait_until(&mut queue, due)),
                Some(_) => {
                    let frame = queue.frames.pop_front().expect("the frame that is due");
                    let has_room = queue.frames.len() <= QUEUE_DEPTH / 2;
                    let to_wake =
                        if has_room { std::mem::take(&mut queue.to_wake) } else { vec![] };
                    MutexGuard::unlocked(&mut queue, || {
                        switch.take(frame.from, &frame.bytes).expect("the transport's own packet");
                        to_wake.into_iter().for_each(|port| switch.transport.wake(port));
                    });
                    queue.statistics.carried += 1;
                }
            }
        }
    }
}

impl SwitchSide {
    fn take(&self, from: PortId, bytes: &[u8]) -> Result<(), ParseError> {
        let (headers, payload) = parse(bytes)?;
        let (packet, mut origin) = (Packet::single(&headers, payload.into()), Origin::default());
        let port = &self.ports[usize::from(from.0)];
        loop {
            match self.transport.with_ingress(|ingress| port.transmit(&packet, origin, ingress)) {
                Transmitted::Taken => return Ok(()),
                Transmitted::Partly(resume) => origin.resume = resume,
                // The switch's own thread empties its inbox.
                Transmitted::Busy => thread::sleep(DELAY),
            }
        }
    }
}

impl Port for WirePort {
    fn lid(&self, path_bits: u8) -> u16 {
        self.fabric_port.lid(path_bits)
    }

    fn path_bits(&self, lid: u16) -> Option<u8> {
        self.fabric_port.path_bits(lid)
    }

    fn gid(&self) -> Gid {
        self.fabric_port.gid()
    }

    fn pkeys(&self) -> &PkeyTable {
        self.fabric_port.pkeys()
    }

    fn transmit(&self, packet: &Packet<'_>, _: Origin, _: &mut Ingress<'_>) -> Transmitted {
        assert_eq!(packet.count, 1, "a burst for a port that takes none");
        let mut bytes = vec![0; packet.wire_size()];
        packet.copy_to(&mut bytes).and_then(|()| write_crcs(&mut bytes)).expect("a whole packet");
        let mut queue = self.shared.queue.lock();
        if queue.frames.len() == QUEUE_DEPTH {
            queue.statistics.busy += 1;
            if !queue.to_wake.contains(&self.id) {
                queue.to_wake.push(self.id);
            }
            return Transmitted::Busy;
        }
        queue.frames.push_back(Frame { from: self.id, bytes, due: Instant::now() + DELAY });
        self.shared.changed.notify_one();
        Transmitted::Taken
    }
}
