//! Work requests and polling, by raw ioctls.

use ibal::{Connection, Status, WorkCompletion};
use ibal_abi::request::*;
use ibal_abi::{HasStatus, Request, raw};
use zerocopy::{FromBytes, IntoBytes};

use crate::{Bed, Client, Objects, eventually};

/// Connects a queue pair to itself.
pub fn loop_back(bed: &Bed, client: &Client, h_qp: u64) {
    let qp =
        client.verb::<QueryQp>(&QueryQpIn { h_qp, ..Default::default() }).unwrap().attr.num.get();
    let port = bed.instance().first_adapter().unwrap().query().unwrap().ports[0].attr;
    let endpoint = ibal::Endpoint { port: port.number, lid: port.lid, mtu: port.mtu, qp, psn: 0 };
    // A timeout of a second, so that a busy machine causes no retransmission.
    let connection = Connection { ack_timeout: 18, ..Connection::new(endpoint, endpoint) };
    for change in &connection.transitions() {
        client
            .verb::<ModifyQp>(&ModifyQpIn {
                h_qp,
                modify_attr: change.into(),
                ..Default::default()
            })
            .unwrap();
    }
}

/// Gives the status and the number of requests that were not posted.
pub fn post<R: Request<Output = PostOut>, Wr: ibal_abi::Plain>(
    client: &Client,
    h_qp: u64,
    requests: &[Wr],
    segments: &[raw::LocalDs],
) -> (Result<(), Status>, u32) {
    let head = PostSendIn { h_qp, num_wr: requests.len() as u32, num_ds: segments.len() as u32 };
    let output = client
        .call_with::<R>(&[head.as_bytes(), requests.as_bytes(), segments.as_bytes()].concat())
        .unwrap();
    (output.status(), output.failed_cnt)
}

/// The DLL copies its caller's requests, so their pointers arrive as they were, and mean nothing.
pub fn send(wr_id: u64, num_ds: u32) -> raw::SendWr {
    raw::SendWr { wr_id, num_ds, p_next: 0xDEAD_0000, ds_array: 0xDEAD_1000, ..Default::default() }
}

pub fn receive(wr_id: u64, num_ds: u32) -> raw::RecvWr {
    raw::RecvWr { wr_id, num_ds, p_next: 0xDEAD_0000, ds_array: 0xDEAD_1000, ..Default::default() }
}

pub fn piece(o: &Objects, offset: u64, length: u32) -> raw::LocalDs {
    raw::LocalDs { vaddr: o.segment.vaddr + offset, length, ..o.segment }
}

/// Waits for `count` completions, and takes them with one request that has room for 16.
pub fn take(client: &Client, h_cq: u64, count: usize) -> Vec<WorkCompletion> {
    eventually("the work has completed", || {
        client.verb::<PeekCq>(&PeekCqIn { h_cq }).unwrap().n_cqes as usize >= count
    });
    let input = PollCqIn { h_cq, num_wc: 16, ..Default::default() };
    let output = client.send(client.main, PollCq::CODE, input.as_bytes(), 8 + 16 * 56).unwrap();
    let (head, entries) = PollCqOut::read_from_prefix(&output).unwrap();
    assert_eq!(head.status(), if count == 0 { Err(Status::NotFound) } else { Ok(()) });
    assert_eq!((head.num_wc as usize, entries.len()), (count, count * 56));
    let entries = entries.chunks(56).map(|bytes| raw::Wc::read_from_bytes(bytes).unwrap());
    entries
        .inspect(|entry| assert_eq!((entry.p_next, entry._pad54), (0, [0; 2])))
        .map(|entry| (&entry).into())
        .collect()
}
