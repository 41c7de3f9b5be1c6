//! The way out: takes packets from QPs, and gives them to their ports.
//!
//! Whoever gives a QP work runs it here or schedules its DPC. One processor at a time transmits for a QP, which keeps
//! its packets in order. Another that comes meanwhile leaves its work to that one.

use core::ops::ControlFlow::{Break, Continue};

use complib_kmode::mem::Arc;
use complib_kmode::{Dpc, Progress, thread};
use iba::packet::Headers;

use crate::qp::{Outgoing, Qp};
use crate::transport::TxState;
use crate::wait_queue::WaitQueue;
use crate::{Ingress, Packet, Transmitted};

/// The rounds that a post makes itself at passive level, where the IRQL drops after each: about 2 MiB.
const PASSIVE_ROUNDS: usize = 20;

/// The most payload in a step of a DPC. A round has two, which from cold caches take about 10 µs together.
const DPC_STEP_BYTES: u32 = 32 << 10;

/// Runs a QP that has been given work, and leaves what remains to its DPC.
/// At dispatch level it makes one round, on its caller's DPC budget.
pub fn run_inline(qp: &Arc<Qp>) {
    let mut queue = RunQueue::starting_with(qp);
    queue.round(qp);
    for _ in 1..PASSIVE_ROUNDS {
        if queue.is_empty() || !queue.is_passive {
            break;
        }
        queue.round(qp);
    }
    if queue.own_has_work {
        Dpc::schedule(qp);
    }
}

/// Makes one round, and says whether `qp` has work left.
pub fn run_once(qp: &Arc<Qp>) -> Progress {
    let mut queue = RunQueue::starting_with(qp);
    queue.round(qp);
    if queue.own_has_work { Progress::More } else { Progress::Done }
}

/// Makes the next packet of `qp` and gives it to its port. Says whether the QP has more work.
fn transmit_next(qp: &Arc<Qp>, tx: &mut TxState, queue: &mut RunQueue) -> bool {
    let mut headers = Headers::default();
    tx.step_bytes = if queue.is_passive { u32::MAX } else { DPC_STEP_BYTES };
    let made = qp.context.with(|context| match context.begin_transmit(tx, &mut headers) {
        Some(outgoing) => Continue((outgoing, context.origin())),
        None => Break(context.settle(qp)),
    });
    let (Outgoing { port, payload, count }, origin) = match made {
        Continue(made) => made,
        Break(has_work) => return has_work,
    };
    let Some(entry) = qp.transport.port(port) else { return false };

    let wakeups = entry.waiters.wakeups();
    let mut ingress = Ingress::new(&qp.transport, queue);
    let packet = Packet { headers: &headers, payload, count };
    let transmitted = entry.port.transmit(&packet, origin, &mut ingress);
    ingress.send_acknowledgements();

    qp.context.with(|context| {
        context.end_transmit(transmitted);
        if transmitted == Transmitted::Busy {
            context.waits_for = Some(port);
            WaitQueue::add(&entry.waiters, qp, wakeups);
        }
        context.settle(qp)
    })
}

/// The QPs that one thread has found to have work. It runs two of them itself, and schedules the others' DPCs.
#[derive(Default)]
pub struct RunQueue {
    /// The key of the QP that the thread came for.
    own: Option<u32>,
    own_has_work: bool,
    /// Usually its peer, which owes it the data of a read.
    other: Option<Arc<Qp>>,
    /// Whether the thread came at passive level.
    is_passive: bool,
}

impl RunQueue {
    fn starting_with(qp: &Qp) -> Self {
        Self {
            own: Some(qp.key),
            own_has_work: true,
            other: None,
            is_passive: thread::is_passive(),
        }
    }

    pub fn add(&mut self, qp: &Arc<Qp>) {
        match &self.other {
            _ if self.own == Some(qp.key) => self.own_has_work = true,
            None => self.other = Some(qp.clone()),
            Some(other) if other.key == qp.key => {}
            Some(_) => Dpc::schedule(qp),
        }
    }

    fn is_empty(&self) -> bool {
        self.other.is_none() && !self.own_has_work
    }

    /// Transmits one packet for each of the two.
    fn round(&mut self, own: &Arc<Qp>) {
        if core::mem::take(&mut self.own_has_work) {
            self.step(own);
        }
        // In strict mode a responder answers as late as it can: when the requester may send no more.
        if self.own_has_work && own.transport.strict.is_on() {
            return;
        }
        if let Some(other) = self.other.take() {
            self.step(&other);
        }
    }

    fn step(&mut self, qp: &Arc<Qp>) {
        if qp.transport.tx.current().with(|tx| transmit_next(qp, tx, self)) {
            self.add(qp);
        }
    }
}

impl Drop for RunQueue {
    fn drop(&mut self) {
        if let Some(other) = &self.other {
            Dpc::schedule(other);
        }
    }
}
