//! QPs that have CQs of their own.

use complib_kmode::host::passive;
use verbs::*;

use super::{ALL_ACCESS, Events, Host, Owned, Queue, qp_size};

/// The Q_Key of every datagram QP but QP1.
pub const QKEY: u32 = 0x1234_5678;
/// A send with no immediate data.
pub const SEND: Operation = Operation::Send { immediate: None };

/// A QP with its two CQs.
pub struct Endpoint {
    /// The QP.
    pub qp: Owned<dyn Qp>,
    /// Where its sends complete.
    pub sends: Queue,
    /// Where its receives complete.
    pub receives: Queue,
    /// The QP's events.
    pub events: Events,
    port: PortNumber,
}

impl Host {
    /// A QP of any size, in RESET.
    pub fn endpoint(&self, create: QpCreate, cq_size: u32) -> Endpoint {
        let (sends, receives, events) = (self.cq(cq_size), self.cq(cq_size), Events::default());
        let queues = QpQueues { send_cq: &*sends.0, recv_cq: &*receives.0, srq: None };
        let qp = self.create_qp(&create, queues, &events).unwrap();
        Endpoint { qp, sends, receives, events, port: self.port }
    }

    /// A QP of the ordinary size, in RESET.
    pub fn qp(&self, qp_type: QpType) -> Endpoint {
        self.endpoint(qp_size(qp_type), 1024)
    }

    /// A UD QP, QP0 or QP1, in RTS.
    pub fn datagram_qp(&self, qp_type: QpType) -> Endpoint {
        let endpoint = self.qp(qp_type);
        endpoint.bring_up(ToRtr::default());
        endpoint
    }
}

/// A new RC QP on each host, connected to each other. They give up on a silent peer after eight milliseconds.
pub fn connect(a: &Host, b: &Host) -> (Endpoint, Endpoint) {
    let ends = (a.qp(QpType::ReliableConnected), b.qp(QpType::ReliableConnected));
    for (end, peer, path) in [(&ends.0, &ends.1, a.path_to(b)), (&ends.1, &ends.0, b.path_to(a))] {
        end.bring_up(ToRtr {
            dest_qp: peer.number(),
            primary_av: Some(path),
            rnr_nak_timeout: 1,
            ..ToRtr::default()
        });
    }
    ends
}

impl Endpoint {
    /// The QP's number.
    pub fn number(&self) -> u32 {
        self.qp.query(passive(), None).unwrap().number
    }

    /// Takes the QP from RESET to RTS.
    pub fn bring_up(&self, rtr: ToRtr) {
        let init = ToInit { port: self.port, qkey: QKEY, pkey_index: 0, access: ALL_ACCESS };
        let rts =
            ToRts { retry_cnt: 7, rnr_retry_cnt: 7, local_ack_timeout: 8, ..ToRts::default() };
        for change in [QpModify::Init(init), QpModify::Rtr(rtr), QpModify::Rts(rts)] {
            self.qp.modify(passive(), &change, None).unwrap();
        }
    }

    /// Posts a signaled request to a connected QP.
    #[track_caller]
    pub fn post(&self, wr_id: u64, operation: Operation, segments: &[Segment]) {
        let request = SendRequest { wr_id, operation, flags: SendFlags::SIGNALED };
        self.qp.post_send(&request, Payload::Segments(segments), None).unwrap();
    }

    /// Posts one request, and waits for its status.
    #[track_caller]
    pub fn run(&self, operation: Operation, segments: &[Segment]) -> CompletionStatus {
        self.post(0, operation, segments);
        self.sends.next().status
    }

    /// Posts a signaled datagram to a QP number and Q_Key.
    #[track_caller]
    pub fn post_datagram(
        &self,
        wr_id: u64,
        av: &dyn Av,
        (remote_qp, remote_qkey): (u32, u32),
        payload: Payload<'_>,
    ) {
        let destination =
            Destination { av, target: DatagramTarget { remote_qp, remote_qkey, pkey_index: 0 } };
        let request = SendRequest { wr_id, operation: SEND, flags: SendFlags::SIGNALED };
        self.qp.post_send(&request, payload, Some(destination)).unwrap();
    }

    /// Posts a receive.
    #[track_caller]
    pub fn receive(&self, wr_id: u64, segments: &[Segment]) {
        self.qp.post_recv(wr_id, segments).unwrap();
    }
}
