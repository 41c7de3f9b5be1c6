//! Waiting for connections.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use iba::mad::cm::Message;
use iba::mad::cm::ip::PortSpace;
use iba::verbs::QpState;
use ibal_abi::request::*;

use super::endpoint::Endpoint;
use super::ip::{self, Ends};
use super::listen::{Listen, Service, Start, poll};
use super::request::blame_client;
use super::{Connection, End, Options, Request};
use crate::session::Session;
use crate::{Error, Instance, QueuePair, Result, Source, lock};

const START: Start = |endpoint, input| endpoint.verb::<CepListen>(&input);

/// How long a slow client may keep others waiting. That is halved for each in a row, so many cost little more than one.
const PATIENCE: Duration = Duration::from_millis(100);

/// Takes the requests for a service. The driver holds up to 1,024 that have not been taken, and rejects more.
pub struct Listener {
    backlog: Arc<Backlog>,
    listen: Listen,
}

impl Listener {
    /// Starts listening.
    pub fn bind<'a>(instance: &Instance, service: impl Into<Service<'a>>) -> Result<Self> {
        Ok(Self::new(Listen::new(instance, service.into(), START)?, None))
    }

    /// Listens on an IP address and a port, as Linux's `rdma_listen` does in the TCP port space.
    ///
    /// An unspecified address stands for all of the machine's, and port 0 for any that is free.
    pub fn bind_address(instance: &Instance, address: SocketAddr) -> Result<Self> {
        let (listen, address) = ip::listen(instance, PortSpace::Tcp, address, START)?;
        Ok(Self::new(listen, Some(address)))
    }

    fn new(listen: Listen, address: Option<SocketAddr>) -> Self {
        let backlog = Backlog {
            session: listen.endpoint.session.clone(),
            listen: listen.endpoint.id(),
            address,
            first: Mutex::default(),
            slow_clients: AtomicU32::new(0),
        };
        Self { backlog: Arc::new(backlog), listen }
    }

    /// The address and the port, if it was bound to those.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.backlog.address
    }

    /// What the [event stream](crate::EventStream) calls it.
    pub fn source(&self) -> Source {
        self.listen.source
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
        self.listen.arrived.wait(timeout, || self.backlog.take())
    }

    /// Like [`Self::next`], as a future. Dropping that loses no request.
    pub async fn next_async(&self) -> Result<Request> {
        self.listen.arrived.until(|| self.backlog.take()).await
    }
}

/// The requests that wait for a listener.
pub(super) struct Backlog {
    session: Arc<Session>,
    listen: Cid,
    address: Option<SocketAddr>,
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
        while let Some(event) = poll(&self.session, &self.listen)? {
            let endpoint = Endpoint { session: self.session.clone(), cid: event.new_cid };
            let Some(Message::Req(req)) = Message::of(&event.mad_buf) else {
                return Err(Error::BadAnswer(<CepPoll as ibal_abi::Request>::NAME));
            };
            let ends = self.address.map(|own| Ends::of_request(&event, &req.private_data, own));
            // Dropping the endpoint rejects a request whose IP header is wrong.
            if ends != Some(None) {
                let (ends, backlog) = (ends.flatten(), Arc::downgrade(self));
                return Ok(Some(Request { endpoint, req: *req, ends, backlog }));
            }
        }
        Ok(None)
    }
}
