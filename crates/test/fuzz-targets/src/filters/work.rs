//! Posting linked lists of work requests, and polling.

use ibal_abi::raw::{LocalDs, RecvWr, SendWr, SendWrUd, Wc};
use verbs::DatagramTarget;
use zerocopy::transmute_mut;

use super::{BYTES, Filter, Step, address};
use crate::client::DATA_SIZE;
use crate::input::Input;
use crate::seen::{Kind, QKEY};

/// More than any queue takes.
const MAX_SEGMENTS: u32 = 70;

pub const STEPS: &[Step] = &[
    send,
    send,
    send,
    |f, i| stock(f, f.draw(Kind::Qp, i)),
    |f, i| {
        let kind = i.pick(&[Kind::Qp, Kind::Srq]);
        let segments = Vec::from_iter((0..i.below(5)).map(|_| f.damaged(f.seen.segment(i))));
        receive(f, kind, f.draw(kind, i), (1 + i.below(10)).into(), &segments)
    },
    poll,
    poll,
    |f, i| call!(f, verbs.enable_cq_notify(f.draw(Kind::Cq, i), i.mostly(0))),
];

/// The address of the entry at `index`, or 0 after the last.
fn link<T>(list: &mut [T], index: usize) -> u64 {
    if index < list.len() { address(list.as_mut_ptr().wrapping_add(index)) } else { 0 }
}

/// The index of the entry at `address`, or the length for 0.
fn index_of<T>(list: &mut [T], address: u64) -> usize {
    (0..=list.len()).find(|&it| link(list, it) == address).expect("a pointer is not into its list")
}

impl Filter {
    /// Notes the requests that go before the one that has failed, if any has.
    fn posted<T>(&mut self, list: &mut [T], outcome: Option<()>, failed: u64) -> Option<()> {
        assert!(outcome.is_some() == (failed == 0), "a post misreports which request has failed");
        let count = index_of(list, failed) as u64;
        self.outstanding.extend(self.last_wr_id + 1..=self.last_wr_id + count);
        self.last_wr_id += list.len() as u64;
        outcome
    }

    fn wr_id(&self, index: usize) -> u64 {
        self.last_wr_id + 1 + index as u64
    }
}

/// Posts a few receives that can take anything.
pub fn stock(f: &mut Filter, h_qp: u64) -> Option<()> {
    let (vaddr, lkey) = (f.seen.newest(Kind::Address), (f.seen.newest(Kind::Key) as u32).into());
    receive(f, Kind::Qp, h_qp, 6, &[LocalDs { vaddr, length: DATA_SIZE, lkey }])
}

fn receive(
    f: &mut Filter,
    kind: Kind,
    queue: u64,
    count: usize,
    segments: &[LocalDs],
) -> Option<()> {
    let (num_ds, ds_array) = (segments.len() as u32, address(segments));
    let mut list = vec![RecvWr { num_ds, ds_array, ..Default::default() }; count];
    for index in 0..count {
        (list[index].wr_id, list[index].p_next) = (f.wr_id(index), link(&mut list, index + 1));
    }
    let mut failed = 0;
    let outcome = match kind {
        Kind::Srq => call!(f, verbs.post_srq_recv(queue, list.as_mut_ptr(), &mut failed)),
        _ => call!(f, verbs.post_recv(queue, list.as_mut_ptr(), &mut failed)),
    };
    f.posted(&mut list, outcome, failed)
}

pub fn send(f: &mut Filter, i: &mut Input) -> Option<()> {
    let is_datagram = i.one_in(3);
    let h_qp = f.draw(if is_datagram { Kind::DatagramQp } else { Kind::Qp }, i);
    let (mut list, segments): (Vec<_>, Vec<_>) =
        (0..=i.below(3)).map(|_| send_request(f, i, is_datagram)).unzip();
    for (index, segments) in segments.iter().enumerate() {
        (list[index].wr_id, list[index].p_next) = (f.wr_id(index), link(&mut list, index + 1));
        list[index].ds_array = address(segments.as_ptr());
    }
    let mut failed = 0;
    let outcome = call!(f, verbs.post_send(h_qp, list.as_mut_ptr(), &mut failed));
    f.posted(&mut list, outcome, failed)
}

fn send_request(f: &mut Filter, i: &mut Input, is_datagram: bool) -> (SendWr, Vec<LocalDs>) {
    let (request, length) = f.seen.operation(i);
    let mut request = SendWr::from(&request);
    request.num_ds = if length == 8 { 1 } else { i.pick(&[1, 1, 1, 0, 2, 3]) };
    request.send_opt |= if i.one_in(6) { SendWr::INLINE } else { 0 };
    if is_datagram {
        let remote_qp = f.seen.draw(Kind::QpNumber, i) as u32;
        let target = DatagramTarget { remote_qp, remote_qkey: QKEY, pkey_index: 0 };
        request.wr_type = i.pick(&[0, 0, SendWr::LARGE_SEND]);
        request.set_datagram(f.draw(Kind::Av, i), &target);
        let large: &mut SendWrUd = transmute_mut!(&mut request.target);
        (large.hlen, large.mss) = (i.mostly(44), i.mostly(200));
    }
    let (mut request, mut segment) = (f.damaged(request), LocalDs { length, ..f.seen.segment(i) });
    let (bytes, room) = (address(&BYTES), BYTES.len() as u32);
    if request.is_inline() {
        (segment.vaddr, segment.length) = (bytes, segment.length.min(room));
    }
    if request.wr_type == SendWr::LARGE_SEND {
        let large: &mut SendWrUd = transmute_mut!(&mut request.target);
        (large.header, large.hlen) = (bytes, large.hlen.min(room));
    }
    request.num_ds = request.num_ds.min(MAX_SEGMENTS);
    (request, vec![segment; request.num_ds as usize])
}

pub fn poll(f: &mut Filter, i: &mut Input) -> Option<()> {
    let (h_cq, mut list) = (f.draw(Kind::Cq, i), vec![Wc::default(); (1 + i.below(16)).into()]);
    for index in 0..list.len() {
        list[index].p_next = link(&mut list, index + 1);
    }
    let (mut free, mut done) = (link(&mut list, 0), 0);
    call!(f, verbs.poll_cq(h_cq, &mut free, &mut done))?;
    for _ in 0..index_of(&mut list, free) {
        let index = index_of(&mut list, done);
        assert!(f.outstanding.remove(&list[index].wr_id), "a request has completed twice");
        done = list[index].p_next;
    }
    assert!(done == 0, "an entry is both done and free");
    Some(())
}
