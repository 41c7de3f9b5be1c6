//! The multicast joins of a client that sends its own requests to the subnet administrator, as a process does.
//!
//! Each join has a [`RecordRef`], so that a leave takes no group from the port's other clients, and so that a
//! client that ends leaves its groups.

use complib_kmode::mem::{Arc, Vec};
use complib_kmode::sync::Mutex;
use complib_kmode::{Passive, bug};
use iba::mad::sa::{McMemberRecord, SaMad};
use iba::mad::{Method, overlay_mut, status};
use verbs::{Cause, OrNoMemory, Result, Status, refuse};
use zerocopy::transmute_ref;

use super::{Answer, Client, Member, RecordRef, SaRequest, TAG, Unsent};
use crate::mad::{Incoming, Retry};
use crate::object::{Charge, Instance, Quotas, Ref, Resource};

/// As many as there are multicast LIDs.
const MAX_JOINS: usize = 16_384;
/// More than a reference takes, with the leave that it keeps ready.
const JOIN_BYTES: u64 = 2048;

/// The groups that a client has joined, until it is closed.
pub struct Joins(Mutex<Option<Vec<Join>>>);

struct Join {
    record_ref: Arc<RecordRef>,
    _charge: Charge,
}

/// What is to be done with a client's request.
pub enum Plan {
    /// It goes to the administrator.
    Ask(Unsent<SaRequest>),
    /// It leaves what others on the port still hold, and so is answered here with this response.
    Confirm(Incoming),
}

/// The reference of a join that has no answer yet. It is released if the join is never sent.
struct PendingJoin(Option<Arc<RecordRef>>);

impl PendingJoin {
    fn complete(mut self, answer: &Answer) {
        if let Some(record_ref) = self.0.take() {
            RecordRef::complete(&record_ref, answer);
        }
    }
}

impl Drop for PendingJoin {
    fn drop(&mut self) {
        if let Some(record_ref) = self.0.take() {
            record_ref.release();
        }
    }
}

impl Default for Joins {
    fn default() -> Self {
        Self(Mutex::new(Some(Vec::new(TAG))))
    }
}

impl Joins {
    /// Prepares any request of `instance`, and keeps track of it if it is a join or a leave.
    ///
    /// `done` gets the answer to a [`Plan::Ask`].
    pub fn plan(
        &self,
        passive: Passive,
        instance: &Ref<Instance>,
        client: &Arc<Client>,
        mut request: SaMad,
        retry: Retry,
        done: impl FnOnce(Answer) + Send + 'static,
    ) -> Result<Plan> {
        retry.check()?;
        let mut record_ref = PendingJoin(None);
        match (Member::of(client, &request), request.header.method) {
            (Some(_), Method::SET) => {
                record_ref.0 = Some(self.add(passive, instance.quotas(), client, &request)?);
            }
            (Some(member), Method::DELETE) if member.join_state != 0 => {
                self.remove(passive, &member);
                let unheld = client.unheld(&member);
                if unheld == 0 {
                    request.header.respond(status::SUCCESS);
                    request.header.transaction_id.set(0);
                    return Incoming::synthetic(transmute_ref!(&request)).map(Plan::Confirm);
                }
                overlay_mut::<McMemberRecord, _>(&mut request.data).set_join_state(unheld);
            }
            _ => {}
        }
        let unsent = instance.sa_request(client.port, &request, retry, move |answer| {
            record_ref.complete(&answer);
            done(answer);
        });
        unsent.map(Plan::Ask)
    }

    /// Leaves every group, and refuses later joins.
    pub fn close(&self, passive: Passive) {
        for join in self.0.lock(passive).take().into_iter().flatten() {
            join.record_ref.release();
        }
    }

    fn add(
        &self,
        passive: Passive,
        quotas: &Arc<Quotas>,
        client: &Arc<Client>,
        request: &SaMad,
    ) -> Result<Arc<RecordRef>> {
        let mut joins = self.0.lock(passive);
        let joins = joins.as_mut().ok_or(Status::InvalidAlHandle)?;
        let charge = || Charge::new(quotas, Resource::QueueBytes, JOIN_BYTES);
        let charged = charge();
        // Joins that have failed stay until their room is needed.
        if charged.is_err() || joins.len() >= joins.capacity().min(MAX_JOINS) {
            joins.retain(|join| join.record_ref.is_held());
        }
        if joins.len() >= MAX_JOINS {
            let cause = Cause::JoinLimit { most: MAX_JOINS as u32 };
            return Err(refuse(Status::InsufficientResources, cause));
        }
        let charge = charged.or_else(|_| charge())?;
        joins.try_reserve(1).or_no_memory()?;
        let record_ref = RecordRef::begin(client, request)?;
        if let Err(join) =
            joins.push_within_capacity(Join { record_ref: record_ref.clone(), _charge: charge })
        {
            bug!("no place is reserved for a join");
            join.record_ref.release();
            return Err(Status::Error);
        }
        Ok(record_ref)
    }

    /// Forgets one join of `member`.
    fn remove(&self, passive: Passive, member: &Member) {
        let mut joins = self.0.lock(passive);
        let matches =
            |Join { record_ref, .. }: &Join| record_ref.is_held() && record_ref.is_within(member);
        let join =
            joins.as_mut().and_then(|joins| joins.swap_remove(joins.iter().position(matches)?));
        if let Some(join) = join {
            join.record_ref.forget();
        }
    }
}
