//! Subscriptions to events.

use core::ops::RangeInclusive;
use core::sync::atomic::Ordering::Relaxed;

use iba::mad::sa::{InformInfo, InformInfoRecord, Notice, Record, status};
use verbs::Gid;

use super::{Administrator, Holder, Query, Records};
use crate::limits::MAX_SUBSCRIPTIONS;
use crate::management::agent::MadStatus;
use crate::management::{Agents, Sender};

/// In a filter of sixteen bits.
const ANY: u16 = u16::MAX;
/// The traps for a wrong M_Key, P_Key or Q_Key, whose notices show the key.
const SECURITY_TRAPS: RangeInclusive<u16> = 256..=259;

#[derive(Clone, Copy)]
pub struct Subscription {
    pub subscriber: Sender,
    pub record: InformInfoRecord,
    holder: Holder,
}

/// What tells one subscription of a QP from another.
fn filter_of(info: &InformInfo) -> InformInfo {
    let mut filter = *info;
    (filter.subscribe, filter.reserved) = (1, 0.into());
    if filter.gid != Gid::default() {
        (filter.first_lid, filter.last_lid) = Default::default();
    }
    filter
}

impl Subscription {
    /// Every notice of this subnet is generic.
    pub fn wants(&self, notice: &Notice) -> bool {
        let (info, trap) = (&self.record.info, &notice.trap);
        let (first, last) = (info.first_lid.get(), info.last_lid.get());
        let from_issuer = if info.gid == Gid::default() {
            let last = if last == 0 { first } else { last };
            first == ANY || (first..=last).contains(&trap.issuer_lid.get())
        } else {
            info.gid == notice.issuer_gid
        };
        let [high, middle, low] = trap.producer;
        let producer = u32::from_be_bytes([0, high, middle, low]);
        from_issuer
            && info.is_generic != 0
            && [ANY, (trap.generic_type & 0x7f).into()].contains(&info.severity.get())
            && [ANY, trap.trap_number.get()].contains(&info.trap_number.get())
            && [InformInfo::ANY_PRODUCER, producer].contains(&info.producer())
    }
}

impl Administrator {
    pub(super) fn find_subscriptions(
        &self,
        query: &Query<'_, InformInfoRecord>,
        records: &mut Records,
    ) -> Result<(), MadStatus> {
        for &Subscription { mut record, .. } in &self.subscriptions {
            if !query.trusted {
                record.info.set_qp(0);
            }
            if record.matches(query.record, query.mask) {
                records.push(&record)?;
            }
        }
        Ok(())
    }
}

impl Agents<'_> {
    /// Whether a subscription names ports that the subnet has or may have.
    fn knows_issuer(&self, info: &InformInfo) -> bool {
        match info.first_lid.get() {
            _ if info.gid != Gid::default() => self.port_of(info.gid).is_some(),
            lid => lid == ANY || lid <= self.subnet.switch.unicast_top.load(Relaxed),
        }
    }

    /// Begins, renews or ends a subscription.
    pub(super) fn subscribe(
        &mut self,
        subscriber: Sender,
        request: &Query<'_, InformInfo>,
    ) -> Result<InformInfo, MadStatus> {
        let mut info = *request.record;
        let is_secret = info.is_generic != 0 && SECURITY_TRAPS.contains(&info.trap_number.get());
        let begins = info.subscribe == 1;
        if info.subscribe > 1
            || (is_secret && !request.trusted)
            || (begins && !self.knows_issuer(&info))
        {
            return Err(status::INVALID_REQUEST);
        }
        if begins {
            info.set_qp(subscriber.qp);
        }
        let subscriber_gid = self.subnet.switch.link(subscriber.link).gid();
        let record = InformInfoRecord { subscriber_gid, info, ..Default::default() };
        let subscriptions = &mut self.administrator()?.subscriptions;
        let known = subscriptions.iter().position(|known| {
            (known.subscriber.link, known.subscriber.qp) == (subscriber.link, subscriber.qp)
                && filter_of(&known.record.info) == filter_of(&info)
        });
        match (known, begins) {
            (Some(_), true) => {}
            (Some(index), false) => _ = subscriptions.remove(index),
            (None, false) => return Err(status::INVALID_REQUEST),
            (None, true) => {
                let holders = subscriptions.iter().map(|known| Some(known.holder));
                request.holder.admit(MAX_SUBSCRIPTIONS, subscriptions.len(), holders)?;
                let subscription = Subscription { subscriber, record, holder: request.holder };
                subscriptions.try_push(subscription).map_err(|_| status::NO_RESOURCES)?;
            }
        }
        Ok(*request.record)
    }
}
