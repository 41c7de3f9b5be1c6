//! Queue pairs, and their attachments to multicast groups.

use complib_kmode::mem::{Arc, Box};
use complib_kmode::trace::{AL_DBG_MCAST, AL_DBG_QP};
use complib_kmode::{Passive, trace_info, trace_scope, unsize};
use verbs::{
    Cause, EventSink, Field, Gid, MAX_INLINE, OrRefuse, QpAttr, QpCreate, QpModify, QpQueues,
    QpType, QueueFill, Result, Status, Vendor, queue_bytes, refuse,
};

use super::places::Place;
use super::qp_events::QpEvents;
use super::{Cq, MakeSink, Pd, Srq};
use crate::Device;
use crate::object::{Body, Charge, Handle, Kind, ObjectType, Ref, Resource, Usage};

/// The queues that a QP uses, as references or as handles.
#[derive(Clone, Copy)]
pub struct Queues<C, S> {
    /// Where sends complete.
    pub send_cq: C,
    /// Where receives complete.
    pub recv_cq: C,
    /// Where receives come from, in place of a queue of its own.
    pub srq: Option<S>,
}

/// What never changes about a QP.
#[derive(Clone, Copy)]
pub struct QpInfo {
    /// The transport service.
    pub qp_type: QpType,
    /// Its protection domain.
    pub pd: Handle,
    /// Its queues.
    pub queues: Queues<Handle, Handle>,
}

/// An RC, UC or UD queue pair.
pub struct Qp {
    pub(super) hardware: Box<dyn verbs::Qp>,
    /// The adapter.
    pub device: Arc<Device>,
    /// Its type and the objects that it uses.
    pub info: QpInfo,
    pub(crate) events: Arc<QpEvents>,
    _usages: Queues<Usage, Usage>,
    _charge: Charge,
    _place: Place,
}

impl Body for Qp {
    fn release(&self, passive: Passive) {
        self.events.destroying();
        self.hardware.destroy(passive);
    }

    fn remains(&self, passive: Passive) -> bool {
        self.hardware.remains(passive)
    }
}

impl Kind for Qp {
    const TYPE: ObjectType = ObjectType::Qp;
    const INVALID: Status = Status::InvalidQpHandle;
    const QUOTA: u32 = 65_536;
    const HAS_CHILDREN: bool = true;
}

/// The memory that such a QP takes, if the adapter can have one.
fn bytes(device: &Device, create: &QpCreate, has_srq: bool) -> Result<u64> {
    use QpType::{ReliableConnected, UnreliableConnected, UnreliableDatagram};
    let (rq_depth, rq_sge) = if has_srq { (0, 0) } else { (create.rq_depth, create.rq_sge) };
    if !matches!(create.qp_type, ReliableConnected | UnreliableConnected | UnreliableDatagram) {
        return Err(refuse(
            Status::InvalidSetting,
            Cause::TypeNotOffered { qp_type: create.qp_type },
        ));
    }
    let limits = device.limits();
    for (field, value, most, status) in [
        (Field::SqDepth, create.sq_depth, limits.max_wrs, Status::InvalidMaxWrs),
        (Field::RqDepth, rq_depth, limits.max_wrs, Status::InvalidMaxWrs),
        (Field::SqSge, create.sq_sge, limits.max_sges, Status::InvalidMaxSge),
        (Field::RqSge, rq_sge, limits.max_sges, Status::InvalidMaxSge),
        (Field::SqMaxInline, create.sq_max_inline, MAX_INLINE as u32, Status::InvalidSetting),
    ] {
        field.at_most(value, most, status).or_refuse()?;
    }
    Ok(queue_bytes::sends(create.sq_depth, create.sq_sge, create.sq_max_inline)
        .saturating_add(queue_bytes::receives(rq_depth, rq_sge)))
}

impl Ref<Pd> {
    /// Makes a queue pair, in RESET.
    pub fn create_qp(
        &self,
        passive: Passive,
        create: &QpCreate,
        queues: Queues<&Ref<Cq>, &Ref<Srq>>,
        events: impl MakeSink,
        vendor: Vendor<'_>,
    ) -> Result<Ref<Qp>> {
        trace_scope!(AL_DBG_QP);
        let pd = self.hold()?;
        let (send_cq, recv_cq) = (queues.send_cq.hold()?, queues.recv_cq.hold()?);
        let srq = queues.srq.map(Ref::hold).transpose()?;
        if !Arc::ptr_eq(&send_cq.device, &pd.device) || !Arc::ptr_eq(&recv_cq.device, &pd.device) {
            return Err(Cq::INVALID);
        }
        if srq.as_ref().is_some_and(|srq| !Arc::ptr_eq(&srq.device, &pd.device)) {
            return Err(Srq::INVALID);
        }
        let charge = Charge::new(
            self.quotas(),
            Resource::QueueBytes,
            bytes(&pd.device, create, srq.is_some())?,
        )?;
        let handles = Queues {
            send_cq: queues.send_cq.handle(),
            recv_cq: queues.recv_cq.handle(),
            srq: queues.srq.map(|srq| srq.handle()),
        };
        pd.create(|qp| {
            let _place = Place::take(&pd.device, qp)?;
            let usages = Queues {
                send_cq: send_cq.qps.add(qp)?,
                recv_cq: recv_cq.qps.add(qp)?,
                srq: srq.as_ref().map(|srq| srq.qps.add(qp)).transpose()?,
            };
            let queues = QpQueues {
                send_cq: &*send_cq.hardware,
                recv_cq: &*recv_cq.hardware,
                srq: srq.as_ref().map(|srq| &*srq.hardware),
            };
            let events = QpEvents::try_new(events(qp.handle())?)?;
            let sink = events.clone();
            let sink = unsize!(sink => dyn EventSink);
            let vendor = pd.device.tell_vendor(vendor, qp.handle());
            let hardware = pd.hardware.create_qp(passive, create, queues, sink, vendor)?;
            hardware.set_share(&qp.quotas().share);
            Ok(Qp {
                hardware,
                device: pd.device.clone(),
                info: QpInfo { qp_type: create.qp_type, pd: self.handle(), queues: handles },
                events,
                _usages: usages,
                _charge: charge,
                _place,
            })
        })
    }
}

impl Ref<Qp> {
    /// The present attributes.
    pub fn query(&self, passive: Passive, vendor: Vendor<'_>) -> Result<(QpAttr, QpInfo)> {
        let qp = self.hold()?;
        Ok((qp.hardware.query(passive, vendor)?, qp.info))
    }

    /// What last went wrong on it, if the adapter can tell.
    pub fn cause(&self) -> Result<Option<Cause>> {
        Ok(self.hold_ordinary()?.hardware.cause())
    }

    /// How full its queues are, if the adapter can tell.
    pub fn fill(&self) -> Result<Option<QueueFill>> {
        Ok(self.hold()?.hardware.fill())
    }

    /// Makes a state transition.
    pub fn modify(&self, passive: Passive, change: &QpModify, vendor: Vendor<'_>) -> Result<()> {
        self.hold()?.hardware.modify(passive, change, vendor)?;
        trace_info!(AL_DBG_QP, "{:#x} is now {}", self.handle().to_raw(), change.target().name());
        Ok(())
    }

    /// Receives a multicast group's datagrams until the result is destroyed.
    pub fn attach(
        &self,
        passive: Passive,
        mgid: Gid,
        mlid: u16,
        vendor: Vendor<'_>,
    ) -> Result<Ref<Attachment>> {
        trace_scope!(AL_DBG_MCAST);
        let qp = self.hold_ordinary()?;
        qp.create(|attachment| {
            Ok(Attachment {
                _place: Place::take(&qp.device, attachment)?,
                hardware: qp.hardware.attach(passive, mgid, mlid, vendor)?,
                qp: self.clone(),
            })
        })
    }
}

/// A QP's attachment to a multicast group.
pub struct Attachment {
    hardware: Box<dyn verbs::Resource>,
    qp: Ref<Qp>,
    _place: Place,
}

impl Body for Attachment {
    fn release(&self, passive: Passive) {
        self.hardware.destroy(passive);
    }

    /// One that the adapter does not detach still ends with its QP.
    fn remains(&self, passive: Passive) -> bool {
        self.hardware.remains(passive) && self.qp.is_usable()
    }
}

impl Kind for Attachment {
    const TYPE: ObjectType = ObjectType::Attach;
    const INVALID: Status = Status::InvalidMcastHandle;
    const QUOTA: u32 = 65_536;
}
