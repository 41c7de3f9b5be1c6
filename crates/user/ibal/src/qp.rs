//! Queue pairs.

use std::sync::Arc;

use iba::verbs::{Cause, QpAttr, QpCreate, QpModify, QpType};
use iba::{Gid, Guid};
use ibal_abi::request::{DestroyQp, DetachMcast};
use ibal_sys::{Qp, QpQueues};

use crate::events::{Events, event_methods};
use crate::object::{Dependency, Object};
use crate::{
    CompletionQueue, Payload, ProtectionDomain, Receive, Result, SharedReceiveQueue, Source, Work,
};

/// The choices for a new queue pair, from [`ProtectionDomain::qp`].
#[derive(Clone, Copy)]
#[must_use = "no queue pair exists until `create` is called"]
pub struct QpBuilder<'a> {
    pd: &'a ProtectionDomain,
    send_cq: &'a CompletionQueue,
    recv_cq: &'a CompletionQueue,
    srq: Option<&'a SharedReceiveQueue>,
    create: QpCreate,
}

impl ProtectionDomain {
    /// Describes a queue pair whose requests complete on `cq`.
    ///
    /// Unless told otherwise it holds 128 sends and 128 receives of up to 4 segments, and 64 inline bytes.
    pub fn qp<'a>(&'a self, qp_type: QpType, cq: &'a CompletionQueue) -> QpBuilder<'a> {
        let create = QpCreate {
            qp_type,
            sq_max_inline: 64,
            sq_depth: 128,
            rq_depth: 128,
            sq_sge: 4,
            rq_sge: 4,
            sq_signaled: false,
        };
        QpBuilder { pd: self, send_cq: cq, recv_cq: cq, srq: None, create }
    }
}

impl<'a> QpBuilder<'a> {
    /// Completes receives on a queue of their own.
    pub fn recv_cq(self, recv_cq: &'a CompletionQueue) -> Self {
        Self { recv_cq, ..self }
    }

    /// Takes receives from a shared queue.
    pub fn srq(self, srq: &'a SharedReceiveQueue) -> Self {
        Self { srq: Some(srq), ..self }
    }

    /// How many sends and receives can be outstanding: posted, and not yet polled.
    pub fn depth(self, sq_depth: u32, rq_depth: u32) -> Self {
        Self { create: QpCreate { sq_depth, rq_depth, ..self.create }, ..self }
    }

    /// How many segments a send and a receive can have.
    pub fn segments(self, sq_sge: u32, rq_sge: u32) -> Self {
        Self { create: QpCreate { sq_sge, rq_sge, ..self.create }, ..self }
    }

    /// How many bytes a [`Payload::Inline`] can have.
    pub fn inline(self, sq_max_inline: u32) -> Self {
        Self { create: QpCreate { sq_max_inline, ..self.create }, ..self }
    }

    /// Makes every send give a completion, even an [unsignaled](Work::unsignaled) one.
    pub fn signal_all(self) -> Self {
        Self { create: QpCreate { sq_signaled: true, ..self.create }, ..self }
    }

    /// Makes the queue pair, in the RESET state.
    pub fn create(self) -> Result<QueuePair> {
        let pd = &self.pd.object;
        let events = Events::new(&pd.session, Source::Qp);
        let objects = [&self.send_cq.object, &self.recv_cq.object]
            .into_iter()
            .chain(self.srq.map(|srq| &srq.object));
        objects.clone().try_for_each(|queue| pd.handle_of(queue).map(drop))?;
        let queues = QpQueues {
            send_cq: &self.send_cq.queue,
            recv_cq: &self.recv_cq.queue,
            srq: self.srq.map(|srq| &*srq.queue),
        };
        let queues =
            Arc::new(pd.file().create_qp(pd.handle, &self.create, queues, events.context())?);
        let uses =
            objects.map(|queue| queue.clone() as Dependency).chain([queues.clone() as Dependency]);
        Ok(QueuePair {
            object: pd.child::<DestroyQp>(queues.handle, uses.collect()),
            adapter: self.pd.adapter,
            first_psn: crate::random() as u32 & 0xFF_FFFF,
            queues,
            events,
        })
    }
}

/// A send queue and a receive queue: one end of a connection, or a datagram socket.
pub struct QueuePair {
    pub(crate) object: Arc<Object>,
    pub(crate) adapter: Guid,
    pub(crate) first_psn: u32,
    pub(crate) queues: Arc<Qp>,
    pub(crate) events: Events,
}

impl QueuePair {
    event_methods!("the queue pair");

    /// The number by which peers address it.
    pub fn number(&self) -> u32 {
        self.queues.number
    }

    /// The present attributes.
    pub fn query(&self) -> Result<QpAttr> {
        Ok(self.object.file().query_qp(self.object.handle)?)
    }

    /// What last went wrong on it since its reset, if it is on the software adapter. That includes what no completion
    /// shows: a request of the peer's that it has refused, a dropped message, a long wait, a report of strict mode.
    pub fn cause(&self) -> Result<Option<Cause>> {
        Ok(self.object.file().query_qp_cause(self.object.handle)?)
    }

    /// Makes one state transition. [`Self::connect`] and [`Self::activate`] make the usual three.
    pub fn modify(&self, change: &QpModify) -> Result<()> {
        self.object.file().modify_qp(&self.queues, change)?;
        if matches!(change, QpModify::Error) {
            self.object.session.links.suspect(self.source());
        }
        Ok(())
    }

    /// Posts a request to the send queue.
    pub fn post(&self, work: Work<'_>) -> Result<()> {
        self.post_all(&[work])
    }

    /// Posts requests to the send queue, with at most one call to the driver. [`Error::Post`] says how far it got.
    pub fn post_all(&self, list: &[Work<'_>]) -> Result<()> {
        for av in list.iter().filter_map(Work::av) {
            self.object.handle_of(&av.object)?;
        }
        Ok(self.object.file().post_send(&self.queues, list.iter().map(|work| work.to_send_wr()))?)
    }

    /// Posts a receive.
    pub fn post_recv<'a>(&self, wr_id: u64, into: impl Into<Payload<'a>>) -> Result<()> {
        self.post_recv_all(&[Receive { wr_id, into: into.into() }])
    }

    /// Posts receives. [`Error::Post`] says how far it got.
    pub fn post_recv_all(&self, list: &[Receive<'_>]) -> Result<()> {
        Ok(self.object.file().post_recv(&self.queues, list)?)
    }

    /// Receives a multicast group's datagrams until the result is dropped. The port must also have joined the group.
    pub fn attach(&self, mgid: Gid, mlid: u16) -> Result<MulticastAttachment> {
        let handle = self.object.file().attach_mcast(self.object.handle, mgid, mlid)?;
        Ok(MulticastAttachment { _object: self.object.child::<DetachMcast>(handle, Vec::new()) })
    }
}

/// A queue pair's place in a multicast group.
#[must_use = "dropping it detaches the queue pair"]
pub struct MulticastAttachment {
    _object: Arc<Object>,
}
