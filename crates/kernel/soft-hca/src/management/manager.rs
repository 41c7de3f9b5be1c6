//! The built-in subnet manager. It runs on the switch's own port, and sweeps whenever a port changes.

use core::sync::atomic::Ordering::Relaxed;

use iba::mad::smp::{FIRST_MULTICAST_LID, SmInfo, capability};
use verbs::Gid;

use super::Agents;
use super::port::{ACTIVE, INIT, Side};
use crate::limits::MAX_GROUPS;
use crate::network::{LinkId, NO_PORT};

/// A packet crosses the switch within 4.096 µs times 2 to this power, even on a busy machine.
pub const PACKET_LIFE: u8 = 12;
/// The highest, so that another manager on the subnet stands by.
const PRIORITY: u8 = 15;
const MASTER: u8 = 3;
/// OpenSM's default, and so no secret. It ignores a manager with another key, and becomes a second master.
pub const SM_KEY: u64 = 1;

/// The LID that a port is given: 1 for the switch, and from 2 on for the adapters' ports in order.
fn lid_of(link: LinkId) -> u16 {
    u16::from(link.0) + 1
}

impl Agents<'_> {
    pub(super) fn sweep(&mut self) {
        self.state.switch.set_port_state_change(0);
        for link in self.subnet.switch.ports() {
            let info = &self.cable(link).end.info;
            if info.state() == INIT || (link == LinkId::SWITCH && info.lid == 0) {
                self.activate(link);
            }
        }
        self.cable(LinkId::SWITCH).end.info.capability_mask |= capability::IS_SM;
        self.program_routes();
    }

    fn activate(&mut self, link: LinkId) {
        let mut wanted = self.port_info(link, Side::End, 0);
        // A port that has been up before has lost its registrations.
        wanted.set_client_reregister((wanted.lid != 0).into());
        if wanted.lid == 0 {
            wanted.lid.set(lid_of(link));
        }
        wanted.sm_lid.set(if link == LinkId::SWITCH {
            lid_of(link)
        } else {
            self.cable(LinkId::SWITCH).end.info.lid.get()
        });
        wanted.gid_prefix.set(Gid::DEFAULT_PREFIX);
        wanted.set_subnet_timeout(PACKET_LIFE);
        for state in wanted.state()..=ACTIVE {
            wanted.set_state(state);
            self.set_port_info(link, Side::End, &wanted);
            self.cable(link).switch_port.info.set_state(state);
        }
    }

    /// Routes each port's LIDs, whoever set them, and each group to the members that it still has.
    fn program_routes(&mut self) {
        let switch = &self.subnet.switch;
        let lids = |link: LinkId| {
            let info = &self.state.cables[link].end.info;
            let first = usize::from(info.lid.get()) >> info.lmc() << info.lmc();
            first..first + (1 << info.lmc())
        };
        let top = switch.ports().map(|link| lids(link).end).max().unwrap_or(1) - 1;
        // Each entry is written once, so traffic that is under way never meets a gap.
        for (lid, entry) in switch.unicast.iter().enumerate().take(top + 1).skip(1) {
            entry.store(
                switch
                    .ports()
                    .find(|&link| lids(link).contains(&lid))
                    .map_or(NO_PORT, |link| link.0),
                Relaxed,
            );
        }
        switch.unicast_top.store(top as u16, Relaxed);
        if let Some(administrator) = &self.state.administrator {
            for mlid in (FIRST_MULTICAST_LID..).take(MAX_GROUPS) {
                administrator.program_multicast_route(switch, mlid);
            }
        }
    }

    pub(super) fn manager_info(&self) -> SmInfo {
        let mut info = SmInfo::default();
        info.sm_key.set(SM_KEY);
        info.guid.set(self.subnet.switch.link(LinkId::SWITCH).guid.get());
        // A standby manager takes over unless this changes between its polls.
        info.activity_count
            .set((complib_kmode::time::Instant::now().as_nanos() / 1_000_000) as u32);
        info.set_priority(PRIORITY);
        info.set_state(MASTER);
        info
    }
}
