//! The registrations in the order of their making. Adding or removing one visits no other.

use complib_kmode::list::ListArc;
use complib_kmode::map::{MapItem, QMap};
use complib_kmode::mem::Arc;
use complib_kmode::sync::Mutex;
use complib_kmode::{OrBug, Passive, map_adapter};
use verbs::{OrNoMemory, Result, Status};

use super::{Registration, TAG};
use crate::object::Ref;

/// A walk holds no lock between its steps and allocates nothing.
pub(super) struct Registrations(Mutex<State>);

struct State {
    entries: QMap<BySerial>,
    /// The serial numbers count from 1.
    last: u64,
    /// The last that [`Registrations::take_new`] has given.
    last_taken: u64,
}

struct Entry {
    by_serial: MapItem,
    registration: Ref<Registration>,
}

map_adapter!(BySerial = Entry { by_serial });

impl State {
    fn first_after(&self, serial: u64) -> Option<(u64, Ref<Registration>)> {
        let entry = self.entries.at_or_after(serial + 1)?;
        Some((self.entries.key(&entry)?, entry.registration.clone()))
    }

    fn last_before(&self, serial: u64) -> Option<(u64, Ref<Registration>)> {
        let entry = match self.entries.at_or_after(serial) {
            Some(next) => self.entries.prev(&next),
            None => self.entries.tail(),
        }?;
        Some((self.entries.key(&entry)?, entry.registration.clone()))
    }
}

impl Registrations {
    pub(super) fn try_new() -> Result<Self> {
        let entries = QMap::try_new(TAG).or_no_memory()?;
        Ok(Self(Mutex::new(State { entries, last: 0, last_taken: 0 })))
    }

    /// Gives the serial number that removes the registration.
    pub(super) fn add(&self, passive: Passive, registration: &Ref<Registration>) -> Result<u64> {
        let entry = Entry { by_serial: MapItem::new(), registration: registration.clone() };
        let entry = Arc::try_new(TAG, entry).or_no_memory()?;
        let state = &mut *self.0.lock(passive);
        state.last += 1;
        let added =
            ListArc::claim(entry).ok().and_then(|it| state.entries.insert(state.last, it).ok());
        added.or_bug("a new PnP registration is listed already").ok_or(Status::Error)?;
        Ok(state.last)
    }

    pub(super) fn remove(&self, passive: Passive, serial: u64) {
        self.0.lock(passive).entries.remove(serial);
    }

    /// Those that no earlier call has given. Later ones are left, so that a stream of them cannot hold up a pass.
    pub(super) fn take_new(&self, passive: Passive) -> impl Iterator<Item = Ref<Registration>> {
        let state = &mut *self.0.lock(passive);
        self.between(passive, core::mem::replace(&mut state.last_taken, state.last), state.last)
    }

    /// Those that exist at the time of the call.
    pub(super) fn oldest_first(&self, passive: Passive) -> impl Iterator<Item = Ref<Registration>> {
        let last = self.0.lock(passive).last;
        self.between(passive, 0, last)
    }

    pub(super) fn newest_first(&self, passive: Passive) -> impl Iterator<Item = Ref<Registration>> {
        let mut place = u64::MAX;
        core::iter::from_fn(move || {
            let (serial, registration) = self.0.lock(passive).last_before(place)?;
            place = serial;
            Some(registration)
        })
    }

    fn between(
        &self,
        passive: Passive,
        mut after: u64,
        last: u64,
    ) -> impl Iterator<Item = Ref<Registration>> {
        core::iter::from_fn(move || {
            let (serial, registration) = self.0.lock(passive).first_after(after)?;
            after = serial;
            (serial <= last).then_some(registration)
        })
    }
}
