//! What BIND makes: an instance for a process, with its two callback queues.

use complib_kmode::mem::{Arc, Vec};
use complib_kmode::sync::Mutex;
use complib_kmode::trace::AL_DBG_DEV;
use complib_kmode::{Passive, trace_info};
use ibal_abi::request::{GetCompCbInfoOut, GetMiscCbInfoOut};
use verbs::{OrNoMemory, Result};

use super::endpoints::Endpoints;
use super::handlers::sa::Joins;
use super::mailbox::Mailbox;
use super::{ProcessId, TAG, callbacks};
use crate::AccessLayer;
use crate::object::{Instance, Quotas, Ref};

pub(super) struct Session {
    pub(super) process: ProcessId,
    pub(super) instance: Ref<Instance>,
    pub(super) completions: Mailbox<GetCompCbInfoOut>,
    pub(super) misc: Mailbox<GetMiscCbInfoOut>,
    pub(super) joins: Joins,
    pub(super) endpoints: Endpoints,
}

impl Session {
    fn open(
        layer: &Arc<AccessLayer>,
        passive: Passive,
        process: ProcessId,
        quotas: Arc<Quotas>,
    ) -> Result<Arc<Self>> {
        let instance = Instance::open(layer, quotas)?;
        let session = Mailbox::new(&instance).and_then(|completions| {
            let session = Self {
                process,
                instance: instance.clone(),
                completions,
                misc: Mailbox::new(&instance)?,
                joins: Joins::new(),
                endpoints: Endpoints::try_new()?,
            };
            let session = Arc::try_new(TAG, session).or_no_memory()?;
            callbacks::forward_pnp(passive, &session)?;
            Ok(session)
        });
        session.inspect_err(|_| instance.discard(passive))
    }

    fn close(&self, passive: Passive) {
        self.completions.close();
        self.misc.close();
        if self.instance.destroy(passive).is_ok() {
            trace_info!(AL_DBG_DEV, "closed a session of process {}", self.process.0);
        }
        self.joins.close(passive);
        self.endpoints.close(passive);
    }

    /// Lets a callback that the process is running for an object that has just been destroyed come to its end.
    pub(super) fn await_callbacks(&self, passive: Passive) {
        self.completions.await_callback(passive);
        self.misc.await_callback(passive);
    }
}

/// The open sessions, in the order that they were opened.
pub(crate) struct Sessions(Mutex<Vec<Arc<Session>>>);

impl Sessions {
    pub(crate) const fn new() -> Self {
        Self(Mutex::new(Vec::new(TAG)))
    }

    /// Opens a session. All those of one process share its quotas.
    pub(super) fn open(
        &self,
        layer: &Arc<AccessLayer>,
        passive: Passive,
        process: ProcessId,
    ) -> Result<Arc<Session>> {
        let mut sessions = self.0.lock(passive);
        sessions.try_reserve(1).or_no_memory()?;
        let quotas = match sessions.iter().find(|session| session.process == process) {
            Some(sibling) => sibling.instance.quotas().clone(),
            None => Quotas::of_process(&layer.config)?,
        };
        let session = Session::open(layer, passive, process, quotas)?;
        sessions.try_push(session.clone()).or_no_memory()?;
        Ok(session)
    }

    pub(super) fn close(&self, passive: Passive, session: &Arc<Session>) {
        // It stays listed meanwhile, so that an exiting process finds it and waits for its pages to be unlocked.
        session.close(passive);
        self.0.lock(passive).retain(|other| !Arc::ptr_eq(other, session));
    }

    pub(crate) fn close_all(&self, passive: Passive, process: ProcessId) {
        while let Some(session) = self.first(passive, |session| session.process == process) {
            self.close(passive, &session);
        }
    }

    pub(super) fn first(
        &self,
        passive: Passive,
        test: impl Fn(&Session) -> bool,
    ) -> Option<Arc<Session>> {
        self.0.lock(passive).iter().find(|session| test(session)).cloned()
    }
}
