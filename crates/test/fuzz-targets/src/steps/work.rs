//! Posting work and collecting completions.

use ibal_abi::request::*;
use ibal_abi::{Plain, Request, raw};
use verbs::{DatagramTarget, Operation, RemoteAddress, SendFlags, SendRequest};
use zerocopy::IntoBytes;

use super::Step;
use crate::client::{Client, DATA_SIZE};
use crate::input::Input;
use crate::seen::{Kind, QKEY, Seen};

pub const STEPS: &[Step] = &[
    send,
    send,
    send,
    send,
    |c, i| c.stock(c.seen.draw(Kind::Qp, i)),
    |c, i| receive::<PostRecv>(c, i, Kind::Qp),
    |c, i| receive::<PostSrqRecv>(c, i, Kind::Srq),
    |c, i| {
        c.connected_pair(verbs::QpType::ReliableConnected, c.seen.draw(Kind::Srq, i))?;
        receive::<PostSrqRecv>(c, i, Kind::Srq);
        send(c, i)
    },
    |c, i| {
        let mw_bind = raw::BindWr {
            send_opt: i.below(16).into(),
            h_mr: c.seen.draw(Kind::Mr, i),
            access_ctrl: i.below(8).into(),
            current_rkey: (c.seen.draw(Kind::WindowKey, i) as u32).into(),
            local_ds: c.seen.segment(i),
            ..Default::default()
        };
        let (h_mw, h_qp) = (c.seen.draw(Kind::Mw, i), c.seen.draw(Kind::Qp, i));
        let key = verb!(c, BindMw { h_mw, h_qp, mw_bind })?.r_key.get();
        c.note(Kind::WindowKey, key.into())
    },
    |c, i| {
        let (h_cq, num_wc) = (c.seen.draw(Kind::Cq, i), i.below(32));
        let input = PollCqIn { h_cq, num_wc: num_wc.into(), ..Default::default() };
        c.long_verb::<PollCq>(input.as_bytes(), usize::from(num_wc) * size_of::<raw::Wc>())
            .map(drop)
    },
    |c, i| {
        let h_cq = c.seen.draw(Kind::Cq, i);
        match i.below(4) {
            0 => verb!(c, PeekCq { h_cq }).map(drop),
            1 => verb!(c, RearmCq { h_cq, solicited: i.below(2).into() }).map(drop),
            2 => verb!(c, RearmNCq { h_cq, n_cqes: i.mostly(2) }).map(drop),
            _ => c.call::<GetCompCbInfo>(c.files.completions, &()).map(drop),
        }
    },
    // The ring is the memory that transfers write, so it holds anything.
    |c, i| {
        let handle = c.seen.draw(i.pick(&[Kind::Cq, Kind::Qp, Kind::Srq]), i);
        match i.below(8) {
            0 => verb!(c, MapRing { handle, address: c.data, length: i.mostly(DATA_SIZE).into() })
                .map(drop),
            1 => verb!(c, QueryQpCause { handle }).map(drop),
            2 => verb!(c, TakeRefusal { status: i.below(8).into() }).map(drop),
            3 => {
                let h_mw = verb!(c, CreateType2Mw { handle: c.seen.draw(Kind::Pd, i) })?.h_mw;
                c.note(Kind::Mw, h_mw)
            }
            _ => verb!(c, Doorbell { handle }).map(drop),
        }
    },
];

impl Client {
    /// Posts a few receives that can take anything.
    pub(super) fn stock(&mut self, h_qp: u64) -> Option<()> {
        let lkey = (self.seen.newest(Kind::Key) as u32).into();
        let whole = raw::LocalDs { vaddr: self.data, length: DATA_SIZE, lkey };
        let request = raw::RecvWr { num_ds: 1, ..Default::default() };
        self.post::<PostRecv>(h_qp, &[request; 6], &[whole; 6])
    }

    fn post<R: Request<Output = PostOut>>(
        &mut self,
        h_qp: u64,
        requests: &[impl Plain],
        segments: &[raw::LocalDs],
    ) -> Option<()> {
        let head =
            PostSendIn { h_qp, num_wr: requests.len() as u32, num_ds: segments.len() as u32 };
        let input = [head.as_bytes(), requests.as_bytes(), segments.as_bytes()].concat();
        self.long_verb::<R>(&input, 0).map(drop)
    }
}

impl Seen {
    /// An operation on the process's memory, and a length that suits it.
    pub fn operation(&self, input: &mut Input) -> (SendRequest, u32) {
        let keys = if input.one_in(12) { Kind::WindowKey } else { Kind::RemoteKey };
        let remote = RemoteAddress { address: self.place(input), rkey: self.key(keys, input) };
        let immediate = input.any::<bool>().then_some(1);
        let length = input.pick(&[1, 0, 8, 255, 256, 257, 700, 4000]);
        let (operation, length) = match input.below(8) {
            0..3 => (Operation::Send { immediate }, length),
            3 | 4 => (Operation::RdmaWrite { remote, immediate }, length),
            5 => (Operation::RdmaRead { remote }, length),
            6 => (Operation::CompareSwap { remote, compare: 0, swap: u64::MAX }, 8),
            _ => (Operation::FetchAdd { remote, add: u64::MAX }, 8),
        };
        let flags = SendFlags::from_bits_truncate(input.below(16).into());
        (SendRequest { wr_id: 0, operation, flags }, length)
    }

    pub fn segment(&self, input: &mut Input) -> raw::LocalDs {
        let (vaddr, lkey) = (self.place(input), self.key(Kind::Key, input).into());
        raw::LocalDs { vaddr, length: input.mostly(2048), lkey }
    }

    // Errors end a connection, so these two are seldom wrong.
    fn place(&self, input: &mut Input) -> u64 {
        let offset = if input.one_in(32) { input.edge() } else { 8 * u64::from(input.byte()) };
        self.newest(Kind::Address).wrapping_add(offset)
    }

    fn key(&self, kind: Kind, input: &mut Input) -> u32 {
        (if input.one_in(12) { self.draw(kind, input) } else { self.newest(kind) }) as u32
    }
}

pub(super) fn send(c: &mut Client, i: &mut Input) -> Option<()> {
    let is_datagram = i.one_in(4);
    let h_qp = c.seen.draw(if is_datagram { Kind::DatagramQp } else { Kind::Qp }, i);
    let (mut requests, mut segments) = (Vec::new(), Vec::new());
    for _ in 0..=i.below(3) {
        let (request, length) = c.seen.operation(i);
        let mut request = raw::SendWr::from(&request);
        request.num_ds = if length == 8 { 1 } else { i.pick(&[1, 1, 1, 0, 2, 3]) };
        request.send_opt |= if i.one_in(8) { raw::SendWr::INLINE } else { 0 };
        if is_datagram {
            let (remote_qp, remote_qkey) = i.pick(&[
                (c.seen.all(Kind::QpNumber)[1] as u32, QKEY),
                (iba::packet::MULTICAST_QP, QKEY),
                (1, iba::mad::GSI_QKEY),
            ]);
            let target = DatagramTarget { remote_qp, remote_qkey, pkey_index: 0 };
            request.wr_type = 0;
            request.set_datagram(c.seen.draw(Kind::Av, i), &target);
        }
        segments.extend((0..request.num_ds).map(|_| raw::LocalDs { length, ..c.seen.segment(i) }));
        requests.push(request);
    }
    c.process.is_32_bit = i.one_in(8);
    if c.process.is_32_bit {
        let requests = Vec::from_iter(requests.iter().map(|request| narrow(request, is_datagram)));
        return c.post::<PostSend>(h_qp, &requests, &segments);
    }
    c.post::<PostSend>(h_qp, &requests, &segments)
}

fn narrow(request: &raw::SendWr, is_datagram: bool) -> raw::SendWr32 {
    let raw::SendWr { num_ds, wr_type, send_opt, target: [target @ .., _], .. } = *request;
    let (h_av, to) = request.datagram();
    let (remote_qp, remote_qkey) = (to.remote_qp.into(), to.remote_qkey.into());
    let ud = raw::SendWrUd32 { h_av: h_av as u32, remote_qp, remote_qkey, ..Default::default() };
    let target = if is_datagram { zerocopy::transmute!(ud) } else { target };
    raw::SendWr32 { num_ds, wr_type, send_opt, target, ..Default::default() }
}

fn receive<R: Request<Output = PostOut>>(c: &mut Client, i: &mut Input, kind: Kind) -> Option<()> {
    let segments: Vec<_> = (0..i.below(4)).map(|_| c.seen.segment(i)).collect();
    let request = raw::RecvWr { num_ds: segments.len() as u32, ..Default::default() };
    c.post::<R>(c.seen.draw(kind, i), &[request], &segments)
}
