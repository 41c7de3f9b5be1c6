//! One packet's trip from its sender to a QP, and that of the acknowledgement that it causes.

use complib_kmode::mem::Arc;
use iba::mad::smp::PERMISSIVE_LID;
use iba::packet::{Headers, MULTICAST_QP};
use verbs::LinkState;

use super::{Count, Injector, LinkId, Packet};
use crate::engine::{Arrivals, Runnable};
use crate::fabric::Subnet;
use crate::management::Management;
use crate::memory::no_bytes;
use crate::qp::{self, Arrival, Delivery, Qp};

/// How many attachments one step of a multicast delivery looks at.
const MEMBERS_PER_STEP: usize = 8;
/// A packet, its duplicate and a delayed one may each cause an acknowledgement.
const MAX_REPLIES: usize = 3;

/// What became of a packet. Its sender cannot tell delivery from loss.
#[derive(Clone, Copy)]
pub enum Outcome {
    Sent,
    /// Send it again to reach the members of its group from this one on.
    MoreMembers(u64),
    /// The switch has no room for it now, and data lanes do not drop packets.
    Congested,
}

/// A QP, and the link on which a packet reaches it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Target {
    pub link: LinkId,
    pub qp: u32,
}

pub struct Transit<'a> {
    subnet: &'a Arc<Subnet>,
    arrivals: &'a mut Arrivals,
    runnable: &'a mut Runnable,
    faults: bool,
    capture: bool,
    /// Acknowledgements wait here, so that a delivery never recurses.
    replies: [Option<(LinkId, Headers)>; MAX_REPLIES],
    /// The key of the last QP that got a packet, and whether that left it with work.
    last_reached: Option<(u32, bool)>,
}

impl<'a> Transit<'a> {
    #[inline]
    pub fn new(
        subnet: &'a Arc<Subnet>,
        arrivals: &'a mut Arrivals,
        runnable: &'a mut Runnable,
    ) -> Self {
        let (faults, capture) = (subnet.injector.is_on(), subnet.recorder.is_on());
        Self {
            subnet,
            arrivals,
            runnable,
            faults,
            capture,
            replies: [None; MAX_REPLIES],
            last_reached: None,
        }
    }

    /// Runs `section` for a packet that no QP is sending.
    pub fn with(subnet: &Arc<Subnet>, section: impl FnOnce(&mut Transit<'_>) + Send) {
        let mut runnable = Runnable::default();
        subnet.engines.with(|engine| {
            let mut transit = Transit::new(subnet, &mut engine.arrivals, &mut runnable);
            section(&mut transit);
            transit.send_replies();
        });
    }

    /// Whether each packet must travel by itself.
    pub fn is_watched(&self) -> bool {
        self.faults || self.capture
    }

    /// Whether the last packet to arrive left `qp` with work, if it was for `qp`.
    pub fn left_busy(&self, qp: &Qp) -> Option<bool> {
        self.last_reached.filter(|&(key, _)| key == qp.key).map(|(_, busy)| busy)
    }

    /// Sends `packet` from the end port on link `from`.
    #[inline]
    pub fn send(&mut self, from: LinkId, packet: &Packet<'_>, first_member: u64) -> Outcome {
        let outcome = self.forward(from, packet, first_member);
        self.send_replies();
        outcome
    }

    /// Sends a directed-route packet out of the switch's port `to`.
    pub fn send_directed(&mut self, to: LinkId, packet: &Packet<'_>) {
        self.depart(LinkId::SWITCH, packet);
        self.leave_switch(to, packet);
    }

    /// This ends, because only a request causes a reply, and a reply can release only a delayed request.
    #[inline]
    fn send_replies(&mut self) {
        while let Some((from, headers)) = self.replies.iter_mut().find_map(Option::take) {
            self.forward(from, &Packet::single(&headers, no_bytes()), 0);
        }
    }

    fn forward(&mut self, from: LinkId, packet: &Packet<'_>, first_member: u64) -> Outcome {
        let switch = &self.subnet.switch;
        let (port, management, dlid) =
            (switch.link(from), packet.is_management(), packet.headers.lrh.dlid.get());
        if !port.end_is(LinkState::Active, management) {
            self.arrivals.counters.add(from, Count::Discarded, packet.count);
            return Outcome::Sent;
        }
        if packet.is_multicast() && !management {
            return self.multicast(from, packet, first_member);
        }
        // A port reaches itself whatever the switch's table says.
        if from != LinkId::SWITCH && port.path_bits(dlid).is_some() {
            self.depart(from, packet);
            self.enter_port(from, packet);
            return Outcome::Sent;
        }
        let exit = if management && dlid == PERMISSIVE_LID {
            Some(LinkId::SWITCH)
        } else {
            switch.route(dlid)
        };
        match exit.filter(|&exit| exit != from && port.switch_port_is(LinkState::Armed, management))
        {
            Some(LinkId::SWITCH) => return self.enter_switch(from, packet),
            Some(exit) => {
                self.depart(from, packet);
                self.leave_switch(exit, packet);
            }
            None => {
                self.depart(from, packet);
                self.arrivals.counters.add(from, Count::Unroutable, packet.count);
            }
        }
        Outcome::Sent
    }

    #[inline]
    fn depart(&mut self, from: LinkId, packet: &Packet<'_>) {
        self.arrivals.counters.sent(from, packet);
        if self.capture {
            self.subnet.recorder.record(packet);
        }
    }

    /// Gives a packet to the switch's own port.
    fn enter_switch(&mut self, from: LinkId, packet: &Packet<'_>) -> Outcome {
        // The packet is counted and captured before its answer can be.
        let taken = Management::offer(self.subnet, from, packet, || {
            self.depart(from, packet);
            self.arrivals.counters.received(LinkId::SWITCH, packet);
        });
        if !taken {
            if !packet.is_management() {
                return Outcome::Congested;
            }
            self.depart(from, packet);
            self.arrivals.counters.add(LinkId::SWITCH, Count::ManagementDropped, 1);
        }
        Outcome::Sent
    }

    #[inline]
    fn leave_switch(&mut self, exit: LinkId, packet: &Packet<'_>) {
        if self.subnet.switch.link(exit).switch_port_is(LinkState::Active, packet.is_management()) {
            self.enter_port(exit, packet);
        } else {
            self.arrivals.counters.add(exit, Count::Undeliverable, packet.count);
        }
    }

    #[inline]
    fn enter_port(&mut self, link: LinkId, packet: &Packet<'_>) {
        self.arrivals.counters.received(link, packet);
        let (port, headers) = (self.subnet.switch.link(link), packet.headers);
        let (dlid, number) = (headers.lrh.dlid.get(), headers.bth.destination_qp());
        let addressed = (dlid == PERMISSIVE_LID || port.path_bits(dlid).is_some())
            && (!headers.lrh.is_global() || port.has_gid(headers.grh.dgid));
        if addressed && packet.is_management() == (number == 0) {
            self.impair(Target { link, qp: qp::key_of(link, number) }, packet);
        }
    }

    fn multicast(&mut self, from: LinkId, packet: &Packet<'_>, first_member: u64) -> Outcome {
        let (subnet, headers) = (self.subnet, packet.headers);
        let (switch, mlid) = (&subnet.switch, headers.lrh.dlid.get());
        // The sender's own port needs no help from the switch.
        let reaches = |link: LinkId| {
            link == from
                || (switch.link(from).switch_port_is(LinkState::Armed, false)
                    && switch.replicates(mlid, link)
                    && switch.link(link).switch_port_is(LinkState::Active, false))
        };
        if first_member == 0 {
            self.depart(from, packet);
            for link in switch.ports().filter(|&link| link != from && reaches(link)) {
                self.arrivals.counters.received(link, packet);
            }
        }
        if !headers.lrh.is_global() || headers.bth.destination_qp() != MULTICAST_QP {
            return Outcome::Sent;
        }
        let mut next = first_member;
        for _ in 0..MEMBERS_PER_STEP {
            let Some((member, after)) = subnet.groups.next_member(mlid, headers.grh.dgid, next)
            else {
                return Outcome::Sent;
            };
            next = after;
            let qp = member.and_then(|member| self.arrivals.qps.get(&subnet.qps, member));
            if let Some(target) = qp.and_then(|qp| {
                Some(Target { link: qp.context.with(|context| context.link())?, qp: qp.key })
            }) && reaches(target.link)
            {
                self.impair(target, packet);
            }
        }
        Outcome::MoreMembers(next)
    }

    #[inline]
    fn impair(&mut self, target: Target, packet: &Packet<'_>) {
        if !self.faults {
            self.deliver(target, packet);
        } else if !Injector::pass(self.subnet, target, packet, |packet| {
            self.deliver(target, packet)
        }) {
            self.arrivals.counters.add(target.link, Count::Lost, 1);
        }
    }

    pub(super) fn deliver(&mut self, target: Target, packet: &Packet<'_>) {
        let Arrivals { qps, keys, counters } = &mut *self.arrivals;
        if !self.subnet.switch.link(target.link).end_is(LinkState::Armed, packet.is_management()) {
            return;
        }
        let Some(qp) = qps.get(&self.subnet.qps, target.qp) else { return };
        let mut reply = Headers::default();
        let Delivery { replied, busy, woken } =
            Qp::deliver(qp, Arrival { link: target.link, keys, counters }, packet, &mut reply);
        self.last_reached = Some((target.qp, busy));
        if woken {
            self.runnable.add(qp);
        }
        // With no room the reply is lost, like any other packet under faults.
        if replied && let Some(free) = self.replies.iter_mut().find(|reply| reply.is_none()) {
            *free = Some((target.link, reply));
        }
    }
}
