//! Node and port records.

use iba::mad::sa::{NodeRecord, PortInfoRecord, Record};

use super::{Query, Records};
use crate::management::Agents;
use crate::management::agent::MadStatus;
use crate::management::port::Side;
use crate::network::LinkId;

/// In the modifier of a query for ports: match each port that has all of the capabilities given.
const MATCH_CAPABILITY_BITS: u32 = 1 << 31;

impl Agents<'_> {
    pub(super) fn find_nodes(
        &self,
        query: &Query<'_, NodeRecord>,
        records: &mut Records,
    ) -> Result<(), MadStatus> {
        let lid = query.given(NodeRecord::LID, query.record.lid.get());
        for link in self.end_ports().filter(|&link| !self.lacks_lid(lid, link)) {
            let record = NodeRecord {
                lid: self.state.cables[link].end.info.lid,
                info: self.node_info(self.arrival_at(link)),
                description: self.node_description(link),
                ..NodeRecord::default()
            };
            if record.matches(query.record, query.mask & !NodeRecord::LID) {
                records.push(&record)?;
            }
        }
        Ok(())
    }

    pub(super) fn find_ports(
        &mut self,
        query: &Query<'_, PortInfoRecord>,
        modifier: u32,
        records: &mut Records,
    ) -> Result<(), MadStatus> {
        let lid = query.given(PortInfoRecord::LID, query.record.lid.get());
        // These say what the requester understands, and come back as they are.
        let options = query.given(PortInfoRecord::OPTIONS, query.record.options).unwrap_or(0);
        let by_bits =
            modifier & MATCH_CAPABILITY_BITS != 0 && query.has(PortInfoRecord::CAPABILITY_MASK);
        let (capabilities, mask) = match by_bits {
            true => (
                query.record.info.capability_mask.get(),
                query.mask & !PortInfoRecord::CAPABILITY_MASK,
            ),
            false => (0, query.mask),
        };
        let ports = self.subnet.switch.ports();
        for (link, side) in ports
            .clone()
            .map(|link| (link, Side::End))
            .chain(ports.skip(1).map(|link| (link, Side::Switch)))
        {
            let (owner, port) = if side == Side::End {
                (link, self.arrival_at(link).local_port)
            } else {
                (LinkId::SWITCH, link.0)
            };
            if !self.cable(owner).is_up() || self.lacks_lid(lid, owner) {
                continue;
            }
            let (lid, mut info) =
                (self.cable(owner).end.info.lid, self.port_info(link, side, port));
            info.m_key.set(0);
            let record = PortInfoRecord { lid, port, options, info };
            if info.capability_mask.get() & capabilities == capabilities
                && record.matches(query.record, mask & !PortInfoRecord::LID)
            {
                records.push(&record)?;
            }
        }
        Ok(())
    }
}
