//! A port with a QP of each kind, and the checks of what a stranger can do to it.

use std::collections::BTreeSet;

use complib_kmode::host::passive;
use host_rig::direct::{ALL_ACCESS, Buffer, Events, Host, Owned, QKEY, Queue, qp_size, region};
use iba::packet;
use verbs::*;

use super::link::{Addresses, Link};
use crate::Reached;
use crate::input::Input;

/// Two RC QPs, of which the second has an SRQ, a UC QP and a UD QP.
pub const QPS: u8 = 4;
const MTU: u32 = 256;
/// The first of the peer's QPs that the connected QPs believe in. They do not exist.
pub const PEER_QP: u32 = 0x77;
const REGION_BYTES: usize = 8192;
const DEPTH: u32 = 16;

/// A length around the MTU, which is where the rules change.
pub fn length(input: &mut Input) -> u32 {
    input.pick(&[MTU, MTU, 8, 8, 0, 1, MTU - 1, MTU + 1, 2 * MTU, 3 * MTU + 8, 4096])
}

/// Its objects are destroyed in the order of its fields.
pub struct Victim<'a> {
    pub addresses: Addresses,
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
    pub link: &'a dyn Link,
}

impl<'a> Victim<'a> {
    /// `other` is a second domain of the same adapter.
    pub fn new([host, other]: &[Host; 2], link: &'a dyn Link, addresses: Addresses) -> Self {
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
        let guarded = [(host, local | Access::RDMA_READ), (other, ALL_ACCESS), (host, local)]
            .map(|(owner, access)| owner.register(region(REGION_BYTES, access)));
        let open = host.buffer(REGION_BYTES);
        let mut victim = Self {
            addresses,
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
            link,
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
        let attachment =
            victim.qps[3].attach(passive(), addresses.group.gid, addresses.group.lid, None);
        victim.attachment = Some(Owned(attachment.unwrap()));
        victim
    }

    pub fn query(&self, index: usize) -> QpAttr {
        self.qps[index].query(passive(), None).unwrap()
    }

    pub fn has_failed(&self, index: usize) -> bool {
        self.query(index).state != QpState::Rts
    }

    /// Puts bytes on the link, and polls what they complete.
    pub fn inject(&mut self, (bytes, is_multicast): (Vec<u8>, bool)) {
        // What completes from here on is the work of these bytes.
        self.poll();
        let outstanding = self.outstanding.len();
        if !self.link.inject(&bytes, is_multicast) {
            self.reached.insert("a refusal by the parser");
        }
        self.poll();
        if is_multicast && self.outstanding.len() < outstanding {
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
        let (remote, length) = (RemoteAddress { address: 0, rkey: 1 }, length(input));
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
        self.link.discard();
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
        let Addresses { victim, peer, .. } = self.addresses;
        // A RoCE port has no LID.
        let grh = (peer.lid == 0).then_some(GlobalRoute::between(victim.gid, peer.gid));
        let path = AvAttr { path_mtu: Mtu::Bytes256.to_raw(), grh, ..AvAttr::new(port, peer.lid) };
        let (primary_av, access) = (Some(path), ALL_ACCESS);
        let (depth, retry_cnt) = (input.pick(&[16, 1, 2]), input.pick(&[7, 1]));
        for change in [
            QpModify::Reset,
            QpModify::Init(ToInit { port, qkey: QKEY, pkey_index: 0, access }),
            QpModify::Rtr(ToRtr {
                dest_qp: PEER_QP + index as u32,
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

    pub fn finish(mut self) -> Reached {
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
