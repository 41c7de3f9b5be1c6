//! Events about adapters and ports.

use std::sync::Arc;
use std::time::Duration;

use iba::Guid;
use iba::verbs::{PnpClass, PnpEvent, Status};
use ibal_abi::request::{self, DeregPnp, PnpEventOut, PollPnp, RearmPnp, RegPnp};
use ibal_abi::{ntstatus, raw};
use zerocopy::{FromBytes, IntoBytes};

use crate::session::{Pending, Session, address_of, failed};
use crate::{Attributes, Error, PortInfo, Result};

/// Something that happened to an adapter or a port.
#[derive(Clone, Debug)]
pub struct PnpNotice {
    /// What happened.
    pub event: PnpEvent,
    /// The adapter or port that it happened to. [`PnpEvent::RegComplete`] has none.
    pub guid: Option<Guid>,
    /// The adapter at that time, except after a removal.
    pub adapter: Option<Attributes>,
}

impl PnpNotice {
    /// The port at that time, for an event about a port other than its removal.
    pub fn port(&self) -> Option<&PortInfo> {
        self.event.class().filter(|&class| class == PnpClass::Port)?;
        self.adapter.as_ref()?.ports.iter().find(|port| Some(port.attr.guid) == self.guid)
    }

    fn parse(record: &[u8]) -> Option<Self> {
        let (head, _) = raw::PnpRec::read_from_prefix(record).ok()?;
        let event = PnpEvent::from_raw(head.pnp_event)?;
        let (base, block) = match event.class() {
            Some(PnpClass::Ca) => raw::PnpCaRec::read_from_prefix(record)
                .map(|(rec, rest)| (rec.p_ca_attr, rest))
                .ok()?,
            Some(PnpClass::Port) => raw::PnpPortRec::read_from_prefix(record)
                .map(|(rec, rest)| (rec.p_ca_attr, rest))
                .ok()?,
            None => (0, record),
        };
        let adapter = (base != 0).then(|| Attributes::parse(block, base)).transpose().ok()?;
        Some(Self { event, guid: Guid::new(head.guid.get()), adapter })
    }
}

/// A registration for PnP events, from [`Instance::watch`](crate::Instance::watch).
pub struct PnpWatch {
    handle: u64,
    next: Pending<PnpEventOut>,
    /// The event that was fetched last. The driver ignores an answer that it has had.
    fetched: u64,
    session: Arc<Session>,
}

impl PnpWatch {
    pub(crate) fn register(session: &Arc<Session>, class: PnpClass) -> Result<Self> {
        let (mut status, mut handle) = (Status::NotDone.to_raw(), 0_u64);
        let mut next = session.pnp.start::<RegPnp>(&request::RegPnpIn {
            pnp_class: class.to_raw() | request::PNP_REG_COMPLETE,
            p_status: address_of(&raw mut status),
            p_hdl: address_of(&raw mut handle),
            ..Default::default()
        });
        // A request that was refused outright wrote no status, and has its own. That may come after
        // the call has returned.
        if status == Status::NotDone.to_raw() {
            next = next.and_then(|mut next| next.wait(Duration::MAX).map(|_| next));
        } else {
            Status::result_of(status).map_err(failed::<RegPnp>)?;
        }
        Ok(Self { handle, next: next?, fetched: 0, session: session.clone() })
    }

    /// The next event, or `None` if there is none within `timeout`.
    ///
    /// The driver keeps 4,096 events for a slow reader. If more pile up, this gives those and then fails.
    /// Any other failure loses no event.
    pub fn next(&mut self, timeout: Duration) -> Result<Option<PnpNotice>> {
        let event = match self.wait(timeout) {
            // Windows cancels a request when the thread that sent it ends.
            Err(Error::Request { ntstatus: ntstatus::CANCELLED, .. }) => self.wait(timeout),
            other => other,
        };
        let Some(event) = event? else { return Ok(None) };
        let mut record = vec![0; event.evt_size as usize];
        self.session.main.bytes::<PollPnp>(event.evt_hdl.as_bytes(), &mut record)?;
        self.fetched = event.evt_hdl;
        self.rearm()?;
        PnpNotice::parse(&record)
            .map(Some)
            .ok_or(Error::BadAnswer(<PollPnp as ibal_abi::Request>::NAME))
    }

    /// Waits for the request, and replaces it if it has failed.
    fn wait(&mut self, timeout: Duration) -> Result<Option<PnpEventOut>> {
        self.next.wait(timeout).or_else(|error| self.rearm().and(Err(error)))
    }

    fn rearm(&mut self) -> Result<()> {
        let answer = request::RearmPnpIn {
            pnp_hdl: self.handle,
            last_evt_hdl: self.fetched,
            ..Default::default()
        };
        self.next = self.session.pnp.start::<RearmPnp>(&answer)?;
        Ok(())
    }
}

impl Drop for PnpWatch {
    fn drop(&mut self) {
        // If this fails, the registration ends with the instance.
        let _ = self.session.pnp.request::<DeregPnp>(&request::DeregPnpIn { h_pnp: self.handle });
    }
}
