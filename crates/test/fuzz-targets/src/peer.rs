//! Another machine on the fabric. It drives its adapter directly, so no access layer corrects what it sends.

use std::time::Duration;

use complib_kmode::host::passive;
use complib_kmode::mem::Arc;
use host_rig::direct::{ALL_ACCESS, Buffer, Events, Host, Owned, Queue, region};
use iba::mad::{GSI_QKEY, Mad};
use verbs::*;
use zerocopy::{FromBytes, IntoBytes};

use crate::client::{Client, DATA_SIZE};
use crate::input::Input;
use crate::mads::Compose;
use crate::seen::{BROADCAST, BROADCAST_LID, Kind, Port, QKEY, Seen};
use crate::steps::{Link, PSN};
use crate::wait::pause;

const GRH_SIZE: usize = 40;
/// Room for a datagram. Each datagram QP has a few such slots, and other data follows them.
const SLOT: u32 = 512;
const SLOTS: u64 = 8;
const TYPES: [QpType; 5] = [
    QpType::Qp0,
    QpType::Qp1,
    QpType::UnreliableDatagram,
    QpType::UnreliableConnected,
    QpType::ReliableConnected,
];
const DATA_OFFSET: u64 = 3 * SLOTS * SLOT as u64;

/// Whom the peer talks to.
pub trait Partner {
    fn seen(&mut self) -> &mut Seen;

    /// Brings up a new QP, and gives its number.
    fn connect(&mut self, qp_type: QpType, link: Link) -> Option<u32>;
}

impl Partner for Client {
    fn seen(&mut self) -> &mut Seen {
        &mut self.seen
    }

    fn connect(&mut self, qp_type: QpType, link: Link) -> Option<u32> {
        let (h_qp, number) = self.create_qp(qp_type, 0)?;
        self.bring_up(h_qp, qp_type, link).map(|()| number)
    }
}

/// The fields are in the order of their destruction.
pub struct Peer {
    /// One of each of `TYPES`, with the settings that the process's end expects.
    qps: Vec<(Owned<dyn Qp>, Link)>,
    buffer: Buffer,
    cq: Queue,
    host: Host,
    port: Port,
}

impl Peer {
    /// Brings up a QP of each type, and connects two of them to new ones of `partner`.
    pub fn new(adapter: Arc<dyn Adapter>, partner: &mut dyn Partner) -> Self {
        Self::try_new(adapter, partner).expect("the peer has its objects")
    }

    fn try_new(adapter: Arc<dyn Adapter>, partner: &mut dyn Partner) -> Result<Self> {
        let seen = partner.seen();
        let (port, target, events) = (seen.ports[2], seen.ports[0], Events::default());
        adapter.attach(passive(), events.sink())?;
        let host = Host::open(adapter, port.number);
        // At this address, the process's reads and writes land beyond the slots.
        let address = seen.newest(Kind::Address) - DATA_OFFSET;
        let buffer =
            host.register(Region { address, ..region(2 * DATA_SIZE as usize, ALL_ACCESS) });
        seen.note(Kind::WindowKey, buffer.rkey.into());
        let mut peer = Self { qps: Vec::new(), buffer, cq: host.cq(1024), host, port };
        for qp_type in TYPES {
            let create = QpCreate {
                qp_type,
                sq_max_inline: 512,
                sq_depth: 64,
                rq_depth: 16,
                sq_sge: 1,
                rq_sge: 1,
                sq_signaled: true,
            };
            let queues = QpQueues { send_cq: &*peer.cq.0, recv_cq: &*peer.cq.0, srq: None };
            let qp = peer.host.create_qp(&create, queues, &events)?;
            let mut link = Link::new(port, target, 0);
            if matches!(qp_type, QpType::ReliableConnected | QpType::UnreliableConnected) {
                let back = Link::new(target, port, qp.query(passive(), None)?.number);
                link.remote_qp = partner.connect(qp_type, back).ok_or(Status::Error)?;
            }
            peer.qps.push((qp, link));
            peer.restart(peer.qps.len() - 1, link)?;
        }
        Ok(peer)
    }

    pub fn step(&mut self, input: &mut Input, seen: &mut Seen, compose: Compose) {
        // The adapter may refuse any of these.
        _ = match input.below(32) {
            0..22 => self.send_mad(input, seen, compose),
            22..28 => self.transfer(input, seen),
            28 => self.send_datagram(input, seen),
            29 | 30 => self.reconnect(input, seen),
            _ => self.disturb(input),
        };
        if input.one_in(3) {
            pause();
        }
        self.listen(seen);
    }

    fn send_mad(&self, input: &mut Input, seen: &mut Seen, compose: Compose) -> Result<()> {
        let (mad, lid) = compose(seen, input, self.port);
        let number = usize::from(mad.header.class.is_subnet() == input.one_in(64));
        let mut bytes = mad.as_bytes().to_vec();
        let mut route = AvAttr::new(self.port.number, lid);
        match input.below(32) {
            28 => bytes.resize(usize::from(input.byte()) * 2, 0),
            29 => route.dlid = input.edge() as u16,
            30 | 31 => {
                route.grh =
                    Some(GlobalRoute { dest_gid: seen.port(input).gid, ..Default::default() })
            }
            _ => {}
        }
        let target =
            DatagramTarget { remote_qp: number as u32, remote_qkey: GSI_QKEY, pkey_index: 0 };
        self.post_datagram(number, &route, target, &bytes)
    }

    fn send_datagram(&self, input: &mut Input, seen: &Seen) -> Result<()> {
        let (to, number) = (seen.own_port(input), input.pick(seen.all(Kind::QpNumber)) as u32);
        let (dlid, dest_gid, remote_qp) = input.pick(&[
            (to.lid, to.gid, number),
            (BROADCAST_LID, BROADCAST, iba::packet::MULTICAST_QP),
        ]);
        let grh = input.any::<bool>().then_some(GlobalRoute { dest_gid, ..Default::default() });
        let route = AvAttr { grh, ..AvAttr::new(self.port.number, dlid) };
        let target = DatagramTarget {
            remote_qp: input.mostly(remote_qp),
            remote_qkey: input.mostly(QKEY),
            pkey_index: 0,
        };
        self.post_datagram(2, &route, target, &[1; 512][..usize::from(input.byte()) * 2])
    }

    fn post_datagram(
        &self,
        qp: usize,
        route: &AvAttr,
        target: DatagramTarget,
        bytes: &[u8],
    ) -> Result<()> {
        let av = self.host.pd.create_av(route, None)?;
        let operation = Operation::Send { immediate: None };
        let request = SendRequest { wr_id: 0, operation, flags: SendFlags::empty() };
        self.qps[qp].0.post_send(
            &request,
            Payload::Inline(bytes),
            Some(Destination { av: &*av, target }),
        )
    }

    fn transfer(&self, input: &mut Input, seen: &Seen) -> Result<()> {
        let (request, length) = seen.operation(input);
        let segment = self.buffer.part(0, length as usize);
        self.qps[input.pick(&[4, 4, 3])].0.post_send(&request, Payload::Segments(&[segment]), None)
    }

    /// Starts a connected QP anew without telling the process, so that its packets come out of sequence.
    fn reconnect(&self, input: &mut Input, seen: &Seen) -> Result<()> {
        let index = input.pick(&[4, 4, 3]);
        let mut link = self.qps[index].1;
        link.psn = input.mostly(PSN - 2).wrapping_add(input.below(32).into()) & 0xFF_FFFF;
        link.depth = input.pick(&[2, 0, 16]);
        link.route.path_mtu = input.pick(&[1, 1, 2, 5]);
        if input.one_in(4) {
            link.remote_qp = seen.draw(Kind::QpNumber, input) as u32;
        }
        self.restart(index, link)
    }

    fn disturb(&self, input: &mut Input) -> Result<()> {
        let fabric = self.host.adapter.fabric().ok_or(Status::Unsupported)?;
        if input.one_in(4) {
            fabric.set_link(passive(), self.port.number, false)?;
            return fabric.set_link(passive(), self.port.number, true);
        }
        let [loss, duplication, reordering] = [(); 3].map(|()| input.pick(&[0, 0, 250_000]));
        let faults = Faults {
            seed: input.byte().into(),
            loss,
            duplication,
            reordering,
            // The line of a delay is 16 MiB to clear.
            delay: Duration::from_micros(if input.one_in(16) { 100 } else { 0 }),
            port: Guid::new(self.port.guid).filter(|_| input.one_in(4)),
            qp: input.one_in(4).then(|| input.below(8).into()),
            nth: input.pick(&[0, 0, 1, 3]),
        };
        fabric.set_faults(passive(), faults)
    }

    fn restart(&self, index: usize, link: Link) -> Result<()> {
        let qp = &self.qps[index].0;
        for change in [QpModify::Reset].iter().chain(&link.transitions(TYPES[index])) {
            qp.modify(passive(), change, None)?;
        }
        (0..SLOTS).try_for_each(|slot| self.post_receive(index as u64 * SLOTS + slot))
    }

    fn post_receive(&self, slot: u64) -> Result<()> {
        let (offset, length) = match slot * u64::from(SLOT) {
            offset @ ..DATA_OFFSET => (offset, SLOT),
            _ => (DATA_OFFSET, DATA_SIZE),
        };
        let segment = self.buffer.part(offset as usize, length as usize);
        self.qps[(slot / SLOTS) as usize].0.post_recv(slot, &[segment])
    }

    /// Remembers the MADs that have come, and posts their slots again.
    fn listen(&self, seen: &mut Seen) {
        while let Ok(Some(done)) = self.cq.0.poll() {
            if done.status != CompletionStatus::Success || done.kind != CompletionType::Recv {
                continue;
            }
            if done.wr_id < 2 * SLOTS {
                let offset = done.wr_id as usize * SLOT as usize + GRH_SIZE;
                let mad =
                    Mad::read_from_bytes(&self.buffer.read(offset, size_of::<Mad>())).unwrap();
                seen.heard.push((mad, done.source.remote_lid));
            }
            _ = self.post_receive(done.wr_id);
        }
    }

    pub fn destroy(self) {
        let adapter = self.host.adapter.clone();
        drop(self);
        adapter.detach(passive());
    }
}
