//! Two processes that connect with raw ioctls, in the order that the original `ibal.dll` sends them.

use ibal::mad::Attribute;
use ibal::mad::cm::{Apr, Drep, Dreq, Lap, Mra, Rep, Req, Rtu};
use ibal::mad::sa::PathRecord;
use ibal::{QpType, Status};
use ibal_abi::request::*;
use ibal_abi::{HasStatus, Request, raw};
use system_tests::{Bed, Client};
use zerocopy::IntoBytes;

use crate::{SERVICE, path};

/// A kernel address. The driver may only test a pointer against 0.
pub const POINTER: u64 = 0xFFFF_8000_0000_1000;
/// A minute, as an exponent, so that nothing is repeated.
pub const SLOW: u8 = 24;

/// A process with an RC queue pair and an endpoint.
pub struct Side {
    pub client: Client,
    pub h_qp: u64,
    pub qp: u32,
    pub cid: u32,
}

/// Data that fills a message.
pub fn filled<const N: usize>(letter: u8) -> [u8; N] {
    [letter; N]
}

impl Side {
    pub fn new(bed: &Bed, adapter: usize) -> Self {
        let mut client = bed.client();
        client.adapters.swap(0, adapter);
        let created = client
            .verb::<CreateQp>(&client.objects().qp_request(QpType::ReliableConnected))
            .unwrap();
        let cid = client.verb::<CreateCep>(&()).unwrap().cid;
        Self { client, h_qp: created.h_qp, qp: created.attr.num.get(), cid }
    }

    /// As [`Client::verb`], without its search for leaks, which random IDs and PSNs would now and then set off.
    #[track_caller]
    pub fn verb<R: Request<Output: HasStatus>>(
        &self,
        input: &R::Input,
    ) -> Result<R::Output, Status> {
        let (client, mut output) = (&self.client, R::Output::default());
        let done =
            client.process.ioctl(client.main, R::CODE, input.as_bytes(), output.as_mut_bytes());
        assert!(
            done.status.is_success() && done.returned == size_of_val(&output),
            "{}: {done:?}",
            R::NAME
        );
        output.status().map(|()| output)
    }

    #[track_caller]
    pub fn call<R: Request<Input = Cid, Output: HasStatus>>(&self) -> Result<R::Output, Status> {
        self.verb::<R>(&Cid { cid: self.cid })
    }

    #[track_caller]
    pub fn modify(&self, output: Result<QpModOut, Status>) {
        let (h_qp, modify_attr) = (self.h_qp, output.unwrap().qp_mod);
        self.verb::<ModifyQp>(&ModifyQpIn { h_qp, modify_attr, ..Default::default() }).unwrap();
    }

    #[track_caller]
    pub fn await_event(&self) {
        self.client.start::<CepGetEvent>(self.client.cm, &Cid { cid: self.cid }).finish().unwrap();
    }

    /// The next event.
    #[track_caller]
    pub fn event(&self) -> CepPollOut {
        loop {
            self.await_event();
            match self.call::<CepPoll>() {
                Err(Status::NotDone) => {}
                event => return event.unwrap(),
            }
        }
    }

    /// The next event, which must be an `M` whose private data is all `letter`.
    #[track_caller]
    pub fn expect<M: Attribute>(&self, letter: u8) -> CepPollOut {
        let event = self.event();
        assert_eq!((event.mad_buf.header.attribute_id.get(), event.element.status), (M::ID, 0));
        let data = ibal::mad::cm::Message::of(&event.mad_buf).unwrap().private_data();
        assert!(data.iter().all(|byte| *byte == letter), "{data:?}");
        event
    }

    pub fn listen(&self) -> Result<StatusOut, Status> {
        let cep_listen = raw::CepListen { svc_id: SERVICE.into(), ..Default::default() };
        self.verb::<CepListen>(&CepListenIn { cid: self.cid, cep_listen, ..Default::default() })
    }

    /// A REQ in which no two numbers are the same.
    pub fn req(&self, paths: [PathRecord; 2]) -> CepPreReqIn {
        let cm_req = raw::CmReq {
            svc_id: SERVICE.into(),
            max_cm_retries: 13,
            p_req_pdata: POINTER,
            req_length: 92,
            h_qp: self.h_qp,
            resp_res: 3,
            init_depth: 9,
            remote_resp_timeout: SLOW,
            flow_ctrl: 1,
            local_resp_timeout: SLOW + 1,
            rnr_nak_timeout: 12,
            rnr_retry_cnt: 5,
            retry_cnt: 6,
            p_primary_path: POINTER,
            p_alt_path: POINTER,
            ..Default::default()
        };
        CepPreReqIn { cid: self.cid, cm_req, paths, pdata: filled(b'q'), ..Default::default() }
    }

    pub fn rep(&self) -> CepPreRepIn {
        let cm_rep = raw::CmRep {
            p_rep_pdata: POINTER,
            rep_length: 196,
            h_qp: self.h_qp,
            init_depth: 2,
            flow_ctrl: 1,
            rnr_nak_timeout: 12,
            rnr_retry_cnt: 4,
            ..Default::default()
        };
        CepPreRepIn { cid: self.cid, cm_rep, pdata: filled(b'p'), ..Default::default() }
    }

    pub fn start_qp(&self) {
        self.modify(self.call::<CepGetRtr>());
        self.modify(self.call::<CepGetRts>());
    }

    fn delay(&self, peer: &Self) {
        let cm_mra = raw::CmMra { svc_timeout: SLOW, mra_length: 222, ..Default::default() };
        let input = CepMraIn { cid: self.cid, cm_mra, pdata: filled(b'm'), ..Default::default() };
        self.verb::<CepMra>(&input).unwrap();
        peer.expect::<Mra>(b'm');
    }

    fn data(&self, letter: u8) -> CepDataIn {
        CepDataIn { cid: self.cid, pdata_len: 224, pdata: filled(letter), ..Default::default() }
    }
}

/// The active side on the first adapter, and the passive side on the second.
pub struct Pair {
    pub active: Side,
    pub passive: Side,
    pub paths: [PathRecord; 2],
}

/// One step of a connection's life, with the states that it leaves the active and the passive side in.
pub type Step = (&'static str, fn(&mut Pair));

pub const LIFE: [Step; 14] = [
    ("IDLE, LISTEN", |pair| _ = pair.passive.listen().unwrap()),
    ("PRE_REQ, LISTEN", |Pair { active, paths, .. }| {
        active.modify(active.verb::<CepPreReq>(&active.req(*paths)))
    }),
    ("REQ_SENT, in the backlog", |Pair { active, passive, .. }| {
        active.call::<CepSendReq>().unwrap();
        passive.await_event();
    }),
    ("REQ_SENT, REQ_RCVD", |Pair { passive, .. }| {
        let listen = passive.cid;
        passive.cid = passive.expect::<Req>(b'q').new_cid;
        passive.client.call::<DestroyCep>(&Cid { cid: listen }).unwrap();
    }),
    ("REQ_MRA_RCVD, REQ_MRA_SENT", |pair| pair.passive.delay(&pair.active)),
    ("REQ_MRA_RCVD, a REP prepared", |Pair { passive, .. }| {
        passive.modify(passive.verb::<CepPreRep>(&passive.rep()));
        passive.start_qp();
    }),
    ("REP_RCVD, REP_SENT", |Pair { active, passive, .. }| {
        passive.call::<CepSendRep>().unwrap();
        active.expect::<Rep>(b'p');
    }),
    ("REP_MRA_SENT, REP_MRA_RCVD", |pair| pair.active.delay(&pair.passive)),
    ("ESTABLISHED", |Pair { active, passive, .. }| {
        active.start_qp();
        active.verb::<CepRtu>(&active.data(b'u')).unwrap();
        passive.expect::<Rtu>(b'u');
    }),
    ("LAP_SENT, LAP_RCVD", |Pair { active, passive, paths }| {
        let cm_lap = raw::CmLap {
            p_lap_pdata: POINTER,
            lap_length: 168,
            h_qp: active.h_qp,
            ..Default::default()
        };
        let (cid, alt_path, pdata) = (active.cid, paths[1], filled(b'l'));
        active
            .verb::<CepLap>(&CepLapIn { cid, cm_lap, alt_path, pdata, ..Default::default() })
            .unwrap();
        passive.expect::<Lap>(b'l');
    }),
    ("LAP_MRA_RCVD, LAP_MRA_SENT", |pair| pair.passive.delay(&pair.active)),
    ("ESTABLISHED, with a new path", |Pair { active, passive, .. }| {
        let cm_apr = raw::CmApr {
            p_apr_pdata: POINTER,
            apr_length: 148,
            h_qp: passive.h_qp,
            ..Default::default()
        };
        let input =
            CepPreAprIn { cid: passive.cid, cm_apr, pdata: filled(b'a'), ..Default::default() };
        passive.modify(passive.verb::<CepPreApr>(&input));
        passive.call::<CepSendApr>().unwrap();
        active.expect::<Apr>(b'a');
        active.modify(active.call::<CepGetRts>());
    }),
    ("DREQ_SENT, DREQ_RCVD", |Pair { active, passive, .. }| {
        let input = CepDreqIn {
            cid: active.cid,
            pdata_len: 220,
            pdata: filled(b'd'),
            ..Default::default()
        };
        active.verb::<CepDreq>(&input).unwrap();
        passive.expect::<Dreq>(b'd');
    }),
    ("TIMEWAIT", |Pair { active, passive, .. }| {
        passive.verb::<CepDrep>(&passive.data(b'e')).unwrap();
        active.expect::<Drep>(b'e');
    }),
];

impl Pair {
    pub fn new(bed: &Bed) -> Self {
        let (a, b) = bed.nodes();
        let paths = [1, 2].map(|port| path(&a, &b, port));
        Self { active: Side::new(bed, 0), passive: Side::new(bed, 1), paths }
    }

    /// A pair that has lived up to the step with this name.
    pub fn at(bed: &Bed, name: &str) -> Self {
        let mut pair = Self::new(bed);
        let last = LIFE.iter().position(|step| step.0 == name).unwrap();
        LIFE[..=last].iter().for_each(|(_, step)| step(&mut pair));
        pair
    }
}
