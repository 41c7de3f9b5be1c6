//! Service records.

use complib_kmode::time::{Duration, Instant};
use iba::mad::sa::{Record, ServiceRecord, status};

use super::{Administrator, Query, Records};
use crate::limits::MAX_SERVICES;
use crate::management::agent::Refusal;

/// The components that tell one service from another.
const IDENTITY: u64 = ServiceRecord::SERVICE_ID | ServiceRecord::GID | ServiceRecord::PKEY;
const FOR_EVER: u32 = u32::MAX;

pub struct Service {
    pub record: ServiceRecord,
    expires: Option<Instant>,
}

impl Service {
    /// The record as anyone may see it.
    fn shown(&self) -> ServiceRecord {
        ServiceRecord { key: [0; 16], ..self.record }
    }
}

impl Administrator {
    fn expire_services(&mut self) {
        let now = Instant::now();
        self.services.retain(|service| service.expires.is_none_or(|expires| now < expires));
    }

    fn position_of(&mut self, record: &ServiceRecord) -> Option<usize> {
        self.expire_services();
        self.services.iter().position(|service| service.record.matches(record, IDENTITY))
    }

    pub(super) fn find_services(
        &mut self,
        query: &Query<'_, ServiceRecord>,
        records: &mut Records,
    ) -> Result<(), Refusal> {
        self.expire_services();
        let mut found =
            self.services.iter().filter(|service| service.record.matches(query.record, query.mask));
        found.try_for_each(|service| records.push(&service.shown()))
    }

    /// Adds a service, or replaces the one with the same identity.
    pub(super) fn register(
        &mut self,
        query: &Query<'_, ServiceRecord>,
    ) -> Result<ServiceRecord, Refusal> {
        if !query.has(ServiceRecord::SERVICE_ID | ServiceRecord::GID) {
            return Err(status::INVALID_REQUEST);
        }
        let mut record = *query.record;
        if !query.has(ServiceRecord::LEASE) {
            record.lease_seconds.set(FOR_EVER);
        }
        let lease = record.lease_seconds.get();
        let service = Service {
            record,
            expires: (lease != FOR_EVER)
                .then(|| Instant::now() + Duration::from_secs(lease.into())),
        };
        let shown = service.shown();
        match self.position_of(&record) {
            Some(index) => self.services[index] = service,
            None if self.services.len() == MAX_SERVICES => return Err(status::NO_RESOURCES),
            None => self.services.try_push(service).map_err(|_| status::NO_RESOURCES)?,
        }
        Ok(shown)
    }

    pub(super) fn deregister(
        &mut self,
        query: &Query<'_, ServiceRecord>,
    ) -> Result<ServiceRecord, Refusal> {
        let service = self.position_of(query.record).and_then(|index| self.services.remove(index));
        service.map(|service| service.shown()).ok_or(status::NO_RECORDS)
    }
}
