//! The calls that an owner makes on an endpoint.
//!
//! One that the state does not allow gives `InvalidState`, and data that does not fit its message gives
//! `InvalidSetting`. After an error nothing has changed.

use core::time::Duration;

use complib_kmode::mem::Arc;
use complib_kmode::{OrBug, Passive};
use iba::mad::cm::{
    self, Apr, Drep, Dreq, Lap, Message, Mra, PathStatus, Rej, RejectReason, RepParam, ReqParam,
    Rtu, subject,
};
use iba::mad::sa::PathRecord;
use iba::mad::{Attribute, Mad, overlay};
use verbs::{Result, Status, ToInit, ToRtr, ToRts};

use super::cep::{Cep, LockedCep};
use super::connection::{Connection, fill};
use super::event::QueuedEvent;
use super::listen::Listen;
use super::machine::Input;
use super::path::Path;
use super::peers::insert_new;
use super::{Event, LocalQp, Service, State};
use crate::object::{Quotas, Ref};
use crate::resource::Qp;

/// A listen, or one end of a connection. Dropping it tells the peer, if there is one.
pub struct Endpoint {
    pub(super) cep: Arc<Cep>,
    pub(super) quotas: Arc<Quotas>,
}

impl Endpoint {
    /// How many REQs a listen holds until its owner polls. Further ones are rejected for lack of resources.
    pub const BACKLOG: usize = 1024;

    pub(super) fn lock<R: Send>(&self, work: impl FnOnce(&mut LockedCep<'_>) -> R + Send) -> R {
        Cep::lock(&self.cep, work)
    }

    /// The state just now.
    pub fn state(&self) -> State {
        self.lock(|locked| locked.inner.state)
    }

    /// Takes the REQs for a service from now on. If another listen takes any of them, this gives `InvalidSetting`.
    pub fn listen(&self, service: &Service<'_>) -> Result<()> {
        self.start_listen(service, false)
    }

    pub(super) fn start_listen(&self, service: &Service<'_>, is_datagram: bool) -> Result<()> {
        self.lock(|locked| {
            locked.check(Input::Listen)?;
            let owner =
                locked.inner.owner.clone().or_bug("a listen has no owner").ok_or(Status::Error)?;
            let listen = Listen::try_new(service, is_datagram, owner, self.quotas.clone())?;
            locked.tables.listens(is_datagram).insert(&listen)?;
            locked.inner.listen = Some(listen);
            locked.transition(Input::Listen, None)
        })
    }

    /// Whether [`poll`](Self::poll) would give something.
    pub fn has_events(&self) -> bool {
        self.lock(|locked| {
            let waiting = |listen: &Arc<Listen>| listen.backlog.with(|backlog| !backlog.is_empty());
            !locked.inner.events.is_empty() || locked.inner.listen.as_ref().is_some_and(waiting)
        })
    }

    /// The oldest event.
    pub fn poll(&self) -> Option<Event> {
        let (queued, request) = self.cep.manager.lock(|tables, deferred| {
            let (queued, listen) = Cep::lock_within(&self.cep, tables, deferred, |locked| {
                (locked.inner.events.pop(), locked.inner.listen.clone())
            });
            if let Some(queued) = queued {
                return Some((queued, None));
            }
            let cep = listen?.backlog.with(|backlog| backlog.remove_head())?.into_arc();
            let req = Cep::lock_within(&cep, tables, deferred, |locked| {
                locked.inner.listen = None;
                locked
                    .conn()
                    .ok()?
                    .peer_message
                    .clone()
                    .or_bug("a backlog has an endpoint with no REQ")
            });
            Some((QueuedEvent::Message(req?), Some(cep)))
        })?;
        let request = request.map(|cep| Self { cep, quotas: self.quotas.clone() });
        Some(Event { request, ..queued.into() })
    }

    /// Prepares a REQ, in place of any that has not been sent, and gives the QP's move to INIT.
    ///
    /// A path that does not start at the QP's adapter gives `InvalidSetting`, and a QP that another endpoint is
    /// connecting gives `ResourceBusy`.
    pub fn prepare_req(&self, qp: &LocalQp, request: &ReqParam<'_>) -> Result<ToInit> {
        qp.bind(&self.cep, |locked| {
            if locked.inner.state == State::TimeWait {
                return Err(Status::QpInTimewait);
            }
            locked.check(Input::PrepareReq)?;
            let adapter = locked.tables.adapter(qp.adapter.get())?;
            let conn = Connection::request(&adapter, locked.tables.new_comm_id()?, qp, request)?;
            locked.tables.by_local_id.remove_item(locked.cep);
            insert_new(&mut locked.tables.by_local_id, conn.local.id.into(), locked.cep)?;
            let init = locked.inner.conn.insert(conn).to_init();
            locked.transition(Input::PrepareReq, None).map(|()| init)
        })
    }

    /// Sends the prepared REQ.
    pub fn send_req(&self) -> Result<()> {
        self.lock(|locked| locked.transition(Input::SendReq, None))
    }

    /// Rejects a REQ whose MTU has become too large for its network port, so that the peer can try a smaller one.
    ///
    /// The REQ was checked on arrival, but against what PnP had last reported. To the owner, the peer seems to have
    /// withdrawn it: a REJ follows, and no REP can be prepared.
    #[inline(never)]
    pub fn recheck_mtu(&self, passive: Passive, qp: &Ref<Qp>) {
        let has_fallen = || -> Result<bool> {
            let (ca, path) = self.lock(|locked| {
                locked.check(Input::PrepareRep)?;
                locked.conn().map(|conn| (conn.local.ca, conn.primary))
            })?;
            let (device, route) = (&qp.hold()?.device, &path.route);
            Ok(path.peer().ipv4().is_some()
                && device.guid().get() == ca
                && device.adapter()?.query(passive, None)?.port(route.port)?.attr.mtu.to_raw()
                    < route.path_mtu)
        };
        // What cannot be checked here is left to the QP's move to RTR.
        if has_fallen() == Ok(true) && self.send_rej(RejectReason::INVALID_MTU, &[], &[]).is_ok() {
            self.lock(|locked| locked.notify_end(RejectReason::INVALID_MTU));
        }
    }

    /// Prepares the REP, and gives the QP's move to INIT.
    ///
    /// A QP of another adapter or transport than the REQ's gives `InvalidQpHandle`, and one that another endpoint
    /// is connecting gives `ResourceBusy`.
    pub fn prepare_rep(&self, qp: &LocalQp, reply: &RepParam<'_>) -> Result<ToInit> {
        qp.bind(&self.cep, |locked| {
            locked.check(Input::PrepareRep)?;
            let ca = locked.conn()?.local.ca;
            let adapter = locked.tables.adapter(ca)?;
            locked.conn()?.reply(&adapter, qp, reply)?;
            locked.inner.prepared = true;
            Ok(locked.conn()?.to_init())
        })
    }

    /// Has the REP offer to serve so many reads and atomics, in place of those that the REQ asks for.
    pub fn offer_responder_resources(&self, count: u8) -> Result<()> {
        self.lock(|locked| {
            locked.check(Input::PrepareRep)?;
            locked.conn().map(|conn| conn.responder_resources = count)
        })
    }

    /// Ends each later exchange of this connection after `patience` at most, although the REQ chose its timeouts.
    pub(super) fn set_patience(&self, patience: Option<Duration>) -> Result<()> {
        self.lock(|locked| locked.conn().map(|conn| conn.patience = patience))
    }

    /// Sends the prepared REP. The QP should be receiving by now.
    pub fn send_rep(&self) -> Result<()> {
        self.lock(|locked| {
            if !locked.inner.prepared {
                return Err(Status::InvalidState);
            }
            locked.transition(Input::SendRep, None)
        })
    }

    /// Reads the connection, from when both QPs are known until it begins to end.
    fn agreed<R: Send>(&self, read: impl FnOnce(&Connection) -> R + Send) -> Result<R> {
        self.lock(|locked| {
            if !locked.inner.state.holds_qps() || locked.conn()?.remote.id == 0 {
                return Err(Status::InvalidState);
            }
            Ok(read(locked.conn()?))
        })
    }

    /// The QP's move to RTR.
    pub fn rtr(&self) -> Result<ToRtr> {
        self.agreed(Connection::to_rtr)
    }

    /// The QP's move to RTS. After an APR that accepts a path, it loads that into the running QP.
    pub fn rts(&self) -> Result<ToRts> {
        self.agreed(Connection::to_rts)
    }

    /// Answers the peer's last request with an `M`.
    fn answer<M: Attribute>(
        &self,
        input: Input,
        complete: impl FnOnce(&mut M, State) -> Result<()> + Send,
    ) -> Result<()> {
        self.lock(|locked| locked.answer(input, complete))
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
        self.answer(Input::SendMra, |mra, state| {
            compose_mra(mra, state, service_timeout, private_data)
        })
    }

    /// The same, but the MRA goes only to a peer that repeats its message. One that has had an MRA waits all that time
    /// if the answer is lost.
    pub fn defer_mra(&self, service_timeout: u8) -> Result<()> {
        self.lock(|locked| {
            locked.answer(Input::SendMra, |mra: &mut Mra, state| {
                compose_mra(mra, state, service_timeout, &[])
            })?;
            locked.deferred.send = None;
            Ok(())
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
        self.lock(|locked| {
            locked.check(Input::SendLap)?;
            let ca = locked.conn()?.local.ca;
            let (adapter, conn) = (locked.tables.adapter(ca)?, locked.conn()?);
            if !conn.active {
                return Err(Status::InvalidState);
            }
            let resolved = Path::of_record(&adapter, path).ok();
            let usable = resolved.filter(|(path, _)| path.can_replace(&conn.primary));
            let (path, wire) = usable.ok_or(Status::InvalidSetting)?;
            let (transaction, ids) = (conn.new_transaction(), conn.ids());
            let lap = cm::compose::<Lap>(&mut conn.pending_mad, transaction, ids);
            lap.set_remote_qp(conn.remote.qp);
            lap.set_remote_response_timeout(response_timeout.min(31));
            lap.set_path(&wire);
            fill(&mut lap.private_data, private_data)?;
            conn.proposed = Some(path);
            locked.transition(Input::SendLap, None)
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
        self.lock(|locked| {
            locked.check(Input::PrepareApr)?;
            locked.inner.prepared = true;
            let conn = locked.conn()?;
            let (transaction, ids) = (conn.request_to_answer()?.transaction(), conn.ids());
            *cm::compose(&mut conn.pending_mad, transaction, ids) = Apr { ids, ..apr };
            let options =
                conn.arming(conn.proposed.as_ref().filter(|_| status == PathStatus::LOADED));
            Ok(ToRts { options, ..ToRts::default() })
        })
    }

    /// Sends the prepared APR.
    pub fn send_apr(&self) -> Result<()> {
        self.lock(|locked| {
            locked.check(Input::SendApr)?;
            if !locked.inner.prepared {
                return Err(Status::InvalidState);
            }
            let conn = locked.conn()?;
            *conn.last_reply = *conn.pending_mad;
            let loaded = overlay::<Apr, _>(&conn.last_reply.data).status == PathStatus::LOADED;
            if loaded {
                conn.alternate = conn.proposed.take();
            }
            locked.transition(Input::SendApr, None)?;
            if !loaded {
                // The owner is asked again if the peer repeats a proposal that was refused.
                locked.conn()?.last_request = None;
            }
            Ok(())
        })
    }

    /// Asks the peer to disconnect, with up to 220 bytes.
    pub fn send_dreq(&self, private_data: &[u8]) -> Result<()> {
        self.lock(|locked| {
            locked.check(Input::SendDreq)?;
            let mut field = Dreq::default().private_data;
            fill(&mut field, private_data)?;
            locked.conn()?.compose_dreq().private_data = field;
            locked.transition(Input::SendDreq, None)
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
        self.lock(|locked| {
            locked.inner.conn.as_ref().map_or(Duration::ZERO, |conn| conn.time_wait())
        })
    }

    /// Copies what fits of the private data of the peer's last REQ, REP or REJ, and gives its full size.
    pub fn private_data(&self, buffer: &mut [u8]) -> usize {
        let peer_message = self.lock(|locked| locked.inner.conn.as_ref()?.peer_message.clone());
        let message = peer_message.as_ref().and_then(|peer_message| Message::of(&peer_message.mad));
        let data = message.map(Message::private_data).unwrap_or_default();
        buffer.iter_mut().zip(data).for_each(|(copy, byte)| *copy = *byte);
        data.len()
    }

    /// The reads and atomics that the QP is to serve, and those that it may have outstanding.
    pub fn read_limits(&self) -> (u8, u8) {
        let limits = |conn: &Connection| (conn.responder_resources, conn.initiator_depth);
        self.lock(|locked| locked.inner.conn.as_deref().map_or((0, 0), limits))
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

impl LockedCep<'_> {
    fn answer<M: Attribute>(
        &mut self,
        input: Input,
        complete: impl FnOnce(&mut M, State) -> Result<()>,
    ) -> Result<()> {
        self.check(input)?;
        let (state, conn) = (self.inner.state, self.conn()?);
        let mut mad = Mad::default();
        complete(
            cm::compose(&mut mad, conn.request_to_answer()?.transaction(), conn.ids()),
            state,
        )?;
        *conn.last_reply = mad;
        self.transition(input, None)
    }
}

fn compose_mra(
    mra: &mut Mra,
    state: State,
    service_timeout: u8,
    private_data: &[u8],
) -> Result<()> {
    mra.set_subject(subject_in(state));
    mra.set_service_timeout(service_timeout.min(31));
    fill(&mut mra.private_data, private_data)
}
