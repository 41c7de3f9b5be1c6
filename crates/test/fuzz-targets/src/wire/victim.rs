//! An adapter with a QP of each kind behind a slow wire, and the checks of what a stranger can do to it.

use std::collections::BTreeSet;

use complib_kmode::host::{Ledger, attach_debugger, passive};
use complib_kmode::mem::{Arc, Box, SharedBuffer, Tag, unsize};
use slow_wire::SlowWire;
use soft_hca::Fabric;
use soft_transport::PortId;
use verbs::*;

use super::frames;
use crate::Reached;
use crate::input::Input;

const TAG: Tag = Tag::new(b"Fuzz");
/// Two RC QPs, of which the second has an SRQ, a UC QP and a UD QP.
pub const QPS: u8 = 4;
pub const MTU: u32 = 256;
pub const QKEY: u32 = 0x1234;
/// The QP on the second port that the connected QPs believe in. It does not exist.
pub const PEER_QP: u32 = 0x77;
pub const GROUP: Gid = Gid([0xff; 16]);
pub const GROUP_LID: u16 = 0xc000;
/// Where every region begins.
pub const ADDRESS: u64 = 0x1_0000;
const REGION_BYTES: u32 = 8192;
const DEPTH: u32 = 16;

struct NoEvents;

impl EventSink for NoEvents {
    fn event(&self, _: AsyncEvent) {}
}

fn no_events() -> Arc<dyn EventSink> {
    unsize!(Arc::try_new(TAG, NoEvents).unwrap() => dyn EventSink)
}

pub struct Victim {
    pub lid: u16,
    pub gid: Gid,
    pub peer_lid: u16,
    /// Of a region that allows everything, twice, and then of those that no packet may change.
    pub rkeys: [u32; 5],
    /// A region without the right to write, one in another domain, and one under a window that allows only reads.
    pub guarded: Vec<Arc<SharedBuffer>>,
    /// Each must complete exactly once.
    pub outstanding: BTreeSet<u64>,
    /// Those of the SRQ, which an error does not flush.
    shared_receives: BTreeSet<u64>,
    next_id: u64,
    reached: Reached,
    qps: Vec<Box<dyn Qp>>,
    srq: Box<dyn Srq>,
    cq: Box<dyn Cq>,
    /// Destroyed in reverse order: the first two after the queues, and the others before.
    others: Vec<Box<dyn Resource>>,
    wire: SlowWire,
    fabric: Fabric,
    ledger: Ledger,
}

impl Victim {
    pub fn start() -> Self {
        attach_debugger(|_| ());
        let quiet = complib_kmode::Config { debug_level: 0, ..Default::default() };
        complib_kmode::start(passive(), quiet).expect("the library starts");
        let ledger = Ledger::open();
        let (fabric, wire) = SlowWire::start(Default::default());
        let adapter = fabric.adapters().next().unwrap();
        let ports = adapter.query(passive(), None).unwrap().ports;
        let ca = adapter.open(passive(), None).unwrap();
        let [pd, other_pd] =
            [(); 2].map(|()| ca.alloc_pd(passive(), PdType::Normal, None).unwrap());
        let cq = ca.create_cq(passive(), 4 * DEPTH * u32::from(QPS), no_events(), None).unwrap();
        let attr = SrqAttr { max_wr: DEPTH, max_sge: 2, srq_limit: 0 };
        let srq = pd.create_srq(passive(), &attr, no_events(), None).unwrap();
        use QpType::*;
        let types = [ReliableConnected, ReliableConnected, UnreliableConnected, UnreliableDatagram];
        let qps = (types.into_iter().enumerate()).map(|(index, qp_type)| {
            let create = QpCreate {
                qp_type,
                sq_max_inline: 0,
                sq_depth: DEPTH,
                rq_depth: DEPTH,
                sq_sge: 2,
                rq_sge: 2,
                sq_signaled: true,
            };
            let srq = (index == 1).then_some(&*srq);
            let queues = QpQueues { send_cq: &*cq, recv_cq: &*cq, srq };
            pd.create_qp(passive(), &create, queues, no_events(), None).unwrap()
        });
        let qps = qps.collect();

        let all = Access::all().difference(Access::NOT_CACHABLE);
        let local = Access::LOCAL_WRITE | Access::MW_BIND;
        let rights = [(&pd, all), (&pd, local | Access::RDMA_READ), (&other_pd, all), (&pd, local)];
        let regions = rights.map(|(pd, access)| {
            let buffer = SharedBuffer::try_zeroed(TAG, REGION_BYTES as usize).unwrap();
            let buffer = Arc::try_new(TAG, buffer).unwrap();
            let memory = unsize!(buffer.clone() => dyn Memory);
            (buffer, pd.register(passive(), Region { memory, address: ADDRESS, access }).unwrap())
        });
        let key = |index: usize| regions[index].1.query(passive()).unwrap().keys.rkey;
        let mut victim = Self {
            lid: ports[0].attr.lid,
            gid: ports[0].gids[0],
            peer_lid: ports[1].attr.lid,
            rkeys: [key(0), key(0), key(1), key(2), 0],
            guarded: regions[1..].iter().map(|(buffer, _)| buffer.clone()).collect(),
            outstanding: BTreeSet::new(),
            shared_receives: BTreeSet::new(),
            next_id: 0,
            reached: Reached::new(),
            qps,
            srq,
            cq,
            others: Vec::new(),
            wire,
            fabric,
            ledger,
        };
        for index in 0..QPS.into() {
            victim.reconnect(index, &mut Input::new(&[]));
        }
        let window = pd.create_mw(passive(), None).unwrap();
        let bind = BindRequest {
            wr_id: victim.new_id(),
            flags: SendFlags::empty(),
            access: Access::RDMA_READ,
            current_rkey: window.rkey(passive(), None).unwrap(),
            segment: Segment { address: ADDRESS, length: REGION_BYTES, lkey: 0 },
        };
        victim.outstanding.insert(bind.wr_id);
        victim.rkeys[4] = victim.qps[0].bind(&*window, &*regions[3].1, &bind).unwrap();
        victim.others.extend([pd, other_pd].map(|pd| unsize!(pd => dyn Resource)));
        victim.others.extend(regions.map(|(_, mr)| unsize!(mr => dyn Resource)));
        victim.others.push(unsize!(window => dyn Resource));
        victim.others.push(victim.qps[3].attach(passive(), GROUP, GROUP_LID, None).unwrap());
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
        if self.wire.inject(PortId(1), bytes).is_err() {
            self.reached.insert("a refusal by the parser");
        }
        self.poll();
    }

    fn new_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }

    /// Two segments in the open region, of `length` bytes in all.
    fn segments(&self, length: u32, input: &mut Input) -> [Segment; 2] {
        let first = length.min(input.byte().into());
        [(0, first), (4096, length - first)].map(|(offset, length)| Segment {
            address: ADDRESS + offset,
            length,
            lkey: self.rkeys[0],
        })
    }

    pub fn post_send(&mut self, index: usize, input: &mut Input) {
        let remote = RemoteAddress { address: 0, rkey: 1 };
        let (operation, length) = match input.below(4) {
            0 => (Operation::Send { immediate: None }, frames::length(input)),
            1 => (Operation::RdmaWrite { remote, immediate: None }, frames::length(input)),
            2 => (Operation::RdmaRead { remote }, frames::length(input)),
            _ => (Operation::FetchAdd { remote, add: 1 }, 8),
        };
        let flags = if input.one_in(8) { SendFlags::FENCE } else { SendFlags::empty() };
        let request = SendRequest { wr_id: self.new_id(), operation, flags };
        let segments = self.segments(length, input);
        if self.qps[index].post_send(&request, Payload::Segments(&segments), None).is_ok() {
            self.outstanding.insert(request.wr_id);
        }
        self.poll();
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
        while let Some(done) = self.cq.poll().expect("the CQ has room for all that is posted") {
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
        let (primary_av, access) = (Some(path), Access::all().difference(Access::NOT_CACHABLE));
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

    /// Ends everything, and checks that nothing was harmed and nothing is left.
    pub fn finish(mut self) -> Reached {
        (0..QPS.into()).for_each(|index| self.flush(index));
        assert!(self.outstanding.is_empty(), "requests never completed: {:?}", self.outstanding);
        let Self { guarded, reached, qps, srq, cq, mut others, wire, fabric, ledger, .. } = self;
        for buffer in guarded {
            let mut bytes = [0; REGION_BYTES as usize];
            buffer.view().read(&mut bytes).unwrap();
            assert!(bytes == [0; REGION_BYTES as usize], "guarded memory has changed");
        }
        others.insert(2, unsize!(cq => dyn Resource));
        others.insert(3, unsize!(srq => dyn Resource));
        others.splice(4..4, qps.into_iter().map(|qp| unsize!(qp => dyn Resource)));
        others.into_iter().rev().for_each(|object| object.destroy(passive()));
        drop(wire);
        fabric.stop(passive());
        host_rig::eventually("every block is freed", || ledger.live_blocks() == 0);
        reached
    }
}
