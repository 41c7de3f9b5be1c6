//! The state of the ports at both ends of a cable.

use core::sync::atomic::Ordering::Relaxed;

use complib_kmode::OrBug;
use complib_kmode::mem::{AllocError, Vec};
use complib_kmode::time::Instant;
use complib_kmode::trace::{AL_DBG_CA, trace_info};
use iba::mad::smp::{FIRST_MULTICAST_LID, PortInfo, capability};
use verbs::{
    EventCode, Gid, LinkState, Mtu, PortAttr, PortCapabilities, PortModify, PortModifyMask,
    PortNumber, Result, Transport,
};

use super::{Agents, event_bit};
use crate::TAG;
use crate::limits::MAX_MESSAGE;
use crate::network::{Count, LinkId, Totals};

const DOWN: u8 = LinkState::Down.to_raw();
pub const INIT: u8 = LinkState::Init.to_raw();
const ARMED: u8 = LinkState::Armed.to_raw();
pub const ACTIVE: u8 = LinkState::Active.to_raw();

const SLEEP: u8 = 1;
const POLLING: u8 = 2;
const DISABLED: u8 = 3;
const LINK_UP: u8 = 5;

/// Every link is four lanes of 10 Gb/s, and offers nothing else.
const WIDTH_4X: u8 = 2;
const SPEED_QDR: u8 = 4;
const SPEEDS_TO_QDR: u8 = 7;
pub const MTU: u8 = Mtu::Bytes4096.to_raw();

/// Each capability that a port can have: its bit in PortInfo, its name in the verbs, and whether a client sets it.
const CAPABILITIES: [(u32, PortCapabilities, PortModifyMask); 9] = [
    (capability::IS_SM, PortCapabilities::SM, PortModifyMask::SM),
    (capability::SM_DISABLED, PortCapabilities::SM_DISABLE, PortModifyMask::SM_DISABLED),
    (capability::CONNECTION_MANAGEMENT, PortCapabilities::CM, PortModifyMask::CM),
    (capability::SNMP_TUNNELING, PortCapabilities::SNMP, PortModifyMask::SNMP),
    (capability::DEVICE_MANAGEMENT, PortCapabilities::DEV_MGMT, PortModifyMask::DEV_MGMT),
    (capability::VENDOR_CLASS, PortCapabilities::VEND, PortModifyMask::VEND),
    (capability::AUTOMATIC_MIGRATION, PortCapabilities::APM, PortModifyMask::empty()),
    (capability::SYSTEM_IMAGE_GUID, PortCapabilities::SYSGUID, PortModifyMask::empty()),
    (
        capability::CLIENT_REREGISTRATION,
        PortCapabilities::CLIENT_REREGISTER,
        PortModifyMask::empty(),
    ),
];

/// Which of a cable's two ports.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    End,
    Switch,
}

pub struct Port {
    pub info: PortInfo,
    /// When the protection of the M_Key lapses, once a wrong one has been tried.
    pub lease_ends: Option<Instant>,
    /// The counts at which PortInfo's and PortCounters' read zero.
    pub origin: Totals,
    pub extended_origin: Totals,
}

/// A cable and its two ports. Link 0 has no cable: its end port is the switch's own, and is always active.
pub struct Cable {
    plugged: bool,
    pub end: Port,
    pub switch_port: Port,
    /// The events of the end port that have not been raised.
    pub events: u8,
}

impl Port {
    fn new(state: u8, capability_mask: u32) -> Self {
        let mut info = PortInfo::default();
        info.gid_prefix.set(Gid::DEFAULT_PREFIX);
        info.capability_mask.set(capability_mask);
        (info.width_enabled, info.width_supported, info.width_active) =
            (WIDTH_4X, WIDTH_4X | 1, WIDTH_4X);
        info.set_speed_supported(SPEEDS_TO_QDR);
        info.set_speed_enabled(SPEEDS_TO_QDR);
        info.set_speed_active(SPEED_QDR);
        info.set_state(state);
        info.set_physical_state(if state == DOWN { POLLING } else { LINK_UP });
        info.set_link_down_default(POLLING);
        info.set_neighbor_mtu(MTU);
        info.set_mtu_capacity(MTU);
        info.set_lane_capacity(1);
        info.set_operational_lanes(1);
        info.guid_capacity = 1;
        info.set_response_time(super::agent::RESPONSE_TIME);
        Self {
            info,
            lease_ends: None,
            origin: Totals::default(),
            extended_origin: Totals::default(),
        }
    }

    /// The value of a 16-bit counter in PortInfo.
    fn violations(&self, now: &Totals, count: Count) -> u16 {
        now.since(&self.origin, count).try_into().unwrap_or(u16::MAX)
    }
}

impl Cable {
    pub fn new(link: LinkId) -> Self {
        let (state, mask) = match link {
            LinkId::SWITCH => (ACTIVE, capability::TRAP),
            _ => (DOWN, capability::AUTOMATIC_MIGRATION | capability::CLIENT_REREGISTRATION),
        };
        Self {
            plugged: true,
            end: Port::new(state, mask | capability::SYSTEM_IMAGE_GUID),
            switch_port: Port::new(state, 0),
            events: 0,
        }
    }

    pub fn port(&mut self, side: Side) -> &mut Port {
        if side == Side::End { &mut self.end } else { &mut self.switch_port }
    }

    pub fn is_up(&self) -> bool {
        self.end.info.state() != DOWN
    }
}

/// Whether a Set may ask for `wanted` in a port that is as `present` says.
fn is_acceptable(wanted: &PortInfo, present: &PortInfo, side: Side) -> bool {
    let state = match wanted.state() {
        0 | DOWN => true,
        ARMED | ACTIVE if wanted.state() == present.state() + 1 => true,
        state => state == present.state(),
    };
    let physical =
        wanted.physical_state() <= DISABLED || wanted.physical_state() == present.physical_state();
    let lid = (1..FIRST_MULTICAST_LID).contains(&wanted.lid.get()) || wanted.lid == present.lid;
    let addresses = side == Side::Switch || (lid && wanted.sm_lid.get() < FIRST_MULTICAST_LID);
    state
        && physical
        && addresses
        && wanted.neighbor_mtu() <= MTU
        && wanted.link_down_default() <= POLLING
}

impl Agents<'_> {
    pub(super) fn cable(&mut self, link: LinkId) -> &mut Cable {
        &mut self.state.cables[link]
    }

    pub(super) fn queue_event(&mut self, link: LinkId, event: EventCode) {
        self.cable(link).events |= event_bit(event);
        self.state.changed = true;
    }

    /// Brings every link up for the first time.
    pub fn power_on(&mut self) {
        self.subnet.switch.ports().skip(1).for_each(|link| self.retrain(link));
    }

    pub fn plug(&mut self, link: LinkId, plugged: bool) {
        if core::mem::replace(&mut self.cable(link).plugged, plugged) != plugged {
            trace_info!(
                AL_DBG_CA,
                "switch port {}: cable {}",
                link.0,
                if plugged { "plugged" } else { "pulled" }
            );
            self.retrain(link);
        }
    }

    /// Takes a link down, and up again as far as INIT if it can come up. Its ports keep their LIDs.
    fn retrain(&mut self, link: LinkId) {
        let cable = self.cable(link);
        let was_up = cable.is_up();
        let ports = [&mut cable.end.info, &mut cable.switch_port.info];
        let up = cable.plugged && ports.iter().all(|port| port.physical_state() != DISABLED);
        for port in ports {
            port.set_state(if up { INIT } else { DOWN });
            if port.physical_state() != DISABLED {
                port.set_physical_state(if up { LINK_UP } else { POLLING });
            }
        }
        if was_up {
            self.queue_event(link, EventCode::PortDown);
            self.subnet.counters.current().add(link, Count::LinkDowned, 1);
            if let Some(administrator) = &mut self.state.administrator {
                administrator.forget(self.subnet.switch.link(link).guid);
            }
        }
        if was_up || up {
            self.state.switch.set_port_state_change(1);
            self.state.trap_due = true;
        }
        self.state.changed = true;
    }

    /// PortInfo, as a request that came in by `local_port` sees it.
    pub(super) fn port_info(&mut self, link: LinkId, side: Side, local_port: u8) -> PortInfo {
        let now = Totals::read(&self.subnet.counters, link);
        let port = self.cable(link).port(side);
        let mut info = port.info;
        info.local_port = local_port;
        if side == Side::End {
            info.pkey_violations.set(port.violations(&now, Count::PkeyViolations));
            info.qkey_violations.set(port.violations(&now, Count::QkeyViolations));
        }
        info
    }

    fn set_violations(&mut self, link: LinkId, count: Count, value: u16) {
        let now = Totals::read(&self.subnet.counters, link);
        self.cable(link).end.origin.rebase(&now, count, value.into());
    }

    /// Carries out a Set of PortInfo, or changes nothing and says `false`.
    pub(super) fn set_port_info(&mut self, link: LinkId, side: Side, wanted: &PortInfo) -> bool {
        let old = self.cable(link).port(side).info;
        if !is_acceptable(wanted, &old, side) {
            return false;
        }
        self.state.changed = true;
        if side == Side::End {
            self.set_addresses(link, wanted);
        }
        let info = &mut self.cable(link).port(side).info;
        let or_old = |wanted: u8, old: u8| if wanted == 0 { old } else { wanted };
        info.set_neighbor_mtu(or_old(wanted.neighbor_mtu(), old.neighbor_mtu()));
        info.set_link_down_default(or_old(wanted.link_down_default(), old.link_down_default()));
        info.set_speed_enabled(or_old(
            wanted.speed_enabled() & old.speed_supported(),
            old.speed_enabled(),
        ));
        info.width_enabled = or_old(wanted.width_enabled & old.width_supported, old.width_enabled);
        info.high_priority_limit = wanted.high_priority_limit;
        info.stall_count_queue_life = wanted.stall_count_queue_life;
        info.error_thresholds = wanted.error_thresholds;
        if link == LinkId::SWITCH {
            return true;
        }
        if matches!(wanted.physical_state(), SLEEP | POLLING | DISABLED) {
            info.set_physical_state(wanted.physical_state());
            self.retrain(link);
        } else if wanted.state() == DOWN {
            self.retrain(link);
        } else if wanted.state() > old.state() {
            info.set_state(wanted.state());
            if side == Side::End && wanted.state() == ACTIVE {
                self.queue_event(link, EventCode::PortActive);
            }
        }
        true
    }

    /// The part of a Set that only an end port has.
    fn set_addresses(&mut self, link: LinkId, wanted: &PortInfo) {
        self.set_violations(link, Count::PkeyViolations, wanted.pkey_violations.get());
        self.set_violations(link, Count::QkeyViolations, wanted.qkey_violations.get());
        let info = &mut self.cable(link).end.info;
        let events = [
            (EventCode::LidChange, (info.lid, info.lmc()) != (wanted.lid, wanted.lmc())),
            (EventCode::GidChange, info.gid_prefix != wanted.gid_prefix),
            (
                EventCode::SmChange,
                (info.sm_lid, info.sm_service_level())
                    != (wanted.sm_lid, wanted.sm_service_level()),
            ),
            (EventCode::ClientReregister, wanted.client_reregister() != 0),
        ];
        (info.lid, info.sm_lid, info.gid_prefix) = (wanted.lid, wanted.sm_lid, wanted.gid_prefix);
        (info.m_key, info.m_key_lease_seconds, info.m_key_violations) =
            (wanted.m_key, wanted.m_key_lease_seconds, wanted.m_key_violations);
        info.set_m_key_protection(wanted.m_key_protection());
        info.set_lmc(wanted.lmc());
        info.set_sm_service_level(wanted.sm_service_level());
        info.set_subnet_timeout(wanted.subnet_timeout());
        for (event, _) in events.into_iter().filter(|(_, happened)| *happened) {
            self.queue_event(link, event);
        }
    }

    /// The port as the verbs describe it.
    pub fn describe(
        &mut self,
        link: LinkId,
        number: PortNumber,
    ) -> Result<verbs::PortInfo, AllocError> {
        let (info, port) =
            (self.port_info(link, Side::End, number.get()), self.subnet.switch.link(link));
        let always =
            PortCapabilities::PKEY_CTR | PortCapabilities::QKEY_CTR | PortCapabilities::PORT_ACTIVE;
        let present = CAPABILITIES.iter().filter(|(bit, ..)| info.capability_mask.get() & bit != 0);
        let attr = PortAttr {
            guid: port.guid,
            number,
            mtu: Mtu::Bytes4096,
            transport: Transport::InfiniBand,
            max_msg_size: MAX_MESSAGE.into(),
            lid: info.lid.get(),
            lmc: info.lmc(),
            active_width: info.width_active,
            max_vls: info.lane_capacity().into(),
            sm_lid: info.sm_lid.get(),
            sm_sl: info.sm_service_level(),
            link_state: LinkState::from_raw(info.state())
                .or_bug("a port has no state")
                .unwrap_or(LinkState::Down),
            init_type_reply: 0,
            subnet_timeout: info.subnet_timeout(),
            active_speed: info.speed_active(),
            phys_state: info.physical_state(),
            ext_active_speed: 0,
            link_encoding: 0,
            capabilities: present.fold(always, |all, (_, capability, _)| all | *capability),
            pkey_ctr: info.pkey_violations.get(),
            qkey_ctr: info.qkey_violations.get(),
        };
        let pkeys = Vec::try_from_iter(TAG, port.pkeys.iter().map(|pkey| pkey.load(Relaxed)))?;
        Ok(verbs::Port { attr, gids: Vec::try_from_slice(TAG, &[port.gid()])?, pkeys })
    }

    /// As mlx4 and mthca do, this ignores whatever a client cannot change.
    pub fn modify_port(&mut self, link: LinkId, change: &PortModify) {
        let mask = &mut self.cable(link).end.info.capability_mask;
        for (bit, capability, _) in
            CAPABILITIES.iter().filter(|(.., mask)| change.mask.intersects(*mask))
        {
            mask.set(if change.capabilities.contains(*capability) {
                mask.get() | bit
            } else {
                mask.get() & !bit
            });
        }
        if change.mask.contains(PortModifyMask::QKEY_CTR) && change.qkey_ctr == 0 {
            self.set_violations(link, Count::QkeyViolations, 0);
        }
    }
}
