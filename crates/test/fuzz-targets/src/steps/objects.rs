//! Creating, changing and destroying the objects of the verbs.

use host_rig::Process;
use ibal_abi::request::*;
use ibal_abi::{Request, raw};
use verbs::*;
use zerocopy::IntoBytes;

use super::Step;
use crate::client::{Client, DATA_SIZE};
use crate::input::Input;
use crate::seen::{BROADCAST, BROADCAST_LID, Kind, Port, QKEY, Seen};

/// The first sequence number of a connection, which wraps almost at once.
pub const PSN: u32 = 0xFF_FFFC;

pub const CREATIONS: &[Step] = &[
    |c, i| c.open_domain(i.pick(&[0, 0, 2])),
    |c, i| c.register(Access::from_bits_truncate(i.mostly(31))),
    |c, _| c.create_window(),
    |c, i| c.create_cq(i.mostly(4), i.pick(&[0, c.files.event])),
    |c, i| c.create_srq(i.mostly(4)),
    |c, i| c.create_av(&route(&c.seen, i)),
    |c, i| c.datagram_qp(c.seen.own_port(i)),
    |c, i| c.create_qp(QpType::from_raw(i.below(11).into())?, 0).map(drop),
    |c, i| {
        let qp_type = i.pick(&[QpType::ReliableConnected, QpType::UnreliableConnected]);
        c.connected_pair(qp_type, i.pick(&[0, c.seen.newest(Kind::Srq)]))
    },
    |c, i| {
        let (h_mr, h_pd) = (c.seen.draw(Kind::Mr, i), c.seen.draw(Kind::Pd, i));
        let (access_ctrl, vaddr) = (i.below(32).into(), c.seen.draw(Kind::Address, i));
        let region = verb!(c, RegShared { h_mr, h_pd, access_ctrl, vaddr })?;
        c.note_region(region.h_new_mr, region.lkey.get(), region.rkey.get())
    },
    |c, i| {
        let (h_pd, vaddr) = (c.seen.draw(Kind::Pd, i), c.seen.draw(Kind::Address, i));
        let (length, access_ctrl) = (i.mostly(4096).into(), i.below(32).into());
        let mr_create = raw::MrCreate { vaddr, length, access_ctrl, ..Default::default() };
        let region = verb!(c, RegShmid { h_pd, shmid: [i.byte(); 64], mr_create })?;
        c.note_region(region.h_mr, region.lkey.get(), region.rkey.get())
    },
    |c, i| c.attach(c.seen.draw(Kind::DatagramQp, i)),
    destroy,
    destroy,
    destroy,
];

pub const CHANGES: &[Step] = &[
    change_qp,
    change_qp,
    change_qp,
    |c, i| {
        let umv_buf = provider_data(c, i);
        match i.below(7) {
            0 => verb!(c, QueryQp { umv_buf, h_qp: c.seen.draw(Kind::Qp, i) }).map(drop),
            1 => verb!(c, QueryCq { umv_buf, h_cq: c.seen.draw(Kind::Cq, i) }).map(drop),
            2 => verb!(c, QueryAv { umv_buf, h_av: c.seen.draw(Kind::Av, i) }).map(drop),
            3 => verb!(c, QuerySrq { umv_buf, h_srq: c.seen.draw(Kind::Srq, i) }).map(drop),
            4 => verb!(c, QueryMw { umv_buf, h_mw: c.seen.draw(Kind::Mw, i) }).map(drop),
            5 => verb!(c, QueryMr { h_mr: c.seen.draw(Kind::Mr, i) }).map(drop),
            _ => {
                let (h_ca, byte_cnt) = (c.seen.draw(Kind::Ca, i), i.mostly(4096));
                verb!(c, QueryCa { umv_buf, h_ca, byte_cnt, p_ca_attr: c.scratch }).map(drop)
            }
        }
    },
    |c, i| {
        let (h_ca, port_num) = (c.seen.draw(Kind::Ca, i), 1 + i.below(2));
        verb!(c, ModifyCa { h_ca, port_num, ca_mod: 1 << i.below(32) }).map(drop)
    },
    |c, i| {
        let ci_op = raw::CiOp { buf_size: i.mostly(64), p_buf: c.scratch, ..Default::default() };
        let (umv_buf, h_ca) = (provider_data(c, i), c.seen.draw(Kind::Ca, i));
        verb!(c, CiCall { umv_buf, ci_op, h_ca }).map(drop)
    },
    |c, i| {
        let attr = (&route(&c.seen, i)).into();
        verb!(c, ModifyAv { h_av: c.seen.draw(Kind::Av, i), attr }).map(drop)
    },
    |c, i| {
        let size = i.below(16).into();
        verb!(c, ModifyCq { h_cq: c.seen.draw(Kind::Cq, i), size: i.mostly(size) }).map(drop)
    },
    |c, i| {
        let (max_wr, srq_limit) = (i.below(16).into(), i.below(8).into());
        let srq_attr = raw::SrqAttr { max_wr: i.mostly(max_wr), max_sge: 2, srq_limit };
        let (h_srq, srq_attr_mask) = (c.seen.draw(Kind::Srq, i), i.below(4).into());
        verb!(c, ModifySrq { h_srq, srq_attr_mask, srq_attr }).map(drop)
    },
    |c, i| {
        let mem_create = raw::MrCreate {
            vaddr: c.seen.draw(Kind::Address, i) + u64::from(i.mostly(0)),
            length: i.mostly(4096).into(),
            access_ctrl: i.below(32).into(),
            ..Default::default()
        };
        let (h_mr, h_pd) = (c.seen.draw(Kind::Mr, i), c.seen.draw(Kind::Pd, i));
        let keys = verb!(c, ModifyMr { h_mr, h_pd, mem_create, mem_mod_mask: i.below(8).into() })?;
        c.seen.note(Kind::RemoteKey, keys.rkey.get().into());
        c.note(Kind::Key, keys.lkey.get().into())
    },
];

/// One end of a connection.
#[derive(Clone, Copy)]
pub struct Link {
    pub route: AvAttr,
    pub remote_qp: u32,
    pub psn: u32,
    /// The reads that may be outstanding.
    pub depth: u8,
}

impl Link {
    pub fn new(from: Port, to: Port, remote_qp: u32) -> Self {
        let path_mtu = Mtu::Bytes256.to_raw();
        let route = AvAttr { path_mtu, ..AvAttr::new(from.number, to.lid) };
        Self { route, remote_qp, psn: PSN, depth: 2 }
    }

    /// The way from RESET to RTS. The timeouts are short enough to expire within a run.
    pub fn transitions(&self, qp_type: QpType) -> [QpModify; 3] {
        let Self { route, remote_qp: dest_qp, psn, depth } = *self;
        let connected = matches!(qp_type, QpType::ReliableConnected | QpType::UnreliableConnected);
        let qkey = if qp_type == QpType::Qp1 { iba::mad::GSI_QKEY } else { QKEY };
        let access = Access::all() - Access::NOT_CACHABLE;
        [
            QpModify::Init(ToInit { port: route.port, qkey, pkey_index: 0, access }),
            QpModify::Rtr(ToRtr {
                rq_psn: psn,
                dest_qp,
                primary_av: connected.then_some(route),
                resp_res: depth,
                rnr_nak_timeout: 6,
                ..ToRtr::default()
            }),
            QpModify::Rts(ToRts {
                sq_psn: psn,
                retry_cnt: 5,
                rnr_retry_cnt: 6,
                local_ack_timeout: 7,
                init_depth: depth,
                ..ToRts::default()
            }),
        ]
    }
}

impl Client {
    pub(super) fn note(&mut self, kind: Kind, value: u64) -> Option<()> {
        self.seen.note(kind, value);
        Some(())
    }

    /// Opens the adapter that has this port, and makes a domain.
    pub fn open_domain(&mut self, port: usize) -> Option<()> {
        let h_ca = verb!(self, OpenCa { guid: self.seen.ports[port].node_guid.into() })?.h_ca;
        self.seen.note(Kind::Ca, h_ca);
        let h_pd = verb!(self, AllocPd { h_ca })?.h_pd;
        self.note(Kind::Pd, h_pd)
    }

    pub fn register(&mut self, access: Access) -> Option<()> {
        let mem_create = raw::MrCreate {
            vaddr: self.data,
            length: DATA_SIZE.into(),
            access_ctrl: (access - Access::NOT_CACHABLE).bits(),
            ..Default::default()
        };
        let region = verb!(self, RegMr { h_pd: self.seen.newest(Kind::Pd), mem_create })?;
        self.note_region(region.h_mr, region.lkey.get(), region.rkey.get())
    }

    fn note_region(&mut self, h_mr: u64, lkey: u32, rkey: u32) -> Option<()> {
        self.seen.note(Kind::Mr, h_mr);
        self.seen.note(Kind::RemoteKey, rkey.into());
        self.note(Kind::Key, lkey.into())
    }

    pub(super) fn create_window(&mut self) -> Option<()> {
        let window = verb!(self, CreateMw { h_pd: self.seen.newest(Kind::Pd) })?;
        self.seen.note(Kind::WindowKey, window.rkey.get().into());
        self.note(Kind::Mw, window.h_mw)
    }

    pub(super) fn create_cq(&mut self, size: u32, h_wait_obj: u64) -> Option<()> {
        let h_ca = self.seen.newest(Kind::Ca);
        let h_cq = verb!(self, CreateCq { h_ca, h_wait_obj, size, ev_notify: 1 })?.h_cq;
        self.note(Kind::Cq, h_cq)
    }

    pub(super) fn create_srq(&mut self, max_wr: u32) -> Option<()> {
        let srq_attr = raw::SrqAttr { max_wr, max_sge: 3, srq_limit: 0 };
        let h_pd = self.seen.newest(Kind::Pd);
        let h_srq = verb!(self, CreateSrq { h_pd, srq_attr, ev_notify: 1 })?.h_srq;
        self.note(Kind::Srq, h_srq)
    }

    pub(super) fn create_av(&mut self, route: &AvAttr) -> Option<()> {
        let h_av =
            verb!(self, CreateAv { h_pd: self.seen.newest(Kind::Pd), attr: route.into() })?.h_av;
        self.note(Kind::Av, h_av)
    }

    /// Gives the handle and the number.
    pub fn create_qp(&mut self, qp_type: QpType, h_srq: u64) -> Option<(u64, u32)> {
        let (h_pd, h_cq) = (self.seen.newest(Kind::Pd), self.seen.newest(Kind::Cq));
        let qp_create = raw::QpCreate {
            qp_type: qp_type.to_raw(),
            sq_max_inline: 300,
            sq_depth: 16,
            rq_depth: 16,
            sq_sge: 3,
            rq_sge: 3,
            h_sq_cq: h_cq,
            h_rq_cq: h_cq,
            h_srq,
            ..Default::default()
        };
        let created = verb!(self, CreateQp { h_pd, qp_create, ev_notify: 1 })?;
        let number = created.attr.num.get();
        self.seen.note(Kind::QpNumber, number.into());
        Some((self.seen.note(Kind::Qp, created.h_qp), number))
    }

    pub(super) fn modify_qp(&mut self, h_qp: u64, modify_attr: raw::QpMod) -> Option<()> {
        verb!(self, ModifyQp { h_qp, modify_attr }).map(drop)
    }

    /// Takes a QP to RTS, and gives it some receives.
    pub fn bring_up(&mut self, h_qp: u64, qp_type: QpType, link: Link) -> Option<()> {
        for change in &link.transitions(qp_type) {
            self.modify_qp(h_qp, change.into())?;
        }
        // A QP with a shared queue refuses them.
        self.stock(h_qp);
        Some(())
    }

    pub(super) fn datagram_qp(&mut self, port: Port) -> Option<()> {
        let (h_qp, _) = self.create_qp(QpType::UnreliableDatagram, 0)?;
        self.seen.note(Kind::DatagramQp, h_qp);
        self.bring_up(h_qp, QpType::UnreliableDatagram, Link::new(port, port, 0))
    }

    pub(super) fn attach(&mut self, h_qp: u64) -> Option<()> {
        let attached =
            verb!(self, AttachMcast { h_qp, mgid: BROADCAST.0, mlid: BROADCAST_LID.into() })?;
        self.note(Kind::Attachment, attached.h_attach)
    }

    pub(super) fn connected_pair(&mut self, qp_type: QpType, h_srq: u64) -> Option<()> {
        let (near, far) = (self.seen.ports[0], self.seen.ports[1]);
        let (server, client) = (self.create_qp(qp_type, h_srq)?, self.create_qp(qp_type, 0)?);
        self.bring_up(server.0, qp_type, Link::new(far, near, client.1))?;
        self.bring_up(client.0, qp_type, Link::new(near, far, server.1))
    }
}

pub fn route(seen: &Seen, input: &mut Input) -> AvAttr {
    let (from, to) = (seen.own_port(input), seen.port(input));
    let (dlid, dest_gid) = input.pick(&[(to.lid, to.gid), (BROADCAST_LID, BROADCAST)]);
    let grh = input.any::<bool>().then_some(GlobalRoute { dest_gid, ..Default::default() });
    AvAttr { dlid, grh, ..Link::new(from, to, 0).route }
}

fn provider_data(c: &Client, i: &mut Input) -> raw::UmvBuf {
    let (input_size, output_size) = (i.mostly(0), i.mostly(0));
    let command = i.one_in(4).into();
    raw::UmvBuf { command, status: 0, input_size, output_size, p_inout_buf: c.scratch }
}

fn change_qp(c: &mut Client, i: &mut Input) -> Option<()> {
    let h_qp = c.seen.draw(Kind::Qp, i);
    qp_changes(&c.seen, i).iter().try_for_each(|change| c.modify_qp(h_qp, change.into()))
}

/// A few transitions, with a few of their optional attributes.
pub fn qp_changes(seen: &Seen, i: &mut Input) -> Vec<QpModify> {
    let remote_qp = seen.draw(Kind::QpNumber, i) as u32;
    let link = Link { route: route(seen, i), remote_qp, psn: i.mostly(PSN), depth: i.below(4) };
    let mut options = QpOptions::default();
    for _ in 0..i.below(3) {
        match i.below(10) {
            0 | 1 => {
                (options.alternate_av, options.apm_state) =
                    (Some(link.route), Some(ApmState::Rearm))
            }
            2 => options.apm_state = ApmState::from_raw(i.below(4).into()),
            3 => options.primary_av = Some(link.route),
            4 => options.primary_port = Some(link.route.port),
            5 => options.pkey_index = Some(i.mostly(1) as u16),
            6 => options.access = Some(Access::from_bits_truncate(i.below(32).into())),
            7 => (options.resp_res, options.init_depth) = (Some(i.below(20)), Some(link.depth)),
            8 => options.sq_depth = Some(i.mostly(4)),
            _ => options.rq_depth = Some(i.mostly(4)),
        }
    }
    let [init, rtr, rts] = link.transitions(QpType::ReliableConnected);
    let (QpModify::Rtr(rtr), QpModify::Rts(rts)) = (rtr, rts) else { unreachable!() };
    let (rtr, rts) =
        (QpModify::Rtr(ToRtr { options, ..rtr }), QpModify::Rts(ToRts { options, ..rts }));
    let drain = QpModify::Sqd { event: i.any() };
    i.pick::<&[QpModify]>(&[
        &[rts],
        &[rts],
        &[drain],
        &[drain, rts],
        &[QpModify::Reset, init, rtr, rts],
        &[QpModify::Reset, init, rtr],
        &[QpModify::Error],
    ])
    .to_vec()
}

fn destroy(c: &mut Client, i: &mut Input) -> Option<()> {
    fn end<R: Request<Output = StatusOut>>(
        c: &mut Client,
        i: &mut Input,
        kind: Kind,
    ) -> Option<()> {
        c.long_verb::<R>(c.seen.draw(kind, i).as_bytes(), 0).map(drop)
    }
    match i.below(32) {
        0..6 => end::<DestroyQp>(c, i, Kind::Qp),
        6..8 => end::<DestroyQp>(c, i, Kind::Alias),
        8..11 => end::<DestroyAv>(c, i, Kind::Av),
        11..14 => end::<DestroySrq>(c, i, Kind::Srq),
        14..17 => end::<DestroyMw>(c, i, Kind::Mw),
        17..20 => end::<DeregMr>(c, i, Kind::Mr),
        20..22 => end::<DetachMcast>(c, i, Kind::Attachment),
        22..25 => end::<DeregMadSvc>(c, i, Kind::Service),
        25 => end::<DeregMadPool>(c, i, Kind::Pool),
        26 | 27 => end::<DestroyCq>(c, i, Kind::Cq),
        28 => end::<DeallocPd>(c, i, Kind::Pd),
        29 => end::<DeallocPd>(c, i, Kind::AliasPd),
        30 => end::<CloseCa>(c, i, Kind::Ca),
        _ => {
            c.process.close(Process::MAIN + u64::from(i.below(8)));
            Some(())
        }
    }
}
