//! Services that send and receive management datagrams.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use iba::PortNumber;
use iba::mad::{Address, Claim, Interface, MAD_SIZE, Mad, Mode};
use iba::packet::Grh;
use iba::verbs::{CompletionStatus, DatagramSource, PdType, QpType, Status};
use ibal_abi::raw;
use ibal_abi::request::{
    self, AllocPd, CancelMad, DeallocPd, DeregMadPool, DeregMadSvc, DestroyQp, GetMiscCbInfo,
    GetMiscCbInfoOut, GetSplQpAlias, MadRecvComp, MadSend, MiscRecordType, RegMadPool, RegMadSvc,
};
use zerocopy::{IntoBytes, transmute_ref};

use crate::callbacks::Route;
use crate::object::Object;
use crate::session::{File, address_of, failed};
use crate::{Adapter, Error, Result, lock};

/// How much longer than its attempts [`MadService::call`] waits for a report that the driver may have lost.
const REPORT_GRACE: Duration = Duration::from_secs(60);

/// A message to send.
#[derive(Clone, Copy)]
#[must_use = "nothing is sent until it is given to a service"]
pub struct OutgoingMad<'a> {
    bytes: &'a [u8],
    grh: raw::Grh,
    element: raw::MadElement,
}

impl<'a> OutgoingMad<'a> {
    /// A message with its headers once, whose send ends when it has left. One that is shorter than a datagram
    /// is padded, and one that is longer needs RMPP.
    pub fn new(message: &'a (impl IntoBytes + zerocopy::Immutable + ?Sized), to: Address) -> Self {
        let grh = to.grh.as_ref().map(raw::Grh::from).unwrap_or_default();
        Self { bytes: message.as_bytes(), grh, element: raw::MadElement::addressed(&to) }
    }

    /// Makes the send last until a response comes, with `retries` + 1 attempts of `timeout` each.
    pub fn awaiting(mut self, timeout: Duration, retries: u32) -> Self {
        self.element.resp_expected = 1;
        self.patience(timeout, retries)
    }

    /// How long RMPP waits for each acknowledgement, and how often it tries again. The default is 5 s and 5.
    pub fn patience(mut self, timeout: Duration, retries: u32) -> Self {
        (self.element.timeout_ms, self.element.retry_cnt) = (millis(timeout), retries);
        self
    }

    /// Uses RMPP even if the class and method do not call for it.
    pub fn rmpp(mut self) -> Self {
        self.element.rmpp_version = iba::mad::rmpp::VERSION;
        self
    }

    /// Gives the message to the sending port's own agents, whatever its address.
    pub fn local(mut self) -> Self {
        self.element.send_opt |= raw::SEND_OPT_LOCAL;
        self
    }
}

/// A timeout as the driver takes it. A negative number would ask for back-off.
pub(crate) fn millis(timeout: Duration) -> u32 {
    timeout.as_nanos().div_ceil(1_000_000).min(i32::MAX as u128) as u32
}

/// A message that has arrived.
#[derive(Clone, Debug)]
pub struct IncomingMad {
    /// Padded with zeros to a whole datagram.
    padded: Vec<u8>,
    length: usize,
    /// Who sent it.
    pub source: DatagramSource,
    /// The global route header of its first packet.
    pub grh: Option<Grh>,
}

impl IncomingMad {
    pub(crate) fn fetch(file: &File, handle: u64, size: u32) -> Result<Self> {
        let (mut element, mut grh) = (raw::MadElement::default(), Grh::default());
        let mut padded = vec![0_u8; MAD_SIZE.max(size as usize)];
        file.verb::<MadRecvComp>(&request::MadRecvCompIn {
            h_mad: handle,
            p_user_mad: address_of(&raw mut element),
            p_mad_buf: address_of(padded.as_mut_ptr()),
            p_grh: address_of(&raw mut grh),
        })?;
        let source = element.source();
        Ok(Self { padded, length: size as usize, source, grh: source.grh_valid.then_some(grh) })
    }

    /// The whole message, with its headers once. Only RMPP makes it longer or shorter than a datagram.
    pub fn bytes(&self) -> &[u8] {
        &self.padded[..self.length]
    }

    /// The start of the message, padded with zeros if need be.
    pub fn mad(&self) -> &Mad {
        transmute_ref!(self.padded.first_chunk::<MAD_SIZE>().expect("it is padded"))
    }

    /// Where an answer goes.
    pub fn reply_address(&self) -> Address {
        Address::back_to(&self.source, self.grh.as_ref())
    }
}

/// Names a send to its service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SendId(u64);

/// What a service has to tell.
#[derive(Clone, Debug)]
pub enum MadEvent {
    /// A request that the service has claimed, or in raw mode also a response.
    Received(IncomingMad),
    /// A send has ended. Each does so once.
    Finished {
        /// Which send.
        id: SendId,
        /// How.
        status: CompletionStatus,
        /// The response. The high half of its transaction ID, which the driver uses, is 0.
        response: Option<IncomingMad>,
    },
}

/// The driver names a send by the address of its element, so each keeps one until it is reported.
#[derive(Default)]
struct Send {
    _element: Box<raw::MadElement>,
    id: u64,
    response: Option<raw::MadRecvRec>,
    status: Option<CompletionStatus>,
    /// Its end goes to a thread in `call`, not to the queue.
    called: bool,
}

enum Entry {
    Received(raw::MadRecvRec),
    Finished(Send),
}

/// Messages stay in the driver, under its limits, until their entries are read.
#[derive(Default)]
struct Inbox {
    sends: HashMap<u64, Send>,
    entries: VecDeque<Entry>,
}

impl Inbox {
    fn take(&mut self, record: &GetMiscCbInfoOut) {
        if record.rec_type == MiscRecordType::MadRecv.to_raw() {
            let received: raw::MadRecvRec = record.record();
            match self.sends.get_mut(&received.p_send_mad) {
                Some(send) => send.response = Some(received),
                None => self.entries.push_back(Entry::Received(received)),
            }
            return;
        }
        let raw::MadSendRec { p_um_mad, wc_status, .. } = record.record();
        let Some(send) = self.sends.get_mut(&p_um_mad) else { return };
        send.status =
            Some(CompletionStatus::from_raw(wc_status).unwrap_or(CompletionStatus::Unknown));
        if !send.called {
            self.entries.extend(self.sends.remove(&p_um_mad).map(Entry::Finished));
        }
    }
}

/// A share of a port's QP0 or QP1. Dropping it cancels its sends.
pub struct MadService {
    service: Arc<Object>,
    pool: Arc<Object>,
    inbox: Arc<(Mutex<Inbox>, Condvar)>,
    _route: Route<GetMiscCbInfo>,
}

impl Adapter {
    /// Opens a service that gets the responses to its own requests, and the requests that `claim` names.
    ///
    /// Only administrators may. A claim that overlaps another on the port gives [`Status::ResourceBusy`].
    pub fn mad_service(
        &self,
        port: PortNumber,
        interface: Interface,
        mode: Mode,
        claim: Option<Claim>,
    ) -> Result<MadService> {
        let file = self.object.file();
        let (h_ca, pd_type) = (self.object.handle, PdType::Alias.to_raw());
        let h_pd =
            file.verb::<AllocPd>(&request::AllocPdIn { h_ca, pd_type, ..Default::default() })?.h_pd;
        let pd = self.object.child::<DeallocPd>(h_pd, Vec::new());
        let pool_key = file.verb::<RegMadPool>(&request::RegMadPoolIn { h_pd })?.pool_key;
        let pool = pd.child::<DeregMadPool>(pool_key, Vec::new());

        let port_guid = self.port(port)?.attr.guid.get().into();
        let mut input = request::GetSplQpAliasIn { h_pd, port_guid, ..Default::default() };
        input.qp_create.qp_type = match interface {
            Interface::Subnet => QpType::Qp0Alias.to_raw(),
            Interface::General => QpType::Qp1Alias.to_raw(),
        };
        let alias = pd.child::<DestroyQp>(file.verb::<GetSplQpAlias>(&input)?.h_qp, Vec::new());

        let inbox = Arc::new((Mutex::new(Inbox::default()), Condvar::new()));
        let shared = inbox.clone();
        let route = self.object.session.misc.route(move |record| {
            lock(&shared.0).take(record);
            shared.1.notify_all();
        });
        let mut input = request::RegMadSvcIn { h_qp: alias.handle, ..Default::default() };
        (input.mad_svc.mad_svc_context, input.mad_svc.svc_type) = (route.context, mode.to_raw());
        claim.inspect(|claim| input.mad_svc.set_claim(claim));
        let output = file.verb::<RegMadSvc>(&input).map_err(|error| match error.status() {
            // The driver keeps the original's misleading status for a clash.
            Some(Status::InsufficientMemory) if claim.is_some() => {
                failed::<RegMadSvc>(Status::ResourceBusy)
            }
            _ => error,
        })?;
        let service = alias.child::<DeregMadSvc>(output.h_mad_svc, Vec::new());
        Ok(MadService { service, pool, inbox, _route: route })
    }
}

impl MadService {
    /// Begins a send, whose end [`Self::next`] reports.
    ///
    /// The driver replaces the high half of a request's transaction ID, except in the connection management class.
    pub fn send(&self, outgoing: OutgoingMad<'_>) -> Result<SendId> {
        self.begin(&outgoing, false).map(|(_, id)| id)
    }

    fn begin(&self, outgoing: &OutgoingMad<'_>, called: bool) -> Result<(u64, SendId)> {
        let size = u32::try_from(outgoing.bytes.len())
            .map_err(|_| failed::<MadSend>(Status::InvalidSetting))?;
        let (p_mad_buf, p_grh) = (address_of(outgoing.bytes), address_of(&raw const outgoing.grh));
        let element = Box::new(raw::MadElement { p_mad_buf, p_grh, size, ..outgoing.element });
        let (key, mut id) = (address_of(&raw const *element), 0_u64);
        // The report may come before the ioctl returns, and waits here for the entry.
        let mut inbox = lock(&self.inbox.0);
        self.service.file().verb::<MadSend>(&request::MadSendIn {
            h_mad_svc: self.service.handle,
            pool_key: self.pool.handle,
            p_mad_element: key,
            size,
            ph_proxy: address_of(&raw mut id),
            ..Default::default()
        })?;
        inbox
            .sends
            .insert(key, Send { _element: element, id, response: None, status: None, called });
        Ok((key, SendId(id)))
    }

    /// Ends a send, which is then reported as `Canceled`, and says whether it was still going on.
    pub fn cancel(&self, id: SendId) -> Result<bool> {
        let input = request::CancelMadIn { h_mad_svc: self.service.handle, h_proxy_element: id.0 };
        match self.service.file().verb::<CancelMad>(&input) {
            Err(error) if error.status() == Some(Status::NotFound) => Ok(false),
            other => other.map(|_| true),
        }
    }

    /// The next event, or `None` if there is none within `timeout`.
    pub fn next(&self, timeout: Duration) -> Result<Option<MadEvent>> {
        let entry = self.wait(timeout, |inbox| !inbox.entries.is_empty()).entries.pop_front();
        Ok(Some(match entry {
            None => return Ok(None),
            Some(Entry::Received(record)) => MadEvent::Received(self.fetch(&record)?),
            Some(Entry::Finished(send)) => MadEvent::Finished {
                id: SendId(send.id),
                status: send.status.unwrap_or(CompletionStatus::Unknown),
                response: send.response.map(|record| self.fetch(&record)).transpose()?,
            },
        }))
    }

    /// Sends a request that is [`awaiting`](OutgoingMad::awaiting) its response, and waits for that.
    pub fn call(&self, request: OutgoingMad<'_>) -> Result<IncomingMad> {
        let raw::MadElement { resp_expected, timeout_ms, retry_cnt, .. } = request.element;
        if resp_expected == 0 {
            return Err(Error::InvalidArgument("a call needs a request that awaits its response"));
        }
        let attempts =
            Duration::from_millis(timeout_ms.into()).saturating_mul(retry_cnt.saturating_add(1));
        let (key, id) = self.begin(&request, true)?;
        let ended = |inbox: &Inbox| inbox.sends.get(&key).is_none_or(|send| send.status.is_some());
        let patience = attempts.saturating_mul(2).saturating_add(REPORT_GRACE);
        let send = self.wait(patience, ended).sends.remove(&key).unwrap_or_default();
        match (send.response, send.status) {
            (Some(response), _) => self.fetch(&response),
            (None, Some(status)) => Err(Error::Mad(status)),
            (None, None) => self.cancel(id).and(Err(Error::Mad(CompletionStatus::TimeoutRetryErr))),
        }
    }

    fn wait(
        &self,
        timeout: Duration,
        ready: impl Fn(&Inbox) -> bool,
    ) -> std::sync::MutexGuard<'_, Inbox> {
        let (inbox, changed) = &*self.inbox;
        let waited = changed.wait_timeout_while(lock(inbox), timeout, |inbox| !ready(inbox));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    fn fetch(&self, record: &raw::MadRecvRec) -> Result<IncomingMad> {
        IncomingMad::fetch(self.service.file(), record.h_mad, record.elem_size)
    }
}
