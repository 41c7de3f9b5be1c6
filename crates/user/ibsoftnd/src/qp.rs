//! Queue pairs.

use std::ffi::c_void;
use std::sync::Arc;

use iba::verbs::{
    Access, MAX_INLINE, Operation, QpCreate, QpModify, RemoteAddress, SendFlags, SendRequest,
    ToInit,
};
use ibal_abi::request::DestroyQp;
use ibal_sys::{Payload, QpQueues, Receive, SendWr};

use crate::abi::op_flag::*;
use crate::abi::status::{BUFFER_OVERFLOW, INVALID_DEVICE_REQUEST, invalid_parameter};
use crate::abi::{Sge, request_type};
use crate::call::{Result, require};
use crate::device::{Device, OnDevice, on_device};
use crate::memory::{Region, Window};
use crate::pointer::{Object, Source};
use crate::requests::{Requests, with_segments};
use crate::{cq, lock, srq};

pub struct Qp {
    pub device: Arc<Device>,
    pub qp: ibal_sys::Qp,
    /// It is dropped after `qp`, which takes its completions out of the queues.
    membership: Membership,
    srq: Option<Arc<srq::Queue>>,
}

/// Lets the results of a QP be made in its completion queues.
struct Membership {
    number: u32,
    requests: Arc<Requests>,
    cqs: [Arc<cq::Queue>; 2],
}

on_device!(Qp.device);

/// The client's side of a request for the initiator queue.
#[derive(Clone, Copy)]
struct Work {
    context: usize,
    flags: u32,
}

impl Work {
    /// `flags` is the parameter with this `number`. It may have those of `allowed` beside the two that every request takes.
    fn new(context: usize, (number, flags): (u8, u32), allowed: u32) -> Result<Self> {
        require(flags & !(SILENT_SUCCESS | READ_FENCE | allowed) == 0, invalid_parameter(number))?;
        Ok(Self { context, flags })
    }

    fn has(self, flag: u32) -> bool {
        self.flags & flag != 0
    }
}

impl Qp {
    /// It starts in INIT, where it takes receives.
    pub fn new(
        device: &Arc<Device>,
        create: &QpCreate,
        cqs: [Arc<cq::Queue>; 2],
        srq: Option<Arc<srq::Queue>>,
        context: usize,
    ) -> Result<Self> {
        let [receives, others] = &cqs;
        let queues = QpQueues {
            recv_cq: &receives.cq,
            send_cq: &others.cq,
            srq: srq.as_ref().map(|it| &it.srq),
        };
        let qp = device.file.create_qp(device.h_pd, create, queues, 0)?;
        let (number, requests) = (qp.number, Arc::new(Requests::new(context, qp.sizes.sq_depth)));
        cqs.iter().for_each(|cq| _ = lock(&cq.qps).insert(number, requests.clone()));
        let this = Self {
            device: device.clone(),
            qp,
            membership: Membership { number, requests, cqs },
            srq,
        };
        // Only regions and windows say what a peer may do.
        let access = Access::LOCAL_WRITE | Access::RDMA_READ | Access::RDMA_WRITE;
        let init = ToInit { port: device.port.number, qkey: 0, pkey_index: 0, access };
        device.file.modify_qp(&this.qp, &QpModify::Init(init))?;
        Ok(this)
    }

    pub fn flush(&self) -> Result {
        self.device
            .file
            .modify_qp(&self.qp, &QpModify::Error)
            .or_else(|error| self.excuse(error.into()))
    }

    pub fn receive(&self, context: usize, sge: Source<Sge>, count: u32) -> Result {
        require(self.srq.is_none(), INVALID_DEVICE_REQUEST)?;
        with_segments(
            sge.slice(count)?,
            self.qp.sizes.rq_sge,
            self.device.info.max_transfer_length,
            |segments| {
                Ok(self.device.file.post_recv(
                    &self.qp,
                    &[Receive { wr_id: context as u64, into: segments.into() }],
                )?)
            },
        )
    }

    pub fn send(&self, context: usize, sge: Source<Sge>, count: u32, flags: u32) -> Result {
        let work = Work::new(context, (4, flags), SOLICIT_EVENT | INLINE)?;
        self.transfer(work, Operation::Send { immediate: None }, &sge, count)
    }

    pub fn read(
        &self,
        context: usize,
        sge: Source<Sge>,
        count: u32,
        address: u64,
        token: u32,
        flags: u32,
    ) -> Result {
        let remote = RemoteAddress { address, rkey: u32::from_be(token) };
        self.transfer(
            Work::new(context, (6, flags), 0)?,
            Operation::RdmaRead { remote },
            &sge,
            count,
        )
    }

    pub fn write(
        &self,
        context: usize,
        sge: Source<Sge>,
        count: u32,
        address: u64,
        token: u32,
        flags: u32,
    ) -> Result {
        let remote = RemoteAddress { address, rkey: u32::from_be(token) };
        let work = Work::new(context, (6, flags), INLINE)?;
        self.transfer(work, Operation::RdmaWrite { remote, immediate: None }, &sge, count)
    }

    pub fn bind(
        &self,
        context: usize,
        region: Object,
        window: Object,
        buffer: Source<c_void>,
        length: usize,
        flags: u32,
    ) -> Result {
        let (region, window) = (region.get::<Region>(2)?, self.window(3, &window)?);
        require(Arc::ptr_eq(&region.device, &self.device), invalid_parameter(2))?;
        let (work, mut access) =
            (Work::new(context, (6, flags), ALLOW_READ | ALLOW_WRITE)?, Access::empty());
        access.set(Access::RDMA_READ, work.has(ALLOW_READ));
        access.set(Access::RDMA_WRITE, work.has(ALLOW_WRITE));
        window.bind(region, (buffer.address(), length), access, |binding| {
            self.post(work, Operation::Bind(binding), Payload::List(&[]))
        })
    }

    pub fn invalidate(&self, context: usize, window: Object, flags: u32) -> Result {
        let operation = Operation::LocalInvalidate { rkey: self.window(2, &window)?.rkey() };
        self.post(Work::new(context, (3, flags), 0)?, operation, Payload::List(&[]))
    }

    fn window<'a>(&self, number: u8, window: &'a Object) -> Result<&'a Window> {
        let window = window.get::<Window>(number)?;
        require(Arc::ptr_eq(&window.device, &self.device), invalid_parameter(number))
            .map(|()| window)
    }

    #[inline]
    fn transfer(&self, work: Work, operation: Operation, sge: &Source<Sge>, count: u32) -> Result {
        let QpCreate { sq_sge, sq_max_inline, .. } = self.qp.sizes;
        if work.has(INLINE) {
            let mut room = [0; MAX_INLINE];
            let bytes =
                sge.gather(count, &mut room)?.filter(|it| it.len() <= sq_max_inline as usize);
            let bytes = bytes.ok_or(BUFFER_OVERFLOW)?;
            // A QP that has no room for inline bytes still takes none.
            return self.post(
                work,
                operation,
                if bytes.is_empty() { Payload::List(&[]) } else { Payload::Inline(bytes) },
            );
        }
        let max_length = self.device.info.max_transfer_length;
        with_segments(sge.slice(count)?, sq_sge, max_length, |it| {
            self.post(work, operation, it.into())
        })
    }

    #[inline]
    fn post(&self, work: Work, operation: Operation, payload: Payload<'_>) -> Result {
        let mut flags = SendFlags::empty();
        flags.set(SendFlags::SIGNALED, !work.has(SILENT_SUCCESS));
        flags.set(SendFlags::FENCE, work.has(READ_FENCE));
        flags.set(SendFlags::SOLICITED, work.has(SOLICIT_EVENT));
        let kind = match operation {
            Operation::RdmaRead { .. } => request_type::READ,
            Operation::RdmaWrite { .. } => request_type::WRITE,
            Operation::Bind(_) => request_type::BIND,
            Operation::LocalInvalidate { .. } => request_type::INVALIDATE,
            _ => request_type::SEND,
        };
        self.device.file.post_send_with(&self.qp, |queue| {
            self.membership.requests.record(work.context, kind, |wr_id| {
                Ok(queue.push(&SendWr {
                    request: SendRequest { wr_id, operation, flags },
                    payload,
                    destination: None,
                })?)
            })
        })?
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        _ = self.device.file.destroy::<DestroyQp>(self.qp.handle);
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        for cq in &self.cqs {
            let mut qps = lock(&cq.qps);
            // A new QP may have got the number already.
            if qps.get(&self.number).is_some_and(|it| Arc::ptr_eq(it, &self.requests)) {
                qps.remove(&self.number);
            }
        }
    }
}
