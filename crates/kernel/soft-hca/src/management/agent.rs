//! The subnet management agent: what the adapters and the switch have in common.

use core::fmt::Write;
use core::sync::atomic::Ordering::Relaxed;

use complib_kmode::time::{Duration, Instant};
use iba::mad::smp::{
    self, GuidInfo, NodeDescription, NodeInfo, NodeType, PkeyTable, PortInfo, Smp,
};
use iba::mad::{Attribute, BASE_VERSION, Class, Header, Mad, Method, overlay, overlay_mut, status};
use verbs::{EventCode, PortNumber};

use super::Agents;
use super::port::Side;
use crate::config::VENDOR_ID;
use crate::limits::MAX_PKEYS;
use crate::network::LinkId;

pub const DEVICE_ID: u16 = 1;
const SWITCH_DEVICE_ID: u16 = 2;
pub const REVISION: u16 = 1;
/// Agents answer on a thread, so they promise no better than 4.096 µs times 2^16.
pub const RESPONSE_TIME: u8 = 16;

/// A MAD status other than success.
pub type MadStatus = u16;

/// Where a request has arrived.
#[derive(Clone, Copy)]
pub struct ArrivalPort {
    /// The end port whose agent answers.
    pub agent: LinkId,
    /// The number of the node's port that the request came in by.
    pub local_port: u8,
}

/// Whether a Get or a Set, in a version that the agent speaks, is a Set.
pub fn is_set(header: &Header, class_version: u8) -> Result<bool, MadStatus> {
    match header.method {
        _ if header.base_version != BASE_VERSION || header.class_version != class_version => {
            Err(status::BAD_VERSION)
        }
        Method::GET => Ok(false),
        Method::SET => Ok(true),
        _ => Err(status::UNSUPPORTED_METHOD),
    }
}

/// Whether a datagram with this header calls for an answer from an agent.
pub fn wants_answer(header: &Header) -> bool {
    !header.method.is_response()
        && !matches!(header.method, Method::SEND | Method::TRAP | Method::REPORT)
}

/// Replaces `data` with `attribute` and zeros.
pub fn put<A: Attribute, const N: usize>(data: &mut [u8; N], attribute: A) {
    data.fill(0);
    *overlay_mut(data) = attribute;
}

struct Text<'a>(core::slice::IterMut<'a, u8>);

impl Write for Text<'_> {
    fn write_str(&mut self, text: &str) -> core::fmt::Result {
        text.bytes().zip(&mut self.0).for_each(|(byte, place)| *place = byte);
        Ok(())
    }
}

impl Agents<'_> {
    /// Turns `mad` into the answer of the agents of the adapter's port on `link`. Says whether there is one.
    pub fn answer_for_adapter(&mut self, link: LinkId, mad: &mut Mad, trusted: bool) -> bool {
        self.answer(self.arrival_at(link), mad, trusted)
    }

    /// The end port on `link` as its own agent sees it.
    pub(super) fn arrival_at(&self, link: LinkId) -> ArrivalPort {
        ArrivalPort {
            agent: link,
            local_port: self.subnet.config.end_of(link).map_or(0, |(_, port)| port.get()),
        }
    }

    pub(super) fn answer(&mut self, arrival: ArrivalPort, mad: &mut Mad, trusted: bool) -> bool {
        let outcome = match mad.header.class {
            _ if !wants_answer(&mad.header) => return false,
            Class::PERFORMANCE => self.answer_performance(arrival, mad.view_mut()),
            class if class.is_subnet() => {
                let smp: &mut Smp = mad.view_mut();
                let Some(may_see_key) = self.check_m_key(arrival.agent, smp, trusted) else {
                    return false;
                };
                let outcome = self.answer_smp(arrival, smp);
                if !may_see_key && smp.header.attribute_id == PortInfo::ID {
                    overlay_mut::<PortInfo, _>(&mut smp.data).m_key.set(0);
                }
                outcome
            }
            _ => return false,
        };
        mad.header.respond(outcome.err().unwrap_or(status::SUCCESS));
        true
    }

    /// `None` if the request is to be dropped. Otherwise, whether it may see the M_Key.
    fn check_m_key(&mut self, agent: LinkId, smp: &Smp, trusted: bool) -> Option<bool> {
        let port = &mut self.cable(agent).end;
        if port.lease_ends.take_if(|ends| *ends <= Instant::now()).is_some() {
            port.info.set_m_key_protection(0);
        }
        if trusted || port.info.m_key == 0 {
            return Some(true);
        }
        if smp.m_key == port.info.m_key {
            port.lease_ends = None;
            return Some(true);
        }
        if smp.header.method == Method::GET && port.info.m_key_protection() < 2 {
            return Some(port.info.m_key_protection() == 0);
        }
        port.info.m_key_violations.set(port.info.m_key_violations.get().saturating_add(1));
        let lease = port.info.m_key_lease_seconds.get();
        if lease != 0 {
            port.lease_ends
                .get_or_insert_with(|| Instant::now() + Duration::from_secs(lease.into()));
        }
        None
    }

    fn answer_smp(&mut self, arrival: ArrivalPort, smp: &mut Smp) -> Result<(), MadStatus> {
        let set = is_set(&smp.header, smp::CLASS_VERSION)?;
        let (modifier, data) = (smp.header.attribute_modifier.get(), &mut smp.data);
        let end = self.subnet.switch.link(arrival.agent);
        match smp.header.attribute_id.get() {
            NodeDescription::ID if !set => put(data, self.node_description(arrival.agent)),
            NodeInfo::ID if !set => put(data, self.node_info(arrival)),
            // The one entry is the port's own GUID, which a Set leaves as it is.
            GuidInfo::ID | PkeyTable::ID if modifier as u16 != 0 => {
                return Err(status::INVALID_FIELD);
            }
            // The switch enforces no partition, so only its own port has a table.
            PkeyTable::ID if arrival.agent == LinkId::SWITCH && modifier != 0 => {
                return Err(status::INVALID_FIELD);
            }
            GuidInfo::ID => {
                let mut table = GuidInfo::default();
                table.guids[0].set(end.guid.get());
                put(data, table);
            }
            PkeyTable::ID => {
                let table: &mut PkeyTable = overlay_mut(data);
                for (entry, wanted) in end.pkeys.iter().zip(&mut table.pkeys) {
                    if set && entry.swap(wanted.get(), Relaxed) != wanted.get() {
                        self.queue_event(arrival.agent, EventCode::PkeyChange);
                    }
                    wanted.set(entry.load(Relaxed));
                }
            }
            PortInfo::ID => {
                // The top bit only says that the manager knows of extended speeds.
                let (link, side) = self.select_port(arrival.agent, modifier & !(1 << 31))?;
                let accepted = !set || self.set_port_info(link, side, overlay(data));
                put(data, self.port_info(link, side, arrival.local_port));
                return accepted.then_some(()).ok_or(status::INVALID_FIELD);
            }
            attribute if arrival.agent == LinkId::SWITCH => {
                return self.answer_switch_smp(attribute, set, modifier, data);
            }
            _ => return Err(status::UNSUPPORTED_ATTRIBUTE),
        }
        Ok(())
    }

    /// The port that `number` names in the node of `agent`. In an adapter, 0 is the agent's own.
    pub(super) fn select_port(
        &self,
        agent: LinkId,
        number: u32,
    ) -> Result<(LinkId, Side), MadStatus> {
        let number = u8::try_from(number).map_err(|_| status::INVALID_FIELD)?;
        let found = match (PortNumber::new(number), self.subnet.config.end_of(agent)) {
            (None, _) => Some((agent, Side::End)),
            (Some(port), Some((adapter, _))) => {
                self.subnet.config.link(adapter, port).ok().map(|link| (link, Side::End))
            }
            (Some(_), None) => self.subnet.switch.port(number).map(|link| (link, Side::Switch)),
        };
        found.ok_or(status::INVALID_FIELD)
    }

    pub(super) fn node_description(&self, agent: LinkId) -> NodeDescription {
        let mut description = NodeDescription::default();
        let mut text = Text(description.text.iter_mut());
        // The writer cuts the text short instead of failing.
        let _ = match self.subnet.config.end_of(agent) {
            Some((adapter, _)) => write!(text, "ibbus software adapter {adapter}"),
            None => write!(text, "ibbus software switch"),
        };
        description
    }

    pub(super) fn node_info(&self, arrival: ArrivalPort) -> NodeInfo {
        let config = &self.subnet.config;
        let adapter = config.end_of(arrival.agent).map(|(adapter, _)| adapter);
        let (node_type, port_count, device_id) = match adapter {
            Some(_) => (NodeType::CHANNEL_ADAPTER, config.ports, DEVICE_ID),
            None => (NodeType::SWITCH, config.cables(), SWITCH_DEVICE_ID),
        };
        let mut info = NodeInfo::default();
        (info.base_version, info.class_version) = (BASE_VERSION, smp::CLASS_VERSION);
        (info.node_type, info.port_count) = (node_type, port_count);
        info.node_guid.set(config.guid(adapter, 0).get());
        info.system_image_guid = info.node_guid;
        info.port_guid.set(config.port_guid(arrival.agent).get());
        info.partition_capacity.set(MAX_PKEYS as u16);
        info.device_id.set(device_id);
        info.revision.set(REVISION.into());
        info.set_local_port(arrival.local_port);
        info.set_vendor_id(VENDOR_ID);
        info
    }
}
