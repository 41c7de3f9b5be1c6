//! A process with a ring for each kind of queue. It keeps its own counts, and believes nothing that it reads back.

use complib_kmode::host::passive;
use host_rig::direct::{ALL_ACCESS, Buffer, Events, Host, Owned, QKEY, Queue, qp_size};
use ring_abi::{Completion, Geometry, ReceiveHead, SendEntry, header, segment_to_words};
use verbs::*;

use super::memory::Ring;
use crate::Reached;
use crate::input::Input;

const DEPTH: u32 = 8;
const CQ_SIZE: u32 = 128;
const SEGMENTS: u32 = 2;
/// The first two are connected to each other, and the others to themselves. The second has the SRQ.
const TYPES: [QpType; 4] = [
    QpType::ReliableConnected,
    QpType::ReliableConnected,
    QpType::UnreliableConnected,
    QpType::UnreliableDatagram,
];

/// A ring, with the count of the entries that the process has posted to it or polled from it.
struct Cursor {
    ring: Ring,
    geometry: Geometry,
    count_word: usize,
    count: u32,
}

impl Cursor {
    fn new(ring: &Ring, geometry: Geometry, count_word: usize) -> Self {
        Self { ring: ring.clone(), geometry, count_word, count: 0 }
    }

    fn mapped(queue: Option<&dyn Rings>, geometry: Geometry, count_word: usize) -> Self {
        let ring = Ring::new(geometry);
        queue.unwrap().map(passive(), ring.memory()).unwrap();
        Self::new(&ring, geometry, count_word)
    }

    fn advance(&mut self) {
        self.count = self.count.wrapping_add(1);
        self.ring.store(self.count_word, self.count.into());
    }

    fn post(&mut self, head: &[u64], segments: &[Segment]) {
        let words = head.iter().copied().chain(segments.iter().flat_map(segment_to_words));
        self.geometry
            .entry(self.count)
            .zip(words)
            .for_each(|(index, word)| self.ring.store(index, word));
        self.advance();
    }
}

struct RingQp {
    qp: Owned<dyn Qp>,
    sends: Cursor,
    receives: Cursor,
}

/// The queues, which are destroyed in the order of the fields.
struct Queues {
    qps: Vec<RingQp>,
    srq: (Owned<dyn Srq>, Cursor),
    cq: (Queue, Cursor),
}

pub struct Process<'a> {
    /// Its own region's, its window's, and a bystander's.
    pub keys: [u32; 5],
    pub guarded: &'a Buffer,
    reached: Reached,
    queues: Queues,
    window: Owned<dyn Mw>,
    open: Buffer,
    host: &'a Host,
}

impl Queues {
    fn new(host: &Host) -> Self {
        let (cq, events) = (host.cq(CQ_SIZE), Events::default());
        let completions =
            Cursor::mapped(cq.0.rings(), Geometry::of_cq(CQ_SIZE), header::COMPLETIONS_POLLED);
        let attr = SrqAttr { max_wr: DEPTH, max_sge: SEGMENTS, srq_limit: 0 };
        let srq = Owned(host.pd.create_srq(passive(), &attr, events.sink(), None).unwrap());
        let shared =
            Cursor::mapped(srq.rings(), Geometry::of_srq(DEPTH, SEGMENTS), header::RECEIVES_POSTED);
        let qps = TYPES.into_iter().enumerate().map(|(index, qp_type)| {
            let size = QpCreate {
                sq_depth: DEPTH,
                rq_depth: DEPTH,
                sq_sge: SEGMENTS,
                rq_sge: SEGMENTS,
                sq_max_inline: 40,
                ..qp_size(qp_type)
            };
            let queues =
                QpQueues { send_cq: &*cq.0, recv_cq: &*cq.0, srq: (index == 1).then_some(&*srq) };
            let qp = host.create_qp(&size, queues, &events).unwrap();
            let (sends, receives) = Geometry::of_qp(&qp.query(passive(), None).unwrap().create);
            let receives = Cursor::mapped(qp.rings(), receives, header::RECEIVES_POSTED);
            RingQp { qp, sends: Cursor::new(&receives.ring, sends, header::SENDS_POSTED), receives }
        });
        let queues = Self { qps: qps.collect(), srq: (srq, shared), cq: (cq, completions) };
        (0..TYPES.len()).for_each(|index| queues.connect(host, index));
        queues
    }

    fn number(&self, index: usize) -> u32 {
        self.qps[index].qp.query(passive(), None).unwrap().number
    }

    /// With no ACK timeout and no RNR retry, only steps move it on.
    fn connect(&self, host: &Host, index: usize) {
        let (dest_qp, primary_av) =
            (self.number(if index < 2 { 1 - index } else { index }), Some(host.path_to(host)));
        for change in [
            QpModify::Reset,
            QpModify::Init(ToInit {
                port: host.port,
                qkey: QKEY,
                pkey_index: 0,
                access: ALL_ACCESS,
            }),
            QpModify::Rtr(ToRtr { dest_qp, primary_av, resp_res: 4, ..ToRtr::default() }),
            QpModify::Rts(ToRts { init_depth: 4, ..ToRts::default() }),
        ] {
            // A packet may find a corrupt ring between two of these, and end the QP.
            if self.qps[index].qp.modify(passive(), &change, None).is_err() {
                return;
            }
        }
    }

    fn rings(&self) -> Vec<Ring> {
        let cursors = self.qps.iter().map(|qp| &qp.sends).chain([&self.srq.1, &self.cq.1]);
        cursors.map(|cursor| cursor.ring.clone()).collect()
    }

    fn close(self) {
        let rings = self.rings();
        drop(self);
        rings.iter().for_each(Ring::check_closed);
    }
}

impl<'a> Process<'a> {
    pub(super) fn new(host: &'a Host, guarded: &'a Buffer) -> Self {
        let (open, window) =
            (host.buffer(4096), Owned(host.pd.create_type2_mw(passive()).unwrap()));
        let keys = [
            open.lkey,
            open.rkey,
            window.rkey(passive(), None).unwrap(),
            guarded.lkey,
            guarded.rkey,
        ];
        Self {
            keys,
            guarded,
            reached: Reached::new(),
            queues: Queues::new(host),
            window,
            open,
            host,
        }
    }

    pub fn rings(&self) -> Vec<Ring> {
        self.queues.rings()
    }

    pub(super) fn step(&mut self, input: &mut Input) {
        let index = usize::from(input.below(TYPES.len() as u8));
        match input.byte() {
            ..120 => self.post_send(index, input),
            120..220 => self.post_receive(index, input),
            220..240 => _ = self.queues.cq.0.0.rings().unwrap().doorbell(),
            240..244 => _ = self.queues.cq.0.0.arm(Notify::Count(input.mostly(2))),
            244..248 => _ = self.queues.qps[index].qp.fill(),
            248..251 => self.queues.connect(self.host, index),
            251..253 => {
                let change =
                    SrqModify { max_wr: Some(input.mostly(4)), srq_limit: Some(input.mostly(2)) };
                _ = self.queues.srq.0.modify(passive(), &change, None);
            }
            253.. => {
                let strict =
                    input.any::<bool>().then_some(Strict { seed: 1, hold: Strict::MIN_HOLD });
                self.host.adapter.fabric().unwrap().set_strict(passive(), strict).unwrap();
            }
        }
        self.poll();
    }

    fn segment(&self, length: u32, input: &mut Input) -> Segment {
        let buffer = if input.one_in(64) { self.guarded } else { &self.open };
        buffer.part(8 * usize::from(input.byte()), length as usize)
    }

    fn post_send(&mut self, index: usize, input: &mut Input) {
        let (window, is_datagram) = (self.keys[2], TYPES[index] == QpType::UnreliableDatagram);
        let rkey = if input.one_in(16) { input.pick(&self.keys) } else { self.open.rkey };
        let (remote, length) = (
            RemoteAddress { address: self.segment(0, input).address, rkey },
            input.pick(&[8, 1, 40, 700]),
        );
        let binding = Binding { rkey: window, segment: self.open.whole(), access: ALL_ACCESS };
        let (operation, length) = match if is_datagram { 0 } else { input.below(16) } {
            0..4 => (Operation::Send { immediate: None }, length),
            4..9 => {
                (Operation::RdmaWrite { remote, immediate: input.one_in(4).then_some(1) }, length)
            }
            9 | 10 => (Operation::RdmaRead { remote }, length),
            11 => (Operation::FetchAdd { remote, add: 1 }, 8),
            12 | 13 => (Operation::Bind(binding), 0),
            14 => (Operation::LocalInvalidate { rkey: window }, 0),
            _ => (Operation::SendWithInvalidate { rkey: window }, length),
        };
        let payload = match length {
            0 => PayloadSize::Segments(0),
            40 if operation.has_source() => PayloadSize::Inline(length),
            _ => PayloadSize::Segments(1),
        };
        let flags = SendFlags::from_bits_truncate(input.byte().into()) | SendFlags::SIGNALED;
        let target = DatagramTarget {
            remote_qp: self.queues.number(index),
            remote_qkey: QKEY,
            pkey_index: 0,
        };
        let destination = is_datagram.then(|| (self.host.path_to(self.host), target));
        let entry =
            SendEntry { request: SendRequest { wr_id: 1, operation, flags }, payload, destination };
        let segment = self.segment(length, input);
        let qp = &mut self.queues.qps[index];
        qp.sends.post(&entry.to_words(), &[segment]);
        if !input.one_in(4) {
            qp.qp.rings().unwrap().doorbell();
        }
    }

    fn post_receive(&mut self, index: usize, input: &mut Input) {
        let segments = [self.segment(16, input), self.segment(1024, input)];
        let Queues { qps, srq, .. } = &mut self.queues;
        let cursor = if index == 1 { &mut srq.1 } else { &mut qps[index].receives };
        cursor.post(&ReceiveHead { wr_id: 2, segments: SEGMENTS.into() }.to_words(), &segments);
    }

    fn poll(&mut self) {
        let cq = &mut self.queues.cq.1;
        for _ in 0..CQ_SIZE {
            let first = cq.geometry.entry(cq.count).start;
            if cq.ring.load(first + Completion::STAMP) != Completion::stamp(cq.count) {
                return;
            }
            let entry =
                Completion::from_words(std::array::from_fn(|index| cq.ring.load(first + index)));
            cq.advance();
            if entry.is_success() {
                self.reached.insert(WorkCompletion::from(&entry).kind.name());
            }
        }
    }

    /// Notes what the driver has refused, and makes new queues. Nobody else writes the rings meanwhile.
    pub(super) fn recover(&mut self) {
        for qp in &self.queues.qps {
            self.reached.extend(match qp.qp.cause() {
                Some(Cause::RingIndex { .. }) => Some("an impossible count"),
                Some(Cause::RingEntry { .. }) => Some("a malformed entry"),
                _ => None,
            });
        }
        std::mem::replace(&mut self.queues, Queues::new(self.host)).close();
        self.window = Owned(self.host.pd.create_type2_mw(passive()).unwrap());
        self.keys[2] = self.window.rkey(passive(), None).unwrap();
    }

    pub(super) fn finish(self) -> Reached {
        self.queues.close();
        self.reached
    }
}
