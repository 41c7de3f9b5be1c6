//! An established connection.

use std::ops::Deref;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use iba::Guid;
use iba::mad::sa::PathRecord;
use iba::verbs::{LinkState, Status};
use ibal_abi::Request;
use ibal_abi::request::*;

use super::endpoint::{Endpoint, outcome, put};
use super::{End, Options};
use crate::{Adapter, Error, QueuePair, Result, lock};

/// An RC or UC queue pair that is connected and ready to send. It dereferences to the queue pair.
///
/// It is not [`ibal::Connection`](crate::Connection), which holds the settings for connecting without the manager.
///
/// When the connection ends, for whatever reason, the queue pair goes to the error state, which flushes its
/// requests. Dropping the connection disconnects it without waiting.
pub struct Connection {
    /// Declared first, so that the peer gets a DREQ before the queue pair is destroyed.
    endpoint: Endpoint,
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
        let mut input = CepConnectIn {
            h_qp: qp.object.handle,
            svc_id: service_id.into(),
            primary_path: *path,
            alt_path: options.alternate.unwrap_or_default(),
            flags: if options.alternate.is_some() { CepConnectIn::HAS_ALT_PATH } else { 0 },
            access_ctrl: options.access.bits(),
            resp_res: options.reads,
            init_depth: options.reads,
            remote_resp_timeout: options.response_timeout,
            local_resp_timeout: options.response_timeout,
            max_cm_retries: options.message_retries,
            retry_cnt: options.retries,
            rnr_nak_timeout: options.rnr_timeout,
            rnr_retry_cnt: options.rnr_retries,
            ..Default::default()
        };
        input.pdata_len = put(
            &mut input.pdata,
            options.private_data,
            "a client can send at most 92 bytes of private data",
        )?;
        let session = qp.object.session.clone();
        let output = session.main.request::<CepConnect>(&input)?;
        let private_data = outcome::<CepConnect>(&output).map_err(explain)?;
        Ok(Self::new(Endpoint { session, cid: output.cid }, qp, private_data))
    }

    pub(super) fn new(endpoint: Endpoint, qp: Arc<QueuePair>, private_data: Vec<u8>) -> Self {
        Self { endpoint, qp, private_data, loading: Mutex::default() }
    }

    /// The peer's private data, followed by zeros: 196 bytes from a server, and 92 from a client.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Why the connection has ended, or `None` if it outlasts `timeout`.
    pub fn ended(&self, timeout: Duration) -> Result<Option<End>> {
        let mut pending = self.endpoint.session.main.start::<CepWaitEnd>(&self.endpoint.id())?;
        let Some(output) = pending.wait(timeout)? else { return Ok(None) };
        match outcome::<CepWaitEnd>(&output) {
            Err(Error::Connection(end)) => Ok(Some(end)),
            Err(error) => Err(error),
            Ok(_) => Err(Error::BadAnswer(CepWaitEnd::NAME)),
        }
    }

    /// Disconnects, and waits until the peer has confirmed that or the retries are used up.
    ///
    /// Sends that have not completed may be lost.
    pub fn disconnect(&self) -> Result<()> {
        self.endpoint.verb::<CepDisconnect>(&self.endpoint.id()).map(drop)
    }

    /// Gives both queue pairs a path to migrate to, in place of any that they have. Only the client can.
    ///
    /// The path needs the adapter, MTU and partition of the present one. Migration is armed once a packet has
    /// gone each way.
    pub fn load_alternate_path(&self, path: &PathRecord) -> Result<()> {
        let _one_at_a_time = lock(&self.loading);
        let input = CepLoadPathIn {
            cid: self.endpoint.cid,
            remote_resp_timeout: Options::default().response_timeout,
            alt_path: *path,
            ..Default::default()
        };
        let output = self.endpoint.session.main.request::<CepLoadPath>(&input)?;
        outcome::<CepLoadPath>(&output).map(drop).map_err(explain)
    }
}

impl Deref for Connection {
    type Target = QueuePair;

    fn deref(&self) -> &QueuePair {
        &self.qp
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
