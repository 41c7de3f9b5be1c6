//! Multicast groups and their members.

use complib_kmode::OrBug;
use complib_kmode::mem::Vec;
use iba::mad::sa::{McMemberRecord, Record, Selected, Selector, status, trap};
use iba::mad::smp::FIRST_MULTICAST_LID;
use soft_transport::PkeyTable;
use verbs::{Gid, Guid, Mtu};

use super::bounds::Property;
use super::{Administrator, Holder, Query, Records};
use crate::TAG;
use crate::limits::MAX_GROUPS;
use crate::management::Agents;
use crate::management::agent::MadStatus;
use crate::management::manager::PACKET_LIFE;
use crate::network::{LinkId, Switch};

type M = McMemberRecord;
type Request<'a> = Query<'a, McMemberRecord>;

pub const LINK_LOCAL: u8 = 2;
/// In the second byte of an MGID, above the flag for a transient group.
const RESERVED_FLAGS: u8 = 0xe0;
/// The second pair of bytes of an MGID that an administrator has chosen.
const ASSIGNED_SIGNATURE: u16 = 0xa01b;
const IPOIB_SIGNATURES: [u16; 2] = [0x401b, 0x601b];
/// The IPoIB broadcast group of the default partition.
const BROADCAST: Gid = Gid(0xff12_401b_ffff_0000_0000_0000_ffff_ffff_u128.to_be_bytes());
/// The scope and the P_Key in the MGID of an IPoIB group.
const IP_SUBNET: u128 = 0x000f_0000_ffff << 80;
const BROADCAST_QKEY: u32 = 0x0b1b;
/// The rate code of 10 Gb/s.
const BROADCAST_RATE: u8 = 3;

/// The kinds of membership that create a group and keep it alive.
const FULL: u8 = M::FULL_MEMBER | M::SEND_ONLY_FULL_MEMBER;
/// The components that must equal those of the group.
const EXACT: u64 = M::QKEY | M::TRAFFIC_CLASS | M::SERVICE_LEVEL | M::FLOW_LABEL | M::HOP_LIMIT;

const VANISHED: &str = "a group has vanished";

#[derive(Clone, Copy)]
struct Member {
    link: LinkId,
    gid: Gid,
    state: u8,
    /// Another port made the first join, so any port may change the membership.
    by_proxy: bool,
}

pub struct Group {
    /// With no port and no join state.
    record: McMemberRecord,
    members: Vec<Member>,
    /// It has had a full member, and subscribers have not been told of its end.
    in_use: bool,
    /// Nobody has created the broadcast group.
    creator: Option<Holder>,
}

/// What a request for a new group asks of the MTU, the rate and the lifetime.
fn bounds(request: &Request<'_>) -> [Option<Selected>; 3] {
    [
        request.given(M::MTU_SELECTOR | M::MTU, request.record.mtu),
        request.given(M::RATE_SELECTOR | M::RATE, request.record.rate),
        request.given(M::PACKET_LIFE_SELECTOR | M::PACKET_LIFE, request.record.packet_life),
    ]
}

/// Refuses a request that lacks one of the components `needed`, or has a reserved MTU or rate.
fn check(request: &Request<'_>, needed: u64) -> Result<(), MadStatus> {
    if !request.has(needed) {
        return Err(status::INSUFFICIENT_COMPONENTS);
    }
    let [mtu, rate, _] = bounds(request);
    Property::Mtu.check(mtu).and(Property::Rate.check(rate))
}

impl Member {
    fn may_be_changed_by(&self, requester: LinkId) -> bool {
        self.by_proxy || self.link == requester
    }
}

impl Group {
    pub fn broadcast() -> Self {
        let mut record = McMemberRecord::default();
        (record.mgid, record.mlid, record.qkey) =
            (BROADCAST, FIRST_MULTICAST_LID.into(), BROADCAST_QKEY.into());
        record.pkey.set(u16::MAX);
        [record.mtu, record.rate, record.packet_life] =
            [Mtu::Bytes2048.to_raw(), BROADCAST_RATE, PACKET_LIFE]
                .map(|code| Selected::new(Selector::Exactly, code));
        record.set_scope(LINK_LOCAL);
        Self { record, members: Vec::new(TAG), in_use: false, creator: None }
    }

    pub fn record(&self) -> &McMemberRecord {
        &self.record
    }

    pub fn mlid(&self) -> u16 {
        self.record.mlid.get()
    }

    /// The ports that the switch sends the group's packets to. As in OpenSM, every join state receives, even one that
    /// only sends, and a lone member gets no route.
    fn exits(&self) -> impl Iterator<Item = LinkId> {
        self.members.iter().map(|member| member.link).filter(|_| self.members.len() > 1)
    }

    pub fn has_member(&self, port: LinkId) -> bool {
        self.members.iter().any(|member| member.link == port)
    }

    fn has_full_member(&self) -> bool {
        self.members.iter().any(|member| member.state & FULL != 0)
    }

    pub fn remove(&mut self, port: Guid) {
        self.members.retain(|member| member.gid.guid() != Some(port));
    }

    /// Whether the keys and the fields of the headers are as `request` has them.
    fn agrees_with(&self, request: &Request<'_>) -> bool {
        let can_talk = |pkey| PkeyTable::keys_match(self.record.pkey.get(), pkey);
        self.record.matches(request.record, request.mask & EXACT)
            && request.given(M::PKEY, request.record.pkey.get()).is_none_or(can_talk)
    }

    /// As in OpenSM, a selector counts even without its value's component, and the lifetime never does.
    fn is_within_bounds(&self, request: &Request<'_>) -> bool {
        let (ours, wanted) = (&self.record, request.record);
        Property::Mtu.satisfies(ours.mtu.value(), request.given(M::MTU_SELECTOR, wanted.mtu))
            && Property::Rate
                .satisfies(ours.rate.value(), request.given(M::RATE_SELECTOR, wanted.rate))
    }

    fn record_of(&self, member: Member) -> McMemberRecord {
        let mut record = self.record;
        record.port_gid = member.gid;
        record.set_join_state(member.state);
        record
    }

    fn join(&mut self, link: LinkId, request: &Request<'_>) -> Result<McMemberRecord, MadStatus> {
        let (gid, state) = (request.record.port_gid, request.record.join_state());
        let mut member = Member { link, gid, state, by_proxy: link != request.requester };
        if state == 0 || !self.is_within_bounds(request) {
            return Err(status::INVALID_REQUEST);
        }
        match self.members.iter_mut().find(|member| member.link == link) {
            Some(known) if known.may_be_changed_by(request.requester) => {
                known.state |= state;
                member.state = known.state;
            }
            Some(_) => return Err(status::INVALID_REQUEST),
            None => self.members.try_push(member).map_err(|_| status::NO_RESOURCES)?,
        }
        Ok(self.record_of(member))
    }

    fn leave(&mut self, link: LinkId, request: &Request<'_>) -> Option<McMemberRecord> {
        let state = request.record.join_state();
        let member = self.members.iter_mut().find(|member| member.link == link)?;
        if state == 0 || state & !member.state != 0 || !member.may_be_changed_by(request.requester)
        {
            return None;
        }
        member.state &= !state;
        let mut remaining = *member;
        self.members.retain(|member| member.state != 0);
        if self.in_use && !self.has_full_member() {
            remaining.state = 0;
        }
        Some(self.record_of(remaining))
    }
}

impl Administrator {
    /// The group that a path query names by MGID, or else by MLID.
    pub(super) fn group(&self, gid: Option<Gid>, lid: Option<u16>) -> Option<&Group> {
        match gid {
            Some(gid) => self.groups.by_mgid(gid),
            None => self.groups.by_mlid(lid?),
        }
    }

    /// Makes the switch forward `mlid` to the members of its group, or nowhere if it has no group.
    pub fn program_multicast_route(&self, switch: &Switch, mlid: u16) {
        let exits = self.groups.by_mlid(mlid).into_iter().flat_map(Group::exits);
        switch.set_multicast_route(mlid, exits);
    }

    /// Only a trusted request sees the members. Another gets one record for each group.
    pub(super) fn find_members(
        &self,
        request: &Request<'_>,
        records: &mut Records,
    ) -> Result<(), MadStatus> {
        check(request, 0)?;
        let of_group = request.mask & (M::MGID | M::MLID | M::SCOPE);
        let of_member = request.mask & (M::PORT_GID | M::JOIN_STATE | M::PROXY_JOIN);
        for group in self.groups.iter().filter(|group| {
            group.record.matches(request.record, of_group)
                && group.agrees_with(request)
                && group.is_within_bounds(request)
        }) {
            let members = group.members.iter().map(|&member| {
                let mut record = group.record_of(member);
                record.set_proxy_join(member.by_proxy.into());
                record
            });
            let mut members = members.filter(|member| member.matches(request.record, of_member));
            if request.trusted {
                members.try_for_each(|member| records.push(&member))?;
            } else if of_member == 0 || members.next().is_some() {
                records.push(&group.record)?;
            }
        }
        Ok(())
    }

    /// Whether a group may be created with the MGID that `request` gives.
    fn allows_mgid(&self, request: &Request<'_>) -> bool {
        let mgid = request.record.mgid;
        let [_, flags_scope, high, low, ..] = mgid.0;
        let signature = u16::from_be_bytes([high, low]);
        if mgid.is_multicast() && IPOIB_SIGNATURES.contains(&signature) {
            // The groups of an IP subnet must agree with its broadcast group, which therefore comes first.
            let [own, default] = [mgid, BROADCAST].map(|gid| u128::from_be_bytes(gid.0));
            let broadcast = Gid((default & !IP_SUBNET | own & IP_SUBNET).to_be_bytes());
            return mgid == broadcast
                || self.groups.by_mgid(broadcast).is_some_and(|it| it.agrees_with(request));
        }
        mgid.is_multicast()
            && flags_scope & RESERVED_FLAGS == 0
            && (signature, flags_scope & 0xf) != (ASSIGNED_SIGNATURE, LINK_LOCAL)
    }

    /// An MGID that no group has. A client may take one of this form in any scope but the link-local.
    fn assign_mgid(&self, scope: u8, mlid: u16) -> Option<Gid> {
        let head = u32::from(0xff10 | u16::from(scope)) << 16 | u32::from(ASSIGNED_SIGNATURE);
        let first = u128::from(head) << 96 | u128::from(Gid::DEFAULT_PREFIX) << 32;
        (0..MAX_GROUPS as u128)
            .map(|attempt| Gid((first | attempt << 16 | u128::from(mlid)).to_be_bytes()))
            .find(|&mgid| self.groups.by_mgid(mgid).is_none())
    }

    /// A group with no members yet, as `request` describes it.
    fn new_group(&self, request: &Request<'_>) -> Result<Group, MadStatus> {
        let mut record = *request.record;
        if record.join_state() & FULL == 0 {
            return Err(status::INVALID_REQUEST);
        }
        if !request.has(M::TO_CREATE) {
            return Err(status::INSUFFICIENT_COMPONENTS);
        }
        let is_named = record.mgid != Gid::default();
        if is_named && !self.allows_mgid(request) {
            return Err(status::INVALID_REQUEST);
        }
        let [mtu, rate, life] = bounds(request);
        record.mtu = Property::Mtu.choose(mtu).ok_or(status::INVALID_REQUEST)?;
        record.rate = Property::Rate.choose(rate).ok_or(status::INVALID_REQUEST)?;
        // OpenSM takes any lifetime as it is given.
        record.packet_life = (Property::Life.choose(life))
            .unwrap_or(Selected::new(Selector::Exactly, record.packet_life.value()));
        let creators = self.groups.iter().map(|group| group.creator);
        request.holder.admit(MAX_GROUPS, self.groups.count(), creators)?;
        let mlid = self.groups.free_mlid(record.mlid.get()).ok_or(status::NO_RESOURCES)?;
        if !is_named {
            let scope = request.given(M::SCOPE, record.scope()).unwrap_or(LINK_LOCAL);
            record.mgid = self.assign_mgid(scope, mlid).ok_or(status::NO_RESOURCES)?;
        }
        (record.port_gid, record.mlid) = (Gid::default(), mlid.into());
        record.set_scope(record.mgid.0[1] & 0xf);
        record.set_join_state(0);
        record.set_proxy_join(0);
        Ok(Group { record, members: Vec::new(TAG), in_use: false, creator: Some(request.holder) })
    }
}

impl Agents<'_> {
    /// The port that a join or a leave is for.
    fn member_of(&self, request: &Request<'_>) -> Result<LinkId, MadStatus> {
        check(request, M::TO_JOIN)?;
        let gid = request.record.port_gid;
        let is_of_subnet = gid.prefix() == Gid::DEFAULT_PREFIX;
        self.port_of(gid).ok_or(if is_of_subnet {
            status::INVALID_REQUEST
        } else {
            status::INVALID_GID
        })
    }

    /// Joins a group, after creating it if it does not exist.
    pub(super) fn join(&mut self, request: &Request<'_>) -> Result<McMemberRecord, MadStatus> {
        let (link, wanted) = (self.member_of(request)?, request.record);
        if request.given(M::PKEY, wanted.pkey.get() & !PkeyTable::FULL_MEMBER) == Some(0) {
            return Err(status::INVALID_REQUEST);
        }
        let port = self.subnet.switch.link(link);
        let in_partition = |group: &Group| super::has_pkey(port, group.record.pkey.get());
        let administrator = self.administrator()?;
        let record = match administrator.groups.by_mgid_mut(wanted.mgid) {
            Some(group) if group.agrees_with(request) && in_partition(group) => {
                group.join(link, request)?
            }
            Some(_) => return Err(status::INVALID_REQUEST),
            None => {
                let group = Some(administrator.new_group(request)?).filter(in_partition);
                let mut group = group.ok_or(status::INVALID_REQUEST)?;
                let record = group.join(link, request)?;
                administrator.groups.insert(group).ok_or(status::NO_RESOURCES)?;
                record
            }
        };
        self.update_group(record.mgid);
        Ok(record)
    }

    pub(super) fn leave(&mut self, request: &Request<'_>) -> Result<McMemberRecord, MadStatus> {
        let link = self.member_of(request)?;
        let group = self.administrator()?.groups.by_mgid_mut(request.record.mgid);
        let record =
            group.and_then(|group| group.leave(link, request)).ok_or(status::INVALID_REQUEST)?;
        self.update_group(record.mgid);
        Ok(record)
    }

    /// Routes a group whose members have changed. Reports one that has got its first full member, and ends one that
    /// has lost its last. The broadcast group then only loses its other members.
    fn update_group(&mut self, mgid: Gid) {
        let switch = &self.subnet.switch;
        let Ok(administrator) = self.administrator() else { return };
        let Some(group) = administrator.groups.by_mgid_mut(mgid).or_bug(VANISHED) else { return };
        let (in_use, mlid, pkey) = (group.has_full_member(), group.mlid(), group.record.pkey.get());
        let was_in_use = core::mem::replace(&mut group.in_use, in_use);
        if was_in_use && !in_use {
            group.members.clear();
            if mgid != BROADCAST {
                administrator.groups.remove(mgid).or_bug(VANISHED);
            }
        }
        // This precedes the report and the answer, either of which may cause traffic at once.
        administrator.program_multicast_route(switch, mlid);
        if in_use != was_in_use {
            let number = if in_use { trap::GROUP_CREATED } else { trap::GROUP_DELETED };
            self.report_gid(number, mgid, pkey);
        }
    }

    /// Ends the groups whose last full member has gone down.
    pub(super) fn delete_unused_groups(&mut self) {
        while let Some(mgid) = self.state.administrator.as_ref().and_then(|administrator| {
            let mut groups = administrator.groups.iter();
            Some(groups.find(|group| group.in_use && !group.has_full_member())?.record.mgid)
        }) {
            self.update_group(mgid);
        }
    }
}
