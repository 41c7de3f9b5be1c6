//! The datagrams that reach the switch's own port: which it passes on, who answers the rest, and the way back.

use iba::mad::smp::{MAX_HOPS, PERMISSIVE_LID, Smp};
use iba::mad::{Class, GSI_QKEY, Mad, status};
use iba::packet::{Bth, Headers, Lrh, MANAGEMENT_LANE, Opcode, Operation, Psn, Transport};
use soft_transport::Packet;
use zerocopy::IntoBytes;

use super::agent::{ArrivalPort, wants_answer};
use super::{Agents, Sender};
use crate::network::{Count, LinkId, Transit};
use crate::subnet::Subnet;

/// What a switch does with a directed-route SMP.
#[derive(Debug, PartialEq, Eq)]
enum Hop {
    /// Gives it to its own agent.
    Agent,
    Port(u8),
    /// Sends it on by LID, for the part of its route that is not directed.
    Lid(u16),
}

/// Steps an SMP that has come in by `port` (section 14.2.2). `None` if its route is inconsistent.
fn step(smp: &mut Smp, port: u8) -> Option<Hop> {
    let (pointer, count) = (smp.hop_pointer(), smp.hop_count());
    if count > MAX_HOPS || pointer > count + 1 {
        return None;
    }
    if smp.is_returning() {
        let next = pointer.checked_sub(1)?;
        smp.set_hop_pointer(next);
        return match next {
            0 => (smp.route_slid != PERMISSIVE_LID).then(|| Hop::Lid(smp.route_slid.get())),
            _ => smp.return_path.get(usize::from(next)).copied().map(Hop::Port),
        };
    }
    if pointer > count {
        return Some(Hop::Agent);
    }
    if pointer != 0 {
        *smp.return_path.get_mut(usize::from(pointer))? = port;
    } else if smp.route_slid == PERMISSIVE_LID {
        // Only a route that begins by LID reaches a switch before its first hop.
        return None;
    }
    smp.set_hop_pointer(pointer + 1);
    Some(match smp.route_dlid.get() {
        _ if pointer < count => Hop::Port(*smp.initial_path.get(usize::from(pointer + 1))?),
        PERMISSIVE_LID => Hop::Agent,
        lid => Hop::Lid(lid),
    })
}

fn headers(dlid: u16, slid: u16, qp: u32, service_level: u8, mad: &Mad) -> Headers {
    let bth =
        Bth::new(Opcode::new(Transport::UD, Operation::SEND_ONLY), u16::MAX, qp, Psn::default());
    let mut headers =
        Headers { lrh: Lrh::new(dlid, slid, service_level, false), bth, ..Headers::default() };
    if qp == 0 {
        headers.lrh.set_lane(MANAGEMENT_LANE);
    } else {
        headers.deth.qkey.set(GSI_QKEY);
        headers.deth.set_source_qp(1);
    }
    headers.set_payload_size(size_of_val(mad));
    headers
}

impl Subnet {
    /// Counts a datagram from `link` that the switch neither answers nor uses.
    pub(super) fn count_ignored(&self, link: LinkId) {
        self.counters.current().add(link, Count::MadsIgnored, 1);
    }
}

impl Agents<'_> {
    pub(super) fn process_mad(&mut self, sender: Sender, mad: &mut Mad) {
        let arrival = ArrivalPort { agent: LinkId::SWITCH, local_port: sender.link.0 };
        match mad.header.class {
            class if class.is_subnet() != (sender.qp == 0) => {
                self.subnet.count_ignored(sender.link)
            }
            Class::SUBNET_DIRECTED => self.direct(arrival, mad),
            Class::SUBNET_ADMINISTRATION if self.state.administrator.is_some() => {
                self.administer(sender, mad.view_mut())
            }
            _ if !wants_answer(&mad.header) => self.subnet.count_ignored(sender.link),
            class => {
                if !matches!(class, Class::SUBNET | Class::PERFORMANCE) {
                    mad.header.respond(status::UNSUPPORTED_ATTRIBUTE);
                } else if !self.answer(arrival, mad, false) {
                    return self.subnet.count_ignored(sender.link);
                }
                self.reply(sender, mad);
            }
        }
    }

    fn direct(&mut self, arrival: ArrivalPort, mad: &mut Mad) {
        let mut hop = step(mad.view_mut(), arrival.local_port);
        if hop == Some(Hop::Agent) && self.answer(arrival, mad, false) {
            hop = step(mad.view_mut(), LinkId::SWITCH.0);
        }
        match hop {
            Some(Hop::Lid(lid)) => self.send(lid, 0, 0, mad),
            Some(Hop::Port(number)) => {
                let Some(exit) =
                    self.subnet.switch.port(number).filter(|&exit| exit != LinkId::SWITCH)
                else {
                    return;
                };
                let headers = headers(PERMISSIVE_LID, PERMISSIVE_LID, 0, 0, mad);
                self.publish_changes();
                Transit::with(self.subnet, |transit| {
                    transit.send_directed(exit, &Packet::single(&headers, mad.as_bytes().into()))
                });
            }
            Some(Hop::Agent) | None => {}
        }
    }

    pub(super) fn reply(&mut self, sender: Sender, mad: &mut Mad) {
        self.publish_changes();
        self.send(sender.lid, sender.qp, sender.service_level, mad);
    }

    /// Sends a datagram from the switch's own port, by LID.
    pub(super) fn send(&self, dlid: u16, qp: u32, service_level: u8, mad: &mut Mad) {
        let headers = headers(
            dlid,
            self.subnet.switch.link(LinkId::SWITCH).lid_with(0),
            qp,
            service_level,
            mad,
        );
        Transit::with(self.subnet, |transit| {
            transit.send(LinkId::SWITCH, &Packet::single(&headers, mad.as_bytes().into()));
        });
    }
}

#[cfg(test)]
mod tests {
    use iba::mad::Method;

    use super::*;

    fn on_first_link(ports: &[u8]) -> Smp {
        let mut smp = Smp::new(Method::GET, 0x11, 0).directed(ports);
        smp.set_hop_pointer(1);
        smp
    }

    #[test]
    fn a_request_passes_through_and_its_answer_retraces_the_route() {
        let mut smp = on_first_link(&[1, 4]);
        assert_eq!((step(&mut smp, 3), smp.hop_pointer()), (Some(Hop::Port(4)), 2));
        smp.header.respond(0);
        assert_eq!((step(&mut smp, 4), smp.hop_pointer()), (Some(Hop::Port(3)), 1));
    }

    #[test]
    fn a_route_that_begins_by_lid_returns_by_lid() {
        let mut smp = Smp::new(Method::GET, 0x11, 0).directed(&[4]);
        assert_eq!(step(&mut smp.clone(), 3), None);
        smp.route_slid.set(9);
        assert_eq!((step(&mut smp, 3), smp.hop_pointer()), (Some(Hop::Port(4)), 1));
        smp.header.respond(0);
        assert_eq!((step(&mut smp, 4), smp.hop_pointer()), (Some(Hop::Lid(9)), 0));
    }

    #[test]
    fn no_hop_pointer_or_count_leaves_the_paths() {
        for (pointer, count, returning) in
            (0..=255).flat_map(|a| (0..=255).flat_map(move |b| [(a, b, false), (a, b, true)]))
        {
            let mut smp = on_first_link(&[]);
            smp.header.class_specific = [pointer, count];
            if returning {
                smp.header.respond(0);
            }
            assert!(step(&mut smp, 1).is_none() || (count <= MAX_HOPS && pointer <= count + 1));
        }
    }
}
