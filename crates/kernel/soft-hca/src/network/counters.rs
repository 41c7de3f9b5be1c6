//! What has happened on each link. Each processor counts for itself, and a reader adds them up.

use complib_kmode::mem::AllocError;

use super::{LinkId, Packet, PerLink};
use crate::engine::Engines;
use crate::fabric::Config;

/// Directions are those of the end port.
#[derive(Clone, Copy)]
pub enum Count {
    SentWords,
    SentPackets,
    SentUnicast,
    SentMulticast,
    ReceivedWords,
    ReceivedPackets,
    ReceivedUnicast,
    ReceivedMulticast,
    /// The end port was not in a state to send.
    Discarded,
    /// The fault injector dropped a packet for the end port.
    Lost,
    /// No receive was posted on QP0, or the switch's inbox was full.
    ManagementDropped,
    PkeyViolations,
    QkeyViolations,
    LinkDowned,
    /// The switch had no route for a packet from this link.
    Unroutable,
    /// The switch could not send on this link.
    Undeliverable,
}

const COUNTS: usize = Count::Undeliverable as usize + 1;

/// Every count of one link.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub struct Totals([u64; COUNTS]);

impl Totals {
    /// The sums over all processors.
    pub fn read(engines: &Engines, link: LinkId) -> Self {
        let mut totals = Self::default();
        engines.for_each(|engine| {
            let counts = &engine.arrivals.counters.0[link].0;
            totals
                .0
                .iter_mut()
                .zip(counts)
                .for_each(|(total, count)| *total = total.wrapping_add(*count));
        });
        totals
    }

    /// How much `count` has grown since `origin`.
    pub fn since(&self, origin: &Self, count: Count) -> u64 {
        self.get(count).wrapping_sub(origin.get(count))
    }

    /// Moves this origin so that `count` now reads `value`.
    pub fn rebase(&mut self, now: &Self, count: Count, value: u64) {
        self.set(count, now.get(count).wrapping_sub(value));
    }

    #[inline]
    fn get(&self, count: Count) -> u64 {
        self.0.get(count as usize).copied().unwrap_or(0)
    }

    #[inline]
    fn set(&mut self, count: Count, value: u64) {
        if let Some(total) = self.0.get_mut(count as usize) {
            *total = value;
        }
    }
}

pub struct Counters(PerLink<Totals>);

impl Counters {
    pub fn new(config: &Config) -> Result<Self, AllocError> {
        PerLink::new(config, |_| Totals::default()).map(Self)
    }

    #[inline]
    pub fn add(&mut self, link: LinkId, count: Count, amount: u32) {
        let totals = &mut self.0[link];
        totals.set(count, totals.get(count).wrapping_add(amount.into()));
    }

    #[inline]
    pub fn sent(&mut self, link: LinkId, packet: &Packet<'_>) {
        self.add(link, Count::SentWords, words(packet));
        self.add(link, Count::SentPackets, packet.count);
        self.add(
            link,
            if packet.is_multicast() { Count::SentMulticast } else { Count::SentUnicast },
            packet.count,
        );
    }

    #[inline]
    pub fn received(&mut self, link: LinkId, packet: &Packet<'_>) {
        self.add(link, Count::ReceivedWords, words(packet));
        self.add(link, Count::ReceivedPackets, packet.count);
        self.add(
            link,
            if packet.is_multicast() { Count::ReceivedMulticast } else { Count::ReceivedUnicast },
            packet.count,
        );
    }
}

fn words(packet: &Packet<'_>) -> u32 {
    u32::from(packet.headers.lrh.packet_words()) * packet.count
}
