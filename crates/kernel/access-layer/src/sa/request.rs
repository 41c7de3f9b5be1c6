//! A request as an object, so that it ends with its instance.

use complib_kmode::mem::Arc;
use complib_kmode::sync::{Event, SpinLock};
use complib_kmode::trace::AL_DBG_SA_REQ;
use complib_kmode::{OrBug, Passive, trace_info};
use iba::mad::sa::SaMad;
use verbs::{Guid, OrNoMemory, Result, Status};

use super::{Answer, Client, TAG};
use crate::AccessLayer;
use crate::mad::{Prepared, Retry, SEND_BYTES, SendId};
use crate::object::{AsyncDestroy, Body, Charge, Instance, Kind, ObjectType, Ref, Resource};

/// More than a request takes beside its object: its send, its datagram, its state and its owner's callback.
const REQUEST_BYTES: u64 = SEND_BYTES + 1024;

/// What an object and the callback of its request share.
pub(super) struct RequestState {
    layer: Arc<AccessLayer>,
    client: Arc<Client>,
    stage: SpinLock<Stage>,
    /// Set once the callback has returned, or never will run.
    callback_done: Event,
    destroy: AsyncDestroy<()>,
    _charge: Charge,
}

#[derive(Clone, Copy)]
enum Stage {
    Unsent,
    Sent(SendId),
    Cancelled,
}

impl RequestState {
    pub(super) fn try_new<K: Kind>(
        layer: &Arc<AccessLayer>,
        client: &Arc<Client>,
        object: &Ref<K>,
    ) -> Result<Arc<Self>> {
        let state = Self {
            layer: layer.clone(),
            client: client.clone(),
            stage: SpinLock::new(Stage::Unsent),
            callback_done: Event::new(),
            destroy: AsyncDestroy::prepare(object)?,
            _charge: Charge::new(object.quotas(), Resource::QueueBytes, REQUEST_BYTES)?,
        };
        Arc::try_new(TAG, state).or_no_memory()
    }

    fn cancel(&self) {
        if let Stage::Sent(id) =
            self.stage.with(|stage| core::mem::replace(stage, Stage::Cancelled))
        {
            // If it has ended already, its callback tells how.
            self.client.agent.cancel(id).ok();
        }
    }

    /// Cancels the request, and waits for its callback.
    pub(super) fn end(&self, passive: Passive) {
        self.cancel();
        self.callback_done.wait(passive);
    }
}

/// Owned by the callback. Dropping it wakes a destroy that waits, and destroys the object unless that is to be kept.
pub(super) struct CallbackGuard {
    pub(super) state: Arc<RequestState>,
    pub(super) keep: bool,
}

impl Drop for CallbackGuard {
    fn drop(&mut self) {
        let state = &self.state;
        if !self.keep {
            // Another destroy may have come first.
            state.destroy.start(&state.layer, ()).ok();
        }
        state.callback_done.set();
    }
}

/// A request whose object exists, so that its owner can be told the handle before any answer.
///
/// Dropping it destroys the object, with no callback. A destroy of the object waits until this has been
/// dropped, or started and answered.
#[must_use = "nothing is sent until `start` is called"]
pub struct Unsent<K> {
    /// The object.
    pub object: Ref<K>,
    pub(super) state: Arc<RequestState>,
    pub(super) prepared: Prepared,
}

impl<K> Unsent<K> {
    /// Sends the request. After `Ok`, its callback runs exactly once.
    pub fn start(self) -> Result<Ref<K>> {
        let Self { object, state, prepared } = self;
        let id = prepared.start()?;
        let before = state.stage.with(|stage| core::mem::replace(stage, Stage::Sent(id)));
        if matches!(before, Stage::Cancelled) {
            state.cancel();
        }
        Ok(object)
    }
}

/// A request that awaits its answer. It destroys itself after its callback.
pub struct SaRequest(Arc<RequestState>);

impl Body for SaRequest {
    fn release(&self, passive: Passive) {
        self.0.end(passive);
    }
}

impl Kind for SaRequest {
    const TYPE: ObjectType = ObjectType::SaRequest;
    const INVALID: Status = Status::InvalidHandle;
    const QUOTA: u32 = 131_072;
}

impl Ref<Instance> {
    /// Prepares a request to a port's subnet administrator. This works at dispatch level, as `done` may run.
    ///
    /// The high half of the transaction ID, of which 31 bits count, tells the administrator who asks. Clients in the
    /// kernel leave it 0. An unknown port gives `InvalidGuid`, and timeout 0 `InvalidSetting`.
    pub fn sa_request(
        &self,
        port: Guid,
        request: &SaMad,
        retry: Retry,
        done: impl FnOnce(Answer) + Send + 'static,
    ) -> Result<Unsent<SaRequest>> {
        let instance = self.hold()?;
        let client = Client::of(&instance.layer, port)?;
        let mut state = None;
        let object = instance.create(|object| {
            let new = RequestState::try_new(&instance.layer, &client, object)?;
            Ok(SaRequest(state.insert(new).clone()))
        })?;
        let state = state.or_bug("an SA request is made without its state").ok_or(Status::Error)?;
        let guard = CallbackGuard { state: state.clone(), keep: false };
        let attribute = request.header.attribute_id.get();
        let prepared = client.prepare(request, retry, move |answer| {
            let outcome = answer.result.map_or_else(Status::name, |()| "IB_SUCCESS");
            trace_info!(
                AL_DBG_SA_REQ,
                "a request for attribute {:#06x} gives {}",
                attribute,
                outcome
            );
            done(answer);
            drop(guard);
        })?;
        Ok(Unsent { object, state, prepared })
    }
}

impl Ref<SaRequest> {
    /// Ends the request with `Canceled`, unless it has ended already. This does not wait.
    pub fn cancel(&self) {
        if let Ok(request) = self.hold() {
            request.0.cancel();
        }
    }
}
