//! A listen in the driver, for connections or for datagram services.

use std::sync::Arc;

use iba::Guid;
use iba::verbs::Status;
use ibal_abi::request::*;
use ibal_abi::{HasStatus, raw};

use super::endpoint::{Endpoint, put};
use crate::callbacks::{Subscription, new_context};
use crate::error::failed;
use crate::monitor::Signal;
use crate::session::Session;
use crate::{Error, Event, Instance, Result, Source};

/// The requests that a [`Listener`](super::Listener) takes. A bare service ID stands for all of that service's.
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

/// Sends the request that starts a listen.
pub type Start = fn(&Endpoint, CepListenIn) -> Result<StatusOut>;

pub struct Listen {
    _subscription: Subscription<()>,
    pub source: Source,
    pub arrived: Arc<Signal>,
    /// The stream reports requests only while this lives.
    _event: Arc<Event>,
    pub endpoint: Endpoint,
}

impl Listen {
    pub fn new(instance: &Instance, service: Service<'_>, start: Start) -> Result<Self> {
        const TOO_LONG: &str =
            "the bytes to compare must lie within a request's 92 bytes of private data";
        let Service { id, port, compare } = service;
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
        let (callbacks, endpoint) = (instance.session.connections()?, Endpoint::new(instance)?);
        let source = Source::Listener(new_context());
        let (arrived, event) = (Arc::new(Signal::default()), Arc::new(Event::Requested(source)));
        let (told, origin) = (arrived.clone(), Arc::downgrade(&event));
        let outlet = endpoint.session.outlet.clone();
        // The requests stay in the driver, where the backlog limits them, until they are asked for.
        let _subscription = callbacks.subscribe(endpoint.cid.into(), move |_| {
            outlet.mark(origin.clone());
            told.raise();
        });
        match start(&endpoint, CepListenIn { cid: endpoint.cid, ..input }) {
            Err(error) if error.status() == Some(Status::InvalidSetting) => {
                Err(Error::ServiceInUse(id))
            }
            result => {
                result.map(|_| Self { _subscription, source, arrived, _event: event, endpoint })
            }
        }
    }
}

/// The oldest event of an endpoint.
pub fn poll(session: &Session, endpoint: &Cid) -> Result<Option<CepPollOut>> {
    let event = session.main.request::<CepPoll>(endpoint)?;
    match event.status() {
        Err(Status::NotDone) => Ok(None),
        status => status.map(|()| Some(event)).map_err(failed::<CepPoll>),
    }
}
