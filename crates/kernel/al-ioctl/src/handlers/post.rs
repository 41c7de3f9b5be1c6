//! Posting work requests. The input is a head, the requests, and then the segments of all of them.

use core::marker::PhantomData;

use access_layer::object::Ref;
use access_layer::resource::{Av, Qp, SegmentList, SendWork, Srq, WorkList};
use complib_kmode::OrBug;
use ibal_abi::request::*;
use ibal_abi::{Plain, Request, ntstatus, raw};
use verbs::{DatagramTarget, QpType, Result, Status};
use zerocopy::FromBytes;

use crate::Buffers;
use crate::call::Call;
use crate::shape::{Reply, conclude, refuse};

const SEGMENT: usize = size_of::<raw::LocalDs>();

/// A layout of a work request.
trait WorkRequest: Plain {
    /// The number of its segments.
    fn num_ds(&self) -> u32;
}

macro_rules! work_requests {
    ($($layout:ty),*) => {$(
        impl WorkRequest for $layout {
            fn num_ds(&self) -> u32 {
                self.num_ds
            }
        }
    )*};
}

work_requests!(raw::SendWr, raw::SendWr32, raw::RecvWr);

/// The requests of one ioctl that are not posted yet. Their own pointers are never followed.
struct Batch<'a, W> {
    requests: &'a [u8],
    segments: &'a [u8],
    layout: PhantomData<W>,
}

impl<'a, W: WorkRequest> Batch<'a, W> {
    /// `None` unless `bytes` has the size of so many requests and segments.
    fn parse(bytes: &'a [u8], num_wr: u32, num_ds: u32) -> Option<Self> {
        let (requests, segments) = bytes.split_at_checked(num_wr as usize * size_of::<W>())?;
        let fits = num_wr != 0 && segments.len() == num_ds as usize * SEGMENT;
        fits.then_some(Self { requests, segments, layout: PhantomData })
    }

    fn len(&self) -> usize {
        self.requests.len() / size_of::<W>()
    }

    fn requests(&self) -> impl Iterator<Item = W> {
        self.requests.chunks_exact(size_of::<W>()).flat_map(W::read_from_bytes)
    }

    /// Refuses the whole batch if its requests name more segments than it has.
    fn check_segments(&self) -> Result<()> {
        let named: u64 = self.requests().map(|request| u64::from(request.num_ds())).sum();
        let fits = named <= (self.segments.len() / SEGMENT) as u64;
        fits.then_some(()).ok_or(Status::InvalidParameter)
    }
}

impl<W: WorkRequest> WorkList for Batch<'_, W> {
    type Request = W;

    #[inline]
    fn front(&mut self, segments: &mut SegmentList) -> Result<Option<W>> {
        let Some(request) = self.requests().next() else { return Ok(None) };
        segments.fill(request.num_ds(), |_| {
            let read = raw::LocalDs::read_from_prefix(self.segments).ok();
            let (segment, rest) = read.or_bug("a batch lacks a segment").ok_or(Status::Error)?;
            self.segments = rest;
            Ok((&segment).into())
        })?;
        Ok(Some(request))
    }

    #[inline]
    fn pop_front(&mut self, _: &W) {
        self.requests.split_off(..size_of::<W>()).or_bug("an empty batch has posted a request");
    }
}

/// Has `post` post the batch to the queue that `find` gives, and reports how many requests are left.
fn serve<R: Request<Output = PostOut>, W: WorkRequest, Q>(
    mut buffers: Buffers<'_>,
    (num_wr, num_ds): (u32, u32),
    find: impl FnOnce(&Batch<'_, W>) -> Result<Q>,
    post: impl FnOnce(Q, &mut Batch<'_, W>) -> Result<()>,
) -> Reply {
    let body = buffers.input().get(size_of::<R::Input>()..);
    let Some(mut batch) = body.and_then(|body| Batch::parse(body, num_wr, num_ds)) else {
        let reason = "the input does not have the size of its requests and segments";
        return refuse(R::NAME, reason, ntstatus::INVALID_PARAMETER);
    };
    let result = find(&batch).and_then(|queue| {
        batch.check_segments()?;
        post(queue, &mut batch)
    });
    let mut output = PostOut { status: 0, failed_cnt: batch.len() as u32 };
    conclude::<R>(&mut output, result);
    buffers.reply(&output, 0)
}

pub(crate) fn recv(call: &mut Call<'_>, input: &PostRecvIn, buffers: Buffers<'_>) -> Reply {
    serve::<PostRecv, raw::RecvWr, _>(
        buffers,
        (input.num_wr, input.num_ds),
        |_| call.lookup::<Qp>(input.h_qp),
        |qp, batch| qp.post_receives(batch, |request| request.wr_id),
    )
}

pub(crate) fn srq_recv(call: &mut Call<'_>, input: &PostSrqRecvIn, buffers: Buffers<'_>) -> Reply {
    serve::<PostSrqRecv, raw::RecvWr, _>(
        buffers,
        (input.num_wr, input.num_ds),
        |_| call.lookup::<Srq>(input.h_srq),
        |srq, batch| srq.post_receives(batch, |request| request.wr_id),
    )
}

pub(crate) fn send(call: &mut Call<'_>, input: &PostSendIn, buffers: Buffers<'_>) -> Reply {
    let instance = &call.session.instance;
    if call.caller.is_32_bit() {
        send_as(call, input, buffers, raw::SendWr32::widen, |request| {
            let (h_av, target) = request.datagram();
            Ok((instance.lookup_truncated(h_av)?, target))
        })
    } else {
        send_as(call, input, buffers, raw::SendWr::clone, |request| {
            let (h_av, target) = request.datagram();
            Ok((instance.lookup(h_av)?, target))
        })
    }
}

/// Posts requests in the layout `W`. It is not inlined, so that only one layout's locals take stack.
#[inline(never)]
fn send_as<W: WorkRequest>(
    call: &Call<'_>,
    input: &PostSendIn,
    buffers: Buffers<'_>,
    widen: impl Fn(&W) -> raw::SendWr,
    destination: impl Fn(&W) -> Result<(Ref<Av>, DatagramTarget)>,
) -> Reply {
    let find = |batch: &Batch<'_, W>| {
        let qp = call.lookup::<Qp>(input.h_qp)?;
        // As in the original, one bad address vector keeps the whole batch out.
        if batch.len() > 1 {
            let qp = qp.hold_ordinary()?;
            if qp.info.qp_type == QpType::UnreliableDatagram {
                for request in batch.requests() {
                    qp.hold_av(&destination(&request)?.0)?;
                }
            }
        }
        Ok(qp)
    };
    let decode = |request: &W, qp_type| {
        let (wide, is_datagram) = (widen(request), qp_type == QpType::UnreliableDatagram);
        Ok(SendWork {
            request: (&wide).try_into()?,
            is_inline: wide.is_inline(),
            destination: if is_datagram { Some(destination(request)?) } else { None },
        })
    };
    serve::<PostSend, W, _>(buffers, (input.num_wr, input.num_ds), find, |qp, batch| {
        qp.post_sends(batch, decode, |_, _, address, buffer| call.read(address, buffer))
    })
}
