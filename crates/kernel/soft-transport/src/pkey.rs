//! A port's P_Key table.

use core::sync::atomic::AtomicU16;
use core::sync::atomic::Ordering::Relaxed;

use crate::limits::MAX_PKEYS;

/// Management writes it, and packets read it without a lock.
pub struct PkeyTable([AtomicU16; MAX_PKEYS]);

impl Default for PkeyTable {
    /// A full member of the default partition, and of no other.
    fn default() -> Self {
        Self(core::array::from_fn(|index| AtomicU16::new(if index == 0 { u16::MAX } else { 0 })))
    }
}

impl PkeyTable {
    /// The bit of a P_Key that marks a full member.
    pub const FULL_MEMBER: u16 = 0x8000;

    /// Whether two keys are of one partition, and one of them is a full member.
    #[inline]
    pub fn keys_match(own: u16, pkey: u16) -> bool {
        (own ^ pkey) & !Self::FULL_MEMBER == 0
            && own & !Self::FULL_MEMBER != 0
            && (own | pkey) & Self::FULL_MEMBER != 0
    }

    /// The entries, in order.
    pub fn iter(&self) -> core::slice::Iter<'_, AtomicU16> {
        self.0.iter()
    }

    /// One entry. Beyond the table it is 0, the invalid P_Key.
    #[inline]
    pub fn get(&self, index: u16) -> u16 {
        self.0.get(usize::from(index)).map_or(0, |pkey| pkey.load(Relaxed))
    }

    /// Whether the entry at `index` [matches](Self::keys_match) `pkey`.
    #[inline]
    pub fn admits(&self, index: u16, pkey: u16) -> bool {
        Self::keys_match(self.get(index), pkey)
    }

    /// The first entry that matches `pkey`.
    pub fn find(&self, pkey: u16) -> Option<u16> {
        (0..MAX_PKEYS as u16).find(|&index| self.admits(index, pkey))
    }
}
