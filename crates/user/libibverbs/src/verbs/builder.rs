//! The `ibv_wr_` calls, which build a batch of requests. `ibv_wr_complete` posts all of it or none.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use iba::verbs::{DatagramTarget, MAX_INLINE, Operation, RemoteAddress, Segment, SendRequest};
use ibal_sys::{Payload, SendWr};

use super::memory::type_2_binding;
use super::post::send_flags;
use super::{Ah, Mw, Qp};
use crate::abi::*;
use crate::call::{self, Failure, Result, given};
use crate::pointer::{Array, Handle};

/// It keeps its room from one batch to the next.
#[derive(Default)]
pub struct Batch {
    requests: Vec<Draft>,
    segments: Vec<Segment>,
    bytes: Vec<u8>,
    /// The first, which `ibv_wr_complete` reports.
    failure: Option<Failure>,
}

struct Draft {
    request: SendRequest,
    data: Data,
    destination: Option<(Arc<Ah>, DatagramTarget)>,
}

/// A request's part of the batch.
enum Data {
    Segments(Range<usize>),
    Inline(Range<usize>),
}

impl Batch {
    fn clear(&mut self) {
        self.requests.clear();
        self.segments.clear();
        self.bytes.clear();
        self.failure = None;
    }

    fn last(&mut self) -> Result<&mut Draft> {
        self.requests
            .last_mut()
            .ok_or_else(|| Failure::invalid("data or an address is set before an operation"))
    }

    #[inline]
    fn work<'a>(&'a self, draft: &'a Draft) -> Option<SendWr<'a>> {
        let payload = match &draft.data {
            Data::Segments(range) => Payload::List(self.segments.get(range.clone())?),
            Data::Inline(range) => Payload::Inline(self.bytes.get(range.clone())?),
        };
        let destination = draft.destination.as_ref().map(|(ah, target)| (&ah.av, *target));
        Some(SendWr { request: draft.request, payload, destination })
    }

    #[inline]
    fn post(&mut self, qp: &Qp) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)?;
        let list = self.requests.iter().map_while(|draft| self.work(draft));
        if list.clone().count() != self.requests.len() {
            return Err(Failure::bug());
        }
        Ok(qp.post_sends(qp.file()?, list, true)?)
    }
}

#[inline]
fn step(qp: Handle<Qp>, step: impl FnOnce(&mut Batch) -> Result<()>) {
    qp.batch.with(|batch| {
        if batch.failure.is_none() {
            batch.failure = call::contained(|| step(batch)).err();
        }
    });
}

#[inline]
fn add(qp: Handle<Qp>, operation: Result<Operation>) {
    step(qp, |batch| {
        let depth = qp.init.cap.max_send_wr;
        if batch.requests.len() >= depth as usize {
            return Err(Failure::new(
                libc::ENOMEM,
                format_args!("the batch is longer than the send queue's {depth} requests"),
            ));
        }
        let flags = send_flags(qp.c.wr_flags.load(Relaxed))?;
        let request = SendRequest { wr_id: qp.c.wr_id.load(Relaxed), operation: operation?, flags };
        batch.requests.push(Draft { request, data: Data::Segments(0..0), destination: None });
        Ok(())
    });
}

extern "C" fn start(qp: Handle<Qp>) {
    qp.batch.enter();
    qp.batch.with(Batch::clear);
}

extern "C" fn abort(qp: Handle<Qp>) {
    qp.batch.with(Batch::clear);
    qp.batch.leave();
}

extern "C" fn complete(qp: Handle<Qp>) -> i32 {
    let errno = call::errno("ibv_wr_complete", || qp.batch.with(|batch| batch.post(&qp)));
    abort(qp);
    errno
}

extern "C" fn compare_swap(qp: Handle<Qp>, rkey: u32, address: u64, compare: u64, swap: u64) {
    add(qp, Ok(Operation::CompareSwap { remote: RemoteAddress { address, rkey }, compare, swap }));
}

extern "C" fn fetch_add(qp: Handle<Qp>, rkey: u32, address: u64, addend: u64) {
    add(qp, Ok(Operation::FetchAdd { remote: RemoteAddress { address, rkey }, add: addend }));
}

extern "C" fn bind_mw(
    qp: Handle<Qp>,
    mw: Option<Handle<Mw>>,
    rkey: u32,
    info: Option<&ibv_mw_bind_info>,
) {
    add(
        qp,
        given(info, "bind_info")
            .and_then(|info| type_2_binding(mw, rkey, info))
            .map(Operation::Bind),
    );
}

extern "C" fn local_invalidate(qp: Handle<Qp>, rkey: u32) {
    add(qp, Ok(Operation::LocalInvalidate { rkey }));
}

extern "C" fn read(qp: Handle<Qp>, rkey: u32, address: u64) {
    add(qp, Ok(Operation::RdmaRead { remote: RemoteAddress { address, rkey } }));
}

extern "C" fn write(qp: Handle<Qp>, rkey: u32, address: u64) {
    add(qp, Ok(Operation::RdmaWrite { remote: RemoteAddress { address, rkey }, immediate: None }));
}

extern "C" fn write_with_immediate(qp: Handle<Qp>, rkey: u32, address: u64, immediate: u32) {
    add(
        qp,
        Ok(Operation::RdmaWrite {
            remote: RemoteAddress { address, rkey },
            immediate: Some(u32::from_be(immediate)),
        }),
    );
}

extern "C" fn send(qp: Handle<Qp>) {
    add(qp, Ok(Operation::Send { immediate: None }));
}

extern "C" fn send_with_immediate(qp: Handle<Qp>, immediate: u32) {
    add(qp, Ok(Operation::Send { immediate: Some(u32::from_be(immediate)) }));
}

extern "C" fn send_with_invalidate(qp: Handle<Qp>, rkey: u32) {
    add(qp, Ok(Operation::SendWithInvalidate { rkey }));
}

extern "C" fn not_offered(qp: Handle<Qp>) {
    add(qp, Err(Failure::not_offered("XRC, segmentation offload or atomic writes")));
}

extern "C" fn set_address(
    qp: Handle<Qp>,
    ah: Option<Handle<Ah>>,
    remote_qp: u32,
    remote_qkey: u32,
) {
    step(qp, |batch| {
        batch.last()?.destination = Some((
            given(ah, "ah")?.share(),
            DatagramTarget { remote_qp, remote_qkey, pkey_index: 0 },
        ));
        Ok(())
    });
}

#[inline]
fn set_segments(qp: Handle<Qp>, segments: Result<&[Segment]>) {
    step(qp, |batch| {
        let (segments, start) = (segments?, batch.segments.len());
        if segments.len() > qp.init.cap.max_send_sge as usize {
            return Err(Failure::invalid("a request has more segments than max_send_sge"));
        }
        batch.last()?.data = Data::Segments(start..start + segments.len());
        batch.segments.extend(segments);
        Ok(())
    });
}

extern "C" fn set_segment(qp: Handle<Qp>, lkey: u32, address: u64, length: u32) {
    set_segments(qp, Ok(&[Segment { address, length, lkey }]));
}

extern "C" fn set_segment_list(qp: Handle<Qp>, count: usize, list: Array<Segment>) {
    set_segments(qp, list.first(count));
}

#[inline]
fn set_bytes(qp: Handle<Qp>, buffers: Result<&[ibv_data_buf]>) {
    step(qp, |batch| {
        let start = batch.bytes.len();
        for buffer in buffers? {
            if buffer.length > MAX_INLINE - (batch.bytes.len() - start) {
                return Err(Failure::invalid("the inline data is longer than max_inline_data"));
            }
            batch.bytes.extend(buffer.addr.first(buffer.length)?);
        }
        batch.last()?.data = Data::Inline(start..batch.bytes.len());
        Ok(())
    });
}

extern "C" fn set_inline(qp: Handle<Qp>, addr: Array<u8>, length: usize) {
    set_bytes(qp, Ok(&[ibv_data_buf { addr, length }]));
}

extern "C" fn set_inline_list(qp: Handle<Qp>, count: usize, list: Array<ibv_data_buf>) {
    set_bytes(qp, list.first(count));
}

pub fn table() -> ibv_qp_ex {
    ibv_qp_ex {
        wr_atomic_cmp_swp: slot!(compare_swap),
        wr_atomic_fetch_add: slot!(fetch_add),
        wr_bind_mw: slot!(bind_mw),
        wr_local_inv: slot!(local_invalidate),
        wr_rdma_read: slot!(read),
        wr_rdma_write: slot!(write),
        wr_rdma_write_imm: slot!(write_with_immediate),
        wr_send: slot!(send),
        wr_send_imm: slot!(send_with_immediate),
        wr_send_inv: slot!(send_with_invalidate),
        wr_send_tso: slot!(not_offered),
        wr_set_ud_addr: slot!(set_address),
        wr_set_xrc_srqn: slot!(not_offered),
        wr_set_inline_data: slot!(set_inline),
        wr_set_inline_data_list: slot!(set_inline_list),
        wr_set_sge: slot!(set_segment),
        wr_set_sge_list: slot!(set_segment_list),
        wr_start: slot!(start),
        wr_complete: slot!(complete),
        wr_abort: slot!(abort),
        wr_atomic_write: slot!(not_offered),
        ..Default::default()
    }
}
