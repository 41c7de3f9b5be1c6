//! The verbs of a QP.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use complib_kmode::map::MapItem;
use complib_kmode::mem::{Arc, Box, CacheLines};
use complib_kmode::sync::SpinLock;
use complib_kmode::{Dpc, Passive, Progress, Timer};
use iba::packet::MULTICAST_QP;
use verbs::{
    BindRequest, Destination, EventSink, Gid, Mr, Mw, Operation, OrNoMemory, Payload, PortNumber,
    QpAttr, QpCreate, QpModify, QpQueues, QpState, QpType, Resource, Result, Segment, SendRequest,
    Status, Vendor,
};

use super::context::{Context, Receives, Settings};
use super::path::Paths;
use super::requester::Requester;
use super::responder::Responder;
use super::responses::Responses;
use super::send_queue::{Action, Route, SendQueue, fetches};
use super::{Qp, key_of};
use crate::adapter::{Claim, kind};
use crate::limits::MAX_INLINE;
use crate::memory::{RegionHandle, WindowHandle};
use crate::network::{self, LinkId};
use crate::notifier::Notifier;
use crate::pd::{AddressVector, Domain};
use crate::queue::{CqHandle, Receive, ReceiveQueue, SrqHandle, queue_size};
use crate::{TAG, engine};

/// The numbers below this are those of the special QPs.
const FIRST_NUMBER: u32 = 2;

pub struct QpHandle {
    hca: Claim<{ kind::QP }>,
    qp: Arc<Qp>,
    qp_type: QpType,
    events: Notifier,
}

impl QpHandle {
    /// `port` is that of a special QP.
    pub fn new(
        pd: &Domain,
        port: Option<PortNumber>,
        create: &QpCreate,
        queues: &QpQueues<'_>,
        events: Arc<dyn EventSink>,
    ) -> Result<Box<Self>> {
        use QpType::*;
        let (hca, subnet) = (Claim::new(&pd.hca)?, &pd.hca.subnet);
        let port = port.map(|port| hca.link(port).map(|link| (port, link))).transpose()?;
        let (number, key) = match (create.qp_type, port) {
            (ReliableConnected | UnreliableConnected | UnreliableDatagram, None) => {
                let number = subnet.qps.fresh_key(|serial| {
                    (FIRST_NUMBER + serial % (MULTICAST_QP - FIRST_NUMBER)).into()
                });
                (number as u32, number as u32)
            }
            (Qp0, Some((_, link))) => (0, key_of(link, 0)),
            (Qp1, Some((_, link))) => (1, key_of(link, 1)),
            (ReliableDatagram | RawIpv6 | RawEther, _) => return Err(Status::Unsupported),
            _ => return Err(Status::InvalidServiceType),
        };
        let events = Notifier::new(events)?;
        let context = new_context(pd, number, port, *create, queues, events.share())?;
        let qp = Qp {
            context_lines: CacheLines::of(&context),
            context: SpinLock::new(context),
            transmit: SpinLock::new(()),
            streaming: AtomicBool::new(false),
            key,
            subnet: subnet.clone(),
            dpc: Dpc::new(),
            timer: Timer::new(),
            item: MapItem::new(),
        };
        let handle = Self {
            hca,
            qp: Arc::try_new(TAG, qp).or_no_memory()?,
            qp_type: create.qp_type,
            events,
        };
        let handle = Box::try_new(TAG, handle).or_no_memory()?;
        subnet.qps.insert(key.into(), &handle.qp)?;
        Ok(handle)
    }

    fn is_connected(&self) -> bool {
        matches!(self.qp_type, QpType::ReliableConnected | QpType::UnreliableConnected)
    }

    /// Runs `post`, and then does the work that it has given to an idle QP.
    #[inline]
    fn post<R>(&self, post: impl FnOnce(&mut Context) -> Result<R> + Send) -> Result<R> {
        self.qp.prefetch();
        let (result, woken) = self.qp.context.with(|context| {
            let was_busy = context.has_work();
            (post(context), !was_busy && context.has_work())
        });
        if woken {
            engine::drive_inline(&self.qp, None);
        }
        result
    }
}

#[inline(never)]
fn new_context(
    pd: &Domain,
    number: u32,
    port: Option<(PortNumber, LinkId)>,
    mut create: QpCreate,
    queues: &QpQueues<'_>,
    events: Notifier,
) -> Result<Box<Context>> {
    let hca = &pd.hca;
    let (send_cq, recv_cq) =
        (hca.own::<CqHandle>(queues.send_cq)?, hca.own::<CqHandle>(queues.recv_cq)?);
    (create.sq_depth, create.sq_sge) = queue_size(create.sq_depth, create.sq_sge)?;
    if create.sq_max_inline > MAX_INLINE {
        return Err(Status::InvalidParameter);
    }
    let (receives, max_segments) = match queues.srq {
        Some(srq) => {
            let queue = &hca.own::<SrqHandle>(srq)?.queue;
            (create.rq_depth, create.rq_sge) = (0, 0);
            (Receives::Shared(queue.clone()), queue.max_segments)
        }
        None => {
            let queue = ReceiveQueue::new(create.rq_depth, create.rq_sge)?;
            (create.rq_depth, create.rq_sge) = (queue.depth(), queue.max_segments());
            (Receives::Own(queue), create.rq_sge)
        }
    };
    let reliable = create.qp_type == QpType::ReliableConnected;
    let sends =
        SendQueue::new(&create, !reliable && create.qp_type != QpType::UnreliableConnected)?;
    let (receive, responses) = (Receive::new(max_segments)?, Responses::new(reliable)?);
    let context = Context {
        subnet: hca.subnet.clone(),
        adapter: hca.index,
        pd: pd.id,
        number,
        create,
        send_cq: send_cq.queue.clone(),
        recv_cq: recv_cq.queue.clone(),
        events,
        state: QpState::Reset,
        settings: Settings::default(),
        paths: Paths::on(port),
        sends,
        requester: Requester::default(),
        receives,
        receive,
        responder: Responder::default(),
        responses,
    };
    Box::try_new(TAG, context).or_no_memory()
}

impl Context {
    fn check_may_send(&self) -> Result<()> {
        if matches!(self.state, QpState::Reset | QpState::Init | QpState::Rtr) {
            Err(Status::InvalidQpState)
        } else {
            Ok(())
        }
    }
}

impl Resource for QpHandle {
    fn destroy(&self, passive: Passive) {
        let qp = &self.qp;
        qp.subnet.qps.remove(qp.key.into());
        qp.transmit.with(|()| qp.context.with(|context| context.reset()));
        qp.timer.close();
        qp.subnet.engines.for_each(|engine| engine.arrivals.qps.evict(qp.key));
        self.events.close(passive);
    }
}

impl verbs::Qp for QpHandle {
    fn query(&self, _: Passive, _: Vendor<'_>) -> Result<QpAttr> {
        Ok(self.qp.context.with(|context| context.query()))
    }

    fn modify(&self, _: Passive, change: &QpModify, _: Vendor<'_>) -> Result<()> {
        let qp = &self.qp;
        // A flush is finished here, so that the caller finds its completions, or can leave SQERR, at once.
        let flush = || {
            let is_flushing = |context: &mut Box<Context>| {
                matches!(context.state, QpState::Error | QpState::SqError) && context.has_work()
            };
            for _ in 0..crate::limits::MAX_WORK_REQUESTS {
                if !qp.context.with(is_flushing) || engine::drive(qp) == Progress::Done {
                    break;
                }
            }
        };
        if matches!(change, QpModify::Rts(_)) {
            flush();
        }
        let busy = qp.transmit.with(|()| {
            qp.context
                .with(|context| context.modify(&self.hca, change).map(|()| context.settle(qp)))
        })?;
        if busy {
            flush();
            engine::drive_inline(qp, None);
        }
        Ok(())
    }

    fn post_send(
        &self,
        request: &SendRequest,
        payload: Payload<'_>,
        destination: Option<Destination<'_>>,
    ) -> Result<()> {
        self.qp.prefetch();
        let offered = match self.qp_type {
            QpType::ReliableConnected => true,
            QpType::UnreliableConnected => !fetches(&request.operation),
            _ => matches!(request.operation, Operation::Send { .. }),
        };
        if !offered {
            return Err(Status::InvalidWrType);
        }
        if matches!(payload, Payload::Inline(_)) && fetches(&request.operation) {
            return Err(Status::InvalidParameter);
        }
        let route = match destination {
            None if self.is_connected() => None,
            None => return Err(Status::InvalidAvHandle),
            Some(Destination { target, .. })
                if self.is_connected() || target.remote_qp > MULTICAST_QP =>
            {
                return Err(Status::InvalidParameter);
            }
            Some(Destination { av, target }) => {
                Some(Route { av: self.hca.own::<AddressVector>(av)?.route(), target })
            }
        };
        let post = |context: &mut Context| {
            context.check_may_send()?;
            let action = Action::Transfer(request.operation);
            context.sends.post(request.wr_id, action, request.flags, payload, route)
        };
        if self.qp.streaming.load(Relaxed) {
            return self.post(post);
        }
        let mut result = Ok(());
        engine::drive_inline(&self.qp, Some(&mut |context| result = post(context)));
        result
    }

    fn post_recv(&self, wr_id: u64, segments: &[Segment]) -> Result<()> {
        self.post(|context| match &mut context.receives {
            _ if context.state == QpState::Reset => Err(Status::InvalidQpState),
            Receives::Own(queue) => queue.post(wr_id, segments),
            Receives::Shared(_) => Err(Status::InvalidParameter),
        })
    }

    fn bind(&self, window: &dyn Mw, region: &dyn Mr, request: &BindRequest) -> Result<u32> {
        if !self.is_connected() {
            return Err(Status::InvalidServiceType);
        }
        let (window, region_key) =
            (self.hca.own::<WindowHandle>(window)?, self.hca.own::<RegionHandle>(region)?.key()?);
        self.post(|context| {
            context.check_may_send()?;
            context.sends.check_room()?;
            let bind = window.prepare(region_key, request)?;
            context.sends.post(
                request.wr_id,
                Action::Bind(bind),
                request.flags,
                Payload::Segments(&[]),
                None,
            )?;
            Ok(bind.rkey)
        })
    }

    fn attach(&self, _: Passive, mgid: Gid, mlid: u16, _: Vendor<'_>) -> Result<Box<dyn Resource>> {
        if self.qp_type != QpType::UnreliableDatagram {
            return Err(Status::InvalidServiceType);
        }
        network::attach(&self.hca, self.qp.key, mgid, mlid)
    }
}
