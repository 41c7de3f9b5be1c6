//! What has happened on each link. Each processor counts for itself, and a reader adds them up.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use complib_kmode::OrBug;
use complib_kmode::mem::AllocError;
use soft_transport::{Packet, PerProcessor};

use super::{LinkId, PerLink};
use crate::config::Config;

/// Directions are those of the end port.
#[derive(Clone, Copy)]
pub enum Count {
    SentWords,
    /// The sum of the next two, made when it is read.
    SentPackets,
    SentUnicast,
    SentMulticast,
    ReceivedWords,
    /// Likewise.
    ReceivedPackets,
    ReceivedUnicast,
    ReceivedMulticast,
    /// The end port was not in a state to send.
    Discarded,
    /// The fault injector dropped a packet for the end port.
    Lost,
    /// No receive was posted on QP0, or the switch's inbox was full.
    Vl15Dropped,
    PkeyViolations,
    QkeyViolations,
    /// No receive was posted on QP0 or QP1. Unlike the port's counters, this and the next two are never cleared.
    MadsWithoutReceive,
    /// QP0 or QP1 refused a datagram's length or keys.
    MadsRefused,
    /// The switch has neither answered nor used a datagram from this link.
    MadsIgnored,
    LinkDowned,
    /// The switch had no route for a packet from this link.
    Unroutable,
    /// The switch could not send on this link.
    Undeliverable,
}

/// A `T` for each [`Count`].
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct PerCount<T>([T; Count::Undeliverable as usize + 1]);

const UNKNOWN_COUNT: &str = "a count has no counter";

/// Every count of one link, at one moment.
#[derive(Clone, Copy, Default)]
pub struct Totals(PerCount<u64>);

impl Totals {
    /// The sums over all processors.
    pub fn read(counters: &PerProcessor<Counters>, link: LinkId) -> Self {
        use Count::*;
        let mut totals = Self::default();
        for Counters(links) in counters.iter() {
            for (total, count) in totals.0.0.iter_mut().zip(&links[link].0) {
                *total = total.wrapping_add(count.load(Relaxed));
            }
        }
        for (sum, unicast, multicast) in [
            (SentPackets, SentUnicast, SentMulticast),
            (ReceivedPackets, ReceivedUnicast, ReceivedMulticast),
        ] {
            totals.set(sum, totals.get(unicast).wrapping_add(totals.get(multicast)));
        }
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

    pub fn get(&self, count: Count) -> u64 {
        self.0.0.get(count as usize).or_bug(UNKNOWN_COUNT).copied().unwrap_or(0)
    }

    fn set(&mut self, count: Count, value: u64) {
        if let Some(total) = self.0.0.get_mut(count as usize).or_bug(UNKNOWN_COUNT) {
            *total = value;
        }
    }
}

/// One processor's counts.
pub struct Counters(PerLink<PerCount<AtomicU64>>);

impl Counters {
    pub fn new(config: &Config) -> Result<Self, AllocError> {
        PerLink::new(config.cables(), |_| PerCount::default()).map(Self)
    }

    #[inline]
    pub fn add(&self, link: LinkId, count: Count, amount: u32) {
        if let Some(counter) = self.0[link].0.get(count as usize).or_bug(UNKNOWN_COUNT) {
            counter.fetch_add(amount.into(), Relaxed);
        }
    }

    #[inline]
    pub fn sent(&self, link: LinkId, packet: &Packet<'_>) {
        let kind = if packet.is_multicast() { Count::SentMulticast } else { Count::SentUnicast };
        self.add(link, Count::SentWords, words(packet));
        self.add(link, kind, packet.count);
    }

    #[inline]
    pub fn received(&self, link: LinkId, packet: &Packet<'_>) {
        let kind =
            if packet.is_multicast() { Count::ReceivedMulticast } else { Count::ReceivedUnicast };
        self.add(link, Count::ReceivedWords, words(packet));
        self.add(link, kind, packet.count);
    }
}

fn words(packet: &Packet<'_>) -> u32 {
    u32::from(packet.headers.lrh.packet_words()) * packet.count
}
