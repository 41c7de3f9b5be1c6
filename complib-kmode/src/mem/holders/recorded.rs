//! Checked builds count references by the source line that made them.

use core::panic::Location;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use super::Holder;
use crate::mem::sites::OTHER;
use crate::mem::tracker::TRACKER;
use crate::mem::{Tag, table};

const SLOTS: usize = 12;

/// The slot in which one reference is counted.
#[derive(Clone, Copy)]
pub(crate) struct Hold(u8);

impl Hold {
    pub(crate) const NONE: Self = Self(0);
}

/// Each slot has a site in its high half and a count in its low half. Slot 0 takes the
/// references for which no other is free.
#[repr(C)]
pub(crate) struct Holders {
    slots: [AtomicU64; SLOTS],
}

const _: () = assert!(OTHER == 0);

impl Holders {
    pub(crate) const fn new() -> Self {
        Self { slots: [const { AtomicU64::new(0) }; SLOTS] }
    }

    #[track_caller]
    pub(crate) fn add(&self) -> Hold {
        let site = TRACKER.holder_sites.index_of(Tag::new(b"Hold"), Location::caller()) as u64;
        let same = |slot: u64| (slot >> 32 == site).then_some(slot + 1);
        let free = |slot: u64| (slot as u32 == 0).then_some(site << 32 | 1);
        let count_in = |update: &dyn Fn(u64) -> Option<u64>| {
            (1..SLOTS).find(|&at| {
                table::entry(&self.slots, at).fetch_update(Relaxed, Relaxed, update).is_ok()
            })
        };
        let slot = count_in(&same).or_else(|| count_in(&free)).unwrap_or_else(|| {
            self.slots[0].fetch_add(1, Relaxed);
            0
        });
        Hold(slot as u8)
    }

    pub(crate) fn remove(&self, hold: Hold) {
        table::entry(&self.slots, hold.0.into()).fetch_sub(1, Relaxed);
    }

    pub(crate) fn snapshot(&self) -> Self {
        Self { slots: self.slots.each_ref().map(|slot| AtomicU64::new(slot.load(Relaxed))) }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Holder> {
        let slots = self.slots.iter().map(|slot| slot.load(Relaxed));
        slots.filter(|&slot| slot as u32 != 0).map(|slot| {
            let (file, line) = TRACKER.holder_sites.get((slot >> 32) as usize).source();
            Holder { file, line, references: u64::from(slot as u32) }
        })
    }
}
