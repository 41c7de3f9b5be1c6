//! Records that a client has set at the administrator, and that are deleted when it releases them.
//!
//! The administrator keeps one membership per port and group, however many of the port's clients have joined.
//! So a kind of membership is given up only by the last client that holds it.

use core::time::Duration;

use complib_kmode::list::ListArc;
use complib_kmode::map::{MapItem, QMap};
use complib_kmode::mem::Arc;
use complib_kmode::sync::SpinLock;
use complib_kmode::{OrBug, map_adapter};
use iba::Gid;
use iba::mad::sa::{McMemberRecord, SaMad, ServiceRecord, requests};
use iba::mad::{Attribute, overlay, overlay_mut};
use verbs::{OrNoMemory, Result, Status};

use super::{Answer, Client, TAG};
use crate::mad::{Prepared, Retry};

/// A repeated Delete could undo another client's later Set.
const DELETE_RETRY: Retry = Retry::new(Duration::from_millis(500), 0);
/// How many references under one hash are compared. If there are more, the membership counts as held.
const MAX_CANDIDATES: usize = 32;

/// A membership that a port asks for or gives up for itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Member {
    mgid: Gid,
    port_gid: Gid,
    pub(super) join_state: u8,
}

impl Member {
    /// The membership that `request` is about, unless it is made on behalf of another port.
    pub(super) fn of(client: &Client, request: &SaMad) -> Option<Self> {
        let record: &McMemberRecord = overlay(&request.data);
        let own = request.header.attribute_id == McMemberRecord::ID
            && record.port_gid.guid() == Some(client.port);
        own.then(|| Self {
            mgid: record.mgid,
            port_gid: record.port_gid,
            join_state: record.join_state(),
        })
    }

    /// The high half of the keys of the references of this group and join state.
    fn hash(&self) -> u64 {
        let fold = |hash: u32, byte: &u8| (hash ^ u32::from(*byte)).wrapping_mul(0x0100_0193);
        u64::from(self.mgid.0.iter().fold(0x811C_9DC5, fold) ^ u32::from(self.join_state)) << 32
    }
}

/// The memberships that a port's clients hold or have asked for.
pub(super) struct Members(SpinLock<MemberMap>);

struct MemberMap {
    record_refs: QMap<ByGroup>,
    serial: u32,
}

impl Members {
    pub(super) fn try_new() -> Result<Self> {
        Ok(Self(SpinLock::new(MemberMap {
            record_refs: QMap::try_new(TAG).or_no_memory()?,
            serial: 0,
        })))
    }
}

impl MemberMap {
    fn insert(&mut self, record_ref: &Arc<RecordRef>, member: &Member) {
        let mut entry =
            ListArc::claim(record_ref.clone()).or_bug("a membership is listed twice").ok();
        while let Some(unplaced) = entry {
            self.serial = self.serial.wrapping_add(1);
            entry = self.record_refs.insert(member.hash() | u64::from(self.serial), unplaced).err();
        }
    }

    /// The kinds of membership in `member` that no reference holds.
    fn unheld(&self, member: &Member) -> u8 {
        let is_held = |join_state: &u8| {
            let hash = Member { join_state: *join_state, ..*member }.hash();
            (self.record_refs.iter_from(hash))
                .take_while(|record_ref| {
                    self.record_refs.key(record_ref).is_some_and(|key| key >> 32 == hash >> 32)
                })
                .filter_map(|record_ref| {
                    record_ref.member().or_bug("a service is listed as a membership")
                })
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
    pub(super) fn unheld(&self, member: &Member) -> u8 {
        self.members.0.with(|members| members.unheld(member))
    }
}

/// One client's reference to a record that it has set.
///
/// [`release`](Self::release) or [`forget`](Self::forget) must follow.
pub(super) struct RecordRef {
    by_group: MapItem,
    client: Arc<Client>,
    state: SpinLock<State>,
}

map_adapter!(ByGroup = RecordRef { by_group });

struct State {
    member: Option<Member>,
    /// Whether the Set has been sent, and has ended.
    completed: bool,
    /// Allocated beforehand, since a release must not fail.
    delete: Option<Prepared>,
}

impl RecordRef {
    /// A reference to the membership or the service that `set` is about to set.
    pub(super) fn begin(client: &Arc<Client>, set: &SaMad) -> Result<Arc<Self>> {
        let member = Member::of(client, set);
        let delete = match set.header.attribute_id.get() {
            ServiceRecord::ID => requests::unregister(overlay(&set.data)),
            _ => requests::leave(overlay(&set.data)),
        };
        let state = State {
            member,
            completed: false,
            delete: Some(client.prepare(&delete, DELETE_RETRY, drop)?),
        };
        let record_ref =
            Self { by_group: MapItem::new(), client: client.clone(), state: SpinLock::new(state) };
        let record_ref = Arc::try_new(TAG, record_ref).or_no_memory()?;
        // Listed before the join is sent, so that nobody's leave can overtake it.
        if let Some(member) = &member {
            client.members.0.with(|members| members.insert(&record_ref, member));
        }
        Ok(record_ref)
    }

    fn member(&self) -> Option<Member> {
        self.state.with(|state| state.member)
    }

    /// Whether it has been neither released nor forgotten.
    pub(super) fn is_held(&self) -> bool {
        self.state.with(|state| state.delete.is_some())
    }

    /// Whether giving up `member` would give up all of this.
    pub(super) fn is_within(&self, member: &Member) -> bool {
        self.member().is_some_and(|own| {
            (own.mgid, own.port_gid.guid()) == (member.mgid, member.port_gid.guid())
                && own.join_state & !member.join_state == 0
        })
    }

    /// Takes the answer to the Set. A failure ends the reference.
    pub(super) fn complete(this: &Arc<Self>, answer: &Answer) {
        this.state.with(|state| state.completed = true);
        match (answer.result, this.member()) {
            // The record may be someone else's.
            (Err(Status::RemoteError), None) => this.forget(),
            // The Set may have arrived all the same.
            (Err(_), _) => this.release(),
            // The administrator has chosen the MGID, so the reference moves to that group.
            (Ok(()), Some(asked)) if asked.mgid == Gid::default() => {
                let mgid =
                    answer.records::<McMemberRecord>().next().map_or(asked.mgid, |it| it.mgid);
                let member = Member { mgid, ..asked };
                this.client.members.0.with(|members| {
                    if members.record_refs.remove_item(this).is_some() {
                        this.state.with(|state| state.member = Some(member));
                        members.insert(this, &member);
                    }
                });
            }
            (Ok(()), _) => {}
        }
    }

    /// Ends the reference without telling the administrator.
    pub(super) fn forget(&self) {
        self.client.members.0.with(|members| members.record_refs.remove_item(self));
        self.state.with(|state| state.delete = None);
    }

    /// Ends the reference, and deletes what nobody else holds. This neither waits nor allocates.
    pub(super) fn release(&self) {
        self.client.members.0.with(|members| {
            members.record_refs.remove_item(self);
            let (member, completed, delete) =
                self.state.with(|state| (state.member, state.completed, state.delete.take()));
            let Some(delete) = delete else { return };
            // A service whose Set was never sent may be another client's. A membership is left even then, since
            // another client's leave may have been suppressed on its account.
            if member.is_none() && !completed {
                return;
            }
            if let Some(member) = member {
                let unheld = members.unheld(&member);
                if unheld == 0 || member.mgid == Gid::default() {
                    return;
                }
                delete.edit(|mad| {
                    let record: &mut McMemberRecord =
                        overlay_mut(&mut mad.view_mut::<SaMad>().data);
                    record.mgid = member.mgid;
                    record.set_join_state(unheld);
                });
            }
            // It is refused only if the port has gone, or its client has all the sends that it may.
            _ = delete.start();
        });
    }
}
