//! The requests for groups, paths and services that OpenSM refuses, and their neighbours that it takes.

use super::*;

const PLAIN: u128 = 0xff12 << 112 | 0x1234;

#[test]
fn a_request_with_a_wrong_sm_key_gets_no_answer() {
    let subnet = Subnet::start();
    let host = subnet.host(0, 1);
    let client = Client::new(&host);
    for (key, answers) in [(0, 1), (1, 1), (2, 0), (1 << 56, 0)] {
        let request = SaMad::request(Method::GET, 0, &SmInfoRecord::default());
        client.0.send(SWITCH_LID, request.with(|it| it.sa.sm_key.set(key)).as_bytes());
        assert_eq!(client.unread().len(), answers, "{key}");
    }
}

#[test]
fn an_mgid_with_a_reserved_flag_is_refused() {
    let subnet = Subnet::start();
    let host = subnet.host(0, 1);
    let client = Client::new(&host);
    for flags in 0..16 {
        let created = client.create(member(0xff02 << 112 | flags << 116, &host, 1));
        assert_eq!(created.err(), (flags > 1).then_some(INVALID_REQUEST), "{flags}");
    }
}

#[test]
fn an_ipoib_group_needs_the_broadcast_group_of_its_scope_and_partition() {
    let subnet = Subnet::start();
    let host = subnet.host(0, 1);
    let client = Client::new(&host);
    let create = |mgid| client.create(member(mgid, &host, 1)).map(drop);
    for subnet in [0xff15_401b_ffff << 80, 0xff12_401b_8001 << 80] {
        let ipv6 = subnet | 0x2000 << 96 | 0xffff_ffff;
        assert_eq!([subnet | 1, ipv6].map(create), [Err(INVALID_REQUEST); 2]);
        assert_eq!([subnet | 0xffff_ffff, subnet | 1, ipv6].map(create), [Ok(()); 3]);
    }
}

#[test]
fn a_join_or_a_leave_needs_its_components_defined_codes_and_a_gid_of_the_subnet() {
    let subnet = Subnet::start();
    let host = subnet.host(0, 1);
    let client = Client::new(&host);
    let group = client.create(member(PLAIN, &host, 1)).unwrap();
    let (mtu, rate) = (Member::MTU_SELECTOR | Member::MTU, Member::RATE_SELECTOR | Member::RATE);
    let reserved = group
        .with(|it| [it.mtu, it.rate] = [6, 23].map(|code| Selected::new(Selector::Best, code)));
    for method in [Method::SET, Method::DELETE] {
        for (mask, record, status) in [
            (Member::MGID | Member::PORT_GID, group, INSUFFICIENT_COMPONENTS),
            (Member::TO_JOIN | mtu, reserved, INVALID_REQUEST),
            (Member::TO_JOIN | rate, reserved, INVALID_REQUEST),
            (Member::TO_JOIN, group.with(|it| it.port_gid.0[7] = 1), INVALID_GID),
        ] {
            assert_eq!(client.one(method, mask, &record), Err(status), "{method:?} {mask:x}");
        }
    }
    assert_eq!(client.one(Method::GET, Member::MGID | mtu, &reserved), Err(INVALID_REQUEST));
    let larger = group.with(|it| it.mtu = Selected::new(Selector::GreaterThan, 5));
    assert_eq!(
        client.one(Method::SET, Member::TO_JOIN | Member::MTU_SELECTOR, &larger),
        Err(INVALID_REQUEST)
    );
    assert_eq!(
        client.create(member(0, &host, 1).with(|it| it.pkey.set(0x8000))),
        Err(INVALID_REQUEST)
    );
}

#[test]
fn a_new_group_gets_the_mlid_rate_and_lifetime_that_it_asks_for_and_an_mgid_of_its_own() {
    let subnet = Subnet::start();
    let host = subnet.host(0, 1);
    let client = Client::new(&host);
    let mut wanted = member(0, &host, 1);
    wanted.mlid.set(0xc123);
    wanted.set_scope(5);
    [wanted.rate, wanted.packet_life] = [11, 18].map(|code| Selected::new(Selector::Exactly, code));
    let mask = Member::TO_JOIN | Member::TO_CREATE | Member::SCOPE | 0xf00;
    let group = client.one(Method::SET, mask, &wanted).unwrap();
    assert_eq!(
        (group.mlid, group.rate, group.packet_life),
        (wanted.mlid, wanted.rate, wanted.packet_life)
    );
    client.leave(group).unwrap();
    client.create(group.with(|it| it.mlid.set(0))).unwrap();
    assert_ne!(client.one(Method::SET, mask, &wanted).unwrap().mgid, group.mgid);
    assert_eq!(client.one(Method::SET, mask, &wanted).unwrap().mlid, 0xc002);
}

#[test]
fn another_port_may_change_only_a_membership_that_was_made_by_proxy() {
    let subnet = Subnet::start();
    let (near, far) = subnet.hosts();
    let (client, other) = (Client::new(&near), Client::new(&far));
    let own = client.create(member(PLAIN, &near, 1)).unwrap();
    assert_eq!([other.join(own), other.leave(own)], [Err(INVALID_REQUEST); 2]);
    let proxied = client.join(member(PLAIN, &far, 1)).unwrap();
    assert!(client.trusted_table(Member::MGID, &own).iter().map(Member::proxy_join).eq([0, 1]));
    client.leave(proxied).unwrap();
}

#[test]
fn the_last_full_member_takes_the_others_with_it() {
    let subnet = Subnet::start();
    let (near, far) = subnet.hosts();
    let client = Client::new(&near);
    for mgid in [PLAIN, u128::from_be_bytes(BROADCAST.0)] {
        client
            .create(member(mgid, &near, Member::SEND_ONLY_FULL_MEMBER | Member::NON_MEMBER))
            .unwrap();
        let sender = client.join(member(mgid, &far, Member::SEND_ONLY)).unwrap();
        let left = client.leave(member(mgid, &near, Member::SEND_ONLY_FULL_MEMBER)).unwrap();
        assert_eq!((left.join_state(), client.leave(sender)), (0, Err(INVALID_REQUEST)));
    }
}

#[test]
fn a_path_query_needs_defined_codes_and_ends_that_agree() {
    type P = PathRecord;
    let subnet = Subnet::start();
    let (near, far) = subnet.hosts();
    let client = Client::new(&near);
    let mut query = between(near.gid(), far.gid());
    (query.slid, query.dlid) = (far.lid().into(), near.lid().into());
    for mask in [P::MTU_SELECTOR | P::MTU, P::RATE_SELECTOR | P::RATE, P::SLID, P::DLID] {
        assert_eq!(
            client.one(Method::GET, BY_GIDS | mask, &query),
            Err(INVALID_REQUEST),
            "{mask:x}"
        );
    }
    query.dlid.set(99);
    assert_eq!(client.one(Method::GET, BY_GIDS | P::DLID, &query), Err(NO_RECORDS));
    assert_eq!(client.table(BY_GIDS | P::PATH_COUNT, &query), []);
    client.one(Method::GET, BY_GIDS | P::PATH_COUNT, &query).unwrap();
}

#[test]
fn a_path_to_a_group_needs_no_source_and_must_agree_with_the_group() {
    type P = PathRecord;
    let subnet = Subnet::start();
    let host = subnet.host(0, 1);
    let client = Client::new(&host);
    let mut query = between(Gid::default(), BROADCAST);
    (query.traffic_class, query.pkey) = (1, 0x7fff.into());
    query.set_service_level(1);
    assert_eq!(client.one(Method::GET, P::DGID, &query).unwrap().dlid, 0xc000);
    for mask in [P::DLID, P::PKEY, P::TRAFFIC_CLASS, P::SERVICE_LEVEL] {
        assert_eq!(client.one(Method::GET, P::DGID | mask, &query), Err(NO_RECORDS), "{mask:x}");
    }
    query.dgid = client.create(member(0xff15 << 112, &host, 1)).unwrap().mgid;
    assert_eq!(client.one(Method::GET, P::DGID, &query).unwrap().hop_limit(), 255);
}

#[test]
fn a_service_must_be_in_a_partition_of_its_port_and_shows_its_key_only_to_a_trusted_request() {
    let subnet = Subnet::start();
    let host = subnet.host(0, 1);
    let client = Client::new(&host);
    let mask = ServiceRecord::SERVICE_ID | ServiceRecord::GID | ServiceRecord::PKEY;
    let good = ServiceRecord { pkey: 0x7fff.into(), ..service(1, &host, u32::MAX) };
    for bad in [good.with(|it| it.pkey.set(0x8009)), good.with(|it| it.gid.0[15] = 0x77)] {
        let results = [Method::SET, Method::DELETE].map(|method| client.one(method, mask, &bad));
        assert_eq!(results, [Err(INVALID_REQUEST); 2]);
    }
    let of_group = ServiceRecord { gid: BROADCAST, ..good };
    for service in [good, of_group] {
        assert_eq!(client.one(Method::SET, mask, &service).unwrap().key, [0; 16]);
    }
    assert_eq!(client.trusted_table(0, &good), [good, of_group]);
}

#[test]
fn the_options_of_a_query_for_ports_come_back() {
    let subnet = Subnet::start();
    let host = subnet.host(0, 1);
    let query = PortInfoRecord { lid: host.lid().into(), options: 0x80, ..Default::default() };
    let found =
        Client::new(&host).one(Method::GET, PortInfoRecord::LID | PortInfoRecord::OPTIONS, &query);
    assert_eq!(found.map(|port| port.options), Ok(0x80));
}
