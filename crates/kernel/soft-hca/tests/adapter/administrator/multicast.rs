//! The multicast forwarding table follows the members of the groups.

use iba::mad::smp::{FIRST_MULTICAST_LID, MulticastForwardingTable};

use super::*;

const PLAIN: u128 = 0xff12 << 112 | 0x1234;

/// The hosts on the switch's ports 1 to 4.
fn hosts(subnet: &Subnet) -> [Host; 4] {
    [(0, 1), (0, 2), (1, 1), (1, 2)].map(|(adapter, port)| subnet.host(adapter, port))
}

/// The switch's ports that `group`'s MLID leaves by.
fn exits(manager: &SpecialQp<'_>, group: &Member) -> Vec<u16> {
    let index = group.mlid.get() - FIRST_MULTICAST_LID;
    let block: MulticastForwardingTable =
        value(manager.ask_switch(get::<MulticastForwardingTable>((index / 32).into())));
    let mask = block.port_masks[usize::from(index % 32)].get();
    (0..16).filter(|port| mask >> port & 1 != 0).collect()
}

#[test]
fn a_port_is_routed_in_any_join_state_until_it_has_given_up_the_last() {
    let subnet = Subnet::start();
    let [first, second, third, _] = &hosts(&subnet);
    let (client, manager) = (Client::new(first), SpecialQp::new(first, QpType::Qp0));
    let group = client.create(member(PLAIN, first, 1)).unwrap();
    assert_eq!(exits(&manager, &group), [], "a lone member");
    client.join(member(PLAIN, second, 1)).unwrap();
    for (state, other) in [(1, 2), (2, 4), (4, 8), (8, 1)] {
        client.join(member(PLAIN, third, state)).unwrap();
        assert_eq!(exits(&manager, &group), [1, 2, 3], "state {state}");
        client.join(member(PLAIN, third, other)).unwrap();
        client.leave(member(PLAIN, third, state)).unwrap();
        assert_eq!(exits(&manager, &group), [1, 2, 3], "state {other}");
        client.leave(member(PLAIN, third, other)).unwrap();
        assert_eq!(exits(&manager, &group), [1, 2]);
    }
    assert_eq!(client.join(member(PLAIN, third, 0)), Err(INVALID_REQUEST));
    assert_eq!(exits(&manager, &group), [1, 2]);
}

#[test]
fn a_group_loses_its_route_with_its_last_full_member() {
    for mgid in [PLAIN, u128::from_be_bytes(BROADCAST.0)] {
        for by_link in [false, true] {
            let subnet = Subnet::start();
            let [first, second, _, last] = &hosts(&subnet);
            let (client, manager) = (Client::new(first), SpecialQp::new(first, QpType::Qp0));
            let group = client.create(member(mgid, last, 1)).unwrap();
            for host in [first, second] {
                client.join(member(mgid, host, Member::NON_MEMBER)).unwrap();
            }
            assert_eq!(exits(&manager, &group), [1, 2, 4]);
            if by_link {
                last.set_link(false);
            } else {
                client.leave(group).unwrap();
            }
            assert_eq!(exits(&manager, &group), []);
        }
    }
}

#[test]
fn a_port_that_goes_down_leaves_every_route_and_the_others_stay() {
    let subnet = Subnet::start();
    let hosts = hosts(&subnet);
    let (client, manager) = (Client::new(&hosts[0]), SpecialQp::new(&hosts[0], QpType::Qp0));
    let groups = [(PLAIN, 0xc001), (PLAIN + 1, 0xc3ff)].map(|(mgid, mlid)| {
        let create = |host| client.create(member(mgid, host, 1).with(|it| it.mlid.set(mlid)));
        hosts.each_ref().map(|host| create(host).unwrap())[0]
    });
    for up in [false, true] {
        hosts[2].set_link(up);
        assert_eq!(groups.map(|group| exits(&manager, &group)), [[1, 2, 4]; 2]);
    }
}

#[test]
fn a_join_writes_only_its_own_entry_and_a_sweep_writes_all() {
    let subnet = Subnet::start();
    let [first, second, third, _] = &hosts(&subnet);
    let (client, manager) = (Client::new(first), SpecialQp::new(first, QpType::Qp0));
    let [joined, other] =
        [PLAIN, PLAIN + 1].map(|mgid| client.create(member(mgid, first, 1)).unwrap());
    manager.ask_switch(set(0, MulticastForwardingTable { port_masks: [0x10.into(); 32] }));
    client.join(member(PLAIN, second, 1)).unwrap();
    assert_eq!([joined, other].map(|group| exits(&manager, &group)), [vec![1, 2], vec![4]]);
    third.set_link(false);
    assert_eq!([joined, other].map(|group| exits(&manager, &group)), [vec![1, 2], vec![]]);
}

#[test]
fn each_of_many_groups_is_found_while_others_end_and_free_their_mlids() {
    let subnet = Subnet::start();
    let host = subnet.host(0, 1);
    let client = Client::new(&host);
    // Squares, because consecutive MGIDs seldom share a hash.
    let record = |index: u16| member(0xff12 << 112 | u128::from(index).pow(2), &host, 1);
    let all = 1..limits::MAX_GROUPS as u16 / 2;
    let ends = |index: &u16| !index.is_multiple_of(3);
    let mlid = |answer: Result<Member, u16>| answer.map(|group| group.mlid.get());
    for index in all.clone() {
        assert_eq!(mlid(client.create(record(index))), Ok(FIRST_MULTICAST_LID + index));
    }
    for index in all.clone().filter(ends) {
        client.leave(record(index)).unwrap();
    }
    for index in all {
        let own = Ok(FIRST_MULTICAST_LID + index);
        let expected = if ends(&index) { Err(INSUFFICIENT_COMPONENTS) } else { own };
        assert_eq!(mlid(client.join(record(index))), expected);
        assert_eq!(mlid(client.create(record(index))), own);
    }
}
