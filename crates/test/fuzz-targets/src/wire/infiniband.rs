//! A victim on the first port of an adapter behind a slow wire. The stranger has the second.

use complib_kmode::host::{Ledger, eventually, passive};
use host_rig::direct::Host;
use iba::mad::GSI_QKEY;
use iba::mad::sa::{McMemberRecord, SaMad, requests};
use iba::packet;
use slow_wire::SlowWire;
use verbs::*;
use zerocopy::{FromBytes, IntoBytes};

use super::link::{Address, Addresses};
use super::victim::Victim;
use crate::Reached;
use crate::seen::{BROADCAST, BROADCAST_LID, SWITCH_LID};
use crate::setup::prepare;

/// Runs `attack` on a new victim. It then checks that nothing was harmed and nothing is left.
pub fn with_victim(attack: impl FnOnce(&mut Victim<'_>)) -> Reached {
    prepare();
    let ledger = Ledger::open();
    let (fabric, wire) = SlowWire::start(Default::default());
    let reached = {
        let adapter = fabric.adapters().next().unwrap();
        let hosts = [1, 2].map(|port| Host::open(adapter.clone(), PortNumber::new(port).unwrap()));
        hosts.iter().for_each(join_group);
        wire.pause();
        let [victim, peer] =
            hosts.each_ref().map(|host| Address { lid: host.lid(), gid: host.gid() });
        let group = Address { lid: BROADCAST_LID, gid: BROADCAST };
        let mut victim = Victim::new(&hosts, &wire, Addresses { victim, peer, group });
        attack(&mut victim);
        victim.finish()
    };
    drop(wire);
    fabric.stop(passive());
    eventually("every block is freed", || ledger.live_blocks() == 0);
    reached
}

/// The switch forwards the group's packets only once it has both ports as members.
fn join_group(host: &Host) {
    const GRH_SIZE: usize = size_of::<packet::Grh>();
    let mut member = McMemberRecord::default();
    (member.mgid, member.port_gid) = (BROADCAST, host.gid());
    member.set_join_state(McMemberRecord::FULL_MEMBER);
    let buffer = host.buffer(GRH_SIZE + size_of::<SaMad>());
    let (qp, av) = (host.datagram_qp(QpType::Qp1), host.av(AvAttr::new(host.port, SWITCH_LID)));
    qp.receive(0, &[buffer.whole()]);
    let request = requests::join(&member, false);
    qp.post_datagram(0, &*av, (1, GSI_QKEY), Payload::Inline(request.as_bytes()));
    qp.receives.expect(0, CompletionStatus::Success);
    let answer = SaMad::read_from_bytes(&buffer.read(GRH_SIZE, size_of::<SaMad>())).unwrap();
    assert_eq!(answer.header.status, 0, "the join is refused");
}
