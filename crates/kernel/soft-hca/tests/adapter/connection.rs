//! QPs, and pairs of them that are connected.

use crate::rig::*;

/// The terms of a connection.
#[derive(Clone, Copy)]
pub struct Terms {
    pub psn: u32,
    pub mtu: Mtu,
    pub access: Access,
    pub pkey_index: u16,
    pub timeout: u8,
    pub retries: u8,
    pub rnr_retries: u8,
    pub init_depth: u8,
    pub resp_res: u8,
}

impl Default for Terms {
    /// The PSNs wrap almost at once.
    fn default() -> Self {
        let (psn, mtu, access) = (0xff_fffd, Mtu::Bytes256, ALL_RIGHTS);
        Self {
            psn,
            mtu,
            access,
            pkey_index: 0,
            timeout: 8,
            retries: 7,
            rnr_retries: 7,
            init_depth: 4,
            resp_res: 4,
        }
    }
}

pub struct Endpoint {
    pub qp: Owned<dyn Qp>,
    pub sends: Queue,
    pub receives: Queue,
    pub events: Events,
    pub port: PortNumber,
}

impl Endpoint {
    pub fn attr(&self) -> QpAttr {
        self.qp.query(passive(), None).unwrap()
    }

    pub fn state(&self) -> QpState {
        self.attr().state
    }

    pub fn modify(&self, change: QpModify) -> Result<()> {
        self.qp.modify(passive(), &change, None)
    }

    pub fn to_rts(&self, options: QpOptions) -> Result<()> {
        self.modify(QpModify::Rts(ToRts { options, ..ToRts::default() }))
    }

    /// The three transitions from RESET to RTS.
    pub fn transitions(&self, rtr: ToRtr, terms: &Terms) -> [QpModify; 3] {
        [
            QpModify::Init(ToInit {
                port: self.port,
                qkey: QKEY,
                pkey_index: terms.pkey_index,
                access: terms.access,
            }),
            QpModify::Rtr(ToRtr {
                rq_psn: terms.psn,
                resp_res: terms.resp_res,
                rnr_nak_timeout: 1,
                ..rtr
            }),
            QpModify::Rts(ToRts {
                sq_psn: terms.psn,
                retry_cnt: terms.retries,
                rnr_retry_cnt: terms.rnr_retries,
                local_ack_timeout: terms.timeout,
                init_depth: terms.init_depth,
                options: QpOptions::default(),
            }),
        ]
    }

    pub fn bring_up(&self, rtr: ToRtr, terms: &Terms) {
        self.transitions(rtr, terms).into_iter().for_each(|change| self.modify(change).unwrap());
    }

    pub fn connect(&self, route: AvAttr, peer: &Endpoint, terms: &Terms) {
        let primary_av = Some(AvAttr { path_mtu: terms.mtu.to_raw(), ..route });
        self.bring_up(ToRtr { dest_qp: peer.attr().number, primary_av, ..ToRtr::default() }, terms);
    }

    pub fn try_post(
        &self,
        wr_id: u64,
        operation: Operation,
        flags: SendFlags,
        payload: Payload<'_>,
    ) -> Result<()> {
        self.qp.post_send(&SendRequest { wr_id, operation, flags }, payload, None)
    }

    #[track_caller]
    pub fn post(&self, wr_id: u64, operation: Operation, segments: &[Segment]) {
        self.try_post(wr_id, operation, SendFlags::SIGNALED, Payload::Segments(segments)).unwrap();
    }

    /// Posts one request and waits for its end.
    #[track_caller]
    pub fn run(&self, operation: Operation, segments: &[Segment]) -> CompletionStatus {
        self.post(0, operation, segments);
        self.sends.next().status
    }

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
        self.qp
            .post_send(
                &SendRequest { wr_id, operation: SEND, flags: SendFlags::SIGNALED },
                payload,
                Some(destination),
            )
            .unwrap();
    }

    #[track_caller]
    pub fn receive(&self, wr_id: u64, segments: &[Segment]) {
        self.qp.post_recv(wr_id, segments).unwrap();
    }
}

pub fn connect(hosts: (&Host, &Host), ends: (&Endpoint, &Endpoint), terms: &Terms) {
    ends.0.connect(hosts.0.route_to(hosts.1), ends.1, terms);
    ends.1.connect(hosts.1.route_to(hosts.0), ends.0, terms);
}

/// Two connected QPs, on the first ports of two adapters. The fields are in the order of their destruction.
pub struct Pair {
    pub client: Endpoint,
    pub server: Endpoint,
    pub near: Host,
    pub far: Host,
    pub rig: Rig,
}

impl Pair {
    pub fn reliable() -> Self {
        Self::new(QpType::ReliableConnected, Terms::default())
    }

    pub fn reliable_on(terms: Terms) -> Self {
        Self::new(QpType::ReliableConnected, terms)
    }

    pub fn new(qp_type: QpType, terms: Terms) -> Self {
        let rig = Rig::new();
        let (near, far) = rig.hosts();
        let (client, server) = (near.qp(qp_type), far.qp(qp_type));
        connect((&near, &far), (&client, &server), &terms);
        Self { client, server, near, far, rig }
    }
}
