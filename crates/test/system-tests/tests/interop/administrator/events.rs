//! Subscriptions, and the reports that they bring.

use std::collections::BTreeMap;

use ibal::MadEvent;
use ibal::mad::smp::LINK_STATE_TRAP;
use ibal::mad::{Class, overlay};

use super::*;

impl Interview {
    fn subscribe(&mut self, what: &str, info: InformInfo) -> Result<Vec<InformInfo>, u16> {
        self.put(what, SaMad::request(Method::SET, 0, &info), |_| {})
    }

    pub fn subscriptions(&mut self) {
        let good = InformInfo::for_trap(0x1234);
        let mut ending = good;
        ending.subscribe = 0;
        self.subscribe("end what has not begun", ending).unwrap_err();
        let changes: [fn(&mut InformInfo); 4] = [
            |info| info.subscribe = 2,
            |info| info.gid = Gid([9; 16]),
            |info| info.first_lid.set(0x7000),
            |info| info.trap_number.set(257),
        ];
        for change in changes {
            let mut bad = good;
            change(&mut bad);
            self.subscribe(&format!("subscribe to {bad:x?}"), bad).unwrap_err();
        }
        self.refuse("get a subscription", SaMad::request(Method::GET, 0, &good));
        for key in [0, 1] {
            self.subscribe("subscribe", good).unwrap();
            let mut all = SaMad::request(Method::GET_TABLE, 0, &InformInfoRecord::default());
            all.sa.sm_key.set(key);
            assert_eq!(
                self.put("subscriptions", all, |_: &mut InformInfoRecord| {}).unwrap().len(),
                1
            );
        }
        self.subscribe("end without the QP", ending).unwrap_err();
        ending.set_qp(1);
        self.subscribe("end", ending).unwrap();
    }

    /// Confirms reports until there has been one of each of `traps`, in any order.
    fn hear(&mut self, listener: &MadService, traps: &[u16]) {
        let mut heard = BTreeMap::new();
        while heard.len() < traps.len() {
            let MadEvent::Received(report) = listener.next(PATIENCE).unwrap().expect("no report")
            else {
                continue;
            };
            let mut mad: SaMad = *report.mad().view();
            let Notice { trap, issuer_gid } = *overlay(&mad.data);
            let number = trap.trap_number.get();
            mad.header.respond(0);
            listener.send(OutgoingMad::new(&mad, report.reply_address())).unwrap();
            // OpenSM leaves the rest of its own notices uninitialised, and is not on the switch.
            let subject = if number == LINK_STATE_TRAP {
                format!("{trap:x?} {issuer_gid}")
            } else {
                assert_eq!(trap.issuer_lid, self.manager);
                overlay::<GidDetails, _>(&trap.details).gid.to_string()
            };
            // One that is not awaited has been sent again.
            if traps.contains(&number) {
                heard.insert(
                    number,
                    (mad.header.attribute_id, trap.generic_type, trap.producer, subject),
                );
            }
        }
        println!("reports: {heard:x?}");
        self.answers.push((format!("traps {traps:?}"), format!("{heard:x?}")));
    }

    pub fn reports(&mut self, subnet: &Subnet, near: &Node, far: &Node) {
        let claim = Claim::new(Class::SUBNET_ADMINISTRATION, CLASS_VERSION, &[Method::REPORT]);
        let listener = service(near, Some(claim));
        self.subscribe("subscribe to everything", InformInfo::for_trap(0xffff)).unwrap();
        let group = member(0xff12 << 112 | 0x66, near.port.gids[0], 1, 9);
        let membership = self.administrator.create_group(&group).unwrap();
        self.hear(&listener, &[trap::GROUP_CREATED]);
        membership.end().unwrap();
        self.hear(&listener, &[trap::GROUP_DELETED]);
        for (up, number) in [(false, trap::GID_OUT_OF_SERVICE), (true, trap::GID_IN_SERVICE)] {
            subnet.instance.set_link(far.port.attr.guid, up).unwrap();
            self.hear(&listener, &[LINK_STATE_TRAP, number]);
        }
    }
}
