//! Path records.

use iba::mad::sa::{McMemberRecord, MultiPathRecord, PathRecord, Record, Selector, status};
use soft_transport::PkeyTable;
use verbs::Gid;

use super::bounds::{Property, RATE};
use super::groups::LINK_LOCAL;
use super::{Query, Records};
use crate::limits::MAX_PKEYS;
use crate::management::Agents;
use crate::management::agent::MadStatus;
use crate::network::{Link, LinkId};

type Request<'a> = Query<'a, PathRecord>;

/// The most that NumbPath can ask for.
const MAX_PATH_COUNT: u8 = 127;
/// The components that must equal those of the group that a path leads to.
const OF_GROUP: u64 = PathRecord::DLID
    | PathRecord::PKEY
    | PathRecord::SERVICE_LEVEL
    | PathRecord::FLOW_LABEL
    | PathRecord::HOP_LIMIT
    | PathRecord::TRAFFIC_CLASS;

/// One end of the paths that a query asks for.
#[derive(Clone, Copy)]
struct End {
    gid: Option<Gid>,
    lid: Option<u16>,
}

impl End {
    /// The GID and LID for the record, if `port` matches this end.
    fn of(&self, port: &Link) -> Option<(Gid, u16)> {
        let named = self.gid.is_none_or(|gid| port.has_gid(gid))
            && self.lid.is_none_or(|lid| port.path_bits(lid).is_some());
        named.then(|| (self.gid.unwrap_or(port.gid()), self.lid.unwrap_or(port.lid_with(0))))
    }
}

/// A partition in which the two ports can talk: the one asked for, or else the first.
fn shared_pkey(source: &Link, destination: &Link, wanted: Option<u16>) -> Option<u16> {
    let mut pkeys = (0..MAX_PKEYS as u16).map(|index| source.pkeys.get(index));
    pkeys.find(|&pkey| {
        wanted.is_none_or(|wanted| (wanted ^ pkey) & !PkeyTable::FULL_MEMBER == 0)
            && destination.pkeys.find(pkey).is_some()
    })
}

/// What every path between ports has in common. `None` if no such path can be as `query` asks.
fn common_part(query: &Request<'_>) -> Result<Option<PathRecord>, MadStatus> {
    type P = PathRecord;
    let wanted = query.record;
    let mtu = query.given(P::MTU_SELECTOR | P::MTU, wanted.mtu);
    let rate = query.given(P::RATE_SELECTOR | P::RATE, wanted.rate);
    let life = query.given(P::PACKET_LIFE_SELECTOR | P::PACKET_LIFE, wanted.packet_life);
    Property::Mtu.check(mtu).and(Property::Rate.check(rate))?;
    // The two halves of a service ID mean nothing apart.
    if query.mask & P::SERVICE_ID != 0 && !query.has(P::SERVICE_ID) {
        return Err(status::INSUFFICIENT_COMPONENTS);
    }
    // OpenSM lowers the MTU to one that is asked for exactly, but not the rate.
    if rate.is_some_and(|rate| rate.selector() == Selector::Exactly && rate.value() != RATE) {
        return Ok(None);
    }
    let (Some(mtu), Some(rate), Some(life)) =
        (Property::Mtu.choose(mtu), Property::Rate.choose(rate), Property::Life.choose(life))
    else {
        return Ok(None);
    };
    let mut path = PathRecord::default();
    (path.mtu, path.rate, path.packet_life) = (mtu, rate, life);
    path.set_reversible(1);
    if query.has(P::SERVICE_ID) {
        path.service_id = wanted.service_id;
    }
    if query.has(P::SERVICE_LEVEL) {
        path.set_service_level(wanted.service_level());
    }
    Ok(Some(path))
}

/// The path to `group` without its source, if it is as `query` asks.
fn path_to_group(query: &Request<'_>, group: &McMemberRecord) -> Option<PathRecord> {
    let mut path = PathRecord::default();
    (path.dgid, path.dlid, path.pkey, path.traffic_class) =
        (group.mgid, group.mlid, group.pkey, group.traffic_class);
    (path.mtu, path.rate, path.packet_life) = (group.mtu, group.rate, group.packet_life);
    path.set_service_level(group.service_level());
    path.set_flow_label(group.flow_label());
    path.set_hop_limit(group.hop_limit());
    if !path.matches(query.record, query.mask & OF_GROUP) {
        return None;
    }
    if group.scope() != LINK_LOCAL {
        path.set_hop_limit(u8::MAX);
    }
    if query.has(PathRecord::SERVICE_ID) {
        path.service_id = query.record.service_id;
    }
    path.set_reversible(1);
    Some(path)
}

impl Agents<'_> {
    /// The ports that match `end`, each with the GID and LID for the record.
    fn ports_at(&self, end: End) -> impl Iterator<Item = (LinkId, (Gid, u16))> {
        let switch = &self.subnet.switch;
        self.end_ports().filter_map(move |link| Some((link, end.of(switch.link(link))?)))
    }

    /// With `one`, it stops at the first path.
    pub(super) fn find_paths(
        &self,
        query: &Request<'_>,
        one: bool,
        records: &mut Records,
    ) -> Result<(), MadStatus> {
        type P = PathRecord;
        let (wanted, common) = (query.record, common_part(query)?);
        let end = |gid_bit, gid, lid_bit, lid| End {
            gid: query.given(gid_bit, gid),
            lid: query.given(lid_bit, lid),
        };
        let source = end(P::SGID, wanted.sgid, P::SLID, wanted.slid.get());
        let destination = end(P::DGID, wanted.dgid, P::DLID, wanted.dlid.get());
        let wants_none = !one && query.given(P::PATH_COUNT, wanted.path_count()) == Some(0);
        let administrator = self.state.administrator.as_ref();
        if let Some(group) = administrator.and_then(|it| it.group(destination.gid, destination.lid))
        {
            let Some(mut path) = path_to_group(query, group.record()).filter(|_| !wants_none)
            else {
                return Ok(());
            };
            if source.gid.is_some() || source.lid.is_some() {
                let member = self.ports_at(source).find(|&(link, _)| group.has_member(link));
                let Some((_, (sgid, slid))) = member else { return Ok(()) };
                (path.sgid, path.slid) = (sgid, slid.into());
            }
            return records.push(&path);
        }
        self.check_ends([source, destination])?;
        let Some(mut path) = common.filter(|_| !wants_none) else { return Ok(()) };
        let (switch, pkey) = (&self.subnet.switch, query.given(P::PKEY, wanted.pkey.get()));
        for (from, (sgid, slid)) in self.ports_at(source) {
            for (to, (dgid, dlid)) in self.ports_at(destination) {
                let Some(pkey) = shared_pkey(switch.link(from), switch.link(to), pkey) else {
                    continue;
                };
                (path.sgid, path.slid) = (sgid, slid.into());
                (path.dgid, path.dlid, path.pkey) = (dgid, dlid.into(), pkey.into());
                records.push(&path)?;
                if one {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Refuses an end whose GID is one port's and whose LID is another's. An unknown end is no error: it has no path.
    fn check_ends(&self, ends: [End; 2]) -> Result<(), MadStatus> {
        let exists = |end: End| self.ports_at(end).next().is_some();
        let all_known = ends
            .iter()
            .all(|&end| exists(End { gid: None, ..end }) && exists(End { lid: None, ..end }));
        if all_known && !ends.into_iter().all(exists) {
            return Err(status::INVALID_REQUEST);
        }
        Ok(())
    }

    /// One switch joins all ports, so each pair has one path.
    pub(super) fn find_multiple_paths(
        &self,
        query: &Query<'_, MultiPathRecord>,
        records: &mut Records,
    ) -> Result<(), MadStatus> {
        let wanted = query.record;
        if !query.has(MultiPathRecord::SOURCE_COUNT | MultiPathRecord::DESTINATION_COUNT) {
            return Err(status::INSUFFICIENT_COMPONENTS);
        }
        let (mut pair, mask) = wanted.as_path(query.mask);
        let mask = mask | PathRecord::SGID | PathRecord::DGID;
        common_part(&query.about(&pair, mask))?;
        let (sources, destinations) = (wanted.gids.split_at_checked(wanted.source_count.into()))
            .and_then(|(first, rest)| Some((first, rest.get(..wanted.destination_count.into())?)))
            .ok_or(status::INVALID_REQUEST)?;
        if sources.iter().chain(destinations).any(|&gid| self.port_of(gid).is_none()) {
            return Err(status::INVALID_GID);
        }
        if sources.is_empty() || destinations.is_empty() {
            return Err(status::INVALID_REQUEST);
        }
        let most = query.given(MultiPathRecord::PATH_COUNT, pair.path_count());
        // These are a primary path and its alternate, which are to share no port.
        let is_for_migration = (sources.len(), destinations.len(), pair.path_count()) == (2, 2, 2);
        for (row, &sgid) in sources.iter().enumerate() {
            for (column, &dgid) in destinations.iter().enumerate() {
                let has_room = records.count() < most.unwrap_or(MAX_PATH_COUNT).into();
                if has_room && (row == column || !is_for_migration) {
                    (pair.sgid, pair.dgid) = (sgid, dgid);
                    self.find_paths(&query.about(&pair, mask), true, records)?;
                }
            }
        }
        Ok(())
    }
}
