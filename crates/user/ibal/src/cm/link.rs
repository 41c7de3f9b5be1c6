//! Following a connection's state, for those who wait for it.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use iba::verbs::QpState;
use ibal_abi::Request;
use ibal_abi::request::{CepOutcomeOut, CepQuery, CepQueryOut, Cid};

use super::End;
use super::endpoint::{Endpoint, is_settled, outcome};
use crate::callbacks::Subscription;
use crate::monitor::Signal;
use crate::outlet::{Origin, Outlet};
use crate::session::Session;
use crate::{Error, Event, QueuePair, Result, Source, lock};

/// The handles of a connection. It owns neither them nor the instance, so no other thread delays their end.
pub struct Link {
    session: Weak<Session>,
    cid: Cid,
    h_qp: u64,
    qp_number: u32,
    source: Source,
    outlet: Outlet,
    /// Raised when the connection may have been established or have ended.
    pub changed: Signal,
    /// The first end that was seen.
    end: OnceLock<End>,
    is_reported: AtomicBool,
}

impl Link {
    fn session(&self) -> Result<Arc<Session>> {
        self.session.upgrade().ok_or(Error::NotLoaded)
    }

    fn query(&self) -> Result<CepQueryOut> {
        Ok(self.session()?.main.verb::<CepQuery>(&self.cid)?)
    }

    /// The peer's private data once the connection is established, and an error if it has ended before that.
    pub fn handshake(&self) -> Result<Option<Vec<u8>>> {
        let handshake = self.query()?.handshake;
        is_settled(&handshake).then(|| outcome::<CepQuery>(&handshake)).transpose()
    }

    /// What the connection manager says about the end, in the driver's form.
    pub fn managed_end(&self) -> Result<Option<CepOutcomeOut>> {
        Ok(Some(self.query()?.end).filter(is_settled))
    }

    /// Why the connection has ended, if it has.
    pub fn end(&self) -> Result<Option<End>> {
        if let Some(end) = self.end.get() {
            return Ok(Some(end.clone()));
        }
        // Any end takes the queue pair to the error state, so that is a failure only if no end shows afterwards.
        let qp = self.session()?.main.query_qp(self.h_qp);
        let end = match self.managed_end()?.map(|end| outcome::<CepQuery>(&end)) {
            Some(Err(Error::Connection(end))) => end,
            Some(Err(error)) => return Err(error),
            Some(Ok(_)) => return Err(Error::BadAnswer(CepQuery::NAME)),
            None if qp.is_ok_and(|qp| qp.state == QpState::Error) => End::QpFailed,
            None => return Ok(None),
        };
        Ok(Some(self.end.get_or_init(|| end).clone()))
    }

    fn suspect(self: &Arc<Self>) {
        self.outlet.mark(Arc::downgrade(self));
        self.changed.raise();
    }
}

impl Origin for Link {
    fn event(&self) -> Option<Event> {
        match self.end() {
            Ok(end) => end
                .filter(|_| !self.is_reported.swap(true, Ordering::Relaxed))
                .map(|end| Event::Ended(self.source, end)),
            // The connection may have been dropped since the reader got hold of it.
            Err(_) if self.is_reported.load(Ordering::Relaxed) => None,
            Err(_) => Some(Event::Lost),
        }
    }
}

/// Has a [`Link`] hear of all that concerns it, until this is dropped.
pub struct Watch {
    pub link: Arc<Link>,
    links: Arc<Links>,
    _subscription: Subscription<()>,
}

impl Watch {
    /// The event stream hears nothing of the connection before [`Self::publish`].
    pub fn new(endpoint: &Endpoint, qp: &QueuePair) -> Result<Self> {
        let session = &endpoint.session;
        let link = Arc::new(Link {
            session: Arc::downgrade(session),
            cid: endpoint.id(),
            h_qp: qp.object.handle,
            qp_number: qp.number(),
            source: qp.source(),
            outlet: session.outlet.clone(),
            changed: Signal::default(),
            end: OnceLock::new(),
            is_reported: AtomicBool::new(true),
        });
        let told = link.clone();
        let _subscription =
            session.connections()?.subscribe(endpoint.cid.into(), move |_| told.suspect());
        let mut links = lock(&session.links.0);
        links.by_source.insert(link.source, link.clone());
        links.by_number.insert((link.qp_number, link.source), link.clone());
        Ok(Self { link, links: session.links.clone(), _subscription })
    }

    /// Has the event stream report the connection's end, even if that has come already.
    pub fn publish(&self) {
        self.link.is_reported.store(false, Ordering::Relaxed);
        self.link.outlet.mark(Arc::downgrade(&self.link));
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.link.is_reported.store(true, Ordering::Relaxed);
        let mut links = lock(&self.links.0);
        // The queue pair may be in its next connection.
        let Link { source, qp_number, .. } = *self.link;
        if links.by_source.get(&source).is_some_and(|link| Arc::ptr_eq(link, &self.link)) {
            links.by_source.remove(&source);
            links.by_number.remove(&(qp_number, source));
        }
    }
}

/// The latest connection of each of an instance's queue pairs.
#[derive(Default)]
pub struct Links(Mutex<Tables>);

#[derive(Default)]
struct Tables {
    by_source: HashMap<Source, Arc<Link>>,
    /// Queue pairs of different adapters may have one number.
    by_number: BTreeMap<(u32, Source), Arc<Link>>,
}

impl Links {
    /// Has those who wait for the end of this queue pair's connection look at it.
    pub fn suspect(&self, qp: Source) {
        let link = lock(&self.0).by_source.get(&qp).cloned();
        link.inspect(Link::suspect);
    }

    /// Likewise for the queue pair that a completion names, or for all if its adapter names none.
    pub fn suspect_number(&self, number: Option<u32>) {
        let (first, last) = number.map_or((0, u32::MAX), |number| (number, number));
        let range = (first, Source::Qp(0))..=(last, Source::Qp(u64::MAX));
        let links = Vec::from_iter(lock(&self.0).by_number.range(range).map(|(_, it)| it.clone()));
        links.iter().for_each(Link::suspect);
    }
}
