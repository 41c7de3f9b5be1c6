//! The SA client asks OpenSM and the built-in manager the same things, and must hear the same.

mod events;
mod groups;
mod paths;
mod topology;

use std::fmt::Debug;
use std::rc::Rc;

use ibal::mad::sa::*;
use ibal::mad::{Attribute, ClassPortInfo, Method};
use ibal::{
    Claim, Gid, Interface, MadAddress, MadMode, MadService, OutgoingMad, Query, SubnetAdministrator,
};
use system_tests::{Node, PATIENCE};

use crate::subnet::{MANAGER, Subnet};

type Member = McMemberRecord;
const BROADCAST: u128 = 0xff12_401b_ffff_0000_0000_0000_ffff_ffff;

/// Each question with its status or its records, less what a manager is free to choose.
struct Interview {
    administrator: SubnetAdministrator,
    /// For what the SA client cannot send: an SM_Key, or a GetMulti.
    service: Rc<MadService>,
    /// The manager's LID.
    manager: u16,
    answers: Vec<(String, String)>,
}

fn service(node: &Node, claim: Option<Claim>) -> MadService {
    node.adapter
        .mad_service(node.port.attr.number, Interface::General, MadMode::Default, claim)
        .unwrap()
}

fn member(mgid: u128, port_gid: Gid, join_state: u8, qkey: u32) -> Member {
    let mut member = Member::default();
    (member.mgid, member.port_gid, member.qkey, member.pkey) =
        (Gid(mgid.to_be_bytes()), port_gid, qkey.into(), u16::MAX.into());
    member.set_join_state(join_state);
    member
}

/// OpenSM does not give the service ID back, and leaves the request's source in a path to a group.
fn neutral_path(path: &mut PathRecord) {
    if path.dgid.is_multicast() {
        path.slid.set(0);
        path.set_reversible(0);
        path.set_path_count(0);
    }
    (path.packet_life.0, path.service_id) = (path.packet_life.0 & 0xc0, 0.into());
}

impl Interview {
    fn ask<R: Attribute + Debug>(
        &mut self,
        what: &str,
        request: SaMad,
        neutral: impl Fn(&mut R),
    ) -> Result<Vec<R>, u16> {
        let answer = self.administrator.request::<R>(&request).map_err(|error| match error {
            ibal::Error::MadStatus(status) => status,
            other => panic!("{what}: {other}"),
        });
        self.note(what, answer, neutral)
    }

    /// As [`Self::ask`], past the SA client.
    fn put<R: Attribute + Debug>(
        &mut self,
        what: &str,
        request: SaMad,
        neutral: impl Fn(&mut R),
    ) -> Result<Vec<R>, u16> {
        self.put_from(&self.service.clone(), what, request, neutral)
    }

    fn put_from<R: Attribute + Debug>(
        &mut self,
        service: &MadService,
        what: &str,
        mut request: SaMad,
        neutral: impl Fn(&mut R),
    ) -> Result<Vec<R>, u16> {
        request.header.transaction_id.set(self.answers.len() as u64);
        let request = OutgoingMad::new(&request, MadAddress::general(self.manager));
        let response = service.call(request.awaiting(PATIENCE, 0)).expect(what);
        let answer = match response.mad().header.status.get() {
            0 => Ok(ibal::sa::records(response.bytes()).collect()),
            status => Err(status),
        };
        self.note(what, answer, neutral)
    }

    /// Only the status is compared.
    fn try_to<R: Attribute + Debug>(&mut self, what: &str, method: Method, mask: u64, record: R) {
        let request = SaMad::request(method, mask, &record);
        let _ = self.put(what, request, |record: &mut R| *record = R::new_zeroed());
    }

    fn refuse(&mut self, what: &str, request: SaMad) {
        self.put(what, request, |_: &mut ClassPortInfo| {}).unwrap_err();
    }

    /// The order of a table is free.
    fn note<R: Attribute + Debug>(
        &mut self,
        what: &str,
        answer: Result<Vec<R>, u16>,
        neutral: impl Fn(&mut R),
    ) -> Result<Vec<R>, u16> {
        let mut comparable = answer.clone();
        if let Ok(records) = &mut comparable {
            records.iter_mut().for_each(neutral);
            records.sort_by(|a, b| a.as_bytes().cmp(b.as_bytes()));
        }
        println!("{what}: {:x?}", answer.as_ref().map(Vec::len));
        self.answers.push((what.into(), format!("{comparable:x?}")));
        answer
    }

    fn nodes(&mut self, there: Gid) {
        self.ask("class", Query::ClassPortInfo.request(), |info: &mut ClassPortInfo| {
            let versions = (info.base_version, info.class_version);
            *info = ClassPortInfo::default();
            (info.base_version, info.class_version) = versions;
        })
        .unwrap();
        let mut node = NodeRecord::default();
        node.info.port_guid.set(there.guid().unwrap().get());
        // The driver tells a manager the computer's name, which the built-in one does not know.
        let unnamed = |node: &mut NodeRecord| node.description = Default::default();
        let node = self
            .ask(
                "node by port GUID",
                SaMad::request(Method::GET_TABLE, NodeRecord::PORT_GUID, &node),
                unnamed,
            )
            .unwrap()[0];
        self.ask(
            "one of two node records",
            SaMad::request(Method::GET, NodeRecord::NODE_GUID, &node),
            unnamed,
        )
        .unwrap_err();
        self.ask(
            "the switch",
            Query::NodeByGuid(0x021b_0000_0000_ff00).request(),
            |node: &mut NodeRecord| node.info.set_local_port(0),
        )
        .unwrap();
        assert_eq!(
            self.ask("node of GUID zero", Query::NodeByGuid(0).request(), unnamed),
            Ok(vec![])
        );
        self.ask("port by LID", Query::PortByLid(5).request(), |port: &mut PortInfoRecord| {
            (port.info.sm_lid, port.info.error_thresholds, port.info.stall_count_queue_life) =
                (0.into(), 0, 0);
            port.info.set_subnet_timeout(0);
        })
        .unwrap();
    }

    fn odd_services(&mut self, here: Gid) {
        let mask = ServiceRecord::SERVICE_ID | ServiceRecord::GID | ServiceRecord::PKEY;
        for gid in [here, Gid([9; 16]), Gid(BROADCAST.to_be_bytes())] {
            for pkey in [0, 0x7fff, 0x8009] {
                let service = ServiceRecord { gid, pkey: pkey.into(), ..Default::default() };
                for method in [Method::SET, Method::DELETE] {
                    self.try_to(
                        &format!("{method:?} a service at {gid} in {pkey:#x}"),
                        method,
                        mask,
                        service,
                    );
                }
            }
        }
    }

    fn services(&mut self) {
        let mut service = ServiceRecord {
            id: 0x1234.into(),
            pkey: u16::MAX.into(),
            lease_seconds: u32::MAX.into(),
            ..Default::default()
        };
        service.name[..7].copy_from_slice(b"storage");
        service.data[..3].copy_from_slice(&[1, 2, 3]);
        // The preload library damages the last eight bytes of the record on its way to OpenSM.
        let intact = |service: &mut ServiceRecord| service.data[56..].fill(0);
        let registration = self.administrator.register_service(&service).unwrap();
        for (what, query) in [
            ("by ID", Query::ServicesById(0x1234)),
            ("by name", Query::ServicesByName(service.name)),
            ("all", Query::AllServices),
        ] {
            let found = self.ask(&format!("services {what}"), query.request(), intact).unwrap();
            assert!(
                found.len() == 1
                    && found[0].gid == self.administrator.gid()
                    && found[0].data[..3] == [1, 2, 3]
            );
        }
        let record = registration.record;
        registration.end().unwrap();
        assert_eq!(
            self.ask("services after the end", Query::AllServices.request(), intact),
            Ok(vec![])
        );
        self.ask("delete again", ibal::sa::unregister(&record), intact).unwrap_err();
        self.ask(
            "register with no ID",
            SaMad::request(Method::SET, ServiceRecord::NAME, &record),
            intact,
        )
        .unwrap_err();
    }
}

fn interview(subnet: &Subnet) -> Vec<(String, String)> {
    let (a, b) = subnet.active_nodes();
    let administrator =
        a.adapter.subnet_administrator(a.port.attr.number).unwrap().patience(PATIENCE, 0);
    let (service, manager) = (service(&a, None).into(), a.port.attr.sm_lid);
    let mut interview = Interview { administrator, service, manager, answers: Vec::new() };
    interview.paths(a.port.gids[0], b.port.gids[0]);
    interview.nodes(b.port.gids[0]);
    interview.groups(a.port.gids[0]);
    interview.services();
    interview.topology(a.port.gids[0]);
    interview.multiple_paths(a.port.gids[0]);
    interview.odd_paths(a.port.gids[0], b.port.gids[0]);
    interview.odd_groups(a.port.gids[0], &b);
    interview.odd_services(a.port.gids[0]);
    interview.subscriptions();
    interview.reports(subnet, &a, &b);
    interview.answers
}

#[test]
#[ignore = "needs opensm"]
fn opensm_and_the_built_in_manager_give_the_same_answers() {
    println!("The built-in manager");
    let ours = interview(&Subnet::new(true));

    let subnet = Subnet::new(false);
    // OpenSM is given the built-in manager's LIDs, so that records can be compared whole.
    let ports = [0xff00, 0x101, 0x102, 0x201, 0x202].into_iter().zip(1..);
    let lids: String = ports
        .map(|(port, lid)| format!("{:#018x} {lid:#06x} {lid:#06x}\n\n", 0x021b_u64 << 48 | port))
        .collect();
    std::fs::write(subnet.file("guid2lid"), lids).unwrap();
    let _opensm = subnet.start_opensm(MANAGER, "");
    let theirs = interview(&subnet);

    let differences: Vec<_> =
        ours.iter().zip(&theirs).filter(|(ours, theirs)| ours != theirs).collect();
    for ((what, ours), (_, theirs)) in &differences {
        println!("{what}\n  built in: {ours}\n  OpenSM:   {theirs}");
    }
    assert!(differences.is_empty() && ours.len() == theirs.len());
}
