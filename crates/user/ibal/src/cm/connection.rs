//! An established connection.

use std::ops::Deref;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use iba::Guid;
use iba::mad::sa::PathRecord;
use iba::verbs::{LinkState, Status};
use ibal_abi::raw;
use ibal_abi::request::*;

use super::endpoint::{Cep, Endpoint, put};
use super::progress::Progress;
use super::{End, Options};
use crate::{Adapter, Error, QueuePair, Result, lock};

/// An RC or UC queue pair that is connected and ready to send. It dereferences to the queue pair.
///
/// It is not [`ibal::Connection`](crate::Connection), which holds the settings for connecting without the manager.
///
/// When the connection ends, for whatever reason, the queue pair goes to the error state, which flushes its
/// requests. Dropping the connection disconnects it without waiting.
pub struct Connection {
    endpoint: Endpoint<Progress>,
    qp: Arc<QueuePair>,
    private_data: Vec<u8>,
    /// Held while an alternate path is being loaded.
    loading: Mutex<()>,
}

impl Connection {
    /// Connects a new queue pair to a service on the port with the GUID `peer`.
    ///
    /// The path starts at the first active port of the queue pair's adapter that has one. A caller that wants
    /// the queue pair back, to try again or to use it for the next connection, passes it in an `Arc`.
    pub fn connect(qp: impl Into<Arc<QueuePair>>, peer: Guid, service_id: u64) -> Result<Self> {
        let qp = qp.into();
        let path = path_to(&qp, peer)?;
        Self::connect_with(qp, &path, service_id, &Options::default())
    }

    /// Connects over a given path. The queue pair may be in RESET, in the error state, or in INIT with receives
    /// posted.
    pub fn connect_with(
        qp: impl Into<Arc<QueuePair>>,
        path: &PathRecord,
        service_id: u64,
        options: &Options<'_>,
    ) -> Result<Self> {
        let qp = qp.into();
        let paths = [*path, options.alternate.unwrap_or_default()];
        let mut input = CepPreReqIn { paths, ..Default::default() };
        input.cm_req = raw::CmReq {
            svc_id: service_id.into(),
            max_cm_retries: options.message_retries,
            p_req_pdata: 1,
            req_length: put(
                &mut input.pdata,
                options.private_data,
                "a client can send at most 92 bytes of private data",
            )?,
            qp_type: qp.query()?.create.qp_type.to_raw(),
            h_qp: qp.object.handle,
            resp_res: options.reads,
            init_depth: options.reads,
            remote_resp_timeout: options.response_timeout,
            local_resp_timeout: options.response_timeout,
            rnr_nak_timeout: options.rnr_timeout,
            rnr_retry_cnt: options.rnr_retries,
            retry_cnt: options.retries,
            p_alt_path: options.alternate.is_some().into(),
            ..Default::default()
        };
        let endpoint = Self::attend(Cep::create(&qp.object.session)?, &qp)?;
        let cep = &endpoint.cep;
        let init =
            cep.verb::<CepPreReq>(&CepPreReqIn { cid: cep.cid, ..input }).map_err(explain)?;
        endpoint.with(|progress| progress.initialise(&init, options.access))?;
        cep.call::<CepSendReq>()?;
        let mut connection = Self::establish(endpoint, qp, Vec::new(), Duration::MAX)?;
        connection.private_data =
            connection.endpoint.with(|progress| std::mem::take(&mut progress.greeting));
        Ok(connection)
    }

    /// Has the callback thread answer the peer from now on.
    pub(super) fn attend(cep: Cep, qp: &Arc<QueuePair>) -> Result<Endpoint<Progress>> {
        // Whoever waits for the connection meets the same error.
        Endpoint::new(cep, Progress::new(qp.clone()), |progress, cep| _ = progress.advance(cep))
    }

    /// Waits for the handshake to end.
    pub(super) fn establish(
        endpoint: Endpoint<Progress>,
        qp: Arc<QueuePair>,
        private_data: Vec<u8>,
        timeout: Duration,
    ) -> Result<Self> {
        let this = Self { endpoint, qp, private_data, loading: Mutex::default() };
        let established = this.wait(timeout, |progress| match &progress.end {
            _ if progress.established => Some(Ok(())),
            Some(end) => {
                Some(Err(progress.failure.take().unwrap_or(Error::Connection(end.clone()))))
            }
            None => None,
        })?;
        established.unwrap_or(Err(Error::Connection(End::TimedOut))).map(|()| this)
    }

    fn wait<R>(
        &self,
        timeout: Duration,
        mut check: impl FnMut(&mut Progress) -> Option<R>,
    ) -> Result<Option<R>> {
        self.endpoint.wait(timeout, |progress| {
            progress.advance(&self.endpoint.cep)?;
            Ok(check(progress))
        })
    }

    /// The peer's private data, followed by zeros: 196 bytes from a server, and 92 from a client.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Why the connection has ended, or `None` if it outlasts `timeout`.
    pub fn ended(&self, timeout: Duration) -> Result<Option<End>> {
        self.wait(timeout, |progress| progress.end.clone())
    }

    /// Disconnects, and waits until the peer has confirmed that or the retries are used up.
    ///
    /// Sends that have not completed may be lost.
    pub fn disconnect(&self) -> Result<()> {
        let cep = &self.endpoint.cep;
        match cep.verb::<CepDreq>(&CepDreqIn { cid: cep.cid, ..Default::default() }) {
            Err(error) if error.status() != Some(Status::InvalidState) => Err(error),
            _ => self.ended(Duration::MAX).map(drop),
        }
    }

    /// Gives both queue pairs a path to migrate to, in place of any that they have. Only the client can.
    ///
    /// The path needs the adapter, MTU and partition of the present one. Migration is armed once a packet has
    /// gone each way.
    pub fn load_alternate_path(&self, path: &PathRecord) -> Result<()> {
        let (_one_at_a_time, cep) = (lock(&self.loading), &self.endpoint.cep);
        let remote_resp_timeout = Options::default().response_timeout;
        let cm_lap =
            raw::CmLap { h_qp: self.qp.object.handle, remote_resp_timeout, ..Default::default() };
        let input = CepLapIn { cid: cep.cid, cm_lap, alt_path: *path, ..Default::default() };
        cep.verb::<CepLap>(&input).map_err(explain)?;
        let outcome = self.wait(Duration::MAX, |progress| {
            progress
                .path_loaded
                .take()
                .or(progress.end.clone().map(|end| Err(Error::Connection(end))))
        })?;
        outcome.unwrap_or(Err(Error::Connection(End::TimedOut)))
    }
}

impl Deref for Connection {
    type Target = QueuePair;

    fn deref(&self) -> &QueuePair {
        &self.qp
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.endpoint.with(|progress| progress.finish(End::Disconnected));
    }
}

fn explain(error: Error) -> Error {
    Error::InvalidArgument(match error.status() {
        Some(Status::InvalidSetting) => {
            "a path must start at a port of the queue pair's adapter, and an alternate one needs the same MTU and partition"
        }
        Some(Status::ResourceBusy) => "the queue pair is in another connection",
        _ => return error,
    })
}

fn path_to(qp: &QueuePair, peer: Guid) -> Result<PathRecord> {
    let adapter = Adapter::open(&qp.object.session, qp.adapter)?;
    for port in
        adapter.query()?.ports.iter().filter(|port| port.attr.link_state == LinkState::Active)
    {
        if let Some(path) = adapter.subnet_administrator(port.attr.number)?.path_to_port(peer)? {
            return Ok(path);
        }
    }
    Err(Error::NoPath(peer))
}
