//! The records of the links, of the switch and its manager, and of the ports' tables.

use core::sync::atomic::Ordering::Relaxed;

use iba::mad::sa::{
    GuidInfoRecord, LinearForwardingTableRecord, LinkRecord, MulticastForwardingTableRecord,
    PkeyTableRecord, Record, SmInfoRecord, SwitchInfoRecord, status,
};
use iba::mad::smp::FIRST_MULTICAST_LID;
use iba::mad::{Attribute, overlay};

use super::groups::Group;
use super::{Query, Records};
use crate::management::Agents;
use crate::management::agent::MadStatus;
use crate::network::LinkId;

const LIDS_PER_BLOCK: u16 = 64;
const MLIDS_PER_BLOCK: u16 = 32;
const PORTS_PER_POSITION: u8 = 16;
/// Each of these records begins with the LID of its port.
const LID: u64 = 1;

impl Records {
    /// Adds `record` if it is as `query` asks. The caller has compared the LID, of which a port may have several.
    fn push_if_matching<R: Record>(
        &mut self,
        record: &R,
        query: &Query<'_, R>,
    ) -> Result<(), MadStatus> {
        if record.matches(query.record, query.mask & !LID) { self.push(record) } else { Ok(()) }
    }
}

impl Agents<'_> {
    fn lid_of(&self, link: LinkId) -> u16 {
        self.state.cables[link].end.info.lid.get()
    }

    /// The switch's LID, unless the query gives another.
    fn switch_at(&self, lid: Option<u16>) -> Option<u16> {
        (!self.lacks_lid(lid, LinkId::SWITCH)).then(|| self.lid_of(LinkId::SWITCH))
    }

    /// An attribute as the switch's agent gives it.
    fn read_switch<A: Attribute>(&mut self, modifier: u32) -> Result<A, MadStatus> {
        let mut data = [0; 64];
        self.answer_switch_smp(A::ID, false, modifier, &mut data)?;
        Ok(*overlay(&data))
    }

    pub(super) fn find_links(
        &self,
        query: &Query<'_, LinkRecord>,
        records: &mut Records,
    ) -> Result<(), MadStatus> {
        let from_lid = query.given(LinkRecord::FROM_LID, query.record.from_lid.get());
        let to_lid = query.given(LinkRecord::TO_LID, query.record.to_lid.get());
        let by_ports = query.about(query.record, query.mask & !LinkRecord::TO_LID);
        for link in self.end_ports().filter(|&link| link != LinkId::SWITCH) {
            let (end, switch) =
                ((link, self.arrival_at(link).local_port), (LinkId::SWITCH, link.0));
            for ((from, from_port), (to, to_port)) in [(switch, end), (end, switch)] {
                if !self.lacks_lid(from_lid, from) && !self.lacks_lid(to_lid, to) {
                    let [from_lid, to_lid] = [from, to].map(|owner| self.lid_of(owner).into());
                    let record = LinkRecord { from_lid, from_port, to_port, to_lid };
                    records.push_if_matching(&record, &by_ports)?;
                }
            }
        }
        Ok(())
    }

    pub(super) fn find_switches(
        &mut self,
        query: &Query<'_, SwitchInfoRecord>,
        records: &mut Records,
    ) -> Result<(), MadStatus> {
        let Some(lid) = self.switch_at(query.given(LID, query.record.lid.get())) else {
            return Ok(());
        };
        let info = self.read_switch(0)?;
        records.push_if_matching(
            &SwitchInfoRecord { lid: lid.into(), info, ..Default::default() },
            query,
        )
    }

    /// The blocks up to that of the highest LID.
    pub(super) fn find_unicast_routes(
        &mut self,
        query: &Query<'_, LinearForwardingTableRecord>,
        records: &mut Records,
    ) -> Result<(), MadStatus> {
        let Some(lid) = self.switch_at(query.given(LID, query.record.lid.get())) else {
            return Ok(());
        };
        let mut record = LinearForwardingTableRecord { lid: lid.into(), ..Default::default() };
        for block in 0..=self.subnet.switch.unicast_top.load(Relaxed) / LIDS_PER_BLOCK {
            (record.block, record.table) = (block.into(), self.read_switch(block.into())?);
            records.push_if_matching(&record, query)?;
        }
        Ok(())
    }

    /// The blocks up to that of the highest MLID that a group has.
    pub(super) fn find_multicast_routes(
        &mut self,
        query: &Query<'_, MulticastForwardingTableRecord>,
        records: &mut Records,
    ) -> Result<(), MadStatus> {
        let Some(lid) = self.switch_at(query.given(LID, query.record.lid.get())) else {
            return Ok(());
        };
        let mlids = self.administrator()?.groups.iter().map(Group::mlid);
        let top = mlids.fold(FIRST_MULTICAST_LID, u16::max);
        let mut record = MulticastForwardingTableRecord::default();
        record.lid.set(lid);
        for block in 0..=(top - FIRST_MULTICAST_LID) / MLIDS_PER_BLOCK {
            for position in 0..=self.subnet.config.cables() / PORTS_PER_POSITION {
                record.set_block(block);
                record.set_position(position);
                record.table = self.read_switch(u32::from(position) << 28 | u32::from(block))?;
                records.push_if_matching(&record, query)?;
            }
        }
        Ok(())
    }

    pub(super) fn find_managers(
        &self,
        query: &Query<'_, SmInfoRecord>,
        records: &mut Records,
    ) -> Result<(), MadStatus> {
        let Some(lid) = self.switch_at(query.given(LID, query.record.lid.get())) else {
            return Ok(());
        };
        let mut info = self.manager_info();
        info.sm_key.set(0);
        records
            .push_if_matching(&SmInfoRecord { lid: lid.into(), info, ..Default::default() }, query)
    }

    pub(super) fn find_guids(
        &self,
        query: &Query<'_, GuidInfoRecord>,
        records: &mut Records,
    ) -> Result<(), MadStatus> {
        let lid = query.given(LID, query.record.lid.get());
        for link in self.end_ports().filter(|&link| !self.lacks_lid(lid, link)) {
            let mut record = GuidInfoRecord { lid: self.lid_of(link).into(), ..Default::default() };
            record.info.guids[0].set(self.subnet.switch.link(link).guid.get());
            records.push_if_matching(&record, query)?;
        }
        Ok(())
    }

    /// Only the end ports have tables, of one block each.
    pub(super) fn find_pkeys(
        &self,
        query: &Query<'_, PkeyTableRecord>,
        records: &mut Records,
    ) -> Result<(), MadStatus> {
        if !query.trusted {
            return Err(status::INVALID_REQUEST);
        }
        let lid = query.given(LID, query.record.lid.get());
        for link in self.end_ports().filter(|&link| !self.lacks_lid(lid, link)) {
            let (lid, port) = (self.lid_of(link).into(), self.arrival_at(link).local_port);
            let mut record = PkeyTableRecord { lid, port, ..Default::default() };
            for (entry, pkey) in
                self.subnet.switch.link(link).pkeys.iter().zip(&mut record.table.pkeys)
            {
                pkey.set(entry.load(Relaxed));
            }
            // The port's number is reserved in the record of an adapter, since the LID identifies the port.
            let ignored = if link == LinkId::SWITCH { 0 } else { PkeyTableRecord::PORT };
            records.push_if_matching(&record, &query.about(query.record, query.mask & !ignored))?;
        }
        Ok(())
    }
}
