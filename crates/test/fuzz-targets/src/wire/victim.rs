//! An adapter with a QP of each kind behind a slow wire, and the checks of what a stranger can do to it.

use std::collections::BTreeSet;

use complib_kmode::host::{Ledger, attach_debugger, eventually, passive};
use host_rig::direct::{
    ALL_ACCESS, Buffer, Events, Host, Owned, QKEY, Queue, qp_size, region, start_complib,
};
use iba::mad::GSI_QKEY;
use iba::mad::sa::{McMemberRecord, SaMad, requests};
use iba::packet;
use slow_wire::SlowWire;
use soft_transport::PortId;
use verbs::*;
use zerocopy::{FromBytes, IntoBytes};

use super::frames;
use crate::Reached;
use crate::input::Input;
use crate::seen::{BROADCAST, BROADCAST_LID, SWITCH_LID};

/// Two RC QPs, of which the second has an SRQ, a UC QP and a UD QP.
pub const QPS: u8 = 4;
pub const MTU: u32 = 256;
/// The QP on the second port that the connected QPs believe in. It does not exist.
pub const PEER_QP: u32 = 0x77;
pub const GROUP: Gid = BROADCAST;
pub const GROUP_LID: u16 = BROADCAST_LID;
const REGION_BYTES: usize = 8192;
const DEPTH: u32 = 16;

/// Its objects are destroyed in the order of its fields.
pub struct Victim<'a> {
    pub lid: u16,
    pub gid: Gid,
    pub peer_lid: u16,
    /// Of `open`, twice, and then of `guarded`.
    pub rkeys: [u32; 5],
    /// Each must complete exactly once.
    pub outstanding: BTreeSet<u64>,
    /// Those of the SRQ, which an error does not flush.
    shared_receives: BTreeSet<u64>,
    next_id: u64,
    reached: Reached,
    attachment: Option<Owned<dyn Resource>>,
    qps: Vec<Owned<dyn Qp>>,
    srq: Owned<dyn Srq>,
    cq: Queue,
    window: Owned<dyn Mw>,
    /// A region that allows everything.
    pub open: Buffer,
    /// A region without the right to write, one in another domain, and one under a window that allows only reads.
    pub guarded: [Buffer; 3],
    wire: &'a SlowWire,
}

/// Runs `attack` on a new victim. It then checks that nothing was harmed and nothing is left.
pub fn with_victim(attack: impl FnOnce(&mut Victim<'_>)) -> Reached {
    attach_debugger(|_| ());
    start_complib();
    let ledger = Ledger::open();
    let (fabric, wire) = SlowWire::start(Default::default());
    let reached = {
        let adapter = fabric.adapters().next().unwrap();
        let [host, peer] =
            [1, 2].map(|port| Host::open(adapter.clone(), PortNumber::new(port).unwrap()));
        [&host, &peer].into_iter().for_each(join_group);
        wire.pause();
        let mut victim = Victim::new(&host, &peer, &wire);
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
    (member.mgid, member.port_gid) = (GROUP, host.gid());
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

impl<'a> Victim<'a> {
    fn new(host: &Host, peer: &Host, wire: &'a SlowWire) -> Self {
        use QpType::*;
        let (cq, events) = (host.cq(4 * DEPTH * u32::from(QPS)), Events::default());
        let attr = SrqAttr { max_wr: DEPTH, max_sge: 2, srq_limit: 0 };
        let srq = Owned(host.pd.create_srq(passive(), &attr, events.sink(), None).unwrap());
        let types = [ReliableConnected, ReliableConnected, UnreliableConnected, UnreliableDatagram];
        let qps = types.into_iter().enumerate().map(|(index, qp_type)| {
            let create = QpCreate {
                sq_depth: DEPTH,
                rq_depth: DEPTH,
                sq_signaled: true,
                ..qp_size(qp_type)
            };
            let srq = (index == 1).then_some(&*srq);
            let queues = QpQueues { send_cq: &*cq.0, recv_cq: &*cq.0, srq };
            host.create_qp(&create, queues, &events).unwrap()
        });
        let local = Access::LOCAL_WRITE | Access::MW_BIND;
        let guarded = [(host, local | Access::RDMA_READ), (peer, ALL_ACCESS), (host, local)]
            .map(|(owner, access)| owner.register(region(REGION_BYTES, access)));
        let open = host.buffer(REGION_BYTES);
        let mut victim = Self {
            lid: host.lid(),
            gid: host.gid(),
            peer_lid: peer.lid(),
            rkeys: [open.rkey, open.rkey, guarded[0].rkey, guarded[1].rkey, 0],
            outstanding: BTreeSet::new(),
            shared_receives: BTreeSet::new(),
            next_id: 0,
            reached: Reached::new(),
            attachment: None,
            qps: qps.collect(),
            srq,
            cq,
            window: Owned(host.pd.create_mw(passive(), None).unwrap()),
            open,
            guarded,
            wire,
        };
        for index in 0..QPS.into() {
            victim.reconnect(index, &mut Input::new(&[]));
        }
        let bind = BindRequest {
            wr_id: victim.new_id(),
            flags: SendFlags::empty(),
            access: Access::RDMA_READ,
            current_rkey: victim.window.rkey(passive(), None).unwrap(),
            segment: victim.guarded[2].whole(),
        };
        victim.outstanding.insert(bind.wr_id);
        victim.rkeys[4] =
            victim.qps[0].bind(&*victim.window, &*victim.guarded[2].mr, &bind).unwrap();
        let attachment = victim.qps[3].attach(passive(), GROUP, GROUP_LID, None);
        victim.attachment = Some(Owned(attachment.unwrap()));
        victim
    }

    pub fn query(&self, index: usize) -> QpAttr {
        self.qps[index].query(passive(), None).unwrap()
    }

    pub fn has_failed(&self, index: usize) -> bool {
        self.query(index).state != QpState::Rts
    }

    /// Puts bytes on the second port's wire, and polls what they complete.
    pub fn inject(&mut self, bytes: &[u8]) {
        // What completes from here on is the work of these bytes.
        self.poll();
        let outstanding = self.outstanding.len();
        if self.wire.inject(PortId(1), bytes).is_err() {
            self.reached.insert("a refusal by the parser");
        }
        self.poll();
        // The DLID is the second field of the LRH.
        if bytes.get(2..4) == Some(&GROUP_LID.to_be_bytes()) && self.outstanding.len() < outstanding
        {
            self.reached.insert("a multicast");
        }
    }

    fn new_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }

    /// Two segments in the open region, of `length` bytes in all.
    fn segments(&self, length: u32, input: &mut Input) -> [Segment; 2] {
        let first = length.min(input.byte().into());
        [self.open.part(0, first as usize), self.open.part(4096, (length - first) as usize)]
    }

    /// Gives the operation and the length of a response that would end the request, if one packet can.
    pub fn post_send(&mut self, index: usize, input: &mut Input) -> (packet::Operation, u32) {
        let (remote, length) = (RemoteAddress { address: 0, rkey: 1 }, frames::length(input));
        let (operation, length, answer) = match input.below(4) {
            0 => (Operation::Send { immediate: None }, length, packet::Operation::ACKNOWLEDGE),
            1 => (
                Operation::RdmaWrite { remote, immediate: None },
                length,
                packet::Operation::ACKNOWLEDGE,
            ),
            2 => (Operation::RdmaRead { remote }, length, packet::Operation::READ_RESPONSE_ONLY),
            _ => (Operation::FetchAdd { remote, add: 1 }, 8, packet::Operation::ATOMIC_ACKNOWLEDGE),
        };
        let flags = if input.one_in(8) { SendFlags::FENCE } else { SendFlags::empty() };
        let request = SendRequest { wr_id: self.new_id(), operation, flags };
        let segments = self.segments(length, input);
        let segments = Vec::from_iter(segments.into_iter().filter(|segment| segment.length != 0));
        if self.qps[index].post_send(&request, Payload::Segments(&segments), None).is_ok() {
            self.outstanding.insert(request.wr_id);
        }
        self.poll();
        (answer, length)
    }

    pub fn post_receive(&mut self, index: usize, input: &mut Input) {
        let length = input.pick(&[4096, 4096, 4096, MTU, 0]);
        let (wr_id, segments) = (self.new_id(), self.segments(length, input));
        if index == 1 {
            if self.srq.post_recv(wr_id, &segments).is_ok() {
                self.shared_receives.insert(wr_id);
            }
        } else if self.qps[index].post_recv(wr_id, &segments).is_ok() {
            self.outstanding.insert(wr_id);
        }
    }

    fn poll(&mut self) {
        // What the victim sends has no receiver.
        self.wire.discard();
        while let Some(done) = self.cq.0.poll().expect("the CQ has room for all that is posted") {
            let was_posted =
                self.outstanding.remove(&done.wr_id) || self.shared_receives.remove(&done.wr_id);
            assert!(was_posted, "a request has completed twice: {done:?}");
            if done.status == CompletionStatus::Success {
                self.reached.insert(done.kind.name());
            }
        }
    }

    fn flush(&mut self, index: usize) {
        self.qps[index].modify(passive(), &QpModify::Error, None).unwrap();
        self.poll();
    }

    /// Takes a QP through ERROR and RESET to RTS. With no ACK timeout, only packets move it on.
    pub fn reconnect(&mut self, index: usize, input: &mut Input) {
        self.flush(index);
        let (port, psn) = (PortNumber::new(1).unwrap(), input.pick(&[0, 0xff_fffe]));
        let path = AvAttr { path_mtu: Mtu::Bytes256.to_raw(), ..AvAttr::new(port, self.peer_lid) };
        let (primary_av, access) = (Some(path), ALL_ACCESS);
        let (depth, retry_cnt) = (input.pick(&[16, 1, 2]), input.pick(&[7, 1]));
        for change in [
            QpModify::Reset,
            QpModify::Init(ToInit { port, qkey: QKEY, pkey_index: 0, access }),
            QpModify::Rtr(ToRtr {
                dest_qp: PEER_QP,
                primary_av,
                rq_psn: psn,
                resp_res: depth,
                ..ToRtr::default()
            }),
            QpModify::Rts(ToRts {
                sq_psn: psn,
                retry_cnt,
                rnr_retry_cnt: retry_cnt,
                local_ack_timeout: 0,
                init_depth: depth,
                ..ToRts::default()
            }),
        ] {
            self.qps[index].modify(passive(), &change, None).unwrap();
        }
    }

    fn finish(mut self) -> Reached {
        (0..QPS.into()).for_each(|index| self.flush(index));
        assert!(self.outstanding.is_empty(), "requests never completed: {:?}", self.outstanding);
        for buffer in &self.guarded {
            assert!(
                buffer.read(0, REGION_BYTES) == [0; REGION_BYTES],
                "guarded memory has changed"
            );
        }
        std::mem::take(&mut self.reached)
    }
}
