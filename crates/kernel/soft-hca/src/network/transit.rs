//! One packet's trip from the port that sends it, through the switch, to the port that receives it.

use complib_kmode::mem::Arc;
use complib_kmode::{OrBug, Progress};
use iba::mad::smp::PERMISSIVE_LID;
use soft_link::{Deliver, Delivery, Injector, Link};
use soft_transport::{Ingress, Origin, Packet, Recipient, Transmitted};
use verbs::{Cause, LinkState};

use super::{Count, Counters, LinkId};
use crate::management::Management;
use crate::subnet::Subnet;

/// How many attachments one transmit of a multicast packet looks at.
const MEMBERS_PER_TRANSMIT: usize = 8;

pub struct Transit<'a, 'i> {
    subnet: &'a Arc<Subnet>,
    origin: Origin,
    ingress: &'a mut Ingress<'i>,
    counters: &'a Counters,
}

impl<'a, 'i> Transit<'a, 'i> {
    #[inline]
    pub fn new(subnet: &'a Arc<Subnet>, origin: Origin, ingress: &'a mut Ingress<'i>) -> Self {
        Self { subnet, origin, ingress, counters: subnet.counters.current() }
    }

    /// Runs `section` for packets that no QP is sending, unless the adapters are gone.
    pub fn with(subnet: &Arc<Subnet>, section: impl FnOnce(&mut Transit<'_, '_>)) {
        if let Some(transport) = subnet.transport() {
            transport.with_ingress(|ingress| {
                section(&mut Transit::new(subnet, Origin::default(), ingress));
            });
        }
    }

    /// Whether the port on `from` must keep a packet for `to`, because too many are being delayed.
    #[inline]
    fn is_refused(&self, from: LinkId, to: Option<LinkId>, packet: &Packet<'_>) -> bool {
        let to = to.and_then(LinkId::port_id);
        from.port_id().is_some_and(|sender| self.subnet.injector.refuses(sender, to, packet))
    }

    /// Sends a directed-route packet out of the switch's port `to`.
    pub fn send_directed(&mut self, to: LinkId, packet: &Packet<'_>) {
        self.leave_port(LinkId::SWITCH, packet);
        self.leave_switch(to, packet);
    }

    /// Sends `packet` from the end port on link `from`.
    #[inline]
    pub fn send(&mut self, from: LinkId, packet: &Packet<'_>) -> Transmitted {
        let switch = &self.subnet.switch;
        let (port, management, dlid) =
            (switch.link(from), packet.is_management(), packet.headers.lrh.dlid.get());
        if !port.end_is(LinkState::Active, management) {
            self.counters.add(from, Count::Discarded, packet.count);
            self.explain(self.origin.qp, packet, Cause::PortNotActive);
            return Transmitted::Taken;
        }
        if packet.is_multicast() && !management {
            return self.multicast(from, packet);
        }
        // A port reaches itself whatever the switch's table says.
        if from != LinkId::SWITCH && port.path_bits(dlid).is_some() {
            if self.is_refused(from, Some(from), packet) {
                return Transmitted::Busy;
            }
            self.leave_port(from, packet);
            self.enter_port(from, packet);
            return Transmitted::Taken;
        }
        let exit = if management && dlid == PERMISSIVE_LID {
            Some(LinkId::SWITCH)
        } else {
            switch.route(dlid)
        };
        match exit.filter(|&exit| exit != from && port.switch_port_is(LinkState::Armed, management))
        {
            Some(LinkId::SWITCH) => return self.enter_switch(from, packet),
            Some(_) if self.is_refused(from, exit, packet) => {
                return Transmitted::Busy;
            }
            Some(exit) => {
                self.leave_port(from, packet);
                self.leave_switch(exit, packet);
            }
            None => {
                self.leave_port(from, packet);
                self.counters.add(from, Count::Unroutable, packet.count);
                self.explain_no_route(self.origin.qp, packet);
            }
        }
        Transmitted::Taken
    }

    #[inline]
    fn leave_port(&self, from: LinkId, packet: &Packet<'_>) {
        self.counters.sent(from, packet);
        if self.subnet.recorder.is_on() {
            self.record(packet);
        }
    }

    /// Records each packet of a burst as it would be on a wire.
    fn record(&self, burst: &Packet<'_>) {
        for index in 0..burst.count {
            burst.with_part(index..index + 1, |packet| {
                self.subnet.recorder.record(packet.wire_size(), |bytes| packet.copy_to(bytes));
            });
        }
    }

    /// Gives a packet to the switch's own port. If that has no room, only VL15 drops: the data lane has flow control.
    fn enter_switch(&self, from: LinkId, packet: &Packet<'_>) -> Transmitted {
        // The packet is counted and captured before its answer can be.
        let taken = Management::offer(self.subnet, from, packet, || {
            self.leave_port(from, packet);
            self.counters.received(LinkId::SWITCH, packet);
        });
        if !taken {
            if !packet.is_management() {
                return Transmitted::Busy;
            }
            self.leave_port(from, packet);
            self.counters.add(LinkId::SWITCH, Count::Vl15Dropped, 1);
        }
        Transmitted::Taken
    }

    #[inline]
    fn leave_switch(&mut self, exit: LinkId, packet: &Packet<'_>) {
        if self.subnet.switch.link(exit).switch_port_is(LinkState::Active, packet.is_management()) {
            self.enter_port(exit, packet);
        } else {
            self.counters.add(exit, Count::Undeliverable, packet.count);
            self.explain_no_route(self.origin.qp, packet);
        }
    }

    #[inline]
    fn enter_port(&mut self, link: LinkId, packet: &Packet<'_>) {
        self.counters.received(link, packet);
        let (port, headers) = (self.subnet.switch.link(link), packet.headers);
        let dlid = headers.lrh.dlid.get();
        if dlid != PERMISSIVE_LID && port.path_bits(dlid).is_none() {
            self.explain_no_route(self.origin.qp, packet);
        } else if headers.lrh.is_global() && !port.has_gid(headers.grh.dgid) {
            self.explain(self.origin.qp, packet, Cause::WrongGid { lid: dlid });
        } else if let Some(port) =
            link.port_id().or_bug("the switch's own port is taken for an adapter's")
        {
            self.inject_faults(Recipient::unicast(port), packet);
        }
    }

    /// Tells a packet's sender why it has come to nothing. A multicast has no one fate.
    #[cold]
    fn explain(&self, source_qp: Option<u32>, packet: &Packet<'_>, cause: Cause) {
        if let Some(sender) = source_qp.filter(|_| !packet.is_multicast()) {
            self.ingress.explain(sender, packet, cause);
        }
    }

    #[cold]
    fn explain_no_route(&self, source_qp: Option<u32>, packet: &Packet<'_>) {
        self.explain(source_qp, packet, Cause::NoRoute { lid: packet.headers.lrh.dlid.get() });
    }

    fn multicast(&mut self, from: LinkId, packet: &Packet<'_>) -> Transmitted {
        if self.is_refused(from, None, packet) {
            return Transmitted::Busy;
        }
        let (switch, mlid) = (&self.subnet.switch, packet.headers.lrh.dlid.get());
        // The sender's own port needs no help from the switch.
        let reaches = |link: LinkId| {
            link == from
                || (switch.link(from).switch_port_is(LinkState::Armed, false)
                    && switch.replicates(mlid, link)
                    && switch.link(link).switch_port_is(LinkState::Active, false))
        };
        let mut position = self.origin.resume;
        if position == 0 {
            self.leave_port(from, packet);
            for link in switch.ports().filter(|&link| link != from && reaches(link)) {
                self.counters.received(link, packet);
            }
        }
        for _ in 0..MEMBERS_PER_TRANSMIT {
            let Some((member, next)) = self.ingress.transport().next_member(packet, position)
            else {
                return Transmitted::Taken;
            };
            position = next;
            if let Some(recipient) = member.filter(|member| reaches(LinkId::of(member.port))) {
                self.inject_faults(recipient, packet);
            }
        }
        Transmitted::Partly(position)
    }

    #[inline]
    fn inject_faults(&mut self, recipient: Recipient, packet: &Packet<'_>) {
        let (subnet, delivery) = (self.subnet, Delivery { recipient, source_qp: self.origin.qp });
        if !subnet.injector.is_on() {
            return self.deliver(delivery, packet);
        }
        let deliver = &mut |delivery, packet: &Packet<'_>| self.deliver(delivery, packet);
        let lost = Injector::pass(&subnet.injector, delivery, packet, deliver);
        self.counters.add(LinkId::of(recipient.port), Count::Lost, lost);
        if lost != 0 {
            self.explain(self.origin.qp, packet, Cause::InjectedLoss);
        }
    }

    fn deliver(&mut self, delivery: Delivery, packet: &Packet<'_>) {
        let Delivery { recipient, source_qp } = delivery;
        let link = LinkId::of(recipient.port);
        if !self.subnet.switch.link(link).end_is(LinkState::Armed, packet.is_management()) {
            return self.explain_no_route(source_qp, packet);
        }
        // All processes share these ports. If a connected QP took packets from any QP of its peer's port, as on
        // hardware, any process could guess its way into another's connection and memory.
        let is_sender = |peer| source_qp.is_none_or(|sender| sender == peer);
        let Err(cause) = self.ingress.receive(recipient, packet, is_sender) else { return };
        self.explain(source_qp, packet, cause);
        if packet.headers.bth.destination_qp() <= 1 {
            let is_full = cause == Cause::NoReceive;
            let count = if is_full { Count::MadsWithoutReceive } else { Count::MadsRefused };
            self.counters.add(link, count, packet.count);
        }
        let count = match cause {
            Cause::WrongPkey { .. } => Count::PkeyViolations,
            Cause::WrongQkey { .. } => Count::QkeyViolations,
            Cause::NoReceive if packet.is_management() => Count::Vl15Dropped,
            _ => return,
        };
        self.counters.add(link, count, packet.count);
    }
}

impl Link for Subnet {
    fn step(this: &Arc<Self>, step: impl FnOnce(Deliver<'_>) -> Progress) -> Progress {
        let mut progress = Progress::Done;
        Transit::with(this, |transit| {
            progress = step(&mut |delivery, packet| transit.deliver(delivery, packet));
        });
        progress
    }

    fn wake_ports(&self, ports: u64) {
        Self::wake_ports(self, ports);
    }
}
