//! Shared receive queues.

use std::sync::Arc;
use std::time::Duration;

use iba::verbs::{AsyncEvent, SrqAttr, SrqModify};
use ibal_abi::raw;
use ibal_abi::request::{self, CreateSrq, DestroySrq, ModifySrq, PostSrqRecv, QuerySrq};

use crate::callbacks::Events;
use crate::object::Object;
use crate::work::post_receives;
use crate::{Payload, ProtectionDomain, Receive, Result};

/// Receives that any of several queue pairs may take.
pub struct SharedReceiveQueue {
    pub(crate) object: Arc<Object>,
    events: Events,
}

impl ProtectionDomain {
    /// Makes a shared queue for `max_wr` receives of up to `max_sge` segments.
    pub fn create_srq(&self, max_wr: u32, max_sge: u32) -> Result<SharedReceiveQueue> {
        let events = Events::new(&self.object.session);
        let output = self.object.file().verb::<CreateSrq>(&request::CreateSrqIn {
            h_pd: self.object.handle,
            srq_attr: raw::SrqAttr { max_wr, max_sge, srq_limit: 0 },
            context: events.context(),
            ev_notify: 1,
            ..Default::default()
        })?;
        Ok(SharedReceiveQueue {
            object: self.object.child::<DestroySrq>(output.h_srq, Vec::new()),
            events,
        })
    }
}

impl SharedReceiveQueue {
    /// The present attributes.
    pub fn query(&self) -> Result<SrqAttr> {
        let input = request::QuerySrqIn { h_srq: self.object.handle, ..Default::default() };
        Ok((&self.object.file().verb::<QuerySrq>(&input)?.srq_attr).into())
    }

    /// Resizes the queue or arms its limit.
    pub fn modify(&self, change: &SrqModify) -> Result<()> {
        let (srq_attr, srq_attr_mask) = raw::SrqAttr::and_mask(change);
        let input = request::ModifySrqIn {
            h_srq: self.object.handle,
            srq_attr_mask,
            srq_attr,
            ..Default::default()
        };
        self.object.file().verb::<ModifySrq>(&input).map(drop)
    }

    /// Posts a receive.
    pub fn post_recv<'a>(&self, wr_id: u64, into: impl Into<Payload<'a>>) -> Result<()> {
        self.post_recv_all(&[Receive { wr_id, into: into.into() }])
    }

    /// Posts receives with one call to the driver. [`Error::Post`](crate::Error::Post) says how far it got.
    pub fn post_recv_all(&self, list: &[Receive<'_>]) -> Result<()> {
        post_receives::<PostSrqRecv>(&self.object, list)
    }

    /// The next event about the queue, such as reaching its limit, or `None` if there is none within `timeout`.
    pub fn next_event(&self, timeout: Duration) -> Option<AsyncEvent> {
        self.events.next(timeout)
    }

    /// Destroys the queue now, with every queue pair that uses it.
    pub fn destroy(self) -> Result<()> {
        self.object.destroy()
    }
}
