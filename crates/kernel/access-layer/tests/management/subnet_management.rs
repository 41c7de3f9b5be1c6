//! QP0, directed routes and the adapter's own agents.

use access_layer::mad::*;
use host_rig::eventually;
use iba::mad::perf::{PerfMad, PortCounters};
use iba::mad::smp::{NodeInfo, NodeType, Notice, PortInfo, SmInfo, Smp};
use iba::mad::{Attribute, Class, Mad, Method, overlay, overlay_mut, status};
use verbs::{CompletionStatus, LinkState};
use zerocopy::transmute;

use crate::subnet::*;

fn smp<A: Attribute>(method: Method, path: Option<&[u8]>) -> Mad {
    let smp = Smp::new(method, A::ID, 0);
    transmute!(path.map_or(smp, |path| smp.directed(path)))
}

fn attribute<A: Attribute>(mad: &Mad) -> A {
    assert_eq!(mad.header.status_code(), 0);
    *overlay(&mad.view::<Smp>().data)
}

fn manager(subnet: &Subnet, port: usize) -> Peer {
    let claim = Claim::new(Class::SUBNET, 1, &[Method::GET, Method::SET, Method::TRAP]);
    subnet.open(port, Interface::Subnet, Mode::Default, Some(claim))
}

#[test]
fn directed_routes_reach_the_own_port_the_switch_and_beyond_with_no_lid() {
    let subnet = Subnet::with(false);
    let agent = manager(&subnet, 0);
    let node = |path| {
        attribute::<NodeInfo>(
            &agent.call(&smp::<NodeInfo>(Method::GET, Some(path)), Address::DIRECTED),
        )
    };
    assert_eq!(node(&[]).port_guid, subnet.attr(0).guid.get());
    assert_eq!(node(&[1]).node_type, NodeType::SWITCH);
    assert_eq!(node(&[1, 3]).port_guid, subnet.attr(2).guid.get());
    assert_eq!(node(&[1, 1]).port_guid, subnet.attr(0).guid.get());
    subnet.finish(agent);
}

#[test]
fn lid_routes_reach_the_agents_of_the_own_port_and_of_others() {
    let subnet = Subnet::new();
    let (agent, client) = (manager(&subnet, 0), subnet.client(0));
    for port in [0, 1] {
        let lid = subnet.attr(port).lid;
        let info: PortInfo =
            attribute(&agent.call(&smp::<PortInfo>(Method::GET, None), Address::subnet(lid)));
        assert_eq!(info.lid, lid);

        let mut request = get(Class::PERFORMANCE, 1);
        request.header.attribute_id.set(PortCounters::ID);
        overlay_mut::<PortCounters, _>(&mut request.view_mut::<PerfMad>().data).port_select =
            port as u8 + 1;
        let response = client.call(&request, Address::general(lid));
        assert_eq!(
            (response.header.status.get(), response.header.method),
            (0, Method::GET_RESPONSE)
        );
    }
    let local =
        Outgoing::new(&smp::<NodeInfo>(Method::GET, Some(&[1, 2])), Destination::Local).unwrap();
    agent.try_send(local.awaiting(FOREVER)).unwrap();
    assert_eq!(
        attribute::<NodeInfo>(agent.end().response.unwrap().mad()).port_guid,
        subnet.attr(0).guid.get()
    );
    subnet.finish((agent, client));
}

#[test]
fn a_set_changes_a_port_and_pnp_learns_of_it() {
    let subnet = Subnet::with(false);
    let agent = manager(&subnet, 0);
    for (port, path) in [(0, &[][..]), (1, &[1, 2])] {
        let mut request = smp::<PortInfo>(Method::GET, Some(path));
        let mut info: PortInfo = attribute(&agent.call(&request, Address::DIRECTED));
        (info.lid, info.sm_lid) = ((40 + port as u16).into(), 40.into());
        info.set_state(LinkState::Armed.to_raw());
        info.set_physical_state(0);
        request.header.method = Method::SET;
        *overlay_mut(&mut request.view_mut::<Smp>().data) = info;
        assert_eq!(attribute::<PortInfo>(&agent.call(&request, Address::DIRECTED)).lid, info.lid);
        eventually("PnP has seen the change", || {
            (subnet.attr(port).lid, subnet.attr(port).link_state)
                == (info.lid.get(), LinkState::Armed)
        });
    }
    subnet.finish(agent);
}

#[test]
fn sm_info_and_traps_go_to_the_service_that_claims_them() {
    let subnet = Subnet::new();
    let (asker, sm) = (
        subnet.open(0, Interface::Subnet, Mode::Default, None),
        [0, 1].map(|port| manager(&subnet, port)),
    );
    let routes: [(usize, Option<&[u8]>); 4] =
        [(0, Some(&[])), (0, None), (1, Some(&[1, 2])), (1, None)];
    for (port, path) in routes {
        let to = path.map_or(Address::subnet(subnet.attr(port).lid), |_| Address::DIRECTED);
        asker.ask(&smp::<SmInfo>(Method::GET, path), to, FOREVER);
        sm[port].answer(&sm[port].next());
        assert_eq!(asker.end().status, CompletionStatus::Success);
    }
    asker.tell(&smp::<Notice>(Method::TRAP, None), Address::subnet(subnet.attr(1).lid));
    assert_eq!(sm[1].next().mad().header.method, Method::TRAP);
    subnet.finish((asker, sm));
}

#[test]
fn a_trap_of_the_adapter_goes_to_the_manager_and_its_repress_back_to_the_adapter() {
    let subnet = Subnet::new();
    let (source, managers) =
        (manager(&subnet, 1), [0, 2].map(|port| (port, manager(&subnet, port))));
    let mut trap = smp::<Notice>(Method::TRAP, None);
    trap.data[40..104].fill(0x7A);
    for (port, sm) in managers.iter().rev() {
        subnet.move_manager(*port);
        subnet.tap.state().consulted.clear();
        subnet.tap.state().queue(0, Interface::Subnet).forward = true;
        source.tell(&trap, Address::subnet(subnet.attr(0).lid));
        let forwarded = sm.next();
        assert_eq!(
            (forwarded.source.remote_lid, forwarded.mad().data),
            (subnet.attr(0).lid, trap.data)
        );
        sm.answer(&forwarded);
        eventually("the adapter has the repress", || {
            subnet.tap.state().consulted == [Method::TRAP_REPRESS]
        });
    }
    assert!(managers.iter().all(|(_, sm)| sm.received.try_recv().is_err()));
    subnet.finish((source, managers));
}

#[test]
fn a_trap_of_an_adapter_that_has_no_manager_is_dropped() {
    let subnet = Subnet::with(false);
    let (source, own) = (manager(&subnet, 1), manager(&subnet, 0));
    let trap = smp::<Notice>(Method::TRAP, Some(&[2, 1]));
    subnet.tap.state().queue(0, Interface::Subnet).forward = true;
    subnet.drops(0, || source.tell(&trap, Address::DIRECTED));
    // The same datagram as a peer's does arrive.
    source.tell(&trap, Address::DIRECTED);
    own.next();
    assert!(own.received.try_recv().is_err());
    subnet.finish((source, own));
}

#[test]
fn an_impossible_directed_route_ends_its_send_at_once() {
    let subnet = Subnet::new();
    let agent = manager(&subnet, 0);
    for (first_hop, pointer, count) in [(1, 0, 64), (1, 0, 255), (1, 1, 2), (1, 9, 2), (2, 0, 1)] {
        let mut request = smp::<NodeInfo>(Method::GET, Some(&[first_hop, 2]));
        request.header.class_specific = [pointer, count];
        agent.ask(&request, Address::DIRECTED, FOREVER);
        assert_eq!(agent.end().status, CompletionStatus::LocalOpErr, "{pointer} of {count}");
    }
    // An end node passes nothing on.
    let too_far = smp::<NodeInfo>(Method::GET, Some(&[1, 2, 2]));
    subnet.drops(1, || agent.tell(&too_far, Address::DIRECTED));
    subnet.finish(agent);
}

#[test]
fn the_adapter_answers_a_wrong_version() {
    let subnet = Subnet::new();
    let agent = manager(&subnet, 0);
    let mut request = smp::<NodeInfo>(Method::GET, Some(&[1, 2]));
    request.header.class_version = 9;
    assert_eq!(agent.call(&request, Address::DIRECTED).header.status_code(), status::BAD_VERSION);
    subnet.finish(agent);
}

#[test]
fn more_local_requests_than_the_thread_queues_are_all_answered() {
    let subnet = Subnet::new();
    let agent = manager(&subnet, 0);
    let mut request = smp::<NodeInfo>(Method::GET, Some(&[]));
    for id in 0..2000 {
        request.header.transaction_id.set(id);
        agent.ask(&request, Address::DIRECTED, FOREVER);
    }
    assert!((0..2000).all(|id| agent.end().response.unwrap().mad().header.transaction_id == id));
    subnet.finish(agent);
}

#[test]
fn the_m_key_guards_a_port_from_peers() {
    let subnet = Subnet::new();
    let (own, peer) = (manager(&subnet, 0), manager(&subnet, 1));
    let get = smp::<PortInfo>(Method::GET, Some(&[]));
    let (mut set, mut info) = (get, attribute::<PortInfo>(&own.call(&get, Address::DIRECTED)));
    info.m_key.set(0x5EC2E7);
    info.set_m_key_protection(2);
    info.set_state(0);
    info.set_physical_state(0);
    set.header.method = Method::SET;
    *overlay_mut(&mut set.view_mut::<Smp>().data) = info;
    attribute::<PortInfo>(&own.call(&set, Address::DIRECTED));

    subnet.drops(0, || {
        peer.tell(&smp::<PortInfo>(Method::GET, None), Address::subnet(info.lid.get()))
    });
    assert!(own.received.try_recv().is_err());
    subnet.finish((own, peer));
}
