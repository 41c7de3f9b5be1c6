//! Path records.

use iba::mad::sa::{self, PathRecord, Selected, Selector, rate_mbps};
use verbs::Gid;

use super::{Query, Records};
use crate::limits::MAX_PKEYS;
use crate::management::Agents;
use crate::management::agent::Refusal;
use crate::management::manager::PACKET_LIFE;
use crate::management::port::MTU;
use crate::network::{Link, LinkId};

/// The rate code of 40 Gb/s.
const RATE: u8 = 7;
/// The rate code of 30 Gb/s, which only a link of twelve lanes has.
const TWELVE_LANES: u8 = 4;

/// The three properties that a query may bound.
#[derive(Clone, Copy)]
pub enum Property {
    Mtu,
    Rate,
    Life,
}

impl Property {
    /// Orders the codes. `None` for a reserved one.
    fn rank(self, code: u8) -> Option<u32> {
        match self {
            Self::Mtu => (1..=MTU).contains(&code).then_some(code.into()),
            Self::Rate => rate_mbps(code),
            Self::Life => Some(code.into()),
        }
    }

    /// Whether `code` is as `wanted` asks.
    pub fn satisfies(self, code: u8, wanted: Option<Selected>) -> bool {
        wanted.is_none_or(|wanted| {
            match (wanted.selector(), self.rank(code), self.rank(wanted.value())) {
                (Selector::Best, ..) => true,
                (Selector::GreaterThan, Some(ours), Some(theirs)) => ours > theirs,
                (Selector::LessThan, Some(ours), Some(theirs)) => ours < theirs,
                (Selector::Exactly, Some(ours), Some(theirs)) => ours == theirs,
                _ => false,
            }
        })
    }

    /// The highest value that the links allow and that is as `wanted` asks.
    pub fn choose(self, wanted: Option<Selected>) -> Option<Selected> {
        let highest = match self {
            Self::Mtu => MTU,
            Self::Rate => RATE,
            Self::Life => PACKET_LIFE,
        };
        let offered = (0..=highest).filter(|&code| {
            self.rank(code).is_some() && !matches!((self, code), (Self::Rate, TWELVE_LANES))
        });
        let code = offered
            .filter(|&code| self.satisfies(code, wanted))
            .max_by_key(|&code| self.rank(code))?;
        Some(Selected::new(Selector::Exactly, code))
    }
}

/// One end of the paths that a query asks for.
struct End {
    gid: Option<Gid>,
    lid: Option<u16>,
}

impl End {
    /// The GID and LID by which `port` is this end, if it is.
    fn of(&self, port: &Link) -> Option<(Gid, u16)> {
        let named = self.gid.is_none_or(|gid| port.has_gid(gid))
            && self.lid.is_none_or(|lid| port.path_bits(lid).is_some());
        named.then(|| (self.gid.unwrap_or(port.gid()), self.lid.unwrap_or(port.lid_with(0))))
    }
}

/// A partition in which the two ports can talk: the one asked for, or else the first.
fn shared_pkey(source: &Link, destination: &Link, wanted: Option<u16>) -> Option<u16> {
    let mut pkeys = (0..MAX_PKEYS as u16).map(|index| source.pkey(index));
    pkeys.find(|&pkey| {
        wanted.is_none_or(|wanted| (wanted ^ pkey) & !Link::FULL_MEMBER == 0)
            && destination.find_pkey(pkey).is_some()
    })
}

/// What every path for `query` has in common. `None` if no path can be as it asks.
fn common_part(query: &Query<'_, PathRecord>) -> Option<PathRecord> {
    let wanted = query.record;
    let bound = |components, value| query.has(components).then_some(value);
    let mut path = PathRecord::default();
    path.mtu =
        Property::Mtu.choose(bound(PathRecord::MTU_SELECTOR | PathRecord::MTU, wanted.mtu))?;
    path.rate =
        Property::Rate.choose(bound(PathRecord::RATE_SELECTOR | PathRecord::RATE, wanted.rate))?;
    path.packet_life = Property::Life.choose(bound(
        PathRecord::PACKET_LIFE_SELECTOR | PathRecord::PACKET_LIFE,
        wanted.packet_life,
    ))?;
    // OpenSM lowers the MTU to one that is asked for exactly, but not the rate.
    if wanted.rate.selector() == Selector::Exactly && path.rate.value() != RATE {
        return None;
    }
    path.set_reversible(1);
    if query.has(PathRecord::SERVICE_ID) {
        path.service_id = wanted.service_id;
    }
    if query.has(PathRecord::SERVICE_LEVEL) {
        path.set_service_level(wanted.service_level());
    }
    Some(path)
}

impl Agents<'_> {
    /// With `one`, it stops at the first path.
    pub(super) fn find_paths(
        &self,
        query: &Query<'_, PathRecord>,
        one: bool,
        records: &mut Records,
    ) -> Result<(), Refusal> {
        let wanted = query.record;
        // The two halves of a service ID mean nothing apart.
        if query.mask & PathRecord::SERVICE_ID != 0 && !query.has(PathRecord::SERVICE_ID) {
            return Err(sa::status::INSUFFICIENT_COMPONENTS);
        }
        let end = |gid_bit, gid, lid_bit, lid| End {
            gid: query.has(gid_bit).then_some(gid),
            lid: query.has(lid_bit).then_some(lid),
        };
        let source = end(PathRecord::SGID, wanted.sgid, PathRecord::SLID, wanted.slid.get());
        let destination = end(PathRecord::DGID, wanted.dgid, PathRecord::DLID, wanted.dlid.get());
        let Some(mut path) = common_part(query) else { return Ok(()) };
        let group = self
            .state
            .administrator
            .as_ref()
            .and_then(|it| it.group(destination.gid, destination.lid));
        let port = |link: LinkId| self.subnet.switch.link(link);
        for from in self.end_ports().map(port) {
            let Some((sgid, slid)) = source.of(from) else { continue };
            (path.sgid, path.slid) = (sgid, slid.into());
            if let Some(group) = group.and_then(|group| group.as_seen_by(from.guid)) {
                (path.dgid, path.dlid, path.pkey, path.traffic_class) =
                    (group.mgid, group.mlid, group.pkey, group.traffic_class);
                (path.mtu, path.rate, path.packet_life) =
                    (group.mtu, group.rate, group.packet_life);
                path.set_service_level(group.service_level());
                path.set_flow_label(group.flow_label());
                path.set_hop_limit(group.hop_limit());
                return records.push(&path);
            }
            for to in self.end_ports().map(port) {
                let Some((dgid, dlid)) = destination.of(to) else { continue };
                let Some(pkey) =
                    shared_pkey(from, to, query.has(PathRecord::PKEY).then(|| wanted.pkey.get()))
                else {
                    continue;
                };
                (path.dgid, path.dlid, path.pkey) = (dgid, dlid.into(), pkey.into());
                records.push(&path)?;
                if one {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}
