//! Records that a client has set at the administrator, and that are deleted when it lets go.
//!
//! The administrator keeps one membership per port and group, however many of the port's clients have joined.
//! So a kind of membership is given up only by the last client that holds it.

use core::time::Duration;

use complib_kmode::list::ListArc;
use complib_kmode::map::{MapItem, QMap};
use complib_kmode::map_adapter;
use complib_kmode::mem::Arc;
use complib_kmode::sync::SpinLock;
use iba::Gid;
use iba::mad::sa::{McMemberRecord, SaMad, ServiceRecord, requests};
use iba::mad::{Attribute, overlay, overlay_mut};
use verbs::{OrNoMemory, Result, Status};

use super::{Answer, Client, TAG};
use crate::mad::{Prepared, Retry};

/// A repeated Delete could undo another client's later Set.
const DELETE_RETRY: Retry = Retry::new(Duration::from_millis(500), 0);
/// How many leases under one hash are compared. If there are more, the membership counts as held.
const MAX_CANDIDATES: usize = 32;

/// A membership that a port asks for or gives up for itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Member {
    mgid: Gid,
    port_gid: Gid,
    pub(crate) join_state: u8,
}

impl Member {
    /// The membership that `request` is about, unless it is made on behalf of another port.
    pub(crate) fn of(client: &Client, request: &SaMad) -> Option<Self> {
        let record: &McMemberRecord = overlay(&request.data);
        let own = request.header.attribute_id == McMemberRecord::ID
            && record.port_gid.guid() == Some(client.port);
        own.then(|| Self {
            mgid: record.mgid,
            port_gid: record.port_gid,
            join_state: record.join_state(),
        })
    }

    /// The high half of the keys of the leases of this group and join state.
    fn hash(&self) -> u64 {
        let fold = |hash: u32, byte: &u8| (hash ^ u32::from(*byte)).wrapping_mul(0x0100_0193);
        u64::from(self.mgid.0.iter().fold(0x811C_9DC5, fold) ^ u32::from(self.join_state)) << 32
    }
}

/// The memberships that a port's clients hold or have asked for.
pub(super) struct Members(SpinLock<Listed>);

struct Listed {
    leases: QMap<ByGroup>,
    serial: u32,
}

impl Members {
    pub(super) fn try_new() -> Result<Self> {
        Ok(Self(SpinLock::new(Listed { leases: QMap::try_new(TAG).or_no_memory()?, serial: 0 })))
    }
}

impl Listed {
    fn insert(&mut self, lease: &Arc<Lease>, member: &Member) {
        let mut entry = ListArc::claim(lease.clone()).ok();
        while let Some(unplaced) = entry {
            self.serial = self.serial.wrapping_add(1);
            entry = self.leases.insert(member.hash() | u64::from(self.serial), unplaced).err();
        }
    }

    /// The kinds of membership in `member` that no lease holds.
    fn unheld(&self, member: &Member) -> u8 {
        let is_held = |join_state: &u8| {
            let hash = Member { join_state: *join_state, ..*member }.hash();
            (self.leases.iter_from(hash))
                .take_while(|lease| {
                    self.leases.key(lease).is_some_and(|key| key >> 32 == hash >> 32)
                })
                .filter_map(|lease| lease.member())
                .enumerate()
                .any(|(index, other)| {
                    index == MAX_CANDIDATES
                        || (other.mgid, other.join_state) == (member.mgid, *join_state)
                })
        };
        let overlapping = (1..16).filter(|state| state & member.join_state != 0);
        overlapping.filter(is_held).fold(member.join_state, |left, held| left & !held)
    }
}

impl Client {
    /// The kinds of membership in `member` that none of the port's clients holds.
    pub(crate) fn unheld(&self, member: &Member) -> u8 {
        self.members.0.with(|listed| listed.unheld(member))
    }
}

/// One client's hold on a record. [`release`](Self::release) or [`forget`](Self::forget) must follow.
pub(crate) struct Lease {
    by_group: MapItem,
    client: Arc<Client>,
    state: SpinLock<State>,
}

map_adapter!(ByGroup = Lease { by_group });

struct State {
    member: Option<Member>,
    /// Whether the Set has been sent, and has ended.
    settled: bool,
    /// Made beforehand, since letting go must not fail.
    delete: Option<Prepared>,
}

impl Lease {
    /// The lease of what `set` is about to set: a membership, or else a service.
    pub(crate) fn begin(client: &Arc<Client>, set: &SaMad) -> Result<Arc<Self>> {
        let member = Member::of(client, set);
        let delete = match set.header.attribute_id.get() {
            ServiceRecord::ID => requests::unregister(overlay(&set.data)),
            _ => requests::leave(overlay(&set.data)),
        };
        let state = State {
            member,
            settled: false,
            delete: Some(client.prepare(&delete, DELETE_RETRY, drop)?),
        };
        let lease =
            Self { by_group: MapItem::new(), client: client.clone(), state: SpinLock::new(state) };
        let lease = Arc::try_new(TAG, lease).or_no_memory()?;
        // Listed before the join is sent, so that nobody's leave can overtake it.
        member.inspect(|member| client.members.0.with(|listed| listed.insert(&lease, member)));
        Ok(lease)
    }

    fn member(&self) -> Option<Member> {
        self.state.with(|state| state.member)
    }

    /// Whether it has been neither released nor forgotten.
    pub(crate) fn is_held(&self) -> bool {
        self.state.with(|state| state.delete.is_some())
    }

    /// Whether giving up `member` would give up all of this.
    pub(crate) fn is_within(&self, member: &Member) -> bool {
        self.member().is_some_and(|own| {
            (own.mgid, own.port_gid.guid()) == (member.mgid, member.port_gid.guid())
                && own.join_state & !member.join_state == 0
        })
    }

    /// Takes the answer to the Set. After a failure the lease is over.
    pub(crate) fn settle(this: &Arc<Self>, answer: &Answer) {
        this.state.with(|state| state.settled = true);
        match (answer.result, this.member()) {
            // The record may be someone else's.
            (Err(Status::RemoteError), None) => this.forget(),
            // The Set may have arrived all the same.
            (Err(_), _) => this.release(),
            (Ok(()), Some(asked)) if asked.mgid == Gid::default() => {
                let mgid =
                    answer.records::<McMemberRecord>().next().map_or(asked.mgid, |it| it.mgid);
                let member = Member { mgid, ..asked };
                this.client.members.0.with(|listed| {
                    if listed.leases.remove_item(this).is_some() {
                        this.state.with(|state| state.member = Some(member));
                        listed.insert(this, &member);
                    }
                });
            }
            (Ok(()), _) => {}
        }
    }

    /// Lets go without telling the administrator.
    pub(crate) fn forget(&self) {
        self.client.members.0.with(|listed| listed.leases.remove_item(self));
        self.state.with(|state| state.delete = None);
    }

    /// Lets go, and deletes what nobody else holds. This neither waits nor allocates.
    pub(crate) fn release(&self) {
        self.client.members.0.with(|listed| {
            listed.leases.remove_item(self);
            let (member, settled, delete) =
                self.state.with(|state| (state.member, state.settled, state.delete.take()));
            // A service that this client never set may be another's. Even an unsent join may have held back a leave.
            let delete = delete.filter(|_| settled || member.is_some())?;
            if let Some(member) = member {
                let unheld = listed.unheld(&member);
                (unheld != 0 && member.mgid != Gid::default()).then_some(())?;
                delete.edit(|mad| {
                    let record: &mut McMemberRecord =
                        overlay_mut(&mut mad.view_mut::<SaMad>().data);
                    record.mgid = member.mgid;
                    record.set_join_state(unheld);
                });
            }
            // It is refused only once the port has gone.
            delete.start().ok()
        });
    }
}
