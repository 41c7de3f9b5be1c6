//! Waiting for connections.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use iba::mad::cm::{Message, RejectReason, Req};
use iba::verbs::Status;
use iba::{Gid, Guid};
use ibal_abi::request::{self, *};
use ibal_abi::{HasStatus, raw};

use super::endpoint::{Endpoint, outcome, put};
use super::{Connection, End, Options};
use crate::callbacks::Subscription;
use crate::error::failed;
use crate::{Error, Instance, QueuePair, Result, lock};

/// How long accepting waits for the client's confirmation, whatever timeouts the client has chosen.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(30);
/// How often a waiting listener asks the driver. No callback tells it that the driver has gone.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// The requests that a [`Listener`] takes. A bare service ID stands for all of that service's.
#[derive(Clone, Copy, Debug)]
pub struct Service<'a> {
    /// The service ID.
    pub id: u64,
    /// Only those that arrive on the port with this GUID.
    pub port: Option<Guid>,
    /// Only those whose private data has these bytes at this offset.
    pub compare: Option<(u8, &'a [u8])>,
}

impl From<u64> for Service<'_> {
    fn from(id: u64) -> Self {
        Self { id, port: None, compare: None }
    }
}

/// Takes the requests for a service. The driver holds up to 1,024 that have not been taken, and rejects more.
pub struct Listener {
    _subscription: Subscription<()>,
    endpoint: Endpoint,
    /// Notified after each request. The lock is held from a poll to the wait that follows it.
    arrived: Arc<(Mutex<()>, Condvar)>,
}

impl Listener {
    /// Starts listening.
    pub fn bind<'a>(instance: &Instance, service: impl Into<Service<'a>>) -> Result<Self> {
        const TOO_LONG: &str =
            "the bytes to compare must lie within a request's 92 bytes of private data";
        let Service { id, port, compare } = service.into();
        let ((cmp_offset, bytes), mut input) =
            (compare.unwrap_or_default(), CepListenIn::default());
        input.cep_listen = raw::CepListen {
            svc_id: id.into(),
            port_guid: port.map_or(0, Guid::get).into(),
            p_cmp_buf: compare.is_some().into(),
            cmp_len: put(&mut input.compare, bytes, TOO_LONG)?,
            cmp_offset,
            ..Default::default()
        };
        if usize::from(cmp_offset) + bytes.len() > input.compare.len() {
            return Err(Error::InvalidArgument(TOO_LONG));
        }
        let (session, callbacks) = (instance.session.clone(), instance.session.connections()?);
        let endpoint = Endpoint { cid: session.main.verb::<CreateCep>(&())?.cid, session };
        let arrived = Arc::new((Mutex::new(()), Condvar::new()));
        let shared = arrived.clone();
        // The requests stay in the driver, where the backlog limits them, until they are asked for.
        let _subscription = callbacks.subscribe_as(endpoint.cid.into(), move |_| {
            let _not_polling = lock(&shared.0);
            shared.1.notify_all();
        });
        match endpoint.verb::<CepListen>(&CepListenIn { cid: endpoint.cid, ..input }) {
            Err(error) if error.status() == Some(Status::InvalidSetting) => {
                Err(Error::ServiceInUse(id))
            }
            result => result.map(|_| Self { _subscription, endpoint, arrived }),
        }
    }

    /// Waits for the next request, and connects `qp` to its sender.
    ///
    /// An error that concerns this one client is an [`Error::Connection`], and the listener goes on.
    pub fn accept(&self, qp: impl Into<Arc<QueuePair>>) -> Result<Connection> {
        let request = self.next(Duration::MAX)?.ok_or(Error::Connection(End::TimedOut))?;
        request.accept(qp, &Options::default())
    }

    /// The next request, or `None` if there is none within `timeout`.
    pub fn next(&self, timeout: Duration) -> Result<Option<Request>> {
        let (start, mut guard) = (Instant::now(), lock(&self.arrived.0));
        loop {
            let (request, left) = (self.poll()?, timeout.saturating_sub(start.elapsed()));
            if request.is_some() || left.is_zero() {
                return Ok(request);
            }
            let woken = self.arrived.1.wait_timeout(guard, left.min(POLL_INTERVAL));
            guard = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    fn poll(&self) -> Result<Option<Request>> {
        let session = &self.endpoint.session;
        let event = session.main.request::<CepPoll>(&self.endpoint.id())?;
        match event.status() {
            Err(Status::NotDone) => return Ok(None),
            status => status.map_err(failed::<CepPoll>)?,
        }
        let endpoint = Endpoint { session: session.clone(), cid: event.new_cid };
        match Message::of(&event.mad_buf) {
            Some(Message::Req(req)) => Ok(Some(Request { endpoint, req: *req })),
            _ => Err(Error::BadAnswer(<request::CepPoll as ibal_abi::Request>::NAME)),
        }
    }
}

/// A client that waits for an answer. Dropping the request rejects it.
pub struct Request {
    endpoint: Endpoint,
    req: Req,
}

impl Request {
    /// The client's 92 bytes of private data, of which those that it did not set are zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.req.private_data
    }

    /// The client's port.
    pub fn peer(&self) -> Gid {
        self.req.primary.ends.local_gid
    }

    /// The port that the client connects to. The queue pair must be on its adapter.
    pub fn local(&self) -> Gid {
        self.req.primary.ends.remote_gid
    }

    /// Asks the client to wait for 4.096 µs times 2 to this power before each retry. It can be done once.
    pub fn delay(&self, svc_timeout: u8) -> Result<()> {
        let (cid, cm_mra) = (self.endpoint.cid, raw::CmMra { svc_timeout, ..Default::default() });
        self.endpoint.verb::<CepMra>(&CepMraIn { cid, cm_mra, ..Default::default() }).map(drop)
    }

    /// Refuses the connection, with up to 148 bytes for the client.
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        let cid = self.endpoint.cid;
        let mut input = CepRejIn { cid, rej_status: RejectReason::CONSUMER, ..Default::default() };
        input.pdata_len = put(
            &mut input.pdata,
            private_data,
            "a rejection can have at most 148 bytes of private data",
        )?;
        match self.endpoint.verb::<CepRej>(&input) {
            // The client has given up already.
            Err(error) if error.status() == Some(Status::InvalidState) => Ok(()),
            result => result.map(drop),
        }
    }

    /// Connects `qp` to the client, and waits until the client has confirmed that.
    ///
    /// The queue pair may be in RESET, in the error state, or in INIT with receives posted.
    pub fn accept(
        self,
        qp: impl Into<Arc<QueuePair>>,
        options: &Options<'_>,
    ) -> Result<Connection> {
        let (qp, Self { endpoint, req }) = (qp.into(), self);
        if !Arc::ptr_eq(&qp.object.session, &endpoint.session) {
            return Err(Error::InvalidArgument(
                "the queue pair and the listener must be of one instance",
            ));
        }
        let mut input = CepAcceptIn {
            h_qp: qp.object.handle,
            cid: endpoint.cid,
            access_ctrl: options.access.bits(),
            init_depth: options.reads.min(req.responder_resources()),
            rnr_nak_timeout: options.rnr_timeout,
            rnr_retry_cnt: options.rnr_retries,
            ..Default::default()
        };
        input.pdata_len = put(
            &mut input.pdata,
            options.private_data,
            "a server can send at most 196 bytes of private data",
        )?;
        let output = endpoint.session.main.start::<CepAccept>(&input)?.wait(HANDSHAKE_LIMIT)?;
        match outcome::<CepAccept>(&output.ok_or(Error::Connection(End::TimedOut))?) {
            Ok(_) => Ok(Connection::new(endpoint, qp, req.private_data.to_vec())),
            // A client that asks for another transport or adapter must not look like the server's own fault.
            Err(error) if error.status() == Some(Status::InvalidQpHandle) && qp.query().is_ok() => {
                Err(Error::Connection(End::Rejected {
                    reason: RejectReason::NO_QP,
                    private_data: Vec::new(),
                }))
            }
            Err(error) => Err(error),
        }
    }
}
