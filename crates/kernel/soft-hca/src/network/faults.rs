//! Decides the fate of each packet that reaches a QP: seeded loss, duplication and reordering, and then delay.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use complib_kmode::mem::{AllocError, Arc, Box};
use complib_kmode::sync::SpinLock;
use complib_kmode::time::{Duration, Instant};
use complib_kmode::{Passive, Progress, Timeout, Timer};
use soft_transport::Packet;
use verbs::{Faults, OrNoMemory, Result, Status};

use super::LinkId;
use super::delay::DelayLine;
use super::reorder::{HeldPackets, LONGEST_HOLD};
use super::transit::{Deliver, Delivery, Transit};
use crate::fabric::Subnet;

pub struct Injector {
    on: AtomicBool,
    state: SpinLock<State>,
    reorder_timer: Timer<HeldPackets>,
    delay_timer: Timer<DelayLine>,
}

struct State {
    plan: Plan,
    held: HeldPackets,
    /// Present while the plan has a delay. It is emptied before the plan is replaced.
    line: Option<DelayLine>,
}

#[derive(Default)]
struct Plan {
    /// Its `seed` is the state of the generator.
    faults: Faults,
    /// The link of the faults' port.
    link: Option<LinkId>,
    /// The packets so far that the port and the QP have matched.
    counted: u64,
}

/// What happens to one packet.
#[derive(Clone, Copy, Default, PartialEq)]
struct Fate {
    lost: bool,
    duplicated: bool,
    reordered: bool,
    delay: Duration,
}

/// Says `true` at `rate` per million, by SplitMix64.
fn chance(state: &mut u64, rate: u32) -> bool {
    *state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let mixed = (*state ^ *state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    (mixed ^ mixed >> 31) % u64::from(Faults::ALWAYS) < rate.into()
}

impl Plan {
    fn new(subnet: &Subnet, faults: Faults) -> Result<Self> {
        if faults.loss.max(faults.duplication).max(faults.reordering) > Faults::ALWAYS
            || faults.delay > Faults::MAX_DELAY
            || faults.qp.is_some_and(|qp| qp > Faults::MAX_QP)
        {
            return Err(Status::InvalidParameter);
        }
        let link = faults.port.map(|guid| {
            let mut links = subnet.switch.ports().filter(|&link| link != LinkId::SWITCH);
            links.find(|&link| subnet.switch.link(link).guid == guid).ok_or(Status::InvalidGuid)
        });
        Ok(Self { faults, link: link.transpose()?, counted: 0 })
    }

    /// Whether the port and the QP match a packet on its way to `link`. `None` may be any link.
    fn covers(&self, link: Option<LinkId>, packet: &Packet<'_>) -> bool {
        self.link.zip(link).is_none_or(|(only, link)| only == link)
            && self.faults.qp.is_none_or(|only| only == packet.headers.bth.destination_qp())
    }

    /// The fate of most packets that the plan covers.
    fn usual_fate(&self) -> Fate {
        let delay = if self.faults.nth == 0 { self.faults.delay } else { Duration::ZERO };
        Fate { delay, ..Fate::default() }
    }

    fn next_fate(&mut self) -> Fate {
        self.counted = self.counted.saturating_add(1);
        let faults = &mut self.faults;
        if faults.nth != 0 && faults.nth != self.counted {
            return Fate::default();
        }
        let [lost, duplicated, reordered] = [faults.loss, faults.duplication, faults.reordering]
            .map(|rate| chance(&mut faults.seed, rate));
        Fate { lost, duplicated, reordered, delay: faults.delay }
    }
}

/// The way from the injector to a QP, which leads through the delay line if there is one.
struct Exit<'a> {
    subnet: &'a Arc<Subnet>,
    line: Option<&'a mut DelayLine>,
    deliver: Deliver<'a>,
}

impl Exit<'_> {
    fn send(&mut self, delivery: Delivery, packet: &Packet<'_>, delay: Duration) {
        match &mut self.line {
            Some(line) if line.due().is_some() => line.push(delivery, packet, delay, self.deliver),
            Some(line) if !delay.is_zero() => {
                line.push(delivery, packet, delay, self.deliver);
                Timer::<DelayLine>::trim(self.subnet, delay);
            }
            _ => (self.deliver)(delivery, packet),
        }
    }
}

impl Injector {
    #[inline(never)]
    pub fn new() -> Result<Box<Self>, AllocError> {
        let state = State { plan: Plan::default(), held: HeldPackets::new()?, line: None };
        let injector = Self {
            on: AtomicBool::new(false),
            state: SpinLock::new(state),
            reorder_timer: Timer::new(),
            delay_timer: Timer::new(),
        };
        Box::try_new(crate::TAG, injector)
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.on.load(Relaxed)
    }

    /// Delivers the packets that are being delayed, and then replaces the faults.
    pub fn set(subnet: &Arc<Subnet>, _: Passive, faults: Faults) -> Result<()> {
        let (injector, mut plan) = (&subnet.injector, Plan::new(subnet, faults)?);
        let has_delay = !faults.delay.is_zero();
        let is_on = has_delay || (faults.loss | faults.duplication | faults.reordering) != 0;
        // It changes places with the old one, which is thus freed outside the lock.
        let mut line = has_delay.then(DelayLine::new).transpose().or_no_memory()?;
        let mut step = |deliver: Deliver<'_>| {
            injector.state.with(|state| {
                if let Some(old) = state.line.as_mut().filter(|old| old.due().is_some()) {
                    old.close();
                    old.release_oldest(deliver);
                    return Progress::More;
                }
                core::mem::swap(&mut state.plan, &mut plan);
                core::mem::swap(&mut state.line, &mut line);
                injector.on.store(is_on, Relaxed);
                Progress::Done
            })
        };
        while Transit::step(subnet, &mut step) == Progress::More {}
        subnet.wake_ports(line.as_mut().map_or(0, DelayLine::take_refused));
        Ok(())
    }

    pub fn stop(&self) {
        self.reorder_timer.close();
        self.delay_timer.close();
    }

    /// Whether the port on `from` must keep a packet for `to`, because too many are being delayed. It is woken later.
    #[inline]
    pub(super) fn refuses(&self, from: LinkId, to: Option<LinkId>, packet: &Packet<'_>) -> bool {
        self.is_on()
            && from.port_id().is_some_and(|sender| {
                self.state.with(|State { plan, line, .. }| {
                    line.as_mut().is_some_and(|it| plan.covers(to, packet) && !it.admits(sender))
                })
            })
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
        subnet.injector.state.with(|State { plan, held, line }| {
            if !plan.covers(Some(LinkId::of(delivery.recipient.port)), burst) {
                deliver(delivery, burst);
                return 0;
            }
            let mut exit = Exit { subnet, line: line.as_mut(), deliver };
            let (usual, mut undisturbed, mut losses) = (plan.usual_fate(), 0, 0);
            for index in 0..burst.count {
                let fate = plan.next_fate();
                if fate == usual && held.overtaken_by(delivery, burst.headers).is_none() {
                    continue;
                }
                burst.with_part(undisturbed..index, |part| exit.send(delivery, part, usual.delay));
                undisturbed = index + 1;
                if fate.lost {
                    losses += 1;
                    continue;
                }
                burst.with_part(index..index + 1, |packet| {
                    if fate.duplicated {
                        exit.send(delivery, packet, fate.delay);
                    }
                    if let Some(overtaken) = held.overtaken_by(delivery, burst.headers) {
                        exit.send(delivery, packet, fate.delay);
                        overtaken.release(&mut |to, late| exit.send(to, late, plan.faults.delay));
                    } else if fate.reordered && held.hold(delivery, packet) {
                        Timer::<HeldPackets>::trim(subnet, LONGEST_HOLD);
                    } else {
                        exit.send(delivery, packet, fate.delay);
                    }
                });
            }
            let rest = undisturbed..burst.count;
            burst.with_part(rest, |part| exit.send(delivery, part, usual.delay));
            losses
        })
    }
}

/// Whether `due` has come. If not, the timer is set for it.
fn has_come<Id>(subnet: &Arc<Subnet>, due: Instant) -> bool
where
    Subnet: Timeout<Id>,
{
    let now = Instant::now();
    if now < due {
        Timer::<Id>::trim(subnet, due - now);
    }
    due <= now
}

impl Timeout<HeldPackets> for Subnet {
    const NAME: &'static str = "soft-hca reorder";

    fn timer(&self) -> &Timer<HeldPackets> {
        &self.injector.reorder_timer
    }

    /// Releases the packet that has waited longest, if it is due.
    fn step(this: &Arc<Self>) -> Progress {
        Transit::step(this, |deliver| {
            this.injector.state.with(|State { plan, held, line }| match held.oldest() {
                Some((due, slot)) if has_come::<HeldPackets>(this, due) => {
                    let mut exit = Exit { subnet: this, line: line.as_mut(), deliver };
                    slot.release(&mut |to, late| exit.send(to, late, plan.faults.delay));
                    Progress::More
                }
                _ => Progress::Done,
            })
        })
    }
}

impl Timeout<DelayLine> for Subnet {
    const NAME: &'static str = "soft-hca delay";

    fn timer(&self) -> &Timer<DelayLine> {
        &self.injector.delay_timer
    }

    /// Releases the oldest packet, if it is due.
    fn step(this: &Arc<Self>) -> Progress {
        let mut refused = 0;
        let progress = Transit::step(this, |deliver| {
            this.injector.state.with(|state| match &mut state.line {
                Some(line) if line.due().is_some_and(|due| has_come::<DelayLine>(this, due)) => {
                    line.release_oldest(deliver);
                    refused = line.take_refused();
                    Progress::More
                }
                _ => Progress::Done,
            })
        });
        this.wake_ports(refused);
        progress
    }
}
