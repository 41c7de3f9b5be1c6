//! A session's multicast joins.
//!
//! Processes join and leave groups by requests to the subnet administrator. The session keeps a lease of each
//! join, so that a leave takes no group from the port's other clients, and so that a process that ends leaves its
//! groups.

use complib_kmode::Passive;
use complib_kmode::mem::{Arc, Vec};
use complib_kmode::sync::Mutex;
use iba::mad::sa::SaMad;
use verbs::{OrNoMemory, Result, Status};

use super::TAG;
use crate::object::{Charge, Quotas, Resource};
use crate::sa::{Client, Lease, Member};

/// As many as there are multicast LIDs.
const MAX_JOINS: usize = 16_384;
/// More than a lease takes, with the leave that it keeps ready.
const JOIN_BYTES: u64 = 2048;

/// The groups that a session has joined, until it is closed.
pub(super) struct Joins(Mutex<Option<Vec<Join>>>);

struct Join {
    lease: Arc<Lease>,
    _charge: Charge,
}

impl Joins {
    pub(super) const fn new() -> Self {
        Self(Mutex::new(Some(Vec::new(TAG))))
    }

    pub(super) fn close(&self, passive: Passive) {
        self.0.lock(passive).take().into_iter().flatten().for_each(|join| join.lease.release());
    }

    pub(super) fn add(
        &self,
        passive: Passive,
        quotas: &Arc<Quotas>,
        client: &Arc<Client>,
        request: &SaMad,
    ) -> Result<Arc<Lease>> {
        let mut joins = self.0.lock(passive);
        let joins = joins.as_mut().ok_or(Status::InvalidAlHandle)?;
        let charge = || Charge::new(quotas, Resource::QueueBytes, JOIN_BYTES);
        let charged = charge();
        // Joins that have failed stay until their room is needed.
        if charged.is_err() || joins.len() >= joins.capacity().min(MAX_JOINS) {
            joins.retain(|join| join.lease.is_held());
        }
        if joins.len() >= MAX_JOINS {
            return Err(Status::InsufficientResources);
        }
        let charge = charged.or_else(|_| charge())?;
        joins.try_reserve(1).or_no_memory()?;
        let lease = Lease::begin(client, request)?;
        drop(joins.push_within_capacity(Join { lease: lease.clone(), _charge: charge }));
        Ok(lease)
    }

    /// Forgets one join of `member`.
    pub(super) fn remove(&self, passive: Passive, member: &Member) {
        let mut joins = self.0.lock(passive);
        let matches = |Join { lease, .. }: &Join| lease.is_held() && lease.is_within(member);
        let join =
            joins.as_mut().and_then(|joins| joins.swap_remove(joins.iter().position(matches)?));
        join.inspect(|join| join.lease.forget());
    }
}
