//! Multicast memberships and service registrations as objects, for clients in the kernel.

use core::marker::PhantomData;

use complib_kmode::mem::Arc;
use complib_kmode::sync::SpinLock;
use complib_kmode::trace::AL_DBG_MCAST;
use complib_kmode::{Passive, Work, WorkItem, trace_scope};
use iba::Gid;
use iba::mad::sa::{McMemberRecord, SaMad, ServiceRecord, requests};
use verbs::{Guid, OrNoMemory, Result, Status};

use super::exchange::{Ending, Exchange};
use super::{Answer, Client, Lease, TAG, Unsent};
use crate::AccessLayer;
use crate::mad::Retry;
use crate::object::{Body, Held, Instance, Kind, ObjectType, Ref};
use crate::resource::{Attachment, Qp};

/// A record that a client can set.
pub trait Registrable: Send + Sync + 'static {
    /// The type of its object.
    const TYPE: ObjectType;
    /// The status for a handle that does not lead to one.
    const INVALID: Status;
}

impl Registrable for McMemberRecord {
    const TYPE: ObjectType = ObjectType::Multicast;
    const INVALID: Status = Status::InvalidMcastHandle;
}

impl Registrable for ServiceRecord {
    const TYPE: ObjectType = ObjectType::ServiceRegistration;
    const INVALID: Status = Status::InvalidHandle;
}

/// A membership or a registration. Destroying it deletes the record; if the Set fails, it destroys itself.
pub struct SaRegistration<R> {
    exchange: Arc<Exchange>,
    holdings: Arc<Holdings>,
    record: PhantomData<R>,
}

struct Holdings {
    lease: Arc<Lease>,
    attachment: SpinLock<Option<Ref<Attachment>>>,
}

impl<R: Registrable> Body for SaRegistration<R> {
    fn release(&self, passive: Passive) {
        self.exchange.end(passive);
        if let Some(attachment) = self.holdings.attachment.with(Option::take) {
            attachment.discard(passive);
        }
        self.holdings.lease.release();
    }
}

impl<R: Registrable> Kind for SaRegistration<R> {
    const TYPE: ObjectType = R::TYPE;
    const INVALID: Status = R::INVALID;
    const QUOTA: u32 = 65_536;
}

/// Takes the answer to a thread, where a QP can be attached.
struct Conclusion<F> {
    item: WorkItem,
    holdings: Arc<Holdings>,
    qp: Option<Ref<Qp>>,
    parts: SpinLock<Option<(Answer, F, Ending)>>,
}

impl<F: FnOnce(Answer) + Send + 'static> Work for Conclusion<F> {
    fn work_item(&self) -> &WorkItem {
        &self.item
    }

    fn run(this: &Arc<Self>, passive: Passive) {
        let Some((mut answer, done, mut ending)) = this.parts.with(Option::take) else { return };
        Lease::settle(&this.holdings.lease, &answer);
        if let (Some(qp), Ok(())) = (&this.qp, answer.result) {
            let group = answer.records::<McMemberRecord>().next().ok_or(Status::RemoteError);
            answer.result = group
                .and_then(|group| qp.attach(passive, group.mgid, group.mlid.get(), None))
                .map(|attachment| this.holdings.attachment.with(|slot| *slot = Some(attachment)));
        }
        ending.keep = answer.result.is_ok();
        done(answer);
    }
}

/// What an enrolment is to do.
struct Terms<'a> {
    layer: &'a Arc<AccessLayer>,
    port: Guid,
    set: &'a SaMad,
    retry: Retry,
    attach: Option<&'a Ref<Qp>>,
}

fn enrol<P: Kind, R: Registrable>(
    parent: &Held<'_, P>,
    terms: Terms<'_>,
    done: impl FnOnce(Answer) + Send + 'static,
) -> Result<Unsent<SaRegistration<R>>> {
    let client = Client::of(terms.layer, terms.port)?;
    let lease = Lease::begin(&client, terms.set)?;
    let mut shared = None;
    let object = parent.create(|object| {
        let holdings = Holdings { lease: lease.clone(), attachment: SpinLock::new(None) };
        let holdings = Arc::try_new(TAG, holdings).or_no_memory()?;
        let exchange = Exchange::try_new(terms.layer, &client, object)?;
        shared = Some((exchange.clone(), holdings.clone()));
        Ok(SaRegistration { exchange, holdings, record: PhantomData })
    });
    let unsent = object.and_then(|object| {
        let (exchange, holdings) = shared.ok_or(Status::InvalidState)?;
        let ending = Ending { exchange: exchange.clone(), keep: false };
        let (item, qp, parts) = (WorkItem::new(), terms.attach.cloned(), SpinLock::new(None));
        let conclusion =
            Arc::try_new(TAG, Conclusion { item, holdings, qp, parts }).or_no_memory()?;
        let thread = terms.layer.ports.thread.clone();
        let prepared = client.prepare(terms.set, terms.retry, move |answer| {
            conclusion.parts.with(|parts| *parts = Some((answer, done, ending)));
            thread.queue(&conclusion);
        })?;
        Ok(Unsent { object, exchange, prepared })
    });
    unsent.inspect_err(|_| lease.release())
}

impl Ref<Instance> {
    /// Prepares to register a service. `mask` names the components that count, as for [`requests::register`].
    ///
    /// This works at dispatch level. `done` must not block.
    pub fn register_service(
        &self,
        port: Guid,
        service: &ServiceRecord,
        mask: u64,
        retry: Retry,
        done: impl FnOnce(Answer) + Send + 'static,
    ) -> Result<Unsent<SaRegistration<ServiceRecord>>> {
        let instance = self.hold()?;
        let set = &requests::register(service, mask);
        enrol(&instance, Terms { layer: &instance.layer, port, set, retry, attach: None }, done)
    }

    /// Prepares to join a port to the group that `member` names, or with `create` defines. Its port GID is filled in.
    ///
    /// With a QP, the membership is that QP's child, and a member that receives is attached before `done` runs.
    /// This works at dispatch level. `done` must not block.
    pub fn join(
        &self,
        port: Guid,
        qp: Option<&Ref<Qp>>,
        (member, create): (&McMemberRecord, bool),
        retry: Retry,
        done: impl FnOnce(Answer) + Send + 'static,
    ) -> Result<Unsent<SaRegistration<McMemberRecord>>> {
        trace_scope!(AL_DBG_MCAST);
        let instance = self.hold()?;
        let own = instance.layer.mad_port(port).ok_or(Status::InvalidGuid)?;
        let mut member = *member;
        let first_gid = own.device.attributes().port(own.number)?.gids.first().copied();
        member.port_gid = Gid::new(first_gid.map_or(Gid::DEFAULT_PREFIX, Gid::prefix), port);
        let receives =
            member.join_state() & (McMemberRecord::FULL_MEMBER | McMemberRecord::NON_MEMBER) != 0;
        let (set, attach) = (&requests::join(&member, create), qp.filter(|_| receives));
        let terms = Terms { layer: &instance.layer, port, set, retry, attach };
        match qp.map(Ref::hold).transpose()? {
            Some(qp) if !Arc::ptr_eq(&qp.device, &own.device) => Err(Status::InvalidGuid),
            Some(qp) => enrol(&qp, terms, done),
            None => enrol(&instance, terms, done),
        }
    }
}
