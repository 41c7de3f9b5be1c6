//! Subscriptions, and the reports that they bring.

use std::time::Duration;

use iba::mad::sa::trap::*;
use iba::mad::smp::LINK_STATE_TRAP;

use super::*;

const ANY_TRAP: u16 = 0xffff;

impl Client<'_> {
    fn subscribe(&self, info: InformInfo) -> Result<(), u16> {
        self.one(Method::SET, 0, &info).map(|answer| assert_eq!(answer, info))
    }

    fn confirm(&self, mut report: SaMad) {
        report.header.respond(0);
        self.0.send(SWITCH_LID, report.as_bytes());
    }

    /// Confirms the reports that have come, and gives their notices. A slow test may have seen one again.
    fn notices(&self) -> Vec<Notice> {
        let mut reports = self.unread();
        reports.iter().for_each(|report| self.confirm(*report));
        reports.extend(self.unread());
        reports.sort_by_key(|report| report.header.transaction_id.get());
        reports.dedup();
        assert!(reports.iter().all(|report| report.header.method == Method::REPORT));
        reports.iter().map(|report| *overlay(&report.data)).collect()
    }

    fn traps(&self) -> Vec<(u16, Gid)> {
        let gid = |notice: &Notice| overlay::<GidDetails, _>(&notice.trap.details).gid;
        self.notices().iter().map(|notice| (notice.trap.trap_number.get(), gid(notice))).collect()
    }
}

fn ending(info: InformInfo) -> InformInfo {
    info.with(|info| info.subscribe = 0).with(|info| info.set_qp(1))
}

#[test]
fn a_subscriber_hears_of_groups_and_ports_that_come_and_go() {
    let subnet = Subnet::start();
    let (near, far) = subnet.hosts();
    let (client, other) = (Client::new(&near), Client::new(&far));
    client.subscribe(InformInfo::for_trap(ANY_TRAP)).unwrap();
    let (left, kept) =
        (other.create(member(0, &far, 1)).unwrap(), other.create(member(0, &far, 8)).unwrap());
    other.join(kept.with(|again| again.set_join_state(1))).unwrap();
    other.leave(left).unwrap();
    assert_eq!(
        client.traps(),
        [(GROUP_CREATED, left.mgid), (GROUP_CREATED, kept.mgid), (GROUP_DELETED, left.mgid)]
    );
    let link = (LINK_STATE_TRAP, Gid::default());
    far.set_link(false);
    assert_eq!(client.traps(), [link, (GROUP_DELETED, kept.mgid), (GID_OUT_OF_SERVICE, far.gid())]);
    far.set_link(true);
    assert_eq!(client.traps(), [link, (GID_IN_SERVICE, far.gid())]);
    client.subscribe(ending(InformInfo::for_trap(ANY_TRAP))).unwrap();
    far.set_link(false);
    assert_eq!(client.traps(), []);
}

#[test]
fn each_filter_of_a_subscription_counts() {
    let subnet = Subnet::start();
    let (near, far) = subnet.hosts();
    let client = Client::new(&near);
    let switch = Gid((u128::from_be_bytes(near.gid().0) & !0xffff | 0xff00).to_be_bytes());
    let any = InformInfo::for_trap(GID_OUT_OF_SERVICE);
    let lids = |first: u16, last: u16| {
        any.with(|it| (it.first_lid, it.last_lid) = (first.into(), last.into()))
    };
    for (info, count) in [
        (any, 1),
        (InformInfo::for_trap(GROUP_DELETED), 0),
        (any.with(|it| it.is_generic = 0), 0),
        (any.with(|it| it.severity.set(3)), 1),
        (any.with(|it| it.severity.set(1)), 0),
        (any.with(|it| it.set_producer(4)), 1),
        (any.with(|it| it.set_producer(2)), 0),
        (any.with(|it| it.gid = switch), 1),
        (any.with(|it| it.gid = near.gid()), 0),
        (lids(SWITCH_LID, 0), 1),
        (lids(0, 9), 1),
        (lids(2, 9), 0),
    ] {
        client.subscribe(info).unwrap();
        far.set_link(false);
        let notices = client.notices();
        assert_eq!(notices.len(), count, "{info:x?}");
        assert!(
            notices
                .iter()
                .all(|it| (it.issuer_gid, it.trap.issuer_lid.get()) == (switch, SWITCH_LID))
        );
        client.subscribe(ending(info)).unwrap();
        far.set_link(true);
    }
}

#[test]
fn a_report_is_sent_four_times_unless_it_is_confirmed() {
    let subnet = Subnet::start();
    let (near, far) = subnet.hosts();
    let client = Client::new(&near);
    client.subscribe(InformInfo::for_trap(GID_OUT_OF_SERVICE)).unwrap();
    far.set_link(false);
    let reports = [(); 4].map(|()| client.0.receive());
    assert_eq!(reports, [reports[0]; 4]);
    far.set_link(true);
    far.set_link(false);
    assert_eq!(client.traps(), [(GID_OUT_OF_SERVICE, far.gid())]);
    std::thread::sleep(Duration::from_millis(500));
    assert_eq!(client.unread(), []);
}

#[test]
fn a_subscription_is_listed_until_it_ends_or_its_port_goes_down() {
    let subnet = Subnet::start();
    let (near, far) = subnet.hosts();
    let (client, other) = (Client::new(&near), Client::new(&far));
    let info = InformInfo::for_trap(GROUP_CREATED);
    for subscriber in [&client, &client, &other] {
        subscriber.subscribe(info).unwrap();
    }
    let own = InformInfoRecord { subscriber_gid: near.gid(), info, ..Default::default() };
    assert_eq!(client.table(InformInfoRecord::SUBSCRIBER_GID, &own), [own]);
    assert!(client.trusted_table(0, &own).iter().map(|record| record.info.qp()).eq([1, 1]));
    assert_eq!(client.table(InformInfoRecord::TRAP_NUMBER, &InformInfoRecord::default()), []);
    far.set_link(false);
    assert_eq!(client.table(0, &own), [own]);
    assert_eq!(client.subscribe(ending(info).with(|it| it.set_qp(2))), Err(INVALID_REQUEST));
    assert_eq!([(); 2].map(|()| client.subscribe(ending(info))), [Ok(()), Err(INVALID_REQUEST)]);
}

#[test]
fn a_subscription_that_cannot_be_taken_is_refused() {
    let subnet = Subnet::start();
    let host = subnet.host(0, 1);
    let (client, good) = (Client::new(&host), InformInfo::for_trap(GID_IN_SERVICE));
    for bad in [
        good.with(|it| it.subscribe = 2),
        good.with(|it| it.gid = Gid([9; 16])),
        good.with(|it| it.first_lid.set(99)),
        InformInfo::for_trap(256),
    ] {
        assert_eq!(client.subscribe(bad), Err(INVALID_REQUEST), "{bad:x?}");
    }
    assert_eq!(client.one(Method::GET, 0, &good), Err(status::UNSUPPORTED_ATTRIBUTE));
    let mut results = (0x1000..).map(|number| client.subscribe(InformInfo::for_trap(number)));
    assert_eq!(results.position(|it| it == Err(NO_RESOURCES)), Some(limits::MAX_SUBSCRIPTIONS / 2));
}
