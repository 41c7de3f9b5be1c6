//! Service records.

use complib_kmode::OrBug;
use complib_kmode::mem::Vec;
use complib_kmode::time::{Duration, Instant};
use iba::mad::sa::{Record, ServiceRecord, status};
use verbs::{Gid, Guid};

use super::{Holder, Query, Records, has_pkey};
use crate::TAG;
use crate::limits::MAX_SERVICES;
use crate::management::Agents;
use crate::management::agent::MadStatus;

const FOR_EVER: u32 = u32::MAX;

struct Service {
    record: ServiceRecord,
    expires: Option<Instant>,
    /// Who registered it first. If a replacement changed that, a holder could take more than its share.
    holder: Holder,
}

/// What tells one service from another.
fn identity(record: &ServiceRecord) -> (u64, Gid, u16) {
    (record.id.get(), record.gid, record.pkey.get())
}

/// The record as the requester may see it.
fn shown(record: &ServiceRecord, query: &Query<'_, ServiceRecord>) -> ServiceRecord {
    ServiceRecord { key: if query.trusted { record.key } else { [0; 16] }, ..*record }
}

pub struct Services {
    /// In the order of their identities.
    services: Vec<Service>,
    /// No lease ends before this.
    first_expiry: Option<Instant>,
}

impl Services {
    pub fn new() -> Self {
        Self { services: Vec::new(TAG), first_expiry: None }
    }

    pub fn forget(&mut self, port: Guid) {
        self.services.retain(|service| service.record.gid.guid() != Some(port));
    }

    fn expire(&mut self) {
        let now = Instant::now();
        if self.first_expiry.is_some_and(|first| first <= now) {
            self.services.retain(|service| service.expires.is_none_or(|expires| now < expires));
            self.first_expiry = self.services.iter().filter_map(|service| service.expires).min();
        }
    }

    /// Where the service is, or else where it belongs.
    fn position_of(&mut self, record: &ServiceRecord) -> Result<usize, usize> {
        self.expire();
        self.services.binary_search_by_key(&identity(record), |service| identity(&service.record))
    }

    pub(super) fn find(
        &mut self,
        query: &Query<'_, ServiceRecord>,
        records: &mut Records,
    ) -> Result<(), MadStatus> {
        self.expire();
        let all = self.services.iter().map(|service| &service.record);
        all.filter(|record| record.matches(query.record, query.mask))
            .try_for_each(|record| records.push(&shown(record, query)))
    }

    /// Adds a service, or replaces the one with the same identity.
    fn register(&mut self, query: &Query<'_, ServiceRecord>) -> Result<ServiceRecord, MadStatus> {
        if !query.has(ServiceRecord::SERVICE_ID | ServiceRecord::GID) {
            return Err(status::INVALID_REQUEST);
        }
        let mut record = *query.record;
        if !query.has(ServiceRecord::LEASE) {
            record.lease_seconds.set(FOR_EVER);
        }
        let lease = record.lease_seconds.get();
        let expires =
            (lease != FOR_EVER).then(|| Instant::now() + Duration::from_secs(lease.into()));
        let service = Service { record, expires, holder: query.holder };
        match self.position_of(&record) {
            Ok(index) => {
                let known =
                    self.services.get_mut(index).or_bug("a service is found outside its list");
                let known = known.ok_or(status::NO_RESOURCES)?;
                *known = Service { holder: known.holder, ..service };
            }
            Err(index) => {
                let holders = self.services.iter().map(|service| Some(service.holder));
                query.holder.admit(MAX_SERVICES, self.services.len(), holders)?;
                self.services.try_insert(index, service).map_err(|_| status::NO_RESOURCES)?
            }
        }
        self.first_expiry = self.first_expiry.into_iter().chain(expires).min();
        if !query.has(ServiceRecord::PKEY) {
            record.pkey.set(u16::MAX);
        }
        Ok(shown(&record, query))
    }

    fn deregister(&mut self, query: &Query<'_, ServiceRecord>) -> Result<ServiceRecord, MadStatus> {
        let index = self.position_of(query.record).or(Err(status::NO_RECORDS))?;
        let service = self.services.remove(index).or_bug("a service is found outside its list");
        Ok(shown(&service.ok_or(status::NO_RESOURCES)?.record, query))
    }
}

impl Agents<'_> {
    /// Refuses a service in a partition that its port, or the requester's, is not in.
    fn check_partition(&self, query: &Query<'_, ServiceRecord>) -> Result<(), MadStatus> {
        let Some(pkey) = query.given(ServiceRecord::PKEY, query.record.pkey.get()) else {
            return Ok(());
        };
        let is_member = |link| has_pkey(self.subnet.switch.link(link), pkey);
        let gid =
            query.given(ServiceRecord::GID, query.record.gid).filter(|gid| !gid.is_multicast());
        // OpenSM goes by the GUID, whatever the prefix.
        let is_at = |gid: Gid, link| gid.guid() == Some(self.subnet.switch.link(link).guid);
        let can_offer = |gid| self.end_ports().any(|link| is_at(gid, link) && is_member(link));
        if is_member(query.requester) && gid.is_none_or(can_offer) {
            Ok(())
        } else {
            Err(status::INVALID_REQUEST)
        }
    }

    pub(super) fn register(
        &mut self,
        query: &Query<'_, ServiceRecord>,
    ) -> Result<ServiceRecord, MadStatus> {
        self.check_partition(query)?;
        self.administrator()?.services.register(query)
    }

    pub(super) fn deregister(
        &mut self,
        query: &Query<'_, ServiceRecord>,
    ) -> Result<ServiceRecord, MadStatus> {
        self.check_partition(query)?;
        self.administrator()?.services.deregister(query)
    }
}
