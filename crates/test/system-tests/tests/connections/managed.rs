//! The ioctls of managed connections, against a peer that takes WinOFED's steps one at a time.

use ibal::cm::RejectReason;
use ibal::diagnostics::ObjectType;
use ibal::mad::cm::{Drep, Dreq, Lap, Message, Rep, Req, Rtu};
use ibal::mad::sa::Selected;
use ibal::{Access, QpState, Status};
use ibal_abi::request::*;
use ibal_abi::{HasStatus, Request, ntstatus, raw};
use system_tests::{Waiting, eventually};
use testbed::Pnp;

use crate::raw_pair::{Pair, SLOW, Side, filled};
use crate::{SERVICE, two_adapters};

/// About 4 ms, as an exponent.
const HASTY: u8 = 10;

impl Side {
    fn start<R: Request>(&self, input: &R::Input) -> Waiting<R> {
        self.client.start(self.client.cm, input)
    }

    fn on<R: Request<Input = Cid>>(&self) -> Waiting<R> {
        self.start(&Cid { cid: self.cid })
    }

    fn accept(&self) -> Waiting<CepAccept> {
        let (h_qp, cid, pdata) = (self.h_qp, self.cid, filled(b'p'));
        self.start(&CepAcceptIn { h_qp, cid, pdata_len: 196, pdata, ..Default::default() })
    }

    fn destroy(&self) {
        self.client.call::<DestroyCep>(&Cid { cid: self.cid }).unwrap();
    }

    fn qp_state(&self) -> QpState {
        let input = QueryQpIn { h_qp: self.h_qp, ..Default::default() };
        QpState::from_raw(self.verb::<QueryQp>(&input).unwrap().attr.state).unwrap()
    }

    #[track_caller]
    fn rejection(&self) -> RejectReason {
        match Message::of(&self.event().mad_buf) {
            Some(Message::Rej(rej)) => rej.reason,
            other => panic!("{other:?}"),
        }
    }

    /// Takes the REQ of this listen, which goes on as the request's endpoint.
    fn take_req(&mut self) {
        let cid = self.expect::<Req>(b'q').new_cid;
        self.destroy();
        self.cid = cid;
    }

    fn send_rep(&self) {
        self.modify(self.verb::<CepPreRep>(&self.rep()));
        self.start_qp();
        self.call::<CepSendRep>().unwrap();
    }
}

impl Pair {
    fn connect_input(&self) -> CepConnectIn {
        CepConnectIn {
            h_qp: self.active.h_qp,
            svc_id: SERVICE.into(),
            primary_path: self.paths[0],
            access_ctrl: Access::LOCAL_WRITE.bits(),
            remote_resp_timeout: SLOW,
            local_resp_timeout: SLOW,
            pdata_len: 92,
            pdata: filled(b'q'),
            ..Default::default()
        }
    }

    /// Starts a connect, whose REQ the passive side fetches. The active side has no other endpoint.
    fn connect(&mut self) -> Waiting<CepConnect> {
        self.connect_with(self.connect_input())
    }

    fn connect_with(&mut self, input: CepConnectIn) -> Waiting<CepConnect> {
        self.active.destroy();
        self.passive.listen().unwrap();
        let connect = self.active.start(&input);
        self.passive.take_req();
        connect
    }

    /// A pair whose active side is managed, and sends each message 16 times with this timeout.
    fn connected(mut self, remote_resp_timeout: u8) -> Self {
        let input =
            CepConnectIn { remote_resp_timeout, max_cm_retries: 15, ..self.connect_input() };
        let connect = self.connect_with(input);
        self.passive.send_rep();
        self.active.cid = connect.finish().unwrap().cid;
        self.passive.expect::<Rtu>(0);
        self
    }

    fn load_path(&self) -> Waiting<CepLoadPath> {
        let (cid, alt_path) = (self.active.cid, self.paths[1]);
        self.active.start(&CepLoadPathIn { cid, alt_path, ..Default::default() })
    }

    /// Shortens the paths' round trip, which every timeout includes.
    fn nearby(mut self) -> Self {
        for path in &mut self.paths {
            path.packet_life = Selected(HASTY);
        }
        self
    }
}

#[track_caller]
fn outcome<R: Request<Output = CepOutcomeOut>>(request: &Waiting<R>) -> Result<CepOutcome, Status> {
    let output = request.finish().unwrap();
    output.status().map(|()| CepOutcome::from_raw(output.outcome).unwrap())
}

#[test]
fn a_connect_pends_until_the_rep_and_the_driver_then_answers_the_peer() {
    let bed = two_adapters();
    let mut pair = Pair::new(&bed);
    let connect = pair.connect();
    let Pair { mut active, passive, .. } = pair;
    let cm_mra = raw::CmMra { svc_timeout: SLOW, ..Default::default() };
    passive.verb::<CepMra>(&CepMraIn { cid: passive.cid, cm_mra, ..Default::default() }).unwrap();
    assert!(connect.stays_pending());
    assert_eq!(active.qp_state(), QpState::Init);

    passive.send_rep();
    let output = connect.finish().unwrap();
    assert_eq!(
        (outcome(&connect), output.private_data()),
        (Ok(CepOutcome::Done), Some(&[b'p'; 196][..]))
    );
    assert_eq!(active.qp_state(), QpState::Rts);
    passive.expect::<Rtu>(0);

    active.cid = output.cid;
    assert_eq!(active.call::<CepPoll>().err(), Some(Status::InvalidState));
    let waits = [(); 2].map(|()| active.on::<CepWaitEnd>());
    assert!(waits[0].stays_pending());
    passive.verb::<CepDreq>(&CepDreqIn { cid: passive.cid, ..Default::default() }).unwrap();
    passive.expect::<Drep>(0);
    assert_eq!(active.qp_state(), QpState::Error);
    for wait in waits.iter().chain([&active.on()]) {
        assert_eq!(outcome(wait), Ok(CepOutcome::Disconnected));
    }
}

#[test]
fn a_cancelled_connect_rejects_the_rep_and_leaves_no_endpoint() {
    let bed = two_adapters();
    let mut pair = Pair::new(&bed);
    let connect = pair.connect();
    connect.pending.cancel();
    assert_eq!(connect.finish().err(), Some(ntstatus::CANCELLED));
    pair.passive.send_rep();
    assert_eq!(pair.passive.rejection(), RejectReason::CONSUMER);
    assert_eq!(pair.active.qp_state(), QpState::Error);
    eventually("only the peer has an endpoint", || bed.count(ObjectType::Endpoint) == 1);
}

#[test]
fn a_connect_that_is_cancelled_as_the_rep_comes_either_connects_or_leaves_nothing() {
    let bed = two_adapters();
    for _ in 0..20 {
        let mut pair = Pair::new(&bed);
        let connect = pair.connect();
        pair.passive.send_rep();
        connect.pending.cancel();
        let (endpoints, state) = match connect.finish() {
            Ok(_) => (2, QpState::Rts),
            Err(ntstatus::CANCELLED) => (1, QpState::Error),
            Err(status) => panic!("{status:#x}"),
        };
        eventually("the attempt is settled", || bed.count(ObjectType::Endpoint) == endpoints);
        assert_eq!(pair.active.qp_state(), state);
        pair.active.client.process.exit();
        pair.passive.client.process.exit();
    }
}

#[test]
fn a_connect_ends_with_its_qp_its_adapter_or_its_process() {
    let bed = two_adapters();
    let mut pair = Pair::new(&bed);
    let connect = pair.connect();
    pair.active.client.end::<DestroyQp>(pair.active.h_qp).unwrap();
    assert_eq!(connect.finish().unwrap().rej_status, RejectReason::NO_QP);
    assert_eq!(pair.passive.rejection(), RejectReason::TIMEOUT);
    assert_eq!(bed.count(ObjectType::Endpoint), 1);

    let mut pair = Pair::new(&bed);
    let connect = pair.connect();
    pair.active.client.process.exit();
    assert_eq!(connect.finish().err(), Some(ntstatus::CANCELLED));
    assert_eq!(pair.passive.rejection(), RejectReason::TIMEOUT);

    let mut pair = Pair::new(&bed);
    let connect = pair.connect();
    assert!(bed.pnp(Pnp::SurpriseRemove).is_success());
    assert_eq!(outcome(&connect), Ok(CepOutcome::Rejected));
}

#[test]
fn a_connect_with_a_bad_argument_fails_and_leaves_the_qp_alone() {
    let bed = two_adapters();
    let pair = Pair::new(&bed);
    let good = pair.connect_input();
    for (input, status) in [
        (CepConnectIn { h_qp: 0, ..good }, Status::InvalidQpHandle),
        (CepConnectIn { flags: 4, ..good }, Status::InvalidParameter),
        (CepConnectIn { access_ctrl: 1 << 30, ..good }, Status::InvalidPermission),
        (CepConnectIn { pdata_len: 93, ..good }, Status::InvalidSetting),
        (CepConnectIn { flags: CepConnectIn::HAS_ALT_PATH, ..good }, Status::InvalidSetting),
    ] {
        assert_eq!(outcome(&pair.active.start::<CepConnect>(&input)), Err(status));
        assert_eq!((pair.active.qp_state(), bed.count(ObjectType::Endpoint)), (QpState::Reset, 2));
    }
}

#[test]
fn an_accept_pends_until_the_rtu_and_can_be_made_once() {
    let bed = two_adapters();
    let Pair { active, passive, .. } = Pair::at(&bed, "REQ_SENT, REQ_RCVD");
    let accept = passive.accept();
    active.expect::<Rep>(b'p');
    assert_eq!(passive.qp_state(), QpState::Rts);
    assert_eq!(outcome(&passive.accept()), Err(Status::InvalidState));
    assert_eq!(outcome(&passive.on::<CepDisconnect>()), Err(Status::InvalidState));
    assert!(accept.stays_pending());
    active.start_qp();
    active.verb::<CepRtu>(&CepDataIn { cid: active.cid, ..Default::default() }).unwrap();
    assert_eq!(outcome(&accept), Ok(CepOutcome::Done));

    let disconnect = passive.on::<CepDisconnect>();
    active.expect::<Dreq>(0);
    assert!(disconnect.stays_pending());
    active.verb::<CepDrep>(&CepDataIn { cid: active.cid, ..Default::default() }).unwrap();
    assert_eq!(outcome(&disconnect), Ok(CepOutcome::Disconnected));
    assert_eq!(passive.qp_state(), QpState::Error);
}

#[test]
fn an_accept_whose_client_stays_silent_times_out() {
    let bed = two_adapters();
    let Pair { active, mut passive, paths } = Pair::new(&bed).nearby();
    passive.listen().unwrap();
    let mut req = active.req(paths);
    (req.cm_req.local_resp_timeout, req.cm_req.max_cm_retries) = (HASTY, 1);
    active.modify(active.verb::<CepPreReq>(&req));
    active.call::<CepSendReq>().unwrap();
    passive.take_req();
    assert_eq!(outcome(&passive.accept()), Ok(CepOutcome::TimedOut));
    assert_eq!(passive.qp_state(), QpState::Error);
}

#[test]
fn an_accept_reports_a_request_that_was_withdrawn_and_rejects_one_that_it_cannot_answer() {
    let bed = two_adapters();
    let Pair { active, passive, .. } = Pair::at(&bed, "REQ_SENT, REQ_RCVD");
    active.destroy();
    passive.await_event();
    assert_eq!(passive.accept().finish().unwrap().rej_status, RejectReason::TIMEOUT);
    assert_eq!(passive.qp_state(), QpState::Reset);

    let Pair { active, mut passive, .. } = Pair::at(&bed, "REQ_SENT, REQ_RCVD");
    passive.h_qp = 0;
    assert_eq!(outcome(&passive.accept()), Err(Status::InvalidQpHandle));
    assert_eq!(active.rejection(), RejectReason::NO_QP);
}

#[test]
fn destroying_an_endpoint_cancels_its_requests_and_flushes_its_qp() {
    let bed = two_adapters();
    let Pair { active, passive, .. } = Pair::at(&bed, "REQ_SENT, REQ_RCVD");
    let (accept, wait) = (passive.accept(), passive.on::<CepWaitEnd>());
    passive.destroy();
    assert_eq!([accept.finish().err(), wait.finish().err()], [Some(ntstatus::CANCELLED); 2]);
    assert_eq!(passive.qp_state(), QpState::Error);
    active.expect::<Rep>(b'p');
    assert_eq!(active.rejection(), RejectReason::TIMEOUT);
    assert_eq!(outcome(&passive.on::<CepWaitEnd>()), Err(Status::InvalidHandle));
}

#[test]
fn an_endpoint_that_its_process_has_connected_is_not_taken_over() {
    let bed = two_adapters();
    let Pair { active, passive, .. } = Pair::at(&bed, "ESTABLISHED");
    assert_eq!(outcome(&passive.accept()), Err(Status::InvalidState));
    assert_eq!(outcome(&passive.on::<CepDisconnect>()), Err(Status::InvalidState));
    assert_eq!(passive.qp_state(), QpState::Rts);
    active.destroy();
    passive.expect::<Dreq>(0);
}

#[test]
fn one_path_is_proposed_at_a_time_until_its_answer_its_timeout_or_the_end() {
    let bed = two_adapters();
    let pair = Pair::new(&bed).nearby().connected(15);
    assert_eq!(outcome(&pair.load_path()), Ok(CepOutcome::TimedOut));
    pair.passive.expect::<Lap>(0);
    assert_eq!(pair.active.qp_state(), QpState::Rts);

    let pair = Pair::new(&bed).connected(SLOW);
    let load = pair.load_path();
    assert_eq!(outcome(&pair.load_path()), Err(Status::InvalidState));
    pair.passive.destroy();
    assert_eq!(outcome(&load), Ok(CepOutcome::Disconnected));
}

#[test]
fn the_requests_that_wait_for_an_end_are_limited_and_cancelled_ones_do_not_count() {
    let bed = two_adapters();
    let Pair { active, passive, .. } = Pair::new(&bed).connected(SLOW);
    let mut waits = Vec::from_iter((0..256).map(|_| active.on::<CepWaitEnd>()));
    assert_eq!(outcome(&active.on::<CepWaitEnd>()), Err(Status::InsufficientResources));
    waits[0].pending.cancel();
    assert_eq!(waits[0].finish().err(), Some(ntstatus::CANCELLED));
    waits[0] = active.on();
    passive.destroy();
    assert!(waits.iter().all(|wait| outcome(wait) == Ok(CepOutcome::Disconnected)));
}

impl Side {
    /// What `CEP_QUERY` says of the handshake and of the end.
    fn progress(&self) -> [CepOutcome; 2] {
        let output = self.call::<CepQuery>().unwrap();
        [output.handshake, output.end].map(|it| CepOutcome::from_raw(it.outcome).unwrap())
    }
}

#[test]
fn a_connect_that_does_not_wait_is_announced_and_can_be_queried() {
    use CepOutcome::{Disconnected, Done, NotYet};
    let bed = two_adapters();
    let mut pair = Pair::new(&bed);
    let connect =
        pair.connect_with(CepConnectIn { flags: CepConnectIn::NO_WAIT, ..pair.connect_input() });
    let Pair { mut active, passive, .. } = pair;
    active.cid = connect.finish().unwrap().cid;
    assert_eq!((outcome(&connect), active.progress()), (Ok(NotYet), [NotYet; 2]));
    assert_eq!(active.call::<CepHoldSends>().err(), Some(Status::InvalidState));
    assert_eq!(passive.call::<CepQuery>().err(), Some(Status::InvalidState));

    let announced = || active.start::<CepWaitAny>(&()).finish().unwrap().cid;
    passive.send_rep();
    assert_eq!((announced(), active.progress()), (active.cid, [Done, NotYet]));
    passive.expect::<Rtu>(0);
    passive.destroy();
    assert_eq!((announced(), active.progress()), (active.cid, [Done, Disconnected]));
    let handshake = active.call::<CepQuery>().unwrap().handshake;
    assert_eq!(handshake.private_data(), Some(&[b'p'; 196][..]));
    active.destroy();
    assert_eq!(active.call::<CepQuery>().err(), Some(Status::InvalidHandle));
}
