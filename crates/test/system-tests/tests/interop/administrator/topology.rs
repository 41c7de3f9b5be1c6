//! Questions about links, tables and sets of paths.

use system_tests::eventually;

use super::*;

/// The ends of the ports' GUIDs.
const PORTS: [u128; 4] = [0x101, 0x102, 0x201, 0x202];

fn neighbour(here: Gid, number: u128) -> Gid {
    Gid((u128::from_be_bytes(here.0) & !0xffff | number).to_be_bytes())
}

impl Interview {
    /// OpenSM builds a tree only for a group with several members, and a moment after they have joined.
    /// Each port joins in another state, and all are in the tree.
    fn fill_broadcast_group(&self, here: Gid) {
        for (number, state) in PORTS.into_iter().zip([1, 2, 4, 8]) {
            let record = member(BROADCAST, neighbour(here, number), state, 0);
            let join = SaMad::request(Method::SET, Member::TO_JOIN, &record);
            let join = OutgoingMad::new(&join, MadAddress::general(self.manager));
            assert_eq!(
                self.service.call(join.awaiting(PATIENCE, 0)).unwrap().mad().header.status,
                0
            );
        }
        eventually("the group goes to every port", || {
            let trees = self.administrator.table::<MulticastForwardingTableRecord>().unwrap();
            trees.first().is_some_and(|block| block.table.port_masks[0] == 0x1e)
        });
    }

    pub fn topology(&mut self, here: Gid) {
        self.fill_broadcast_group(here);
        const TABLE: Method = Method::GET_TABLE;
        let link = LinkRecord { from_lid: 5.into(), from_port: 2, to_port: 4, to_lid: 1.into() };
        for mask in 0..16 {
            let links = self.put(
                &format!("links by {mask}"),
                SaMad::request(TABLE, mask, &link),
                |_: &mut LinkRecord| {},
            );
            assert_ne!(links.unwrap(), []);
        }
        for lid in [1, 5, 99].map(Into::into) {
            let what = |name| format!("{name} of LID {lid}");
            let switch = SwitchInfoRecord { lid, ..Default::default() };
            // Each manager sets the lifetime as it likes.
            let _ = self.put(
                &what("switch"),
                SaMad::request(TABLE, 1, &switch),
                |it: &mut SwitchInfoRecord| it.info.set_life_time(0),
            );
            let routes = LinearForwardingTableRecord { lid, ..Default::default() };
            let _ = self.put(
                &what("routes"),
                SaMad::request(TABLE, 1, &routes),
                |_: &mut LinearForwardingTableRecord| {},
            );
            let mut trees = MulticastForwardingTableRecord::default();
            trees.lid = lid;
            let _ = self.put(
                &what("trees"),
                SaMad::request(TABLE, 1, &trees),
                |_: &mut MulticastForwardingTableRecord| {},
            );
            let guids = GuidInfoRecord { lid, ..Default::default() };
            let _ = self.put(
                &what("GUIDs"),
                SaMad::request(TABLE, 1, &guids),
                |_: &mut GuidInfoRecord| {},
            );
            let pkeys = PkeyTableRecord { lid, ..Default::default() };
            let mut request =
                SaMad::request(TABLE, PkeyTableRecord::LID | PkeyTableRecord::PORT, &pkeys);
            for key in [0, 1] {
                request.sa.sm_key.set(key);
                let answer = self.put(&what("P_Keys"), request, |_: &mut PkeyTableRecord| {});
                assert_eq!(answer.is_ok(), key == 1);
            }
        }
        for state in [2, 3] {
            let mut manager = SmInfoRecord::default();
            manager.info.set_state(state);
            let request = SaMad::request(TABLE, SmInfoRecord::STATE, &manager);
            let found = self.put("managers in a state", request, |it: &mut SmInfoRecord| {
                (it.lid, it.info.guid, it.info.activity_count) = Default::default();
                it.info.set_priority(0);
            });
            assert!(
                found
                    .unwrap()
                    .iter()
                    .map(|it| it.lid.get())
                    .eq((state == 3).then_some(self.manager))
            );
        }
        self.refuse("a GetMulti of links", SaMad::request(Method::GET_MULTI, 0, &link));
        self.refuse("a table of classes", SaMad::request(TABLE, 0, &ClassPortInfo::default()));
    }

    /// No answer has more than three paths, which is all that the bridge carries from OpenSM.
    pub fn multiple_paths(&mut self, here: Gid) {
        type Multi = MultiPathRecord;
        let ports = PORTS.map(|number| neighbour(here, number));
        let counts = Multi::SOURCE_COUNT | Multi::DESTINATION_COUNT;
        for (what, mask, most, sources, gids) in [
            ("one to three", counts, 0, 1, &ports[..]),
            ("three of four", counts | Multi::PATH_COUNT, 3, 2, &ports),
            ("a path and its alternate", counts | Multi::PATH_COUNT, 2, 2, &ports),
            ("none", counts | Multi::PATH_COUNT, 0, 1, &ports),
            ("no count", Multi::SOURCE_COUNT, 0, 1, &ports),
            ("half a service ID", counts | Multi::SERVICE_ID_HIGH, 0, 1, &ports),
            ("a reserved MTU", counts | 3 << 10, 0, 1, &ports),
            ("no source", counts, 0, 0, &ports),
            ("an unknown port", counts, 0, 1, &[here, neighbour(here, 0x777)]),
            ("a group", counts, 0, 1, &[here, Gid(BROADCAST.to_be_bytes())]),
        ] {
            let mut record = Multi::default();
            record.gids[..gids.len()].copy_from_slice(gids);
            (record.source_count, record.destination_count) = (sources, gids.len() as u8 - sources);
            record.path[5] = most;
            let request = SaMad::request(Method::GET_MULTI, mask, &record);
            let _ = self.put(&format!("several paths: {what}"), request, neutral_path);
        }
    }
}
