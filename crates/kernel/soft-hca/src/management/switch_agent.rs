//! The attributes that only the switch has, and its trap.

use core::sync::atomic::Ordering::Relaxed;

use iba::mad::smp::{
    self, FIRST_MULTICAST_LID, LinearForwardingTable, MulticastForwardingTable, NodeType, Notice,
    SmInfo, Smp, SwitchInfo,
};
use iba::mad::{Attribute, Method, overlay, overlay_mut, status};

use super::Agents;
use super::agent::{MadStatus, put};
use crate::limits::MAX_GROUPS;
use crate::network::LinkId;

/// In a notice: generic, and urgent.
const URGENT: u8 = 0x81;
/// How many ports one entry of a block of the multicast table covers.
const PORTS_PER_MASK: u32 = 16;

pub fn initial_info() -> SwitchInfo {
    let mut info = SwitchInfo::default();
    info.linear_capacity.set(FIRST_MULTICAST_LID);
    info.multicast_capacity.set(MAX_GROUPS as u16);
    info
}

impl Agents<'_> {
    pub(super) fn answer_switch_smp(
        &mut self,
        attribute: u16,
        set: bool,
        modifier: u32,
        data: &mut [u8; 64],
    ) -> Result<(), MadStatus> {
        match attribute {
            SwitchInfo::ID => {
                let accepted = !set || self.set_switch_info(overlay(data));
                self.state.switch.linear_top.set(self.subnet.switch.unicast_top.load(Relaxed));
                put(data, self.state.switch);
                accepted.then_some(()).ok_or(status::INVALID_FIELD)
            }
            LinearForwardingTable::ID => {
                let block = self.subnet.switch.unicast.chunks(data.len()).nth(modifier as usize);
                for (entry, port) in block.ok_or(status::INVALID_FIELD)?.iter().zip(data) {
                    if set {
                        entry.store(*port, Relaxed);
                    }
                    *port = entry.load(Relaxed);
                }
                Ok(())
            }
            MulticastForwardingTable::ID => {
                self.exchange_multicast_block(set, modifier, overlay_mut(data))
            }
            SmInfo::ID if !set && self.state.administrator.is_some() => {
                put(data, self.manager_info());
                Ok(())
            }
            _ => Err(status::UNSUPPORTED_ATTRIBUTE),
        }
    }

    fn set_switch_info(&mut self, wanted: &SwitchInfo) -> bool {
        if wanted.linear_top.get() >= FIRST_MULTICAST_LID {
            return false;
        }
        self.subnet.switch.unicast_top.store(wanted.linear_top.get(), Relaxed);
        let info = &mut self.state.switch;
        info.set_life_time(wanted.life_time());
        info.set_port_state_change(info.port_state_change() & !wanted.port_state_change());
        true
    }

    fn exchange_multicast_block(
        &self,
        set: bool,
        modifier: u32,
        table: &mut MulticastForwardingTable,
    ) -> Result<(), MadStatus> {
        let (block, first_port) = (modifier & 0x1ff, (modifier >> 28) * PORTS_PER_MASK);
        let entries =
            self.subnet.switch.multicast.chunks(table.port_masks.len()).nth(block as usize);
        let entries = entries
            .filter(|_| first_port <= self.subnet.config.cables().into())
            .ok_or(status::INVALID_FIELD)?;
        for (entry, mask) in entries.iter().zip(&mut table.port_masks) {
            // The table leaves out port 0, which takes no multicast.
            let mut ports = u128::from(entry.load(Relaxed)) << 1;
            if set {
                ports = ports & !(u128::from(u16::MAX) << first_port)
                    | u128::from(mask.get()) << first_port;
                entry.store((ports >> 1) as u64, Relaxed);
            }
            mask.set(((ports & !1) >> first_port) as u16);
        }
        Ok(())
    }

    /// The switch's notice that a link has come or gone.
    pub(super) fn link_notice(&self) -> Notice {
        let lid = self.state.cables[LinkId::SWITCH].end.info.lid;
        let mut notice = Notice {
            generic_type: URGENT,
            producer: [0, 0, NodeType::SWITCH.0],
            issuer_lid: lid,
            ..Notice::default()
        };
        notice.trap_number.set(smp::LINK_STATE_TRAP);
        *overlay_mut(&mut notice.details) = lid;
        notice
    }

    /// Tells an outside subnet manager to sweep. If the trap is lost, its next sweep still finds PortStateChange.
    pub(super) fn send_link_trap(&mut self) {
        let own = self.cable(LinkId::SWITCH).end.info;
        if own.sm_lid == 0 || own.sm_lid == own.lid {
            return;
        }
        let mut trap = Smp::new(Method::TRAP, Notice::ID, 0);
        self.state.traps = self.state.traps.wrapping_add(1);
        trap.header.transaction_id.set(self.state.traps.into());
        trap.m_key = own.m_key;
        put(&mut trap.data, self.link_notice());
        self.send(own.sm_lid.get(), 0, own.sm_service_level(), zerocopy::transmute_mut!(&mut trap));
    }
}
