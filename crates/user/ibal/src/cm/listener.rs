//! Waiting for connections.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use iba::Guid;
use iba::mad::cm::Message;
use iba::verbs::{QpState, Status};
use ibal_abi::request::*;
use ibal_abi::{HasStatus, raw};

use super::endpoint::{Endpoint, put};
use super::request::blame_client;
use super::{Connection, End, Options, Request};
use crate::callbacks::{Subscription, new_context};
use crate::error::failed;
use crate::monitor::Signal;
use crate::session::Session;
use crate::{Error, Event, Instance, QueuePair, Result, Source, lock};

/// How long a slow client may keep others waiting. That is halved for each in a row, so many cost little more than one.
const PATIENCE: Duration = Duration::from_millis(100);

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
    source: Source,
    arrived: Arc<Signal>,
    /// The stream reports requests only while this lives.
    _event: Arc<Event>,
    backlog: Arc<Backlog>,
    _endpoint: Endpoint,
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
        let source = Source::Listener(new_context());
        let (arrived, event) = (Arc::new(Signal::default()), Arc::new(Event::Requested(source)));
        let (told, origin) = (arrived.clone(), Arc::downgrade(&event));
        let outlet = endpoint.session.outlet.clone();
        // The requests stay in the driver, where the backlog limits them, until they are asked for.
        let _subscription = callbacks.subscribe(endpoint.cid.into(), move |_| {
            outlet.mark(origin.clone());
            told.raise();
        });
        let backlog = Arc::new(Backlog {
            session: endpoint.session.clone(),
            listen: endpoint.id(),
            first: Mutex::default(),
            slow_clients: AtomicU32::new(0),
        });
        match endpoint.verb::<CepListen>(&CepListenIn { cid: endpoint.cid, ..input }) {
            Err(error) if error.status() == Some(Status::InvalidSetting) => {
                Err(Error::ServiceInUse(id))
            }
            result => result.map(|_| Self {
                _subscription,
                source,
                arrived,
                _event: event,
                backlog,
                _endpoint: endpoint,
            }),
        }
    }

    /// What the [event stream](crate::EventStream) calls it.
    pub fn source(&self) -> Source {
        self.source
    }

    /// Waits for the next request, and connects `qp` to its sender as [`Request::accept`] does.
    ///
    /// A client that dies or gives up meanwhile is passed over, unless `qp` was in INIT and so may have lost its
    /// receives. An error that concerns one client is an [`Error::Connection`], and the listener goes on.
    pub fn accept(&self, qp: impl Into<Arc<QueuePair>>) -> Result<Connection> {
        let qp = qp.into();
        loop {
            let is_blank = qp.query()?.state != QpState::Init;
            let request = self.next(Duration::MAX)?.ok_or(Error::Connection(End::TimedOut))?;
            match request.accept_patiently(&qp, &Options::default()) {
                Err(Error::Connection(_)) if is_blank => {}
                result => return result.map_err(|error| blame_client(error, &qp)),
            }
        }
    }

    /// Waits for the next request, and connects `qp` to its sender as [`Request::accept_now`] does. Dropping the future
    /// loses no request. An error that concerns one client is an [`Error::Connection`], and the listener goes on.
    pub async fn accept_async(&self, qp: impl Into<Arc<QueuePair>>) -> Result<Connection> {
        self.next_async().await?.accept_now(qp, &Options::default())
    }

    /// The next request, or `None` if there is none within `timeout`.
    pub fn next(&self, timeout: Duration) -> Result<Option<Request>> {
        self.arrived.wait(timeout, || self.backlog.take())
    }

    /// Like [`Self::next`], as a future. Dropping that loses no request.
    pub async fn next_async(&self) -> Result<Request> {
        self.arrived.until(|| self.backlog.take()).await
    }
}

/// The requests that wait for a listener.
pub(super) struct Backlog {
    session: Arc<Session>,
    listen: Cid,
    /// The driver shows a request only by giving it away, so one that was only looked for is kept here.
    first: Mutex<Option<Request>>,
    /// How many handshakes in a row have been left to go on by themselves.
    slow_clients: AtomicU32,
}

impl Backlog {
    fn take(self: &Arc<Self>) -> Result<Option<Request>> {
        let mut first = lock(&self.first);
        first.take().map_or_else(|| self.poll(), |request| Ok(Some(request)))
    }

    /// How long a handshake is waited for before the backlog may go first.
    pub(super) fn patience(self: &Arc<Self>) -> Duration {
        PATIENCE / (1 << self.slow_clients.load(Ordering::Relaxed).min(31))
    }

    pub(super) fn restore_patience(self: &Arc<Self>) {
        self.slow_clients.store(0, Ordering::Relaxed);
    }

    /// Whether a request waits, for whose sake the caller is to leave a slow handshake.
    pub(super) fn goes_first(self: &Arc<Self>) -> bool {
        let mut first = lock(&self.first);
        if first.is_none() {
            // The listener's own poll will meet a failure that lasts.
            *first = self.poll().unwrap_or_default();
        }
        self.slow_clients.fetch_add(first.is_some().into(), Ordering::Relaxed);
        first.is_some()
    }

    fn poll(self: &Arc<Self>) -> Result<Option<Request>> {
        let event = self.session.main.request::<CepPoll>(&self.listen)?;
        match event.status() {
            Err(Status::NotDone) => return Ok(None),
            status => status.map_err(failed::<CepPoll>)?,
        }
        let endpoint = Endpoint { session: self.session.clone(), cid: event.new_cid };
        match Message::of(&event.mad_buf) {
            Some(Message::Req(req)) => {
                Ok(Some(Request { endpoint, req: *req, backlog: Arc::downgrade(self) }))
            }
            _ => Err(Error::BadAnswer(<CepPoll as ibal_abi::Request>::NAME)),
        }
    }
}
