//! Services that send and receive management datagrams.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use iba::PortNumber;
use iba::mad::{Address, Claim, Interface, Mode};
use iba::verbs::{CompletionStatus, PdType};
use ibal_abi::raw;
use ibal_abi::request::{DeallocPd, DeregMadPool, DeregMadSvc, DestroyQp};
use ibal_sys::{MiscRecord, UnfetchedMad, address_of};
use zerocopy::IntoBytes;

use crate::callbacks::{Delivery, Subscription, new_context};
use crate::object::Object;
use crate::{Adapter, Error, IncomingMad, Result, lock};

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
struct Send {
    _element: Box<raw::MadElement>,
    id: SendId,
    response: Option<UnfetchedMad>,
    status: Option<CompletionStatus>,
    /// Its end goes to a thread in `call`, not to the queue.
    called: bool,
}

enum Entry {
    Received(UnfetchedMad),
    Finished { id: SendId, status: CompletionStatus, response: Option<UnfetchedMad> },
}

/// Messages stay in the driver, under its limits, until their entries are read.
#[derive(Default)]
struct Inbox {
    sends: HashMap<u64, Send>,
    entries: VecDeque<Entry>,
}

impl Inbox {
    fn take(&mut self, record: &MiscRecord) {
        match *record {
            MiscRecord::MadReceived { element, message } => match self.sends.get_mut(&element) {
                Some(send) => send.response = Some(message),
                None => self.entries.push_back(Entry::Received(message)),
            },
            MiscRecord::MadSent { element, status } => match self.sends.get_mut(&element) {
                Some(send) if send.called => send.status = Some(status),
                Some(&mut Send { id, response, .. }) => {
                    self.sends.remove(&element);
                    self.entries.push_back(Entry::Finished { id, status, response });
                }
                // `call` has given up on this send.
                None => {}
            },
            MiscRecord::Event(_) | MiscRecord::CqNotified => {
                panic!("the driver gave {record:?} the context of a MAD service")
            }
        }
    }
}

/// A share of a port's QP0 or QP1. Dropping it cancels its sends.
pub struct MadService {
    service: Arc<Object>,
    pool: Arc<Object>,
    inbox: Arc<(Mutex<Inbox>, Condvar)>,
    _subscription: Subscription<MiscRecord>,
}

impl Adapter {
    /// Opens a service that gets the responses to its own requests, and the requests that `claim` names.
    ///
    /// Only administrators may. A claim that overlaps another on the port gives [`Status::ResourceBusy`](crate::Status::ResourceBusy).
    pub fn mad_service(
        &self,
        port: PortNumber,
        interface: Interface,
        mode: Mode,
        claim: Option<Claim>,
    ) -> Result<MadService> {
        let file = self.object.file();
        let pd = self
            .object
            .child::<DeallocPd>(file.alloc_pd(self.object.handle, PdType::Alias)?, Vec::new());
        let pool = pd.child::<DeregMadPool>(file.register_mad_pool(pd.handle)?, Vec::new());
        let alias = file.create_qp_alias(pd.handle, self.port(port)?.attr.guid, interface)?;
        let alias = pd.child::<DestroyQp>(alias, Vec::new());

        let inbox = Arc::new((Mutex::new(Inbox::default()), Condvar::new()));
        let shared = inbox.clone();
        let subscription = self.object.session.misc.subscribe(new_context(), move |delivery| {
            if let Delivery::Record(record) = delivery {
                lock(&shared.0).take(&record);
                shared.1.notify_all();
            }
        });
        let service =
            file.register_mad_service(alias.handle, mode, claim.as_ref(), subscription.context)?;
        let service = alias.child::<DeregMadSvc>(service, Vec::new());
        Ok(MadService { service, pool, inbox, _subscription: subscription })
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
        let mut element = Box::new(outgoing.element);
        let key = address_of(&raw const *element);
        // The report may come before the ioctl returns, and waits for this lock and so for the entry.
        let mut inbox = lock(&self.inbox.0);
        let id = SendId(self.service.file().send_mad(
            self.service.handle,
            self.pool.handle,
            &mut element,
            outgoing.bytes,
            &outgoing.grh,
        )?);
        inbox
            .sends
            .insert(key, Send { _element: element, id, response: None, status: None, called });
        Ok((key, id))
    }

    /// Ends a send, which is then reported as `Canceled`, and says whether it was still going on.
    pub fn cancel(&self, id: SendId) -> Result<bool> {
        Ok(self.service.file().cancel_mad(self.service.handle, id.0)?)
    }

    /// The next event, or `None` if there is none within `timeout`.
    pub fn next(&self, timeout: Duration) -> Result<Option<MadEvent>> {
        let entry = self.wait(timeout, |inbox| !inbox.entries.is_empty()).entries.pop_front();
        Ok(Some(match entry {
            None => return Ok(None),
            Some(Entry::Received(message)) => MadEvent::Received(self.fetch(message)?),
            Some(Entry::Finished { id, status, response }) => {
                let response = response.map(|message| self.fetch(message)).transpose()?;
                MadEvent::Finished { id, status, response }
            }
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
        let ended = |inbox: &Inbox| inbox.sends[&key].status.is_some();
        let patience = attempts.saturating_mul(2).saturating_add(REPORT_GRACE);
        let send = self.wait(patience, ended).sends.remove(&key);
        let send = send.expect("only the caller removes a called send");
        match (send.response, send.status) {
            (Some(response), _) => self.fetch(response),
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

    fn fetch(&self, message: UnfetchedMad) -> Result<IncomingMad> {
        Ok(self.service.file().fetch_mad(message)?)
    }
}
