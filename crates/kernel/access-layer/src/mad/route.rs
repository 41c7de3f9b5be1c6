//! Which datagrams stay in the port, and what an end node does to a directed route (IBA 14.2.2).

use complib_kmode::OrBug;
use iba::mad::smp::{MAX_HOPS, PERMISSIVE_LID, SmInfo, Smp};
use iba::mad::{Attribute, Class, ClassPortInfo, Header, Mad, Method};
use verbs::PortAttr;

use super::Address;

/// Stands for the sending port itself. No packet can have this address.
pub(super) const OWN_PORT: Address = Address::subnet(0);

/// Where an outgoing datagram goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NextHop {
    /// To the port's own agents.
    Local,
    /// To the link, for the port with this LID.
    Link(u16),
}

/// Decides the next hop, and steps a directed route. `None` means that the route is impossible.
///
/// An adapter with `hardware_agents` makes the first step of an outbound route itself.
pub(super) fn next_hop(
    mad: &mut Mad,
    to: &Address,
    port: &PortAttr,
    hardware_agents: bool,
) -> Option<NextHop> {
    let header = mad.header;
    if to.is_blank() {
        return Some(NextHop::Local);
    }
    if header.class == Class::SUBNET_DIRECTED {
        return handle_dr_smp_send(mad.view_mut(), to.lid, port.number.get(), hardware_agents);
    }
    let own = port.lid != 0 && to.lid & !path_mask(port) == port.lid;
    let stays = own && (header.class.is_subnet() || is_for_adapter(&header));
    Some(if stays { NextHop::Local } else { NextHop::Link(to.lid) })
}

/// The bits of a LID that select one of the port's paths.
pub(super) fn path_mask(port: &PortAttr) -> u16 {
    (1 << (port.lmc & 7)) - 1
}

fn handle_dr_smp_send(smp: &mut Smp, lid: u16, port: u8, hardware_agents: bool) -> Option<NextHop> {
    let (pointer, count) = (smp.hop_pointer(), smp.hop_count());
    let (first, last) = ends(smp);
    if count > MAX_HOPS {
        return None;
    }
    // A switch further on begins the directed part.
    if first != PERMISSIVE_LID {
        return (lid != PERMISSIVE_LID).then_some(NextHop::Link(lid));
    }
    let (start, step, path) = if smp.is_returning() {
        (count + 1, count, &smp.return_path)
    } else {
        (0, 1, &smp.initial_path)
    };
    if count != 0 && pointer == start {
        if path.get(usize::from(step)) != Some(&port) {
            return None;
        }
        if smp.is_returning() || !hardware_agents {
            smp.set_hop_pointer(step);
        }
        return Some(NextHop::Link(PERMISSIVE_LID));
    }
    if finish(smp, last) { Some(NextHop::Local) } else { None }
}

/// Steps the route of a datagram that has come in by `port`, and says whether it ends here.
pub(super) fn handle_dr_smp_recv(smp: &mut Smp, port: u8) -> bool {
    let (pointer, count) = (smp.hop_pointer(), smp.hop_count());
    if count > MAX_HOPS {
        return false;
    }
    if !smp.is_returning() && count != 0 && pointer == count {
        let hop = smp.return_path.get_mut(usize::from(count));
        let Some(hop) = hop.or_bug("a checked hop count exceeds the path") else { return false };
        *hop = port;
    }
    finish(smp, ends(smp).1)
}

/// The LIDs before and after the directed part, in the direction of travel.
fn ends(smp: &Smp) -> (u16, u16) {
    let (source, destination) = (smp.route_slid.get(), smp.route_dlid.get());
    if smp.is_returning() { (destination, source) } else { (source, destination) }
}

/// Moves the pointer off the last hop. Only a switch could pass on a route that goes further.
fn finish(smp: &mut Smp, last_lid: u16) -> bool {
    let count = smp.hop_count();
    let (last_hop, beyond) = if smp.is_returning() { (1, 0) } else { (count, count + 1) };
    if smp.hop_pointer() == last_hop && last_lid == PERMISSIVE_LID {
        smp.set_hop_pointer(beyond);
    }
    smp.hop_pointer() == beyond
}

pub(super) fn same_path(request: &Smp, response: &Smp) -> bool {
    let hops = 1..=usize::from(request.hop_count());
    request.hop_count() == response.hop_count()
        && request.initial_path.get(hops.clone()) == response.initial_path.get(hops)
}

/// Whether a datagram belongs to the agent that the high half of its transaction ID names.
pub(super) fn is_routed_by_tid(header: &Header) -> bool {
    header.method.is_response() && header.class != Class::CONNECTION
}

/// Whether the adapter's own agents serve such datagrams.
pub(super) fn is_for_adapter(header: &Header) -> bool {
    let get_or_set = matches!(header.method, Method::GET | Method::SET);
    match header.class {
        Class::SUBNET | Class::SUBNET_DIRECTED => {
            (get_or_set && header.attribute_id != SmInfo::ID)
                || header.method == Method::TRAP_REPRESS
        }
        Class::PERFORMANCE => get_or_set,
        Class::BASEBOARD => get_or_set && header.attribute_id == ClassPortInfo::ID,
        Class(0x09 | 0x0A) => get_or_set,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use iba::mad::status;

    use super::*;

    fn get(path: &[u8]) -> Smp {
        Smp::new(Method::GET, 0x11, 0).directed(path)
    }

    fn out(smp: &mut Smp, port: u8) -> Option<NextHop> {
        handle_dr_smp_send(smp, PERMISSIVE_LID, port, false)
    }

    #[test]
    fn a_route_of_one_hop_goes_there_and_back() {
        let mut smp = get(&[2]);
        assert_eq!((out(&mut smp, 2), smp.hop_pointer()), (Some(NextHop::Link(PERMISSIVE_LID)), 1));
        assert_eq!(
            (handle_dr_smp_recv(&mut smp, 7), smp.hop_pointer(), smp.return_path[1]),
            (true, 2, 7)
        );
        smp.header.respond(status::SUCCESS);
        assert_eq!((out(&mut smp, 7), smp.hop_pointer()), (Some(NextHop::Link(PERMISSIVE_LID)), 1));
        assert_eq!((handle_dr_smp_recv(&mut smp, 2), smp.hop_pointer()), (true, 0));
    }

    #[test]
    fn an_empty_route_stays_in_the_port() {
        let mut smp = get(&[]);
        assert_eq!((out(&mut smp, 1), smp.hop_pointer()), (Some(NextHop::Local), 1));
        smp.header.respond(status::SUCCESS);
        assert_eq!((out(&mut smp, 1), smp.hop_pointer()), (Some(NextHop::Local), 0));
    }

    #[test]
    fn an_adapter_with_its_own_agents_makes_the_first_step() {
        let mut smp = get(&[1]);
        assert_eq!(handle_dr_smp_send(&mut smp, 0, 1, true), Some(NextHop::Link(PERMISSIVE_LID)));
        assert_eq!(smp.hop_pointer(), 0);
    }

    #[test]
    fn a_route_must_leave_by_the_sending_port() {
        assert_eq!(out(&mut get(&[2, 1]), 1), None);
    }

    #[test]
    fn an_end_node_accepts_only_the_end_of_a_route() {
        for (count, pointer) in (0..=255).flat_map(|count| (0..=255).map(move |at| (count, at))) {
            for returning in [false, true] {
                let mut smp = get(&[1; 63]);
                smp.return_path = [1; 64];
                if returning {
                    smp.header.respond(status::SUCCESS);
                }
                smp.header.class_specific = [pointer, count];
                let end = if returning { 0 } else { count };
                let at_end = count < 64 && (pointer == end || pointer == end + 1);
                assert_eq!(handle_dr_smp_recv(&mut { smp }, 1), at_end, "{pointer} of {count}");
                assert_eq!(
                    out(&mut smp, 1) == Some(NextHop::Local),
                    at_end,
                    "{pointer} of {count}"
                );
            }
        }
    }
}
