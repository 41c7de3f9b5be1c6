//! Waiting for connections.

use std::sync::Arc;
use std::time::Duration;

use iba::mad::cm::{Message, RejectReason, Req};
use iba::verbs::Status;
use iba::{Gid, Guid};
use ibal_abi::raw;
use ibal_abi::request::{self, *};

use super::endpoint::{Cep, Endpoint, put};
use super::{Connection, End, Options};
use crate::{Error, Instance, QueuePair, Result};

/// How long accepting waits for the client's confirmation, whatever timeouts the client has chosen.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(30);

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
pub struct Listener(Endpoint<()>);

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
        // The requests stay in the driver, where the backlog limits them, until they are asked for.
        let endpoint = Endpoint::new(Cep::create(&instance.session)?, (), |(), _| ())?;
        match endpoint.cep.verb::<CepListen>(&CepListenIn { cid: endpoint.cep.cid, ..input }) {
            Err(error) if error.status() == Some(Status::InvalidSetting) => {
                Err(Error::ServiceInUse(id))
            }
            result => result.map(|_| Self(endpoint)),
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
        let Some(event) = self.0.wait(timeout, |()| self.0.cep.poll())? else { return Ok(None) };
        let cep = Some(Cep { session: self.0.cep.session.clone(), cid: event.new_cid });
        match Message::of(&event.mad_buf) {
            Some(Message::Req(req)) => Ok(Some(Request { cep, req: *req })),
            _ => Err(Error::BadAnswer(<request::CepPoll as ibal_abi::Request>::NAME)),
        }
    }
}

/// A client that waits for an answer. Dropping the request rejects it.
pub struct Request {
    /// Taken by `accept`.
    cep: Option<Cep>,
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

    fn cep(&self) -> &Cep {
        self.cep.as_ref().expect("accepting consumes the request")
    }

    /// Asks the client to wait for 4.096 µs times 2 to this power before each retry. It can be done once.
    pub fn delay(&self, svc_timeout: u8) -> Result<()> {
        let (cep, cm_mra) = (self.cep(), raw::CmMra { svc_timeout, ..Default::default() });
        cep.verb::<CepMra>(&CepMraIn { cid: cep.cid, cm_mra, ..Default::default() }).map(drop)
    }

    /// Refuses the connection, with up to 148 bytes for the client.
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        let cep = self.cep();
        let mut input =
            CepRejIn { cid: cep.cid, rej_status: RejectReason::CONSUMER, ..Default::default() };
        input.pdata_len = put(
            &mut input.pdata,
            private_data,
            "a rejection can have at most 148 bytes of private data",
        )?;
        match cep.verb::<CepRej>(&input) {
            // The client has given up already.
            Err(error) if error.status() == Some(Status::InvalidState) => Ok(()),
            result => result.map(drop),
        }
    }

    /// Connects `qp` to the client, and waits until the client has confirmed that.
    ///
    /// The queue pair may be in RESET, in the error state, or in INIT with receives posted.
    pub fn accept(
        mut self,
        qp: impl Into<Arc<QueuePair>>,
        options: &Options<'_>,
    ) -> Result<Connection> {
        let (qp, cep) = (qp.into(), self.cep().clone());
        if !Arc::ptr_eq(&qp.object.session, &cep.session) {
            return Err(Error::InvalidArgument(
                "the queue pair and the listener must be of one instance",
            ));
        }
        let mut input = CepPreRepIn { cid: cep.cid, ..Default::default() };
        input.cm_rep = raw::CmRep {
            p_rep_pdata: 1,
            rep_length: put(
                &mut input.pdata,
                options.private_data,
                "a server can send at most 196 bytes of private data",
            )?,
            h_qp: qp.object.handle,
            init_depth: options.reads.min(self.req.responder_resources()),
            rnr_nak_timeout: options.rnr_timeout,
            rnr_retry_cnt: options.rnr_retries,
            ..Default::default()
        };
        self.cep = None;
        let endpoint = Connection::attend(cep, &qp)?;
        let cep = &endpoint.cep;
        let replied = endpoint.with(|progress| {
            progress.initialise(&cep.verb::<CepPreRep>(&input)?, options.access)?;
            progress.start(cep)?;
            cep.call::<CepSendRep>()
        });
        match replied {
            // In the second case the client has given up, as the next event will say.
            Ok(_) | Err(Error::Verb { status: Status::InvalidState, .. }) => {
                Connection::establish(endpoint, qp, self.private_data().to_vec(), HANDSHAKE_LIMIT)
            }
            Err(error) => {
                let reason = RejectReason::NO_QP;
                let _ = cep.verb::<CepRej>(&CepRejIn {
                    cid: cep.cid,
                    rej_status: reason,
                    ..Default::default()
                });
                // A client that asks for another transport or adapter must not look like the server's own fault.
                let unsuitable =
                    error.status() == Some(Status::InvalidQpHandle) && qp.query().is_ok();
                Err(if unsuitable {
                    Error::Connection(End::Rejected { reason, private_data: Vec::new() })
                } else {
                    error
                })
            }
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.cep.iter().for_each(Cep::destroy);
    }
}
