//! The agents of one special QP: which of them gets a datagram, and which sends next.

use complib_kmode::list::{ListArc, QList};
use complib_kmode::map::QMap;
use complib_kmode::mem::{Arc, Vec};
use complib_kmode::sync::SpinLock;
use complib_kmode::{OrBug, bug};
use iba::mad::Header;
use verbs::{Cause, OrNoMemory, Result, Status, refuse};

use super::agent::{ById, Ready, SA_CLIENT};
use super::route::is_routed_by_tid;
use super::{Agent, Claim, TAG};

/// Claims are searched under the lock.
const MAX_CLAIMS: usize = 256;

pub(super) struct Registry(SpinLock<State>);

struct State {
    agents: QMap<ById>,
    claims: Vec<(Claim, Arc<Agent>)>,
    /// The agents that have a packet to send. They are served round-robin, one packet each.
    ready: QList<Ready>,
    open: bool,
}

/// Where the agent is that owns the transaction IDs with this high half.
fn key(id: u32) -> u64 {
    id.min(SA_CLIENT).into()
}

impl Registry {
    pub(super) fn try_new() -> Result<Self> {
        Ok(Self(SpinLock::new(State {
            agents: QMap::try_new(TAG).or_no_memory()?,
            claims: Vec::new(TAG),
            ready: QList::try_new(TAG).or_no_memory()?,
            open: true,
        })))
    }

    pub(super) fn add(&self, agent: &Arc<Agent>, claim: Option<Claim>) -> Result<()> {
        let mut is_full = false;
        let added = self.0.with(|state| {
            if !state.open {
                return Err(Status::InvalidState);
            }
            if let Some(claim) = &claim {
                if state.claims.iter().any(|(other, _)| other.overlaps(claim)) {
                    return Err(Status::ResourceBusy);
                }
                if state.claims.len() == MAX_CLAIMS {
                    is_full = true;
                    return Err(Status::InsufficientResources);
                }
                state.claims.try_reserve(1).or_no_memory()?;
            }
            let entry = ListArc::claim(agent.clone())
                .or_bug("an agent is registered twice")
                .or(Err(Status::Error))?;
            // The ID can be in use only after the counter has wrapped.
            state.agents.insert(key(agent.id), entry).or(Err(Status::InsufficientResources))?;
            if let Some(claim) = claim
                && state.claims.push_within_capacity((claim, agent.clone())).is_err()
            {
                bug!("no place is reserved for a claim");
                state.agents.remove_item(agent);
                return Err(Status::Error);
            }
            Ok(())
        });
        let cause = Cause::ClaimLimit { most: MAX_CLAIMS as u32 };
        added.map_err(|status| if is_full { refuse(status, cause) } else { status })
    }

    pub(super) fn remove(&self, agent: &Agent) {
        self.0.with(|state| {
            state.agents.remove_item(agent);
            state.ready.remove_item(agent);
            state.claims.retain(|(_, owner)| owner.id != agent.id);
        });
    }

    /// Refuses further agents.
    pub(super) fn close(&self) {
        self.0.with(|state| state.open = false);
    }

    pub(super) fn first(&self) -> Option<Arc<Agent>> {
        self.0.with(|state| state.agents.head().map(|it| it.to_arc()))
    }

    /// The agent that a datagram is for: a response's by its transaction ID, and a request's by its claim.
    pub(super) fn find(&self, header: &Header) -> Option<Arc<Agent>> {
        self.0.with(|state| {
            if is_routed_by_tid(header) {
                return state
                    .agents
                    .get(key((header.transaction_id.get() >> 32) as u32))
                    .map(|it| it.to_arc());
            }
            state.claims.iter().find(|(claim, _)| claim.covers(header)).map(|(_, it)| it.clone())
        })
    }

    /// Queues an agent for sending, unless it is queued already or has been removed.
    pub(super) fn push_ready(&self, agent: &Arc<Agent>) {
        self.0.with(|state| {
            if state.agents.key(agent).is_some() {
                state.ready.claim_tail(agent);
            }
        });
    }

    pub(super) fn pop_ready(&self) -> Option<Arc<Agent>> {
        self.0.with(|state| state.ready.remove_head().map(ListArc::into_arc))
    }
}
