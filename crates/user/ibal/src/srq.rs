//! Shared receive queues.

use std::sync::Arc;

use iba::verbs::{SrqAttr, SrqModify};
use ibal_abi::request::DestroySrq;
use ibal_sys::Srq;

use crate::events::{Events, event_methods};
use crate::object::Object;
use crate::{Payload, ProtectionDomain, Receive, Result, Source};

/// Receives that any of several queue pairs may take.
pub struct SharedReceiveQueue {
    pub(crate) object: Arc<Object>,
    pub(crate) queue: Arc<Srq>,
    pub(crate) events: Events,
}

impl ProtectionDomain {
    /// Makes a shared queue for `max_wr` receives of up to `max_sge` segments.
    pub fn create_srq(&self, max_wr: u32, max_sge: u32) -> Result<SharedReceiveQueue> {
        let events = Events::new(&self.object.session, Source::Srq);
        let queue = Arc::new(self.object.file().create_srq(
            self.object.handle,
            max_wr,
            max_sge,
            events.context(),
        )?);
        Ok(SharedReceiveQueue {
            object: self.object.child::<DestroySrq>(queue.handle, vec![queue.clone()]),
            queue,
            events,
        })
    }
}

impl SharedReceiveQueue {
    event_methods!("the queue, such as reaching its limit");

    /// The present attributes.
    pub fn query(&self) -> Result<SrqAttr> {
        Ok(self.object.file().query_srq(self.object.handle)?)
    }

    /// Resizes the queue or arms its limit.
    pub fn modify(&self, change: &SrqModify) -> Result<()> {
        Ok(self.object.file().modify_srq(&self.queue, change)?)
    }

    /// Posts a receive.
    pub fn post_recv<'a>(&self, wr_id: u64, into: impl Into<Payload<'a>>) -> Result<()> {
        self.post_recv_all(&[Receive { wr_id, into: into.into() }])
    }

    /// Posts receives. [`Error::Post`](crate::Error::Post) says how far it got.
    pub fn post_recv_all(&self, list: &[Receive<'_>]) -> Result<()> {
        Ok(self.object.file().post_srq_recv(&self.queue, list)?)
    }

    /// Destroys the queue now, with every queue pair that uses it.
    pub fn destroy(self) -> Result<()> {
        self.object.destroy()
    }
}
