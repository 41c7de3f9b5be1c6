//! The policy of a connection: which of the QP's transitions go with which message.
//!
//! A [`Connector`] is to an [`Endpoint`] what Linux's `rdma_cm` is to `ib_cm`. A front end decides when each step
//! is taken and whom it tells, and never modifies the QP itself.
//!
//! | Step | Call | The QP |
//! |---|---|---|
//! | Send the REQ | [`connect`](Connector::connect) | INIT |
//! | Answer the REQ | [`accept`](Connector::accept) | INIT, RTR, RTS |
//! | Answer the REP | [`establish`](Connector::establish) | RTR, RTS |
//! | Go on before the RTU | [`hold_sends`](Connector::hold_sends), and [`release_sends`](Connector::release_sends) after it | SQD, RTS |
//! | Refuse either | [`reject`](Connector::reject) | ERROR |
//! | Give up before RTR | [`release`](Connector::release) | Stays in INIT |
//! | Answer a LAP | [`answer_lap`](Connector::answer_lap) | Gets the alternate path |
//! | Take an event | [`apply`](Connector::apply) | ERROR if the connection is over. Gets the path that an APR accepts |
//! | Agree to whatever an event asks | [`agree`](Connector::agree) | As for that answer. ERROR for a DREQ |
//!
//! An MRA, a LAP and a DREQ leave the QP alone, so they are sent on the [`endpoint`](Connector::endpoint), at any
//! IRQL. So are a REJ and a DREP by a caller that cannot wait, which then owes a [`flush`](Connector::flush).

use core::time::Duration;

use complib_kmode::Passive;
use complib_kmode::mem::Arc;
use complib_kmode::sync::SpinLock;
use iba::mad::cm::{
    Apr, Drep, Dreq, Lap, Message, Mra, PathStatus, Rej, RejectReason, Rep, RepParam, ReqParam, Rtu,
};
use verbs::{Access, QpModify, QpState, Result, Status, ToInit, ToRts};

use super::qp::QpEventHook;
use super::{Endpoint, Event, LocalQp, State};
use crate::object::{Held, Ref};
use crate::resource::Qp;

/// How a QP gets to INIT, and what its peer may then do. One that is in INIT already keeps its receives.
#[derive(Clone, Copy)]
pub enum QpInit {
    /// The QP gets these rights. It has to be in RESET, INIT or ERROR.
    Strict(Access),
    /// WinOFED's way: a QP in INIT keeps its rights, and one in any other state is reset and gets these.
    Forced(Access),
}

/// What the owner changes on the QP's way to RTR.
#[derive(Clone, Copy, Default)]
pub struct RtrChanges {
    /// What the peer may do.
    pub access: Option<Access>,
    /// The depth of the send queue.
    pub sq_depth: Option<u32>,
    /// The depth of the receive queue.
    pub rq_depth: Option<u32>,
}

/// The choices of [`Connector::accept`].
#[derive(Clone, Copy)]
pub struct Accept<'a> {
    /// The REP.
    pub param: RepParam<'a>,
    /// The QP's move to INIT.
    pub init: QpInit,
    /// Its move to RTR.
    pub changes: RtrChanges,
    /// What the peer is told if no REP can be made of the QP and `param`. For a later failure it is `NO_QP`.
    pub refusal: RejectReason,
    /// The longest wait for the RTU, and for a DREP. Otherwise the client's timeouts hold, which can be 39 hours.
    pub patience: Option<Duration>,
}

/// What an [`Event`] means for a connection, once the QP has been through what follows from it.
#[derive(Clone, Copy)]
pub enum CmEvent<'a> {
    /// The REP, which is to be answered.
    ConnectResponse(&'a Rep),
    /// The RTU.
    Established(&'a Rtu),
    /// The peer needs more time.
    Delayed(&'a Mra),
    /// The connection is over. The REJ may have been made up here.
    Rejected(&'a Rej),
    /// The connection is over, since the REQ or REP got no answer.
    Unreachable,
    /// A LAP, which is to be answered.
    PathProposed(&'a Lap),
    /// The peer has accepted the LAP's path, and this came of loading it into the QP.
    PathAccepted(&'a Apr, Result<()>),
    /// The peer has refused the LAP's path.
    PathRefused(&'a Apr),
    /// The LAP got no answer. The connection goes on.
    PathTimedOut,
    /// A DREQ, which is to be answered.
    DisconnectRequested(&'a Dreq),
    /// The connection is over, with the DREP unless the DREQ got no answer.
    Disconnected(Option<&'a Drep>),
}

/// An endpoint, and the QP that it takes through its states.
///
/// A QP obeys only the connector that last took it to INIT, until that one flushes it. So the late end of one
/// connection cannot disturb the QP's next.
pub struct Connector {
    endpoint: Ref<Endpoint>,
    qp: SpinLock<Option<(Ref<Qp>, Arc<QpEventHook>)>>,
}

impl Connector {
    /// Takes over an endpoint that is idle, or has a REQ to answer.
    pub fn new(endpoint: Ref<Endpoint>) -> Self {
        Self { endpoint, qp: SpinLock::new(None) }
    }

    /// The endpoint, for its events and for the messages that leave the QP alone.
    pub fn endpoint(&self) -> Result<Held<'_, Endpoint>> {
        self.endpoint.hold()
    }

    /// The QP, from its move to INIT until it is flushed.
    pub fn qp(&self) -> Option<Ref<Qp>> {
        self.qp.with(|qp| qp.as_ref().map(|(qp, _)| qp.clone()))
    }

    /// Gives `InvalidState` unless a REQ waits for its answer.
    pub fn check_accept(&self) -> Result<()> {
        match self.endpoint()?.state() {
            State::ReqRcvd | State::ReqMraSent => Ok(()),
            _ => Err(Status::InvalidState),
        }
    }

    /// Gives `InvalidState` unless a REP waits for its answer.
    pub fn check_establish(&self) -> Result<()> {
        match self.endpoint()?.state() {
            State::RepRcvd | State::RepMraSent => Ok(()),
            _ => Err(Status::InvalidState),
        }
    }

    /// Takes the QP to INIT, runs `at_init`, and sends the REQ. After an error the peer has heard nothing.
    pub fn connect(
        &self,
        passive: Passive,
        qp: &Ref<Qp>,
        param: &ReqParam<'_>,
        init: QpInit,
        at_init: impl FnOnce(),
    ) -> Result<()> {
        let (local, endpoint) = (LocalQp::of(passive, qp)?, self.endpoint()?);
        self.init_qp(passive, qp, &local, endpoint.prepare_req(&local, param)?, init)?;
        at_init();
        endpoint.send_req()
    }

    /// Takes the QP to INIT, runs `at_init`, which may post receives, takes the QP to RTS, and sends the REP.
    ///
    /// If no REQ waits, nothing changes. After any other error the connection is [rejected](Self::reject).
    pub fn accept(
        &self,
        passive: Passive,
        qp: &Ref<Qp>,
        accept: &Accept<'_>,
        at_init: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.check_accept()?;
        let endpoint = self.endpoint()?;
        let local = self.or_reject(passive, RejectReason::NO_QP, LocalQp::of(passive, qp))?;
        endpoint.recheck_mtu(passive, qp);
        let to_init =
            self.or_reject(passive, accept.refusal, endpoint.prepare_rep(&local, &accept.param))?;
        // A late `IB_AE_QP_COMM` would stop the timer and leave the owner waiting for an RTU that is dropped.
        local.hook.ignore_comm_est();
        let reply = || {
            self.init_qp(passive, qp, &local, to_init, accept.init)?;
            at_init()?;
            self.start_qp(passive, &endpoint, &accept.changes)?;
            endpoint.set_patience(accept.patience)?;
            endpoint.send_rep()
        };
        self.or_reject(passive, RejectReason::NO_QP, reply())
    }

    /// Takes the QP to RTS, and sends the RTU with up to 224 bytes.
    ///
    /// If no REP waits, nothing changes. After any other error the connection is [rejected](Self::reject).
    pub fn establish(
        &self,
        passive: Passive,
        changes: &RtrChanges,
        private_data: &[u8],
    ) -> Result<()> {
        self.check_establish()?;
        let endpoint = self.endpoint()?;
        let confirm = || {
            self.start_qp(passive, &endpoint, changes)?;
            endpoint.send_rtu(private_data)
        };
        self.or_reject(passive, RejectReason::NO_QP, confirm())
    }

    /// Takes the QP from RTS to SQD, where it accepts sends and starts none.
    pub fn hold_sends(&self, passive: Passive) -> Result<()> {
        self.modify_qp(passive, &QpModify::Sqd { event: false })
    }

    /// Takes the QP back to RTS.
    #[inline(never)]
    pub fn release_sends(&self, passive: Passive) -> Result<()> {
        self.modify_qp(passive, &QpModify::Rts(ToRts::default()))
    }

    /// Gives up a REQ or REP that this side cannot go on with, so that the peer does not wait in vain.
    pub fn reject(&self, passive: Passive, reason: RejectReason) {
        // This fails if the connection has ended meanwhile, and then the peer needs no REJ.
        _ = self.endpoint().and_then(|endpoint| endpoint.send_rej(reason, &[], &[]));
        self.flush(passive);
    }

    fn or_reject<T>(&self, passive: Passive, reason: RejectReason, result: Result<T>) -> Result<T> {
        if result.is_err() {
            self.reject(passive, reason);
        }
        result
    }

    /// Sends the APR, after loading the LAP's path into the QP if `status` accepts it.
    ///
    /// After an error the LAP still waits for its answer.
    #[inline(never)]
    pub fn answer_lap(
        &self,
        passive: Passive,
        status: PathStatus,
        info: &[u8],
        private_data: &[u8],
    ) -> Result<()> {
        let endpoint = self.endpoint()?;
        let load = QpModify::Rts(endpoint.prepare_apr(status, info, private_data)?);
        if status == PathStatus::LOADED {
            self.modify_qp(passive, &load)?;
        }
        endpoint.send_apr()
    }

    /// Does to the QP what follows from one of the endpoint's events. A listen's REQ and SIDR give `None`.
    pub fn apply<'a>(&self, passive: Passive, event: &'a Event) -> Option<CmEvent<'a>> {
        let message = Message::of(&event.mad)?;
        let event = match (message, event.timed_out) {
            (Message::Lap(_), true) => CmEvent::PathTimedOut,
            (Message::Dreq(_), true) => CmEvent::Disconnected(None),
            (_, true) => CmEvent::Unreachable,
            (Message::Req(_), _) => return None,
            (Message::Rep(rep), _) => CmEvent::ConnectResponse(rep),
            (Message::Rtu(rtu), _) => CmEvent::Established(rtu),
            (Message::Mra(mra), _) => CmEvent::Delayed(mra),
            (Message::Rej(rej), _) => CmEvent::Rejected(rej),
            (Message::Lap(lap), _) => CmEvent::PathProposed(lap),
            (Message::Apr(apr), _) if apr.status == PathStatus::LOADED => {
                CmEvent::PathAccepted(apr, self.load_path(passive))
            }
            (Message::Apr(apr), _) => CmEvent::PathRefused(apr),
            (Message::Dreq(dreq), _) => CmEvent::DisconnectRequested(dreq),
            (Message::Drep(drep), _) => CmEvent::Disconnected(Some(drep)),
        };
        if matches!(event, CmEvent::Rejected(_) | CmEvent::Unreachable | CmEvent::Disconnected(_)) {
            self.flush(passive);
        }
        Some(event)
    }

    /// Answers a REP, LAP or DREQ for an owner that has nothing to add. A path that the QP does not take is
    /// refused as unsupported.
    pub fn agree(&self, passive: Passive, event: CmEvent<'_>) -> Result<()> {
        match event {
            CmEvent::ConnectResponse(_) => self.establish(passive, &RtrChanges::default(), &[]),
            CmEvent::PathProposed(_) => {
                let answer = |status| self.answer_lap(passive, status, &[], &[]);
                answer(PathStatus::LOADED).or_else(|_| answer(PathStatus::UNSUPPORTED))
            }
            CmEvent::DisconnectRequested(_) => {
                // In this order, the DREP tells the peer that the QP has stopped.
                self.flush(passive);
                self.endpoint()?.send_drep(&[])
            }
            _ => Ok(()),
        }
    }

    /// Moves the QP to ERROR, which completes its requests, and lets go of it.
    pub fn flush(&self, passive: Passive) {
        // It may have been destroyed, or have lost its adapter.
        self.let_go(passive, |qp| _ = qp.modify(passive, &QpModify::Error, None));
    }

    /// Lets go of the QP as it is. One that has not left INIT can serve another attempt, with its receives.
    pub fn release(&self, passive: Passive) {
        self.let_go(passive, |_| {});
    }

    fn let_go(&self, passive: Passive, last_step: impl FnOnce(&Ref<Qp>)) {
        let Some((qp, hook)) = self.qp.with(Option::take) else { return };
        let mut controller = hook.controller.lock(passive);
        if *controller == Some(self.endpoint.handle()) {
            *controller = None;
            last_step(&qp);
        }
    }

    /// Destroys the endpoint, which sends the REJ, DREQ or DREP that fits its state. The QP stays as it is.
    pub fn destroy(&self, passive: Passive) {
        self.endpoint.discard(passive);
    }

    #[inline(never)]
    fn init_qp(
        &self,
        passive: Passive,
        qp: &Ref<Qp>,
        local: &LocalQp,
        to_init: ToInit,
        init: QpInit,
    ) -> Result<()> {
        let mut controller = local.hook.controller.lock(passive);
        let (attr, _) = qp.query(passive, None)?;
        let (access, needs_reset) = match (init, attr.state) {
            (QpInit::Strict(access), state) => (access, state == QpState::Error),
            (QpInit::Forced(_), QpState::Init) => (attr.access, false),
            (QpInit::Forced(access), state) => (access, state != QpState::Reset),
        };
        if needs_reset {
            qp.modify(passive, &QpModify::Reset, None)?;
        }
        qp.modify(passive, &QpModify::Init(ToInit { access, ..to_init }), None)?;
        *controller = Some(self.endpoint.handle());
        drop(self.qp.with(|slot| slot.replace((qp.clone(), local.hook.clone()))));
        Ok(())
    }

    #[inline(never)]
    fn start_qp(&self, passive: Passive, endpoint: &Endpoint, changes: &RtrChanges) -> Result<()> {
        let mut rtr = endpoint.rtr()?;
        rtr.options.access = changes.access;
        (rtr.options.sq_depth, rtr.options.rq_depth) = (changes.sq_depth, changes.rq_depth);
        self.modify_qp(passive, &QpModify::Rtr(rtr))?;
        self.modify_qp(passive, &QpModify::Rts(endpoint.rts()?))
    }

    #[inline(never)]
    fn load_path(&self, passive: Passive) -> Result<()> {
        let load = QpModify::Rts(self.endpoint()?.rts()?);
        self.modify_qp(passive, &load)
    }

    fn modify_qp(&self, passive: Passive, change: &QpModify) -> Result<()> {
        let (qp, hook) = self.qp.with(|qp| qp.clone()).ok_or(Status::InvalidState)?;
        let controller = hook.controller.lock(passive);
        if *controller != Some(self.endpoint.handle()) {
            return Err(Status::InvalidState);
        }
        qp.modify(passive, change, None)
    }
}
