//! Making and destroying queue pairs, and their multicast attachments.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use iba::Gid;
use iba::verbs::{QpCreate, QpType};
use ibal_abi::request::{DestroyQp, DetachMcast};
use ibal_sys::{File, QpQueues};
use parking_lot::{Mutex, MutexGuard};

use super::builder::{self, Batch};
use super::context::gone;
use super::modify::Settings;
use super::tags::{Tags, WorkQueue};
use super::{Context, Cq, Pd, Srq};
use crate::abi::*;
use crate::call::{self, Failure, Result, given};
use crate::events::{Element, Source};
use crate::pointer::{Handle, Object};
use crate::section::Section;

#[repr(C)]
pub struct Qp {
    pub c: ibv_qp_ex,
    pub pd: Arc<Pd>,
    pub queues: ibal_sys::Qp,
    pub source: Source,
    /// With the actual sizes.
    pub init: ibv_qp_init_attr,
    pub settings: Mutex<Settings>,
    pub batch: Section<Batch>,
    is_extended: bool,
    /// The handle of each, by its group and LID.
    attachments: Mutex<HashMap<([u8; 16], u16), u64>>,
    /// Only the software adapter has rings, and names the QP in its completions.
    needs_tags: bool,
    send_cq: Arc<Cq>,
    recv_cq: Arc<Cq>,
    _srq: Option<Arc<Srq>>,
}

impl Object for Qp {}

impl Qp {
    #[inline]
    pub fn file(&self) -> Result<&'static File> {
        self.pd.context.file()
    }

    /// The tags of one of its queues, if its adapter needs them. A post holds them until it has recorded its own.
    #[inline]
    pub fn tags(&self, is_receive: bool) -> Option<(MutexGuard<'_, Tags>, WorkQueue)> {
        self.needs_tags.then(|| {
            let cq = if is_receive { &self.recv_cq } else { &self.send_cq };
            let (context, qp_num) = (self.source.context, self.queues.number);
            (cq.tags.lock(), WorkQueue { context, qp_num, is_receive })
        })
    }

    /// Follows a reset or a destroy.
    pub fn forget_tags(&self) {
        for (mut tags, queue) in [false, true].into_iter().filter_map(|it| self.tags(it)) {
            tags.forget(queue);
        }
    }

    /// As on Linux, a second attach to a group changes nothing.
    pub fn attach(&self, group: Gid, lid: u16) -> Result<()> {
        if let Entry::Vacant(place) = self.attachments.lock().entry((group.0, lid)) {
            place.insert(self.file()?.attach_mcast(self.queues.handle, group, lid)?);
        }
        Ok(())
    }

    pub fn detach(&self, group: Gid, lid: u16) -> Result<()> {
        let mut attachments = self.attachments.lock();
        let &handle = attachments
            .get(&(group.0, lid))
            .ok_or_else(|| Failure::invalid("the QP is not attached to that group"))?;
        gone(self.file()?.destroy::<DetachMcast>(handle))
            .map(|()| _ = attachments.remove(&(group.0, lid)))
    }
}

/// The kind of QP, and the operations that it has.
fn service(qp_type: u32) -> Result<(QpType, u64)> {
    const UD: u64 = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
    const WRITES: u64 = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
    const UC: u64 = UD | WRITES | IBV_QP_EX_WITH_LOCAL_INV | IBV_QP_EX_WITH_BIND_MW;
    const ATOMICS: u64 = IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
    const RC: u64 = UC | ATOMICS | IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_SEND_WITH_INV;
    match qp_type {
        IBV_QPT_RC => Ok((QpType::ReliableConnected, RC)),
        IBV_QPT_UC => Ok((QpType::UnreliableConnected, UC)),
        IBV_QPT_UD => Ok((QpType::UnreliableDatagram, UD)),
        _ => Err(Failure::not_offered(format_args!("QPs of type {qp_type}, only RC, UC and UD"))),
    }
}

/// `init` gets the actual sizes.
fn create(pd: Handle<Pd>, init: &mut ibv_qp_init_attr, is_extended: bool) -> Result<Handle<Qp>> {
    let (qp_type, _) = service(init.qp_type)?;
    let (send_cq, recv_cq) = (given(init.send_cq, "send_cq")?, given(init.recv_cq, "recv_cq")?);
    let (context, cap) = (&pd.context, init.cap);
    // Linux allows a queue of no requests, and ignores the receive queue's sizes with an SRQ.
    let own_receives = |size: u32| if init.srq.is_some() { 0 } else { size.max(1) };
    let wanted = QpCreate {
        qp_type,
        sq_max_inline: cap.max_inline_data,
        sq_depth: cap.max_send_wr.max(1),
        rq_depth: own_receives(cap.max_recv_wr),
        sq_sge: cap.max_send_sge.max(1),
        rq_sge: own_receives(cap.max_recv_sge),
        sq_signaled: init.sq_sig_all != 0,
    };
    let (source, srq) = (context.driver.router.new_source(), init.srq.map(|srq| &srq.get().queue));
    let queues = QpQueues { send_cq: &send_cq.queue, recv_cq: &recv_cq.queue, srq };
    let queues = context.file()?.create_qp(pd.handle(), &wanted, queues, source.context)?;
    let actual = queues.sizes;
    init.cap = ibv_qp_cap {
        max_send_wr: actual.sq_depth,
        max_recv_wr: actual.rq_depth,
        max_send_sge: actual.sq_sge,
        max_recv_sge: actual.rq_sge,
        max_inline_data: actual.sq_max_inline,
    };
    let qp_base = ibv_qp {
        context: pd.c.context,
        qp_context: init.qp_context.into(),
        pd: pd.address(),
        send_cq: send_cq.address(),
        recv_cq: recv_cq.address(),
        srq: init.srq.map_or(0, Handle::address),
        handle: context.driver.router.new_handle(),
        qp_num: queues.number,
        qp_type: init.qp_type,
        ..Default::default()
    };
    let qp = Handle::new(Qp {
        c: ibv_qp_ex { qp_base, ..builder::table() },
        pd: pd.share(),
        needs_tags: queues.state().is_none(),
        queues,
        source,
        init: *init,
        settings: Mutex::default(),
        batch: Section::default(),
        is_extended,
        attachments: Mutex::default(),
        send_cq: send_cq.share(),
        recv_cq: recv_cq.share(),
        _srq: init.srq.map(Handle::share),
    });
    context.driver.router.add(&qp.source, qp.address(), Element::Qp, &context.events);
    context.driver.qps.lock().insert((context.device.guid, qp.queues.number), qp);
    Ok(qp)
}

pub extern "C" fn ibv_create_qp(
    pd: Option<Handle<Pd>>,
    init: Option<&mut ibv_qp_init_attr>,
) -> Option<Handle<Qp>> {
    call::or_null("ibv_create_qp", || create(given(pd, "pd")?, given(init, "qp_init_attr")?, false))
}

pub fn create_extended(attr: &mut ibv_qp_init_attr_ex) -> Result<Handle<Qp>> {
    let has = |field| attr.comp_mask & field != 0;
    let (_, operations) = service(attr.qp_type)?;
    if has(!(IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS))
    {
        return Err(Failure::not_offered("XRC, segmentation offload or receive-side scaling"));
    }
    if has(IBV_QP_INIT_ATTR_CREATE_FLAGS) && attr.create_flags != 0 {
        return Err(Failure::not_offered(format_args!(
            "the create_flags {:#x}",
            attr.create_flags
        )));
    }
    let is_extended = has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS);
    if is_extended && attr.send_ops_flags & !operations != 0 {
        let rest = attr.send_ops_flags & !operations;
        return Err(Failure::not_offered(format_args!(
            "the send_ops_flags {rest:#x} on this type of QP"
        )));
    }
    let pd = given(attr.pd.filter(|_| has(IBV_QP_INIT_ATTR_PD)), "pd")?;
    let &mut ibv_qp_init_attr_ex {
        qp_context,
        send_cq,
        recv_cq,
        srq,
        cap,
        qp_type,
        sq_sig_all,
        ..
    } = attr;
    let mut init = ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all };
    create(pd, &mut init, is_extended).inspect(|_| attr.cap = init.cap)
}

pub extern "C" fn create_qp_ex(
    _: Handle<Context>,
    attr: &mut ibv_qp_init_attr_ex,
) -> Option<Handle<Qp>> {
    call::or_null("ibv_create_qp_ex", || create_extended(attr))
}

/// Null unless it was made with `send_ops_flags`.
pub extern "C" fn ibv_qp_to_qp_ex(qp: Option<Handle<Qp>>) -> Option<Handle<Qp>> {
    qp.filter(|qp| qp.is_extended)
}

pub extern "C" fn ibv_destroy_qp(qp: Option<Handle<Qp>>) -> i32 {
    const NAME: &str = "ibv_destroy_qp";
    call::errno(NAME, || {
        let qp = given(qp, "qp")?;
        if !qp.attachments.lock().is_empty() {
            return Err(Failure::new(libc::EBUSY, "it is attached to a multicast group"));
        }
        let context = &qp.pd.context;
        gone(qp.file()?.destroy::<DestroyQp>(qp.queues.handle))?;
        if let Entry::Occupied(listed) = context.driver.qps.lock().entry((context.device.guid, qp.queues.number))
            // Another thread's new QP may have got the number.
            && listed.get().address() == qp.address()
        {
            listed.remove();
        }
        qp.forget_tags();
        context.driver.router.remove(NAME, &qp.source);
        qp.release();
        Ok(())
    })
}

pub extern "C" fn ibv_attach_mcast(
    qp: Option<Handle<Qp>>,
    gid: Option<&[u8; 16]>,
    lid: u16,
) -> i32 {
    call::errno("ibv_attach_mcast", || given(qp, "qp")?.attach(Gid(*given(gid, "gid")?), lid))
}

pub extern "C" fn ibv_detach_mcast(
    qp: Option<Handle<Qp>>,
    gid: Option<&[u8; 16]>,
    lid: u16,
) -> i32 {
    call::errno("ibv_detach_mcast", || given(qp, "qp")?.detach(Gid(*given(gid, "gid")?), lid))
}
