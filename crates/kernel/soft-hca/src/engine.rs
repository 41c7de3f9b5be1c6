//! What each processor needs to move packets, and the loop that moves them.

use core::sync::atomic::Ordering::Relaxed;

use complib_kmode::mem::{AllocError, Arc, Box, Vec};
use complib_kmode::sync::SpinLock;
use complib_kmode::{Dpc, Progress, thread};
use iba::packet::{Headers, MAX_PAYLOAD, Transport};

use crate::TAG;
use crate::fabric::Config;
use crate::memory::KeyCache;
use crate::network::{Counters, Outcome, Packet, Transit};
use crate::qp::{ByKey, Context, Outgoing, Qp, Source};
use crate::table::Cache;

/// Further processors share an engine.
const MAX_ENGINES: usize = 64;
/// The rounds that a post makes itself at passive level, where the IRQL drops after each: about 2 MiB.
const PASSIVE_ROUNDS: usize = 20;

/// One processor's caches and counters. A packet is sent, switched and received under one hold of its lock.
pub struct Engine {
    pub source_keys: KeyCache,
    /// Holds a payload that cannot be borrowed: inline data, or bytes from several segments.
    scratch: Vec<u8>,
    pub arrivals: Arrivals,
}

/// The part of an engine that is used while a payload is borrowed from the rest.
pub struct Arrivals {
    pub qps: Cache<ByKey>,
    pub keys: KeyCache,
    pub counters: Counters,
}

impl Engine {
    fn new(config: &Config) -> Result<Self, AllocError> {
        let arrivals = Arrivals {
            qps: Cache::new()?,
            keys: KeyCache::new()?,
            counters: Counters::new(config)?,
        };
        let scratch = Vec::try_filled(TAG, MAX_PAYLOAD, 0)?;
        Ok(Self { source_keys: KeyCache::new()?, scratch, arrivals })
    }
}

#[repr(align(128))]
struct Padded(SpinLock<Engine>);

pub struct Engines {
    /// By processor.
    own: Vec<Padded>,
    /// That of the last processor, and of any beyond it.
    last: Box<Padded>,
}

impl Engines {
    #[inline(never)]
    pub fn new(config: &Config) -> Result<Self, AllocError> {
        let count = thread::processor_count().min(MAX_ENGINES).saturating_sub(1);
        let mut own = Vec::try_with_capacity(TAG, count)?;
        for _ in 0..count {
            let engine = Padded(SpinLock::new(Engine::new(config)?));
            own.push_within_capacity(engine).map_err(|_| AllocError)?;
        }
        Ok(Self { own, last: Box::try_new(TAG, Padded(SpinLock::new(Engine::new(config)?)))? })
    }

    /// Runs `section` on the calling processor's engine.
    #[inline]
    pub fn with<R>(&self, section: impl FnOnce(&mut Engine) -> R + Send) -> R {
        self.own.get(thread::processor() % MAX_ENGINES).unwrap_or(&self.last).0.with(section)
    }

    /// Visits each engine in turn. On return, every packet that was on its way at the call has arrived.
    pub fn for_each(&self, mut visit: impl FnMut(&mut Engine) + Send) {
        self.own.iter().chain([&*self.last]).for_each(|engine| engine.0.with(&mut visit));
    }
}

/// The QPs that have work to do. Whoever gives a QP work must drive it or schedule it.
#[derive(Default)]
pub struct Runnable {
    /// The key of the QP being driven, and whether it has work.
    own: Option<(u32, bool)>,
    /// One more QP, usually its peer, that takes turns with it.
    peer: Option<Arc<Qp>>,
}

impl Runnable {
    pub fn add(&mut self, qp: &Arc<Qp>) {
        match (&mut self.own, &self.peer) {
            (Some((key, busy)), _) if *key == qp.key => *busy = true,
            (_, None) => self.peer = Some(qp.clone()),
            (_, Some(peer)) if peer.key == qp.key => {}
            _ => Dpc::schedule(qp),
        }
    }

    /// Begins with work for `qp`.
    fn driving(qp: &Qp) -> Self {
        Self { own: Some((qp.key, true)), peer: None }
    }

    fn is_empty(&self) -> bool {
        self.peer.is_none() && !self.own.is_some_and(|(_, busy)| busy)
    }

    fn take_own(&mut self) -> bool {
        self.own.as_mut().is_some_and(|(_, busy)| core::mem::take(busy))
    }

    /// Lets `qp`, and then a QP that it has given work to, take one step each.
    fn round(&mut self, qp: &Arc<Qp>, post: Option<Post<'_>>) {
        if self.take_own() {
            step(qp, self, post);
        }
        if let Some(peer) = self.peer.take() {
            step(&peer, self, None);
        }
    }
}

impl Drop for Runnable {
    fn drop(&mut self) {
        if let Some(peer) = &self.peer {
            Dpc::schedule(peer);
        }
    }
}

/// Gives a QP work, under the hold of its lock that also makes the first packet.
pub type Post<'a> = &'a mut (dyn FnMut(&mut Context) + Send);

/// Moves the packets of a QP that has been given work, or is by `post`, and leaves what remains to its DPC.
/// At dispatch level it makes one round, on its caller's DPC budget.
pub fn drive_inline(qp: &Arc<Qp>, post: Option<Post<'_>>) {
    let mut runnable = Runnable::driving(qp);
    runnable.round(qp, post);
    for _ in 1..PASSIVE_ROUNDS {
        if runnable.is_empty() || !thread::is_passive() {
            break;
        }
        runnable.round(qp, None);
    }
    if runnable.take_own() {
        Dpc::schedule(qp);
    }
}

/// Makes one round, and says whether `qp` has work left.
pub fn drive(qp: &Arc<Qp>) -> Progress {
    let mut runnable = Runnable::driving(qp);
    runnable.round(qp, None);
    if runnable.take_own() { Progress::More } else { Progress::Done }
}

/// Sends the next packet of `qp`, and carries back its acknowledgement.
fn step(qp: &Arc<Qp>, runnable: &mut Runnable, post: Option<Post<'_>>) {
    let subnet = &qp.subnet;
    let busy = qp.transmit.with(|()| {
        let busy = subnet.engines.with(|engine| {
            let mut transit = Transit::new(subnet, &mut engine.arrivals, runnable);
            let source = Source {
                keys: &mut engine.source_keys,
                scratch: &mut engine.scratch,
                trains: !transit.is_watched(),
            };
            let mut headers = Headers::default();
            let outgoing = qp.context.with(|context| {
                if let Some(post) = post {
                    post(context);
                }
                context.next_packet(source, &mut headers)
            });
            let mut outcome = Outcome::Sent;
            if let Some(Outgoing { link, payload, count, first_member }) = outgoing {
                let packet = Packet { headers: &headers, payload, count };
                outcome = transit.send(link, &packet, first_member);
                // A reliable request needs no outcome, and its acknowledgement has settled the QP already.
                if headers.bth.opcode.transport() == Transport::RC
                    && packet.is_request()
                    && let Some(busy) = transit.left_busy(qp)
                {
                    return busy;
                }
            }
            qp.context.with(|context| {
                context.sent(outcome);
                context.settle(qp)
            })
        });
        qp.streaming.store(busy, Relaxed);
        busy
    });
    if busy {
        runnable.add(qp);
    }
}
