//! Seeded loss, duplication and reordering of the packets that reach a QP.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use complib_kmode::mem::{AllocError, Arc, Vec};
use complib_kmode::sync::SpinLock;
use complib_kmode::time::{Duration, Instant};
use complib_kmode::{OrBug, Progress, Timeout, Timer};
use iba::packet::{Headers, MAX_PAYLOAD};
use soft_transport::Packet;
use verbs::{Faults, Result, Status};

use super::transit::{Delivery, Transit};
use crate::TAG;
use crate::fabric::Subnet;

/// How many QPs may each have a packet delayed.
const MAX_DELAYED: usize = 16;
/// A delayed packet that no other has overtaken by then arrives after all.
const LONGEST_DELAY: Duration = Duration::from_micros(500);

type Deliver<'a> = &'a mut (dyn FnMut(Delivery, &Packet<'_>) + Send);

pub struct Injector {
    on: AtomicBool,
    state: SpinLock<State>,
    timer: Timer<Injector>,
}

struct State {
    /// Its `seed` is the state of the generator.
    faults: Faults,
    delayed: Vec<DelaySlot>,
}

/// Room for a packet that waits for the next one to the same QP.
struct DelaySlot {
    /// With the end of the delay. `None` while the slot is free.
    waiting: Option<(Delivery, Instant)>,
    headers: Headers,
    length: usize,
    payload: Vec<u8>,
}

impl DelaySlot {
    fn waits_for(&self, delivery: Delivery, headers: &Headers) -> bool {
        self.waiting.is_some_and(|(waiting, _)| waiting.recipient == delivery.recipient)
            && self.headers.bth.destination_qp() == headers.bth.destination_qp()
    }

    fn release(&mut self, deliver: Deliver<'_>) {
        let payload = self.payload.get(..self.length).or_bug("a delayed packet is too long");
        if let (Some((delivery, _)), Some(payload)) = (self.waiting.take(), payload) {
            deliver(delivery, &Packet::single(&self.headers, payload.into()));
        }
    }
}

/// Says `true` at `rate` per million, by SplitMix64.
fn chance(state: &mut u64, rate: u32) -> bool {
    *state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let mixed = (*state ^ *state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    (mixed ^ mixed >> 31) % u64::from(Faults::ALWAYS) < rate.into()
}

impl Injector {
    #[inline(never)]
    pub fn new() -> Result<Self, AllocError> {
        let mut delayed = Vec::new(TAG);
        for _ in 0..MAX_DELAYED {
            let (headers, payload) = (Headers::default(), Vec::try_filled(TAG, MAX_PAYLOAD, 0)?);
            delayed.try_push(DelaySlot { waiting: None, headers, length: 0, payload })?;
        }
        let state = SpinLock::new(State { faults: Faults::default(), delayed });
        Ok(Self { on: AtomicBool::new(false), state, timer: Timer::new() })
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.on.load(Relaxed)
    }

    pub fn set(&self, faults: Faults) -> Result<()> {
        let highest = faults.loss.max(faults.duplication).max(faults.reordering);
        if highest > Faults::ALWAYS {
            return Err(Status::InvalidParameter);
        }
        self.state.with(|state| {
            state.faults = faults;
            self.on.store(highest != 0, Relaxed);
        });
        Ok(())
    }

    pub fn stop(&self) {
        self.timer.close();
    }

    /// Calls `deliver` for whatever arrives in place of `burst`, and gives how many of its packets are lost.
    ///
    /// Each packet meets its own fate. The packets between two that are disturbed stay a burst.
    pub(super) fn pass(
        subnet: &Arc<Subnet>,
        delivery: Delivery,
        burst: &Packet<'_>,
        deliver: Deliver<'_>,
    ) -> u32 {
        subnet.injector.state.with(|state| {
            let (mut undisturbed, mut losses) = (0, 0);
            for index in 0..burst.count {
                let faults = &mut state.faults;
                let [lost, duplicated, reordered] =
                    [faults.loss, faults.duplication, faults.reordering]
                        .map(|rate| chance(&mut faults.seed, rate));
                let overtakes = |slot: &DelaySlot| slot.waits_for(delivery, burst.headers);
                if !(lost || duplicated || reordered || state.delayed.iter().any(overtakes)) {
                    continue;
                }
                burst.with_part(undisturbed..index, |part| deliver(delivery, part));
                undisturbed = index + 1;
                if lost {
                    losses += 1;
                    continue;
                }
                burst.with_part(index..index + 1, |packet| {
                    if duplicated {
                        deliver(delivery, packet);
                    }
                    if let Some(overtaken) = state.delayed.iter_mut().find(|slot| overtakes(slot)) {
                        deliver(delivery, packet);
                        overtaken.release(deliver);
                    } else if reordered && state.delay(delivery, packet) {
                        Timer::<Injector>::trim(subnet, LONGEST_DELAY);
                    } else {
                        deliver(delivery, packet);
                    }
                });
            }
            burst.with_part(undisturbed..burst.count, |part| deliver(delivery, part));
            losses
        })
    }
}

impl State {
    /// Keeps a copy of `packet`, and says whether there was room for it.
    fn delay(&mut self, delivery: Delivery, packet: &Packet<'_>) -> bool {
        let Some(slot) = self.delayed.iter_mut().find(|slot| slot.waiting.is_none()) else {
            return false;
        };
        if packet.payload.read_into(&mut slot.payload).or_bug("a packet is too long").is_none() {
            return false;
        }
        (slot.headers, slot.length) = (*packet.headers, packet.payload.len());
        slot.waiting = Some((delivery, Instant::now() + LONGEST_DELAY));
        true
    }
}

impl Timeout<Injector> for Subnet {
    const NAME: &'static str = "soft-hca reorder";

    fn timer(&self) -> &Timer<Injector> {
        &self.injector.timer
    }

    /// Releases the packet that has waited longest, if it is due.
    fn step(this: &Arc<Self>) -> Progress {
        let mut progress = Progress::Done;
        Transit::with(this, |transit| {
            this.injector.state.with(|state| {
                let waiting = state.delayed.iter_mut().filter_map(|it| Some((it.waiting?.1, it)));
                let Some((due, slot)) = waiting.min_by_key(|(due, _)| *due) else { return };
                let now = Instant::now();
                if due <= now {
                    slot.release(&mut |delivery, packet| transit.deliver(delivery, packet));
                    progress = Progress::More;
                } else {
                    Timer::<Injector>::trim(this, due - now);
                }
            });
        });
        progress
    }
}
