//! The verbs of a QP.

use complib_kmode::list::ListItem;
use complib_kmode::map::MapItem;
use complib_kmode::mem::{Arc, Box, CacheLines};
use complib_kmode::sync::SpinLock;
use complib_kmode::{Dpc, Passive, Timer};
use iba::packet::MULTICAST_QP;
use verbs::{
    BindRequest, Destination, EventSink, Gid, Mr, Mw, Operation, OrNoMemory, Payload, PortNumber,
    QpAttr, QpCreate, QpModify, QpQueues, QpState, QpType, QueueFill, Resource, Result, Segment,
    SendRequest, Status, Vendor,
};

use super::context::{Context, Receives, Settings};
use super::path::Paths;
use super::requester::Requester;
use super::responder::Responder;
use super::responses::Responses;
use super::send_queue::{Action, Route, SendQueue, is_rd_atomic};
use super::{FIRST_ORDINARY_QP, Qp, key_of};
use crate::device::{Counted, kind};
use crate::limits::{MAX_INLINE, MAX_WORK_REQUESTS};
use crate::memory::{RegionHandle, WindowHandle};
use crate::notifier::Notifier;
use crate::pd::{AddressVector, ProtectionDomain};
use crate::queue::{CqHandle, ReceiveQueue, RecvWqe, SrqHandle, queue_size};
use crate::{PortId, TAG, multicast, transmit};

pub struct QpHandle {
    device: Counted<{ kind::QP }>,
    qp: Arc<Qp>,
    qp_type: QpType,
    events: Notifier,
}

impl QpHandle {
    /// `port` is that of a special QP.
    pub fn new(
        pd: &ProtectionDomain,
        port: Option<PortNumber>,
        create: &QpCreate,
        queues: &QpQueues<'_>,
        events: Arc<dyn EventSink>,
    ) -> Result<Box<Self>> {
        use QpType::*;
        let (device, transport) = (Counted::new(&pd.device)?, &pd.device.transport);
        let port = port.map(|port| device.ports.id(port).map(|id| (port, id))).transpose()?;
        let (number, key) = match (create.qp_type, port) {
            (ReliableConnected | UnreliableConnected | UnreliableDatagram, None) => {
                let number = transport.qps.fresh_key(|serial| {
                    (FIRST_ORDINARY_QP + serial % (MULTICAST_QP - FIRST_ORDINARY_QP)).into()
                });
                (number as u32, number as u32)
            }
            (Qp0, Some((_, id))) => (0, key_of(id, 0)),
            (Qp1, Some((_, id))) => (1, key_of(id, 1)),
            (ReliableDatagram | RawIpv6 | RawEther, _) => return Err(Status::Unsupported),
            _ => return Err(Status::InvalidServiceType),
        };
        let events = Notifier::new(events)?;
        let context = new_context(pd, number, port, *create, queues, events.share())?;
        let qp = Qp {
            context_lines: CacheLines::of(&context),
            context: SpinLock::new(context),
            waiting: ListItem::new(),
            key,
            transport: transport.clone(),
            dpc: Dpc::new(),
            timer: Timer::new(),
            item: MapItem::new(),
        };
        let handle = Self {
            device,
            qp: Arc::try_new(TAG, qp).or_no_memory()?,
            qp_type: create.qp_type,
            events,
        };
        let handle = Box::try_new(TAG, handle).or_no_memory()?;
        transport.qps.insert(key.into(), &handle.qp)?;
        Ok(handle)
    }

    fn is_connected(&self) -> bool {
        matches!(self.qp_type, QpType::ReliableConnected | QpType::UnreliableConnected)
    }

    /// Runs `post`, and then the QP if that has given it work. One that had work before is being run already.
    #[inline]
    fn post<R>(&self, post: impl FnOnce(&mut Context) -> Result<R> + Send) -> Result<R> {
        self.qp.prefetch();
        let (result, must_run) = self.qp.context.with(|context| {
            let had_work = context.has_work();
            (post(context), !had_work && context.has_work())
        });
        if must_run {
            transmit::run_inline(&self.qp);
        }
        result
    }

    /// Flushes what was posted before the call. No request is in flight.
    fn flush(&self) {
        for _ in 0..MAX_WORK_REQUESTS {
            let is_done = self.qp.context.with(|context| {
                if context.must_flush() {
                    context.flush_some();
                }
                !context.must_flush()
            });
            if is_done {
                break;
            }
        }
    }
}

#[inline(never)]
fn new_context(
    pd: &ProtectionDomain,
    number: u32,
    port: Option<(PortNumber, PortId)>,
    mut create: QpCreate,
    queues: &QpQueues<'_>,
    events: Notifier,
) -> Result<Box<Context>> {
    let device = &pd.device;
    let (send_cq, recv_cq) =
        (device.own::<CqHandle>(queues.send_cq)?, device.own::<CqHandle>(queues.recv_cq)?);
    (create.sq_depth, create.sq_sge) = queue_size(create.sq_depth, create.sq_sge)?;
    if create.sq_max_inline > MAX_INLINE {
        return Err(Status::InvalidParameter);
    }
    let (receives, max_segments) = match queues.srq {
        Some(srq) => {
            let queue = &device.own::<SrqHandle>(srq)?.queue;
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
    let (recv_wqe, responses) = (RecvWqe::new(max_segments)?, Responses::new(reliable)?);
    let context = Context {
        transport: device.transport.clone(),
        ports: device.ports,
        pd: pd.id,
        number,
        create,
        send_cq: send_cq.queue.clone(),
        recv_cq: recv_cq.queue.clone(),
        events,
        state: QpState::Reset,
        settings: Settings::default(),
        paths: Paths::on(port),
        in_flight: None,
        waits_for: None,
        sends,
        requester: Requester::default(),
        receives,
        recv_wqe,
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
        qp.transport.qps.remove(qp.key.into());
        qp.context.with(|context| context.reset());
        qp.timer.close();
        qp.transport.for_each_processor(|_| (), |rx| rx.qps.evict(qp.key));
        // No transmit is running now that could put it on a wait queue.
        qp.context.with(|context| context.stop_waiting(qp));
        self.events.close(passive);
    }
}

impl verbs::Qp for QpHandle {
    fn query(&self, _: Passive, _: Vendor<'_>) -> Result<QpAttr> {
        Ok(self.qp.context.with(|context| context.query()))
    }

    fn fill(&self) -> Option<QueueFill> {
        Some(self.qp.context.with(|context| QueueFill {
            sends: context.sends.len() as u32,
            receives: match &context.receives {
                Receives::Own(queue) => queue.posted(),
                Receives::Shared(queue) => queue.posted(),
            },
        }))
    }

    fn modify(&self, _: Passive, change: &QpModify, _: Vendor<'_>) -> Result<()> {
        let qp = &self.qp;
        // The QP can leave SQERR only once its sends are flushed.
        if matches!(change, QpModify::Rts(_))
            && qp.context.with(|context| context.state == QpState::SqError)
        {
            self.flush();
        }
        let (has_work, in_flight) = qp.context.with(|context| {
            context.modify(&self.device, change)?;
            Ok((context.settle(qp), context.in_flight.is_some()))
        })?;
        // The caller may reuse its buffers once their requests are gone, so a port must have finished reading them.
        if in_flight && matches!(change, QpModify::Reset | QpModify::Error) {
            qp.transport.synchronize();
        }
        if matches!(change, QpModify::Error) {
            self.flush();
        }
        if has_work {
            transmit::run_inline(qp);
        }
        Ok(())
    }

    fn post_send(
        &self,
        request: &SendRequest,
        payload: Payload<'_>,
        destination: Option<Destination<'_>>,
    ) -> Result<()> {
        let offered = match self.qp_type {
            QpType::ReliableConnected => true,
            QpType::UnreliableConnected => !is_rd_atomic(&request.operation),
            _ => matches!(request.operation, Operation::Send { .. }),
        };
        if !offered {
            return Err(Status::InvalidWrType);
        }
        if matches!(payload, Payload::Inline(_)) && is_rd_atomic(&request.operation) {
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
                Some(Route { av: self.device.own::<AddressVector>(av)?.route(), target })
            }
        };
        self.post(|context| {
            context.check_may_send()?;
            let action = Action::Transfer(request.operation);
            context.sends.post(request.wr_id, action, request.flags, payload, route)
        })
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
        let (window, region_key) = (
            self.device.own::<WindowHandle>(window)?,
            self.device.own::<RegionHandle>(region)?.key()?,
        );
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
        multicast::attach(&self.device, self.qp.key, mgid, mlid)
    }
}
