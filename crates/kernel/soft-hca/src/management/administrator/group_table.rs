//! Finds a multicast group by MLID or by MGID, or a free MLID, without a walk through the groups.

use complib_kmode::OrBug;
use complib_kmode::mem::{AllocError, Box, Vec};
use iba::mad::smp::FIRST_MULTICAST_LID;
use verbs::Gid;

use super::groups::Group;
use crate::TAG;
use crate::limits::MAX_GROUPS;

const WORD_BITS: usize = u64::BITS as usize;
const _: () = assert!(MAX_GROUPS.is_power_of_two() && MAX_GROUPS >= WORD_BITS);

struct Entry {
    group: Group,
    /// The MLID of the next group in the same bucket.
    next: Option<u16>,
}

pub struct GroupTable {
    /// In the order of the MLIDs.
    slots: Vec<Option<Box<Entry>>>,
    /// For each hash of an MGID, the MLID of the first group that has it.
    buckets: Vec<Option<u16>>,
    /// A bit for each slot that has a group.
    taken: Vec<u64>,
}

/// Beyond the table if no group can have `mlid`.
fn slot_of(mlid: u16) -> usize {
    mlid.wrapping_sub(FIRST_MULTICAST_LID).into()
}

/// Fibonacci hashing, which spreads the runs of MGIDs that programs use.
fn bucket_of(mgid: Gid) -> usize {
    let mix = |word: u64| word.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let bits = u128::from_be_bytes(mgid.0);
    (mix(mix((bits >> 64) as u64) ^ bits as u64) >> (u64::BITS - MAX_GROUPS.ilog2())) as usize
}

impl GroupTable {
    pub fn new() -> Result<Self, AllocError> {
        let slots = Vec::try_from_iter(TAG, (0..MAX_GROUPS).map(|_| None))?;
        let buckets = Vec::try_filled(TAG, MAX_GROUPS, None)?;
        let taken = Vec::try_filled(TAG, MAX_GROUPS / WORD_BITS, 0)?;
        Ok(Self { slots, buckets, taken })
    }

    pub fn count(&self) -> usize {
        self.taken.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Group> {
        self.slots.iter().flatten().map(|entry| &entry.group)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Group> {
        self.slots.iter_mut().flatten().map(|entry| &mut entry.group)
    }

    fn entry(&self, mlid: u16) -> Option<&Entry> {
        self.slots.get(slot_of(mlid))?.as_deref()
    }

    fn entry_mut(&mut self, mlid: u16) -> Option<&mut Entry> {
        self.slots.get_mut(slot_of(mlid))?.as_deref_mut()
    }

    /// The entries in the bucket of `mgid`.
    fn chain(&self, mgid: Gid) -> impl Iterator<Item = &Entry> {
        let follow = |mlid: Option<u16>| self.entry(mlid?).or_bug("a bucket has an ended group");
        let first = self.buckets.get(bucket_of(mgid)).or_bug("a hash has no bucket");
        core::iter::successors(first.and_then(|&mlid| follow(mlid)), move |it| follow(it.next))
    }

    pub fn by_mlid(&self, mlid: u16) -> Option<&Group> {
        self.entry(mlid).map(|entry| &entry.group)
    }

    pub fn by_mgid(&self, mgid: Gid) -> Option<&Group> {
        self.chain(mgid).map(|entry| &entry.group).find(|group| group.record().mgid == mgid)
    }

    pub fn by_mgid_mut(&mut self, mgid: Gid) -> Option<&mut Group> {
        self.entry_mut(self.by_mgid(mgid)?.mlid()).map(|entry| &mut entry.group)
    }

    /// The MLID `wanted` if it is free, or else the lowest that is.
    pub fn free_mlid(&self, wanted: u16) -> Option<u16> {
        if self.slots.get(slot_of(wanted)).is_some_and(Option::is_none) {
            return Some(wanted);
        }
        let (index, word) = self.taken.iter().enumerate().find(|(_, word)| **word != u64::MAX)?;
        Some(FIRST_MULTICAST_LID + (index * WORD_BITS) as u16 + word.trailing_ones() as u16)
    }

    /// Adds a group whose MLID and MGID are free. `None` if that fails.
    pub fn insert(&mut self, group: Group) -> Option<()> {
        let (mlid, slot) = (group.mlid(), slot_of(group.mlid()));
        let place = self.slots.get_mut(slot).filter(|place| place.is_none());
        let first = self.buckets.get_mut(bucket_of(group.record().mgid));
        let ((place, first), word) = (place.zip(first).zip(self.taken.get_mut(slot / WORD_BITS)))
            .or_bug("a new group has no place")?;
        *place = Some(Box::try_new(TAG, Entry { group, next: *first }).ok()?);
        *first = Some(mlid);
        *word |= 1 << (slot % WORD_BITS);
        Some(())
    }

    /// Ends the group that has `mgid`. `None` if there is none.
    pub fn remove(&mut self, mgid: Gid) -> Option<()> {
        let mlid = self.by_mgid(mgid)?.mlid();
        let before = self.chain(mgid).find(|it| it.next == Some(mlid)).map(|it| it.group.mlid());
        let slot = slot_of(mlid);
        let next = self.slots.get_mut(slot)?.take()?.next;
        match before {
            Some(before) => self.entry_mut(before)?.next = next,
            None => *self.buckets.get_mut(bucket_of(mgid))? = next,
        }
        *self.taken.get_mut(slot / WORD_BITS)? &= !(1 << (slot % WORD_BITS));
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_table_of_related_mgids_has_short_chains() {
        for first in [0xff12_401b_ffff << 80, 0xff12_a01b_fe80 << 80, 0xff15_u128 << 112] {
            for shift in (0..=96).step_by(8) {
                let mut lengths = [0; MAX_GROUPS];
                for index in 0..MAX_GROUPS as u128 {
                    lengths[bucket_of(Gid((first ^ index << shift).to_be_bytes()))] += 1;
                }
                let longest = lengths.into_iter().max().unwrap();
                assert!(longest <= 8, "{longest} for {first:x}, counting from bit {shift}");
            }
        }
    }
}
