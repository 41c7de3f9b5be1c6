//! Joins, leaves and questions about groups.

use zerocopy::IntoBytes;

use super::*;

impl Interview {
    fn member(
        &mut self,
        what: &str,
        method: Method,
        mask: u64,
        record: Member,
    ) -> Result<Vec<Member>, u16> {
        self.ask(what, SaMad::request(method, mask, &record), |member: &mut Member| {
            member.packet_life.0 &= 0xc0;
            // OpenSM repeats the request's scope, where the built-in manager gives the MGID's.
            member.set_scope(0);
            // It also answers a Delete from the request, not from the group.
            if method == Method::DELETE {
                (member.qkey, member.mlid, member.mtu, member.rate) = Default::default();
            }
            // The MGID that an administrator makes up is its own affair after the signature.
            if record.mgid == Gid::default() {
                member.mgid.0[4..].fill(0);
            }
        })
    }

    pub fn groups(&mut self, here: Gid) {
        let record = |mgid, join_state, qkey| member(mgid, here, join_state, qkey);
        let (join, create) = (Member::TO_JOIN, Member::TO_JOIN | Member::TO_CREATE);
        let (plain, ipoib) = (0xff12 << 112 | 0x1234, 0xff12_401b_ffff << 80 | 1);
        let mut stranger = record(BROADCAST, 1, 0);
        stranger.port_gid.0[15] = 0x77;
        for (what, method, mask, record, status) in [
            ("join the broadcast group", Method::SET, join, record(BROADCAST, 1, 0), 0),
            ("join it again as a sender", Method::SET, join, record(BROADCAST, 4, 0), 0),
            (
                "join with another Q_Key",
                Method::SET,
                join | Member::QKEY,
                record(BROADCAST, 1, 5),
                0x200,
            ),
            ("join in no state", Method::SET, join, record(BROADCAST, 0, 0), 0x200),
            ("join an unknown port", Method::SET, join, stranger, 0x200),
            (
                "join without a state",
                Method::SET,
                join & !Member::JOIN_STATE,
                record(BROADCAST, 1, 0),
                0x600,
            ),
            ("join a missing group", Method::SET, join, record(plain, 1, 0), 0x600),
            ("create as a non-member", Method::SET, create, record(plain, 2, 9), 0x200),
            ("create a unicast GID", Method::SET, create, record(0xfe80 << 112 | 1, 1, 9), 0x200),
            ("create a reserved MGID", Method::SET, create, record(0xff12_a01b << 96, 1, 9), 0x200),
            (
                "create an IPoIB group with another Q_Key",
                Method::SET,
                create,
                record(ipoib, 1, 9),
                0x200,
            ),
            ("create an IPoIB group", Method::SET, create, record(ipoib, 1, 0xb1b), 0),
            ("create a group", Method::SET, create, record(plain, 1, 9), 0),
            ("create a group with no MGID", Method::SET, create, record(0, 1, 9), 0),
            ("find the group", Method::GET_TABLE, Member::MGID, record(plain, 0, 0), 0),
            (
                "find its member",
                Method::GET_TABLE,
                Member::MGID | Member::PORT_GID,
                record(plain, 0, 0),
                0,
            ),
            ("leave in another state", Method::DELETE, join, record(plain, 2, 0), 0x200),
            ("leave", Method::DELETE, join, record(plain, 1, 0), 0),
            ("leave again", Method::DELETE, join, record(plain, 1, 0), 0x200),
            (
                "find the group that has ended",
                Method::GET,
                Member::MGID,
                record(plain, 0, 0),
                0x300,
            ),
            (
                "stop sending to the broadcast group",
                Method::DELETE,
                join,
                record(BROADCAST, 4, 0),
                0,
            ),
        ] {
            assert_eq!(
                self.member(what, method, mask, record).err().unwrap_or(0),
                status,
                "{what}"
            );
        }
        let to_group = Query::PathByGids(here, Gid(BROADCAST.to_be_bytes())).request();
        assert_eq!(self.path("path to a group that it is in", to_group).unwrap()[0].dlid, 0xc000);
    }

    pub fn odd_groups(&mut self, here: Gid, far: &Node) {
        let (join, create) = (Member::TO_JOIN, Member::TO_JOIN | Member::TO_CREATE);
        let (set, delete) = (Method::SET, Method::DELETE);
        let heads = [0xff02_0000_0000, 0xff22_0000_0000, 0xff82_0000_0000, 0xff15_a01b_0000];
        let ipoib = [0xff32_401b_ffff, 0xff12_601b_ffff, 0xff15_401b_ffff, 0xff12_401b_8001];
        for head in heads.into_iter().chain(ipoib) {
            for tail in [7, 0xffff_ffff, 8] {
                let record = member(head << 80 | tail, here, 1, 0xb1b);
                self.try_to(&format!("create {}", record.mgid), set, create, record);
            }
        }
        let group = member(0xff12 << 112 | 0x77, here, Member::SEND_ONLY_FULL_MEMBER, 9);
        for (name, components) in [("MTU", 3 << 4), ("rate", 3 << 8), ("life", 3 << 10)] {
            for byte in (0..4).flat_map(|selector| {
                [0, 1, 2, 5, 6, 7, 11, 18, 22, 23].map(|code| selector << 6 | code)
            }) {
                let mut record = group;
                [record.mtu, record.rate, record.packet_life] = [Selected(byte); 3];
                let what = |verb| format!("{verb} with {name} {byte:#x}");
                self.try_to(&what("create"), set, create | components, record);
                self.try_to(&what("leave"), delete, join, record);
                self.try_to("create", set, create, group);
                self.try_to(&what("join"), set, join | components, record);
                self.try_to(&what("find"), Method::GET, Member::MGID | components, record);
                self.try_to("leave", delete, join, group);
            }
        }
        let mut placed = group;
        placed.mlid.set(0xc123);
        assert_eq!(self.member("create at an MLID", set, create, placed).unwrap()[0].mlid, 0xc123);
        let mut foreign = group;
        (foreign.port_gid.0[7], placed.pkey) = (1, 0x8000.into());
        for method in [set, delete] {
            self.try_to("a GID of another subnet", method, join, foreign);
            self.try_to("no join state", method, join & !Member::JOIN_STATE, group);
            let request = SaMad::request(method, join, &group);
            self.put_from(&service(far, None), "for another port", request, |_: &mut Member| {})
                .unwrap_err();
        }
        self.try_to("join with no partition", set, join | Member::PKEY, placed);
        let guest = member(0xff12 << 112 | 0x77, far.port.gids[0], Member::NON_MEMBER, 9);
        self.try_to("join by proxy", set, join, guest);
        let mut members = SaMad::request(Method::GET_TABLE, Member::MGID, &group);
        members.sa.sm_key.set(1);
        self.put("members", members, |member: &mut Member| {
            member.packet_life.0 = 0;
            member.set_scope(0);
            // On a little-endian machine, OpenSM has ProxyJoin at the wrong end of its byte.
            let proxy = &mut member.as_mut_bytes()[49];
            *proxy = (*proxy != 0).into();
        })
        .unwrap();
        self.try_to("the last full member leaves", delete, join, group);
        self.try_to("leave after it", delete, join, guest);
    }
}
