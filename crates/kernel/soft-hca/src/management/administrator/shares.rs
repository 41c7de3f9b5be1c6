//! Keeps one requester from taking the last of anything.
//!
//! A requester may take more only while it holds less than is still free. So the first gets at most half, the
//! second half of the rest, and one that holds nothing is refused only when nothing is left.

use iba::mad::Header;
use iba::mad::sa::status;

use crate::management::agent::MadStatus;

/// Who has made a request: the high half of its transaction ID, which the access layer sets and a program cannot.
///
/// It names a process, on whichever port it asks, or else a MAD service.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Holder(u32);

impl Holder {
    pub fn of(header: &Header) -> Self {
        Self((header.transaction_id.get() >> 32) as u32)
    }

    /// What it may still take of `limit`, given what each holder has.
    pub fn room(self, limit: usize, taken: impl Iterator<Item = (Option<Self>, usize)>) -> usize {
        // Its own count twice: once as not free, and once as held.
        let weights = taken.map(|(holder, amount)| amount << u8::from(holder == Some(self)));
        limit.saturating_sub(weights.sum()).div_ceil(2)
    }

    /// Refuses one more of at most `limit` things, of which there are `count`, with these holders.
    pub fn admit(
        self,
        limit: usize,
        count: usize,
        holders: impl Iterator<Item = Option<Self>>,
    ) -> Result<(), MadStatus> {
        let fits = count < limit / 2 || self.room(limit, holders.map(|holder| (holder, 1))) > 0;
        fits.then_some(()).ok_or(status::NO_RESOURCES)
    }
}
