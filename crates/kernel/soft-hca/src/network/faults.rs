//! Seeded loss, duplication and reordering of the packets that reach a QP.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use complib_kmode::mem::{AllocError, Arc, Vec};
use complib_kmode::sync::SpinLock;
use complib_kmode::time::{Duration, Instant};
use complib_kmode::{Progress, Timeout, Timer};
use iba::packet::{Headers, MAX_PAYLOAD};
use verbs::{Faults, Result, Status};

use super::Packet;
use super::transit::{Target, Transit};
use crate::TAG;
use crate::fabric::Subnet;

/// How many QPs may each have a packet held back.
const MAX_HELD: usize = 16;
/// A held packet that no other has overtaken by then arrives after all.
const LONGEST_HOLD: Duration = Duration::from_micros(500);

pub struct Injector {
    on: AtomicBool,
    state: SpinLock<State>,
    timer: Timer<Injector>,
}

struct State {
    /// Its `seed` is the state of the generator.
    faults: Faults,
    held: Vec<Held>,
}

/// Room for a packet that waits for the next one to the same QP.
struct Held {
    /// `None` while the room is free.
    waiting: Option<(Target, Instant)>,
    headers: Headers,
    length: usize,
    payload: Vec<u8>,
}

impl Held {
    fn release(&mut self) -> Packet<'_> {
        self.waiting = None;
        let payload = self.payload.get(..self.length).unwrap_or_default();
        Packet::single(&self.headers, payload.into())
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
        let mut held = Vec::try_with_capacity(TAG, MAX_HELD)?;
        for _ in 0..MAX_HELD {
            let payload = Vec::try_filled(TAG, MAX_PAYLOAD, 0)?;
            let room = Held { waiting: None, headers: Headers::default(), length: 0, payload };
            held.push_within_capacity(room).map_err(|_| AllocError)?;
        }
        let state = SpinLock::new(State { faults: Faults::default(), held });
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

    /// Calls `deliver` for whatever reaches `target` in place of `packet`. Says `false` if that was lost.
    pub(super) fn pass(
        subnet: &Arc<Subnet>,
        target: Target,
        packet: &Packet<'_>,
        mut deliver: impl FnMut(&Packet<'_>) + Send,
    ) -> bool {
        subnet.injector.state.with(|State { faults, held }| {
            let [lost, duplicated, reordered] =
                [faults.loss, faults.duplication, faults.reordering]
                    .map(|rate| chance(&mut faults.seed, rate));
            if lost {
                return false;
            }
            if duplicated {
                deliver(packet);
            }
            if let Some(overtaken) = held
                .iter_mut()
                .find(|held| held.waiting.is_some_and(|(waiting, _)| waiting == target))
            {
                deliver(packet);
                deliver(&overtaken.release());
            } else if reordered
                && let Some(room) = held.iter_mut().find(|held| held.waiting.is_none())
                && let Some(copy) = packet.payload.read_into(&mut room.payload)
            {
                (room.headers, room.length) = (*packet.headers, copy.len());
                room.waiting = Some((target, Instant::now() + LONGEST_HOLD));
                Timer::<Injector>::trim(subnet, LONGEST_HOLD);
            } else {
                deliver(packet);
            }
            true
        })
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
                let waiting = state.held.iter_mut().filter_map(|held| Some((held.waiting?, held)));
                let Some(((target, due), held)) = waiting.min_by_key(|((_, due), _)| *due) else {
                    return;
                };
                let now = Instant::now();
                if due <= now {
                    transit.deliver(target, &held.release());
                    progress = Progress::More;
                } else {
                    Timer::<Injector>::trim(this, due - now);
                }
            });
        });
        progress
    }
}
