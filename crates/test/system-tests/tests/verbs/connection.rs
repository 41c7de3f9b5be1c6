//! Connected QPs, and the checks that several tests make on them.

use ibal::CompletionStatus::{self, Success, WrFlushedErr};
use ibal::{
    CompletionQueue, Connection, Endpoint, EventCode, Mtu, QpModify, QpOptions, QpState, QpType,
    QueuePair, RemoteAddress, ToRts, Work, WorkCompletion,
};
use system_tests::{Node, PATIENCE, connect_with, eventually};

pub const RC: QpType = QpType::ReliableConnected;
pub const UC: QpType = QpType::UnreliableConnected;
pub const UD: QpType = QpType::UnreliableDatagram;

/// The first PSN of a connection, so that it wraps after three packets.
pub const FIRST_PSN: u32 = 0xFF_FFFD;
/// An ACK timeout of a second, which only a lost packet lets expire.
pub const LONG_ACK_TIMEOUT: u8 = 18;
/// An ACK timeout of a millisecond, for requests that must time out. It may expire before an ACK that is on its way.
pub const MINIMAL_ACK_TIMEOUT: u8 = 8;
/// The target of an RDMA write of no bytes, whose key is not checked.
pub const NOWHERE: RemoteAddress = RemoteAddress { address: 0, rkey: 0 };

pub fn with_mtu(mtu: Mtu) -> impl Fn(Connection) -> Connection {
    move |connection| Connection {
        local: Endpoint { mtu, ..connection.local },
        remote: Endpoint { mtu, ..connection.remote },
        ..connection
    }
}

/// The suite's defaults: packets of 256 bytes, and PSNs that are about to wrap.
fn demanding(connection: Connection) -> Connection {
    with_mtu(Mtu::Bytes256)(Connection {
        local: Endpoint { psn: FIRST_PSN, ..connection.local },
        remote: Endpoint { psn: FIRST_PSN, ..connection.remote },
        ack_timeout: LONG_ACK_TIMEOUT,
        ..connection
    })
}

/// The default settings of `local`'s side of a connection.
pub fn settings(local: (&Node, &QueuePair), remote: (&Node, &QueuePair)) -> Connection {
    demanding(Connection::new(local.1.endpoint(&local.0.port), remote.1.endpoint(&remote.0.port)))
}

/// Connects two QPs, with what `adjust` makes of each side's [`settings`].
pub fn connect_qps(
    a: (&Node, &QueuePair),
    b: (&Node, &QueuePair),
    adjust: impl Fn(Connection) -> Connection,
) {
    connect_with(a, b, |connection| adjust(demanding(connection)));
}

/// A new QP on `a` and one on `b`, connected to each other.
pub fn pair_with(
    qp_type: QpType,
    a: &Node,
    b: &Node,
    adjust: impl Fn(Connection) -> Connection,
) -> (QueuePair, QueuePair) {
    let (requester, responder) = (a.qp(qp_type), b.qp(qp_type));
    connect_qps((a, &requester), (b, &responder), adjust);
    (requester, responder)
}

pub fn pair(qp_type: QpType, a: &Node, b: &Node) -> (QueuePair, QueuePair) {
    pair_with(qp_type, a, b, |connection| connection)
}

/// Connects `requester` to a new QP on `b`, and gives that.
pub fn responder_for(a: &Node, requester: &QueuePair, b: &Node) -> QueuePair {
    let responder = b.qp(requester.query().unwrap().create.qp_type);
    connect_qps((a, requester), (b, &responder), |connection| connection);
    responder
}

pub fn state(qp: &QueuePair) -> QpState {
    qp.query().unwrap().state
}

pub fn to_rts(qp: &QueuePair, options: QpOptions) -> ibal::Result<()> {
    qp.modify(&QpModify::Rts(ToRts { options, ..ToRts::default() }))
}

/// Posts `list` while `qp` is in SQD, so that all of it is queued before any is sent.
pub fn post_together(qp: &QueuePair, list: &[Work<'_>]) {
    qp.modify(&QpModify::Sqd { event: false }).unwrap();
    qp.post_all(list).unwrap();
    to_rts(qp, QpOptions::default()).unwrap();
}

/// Gives an idle QP the [`MINIMAL_ACK_TIMEOUT`], once it has done what had to succeed.
pub fn shorten_ack_timeout(qp: &QueuePair) {
    qp.modify(&QpModify::Sqd { event: false }).unwrap();
    to_rts(qp, QpOptions { local_ack_timeout: Some(MINIMAL_ACK_TIMEOUT), ..QpOptions::default() })
        .unwrap();
}

/// Posts one request, and gives the status of `node`'s next completion.
#[track_caller]
pub fn run(node: &Node, qp: &QueuePair, work: Work<'_>) -> CompletionStatus {
    qp.post(work).unwrap();
    node.completion().status
}

/// Posts requests of which the first finds no receive, and waits until it has drawn an RNR NAK and been sent again.
#[track_caller]
pub fn post_until_rnr(node: &Node, qp: &QueuePair, list: &[Work<'_>]) {
    let received = || node.counters().receive_packets.get();
    let before = received();
    qp.post_all(list).unwrap();
    eventually("two RNR NAKs have come", || received() >= before + 2);
}

/// The next completion of `cq`, which must be this request's and have this status.
#[track_caller]
pub fn expect_on(cq: &CompletionQueue, wr_id: u64, status: CompletionStatus) -> WorkCompletion {
    let completion = cq.wait(PATIENCE).unwrap().expect("no completion came");
    assert_eq!((completion.wr_id, completion.status), (wr_id, status));
    completion
}

#[track_caller]
pub fn expect_event(qp: &QueuePair, code: EventCode) {
    assert_eq!(qp.next_event(PATIENCE).map(|event| event.code), Some(code));
}

/// Posts `work`, whose ID is 1, between a good request and two more. It must fail with `status` even unsignaled,
/// after the good one has succeeded, and flush the rest of both queues.
#[track_caller]
pub fn assert_fails(node: &Node, qp: &QueuePair, work: Work<'_>, status: CompletionStatus) {
    assert_fails_after(node, qp, &[Work::write(0, &[], NOWHERE)], work, status);
}

/// Like [`assert_fails`], on a connection where no request can succeed.
#[track_caller]
pub fn assert_fails_first(node: &Node, qp: &QueuePair, work: Work<'_>, status: CompletionStatus) {
    assert_fails_after(node, qp, &[], work, status);
}

#[track_caller]
fn assert_fails_after(
    node: &Node,
    qp: &QueuePair,
    good: &[Work<'_>],
    work: Work<'_>,
    status: CompletionStatus,
) {
    const RECEIVE: u64 = 4;
    qp.post_recv(RECEIVE, &[]).unwrap();
    let rest = [work.unsignaled(), Work::send(2, &[]), Work::write(3, &[], NOWHERE).unsignaled()];
    post_together(qp, &[good, &rest].concat());
    let mut expected = vec![(0, Success); good.len()];
    expected.extend([(1, status), (2, WrFlushedErr), (3, WrFlushedErr), (RECEIVE, WrFlushedErr)]);
    let mut outcomes = Vec::new();
    while outcomes.len() < expected.len() {
        let completion = node.completion();
        outcomes.push((completion.wr_id, completion.status));
    }
    // Completions are ordered only within each of the two queues.
    outcomes.sort_by_key(|&(id, _)| id == RECEIVE);
    assert_eq!(outcomes, expected);
    assert_eq!((state(qp), node.cq.poll().unwrap()), (QpState::Error, None));
}

/// The eight bytes at `offset`, as an atomic operation sees them.
pub fn word(memory: &ibal::Buffer, offset: usize) -> u64 {
    u64::from_ne_bytes(memory.to_vec(offset..offset + 8).try_into().unwrap())
}

/// A new MR of `node` that holds `bytes` and allows everything.
pub fn region_of(node: &Node, bytes: &[u8]) -> ibal::MemoryRegion {
    let region = zeroed_region(node, bytes.len());
    region.write(0, bytes);
    region
}

pub fn zeroed_region(node: &Node, length: usize) -> ibal::MemoryRegion {
    node.pd.register(length, system_tests::ALL_ACCESS).unwrap()
}

pub fn is_zero(memory: &ibal::Buffer) -> bool {
    memory.to_vec(..).iter().all(|&byte| byte == 0)
}
