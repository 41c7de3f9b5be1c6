//! A request as an object, so that it ends with its instance.

use complib_kmode::mem::Arc;
use complib_kmode::sync::{Event, SpinLock};
use complib_kmode::trace::AL_DBG_SA_REQ;
use complib_kmode::{Passive, trace_info};
use iba::mad::sa::SaMad;
use verbs::{Guid, OrNoMemory, Result, Status};

use super::{Answer, Client, TAG};
use crate::AccessLayer;
use crate::mad::{Prepared, Retry, SendId};
use crate::object::{Body, Instance, Kind, LateDestroy, ObjectType, Ref};

/// What an object and the callback of its request share.
pub(super) struct Exchange {
    layer: Arc<AccessLayer>,
    client: Arc<Client>,
    stage: SpinLock<Stage>,
    /// Set once the callback has returned, or never will run.
    over: Event,
    destroy: LateDestroy<()>,
}

#[derive(Clone, Copy)]
enum Stage {
    Unsent,
    Sent(SendId),
    Cancelled,
}

impl Exchange {
    pub(super) fn try_new<K: Kind>(
        layer: &Arc<AccessLayer>,
        client: &Arc<Client>,
        object: &Ref<K>,
    ) -> Result<Arc<Self>> {
        let exchange = Self {
            layer: layer.clone(),
            client: client.clone(),
            stage: SpinLock::new(Stage::Unsent),
            over: Event::new(),
            destroy: LateDestroy::prepare(object)?,
        };
        Arc::try_new(TAG, exchange).or_no_memory()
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
        self.over.wait(passive);
    }
}

/// Travels with the callback. Dropping it ends the exchange, and destroys the object unless that is to be kept.
pub(super) struct Ending {
    pub(super) exchange: Arc<Exchange>,
    pub(super) keep: bool,
}

impl Drop for Ending {
    fn drop(&mut self) {
        let exchange = &self.exchange;
        if !self.keep {
            // Another destroy may have come first.
            exchange.destroy.start(&exchange.layer, ()).ok();
        }
        exchange.over.set();
    }
}

/// A request whose object exists, so that its owner can be told the handle before any answer.
///
/// Dropping it destroys the object, with no callback. A destroy of the object waits until one or the other.
#[must_use = "nothing is sent until `start` is called"]
pub struct Unsent<K> {
    /// The object.
    pub object: Ref<K>,
    pub(super) exchange: Arc<Exchange>,
    pub(super) prepared: Prepared,
}

impl<K> Unsent<K> {
    /// Sends the request. After `Ok`, its callback runs exactly once.
    pub fn start(self) -> Result<Ref<K>> {
        let Self { object, exchange, prepared } = self;
        let id = prepared.start()?;
        let before = exchange.stage.with(|stage| core::mem::replace(stage, Stage::Sent(id)));
        if matches!(before, Stage::Cancelled) {
            exchange.cancel();
        }
        Ok(object)
    }
}

/// A request that awaits its answer. It destroys itself after its callback.
pub struct SaRequest(Arc<Exchange>);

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
    /// An unknown port gives `InvalidGuid`, and timeout 0 `InvalidSetting`.
    pub fn sa_request(
        &self,
        port: Guid,
        request: &SaMad,
        retry: Retry,
        done: impl FnOnce(Answer) + Send + 'static,
    ) -> Result<Unsent<SaRequest>> {
        let instance = self.hold()?;
        let client = Client::of(&instance.layer, port)?;
        let mut exchange = None;
        let object = instance.create(|object| {
            let new = Exchange::try_new(&instance.layer, &client, object)?;
            Ok(SaRequest(exchange.insert(new).clone()))
        })?;
        let exchange = exchange.ok_or(Status::InvalidState)?;
        let ending = Ending { exchange: exchange.clone(), keep: false };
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
            drop(ending);
        })?;
        Ok(Unsent { object, exchange, prepared })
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
