//! Multicast memberships and service registrations as objects, for clients in the kernel.

use core::marker::PhantomData;

use complib_kmode::mem::Arc;
use complib_kmode::sync::SpinLock;
use complib_kmode::trace::AL_DBG_MCAST;
use complib_kmode::{OrBug, Passive, Work, WorkItem, trace_scope};
use iba::Gid;
use iba::mad::sa::{McMemberRecord, SaMad, ServiceRecord, requests};
use verbs::{Guid, OrNoMemory, Result, Status};

use super::request::{CallbackGuard, RequestState};
use super::{Answer, Client, RecordRef, TAG, Unsent};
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
    state: Arc<RequestState>,
    resources: Arc<Resources>,
    record: PhantomData<R>,
}

/// What a registration gives up when it ends.
struct Resources {
    record_ref: Arc<RecordRef>,
    attachment: SpinLock<Option<Ref<Attachment>>>,
}

impl Resources {
    /// Attaches `qp` to the group that `answer` describes.
    fn attach(&self, passive: Passive, qp: &Ref<Qp>, answer: &Answer) -> Result<()> {
        let group = answer.records::<McMemberRecord>().next().ok_or(Status::RemoteError)?;
        let attachment = qp.attach(passive, group.mgid, group.mlid.get(), None)?;
        self.attachment.with(|slot| *slot = Some(attachment));
        Ok(())
    }
}

impl<R: Registrable> Body for SaRegistration<R> {
    fn release(&self, passive: Passive) {
        self.state.end(passive);
        if let Some(attachment) = self.resources.attachment.with(Option::take) {
            attachment.discard(passive);
        }
        self.resources.record_ref.release();
    }
}

impl<R: Registrable> Kind for SaRegistration<R> {
    const TYPE: ObjectType = R::TYPE;
    const INVALID: Status = R::INVALID;
    const QUOTA: u32 = 65_536;
}

/// Takes the answer to a thread, where a QP can be attached.
struct CompletionWork<F> {
    item: WorkItem,
    resources: Arc<Resources>,
    qp: Option<Ref<Qp>>,
    parts: SpinLock<Option<(Answer, F, CallbackGuard)>>,
}

impl<F: FnOnce(Answer) + Send + 'static> Work for CompletionWork<F> {
    fn work_item(&self) -> &WorkItem {
        &self.item
    }

    fn run(this: &Arc<Self>, passive: Passive) {
        let Some((mut answer, done, mut guard)) =
            this.parts.with(Option::take).or_bug("an SA completion runs without an answer")
        else {
            return;
        };
        RecordRef::complete(&this.resources.record_ref, &answer);
        if let (Some(qp), Ok(())) = (&this.qp, answer.result) {
            answer.result = this.resources.attach(passive, qp, &answer);
        }
        guard.keep = answer.result.is_ok();
        done(answer);
    }
}

/// What a registration is to do.
struct Params<'a> {
    layer: &'a Arc<AccessLayer>,
    port: Guid,
    set: &'a SaMad,
    retry: Retry,
    attach: Option<&'a Ref<Qp>>,
}

fn register<P: Kind, R: Registrable>(
    parent: &Held<'_, P>,
    params: Params<'_>,
    done: impl FnOnce(Answer) + Send + 'static,
) -> Result<Unsent<SaRegistration<R>>> {
    let client = Client::of(params.layer, params.port)?;
    let record_ref = RecordRef::begin(&client, params.set)?;
    let mut shared = None;
    let object = parent.create(|object| {
        let resources =
            Resources { record_ref: record_ref.clone(), attachment: SpinLock::new(None) };
        let resources = Arc::try_new(TAG, resources).or_no_memory()?;
        let state = RequestState::try_new(params.layer, &client, object)?;
        shared = Some((state.clone(), resources.clone()));
        Ok(SaRegistration { state, resources, record: PhantomData })
    });
    let unsent = object.and_then(|object| {
        let (state, resources) =
            shared.or_bug("an SA registration is made without its state").ok_or(Status::Error)?;
        let guard = CallbackGuard { state: state.clone(), keep: false };
        let (item, qp, parts) = (WorkItem::new(), params.attach.cloned(), SpinLock::new(None));
        let work =
            Arc::try_new(TAG, CompletionWork { item, resources, qp, parts }).or_no_memory()?;
        let thread = params.layer.ports.thread.clone();
        let prepared = client.prepare(params.set, params.retry, move |answer| {
            work.parts.with(|parts| *parts = Some((answer, done, guard)));
            thread.queue(&work);
        })?;
        Ok(Unsent { object, state, prepared })
    });
    if unsent.is_err() {
        record_ref.release();
    }
    unsent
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
        register(&instance, Params { layer: &instance.layer, port, set, retry, attach: None }, done)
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
        let params = Params { layer: &instance.layer, port, set, retry, attach };
        match qp.map(Ref::hold).transpose()? {
            Some(qp) if !Arc::ptr_eq(&qp.device, &own.device) => Err(Status::InvalidGuid),
            Some(qp) => register(&qp, params, done),
            None => register(&instance, params, done),
        }
    }
}
