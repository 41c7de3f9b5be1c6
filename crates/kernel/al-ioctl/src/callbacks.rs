//! Turns the events of a session's objects into records in its callback queues.

use core::sync::atomic::Ordering;

use access_layer::mad::{Alias, Service};
use access_layer::object::{Handle, Held, Kind};
use access_layer::pnp::{Interest, Listener, Notice, Registration};
use access_layer::resource::{MakeSink, Pd};
use complib_kmode::mem::{Arc, Box};
use complib_kmode::trace::AL_DBG_PROXY_CB;
use complib_kmode::{Passive, trace_info, unsize};
use ibal_abi::raw;
use ibal_abi::request::{GetCompCbInfoOut, GetMiscCbInfoOut, MiscRecordType};
use verbs::{
    AsyncEvent, CompletionStatus, EventSink, Guid, OrNoMemory, PnpClass, PnpEvent, Result,
};

use super::callback_queue::Record;
use super::session::Session;
use super::{TAG, UserEvent};

impl Record for GetCompCbInfoOut {}

impl Record for GetMiscCbInfoOut {
    /// Only this record gives a send's element back, without which the original's library cannot end its pool.
    fn is_mandatory(&self) -> bool {
        self.rec_type == MiscRecordType::MadSend.to_raw()
    }

    /// A send cannot have succeeded, since its response has gone with the service.
    fn after_destroy(self) -> Self {
        let mut send: raw::MadSendRec = self.record();
        if send.wc_status == CompletionStatus::Success.to_raw() {
            send.wc_status = CompletionStatus::Canceled.to_raw();
        }
        Self::new(MiscRecordType::MadSend, &send)
    }
}

/// How a process wants to hear of one object.
pub(super) struct Callbacks {
    /// The process's own value, which each record carries.
    pub(super) context: u64,
    /// The type of the records for asynchronous events, if it wants those.
    pub(super) events: Option<MiscRecordType>,
    /// An event to set in place of queueing completion records.
    pub(super) wait_object: Option<Box<dyn UserEvent>>,
}

impl Callbacks {
    pub(super) fn new(context: u64, events: Option<MiscRecordType>) -> Self {
        Self { context, events, wait_object: None }
    }

    pub(super) fn sink(self, session: &Arc<Session>) -> impl MakeSink {
        move |handle| {
            let sink =
                Arc::try_new(TAG, Sink { session: session.clone(), handle, callbacks: self })
                    .or_no_memory()?;
            Ok(unsize!(sink => dyn EventSink))
        }
    }
}

struct Sink {
    session: Arc<Session>,
    handle: Handle,
    callbacks: Callbacks,
}

impl Sink {
    fn report_cq_event(&self, source: Option<Handle>) {
        if self.session.reports_cq_events.load(Ordering::SeqCst) {
            let record = GetCompCbInfoOut { cq_context: self.callbacks.context };
            let record = GetMiscCbInfoOut::new(MiscRecordType::CqNotified, &record);
            self.session.misc.post(source, record);
        }
    }
}

impl Drop for Sink {
    /// Nothing else would wake a reader that waits for a CQ which has ended with its adapter.
    fn drop(&mut self) {
        if self.callbacks.wait_object.is_some() {
            self.report_cq_event(None);
        }
    }
}

impl EventSink for Sink {
    fn event(&self, event: AsyncEvent) {
        trace_info!(AL_DBG_PROXY_CB, "{} on {:#x}", event.code.name(), self.handle.to_raw());
        if let Some(kind) = self.callbacks.events {
            let record = raw::AsyncEventRec {
                context: self.callbacks.context,
                handle: self.handle.to_raw(),
                ..(&event).into()
            };
            self.session.misc.post(Some(self.handle), GetMiscCbInfoOut::new(kind, &record));
        }
    }

    fn completion(&self) {
        match &self.callbacks.wait_object {
            Some(event) => {
                event.set();
                self.report_cq_event(Some(self.handle));
            }
            None => self
                .session
                .completions
                .post(Some(self.handle), GetCompCbInfoOut { cq_context: self.callbacks.context }),
        }
    }
}

/// Makes the two registrations that keep a session's library informed of adapters and port changes.
pub(super) fn forward_pnp(passive: Passive, session: &Arc<Session>) -> Result<()> {
    // The replays run in this order, so one `RegComplete` ends both.
    for (class, complete) in [(PnpClass::Ca, false), (PnpClass::Port, true)] {
        let listener = Box::try_new(TAG, PnpForwarder(session.clone())).or_no_memory()?;
        session.instance.register_pnp(
            passive,
            Interest { class, complete },
            unsize!(listener => dyn Listener),
        )?;
    }
    Ok(())
}

struct PnpForwarder(Arc<Session>);

impl PnpForwarder {
    /// Reports the sends that are left on an adapter. The original's library reads no record after `CA_REMOVE`
    /// until the program has closed the adapter, which takes the elements of those sends.
    fn close_mad_services(&self, passive: Passive, adapter: Guid) {
        let instance = &self.0.instance;
        let handles = instance.objects(0).map(|(_, object)| object.handle());
        for handle in handles.filter(|handle| handle.object_type() == Some(Service::TYPE)) {
            if let Ok(service) = instance.lookup::<Service>(handle.to_raw())
                && let Some(pd) = service.parent_as::<Alias>().and_then(|it| it.parent_as::<Pd>())
                && pd.hold().is_ok_and(|pd| pd.device.guid() == adapter)
                && let Ok(service) = service.hold()
            {
                service.agent.close(passive);
            }
        }
    }
}

impl Listener for PnpForwarder {
    fn notify(&self, passive: Passive, _: &Held<'_, Registration>, notice: &Notice) {
        if let (PnpEvent::CaRemove, Some(subject)) = (notice.event, &notice.subject) {
            self.close_mad_services(passive, subject.attributes.ca.guid);
        }
        // The library derives these two from the adapter's own coming and going.
        if !matches!(notice.event, PnpEvent::PortAdd | PnpEvent::PortRemove) {
            let ca_guid =
                notice.subject.as_ref().map_or(0, |subject| subject.attributes.ca.guid.get());
            let record = raw::MiscPnpRec {
                pnp_event: notice.event.to_raw(),
                ca_guid: ca_guid.into(),
                ..Default::default()
            };
            self.0.misc.post(None, GetMiscCbInfoOut::new(MiscRecordType::Pnp, &record));
        }
    }
}
