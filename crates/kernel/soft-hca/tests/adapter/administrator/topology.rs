//! The records of links, switches, managers and the ports' tables.

use iba::mad::smp::{PkeyTable, SwitchInfo};

use super::*;

fn full_subnet() -> Subnet {
    Subnet::with(Config { adapters: 16, ports: 4, ..Config::default() })
}

#[test]
fn each_cable_that_is_up_has_a_link_record_for_each_direction() {
    let subnet = Subnet::start();
    let (near, far) = (subnet.host(0, 1), subnet.host(1, 2));
    let client = Client::new(&near);
    let up = LinkRecord { from_lid: 5.into(), from_port: 2, to_port: 4, to_lid: 1.into() };
    let down = LinkRecord { from_lid: 1.into(), from_port: 4, to_port: 2, to_lid: 5.into() };
    assert_eq!(client.table(LinkRecord::FROM_LID, &up), [up]);
    assert_eq!(client.table(LinkRecord::TO_LID, &down), [down]);
    assert_eq!(client.table(LinkRecord::FROM_PORT | LinkRecord::TO_PORT, &down), [down]);
    assert_eq!(client.one(Method::GET, LinkRecord::FROM_LID, &down), Err(TOO_MANY_RECORDS));
    assert_eq!(client.table(0, &up).len(), 8);
    far.set_link(false);
    assert_eq!(client.one(Method::GET, LinkRecord::FROM_LID, &up), Err(NO_RECORDS));
    assert_eq!(client.table(0, &up).len(), 6);
}

#[test]
fn the_switch_and_its_manager_have_one_record_each() {
    let subnet = Subnet::start();
    let host = subnet.host(0, 1);
    let client = Client::new(&host);
    let info: SwitchInfo =
        value(SpecialQp::new(&host, QpType::Qp0).ask_switch(get::<SwitchInfo>(0)));
    let switch = SwitchInfoRecord { lid: SWITCH_LID.into(), info, ..Default::default() };
    assert_eq!(client.table(0, &SwitchInfoRecord::default()), [switch]);
    let adapter = SwitchInfoRecord { lid: host.lid().into(), ..switch };
    assert_eq!(client.table(SwitchInfoRecord::LID, &adapter), []);

    let mut manager = client.one(Method::GET, 0, &SmInfoRecord::default()).unwrap();
    let info = manager.info;
    assert_eq!((manager.lid.get(), info.sm_key.get()), (SWITCH_LID, 0));
    assert_eq!((info.guid.get() & 0xffff, info.priority(), info.state()), (0xff00, 15, 3));
    manager.info.set_state(2);
    assert_eq!(client.table(SmInfoRecord::GUID | SmInfoRecord::PRIORITY, &manager).len(), 1);
    assert_eq!(client.table(SmInfoRecord::STATE, &manager), []);
    assert_eq!(client.one(Method::SET, 0, &manager), Err(status::UNSUPPORTED_ATTRIBUTE));
}

#[test]
fn the_linear_forwarding_table_reaches_as_far_as_the_highest_lid() {
    type Routes = LinearForwardingTableRecord;
    let subnet = full_subnet();
    let host = subnet.host(0, 1);
    let client = Client::new(&host);
    let blocks = client.table(0, &Routes::default());
    let ports = blocks.iter().flat_map(|block| block.table.ports);
    assert!(ports.eq([255].into_iter().chain(0..=64).chain([255; 62])));
    assert_eq!(client.one(Method::GET, Routes::LID | Routes::BLOCK, &blocks[1]), Ok(blocks[1]));
    let beyond = Routes { lid: host.lid().into(), block: 2.into(), ..blocks[1] };
    assert_eq!([Routes::LID, Routes::BLOCK].map(|mask| client.table(mask, &beyond).len()), [0, 0]);
}

#[test]
fn the_multicast_forwarding_table_reaches_as_far_as_the_highest_mlid() {
    type Routes = MulticastForwardingTableRecord;
    let subnet = full_subnet();
    let host = subnet.host(0, 1);
    let client = Client::new(&host);
    for (adapter, port) in (0..16).flat_map(|adapter| (1..=4).map(move |port| (adapter, port))) {
        let host = subnet.host(adapter, port);
        client.join(member(u128::from_be_bytes(BROADCAST.0), &host, 1)).unwrap();
    }
    let records = client.table(0, &Routes::default());
    let masks = records.iter().map(|record| (record.position(), record.table.port_masks[0].get()));
    assert!(masks.eq([(0, 0xfffe), (1, 0xffff), (2, 0xffff), (3, 0xffff), (4, 1)]));
    client.create(member(0, &host, 1).with(|group| group.mlid.set(0xc040))).unwrap();
    assert!(client.table(Routes::POSITION, &records[4]).iter().map(Routes::block).eq(0..3));
    assert_eq!(client.table(Routes::LID | Routes::BLOCK, &records[4]), records);
}

#[test]
fn each_end_port_has_a_block_of_guids() {
    let subnet = Subnet::start();
    let (near, far) = subnet.hosts();
    let client = Client::new(&near);
    let mut record = GuidInfoRecord { lid: far.lid().into(), ..Default::default() };
    record.info.guids[0].set(far.port_info().attr.guid.get());
    assert_eq!(client.table(GuidInfoRecord::LID, &record), [record]);
    assert_eq!((client.table(1 << 4, &record), client.table(0, &record).len()), (vec![record], 5));
    assert_eq!(client.table(GuidInfoRecord::BLOCK, &GuidInfoRecord { block: 1, ..record }), []);
    assert_eq!(client.one(Method::SET, 3, &record), Err(status::UNSUPPORTED_ATTRIBUTE));
}

#[test]
fn only_a_trusted_request_reads_the_pkey_tables() {
    let subnet = Subnet::start();
    let (near, far) = (subnet.host(0, 1), subnet.host(1, 2));
    let client = Client::new(&near);
    let mut table = PkeyTable::default();
    (table.pkeys[0], table.pkeys[31]) = (0xffff.into(), 0x42.into());
    far.ask(set(0, table));
    let record = PkeyTableRecord { lid: far.lid().into(), table, ..Default::default() };
    let mask = PkeyTableRecord::LID | PkeyTableRecord::PORT;
    assert_eq!(client.one(Method::GET, mask, &record), Err(INVALID_REQUEST));
    assert_eq!(client.trusted_table(mask, &record), [PkeyTableRecord { port: 2, ..record }]);
    assert_eq!(client.trusted_table(0, &record).len(), 5);
}
