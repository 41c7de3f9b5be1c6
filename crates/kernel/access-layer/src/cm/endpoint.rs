//! The calls that an owner makes on an endpoint.
//!
//! One that the state does not allow gives `InvalidState`, and data that does not fit its message gives
//! `InvalidSetting`. After an error nothing has changed.

use core::time::Duration;

use complib_kmode::mem::Arc;
use iba::mad::cm::{
    self, Apr, Drep, Dreq, Lap, Message, Mra, PathStatus, Rej, RejectReason, Rtu, subject,
};
use iba::mad::sa::PathRecord;
use iba::mad::{Attribute, Mad, overlay};
use verbs::{Result, Status, ToInit, ToRtr, ToRts};

use super::event::Notice;
use super::link::{Link, fill};
use super::listen::Listen;
use super::machine::Input;
use super::path::Path;
use super::peers::enter;
use super::turn::{Cep, Turn};
use super::{Event, LocalQp, Reply, Request, Service, State};
use crate::object::Quotas;

/// A listen, or one end of a connection. Dropping it tells the peer, if there is one.
pub struct Endpoint {
    pub(super) cep: Arc<Cep>,
    pub(super) quotas: Arc<Quotas>,
}

impl Endpoint {
    /// How many REQs a listen holds until its owner polls. Further ones are rejected for lack of resources.
    pub const BACKLOG: usize = 1024;

    fn step<R: Send>(&self, work: impl FnOnce(&mut Turn<'_>) -> R + Send) -> R {
        Cep::step(&self.cep, work)
    }

    /// The state just now.
    pub fn state(&self) -> State {
        self.step(|turn| turn.inner.state)
    }

    /// Takes the REQs for a service from now on. If another listen takes any of them, this gives `InvalidSetting`.
    pub fn listen(&self, service: &Service<'_>) -> Result<()> {
        self.step(|turn| {
            turn.check(Input::Listen)?;
            let owner = turn.inner.owner.clone().ok_or(Status::InvalidState)?;
            let listen = Listen::try_new(service, owner, self.quotas.clone())?;
            turn.tables.listens.insert(&listen)?;
            turn.inner.listen = Some(listen);
            turn.fire(Input::Listen, None)
        })
    }

    /// Whether [`poll`](Self::poll) would give something.
    pub fn has_events(&self) -> bool {
        self.step(|turn| {
            let waiting = |listen: &Arc<Listen>| listen.backlog.with(|backlog| !backlog.is_empty());
            !turn.inner.notices.is_empty() || turn.inner.listen.as_ref().is_some_and(waiting)
        })
    }

    /// The oldest event.
    pub fn poll(&self) -> Option<Event> {
        let (notice, request) = self.cep.manager.step(|tables, sequel| {
            let (notice, listen) = Cep::turn(&self.cep, tables, sequel, |turn| {
                (turn.inner.notices.pop(), turn.inner.listen.clone())
            });
            if let Some(notice) = notice {
                return Some((notice, None));
            }
            let cep = listen?.backlog.with(|backlog| backlog.remove_head())?.into_arc();
            let req = Cep::turn(&cep, tables, sequel, |turn| {
                turn.inner.listen = None;
                turn.link().ok()?.greeting.clone()
            });
            Some((Notice::Message(req?), Some(cep)))
        })?;
        let request = request.map(|cep| Self { cep, quotas: self.quotas.clone() });
        Some(Event { request, ..notice.into() })
    }

    /// Prepares a REQ, in place of any that has not been sent, and gives the QP's move to INIT.
    ///
    /// A path that does not start at the QP's adapter gives `InvalidSetting`, and a QP that another endpoint is
    /// connecting gives `ResourceBusy`.
    pub fn prepare_req(&self, qp: &LocalQp, request: &Request<'_>) -> Result<ToInit> {
        qp.bind(&self.cep, |turn| {
            if turn.inner.state == State::TimeWait {
                return Err(Status::QpInTimewait);
            }
            turn.check(Input::PrepareReq)?;
            let adapter = turn.tables.adapter(qp.adapter.get())?;
            let link = Link::request(&adapter, turn.tables.draw()?, qp, request)?;
            turn.tables.by_local_id.remove_item(turn.cep);
            enter(&mut turn.tables.by_local_id, link.local.id.into(), turn.cep);
            let init = turn.inner.link.insert(link).to_init();
            turn.fire(Input::PrepareReq, None).map(|()| init)
        })
    }

    /// Sends the prepared REQ.
    pub fn send_req(&self) -> Result<()> {
        self.step(|turn| turn.fire(Input::SendReq, None))
    }

    /// Prepares the REP, and gives the QP's move to INIT.
    ///
    /// A QP of another adapter or transport than the REQ's gives `InvalidQpHandle`, and one that another endpoint
    /// is connecting gives `ResourceBusy`.
    pub fn prepare_rep(&self, qp: &LocalQp, reply: &Reply<'_>) -> Result<ToInit> {
        qp.bind(&self.cep, |turn| {
            turn.check(Input::PrepareRep)?;
            let ca = turn.link()?.local.ca;
            let adapter = turn.tables.adapter(ca)?;
            turn.link()?.reply(&adapter, qp, reply)?;
            turn.inner.prepared = true;
            Ok(turn.link()?.to_init())
        })
    }

    /// Sends the prepared REP. The QP should be receiving by now.
    pub fn send_rep(&self) -> Result<()> {
        self.step(|turn| {
            turn.inner.prepared.then_some(()).ok_or(Status::InvalidState)?;
            turn.fire(Input::SendRep, None)
        })
    }

    /// Reads the connection, from when both QPs are known until it begins to end.
    fn agreed<R: Send>(&self, read: impl FnOnce(&Link) -> R + Send) -> Result<R> {
        self.step(|turn| {
            let (state, link) = (turn.inner.state, turn.link()?);
            (state.holds_qps() && link.remote.id != 0)
                .then(|| read(link))
                .ok_or(Status::InvalidState)
        })
    }

    /// The QP's move to RTR.
    pub fn rtr(&self) -> Result<ToRtr> {
        self.agreed(Link::to_rtr)
    }

    /// The QP's move to RTS. After an APR that accepts a path, it loads that into the running QP.
    pub fn rts(&self) -> Result<ToRts> {
        self.agreed(Link::to_rts)
    }

    /// Answers the peer's last question with an `M`.
    fn answer<M: Attribute>(
        &self,
        input: Input,
        complete: impl FnOnce(&mut M, State) -> Result<()> + Send,
    ) -> Result<()> {
        self.step(|turn| {
            turn.check(input)?;
            let (state, link) = (turn.inner.state, turn.link()?);
            let mut mad = Mad::default();
            complete(cm::compose(&mut mad, link.transaction_to_answer(), link.ids()), state)?;
            *link.answer = mad;
            turn.fire(input, None)
        })
    }

    /// Accepts the REP, with up to 224 bytes. The QP should be receiving by now.
    pub fn send_rtu(&self, private_data: &[u8]) -> Result<()> {
        self.answer(Input::SendRtu, |rtu: &mut Rtu, _| fill(&mut rtu.private_data, private_data))
    }

    /// Rejects the REQ or REP, with up to 72 bytes of information and 148 of private data.
    pub fn send_rej(&self, reason: RejectReason, info: &[u8], private_data: &[u8]) -> Result<()> {
        self.answer(Input::SendRej, |rej: &mut Rej, state| {
            rej.reason = reason;
            rej.set_subject(subject_in(state));
            rej.set_info_length(info.len() as u8);
            fill(&mut rej.info, info).and(fill(&mut rej.private_data, private_data))
        })
    }

    /// Asks for more time to answer the REQ, REP or LAP, with up to 222 bytes. The time is an exponent.
    pub fn send_mra(&self, service_timeout: u8, private_data: &[u8]) -> Result<()> {
        self.answer(Input::SendMra, |mra: &mut Mra, state| {
            mra.set_subject(subject_in(state));
            mra.set_service_timeout(service_timeout.min(31));
            fill(&mut mra.private_data, private_data)
        })
    }

    /// Proposes an alternate path, with up to 168 bytes. Only the side that sent the REQ can.
    ///
    /// The path needs the adapter, MTU and partition of the present one.
    pub fn send_lap(
        &self,
        path: &PathRecord,
        response_timeout: u8,
        private_data: &[u8],
    ) -> Result<()> {
        self.step(|turn| {
            turn.check(Input::SendLap)?;
            let ca = turn.link()?.local.ca;
            let (adapter, link) = (turn.tables.adapter(ca)?, turn.link()?);
            link.active.then_some(()).ok_or(Status::InvalidState)?;
            let resolved = Path::of_record(&adapter, path).ok();
            let usable = resolved.filter(|(path, _)| path.can_replace(&link.primary));
            let (path, wire) = usable.ok_or(Status::InvalidSetting)?;
            let (transaction, ids) = (link.new_transaction(), link.ids());
            let lap = cm::compose::<Lap>(&mut link.question, transaction, ids);
            lap.set_remote_qp(link.remote.qp);
            lap.set_remote_response_timeout(response_timeout.min(31));
            lap.set_path(&wire);
            fill(&mut lap.private_data, private_data)?;
            link.proposed = Some(path);
            turn.fire(Input::SendLap, None)
        })
    }

    /// Prepares the answer to the LAP, with up to 72 bytes of information and 148 of private data.
    ///
    /// The result loads the path into the QP if `status` accepts it, and otherwise changes nothing.
    pub fn prepare_apr(
        &self,
        status: PathStatus,
        info: &[u8],
        private_data: &[u8],
    ) -> Result<ToRts> {
        let mut apr = Apr { status, info_length: info.len() as u8, ..Apr::default() };
        fill(&mut apr.info, info).and(fill(&mut apr.private_data, private_data))?;
        self.step(|turn| {
            turn.check(Input::PrepareApr)?;
            turn.inner.prepared = true;
            let link = turn.link()?;
            let (transaction, ids) = (link.transaction_to_answer(), link.ids());
            *cm::compose(&mut link.question, transaction, ids) = Apr { ids, ..apr };
            let options =
                link.arming(link.proposed.as_ref().filter(|_| status == PathStatus::LOADED));
            Ok(ToRts { options, ..ToRts::default() })
        })
    }

    /// Sends the prepared APR.
    pub fn send_apr(&self) -> Result<()> {
        self.step(|turn| {
            turn.check(Input::SendApr)?;
            turn.inner.prepared.then_some(()).ok_or(Status::InvalidState)?;
            let link = turn.link()?;
            *link.answer = *link.question;
            let loaded = overlay::<Apr, _>(&link.answer.data).status == PathStatus::LOADED;
            if loaded {
                link.alternate = link.proposed.take();
            }
            turn.fire(Input::SendApr, None)?;
            // The owner is asked again if the peer repeats a proposal that was refused.
            turn.link()?.cause.take_if(|_| !loaded);
            Ok(())
        })
    }

    /// Asks the peer to disconnect, with up to 220 bytes.
    pub fn send_dreq(&self, private_data: &[u8]) -> Result<()> {
        self.step(|turn| {
            turn.check(Input::SendDreq)?;
            let mut field = Dreq::default().private_data;
            fill(&mut field, private_data)?;
            turn.link()?.compose_dreq().private_data = field;
            turn.fire(Input::SendDreq, None)
        })
    }

    /// Answers the DREQ, with up to 224 bytes.
    pub fn send_drep(&self, private_data: &[u8]) -> Result<()> {
        self.answer(Input::SendDrep, |drep: &mut Drep, _| {
            fill(&mut drep.private_data, private_data)
        })
    }

    /// How long packets of the connection may be under way after its end.
    pub fn time_wait(&self) -> Duration {
        self.step(|turn| turn.link().map_or(Duration::ZERO, |link| link.time_wait()))
    }

    /// Copies what fits of the private data of the peer's last REQ, REP or REJ, and gives its full size.
    pub fn private_data(&self, buffer: &mut [u8]) -> usize {
        let greeting = self.step(|turn| turn.link().ok()?.greeting.clone());
        let message = greeting.as_ref().and_then(|greeting| Message::of(&greeting.mad));
        let data = message.map(Message::private_data).unwrap_or_default();
        buffer.iter_mut().zip(data).for_each(|(copy, byte)| *copy = *byte);
        data.len()
    }

    /// The reads and atomics that the QP is to serve, and those that it may have outstanding.
    pub fn read_limits(&self) -> (u8, u8) {
        let limits = |link: &mut Link| (link.responder_resources, link.initiator_depth);
        self.step(|turn| turn.link().map_or((0, 0), limits))
    }
}

/// The message that an endpoint in this state is to answer.
fn subject_in(state: State) -> u8 {
    match state {
        State::ReqRcvd | State::ReqMraSent => subject::REQ,
        State::RepRcvd | State::RepMraSent => subject::REP,
        _ => subject::OTHER,
    }
}
